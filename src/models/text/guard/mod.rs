//! Keeps what users write from being read as special tokens, once it is in one text with the real ones.
//!
//! A token belongs to whoever wrote its first letter, whatever the template then cuts out or joins on. To find those
//! letters in the prompt, the template is rendered again with a stand-in for each letter of the messages that could begin
//! a token. A template may look at such a letter too, so a stand-in is used only if the prompt stays the same. The one
//! exception is a whole special token, which the template never sees.

mod added;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use added::{AddedTokens, Kind};

use super::Tokenizer;
use crate::error::{Error, Result};

/// No template looks for these characters, and no tokenizer's normalizer changes them.
const PRIVATE_USE: std::ops::RangeInclusive<char> = '\u{F0000}'..='\u{10FFFD}';

/// Gives what the template sees in place of a text. It is told whether the text is the model's own reply.
pub(in crate::models) type Rewrite<'a> = &'a mut dyn FnMut(&str, bool) -> String;

/// What begins at a letter of a message. Equal sites get their stand-ins together, so the number of renderings does not
/// grow with the conversation.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Site<'a> {
    Special,
    /// A token that the template spells out.
    Syntax(&'a str),
    /// No whole token, but this start of one and then this byte. The template may join a token from it. A start that the
    /// template cuts out so is another site than one that it keeps.
    Start(&'a [u8], Option<u8>),
}

struct Prompt {
    text: String,
    /// The byte offsets of letters that are known to come from the messages.
    from_messages: BTreeSet<usize>,
}

/// A prompt and its tokens.
pub(in crate::models) struct Encoded {
    pub text: String,
    pub tokens: Vec<u32>,
    /// For each token, the part of the text that it stands for.
    pub bytes: Vec<Range<usize>>,
}

pub(in crate::models) struct Guard<'a> {
    added: AddedTokens<'a>,
    /// What the template writes for the messages as they are.
    rendered: &'a str,
    /// For each letter that begins a guarded token.
    stand_ins: HashMap<char, char>,
    /// One more character that the prompt lacks.
    separator: char,
    /// And another, with which a caller can find places in it.
    pub mark: char,
}

impl<'a> Guard<'a> {
    pub fn new(tokenizer: &'a Tokenizer, template: &str, rendered: &'a str) -> Result<Self> {
        let added = AddedTokens::new(&tokenizer.inner, template);
        let taken: HashSet<char> = rendered.chars().filter(|letter| PRIVATE_USE.contains(letter)).collect();
        let mut free = PRIVATE_USE.filter(|letter| !taken.contains(letter));
        let exhausted = || Error::invalid_input("a conversation cannot have every character for private use");
        let separator = free.next().ok_or_else(exhausted)?;
        let mark = free.next().ok_or_else(exhausted)?;
        let mut stand_ins = HashMap::new();
        for letter in added.first_letters() {
            stand_ins.insert(letter, free.next().ok_or_else(exhausted)?);
        }
        Ok(Self { added, rendered, stand_ins, separator, mark })
    }

    /// The characters that a rendering must not escape.
    pub fn stand_ins(&self) -> String {
        self.stand_ins.values().collect()
    }

    /// What `render` writes if it sees the messages as it does in [`encode`](Self::encode).
    pub fn text(&self, render: impl Fn(Rewrite) -> Result<String>) -> Result<String> {
        let special = BTreeSet::from([Site::Special]);
        let text = render(&mut |text, is_reply| self.with_stand_ins(text, is_reply, &special))?;
        Ok(self.without_stand_ins(&text).text)
    }

    /// The prompt's tokens. `texts` has all that `render` passes to a [`Rewrite`].
    pub fn encode(
        &self,
        texts: &BTreeSet<(String, bool)>,
        render: impl Fn(Rewrite) -> Result<String>,
    ) -> Result<Encoded> {
        let render_with = |sites: &BTreeSet<Site>| -> Result<Prompt> {
            let text = render(&mut |text, is_reply| self.with_stand_ins(text, is_reply, sites))?;
            Ok(self.without_stand_ins(&text))
        };
        let mut found = BTreeSet::new();
        for (text, is_reply) in texts {
            found.extend(self.sites(text, *is_reply).map(|(_, site)| site));
        }
        let mut chosen = BTreeSet::from([Site::Special]);
        let mut prompt = Prompt { text: self.rendered.to_owned(), from_messages: BTreeSet::new() };
        if found.remove(&Site::Special) {
            prompt = render_with(&chosen)?;
        }

        // Usually the template notices none of them. Otherwise halving finds those that it does.
        let found = Vec::from_iter(found);
        let mut groups = vec![&found[..]];
        while let Some(group) = groups.pop().filter(|group| !group.is_empty()) {
            let tried = chosen.iter().chain(group).copied().collect();
            match render_with(&tried) {
                Ok(traced) if traced.text == prompt.text => (chosen, prompt) = (tried, traced),
                _ if group.len() > 1 => groups.extend(group.chunks(group.len().div_ceil(2))),
                _ => {}
            }
        }
        for (text, is_reply) in texts {
            self.find_quoted_syntax(text, *is_reply, &chosen, &mut prompt);
        }
        let (tokens, bytes) = self.added.encode(&prompt.text, &prompt.from_messages, self.separator)?;
        Ok(Encoded { text: prompt.text, tokens, bytes })
    }

    /// With their byte offsets. The model's own replies keep the tokens that are not special, such as `<think>`.
    fn sites(&self, text: &str, is_reply: bool) -> impl Iterator<Item = (usize, Site<'a>)> {
        let first_letters = text.char_indices().filter(|(_, letter)| self.stand_ins.contains_key(letter));
        first_letters.filter_map(move |(at, _)| match self.added.at_start_of(&text[at..]) {
            Some((_, Kind::Special)) => Some((at, Site::Special)),
            Some((token, Kind::Syntax)) if !is_reply => Some((at, Site::Syntax(token))),
            Some(_) => None,
            None => {
                let start = self.added.longest_start(&text[at..]);
                Some((at, Site::Start(start, text.as_bytes().get(at + start.len()).copied())))
            }
        })
    }

    fn with_stand_ins(&self, text: &str, is_reply: bool, chosen: &BTreeSet<Site>) -> String {
        let sites = self.sites(text, is_reply).filter(|(_, site)| chosen.contains(site));
        let offsets: BTreeSet<usize> = sites.map(|(at, _)| at).collect();
        let shown = |(at, letter)| if offsets.contains(&at) { self.stand_ins[&letter] } else { letter };
        text.char_indices().map(shown).collect()
    }

    fn without_stand_ins(&self, text: &str) -> Prompt {
        let letters: HashMap<char, char> =
            self.stand_ins.iter().map(|(&letter, &stand_in)| (stand_in, letter)).collect();
        let mut prompt = Prompt { text: String::with_capacity(text.len()), from_messages: BTreeSet::new() };
        for shown in text.chars() {
            if PRIVATE_USE.contains(&shown)
                && let Some(&letter) = letters.get(&shown)
            {
                prompt.from_messages.insert(prompt.text.len());
                prompt.text.push(letter);
            } else {
                prompt.text.push(shown);
            }
        }
        prompt
    }

    /// A token that the template looks for, as Qwen's does for `<tool_response>`, can have no stand-in. It is found
    /// where the prompt quotes its message.
    fn find_quoted_syntax(&self, text: &str, is_reply: bool, chosen: &BTreeSet<Site>, prompt: &mut Prompt) {
        let text = text.trim();
        let is_unfound = |site: &Site| matches!(site, Site::Syntax(_)) && !chosen.contains(site);
        let unfound: Vec<_> = self.sites(text, is_reply).filter(|(_, site)| is_unfound(site)).collect();
        if unfound.is_empty() {
            return;
        }
        let starts: Vec<usize> = prompt.text.match_indices(text).map(|(start, _)| start).collect();
        // A message of nothing but the token cannot be told from the template's own.
        if starts.len() > 1 && unfound[0].1 == Site::Syntax(text) {
            return;
        }
        for start in starts {
            prompt.from_messages.extend(unfound.iter().map(|(at, _)| start + at));
        }
    }
}

//! A tokenizer's added tokens, and encoding a text in which some of them are to stay text.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use tokenizers::{
    AddedToken, Model, NormalizedString, OffsetReferential, OffsetType, PreTokenizer, Tokenizer,
};

use crate::error::{Error, Result};
use crate::memory::check_room;
use crate::models::text::{ROOM_TO_ENCODE, failure};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Special,
    /// One that the template spells out, such as `<think>`.
    Syntax,
    /// It needs no guard.
    Plain,
}

impl Kind {
    fn of(token: &AddedToken, template: &str) -> Self {
        let content = token.content.trim();
        // A template's source is full of ordinary words.
        let is_word = content.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
        if token.special {
            Self::Special
        } else if !is_word && content.chars().count() > 1 && template.contains(&token.content) {
            Self::Syntax
        } else {
            Self::Plain
        }
    }
}

pub(super) struct AddedTokens<'a> {
    tokenizer: &'a Tokenizer,
    kinds: HashMap<&'a str, Kind>,
    /// Those that the tokens have, in bytes.
    lengths: BTreeSet<usize>,
    /// All but the plain ones, sorted.
    guarded: Vec<&'a str>,
}

impl<'a> AddedTokens<'a> {
    pub fn new(tokenizer: &'a Tokenizer, template: &str) -> Self {
        let tokens = tokenizer.get_added_vocabulary().get_added_tokens_decoder().values();
        let kinds: HashMap<_, _> =
            tokens.map(|token| (&token.content[..], Kind::of(token, template))).collect();
        let lengths = kinds.keys().map(|token| token.len()).collect();
        let mut guarded: Vec<&str> =
            kinds.iter().filter(|(_, kind)| **kind != Kind::Plain).map(|(&token, _)| token).collect();
        guarded.sort_unstable();
        Self { tokenizer, kinds, lengths, guarded }
    }

    /// Of all but the plain ones.
    pub fn first_letters(&self) -> BTreeSet<char> {
        self.guarded.iter().filter_map(|token| token.chars().next()).collect()
    }

    /// The most bytes that both `text` and a guarded token begin with.
    pub fn longest_start(&self, text: &str) -> &'a [u8] {
        let shared = |token: &&'a str| {
            let len = token.bytes().zip(text.bytes()).take_while(|(ours, theirs)| ours == theirs).count();
            &token.as_bytes()[..len]
        };
        let next = self.guarded.partition_point(|&token| token < text);
        let neighbours = self.guarded.iter().skip(next.saturating_sub(1)).take(2);
        neighbours.map(shared).max_by_key(|start| start.len()).unwrap_or_default()
    }

    /// The longest one that `text` begins with.
    pub fn at_start_of(&self, text: &str) -> Option<(&'a str, Kind)> {
        let found = self.lengths.iter().rev().find_map(|&len| self.kinds.get_key_value(text.get(..len)?));
        found.map(|(&token, &kind)| (token, kind))
    }

    /// The tokens of `text`, with none added around it, and the bytes of each. No guarded token begins at the byte offsets
    /// `from_messages`. `separator` is a character that the text lacks.
    pub fn encode(
        &self,
        text: &str,
        from_messages: &BTreeSet<usize>,
        separator: char,
    ) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        check_room(text.len().saturating_mul(ROOM_TO_ENCODE))?;
        let added = self.tokenizer.get_added_vocabulary();
        let special = |id: u32| added.get_added_tokens_decoder().get(&id).filter(|token| token.special);
        let refusal = |token: &str| {
            Error::invalid_input(format_args!(
                "a message has text that the tokenizer can only read as `{token}`"
            ))
        };

        let text = self.broken_up(text, from_messages, separator);
        let mut pieces = added.extract_and_normalize(self.tokenizer.get_normalizer(), &text);
        for (_, (start, end), tokens) in pieces.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            // One that only normalizing has made, or that is too short to be broken up.
            for token in tokens.iter().flatten().filter_map(|token| special(token.id)) {
                if !text[start..end].contains(&token.content) || text[end..].starts_with(separator) {
                    return Err(refusal(&token.content));
                }
            }
        }
        if text.contains(separator) {
            let rejoin = |piece: &mut NormalizedString| {
                piece.filter(|letter| letter != separator);
                Ok(())
            };
            pieces.normalize(rejoin).map_err(failure)?;
        }
        if let Some(words) = self.tokenizer.get_pre_tokenizer() {
            words.pre_tokenize(&mut pieces).map_err(failure)?;
        }
        let tokenize = |word: &NormalizedString| {
            let tokens = self.tokenizer.get_model().tokenize(word.get())?;
            let spelt = tokens
                .iter()
                .filter_map(|token| special(token.id))
                .find(|token| word.get().contains(&token.content));
            spelt.map_or(Ok(tokens), |token| Err(refusal(&token.content).into()))
        };
        pieces.tokenize(tokenize).map_err(failure)?;
        let encoding = pieces.into_encoding(None, 0, OffsetType::Byte).map_err(failure)?;

        let separators: Vec<usize> = text.match_indices(separator).map(|(at, _)| at).collect();
        let unbroken =
            |at: usize| at - separators.partition_point(|&place| place < at) * separator.len_utf8();
        let bytes = encoding.get_offsets().iter().map(|&(start, end)| unbroken(start)..unbroken(end));
        Ok((encoding.get_ids().to_vec(), bytes.collect()))
    }

    /// With `separator` after the first letter of each guarded token from the messages, so that the search for added
    /// tokens misses it. A text without any stays as it is, and so gets the tokens that it always gets.
    fn broken_up(&self, text: &str, from_messages: &BTreeSet<usize>, separator: char) -> String {
        if from_messages.is_empty() {
            return text.to_owned();
        }
        let normalized = self.starts_after_normalizing(text);
        let begins_token = |at: usize| match self.at_start_of(&text[at..]) {
            Some((_, kind)) => kind != Kind::Plain,
            None => normalized.contains(&at),
        };
        let mut broken = String::with_capacity(text.len());
        for (at, letter) in text.char_indices() {
            broken.push(letter);
            if from_messages.contains(&at) && begins_token(at) {
                broken.push(separator);
            }
        }
        broken
    }

    /// Where special tokens begin, such as `<EOS>` for a tokenizer that lowers the case and has `<eos>`.
    fn starts_after_normalizing(&self, text: &str) -> BTreeSet<usize> {
        let mut starts = BTreeSet::new();
        let Some(normalizer) = self.tokenizer.get_normalizer() else { return starts };
        let added = self.tokenizer.get_added_vocabulary();
        let is_special =
            |id: u32| added.get_added_tokens_decoder().get(&id).is_some_and(|token| token.special);
        let pieces = added.extract_and_normalize(Some(normalizer), text);
        for (_, (start, end), tokens) in pieces.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            if tokens.iter().flatten().any(|token| is_special(token.id)) {
                // A token may take the white space before it.
                starts.insert(end - text[start..end].trim_start().len());
            }
        }
        starts
    }
}

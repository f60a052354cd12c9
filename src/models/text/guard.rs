//! Keeps what users write from being read as special tokens, once it is in one text with the real ones.
//!
//! A mark goes after each letter of their text that could begin such a token, whatever the template then cuts out or
//! joins on. So the search for special tokens misses it. The marks are taken out before the rest is cut into tokens, and
//! a text without any special ones so gets just the tokens that it always gets.

use std::collections::{BTreeSet, HashMap, HashSet};

use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

use super::{ROOM_TO_ENCODE, Tokenizer, failure};
use crate::backend::check_room;
use crate::error::{Error, Result};

/// For private use, so no tokenizer's normalizer changes them.
const MARKS: std::ops::RangeInclusive<char> = '\u{F0000}'..='\u{10FFFD}';

/// Of an added token.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Special,
    /// One that the template spells out, such as `<think>`.
    Syntax,
    Plain,
}

pub(in crate::models) struct Guard<'a> {
    tokenizer: &'a tokenizers::Tokenizer,
    kinds: HashMap<&'a str, Kind>,
    /// Those that added tokens have, in bytes.
    lengths: BTreeSet<usize>,
    /// Of all but the plain ones.
    first_letters: HashSet<char>,
    mark: char,
}

impl<'a> Guard<'a> {
    /// `text` has all that will be encoded.
    pub fn new(tokenizer: &'a Tokenizer, template: &str, text: &str) -> Result<Self> {
        let kind = |token: &tokenizers::AddedToken| match token.special {
            true => Kind::Special,
            false if token.content.trim().chars().count() > 1 && template.contains(&token.content) => {
                Kind::Syntax
            }
            false => Kind::Plain,
        };
        let added = tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        let kinds: HashMap<_, _> = added.map(|token| (&token.content[..], kind(token))).collect();
        let lengths = kinds.keys().map(|token| token.len()).collect();
        let guarded = kinds.iter().filter(|(_, kind)| **kind != Kind::Plain);
        let first_letters = guarded.filter_map(|(token, _)| token.chars().next()).collect();
        let taken: HashSet<char> = text.chars().filter(|letter| MARKS.contains(letter)).collect();
        let mark = MARKS.into_iter().find(|mark| !taken.contains(mark));
        let mark =
            mark.ok_or_else(|| Error::custom("a conversation cannot have every character for private use"))?;
        Ok(Self { tokenizer: &tokenizer.inner, kinds, lengths, first_letters, mark })
    }

    /// The model's own replies keep the tokens that are not special, such as `<think>`, which templates look for.
    pub fn marked(&self, text: &str, is_reply: bool) -> String {
        let mut marked = String::with_capacity(text.len());
        for (at, letter) in text.char_indices() {
            marked.push(letter);
            let longest =
                || self.lengths.iter().rev().find_map(|len| self.kinds.get(text.get(at..at + len)?));
            let is_kept =
                || longest().is_some_and(|&kind| kind == Kind::Plain || kind == Kind::Syntax && is_reply);
            if self.first_letters.contains(&letter) && !is_kept() {
                marked.push(self.mark);
            }
        }
        marked
    }

    /// Adds no tokens around the text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        check_room(text.len().saturating_mul(ROOM_TO_ENCODE))?;
        let added = self.tokenizer.get_added_vocabulary();
        let special = |id: u32| added.get_added_tokens_decoder().get(&id).filter(|token| token.special);
        let refusal = |token: &str| {
            Error::custom(format_args!("a message has text that the tokenizer can only read as `{token}`"))
        };

        let mut pieces = added.extract_and_normalize(self.tokenizer.get_normalizer(), text);
        for (_, (start, end), tokens) in pieces.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            // One that only normalizing has made, or that is too short to take a mark within it.
            for token in tokens.iter().flatten().filter_map(|token| special(token.id)) {
                if !text[start..end].contains(&token.content) || text[end..].starts_with(self.mark) {
                    return Err(refusal(&token.content));
                }
            }
        }
        if text.contains(self.mark) {
            let unmark = |piece: &mut tokenizers::NormalizedString| {
                piece.filter(|letter| letter != self.mark);
                Ok(())
            };
            pieces.normalize(unmark).map_err(failure)?;
        }
        if let Some(words) = self.tokenizer.get_pre_tokenizer() {
            words.pre_tokenize(&mut pieces).map_err(failure)?;
        }
        let tokenize = |word: &tokenizers::NormalizedString| {
            let tokens = self.tokenizer.get_model().tokenize(word.get())?;
            let spelt = tokens
                .iter()
                .filter_map(|token| special(token.id))
                .find(|token| word.get().contains(&token.content));
            spelt.map_or(Ok(tokens), |token| Err(refusal(&token.content).into()))
        };
        pieces.tokenize(tokenize).map_err(failure)?;
        Ok(pieces.into_encoding(None, 0, OffsetType::None).map_err(failure)?.get_ids().to_vec())
    }
}

//! Keeps what users write from being read as special tokens, once it is in one text with the real ones.
//!
//! A mark goes into each such token in their text, so that the search for special tokens misses it, and is taken out
//! again before the rest is cut into tokens. So a text without any gets just the tokens that it always gets.

use std::collections::{HashMap, HashSet};

use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

use super::{ROOM_TO_ENCODE, Tokenizer, failure};
use crate::backend::check_room;
use crate::error::{Error, Result};

/// For private use, so no tokenizer's normalizer changes them.
const MARKS: std::ops::RangeInclusive<char> = '\u{F0000}'..='\u{10FFFD}';

pub(in crate::models) struct Guard<'a> {
    tokenizer: &'a tokenizers::Tokenizer,
    /// By their first letters, each with whether it is special.
    tokens: HashMap<char, Vec<(&'a str, bool)>>,
    mark: char,
}

impl<'a> Guard<'a> {
    /// For the special tokens, and the other added ones that `template` spells out. `text` has all that will be encoded.
    pub fn new(tokenizer: &'a Tokenizer, template: &str, text: &str) -> Result<Self> {
        let mut tokens = HashMap::<char, Vec<_>>::new();
        for token in tokenizer.0.get_added_vocabulary().get_added_tokens_decoder().values() {
            let is_syntax = token.content.trim().chars().count() > 1 && template.contains(&token.content);
            if let Some(first) = token.content.chars().next().filter(|_| token.special || is_syntax) {
                tokens.entry(first).or_default().push((&token.content[..], token.special));
            }
        }
        let taken: HashSet<char> = text.chars().filter(|letter| MARKS.contains(letter)).collect();
        let mark = MARKS.into_iter().find(|mark| !taken.contains(mark));
        let mark =
            mark.ok_or_else(|| Error::custom("a conversation cannot have every character for private use"))?;
        Ok(Self { tokenizer: &tokenizer.0, tokens, mark })
    }

    /// The model's own replies keep the tokens that are not special, such as `<think>`, which templates look for.
    pub fn marked(&self, text: &str, is_reply: bool) -> String {
        let mut marked = String::with_capacity(text.len());
        for (at, letter) in text.char_indices() {
            marked.push(letter);
            let mut tokens = self.tokens.get(&letter).into_iter().flatten();
            if tokens.any(|&(token, is_special)| (is_special || !is_reply) && text[at..].starts_with(token)) {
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

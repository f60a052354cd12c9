//! The text of tokens as they come. The stream of the crate `tokenizers` fails on a stray byte, and repeats the end of
//! a prompt that ends in one.

use std::sync::Arc;

use tokenizers::Decoder;

use super::token_bytes::{Spelling, byte_of, byte_token};
use super::{Tokenizer, failure, spaces};
use crate::decoding::{Detokenizer, Request};
use crate::error::Result;

/// The tokens that are decoded again with each new one. A character spans at most four, and whether a piece begins
/// with a space depends on the one before it.
const CONTEXT: usize = 8;
const BROKEN: char = char::REPLACEMENT_CHARACTER;

/// Makes text of tokens, one at a time. It comes from [`Tokenizer::decoder`], and can go to another thread.
///
/// A character that spans tokens is held back until it is whole, and only bytes that make none give U+FFFD.
#[derive(Clone)]
#[doc(alias = "DecodeStream", alias = "detokenizer")]
pub struct TextDecoder {
    tokenizer: Arc<tokenizers::Tokenizer>,
    has_byte_tokens: bool,
    keeps_special_tokens: bool,
    /// The last tokens that have a text, as the vocabulary spells them.
    recent: Vec<String>,
    /// Whether the U+FFFD that is held back is the end of the prompt, and so not ours to give.
    holds_prompt: bool,
    /// If spaces are cleaned up, the text that a later piece may still change.
    uncleaned: Option<String>,
}

crate::opaque::debug_as_name!([] TextDecoder);

impl Tokenizer {
    /// A decoder for the tokens that follow `prompt`, which may be empty. Some tokenizers drop the space at the start of a text.
    pub fn decoder(&self, prompt: &[u32]) -> TextDecoder {
        let mut decoder = TextDecoder {
            tokenizer: self.inner.clone(),
            has_byte_tokens: self.spelling.has_byte_tokens,
            keeps_special_tokens: false,
            recent: Vec::new(),
            holds_prompt: false,
            uncleaned: self.cleans_up_spaces.then(String::new),
        };
        decoder.recent =
            prompt.iter().rev().filter_map(|&token| decoder.spelt(token)).take(CONTEXT).collect();
        decoder.recent.reverse();
        decoder.holds_prompt = decoder.text().is_ok_and(|text| text.ends_with(BROKEN));
        decoder
    }
}

impl Request {
    /// Has `decoder` make the [text](crate::models::session::Reply::text) of its reply, in which it looks for stop strings.
    #[must_use]
    pub fn decode_with(mut self, decoder: TextDecoder) -> Self {
        self.decoder = Some(Box::new(decoder));
        self
    }
}

impl TextDecoder {
    /// Spells out special tokens, such as those around a tool call. Without this they have no text.
    #[must_use]
    #[doc(alias = "skip_special_tokens")]
    pub fn keep_special_tokens(self) -> Self {
        Self { keeps_special_tokens: true, ..self }
    }

    /// The text that `token` settles, which may be none.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let piece = self.decode(token)?;
        let Some(uncleaned) = &mut self.uncleaned else { return Ok(piece) };
        uncleaned.push_str(&piece);
        Ok(spaces::take_settled(uncleaned))
    }

    /// What has been held back, now that no more tokens come. A later token begins a new text.
    ///
    /// # Errors
    /// As for [`push`](Self::push).
    pub fn finish(&mut self) -> Result<String> {
        let text = self.text()?;
        let rest = if self.holds_prompt { "" } else { &text[settled(&text).len()..] };
        self.recent.clear();
        self.holds_prompt = false;
        Ok(match &mut self.uncleaned {
            Some(uncleaned) => spaces::cleaned(&(std::mem::take(uncleaned) + rest)),
            None => rest.to_owned(),
        })
    }

    /// A last U+FFFD is held back, since more bytes may make a character of it.
    fn decode(&mut self, token: u32) -> Result<String> {
        let Some(spelt) = self.spelt(token) else { return Ok(String::new()) };
        let before = self.text()?;
        self.recent.push(spelt);
        let after = self.text()?;
        if self.recent.len() > CONTEXT {
            self.recent.remove(0);
        }
        let pairs = settled(&before).chars().zip(settled(&after).chars());
        let given = pairs.take_while(|(old, new)| old == new).count();
        let mut piece: String = settled(&after).chars().skip(given).collect();
        if !piece.is_empty() && std::mem::take(&mut self.holds_prompt) && piece.starts_with(BROKEN) {
            piece.remove(0);
        }
        Ok(piece)
    }

    fn text(&self) -> Result<String> {
        let tokens = if self.has_byte_tokens { with_valid_bytes(&self.recent) } else { self.recent.clone() };
        match self.tokenizer.get_decoder() {
            Some(decoder) => decoder.decode(tokens).map_err(failure),
            None => Ok(tokens.join(" ")),
        }
    }

    /// `None` for a token that has no text.
    fn spelt(&self, token: u32) -> Option<String> {
        let spelt = self.tokenizer.id_to_token(token)?;
        let is_special = self.tokenizer.get_added_vocabulary().is_special_token(&spelt);
        (self.keeps_special_tokens || !is_special).then_some(spelt)
    }
}

impl Detokenizer for TextDecoder {
    fn push(&mut self, token: u32) -> Result<String> {
        Self::push(self, token)
    }

    fn finish(&mut self) -> Result<String> {
        Self::finish(self)
    }

    fn keep_spaces(&mut self) {
        self.uncleaned = None;
        if self.recent.is_empty() {
            self.recent.push(Spelling::LETTER.to_owned());
        }
    }

    fn duplicate(&self) -> Box<dyn Detokenizer> {
        Box::new(self.clone())
    }
}

fn settled(text: &str) -> &str {
    text.strip_suffix(BROKEN).unwrap_or(text)
}

/// With the bytes of U+FFFD for broken ones. For one of those, the decoder would give up on all bytes around it.
fn with_valid_bytes(tokens: &[String]) -> Vec<String> {
    let repair = |run: &[String]| match run.iter().map(|token| byte_of(token)).collect::<Option<Vec<u8>>>() {
        Some(bytes) => String::from_utf8_lossy(&bytes).bytes().map(byte_token).collect(),
        None => run.to_vec(),
    };
    tokens.chunk_by(|a, b| byte_of(a).is_some() == byte_of(b).is_some()).flat_map(repair).collect()
}

//! The text of tokens as they come. The stream of the crate `tokenizers` fails on a stray byte, and repeats the end of
//! a prompt that ends in one.

use tokenizers::{Decoder, Tokenizer};

use super::failure;
use crate::error::Result;

/// The tokens that are decoded again with each new one. A character spans at most four, and whether a piece begins
/// with a space depends on the one before it.
const CONTEXT: usize = 8;
const BROKEN: char = char::REPLACEMENT_CHARACTER;

pub(super) struct Stream<'a> {
    tokenizer: &'a Tokenizer,
    /// Whether tokens like `<0x0A>` stand for bytes.
    has_byte_tokens: bool,
    /// The last tokens, as the vocabulary spells them, without special ones.
    recent: Vec<String>,
    /// Whether the U+FFFD that is held back is the end of the prompt, and so not ours to give.
    holds_prompt: bool,
}

impl<'a> Stream<'a> {
    pub fn after(prompt: &[u32], tokenizer: &'a Tokenizer) -> Self {
        let letter = tokenizer.get_decoder().and_then(|decoder| decoder.decode(vec![byte_token(b'A')]).ok());
        let spelt = prompt.iter().rev().filter_map(|&token| spelling(tokenizer, token));
        let mut recent: Vec<String> = spelt.take(CONTEXT).collect();
        recent.reverse();
        let has_byte_tokens = letter.as_deref() == Some("A");
        let stream = Self { tokenizer, has_byte_tokens, recent, holds_prompt: false };
        Self { holds_prompt: stream.text().is_ok_and(|text| text.ends_with(BROKEN)), ..stream }
    }

    /// The text that `token` settles. A last U+FFFD is held back, since more bytes may make a character of it.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let Some(spelt) = spelling(self.tokenizer, token) else { return Ok(String::new()) };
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

    /// What has been held back, now that no more bytes come.
    pub fn finish(&self) -> Result<String> {
        let text = self.text()?;
        Ok(if self.holds_prompt { String::new() } else { text[settled(&text).len()..].to_owned() })
    }

    fn text(&self) -> Result<String> {
        let tokens = if self.has_byte_tokens { with_valid_bytes(&self.recent) } else { self.recent.clone() };
        match self.tokenizer.get_decoder() {
            Some(decoder) => decoder.decode(tokens).map_err(failure),
            None => Ok(tokens.join(" ")),
        }
    }
}

/// `None` for a token that has no text.
fn spelling(tokenizer: &Tokenizer, token: u32) -> Option<String> {
    tokenizer.id_to_token(token).filter(|spelt| !tokenizer.get_added_vocabulary().is_special_token(spelt))
}

fn settled(text: &str) -> &str {
    text.strip_suffix(BROKEN).unwrap_or(text)
}

fn byte_token(byte: u8) -> String {
    format!("<0x{byte:02X}>")
}

fn byte_of(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// With the bytes of U+FFFD for broken ones. For one of those, the decoder would give up on all bytes around it.
fn with_valid_bytes(tokens: &[String]) -> Vec<String> {
    let repair = |run: &[String]| match run.iter().map(|token| byte_of(token)).collect::<Option<Vec<u8>>>() {
        Some(bytes) => String::from_utf8_lossy(&bytes).bytes().map(byte_token).collect(),
        None => run.to_vec(),
    };
    tokens.chunk_by(|a, b| byte_of(a).is_some() == byte_of(b).is_some()).flat_map(repair).collect()
}

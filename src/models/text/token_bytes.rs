//! The bytes that a single token stands for, which need not be whole characters.

use tokenizers::Decoder;

use super::Tokenizer;

/// How a vocabulary spells bytes.
#[derive(Clone, Copy)]
pub(super) struct Spelling {
    /// Whether tokens like `<0x0A>` stand for bytes.
    pub has_byte_tokens: bool,
    /// Whether each byte has a letter of its own, as in GPT-2.
    is_byte_level: bool,
}

impl Spelling {
    /// What stands before a token, for that to be in the middle of a text.
    pub const LETTER: &str = "a";

    pub fn of(tokenizer: &tokenizers::Tokenizer) -> Self {
        let decoded = |spelt: String| tokenizer.get_decoder()?.decode(vec![spelt]).ok();
        Self {
            has_byte_tokens: decoded(byte_token(b'A')).as_deref() == Some("A"),
            is_byte_level: decoded("\u{c3}\u{a9}".to_owned()).as_deref() == Some("\u{e9}"),
        }
    }
}

impl Tokenizer {
    /// The bytes that `token` adds in the middle of a text, which may be only a part of a character. A special token is spelt
    /// out, and an unknown one has none.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        let Some(spelt) = self.inner.id_to_token(token) else { return Vec::new() };
        if self.spelling.has_byte_tokens
            && let Some(byte) = byte_of(&spelt)
        {
            return vec![byte];
        }
        if self.spelling.is_byte_level
            && let Some(bytes) = spelt.chars().map(byte_of_letter).collect()
        {
            return bytes;
        }
        let Some(decoder) = self.inner.get_decoder() else { return format!(" {spelt}").into() };
        let text = decoder.decode(vec![Spelling::LETTER.to_owned(), spelt]).unwrap_or_default();
        text.strip_prefix(Spelling::LETTER).unwrap_or(&text).into()
    }
}

pub(super) fn byte_token(byte: u8) -> String {
    format!("<0x{byte:02X}>")
}

pub(super) fn byte_of(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// In GPT-2's alphabet a byte that prints is its own letter, and the others follow from U+0100 on, in order.
fn byte_of_letter(letter: char) -> Option<u8> {
    let prints = |byte: &u8| matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(prints),
        Err(_) => (0..=u8::MAX).filter(|byte| !prints(byte)).nth(letter as usize - 0x100),
    }
}

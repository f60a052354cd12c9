//! Text to tokens and back.

mod batch;
pub(super) mod declared;
mod gguf;
mod guard;
mod stream;
mod word_pieces;

use std::fs;
use std::path::Path;

pub(super) use guard::{Guard, Rewrite};
use stream::Stream;

use super::{ModelFiles, limits};
use crate::backend::check_room;
use crate::error::{Error, Result};

/// The least memory that the crate `tokenizers` takes for each byte of a text that it encodes, and of a file that it reads.
const ROOM_TO_ENCODE: usize = 100;
const ROOM_TO_READ: usize = 10;

/// A model's `tokenizer.json` or `vocab.txt`, or the tokenizer in its GGUF file, run by the `tokenizers` crate.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    padding: u32,
}

crate::opaque::debug_as_name!([] Tokenizer);

fn failure(error: tokenizers::Error) -> Error {
    Error::custom(format_args!("the tokenizer failed: {error}"))
}

fn read(path: &Path) -> Result<String> {
    let bytes = path.metadata().map_err(Error::io("read", path))?.len();
    if bytes > limits::TOKENIZER_MIB << 20 {
        return Err(Error::file(
            path,
            format!("it is larger than the limit of {} MiB", limits::TOKENIZER_MIB),
        ));
    }
    check_room(bytes as usize * ROOM_TO_READ)?;
    let bytes = fs::read(path).map_err(Error::io("read", path))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(Error::file(path, "it is not text in UTF-8; save it as that")),
    }
}

/// The files in which transformers would keep the tokenizer and the chat template of a GGUF file.
pub(super) fn as_files(files: &ModelFiles) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let mut config = serde_json::json!({"tokenizer_class": "PreTrainedTokenizerFast"});
    for (field, value) in declared::by_role(files)? {
        config[field] = value.into();
    }
    config["chat_template"] = declared::chat_template(files, "default")?.into();
    let tokenizer = Tokenizer::load(files)?.inner.to_string(false).map_err(failure)?;
    Ok(vec![("tokenizer.json", tokenizer.into()), ("tokenizer_config.json", format!("{config:#}\n").into())])
}

impl Tokenizer {
    /// The tokenizer in `files`, with the special tokens that `tokenizer_config.json` declares. If that cannot be
    /// fetched, it warns on stderr. It pads and truncates only where it is asked to, whatever the files say.
    ///
    /// # Errors
    /// If there is none, or it is malformed.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let mut inner = match (files.gguf(), files.first_of(&["tokenizer.json"])?) {
            (Some(file), _) => gguf::tokenizer(file)?,
            (None, Some(path)) => read(&path)?
                .parse()
                .map_err(|error| Error::file(&path, format!("it is no tokenizer: {error}")))?,
            (None, None) => {
                let path =
                    files.first_of(&["vocab.txt"])?.ok_or_else(|| files.error("it has no tokenizer.json"))?;
                word_pieces::tokenizer(&path, files)?
            }
        };
        word_pieces::configure(&mut inner, files)?;
        inner.with_padding(None).with_truncation(None).map_err(failure)?;
        let padding = declared::add_to(&mut inner, files)?;
        let padding = padding
            .iter()
            .map(String::as_str)
            .chain(["[PAD]", "<pad>"])
            .find_map(|token| inner.token_to_id(token));
        Ok(Self { inner, padding: padding.unwrap_or(0) })
    }

    /// The tokens of `text` alone.
    ///
    /// # Errors
    /// If the tokenizer cannot represent it, or there is not enough memory.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens_of(text, false)
    }

    /// The same with the special tokens that the model expects around a text, such as Llama's first.
    ///
    /// # Errors
    /// As for [`encode`](Self::encode).
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens_of(text, true)
    }

    fn tokens_of(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        check_room(text.len().saturating_mul(ROOM_TO_ENCODE))?;
        Ok(self.inner.encode_fast(text, add_special_tokens).map_err(failure)?.get_ids().to_vec())
    }

    /// The text of `tokens`, without special ones.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(failure)
    }

    /// The text of the `tokens` that follow `prompt`, piece by piece as they come. A character that spans tokens
    /// is held back until it is whole, and bytes that make none give U+FFFD.
    pub fn stream(
        &self,
        prompt: &[u32],
        tokens: impl IntoIterator<Item = Result<u32>>,
    ) -> impl Iterator<Item = Result<String>> {
        let mut stream = Stream::after(prompt, &self.inner);
        let pieces = tokens.into_iter().map(Some).chain([None]).map(move |token| match token {
            Some(token) => stream.push(token?),
            None => stream.finish(),
        });
        pieces.filter(|piece| !piece.as_ref().is_ok_and(String::is_empty))
    }
}

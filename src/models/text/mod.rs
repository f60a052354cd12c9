//! Text to tokens and back.

mod batch;
mod class;
pub(super) mod declared;
mod gguf;
mod guard;
#[cfg(feature = "llguidance")]
mod guide;
mod spaces;
mod stream;
mod token_bytes;
mod word_pieces;

use std::sync::Arc;

use batch::Batching;
use class::Class;
use declared::Table;
pub(super) use guard::{Encoded, Guard, Rewrite};
#[cfg(feature = "llguidance")]
pub use guide::Guide;
use serde::de::DeserializeOwned;
use serde_json::Value;
pub use stream::TextDecoder;
use token_bytes::Spelling;

use super::fields::Fields;
use super::settings::sentence::SentenceFiles;
use super::{ModelFiles, encoder, limits};
use crate::error::{Error, Result};
use crate::io::InputFile;
use crate::memory::check_room;

/// The least memory that the crate `tokenizers` takes for each byte of a text that it encodes, and of a file that it reads.
const ROOM_TO_ENCODE: usize = 100;
const ROOM_TO_READ: usize = 10;
/// What SentencePiece writes for a space.
const SPACE: &str = "\u{2581}";

/// A model's `tokenizer.json` or `vocab.txt`, or the tokenizer in its GGUF file, run by the `tokenizers` crate.
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    batching: Batching,
    cleans_up_spaces: bool,
    spelling: Spelling,
    #[cfg(feature = "llguidance")]
    trie: guide::Trie,
}

crate::opaque::debug_as_name!([] Tokenizer);

fn failure(error: tokenizers::Error) -> Error {
    Error::tokenizer(error)
}

/// One of the crate's parts, as `tokenizer.json` would have it.
fn part<T: DeserializeOwned>(description: Value) -> Option<T> {
    Some(serde_json::from_str(&description.to_string()).expect("it is a part that the crate knows"))
}

fn read(file: &InputFile) -> Result<String> {
    let path = file.path();
    let Some(bytes) = file.read(limits::TOKENIZER_MIB << 20)? else {
        return Err(Error::file(
            path,
            format!("it is larger than the limit of {} MiB", limits::TOKENIZER_MIB),
        ));
    };
    check_room(bytes.len() * ROOM_TO_READ)?;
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

/// The tokenizer as its own file has it, and its class.
fn open(files: &ModelFiles, settings: &Table) -> Result<(tokenizers::Tokenizer, Class)> {
    let inner = match (files.gguf(), files.first_of(&["tokenizer.json"])?) {
        (Some(file), _) => gguf::tokenizer(file)?,
        (None, Some(file)) => read(&file)?
            .parse()
            .map_err(|error| Error::file(file.path(), format!("it is no tokenizer: {error}")))?,
        (None, None) => {
            let file =
                files.first_of(&["vocab.txt"])?.ok_or_else(|| files.error("it has no tokenizer.json"))?;
            return Ok((word_pieces::tokenizer(&file, files, settings)?, Class::Bert));
        }
    };
    let class = Class::of(files, settings)?;
    let class = if class.fits(&inner) { class } else { Class::Generic };
    Ok((inner, class))
}

/// transformers leaves the spaces of byte pairs alone, unless it is pressed.
fn cleans_up_spaces(tokenizer: &tokenizers::Tokenizer, settings: &Table) -> Result<bool> {
    let is_set = |key| Ok::<_, Error>(settings.get(key)? == Some(true));
    let is_bpe = matches!(tokenizer.get_model(), tokenizers::ModelWrapper::BPE(_));
    Ok(is_set("clean_up_tokenization_spaces")?
        && (!is_bpe || is_set("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")?))
}

impl Tokenizer {
    /// The tokenizer in `files`, with the class, the special tokens and the settings of `tokenizer_config.json`.
    /// For an encoder, sentence-transformers' `do_lower_case` and default
    /// prompt apply too. It pads and truncates only where it is asked to.
    ///
    /// # Errors
    /// If there is none, a file is malformed or cannot be fetched, or it has a setting that is not implemented.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let settings = declared::settings(files)?;
        let (mut inner, class) = open(files, &settings)?;
        class.set_steps(&mut inner, &settings)?;
        class::fix_mistral_regex(&mut inner, files, &settings)?;
        let is_encoder = encoder::context_of(files.config()).is_some();
        let sentence = if is_encoder { SentenceFiles::find(files)? } else { None };
        if let Some(sentence) = &sentence
            && sentence.transformer.or("do_lower_case", false)?
        {
            class::lower_case(&mut inner)?;
        }
        let roles = declared::add_to(&mut inner, files, &settings, class)?;
        class.set_frame(&mut inner, |role| roles.get(role).cloned())?;

        let mut paddings = roles.get("pad_token").map(String::as_str).into_iter().chain(["[PAD]", "<pad>"]);
        let padding = paddings.find_map(|token| inner.token_to_id(token)).unwrap_or(0);
        let batching = Batching::of(&inner, files, &settings, class, padding, sentence)?;
        inner.with_padding(None).with_truncation(None).map_err(failure)?;
        Self::new(inner, batching, &settings)
    }

    fn new(inner: tokenizers::Tokenizer, batching: Batching, settings: &Table) -> Result<Self> {
        Ok(Self {
            cleans_up_spaces: cleans_up_spaces(&inner, settings)?,
            spelling: Spelling::of(&inner),
            inner: Arc::new(inner),
            batching,
            #[cfg(feature = "llguidance")]
            trie: guide::Trie::default(),
        })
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

    /// The added tokens in `text`, such as `<|im_end|>`, apart from those that are white space.
    pub(super) fn added_tokens_in(&self, text: &str) -> Result<Vec<u32>> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut tokens = self.encode(text)?;
        tokens.retain(|id| added.get(id).is_some_and(|token| !token.content.trim().is_empty()));
        Ok(tokens)
    }

    /// The text of `tokens`, without special ones.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let text = self.inner.decode(tokens, true).map_err(failure)?;
        Ok(if self.cleans_up_spaces { spaces::cleaned(&text) } else { text })
    }

    /// The text of the `tokens` that follow `prompt`, piece by piece as they come. A character that spans tokens
    /// is held back until it is whole, and bytes that make none give U+FFFD.
    pub fn stream(
        &self,
        prompt: &[u32],
        tokens: impl IntoIterator<Item = Result<u32>>,
    ) -> impl Iterator<Item = Result<String>> {
        let mut decoder = self.decoder(prompt);
        let pieces = tokens.into_iter().map(Some).chain([None]).map(move |token| match token {
            Some(token) => decoder.push(token?),
            None => decoder.finish(),
        });
        pieces.filter(|piece| !piece.as_ref().is_ok_and(String::is_empty))
    }
}

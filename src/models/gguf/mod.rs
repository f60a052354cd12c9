//! A model in a GGUF file, as the config and the weights that transformers would have.

mod config;
mod weights;

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::io::{GgufMetadata, TensorFile};

/// Tokens that end a turn, which not every file says.
const TURN_ENDS: [&str; 6] =
    ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"];

#[derive(Clone, Debug)]
pub(super) struct Gguf {
    file: TensorFile,
    pub metadata: GgufMetadata,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, metadata) = TensorFile::open_gguf(path)?;
        let gguf = Self { file, metadata };
        match gguf.get::<u64>("split.count")? {
            Some(parts @ 2..) => Err(gguf.error(format!(
                "it is one of {parts} parts of a model; join them with `llama-gguf-split --merge`"
            ))),
            _ => Ok(gguf),
        }
    }

    pub fn error(&self, problem: impl Into<String>) -> Error {
        Error::file(self.file.path(), problem.into())
    }

    /// A value that is no list.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(key).map(|value| self.parse(key, value.clone())).transpose()
    }

    /// Empty if there is no such list.
    #[cfg(feature = "pretrained")]
    pub fn list<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>> {
        self.metadata.items(key).map(|item| self.parse(key, item)).collect()
    }

    fn parse<T: DeserializeOwned>(&self, key: &str, value: Value) -> Result<T> {
        serde_json::from_value(value)
            .map_err(|_| self.error(format!("its `{key}` has a value of the wrong type or range")))
    }

    /// The id of the token with a role such as `bos`.
    pub fn token(&self, role: &str) -> Result<Option<u32>> {
        self.get(&format!("tokenizer.ggml.{role}_token_id"))
    }

    fn end_tokens(&self) -> Result<Vec<u32>> {
        let mut ends = Vec::new();
        for role in ["eos", "eot", "eom"] {
            ends.extend(self.token(role)?);
        }
        let start = self.token("bos")?;
        let spelt = (0..).zip(self.metadata.items("tokenizer.ggml.tokens"));
        for (id, _) in
            spelt.filter(|(_, token)| token.as_str().is_some_and(|token| TURN_ENDS.contains(&token)))
        {
            ends.extend(Some(id).filter(|id| !ends.contains(id) && Some(*id) != start));
        }
        Ok(ends)
    }
}

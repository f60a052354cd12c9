//! A model in a GGUF file, as the config and the weights that transformers would have.

mod config;
mod generation;
mod rope;
mod split;
mod weights;

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::fields::Fields;
use super::store::FileStore;
use crate::error::{Error, Result};
use crate::io::Config;
use crate::io::{GgufMetadata, InputFile, TensorFile};

#[derive(Clone, Debug)]
pub(super) struct Gguf {
    file: TensorFile,
    pub metadata: GgufMetadata,
}

impl Gguf {
    /// The file `name` of `store`, with its other parts if it has been split.
    pub fn open(store: &FileStore, name: &str) -> Result<Self> {
        let folder = &name[..name.rfind('/').map_or(0, |slash| slash + 1)];
        Self::read(&store.file(name)?)?.joined(|part| store.find_for_certain(&format!("{folder}{part}")))
    }

    /// The same for a file on this machine.
    pub fn open_path(path: &Path) -> Result<Self> {
        let folder = FileStore::folder(path.parent().unwrap_or(path));
        Self::read(&InputFile::on_disk(path))?.joined(|part| folder.find_for_certain(part))
    }

    fn read(file: &InputFile) -> Result<Self> {
        let (file, metadata) = TensorFile::read_gguf(file)?;
        Ok(Self { file, metadata })
    }

    pub fn error(&self, problem: impl Into<String>) -> Error {
        Error::file(self.file.path(), problem.into())
    }

    /// A value that is no list.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(key).map(|value| self.parse(key, value.clone())).transpose()
    }

    /// Empty if there is no such list.
    #[cfg(feature = "tokenizers")]
    pub fn list<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>> {
        self.metadata.items(key).map(|item| self.parse(key, item)).collect()
    }

    fn parse<T: DeserializeOwned>(&self, key: &str, value: Value) -> Result<T> {
        serde_json::from_value(value)
            .map_err(|_| self.error(format!("its `{key}` has a value of the wrong type or range")))
    }

    /// Errors about these fields name the file.
    fn as_config(&self, fields: Map<String, Value>) -> Config {
        Config::named(&self.file.path().display().to_string(), fields.into())
    }

    /// Refuses a key that would change the results, unless it is absent or has a value that is implemented.
    pub fn only(&self, key: &str, implemented: &[Value]) -> Result<()> {
        let field = self.metadata.get(key).map(|value| (key.to_owned(), value.clone()));
        self.as_config(Map::from_iter(field)).only(key, implemented)
    }

    /// The id of the token with a role such as `bos`.
    pub fn token(&self, role: &str) -> Result<Option<u32>> {
        let is_sentence_piece =
            self.metadata.get("tokenizer.ggml.model").is_some_and(|model| model == "llama");
        let usual = ["unknown", "bos", "eos"].iter().position(|known| is_sentence_piece && *known == role);
        Ok(self.get(&format!("tokenizer.ggml.{role}_token_id"))?.or(usual.map(|id| id as u32)))
    }
}

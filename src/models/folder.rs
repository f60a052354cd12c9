//! A model's files, in a folder or on the hub.

use std::path::{Path, PathBuf};

use super::fields::Fields;
#[cfg(feature = "pretrained")]
use super::hub::Repository;
use crate::error::{Error, Result};
use crate::io::TensorFile;
use crate::network::Config;

pub(super) const CONFIG: &str = "config.json";

/// A model's files as Hugging Face lays them out: in a folder, or on the hub.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    /// The folder, or the name on the hub.
    place: PathBuf,
    /// `None` for a folder.
    repository: Option<Repository>,
    config: Config,
}

impl ModelFiles {
    /// A folder, or else a name like `openai-community/gpt2`, which needs the feature `pretrained`. A name may end in
    /// `@` and a branch, a tag or a commit.
    ///
    /// A file from the hub is downloaded when it is first needed, into the cache that Python's libraries use. All are
    /// of the commit that the cached ones are of.
    ///
    /// # Errors
    /// If there is no such model, or its `config.json` cannot be fetched or read.
    pub fn open(name_or_folder: impl AsRef<Path>) -> Result<Self> {
        Self::find(name_or_folder.as_ref(), false)
    }

    /// As [`open`](Self::open), but moves the cache on to the commit that the hub has now. Only files that have
    /// changed are downloaded again.
    ///
    /// # Errors
    /// As for [`open`](Self::open), or if the hub cannot be reached.
    pub fn update(name_or_folder: impl AsRef<Path>) -> Result<Self> {
        Self::find(name_or_folder.as_ref(), true)
    }

    fn find(place: &Path, update: bool) -> Result<Self> {
        let repository = if place.is_dir() { None } else { Some(Repository::open(place, update)?) };
        let files = Self { place: place.to_owned(), repository, config: Config::of("") };
        Ok(Self { config: Config::open(files.path(CONFIG)?)?, ..files })
    }

    /// Its `config.json`.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Where one of its files is on this machine.
    ///
    /// # Errors
    /// If it has no such file, or the download fails.
    pub fn path(&self, file: &str) -> Result<PathBuf> {
        self.first_of(&[file])?.ok_or_else(|| Error::file(&self.place, format!("it has no {file}")))
    }

    /// The first of some files that it has.
    fn first_of(&self, files: &[&str]) -> Result<Option<PathBuf>> {
        match &self.repository {
            Some(repository) => repository.first_of(files),
            None => Ok(files.iter().map(|file| self.place.join(file)).find(|path| path.exists())),
        }
    }

    /// A file that not every model has. Without the hub, one that it never had cannot be told from one that is not
    /// cached, so that is only a warning, which says what is done `instead`.
    pub(super) fn optional(&self, file: &str, instead: &str) -> Option<PathBuf> {
        self.first_of(&[file]).unwrap_or_else(|error| {
            eprintln!("warning: {instead}: {error}");
            None
        })
    }

    /// Its safetensors, in one file or in shards.
    ///
    /// # Errors
    /// If it has none, or they cannot be fetched or opened.
    pub fn weights(&self) -> Result<TensorFile> {
        if self.repository.is_none() {
            return TensorFile::open(&self.place);
        }
        let Some(path) = self.first_of(&["model.safetensors", "model.safetensors.index.json"])? else {
            return Err(Error::file(&self.place, "it has no safetensors weights"));
        };
        if path.extension().is_some_and(|extension| extension == "json") {
            let shards: std::collections::BTreeMap<String, String> =
                Config::open(&path)?.get("weight_map")?.parse()?;
            shards.values().try_for_each(|shard| self.path(shard).map(drop))?;
        }
        TensorFile::open(path)
    }

    /// The tokens that end a text, from `generation_config.json` or else `config.json`. If the first cannot be
    /// fetched, it warns on stderr and takes the second.
    ///
    /// # Errors
    /// If either is malformed.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
        #[derive(serde::Deserialize)]
        #[serde(untagged)]
        enum Ends {
            One(u32),
            Several(Vec<u32>),
        }
        let found = self.optional("generation_config.json", "taking the end tokens from config.json");
        let generation = found.map(Config::open).transpose()?;
        for config in generation.iter().chain([&self.config]) {
            match config.optional("eos_token_id")? {
                Some(Ends::One(token)) => return Ok(vec![token]),
                Some(Ends::Several(tokens)) => return Ok(tokens),
                None => {}
            }
        }
        Ok(Vec::new())
    }
}

/// Without the feature there is none.
#[cfg(not(feature = "pretrained"))]
#[derive(Clone, Debug)]
enum Repository {}

#[cfg(not(feature = "pretrained"))]
impl Repository {
    fn open(place: &Path, _update: bool) -> Result<Self> {
        Err(Error::file(place, "it is no folder, and a name on the hub needs the feature `pretrained`"))
    }

    fn first_of(&self, _files: &[&str]) -> Result<Option<PathBuf>> {
        match *self {}
    }
}

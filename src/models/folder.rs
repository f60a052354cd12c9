//! A model's files, in a folder, on the hub or in memory.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::Sampling;
use super::fields::Fields;
use super::gguf::Gguf;
use super::settings::generation;
use super::store::FileStore;
use crate::error::{Error, Result};
use crate::io::{Config, InputFile, TensorFile};

pub(super) const CONFIG: &str = "config.json";

/// A model's files as Hugging Face lays them out, or its GGUF file: on this machine, on the hub, or in memory.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    /// As the user has written it.
    name: PathBuf,
    source: Source,
    config: Config,
    has_new_labels: bool,
}

#[derive(Clone, Debug)]
enum Source {
    Files(FileStore),
    Gguf(Box<Gguf>),
}

/// For `owner/model/file.gguf`, perhaps with `@revision`: the repository and the file.
fn gguf_on_the_hub(name: &Path) -> Option<(PathBuf, &str)> {
    let whole = name.to_str()?;
    let (path, revision) = whole.split_at(whole.find('@').unwrap_or(whole.len()));
    let [owner, model, file] = path.splitn(3, '/').collect::<Vec<_>>()[..] else { return None };
    let is_local = owner.is_empty() || Path::new(owner).exists();
    (file.ends_with(".gguf") && !is_local).then(|| (format!("{owner}/{model}{revision}").into(), file))
}

impl ModelFiles {
    /// A folder or a GGUF file, or else a name like `openai-community/gpt2` or `owner/model/file.gguf`, which needs the
    /// feature `hub`. A name may end in `@` and a branch, a tag or a commit. For a split GGUF file, name any part.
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

    fn find(name: &Path, update: bool) -> Result<Self> {
        let is_gguf =
            name.is_file() || !name.exists() && name.extension().is_some_and(|extension| extension == "gguf");
        let source = match gguf_on_the_hub(name) {
            Some((model, file)) => {
                Source::Gguf(Gguf::open(&FileStore::open(&model, file, update)?, file)?.into())
            }
            None if is_gguf => Source::Gguf(Gguf::open_path(name)?.into()),
            None => Source::Files(FileStore::open(name, CONFIG, update)?),
        };
        Self::of(name, source)
    }

    /// Files that are in memory, as from `include_bytes!`: those of a model's folder, each with its path within that, or a GGUF
    /// file or its parts, with names that end in `.gguf`. For a tokenizer alone, no `config.json` is needed. `name` stands for
    /// the folder in messages.
    ///
    /// The bytes are not copied, and a model uses those of a GGUF file as it would a mapping.
    ///
    /// # Errors
    /// If two have one name, they are not those of one model, or its `config.json` cannot be read.
    pub fn from_bytes(
        name: &str,
        files: impl IntoIterator<Item = (impl Into<String>, impl Into<Cow<'static, [u8]>>)>,
    ) -> Result<Self> {
        Self::hold(
            name.as_ref(),
            files.into_iter().map(|(file, bytes)| (file.into(), bytes.into())).collect(),
        )
    }

    fn hold(name: &Path, files: Vec<(String, Cow<'static, [u8]>)>) -> Result<Self> {
        let mut held = BTreeMap::new();
        for (file, bytes) in files {
            if held.insert(file.clone(), InputFile::in_memory(name.join(&file), bytes)).is_some() {
                return Err(Error::file(name, format!("two of its files have the name {file}")));
            }
        }
        let ggufs: Vec<String> = held.keys().filter(|file| file.ends_with(".gguf")).cloned().collect();
        let has_config = held.contains_key(CONFIG);
        let has_tokenizer = held.contains_key("tokenizer.json") || held.contains_key("vocab.txt");
        let store = FileStore::in_memory(name, held);
        match ggufs.first() {
            Some(first) if !has_config => {
                let gguf = Gguf::open(&store, first)?;
                if ggufs.len() > gguf.parts()? {
                    return Err(Error::file(name, format!("it holds several models: {}", ggufs.join(", "))));
                }
                Self::of(name, Source::Gguf(gguf.into()))
            }
            None if !has_config && has_tokenizer => {
                let config = Config::named(&format!("{}, which has no {CONFIG}", name.display()), json!({}));
                Ok(Self {
                    name: name.to_owned(),
                    source: Source::Files(store),
                    config,
                    has_new_labels: false,
                })
            }
            _ => Self::of(name, Source::Files(store)),
        }
    }

    fn of(name: &Path, source: Source) -> Result<Self> {
        let config = match &source {
            Source::Files(store) => Config::read(&store.file(CONFIG)?)?,
            Source::Gguf(gguf) => gguf.config()?,
        };
        Ok(Self { name: name.to_owned(), source, config, has_new_labels: false })
    }

    pub(super) fn name(&self) -> &Path {
        &self.name
    }

    pub(super) fn error(&self, problem: impl Into<String>) -> Error {
        Error::file(&self.name, problem.into())
    }

    pub(super) fn gguf(&self) -> Option<&Gguf> {
        if let Source::Gguf(gguf) = &self.source { Some(gguf) } else { None }
    }

    pub(super) fn is_of(&self, model_type: &str) -> bool {
        self.config.optional::<String>("model_type").is_ok_and(|own| own.as_deref() == Some(model_type))
    }

    /// Its `config.json`, or what a GGUF file says in that form.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The names of a classifier's classes, from the config's `id2label` or timm's `label_names`.
    ///
    /// # Errors
    /// If it has none, or they are not numbered from 0 on.
    pub fn labels(&self) -> Result<Vec<String>> {
        if let Some(names) = self.config.optional("label_names")? {
            return Ok(names);
        }
        let is_whole = |labels: &BTreeMap<usize, String>| labels.keys().copied().eq(0..labels.len());
        Ok(self.config.checked("id2label", None, "numbered from 0 on", is_whole)?.into_values().collect())
    }

    /// The same files for other classes. A classifier that is loaded from them gets a new head to train, and
    /// [`save`](Self::save) writes these labels.
    #[must_use]
    pub fn with_new_labels(self, labels: &[impl AsRef<str>]) -> Self {
        let labels: Vec<&str> = labels.iter().map(AsRef::as_ref).collect();
        let mut config =
            self.config.without(&["architectures", "num_labels", "problem_type", "label_descriptions"]);
        if config.get("architecture").is_ok() {
            config = config.set("num_classes", labels.len()).set("label_names", &labels);
        } else {
            config = config.set("id2label", BTreeMap::from_iter(labels.iter().enumerate()));
            config = config.set("label2id", BTreeMap::from_iter(labels.iter().zip(0..)));
        }
        Self { config, has_new_labels: true, ..self }
    }

    pub(super) fn has_new_labels(&self) -> bool {
        self.has_new_labels
    }

    /// Where one of its files is on this machine.
    ///
    /// # Errors
    /// If it has no such file, the download fails, or its files are in memory.
    pub fn path(&self, file: &str) -> Result<PathBuf> {
        self.store_with(file)?.path(file)
    }

    /// One that it must have.
    pub(super) fn file(&self, name: &str) -> Result<InputFile> {
        self.store_with(name)?.file(name)
    }

    fn store_with(&self, file: &str) -> Result<&FileStore> {
        self.store().ok_or_else(|| self.error(format!("it has no {file}")))
    }

    /// A GGUF file has none.
    pub(super) fn store(&self) -> Option<&FileStore> {
        if let Source::Files(store) = &self.source { Some(store) } else { None }
    }

    /// The first of some files that it has.
    pub(super) fn first_of(&self, names: &[&str]) -> Result<Option<InputFile>> {
        self.store().map_or(Ok(None), |store| store.first_of(names))
    }

    /// The same as [`optional`](Self::optional) for a file that Python may have passed over when it filled the cache.
    pub(super) fn find_for_certain(&self, name: &str) -> Result<Option<InputFile>> {
        self.store().map_or(Ok(None), |store| store.find_for_certain(name))
    }

    /// A file that not every model has. One that cannot be fetched is an error, since it may change the results.
    pub(super) fn optional(&self, name: &str) -> Result<Option<InputFile>> {
        self.first_of(&[name])
    }

    /// The settings in such a file.
    pub(super) fn optional_config(&self, name: &str) -> Result<Option<Config>> {
        self.optional(name)?.as_ref().map(Config::read).transpose()
    }

    /// Its safetensors, in one file or in shards. Those of a GGUF file get the names and the layouts of transformers.
    ///
    /// # Errors
    /// If it has none, or they cannot be fetched or opened.
    pub fn weights(&self) -> Result<TensorFile> {
        match &self.source {
            Source::Gguf(gguf) => return gguf.weights(),
            Source::Files(store) if store.is_folder() => return TensorFile::open(&self.name),
            Source::Files(_) => {}
        }
        let Some(file) = self.first_of(&["model.safetensors", "model.safetensors.index.json"])? else {
            return Err(self.error("it has no safetensors weights"));
        };
        TensorFile::read(&file, &|shard| self.file(&shard.to_string_lossy()))
    }

    /// The tokens that end a text, from `generation_config.json` or else `config.json`.
    ///
    /// # Errors
    /// If either is malformed, or cannot be fetched.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
        let found = self.optional_config(generation::FILE)?;
        // A model that also reads pictures may have them only among the settings of its decoder.
        let text = self.config.get("text_config").ok().filter(|text| text.get("eos_token_id").is_ok());
        for config in found.iter().chain([&self.config]).chain(&text) {
            if let Some(tokens) = generation::end_tokens(config)? {
                return Ok(tokens);
            }
        }
        Ok(Vec::new())
    }

    /// What its makers recommend in `generation_config.json` or in a GGUF file, as transformers reads that: without
    /// `do_sample` it is greedy, and with it top-k is 50 unless it is stated.
    ///
    /// # Errors
    /// If the file is malformed, or a setting is out of range or not implemented, such as `num_beams`.
    pub fn sampling(&self) -> Result<Sampling> {
        if let Source::Gguf(gguf) = &self.source {
            let sampling = generation::sampling(&gguf.generation_config()?)?;
            return Ok(sampling.penalty_last_n(gguf.penalty_last_n()?.unwrap_or(usize::MAX)));
        }
        generation::sampling(self.optional_config(generation::FILE)?.as_ref().unwrap_or(&self.config))
    }
}

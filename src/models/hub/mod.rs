//! Files from the Hugging Face hub, in the cache that Python's libraries use.
//!
//! The crate `hf-hub` would do this, but its light versions ignore the system's certificates or fail on mirrors
//! that describe a file only in answer to HEAD, and the others take minutes to build.

mod cache;
mod client;
mod failure;
mod settings;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use cache::{Cache, Missing};
use client::{Client, Description};
use failure::Failure;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::error::{Error, Result};
use crate::io::replace;

/// Whether it is safe as one part of a path and of an address.
fn is_word(word: &str) -> bool {
    !word.is_empty()
        && !word.starts_with('.')
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_relative_path(path: &str) -> bool {
    path.split('/').all(is_word)
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.chars().all(|c| c.is_ascii_hexdigit())
}

/// A model on the hub, at one commit, so that its files belong together.
#[derive(Clone, Debug)]
pub(super) struct Repository {
    /// As the user has written it.
    given_name: PathBuf,
    model: String,
    /// A branch, a tag or a commit.
    revision: String,
    commit: String,
    /// A file that it must have, such as its config.
    landmark: String,
    cache: Cache,
    /// Whether the hub answers, once an optional file has made that matter.
    is_hub_up: Arc<OnceLock<bool>>,
}

impl Repository {
    /// `given_name` is `model` or `model@revision`. The commit is the cached one, unless there is none or `update` is set.
    pub fn open(given_name: &Path, landmark: &str, update: bool) -> Result<Self> {
        let name = given_name.to_str().unwrap_or_default();
        let (model, revision) = name.split_once('@').unwrap_or((name, "main"));
        if model.split('/').count() > 2
            || !is_relative_path(model)
            || !is_relative_path(revision)
            || !is_relative_path(landmark)
            || given_name.exists()
        {
            let problem = "it is neither a model's folder nor a name like `openai-community/gpt2`";
            return Err(Error::file(given_name, problem));
        }
        let mut repository = Self {
            given_name: given_name.to_owned(),
            model: model.to_owned(),
            revision: revision.to_owned(),
            commit: revision.to_owned(),
            landmark: landmark.to_owned(),
            cache: Cache::of(model),
            is_hub_up: Arc::default(),
        };
        if !is_commit(revision) {
            repository.commit = match repository.cache.commit_of(revision).filter(|_| !update) {
                Some(commit) => commit,
                None => repository.resolve(update)?,
            };
        }
        Ok(repository)
    }

    /// Asks which commit the revision is at, fetches its landmark, and only then notes it.
    fn resolve(&self, update: bool) -> Result<String> {
        let file = &self.landmark;
        let client = self.client(file, if update { "it is to be updated" } else { "it is not cached" })?;
        let description = client
            .describe(&client.url(&self.model, &self.revision, file))
            .map_err(|failure| self.refusal(&client, file, &failure))?;
        self.fetch(&client, &description.commit, file, &description)?;
        self.cache.note_commit(&self.revision, &description.commit)?;
        Ok(description.commit)
    }

    /// The first of `files` that the cache has, or else the first that the hub has. If the hub is down, an optional file
    /// that is likely absent counts as absent, as it does for Python's libraries.
    pub fn first_of(&self, files: &[&str]) -> Result<Option<PathBuf>> {
        self.find(files, files.iter().all(|file| self.is_optional(file)))
    }

    /// A file that the caller cannot do without.
    pub fn required(&self, file: &str) -> Result<Option<PathBuf>> {
        self.find(&[file], false)
    }

    /// Whether a model can load without it: all but its weights and its only tokenizer.
    fn is_optional(&self, file: &str) -> bool {
        match file {
            "tokenizer.json" => self.cache.entry(&self.commit, "vocab.txt").exists(),
            "vocab.txt" => self.cache.entry(&self.commit, "tokenizer.json").exists(),
            _ => !file.contains(".safetensors") && !file.ends_with(".gguf"),
        }
    }

    fn find(&self, files: &[&str], is_optional: bool) -> Result<Option<PathBuf>> {
        if let Some(file) = files.iter().find(|file| !is_relative_path(file)) {
            return Err(Error::file(
                &self.given_name,
                format!("`{file}` is not the name of a file within it"),
            ));
        }
        let entry = |file: &str| self.cache.entry(&self.commit, file);
        if let Some(path) = files.iter().map(|file| entry(file)).find(|path| path.exists()) {
            return Ok(Some(path));
        }
        for file in files {
            match self.cache.why_missing(&self.commit, file) {
                Missing::Absent => continue,
                Missing::LikelyAbsent if is_optional && !self.is_hub_up() => continue,
                Missing::LikelyAbsent | Missing::Unfetched => {}
            }
            let client = self.client(file, "it is not cached")?;
            if let Some(description) = self.describe(&client, file)? {
                self.fetch(&client, &self.commit, file, &description)?;
                return Ok(Some(entry(file)));
            }
        }
        Ok(None)
    }

    /// It asks for the landmark, which even a mirror that is slow to fetch new files has at hand.
    fn is_hub_up(&self) -> bool {
        *self.is_hub_up.get_or_init(|| {
            let answer = match settings::offline() {
                Some(variable) => Err(format!("{variable} is set")),
                None => Client::new().and_then(|client| {
                    let url = client.url(&self.model, &self.commit, &self.landmark);
                    client.ping(&url)
                }),
            };
            if let Err(cause) = &answer {
                log::warn!("{} is loaded from its cached files alone: {cause}", self.given_name.display());
            }
            answer.is_ok()
        })
    }

    /// To download `file`, for the reason `need`.
    fn client(&self, file: &str, need: &str) -> Result<Client> {
        match settings::offline() {
            Some(variable) => Err(self.error(file, &format!("{need}, and {variable} is set"))),
            None => Client::new().map_err(|cause| self.error(file, &cause)),
        }
    }

    /// `None` if the commit has no such file.
    fn describe(&self, client: &Client, file: &str) -> Result<Option<Description>> {
        let ask = |file| client.describe(&client.url(&self.model, &self.commit, file));
        let failure = match ask(file) {
            Ok(description) => return Ok(Some(description)),
            Err(failure) => failure,
        };
        if !failure.is_status(&[404]) {
            return Err(self.refusal(client, file, &failure));
        }
        // The note is for good, so a mirror's or a proxy's bare 404 is not enough.
        if failure.has_code("EntryNotFound") {
            self.cache.note_absent(&self.commit, file);
            return Ok(None);
        }
        // The landmark is in every commit, and so tells a missing file from a missing commit.
        if !failure.has_code("RevisionNotFound")
            && !ask(&self.landmark).is_err_and(|again| again.is_status(&[404]))
        {
            self.cache.note_not_found(&self.commit, file);
            return Ok(None);
        }
        if self.commit == self.revision {
            return Err(self.refusal(client, file, &failure));
        }
        let cause = format!(
            "the cached files are of the commit {}, which the hub no longer has; to update them, call \
             `ModelFiles::update` or delete {}",
            self.commit,
            self.cache.reference(&self.revision).display()
        );
        Err(self.error(file, &cause))
    }

    /// Puts one file into the cache, whole or not at all.
    fn fetch(&self, client: &Client, commit: &str, file: &str, description: &Description) -> Result<()> {
        let Description { tag, size, .. } = description;
        let blob = self.cache.blob(tag);
        let entry = self.cache.entry(commit, file);
        let _lock = self.cache.lock(tag);
        let is_whole = blob.metadata().is_ok_and(|blob| size.is_none_or(|size| size == blob.len()));
        if !is_whole && !entry.exists() {
            let url = client.url(&self.model, commit, file);
            let bar = progress_bar(file, *size);
            let mut failure = None;
            let saved = replace(&blob, &mut |partial| {
                failure = client.download(&url, *size, &mut bar.wrap_write(partial))?.err();
                if failure.is_some() { Err(io::ErrorKind::Other.into()) } else { Ok(()) }
            });
            match failure {
                Some(failure) => return Err(self.refusal(client, file, &failure)),
                None => saved.map_err(|error| self.error(file, &error.to_string()))?,
            }
        }
        self.cache.link(commit, file, tag).map_err(|error| self.error(file, &error.to_string()))
    }

    fn refusal(&self, client: &Client, file: &str, failure: &Failure) -> Error {
        if failure.has_code("RevisionNotFound") {
            return self.error(file, &format!("the model has no revision `{}`", self.revision));
        }
        self.error(file, &client.explain(failure))
    }

    fn error(&self, file: &str, cause: &str) -> Error {
        Error::file(&self.given_name, format!("cannot download its {file}: {cause}"))
    }
}

fn progress_bar(file: &str, size: Option<u64>) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
    ProgressBar::new(size.unwrap_or(0))
        .with_style(style.expect("the template is valid"))
        .with_message(file.to_owned())
        .with_finish(ProgressFinish::AndClear)
}

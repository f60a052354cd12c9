//! Where a model's files are: a folder, or a repository on the hub.

use std::path::{Path, PathBuf};

#[cfg(feature = "hub")]
use super::hub::Repository;
use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub(super) struct FileStore {
    /// The folder, or the name on the hub.
    name: PathBuf,
    /// `None` for a folder.
    repository: Option<Repository>,
}

impl FileStore {
    /// `landmark` is a file that it must have. With `update`, the cache moves on to the hub's commit.
    pub fn open(name: &Path, landmark: &str, update: bool) -> Result<Self> {
        crate::io::folder::refuse_unfinished(name, landmark)?;
        let repository = if name.is_dir() { None } else { Some(Repository::open(name, landmark, update)?) };
        Ok(Self { name: name.to_owned(), repository })
    }

    pub fn is_folder(&self) -> bool {
        self.repository.is_none()
    }

    pub fn path(&self, file: &str) -> Result<PathBuf> {
        self.find_for_certain(file)?.ok_or_else(|| Error::file(&self.name, format!("it has no {file}")))
    }

    /// `None` only if it is known to have no such file, which may take waiting for the hub.
    pub fn find_for_certain(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.repository {
            Some(repository) => repository.required(file),
            None => self.first_of(&[file]),
        }
    }

    /// The first of some files that it has.
    pub fn first_of(&self, files: &[&str]) -> Result<Option<PathBuf>> {
        match &self.repository {
            Some(repository) => repository.first_of(files),
            None => Ok(files.iter().map(|file| self.name.join(file)).find(|path| path.exists())),
        }
    }
}

/// Without the feature there is none.
#[cfg(not(feature = "hub"))]
#[derive(Clone, Debug)]
enum Repository {}

#[cfg(not(feature = "hub"))]
impl Repository {
    fn open(name: &Path, _landmark: &str, _update: bool) -> Result<Self> {
        Err(Error::file(
            name,
            "it is no folder, and a name on the hub needs the feature `pretrained` or `hub`",
        ))
    }

    fn required(&self, _file: &str) -> Result<Option<PathBuf>> {
        match *self {}
    }

    fn first_of(&self, _files: &[&str]) -> Result<Option<PathBuf>> {
        match *self {}
    }
}

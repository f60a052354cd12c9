//! Where a model's files are: in a folder, in a repository on the hub, or in memory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[cfg(feature = "hub")]
use super::hub::Repository;
use crate::error::{Error, Result};
use crate::io::InputFile;

#[derive(Clone, Debug)]
pub(super) struct FileStore {
    /// The folder, the name on the hub, or what messages call those in memory.
    name: PathBuf,
    origin: Origin,
}

#[derive(Clone, Debug)]
enum Origin {
    Folder,
    Hub(Box<Repository>),
    /// Each by its path within the model's folder.
    Memory(Arc<BTreeMap<String, InputFile>>),
}

impl FileStore {
    /// `landmark` is a file that it must have. With `update`, the cache moves on to the hub's commit.
    pub fn open(name: &Path, landmark: &str, update: bool) -> Result<Self> {
        crate::io::folder::refuse_unfinished(name, landmark)?;
        if name.is_dir() {
            return Ok(Self::folder(name));
        }
        Ok(Self {
            name: name.to_owned(),
            origin: Origin::Hub(Repository::open(name, landmark, update)?.into()),
        })
    }

    pub fn folder(folder: &Path) -> Self {
        Self { name: folder.to_owned(), origin: Origin::Folder }
    }

    pub fn in_memory(name: &Path, files: BTreeMap<String, InputFile>) -> Self {
        Self { name: name.to_owned(), origin: Origin::Memory(files.into()) }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.origin, Origin::Folder)
    }

    /// The names of all its files, if they are in memory.
    pub fn held(&self) -> Option<Vec<String>> {
        if let Origin::Memory(files) = &self.origin { Some(files.keys().cloned().collect()) } else { None }
    }

    pub fn file(&self, name: &str) -> Result<InputFile> {
        self.find_for_certain(name)?.ok_or_else(|| Error::file(&self.name, format!("it has no {name}")))
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        let file = self.file(name)?;
        if !file.is_on_disk() {
            return Err(Error::file(&self.name, format!("its {name} is in memory, and has no path")));
        }
        Ok(file.path().to_owned())
    }

    /// `None` only if it is known to have no such file, which may take waiting for the hub.
    pub fn find_for_certain(&self, name: &str) -> Result<Option<InputFile>> {
        match &self.origin {
            Origin::Hub(repository) => Ok(repository.required(name)?.map(InputFile::on_disk)),
            Origin::Folder | Origin::Memory(_) => self.first_of(&[name]),
        }
    }

    /// The first of some files that it has.
    pub fn first_of(&self, names: &[&str]) -> Result<Option<InputFile>> {
        let path = match &self.origin {
            Origin::Folder => names.iter().map(|name| self.name.join(name)).find(|path| path.exists()),
            Origin::Hub(repository) => repository.first_of(names)?,
            Origin::Memory(files) => return Ok(names.iter().find_map(|&name| files.get(name)).cloned()),
        };
        Ok(path.map(InputFile::on_disk))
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

//! Saves the files of a model's folder so that, wherever the process or the machine stops, no reader gets a mixture of the
//! old ones and the new ones.
//!
//! Every reader, Python's too, needs the folder's config. So all new files are first written beside the old ones, and the
//! config is gone for the moment in which they change places.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::NamedTensors;
use super::replace::{Partial, refuse_read_only, stage, sync_folder_of};
use crate::error::{Error, Result};

/// That of a new file which is whole, and waits to take its place.
const ENDING: &str = ".shapewise-new";

/// Each file comes with its path within the folder.
pub(crate) struct Folder<'a> {
    pub config: (&'a str, Vec<u8>),
    pub weights: (&'a str, NamedTensors),
    pub others: Vec<(String, Vec<u8>)>,
    /// The files of an earlier save that none of these replaces, in the order in which they are removed.
    pub obsolete: Vec<PathBuf>,
}

impl Folder<'_> {
    pub fn save(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder).map_err(Error::io("write", folder))?;
        // Two saves take turns, on the systems that can lock a folder.
        let _lock = File::open(folder).and_then(|folder| folder.lock().map(|()| folder));
        for path in &self.obsolete {
            refuse_read_only(path).map_err(Error::io("remove", path))?;
        }
        let weights = self.weights.1.stage_safetensors(&folder.join(self.weights.0), false)?;
        let mut others = Vec::new();
        for (name, bytes) in &self.others {
            let path = folder.join(name);
            if !holds(&path, bytes) {
                others.push(stage(&path, &mut |file| file.write_all(bytes))?);
            }
        }
        let (config_path, config) = (folder.join(self.config.0), &self.config.1);
        // When a run saves again, only the weights are new, and one rename needs no moment without the config.
        if others.is_empty() && self.obsolete.is_empty() && holds(&config_path, config) {
            return weights.commit();
        }
        others.insert(0, weights);
        self.exchange(&others, &stage(&config_path, &mut |file| file.write_all(config))?)
    }

    fn exchange(&self, files: &[Partial], config: &Partial) -> Result<()> {
        // A waiting config stands for a whole set of files, so one from an earlier save goes first.
        remove(&waiting(&config.target))?;
        for file in files.iter().chain([config]) {
            file.rename(&waiting(&file.target))?;
        }
        remove(&config.target)?;
        self.obsolete.iter().try_for_each(|path| remove(path))?;
        for Partial { target, .. } in files.iter().chain([config]) {
            fs::rename(waiting(target), target).map_err(Error::io("write", target))?;
            sync_folder_of(target);
        }
        Ok(())
    }
}

fn holds(path: &Path, bytes: &[u8]) -> bool {
    path.metadata().is_ok_and(|old| old.len() == bytes.len() as u64)
        && fs::read(path).is_ok_and(|old| old == bytes)
}

fn waiting(path: &Path) -> PathBuf {
    let mut name = OsString::from(path);
    name.push(ENDING);
    name.into()
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        outcome => outcome.map_err(Error::io("remove", path))?,
    }
    sync_folder_of(path);
    Ok(())
}

/// Fails if `folder` lacks its `config` because a save stopped while the files were changing places.
pub(crate) fn refuse_unfinished(folder: &Path, config: &str) -> Result<()> {
    let config = folder.join(config);
    if config.exists() || !waiting(&config).exists() {
        return Ok(());
    }
    let problem = format!(
        "a save was cut off here, or is still running; its files are whole, so to finish it, take the ending {ENDING} \
         off the names that have it"
    );
    Err(Error::file(folder, problem))
}

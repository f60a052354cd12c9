//! One model's part of the cache, laid out as huggingface_hub lays it out.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{is_word, settings};
use crate::error::Result;
use crate::io::replace;

/// Notes of our own, among Python's on absent files. No file on the hub is asked for by a name that begins with a dot.
const BEGUN_BY_US: &str = ".shapewise/begun";
const NOT_FOUND: &str = ".shapewise/not_found";

/// What the cache knows of a file that it does not hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Missing {
    /// The commit has no such file.
    Absent,
    /// Python has loaded the model without it, or a mirror has not found it.
    LikelyAbsent,
    /// The commit has it, or nobody has looked for it yet.
    Unfetched,
}

#[derive(Clone, Debug)]
pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(model: &str) -> Self {
        let root = settings::cache();
        let name = format!("models--{}", model.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(&name) }
    }

    /// The file that says which commit a branch or a tag was at.
    pub fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let noted = fs::read_to_string(self.reference(revision)).ok()?;
        Some(noted.trim().to_owned()).filter(|commit| is_word(commit))
    }

    pub fn note_commit(&self, revision: &str, commit: &str) -> Result<()> {
        replace(&self.reference(revision), &mut |file| file.write_all(commit.as_bytes()))
    }

    /// Where a file of a commit is, or would be.
    pub fn entry(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    /// Where the contents with a hash are, which the entries of all commits share.
    pub fn blob(&self, tag: &str) -> PathBuf {
        self.folder.join("blobs").join(tag)
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    pub fn why_missing(&self, commit: &str, file: &str) -> Missing {
        let is_noted = |name: &str| self.absence(commit, name).exists();
        if is_noted(file) {
            return Missing::Absent;
        }
        match self.is_listed(commit, file) {
            Some(true) => Missing::Unfetched,
            Some(false) => Missing::Absent,
            None if is_noted(BEGUN_BY_US) && !is_noted(&format!("{NOT_FOUND}/{file}")) => Missing::Unfetched,
            None => Missing::LikelyAbsent,
        }
    }

    /// By the list of a commit's files that Python's `snapshot_download` keeps. `None` if there is no such list.
    fn is_listed(&self, commit: &str, file: &str) -> Option<bool> {
        #[derive(Deserialize)]
        struct Tree {
            format_version: u32,
            files: HashMap<String, IgnoredAny>,
        }
        let json = fs::read(self.folder.join("trees").join(format!("{commit}.json"))).ok()?;
        let tree: Tree = serde_json::from_slice(&json).ok()?;
        (tree.format_version == 1).then(|| tree.files.contains_key(file))
    }

    /// For a 404 that may not be the hub's own.
    pub fn note_not_found(&self, commit: &str, file: &str) {
        self.note_absent(commit, &format!("{NOT_FOUND}/{file}"));
    }

    /// If this fails, the hub is merely asked again.
    pub fn note_absent(&self, commit: &str, file: &str) {
        let path = self.absence(commit, file);
        let _ = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, ""));
    }

    /// Waits until no other process downloads a blob, and keeps them from it until the result is dropped. On a disk
    /// without locks each downloads it, which is slower but as safe.
    pub fn lock(&self, tag: &str) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let path = self.locks.join(format!("{tag}.lock"));
        let file =
            File::options().append(true).create(true).open(&path).or_else(|_| File::open(&path)).ok()?;
        file.lock().ok().map(|()| file)
    }

    /// Makes an entry stand for a blob.
    pub fn link(&self, commit: &str, file: &str, tag: &str) -> io::Result<()> {
        let entry = self.entry(commit, file);
        if entry.exists() {
            return Ok(());
        }
        // We fetch a file only when it is needed, so what our own snapshot lacks may well exist.
        if !self.entry(commit, "").exists() {
            self.note_absent(commit, BEGUN_BY_US);
        }
        entry.parent().map_or(Ok(()), fs::create_dir_all)?;
        // A link whose blob is gone.
        let _ = fs::remove_file(&entry);
        #[cfg(unix)]
        let linked =
            std::os::unix::fs::symlink("../".repeat(1 + file.split('/').count()) + "blobs/" + tag, &entry);
        #[cfg(not(unix))]
        let linked = fs::hard_link(self.blob(tag), &entry);
        // Another process may have been quicker, or the disk may have no links.
        if linked.is_err() && !entry.exists() {
            fs::rename(self.blob(tag), &entry)?;
        }
        Ok(())
    }
}

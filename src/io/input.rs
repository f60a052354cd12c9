//! A file to be read, on disk or in memory.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::backend::Bytes;
use crate::error::{Error, Result};

/// Readers that take one work alike for both.
#[derive(Clone)]
pub(crate) struct InputFile {
    /// For one in memory, only what messages call it.
    path: PathBuf,
    held: Option<Bytes>,
}

crate::opaque::debug_as_name!([] InputFile);

impl InputFile {
    pub fn on_disk(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), held: None }
    }

    pub fn in_memory(name: impl Into<PathBuf>, bytes: impl Into<Cow<'static, [u8]>>) -> Self {
        Self { path: name.into(), held: Some(Bytes::new(bytes)) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_on_disk(&self) -> bool {
        self.held.is_none()
    }

    /// Its contents, with no copy if it can be mapped or is in memory.
    pub fn map(&self) -> io::Result<Bytes> {
        match &self.held {
            Some(bytes) => Ok(bytes.clone()),
            None => Bytes::of_file(&self.path),
        }
    }

    /// Its contents, or `None` if it has more than `limit` bytes.
    pub fn read(&self, limit: usize) -> Result<Option<Bytes>> {
        let read = || {
            let file = File::open(&self.path)?;
            if file.metadata()?.len() > limit as u64 {
                return Ok(None);
            }
            // A pipe has no length.
            let mut bytes = Vec::new();
            file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
            Ok(Some(Bytes::new(bytes)))
        };
        let bytes = match &self.held {
            Some(bytes) => Some(bytes.clone()),
            None => read().map_err(Error::io("read", &self.path))?,
        };
        Ok(bytes.filter(|bytes| bytes.len() <= limit))
    }
}

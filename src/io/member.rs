//! An array within a zip archive.

use std::io::{self, Cursor, Read};

use zip::ZipArchive;

use crate::backend::Bytes;
use crate::error::{Error, Result};

/// It is unpacked when it is read.
#[derive(Clone)]
pub(super) struct Member {
    pub archive: ZipArchive<Cursor<Bytes>>,
    pub index: usize,
    /// Where its values lie once it is unpacked.
    pub start: usize,
    pub len: usize,
}

impl Member {
    /// `damaged` makes an error of what is wrong with it.
    pub fn read(&self, damaged: impl Fn(String) -> Error) -> Result<Bytes> {
        let mut archive = self.archive.clone();
        let file =
            archive.by_index(self.index).map_err(|error| damaged(format!("cannot be unpacked: {error}")))?;
        // Reading past the end is what checks the checksum.
        let limit = file.size().saturating_add(1);
        let mut bytes = Vec::new();
        file.take(limit).read_to_end(&mut bytes).map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory => Error::out_of_memory(self.len),
            _ => damaged(format!("cannot be unpacked: {error}")),
        })?;
        Bytes::new(bytes).part(self.start, self.len).ok_or_else(|| damaged("is truncated".to_owned()))
    }
}

//! IDX, the format of MNIST: two zeros, a type, the number of axes, their sizes and the values, all big-endian.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;

use super::detect::{self, Format};
use super::entry::{Data, name_after};
use super::stored::{Stored, check_deflated_length, check_length};
use super::{Entry, Parsed};
use crate::backend::{ByteOrder, Bytes};
use crate::error::{Error, Result};

const LONGEST_HEADER: usize = 4 + 4 * u8::MAX as usize;

struct Header {
    stored: Stored,
    shape: Vec<usize>,
    len: usize,
    data_len: usize,
}

fn header(bytes: &[u8]) -> Parsed<Header> {
    const TRUNCATED: &str = "it is truncated: it ends inside its IDX header";
    let (&[_, _, code, axes], rest) = bytes.split_first_chunk().ok_or(TRUNCATED)?;
    let sizes = rest.as_chunks().0.get(..usize::from(axes)).ok_or(TRUNCATED)?;
    let shape: Vec<usize> = sizes.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    let stored = Stored::of_idx(code).ok_or("its IDX header names no element type")?;
    Ok(Header { data_len: stored.bytes(&shape)?, len: 4 + 4 * shape.len(), stored, shape })
}

pub(super) fn read(bytes: &Bytes, path: &Arc<Path>) -> Parsed<Entry> {
    let Header { stored, shape, len, data_len } = header(bytes)?;
    check_length(data_len, bytes.len() - len)?;
    let (data, path) = (Data::Copied(bytes.part(len, data_len).ok_or("it is truncated")?), path.clone());
    Ok(Entry {
        name: name_after(&path),
        shape,
        stored,
        order: ByteOrder::Big,
        is_column_major: false,
        data,
        precision: None,
        path,
    })
}

pub(super) fn read_gzipped(packed: &[u8], path: &Arc<Path>) -> Parsed<Entry> {
    let (mut stream, mut bytes) = (MultiGzDecoder::new(packed), Vec::new());
    let explain = |error: io::Error| match error.kind() {
        io::ErrorKind::UnexpectedEof => "it is truncated: its gzip stream ends early".to_owned(),
        io::ErrorKind::OutOfMemory => "it does not fit in memory".to_owned(),
        _ => format!("its gzip stream is damaged: {error}"),
    };
    stream.by_ref().take(LONGEST_HEADER as u64).read_to_end(&mut bytes).map_err(explain)?;
    if detect::format(&bytes).map_err(|problem| format!("once unpacked, {problem}"))? != Format::Idx {
        return Err("only IDX files are read gzipped; unpack it first".to_owned());
    }
    let Header { data_len, .. } = header(&bytes)?;
    check_deflated_length(data_len, packed.len())?;
    // Memory grows with what is really there. Reading past the claim reaches the checksum, or shows an excess.
    stream.take(data_len as u64 + 1).read_to_end(&mut bytes).map_err(explain)?;
    read(&Bytes::new(bytes), path)
}

/// Finds the IDX file `name`, such as `train-images-idx3-ubyte`, however its copy in `folder` is spelt.
///
/// Case, punctuation and `.gz` do not count. If the folder lacks it, up to two levels below are searched, where
/// torchvision and Kaggle put it.
///
/// # Errors
/// If there is none, or there is one in each of several folders.
pub fn find_idx(folder: impl AsRef<Path>, name: &str) -> Result<PathBuf> {
    find(folder.as_ref(), name)
}

fn find(folder: &Path, name: &str) -> Result<PathBuf> {
    let plain = |name: &str| {
        let letters = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "");
        letters.trim_end_matches("gz").to_owned()
    };
    let is_wanted = |path: &&PathBuf| {
        let own = path.file_name().unwrap_or_default().to_string_lossy();
        !own.starts_with('.') && plain(&own) == plain(name) && path.is_file()
    };
    let list = |folder: &Path| -> io::Result<Vec<PathBuf>> {
        Ok(folder.read_dir()?.flatten().map(|entry| entry.path()).collect())
    };
    let mut level = list(folder).map_err(Error::io("read the folder", folder))?;
    for _ in 0..3 {
        level.sort_unstable();
        let mut found: Vec<&PathBuf> = level.iter().filter(is_wanted).collect();
        // Beside each other, they are spellings of one file.
        found.dedup_by_key(|path| path.parent());
        match found[..] {
            [] => level = level.iter().filter_map(|path| list(path).ok()).flatten().collect(),
            [path] => return Ok(path.clone()),
            [a, b, ..] => {
                let problem = format!("it holds both {} and {}; name one's folder", a.display(), b.display());
                return Err(Error::file(folder, problem));
            }
        }
    }
    Err(Error::file(folder, format!("it holds no {name}, gzipped or not")))
}

//! NumPy's npz: a zip archive of npy files.

use std::collections::HashMap;
use std::io::{self, Cursor, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::entry::Data;
use super::limits::check_tensors;
use super::member::Member;
use super::npy::{self, Header};
use super::stored::{check_deflated_length, check_length};
use super::{Entry, Parsed, detect};
use crate::backend::{Array, Bytes};

pub(super) fn read(bytes: &Bytes, path: &Arc<Path>) -> Parsed<Vec<Entry>> {
    let archive = ZipArchive::new(Cursor::new(bytes.clone()))
        .map_err(|error| format!("it is a truncated or damaged zip archive: {error}"))?;
    check_tensors(archive.len())?;
    let mut reader = archive.clone();
    let mut entries = Vec::new();
    for index in 0..archive.len() {
        let mut file = reader.by_index(index).map_err(|error| format!("it cannot be unpacked: {error}"))?;
        let name = file.name().map_err(|error| format!("it is damaged: {error}"))?.to_string();
        if name.ends_with("/data.pkl") {
            return Err(detect::PICKLE.to_owned());
        }
        let Some(array) = name.strip_suffix(".npy").filter(|_| !name.starts_with("__MACOSX/")) else {
            continue;
        };
        let [len, packed] =
            [file.size(), file.compressed_size()].map(|size| size.try_into().unwrap_or(usize::MAX));
        let mut parse = || {
            match file.compression() {
                CompressionMethod::Stored => check_length(len, packed.min(bytes.len()))?,
                _ => check_deflated_length(len, packed.min(bytes.len()))?,
            }
            let mut start = Vec::new();
            let unpacked = file.by_ref().take(npy::LONGEST_HEADER as u64).read_to_end(&mut start);
            unpacked.map_err(|error| format!("it cannot be unpacked: {error}"))?;
            Header::parse(&start).and_then(|header| header.check(len).map(|()| header))
        };
        let header = parse().map_err(|problem| format!("in {name}: {problem}"))?;
        let member = Member { archive: archive.clone(), index, start: header.len, len: header.data_len };
        entries.push(header.into_entry(array.to_owned(), Data::Zipped(member), path));
    }
    if entries.is_empty() && !archive.is_empty() {
        return Err("it is a zip archive with no npy file in it; unpack it first".to_owned());
    }
    Ok(entries)
}

pub(super) fn write(
    arrays: &[(&str, Array)],
    codes: &HashMap<String, &str>,
    sink: impl Write + Seek,
) -> io::Result<()> {
    let mut archive = ZipWriter::new(sink);
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, array) in arrays {
        archive.start_file(format!("{name}.npy"), options)?;
        npy::write(array, codes.get(*name).copied(), &mut archive)?;
    }
    archive.finish()?;
    Ok(())
}

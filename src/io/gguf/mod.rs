//! GGUF, versions 2 and 3: a table of metadata, a table of tensors, and their data. All is little-endian.
//!
//! Nothing is allocated for a count before the file has been found to be long enough for it.

mod metadata;
mod reader;

use std::path::Path;
use std::sync::Arc;

pub(crate) use metadata::Metadata;
use reader::Reader;

use super::entry::{Contents, Data};
use super::limits::check_name;
use super::stored::Stored;
use super::{Entry, Parsed};
use crate::backend::{ByteOrder, Bytes, Codec};
use crate::error::short_name;
use crate::ir::DType;

const MAX_AXES: usize = 4;
const DEFAULT_ALIGNMENT: u64 = 32;
/// A tensor's description without a name or axes.
const LEAST_DESCRIPTION_BYTES: usize = 24;

/// By their numbers in a file, in which some are no longer used.
const TYPES: [&str; 40] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K",
    "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8",
    "I16", "I32", "I64", "F64", "IQ1_M", "BF16", "", "", "", "TQ1_0", "TQ2_0", "", "", "", "MXFP4",
];

fn stored(number: u32) -> Stored {
    match TYPES.get(number as usize).copied().unwrap_or_default() {
        "F32" => Stored::As(DType::F32),
        "F16" => Stored::As(DType::F16),
        "BF16" => Stored::As(DType::BF16),
        "" => Stored::Other(format!("number {number}")),
        name => match Codec::named(&name.to_lowercase()) {
            Some(codec) => Stored::Encoded(codec.encoding),
            None => Stored::Other(name.to_owned()),
        },
    }
}

struct Description {
    name: String,
    shape: Vec<usize>,
    stored: Stored,
    offset: usize,
}

fn describe(reader: &mut Reader) -> Parsed<Description> {
    let name = String::from_utf8_lossy(reader.string()?);
    check_name(&name)?;
    let axes = reader.u32()? as usize;
    if axes > MAX_AXES {
        return Err(format!(
            "its GGUF header gives `{}` {axes} axes, and the limit is {MAX_AXES}",
            short_name(&name)
        ));
    }
    // The innermost comes first.
    let mut shape = (0..axes).map(|_| reader.size()).collect::<Parsed<Vec<_>>>()?;
    shape.reverse();
    Ok(Description { name: name.into_owned(), shape, stored: stored(reader.u32()?), offset: reader.size()? })
}

pub(super) fn read(bytes: &Bytes, path: &Arc<Path>) -> Parsed<(Contents, Metadata)> {
    let mut reader = Reader::new(bytes);
    reader.take(b"GGUF".len())?;
    match reader.u32()? {
        2 | 3 => {}
        version if version.swap_bytes() <= 3 && version > 0 => {
            return Err("it is a big-endian GGUF file, which cannot be read".to_owned());
        }
        version => return Err(format!("it has GGUF version {version}, and only 2 and 3 can be read")),
    }
    let tensors = reader.count(LEAST_DESCRIPTION_BYTES)?;
    super::limits::check_tensors(tensors)?;
    let metadata = Metadata::read(&mut reader, bytes)?;
    let descriptions = (0..tensors).map(|_| describe(&mut reader)).collect::<Parsed<Vec<_>>>()?;

    let alignment = metadata.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), |value| value.as_u64());
    let alignment = alignment.and_then(|alignment| u32::try_from(alignment).ok());
    let alignment = alignment.filter(|alignment| alignment.is_power_of_two());
    let alignment = alignment.ok_or("its GGUF header's `general.alignment` is no power of two")?;
    let start = reader.position().next_multiple_of(alignment as usize);
    // Tensors that overlapped could claim any multiple of the file's length.
    let mut room = bytes.len().saturating_sub(start);
    let entry = |Description { name, shape, stored, offset }| {
        let subject = format!("the GGUF tensor `{}`", short_name(&name));
        let len = stored.bytes(&shape).map_err(|problem| format!("for {subject}, {problem}"))?;
        let data = start.checked_add(offset).and_then(|start| bytes.part(start, len));
        let data = data.ok_or_else(|| format!("it is truncated: {subject} reaches past its end"))?;
        room = room.checked_sub(len).ok_or_else(|| format!("it is damaged: {subject} overlaps others"))?;
        let data = Data::Mapped(data);
        Ok(Entry {
            name,
            shape,
            stored,
            order: ByteOrder::Little,
            is_column_major: false,
            data,
            precision: None,
            path: path.clone(),
        })
    };
    let entries = descriptions.into_iter().map(entry).collect::<Parsed<_>>()?;
    Ok((Contents { entries, metadata: metadata.as_text(), sealed: None }, metadata))
}

//! The safetensors format, and the checksum that may end such a file.

mod header;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, OnceLock};

pub(super) use header::METADATA;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;

use super::entry::{Contents, Data};
use super::limits::{MAX_JSON_BYTES as MAX_HEADER, MAX_TENSORS, check_json};
use super::stored::{Stored, check_length};
use super::{Entry, Parsed};
use crate::backend::{Array, ByteOrder, Bytes, Codec};
use crate::error::short_name;
use crate::ir::DType;

/// A key of the metadata, and the name of the last tensor: the CRC-32 of every byte before it, little-endian.
/// A program that saves the tensors again without the metadata thereby drops the claim.
pub(crate) const CHECKSUM: &str = "shapewise.checksum";

/// A key of the metadata: JSON that gives tensors the names of their layers' precisions. One of bytes then holds the
/// blocks of that precision, and one of f32 holds values that loading must not round to it.
pub(crate) const PRECISIONS: &str = "shapewise.precisions";

const TYPES: [(DType, Dtype); 10] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::U64, Dtype::U64),
    (DType::U32, Dtype::U32),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

fn stored(dtype: Dtype) -> Stored {
    match (dtype, TYPES.iter().find(|(_, theirs)| *theirs == dtype)) {
        (_, Some(&(ours, _))) => Stored::As(ours),
        (Dtype::I8, _) => Stored::I8,
        (Dtype::I16, _) => Stored::I16,
        (Dtype::U16, _) => Stored::U16,
        (other, _) => Stored::Other(other.to_string().to_lowercase()),
    }
}

/// The type and the shape of the matrix that bytes of `shape` stand for, as blocks of `precision`.
fn as_blocks(name: &str, precision: &str, shape: &[usize]) -> Parsed<(Stored, Vec<usize>)> {
    // A later release may know more of them.
    let Some(Codec { encoding, .. }) = Codec::named(precision) else {
        return Ok((Stored::Other(precision.to_owned()), shape.to_vec()));
    };
    match *shape {
        [rows, blocks, bytes] if bytes == encoding.bytes => {
            Ok((Stored::Encoded(*encoding), vec![rows, blocks.saturating_mul(encoding.values)]))
        }
        _ => {
            Err(format!("it is damaged: `{}` of {shape:?} holds no blocks of {precision}", short_name(name)))
        }
    }
}

fn precisions(metadata: &BTreeMap<String, String>) -> Parsed<BTreeMap<String, String>> {
    let Some(json) = metadata.get(PRECISIONS) else { return Ok(BTreeMap::new()) };
    check_json(json.as_bytes(), MAX_TENSORS)?;
    serde_json::from_str(json).map_err(|error| format!("its `{PRECISIONS}` is damaged: {error}"))
}

pub(super) fn read(bytes: &Bytes, path: &Arc<Path>) -> Parsed<Contents> {
    let (&length, rest) = bytes.split_first_chunk().ok_or("it is truncated")?;
    let length = u64::from_le_bytes(length);
    let header = usize::try_from(length).ok().and_then(|length| rest.get(..length)).ok_or_else(|| {
        format!("it is truncated or damaged: it claims a header of {length} bytes, but holds {}", bytes.len())
    })?;
    if header.len() > MAX_HEADER {
        return Err(format!("its header has {length} bytes, and the limit is {MAX_HEADER}"));
    }
    let damaged = |error: &dyn std::fmt::Display| format!("its safetensors header is damaged: {error}");
    let header::Header { metadata, mut tensors } =
        serde_json::from_slice(header).map_err(|error| damaged(&error))?;
    tensors.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    // This checks that each tensor's bytes fit its shape, and that they follow each other without gaps.
    let data_len = Metadata::new(None, tensors.clone()).map_err(|error| damaged(&error))?.data_len();
    check_length(data_len, rest.len() - header.len())?;

    let mut precisions = precisions(&metadata)?;
    let entry = |(name, info): (String, TensorInfo)| {
        let (start, end) = info.data_offsets;
        let precision = precisions.remove(&name);
        let (stored, shape) = match &precision {
            Some(precision) if info.dtype == Dtype::U8 => as_blocks(&name, precision, &info.shape)?,
            _ => (stored(info.dtype), info.shape),
        };
        stored.bytes(&shape)?;
        let data =
            bytes.part(size_of::<u64>() + header.len() + start, end - start).ok_or("it is truncated")?;
        Ok(Entry {
            name,
            shape,
            stored,
            order: ByteOrder::Little,
            is_column_major: false,
            data: Data::Shared(data),
            precision,
            path: path.clone(),
        })
    };
    let sealed = metadata.contains_key(CHECKSUM).then(|| Arc::new(Sealed::new(bytes.clone())));
    Ok(Contents { entries: tensors.into_iter().map(entry).collect::<Parsed<_>>()?, metadata, sealed })
}

/// The whole of a file that ends in a checksum.
pub(super) struct Sealed {
    bytes: Bytes,
    is_intact: OnceLock<bool>,
}

impl Sealed {
    fn new(bytes: Bytes) -> Self {
        Self { bytes, is_intact: OnceLock::new() }
    }

    /// Only the first call reads the file.
    pub fn verify(&self) -> Parsed<()> {
        let is_intact = self.is_intact.get_or_init(|| {
            let matches =
                |(contents, &sum): (&[u8], &[u8; 4])| crc32fast::hash(contents) == u32::from_le_bytes(sum);
            let is_intact = self.bytes.split_last_chunk().is_some_and(matches);
            self.bytes.release();
            is_intact
        });
        if *is_intact {
            Ok(())
        } else {
            Err("it is damaged: its checksum does not match its contents".to_owned())
        }
    }
}

/// The same tensors always give the same bytes.
pub(super) fn write(
    tensors: &[(&str, Array)],
    metadata: &BTreeMap<String, String>,
    with_checksum: bool,
    sink: &mut dyn Write,
) -> io::Result<()> {
    #[derive(Serialize)]
    struct Header<'a> {
        #[serde(rename = "__metadata__", skip_serializing_if = "BTreeMap::is_empty")]
        metadata: BTreeMap<String, String>,
        #[serde(flatten)]
        tensors: BTreeMap<&'a str, TensorInfo>,
    }
    let (mut header, mut end) = (Header { metadata: metadata.clone(), tensors: BTreeMap::new() }, 0);
    // The widest types first, so that every tensor is aligned.
    let mut ordered: Vec<&(&str, Array)> = tensors.iter().collect();
    ordered.sort_by_key(|(_, array)| std::cmp::Reverse(array.dtype().size()));
    let listed = ordered.iter().map(|(name, array)| (*name, array.dtype(), &array.layout().shape[..]));
    for (name, dtype, shape) in listed.chain(with_checksum.then_some((CHECKSUM, DType::U8, &[4][..]))) {
        let (start, &(_, theirs)) =
            (end, TYPES.iter().find(|(ours, _)| *ours == dtype).expect("all are listed"));
        end += shape.iter().product::<usize>() * dtype.size();
        header
            .tensors
            .insert(name, TensorInfo { dtype: theirs, shape: shape.to_vec(), data_offsets: (start, end) });
    }
    header.metadata.extend(with_checksum.then(|| (CHECKSUM.to_owned(), "crc32".to_owned())));
    let mut header = serde_json::to_vec(&header)?;
    // The data starts on a cache line.
    header.resize((size_of::<u64>() + header.len()).next_multiple_of(64) - size_of::<u64>(), b' ');
    if header.len() > MAX_HEADER {
        return Err(io::Error::other(format!("its header would be above the limit of {MAX_HEADER} bytes")));
    }

    let mut summing = flate2::CrcWriter::new(sink);
    summing.write_all(&(header.len() as u64).to_le_bytes())?;
    summing.write_all(&header)?;
    ordered.iter().try_for_each(|(_, array)| array.write_to(&mut summing))?;
    if with_checksum {
        summing.write_all(&summing.crc().sum().to_le_bytes())?;
    }
    Ok(())
}

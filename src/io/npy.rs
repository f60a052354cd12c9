//! NumPy's npy: a magic number, a version, a Python dictionary that describes the array, and its values.
//!
//! The crates for it allocate whatever a header claims, and their parser of Python needs a C compiler.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::detect::NPY_MAGIC;
use super::entry::{Data, name_after};
use super::limits::check_axes;
use super::replace::require_values;
use super::stored::{Stored, check_length};
use super::{Entry, Parsed, replace};
use crate::backend::{Array, ByteOrder, Bytes};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Element};
use crate::shape::Shape;
use crate::tensor::Tensor;

/// NumPy's own limit on the dictionary.
const MAX_DICTIONARY: usize = 10_000;
pub(super) const LONGEST_HEADER: usize = 12 + MAX_DICTIONARY;

const TYPES: [(&str, Stored); 12] = [
    ("f2", Stored::As(DType::F16)),
    ("f4", Stored::As(DType::F32)),
    ("f8", Stored::As(DType::F64)),
    ("i1", Stored::I8),
    ("i2", Stored::I16),
    ("i4", Stored::As(DType::I32)),
    ("i8", Stored::As(DType::I64)),
    ("u1", Stored::As(DType::U8)),
    ("u2", Stored::U16),
    ("u4", Stored::As(DType::U32)),
    ("u8", Stored::As(DType::U64)),
    ("b1", Stored::As(DType::Bool)),
];

pub(super) struct Header {
    pub stored: Stored,
    pub order: ByteOrder,
    pub shape: Vec<usize>,
    pub is_column_major: bool,
    pub len: usize,
    pub data_len: usize,
}

impl Header {
    pub fn parse(bytes: &[u8]) -> Parsed<Self> {
        const TRUNCATED: &str = "it is truncated: it ends inside its npy header";
        let (length, rest) = match bytes.strip_prefix(NPY_MAGIC).ok_or("it is no npy file")? {
            &[1, _, a, b, ref rest @ ..] => (u32::from_le_bytes([a, b, 0, 0]) as usize, rest),
            &[2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]) as usize, rest),
            [] | [1..=3, ..] => return Err(TRUNCATED.to_owned()),
            [version, ..] => return Err(format!("it has npy version {version}, and only 1 to 3 are known")),
        };
        if length > MAX_DICTIONARY {
            return Err(format!(
                "it claims an npy header of {length} bytes, and the limit is {MAX_DICTIONARY}"
            ));
        }
        let text = String::from_utf8_lossy(rest.get(..length).ok_or(TRUNCATED)?);
        let len = bytes.len() - rest.len() + length;
        let Dictionary { descr, fortran_order: is_column_major, shape } =
            serde_json::from_str(&as_json(&text)).map_err(|_| "its npy header is damaged")?;
        let descr = descr.as_str().unwrap_or("record").to_owned();
        let order = if descr.starts_with('>') { ByteOrder::Big } else { ByteOrder::Little };
        let known =
            TYPES.into_iter().find(|(code, _)| descr.trim_start_matches(['<', '>', '|', '=']) == *code);
        let stored = known.map_or(Stored::Other(descr), |(_, stored)| stored);
        Ok(Self { data_len: stored.bytes(&shape)?, stored, order, shape, is_column_major, len })
    }

    /// Fails unless a file of `len` bytes holds the values. NumPy also reads the first of several in one file.
    pub fn check(&self, len: usize) -> Parsed<()> {
        check_length(self.data_len, len.saturating_sub(self.len).min(self.data_len))
    }

    pub fn into_entry(self, name: String, data: Data, path: &Arc<Path>) -> Entry {
        let Self { stored, order, shape, is_column_major, .. } = self;
        Entry { name, shape, stored, order, is_column_major, data, precision: None, path: path.clone() }
    }
}

#[derive(serde::Deserialize)]
struct Dictionary {
    /// A list, for records.
    descr: Value,
    fortran_order: bool,
    shape: Vec<usize>,
}

/// Respells the Python literals that NumPy writes. Escapes, which only the fields of records have, are dropped.
fn as_json(python: &str) -> String {
    let (mut json, mut letters) = (String::new(), python.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '\'' | '"' => {
                let mut text = String::new();
                while let Some(inner) = letters.next().filter(|&inner| inner != letter) {
                    text.extend(if inner == '\\' { letters.next() } else { Some(inner) });
                }
                json += &Value::String(text).to_string();
            }
            ')' | ']' | '}' => {
                json.truncate(json.trim_end_matches(',').len());
                json.push(if letter == '}' { '}' } else { ']' });
            }
            '(' => json.push('['),
            // Python 2 wrote long integers as `3L`.
            'L' | ' ' | '\n' => {}
            other => json.push(other.to_ascii_lowercase()),
        }
    }
    json
}

pub(super) fn read(bytes: &Bytes, path: &Arc<Path>) -> Parsed<Entry> {
    let header = Header::parse(bytes)?;
    header.check(bytes.len())?;
    let data = bytes.part(header.len, header.data_len).ok_or("it is truncated")?;
    Ok(header.into_entry(name_after(path), Data::Copied(data), path))
}

/// NumPy has no bf16, and f32 holds each exactly.
pub(super) fn storable(node: &Node) -> Node {
    if node.dtype() == DType::BF16 { node.widened() } else { node.clone() }
}

/// `narrow` is the code of an integer type of one or two bytes, for an array of i32 whose values fit it.
pub(super) fn write(array: &Array, narrow: Option<&str>, sink: &mut dyn Write) -> io::Result<()> {
    check_axes(array.layout().shape.len()).map_err(io::Error::other)?;
    let stored = Stored::As(array.dtype());
    let (code, _) = TYPES.into_iter().find(|(_, theirs)| *theirs == stored).expect("the array is storable");
    let code = narrow.unwrap_or(code);
    let is_byte = code.ends_with('1');
    let order = if is_byte { '|' } else { '<' };
    let sizes: String = array.layout().shape.iter().map(|size| format!("{size},")).collect();
    let text = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    let before = NPY_MAGIC.len() + 4;
    let length = (before + text.len() + 1).next_multiple_of(64) - before;
    sink.write_all(
        &[NPY_MAGIC, &[1, 0], &u16::try_from(length).map_err(io::Error::other)?.to_le_bytes()].concat(),
    )?;
    writeln!(sink, "{text:0$}", length - 1)?;
    if narrow.is_none() {
        return array.write_to(sink);
    }
    let size = if is_byte { 1 } else { 2 };
    for chunk in array.dense::<i32>().map_err(io::Error::other)?.chunks(1 << 16) {
        let low_bytes = chunk.iter().flat_map(|value| value.to_le_bytes().into_iter().take(size));
        sink.write_all(&low_bytes.collect::<Vec<u8>>())?;
    }
    Ok(())
}

/// Saves one tensor as an npy file, for `numpy.load`. `bf16` is saved as `f32`.
///
/// # Errors
/// If the tensor cannot be evaluated or the file written. A file that was there is then as it was.
pub fn save_npy<S: Shape, T: Element>(path: impl AsRef<Path>, tensor: &Tensor<S, T>) -> Result<()> {
    require_values(tensor.node(), path.as_ref())?;
    let array = storable(tensor.node()).array()?;
    replace(path.as_ref(), &mut |file| write(&array, None, file))
}

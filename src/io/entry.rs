//! One tensor of a file: what the header says of it, and how its values are read.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::member::Member;
use super::safetensors::Sealed;
use super::stored::Stored;
use crate::backend::{Array, ByteOrder, Bytes};
use crate::error::{Error, Escaped, Result, short_name};
use crate::graph::{Node, Weights};
use crate::ir::{DType, Encoding};
use crate::memory::try_collect;
use crate::tensor::on_cpu;

/// What a reader of one format finds.
#[derive(Default)]
pub(super) struct Contents {
    pub entries: Vec<Entry>,
    pub metadata: BTreeMap<String, String>,
    pub sealed: Option<Arc<Sealed>>,
}

impl From<Vec<Entry>> for Contents {
    fn from(entries: Vec<Entry>) -> Self {
        Self { entries, ..Self::default() }
    }
}

#[derive(Clone)]
pub(super) enum Data {
    /// Tensors may use these bytes where they are.
    Shared(Bytes),
    /// Other programs overwrite such files in place, so tensors get a copy.
    Copied(Bytes),
    /// Even a model uses these where they are.
    Mapped(Bytes),
    Zipped(Member),
    /// From other tensors.
    Made(Arc<dyn Fn() -> Result<Bytes> + Send + Sync>),
}

/// A tensor in a [`TensorFile`](super::TensorFile). It prints like `name f32 [2, 3]`, with any control characters
/// in the name spelt out.
#[derive(Clone)]
pub struct Entry {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) stored: Stored,
    pub(super) order: ByteOrder,
    pub(super) is_column_major: bool,
    pub(super) data: Data,
    /// The precision of the layer that it was saved from, where the file names one.
    pub(super) precision: Option<String>,
    /// The file or the shard that holds it.
    pub(super) path: Arc<Path>,
}

impl Entry {
    /// Its name. The one tensor of an npy or IDX file is named after the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size of each axis.
    pub fn sizes(&self) -> &[usize] {
        &self.shape
    }

    /// The element type that holds its values exactly: `i32` for `i8` and `i16`, `u32` for `u16`, and `f32` for quantized blocks. `None` for
    /// what cannot be read, such as strings and complex numbers.
    pub fn dtype(&self) -> Option<DType> {
        match self.stored {
            Stored::As(dtype) => Some(dtype),
            Stored::I8 | Stored::I16 => Some(DType::I32),
            Stored::U16 => Some(DType::U32),
            Stored::Encoded(_) => Some(DType::F32),
            Stored::Other(_) => None,
        }
    }

    pub(crate) fn encoding(&self) -> Option<Encoding> {
        if let Stored::Encoded(encoding) = self.stored { Some(encoding) } else { None }
    }

    /// The precision of the layer that it was saved from, where the file names one.
    pub(crate) fn precision(&self) -> Option<&str> {
        self.precision.as_deref()
    }

    /// The name of its element type, if that cannot be read.
    pub(crate) fn unreadable_type(&self) -> Option<&str> {
        if let Stored::Other(name) = &self.stored { Some(name) } else { None }
    }

    pub(super) fn bytes(&self) -> Result<Bytes> {
        match &self.data {
            Data::Shared(bytes) | Data::Copied(bytes) | Data::Mapped(bytes) => Ok(bytes.clone()),
            Data::Zipped(member) => member.read(|problem| self.error(problem)),
            Data::Made(make) => make(),
        }
    }

    /// Its blocks for a model to keep, if they are of `encoding` and run along its rows.
    pub(crate) fn blocks(&self, encoding: Encoding) -> Result<Option<Node>> {
        if self.encoding() != Some(encoding) || self.is_column_major {
            return Ok(None);
        }
        let share = !matches!(self.data, Data::Shared(_) | Data::Copied(_));
        self.blocks_as(encoding, &self.shape, share).map(Some)
    }

    fn blocks_as(&self, encoding: Encoding, shape: &[usize], share: bool) -> Result<Node> {
        let (&cols, rows) = shape.split_last().expect("blocks lie along an axis");
        let shape = [rows, &[cols / encoding.values, encoding.bytes]].concat();
        Array::from_bytes(&self.bytes()?, self.order, DType::U8, &shape, share).map(on_cpu)
    }

    pub(crate) fn error(&self, problem: impl fmt::Display) -> Error {
        Error::file(&self.path, format!("the tensor `{}` {problem}", short_name(&self.name)))
    }

    /// Its values as `dtype`, in memory of their own unless `share` allows otherwise.
    pub(crate) fn read(&self, dtype: DType, share: bool) -> Result<Node> {
        let share = match self.data {
            Data::Shared(_) => share,
            Data::Copied(_) => false,
            Data::Mapped(_) | Data::Zipped(_) | Data::Made(_) => true,
        };
        let bytes = self.bytes()?;
        let mut shape = self.shape.clone();
        if self.is_column_major {
            shape.reverse();
        }
        let pairs = || {
            let read = if self.order == ByteOrder::Little { u16::from_le_bytes } else { u16::from_be_bytes };
            bytes.as_chunks().0.iter().map(move |&pair| read(pair))
        };
        let array = match &self.stored {
            &Stored::As(stored) => Array::from_bytes(&bytes, self.order, stored, &shape, share)?,
            Stored::I8 => {
                Array::from_vec(try_collect(bytes.iter().map(|&byte| i32::from(byte as i8)))?, &shape)
            }
            Stored::I16 => Array::from_vec(try_collect(pairs().map(|bits| i32::from(bits as i16)))?, &shape),
            Stored::U16 => Array::from_vec(try_collect(pairs().map(u32::from))?, &shape),
            &Stored::Encoded(encoding) => {
                Weights { node: self.blocks_as(encoding, &shape, true)?, encoding: Some(encoding) }
                    .decoded()
                    .array()?
            }
            Stored::Other(name) => {
                return Err(
                    self.error(format_args!("has the element type {name}, which tensors cannot hold"))
                );
            }
        };
        if let Some(value) = super::convert::first_out_of_range(&array, dtype) {
            return Err(self.error(format_args!("holds {value}, which does not fit {dtype}")));
        }
        let mut node = on_cpu(array).cast(dtype);
        if self.is_column_major {
            node = node.permute(&(0..shape.len()).rev().collect::<Vec<_>>());
        }
        // Evaluated now, it no longer holds the bytes that it was converted from.
        let array = node.array()?;
        if matches!(self.data, Data::Mapped(_)) && self.stored != Stored::As(dtype) {
            bytes.release();
        }
        Ok(on_cpu(array))
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stored = match &self.stored {
            Stored::As(dtype) => dtype.to_string(),
            Stored::Other(name) => Escaped(name).to_string(),
            Stored::Encoded(encoding) => encoding.name.to_owned(),
            narrow => format!("{narrow:?}").to_lowercase(),
        };
        write!(f, "{} {stored} {:?}", Escaped(&self.name), self.shape)
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The name of a file's only tensor: the file's own, without the extensions of its format.
pub(super) fn name_after(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut stem = &name[..];
    for extension in [".gz", ".npy", ".idx"] {
        stem = stem.strip_suffix(extension).unwrap_or(stem);
    }
    stem.to_owned()
}

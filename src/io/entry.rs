//! One tensor of a file: what the header says of it, and how its values are read.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::Parsed;
use crate::backend::{Array, ByteOrder, Bytes};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::DType;
use crate::tensor::on_cpu;

/// NumPy's own limit.
const MAX_AXES: usize = 64;

/// An element type as files have it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Stored {
    As(DType),
    I8,
    I16,
    U16,
    /// One that no tensor can hold. The file's other tensors can still be read.
    Other(String),
}

impl Stored {
    /// The bytes of a tensor of this type. Those of another type are never read, and count as none.
    pub fn bytes(&self, shape: &[usize]) -> Parsed<usize> {
        if shape.len() > MAX_AXES {
            return Err(format!(
                "its header claims a tensor of {} axes, and the limit is {MAX_AXES}",
                shape.len()
            ));
        }
        let size = match self {
            Self::As(dtype) => dtype.size(),
            Self::I8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::Other(_) => 0,
        };
        // The other axes of an empty tensor still make its strides.
        let most = shape.iter().try_fold(size, |bytes, &axis| bytes.checked_mul(axis.max(1)));
        match most.filter(|&bytes| isize::try_from(bytes).is_ok()) {
            None => Err(format!("its header claims a tensor of shape {shape:?}, which no file can hold")),
            Some(_) if shape.contains(&0) => Ok(0),
            Some(bytes) => Ok(bytes),
        }
    }
}

#[derive(Clone)]
pub(super) enum Data {
    /// Tensors may use these bytes where they are.
    Shared(Bytes),
    /// Other programs overwrite such files in place, so tensors get a copy.
    Copied(Bytes),
    Zipped(super::npz::Member),
}

/// A tensor in a [`TensorFile`](super::TensorFile). It prints like `name f32 [2, 3]`.
#[derive(Clone)]
pub struct Entry {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) stored: Stored,
    pub(super) order: ByteOrder,
    pub(super) is_column_major: bool,
    pub(super) data: Data,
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

    /// The element type that holds its values exactly: `i32` for `i8` and `i16`, and `u32` for `u16`. `None` for
    /// what cannot be read, such as strings and complex numbers.
    pub fn dtype(&self) -> Option<DType> {
        match self.stored {
            Stored::As(dtype) => Some(dtype),
            Stored::I8 | Stored::I16 => Some(DType::I32),
            Stored::U16 => Some(DType::U32),
            Stored::Other(_) => None,
        }
    }

    pub(crate) fn error(&self, problem: impl fmt::Display) -> Error {
        Error::file(&self.path, format!("the tensor `{}` {problem}", self.name))
    }

    /// Its values as `dtype`, in memory of their own unless `share` allows otherwise.
    pub(crate) fn read(&self, dtype: DType, share: bool) -> Result<Node> {
        let (bytes, share) = match &self.data {
            Data::Shared(bytes) => (bytes.clone(), share),
            Data::Copied(bytes) => (bytes.clone(), false),
            Data::Zipped(member) => (member.read().map_err(|problem| self.error(problem))?, true),
        };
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
            Stored::I8 => Array::from_vec(bytes.iter().map(|&byte| i32::from(byte as i8)).collect(), &shape),
            Stored::I16 => Array::from_vec(pairs().map(|bits| i32::from(bits as i16)).collect(), &shape),
            Stored::U16 => Array::from_vec(pairs().map(u32::from).collect(), &shape),
            Stored::Other(name) => {
                return Err(
                    self.error(format_args!("has the element type {name}, which tensors cannot hold"))
                );
            }
        };
        if let Some(value) = super::convert::first_misfit(&array, dtype) {
            return Err(self.error(format_args!("holds {value}, which does not fit {dtype}")));
        }
        let mut node = on_cpu(array).cast(dtype);
        if self.is_column_major {
            node = node.permute(&(0..shape.len()).rev().collect::<Vec<_>>());
        }
        // Evaluated now, it no longer holds the bytes that it was converted from.
        node.array().map(on_cpu)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stored = match &self.stored {
            Stored::As(dtype) => dtype.to_string(),
            Stored::Other(name) => name.clone(),
            narrow => format!("{narrow:?}").to_lowercase(),
        };
        write!(f, "{} {stored} {:?}", self.name, self.shape)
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
    [".gz", ".npy", ".idx"]
        .iter()
        .fold(&name[..], |name, end| name.strip_suffix(end).unwrap_or(name))
        .to_owned()
}

/// Fails unless the file holds just the bytes of data that its header claims.
pub(super) fn check_length(claimed: usize, held: usize) -> Parsed<()> {
    match held.cmp(&claimed) {
        std::cmp::Ordering::Equal => Ok(()),
        std::cmp::Ordering::Less => {
            Err(format!("it is truncated: its header claims {claimed} bytes of data, but it holds {held}"))
        }
        std::cmp::Ordering::Greater => Err(format!(
            "it is damaged: it holds more than the {claimed} bytes of data that its header claims"
        )),
    }
}

/// Fails if `packed` deflated bytes cannot unpack to `claimed`.
pub(super) fn check_deflated_length(claimed: usize, packed: usize) -> Parsed<()> {
    /// A match of 258 bytes takes at least two bits.
    const BEST_RATIO: usize = 1032;
    if claimed / BEST_RATIO > packed {
        return Err(format!(
            "it is truncated: its header claims {claimed} bytes of data, but it holds only {packed} compressed ones"
        ));
    }
    Ok(())
}

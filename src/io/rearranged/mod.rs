//! Tensors that are made of others in a file, for formats that lay a model out in another way than we do. Rows move as
//! they are stored, so quantized ones stay so, and only once they are read.

mod recoded;

use std::sync::Arc;

use super::entry::Data;
use super::stored::Stored;
use super::{Entry, TensorFile};
use crate::backend::{Array, ByteOrder, Bytes};
use crate::error::{Error, Result};
use crate::ir::{DType, Element, count};
use crate::memory::try_with_capacity;
use crate::shape::Shape;
use crate::tensor::Tensor;

impl Entry {
    /// Under another name, for [`TensorFile::with_entries`].
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// As a matrix: all axes but the last become one. A tensor that is stored by columns stays as it is.
    #[must_use]
    pub fn flattened(self) -> Self {
        let Some((&cols, rows)) = self.shape.split_last().filter(|_| !self.is_column_major) else {
            return self;
        };
        Self { shape: vec![count(rows), cols], ..self }
    }

    /// The same values in another shape. The rows of a quantized one must still be whole blocks.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let bytes = self.stored.bytes(shape).ok();
        if self.is_column_major || bytes.is_none() || bytes != self.stored.bytes(&self.shape).ok() {
            return Err(self.error(format_args!("cannot be read in the shape {shape:?}")));
        }
        Ok(Self { shape: shape.to_vec(), ..self.clone() })
    }

    /// A tensor of three axes with its last two swapped.
    pub(crate) fn with_matrices_transposed(&self) -> Self {
        let (old, dtype) = (self.clone(), self.dtype().unwrap_or(DType::F32));
        let transpose = move || {
            let values = old.read(dtype, true)?.t();
            bytes_of(&values.reshape(&[values.len()]).array()?)
        };
        let mut transposed = self.made_as(dtype, transpose);
        transposed.shape.swap(1, 2);
        transposed
    }

    /// One of this name and shape, whose elements `make` gives by rows, in little-endian order.
    fn made_as(&self, dtype: DType, make: impl Fn() -> Result<Bytes> + Send + Sync + 'static) -> Self {
        Self {
            stored: Stored::As(dtype),
            order: ByteOrder::Little,
            is_column_major: false,
            data: Data::Made(Arc::new(make)),
            ..self.clone()
        }
    }

    /// Its row `i` is the row `source(i)` of this one, along the first axis.
    pub(crate) fn reordered(&self, source: impl Fn(usize) -> usize + Send + Sync + 'static) -> Self {
        self.selected(self.shape.first().copied().unwrap_or(0), source)
    }

    /// With `len` rows along the first axis, of which the row `i` is the row `source(i)` of this one. Quantized rows
    /// stay so. Reading it is an error if a row is out of range, or this one is stored by columns.
    #[must_use]
    pub fn selected(&self, len: usize, source: impl Fn(usize) -> usize + Send + Sync + 'static) -> Self {
        let old = self.clone();
        let reorder = move || {
            let is_by_rows = match old.shape.len() {
                0 => false,
                1 => old.encoding().is_none(),
                _ => !old.is_column_major,
            };
            if !is_by_rows {
                return Err(old.error("is not stored by rows, so none can be selected"));
            }
            let (bytes, rows) = (old.bytes()?, old.shape[0]);
            let row_bytes = bytes.len().checked_div(rows).unwrap_or(0);
            let mut new = try_with_capacity(len.saturating_mul(row_bytes))?;
            for row in (0..len).map(&source) {
                if row >= rows {
                    return Err(old.error(format_args!("has {rows} rows, and so no row {row}")));
                }
                new.extend_from_slice(&bytes[row * row_bytes..][..row_bytes]);
            }
            bytes.release();
            Ok(Bytes::new(new))
        };
        let mut shape = self.shape.clone();
        if let Some(rows) = shape.first_mut() {
            *rows = len;
        }
        Self { shape, data: Data::Made(Arc::new(reorder)), ..self.clone() }
    }

    /// Matrices of one shape and type, one below the other, under the name of the first. Quantized ones stay so.
    ///
    /// # Errors
    /// If there are none, they differ, or one is stored by columns.
    pub fn stacked(parts: Vec<Self>) -> Result<Self> {
        let Some(first) = parts.first().cloned() else {
            return Err(Error::shape("stacked", "there are no tensors to stack"));
        };
        let is_unlike = |part: &&Self| {
            (&part.shape, &part.stored, part.order) != (&first.shape, &first.stored, first.order)
                || part.shape.len() != 2
                || part.is_column_major
        };
        if let Some(part) = parts.iter().find(is_unlike) {
            return Err(part.error(format_args!("must be a matrix like `{first}`")));
        }
        let shape = vec![first.shape[0].saturating_mul(parts.len()), first.shape[1]];
        let join = move || {
            let parts = parts.iter().map(Self::bytes).collect::<Result<Vec<_>>>()?;
            let mut all = try_with_capacity(parts.iter().map(|part| part.len()).sum())?;
            for part in parts {
                all.extend_from_slice(&part);
                part.release();
            }
            Ok(Bytes::new(all))
        };
        Ok(Self { shape, data: Data::Made(Arc::new(join)), ..first })
    }

    /// Whether it has other sizes or other values than `other`.
    ///
    /// # Errors
    /// If either cannot be read.
    pub fn differs_from(&self, other: &Self) -> Result<bool> {
        if self.sizes() != other.sizes() {
            return Ok(true);
        }
        // In their own type they are compared where they lie.
        let dtype = self.dtype().filter(|_| self.dtype() == other.dtype()).unwrap_or(DType::F32);
        let differences = self.read(dtype, true)?.ne(&other.read(dtype, true)?).cast(DType::F32).total();
        Ok(differences.array()?.get::<f32>(0) > 0.0)
    }

    /// As f32, with `change` applied to each value.
    pub(crate) fn mapped(&self, change: fn(f32) -> f32) -> Self {
        let old = self.clone();
        let apply = move || {
            let values = old.read(DType::F32, true)?.array()?.to_vec::<f32>()?;
            let mut bytes = try_with_capacity(size_of_val(&values[..]))?;
            bytes.extend(values.into_iter().flat_map(|value| change(value).to_le_bytes()));
            Ok(Bytes::new(bytes))
        };
        self.made_as(DType::F32, apply)
    }
}

/// By rows, in little-endian order.
fn bytes_of(values: &Array) -> Result<Bytes> {
    let len = values.layout().len().saturating_mul(values.dtype().size());
    let mut bytes = try_with_capacity(len)?;
    values.write_to(&mut bytes).map_err(|_| Error::out_of_memory(len))?;
    Ok(Bytes::new(bytes))
}

impl TensorFile {
    /// The same file with one more tensor, which takes the place of any that has its name. The file on disk stays as it is.
    ///
    /// # Errors
    /// As for [`Tensor::eval`].
    pub fn with<S: Shape, T: Element>(&self, name: impl Into<String>, tensor: &Tensor<S, T>) -> Result<Self> {
        self.with_values(name.into(), &tensor.node().array()?)
    }

    fn with_values(&self, name: String, values: &Array) -> Result<Self> {
        let mut entries: Vec<Entry> =
            self.entries().iter().filter(|entry| entry.name != name).cloned().collect();
        entries.push(Entry {
            name,
            shape: values.layout().shape.to_vec(),
            stored: Stored::As(values.dtype()),
            order: ByteOrder::Little,
            is_column_major: false,
            data: Data::Copied(bytes_of(values)?),
            precision: None,
            path: self.path().into(),
        });
        self.with_entries(entries)
    }
}

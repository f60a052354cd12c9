//! Tensors that are made of others in a file, for formats that lay a model out in another way than we do. Rows move as
//! they are stored, so quantized ones stay so, and only once they are read.

use std::panic::RefUnwindSafe;
use std::sync::Arc;

use super::Entry;
use super::entry::Data;
use super::stored::Stored;
use crate::backend::{Array, ByteOrder, Bytes, try_with_capacity};
use crate::error::{Error, Result};
use crate::ir::{DType, count};

impl Entry {
    pub(crate) fn named(self, name: String) -> Self {
        Self { name, ..self }
    }

    /// As a matrix: all axes but the last become one.
    pub(crate) fn flattened(self) -> Self {
        let Some((&cols, rows)) = self.shape.split_last().filter(|_| !self.is_column_major) else {
            return self;
        };
        Self { shape: vec![count(rows), cols], ..self }
    }

    /// Its row `i` is the row `source(i)` of this one, along the first axis.
    pub(crate) fn reordered(
        &self,
        source: impl Fn(usize) -> usize + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        self.selected(self.shape.first().copied().unwrap_or(0), source)
    }

    /// The same with `len` rows, which need not be all.
    pub(crate) fn selected(
        &self,
        len: usize,
        source: impl Fn(usize) -> usize + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        let old = self.clone();
        let reorder = move || {
            let bytes = old.bytes()?;
            let row_bytes = bytes.len().checked_div(old.shape.first().copied().unwrap_or(0)).unwrap_or(0);
            let mut new = try_with_capacity(len * row_bytes)?;
            for row in 0..len {
                new.extend_from_slice(&bytes[source(row) * row_bytes..][..row_bytes]);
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

    /// Matrices of one shape and type, one below the other.
    pub(crate) fn stacked(parts: Vec<Self>) -> Result<Self> {
        let first = parts[0].clone();
        let is_unlike = |part: &&Self| {
            (&part.shape, &part.stored) != (&first.shape, &first.stored)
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

    /// Under this name, with `values` in place of its own.
    pub(crate) fn holding(&self, name: String, values: &Array) -> Result<Self> {
        let len = values.layout().len() * values.dtype().size();
        let mut bytes = try_with_capacity(len)?;
        values.write_to(&mut bytes).map_err(|_| Error::out_of_memory(len))?;
        Ok(Self {
            name,
            shape: values.layout().shape.to_vec(),
            stored: Stored::As(values.dtype()),
            order: ByteOrder::Little,
            is_column_major: false,
            data: Data::Copied(Bytes::new(bytes)),
            precision: None,
            path: self.path.clone(),
        })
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
        Self {
            stored: Stored::As(DType::F32),
            order: ByteOrder::Little,
            is_column_major: false,
            data: Data::Made(Arc::new(apply)),
            ..self.clone()
        }
    }
}

//! Evaluated tensors.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use super::block::Block;
use super::{Origin, Storage};
use crate::error::Result;
use crate::ir::{DType, Element, Layout};
use crate::memory::try_with_capacity;

/// An evaluated tensor: a view of initialized storage. Its elements can be read only [`on_host`](Self::on_host).
#[derive(Clone)]
pub struct Array {
    pub(in crate::backend) storage: Arc<Storage>,
    pub(in crate::backend) layout: Layout,
    pub(in crate::backend) dtype: DType,
}

impl Array {
    pub fn from_vec<T: Element>(values: Vec<T>, shape: &[usize]) -> Self {
        let layout = Layout::dense(shape);
        assert_eq!(values.len(), layout.len());
        let block = Block::of_vec(values);
        let bytes = block.bytes;
        Self { storage: Arc::new(Storage::new(block, bytes, Origin::User)), layout, dtype: T::DTYPE }
    }

    pub fn storage(&self) -> &Arc<Storage> {
        &self.storage
    }

    /// Leaves one of no elements in its place.
    pub fn take(&mut self) -> Self {
        static EMPTY: LazyLock<Array> = LazyLock::new(|| Array::from_vec(Vec::<u8>::new(), &[0]));
        std::mem::replace(self, EMPTY.clone())
    }

    /// Lets go of the storage.
    pub fn vacate(self) -> Vacated {
        Vacated { storage: Arc::as_ptr(&self.storage).addr(), layout: self.layout, dtype: self.dtype }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub(in crate::backend) fn elements<T: Element>(&self) -> &[T] {
        assert_eq!(self.dtype, T::DTYPE);
        // SAFETY: an array's storage is filled with elements of its dtype, and not written while `self` holds it.
        unsafe {
            std::slice::from_raw_parts(self.storage.start().cast(), self.storage.bytes() / size_of::<T>())
        }
    }

    /// The `index`-th element in row-major order.
    pub fn get<T: Element>(&self, index: usize) -> T {
        self.elements()[self.layout.address(index) as usize]
    }

    /// The elements in row-major order, copied only if they do not lie so.
    pub fn dense<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        match self.layout.len() {
            len @ 1.. if self.layout.is_contiguous() => {
                Ok(self.elements()[self.layout.offset as usize..][..len].into())
            }
            _ => self.to_vec().map(Cow::Owned),
        }
    }

    /// The elements in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let elements = self.elements::<T>();
        let len = self.layout.len();
        let mut values = try_with_capacity(len)?;
        self.layout.coalesced().for_each_run(0, len, |start, stride, length| match stride {
            1 => values.extend_from_slice(&elements[start as usize..][..length]),
            _ => values.extend((0..length as isize).map(|i| elements[(start + i * stride) as usize])),
        });
        Ok(values)
    }
}

/// An array without its hold on its storage.
#[derive(Clone)]
pub struct Vacated {
    /// Its address.
    storage: usize,
    layout: Layout,
    dtype: DType,
}

impl Vacated {
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The array again, from the same storage.
    pub fn refill(self, storage: Arc<Storage>) -> Array {
        assert_eq!(Arc::as_ptr(&storage).addr(), self.storage);
        Array { storage, layout: self.layout, dtype: self.dtype }
    }
}

//! The bytes of a file, mapped or in memory, and arrays to and from them.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use super::{Array, Storage};
use crate::error::Result;
use crate::ir::{DType, Element, Layout, with_element};

enum Owner {
    Mapped(Mmap),
    Held(Cow<'static, [u8]>),
}

/// A part of a file's contents. Cloning it copies nothing.
#[derive(Clone)]
pub struct Bytes {
    owner: Arc<Owner>,
    range: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    pub const NATIVE: Self = if cfg!(target_endian = "little") { Self::Little } else { Self::Big };
}

impl Bytes {
    pub fn new(bytes: impl Into<Cow<'static, [u8]>>) -> Self {
        let bytes = bytes.into();
        Self { range: 0..bytes.len(), owner: Arc::new(Owner::Held(bytes)) }
    }

    /// Maps the file, or reads what cannot be mapped, such as a pipe.
    pub fn of_file(path: &Path) -> io::Result<Self> {
        let mut file = File::open(path)?;
        // SAFETY: the mapping is only read. That no other program changes the file in place meanwhile cannot be
        // checked, and is documented on `TensorFile`. This library replaces files by renaming, which leaves it alone.
        match unsafe { Mmap::map(&file) } {
            Ok(map) if !map.is_empty() => {
                Ok(Self { range: 0..map.len(), owner: Arc::new(Owner::Mapped(map)) })
            }
            _ => {
                let mut bytes = Vec::new();
                file.read_to_end(&mut bytes)?;
                Ok(Self::new(bytes))
            }
        }
    }

    /// `None` if it reaches past the end.
    pub fn part(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= self.len())?;
        Some(Self { owner: self.owner.clone(), range: self.range.start + start..self.range.start + end })
    }

    /// The part that `slice` borrows, if it lies within these bytes.
    pub fn part_under(&self, slice: &[u8]) -> Option<Self> {
        self.part(slice.as_ptr().addr().checked_sub(self.as_ptr().addr())?, slice.len())
    }

    /// Lets the system take these pages out of the process, so that a file that was copied does not count twice.
    pub fn release(&self) {
        #[cfg(unix)]
        if let Owner::Mapped(map) = &*self.owner {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the mapping is shared and never written, so its pages come back from the file unchanged.
            let _ = unsafe { map.unchecked_advise_range(advice, self.range.start, self.len()) };
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.owner {
            Owner::Mapped(map) => &map[self.range.clone()],
            Owner::Held(bytes) => &bytes[self.range.clone()],
        }
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

fn reverse_each(bytes: &mut [u8], size: usize) {
    bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
}

impl Array {
    /// The row-major elements in `bytes`. With `share`, it uses them where they are if they can serve as they are.
    pub fn from_bytes(
        bytes: &Bytes,
        order: ByteOrder,
        dtype: DType,
        shape: &[usize],
        share: bool,
    ) -> Result<Self> {
        let layout = Layout::dense(shape);
        let size = dtype.size();
        assert_eq!(Some(bytes.len()), layout.len().checked_mul(size));
        let is_native = order == ByteOrder::NATIVE || size == 1;
        // Every pattern of bits is a number, but only two are booleans.
        let storage =
            if share && is_native && dtype != DType::Bool && bytes.as_ptr().addr().is_multiple_of(size) {
                Storage::borrowing(bytes.clone())
            } else {
                let storage = Storage::copying(bytes, |copy| match dtype {
                    DType::Bool => copy.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0)),
                    _ if is_native => {}
                    _ => reverse_each(copy, size),
                })?;
                bytes.release();
                storage
            };
        Ok(Self { storage: Arc::new(storage), layout, dtype })
    }

    /// Writes the elements in row-major order, little-endian.
    pub fn write_to(&self, sink: &mut dyn Write) -> io::Result<()> {
        with_element!(self.dtype, T => write(&self.dense::<T>().map_err(io::Error::other)?, sink))
    }
}

fn write<T: Element>(elements: &[T], sink: &mut dyn Write) -> io::Result<()> {
    // SAFETY: no element type has padding, and bytes need no alignment.
    let bytes = unsafe { std::slice::from_raw_parts(elements.as_ptr().cast::<u8>(), size_of_val(elements)) };
    if ByteOrder::NATIVE == ByteOrder::Little {
        return sink.write_all(bytes);
    }
    bytes.chunks(1 << 16).try_for_each(|chunk| {
        let mut swapped = chunk.to_vec();
        reverse_each(&mut swapped, size_of::<T>());
        sink.write_all(&swapped)
    })
}

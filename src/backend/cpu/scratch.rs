//! Memory that each thread keeps for itself between kernels.

use std::cell::RefCell;
use std::mem::MaybeUninit;

use crate::backend::storage::CacheLine;

thread_local! {
    /// A stack, so that uses can nest, and each depth finds the memory that it used last.
    static SPARE: RefCell<Vec<Vec<MaybeUninit<CacheLine>>>> = const { RefCell::new(Vec::new()) };
}

/// Uninitialized memory, aligned to a cache line, until this is dropped.
pub(super) struct Scratch(Vec<MaybeUninit<CacheLine>>);

impl Scratch {
    pub fn new(bytes: usize) -> Self {
        let mut lines = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        lines.reserve_exact(bytes.div_ceil(size_of::<CacheLine>()));
        Self(lines)
    }

    pub fn start<T>(&mut self) -> *mut T {
        self.0.as_mut_ptr().cast()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.0)));
    }
}

/// Lays out parts of one block of memory, each on a cache line.
#[derive(Default)]
pub(super) struct Parts {
    pub bytes: usize,
}

impl Parts {
    /// The offset of a new part.
    pub fn add(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        self.bytes += bytes.next_multiple_of(size_of::<CacheLine>());
        offset
    }
}

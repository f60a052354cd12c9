//! One piece of the host's memory, as the system has given it.

use std::any::Any;
use std::mem::MaybeUninit;

use super::pool::release_spare;
use crate::backend::{Bytes, profile};
use crate::error::{Error, Result};

/// From this size on, memory is mapped directly, in huge pages where the system has them.
const MAPPED_FROM: usize = 1 << 20;
const ZEROS_MAPPED_FROM: usize = 1 << 17;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(in crate::backend) struct CacheLine(pub [u32; 16]);

pub(super) struct Block {
    pub start: *mut u8,
    pub bytes: usize,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: `start` points into `_owner`, which is `Send + Sync`, and is written only by whoever holds the block alone.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    pub fn empty() -> Self {
        Self { start: std::ptr::null_mut(), bytes: 0, _owner: Box::new(()) }
    }

    pub fn of_vec<T: Send + Sync + 'static>(mut values: Vec<T>) -> Self {
        Self { start: values.as_mut_ptr().cast(), bytes: size_of_val(&values[..]), _owner: Box::new(values) }
    }

    /// It must never be written.
    pub fn of_file(bytes: Bytes) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), bytes: bytes.len(), _owner: Box::new(bytes) }
    }

    /// Not initialized.
    pub fn new(bytes: usize) -> Result<Self> {
        Self::allocate(bytes, bytes >= MAPPED_FROM)
    }

    /// All but a small one is a new mapping, whose pages are zeros that take no memory until they are written.
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let is_mapped = bytes >= ZEROS_MAPPED_FROM;
        let block = Self::allocate(bytes, is_mapped)?;
        if !is_mapped {
            // SAFETY: it is new, and that long.
            unsafe { block.start.write_bytes(0, bytes) };
        }
        Ok(block)
    }

    fn allocate(bytes: usize, is_mapped: bool) -> Result<Self> {
        profile::note(|profile| profile.allocations += 1);
        if let Some(block) = Self::ask_system(bytes, is_mapped) {
            return Ok(block);
        }
        release_spare();
        Self::ask_system(bytes, is_mapped).ok_or(Error::OutOfMemory { bytes })
    }

    fn ask_system(bytes: usize, is_mapped: bool) -> Option<Self> {
        if !is_mapped {
            let mut lines = Vec::<MaybeUninit<CacheLine>>::new();
            lines.try_reserve_exact(bytes.div_ceil(size_of::<CacheLine>())).ok()?;
            return Some(Self { start: lines.as_mut_ptr().cast(), bytes, _owner: Box::new(lines) });
        }
        let mut map = memmap2::MmapMut::map_anon(bytes).ok()?;
        // Only a hint: small pages work too.
        #[cfg(target_os = "linux")]
        if bytes >= MAPPED_FROM {
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        Some(Self { start: map.as_mut_ptr(), bytes, _owner: Box::new(map) })
    }
}

//! The memory of tensors and arenas, and where it goes when it is dropped.

mod array;
mod block;
mod pool;
mod usage;

pub use array::{Array, Vacated};
use block::Block;
pub(super) use block::CacheLine;
pub(super) use pool::release_spare;
pub(super) use usage::{Counted, live_bytes};

use super::Bytes;
use super::derived::Derived;
use super::gpu::{Gpu, Memory};
use crate::error::Result;

enum Origin {
    User,
    /// A part of a file, which must never be written.
    File,
    Result,
    Arena,
    /// The block is then empty.
    Gpu(Memory),
}

/// Memory that holds elements of one type. It changes only while its holder is the only one.
pub struct Storage {
    block: Block,
    origin: Origin,
    /// What was asked for. The block may be larger.
    bytes: Counted,
    /// Whoever changes the elements must clear it.
    pub(super) derived: Derived,
}

impl Storage {
    fn new(block: Block, bytes: usize, origin: Origin) -> Self {
        Self { block, origin, bytes: Counted::new(bytes), derived: Derived::default() }
    }

    /// Not initialized: it becomes part of an `Array` only after a kernel has filled it.
    pub(super) fn for_result(bytes: usize) -> Result<Self> {
        Ok(Self::new(pool::take_result(bytes)?, bytes, Origin::Result))
    }

    /// At least `bytes`, not initialized.
    pub(super) fn for_arena(bytes: usize) -> Result<Self> {
        Ok(Self::new(pool::take_arena(bytes)?, bytes, Origin::Arena))
    }

    /// Not initialized, for what is `derived`. It goes back to the system.
    pub(super) fn for_derived(bytes: usize) -> Result<Self> {
        Ok(Self::new(Block::new(bytes)?, bytes, Origin::User))
    }

    /// It goes back to the system.
    pub(super) fn zeroed(bytes: usize) -> Result<Self> {
        Ok(Self::new(Block::zeroed(bytes)?, bytes, Origin::User))
    }

    pub(super) fn on_gpu(memory: Memory, bytes: usize) -> Self {
        Self::new(Block::empty(), bytes, Origin::Gpu(memory))
    }

    /// The memory of `bytes` itself.
    pub(super) fn borrowing(bytes: Bytes) -> Self {
        let len = bytes.len();
        Self::new(Block::of_file(bytes), len, Origin::File)
    }

    /// A copy of `bytes`, which `adjust` may change.
    pub(super) fn copying(bytes: &[u8], adjust: impl FnOnce(&mut [u8])) -> Result<Self> {
        let block = Block::new(bytes.len())?;
        // SAFETY: the block is new, so it overlaps nothing, and it is as long as `bytes`, which fill it.
        adjust(unsafe {
            block.start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            std::slice::from_raw_parts_mut(block.start, bytes.len())
        });
        Ok(Self::new(block, bytes.len(), Origin::User))
    }

    /// Whether a result of `bytes` may take its place, once nothing else holds it.
    pub(super) fn can_hold(&self, bytes: usize) -> bool {
        self.bytes() == bytes && !matches!(self.origin, Origin::File)
    }

    pub(super) fn memory(&self) -> Option<&Memory> {
        if let Origin::Gpu(memory) = &self.origin { Some(memory) } else { None }
    }

    /// `None` for the host.
    pub(super) fn place(&self) -> Option<Gpu> {
        self.memory().map(Memory::gpu)
    }

    pub(super) fn start(&self) -> *mut u8 {
        assert!(self.memory().is_none(), "the host cannot reach a GPU's memory");
        self.block.start
    }

    /// For storage that is part of an array.
    pub(super) fn as_slice(&self) -> &[u8] {
        // SAFETY: an array's storage is filled, and not written while it is held.
        unsafe { std::slice::from_raw_parts(self.start(), self.bytes()) }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.0
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let block = std::mem::replace(&mut self.block, Block::empty());
        match self.origin {
            Origin::Arena => pool::keep_arena(block),
            Origin::Result => pool::keep_result(block, live_bytes() - self.bytes()),
            Origin::User | Origin::File | Origin::Gpu(_) => {}
        }
    }
}

//! Keeps the blocks of results and arenas that have been dropped, so that a repeated step asks the system for none.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::block::{Block, CacheLine};
use crate::backend::derived;
use crate::error::Result;

const MAX_SPARE_BLOCKS: usize = 1024;
/// Spare results may take this much, or as much as is in use: enough for a model's gradients.
const SPARE_BYTES: usize = 128 << 20;

static SPARE: Mutex<Spare> = Mutex::new(Spare { blocks: VecDeque::new(), bytes: 0, arenas: Vec::new() });

struct Spare {
    /// Oldest first.
    blocks: VecDeque<Block>,
    bytes: usize,
    /// One for each thread that has evaluated at the same time as the others.
    arenas: Vec<Block>,
}

impl Spare {
    fn remove(&mut self, at: usize) -> Option<Block> {
        let block = self.blocks.remove(at)?;
        self.bytes -= block.bytes;
        Some(block)
    }
}

/// There are 16 sizes to each doubling, so that a tensor which grows a little on each step reuses its blocks.
fn block_size(bytes: usize) -> usize {
    let step = (1usize << bytes.max(1).ilog2() >> 4).max(size_of::<CacheLine>());
    bytes.checked_next_multiple_of(step).unwrap_or(bytes)
}

fn spare() -> MutexGuard<'static, Spare> {
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(in crate::backend) fn release_spare() {
    derived::release_all(None);
    *spare() = Spare { blocks: VecDeque::new(), bytes: 0, arenas: Vec::new() };
}

/// A block for a result of `bytes`.
pub(super) fn take_result(bytes: usize) -> Result<Block> {
    let size = block_size(bytes);
    let mut spare = spare();
    let fitting = spare.blocks.iter().rposition(|block| block.bytes == size);
    if let Some(block) = fitting.and_then(|at| spare.remove(at)) {
        return Ok(block);
    }
    // A block that is a little smaller has probably been outgrown, as by a cache of keys, and would stay for ever.
    let outgrown = spare.blocks.iter().position(|block| (size / 4 * 3 + 1..size).contains(&block.bytes));
    let outgrown = outgrown.and_then(|at| spare.remove(at));
    drop(spare);
    drop(outgrown);
    Block::new(size)
}

/// `live_bytes` are in use besides `block`.
pub(super) fn keep_result(block: Block, live_bytes: usize) {
    let max_bytes = live_bytes.max(SPARE_BYTES);
    if block.bytes > max_bytes {
        return;
    }
    let mut spare = spare();
    spare.bytes += block.bytes;
    spare.blocks.push_back(block);
    while spare.bytes > max_bytes || spare.blocks.len() > MAX_SPARE_BLOCKS {
        spare.remove(0);
    }
}

/// A block of at least `bytes`.
pub(super) fn take_arena(bytes: usize) -> Result<Block> {
    let spare = spare().arenas.pop();
    match spare {
        Some(block) if block.bytes >= bytes => Ok(block),
        // Sizes that have grown often go on growing, and pages that are never touched cost nothing.
        Some(outgrown) => {
            drop(outgrown);
            Block::new(bytes.saturating_add(bytes / 4)).or_else(|_| Block::new(bytes))
        }
        None => Block::new(bytes),
    }
}

pub(super) fn keep_arena(block: Block) {
    spare().arenas.push(block);
}

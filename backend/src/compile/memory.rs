//! Gives every buffer a home: results get their own memory, the rest share an arena by liveness.
//!
//! This is the only place that decides to write in place.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use crate::error::{Error, Result};
use crate::ir::plan::{Access, Buffer, Call, Home, Kernel, Loop, Plan, ResultBuffer, Routine};
use crate::ir::{DType, Target};

/// Buffers start on cache lines, so that vectors do not straddle them and threads do not share them.
const ALIGNMENT: usize = 64;
/// Kernels that use the same memory cannot share a launch. So where that counts, this many small buffers wait to be used again.
const RESTING: usize = 32;
const SMALL_BYTES: usize = 256 << 10;

pub(super) fn plan(
    kernels: Vec<Kernel>,
    buffers: Vec<Buffer>,
    outputs: Vec<Access>,
    donations: &[(usize, usize)],
    target: Target,
) -> Result<Plan> {
    let mut planner = Planner {
        lives: lives(&kernels, buffers.len()),
        buffers,
        arena: Arena::default(),
        resting: VecDeque::new(),
        target,
    };
    let mut results = Vec::new();
    for output in &outputs {
        planner.lives[output.buffer].last = usize::MAX;
        let buffer = &mut planner.buffers[output.buffer];
        if buffer.home == Home::Nowhere {
            buffer.home = Home::Result(results.len());
            results.push(ResultBuffer { dtype: buffer.dtype, len: buffer.len, donor: None });
        }
    }
    planner.donate(&kernels, &outputs, donations, &mut results);
    for (time, kernel) in kernels.iter().enumerate() {
        planner.place(time, kernel)?;
    }
    let arena_bytes = planner.arena.peak;
    Ok(Plan { buffers: planner.buffers, kernels, outputs, results, arena_bytes, varying: 0..0 })
}

/// The first and the last kernel that touch a buffer.
#[derive(Clone, Copy)]
struct Life {
    first: usize,
    last: usize,
}

fn lives(kernels: &[Kernel], buffers: usize) -> Vec<Life> {
    let mut lives = vec![Life { first: usize::MAX, last: 0 }; buffers];
    for (time, kernel) in kernels.iter().enumerate() {
        for buffer in kernel.reads().map(|read| read.buffer).chain(kernel.written()) {
            lives[buffer] = Life { first: lives[buffer].first.min(time), last: time };
        }
    }
    lives
}

struct Planner {
    buffers: Vec<Buffer>,
    lives: Vec<Life>,
    arena: Arena,
    /// `(offset, bytes)`, oldest first.
    resting: VecDeque<(usize, usize)>,
    target: Target,
}

impl Planner {
    /// Whether the `at`-th loop of the kernel at `time` may store `new` over `old`.
    fn may_overwrite(&self, time: usize, kernel: &Kernel, at: usize, old: usize, new: &Access) -> bool {
        let len = self.buffers[old].len;
        let loops = kernel.loops();
        let reads_old = |access: &&Access| access.buffer == old;
        let touches_old =
            |pass: &Loop| pass.loads.iter().any(|load| reads_old(&load)) || pass.written().any(|b| b == old);
        self.lives[old].last <= time
            && self.lives[new.buffer].first == time
            // A GPU's compiler may reorder a load and a store of different types.
            && self.buffers[old].dtype == self.buffers[new.buffer].dtype
            && self.buffers[new.buffer].len == len
            && new.is_whole(len)
            // Any other order of reading would meet elements that another tile has overwritten.
            && kernel.reads().filter(reads_old).all(|read| read.is_whole(len))
            && kernel.call().is_none_or(|call| !call.inputs.iter().any(|input| reads_old(&input)))
            && !loops[at + 1..].iter().any(touches_old)
    }

    fn donate(
        &self,
        kernels: &[Kernel],
        outputs: &[Access],
        donations: &[(usize, usize)],
        results: &mut [ResultBuffer],
    ) {
        // A run that fails must leave its inputs as they were.
        let last_check =
            kernels.iter().rposition(|kernel| kernel.call().is_some_and(|call| call.routine.can_fail()));
        let input = |(at, buffer): (usize, &Buffer)| {
            if let Home::Input(slot) = buffer.home { Some((slot, at)) } else { None }
        };
        let mut inputs: FxHashMap<usize, usize> = self.buffers.iter().enumerate().filter_map(input).collect();
        for &(output, slot) in donations {
            let new = outputs[output].buffer;
            let (Home::Result(result), Some(old)) = (self.buffers[new].home, inputs.remove(&slot)) else {
                continue;
            };
            let time = self.lives[new].first;
            let in_place = stores(&kernels[time])
                .any(|(at, to)| to.buffer == new && self.may_overwrite(time, &kernels[time], at, old, to));
            // The rest of the base is where it belongs already.
            let updates = kernels[time].call().filter(|call| {
                matches!(call.routine, Routine::Overwrite { .. } | Routine::WritePages(_))
                    && call.inputs[0].buffer == old
                    && call.inputs[0].is_whole(self.buffers[old].len)
                    && call.inputs[1].buffer != old
                    && self.lives[old].last <= time
            });
            // A cache's new slots hold nothing yet, so a later check that fails loses nothing.
            let may_precede_checks =
                updates.is_some_and(|call| matches!(call.routine, Routine::WritePages(_)));
            let is_safe = may_precede_checks || last_check < Some(time);
            if (in_place || updates.is_some()) && is_safe && results[result].donor.is_none() {
                results[result].donor = Some(slot);
            }
        }
    }

    fn place(&mut self, time: usize, kernel: &Kernel) -> Result<()> {
        let mut inherited = Vec::new();
        if let Kernel::Call {
            call: Call { routine: Routine::Matmul(_), inputs, outputs, .. },
            epilogue: Some(_),
        } = kernel
            && self.target.bf16_kernels
            && self.buffers[inputs[0].buffer].dtype == DType::BF16
            && self.lives[outputs[0].buffer].last == time
        {
            self.buffers[outputs[0].buffer].home = Home::Tile;
        }
        for to in kernel.call().into_iter().flat_map(|call| &call.outputs) {
            self.allocate(to.buffer)?;
        }
        for (at, pass) in kernel.loops().iter().enumerate() {
            for (_, to) in &pass.stores {
                let is_spare = |&old: &usize| {
                    matches!(self.buffers[old].home, Home::Arena(_))
                        && !inherited.contains(&old)
                        && self.may_overwrite(time, kernel, at, old, to)
                };
                if self.buffers[to.buffer].home != Home::Nowhere {
                    continue;
                } else if kernel.loops().len() > 1 && self.lives[to.buffer].last == time {
                    self.buffers[to.buffer].home = Home::Tile;
                } else if let Some(old) = pass.loads.iter().map(|load| load.buffer).find(is_spare) {
                    self.buffers[to.buffer].home = self.buffers[old].home;
                    inherited.push(old);
                } else {
                    self.allocate(to.buffer)?;
                }
            }
            pass.accumulators.iter().try_for_each(|total| self.allocate(total.buffer))?;
        }
        let touched: BTreeSet<usize> =
            kernel.reads().map(|read| read.buffer).chain(kernel.written()).collect();
        for buffer in touched.into_iter().filter(|at| !inherited.contains(at)) {
            if let Home::Arena(offset) = self.buffers[buffer].home
                && self.lives[buffer].last == time
            {
                self.release(offset, padded(&self.buffers[buffer]));
            }
        }
        Ok(())
    }

    fn release(&mut self, offset: usize, bytes: usize) {
        if !self.target.shares_launches || bytes > SMALL_BYTES {
            return self.arena.release(offset, bytes);
        }
        self.resting.push_back((offset, bytes));
        let surplus = self.resting.len().saturating_sub(RESTING);
        self.resting.drain(..surplus).for_each(|(offset, bytes)| self.arena.release(offset, bytes));
    }

    fn allocate(&mut self, buffer: usize) -> Result<()> {
        let buffer = &mut self.buffers[buffer];
        if buffer.home == Home::Nowhere {
            let offset =
                self.arena.reserve(padded(buffer)).ok_or(Error::OutOfMemory { bytes: usize::MAX })?;
            buffer.home = Home::Arena(offset);
        }
        Ok(())
    }
}

fn stores(kernel: &Kernel) -> impl Iterator<Item = (usize, &Access)> {
    kernel.loops().iter().enumerate().flat_map(|(at, pass)| pass.stores.iter().map(move |(_, to)| (at, to)))
}

fn padded(buffer: &Buffer) -> usize {
    buffer.bytes().max(1).next_multiple_of(ALIGNMENT)
}

/// A best-fit allocator of byte offsets.
#[derive(Default)]
struct Arena {
    holes_by_offset: BTreeMap<usize, usize>,
    holes_by_size: BTreeSet<(usize, usize)>,
    top: usize,
    peak: usize,
}

impl Arena {
    fn reserve(&mut self, bytes: usize) -> Option<usize> {
        let Some(&(size, offset)) = self.holes_by_size.range((bytes, 0)..).next() else {
            self.top = self.top.checked_add(bytes)?;
            self.peak = self.peak.max(self.top);
            return Some(self.top - bytes);
        };
        self.fill(offset, size);
        if size > bytes {
            self.release(offset + bytes, size - bytes);
        }
        Some(offset)
    }

    fn release(&mut self, mut offset: usize, mut bytes: usize) {
        if let Some(&size) = self.holes_by_offset.get(&(offset + bytes)) {
            self.fill(offset + bytes, size);
            bytes += size;
        }
        if let Some((&before, &size)) = self.holes_by_offset.range(..offset).next_back()
            && before + size == offset
        {
            self.fill(before, size);
            (offset, bytes) = (before, bytes + size);
        }
        if offset + bytes == self.top {
            self.top = offset;
        } else {
            self.holes_by_offset.insert(offset, bytes);
            self.holes_by_size.insert((bytes, offset));
        }
    }

    fn fill(&mut self, offset: usize, size: usize) {
        self.holes_by_offset.remove(&offset);
        self.holes_by_size.remove(&(size, offset));
    }
}

#[cfg(test)]
mod tests {
    use super::Arena;

    #[test]
    fn freed_neighbours_merge_and_are_reused() {
        let mut arena = Arena::default();
        assert_eq!([64, 128, 64, 64].map(|bytes| arena.reserve(bytes)), [0, 64, 192, 256].map(Some));
        arena.release(0, 64);
        arena.release(192, 64);
        arena.release(64, 128);
        assert_eq!([192, 64, 64].map(|bytes| arena.reserve(bytes)), [0, 192, 320].map(Some));
        assert_eq!(arena.peak, 384);
        assert_eq!(arena.reserve(usize::MAX), None);
    }
}

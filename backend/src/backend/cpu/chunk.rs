//! Cuts a range into chunks, for tasks and for cache blocks.

use std::ops::Range;

/// The multiply-adds that are worth a task of their own.
pub(super) const TASK_WORK: usize = 1 << 17;
/// Enough tasks to even out the threads' shares.
pub(super) const TASKS: usize = 16;

/// Enough for 64 threads, and the multiply-adds from which a task loses next to nothing by being one of so many.
pub(super) const MANY_TASKS: usize = 128;
const LARGE_TASK_WORK: usize = 1 << 23;

/// As many as so many multiply-adds are worth.
pub(super) fn tasks_for(work: usize) -> usize {
    (work / TASK_WORK).clamp(1, TASKS).max((work / LARGE_TASK_WORK).min(MANY_TASKS))
}

/// The `index`-th chunk of `size` in `0..total`.
pub(super) fn nth_chunk(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}

/// `range` in chunks of `size`.
pub(super) fn chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// The size nearest to `most` from below, in multiples of `unit`, that cuts `total` into even parts.
pub(super) fn even_size(total: usize, most: usize, unit: usize) -> usize {
    let units = total.div_ceil(unit);
    units.div_ceil(units.div_ceil((most / unit).max(1))) * unit
}

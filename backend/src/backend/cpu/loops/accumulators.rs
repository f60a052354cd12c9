//! The reductions of a loop. Long ones are cut into partial totals, which are then combined in pairs.

use std::ops::Range;

use super::PIECE;
use crate::backend::cpu::chunk::nth_chunk;
use crate::backend::cpu::lane::{Lane, identity, with_combiner, with_lane};
use crate::backend::cpu::scratch::Parts;
use crate::backend::cpu::signature::Cursor;
use crate::backend::cpu::{Frame, Isa, team};
use crate::ir::plan::{Accumulator, Along, Buffer, Loop};
use crate::ir::{DType, Reduction};

/// The partial totals that are worth a task of their own.
const TASK: usize = 1 << 14;

pub(in crate::backend::cpu) struct Accumulators {
    sinks: Vec<Sink>,
    cols: usize,
    isa: Isa,
}

struct Sink {
    op: Reduction,
    of_rows: bool,
    dtype: DType,
    buffer: usize,
    len: usize,
    /// How many partial totals make a result. If more than one, they lie at `offset` in the workspace.
    parts: usize,
    offset: usize,
}

impl Sink {
    /// The `index`-th of the totals that the body writes.
    fn partial(&self, frame: &Frame, index: usize) -> *mut u8 {
        let start =
            if self.parts > 1 { frame.workspace.wrapping_add(self.offset) } else { frame.start(self.buffer) };
        start.wrapping_add(index * self.dtype.size())
    }
}

impl Accumulators {
    pub(super) fn new(
        pass: &Loop,
        cols: usize,
        blocks: usize,
        buffers: &[Buffer],
        isa: Isa,
        workspace: &mut Parts,
    ) -> Self {
        let sink = |total: &Accumulator| {
            let buffer = &buffers[total.buffer];
            let of_rows = total.along == Along::Row;
            let parts = if of_rows { cols.div_ceil(PIECE) } else { blocks };
            let offset = if parts > 1 { workspace.add(buffer.bytes() * parts) } else { 0 };
            Sink {
                op: total.op,
                of_rows,
                dtype: buffer.dtype,
                buffer: total.buffer,
                len: buffer.len,
                parts,
                offset,
            }
        };
        Self { sinks: pass.accumulators.iter().map(sink).collect(), cols, isa }
    }

    pub(super) fn cursors(
        &self,
        frame: &Frame,
        block: usize,
        row: usize,
        col: usize,
    ) -> impl Iterator<Item = Cursor> {
        self.sinks.iter().map(move |sink| match sink.of_rows {
            true => {
                let row_step = (sink.parts * sink.dtype.size()) as isize;
                Cursor { at: sink.partial(frame, row * sink.parts + col / PIECE), row_step }
            }
            false => Cursor { at: sink.partial(frame, block * self.cols + col), row_step: 0 },
        })
    }

    /// # Safety
    /// See `Frame`. No other thread works on these columns of this block.
    pub unsafe fn begin_block(&self, frame: &Frame, block: usize, cols: Range<usize>) {
        for sink in self.sinks.iter().filter(|sink| !sink.of_rows) {
            with_lane!(sink.dtype, T => {
                let partials = sink.partial(frame, block * self.cols).cast::<T>();
                let identity = identity::<T>(sink.op);
                // SAFETY: each block has a row of partial totals.
                cols.clone().for_each(|col| unsafe { partials.add(col).write(identity) });
            });
        }
    }

    /// # Safety
    /// See `Frame`. All columns of these rows have run, and no other thread works on them.
    pub(super) unsafe fn finish_rows(&self, frame: &Frame, rows: Range<usize>) {
        for sink in self.sinks.iter().filter(|sink| sink.of_rows && sink.parts > 1) {
            // SAFETY: each row has `parts` partial totals, and one result.
            with_lane!(sink.dtype, T => rows.clone().for_each(|row| unsafe {
                let result = frame.start(sink.buffer).cast::<T>().add(row);
                combine_in_pairs(sink, sink.partial(frame, row * sink.parts).cast(), 1, 1, result);
            }));
        }
    }

    /// # Safety
    /// See `Frame`. All blocks have run.
    pub unsafe fn finish_columns(&self, frame: &Frame) {
        for sink in self.sinks.iter().filter(|sink| !sink.of_rows && sink.parts > 1) {
            let span = (TASK / sink.parts).max(1).next_multiple_of(64);
            let spans = self.cols.div_ceil(span);
            team::for_each(sink.len / self.cols * spans, |task| {
                let first = task / spans * self.cols;
                let cols = nth_chunk(task % spans, span, self.cols);
                let partials = sink.partial(frame, first * sink.parts + cols.start);
                let results = frame.start(sink.buffer).wrapping_add((first + cols.start) * sink.dtype.size());
                // SAFETY: each segment has `parts` rows of partial totals and one of results. Tasks are disjoint.
                unsafe {
                    match sink.dtype {
                        DType::F32 => self.isa.vectorize(
                            #[inline(always)]
                            |_| {
                                combine_in_pairs::<f32>(
                                    sink,
                                    partials.cast(),
                                    self.cols,
                                    cols.len(),
                                    results.cast(),
                                )
                            },
                        ),
                        other => {
                            with_lane!(other, T => combine_in_pairs::<T>(sink, partials.cast(), self.cols, cols.len(), results.cast()))
                        }
                    }
                }
            });
        }
    }
}

/// # Safety
/// `partials` has `sink.parts` rows of `width`, `stride` apart, and `results` has one.
#[inline(always)]
unsafe fn combine_in_pairs<T: Lane>(
    sink: &Sink,
    partials: *mut T,
    stride: usize,
    width: usize,
    results: *mut T,
) {
    let mut distance = 1;
    while distance < sink.parts {
        for first in (0..sink.parts - distance).step_by(2 * distance) {
            // SAFETY: two different rows.
            let (into, from) = unsafe {
                let into = std::slice::from_raw_parts_mut(partials.add(first * stride), width);
                (into, std::slice::from_raw_parts(partials.add((first + distance) * stride), width))
            };
            with_combiner!(sink.op, combine => for (a, &b) in into.iter_mut().zip(from) {
                *a = combine(*a, b);
            });
        }
        distance *= 2;
    }
    // SAFETY: the caller's.
    unsafe { results.copy_from_nonoverlapping(partials, width) }
}

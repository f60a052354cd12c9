//! Fused loops and their reductions. No sum uses atomics, so a run always gives the same bits.

mod columns;
mod long_rows;
mod preload;
mod rows;
mod statements;

pub(super) use preload::Preload;
pub(super) use statements::Registers;

use super::{BUSY_BLOCKS, Generator, THREADS};
use crate::ir::plan::{Access, Accumulator, Action, Along, Loop, Step};

/// The threads that keep a large GPU busy.
pub(super) const BUSY: usize = 1 << 16;
/// The blocks that a large GPU runs at once, whatever registers they take. Blocks that each go through many rows must all run
/// at once, or the last ones would have the GPU to themselves for as long again.
pub(super) const WAVE: usize = BUSY_BLOCKS / 2;
/// The most rows that one thread should add to the totals of its columns.
const MOST_ROWS: usize = 256;
/// The part of a long row that a block takes.
const PART: usize = 16 * THREADS;

/// Whether a team for each row would leave most of the GPU idle, or total too much in one thread.
fn needs_parts(rows: usize, cols: usize) -> bool {
    cols > 2 * PART && (rows * THREADS < BUSY / 4 || cols > THREADS * PART)
}

impl Generator<'_> {
    pub(super) fn loops(&mut self, rows: usize, mut loops: Vec<Loop>) {
        if loops.len() == 1 && !loops[0].reduces_rows() {
            return self.by_columns(loops.remove(0));
        }
        let rows = if loops.len() == 1 { loops[0].len / loops[0].cols.unwrap_or(1) } else { rows };
        let widest = loops.iter().map(|pass| pass.len / rows).max().unwrap_or(1);
        if !needs_parts(rows, widest) {
            return self.by_rows(rows, 1, loops);
        }
        if loops.len() > 1 {
            loops.iter().flat_map(Loop::written).for_each(|buffer| self.spill(buffer));
            return loops.into_iter().for_each(|pass| self.loops(1, vec![pass]));
        }
        self.by_rows(rows, widest.div_ceil(PART), loops);
    }

    /// Makes `total` write `len` partial results. Returns the loop that reduces those.
    pub(super) fn in_two_stages(
        &mut self,
        total: &mut Accumulator,
        len: usize,
        along: Along,
        cols: usize,
    ) -> Loop {
        let partial = self.temporary(&[len], self.buffers[total.buffer].dtype);
        let buffer = std::mem::replace(&mut total.buffer, partial.buffer);
        self.reduction(partial, Some(cols), Accumulator { along, buffer, ..*total })
    }

    pub(super) fn reduction(&self, terms: Access, cols: Option<usize>, total: Accumulator) -> Loop {
        Loop {
            len: terms.layout.len(),
            cols,
            steps: vec![Step { action: Action::Load(0), dtype: self.dtype(&terms) }],
            loads: vec![terms],
            accumulators: vec![Accumulator { register: 0, ..total }],
            ..Loop::default()
        }
    }
}

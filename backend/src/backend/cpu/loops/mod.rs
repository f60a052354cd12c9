//! Fused loops: cuts them into tasks and tiles. Every cut depends on the shape alone, never on the threads.

mod accumulators;
mod body;
mod interpret;
mod pass;
mod port;

use std::ops::Range;

pub(super) use pass::{Pass, Tile};

use super::chunk::{chunks, even_size, nth_chunk};
use super::scratch::{Need, Parts, Scratch};
use super::{Frame, Options};
use crate::ir::plan::{Buffer, Home, Loop};

/// The most columns that a body sees at once. It bounds the rounding error of a row's running total.
const PIECE: usize = 2048;
/// The elements of a tile, which should leave a few operands in the first two levels of cache.
const TILE: usize = 4096;
/// The rows that one running total of a column may take, for the same reason as `PIECE`.
pub(super) const MAX_SUMMED_ROWS: usize = 256;
/// The fewest rows that make up for the memory of their own partial column totals.
const MIN_SUMMED_ROWS: usize = 32;
/// The side of a task that reads or writes across rows.
const TRANSPOSED_SIDE: usize = 64;

/// About the memory that a loop takes once it is ready to run, without the machine code that it shares with its like.
pub(super) fn prepared_bytes(pass: &Loop) -> usize {
    size_of::<Pass>() + pass.accesses().count() * size_of::<port::Port>() + size_of_val(&pass.steps[..])
}

/// A `Kernel::Loops`, ready to run. A task is a block of rows and a span of columns.
pub(super) struct Tiled {
    passes: Vec<Pass>,
    rows: usize,
    /// No block crosses a multiple of this.
    segment: usize,
    block_rows: usize,
    span: usize,
    /// The rows that several passes take turns on.
    tile_rows: usize,
    tile_bytes: usize,
    workspace_bytes: usize,
}

impl Tiled {
    pub fn new(rows: usize, loops: &[Loop], buffers: &[Buffer], options: Options) -> Self {
        let alone = loops.len() == 1;
        let rows = if alone { loops[0].len / pass::best_cols(&loops[0], buffers) } else { rows };
        let widest = loops.iter().map(|pass| pass.len / rows).max().unwrap_or(1);
        let task = (rows * widest / 64).clamp(2 * TILE, 16 * TILE);
        let summed = loops.iter().find_map(Loop::segment);
        let segment = summed.unwrap_or(rows);
        let mut block_rows = (task / widest).max(1);
        let mut span = widest;
        if alone && summed.is_some() {
            span = PIECE;
        } else if alone && !loops[0].reduces_rows() && rows > 1 && port::any_transposed(&loops[0], widest) {
            (block_rows, span) = (TRANSPOSED_SIDE, TRANSPOSED_SIDE * 2);
        } else if alone {
            span = even_size(widest, task, PIECE);
        }
        if summed.is_some() {
            block_rows = block_rows.clamp(MIN_SUMMED_ROWS, MAX_SUMMED_ROWS);
        }
        block_rows = even_size(segment, block_rows, 1);
        let tile_rows = even_size(block_rows, (2 * TILE / widest).max(1), 1);

        let mut tiles = Parts::default();
        let mut workspace = Parts::default();
        let local = loops.iter().flat_map(Loop::written).filter(|&buffer| buffers[buffer].home == Home::Tile);
        let homes: Vec<_> =
            local.map(|at| (at, tiles.add(tile_rows * (buffers[at].bytes() / rows)))).collect();
        let blocks = segment.div_ceil(block_rows);
        let prepare = |pass: &Loop| {
            // A loop over one value a row, such as a norm's square root, vectorizes across the rows.
            let rows_seen = if !alone && pass.len == rows && pass.accumulators.is_empty() { 1 } else { rows };
            Pass::new(pass, pass.len / rows_seen, blocks, buffers, options, &mut workspace)
                .with_tiles(&homes, rows, buffers)
        };
        let passes = loops.iter().map(prepare).collect();
        Self {
            passes,
            rows,
            segment,
            block_rows,
            span,
            tile_rows,
            tile_bytes: tiles.bytes,
            workspace_bytes: workspace.bytes,
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The tasks that one block of rows is cut into.
    fn spans(&self) -> usize {
        if let [pass] = &self.passes[..] { pass.cols.div_ceil(self.span) } else { 1 }
    }

    pub fn scratch(&self) -> Need {
        let of_passes = self.passes.iter().map(Pass::scratch_bytes).max().unwrap_or(0);
        let blocks = self.rows / self.segment * self.segment.div_ceil(self.block_rows);
        Need { bytes_per_task: self.tile_bytes + of_passes, tasks: blocks * self.spans() }
    }

    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, frame: &Frame) {
        // SAFETY: each task runs once, and all have before the end.
        unsafe {
            frame.scratch.for_each(self.scratch(), |task, scratch| self.run_task(frame, task, scratch));
            self.finish(frame);
        }
    }

    /// # Safety
    /// See `Frame`. It is one of the tasks of `scratch`, and no other thread works on it.
    pub unsafe fn run_task(&self, frame: &Frame, task: usize, scratch: Scratch) {
        let blocks = self.segment.div_ceil(self.block_rows);
        let (block, span) = (task / self.spans(), task % self.spans());
        let first = block / blocks * self.segment;
        let within = nth_chunk(block % blocks, self.block_rows, self.segment);
        let rows = first + within.start..first + within.end;
        // SAFETY: tasks cover the rows and columns once, each block with its own number.
        unsafe {
            match &self.passes[..] {
                [pass] => pass.run_block(
                    frame,
                    &Tile { block, rows, cols: nth_chunk(span, self.span, pass.cols) },
                    scratch,
                ),
                _ => self.take_turns(frame, block, rows, scratch),
            }
        }
    }

    /// # Safety
    /// See `Frame`. Every task has run.
    pub unsafe fn finish(&self, frame: &Frame) {
        // SAFETY: the caller's.
        unsafe {
            if let [pass] = &self.passes[..] {
                pass.accumulators.finish_rows(frame, 0..self.rows);
            }
            self.passes.iter().for_each(|pass| pass.accumulators.finish_columns(frame));
        }
    }

    /// # Safety
    /// See `Frame`. No other thread works on these rows or this block.
    unsafe fn take_turns(&self, frame: &Frame, block: usize, rows: Range<usize>, mut scratch: Scratch) {
        let tiles = scratch.take(self.tile_bytes);
        // SAFETY: the compiler merged these loops because a row of one needs only the same row of the others,
        // and `tiles` has room for `tile_rows` rows of each buffer that lives in a tile.
        unsafe {
            self.passes.iter().for_each(|pass| pass.accumulators.begin_block(frame, block, 0..pass.cols));
            for rows in chunks(rows, self.tile_rows) {
                for pass in &self.passes {
                    let tile = match pass.rows == self.rows {
                        true => Tile { block, rows: rows.clone(), cols: 0..pass.cols },
                        false => Tile { block, rows: 0..1, cols: rows.clone() },
                    };
                    pass.run(frame, &tile, (tiles, rows.start), scratch);
                    pass.accumulators.finish_rows(frame, tile.rows);
                }
            }
        }
    }
}

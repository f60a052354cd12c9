//! A matrix product of bf16.
//!
//! The right operand is packed once for all tasks, some blocks of its columns at a time. A task packs a strip of the left
//! one just before it is multiplied, and keeps its sums in its own memory, where the epilogue finds them.

#![allow(unsafe_op_in_unsafe_fn, reason = "each method passes on the requirement that `Frame` states")]

use std::ops::Range;

use half::bf16;

use super::{BLOCK, Kernels, words};
use crate::backend::cpu::batched::Batched;
use crate::backend::cpu::caches::CACHES;
use crate::backend::cpu::chunk::{chunks, even_size, nth_chunk, tasks_for};
use crate::backend::cpu::loops::{Pass, Tile};
use crate::backend::cpu::operands::{Ahead, Matrix, Product, Sliced};
use crate::backend::cpu::scratch::{Need, Parts, Scratch, padded};
use crate::backend::cpu::{Frame, Options, team};
use crate::ir::plan::{Buffer, Call, Home, Loop};

const MOST_DEPTH: usize = 768;
const MOST_ROWS: usize = 256;
const MOST_COLS: usize = 512;
/// What is packed at once, unless the left operand is larger.
const PACKED_BYTES: usize = 8 << 20;
/// The side of what one task packs.
const PACK_TASK: usize = 192;
/// Added to the rows of a task's own matrices, in words, so that they do not share cache sets.
const GAP: usize = 16;

pub(in crate::backend::cpu) struct Matmul {
    a: Batched,
    b: Batched,
    c: Batched,
    kernels: Kernels,
    /// The sizes of a task, and the depth of one pass over it.
    rows: usize,
    cols: usize,
    depth: usize,
    /// How many bands are packed at once. A band is a task's columns of one matrix.
    bands_at_once: usize,
    epilogue: Option<Pass>,
    /// Whether more than the epilogue reads the product.
    is_stored: bool,
    workspace_bytes: usize,
}

/// The rows and the columns of a task. It cuts the longer side, and the rows before the columns, since each task packs
/// its rows again.
fn task_size([batches, m, k, n]: [usize; 4], depth: usize) -> [usize; 2] {
    let tasks = tasks_for(batches.saturating_mul(m).saturating_mul(k).saturating_mul(n) / 4);
    let in_cache = CACHES.second * 3 / 8 / (depth * size_of::<bf16>());
    let mut size = [even_size(m, MOST_ROWS, BLOCK), even_size(n, MOST_COLS.min(in_cache), BLOCK)];
    while batches * m.div_ceil(size[0]) * n.div_ceil(size[1]) < tasks && size != [BLOCK; 2] {
        let side = usize::from(size[0] == BLOCK || size[1] > 3 * size[0]);
        size[side] = even_size([m, n][side], size[side] - BLOCK, BLOCK);
    }
    size
}

impl Matmul {
    pub fn new(
        call: &Call,
        kernels: Kernels,
        epilogue: Option<&Loop>,
        buffers: &[Buffer],
        options: Options,
    ) -> Self {
        let [a, b, c] = [&call.inputs[0], &call.inputs[1], &call.outputs[0]].map(Batched::new);
        let depth = even_size(a.cols, MOST_DEPTH, BLOCK);
        let [rows, cols] = task_size([c.count(), c.rows, a.cols, c.cols], depth);
        let band_bytes = words(a.cols) * cols * size_of::<f32>();
        let room = PACKED_BYTES.max(a.rows * a.cols * size_of::<bf16>());
        let bands_at_once = even_size(c.count() * c.cols.div_ceil(cols), room / band_bytes, 1);
        let mut workspace = Parts::default();
        workspace.add(bands_at_once * band_bytes);
        let product = call.outputs[0].buffer;
        let blocks = c.count() * c.rows.div_ceil(rows);
        let epilogue = epilogue.map(|pass| {
            Pass::new(pass, c.cols, blocks, buffers, options, &mut workspace)
                .with_product(product, cols + GAP)
        });
        let is_stored = buffers[product].home != Home::Tile;
        Self {
            a,
            b,
            c,
            kernels,
            rows,
            cols,
            depth,
            bands_at_once,
            epilogue,
            is_stored,
            workspace_bytes: workspace.bytes,
        }
    }

    pub fn route(&self) -> &'static str {
        self.kernels.unit().name()
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// In one pass, each strip is complete before the next begins, and they take turns on the same sums.
    fn has_one_pass(&self) -> bool {
        self.depth >= self.a.cols
    }

    /// The words of a packed strip, and the sums of a task.
    fn scratch_lens(&self) -> [usize; 2] {
        let rows = if self.has_one_pass() { BLOCK } else { self.rows };
        [BLOCK * (words(self.depth) + GAP), rows * (self.cols + GAP)]
    }

    pub fn scratch(&self) -> Need {
        let own: usize = self.scratch_lens().into_iter().map(padded::<f32>).sum();
        Need {
            bytes_per_task: own + self.epilogue.as_ref().map_or(0, Pass::scratch_bytes),
            tasks: self.bands_at_once * self.c.rows.div_ceil(self.rows),
        }
    }

    /// The matrix that a band is of, and its columns.
    fn band(&self, band: usize) -> (usize, Range<usize>) {
        let across = self.c.cols.div_ceil(self.cols);
        (band / across, nth_chunk(band % across, self.cols, self.c.cols))
    }

    fn panels(&self, frame: &Frame, band: usize) -> Sliced<f32> {
        let words = words(self.a.cols);
        let start = frame.workspace.cast::<f32>().wrapping_add(band % self.bands_at_once * words * self.cols);
        Sliced { first: Matrix::row_major(start, BLOCK), step: (words * BLOCK) as isize }
    }

    pub unsafe fn run(&self, frame: &Frame) {
        let down = self.c.rows.div_ceil(self.rows);
        for bands in chunks(0..self.c.count() * self.c.cols.div_ceil(self.cols), self.bands_at_once) {
            self.pack(frame, bands.clone());
            frame.scratch.for_each(Need { tasks: bands.len() * down, ..self.scratch() }, |task, scratch| {
                self.kernels.session(|| self.task(frame, bands.start + task / down, task % down, scratch));
            });
        }
        self.epilogue.iter().for_each(|pass| pass.accumulators.finish_columns(frame));
    }

    unsafe fn pack(&self, frame: &Frame, bands: Range<usize>) {
        let down = self.b.rows.div_ceil(PACK_TASK);
        let across = self.cols.div_ceil(PACK_TASK);
        team::for_each(bands.len() * down * across, |task| {
            let band = bands.start + task / (down * across);
            let (batch, all) = self.band(band);
            let ks = nth_chunk(task / across % down, PACK_TASK, self.b.rows);
            let cols = nth_chunk(task % across, PACK_TASK, all.len());
            let from = self.b.matrix(frame, batch).from(ks.start, all.start + cols.start);
            let to = self.panels(frame, band).from(cols.start / BLOCK, ks.start / 2, 0);
            (self.kernels.pack_right)(from, ks.len(), cols.len(), to);
        });
    }

    unsafe fn task(&self, frame: &Frame, band: usize, block: usize, mut scratch: Scratch) {
        let (batch, cols) = self.band(band);
        let rows = nth_chunk(block, self.rows, self.c.rows);
        let block = batch * self.c.rows.div_ceil(self.rows) + block;
        let [strip, sums] = self.scratch_lens().map(|len| scratch.take::<f32>(len));
        let strip = Matrix::row_major(strip, words(self.depth) + GAP);
        let sums = Matrix::row_major(sums, self.cols + GAP);
        let a = self.a.matrix::<bf16>(frame, batch);
        self.epilogue.iter().for_each(|pass| pass.accumulators.begin_block(frame, block, cols.clone()));
        for ks in chunks(0..self.a.cols, self.depth) {
            for own in chunks(rows.clone(), BLOCK) {
                let sums = sums.from(if self.has_one_pass() { 0 } else { own.start - rows.start }, 0);
                let is_last = ks.end == self.a.cols;
                let next =
                    if own.end < rows.end || is_last { [own.end, ks.start] } else { [rows.start, ks.end] };
                (self.kernels.pack_left)(a.from(own.start, ks.start), own.len(), ks.len(), strip);
                (self.kernels.multiply)(&Product {
                    a: Sliced::strips_of(strip),
                    b: self.panels(frame, band).from(0, ks.start / 2, 0),
                    c: sums,
                    rows: own.len(),
                    depth: words(ks.len()),
                    cols: cols.len(),
                    accumulate: ks.start > 0,
                    ahead: Ahead::of(a.from(next[0], next[1]), BLOCK, ks.len()),
                });
                if is_last {
                    self.finish(frame, batch, Tile { block, rows: own, cols: cols.clone() }, sums, scratch);
                }
            }
        }
    }

    /// For a strip of one matrix that is complete.
    unsafe fn finish(&self, frame: &Frame, batch: usize, tile: Tile, sums: Matrix<f32>, scratch: Scratch) {
        if self.is_stored {
            let c = self.c.matrix::<f32>(frame, batch).from(tile.rows.start, tile.cols.start);
            (0..tile.rows.len())
                .for_each(|row| c.at(row, 0).copy_from_nonoverlapping(sums.at(row, 0), tile.cols.len()));
        }
        if let Some(pass) = &self.epilogue {
            let first = batch * self.c.rows;
            let rows = first + tile.rows.start..first + tile.rows.end;
            pass.run_on_product(frame, &Tile { rows, ..tile }, sums.start, scratch);
        }
    }
}

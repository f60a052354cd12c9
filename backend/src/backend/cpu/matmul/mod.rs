//! Matrix products: packs operands, shares out tiles of the product, and runs the epilogue on each.

#[cfg(feature = "blas")]
mod blas;
mod blocking;
mod groups;
mod kept;
mod kernels;
mod micro;
mod narrow;
mod pack;
mod routed;
mod routes;
mod shared;
mod siblings;
mod vector;

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use blocking::{Blocking, Problem, Route, Source};
pub(super) use kernels::{HasKernels, Kernels};
use narrow::Narrow;
pub(super) use routed::Routed;
pub(super) use siblings::{are_siblings, run_siblings};

use super::batched::Batched;
use super::chunk::{chunks, nth_chunk};
use super::loops::{Pass, Tile};
use super::operands::{Matrix, STRIP};
use super::scratch::{Need, Parts, Scratch, padded};
use super::{Frame, Options, team};
use crate::backend::Storage;
use crate::error::Result;
use crate::ir::Encoding;
use crate::ir::plan::{Buffer, Call, Loop};

/// The part of the product that one task computes.
struct Task {
    batch: usize,
    rows: Range<usize>,
    cols: Range<usize>,
    ks: Range<usize>,
}

pub(super) struct Matmul<T> {
    a: Batched,
    b: Batched,
    c: Batched,
    kernels: Kernels<T>,
    narrow: Option<Narrow<T>>,
    blocking: Blocking,
    kept: Option<kept::Kept>,
    epilogue: Option<Pass>,
    /// Where the shared packed operands lie in the workspace.
    shared_a: usize,
    shared_b: usize,
    /// And the sums over each part of the depth but the first.
    partials: usize,
    workspace_bytes: usize,
    #[cfg(feature = "blas")]
    blas: Option<blas::Gemm>,
}

impl<T: HasKernels> Matmul<T> {
    pub fn new(
        call: &Call,
        encoding: Option<Encoding>,
        epilogue: Option<&Loop>,
        buffers: &[Buffer],
        options: Options,
    ) -> Result<Self> {
        let [a, b, c] = [&call.inputs[0], &call.inputs[1], &call.outputs[0]].map(Batched::new);
        let kernels = T::kernels(options.isa);
        let narrow = Narrow::new(buffers[call.inputs[1].buffer].dtype, encoding, &kernels, options.isa);
        let problem = Problem {
            is_narrow: narrow.is_some(),
            is_integer: narrow.as_ref().is_some_and(Narrow::takes_many_rows),
            is_weights: buffers[call.inputs[1].buffer].is_weights,
            batches: c.count(),
            rows: c.rows,
            depth: a.cols,
            cols: c.cols,
            a: a.strides,
            b: b.strides,
        };
        let blocking = Blocking::new(problem, &kernels);
        let mut workspace = Parts::default();
        let mut shared = |source, len: usize| {
            workspace.add(if source == Source::Shared { len * size_of::<T>() } else { 0 })
        };
        let shared_a = shared(blocking.a, a.rows.next_multiple_of(STRIP) * a.cols);
        let shared_b = shared(blocking.b, kernels.panels_len(b.rows, blocking.slab));
        let shared_a = match &narrow {
            Some(narrow) if blocking.route == Route::Dots => {
                workspace.add(narrow.workspace_bytes(a.rows * a.cols))
            }
            _ => shared_a,
        };
        let partials = workspace.add((a.cols.div_ceil(blocking.part) - 1) * c.rows * c.cols * size_of::<T>());
        let blocks = c.count() * c.rows.div_ceil(blocking.rows);
        let epilogue = epilogue.map(|pass| Pass::new(pass, c.cols, blocks, buffers, options, &mut workspace));
        Ok(Self {
            #[cfg(feature = "blas")]
            blas: if options.blas && narrow.is_none() { blas::Gemm::new::<T>(problem)? } else { None },
            a,
            b,
            c,
            kernels,
            narrow,
            blocking,
            kept: None,
            epilogue,
            shared_a,
            shared_b,
            partials,
            workspace_bytes: workspace.bytes,
        })
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The elements of a task's own packed strips, of its own packed panels, and of one widened panel.
    fn scratch_lens(&self) -> [usize; 3] {
        let Blocking { rows, cols, depth, a, b, route, .. } = self.blocking;
        if route != Route::Tiles {
            return [0; 3];
        }
        [
            if a == Source::Own { rows.next_multiple_of(STRIP) * depth } else { 0 },
            // In place, only the last columns are packed.
            self.kernels.panels_len(depth, if b == Source::Own { cols } else { 1 }),
            if self.narrow.is_some() { self.kernels.panel * depth } else { 0 },
        ]
    }

    fn parts(&self) -> usize {
        self.a.cols.div_ceil(self.blocking.part)
    }

    /// Enough for any of its rounds of tasks.
    pub fn scratch(&self) -> Need {
        let for_packing: usize = self.scratch_lens().into_iter().map(padded::<T>).sum();
        let for_epilogue = self.epilogue.as_ref().map_or(0, Pass::scratch_bytes);
        let across = self.c.cols.div_ceil(self.blocking.cols);
        let tiles = self.c.count() * self.c.rows.div_ceil(self.blocking.rows) * across;
        let packing = self.shared_packing(0..self.blocking.slab).tasks();
        Need { bytes_per_task: for_packing.max(for_epilogue), tasks: (tiles * self.parts()).max(packing) }
    }

    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, frame: &Frame) {
        let Blocking { slab, a, b, .. } = self.blocking;
        let batches = self.c.count();
        let cols = self.c.cols;
        // SAFETY: tiles cover the product once, and each runs after what it reads has been packed.
        unsafe {
            self.prepare_dots(frame);
            if self.handed_to_blas(frame) {
                self.for_each_tile(frame, 0..batches, 0..cols, 1, |task, _, scratch| {
                    self.finish(frame, task, scratch)
                });
            } else if a != Source::Shared
                && let Some(kept) = self.kept_weights(frame)
            {
                self.tiles(frame, 0..batches, 0..cols, Some(&kept));
            } else if a != Source::Shared && b != Source::Shared {
                self.tiles(frame, 0..batches, 0..cols, None);
            } else {
                for batch in 0..batches {
                    for slab in chunks(0..cols, slab) {
                        self.pack_shared(frame, batch, slab.clone());
                        self.tiles(frame, batch..batch + 1, slab, None);
                    }
                }
            }
            if let Some(pass) = &self.epilogue {
                pass.accumulators.finish_columns(frame);
            }
        }
    }

    /// # Safety
    /// See `Frame`.
    unsafe fn prepare_dots(&self, frame: &Frame) {
        if let Some(narrow) = self.narrow.as_ref().filter(|_| self.blocking.route == Route::Dots) {
            let prepared = frame.workspace.wrapping_add(self.shared_a);
            // SAFETY: the caller's, and that part of the workspace has the size that `narrow` has asked for.
            unsafe { narrow.prepare(self.a.matrix(frame, 0), self.a.rows, self.a.cols, prepared) };
        }
    }

    /// # Safety
    /// See `Frame`.
    #[cfg_attr(not(feature = "blas"), allow(unused_variables))]
    unsafe fn handed_to_blas(&self, frame: &Frame) -> bool {
        #[cfg(feature = "blas")]
        if let Some(gemm) = &self.blas {
            for batch in 0..self.c.count() {
                let [a, b, c] =
                    [&self.a, &self.b, &self.c].map(|side| side.matrix::<f32>(frame, batch).start);
                // SAFETY: `gemm` was made for the sizes and strides of these matrices, which hold f32.
                unsafe { gemm.run(a, b, c) };
            }
            return true;
        }
        false
    }

    /// Calls `job` on each tile for the first `parts` of the depth, and tells it the one that its thread is likely to get next.
    fn for_each_tile(
        &self,
        frame: &Frame,
        batches: Range<usize>,
        slab: Range<usize>,
        parts: usize,
        job: impl Fn(Task, Option<Task>, Scratch) + Sync,
    ) {
        let rows = self.blocking.rows;
        let cols = self.blocking.cols_for(team::threads);
        let down = self.c.rows.div_ceil(rows);
        let across = slab.len().div_ceil(cols);
        let tasks = batches.len() * parts * down * across;
        let nth_task = |index: usize| {
            let batch = batches.start + index / (parts * down * across);
            let tile = index % (down * across);
            let within = nth_chunk(tile % across, cols, slab.len());
            Task {
                batch,
                rows: nth_chunk(tile / across, rows, self.c.rows),
                cols: slab.start + within.start..slab.start + within.end,
                ks: nth_chunk(index / (down * across) % parts, self.blocking.part, self.a.cols),
            }
        };
        frame.scratch.for_each(Need { tasks, ..self.scratch() }, |index, scratch| {
            job(nth_task(index), team::likely_next(index, tasks).map(nth_task), scratch);
        });
    }

    /// Packs a block of the right operand, given its first element and its sizes. `widened` has room for a panel.
    ///
    /// # Safety
    /// See `Frame` and `Kernels`.
    unsafe fn pack_right(
        &self,
        frame: &Frame,
        batch: usize,
        from: [usize; 2],
        sizes: [usize; 2],
        [to, widened]: [*mut T; 2],
    ) {
        let b = self.b.matrix(frame, batch).from(from[0], from[1]);
        // SAFETY: the caller's.
        unsafe {
            match &self.narrow {
                Some(narrow) => narrow.pack(&self.kernels, &self.b, frame, from, sizes, [to, widened]),
                None => (self.kernels.pack_panels)(b, sizes[0], sizes[1], to),
            }
        }
    }

    /// # Safety
    /// See `Frame`. What is shared has been packed for this batch and slab.
    unsafe fn tiles(&self, frame: &Frame, batches: Range<usize>, slab: Range<usize>, kept: Option<&Storage>) {
        let parts = self.parts();
        // SAFETY: each part of each tile has one task.
        self.for_each_tile(frame, batches.clone(), slab.clone(), parts, |task, next, scratch| unsafe {
            self.tile(frame, &task, next, slab.start, kept, scratch);
            if parts == 1 {
                self.finish(frame, task, scratch);
            }
        });
        if parts > 1 {
            // SAFETY: all parts are complete, and each tile has one task.
            self.for_each_tile(frame, batches, slab, 1, |task, _, scratch| unsafe {
                self.add_parts(frame, &task);
                self.finish(frame, task, scratch);
            });
        }
    }

    /// Where the sums over a part of the depth go. Only a product of one batch has more than one.
    fn sums(&self, frame: &Frame, batch: usize, part: usize) -> Matrix<T> {
        let Some(later) = part.checked_sub(1) else { return self.c.matrix(frame, batch) };
        let start = frame.workspace.wrapping_add(self.partials).cast::<T>();
        Matrix::row_major(start.wrapping_add(later * self.c.rows * self.c.cols), self.c.cols)
    }

    /// In the order of the parts, whichever threads have computed them.
    ///
    /// # Safety
    /// See `Frame`. All parts of this tile are complete, and no other thread works on it.
    unsafe fn add_parts(&self, frame: &Frame, Task { batch, rows, cols, .. }: &Task) {
        let total = self.sums(frame, *batch, 0);
        for part in 1..self.parts() {
            let terms = self.sums(frame, *batch, part);
            for row in rows.clone() {
                // SAFETY: the caller's, and the rows of both are contiguous.
                let [total, terms] = [total, terms]
                    .map(|sums| unsafe { from_raw_parts_mut(sums.at(row, cols.start), cols.len()) });
                total.iter_mut().zip(terms).for_each(|(total, term)| *total = *total + *term);
            }
        }
    }

    /// # Safety
    /// See `Frame`. This tile of the product is complete, and no other thread works on it.
    unsafe fn finish(&self, frame: &Frame, Task { batch, rows, cols, .. }: Task, scratch: Scratch) {
        if let Some(pass) = &self.epilogue {
            let block = batch * self.c.rows.div_ceil(self.blocking.rows) + rows.start / self.blocking.rows;
            let first = batch * self.c.rows;
            // SAFETY: the epilogue reads the product only where it is about to write.
            unsafe {
                pass.run_block(
                    frame,
                    &Tile { block, rows: first + rows.start..first + rows.end, cols },
                    scratch,
                )
            }
        }
    }
}

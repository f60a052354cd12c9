//! Computes one task's tile of a product, with a function for each route.

#![allow(unsafe_op_in_unsafe_fn, reason = "each method passes on the requirement of `tile`")]

use std::ops::Range;

use super::blocking::{Route, Source};
use super::{HasKernels, Matmul, Task};
use crate::backend::Storage;
use crate::backend::cpu::Frame;
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::operands::{Ahead, Product, STRIP, Sliced};
use crate::backend::cpu::scratch::Scratch;

impl<T: HasKernels> Matmul<T> {
    /// `next` is the task that this thread is likely to get afterwards.
    ///
    /// # Safety
    /// As for `tiles`, and no other thread works on this tile. Its blocks then lie inside the operands, the scratch memory has
    /// room for what is packed, and `Blocking` reads an operand in place only where its strides suit the kernel.
    pub(super) unsafe fn tile(
        &self,
        frame: &Frame,
        task: &Task,
        next: Option<Task>,
        slab_start: usize,
        kept: Option<&Storage>,
        scratch: Scratch,
    ) {
        let next = next.as_ref();
        match self.blocking.route {
            Route::Tiles => self.by_micro_kernels(frame, task, next, slab_start, kept, scratch),
            Route::Dots => self.by_dots(frame, task, next),
            Route::RowSums => (self.kernels.row_sums)(&self.in_place(frame, task, task.ks.clone(), next)),
        }
    }

    /// A few rows times the columns of the right operand, in one pass over the depth.
    unsafe fn by_dots(&self, frame: &Frame, task: &Task, next: Option<&Task>) {
        let product = self.in_place(frame, task, task.ks.clone(), next);
        match &self.narrow {
            Some(narrow) => {
                let prepared = frame.workspace.wrapping_add(self.shared_a);
                narrow.dots(&self.b, frame, product, [task.rows.start, task.cols.start], prepared);
            }
            None => (self.kernels.dots)(&product),
        }
    }

    /// Strips times panels, in passes over blocks of the depth.
    unsafe fn by_micro_kernels(
        &self,
        frame: &Frame,
        task: &Task,
        next: Option<&Task>,
        slab_start: usize,
        kept: Option<&Storage>,
        mut scratch: Scratch,
    ) {
        let [own_a, own_b, widened] = self.scratch_lens().map(|len| scratch.take::<T>(len));
        let panel = self.kernels.panel;
        for ks in chunks(task.ks.clone(), self.blocking.depth) {
            let mut product = self.in_place(frame, task, ks.clone(), next);
            product.a = self.strips(frame, task, ks.clone(), own_a);
            if let Some(kept) = kept {
                let b = self.kept_panels(kept).from(task.cols.start / panel, ks.start, 0);
                self.multiply_by_kept(Product { b, ahead: Ahead::NOTHING, ..product });
            } else if self.blocking.b == Source::Shared {
                let first = (task.cols.start - slab_start) / panel;
                let b = self.shared_panels(frame, ks.start, ks.len()).from(first, 0, 0);
                (self.kernels.multiply)(&Product { b, ..product });
            } else {
                self.pack_and_multiply(frame, task, ks.start, product, [own_b, widened]);
            }
        }
    }

    /// The task's strips of the left operand over `ks`. If it packs them itself, it does so into `own`.
    #[inline]
    unsafe fn strips(&self, frame: &Frame, task: &Task, ks: Range<usize>, own: *mut T) -> Sliced<T> {
        let a = self.a.matrix(frame, task.batch).from(task.rows.start, ks.start);
        match self.blocking.a {
            Source::InPlace => Sliced::strips_of(a),
            Source::Shared => {
                self.shared_strips(frame, ks.start, ks.len()).from(task.rows.start / STRIP, 0, 0)
            }
            Source::Own => {
                (self.kernels.pack_strips)(a, task.rows.len(), ks.len(), own);
                Sliced::packed_strips(own, ks.len())
            }
        }
    }

    /// Multiplies by the right operand from the depth `k` on. Those of its columns that cannot be read in place are packed into `own`.
    #[inline]
    unsafe fn pack_and_multiply(
        &self,
        frame: &Frame,
        task: &Task,
        k: usize,
        product: Product<T>,
        [own, widened]: [*mut T; 2],
    ) {
        let Product { c, depth, cols, .. } = product;
        // In place, columns that do not fill a vector would be read past their end.
        let in_place = if self.blocking.b == Source::Own { 0 } else { cols - cols % self.kernels.lanes };
        if in_place > 0 {
            (self.kernels.multiply)(&Product { cols: in_place, ..product });
        }
        let packed = cols - in_place;
        if packed > 0 {
            self.pack_right(
                frame,
                task.batch,
                [k, task.cols.start + in_place],
                [depth, packed],
                [own, widened],
            );
            let b = self.kernels.packed_panels(own, depth);
            (self.kernels.multiply)(&Product { b, c: c.from(0, in_place), cols: packed, ..product });
        }
    }

    /// The task's product over `ks`, with both operands as they lie.
    #[inline]
    fn in_place(&self, frame: &Frame, task: &Task, ks: Range<usize>, next: Option<&Task>) -> Product<T> {
        let Task { batch, rows, cols, .. } = task;
        let ahead = match next {
            _ if ks.end < task.ks.end => self.ahead(frame, task, ks.end),
            Some(next) => self.ahead(frame, next, next.ks.start),
            None => Ahead::NOTHING,
        };
        Product {
            a: Sliced::strips_of(self.a.matrix(frame, *batch).from(rows.start, ks.start)),
            b: self.kernels.panels_of(self.b.matrix(frame, *batch).from(ks.start, cols.start)),
            c: self.sums(frame, *batch, task.ks.start / self.blocking.part).from(rows.start, cols.start),
            rows: rows.len(),
            depth: ks.len(),
            cols: cols.len(),
            accumulate: ks.start > task.ks.start,
            ahead,
        }
    }

    /// What a pass over a tile will pack, from the depth `k` on.
    fn ahead(&self, frame: &Frame, Task { batch, rows, cols, .. }: &Task, k: usize) -> Ahead {
        let depth = self.blocking.depth.min(self.a.cols - k);
        match (self.blocking.a, self.blocking.b) {
            (_, Source::InPlace) => Ahead::NOTHING,
            (_, Source::Own) => match &self.narrow {
                Some(narrow) => narrow.ahead(&self.b, frame, [k, cols.start], depth, cols.len()),
                None => Ahead::of(self.b.matrix::<T>(frame, *batch).from(k, cols.start), depth, cols.len()),
            },
            (Source::Shared, _) => Ahead::NOTHING,
            _ => Ahead::of(self.a.matrix::<T>(frame, *batch).from(rows.start, k), rows.len(), depth),
        }
    }
}

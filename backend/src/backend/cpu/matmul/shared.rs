//! The operands that are packed once into the workspace, before the tasks that share them.

use std::ops::Range;

use super::blocking::{Blocking, Source};
use super::{HasKernels, Matmul};
use crate::backend::cpu::Frame;
use crate::backend::cpu::chunk::nth_chunk;
use crate::backend::cpu::operands::{STRIP, Sliced};
use crate::backend::cpu::scratch::Need;

/// The elements that are worth packing in a task of their own.
const PACK_TASK: usize = 1 << 13;

/// How packing the shared operands is cut into tasks: for each pass, `of_a` of `rows` each, and `of_b` of `cols`.
#[derive(Clone, Copy)]
pub(super) struct SharedPacking {
    passes: usize,
    rows: usize,
    cols: usize,
    of_a: usize,
    of_b: usize,
}

impl SharedPacking {
    pub fn tasks(self) -> usize {
        self.passes * (self.of_a + self.of_b)
    }
}

impl<T: HasKernels> Matmul<T> {
    /// The shared strips at the depths from `first` on, where a pass begins.
    pub(super) fn shared_strips(&self, frame: &Frame, first: usize, depth: usize) -> Sliced<T> {
        let start = frame.workspace.wrapping_add(self.shared_a).cast::<T>();
        Sliced::packed_strips(start.wrapping_add(first * self.a.rows.next_multiple_of(STRIP)), depth)
    }

    pub(super) fn shared_panels(&self, frame: &Frame, first: usize, depth: usize) -> Sliced<T> {
        let start = frame.workspace.wrapping_add(self.shared_b).cast::<T>();
        self.kernels
            .packed_panels(start.wrapping_add(self.kernels.panels_len(first, self.blocking.slab)), depth)
    }

    pub(super) fn shared_packing(&self, slab: Range<usize>) -> SharedPacking {
        let Blocking { depth, a, b, .. } = self.blocking;
        let rows = (PACK_TASK / depth).max(96).next_multiple_of(STRIP);
        let cols = (PACK_TASK / depth).max(64).next_multiple_of(self.kernels.panel);
        SharedPacking {
            passes: self.a.cols.div_ceil(depth),
            rows,
            cols,
            of_a: if a == Source::Shared && slab.start == 0 { self.a.rows.div_ceil(rows) } else { 0 },
            of_b: if b == Source::Shared { slab.len().div_ceil(cols) } else { 0 },
        }
    }

    /// # Safety
    /// See `Frame`. No tile is running.
    pub(super) unsafe fn pack_shared(&self, frame: &Frame, batch: usize, slab: Range<usize>) {
        let packing @ SharedPacking { rows, cols, of_a, of_b, .. } = self.shared_packing(slab.clone());
        let panel = self.kernels.panel;
        frame.scratch.for_each(Need { tasks: packing.tasks(), ..self.scratch() }, |task, mut scratch| {
            let [_, _, widened] = self.scratch_lens().map(|len| scratch.take::<T>(len));
            let ks = nth_chunk(task / (of_a + of_b), self.blocking.depth, self.a.cols);
            let part = task % (of_a + of_b);
            // SAFETY: each task packs its own strips or panels, for which the workspace has room.
            unsafe {
                if part < of_a {
                    let rows = nth_chunk(part, rows, self.a.rows);
                    let to = self.shared_strips(frame, ks.start, ks.len()).from(rows.start / STRIP, 0, 0);
                    (self.kernels.pack_strips)(
                        self.a.matrix(frame, batch).from(rows.start, ks.start),
                        rows.len(),
                        ks.len(),
                        to.first.start,
                    );
                } else {
                    let cols = nth_chunk(part - of_a, cols, slab.len());
                    let to = self.shared_panels(frame, ks.start, ks.len()).from(cols.start / panel, 0, 0);
                    self.pack_right(
                        frame,
                        batch,
                        [ks.start, slab.start + cols.start],
                        [ks.len(), cols.len()],
                        [to.first.start, widened],
                    );
                }
            }
        });
    }
}

//! A layer's weights, packed once and kept with their storage. With few rows, packing takes as long as multiplying.

use std::sync::Arc;

use super::blocking::{KEPT_ROWS, Route, Source};
use super::{HasKernels, Kernels, Matmul};
use crate::backend::cpu::Frame;
use crate::backend::cpu::chunk::{chunks, nth_chunk};
use crate::backend::cpu::operands::{Ahead, Product, Sliced};
use crate::backend::cpu::team;
use crate::backend::{Storage, derived};
use crate::ir::plan::{Call, Plan};

/// Nothing more is kept once all that is derived would take more, since the plain weights stay too. It is enough for an
/// encoder like MiniLM, and a small share of any larger model.
const MAX_BYTES: usize = 48 << 20;
/// So few rows wait for memory. They all go through one panel, while the next is fetched.
const STREAMED_ROWS: usize = 48;
const TASK_PANELS: usize = 4;

/// Where the packed weights are found again.
pub(super) struct Kept {
    slot: usize,
    key: Arc<[usize]>,
}

impl<T: HasKernels> Matmul<T> {
    /// Lets it keep its right operand, if that is weights which the plan leaves as they are.
    pub fn keeping_weights(mut self, call: &Call, plan: &Plan) -> Self {
        let weights = &plan.buffers[call.inputs[1].buffer];
        let is_worth_it = self.blocking.route == Route::Tiles
            && self.blocking.b != Source::InPlace
            && self.narrow.is_none()
            && self.c.count() == 1
            && self.c.rows <= KEPT_ROWS;
        if let Some(slot) = plan.unchanged_input(weights).filter(|_| weights.is_weights && is_worth_it) {
            let (down, across) = self.b.strides;
            self.kept = Some(Kept {
                slot,
                key: [self.b.rows, self.b.cols, down as usize, across as usize, self.kernels.panel].into(),
            });
            self.blocking.cols = self.blocking.cols.next_multiple_of(self.kernels.panel);
        }
        self
    }

    /// Each panel lies in one piece, over the whole depth.
    pub(super) fn kept_panels(&self, packed: &Storage) -> Sliced<T> {
        self.kernels.packed_panels(packed.start().cast(), self.b.rows)
    }

    /// # Safety
    /// See `Kernels`. The right operand is a part of the kept panels.
    pub(super) unsafe fn multiply_by_kept(&self, product: Product<T>) {
        let Kernels { panel, multiply, .. } = self.kernels;
        if product.rows > STREAMED_ROWS {
            // SAFETY: the caller's.
            return unsafe { multiply(&product) };
        }
        for (at, cols) in chunks(0..product.cols, panel).enumerate() {
            let [b, next] = [at, at + 1].map(|at| product.b.from(at, 0, 0));
            let ahead = Ahead::panel(next.first, product.rows);
            // SAFETY: the caller's, and it is one panel of that product.
            unsafe {
                multiply(&Product { b, c: product.c.from(0, cols.start), cols: cols.len(), ahead, ..product })
            };
        }
    }

    /// # Safety
    /// See `Frame`.
    pub(super) unsafe fn kept_weights(&self, frame: &Frame) -> Option<Arc<Storage>> {
        let Kept { slot, key } = self.kept.as_ref()?;
        let storage = frame.bindings.input(*slot).0;
        let weights = self.b.matrix::<T>(frame, 0);
        let pack = || {
            let bytes = self.kernels.panels_len(self.b.rows, self.b.cols) * size_of::<T>();
            let packed = derived::storage_within(MAX_BYTES, bytes)?;
            let width = TASK_PANELS * self.kernels.panel;
            team::for_each(self.b.cols.div_ceil(width), |task| {
                let cols = nth_chunk(task, width, self.b.cols);
                let to = self.kept_panels(&packed).from(task * TASK_PANELS, 0, 0).first.start;
                let from = self.b.matrix::<T>(frame, 0).from(0, cols.start);
                // SAFETY: the columns lie within the weights, and each task writes their own panels.
                unsafe { (self.kernels.pack_panels)(from, self.b.rows, cols.len(), to) };
            });
            Some(packed)
        };
        storage.derived.get(weights.start.addr().wrapping_sub(storage.start().addr()) as isize, key, pack)
    }
}

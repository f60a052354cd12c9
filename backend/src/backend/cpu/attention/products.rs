//! Attention's products, in f32 or in bf16.
//!
//! Either way a packed operand is a matrix of words, and the sums are f32 with room for whole strips and panels.

#![allow(unsafe_op_in_unsafe_fn, reason = "each method passes on the requirement that `Kernels` states")]

use half::bf16;

use crate::backend::cpu::bfloat::{self, BLOCK};
use crate::backend::cpu::floats::Floats;
use crate::backend::cpu::matmul::Kernels;
use crate::backend::cpu::operands::{Matrix, Product, STRIP, Sliced};

pub(super) trait Products: Copy + Sync {
    /// That of the operands and the results.
    type Element: Copy + Into<f32>;
    /// The rows that are multiplied at once.
    const STRIP: usize;
    /// Whether weights must be copied to become operands.
    const NARROWS: bool;

    /// The columns of a panel.
    fn panel(&self) -> usize;
    /// The words that a depth takes.
    fn words(depth: usize) -> usize;
    fn session(&self, work: impl FnOnce());
    unsafe fn multiply(&self, product: &Product<f32>);
    unsafe fn pack_left(
        &self,
        from: Matrix<Self::Element>,
        rows: usize,
        depth: usize,
        room: *mut f32,
    ) -> Matrix<f32>;
    unsafe fn pack_right(
        &self,
        from: Matrix<Self::Element>,
        depth: usize,
        cols: usize,
        room: *mut f32,
    ) -> Sliced<f32>;
    /// For weights, whose rows are contiguous and reach to a whole panel. They are packed only if they must be.
    unsafe fn as_right(
        &self,
        from: Matrix<Self::Element>,
        depth: usize,
        cols: usize,
        room: *mut f32,
    ) -> Sliced<f32>;
    unsafe fn store(&self, from: *const f32, to: *mut Self::Element, len: usize);
    unsafe fn load<S: Floats>(from: *const Self::Element) -> S::Vector;
}

impl Products for Kernels<f32> {
    type Element = f32;
    const STRIP: usize = STRIP;
    const NARROWS: bool = false;

    fn panel(&self) -> usize {
        self.panel
    }

    fn words(depth: usize) -> usize {
        depth
    }

    fn session(&self, work: impl FnOnce()) {
        work();
    }

    unsafe fn multiply(&self, product: &Product<f32>) {
        (self.multiply)(product);
    }

    unsafe fn pack_left(&self, from: Matrix<f32>, rows: usize, depth: usize, room: *mut f32) -> Matrix<f32> {
        if from.row_stride == 1 || from.col_stride == 1 {
            return from;
        }
        let to = Matrix::row_major(room, depth);
        (0..rows).for_each(|row| (0..depth).for_each(|k| to.at(row, k).write(*from.at(row, k))));
        to
    }

    unsafe fn pack_right(&self, from: Matrix<f32>, depth: usize, cols: usize, room: *mut f32) -> Sliced<f32> {
        (self.pack_panels)(from, depth, cols, room);
        self.packed_panels(room, depth)
    }

    unsafe fn as_right(&self, from: Matrix<f32>, _: usize, _: usize, _: *mut f32) -> Sliced<f32> {
        self.panels_of(from)
    }

    unsafe fn store(&self, from: *const f32, to: *mut f32, len: usize) {
        to.copy_from_nonoverlapping(from, len);
    }

    #[inline(always)]
    unsafe fn load<S: Floats>(from: *const f32) -> S::Vector {
        S::load(from)
    }
}

impl Products for bfloat::Kernels {
    type Element = bf16;
    const STRIP: usize = BLOCK;
    const NARROWS: bool = true;

    fn panel(&self) -> usize {
        BLOCK
    }

    fn words(depth: usize) -> usize {
        bfloat::words(depth)
    }

    fn session(&self, work: impl FnOnce()) {
        Self::session(self, work);
    }

    unsafe fn multiply(&self, product: &Product<f32>) {
        (self.multiply)(product);
    }

    unsafe fn pack_left(&self, from: Matrix<bf16>, rows: usize, depth: usize, room: *mut f32) -> Matrix<f32> {
        let to = Matrix::row_major(room, Self::words(depth));
        (self.pack_left)(from, rows, depth, to);
        to
    }

    unsafe fn pack_right(
        &self,
        from: Matrix<bf16>,
        depth: usize,
        cols: usize,
        room: *mut f32,
    ) -> Sliced<f32> {
        let to =
            Sliced { first: Matrix::row_major(room, BLOCK), step: (Self::words(depth) * BLOCK) as isize };
        (self.pack_right)(from, depth, cols, to);
        to
    }

    unsafe fn as_right(&self, from: Matrix<bf16>, depth: usize, cols: usize, room: *mut f32) -> Sliced<f32> {
        Products::pack_right(self, from, depth, cols, room)
    }

    unsafe fn store(&self, from: *const f32, to: *mut bf16, len: usize) {
        (self.narrow)(from, to, len);
    }

    #[inline(always)]
    unsafe fn load<S: Floats>(from: *const bf16) -> S::Vector {
        S::load_bf16(from)
    }
}

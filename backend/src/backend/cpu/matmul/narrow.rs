//! A right operand of 16-bit floats or in an encoding. It is widened in registers or as it is packed, or
//! multiplied in integers, so it is never whole in f32.

#![allow(unsafe_op_in_unsafe_fn, reason = "each method passes on the requirement that `Narrow` states")]

use super::kernels::{Halves, Kernels};
use crate::backend::Codec;
use crate::backend::cpu::batched::Batched;
use crate::backend::cpu::chunk::{MANY_TASKS, chunks, nth_chunk};
use crate::backend::cpu::operands::{Ahead, Matrix, Product, Sliced};
use crate::backend::cpu::simd::Real;
use crate::backend::cpu::{Frame, Isa, team};
use crate::ir::{DType, Encoding};

/// One matrix without gaps, in either order. Its methods require what `Frame` and `Kernels` do, and that `T` is f32.
pub(super) enum Narrow<T> {
    Halves(Halves<T>),
    Encoded(&'static Codec, Isa),
}

impl<T: Real> Narrow<T> {
    pub fn new(dtype: DType, encoding: Option<Encoding>, kernels: &Kernels<T>, isa: Isa) -> Option<Self> {
        match dtype {
            DType::BF16 => Some(Self::Halves(kernels.bf16)),
            DType::F16 => Some(Self::Halves(kernels.f16)),
            _ => encoding.map(|encoding| Self::Encoded(Codec::of(encoding), isa)),
        }
    }

    /// That which `prepare` readies the left operand for.
    pub fn encoding(&self) -> Option<Encoding> {
        if let Self::Encoded(codec, _) = self { Some(codec.encoding) } else { None }
    }

    pub fn takes_many_rows(&self) -> bool {
        matches!(self, Self::Encoded(codec, _) if codec.dots.takes_many_rows)
    }

    /// What `prepare` needs for a left operand of this many elements.
    pub fn workspace_bytes(&self, len: usize) -> usize {
        match self {
            Self::Halves(_) => 0,
            Self::Encoded(codec, _) => len / codec.encoding.values * codec.dots.prepared_bytes,
        }
    }

    /// Readies the left operand for `dots`, once for all tasks.
    pub unsafe fn prepare(&self, a: Matrix<T>, rows: usize, depth: usize, workspace: *mut u8) {
        /// The elements that are worth a task of their own.
        const TASK: usize = 1 << 13;
        let Self::Encoded(codec, isa) = *self else { return };
        let prepared = Matrix::row_major(workspace, self.workspace_bytes(depth));
        let task_rows = TASK.div_ceil(depth).max(rows.div_ceil(MANY_TASKS));
        team::for_each(rows.div_ceil(task_rows), |task| {
            let rows = nth_chunk(task, task_rows, rows);
            (codec.dots.prepare)(
                a.from(rows.start, 0).cast(),
                [rows.len(), depth],
                prepared.at(rows.start, 0),
                isa,
            );
        });
    }

    /// A product from the row `row` and the column `col` on, whose right operand is left to this function.
    pub unsafe fn dots(
        &self,
        b: &Batched,
        frame: &Frame,
        product: Product<T>,
        [row, col]: [usize; 2],
        workspace: *mut u8,
    ) {
        match *self {
            Self::Halves(halves) => {
                let first = b.matrix::<u16>(frame, 0).from(0, col).cast();
                (halves.dots)(&Product { b: Sliced { first, step: 0 }, ..product });
            }
            Self::Encoded(codec, isa) => {
                let Product { rows, depth, cols, c, .. } = product;
                let left = workspace.add(self.workspace_bytes(row * depth));
                let right = b
                    .matrix::<u8>(frame, 0)
                    .start
                    .add(col * depth / codec.encoding.values * codec.encoding.bytes);
                (codec.dots.multiply)(left, right, c.cast(), [rows, depth, cols], isa);
            }
        }
    }

    /// The memory of `depth` by `cols` elements from `[k, col]` on.
    pub fn ahead(
        &self,
        b: &Batched,
        frame: &Frame,
        [k, col]: [usize; 2],
        depth: usize,
        cols: usize,
    ) -> Ahead {
        let Self::Encoded(&Codec { encoding, .. }, _) = *self else {
            return Ahead::of(b.matrix::<u16>(frame, 0).from(k, col), depth, cols);
        };
        let bytes = |values: usize| values / encoding.values * encoding.bytes;
        let rows = |stride: isize| Matrix::row_major(b.matrix::<u8>(frame, 0).start, bytes(stride as usize));
        match b.strides {
            (1, stride) => Ahead::of(rows(stride).from(col, bytes(k)), cols, bytes(depth)),
            (stride, _) => Ahead::of(rows(stride).from(k, bytes(col)), depth, bytes(cols)),
        }
    }

    /// As `Kernels::pack_panels`, from `[k, col]` on. `widened` has room for one panel.
    pub unsafe fn pack(
        &self,
        kernels: &Kernels<T>,
        b: &Batched,
        frame: &Frame,
        [k, col]: [usize; 2],
        [depth, cols]: [usize; 2],
        [to, widened]: [*mut T; 2],
    ) {
        let start = b.matrix::<u8>(frame, 0).start;
        let (row_stride, col_stride) = b.strides;
        let widen = |k: usize, col: usize, len: usize, to: *mut T| {
            let first = k * row_stride as usize + col * col_stride as usize;
            match *self {
                Self::Halves(halves) => (halves.widen)(start, first, len, to),
                Self::Encoded(codec, isa) => (codec.decode)(start, first, len, to.cast(), isa),
            }
        };
        for panel in chunks(0..cols, kernels.panel) {
            let to = to.add(panel.start * depth);
            let width = panel.len();
            let col = col + panel.start;
            // A single row has both strides 1, and is widened as a row.
            if row_stride == 1 && b.rows > 1 {
                let columns = Matrix::row_major(widened, depth);
                (0..width).for_each(|at| widen(k, col + at, depth, columns.at(at, 0)));
                (kernels.pack_panels)(columns.transposed(), depth, width, to);
                continue;
            }
            for row in 0..depth {
                widen(k + row, col, width, to.add(row * kernels.panel));
                to.add(row * kernels.panel + width).write_bytes(0, kernels.panel - width);
            }
        }
    }
}

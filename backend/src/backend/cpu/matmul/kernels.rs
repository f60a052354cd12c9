//! The matmul's kernels for each instruction set. They are written once, over `Simd`.

use half::{bf16, f16};

use super::micro::multiply;
use super::pack::{pack_panels, pack_strips};
use super::vector::{dots, row_sums, widen};
use crate::backend::cpu::operands::{Matrix, Product, Sliced};
use crate::backend::cpu::simd::{Arrays, Real, Simd, Wide, with_simd};
use crate::backend::cpu::{InstructionSet, Isa};

/// The kernels of one instruction set. Each requires that its matrices have the sizes that it is given, that
/// what it reads is initialized, and that nothing else touches what it writes.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Kernels<T> {
    pub lanes: usize,
    /// The columns of a panel.
    pub panel: usize,
    pub multiply: unsafe fn(&Product<T>),
    /// `(matrix, depth, cols, panels)`, padding with zeros.
    pub pack_panels: unsafe fn(Matrix<T>, usize, usize, *mut T),
    /// `(matrix, rows, depth, strips)`
    pub pack_strips: unsafe fn(Matrix<T>, usize, usize, *mut T),
    /// A `Product` as dot products, for contiguous rows of `a` and columns of `b`, neither of them sliced.
    pub dots: unsafe fn(&Product<T>),
    /// A `Product` as weighted sums of the contiguous rows of `b`. Neither operand is sliced.
    pub row_sums: unsafe fn(&Product<T>),
    pub(super) bf16: Halves<T>,
    pub(super) f16: Halves<T>,
}

/// The kernels for a right operand of 16-bit floats.
#[derive(Clone, Copy)]
pub(super) struct Halves<T> {
    pub dots: unsafe fn(&Product<T>),
    /// `(elements, first, len, widened)`
    pub widen: unsafe fn(*const u8, usize, usize, *mut T),
}

impl<T: Real> Kernels<T> {
    fn of<S: Simd<Real = T>>() -> Self {
        let lanes = S::LANES;
        let panel = S::LANES * S::VECTORS;
        Self {
            lanes,
            panel,
            multiply: multiply::<S, Wide<T>>,
            pack_panels: pack_panels::<S>,
            pack_strips: pack_strips::<S>,
            dots: dots::<S, Wide<T>>,
            bf16: Halves { dots: dots::<S, bf16>, widen: widen::<S, bf16> },
            f16: Halves { dots: dots::<S, f16>, widen: widen::<S, f16> },
            row_sums: row_sums::<S>,
        }
    }

    /// A right operand where it lies. Its rows must be contiguous.
    pub fn panels_of(&self, first: Matrix<T>) -> Sliced<T> {
        Sliced { first, step: self.panel as isize }
    }

    /// What `pack_panels` wrote.
    pub fn packed_panels(&self, start: *mut T, depth: usize) -> Sliced<T> {
        Sliced { first: Matrix::row_major(start, self.panel), step: (self.panel * depth) as isize }
    }

    /// The elements that `pack_panels` needs room for.
    pub fn panels_len(&self, depth: usize, cols: usize) -> usize {
        depth * cols.next_multiple_of(self.panel)
    }
}

pub(in crate::backend::cpu) trait HasKernels: Real {
    fn kernels(isa: Isa) -> Kernels<Self>;
}

impl HasKernels for f32 {
    fn kernels(isa: Isa) -> Kernels<Self> {
        with_simd!(isa, S => Kernels::of::<S>())
    }
}

impl HasKernels for f64 {
    fn kernels(isa: Isa) -> Kernels<Self> {
        match isa.set() {
            InstructionSet::Avx2 | InstructionSet::Avx512 => Kernels::of::<Arrays<f64, 4, true>>(),
            _ => Kernels::of::<Arrays<f64, 2, false>>(),
        }
    }
}

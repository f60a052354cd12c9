//! The kernels of shapewise that other crates supply: FFTs by rustfft, and factorizations by faer.
//!
//! Both are generic, and slow to compile. Nothing generic leaves this crate, so they are compiled once, beside the backend.
//! Each call works on one thread, and the backend shares out the batch.

#![forbid(unsafe_code)]

#[cfg(feature = "linalg")]
mod decompose;
mod fourier;
#[cfg(feature = "linalg")]
mod matrix;
mod plans;
#[cfg(feature = "linalg")]
mod solve;

use std::ops::Range;

/// An op on each item of a batch: a row for an FFT, and otherwise a matrix. The shapes here are those of one item.
///
/// No FFT is scaled. Several results lie one after the other in a vector, where `k` is the lesser of `m` and `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Numerical {
    /// `(re [n], im [n]) -> [2, n]`
    Fft { inverse: bool },
    /// `[n] -> [2, n / 2 + 1]`
    Rfft,
    /// `(re [bins], im [bins]) -> [len]`. The bins that are missing up to `len / 2 + 1` are zeros.
    Irfft { len: usize },
    /// `[n, n] -> [n, n]`, from the lower triangle.
    Cholesky,
    /// `(A [n, n], [rows, n]) -> [rows, n]`: for each row `b`, the `x` of `A x = b` or `Aᵀ x = b`. It reads one triangle of `A`.
    SolveTriangular { upper: bool, transposed: bool },
    /// `[n, n] -> [n + 1, n]`: both factors of `P A = L U`, and then the row of `A` that each of theirs came from.
    Lu,
    /// `(Lu of A, [rows, n], A) -> [rows, n]`, as for a triangle. `A` is there for its gradient, and is not read.
    Solve { transposed: bool },
    /// `(Lu of A, A) -> [2]`: the determinant's sign, and the logarithm of its magnitude. Again `A` is not read.
    Slogdet { must_be_positive: bool },
    /// `[m, n] -> Q [m, k], R [k, n]`
    Qr,
    /// `[n, n] -> values [n], vectors [n, n]`, from the lower triangle.
    Eigh,
    /// `[m, n] -> U [m, k], S [k], Vᵀ [k, n]`
    Svd,
}

impl Numerical {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fft { inverse: false } => "fft",
            Self::Fft { inverse: true } => "ifft",
            Self::Rfft => "rfft",
            Self::Irfft { .. } => "irfft",
            Self::Cholesky => "cholesky",
            Self::SolveTriangular { .. } => "solve_triangular",
            Self::Lu => "lu",
            Self::Solve { .. } => "solve",
            Self::Slogdet { must_be_positive: false } => "slogdet",
            Self::Slogdet { must_be_positive: true } => "logdet",
            Self::Qr => "qr",
            Self::Eigh => "eigh",
            Self::Svd => "svd",
        }
    }

    pub fn is_fft(self) -> bool {
        matches!(self, Self::Fft { .. } | Self::Rfft | Self::Irfft { .. })
    }

    pub fn is_solve(self) -> bool {
        matches!(self, Self::SolveTriangular { .. } | Self::Solve { .. })
    }

    /// The number of axes of each input's items.
    pub fn item_rank(self) -> usize {
        if self.is_fft() { 1 } else { 2 }
    }

    /// How many of its first inputs the kernel reads.
    pub fn inputs_read(self) -> usize {
        if self.is_solve() || matches!(self, Self::Fft { .. } | Self::Irfft { .. }) { 2 } else { 1 }
    }
}

/// Some items of a batch.
pub struct Job<'a, T> {
    pub op: Numerical,
    /// The size of the first input's last axis.
    pub cols: usize,
    pub items: Range<usize>,
    /// From the numbers of an input and of an item to its elements, row-major.
    pub input: &'a dyn Fn(usize, usize) -> &'a [T],
    /// Those of all the items, and not empty.
    pub results: &'a mut [T],
}

impl<T> Job<'_, T> {
    /// Each item's number, with the place for its result.
    fn each_result(&mut self) -> impl Iterator<Item = (usize, &mut [T])> {
        let len = self.results.len() / self.items.len();
        self.items.clone().zip(self.results.chunks_exact_mut(len))
    }
}

/// A matrix that has no such result.
#[derive(Debug)]
pub struct Failure {
    pub item: usize,
    /// What follows "the matrix" in a sentence.
    pub problem: String,
}

/// An element type that has kernels.
pub trait Real: Copy + Default + Send + Sync {
    /// It stops at the first item that fails.
    fn run(job: Job<Self>) -> Result<(), Failure>;
}

macro_rules! real {
    ($($type:ty)*) => {$(
        impl Real for $type {
            #[inline(never)]
            fn run(job: Job<Self>) -> Result<(), Failure> {
                match job.op {
                    Numerical::Fft { inverse } => fourier::fft(job, inverse),
                    Numerical::Rfft => fourier::rfft(job),
                    Numerical::Irfft { len } => fourier::irfft(job, len),
                    #[cfg(feature = "linalg")]
                    _ => return matrix::run(job),
                    #[cfg(not(feature = "linalg"))]
                    op => unreachable!("only the feature `linalg` builds {op:?}"),
                }
                Ok(())
            }
        }
    )*};
}
real!(f32 f64);

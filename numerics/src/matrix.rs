//! What the kernels on matrices share: the choice of one, and the copies between row-major items and faer's matrices.
//!
//! They call faer's routines with `Par::Seq`. Its methods would use a global setting, which another crate may have made
//! parallel, and their results would then depend on the number of threads.

use faer::traits::RealField;
use faer::{Mat, MatRef};

use crate::{Failure, Job, Numerical, decompose, solve};

/// What is wrong with a matrix, if anything.
pub(crate) type Outcome<T = ()> = Result<T, String>;

pub(crate) trait Element: RealField + Copy + Into<f64> {
    fn rounded(value: f64) -> Self;
}

impl Element for f32 {
    fn rounded(value: f64) -> Self {
        value as Self
    }
}

impl Element for f64 {
    fn rounded(value: f64) -> Self {
        value
    }
}

pub(crate) fn run<T: Element>(mut job: Job<T>) -> Result<(), Failure> {
    let Job { op, cols, input, .. } = job;
    for (item, result) in job.each_result() {
        let a = input(0, item);
        let outcome = match op {
            Numerical::Cholesky => solve::cholesky(a, cols, result),
            Numerical::SolveTriangular { upper, transposed } => {
                solve::with_triangle(a, cols, upper, transposed, input(1, item), result)
            }
            Numerical::Lu => solve::lu(a, cols, result),
            Numerical::Solve { transposed } => solve::with_lu(a, cols, transposed, input(1, item), result),
            Numerical::Slogdet { must_be_positive } => solve::slogdet(a, cols, must_be_positive, result),
            Numerical::Qr => decompose::qr(a, cols, result),
            Numerical::Eigh => decompose::eigh(a, cols, result),
            Numerical::Svd => decompose::svd(a, cols, result),
            Numerical::Fft { .. } | Numerical::Rfft | Numerical::Irfft { .. } => {
                unreachable!("{op:?} takes no matrix")
            }
        };
        outcome.map_err(|problem| Failure { item, problem })?;
    }
    Ok(())
}

/// The elements of a matrix that count. The others are taken as zeros.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    All,
    Lower,
}

impl Part {
    fn cols_in_row(self, row: usize, cols: usize) -> usize {
        match self {
            Self::All => cols,
            Self::Lower => row + 1,
        }
    }
}

/// The rows that are transposed together, so that each visit to a column fills a cache line.
const BAND: usize = 16;

/// A column-major copy of finite values, in any precision.
pub(crate) fn load<T: Element, U: Element>(values: &[T], cols: usize, part: Part) -> Outcome<Mat<U>> {
    for (row, values) in values.chunks_exact(cols).enumerate() {
        let values = &values[..part.cols_in_row(row, cols)];
        if let Some(col) = values.iter().position(|&value| !value.into().is_finite()) {
            return Err(format!("is not finite: it has {} in row {row}, column {col}", values[col].into()));
        }
    }
    let rows = values.len() / cols;
    let mut matrix = Mat::zeros(rows, cols);
    for first in (0..rows).step_by(BAND) {
        let end = rows.min(first + BAND);
        for col in 0..part.cols_in_row(end - 1, cols) {
            let column = matrix.col_as_slice_mut(col);
            for row in (first..end).filter(|&row| col < part.cols_in_row(row, cols)) {
                column[row] = U::rounded(values[row * cols + col].into());
            }
        }
    }
    Ok(matrix)
}

/// Writes `matrix` row by row at the start of `result`, and gives the rest of that.
pub(crate) fn store<'a, T: Element, U: Element>(
    matrix: MatRef<U>,
    part: Part,
    result: &'a mut [T],
) -> &'a mut [T] {
    let (rows, cols) = matrix.shape();
    let (values, rest) = result.split_at_mut(rows * cols);
    values.fill(T::rounded(0.0));
    for first in (0..cols).step_by(BAND) {
        for (row, values) in values.chunks_exact_mut(cols).enumerate() {
            let end = part.cols_in_row(row, cols).min(first + BAND);
            for (col, value) in values[..end].iter_mut().enumerate().skip(first) {
                *value = T::rounded(matrix[(row, col)].into());
            }
        }
    }
    rest
}

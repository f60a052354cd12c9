//! Products of a matrix and a few vectors, which are bound by reading the matrix once.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Kernels` states")]

use super::operands::{Matrix, Product};
use super::simd::{Simd, prefetch};

/// At least the lanes of any vector.
const MOST_LANES: usize = 16;

pub(super) unsafe fn dots<S: Simd>(product: &Product<S::Real>) {
    /// Columns that share each load of `a`, and that stream from memory side by side.
    const TOGETHER: usize = 4;
    S::enable(
        #[inline(always)]
        || {
            let &Product { a, b, c, rows, depth, cols, .. } = product;
            let (whole, zero) = (depth - depth % S::LANES, S::Real::default());
            for first in (0..cols).step_by(TOGETHER) {
                let rights: [_; TOGETHER] = std::array::from_fn(|i| b.first.at(0, (first + i).min(cols - 1)));
                for row in 0..rows {
                    let (left, mut sums) = (a.first.at(row, 0), [S::splat(zero); TOGETHER]);
                    for k in (0..whole).step_by(S::LANES) {
                        let x = S::load(left.add(k));
                        for i in 0..TOGETHER {
                            prefetch(
                                rights[i]
                                    .wrapping_offset(TOGETHER as isize * b.first.col_stride)
                                    .wrapping_add(k),
                            );
                            sums[i] = S::mul_add(x, S::load(rights[i].add(k)), sums[i]);
                        }
                    }
                    for i in 0..TOGETHER.min(cols - first) {
                        let mut lanes = [zero; MOST_LANES];
                        S::store(lanes.as_mut_ptr(), sums[i]);
                        let sum = lanes[..S::LANES].iter().fold(zero, |sum, &lane| sum + lane);
                        c.at(row, first + i)
                            .write((whole..depth).fold(sum, |sum, k| sum + *left.add(k) * *rights[i].add(k)));
                    }
                }
            }
        },
    );
}

pub(super) unsafe fn row_sums<S: Simd>(product: &Product<S::Real>) {
    /// Rows of `b` that stream from memory side by side, and share each load and store of `c`.
    const TOGETHER: usize = 8;
    S::enable(
        #[inline(always)]
        || {
            let &Product { a, b, c, rows, depth, cols, .. } = product;
            (0..rows).for_each(|row| c.at(row, 0).write_bytes(0, cols));
            let whole = depth - depth % TOGETHER;
            for k in (0..whole).step_by(TOGETHER) {
                for row in 0..rows {
                    add_rows::<S, TOGETHER>(a.first.from(row, k), b.first.from(k, 0), c.at(row, 0), cols);
                }
            }
            for k in whole..depth {
                for row in 0..rows {
                    add_rows::<S, 1>(a.first.from(row, k), b.first.from(k, 0), c.at(row, 0), cols);
                }
            }
        },
    );
}

/// Adds to `sums` the first `N` rows of `b`, weighted by the first row of `a`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]
unsafe fn add_rows<S: Simd, const N: usize>(
    a: Matrix<S::Real>,
    b: Matrix<S::Real>,
    sums: *mut S::Real,
    cols: usize,
) {
    let mut weights = [S::splat(S::Real::default()); N];
    for k in 0..N {
        weights[k] = S::splat(*a.at(0, k));
    }
    let whole = cols - cols % S::LANES;
    for col in (0..whole).step_by(S::LANES) {
        let mut sum = S::load(sums.add(col));
        for k in 0..N {
            sum = S::mul_add(weights[k], S::load(b.at(k, 0).add(col)), sum);
        }
        S::store(sums.add(col), sum);
    }
    for col in whole..cols {
        *sums.add(col) = (0..N).fold(*sums.add(col), |sum, k| sum + *a.at(0, k) * *b.at(k, 0).add(col));
    }
}

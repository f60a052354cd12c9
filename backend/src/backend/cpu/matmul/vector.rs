//! Products of a matrix and a few vectors, which are bound by reading the matrix once.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Kernels` states")]

use crate::backend::cpu::operands::{AHEAD_BYTES, LINE_BYTES, Matrix, Product, TOGETHER, groups};
use crate::backend::cpu::simd::{Packed, Simd, prefetch};

/// The right operand's address is that of `K`s, and its strides count those.
pub(super) unsafe fn dots<S: Simd, K: Packed<S>>(product: &Product<S::Real>) {
    S::enable(
        #[inline(always)]
        || {
            let &Product { a, b, c, rows, depth, cols, .. } = product;
            let b = b.first.cast::<K>();
            let line = (LINE_BYTES / size_of::<K>()).max(S::LANES);
            let lines = depth - depth % line;
            let whole = depth - depth % S::LANES;
            for group in groups(cols) {
                let rights = group.map(|col| b.at(0, col));
                for row in 0..rows {
                    let left = a.first.at(row, 0);
                    let mut sums = [S::splat(S::Real::default()); TOGETHER];
                    for k in (0..lines).step_by(line) {
                        for right in rights {
                            prefetch(right.add(k).wrapping_byte_add(AHEAD_BYTES));
                        }
                        for vector in 0..line / S::LANES {
                            add_products::<S, K>(&mut sums, left, rights, k + vector * S::LANES);
                        }
                    }
                    for k in (lines..whole).step_by(S::LANES) {
                        add_products::<S, K>(&mut sums, left, rights, k);
                    }
                    for (i, sum) in S::horizontal_sums(sums).into_iter().enumerate() {
                        let rest = (whole..depth).map(|k| *left.add(k) * (*rights[i].add(k)).to_real());
                        c.at(row, group[i]).write(rest.fold(sum, |sum, term| sum + term));
                    }
                }
            }
        },
    );
}

#[inline(always)]
unsafe fn add_products<S: Simd, K: Packed<S>>(
    sums: &mut [S::Vector; TOGETHER],
    left: *const S::Real,
    rights: [*mut K; TOGETHER],
    k: usize,
) {
    let x = S::load(left.add(k));
    for i in 0..TOGETHER {
        sums[i] = S::mul_add(x, K::load(rights[i].add(k)), sums[i]);
    }
}

/// Converts `len` elements from the `first` on.
pub(super) unsafe fn widen<S: Simd, K: Packed<S>>(
    from: *const u8,
    first: usize,
    len: usize,
    to: *mut S::Real,
) {
    S::enable(
        #[inline(always)]
        || {
            let from = from.cast::<K>().add(first);
            let whole = len - len % S::LANES;
            for i in (0..whole).step_by(S::LANES) {
                S::store(to.add(i), K::load(from.add(i)));
            }
            (whole..len).for_each(|i| to.add(i).write((*from.add(i)).to_real()));
        },
    );
}

pub(super) unsafe fn row_sums<S: Simd>(product: &Product<S::Real>) {
    /// Rows of `b` that stream from memory side by side, and share each load and store of `c`.
    const ROWS: usize = 8;
    S::enable(
        #[inline(always)]
        || {
            let &Product { a, b, c, rows, depth, cols, .. } = product;
            (0..rows).for_each(|row| c.at(row, 0).write_bytes(0, cols));
            let whole = depth - depth % ROWS;
            for k in (0..whole).step_by(ROWS) {
                for row in 0..rows {
                    add_rows::<S, ROWS>(a.first.from(row, k), b.first.from(k, 0), c.at(row, 0), cols);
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

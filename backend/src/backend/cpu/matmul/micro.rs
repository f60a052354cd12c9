//! The micro-kernel, which keeps a strip by a panel of the product in registers.
//!
//! It reads the left operand an element at a time, in place if one of its strides is 1, and the right operand a
//! row of a panel at a time. Panels may be packed in a narrower type `P` than that of the sums.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Kernels` states")]

use crate::backend::cpu::operands::{LINE_BYTES, Matrix, Prefetches, Product, STRIP, UNROLLED};
use crate::backend::cpu::simd::{Packed, Simd, prefetch, prefetch_far};

pub(super) unsafe fn multiply<S: Simd, P: Packed<S>>(product: &Product<S::Real>) {
    if product.a.first.col_stride == 1 {
        strips::<S, P, true>(product)
    } else {
        strips::<S, P, false>(product)
    }
}

/// `BY_ROWS` says that the rows of `a` are contiguous. Otherwise its columns are.
#[inline(always)]
unsafe fn strips<S: Simd, P: Packed<S>, const BY_ROWS: bool>(product: &Product<S::Real>) {
    let fetched = &mut (0, 0);
    let mut row = 0;
    while row < product.rows {
        let a = product.a.from(row / STRIP, row % STRIP, 0).first;
        let c = product.c.from(row, 0);
        // A strip of one or two rows has too few sums to hide their latency, so it takes some from the one before.
        let is_even = BY_ROWS && product.a.step == a.row_stride * STRIP as isize;
        let rows = match product.rows - row {
            7 | 8 if is_even => 4,
            left => left.min(STRIP),
        };
        row += rows;
        match rows {
            1 => strip::<S, P, 1, BY_ROWS>(product, a, c, fetched),
            2 => strip::<S, P, 2, BY_ROWS>(product, a, c, fetched),
            3 => strip::<S, P, 3, BY_ROWS>(product, a, c, fetched),
            4 => strip::<S, P, 4, BY_ROWS>(product, a, c, fetched),
            5 => strip::<S, P, 5, BY_ROWS>(product, a, c, fetched),
            _ => strip::<S, P, STRIP, BY_ROWS>(product, a, c, fetched),
        }
    }
}

#[inline(never)]
unsafe fn strip<S: Simd, P: Packed<S>, const ROWS: usize, const BY_ROWS: bool>(
    product: &Product<S::Real>,
    a: Matrix<S::Real>,
    c: Matrix<S::Real>,
    fetched: &mut (usize, usize),
) {
    S::enable(
        #[inline(always)]
        || {
            let &Product { depth, cols, accumulate, .. } = product;
            let mut b = product.b.first.cast::<P>();
            let panel = S::LANES * S::VECTORS;
            for col in (0..cols).step_by(panel) {
                let c = c.from(0, col);
                let width = panel.min(cols - col);
                let idle = Prefetches { address: b.start.cast(), by_step: 0, by_trip: 0 };
                let ahead = product.ahead.take(depth, fetched).unwrap_or(idle);
                let tile = Tile { a, b, c, depth, width, accumulate, ahead };
                match width.div_ceil(S::LANES) {
                    1 => multiply_tile::<S, P, ROWS, 1, BY_ROWS>(tile),
                    3 if S::VECTORS > 2 => multiply_tile::<S, P, ROWS, 3, BY_ROWS>(tile),
                    4 if S::VECTORS > 2 => multiply_tile::<S, P, ROWS, 4, BY_ROWS>(tile),
                    _ => multiply_tile::<S, P, ROWS, 2, BY_ROWS>(tile),
                }
                b.start = b.start.wrapping_offset(product.b.step);
            }
        },
    );
}

/// One strip times one panel.
struct Tile<T, P> {
    a: Matrix<T>,
    b: Matrix<P>,
    c: Matrix<T>,
    depth: usize,
    width: usize,
    accumulate: bool,
    ahead: Prefetches,
}

/// The micro-kernel.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]
unsafe fn multiply_tile<
    S: Simd,
    P: Packed<S>,
    const ROWS: usize,
    const VECTORS: usize,
    const BY_ROWS: bool,
>(
    tile: Tile<S::Real, P>,
) {
    let Tile { a, mut b, c, depth, width, accumulate, mut ahead } = tile;
    let mut a = if BY_ROWS { Matrix { col_stride: 1, ..a } } else { Matrix { row_stride: 1, ..a } };
    let zero = S::splat(S::Real::default());
    let mut sums = [[zero; VECTORS]; ROWS];
    for row in 0..ROWS {
        for col in (0..VECTORS * S::LANES).step_by(LINE_BYTES / size_of::<S::Real>()) {
            prefetch(c.at(row, 0).wrapping_add(col));
        }
    }
    macro_rules! step {
        () => {
            let mut right = [zero; VECTORS];
            for v in 0..VECTORS {
                right[v] = P::load(b.start.add(v * S::LANES));
            }
            for row in 0..ROWS {
                let left = S::splat(*a.at(row, 0));
                for v in 0..VECTORS {
                    sums[row][v] = S::mul_add(left, right[v], sums[row][v]);
                }
            }
            (a, b) = (a.from(0, 1), b.from(1, 0));
        };
    }
    for _ in 0..depth / UNROLLED {
        prefetch_far(ahead.address);
        if ahead.by_step != 0 {
            (1..UNROLLED as isize)
                .for_each(|step| prefetch_far(ahead.address.wrapping_offset(step * ahead.by_step)));
        }
        for _ in 0..UNROLLED {
            step!();
        }
        ahead.address = ahead.address.wrapping_offset(ahead.by_trip);
    }
    for _ in 0..depth % UNROLLED {
        step!();
    }
    let last_lanes = width - (VECTORS - 1) * S::LANES;
    macro_rules! store_sums {
        ($last_lanes:expr) => {
            for row in 0..ROWS {
                for v in 0..VECTORS {
                    let to = c.at(row, 0).add(v * S::LANES);
                    let lanes = if v + 1 == VECTORS { $last_lanes } else { S::LANES };
                    let sum = if accumulate {
                        S::add(S::load_first(to, lanes), sums[row][v])
                    } else {
                        sums[row][v]
                    };
                    S::store_first(to, sum, lanes);
                }
            }
        };
    }
    if last_lanes == S::LANES {
        store_sums!(S::LANES);
    } else {
        store_sums!(last_lanes);
    }
}

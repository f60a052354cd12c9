//! Copies operands of any strides into the order in which the micro-kernel reads them.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Kernels` states")]

use crate::backend::cpu::operands::{Matrix, STRIP};
use crate::backend::cpu::simd::{SQUARE, Simd, prefetch};

pub(super) unsafe fn pack_panels<S: Simd>(
    from: Matrix<S::Real>,
    depth: usize,
    cols: usize,
    to: *mut S::Real,
) {
    S::enable(
        #[inline(always)]
        move || {
            let panel = S::LANES * S::VECTORS;
            let place = |k: usize, col: usize| to.add(col / panel * panel * depth + k * panel + col % panel);
            let mut done_depth = 0;
            let mut done_cols = 0;
            if from.col_stride == 1 {
                (done_depth, done_cols) = (depth, cols - cols % S::LANES);
                // A few rows at a time, so that both the reads and the writes run along cache lines.
                for first in (0..depth).step_by(SQUARE) {
                    for col in (0..done_cols).step_by(S::LANES) {
                        for k in first..depth.min(first + SQUARE) {
                            prefetch(from.at(k + SQUARE, col));
                            S::store(place(k, col), S::load(from.at(k, col)));
                        }
                    }
                }
            } else if from.row_stride == 1 && panel >= SQUARE {
                (done_depth, done_cols) = (depth - depth % SQUARE, cols - cols % SQUARE);
                for col in (0..done_cols).step_by(SQUARE) {
                    for k in (0..done_depth).step_by(SQUARE) {
                        for next in 0..SQUARE / 2 {
                            prefetch(from.at(k, col + SQUARE + next + k / SQUARE % 2 * SQUARE / 2));
                        }
                        S::transpose(from.at(k, col), from.col_stride, place(k, col), panel);
                    }
                }
            }
            let padded = cols.next_multiple_of(S::LANES);
            for k in if done_cols == padded { done_depth } else { 0 }..depth {
                for col in if k < done_depth { done_cols } else { 0 }..padded {
                    place(k, col).write(if col < cols { *from.at(k, col) } else { S::Real::default() });
                }
            }
        },
    );
}

pub(super) unsafe fn pack_strips<S: Simd>(
    from: Matrix<S::Real>,
    rows: usize,
    depth: usize,
    to: *mut S::Real,
) {
    S::enable(
        #[inline(always)]
        move || {
            let place = |strip: usize, k: usize| to.add((strip * depth + k) * STRIP);
            let whole = if from.row_stride == 1 { rows / STRIP } else { 0 };
            for first in (0..depth).step_by(SQUARE) {
                let some = first..depth.min(first + SQUARE);
                for strip in 0..whole {
                    for k in some.clone() {
                        prefetch(from.at(strip * STRIP, k + SQUARE));
                        place(strip, k).copy_from_nonoverlapping(from.at(strip * STRIP, k), STRIP);
                    }
                }
                for row in whole * STRIP..rows {
                    some.clone().for_each(|k| place(row / STRIP, k).add(row % STRIP).write(*from.at(row, k)));
                }
            }
        },
    );
}

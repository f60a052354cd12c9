//! Copies operands of any strides into words of two neighbours along the depth.
//!
//! Where the depth is contiguous, the words are there already. Otherwise two rows are interleaved. Either may then need
//! to be transposed, which is the same as for f32.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Kernels` states")]

use std::mem::MaybeUninit;

use half::bf16;

use super::{BLOCK, words};
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::operands::{Matrix, Sliced};
use crate::backend::cpu::simd::{SQUARE, Simd};

/// The words along a block's depth.
const WORDS: usize = BLOCK / 2;

pub(super) unsafe fn left<S: Simd<Real = f32>>(
    from: Matrix<bf16>,
    rows: usize,
    depth: usize,
    to: Matrix<f32>,
) {
    S::enable(
        #[inline(always)]
        move || {
            for rows in chunks(0..rows, BLOCK) {
                let (from, to) = (from.from(rows.start, 0), to.from(rows.start, 0));
                if from.col_stride == 1 {
                    copy_rows(from, [rows.len(), depth], to);
                    continue;
                }
                for ks in chunks(0..depth, BLOCK) {
                    let mut pairs = MaybeUninit::<[f32; WORDS * BLOCK]>::uninit();
                    let pairs = Matrix::row_major(pairs.as_mut_ptr().cast(), BLOCK);
                    interleave(from.from(0, ks.start).transposed(), [ks.len(), rows.len()], pairs);
                    transpose::<S>(pairs, [WORDS, BLOCK], to.from(0, ks.start / 2));
                }
            }
        },
    );
}

pub(super) unsafe fn right<S: Simd<Real = f32>>(
    from: Matrix<bf16>,
    depth: usize,
    cols: usize,
    to: Sliced<f32>,
) {
    S::enable(
        #[inline(always)]
        move || {
            let blocks = [depth, cols].map(|size| size.div_ceil(BLOCK));
            let has_words = from.row_stride == 1;
            // Along whichever axis is contiguous first.
            for at in 0..blocks[0] * blocks[1] {
                let [down, panel] = if has_words {
                    [at % blocks[0], at / blocks[0]]
                } else {
                    [at / blocks[1], at % blocks[1]]
                };
                let from = from.from(down * BLOCK, panel * BLOCK);
                let to = to.from(panel, down * WORDS, 0).first;
                let sizes = [BLOCK.min(depth - down * BLOCK), BLOCK.min(cols - panel * BLOCK)];
                let are_aligned = from.start.cast::<f32>().is_aligned() && from.col_stride % 2 == 0;
                if has_words && are_aligned && sizes == [BLOCK; 2] {
                    let columns =
                        Matrix { start: from.start.cast(), row_stride: from.col_stride / 2, col_stride: 1 };
                    transpose::<S>(columns, [BLOCK, WORDS], to);
                } else if has_words {
                    let mut columns = MaybeUninit::<[f32; BLOCK * WORDS]>::uninit();
                    let columns = Matrix::row_major(columns.as_mut_ptr().cast(), WORDS);
                    copy_rows(from.transposed(), [sizes[1], sizes[0]], columns);
                    transpose::<S>(columns, [BLOCK, WORDS], to);
                } else {
                    interleave(from, sizes, to);
                }
            }
        },
    );
}

/// Up to a block of contiguous rows, to a whole one.
#[inline(always)]
unsafe fn copy_rows(from: Matrix<bf16>, [rows, depth]: [usize; 2], to: Matrix<f32>) {
    let whole = depth - depth % BLOCK;
    for row in 0..rows {
        let (from, to) = (from.at(row, 0), to.at(row, 0).cast::<bf16>());
        for k in (0..whole).step_by(BLOCK) {
            to.add(k).copy_from_nonoverlapping(from.add(k), BLOCK);
        }
        if whole < depth {
            to.add(whole).write_bytes(0, BLOCK);
            to.add(whole).copy_from_nonoverlapping(from.add(whole), depth - whole);
        }
    }
    (rows..BLOCK).for_each(|row| to.at(row, 0).write_bytes(0, words(depth)));
}

/// Up to a block, to a whole one with a row for each two.
#[inline(always)]
unsafe fn interleave(from: Matrix<bf16>, [depth, cols]: [usize; 2], to: Matrix<f32>) {
    let word = |first: u16, second: u16| u32::from(first) | u32::from(second) << 16;
    let from = from.cast::<u16>();
    if from.col_stride == 1 && [depth, cols] == [BLOCK; 2] {
        for pair in 0..WORDS {
            let first = from.at(2 * pair, 0).cast::<[u16; BLOCK]>().read();
            let second = from.at(2 * pair + 1, 0).cast::<[u16; BLOCK]>().read();
            for col in 0..BLOCK {
                to.at(pair, 0).cast::<u32>().add(col).write(word(first[col], second[col]));
            }
        }
        return;
    }
    let element = |k: usize, col: usize| if k < depth { *from.at(k, col) } else { 0 };
    for pair in 0..WORDS {
        let to = to.at(pair, 0).cast::<u32>();
        to.write_bytes(0, BLOCK);
        (0..cols).for_each(|col| to.add(col).write(word(element(2 * pair, col), element(2 * pair + 1, col))));
    }
}

#[inline(always)]
unsafe fn transpose<S: Simd<Real = f32>>(from: Matrix<f32>, [rows, cols]: [usize; 2], to: Matrix<f32>) {
    for row in (0..rows).step_by(SQUARE) {
        for col in (0..cols).step_by(SQUARE) {
            S::transpose(from.at(row, col), from.row_stride, to.at(col, row), to.row_stride as usize);
        }
    }
}

pub(super) unsafe fn narrow<S: Simd>(from: *const f32, to: *mut bf16, len: usize) {
    S::enable(
        #[inline(always)]
        move || (0..len).for_each(|at| to.add(at).write(bf16::from_f32_const(*from.add(at)))),
    );
}

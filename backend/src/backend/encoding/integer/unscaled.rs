//! Products in which nothing is scaled between one run and the next, so that a tile of sums stays in registers.
//!
//! Two vectors of columns are unpacked into the first-level cache, as words. Each meets one word of a row.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function has the requirement that `Lanes` or `Dots` states")]
#![allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]

use std::mem::MaybeUninit;

use super::product::{Ahead, Panel, panels};
use super::{Blocks, Floats, Lanes, RUN};
use crate::backend::cpu::operands::{LINE_BYTES, Matrix};
use crate::backend::cpu::simd::Simd;

const PANELS: usize = 2;
/// The words of each panel that are unpacked at once. It is whole runs of any scheme.
const DEPTH: usize = 192;
/// The words that are multiplied between two prefetches. Every run has a multiple of it.
const UNROLLED: usize = 4;

/// What the words of a product mean. Mark each method `#[inline(always)]`.
pub(in crate::backend::encoding) trait Scheme<L: Lanes> {
    /// Of a block, which is one run.
    const BYTES: usize;
    /// Those that a run becomes, in either operand.
    const WORDS: usize;
    /// The room that a run takes in a prepared row, whose words come first.
    const ROOM: usize;

    /// Visits the words of one block of each column, in order.
    unsafe fn unpack(blocks: Blocks, visit: impl FnMut(L::Words));
    /// What the sums of a prepared row of `runs` begin with.
    unsafe fn start(row: *const i32, runs: usize) -> i32;
    unsafe fn add_product(sums: L::Words, weights: L::Words, input: L::Words) -> L::Words;
    unsafe fn add(a: L::Words, b: L::Words) -> L::Words;
    unsafe fn finish(sums: L::Words) -> Floats<L>;
}

pub(in crate::backend::encoding) unsafe fn multiply<S: Scheme<L>, L: Lanes>(
    left: *const u8,
    right: *const u8,
    c: Matrix<f32>,
    [rows, depth, cols]: [usize; 3],
) {
    let runs = depth / RUN;
    let left = Matrix::row_major(left.cast_mut().cast::<i32>(), runs * S::ROOM);
    let mut unpacked = [const { MaybeUninit::<L::Words>::uninit() }; PANELS * DEPTH];
    let unpacked = unpacked.as_mut_ptr().cast::<L::Words>();
    let mut panels = panels::<L>(right, runs * S::BYTES, cols);
    let tile_rows = if L::PANELS > 1 { 8 } else { 6 };
    while let Some(first) = panels.next() {
        let both = [first, panels.next().unwrap_or(first)];
        // The next panels are fetched evenly over the work on these.
        let bytes = PANELS * L::Simd::LANES * runs * S::BYTES;
        let fetches = rows.div_ceil(tile_rows) * runs * S::WORDS / UNROLLED + PANELS * runs * S::WORDS / 2;
        let mut ahead =
            Ahead::new(first.blocks.first.wrapping_add(bytes), bytes.div_ceil(fetches).min(LINE_BYTES));
        for start in (0..runs).step_by(DEPTH / S::WORDS) {
            let end = runs.min(start + DEPTH / S::WORDS);
            for at in 0..PANELS {
                unpack::<S, L>(both[at].blocks, [start, end], unpacked.add(at), &mut ahead);
            }
            let mut row = 0;
            while row < rows {
                let tile = Tile {
                    left: left.from(row, 0),
                    unpacked,
                    panels: &both,
                    c: c.from(row, 0),
                    start,
                    end,
                    runs,
                };
                row += match rows - row {
                    8.. if L::PANELS > 1 => tile.multiply::<S, 8, 1>(&mut ahead),
                    6.. if L::PANELS == 1 => tile.multiply::<S, 6, 1>(&mut ahead),
                    3.. => tile.multiply::<S, 3, 2>(&mut ahead),
                    _ => tile.multiply::<S, 1, 4>(&mut ahead),
                };
            }
        }
    }
}

/// The words of the runs from `start` to `end` go to `to`, with room for the other panel's in between.
#[inline(never)]
unsafe fn unpack<S: Scheme<L>, L: Lanes>(
    blocks: Blocks,
    [start, end]: [usize; 2],
    to: *mut L::Words,
    ahead: &mut Ahead,
) {
    L::enable(
        #[inline(always)]
        move || {
            let (mut to, mut own) = (to, *ahead);
            for run in start..end {
                own.fetch(S::WORDS / 2);
                S::unpack(
                    Blocks { first: blocks.first.add(run * S::BYTES), ..blocks },
                    #[inline(always)]
                    |word| {
                        to.write(word);
                        to = to.wrapping_add(PANELS);
                    },
                );
            }
            *ahead = own;
        },
    );
}

/// One pass over the runs from `start` to `end`. Between passes, `c` holds the bits of the sums.
struct Tile<'a, L: Lanes> {
    left: Matrix<i32>,
    unpacked: *const L::Words,
    panels: &'a [Panel; PANELS],
    c: Matrix<f32>,
    start: usize,
    end: usize,
    runs: usize,
}

impl<L: Lanes> Tile<'_, L> {
    /// Returns `ROWS`. With few of them, each sum is taken in `CHAINS` parts, so that no product waits for the last.
    #[inline(never)]
    unsafe fn multiply<S: Scheme<L>, const ROWS: usize, const CHAINS: usize>(
        self,
        ahead: &mut Ahead,
    ) -> usize {
        let Self { left, unpacked, panels, c, start, end, runs } = self;
        L::enable(
            #[inline(always)]
            move || {
                let mut sums = [[[L::splat(0); PANELS]; ROWS]; CHAINS];
                for row in 0..ROWS {
                    for at in 0..PANELS {
                        sums[0][row][at] = match start {
                            0 => L::splat(S::start(left.at(row, 0), runs)),
                            _ => {
                                L::as_words(L::Simd::load_first(c.at(row, panels[at].col), panels[at].lanes))
                            }
                        };
                    }
                }
                let (mut unpacked, mut own) = (unpacked, *ahead);
                for first in (start * S::WORDS..end * S::WORDS).step_by(UNROLLED) {
                    own.fetch(1);
                    for word in 0..UNROLLED {
                        for row in 0..ROWS {
                            let input = L::splat(*left.at(row, 0).add(first + word));
                            for at in 0..PANELS {
                                let sum = &mut sums[word % CHAINS][row][at];
                                *sum = S::add_product(*sum, *unpacked.add(at), input);
                            }
                        }
                        unpacked = unpacked.add(PANELS);
                    }
                }
                *ahead = own;
                for row in 0..ROWS {
                    for at in 0..PANELS {
                        let mut sum = sums[0][row][at];
                        for chain in 1..CHAINS {
                            sum = S::add(sum, sums[chain][row][at]);
                        }
                        let stored = if end == runs { S::finish(sum) } else { L::as_floats(sum) };
                        L::Simd::store_first(c.at(row, panels[at].col), stored, panels[at].lanes);
                    }
                }
            },
        );
        ROWS
    }
}

//! The kernels of integer products. A single row meets the weights as they are unpacked. More rows share a few columns
//! that are unpacked into the first-level cache. Each sum is taken in the same order either way, so a row's result does not
//! depend on the other rows.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function has the requirement that `Dots` states")]
#![allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]

use std::mem::MaybeUninit;

use super::{Blocks, Floats, Format, Group, Inputs, Lanes, RUN};
use crate::backend::cpu::operands::{LINE_BYTES, Matrix};
use crate::backend::cpu::simd::{MOST_LANES, Simd, prefetch_far};

/// Streams that lie a multiple of this apart would share a few sets of the first-level cache.
const ALIASING_BYTES: usize = 1024;
const TILE_ROWS: usize = 4;
const MOST_PANELS: usize = 2;
/// The values along the depth that are unpacked at once. It is whole blocks of any format.
const DEPTH: usize = 768;
/// The prefetches for each run of a row that is multiplied, and of a panel that is unpacked.
const FETCHES_BY_ROW: usize = 1;
const FETCHES_BY_PANEL: usize = 4;

/// The columns that the lanes of one vector take.
#[derive(Clone, Copy)]
pub(super) struct Panel {
    pub col: usize,
    pub lanes: usize,
    pub blocks: Blocks,
}

/// Each column that is left over is a panel of its own, so that no lane reads past the weights.
#[inline(always)]
pub(super) fn panels<L: Lanes>(
    right: *const u8,
    row_bytes: usize,
    cols: usize,
) -> impl Iterator<Item = Panel> {
    let lanes = L::Simd::LANES;
    let panel = move |col: usize, lanes: usize, stride: usize| Panel {
        col,
        lanes,
        blocks: Blocks { first: right.wrapping_add(col * row_bytes), stride },
    };
    let whole = (0..cols / lanes).map(move |at| panel(at * lanes, lanes, row_bytes));
    whole.chain((cols - cols % lanes..cols).map(move |col| panel(col, 1, 0)))
}

pub(super) unsafe fn multiply<F: Format, L: Lanes>(
    left: *const Inputs,
    right: *const u8,
    c: Matrix<f32>,
    [rows, depth, cols]: [usize; 3],
) {
    if rows == 1 {
        return one_row::<F, L>(left, right, c.start, [depth, cols]);
    }
    let row_bytes = depth / F::ENCODING.values * F::ENCODING.bytes;
    let mut panels = panels::<L>(right, row_bytes, cols);
    let left = Matrix::row_major(left.cast_mut(), depth / RUN);
    let mut unpacked = [const { MaybeUninit::<Group<L>>::uninit() }; MOST_PANELS * 2 * DEPTH / RUN];
    let unpacked = Matrix::row_major(unpacked.as_mut_ptr().cast::<Group<L>>(), L::PANELS);
    while let Some(first) = panels.next() {
        let both = [first, if L::PANELS > 1 { panels.next().unwrap_or(first) } else { first }];
        // The next panels are fetched evenly over the work on these.
        let bytes = L::PANELS * L::Simd::LANES * row_bytes;
        let fetches = (rows * FETCHES_BY_ROW + L::PANELS * FETCHES_BY_PANEL) * depth / RUN;
        let step = bytes.div_ceil(fetches).min(LINE_BYTES);
        let mut ahead = Ahead::new(first.blocks.first.wrapping_add(bytes), step);
        for start in (0..depth).step_by(DEPTH) {
            let len = DEPTH.min(depth - start);
            for at in 0..L::PANELS {
                unpack::<F, L>(both[at].blocks, start, len, unpacked.at(0, at), &mut ahead);
            }
            let tile = |row: usize| Tile {
                left: left.from(row, start / RUN),
                unpacked: unpacked.start,
                panels: &both,
                c: c.from(row, 0),
                runs: len / RUN,
                accumulate: start > 0,
            };
            for row in (0..rows - rows % TILE_ROWS).step_by(TILE_ROWS) {
                tile(row).multiply::<F, TILE_ROWS>(&mut ahead);
            }
            (rows - rows % TILE_ROWS..rows).for_each(|row| tile(row).multiply::<F, 1>(&mut ahead));
        }
    }
}

/// Memory that is prefetched bit by bit.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    next: *const u8,
    step: usize,
}

impl Ahead {
    pub fn new(next: *const u8, step: usize) -> Self {
        Self { next, step }
    }

    #[inline(always)]
    pub fn fetch(&mut self, times: usize) {
        for _ in 0..times {
            prefetch_far(self.next);
            self.next = self.next.wrapping_add(self.step);
        }
    }
}

/// Adds to `total` the product of `group` with its part of `inputs`, which is the `half`-th.
#[inline(always)]
unsafe fn add_group<F: Format, L: Lanes>(
    total: Floats<L>,
    group: *const Group<L>,
    inputs: &Inputs,
    half: usize,
) -> Floats<L> {
    #[inline(always)]
    unsafe fn dot<L: Lanes, const IS_SMALL: bool>(
        weights: &[L::Words],
        inputs: &[i32],
        offset: i32,
    ) -> L::Words {
        let mut sums = L::begin::<IS_SMALL>(L::splat(offset));
        for at in 0..weights.len() {
            sums = L::add_products::<IS_SMALL>(sums, weights[at], L::splat(inputs[at]));
        }
        L::end::<IS_SMALL>(sums, L::splat(offset))
    }
    let weights = std::slice::from_raw_parts((&raw const (*group).words).cast(), F::GROUP / 4);
    let words = &inputs.words[half * F::GROUP / 4..];
    let offset = if F::ZERO == 0 { 0 } else { inputs.offsets[half] };
    let sums = if F::IS_SMALL {
        dot::<L, true>(weights, words, offset)
    } else {
        dot::<L, false>(weights, words, offset)
    };
    let scale = L::Simd::mul((*group).scale, L::Simd::splat(inputs.scale));
    let total = L::Simd::mul_add(L::to_floats(sums), scale, total);
    if F::HAS_MINIMUM {
        L::Simd::mul_add((*group).minimum, L::Simd::splat(inputs.negated_sums[half]), total)
    } else {
        total
    }
}

/// Each lane takes a range of the columns, and so reads one long stream. Hardware prefetches those at the memory's full
/// speed, which prefetch instructions do not reach.
#[inline(never)]
unsafe fn one_row<F: Format, L: Lanes>(
    left: *const Inputs,
    right: *const u8,
    c: *mut f32,
    [depth, cols]: [usize; 2],
) {
    let count = depth / F::ENCODING.values;
    let row_bytes = count * F::ENCODING.bytes;
    let mut done = 0;
    while done < cols {
        let lanes = if cols - done >= L::Simd::LANES { L::Simd::LANES } else { 1 };
        let mut each = (cols - done) / lanes;
        if each > 1 && (each * row_bytes).is_multiple_of(ALIASING_BYTES) {
            each = (each - 1) | 1;
        }
        let stride = if lanes > 1 { each * row_bytes } else { 0 };
        let mut blocks = Blocks { first: right.add(done * row_bytes), stride };
        L::enable(
            #[inline(always)]
            move || {
                for col in done..done + each {
                    let mut totals = [0.0; MOST_LANES];
                    L::Simd::store(totals.as_mut_ptr(), dot::<F, L>(left, &mut blocks, count));
                    for lane in 0..lanes {
                        c.add(col + lane * each).write(totals[lane]);
                    }
                }
            },
        );
        done += lanes * each;
    }
}

/// The products of one row with the next `count` of each lane's blocks, which it moves past.
#[inline(always)]
unsafe fn dot<F: Format, L: Lanes>(
    mut inputs: *const Inputs,
    blocks: &mut Blocks,
    count: usize,
) -> Floats<L> {
    let mut total = L::Simd::zero();
    for _ in 0..count {
        let mut done = 0;
        F::unpack::<L>(
            *blocks,
            #[inline(always)]
            |group| {
                total = add_group::<F, L>(total, &group, &*inputs.add(done / RUN), done % RUN / F::GROUP);
                done += F::GROUP;
            },
        );
        inputs = inputs.add(F::ENCODING.values / RUN);
        blocks.first = blocks.first.add(F::ENCODING.bytes);
    }
    total
}

/// The groups of `len` values from `start` on go to `to`, with room for the other panels' in between.
#[inline(never)]
unsafe fn unpack<F: Format, L: Lanes>(
    blocks: Blocks,
    start: usize,
    len: usize,
    to: *mut Group<L>,
    ahead: &mut Ahead,
) {
    L::enable(
        #[inline(always)]
        move || {
            let mut to = to;
            let mut own = *ahead;
            for block in start / F::ENCODING.values..(start + len) / F::ENCODING.values {
                F::unpack::<L>(
                    Blocks { first: blocks.first.add(block * F::ENCODING.bytes), ..blocks },
                    #[inline(always)]
                    |group| {
                        own.fetch(FETCHES_BY_PANEL * F::GROUP / RUN);
                        (*to).scale = group.scale;
                        if F::HAS_MINIMUM {
                            (*to).minimum = group.minimum;
                        }
                        for at in 0..F::GROUP / 4 {
                            (*to).words[at] = group.words[at];
                        }
                        to = to.wrapping_add(L::PANELS);
                    },
                );
            }
            *ahead = own;
        },
    );
}

struct Tile<'a, L: Lanes> {
    left: Matrix<Inputs>,
    /// For each group along the depth, that of each panel.
    unpacked: *const Group<L>,
    panels: &'a [Panel; MOST_PANELS],
    c: Matrix<f32>,
    runs: usize,
    accumulate: bool,
}

impl<L: Lanes> Tile<'_, L> {
    #[inline(never)]
    unsafe fn multiply<F: Format, const ROWS: usize>(self, ahead: &mut Ahead) {
        let Self { left, unpacked, panels, c, runs, accumulate } = self;
        L::enable(
            #[inline(always)]
            move || {
                let mut totals = [[L::Simd::zero(); MOST_PANELS]; ROWS];
                for row in 0..if accumulate { ROWS } else { 0 } {
                    for at in 0..L::PANELS {
                        totals[row][at] = L::Simd::load_first(c.at(row, panels[at].col), panels[at].lanes);
                    }
                }
                let mut own = *ahead;
                let mut unpacked = unpacked;
                for run in 0..runs {
                    own.fetch(ROWS * FETCHES_BY_ROW);
                    for half in 0..RUN / F::GROUP {
                        for row in 0..ROWS {
                            let inputs = &*left.at(row, 0).add(run);
                            for at in 0..L::PANELS {
                                totals[row][at] =
                                    add_group::<F, L>(totals[row][at], unpacked.add(at), inputs, half);
                            }
                        }
                        unpacked = unpacked.add(L::PANELS);
                    }
                }
                *ahead = own;
                for row in 0..ROWS {
                    for at in 0..L::PANELS {
                        L::Simd::store_first(c.at(row, panels[at].col), totals[row][at], panels[at].lanes);
                    }
                }
            },
        );
    }
}

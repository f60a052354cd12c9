//! Some queries' attention to the pages of one key head. The heads that share it are taken together, so it is read once.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Head` states")]
#![allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]

use std::ops::Range;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{PAGE, Sizes};
use crate::backend::Storage;
use crate::backend::cpu::Isa;
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::math;
use crate::backend::cpu::operands::Matrix;
use crate::backend::cpu::simd::{MOST_LANES, Simd, prefetch_far};
use crate::ir::Attention;

/// The queries that share each load of keys or values.
pub(super) const TILE: usize = 6;

/// What a page holds.
pub(super) trait Element: Copy + Default {
    fn round(from: &[f32], to: &mut [Self]);
    unsafe fn load<S: Simd<Real = f32>>(from: *const Self) -> S::Vector;
}

macro_rules! elements {
    ($($type:ty: $round:ident $load:ident;)*) => {$(
        impl Element for $type {
            fn round(from: &[f32], to: &mut [Self]) {
                to.$round(from);
            }

            #[inline(always)]
            unsafe fn load<S: Simd<Real = f32>>(from: *const Self) -> S::Vector {
                S::$load(from)
            }
        }
    )*};
}
elements! {
    f32: copy_from_slice load;
    bf16: convert_from_f32_slice load_bf16;
    f16: convert_from_f32_slice load_f16;
}

/// Its queries are numbered by position, and within that by head. Its methods require pages of these sizes that reach to
/// the last query, and rows of `out` that no other thread writes.
pub(super) struct Head<'a> {
    pub pages: &'a [Arc<Storage>],
    pub head: usize,
    pub sizes: Sizes,
    /// The position of the first query.
    pub start: usize,
    /// A row for each position, from the first head of the group on.
    pub queries: Matrix<f32>,
    pub out: Matrix<f32>,
    pub options: &'a Attention,
}

impl Head<'_> {
    /// `scores` has room for a tile of rows, each as long as the pages.
    pub unsafe fn attend<S: Simd<Real = f32>, E: Element>(
        &self,
        queries: Range<usize>,
        scores: *mut f32,
        isa: Isa,
    ) {
        let mut first = queries.start;
        while first < queries.end {
            first += match queries.end - first {
                1 => self.tile::<S, E, 1>(first, scores, isa),
                2 => self.tile::<S, E, 2>(first, scores, isa),
                3 | 5 => self.tile::<S, E, 3>(first, scores, isa),
                4 | 7 | 8 => self.tile::<S, E, 4>(first, scores, isa),
                _ => self.tile::<S, E, TILE>(first, scores, isa),
            };
        }
    }

    fn group(&self) -> usize {
        self.sizes.heads / self.sizes.key_heads
    }

    fn visible(&self, query: usize) -> Range<usize> {
        let end = self.start + query / self.group() + 1;
        end.saturating_sub(self.options.window.unwrap_or(usize::MAX))..end
    }

    fn row_of(&self, rows: Matrix<f32>, query: usize) -> *mut f32 {
        rows.at(query / self.group(), query % self.group() * self.sizes.width)
    }

    /// Returns the number of queries that it has taken.
    unsafe fn tile<S: Simd<Real = f32>, E: Element, const ROWS: usize>(
        &self,
        first: usize,
        scores: *mut f32,
        isa: Isa,
    ) -> usize {
        let width = self.sizes.width;
        let pitch = self.sizes.padded_width();
        let [keys, values] = self.sizes.offsets(self.head);
        let seen = self.visible(first).start..self.visible(first + ROWS - 1).end;
        let covered = seen.start / PAGE * PAGE..seen.end.next_multiple_of(PAGE);
        let page = |position: usize| self.pages[position / PAGE].start().cast::<E>();
        let queries: [_; ROWS] = std::array::from_fn(|row| self.row_of(self.queries, first + row));
        let scores: [_; ROWS] = std::array::from_fn(|row| scores.add(row * covered.len()));
        S::enable(
            #[inline(always)]
            || {
                for position in covered.clone().step_by(2 * S::LANES) {
                    let mut sums = [[S::zero(); 2]; ROWS];
                    let keys = page(position).add(keys + position % PAGE);
                    // The values lie as far on as the keys are long.
                    add_products::<S, E, ROWS>(&mut sums, (queries, 0), (keys, PAGE), width, PAGE * width);
                    for row in 0..ROWS {
                        S::store(scores[row].add(position - covered.start), sums[row][0]);
                        S::store(scores[row].add(position - covered.start + S::LANES), sums[row][1]);
                    }
                }
            },
        );
        let factors: [f32; ROWS] = std::array::from_fn(|row| {
            let visible = self.visible(first + row);
            let scores = std::slice::from_raw_parts_mut(scores[row], covered.len());
            self.exponentiate(scores, visible.start - covered.start..visible.end - covered.start, isa).recip()
        });
        S::enable(
            #[inline(always)]
            || {
                for col in (0..width).step_by(2 * S::LANES) {
                    let mut sums = [[S::zero(); 2]; ROWS];
                    for part in chunks(covered.clone(), PAGE) {
                        let part = part.start.max(seen.start)..part.end.min(seen.end);
                        let values = page(part.start).add(values + part.start % PAGE * pitch + col);
                        let weights = (scores, part.start - covered.start);
                        add_products::<S, E, ROWS>(&mut sums, weights, (values, pitch), part.len(), 0);
                    }
                    for row in 0..ROWS {
                        for half in 0..2 {
                            let col = (col + half * S::LANES).min(width);
                            let to = self.row_of(self.out, first + row).add(col);
                            S::store_first(
                                to,
                                S::mul(sums[row][half], S::splat(factors[row])),
                                S::LANES.min(width - col),
                            );
                        }
                    }
                }
            },
        );
        ROWS
    }

    /// Turns products into the softmax's powers, with zeros outside `visible`, and gives their sum.
    #[inline(never)]
    fn exponentiate(&self, scores: &mut [f32], visible: Range<usize>, isa: Isa) -> f32 {
        let scale = f64::from_bits(self.options.scale) as f32;
        let cap = self.options.soft_cap.map(|cap| f64::from_bits(cap) as f32);
        isa.vectorize(
            #[inline(always)]
            |mut scalars| {
                for score in scores.iter_mut() {
                    *score *= scale;
                }
                if let Some(cap) = cap {
                    for score in scores.iter_mut() {
                        *score = math::tanh(&mut scalars, *score / cap) * cap;
                    }
                }
                scores[..visible.start].fill(f32::NEG_INFINITY);
                scores[visible.end..].fill(f32::NEG_INFINITY);
                let mut peaks = [f32::NEG_INFINITY; MOST_LANES];
                for vector in scores.as_chunks::<MOST_LANES>().0 {
                    for lane in 0..MOST_LANES {
                        peaks[lane] = if vector[lane] > peaks[lane] { vector[lane] } else { peaks[lane] };
                    }
                }
                let peak = peaks
                    .into_iter()
                    .fold(f32::NEG_INFINITY, |peak, next| if next > peak { next } else { peak });
                for score in scores.iter_mut() {
                    *score = math::exp(&mut scalars, *score - peak);
                }
                let mut sums = [0.0; MOST_LANES];
                for vector in scores.as_chunks::<MOST_LANES>().0 {
                    for lane in 0..MOST_LANES {
                        sums[lane] += vector[lane];
                    }
                }
                sums.into_iter().sum()
            },
        )
    }
}

/// `sums += left[.., offset..][..depth] right`, for two vectors of columns. It prefetches what lies `ahead` of those.
#[inline(always)]
unsafe fn add_products<S: Simd<Real = f32>, E: Element, const ROWS: usize>(
    sums: &mut [[S::Vector; 2]; ROWS],
    (left, offset): ([*mut f32; ROWS], usize),
    (right, stride): (*const E, usize),
    depth: usize,
    ahead: usize,
) {
    for k in 0..depth {
        let right = right.add(k * stride);
        if ahead > 0 {
            prefetch_far(right.wrapping_add(ahead));
        }
        let both = [E::load::<S>(right), E::load::<S>(right.add(S::LANES))];
        for row in 0..ROWS {
            let factor = S::splat(*left[row].add(offset + k));
            sums[row] =
                [S::mul_add(factor, both[0], sums[row][0]), S::mul_add(factor, both[1], sums[row][1])];
        }
    }
}

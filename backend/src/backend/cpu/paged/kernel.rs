//! Some queries' attention to the pages of one key head. The heads that share it are taken together, so it is read once.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Head` states")]
#![allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::backend::cpu::Isa;
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::math;
use crate::backend::cpu::simd::{MOST_LANES, Simd, prefetch_far};
use crate::ir::{Attention, Layout, PAGE, PagedSizes};

/// The queries that share each load of keys or values.
pub(super) const TILE: usize = 6;
/// The keys whose scores are held at once, so that those stay in the first-level cache. It is whole pages.
pub(super) const SPAN: usize = 1024;

/// A query's softmax over the keys so far.
#[derive(Clone, Copy)]
struct Softmax {
    peak: f32,
    total: f32,
}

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

/// `[batch, heads, queries, keys]`
pub(super) struct Bias<'a> {
    pub start: *const f32,
    pub layout: &'a Layout,
    /// The row of the first query, counted through the batch.
    pub first_row: usize,
}

/// The pages of one sequence.
#[derive(Clone, Copy)]
pub(super) enum Table<'a> {
    Listed(&'a [u32]),
    /// They follow each other from this one on.
    From(usize),
}

/// Its queries are numbered by position, and within that by head. Its methods require dense pages of these sizes, a table
/// that reaches to the last query, and rows of `out` that no other thread writes.
pub(super) struct Head<'a> {
    pub sizes: PagedSizes,
    pub options: &'a Attention,
    pub table: Table<'a>,
    pub kv_head: usize,
    /// The position of the first query.
    pub start: usize,
    /// Both are `[positions, heads, features]`, from the first head of the group on.
    pub queries: *mut f32,
    pub out: *mut f32,
    /// One for each head of the group.
    pub sinks: Option<&'a [f32]>,
    pub bias: Option<Bias<'a>>,
}

impl Head<'_> {
    /// `pages` are the keys and the values. `scores` has room for a span of the table's keys, for each query of a tile.
    pub unsafe fn attend<S: Simd<Real = f32>, E: Element>(
        &self,
        pages: [*const E; 2],
        queries: usize,
        scores: *mut f32,
        isa: Isa,
    ) {
        let mut first = 0;
        while first < queries {
            first += match queries - first {
                1 => self.tile::<S, E, 1>(pages, first, scores, isa),
                2 => self.tile::<S, E, 2>(pages, first, scores, isa),
                3 | 5 => self.tile::<S, E, 3>(pages, first, scores, isa),
                4 | 7 | 8 => self.tile::<S, E, 4>(pages, first, scores, isa),
                _ => self.tile::<S, E, TILE>(pages, first, scores, isa),
            };
        }
    }

    fn visible(&self, query: usize) -> Range<usize> {
        let end = self.start + query / self.sizes.group() + 1;
        end.saturating_sub(self.options.window.unwrap_or(usize::MAX))..end
    }

    /// How many heads after the first query's it lies.
    fn row_of(&self, query: usize) -> usize {
        query / self.sizes.group() * self.sizes.heads + query % self.sizes.group()
    }

    /// This head's part of the page that holds `position`, counted through all pages.
    #[inline(always)]
    fn block(&self, position: usize) -> usize {
        let page = match self.table {
            Table::Listed(pages) => pages[position / PAGE] as usize,
            Table::From(first) => first + position / PAGE,
        };
        page.min(self.sizes.pages - 1) * self.sizes.kv_heads + self.kv_head
    }

    /// The bias of a query for the first key, and the distance to the next.
    fn bias_of(&self, query: usize) -> Option<(*const f32, isize)> {
        let Bias { start, layout, first_row } = self.bias.as_ref()?;
        let (group, queries) = (self.sizes.group(), self.sizes.queries);
        let row = first_row + query / group;
        let index = [row / queries, self.kv_head * group + query % group, row % queries];
        let offset: isize = index.iter().zip(&layout.strides).map(|(&at, stride)| at as isize * stride).sum();
        Some((start.wrapping_offset(layout.offset + offset), layout.strides[3]))
    }

    fn before_any_key(&self, query: usize) -> Softmax {
        match self.sinks {
            Some(sinks) => Softmax { peak: sinks[query % self.sizes.group()], total: 1.0 },
            None => Softmax { peak: f32::NEG_INFINITY, total: 0.0 },
        }
    }

    /// Returns the number of queries that it has taken.
    unsafe fn tile<S: Simd<Real = f32>, E: Element, const ROWS: usize>(
        &self,
        pages: [*const E; 2],
        first: usize,
        scores: *mut f32,
        isa: Isa,
    ) -> usize {
        let all = self.visible(first).start..self.visible(first + ROWS - 1).end;
        let mut softmaxes = std::array::from_fn(|row| self.before_any_key(first + row));
        for start in (all.start / SPAN * SPAN..all.end).step_by(SPAN) {
            let seen = start.max(all.start)..all.end.min(start + SPAN);
            let ends = [seen.start == all.start, seen.end == all.end];
            self.span::<S, E, ROWS>(pages, first, (seen, ends), &mut softmaxes, scores, isa);
        }
        ROWS
    }

    /// Adds the keys `seen` to the results of a tile, which are divided by their totals only after the last.
    unsafe fn span<S: Simd<Real = f32>, E: Element, const ROWS: usize>(
        &self,
        [keys, values]: [*const E; 2],
        first: usize,
        (seen, [is_first, is_last]): (Range<usize>, [bool; 2]),
        softmaxes: &mut [Softmax; ROWS],
        scores: *mut f32,
        isa: Isa,
    ) {
        let PagedSizes { head_dim, value_dim, .. } = self.sizes;
        let covered = seen.start / PAGE * PAGE..seen.end.next_multiple_of(PAGE);
        let queries: [_; ROWS] =
            std::array::from_fn(|row| self.queries.add(self.row_of(first + row) * head_dim));
        let scores: [_; ROWS] = std::array::from_fn(|row| scores.add(row * covered.len()));
        S::enable(
            #[inline(always)]
            || {
                for position in covered.clone().step_by(2 * S::LANES) {
                    let mut sums = [[S::zero(); 2]; ROWS];
                    let block = self.block(position);
                    let keys = keys.add(block * PAGE * head_dim + position % PAGE);
                    let next = values.wrapping_add(block * PAGE * value_dim + position % PAGE);
                    add_products::<S, E, ROWS>(&mut sums, (queries, 0), (keys, PAGE), head_dim, Some(next));
                    for row in 0..ROWS {
                        S::store(scores[row].add(position - covered.start), sums[row][0]);
                        S::store(scores[row].add(position - covered.start + S::LANES), sums[row][1]);
                    }
                }
            },
        );
        let (mut fadings, mut factors) = ([0.0; ROWS], [1.0; ROWS]);
        for (row, softmax) in softmaxes.iter_mut().enumerate() {
            let scores = std::slice::from_raw_parts_mut(scores[row], covered.len());
            fadings[row] = self.exponentiate(scores, covered.start, first + row, softmax, isa);
            if is_last {
                factors[row] = if softmax.total == 0.0 { 0.0 } else { softmax.total.recip() };
            }
        }
        let all_values = self.sizes.pages * self.sizes.kv_heads * PAGE * value_dim;
        S::enable(
            #[inline(always)]
            || {
                for col in (0..value_dim).step_by(2 * S::LANES) {
                    let mut sums = [[S::zero(); 2]; ROWS];
                    for part in chunks(covered.clone(), PAGE) {
                        let part = part.start.max(seen.start)..part.end.min(seen.end);
                        let start = (self.block(part.start) * PAGE + part.start % PAGE) * value_dim + col;
                        let weights = (scores, part.start - covered.start);
                        // Lanes past the end of a row read the next one and are dropped, but the cache's last rows have none.
                        if start + (part.len() - 1) * value_dim + 2 * S::LANES <= all_values {
                            let values = (values.add(start), value_dim);
                            add_products::<S, E, ROWS>(&mut sums, weights, values, part.len(), None);
                        } else {
                            let copy = padded_copy(values.add(start), value_dim, part.len(), value_dim - col);
                            let values = (copy.as_flattened().as_ptr(), PAGE);
                            add_products::<S, E, ROWS>(&mut sums, weights, values, part.len(), None);
                        }
                    }
                    for row in 0..ROWS {
                        for half in 0..2 {
                            let col = (col + half * S::LANES).min(value_dim);
                            let out = self.out.add(self.row_of(first + row) * value_dim + col);
                            let (mut sum, lanes) = (sums[row][half], S::LANES.min(value_dim - col));
                            if !is_first {
                                sum = S::mul_add(S::load_first(out, lanes), S::splat(fadings[row]), sum);
                            }
                            S::store_first(out, S::mul(sum, S::splat(factors[row])), lanes);
                        }
                    }
                }
            },
        );
    }

    /// Turns a query's products with the keys from `first_key` on into the softmax's powers. Gives the factor by which
    /// the earlier powers fade.
    #[inline(never)]
    unsafe fn exponentiate(
        &self,
        scores: &mut [f32],
        first_key: usize,
        query: usize,
        softmax: &mut Softmax,
        isa: Isa,
    ) -> f32 {
        let within = |key: usize| key.saturating_sub(first_key).min(scores.len());
        let visible = within(self.visible(query).start)..within(self.visible(query).end);
        let bias = self.bias_of(query);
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
                if let Some((bias, stride)) = bias {
                    for key in visible.clone() {
                        scores[key] += *bias.offset((first_key + key) as isize * stride);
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
                let peak =
                    peaks.into_iter().fold(softmax.peak, |peak, next| if next > peak { next } else { peak });
                // A bias may hide every key, and -inf - -inf is NaN.
                let shift = if peak == f32::NEG_INFINITY { 0.0 } else { peak };
                for score in scores.iter_mut() {
                    *score = math::exp(&mut scalars, *score - shift);
                }
                let mut sums = [0.0; MOST_LANES];
                for vector in scores.as_chunks::<MOST_LANES>().0 {
                    for lane in 0..MOST_LANES {
                        sums[lane] += vector[lane];
                    }
                }
                let fading = math::exp(&mut scalars, softmax.peak - shift);
                *softmax = Softmax { peak, total: softmax.total * fading + sums.into_iter().sum::<f32>() };
                fading
            },
        )
    }
}

/// Up to `PAGE` columns of some rows, and zeros after them.
#[inline(never)]
unsafe fn padded_copy<E: Element>(
    from: *const E,
    stride: usize,
    rows: usize,
    cols: usize,
) -> [[E; PAGE]; PAGE] {
    let mut copy = [[E::default(); PAGE]; PAGE];
    for (row, to) in copy[..rows].iter_mut().enumerate() {
        to.as_mut_ptr().copy_from_nonoverlapping(from.add(row * stride), cols.min(PAGE));
    }
    copy
}

/// `sums += left[.., offset..][..depth] right`, for two vectors of columns. It prefetches as much from `next` on.
#[inline(always)]
unsafe fn add_products<S: Simd<Real = f32>, E: Element, const ROWS: usize>(
    sums: &mut [[S::Vector; 2]; ROWS],
    (left, offset): ([*mut f32; ROWS], usize),
    (right, stride): (*const E, usize),
    depth: usize,
    next: Option<*const E>,
) {
    for k in 0..depth {
        let right = right.add(k * stride);
        if let Some(next) = next {
            prefetch_far(next.wrapping_add(k * stride));
        }
        let both = [E::load::<S>(right), E::load::<S>(right.add(S::LANES))];
        for row in 0..ROWS {
            let factor = S::splat(*left[row].add(offset + k));
            sums[row] =
                [S::mul_add(factor, both[0], sums[row][0]), S::mul_add(factor, both[1], sums[row][1])];
        }
    }
}

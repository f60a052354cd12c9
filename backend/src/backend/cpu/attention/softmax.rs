//! The softmax of each query of a strip, whose scores come a span of keys at a time.
//!
//! A row is worked on in whole vectors, from the first to the last key that its query sees, and is 0 elsewhere.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Head` states")]

use std::hint::black_box;
use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::head::{Head, within};
use crate::backend::cpu::Isa;
use crate::backend::cpu::floats::Floats;
use crate::backend::cpu::math::{self, Scalars};
use crate::backend::cpu::operands::Matrix;
use crate::backend::cpu::simd::{MOST_LANES, for_each_vector, with_simd};

/// Over the scores so far.
#[derive(Clone, Copy)]
pub(super) struct Running {
    /// The largest scaled score.
    pub shift: f32,
    /// Of `exp(score * scale - shift)`.
    pub sum: f32,
}

impl Running {
    pub const START: Self = Self { shift: f32::MIN, sum: 0.0 };

    /// What turns the powers into weights.
    #[inline(always)]
    pub fn factor(&self) -> f32 {
        if self.sum == 0.0 { 0.0 } else { self.sum.recip() }
    }
}

/// Some queries and a span of keys. The rows of its matrices begin with the first of each, and reach to whole vectors.
pub(super) struct Strip<'a> {
    pub head: &'a Head,
    pub queries: Range<usize>,
    pub span: Range<usize>,
    /// The keys whose products have been computed, from the start of a vector.
    pub seen: Range<usize>,
    /// Whole vectors around those. Each row is written all along them.
    pub cover: Range<usize>,
}

/// Of one query in the backward pass: its softmax, and the weighted mean of the gradients of its weights.
pub(super) type Summary = (Running, f32);

/// The functions below, for one instruction set.
#[derive(Clone, Copy)]
pub(super) struct Softmaxes {
    pub lanes: usize,
    pub extend: unsafe fn(&Strip, [Matrix<f32>; 2], &mut [Running]),
    pub differentiate: unsafe fn(&Strip, [Matrix<f32>; 2], &[Summary]),
}

impl Softmaxes {
    pub fn new(isa: Isa) -> Self {
        fn of<S: Floats>() -> Softmaxes {
            Softmaxes { lanes: S::LANES, extend: extend::<S>, differentiate: differentiate::<S> }
        }
        with_simd!(isa, S => of::<S>())
    }
}

/// One query's part of a strip.
struct Row {
    /// The keys that it may see, and the whole vectors around those.
    visible: Range<usize>,
    vectors: Range<usize>,
    /// The query, and the head's key with which `visible` begins.
    start: [usize; 2],
}

impl Row {
    #[inline(always)]
    unsafe fn new<S: Floats>(strip: &Strip, query: usize) -> Self {
        let own = within(strip.head.visible(query), &strip.span);
        let mut visible = own.start.max(strip.seen.start)..own.end.min(strip.seen.end);
        if visible.is_empty() {
            visible = strip.cover.start..strip.cover.start;
        }
        let vectors = visible.start - visible.start % S::LANES..visible.end.next_multiple_of(S::LANES);
        Self { start: [query, strip.span.start + visible.start], visible, vectors }
    }

    #[inline(always)]
    unsafe fn visible<'a>(&self, row: *mut f32) -> &'a mut [f32] {
        from_raw_parts_mut(row.add(self.visible.start), self.visible.len())
    }

    #[inline(always)]
    fn for_each<S: Floats>(&self, mut visit: impl FnMut(usize)) {
        let mut key = self.vectors.start;
        while key < self.vectors.end {
            visit(key);
            key += S::LANES;
        }
    }

    /// Gives the other keys of its vectors minus infinity. A NaN that it sees may become infinity, and spoils the row as well.
    #[inline(always)]
    unsafe fn hide_others<S: Floats>(&self, scores: *mut f32) {
        const HIDDEN: [f32; MOST_LANES] = [f32::NEG_INFINITY; MOST_LANES];
        static LIMITS: [[f32; MOST_LANES]; 3] = [HIDDEN, [f32::INFINITY; MOST_LANES], HIDDEN];
        let limits = LIMITS.as_flattened().as_ptr();
        let Self { visible, vectors, .. } = self;
        if visible.start > vectors.start {
            let first = scores.add(vectors.start);
            S::store(
                first,
                S::min(S::load(first), S::load(limits.add(MOST_LANES - visible.start % S::LANES))),
            );
        }
        if visible.end < vectors.end {
            let last = scores.add(vectors.end - S::LANES);
            S::store(
                last,
                S::min(S::load(last), S::load(limits.add(2 * MOST_LANES - visible.end % S::LANES))),
            );
        }
    }

    /// `zeros` come from outside, or the compiler would call `memset` for a few of them.
    #[inline(always)]
    unsafe fn clear_others<S: Floats>(&self, row: *mut f32, cover: &Range<usize>, zeros: S::Vector) {
        for others in [cover.start..self.vectors.start, self.vectors.end..cover.end] {
            let mut key = others.start;
            while key < others.end {
                S::store(row.add(key), zeros);
                key += S::LANES;
            }
        }
    }
}

/// Adds the `products` to each softmax, and turns them into its powers after dropout. What the earlier powers have been
/// `mixed` into is scaled to the new shift.
unsafe fn extend<S: Floats>(strip: &Strip, [products, mixed]: [Matrix<f32>; 2], softmaxes: &mut [Running]) {
    S::enable(
        #[inline(always)]
        || {
            let head = strip.head;
            let scale = head.remaining_scale();
            let zeros = black_box(S::zero());
            // All maxima come first, so that no row waits for its own.
            for (at, (query, softmax)) in strip.queries.clone().zip(&mut *softmaxes).enumerate() {
                let (row, scores) = (Row::new::<S>(strip, query), products.at(at, 0));
                head.adjust::<S>(row.visible(scores), row.start, |_, _| ());
                row.hide_others::<S>(scores);
                let mut maxima = S::splat(f32::NEG_INFINITY);
                row.for_each::<S>(
                    #[inline(always)]
                    |key| maxima = S::max(S::load(scores.add(key)), maxima),
                );
                let shift = S::largest(maxima) * scale;
                if shift > softmax.shift && softmax.sum != 0.0 {
                    let share = math::exp(&mut Scalars { fma: S::HAS_FMA }, softmax.shift - shift);
                    softmax.sum *= share;
                    for_each_vector::<S>(
                        head.value_width,
                        #[inline(always)]
                        |col, lanes| {
                            let sums = mixed.at(at, col);
                            S::store_first(sums, S::mul(S::load_first(sums, lanes), S::splat(share)), lanes);
                        },
                    );
                }
                softmax.shift = if shift > softmax.shift { shift } else { softmax.shift };
            }
            for (at, (query, softmax)) in strip.queries.clone().zip(softmaxes).enumerate() {
                let (row, scores) = (Row::new::<S>(strip, query), products.at(at, 0));
                let mut sums = zeros;
                row.for_each::<S>(
                    #[inline(always)]
                    |key| {
                        let powers = powers::<S>(scores.add(key), scale, softmax.shift);
                        S::store(scores.add(key), powers);
                        sums = S::add(sums, powers);
                    },
                );
                softmax.sum += S::total(sums);
                head.drop_out(row.visible(scores), row.start);
                row.clear_others::<S>(scores, &strip.cover, zeros);
            }
        },
    );
}

/// Not fused, so that the largest score gives exactly 1.
#[inline(always)]
unsafe fn powers<S: Floats>(scores: *const f32, scale: f32, shift: f32) -> S::Vector {
    S::exp(S::sub(S::mul(S::load(scores), S::splat(scale)), S::splat(shift)))
}

/// Turns the `products` into weights after dropout, and the `gradients` of those into the gradients of the products.
unsafe fn differentiate<S: Floats>(
    strip: &Strip,
    [products, gradients]: [Matrix<f32>; 2],
    summaries: &[Summary],
) {
    S::enable(
        #[inline(always)]
        || {
            let head = strip.head;
            let scale = head.remaining_scale();
            let zeros = black_box(S::zero());
            for (at, (query, &(softmax, mean))) in strip.queries.clone().zip(summaries).enumerate() {
                let row = Row::new::<S>(strip, query);
                let (scores, gradients) = (products.at(at, 0), gradients.at(at, 0));
                let visible = row.visible(gradients);
                head.drop_out(visible, row.start);
                // The cap's derivative is known only now, so the mean is taken off before it.
                head.adjust::<S>(
                    row.visible(scores),
                    row.start,
                    #[inline(always)]
                    |key, derivative| {
                        visible[key] = (visible[key] - mean) * derivative;
                    },
                );
                let mean = S::splat(if head.has_soft_cap() { 0.0 } else { mean });
                row.hide_others::<S>(scores);
                let factor = S::splat(softmax.factor());
                row.for_each::<S>(
                    #[inline(always)]
                    |key| {
                        let weights = S::mul(powers::<S>(scores.add(key), scale, softmax.shift), factor);
                        S::store(scores.add(key), weights);
                        let centered = S::sub(S::load(gradients.add(key)), mean);
                        S::store(gradients.add(key), S::mul(S::mul(centered, weights), S::splat(head.scale)));
                    },
                );
                head.drop_out(row.visible(scores), row.start);
                row.clear_others::<S>(scores, &strip.cover, zeros);
                row.clear_others::<S>(gradients, &strip.cover, zeros);
            }
        },
    );
}

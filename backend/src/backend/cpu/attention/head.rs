//! One head of one batch entry, and what its options do to a row of scores.

#![allow(unsafe_op_in_unsafe_fn, reason = "each method passes on the requirement that `Head` states")]

use std::ops::Range;

use crate::backend::cpu::floats::Floats;
use crate::backend::cpu::math::{self, Scalars};
use crate::backend::cpu::operands::Matrix;
use crate::ir::{Attention, dropout};

/// What takes one requires what `Frame` does, and outputs that are this task's alone.
pub(super) struct Head {
    pub mask: Option<Matrix<bool>>,
    bias: Option<Matrix<f32>>,
    /// Where each query's document starts and ends.
    documents: Option<Matrix<u32>>,
    dropout: Option<Dropout>,
    causal: bool,
    is_padded: bool,
    window: Option<usize>,
    pub scale: f32,
    soft_cap: Option<f32>,
    pub queries: usize,
    /// Those that count.
    pub keys: usize,
    pub width: usize,
    pub value_width: usize,
}

/// Those of a head's options.
pub(super) struct Operands {
    pub mask: Option<Matrix<bool>>,
    pub bias: Option<Matrix<f32>>,
    pub length: Option<u32>,
    pub documents: Option<Matrix<u32>>,
    pub random_key: Option<[u32; 2]>,
}

struct Dropout {
    key: [u32; 2],
    threshold: u32,
    scale: f32,
    /// The position of this head's first weight among those of all heads, and the length of a row there.
    first: usize,
    row: usize,
}

/// Whether the softmax can take the products as they are, and scale them itself.
pub(super) fn has_plain_scores(options: &Attention) -> bool {
    !options.has_bias && options.soft_cap.is_none() && f64::from_bits(options.scale) as f32 > 0.0
}

/// The part of `keys` that lies in `span`, counted from its start.
#[inline(always)]
pub(super) fn within(keys: Range<usize>, span: &Range<usize>) -> Range<usize> {
    let place = |key: usize| key.max(span.start).min(span.end) - span.start;
    place(keys.start)..place(keys.end)
}

impl Head {
    /// The `index`-th head.
    pub fn new(
        options: &Attention,
        inputs: Operands,
        index: usize,
        [queries, keys, width, value_width]: [usize; 4],
    ) -> Self {
        let dropout = options.dropout.map(f64::from_bits).zip(inputs.random_key).map(|(rate, key)| Dropout {
            key,
            threshold: dropout::threshold(rate),
            scale: dropout::scale(rate) as f32,
            first: index.wrapping_mul(queries).wrapping_mul(keys),
            row: keys,
        });
        Self {
            mask: inputs.mask,
            bias: inputs.bias,
            documents: inputs.documents,
            dropout,
            causal: options.causal,
            is_padded: options.is_padded,
            window: options.window,
            scale: f64::from_bits(options.scale) as f32,
            soft_cap: options.soft_cap.map(|cap| f64::from_bits(cap) as f32),
            queries,
            keys: inputs.length.map_or(keys, |length| keys.min(length as usize)),
            width,
            value_width,
        }
    }

    /// The keys that causality, the window and its document let `query` see. Both ends grow with the query, up to the padding.
    #[inline(always)]
    pub unsafe fn visible(&self, query: usize) -> Range<usize> {
        if self.is_padded && query >= self.keys {
            return 0..0;
        }
        // The end of the keys up to `ahead` past its own, which may lie before the first.
        let through =
            |ahead: usize| (query + 1 + self.keys).saturating_add(ahead).saturating_sub(self.queries);
        let window = self.window.unwrap_or(usize::MAX);
        let mut start = through(0).saturating_sub(window);
        let mut end = through(if self.causal { 0 } else { window - 1 }).min(self.keys);
        if let Some(bounds) = self.documents {
            start = start.max(*bounds.at(query, 0) as usize);
            end = end.min(*bounds.at(query, 1) as usize);
        }
        start.min(end)..end
    }

    /// The keys from the first to the last that any of `queries` may see.
    pub unsafe fn visible_to_any(&self, queries: &Range<usize>) -> Range<usize> {
        let end = if self.is_padded { self.keys.clamp(queries.start + 1, queries.end) } else { queries.end };
        self.visible(queries.start).start..self.visible(end - 1).end
    }

    /// The keys of `span` from the first to the last that any of `queries` does see, counted from its start.
    pub unsafe fn seen_by(&self, queries: &Range<usize>, span: &Range<usize>) -> Range<usize> {
        let mut seen = within(self.visible_to_any(queries), span);
        if let Some(mask) = self.mask {
            let is_seen = |&key: &usize| queries.clone().any(|query| *mask.at(query, span.start + key));
            let first = seen.clone().find(is_seen).unwrap_or(seen.end);
            seen = first..(first..seen.end).rfind(is_seen).map_or(first, |last| last + 1);
        }
        seen
    }

    fn has_plain_scores(&self) -> bool {
        self.bias.is_none() && self.soft_cap.is_none() && self.scale > 0.0
    }

    /// What the softmax is to multiply the results of `adjust` by.
    #[inline(always)]
    pub fn remaining_scale(&self) -> f32 {
        if self.has_plain_scores() { self.scale } else { 1.0 }
    }

    /// Turns the products of `query` with the keys from `first` on into scores. For each key with a soft cap, it calls
    /// `capped(position, derivative)`.
    #[inline(always)]
    pub unsafe fn adjust<S: Floats>(
        &self,
        scores: &mut [f32],
        [query, first]: [usize; 2],
        mut capped: impl FnMut(usize, f32),
    ) {
        if let Some(cap) = self.soft_cap {
            let factor = self.scale / cap;
            for (at, score) in scores.iter_mut().enumerate() {
                let tanh = math::tanh(&mut Scalars { fma: S::HAS_FMA }, *score * factor);
                capped(at, 1.0 - tanh * tanh);
                *score = tanh * cap;
            }
        } else if !self.has_plain_scores() {
            scores.iter_mut().for_each(|score| *score *= self.scale);
        }
        if let Some(bias) = self.bias {
            for (key, score) in (first..).zip(&mut *scores) {
                *score += *bias.at(query, key);
            }
        }
        if let Some(mask) = self.mask {
            for (key, score) in (first..).zip(scores) {
                *score = if *mask.at(query, key) { *score } else { f32::NEG_INFINITY };
            }
        }
    }

    pub fn has_soft_cap(&self) -> bool {
        self.soft_cap.is_some()
    }

    /// Applies the dropout of `query` to a value for each key from `first` on.
    #[inline(always)]
    pub fn drop_out(&self, values: &mut [f32], [query, first]: [usize; 2]) {
        let Some(Dropout { key, threshold, scale, first: head, row }) = self.dropout else { return };
        let start = head.wrapping_add(query.wrapping_mul(row)).wrapping_add(first) as u64;
        let (period, within) = ((start >> 32) as u32, start as u32);
        // The values may reach into the next period of the positions.
        let room = (1 << 32) - u64::from(within);
        let (early, late) = values.split_at_mut(room.min(values.len() as u64) as usize);
        for (values, period, within) in [(early, period, within), (late, period.wrapping_add(1), 0)] {
            for (at, value) in values.iter_mut().enumerate() {
                let bits = dropout::random_bits(period, within.wrapping_add(at as u32), key);
                *value = if bits < threshold { 0.0 } else { *value * scale };
            }
        }
    }
}

//! One head of one batch entry, and what its options do to a row of scores.

#![allow(unsafe_op_in_unsafe_fn, reason = "each method passes on the requirement that `Head` states")]

use std::ops::Range;

use crate::backend::cpu::Isa;
use crate::backend::cpu::math::{self, Scalars};
use crate::backend::cpu::matmul::Kernels;
use crate::backend::cpu::operands::Matrix;
use crate::ir::{Attention, AttentionInputs, Binary, dropout};

/// What takes one requires what `Frame` does, and outputs that are this task's alone.
pub(super) struct Head {
    pub q: Matrix<f32>,
    pub k: Matrix<f32>,
    pub v: Matrix<f32>,
    pub mask: Option<Matrix<bool>>,
    bias: Option<Matrix<f32>>,
    dropout: Option<Dropout>,
    causal: bool,
    window: Option<usize>,
    pub scale: f32,
    soft_cap: Option<f32>,
    pub queries: usize,
    /// Those that count.
    pub keys: usize,
    pub width: usize,
    pub value_width: usize,
    pub isa: Isa,
    pub kernels: Kernels<f32>,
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

impl Head {
    /// The `index`-th head. Each input's address is that of its own element type.
    pub unsafe fn new(
        options: &Attention,
        inputs: AttentionInputs<Matrix<f32>>,
        index: usize,
        [queries, keys, width, value_width]: [usize; 4],
        (isa, kernels): (Isa, Kernels<f32>),
    ) -> Self {
        let word = |input: Matrix<f32>| *input.cast::<u32>().start;
        let dropout = options.dropout.map(f64::from_bits).zip(inputs.random_key).map(|(rate, key)| Dropout {
            key: key.map(word),
            threshold: dropout::threshold(rate),
            scale: dropout::scale(rate) as f32,
            first: index.wrapping_mul(queries).wrapping_mul(keys),
            row: keys,
        });
        Self {
            q: inputs.q,
            k: inputs.k,
            v: inputs.v,
            mask: inputs.mask.map(|mask| mask.cast()),
            bias: inputs.bias,
            dropout,
            causal: options.causal,
            window: options.window,
            scale: f64::from_bits(options.scale) as f32,
            soft_cap: options.soft_cap.map(|cap| f64::from_bits(cap) as f32),
            queries,
            keys: inputs.lengths.map_or(keys, |length| keys.min(word(length) as usize)),
            width,
            value_width,
            isa,
            kernels,
        }
    }

    /// The keys that causality and the window let `query` see. Both ends grow with the query.
    #[inline(always)]
    pub fn visible(&self, query: usize) -> Range<usize> {
        // The end of the keys up to `ahead` past its own, which may lie before the first.
        let through =
            |ahead: usize| (query + 1 + self.keys).saturating_add(ahead).saturating_sub(self.queries);
        let window = self.window.unwrap_or(usize::MAX);
        let end = through(if self.causal { 0 } else { window - 1 }).min(self.keys);
        through(0).saturating_sub(window).min(end)..end
    }

    /// The keys from the first to the last that any of `queries` may see.
    pub fn visible_to_any(&self, queries: &Range<usize>) -> Range<usize> {
        self.visible(queries.start).start..self.visible(queries.end - 1).end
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
    pub unsafe fn adjust(
        &self,
        scores: &mut [f32],
        [query, first]: [usize; 2],
        mut machine: Scalars,
        mut capped: impl FnMut(usize, f32),
    ) {
        if let Some(cap) = self.soft_cap {
            let factor = self.scale / cap;
            for (at, score) in scores.iter_mut().enumerate() {
                let tanh = math::tanh(&mut machine, *score * factor);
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
        let start = head.wrapping_add(query.wrapping_mul(row)).wrapping_add(first) as u32;
        for (at, value) in values.iter_mut().enumerate() {
            let bits = Binary::scramble(Binary::scramble(start.wrapping_add(at as u32), key[0]), key[1]);
            *value = if bits < threshold { 0.0 } else { *value * scale };
        }
    }
}

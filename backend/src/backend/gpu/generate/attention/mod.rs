//! Attention, on one of three kernels that all follow the `Rules` of `rules.cuh`.
//!
//! The backward pass computes the scores again for the queries and for the keys, which so need no atomics.

mod cores;
mod paged;
mod split;
mod tiled;
mod tiling;

use super::Generator;
use super::elements::{apply, constant};
use super::source::Header;
use crate::ir::plan::{Access, Call};
use crate::ir::{Attention, Binary, DType, Elementwise, Scalar, dropout};

const RULES: Header = Header { text: include_str!("../headers/rules.cuh"), uses: &[] };

/// What all kernels are given of a call.
#[derive(Clone, Copy)]
struct Heads<'a> {
    options: Attention,
    /// As the op has them.
    inputs: &'a [Access],
    count: usize,
    queries: usize,
    keys: usize,
    width: usize,
    value_width: usize,
}

impl<'a> Heads<'a> {
    fn new(options: Attention, inputs: &'a [Access]) -> Self {
        let [[queries, width], [keys, value_width]] =
            [0, 2].map(|at| *inputs[at].layout.shape.last_chunk().expect("a matrix"));
        Self {
            options,
            inputs,
            count: inputs[0].layout.len() / queries / width,
            queries,
            keys,
            width,
            value_width,
        }
    }

    /// Those of so many products with an element for each score that a query can see.
    fn operations(self, products: usize) -> f64 {
        // Only a run knows the lengths, so the estimate is for a cache that is half full. Likewise it is for one document
        // in each row, which is the most work.
        let likely = if self.options.has_lengths { self.queries.max(self.keys / 2) } else { self.keys };
        let keys = likely.min(self.keys);
        let hidden = if self.options.causal { self.queries.min(keys) / 2 } else { 0 };
        let sides = if self.options.causal { 1 } else { 2 };
        let seen = (keys - hidden)
            .min(self.options.window.map_or(usize::MAX, |window| window.saturating_mul(sides)));
        (products * (self.width + self.value_width)) as f64 * (self.count * self.queries) as f64 * seen as f64
    }
}

/// The operands of the backward pass besides those of the forward one.
struct Backward<'a> {
    d_out: &'a Access,
    out: &'a Access,
    softmaxes: &'a Access,
    gradients: &'a [Access],
}

fn number(value: f64) -> String {
    constant(Scalar::Float(value), DType::F32)
}

impl Generator<'_> {
    pub(super) fn attention(&mut self, call: &Call, options: Attention) {
        self.attend(Heads::new(options, &call.inputs), &call.outputs[0], call.outputs.get(1));
    }

    fn attend(&mut self, heads: Heads, out: &Access, softmaxes: Option<&Access>) {
        if split::takes(heads) {
            self.attend_in_parts(heads, out, softmaxes);
        } else if self.cores_take(heads, std::slice::from_ref(out)) {
            self.attend_on_cores(heads, out, softmaxes);
        } else {
            self.attend_in_tiles(heads, out, softmaxes);
        }
    }

    pub(super) fn attention_gradients(&mut self, call: &Call, options: Attention) {
        let ([d_out, out, softmaxes], inputs) = call.inputs.split_first_chunk().expect("there are inputs");
        let heads = Heads::new(options, inputs);
        let backward = Backward { d_out, out, softmaxes, gradients: &call.outputs };
        if self.cores_take(heads, &call.outputs) {
            self.gradients_on_cores(heads, &backward);
        } else {
            self.gradients_in_tiles(heads, &backward);
        }
    }

    /// As `matrix`, or if nothing reads them, a place where they are lost.
    fn softmaxes(&mut self, softmaxes: Option<&Access>) -> String {
        softmaxes.map_or_else(
            || "[lost = 0.0f](I, I) mutable -> f32& { return lost; }".to_owned(),
            |to| self.matrix(to),
        )
    }

    /// Statements that make the `rules` of the head `batch`.
    fn rules(&mut self, heads: Heads) -> String {
        let Heads { options, queries, keys, .. } = heads;
        self.include(&RULES);
        self.reach(2 * (queries + keys));
        let inputs = options.inputs(heads.inputs);
        let mask =
            inputs.mask.map_or_else(|| "[](I, I) { return true; }".to_owned(), |mask| self.matrix(mask));
        // Adding this zero changes no value, so the compiler leaves it out.
        let bias =
            inputs.bias.map_or_else(|| "[](I, I) { return -0.0f; }".to_owned(), |bias| self.matrix(bias));
        let bounds = inputs
            .documents
            .map_or_else(|| "[](I, I) { return 0u; }".to_owned(), |bounds| self.matrix(bounds));
        let counted = inputs.lengths.map_or_else(
            || keys.to_string(),
            |lengths| format!("(I)smaller({}(0, 0), {keys}u)", self.matrix(lengths)),
        );
        let dropout = options.dropout.map(f64::from_bits).zip(inputs.random_key).map(|(rate, halves)| {
            let [low, high] = halves.map(|half| self.element(half, "0"));
            let (threshold, boost) = (dropout::threshold(rate), number(dropout::scale(rate)));
            let per_head = queries.saturating_mul(keys) as u64;
            let is_large = per_head.saturating_mul(heads.count as u64) > 1 << 32;
            let offset = if is_large { dropout::PERIOD_OFFSET } else { 0 };
            format!("(u64)batch * {per_head}ull, {offset}u, {{{low}, {high}}}, {threshold}u, {boost}")
        });
        format!(
            "auto mask = {mask};\nauto bias = {bias};\nauto bounds = {bounds};\nauto hash = [](u32 a, u32 b) {{ return {}; }};\n\
             typedef Rules<I, decltype(mask), decltype(bias), decltype(hash), {}, decltype(bounds)> R;\n\
             const R rules = {{{queries}, {counted}, {keys}, {}, {}, {}, {}, {}, {}, {}, mask, bias, bounds, hash, {{{}}}}};\n",
            apply(Elementwise::Binary(Binary::Hash), &["a", "b"], DType::U32, DType::U32),
            options.has_documents,
            options.causal,
            options.is_padded,
            options.window.filter(|&window| window < queries + keys).unwrap_or(0),
            number(options.soft_cap.map_or(0.0, f64::from_bits)),
            number(f64::from_bits(options.scale)),
            options.has_mask || options.has_bias,
            dropout.is_some(),
            dropout.as_deref().unwrap_or_default(),
        )
    }
}

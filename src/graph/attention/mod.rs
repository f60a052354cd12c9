//! Attention as a node, and its definition in primitives.

mod documents;
pub(super) mod paged;

use smallvec::smallvec;

use super::composite::Results;
use super::{Key, Node};
use crate::ir::{Attention, AttentionInputs, Composite, DType, Dims, Op, Reduction, Unary, dropout};

impl Node {
    /// `batch` is what the leading axes of the inputs broadcast to. Which of them there are goes into the options.
    /// `sinks`, which broadcast to `[.., 1, 1]`, are one more score in each softmax, for a value of zeros.
    #[track_caller]
    pub fn attention(
        inputs: AttentionInputs<&Self>,
        sinks: Option<&Self>,
        options: Attention,
        batch: &[usize],
    ) -> Self {
        let matrix = |x: &Self| *x.shape().last_chunk::<2>().expect("a matrix");
        let expand =
            |x: &Self, matrix: [usize; 2]| x.expand(&batch.iter().copied().chain(matrix).collect::<Dims>());
        let scores = [matrix(inputs.q)[0], matrix(inputs.k)[0]];
        let options = Attention {
            has_mask: inputs.mask.is_some(),
            has_lengths: inputs.lengths.is_some(),
            has_documents: inputs.documents.is_some(),
            has_bias: inputs.bias.is_some(),
            has_sinks: false,
            ..options
        };
        let expanded = AttentionInputs {
            q: expand(inputs.q, matrix(inputs.q)),
            k: expand(inputs.k, matrix(inputs.k)),
            v: expand(inputs.v, matrix(inputs.v)),
            mask: inputs.mask.map(|mask| expand(mask, scores)),
            lengths: inputs.lengths.map(|lengths| expand(lengths, [1, 1])),
            documents: inputs.documents.map(|bounds| expand(bounds, matrix(bounds))),
            bias: inputs.bias.map(|bias| expand(&bias.widened(), scores)),
            random_key: inputs.random_key.map(|halves| halves.map(Self::clone)),
        };
        let list = expanded.into_list();
        let list: Vec<&Self> = list.iter().collect();
        if list.iter().any(|input| input.len() == 0) {
            return define(&options, &list).remove(0);
        }
        let results = Self::new(Op::Composite(Composite::Attention(options)), &list);
        match sinks {
            Some(sinks) => beside_sinks(&results.output(0), &results.output(1), sinks),
            None => results.output(0),
        }
    }
}

/// A sink leaves the keys the share `total / (total + exp(sink - shift))` of the softmax.
#[track_caller]
fn beside_sinks(out: &Node, softmaxes: &Node, sinks: &Node) -> Node {
    let [shift, total] = [0, 1].map(|at| softmaxes.fixed_narrow(out.rank() - 1, at, 1));
    // A query that sees no key has zeros already.
    let log_total = total.except_where(&total.eq(0.0), 1.0).log();
    let share = shift.sub(sinks.cast(shift.dtype())).add(log_total).composite(Composite::Sigmoid);
    out.widened().mul(share).cast(out.dtype())
}

/// The forward pass up to the softmax, in the accumulator's type.
struct Softmax<'a> {
    options: &'a Attention,
    inputs: AttentionInputs<&'a Node>,
    /// The `tanh` of the soft cap.
    capped: Option<Node>,
    shift: Node,
    total: Node,
    /// A query that sees no key gets zeros.
    weights: Node,
}

impl<'a> Softmax<'a> {
    fn new(options: &'a Attention, inputs: &[&'a Node]) -> Self {
        let inputs = options.inputs(inputs.iter().copied());
        let products = inputs.q.matmul_as(&inputs.k.t(), options.types.unrounded());
        let mut scores = products.mul(f64::from_bits(options.scale));
        let mut capped = None;
        if let Some(cap) = options.soft_cap.map(f64::from_bits) {
            scores = capped.insert(scores.div(cap).unary(Unary::Tanh)).mul(cap);
        }
        if let Some(bias) = inputs.bias {
            scores = scores.add(bias);
        }
        for is_seen in visibility(options, &inputs, &scores) {
            scores = scores.only_where(&is_seen, f64::NEG_INFINITY);
        }
        let last = scores.rank() - 1;
        let peak = scores.then(Op::Detach).reduce(Reduction::Max, &[last]);
        let shift = peak.except_where(&peak.eq(f64::NEG_INFINITY), 0.0);
        let powers = scores.sub(&shift).exp();
        let total = powers.sum(&[last]);
        let weights = powers.div(total.except_where(&total.eq(0.0), 1.0));
        Self { options, inputs, capped, shift, total, weights }
    }

    /// `x`, which is like the weights, after their dropout.
    fn dropped(&self, x: &Node) -> Node {
        let Some((rate, halves)) = self.options.dropout.map(f64::from_bits).zip(self.inputs.random_key)
        else {
            return x.clone();
        };
        let threshold = Node::constant(dropout::threshold(rate).into(), &[], DType::U32);
        Key(halves.map(Node::clone)).drop_below(&threshold, &x.mul(dropout::scale(rate)))
    }

    fn score_gradient(&self, d_out: &Node) -> Node {
        let d_weights = self.dropped(&d_out.widened().matmul(&self.inputs.v.widened().t()));
        let mean = d_weights.mul(&self.weights).sum(&[d_weights.rank() - 1]);
        d_weights.sub(mean).mul(&self.weights)
    }
}

/// The conditions under which a query sees a key.
fn visibility(options: &Attention, inputs: &AttentionInputs<&Node>, scores: &Node) -> Vec<Node> {
    let last = scores.rank() - 1;
    let [query, key] = [last - 1, last].map(|axis| scores.positions(axis).cast(DType::I64));
    let all_keys = Node::constant(scores.shape()[last] as f64, &[], DType::I64);
    let keys = inputs.lengths.map_or(all_keys.clone(), |lengths| lengths.cast(DType::I64).min(&all_keys));
    let own_key = query.add(keys.sub(scores.shape()[last - 1] as f64));
    let conditions = [
        options.causal.then(|| key.le(&own_key)),
        options.window.map(|window| key.sub(&own_key).abs().lt(window as f64)),
        inputs.lengths.map(|_| key.lt(&keys)),
        options.is_padded.then(|| query.lt(&keys)),
        inputs.documents.map(|bounds| {
            let [start, end] = [0, 1].map(|side| bounds.fixed_narrow(last, side, 1).cast(DType::I64));
            start.le(&key).min(key.lt(&end))
        }),
        inputs.mask.cloned(),
    ];
    conditions.into_iter().flatten().collect()
}

pub(super) fn define(options: &Attention, inputs: &[&Node]) -> Results {
    let softmax = Softmax::new(options, inputs);
    let out = softmax.dropped(&softmax.weights).matmul(&softmax.inputs.v.widened());
    let summary = Node::concat(&[&softmax.shift, &softmax.total], out.rank() - 1);
    smallvec![out.cast(options.types.result), summary]
}

/// It computes the softmax again, so that differentiating it needs no gradient of the forward pass's results.
pub(super) fn define_gradients(options: &Attention, inputs: &[&Node]) -> Results {
    let d_out = inputs[0];
    let softmax = Softmax::new(options, &inputs[Attention::GRAD_INPUTS..]);
    let mut d_products = softmax.score_gradient(d_out).mul(f64::from_bits(options.scale));
    if let Some(capped) = &softmax.capped {
        d_products = d_products.mul(capped.square().rsub(1.0));
    }
    let d_q = d_products.matmul(&softmax.inputs.k.widened());
    let d_k = d_products.t().matmul(&softmax.inputs.q.widened());
    let d_v = softmax.dropped(&softmax.weights).t().matmul(&d_out.widened());
    [d_q, d_k, d_v].iter().map(|gradient| gradient.cast(options.types.result)).collect()
}

/// The gradients of the queries and the keys from `d_softmaxes`, by the kernels of attention itself, so that no scores are held.
/// `softmaxes` is the op's second result, of which the shift is a constant. There must be no soft cap and no dropout.
pub(crate) fn total_gradients(
    options: &Attention,
    inputs: &[&Node],
    softmaxes: &Node,
    d_softmaxes: &Node,
) -> [Node; 2] {
    let (q, k) = (inputs[0], inputs[1]);
    // A score's gradient is its weight times this factor of its query.
    let factor =
        softmaxes.mul(d_softmaxes).fixed_narrow(q.rank() - 1, 1, 1).mul(f64::from_bits(options.scale));
    let times_factor = |x: &Node| x.widened().mul(&factor).cast(x.dtype());
    let mut with_keys_as_values = inputs.to_vec();
    with_keys_as_values[2] = k;
    let mean_keys = Node::new(Op::Composite(Composite::Attention(*options)), &with_keys_as_values).output(0);
    // The values' gradient is the weights' transpose times whatever stands for the result's.
    let scaled_queries = times_factor(q);
    let operands = [&[&scaled_queries, &mean_keys, softmaxes], &with_keys_as_values[..]].concat();
    let gradients = Node::new(Op::Composite(Composite::AttentionGrad(*options)), &operands);
    [times_factor(&mean_keys), gradients.output(2)]
}

/// It is as large as the scores, so no kernel could avoid holding those.
pub(crate) fn bias_gradient(options: &Attention, inputs: &[&Node], d_out: &Node) -> Node {
    Softmax::new(options, inputs).score_gradient(d_out)
}

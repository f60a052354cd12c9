//! The definitions of the composites in primitives.
//!
//! A definition is what a device without a kernel for the op runs, what the reference device checks such a
//! kernel against, and what gives the op its higher derivatives. They are written out only when a plan is
//! compiled, so a step that is repeated builds one node for each.

use std::f64::consts::FRAC_2_PI;

use smallvec::{SmallVec, smallvec};

use super::{Node, Weights, attention, recurrent};
use crate::ir::{Arg, Composite, Dims, Op, Reduction, Unary};

/// Those of an op: one, unless it is a tuple.
pub(crate) type Results = SmallVec<[Node; 1]>;

/// `gelu_tanh(x) = x sigmoid(x (linear + cubic x^2))`, which is the usual form with `tanh` rewritten.
pub(crate) fn gelu_coefficients() -> (f64, f64) {
    let linear = 2.0 * FRAC_2_PI.sqrt();
    (linear, linear * 0.044_715)
}

fn gelu_gate(x: &Node) -> Node {
    let (linear, cubic) = gelu_coefficients();
    x.square().mul(-cubic).sub(linear).mul(x).exp().add(1.0).recip()
}

/// `exp(x - peak)`, its sum and the peak.
fn exponentials(x: &Node, axis: usize) -> [Node; 3] {
    let peak = x.reduce(Reduction::Max, &[axis]);
    let powers = x.sub(&peak).exp();
    [powers.clone(), powers.sum(&[axis]), peak]
}

/// As `exponentials` along the last axis, but a logit of infinity takes all the probability, where that gives NaN.
fn class_exponentials(logits: &Node) -> [Node; 3] {
    let last = logits.rank() - 1;
    let peak = logits.then(Op::Detach).reduce(Reduction::Max, &[last]);
    let powers = logits.sub(&peak).except_where(&logits.eq(f64::INFINITY), 0.0).exp();
    [powers.clone(), powers.sum(&[last]), peak]
}

/// The softmax that cross-entropy's gradient is made of.
pub(crate) fn class_probabilities(logits: &Node) -> Node {
    let [_, total, peak] = class_exponentials(logits);
    // The same powers in other words. Were they recognised, the loss would keep its own for this, beside the logits.
    let powers = peak.sub(logits).neg().except_where(&logits.eq(f64::INFINITY), 0.0).exp();
    powers.mul(total.recip())
}

/// `arg` is the op's own run-time argument. A definition can make no other.
pub(crate) fn define(op: &Composite, inputs: &[&Node], arg: Option<Arg>) -> Results {
    let x = inputs[0];
    let last = x.rank().saturating_sub(1);
    let for_each_column = |index: &Node| index.unsqueeze(1).expand(&[index.len(), x.shape()[1]]);
    let site = || arg.expect("it knows its line");
    let indexed = |op: Op, inputs: &[&Node]| Node::with_argument(op, inputs, site());
    smallvec![match *op {
        Composite::Linear { transposed, encoding } => {
            Weights { node: inputs[1].clone(), encoding }.decoded_product(x, transposed)
        }
        Composite::RoutedLinear { matrices, transposed, encoding } => {
            Weights { node: inputs[1].clone(), encoding }
                .define_routed_product(x, inputs[2], matrices, transposed)
        }
        Composite::RoutedWeightGrad { matrices } =>
            x.define_routed_weight_gradient(inputs[1], inputs[2], matrices),
        Composite::Custom => x.clone(),
        Composite::Relu => x.max(0.0),
        Composite::Sigmoid => x.neg().exp().add(1.0).recip(),
        Composite::Softplus => x.max(0.0).add(x.abs().neg().exp().log1p()),
        // Neither factor cancels near 0.
        Composite::Expm1 => x.mul(0.5).unary(Unary::Tanh).mul(x.exp().add(1.0)),
        Composite::GeluTanh => x.mul(gelu_gate(x)),
        Composite::GeluGate => gelu_gate(x),
        Composite::GeluSlope => {
            let (linear, cubic) = gelu_coefficients();
            let gate = x.then(Op::Composite(Composite::GeluGate));
            let inner_derivative = x.square().mul(3.0 * cubic).add(linear);
            gate.rsub(1.0).mul(x).mul(inner_derivative).add(1.0).mul(gate)
        }
        Composite::GeluLinear { transposed } => {
            let mut sums = Weights { node: inputs[1].clone(), encoding: None }.product(x, transposed);
            if let Some(bias) = inputs.get(2) {
                sums = sums.add(bias.widened());
            }
            return smallvec![sums.composite(Composite::GeluTanh).cast(x.dtype()), sums.cast(x.dtype())];
        }
        Composite::GeluLinearGrad { transposed } => {
            let sums = Weights { node: inputs[1].clone(), encoding: None }.product(x, transposed);
            sums.mul(inputs[2].widened().composite(Composite::GeluSlope)).cast(x.dtype())
        }
        Composite::Softmax { axis } => {
            let [powers, total, _] = exponentials(x, axis);
            powers.mul(total.recip())
        }
        Composite::LogSoftmax { axis } => {
            let [_, total, peak] = exponentials(x, axis);
            x.sub(peak).sub(total.log())
        }
        Composite::InverseStd { ref axes, eps } => inverse_std(x, axes, eps),
        Composite::Standardize { ref axes, eps } => x.sub(x.mean(axes)).mul(inverse_std(x, axes, eps)),
        Composite::BatchNorm { eps } => {
            // Folded into one scale and one shift, which are then all that a convolution's epilogue has to do.
            let [weight, bias, mean, variance] = [1, 2, 3, 4].map(|input| inputs[input]);
            let scale = weight.div(variance.add(f64::from_bits(eps)).sqrt());
            let shift = bias.sub(mean.mul(&scale));
            x.mul(x.per_channel(&scale)).add(x.per_channel(&shift))
        }
        Composite::CrossEntropy => {
            let [_, total, peak] = class_exponentials(x);
            let chosen = x.only_where(&x.positions(last).eq(inputs[1]), 0.0).sum(&[last]);
            peak.sub(&chosen).except_where(&chosen.eq(f64::INFINITY), 0.0).add(total.log())
        }
        Composite::Attention(ref options) => return attention::define(options, inputs),
        Composite::AttentionGrad(ref options) => return attention::define_gradients(options, inputs),
        Composite::PagedAttention(ref options) => attention::paged::define(options, inputs, site()),
        Composite::WritePages(half) =>
            attention::paged::define_write(half, [x, inputs[1], inputs[2]], site()),
        Composite::Convolution(pass, ref geometry, types) =>
            x.define_convolution(inputs[1], pass, geometry, types),
        Composite::Pool(pool, ref slidings) => return x.define_pool(pool, slidings),
        Composite::PoolGrad(_, ref slidings) => x.define_pool_gradient(inputs.get(1).copied(), slidings),
        Composite::Recurrent(cell) => return recurrent::define(cell, std::array::from_fn(|at| inputs[at])),
        Composite::RecurrentGrad(cell) =>
            return recurrent::define_gradients(cell, std::array::from_fn(|at| inputs[at])),
        Composite::GatherRows => indexed(Op::Gather { axis: 0 }, &[x, &for_each_column(inputs[1])]),
        Composite::ScatterRows { add } => {
            indexed(
                Op::Scatter { axis: 0, reduce: add.then_some(Reduction::Sum) },
                &[x, &for_each_column(inputs[1]), inputs[2]],
            )
        }
    }]
}

fn inverse_std(x: &Node, axes: &[usize], eps: u64) -> Node {
    x.variance(axes, 0).add(f64::from_bits(eps)).sqrt().recip()
}

impl Node {
    /// With a mean of 0 and a variance of 1 over `axes`.
    pub fn standardize(&self, axes: &[usize], eps: f64) -> Self {
        self.composite(Composite::Standardize { axes: axes.into(), eps: eps.to_bits() })
    }

    /// With a root mean square of 1 along `axis`.
    pub fn rms_normalize(&self, axis: usize, eps: f64) -> Self {
        self.in_wide_type(|x| x.mul(x.square().mean(&[axis]).add(eps).sqrt().recip()))
    }

    /// `vector` in a shape that broadcasts along this node's axis 1.
    pub fn per_channel(&self, vector: &Self) -> Self {
        let size = |axis| if axis == 1 { vector.len() } else { 1 };
        vector.reshape(&(1..self.rank()).map(size).collect::<Dims>())
    }

    /// One loss for each row of logits. `classes` are checked u32 indices.
    #[track_caller]
    pub fn cross_entropy(&self, classes: &Self) -> Self {
        let inputs = [&self.widened(), &classes.unsqueeze(classes.rank())];
        Self::new(Op::Composite(Composite::CrossEntropy), &inputs).reshape(classes.shape())
    }
}

//! Samples of the beta distribution, with gradients, in a graph that does not depend on the draw.
//!
//! A sample is `g / (g + h)` for two gamma samples. Those stay logarithms, since at a small concentration they underflow.

use std::sync::Arc;

use super::{Key, Node};
use crate::ir::{Composite, DType, Op};

/// Each is accepted at least 95 times in 100, so all fail for about one element in 100 million. That one gets a typical value.
const ATTEMPTS: usize = 6;
/// The points of the quadrature in `slope`: how many, the first, and their distance.
const POINTS: usize = 34;
const FIRST_POINT: f64 = -3.0;
const STEP: f64 = 0.2;

/// One sample for each element of `a` and `b`, which have one shape and are above 0. It is never 0 or 1.
pub(crate) fn sample_beta(a: &Node, b: &Node, keys: &mut dyn FnMut() -> Key) -> Node {
    let dtype = a.dtype();
    let log_odds = log_of_gamma(a, keys).sub(log_of_gamma(b, keys));
    let (smallest, digits) = match dtype {
        DType::F16 => (0.5f64.powi(14), 11),
        DType::BF16 => (f32::MIN_POSITIVE.into(), 8),
        DType::F32 => (f32::MIN_POSITIVE.into(), 24),
        _ => (f64::MIN_POSITIVE, 53),
    };
    let [low, high] =
        [smallest, 1.0 - 0.5f64.powi(digits)].map(|bound| Node::constant(bound, &[], DType::F64));
    log_odds.composite(Composite::Sigmoid).clamp(&low, &high).cast(dtype)
}

/// The logarithm of a sample of `Gamma(concentration)`, in f64.
fn log_of_gamma(concentration: &Node, keys: &mut dyn FnMut() -> Key) -> Node {
    let wide = concentration.dtype().wide();
    let a = concentration.cast(DType::F64);
    // A sample of `Gamma(a + 1)` times `uniform^(1 / a)` is one of `Gamma(a)`. What follows needs a concentration from 1 on.
    let raised = a.add(1.0);
    let sample = marsaglia_tsang(&raised.then(Op::Detach), wide, keys).with_gradient(
        &[raised],
        Arc::new(move |inputs, sample, dy| vec![dy.mul(slope(inputs[0], sample, wide))]),
    );
    sample.add(keys().uniform(a.shape(), DType::F64).neg().log1p().div(a))
}

/// The logarithm of a sample of `Gamma(a)`, by the rejection method of Marsaglia and Tsang. All attempts are made at once, in
/// the type `wide`, and the first that is accepted counts.
fn marsaglia_tsang(a: &Node, wide: DType, keys: &mut dyn FnMut() -> Key) -> Node {
    let shape = [&[ATTEMPTS], a.shape()].concat();
    let normal = keys().normal(&keys(), &shape, wide);
    let uniform = keys().uniform(&shape, wide);
    // The candidate is `d (1 + t)^3`. The test is written in `t`, so that nothing cancels at a large `d`.
    let d = a.sub(1.0 / 3.0);
    let t = normal.div(d.mul(9.0).sqrt().cast(wide));
    let log_cube = t.log1p().mul(3.0);
    let cube_less_one = t.add(3.0).mul(&t).add(3.0).mul(&t);
    let bound = normal.square().mul(0.5).add(log_cube.sub(cube_less_one).mul(d.cast(wide)));
    let candidates = log_cube.only_where(&uniform.log().lt(bound), f64::INFINITY);

    let mut chosen = Node::constant(0.0, a.shape(), wide);
    for attempt in (0..ATTEMPTS).rev() {
        let candidate = candidates.fixed_narrow(0, attempt, 1).reshape(a.shape());
        chosen = candidate.only_where(&candidate.is_finite(), chosen);
    }
    d.log().add(chosen.cast(DType::F64))
}

/// How fast `s`, the logarithm of a sample of `Gamma(a)`, moves with `a` if its quantile stays: the implicit gradient.
///
/// With `p` as the density of `s`, it is the integral of `(t - digamma(a)) p(t) / p(s)` from `s` to either infinity. Away from
/// the mode `p` only falls, so a double-exponential quadrature with fixed points serves every `a` from 1 on.
fn slope(a: &Node, s: &Node, wide: DType) -> Node {
    let sample = s.exp();
    let [excess, offset] = [sample.sub(a), s.sub(a.digamma())].map(|difference| difference.cast(wide));
    // About how far `t` goes until `p` has fallen by a factor of e. Any such scale gives the same integral.
    let width = excess.abs().add(a.sqrt().cast(wide)).recip();
    let scale = width.only_where(&excess.gt(0.0), width.neg()).then(Op::Detach);

    let mut shape = vec![1; 1 + a.rank()];
    shape[0] = POINTS;
    let point = Node::iota(&shape, DType::U32).cast(wide).mul(STEP).add(FIRST_POINT);
    let decay = point.neg().exp();
    let distance = point.sub(&decay).exp().mul(scale);
    let weight = distance.mul(decay.add(1.0).mul(STEP));

    let curve = distance.composite(Composite::Expm1).sub(&distance).mul(sample.cast(wide));
    let density = distance.mul(excess).add(curve).neg().exp();
    distance.add(offset).mul(density).mul(weight).sum(&[0]).reshape(a.shape()).cast(DType::F64)
}

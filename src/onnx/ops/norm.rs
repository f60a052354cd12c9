//! Normalizations.

use super::Outputs;
use super::checked::{all, beside, by_channel, one, raw, require, reshape};
use super::movement::zero;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Composite, DType, Dims, Op};
use crate::onnx::call::{Call, positions};
use crate::shape::check;

fn inverse_deviation(variance: &Node, eps: f64) -> Node {
    variance.add(eps).sqrt().recip()
}

/// The first input in its wide type, and its axes from the attribute `axis` on.
fn trailing(call: &Call) -> Result<(Node, Dims)> {
    let x = call.real(0)?.widened();
    let axes = (call.axis("axis", -1, x.rank())?..x.rank()).collect();
    Ok((x, axes))
}

pub(super) fn layer(call: &Call) -> Result<Outputs> {
    let (x, axes) = trailing(call)?;
    let eps = call.number("epsilon", 1e-5)?;
    let mut y = x.standardize(&axes, eps).mul(beside(call.node(1)?, &x)?);
    if let Some(bias) = call.optional(2) {
        y = y.add(beside(bias, &x)?);
    }
    let y = y.cast(call.node(0)?.dtype());
    if !call.wants(1) && !call.wants(2) {
        return one(y);
    }
    all([y, x.mean(&axes).cast(DType::F32), inverse_deviation(&x.variance(&axes, 0), eps).cast(DType::F32)])
}

pub(super) fn rms(call: &Call) -> Result<Outputs> {
    let (x, axes) = trailing(call)?;
    let factor = inverse_deviation(&x.square().mean(&axes), call.number("epsilon", 1e-5)?);
    one(x.mul(factor).mul(beside(call.node(1)?, &x)?).cast(call.node(1)?.dtype()))
}

pub(super) fn batch(call: &Call) -> Result<Outputs> {
    let x = call.real(0)?.widened();
    let dtype = call.node(0)?.dtype();
    let eps = call.number("epsilon", 1e-5)?;
    require(call.opset >= 14 || !call.wants(1), "training before opset 14 is not implemented")?;
    if !call.flag("spatial", true)? {
        // In opsets 7 and 8, each position may have statistics of its own.
        let table = |at| reshape(&call.node(at)?.cast(x.dtype()), x.shape().get(1..).unwrap_or_default());
        return one(x
            .sub(table(3)?)
            .mul(inverse_deviation(&table(4)?, eps))
            .mul(table(1)?)
            .add(table(2)?)
            .cast(dtype));
    }
    let vector = |at| by_channel(call.node(at)?, &x);
    let [weight, bias, mean, variance] = [vector(1)?, vector(2)?, vector(3)?, vector(4)?];
    let flat = |vector: &Node| vector.reshape(&[vector.len()]);
    if !call.flag("training_mode", false)? {
        let [weight, bias, mean, variance] = [weight, bias, mean, variance].each_ref().map(flat);
        let op = Op::Composite(Composite::BatchNorm { eps: eps.to_bits() });
        return one(Node::new(op, &[&x, &weight, &bias, &mean, &variance]).cast(dtype));
    }
    let axes: Dims = (0..x.rank()).filter(|&axis| axis != 1).collect();
    let kept = call.number("momentum", 0.9)?;
    let blend = |old: &Node, new: Node| flat(&old.mul(kept).add(new.mul(1.0 - kept))).cast(dtype);
    let y = x.standardize(&axes, eps).mul(weight).add(bias).cast(dtype);
    all([y, blend(&mean, x.mean(&axes)), blend(&variance, x.variance(&axes, 0))])
}

/// Without a number of `groups`, each channel is its own.
pub(super) fn group(call: &Call, groups: Option<usize>) -> Result<Outputs> {
    let x = call.real(0)?.widened();
    let channels = raw(&x).size("norm", 1)?;
    let groups = groups.unwrap_or(channels).max(1);
    raw(&x).require("norm", check::groups(Some(channels), Some(groups)))?;
    let grouped = reshape(&x, &[&[x.shape()[0], groups, channels / groups], &x.shape()[2..]].concat())?;
    let y = grouped.standardize(&grouped.all_axes()[2..], call.number("epsilon", 1e-5)?).reshape(x.shape());
    // Before opset 21 they are given for each group.
    let vector = |at| {
        let vector = call.ranked::<1>(at)?.0;
        by_channel(&vector.repeat(0, if vector.len() == groups { channels / groups } else { 1 }, true), &x)
    };
    one(y.mul(vector(1)?).add(vector(2)?).cast(call.node(0)?.dtype()))
}

pub(super) fn lp(call: &Call) -> Result<Outputs> {
    let x = call.real(0)?;
    let (axis, order) = (call.axis("axis", -1, x.rank())?, call.count("p", Some(2))?);
    one(x.in_wide_type(|x| {
        let length = x.norm(&[axis], order as f64);
        x.div(length.except_where(&length.eq(0.0), 1.0))
    }))
}

pub(super) fn mean_variance(call: &Call) -> Result<Outputs> {
    let x = call.real(0)?;
    let mut axes = positions(call.ints("axes")?.unwrap_or(&[0, 2, 3]), x.rank())?;
    if axes.is_empty() {
        axes = x.all_axes();
    }
    axes.sort_unstable();
    let eps = call.number("epsilon", 1e-9)?;
    one(x.in_wide_type(|x| x.sub(x.mean(&axes)).div(x.deviation(&axes, 0).add(eps))))
}

pub(super) fn local_response(call: &Call) -> Result<Outputs> {
    let x = call.real(0)?;
    require(x.rank() > 1 && x.shape()[1] > 0, "its input has no channels")?;
    let (size, channels) = (call.count("size", None)?, x.shape()[1]);
    let [alpha, beta, bias] =
        [call.number("alpha", 1e-4)?, call.number("beta", 0.75)?, call.number("bias", 1.0)?];
    // A window that reaches further only takes in more zeros.
    let [before, after] = [(size - 1) / 2, size / 2].map(|reach| reach.min(channels));
    one(x.in_wide_type(|x| {
        let windows =
            x.square().pad(1, before, after, &zero(x)).unfold(1, channels, before + after + 1, 1, 1);
        let sums = windows.sum(&[x.rank()]).reshape(x.shape());
        x.div(sums.mul(alpha / size as f64).add(bias).pow(beta))
    }))
}

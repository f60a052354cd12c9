//! Reductions, scans and softmaxes.

use smallvec::smallvec;

use super::Outputs;
use super::checked::{one, places, raw, require};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Binary, DType, Reduction, count};
use crate::onnx::call::{Call, position, positions};
use crate::onnx::origin::Origin;
use crate::onnx::value::Edge;
use crate::tensor::raw::{Over, Reducer};

/// `formula` keeps the axes, which it is given in order. Floats are rounded once.
pub(super) fn reduce(call: &Call, formula: impl FnOnce(&Node, &[usize]) -> Node) -> Result<Outputs> {
    let x = call.node(0)?;
    let mut axes = match call.moved_list("axes", 1)? {
        Some(axes) if !axes.is_empty() => positions(&axes, x.rank())?,
        _ if call.flag("noop_with_empty_axes", false)? => Default::default(),
        _ => x.all_axes(),
    };
    axes.sort_unstable();
    let wide = if x.dtype() == DType::Bool { x.cast(DType::U8) } else { x.widened() };
    let reduced = formula(&wide, &axes).cast(x.dtype());
    one(if call.flag("keepdims", true)? { reduced } else { reduced.squeeze(&axes) })
}

/// For a formula that needs floats.
pub(super) fn reduce_real(call: &Call, formula: impl FnOnce(&Node, &[usize]) -> Node) -> Result<Outputs> {
    reduce(call, |x, axes| formula(&if x.dtype().is_float() { x.clone() } else { x.cast(DType::F64) }, axes))
}

pub(super) fn extreme(x: &Node, axes: &[usize], op: Reduction) -> Node {
    if x.count_over(axes) > 0 {
        return x.reduce(op, axes);
    }
    let shape: Vec<usize> =
        (0..x.rank()).map(|axis| if axes.contains(&axis) { 1 } else { x.shape()[axis] }).collect();
    Node::scalar(op.identity(x.dtype()), &shape, x.dtype())
}

pub(super) fn position_of(call: &Call, op: Reduction) -> Result<Outputs> {
    let x = call.node(0)?;
    let axis = call.axis("axis", 0, x.rank())?;
    let takes_last = call.flag("select_last_index", false)?;
    let searched = if takes_last { x.flip(axis) } else { x.clone() };
    let axes = [axis as isize];
    let over = if call.flag("keepdims", true)? { Over::Keeping(&axes) } else { Over::Dropping(&axes) };
    let found = raw(&searched).reduce("ArgMax", Reducer::Position(op), over)?.cast(DType::I64);
    one(if takes_last { found.rsub((x.shape()[axis] - 1) as f64) } else { found })
}

/// Before opset 13, all the axes from the given one on count as one.
fn along_axis(call: &Call, formula: impl FnOnce(&Node, usize) -> Result<Node>) -> Result<Edge> {
    let x = call.real(0)?;
    let axis = call.axis("axis", if call.opset < 13 { 1 } else { -1 }, x.rank())?;
    let merged =
        if call.opset < 13 { x.regroup(axis..x.rank(), &[count(&x.shape()[axis..])]) } else { x.clone() };
    Ok(formula(&merged, axis)?.reshape(x.shape()).into())
}

/// The highest element is left out of the sum, so that a logarithm near 0 keeps its digits, as ONNX asks.
pub(super) fn log_softmax(x: &Node, axis: usize) -> Node {
    if x.len() == 0 {
        return x.clone();
    }
    x.in_wide_type(|x| {
        let is_highest = x.position_of(Reduction::Max, &[axis]).cast(DType::I64).eq(places(x, axis));
        let below = x.sub(x.only_where(&is_highest, 0.0).sum(&[axis]));
        below.sub(below.exp().except_where(&is_highest, 0.0).sum(&[axis]).log1p())
    })
}

pub(super) fn softmax(call: &Call, is_log: bool) -> Result<Outputs> {
    let mut is_last = false;
    let mut result = along_axis(call, |x, axis| {
        is_last = axis + 1 == call.node(0)?.rank();
        if is_log { Ok(log_softmax(x, axis)) } else { raw(x).softmax(axis as isize, false) }
    })?;
    if let (Origin::Scores(scores), true) = (&call.edge(0)?.origin, is_last && !is_log) {
        result.origin = Origin::Attended(scores.clone());
    }
    Ok(smallvec![result])
}

pub(super) fn hardmax(call: &Call) -> Result<Outputs> {
    let first_highest = |x: &Node, axis: usize| {
        let found =
            raw(x).reduce("Hardmax", Reducer::Position(Reduction::Max), Over::Keeping(&[axis as isize]))?;
        Ok(found.cast(DType::I64).eq(places(x, axis)).cast(x.dtype()))
    };
    Ok(smallvec![along_axis(call, first_highest)?])
}

pub(super) fn cumulative(call: &Call, op: Binary) -> Result<Outputs> {
    let x = call.node(0)?;
    require(x.dtype() != DType::Bool, "it is not implemented for bool")?;
    let axis = position(call.one_int(1, None)?, x.rank())?;
    let is_reversed = call.flag("reverse", false)?;
    let turned = |x: Node| if is_reversed { x.flip(axis) } else { x };
    let identity = if op == Binary::Add { 0.0 } else { 1.0 };
    let mut terms = turned(x.widened());
    if call.flag("exclusive", false)? {
        terms = terms.delayed_by(axis, 1, identity);
    }
    let totals = match op {
        Binary::Add => terms.cumsum(axis),
        _ if terms.dtype().is_float() => terms.cumprod(axis),
        _ => terms.prefix_scan(axis, identity, |a, b| a.mul(b)),
    };
    one(turned(totals).cast(x.dtype()))
}

pub(super) fn log_cum_sum_exp(call: &Call) -> Result<Outputs> {
    let x = call.real(0)?;
    let axis = call.axis("axis", 0, x.rank())?;
    one(x.logcumsumexp(axis))
}

//! Products of matrices.

use std::panic::Location;
use std::rc::Rc;

use smallvec::smallvec;

use super::Outputs;
use super::checked::{self, beside, indices, one, raw, require, same_type};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::DType;
use crate::onnx::call::Call;
use crate::onnx::origin::{Origin, Scores};
use crate::onnx::value::Edge;
use crate::tensor::raw::Options;

/// `x` times the matrix `right` or its transpose. Weights are multiplied in the precision that they are kept in.
pub(super) fn product(x: &Node, right: &Edge, is_transposed: bool) -> Result<Node> {
    let depth = right.shape().get(usize::from(is_transposed)).filter(|_| right.shape().len() == 2);
    match &right.origin {
        Origin::Weights(weights) if x.dtype() == DType::F32 && x.rank() > 0 && depth == x.shape().last() => {
            Ok(weights.product(x, is_transposed))
        }
        _ => checked::matmul(x, &if is_transposed { right.node().t() } else { right.node().clone() }),
    }
}

/// The product of an attention's softmax and its values, if our own attention can take them.
fn attended(scores: &Scores, values: &Node) -> Option<Node> {
    let options =
        Options { scale: Some(scores.scale), bias: scores.bias.as_ref().map(raw), ..Options::default() };
    let keys = scores.transposed_keys.t();
    // Attention would take fewer heads of values, where a product only broadcasts.
    let broadcasts = raw(&scores.queries).broadcasts("MatMul", &raw(values), 2).is_ok();
    let fits = values.dtype() == DType::F32 && values.rank() == scores.queries.rank() && broadcasts;
    fits.then(|| raw(&scores.queries).attention(&raw(&keys), &raw(values), &options).ok())?
}

pub(super) fn matmul(call: &Call) -> Result<Outputs> {
    let (left, right) = (call.node(0)?, call.node(1)?);
    if let Origin::Attended(scores) = &call.edge(0)?.origin
        && let Some(attended) = attended(scores, right)
    {
        return one(attended);
    }
    let mut result = Edge::from(product(left, call.edge(1)?, false)?);
    if left.dtype() == DType::F32 && left.rank() > 2 && right.rank() == left.rank() {
        let scores = Scores { queries: left.clone(), transposed_keys: right.clone(), scale: 1.0, bias: None };
        result.origin = Origin::Scores(Rc::new(scores));
    }
    Ok(smallvec![result])
}

pub(super) fn gemm(call: &Call) -> Result<Outputs> {
    let a = call.node(0)?;
    call.ranked::<2>(1)?;
    let scaled = |x: Node, attribute| -> Result<Node> {
        Ok(match call.number(attribute, 1.0)? {
            1.0 => x,
            factor if x.dtype().is_float() => x.mul(factor),
            factor => x.cast(DType::F64).mul(factor).cast(x.dtype()),
        })
    };
    let left = if call.flag("transA", false)? && a.rank() > 1 { a.t() } else { a.clone() };
    let mut y = scaled(product(&left, call.edge(1)?, call.flag("transB", false)?)?.widened(), "alpha")?;
    // With a beta of 0 it is not read, so that no NaN comes of it.
    if let Some(c) = call.optional(2).filter(|_| call.number("beta", 1.0).is_ok_and(|beta| beta != 0.0)) {
        y = y.add(scaled(beside(c, &y)?, "beta")?);
    }
    one(y.cast(a.dtype()))
}

pub(super) fn einsum(call: &Call) -> Result<Outputs> {
    let nodes = call.nodes()?;
    nodes.iter().try_for_each(|node| same_type(nodes[0], node))?;
    let equation = call.text("equation")?.unwrap_or_default().replace(' ', "");
    one(checked::exact_product(&nodes, |operands| {
        let operands: Vec<&Node> = operands.iter().collect();
        crate::tensor::pattern::contract(&equation, &operands, true).map_err(crate::Error::custom)
    })?)
}

pub(super) fn grouped_matmul(call: &Call) -> Result<Outputs> {
    let (x, [rows, depth]) = call.ranked(0)?;
    let (weights, _) = call.ranked::<3>(1)?;
    let (choices, [chosen_for, chosen]) = call.ranked(2)?;
    let weights = if call.flag("transB", false)? { weights.clone() } else { weights.t() };
    let &[groups, cols, its_depth] = weights.shape() else { unreachable!("it has three axes") };
    require(rows == chosen_for && depth == its_depth, "its inputs do not fit each other")?;
    same_type(call.real(0)?, &weights)?;
    // Each row meets all matrices, and keeps the products that it has chosen.
    let all = checked::matmul(&x.widened(), &weights.widened().reshape(&[groups * cols, depth]).t())?;
    let mut all = all.reshape(&[rows, groups, cols]);
    if let Some(bias) = call.optional(3) {
        all = all.add(beside(bias, &all)?);
    }
    let index = checked::expand(&indices(choices, groups)?.unsqueeze(2), &[rows, chosen, cols])?;
    one(all.gather(1, &index, Location::caller()).cast(x.dtype()))
}

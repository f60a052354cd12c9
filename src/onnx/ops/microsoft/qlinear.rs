//! Operators on quantized values, from static quantization in the format `QOperator`. Each is computed in f32.

use smallvec::smallvec;

use super::refuse;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Binary, DType};
use crate::onnx::call::Call;
use crate::onnx::ops::checked::{self, beside, concat, one, raw, require};
use crate::onnx::ops::quantize::{Quantized, rounded};
use crate::onnx::ops::{Outputs, window};

/// The values of the input at `at`, whose scale and zero point follow it.
fn dequantized(call: &Call, at: usize) -> Result<Node> {
    let x = Quantized::of(call, at, at + 2)?.centred(DType::F32, &[])?;
    Ok(x.mul(beside(call.real(at + 1)?, &x)?))
}

/// `y` in the type of the input `like`, with the scale at `scale` and the zero point after it.
fn quantized(call: &Call, y: &Node, scale: usize, like: usize) -> Result<Outputs> {
    let zero = call.optional(scale + 1).map_or_else(|| Ok(y.number(0.0)), |zero| beside(zero, y))?;
    let element_type = Quantized::of(call, like, like)?.bytes.element_type();
    Ok(smallvec![rounded(&y.div(beside(call.real(scale)?, y)?), &zero, element_type)])
}

pub(super) fn unary(call: &Call, function: impl FnOnce(&Node) -> Result<Node>) -> Result<Outputs> {
    quantized(call, &function(&dequantized(call, 0)?)?, 3, 0)
}

pub(super) fn binary(call: &Call, op: Binary) -> Result<Outputs> {
    quantized(call, &checked::binary(op, &dequantized(call, 0)?, &dequantized(call, 3)?)?, 6, 0)
}

pub(super) fn join(call: &Call) -> Result<Outputs> {
    let pieces: Vec<Node> =
        (2..call.edges.len().max(3)).step_by(3).map(|at| dequantized(call, at)).collect::<Result<_>>()?;
    quantized(
        call,
        &concat(&pieces.iter().collect::<Vec<_>>(), call.axis("axis", 0, pieces[0].rank())?)?,
        0,
        2,
    )
}

pub(super) fn softmax(call: &Call) -> Result<Outputs> {
    unary(call, |x| {
        let axis = call.axis("axis", -1, x.rank())?;
        // Before opset 13, all axes from that one on count as one.
        let joined = if call.int("opset")?.unwrap_or(13) < 13 { x.rank() } else { axis + 1 };
        let rows = x.regroup(axis..joined, &[x.shape()[axis..joined].iter().product()]);
        Ok(raw(&rows).softmax(axis as isize, false)?.reshape(x.shape()))
    })
}

pub(super) fn global_pool(call: &Call) -> Result<Outputs> {
    refuse(call, &["channels_last"], 5)?;
    unary(call, |x| {
        require(x.rank() > 2, "its input is no image")?;
        Ok(x.mean(&x.all_axes()[2..]))
    })
}

pub(super) fn average_pool(call: &Call) -> Result<Outputs> {
    refuse(call, &["channels_last"], 5)?;
    unary(call, |x| {
        let values = x.clone().into();
        let pooled = window::average_pool(&Call { edges: smallvec![Some(&values)], ..*call })?;
        Ok(pooled[0].node().clone())
    })
}

/// Its bias is in the units of the integer product. Without a scale for the result, that is f32.
pub(super) fn gemm(call: &Call) -> Result<Outputs> {
    let (_, [rows, cols]) = call.ranked(3)?;
    let (left, right) = (Quantized::of(call, 0, 2)?.centred(DType::F32, &[])?, Quantized::of(call, 3, 5)?);
    let left = if call.flag("transA", false)? && left.rank() > 1 { left.t() } else { left };
    let right = match call.flag("transB", false)? {
        true => right.centred(DType::F32, &[rows, 1])?.t(),
        false => right.centred(DType::F32, &[cols])?,
    };
    let y = super::with_bias(call, &checked::matmul(&left, &right)?, 6)?;
    let scale = beside(call.real(1)?, &y)?.mul(call.number("alpha", 1.0)?).mul(beside(call.real(4)?, &y)?);
    if call.optional(7).is_some() { quantized(call, &y.mul(scale), 7, 0) } else { one(y.mul(scale)) }
}

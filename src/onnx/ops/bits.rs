//! Operators on the bits of integers.

use super::Outputs;
use super::checked::{joint_shape, one, require, same_type};
use crate::error::Result;
use crate::graph::{BitOp, Node};
use crate::ir::DType;
use crate::onnx::call::Call;
use crate::onnx::tensors::checked_shape;

fn integers<'a>(call: &Call<'a>) -> Result<&'a Node> {
    let x = call.node(0)?;
    require(!x.dtype().is_float() && x.dtype() != DType::Bool, "it takes integers")?;
    Ok(x)
}

pub(super) fn not(call: &Call) -> Result<Outputs> {
    one(integers(call)?.bitwise_not())
}

pub(super) fn bitwise(call: &Call, op: BitOp) -> Result<Outputs> {
    let (a, b) = (integers(call)?, call.node(1)?);
    same_type(a, b)?;
    // The graph may give the bits an axis of their own.
    checked_shape(&[&joint_shape(&[a, b], 0)?[..], &[u64::BITS as usize]].concat())?;
    one(a.bitwise(op, b))
}

pub(super) fn shift(call: &Call) -> Result<Outputs> {
    let is_left = call.choice("direction", &["LEFT", "RIGHT"])? == "LEFT";
    bitwise(call, if is_left { BitOp::ShiftLeft } else { BitOp::ShiftRight })
}

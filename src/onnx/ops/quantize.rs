//! Linear quantization, to and from bytes without a sign.

use super::Outputs;
use super::checked::{all, beside, one, require, reshape};
use super::reduce::extreme;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Dims, Reduction, Unary};
use crate::onnx::call::Call;
use crate::onnx::element::ElementType;

/// The input at `at`, which has one value for all of `x`, for each place along an axis, or for each block of those.
fn spread(call: &Call, at: usize, x: &Node) -> Result<Node> {
    let Some(given) = call.optional(at) else { return Ok(Node::constant(0.0, &[], x.dtype())) };
    if given.len() == 1 {
        return Ok(given.reshape(&[]).cast(x.dtype()));
    }
    let axis = call.axis("axis", 1, x.rank())?;
    let len = x.shape()[axis];
    if call.int("block_size")?.unwrap_or(0) == 0 {
        let shape: Dims = (axis..x.rank()).map(|other| if other == axis { len } else { 1 }).collect();
        return reshape(&given.cast(x.dtype()), &shape);
    }
    let block = call.count("block_size", None)?.min(len.max(1));
    let given = reshape(given, &x.resized(axis, len.div_ceil(block)))?;
    beside(&given.repeat(axis, block, true).narrow(axis, 0, len), x)
}

fn to_bytes(x: &Node, scale: &Node, zero: &Node) -> Node {
    x.div(scale).unary(Unary::Round).add(zero).max(0.0).min(255.0).cast(DType::U8)
}

fn output_type(call: &Call, default: DType) -> Result<DType> {
    call.int("output_dtype")?.filter(|&number| number != 0).map_or(Ok(default), ElementType::native)
}

pub(super) fn quantize(call: &Call) -> Result<Outputs> {
    let dtype = output_type(call, call.optional(2).map_or(DType::U8, Node::dtype))?;
    let named = call.edge(2).map_or(dtype.into(), |zero| zero.element_type());
    require(dtype == DType::U8, format_args!("quantizing to {named} is not implemented"))?;
    let x = call.node(0)?.cast(call.real(1)?.dtype());
    one(to_bytes(&x, &spread(call, 1, &x)?, &spread(call, 2, &x)?))
}

pub(super) fn dequantize(call: &Call) -> Result<Outputs> {
    let dtype = output_type(call, call.real(1)?.dtype())?;
    let x = call.node(0)?.cast(DType::F32);
    one(x.sub(spread(call, 2, &x)?).mul(spread(call, 1, &x)?).cast(dtype))
}

pub(super) fn quantize_dynamically(call: &Call) -> Result<Outputs> {
    let x = call.real(0)?;
    let [low, high] = [Reduction::Min, Reduction::Max].map(|op| extreme(x, &x.all_axes(), op).reshape(&[]));
    let (low, high) = (low.min(0.0), high.max(0.0));
    let span = high.sub(&low);
    let scale = span.div(255.0).except_where(&span.eq(0.0), 1.0);
    let zero = to_bytes(&low.neg(), &scale, &scale.zeros_like());
    all([to_bytes(x, &scale, &zero.cast(x.dtype())), scale, zero])
}

//! Operators on the bits of numbers.

use std::sync::Arc;

use half::{bf16, f16};
use smallvec::smallvec;

use super::Outputs;
use super::checked::{joint_shape, one, require, same_type};
use crate::backend::Array;
use crate::error::Result;
use crate::graph::{BitOp, Node};
use crate::ir::{DType, Element};
use crate::memory::try_collect;
use crate::onnx::call::Call;
use crate::onnx::element::ElementType;
use crate::onnx::tensors::checked_shape;
use crate::onnx::value::Edge;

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

/// `function` of each element, on the host. No op of the graph sees the bits of a float.
fn on_host<A: Element, B: Element>(x: &Node, function: fn(A) -> B) -> Node {
    let kernel = move |inputs: Vec<Array>| {
        let results = try_collect(inputs[0].dense::<A>()?.iter().map(|&value| function(value)))?;
        Ok(Array::from_vec(results, &inputs[0].layout().shape))
    };
    Node::host(Arc::new(kernel), &[x.cast(A::DTYPE)], x.shape(), B::DTYPE)
}

pub(super) fn reinterpret(call: &Call) -> Result<Outputs> {
    let (x, from, to) =
        (call.node(0)?, call.edge(0)?.element_type(), ElementType::of(call.int("to")?.unwrap_or(0))?);
    require(from.bits() == to.bits(), format_args!("{from} and {to} differ in their size"))?;
    for side in [from, to] {
        require(
            side.is_native() || !side.dtype().is_float(),
            format_args!("it is not implemented for {side}"),
        )?;
    }
    let bits = match x.dtype() {
        DType::F64 => on_host(x, f64::to_bits),
        DType::F32 => on_host(x, f32::to_bits),
        DType::F16 => on_host(x, |value: f16| u32::from(value.to_bits())),
        DType::BF16 => on_host(x, |value: bf16| u32::from(value.to_bits())),
        _ => x.clone(),
    };
    let y = match to.dtype() {
        DType::F64 => on_host(&bits, f64::from_bits),
        DType::F32 => on_host(&bits, f32::from_bits),
        DType::F16 => on_host(&bits, |bits: u32| f16::from_bits(bits as u16)),
        DType::BF16 => on_host(&bits, |bits: u32| bf16::from_bits(bits as u16)),
        _ => to.convert(&bits, false),
    };
    Ok(smallvec![Edge::typed(&y, to)])
}

//! Operators on the bits of integers. The graph has none of its own, so they are arithmetic.

use std::panic::Location;

use super::Outputs;
use super::checked::{joint_shape, one, require, same_type};
use crate::backend::Array;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Binary, DType};
use crate::onnx::call::Call;
use crate::onnx::tensors::checked_shape;

/// With the number of their bits, and the type without a sign that has as many.
fn operands<'a>(call: &Call<'a>, count: usize) -> Result<([&'a Node; 2], usize, DType)> {
    let (a, b) = (call.node(0)?, call.node(count - 1)?);
    require(!a.dtype().is_float() && a.dtype() != DType::Bool, "it takes integers")?;
    same_type(a, b)?;
    checked_shape(&[&joint_shape(a.shape(), b.shape())?[..], &[u64::BITS as usize]].concat())?;
    let unsigned =
        [DType::U8, DType::U32, DType::U64].into_iter().find(|dtype| dtype.size() == a.dtype().size());
    Ok(([a, b], 8 * a.dtype().size(), unsigned.expect("there is one of each size")))
}

fn powers_of_two(bits: usize, dtype: DType) -> Node {
    Node::from_array(Array::from_vec((0..bits).map(|bit| 1u64 << bit).collect(), &[bits]), None).cast(dtype)
}

fn inverted(x: &Node) -> Node {
    x.zeros_like().sub(x).sub(1.0)
}

pub(super) fn not(call: &Call) -> Result<Outputs> {
    one(inverted(operands(call, 1)?.0[0]))
}

/// `op` combines two bits, as booleans.
pub(super) fn bitwise(call: &Call, op: Binary) -> Result<Outputs> {
    let (inputs, bits, unsigned) = operands(call, 2)?;
    let powers = powers_of_two(bits, unsigned);
    let [a, b] = inputs.map(|x| x.cast(unsigned).unsqueeze(x.rank()).div(&powers).rem(2.0).ne(0.0));
    let terms = powers.only_where(&a.binary(op, &b), 0.0);
    let last = [terms.rank() - 1];
    one(terms.sum(&last).squeeze(&last).cast(inputs[0].dtype()))
}

pub(super) fn shift(call: &Call) -> Result<Outputs> {
    let ([x, by], bits, unsigned) = operands(call, 2)?;
    let by = by.cast(unsigned);
    let is_within = by.lt(bits as f64);
    let power =
        powers_of_two(bits, unsigned).gather_rows(&by.only_where(&is_within, 0.0), Location::caller());
    if call.choice("direction", &["LEFT", "RIGHT"])? == "LEFT" {
        return one(x.cast(unsigned).mul(power).only_where(&is_within, 0.0).cast(x.dtype()));
    }
    // A negative number is filled up with ones, as its inverse is with zeros.
    let flipped = |value: &Node| value.except_where(&x.lt(0.0), inverted(value));
    one(flipped(&flipped(x).cast(unsigned).div(power).only_where(&is_within, 0.0).cast(x.dtype())))
}

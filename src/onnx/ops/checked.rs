//! The checks of `tensor::raw`, with those that only a file needs: of element types, and of the limits on sizes.

use std::panic::Location;

use smallvec::smallvec;

use super::Outputs;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Binary, DType, Dims, broadcast_shapes};
use crate::onnx::call::fail;
use crate::onnx::tensors::checked_shape;
use crate::shape::{Any, Dim, Dyn, Shape};
use crate::tensor::raw::Raw;

pub(super) fn one(node: Node) -> Result<Outputs> {
    Ok(smallvec![node.into()])
}

pub(super) fn all(nodes: impl IntoIterator<Item = Node>) -> Result<Outputs> {
    Ok(nodes.into_iter().map(Into::into).collect())
}

pub(super) fn raw(node: &Node) -> Raw {
    Raw::new(node.clone(), Any::AXES)
}

pub(super) fn require(holds: bool, problem: impl std::fmt::Display) -> Result<()> {
    if holds { Ok(()) } else { fail(problem) }
}

pub(super) fn same_type(a: &Node, b: &Node) -> Result<()> {
    require(a.dtype() == b.dtype(), format_args!("its operands are {} and {}", a.dtype(), b.dtype()))
}

/// The shape that the operands broadcast to, apart from their last `skipped` axes.
pub(super) fn joint_shape(operands: &[&Node], skipped: usize) -> Result<Dims> {
    let mut shape = Dims::new();
    for (at, operand) in operands.iter().enumerate() {
        for earlier in &operands[..at] {
            raw(earlier).broadcasts("broadcast", &raw(operand), skipped)?;
        }
        let leading = &operand.shape()[..operand.rank().saturating_sub(skipped)];
        shape = broadcast_shapes(&shape, leading).expect("each pair of them broadcasts");
    }
    checked_shape(&shape)
}

pub(super) fn binary(op: Binary, a: &Node, b: &Node) -> Result<Node> {
    same_type(a, b)?;
    joint_shape(&[a, b], 0)?;
    Ok(a.binary(op, b))
}

/// `x` in the type of `like`, if it broadcasts to that one's shape.
pub(super) fn beside(x: &Node, like: &Node) -> Result<Node> {
    raw(x).expands_to("broadcast", like.shape()).map(|()| x.cast(like.dtype()))
}

pub(super) fn reshape(x: &Node, shape: &[usize]) -> Result<Node> {
    raw(x).reshape_sized(&checked_shape(shape)?, Any::AXES)
}

pub(super) fn expand(x: &Node, shape: &[usize]) -> Result<Node> {
    raw(x).expand(&checked_shape(shape)?)
}

pub(super) fn concat(pieces: &[&Node], axis: usize) -> Result<Node> {
    pieces.iter().try_for_each(|piece| same_type(pieces[0], piece))?;
    let pieces: Vec<Raw> = pieces.iter().map(|piece| raw(piece)).collect();
    let joined = Raw::cat(&pieces.iter().collect::<Vec<_>>(), axis as isize, Dyn::AXIS)?;
    checked_shape(joined.shape()).map(|_| joined)
}

/// The `product` of operands of one type. Integers go through f64, so 64-bit ones are evaluated now, and refused if that
/// would round them.
pub(super) fn exact_product(operands: &[&Node], product: impl Fn(&[Node]) -> Result<Node>) -> Result<Node> {
    const EXACT_BELOW: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let dtype = operands[0].dtype();
    let real = if dtype.is_float() { dtype } else { DType::F64 };
    let operands: Vec<Node> = operands.iter().map(|operand| operand.cast(real)).collect();
    if dtype == DType::I64 {
        let bounds = product(&operands.iter().map(Node::abs).collect::<Vec<_>>())?.array()?;
        let is_exact = bounds.dense::<f64>()?.iter().all(|&bound| bound < EXACT_BELOW);
        require(is_exact, "products of integers whose sums reach 2^53 are not implemented")?;
    }
    Ok(product(&operands)?.cast(dtype))
}

pub(super) fn matmul(a: &Node, b: &Node) -> Result<Node> {
    same_type(a, b)?;
    let mut shape = joint_shape(&[a, b], 2)?;
    shape.extend(a.shape().iter().rev().nth(1).into_iter().chain(b.shape().last()).copied());
    checked_shape(&shape)?;
    exact_product(&[a, b], |factors| raw(&factors[0]).matmul(&raw(&factors[1])))
}

/// A vector for each channel, in a shape that broadcasts along the axis 1 of `x`.
pub(super) fn by_channel(vector: &Node, x: &Node) -> Result<Node> {
    require(
        vector.rank() == 1,
        format_args!("the shape {:?} is no vector for the channels", vector.shape()),
    )?;
    raw(x).has_channels("channels", vector.len())?;
    Ok(x.per_channel(&vector.cast(x.dtype())))
}

/// Indices into `len` places, of which negative ones count from the end. One that is out of range fails at evaluation.
pub(super) fn indices(given: &Node, len: usize) -> Result<Node> {
    require(
        !given.dtype().is_float() && given.dtype() != DType::Bool,
        format_args!("its indices are {}", given.dtype()),
    )?;
    let given = given.cast(DType::I64);
    Ok(given.except_where(&given.lt(0.0), given.add(given.number(len as f64))))
}

/// The elements at a list of places along `axis`, all of which exist.
pub(super) fn pick(x: &Node, axis: usize, places: Vec<u32>) -> Node {
    let len = places.len();
    let places = Node::from_array(crate::backend::Array::from_vec(places, &[len]), None);
    x.index_select(axis, &places, Location::caller())
}

/// The positions along `axis` as i64, in a shape that broadcasts to that of `x`.
pub(super) fn places(x: &Node, axis: usize) -> Node {
    x.positions(axis).cast(DType::I64)
}

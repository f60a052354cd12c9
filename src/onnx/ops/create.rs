//! Operators that make tensors from shapes and numbers.

use std::f64::consts::TAU;

use smallvec::smallvec;

use super::Outputs;
use super::checked::{one, places, require, reshape};
use crate::backend::Array;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Scalar, count};
use crate::onnx::call::{Call, fail};
use crate::onnx::constant::Constant;
use crate::onnx::element::ElementType;
use crate::onnx::fold::Small;
use crate::onnx::tensors::checked_shape;
use crate::onnx::value::Edge;

pub(super) fn constant(call: &Call) -> Result<Outputs> {
    if let Some(tensor) = call.tensor("value")? {
        return Ok(smallvec![tensor]);
    }
    let array = match (
        call.int("value_int")?,
        call.ints("value_ints")?,
        call.float("value_float")?,
        call.floats("value_floats")?,
    ) {
        (Some(value), ..) => Array::from_vec(vec![value], &[]),
        (_, Some(values), ..) => Array::from_vec(values.to_vec(), &[values.len()]),
        (_, _, Some(value), _) => Array::from_vec(vec![value], &[]),
        (.., Some(values)) => Array::from_vec(values.to_vec(), &[values.len()]),
        _ => return fail("it has no value"),
    };
    Ok(smallvec![Constant::from(array).edge()])
}

pub(super) fn constant_of_shape(call: &Call) -> Result<Outputs> {
    let value = call.tensor("value")?.unwrap_or_else(|| Node::constant(0.0, &[], DType::F32).into());
    let filled = reshape(value.node(), &[])?.expand(&checked_shape(&call.list(0)?)?);
    Ok(smallvec![Edge::typed(&filled, value.element_type())])
}

pub(super) fn shape(call: &Call) -> Result<Outputs> {
    let shape = call.edge(0)?.shape();
    let rank = shape.len() as i64;
    let bound =
        |given: i64| if given < 0 { given.saturating_add(rank) } else { given }.clamp(0, rank) as usize;
    let end = bound(call.int("end")?.unwrap_or(rank));
    let sizes = &shape[bound(call.int("start")?.unwrap_or(0)).min(end)..end];
    Ok(smallvec![Small::sizes(sizes, &[sizes.len()]).into()])
}

pub(super) fn size(call: &Call) -> Result<Outputs> {
    Ok(smallvec![Small::sizes(&[count(call.edge(0)?.shape())], &[]).into()])
}

pub(super) fn range(call: &Call) -> Result<Outputs> {
    let dtype = call.node(0)?.dtype();
    let values = [call.edge(0)?.values()?, call.edge(1)?.values()?, call.edge(2)?.values()?];
    let (len, start, step) = match values.each_ref().map(Vec::as_slice) {
        [&[Scalar::Int(start)], &[Scalar::Int(end)], &[Scalar::Int(step)]]
            if step != 0 && dtype != DType::Bool =>
        {
            ((end - start + step - step.signum()) / step, Scalar::Int(start), Scalar::Int(step))
        }
        [&[start @ Scalar::Float(first)], &[Scalar::Float(end)], &[step @ Scalar::Float(by)]]
            if by != 0.0 =>
        {
            (((end - first) / by).ceil() as i128, start, step)
        }
        _ => return fail("it takes three numbers of one type, and a step other than 0"),
    };
    let [start, step] = [start, step].map(|value| Node::scalar(value, &[], dtype.wide()));
    one(Node::iota(&checked_shape(&[len.max(0)])?, DType::I64)
        .cast(dtype.wide())
        .mul(step)
        .add(start)
        .cast(dtype))
}

pub(super) fn eye_like(call: &Call) -> Result<Outputs> {
    let (x, _) = call.ranked::<2>(0)?;
    let element_type = call.int("dtype")?.map_or(Ok(call.edge(0)?.element_type()), ElementType::of)?;
    let is_on_diagonal = places(x, 1).sub(places(x, 0)).eq(call.int("k")?.unwrap_or(0) as f64);
    Ok(smallvec![Edge::typed(&is_on_diagonal, element_type)])
}

pub(super) fn one_hot(call: &Call) -> Result<Outputs> {
    let indices = call.node(0)?;
    let axis = call.axis("axis", -1, indices.rank() + 1)?;
    let mut shape: Vec<i64> = indices.shape().iter().map(|&size| size as i64).collect();
    shape.insert(axis, call.one_int(1, None)?);
    let shape = checked_shape(&shape)?;
    let indices =
        super::checked::indices(&indices.cast(DType::I64), shape[axis])?.unsqueeze(axis).expand(&shape);
    let values = reshape(call.node(2)?, &[2])?;
    let [off, on] = [0, 1].map(|at| values.narrow(0, at, 1).reshape(&[]));
    one(indices.eq(places(&indices, axis)).select(&on, &off))
}

/// A sum of cosines with alternating signs.
pub(super) fn window(call: &Call, weights: &[f64]) -> Result<Outputs> {
    let size = call.one_int(0, None)?;
    require(size > 0, "its size must be at least 1")?;
    let period = if call.flag("periodic", true)? { size } else { size - 1 };
    let angles = Node::iota(&checked_shape(&[size])?, DType::I64).cast(DType::F64).mul(TAU / period as f64);
    let term = |(at, weight): (i32, &f64)| angles.mul(f64::from(at)).cos().mul(weight * (-1f64).powi(at));
    let sum = (0..).zip(weights).map(term).fold(angles.zeros_like(), |sum, term| sum.add(term));
    one(sum.cast(ElementType::native(call.int("output_datatype")?.unwrap_or(1))?))
}

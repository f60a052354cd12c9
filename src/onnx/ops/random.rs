//! Operators that draw random numbers.

use smallvec::smallvec;

use super::Outputs;
use super::checked::{all, one, raw, require};
use crate::error::Result;
use crate::graph::{Key, Node};
use crate::ir::{DType, Dims, Reduction};
use crate::onnx::call::{Call, fail};
use crate::onnx::element::ElementType;
use crate::onnx::graph::Attribute;
use crate::onnx::tensors::checked_shape;
use crate::onnx::value::Edge;
use crate::tensor::Rng;
use crate::tensor::raw::{Over, Reducer};

/// Whether a model with this operator needs its stream in a checkpoint. A Dropout is mostly exported switched off.
pub(in crate::onnx) fn is_random(operator: &str) -> bool {
    operator.starts_with("Random") || matches!(operator, "Bernoulli" | "Multinomial")
}

/// New ones from the model's stream. With a seed, they are the same in each call, and differ only between a loop's trips.
fn keys<const N: usize>(call: &Call) -> Result<[Key; N]> {
    let seed = match call.attribute("seed") {
        None => return Ok(std::array::from_fn(|_| call.stream.key())),
        Some(&Attribute::Int(seed)) => seed.cast_unsigned(),
        Some(&Attribute::Float(seed)) => seed.to_bits().into(),
        Some(_) => return fail("the attribute `seed` must be a number"),
    };
    let mut rng = Rng::new(seed).skipped(call.trips * N as u64);
    Ok(std::array::from_fn(|_| rng.key()))
}

/// Those of the result: from the attributes, or else like the input.
fn shape_and_type(call: &Call) -> Result<(Dims, DType)> {
    let (shape, usual) = match call.ints("shape")? {
        Some(shape) => (checked_shape(shape)?, DType::F32),
        None => (call.node(0)?.shape().into(), call.node(0)?.dtype()),
    };
    let dtype = call.int("dtype")?.map_or(Ok(usual), ElementType::native)?;
    require(dtype.is_float(), format_args!("it is not implemented for {dtype}"))?;
    Ok((shape, dtype))
}

pub(super) fn normal(call: &Call) -> Result<Outputs> {
    let ((shape, dtype), [radius, angle]) = (shape_and_type(call)?, keys(call)?);
    let standard = radius.normal(&angle, &shape, dtype.wide());
    one(standard.mul(call.number("scale", 1.0)?).add(call.number("mean", 0.0)?).cast(dtype))
}

pub(super) fn uniform(call: &Call) -> Result<Outputs> {
    let ((shape, dtype), [key]) = (shape_and_type(call)?, keys(call)?);
    let (low, high) = (call.number("low", 0.0)?, call.number("high", 1.0)?);
    one(key.uniform(&shape, dtype).in_wide_type(|share| share.mul(high - low).add(low)))
}

pub(super) fn bernoulli(call: &Call) -> Result<Outputs> {
    let (chances, [key]) = (call.real(0)?.widened(), keys(call)?);
    let element_type = call.int("dtype")?.map_or(Ok(call.edge(0)?.element_type()), ElementType::of)?;
    Ok(smallvec![Edge::typed(&key.uniform(chances.shape(), chances.dtype()).lt(&chances), element_type)])
}

pub(super) fn multinomial(call: &Call) -> Result<Outputs> {
    let ((_, [batch, classes]), [key]) = (call.ranked(0)?, keys(call)?);
    let shape = checked_shape(&[batch, call.count("sample_size", Some(1))?, classes])?;
    let perturbed = key.perturbed(&call.real(0)?.unsqueeze(1).expand(&shape));
    let winners =
        raw(&perturbed).reduce("Multinomial", Reducer::Position(Reduction::Max), Over::Dropping(&[2]))?;
    one(winners.cast(call.int("dtype")?.map_or(Ok(DType::I32), ElementType::native)?))
}

pub(super) fn dropout(call: &Call) -> Result<Outputs> {
    let x = call.edge(0)?;
    let is_training = call.one_int(2, Some(0))? != 0;
    let rate = if is_training { call.float_input(1)?.map_or(0.5, |ratio| ratio[0]) } else { 0.0 };
    if rate == 0.0 {
        // Before opset 10, the mask has the input's type.
        let dtype = if call.opset < 10 { x.node().dtype() } else { DType::Bool };
        return Ok(smallvec![x.clone(), Node::constant(1.0, x.shape(), dtype).into()]);
    }
    require((0.0..1.0).contains(&rate), format_args!("its ratio must be from 0 to below 1, but is {rate}"))?;
    let [key] = keys(call)?;
    let is_kept = key.dropout(&Node::constant(1.0, x.shape(), DType::F32), rate).ne(0.0);
    all([call.real(0)?.in_wide_type(|x| key.dropout(x, rate)), is_kept])
}

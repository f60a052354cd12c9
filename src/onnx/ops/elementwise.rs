//! Operators that work element by element.

use std::rc::Rc;

use smallvec::smallvec;

use super::Outputs;
use super::checked::{beside, binary, joint_shape, one, require, same_type};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Binary, Composite, DType};
use crate::onnx::call::Call;
use crate::onnx::element::ElementType;
use crate::onnx::minifloat::{self, Rounding};
use crate::onnx::origin::{Origin, Scores};
use crate::onnx::value::Edge;

/// A function of floats, which is rounded once.
pub(super) fn real(call: &Call, formula: impl FnOnce(&Node) -> Node) -> Result<Outputs> {
    one(call.real(0)?.in_wide_type(formula))
}

/// A function of floats or integers.
pub(super) fn numeric(call: &Call, formula: impl FnOnce(&Node) -> Node) -> Result<Outputs> {
    let x = call.node(0)?;
    require(x.dtype() != DType::Bool, "it is not implemented for bool")?;
    one(formula(x))
}

fn numbers<'a>(call: &Call<'a>) -> Result<[&'a Node; 2]> {
    let (a, b) = (call.node(0)?, call.node(1)?);
    require(a.dtype() != DType::Bool, "it is not implemented for bool")?;
    same_type(a, b)?;
    joint_shape(&[a, b], 0).map(|_| [a, b])
}

/// It follows the scores of an attention through their scale and their bias.
pub(super) fn arithmetic(call: &Call, op: Binary) -> Result<Outputs> {
    let [a, b] = numbers(call)?;
    let mut result = Edge::from(a.binary(op, b));
    for (own, other, is_first) in
        [(call.edge(0)?, call.edge(1)?, true), (call.edge(1)?, call.edge(0)?, false)]
    {
        let Origin::Scores(scores) = &own.origin else { continue };
        let scores = Scores::clone(scores);
        let further = match (op, other.number(), &scores.bias) {
            (Binary::Mul, Some(factor), None) => Scores { scale: scores.scale * factor, ..scores },
            (Binary::Div, Some(divisor), None) if is_first => {
                Scores { scale: scores.scale / divisor, ..scores }
            }
            (Binary::Add, _, None) => Scores { bias: Some(other.node().clone()), ..scores },
            _ => continue,
        };
        if own.shape() == result.shape() && further.scale.is_finite() {
            result.origin = Origin::Scores(Rc::new(further));
        }
    }
    Ok(smallvec![result])
}

pub(super) fn compare(call: &Call, op: Binary, is_swapped: bool) -> Result<Outputs> {
    one(binary(op, call.node(is_swapped.into())?, call.node((!is_swapped).into())?)?)
}

pub(super) fn logical(call: &Call, op: Binary) -> Result<Outputs> {
    require(call.node(0)?.dtype() == DType::Bool, "it takes booleans")?;
    compare(call, op, false)
}

/// Of any number of inputs.
pub(super) fn combined(call: &Call, op: Binary) -> Result<Node> {
    let nodes = call.nodes()?;
    require(nodes[0].dtype() != DType::Bool, "it is not implemented for bool")?;
    nodes[1..].iter().try_fold(nodes[0].clone(), |result, next| binary(op, &result, next))
}

pub(super) fn power(call: &Call) -> Result<Outputs> {
    let (base, exponent) = (call.node(0)?, call.node(1)?);
    let shape = joint_shape(&[base, exponent], 0)?;
    let wide = base.cast(if base.dtype().is_float() { base.dtype().wide() } else { DType::F64 });
    let power = match call.edge(1)?.number() {
        Some(2.0) => wide.square().expand(&shape),
        Some(3.0) => wide.square().mul(&wide).expand(&shape),
        _ => wide.pow(exponent.cast(wide.dtype())),
    };
    one(power.cast(base.dtype()))
}

pub(super) fn modulo(call: &Call) -> Result<Outputs> {
    let [a, b] = numbers(call)?;
    one(if call.flag("fmod", false)? { a.rem(b) } else { a.floored_rem(b) })
}

pub(super) fn select(call: &Call) -> Result<Outputs> {
    let (condition, yes, no) = (call.node(0)?, call.node(1)?, call.node(2)?);
    require(condition.dtype() == DType::Bool, "its condition must be of booleans")?;
    same_type(yes, no)?;
    joint_shape(&[condition, yes, no], 0)?;
    let mut result = Edge::from(condition.select(yes, no));
    // PyTorch gives zeros to the rows that see no key, as our attention does.
    if let (Origin::Unattended(tested), Origin::Attended(scores)) =
        (&call.edge(0)?.origin, &call.edge(2)?.origin)
        && Rc::ptr_eq(tested, scores)
        && call.edge(1)?.number() == Some(0.0)
        && result.shape() == no.shape()
    {
        result.origin = Origin::Attended(scores.clone());
    }
    Ok(smallvec![result])
}

pub(super) fn is_nan(call: &Call) -> Result<Outputs> {
    let mut result = Edge::from(call.real(0)?.is_nan());
    if let Origin::Attended(scores) = &call.edge(0)?.origin {
        result.origin = Origin::Unattended(scores.clone());
    }
    Ok(smallvec![result])
}

pub(super) fn is_inf(call: &Call) -> Result<Outputs> {
    let x = call.real(0)?;
    let sought = |attribute, infinity| {
        Ok::<_, crate::Error>(if call.flag(attribute, true)? { infinity } else { f64::NAN })
    };
    one(x
        .eq(sought("detect_positive", f64::INFINITY)?)
        .max(x.eq(sought("detect_negative", f64::NEG_INFINITY)?)))
}

pub(super) fn cast(call: &Call) -> Result<Outputs> {
    let to = match call.edge(1) {
        Ok(like) => like.element_type(),
        Err(_) => ElementType::of(call.int("to")?.unwrap_or(0))?,
    };
    let x = call.edge(0)?;
    if x.element_type() == to {
        return Ok(smallvec![x.clone()]);
    }
    if to == DType::F32.into() {
        return one(x.as_floats());
    }
    let saturates = call.flag("saturate", true)?;
    let converted = match (to, call.choice("round_mode", &["up", "down", "nearest"])?) {
        (ElementType::F8E8M0, "down") => minifloat::power_of_two(x.node(), Rounding::Down, saturates),
        (ElementType::F8E8M0, "nearest") => minifloat::power_of_two(x.node(), Rounding::Nearest, saturates),
        _ => to.convert(x.node(), saturates),
    };
    Ok(smallvec![Edge::typed(&converted, to)])
}

/// Of two bounds that cross, the upper one wins.
pub(super) fn clip(call: &Call) -> Result<Outputs> {
    let mut x = call.node(0)?.clone();
    if let Some(low) = call.moved_float("min", 1)? {
        let low = beside(&low, &x)?;
        x = x.except_where(&x.lt(&low), &low);
    }
    if let Some(high) = call.moved_float("max", 2)? {
        let high = beside(&high, &x)?;
        x = x.except_where(&x.gt(&high), &high);
    }
    one(x)
}

pub(super) fn gelu(call: &Call, x: &Node) -> Result<Node> {
    let is_exact = call.choice("approximate", &["none", "tanh"])? == "none";
    Ok(if is_exact { x.gelu() } else { x.composite(Composite::GeluTanh) })
}

pub(super) fn swish(call: &Call, x: &Node) -> Result<Node> {
    Ok(x.mul(x.mul(call.number("alpha", 1.0)?).composite(Composite::Sigmoid)))
}

/// An activation of the first input, times the second.
pub(super) fn gated(call: &Call, activation: fn(&Call, &Node) -> Result<Node>) -> Result<Outputs> {
    let gate = call.real(0)?;
    one(binary(Binary::Mul, &activation(call, &gate.widened())?, &call.real(1)?.widened())?
        .cast(gate.dtype()))
}

pub(super) fn hard_sigmoid(x: &Node, slope: f64, offset: f64) -> Node {
    let bound = |value| Node::constant(value, &[], x.dtype());
    x.mul(slope).add(offset).clamp(&bound(0.0), &bound(1.0))
}

pub(super) fn shrink(call: &Call) -> Result<Outputs> {
    let (bias, limit) = (call.number("bias", 0.0)?, call.number("lambd", 0.5)?);
    real(call, |x| x.lt(-limit).select(&x.add(bias), &x.sub(bias).only_where(&x.gt(limit), 0.0)))
}

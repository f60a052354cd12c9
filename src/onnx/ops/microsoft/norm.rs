//! Norms with the sums that come before them.

use std::panic::Location;

use super::with_bias;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Binary, DType};
use crate::onnx::call::Call;
use crate::onnx::ops::Outputs;
use crate::onnx::ops::checked::{all, beside, binary, indices, raw, require};
use crate::onnx::origin::Origin;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Layer,
    Rms,
}

const EPSILON: f64 = 1e-12;

/// Along the last axis, with the weight at `weight`. A layer norm's bias follows that.
fn normalized(call: &Call, x: &Node, kind: Kind, weight: usize) -> Result<Node> {
    require(x.rank() > 0, "its input has no axes")?;
    let (last, eps) = ([x.rank() - 1], call.number("epsilon", EPSILON)?);
    let gain = beside(call.node(weight)?, x)?;
    match kind {
        Kind::Layer => with_bias(call, &x.standardize(&last, eps).mul(gain), weight + 1),
        Kind::Rms => Ok(x.mul(x.square().mean(&last).add(eps).sqrt().recip()).mul(gain)),
    }
}

pub(super) fn skip(call: &Call, kind: Kind) -> Result<Outputs> {
    require(!call.wants(1) && !call.wants(2), "its outputs of statistics are not implemented")?;
    let x = call.real(0)?;
    let biased = with_bias(call, &x.widened(), if kind == Kind::Layer { 4 } else { 3 })?;
    let sum = biased.add(beside(call.node(1)?, &biased)?);
    let y = normalized(call, &sum, kind, 2)?.cast(x.dtype());
    all([y.clone(), y.clone(), y, sum.cast(x.dtype())])
}

/// BERT's three embeddings and their norm. The second output counts the tokens that the mask shows.
pub(super) fn embed(call: &Call) -> Result<Outputs> {
    let (tokens, [batch, len]) = call.ranked(0)?;
    let look_up = |at: usize, ids: &Node| -> Result<Node> {
        let (table, [rows, _]) = call.ranked(at)?;
        let index = indices(ids, rows)?;
        match &call.edge(at)?.origin {
            Origin::Weights(table) => Ok(table.rows(&index, Location::caller())),
            _ => Ok(raw(table).gather_rows(&raw(&index))?.widened()),
        }
    };
    let positions = call.optional(8).cloned().unwrap_or_else(|| Node::iota(&[len], DType::I32));
    let mut sum = binary(Binary::Add, &look_up(2, tokens)?, &look_up(3, &positions)?)?;
    if let Some(segments) = call.optional(1) {
        sum = binary(Binary::Add, &sum, &look_up(4, segments)?)?;
    }
    let counts = match call.optional(7) {
        Some(mask) => {
            let is_shown = beside(mask, tokens)?.expand(&[batch, len]).eq(1.0);
            is_shown.cast(DType::I32).sum(&[1]).cast(DType::I32).reshape(&[batch])
        }
        None => Node::constant(0.0, &[batch], DType::I32),
    };
    let dtype = call.real(2)?.dtype();
    all([normalized(call, &sum, Kind::Layer, 5)?.cast(dtype), counts, sum.cast(dtype)])
}

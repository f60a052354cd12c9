//! Linear attention, whose state is a matrix for each head that is updated token by token.

use std::panic::Location;

use super::Outputs;
use super::checked::{all, raw, require};
use crate::error::Result;
use crate::graph::{Node, StepGraph};
use crate::ir::DType;
use crate::onnx::call::Call;
use crate::onnx::tensors::checked_shape;

/// An input `[batch, length, heads * width]` as `[length, batch, heads, width]`, in f32.
fn by_token(call: &Call, at: usize, heads: usize) -> Result<Node> {
    let (x, [batch, length, _]) = call.ranked(at)?;
    require([batch, length] == call.node(0)?.shape()[..2], "its inputs differ in their batch or length")?;
    Ok(raw(&x.cast(DType::F32)).split_heads(heads)?.permute(&[2, 0, 1, 3]))
}

pub(super) fn linear_attention(call: &Call) -> Result<Outputs> {
    let (query_heads, key_heads) = (call.count("q_num_heads", None)?, call.count("kv_num_heads", None)?);
    let has_value_heads = call.int("v_num_heads")?.unwrap_or(0) != 0;
    let heads = if has_value_heads { call.count("v_num_heads", None)? } else { key_heads };
    let are_grouped = match has_value_heads {
        true => query_heads == key_heads && heads.is_multiple_of(key_heads),
        false => query_heads.is_multiple_of(key_heads),
    };
    require(are_grouped, "its numbers of heads do not divide each other")?;
    let rule = call.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    let (is_gated, is_delta) = (rule.starts_with("gated"), rule.ends_with("delta"));
    require(
        is_gated == call.optional(4).is_some() && is_delta == call.optional(5).is_some(),
        format_args!("its decay and beta do not fit the rule {rule}"),
    )?;
    let (q, k, v) =
        (by_token(call, 0, query_heads)?, by_token(call, 1, key_heads)?, by_token(call, 2, heads)?);
    let &[length, batch, _, key_width] = q.shape() else { unreachable!("it has four axes") };
    let value_width = v.shape()[3];
    require(key_width > 0 && key_width == k.shape()[3], "its queries and keys differ in their width")?;
    let state_shape = checked_shape(&[batch, heads, key_width, value_width])?;
    checked_shape(&[length, batch, heads.max(query_heads), key_width, value_width])?;
    let [q, k] = [q, k].map(|x| x.repeat(2, heads / key_heads, true));
    let q = q.regroup(2..3, &[heads, query_heads / key_heads]);

    let nothing = Node::constant(0.0, &[length, 1, 1, 1], DType::F32);
    let decay = if is_gated { by_token(call, 4, heads)? } else { nothing.clone() };
    let is_shared = call.optional(5).is_some_and(|beta| beta.shape().last() == Some(&1));
    let beta = if is_delta { by_token(call, 5, if is_shared { 1 } else { heads })? } else { nothing };
    require(
        [1, key_width].contains(&decay.shape()[3]) && beta.shape()[3] == 1,
        "its decay or beta has the wrong width",
    )?;
    let dtype = call.real(0)?.dtype();
    let past = call.optional(3).cloned().unwrap_or_else(|| Node::constant(0.0, &state_shape, dtype));
    require(past.shape() == &state_shape[..], format_args!("its state must have the shape {state_shape:?}"))?;

    let step = |states: &[Node], token: &[Node]| {
        let [q, k, v, decay, beta] = token else { unreachable!("there are five sequences") };
        let (k, mut update) = (k.unsqueeze(3), v.unsqueeze(2));
        let state = if is_gated { states[0].mul(decay.exp().unsqueeze(3)) } else { states[0].clone() };
        if is_delta {
            update = update.sub(state.mul(&k).sum(&[2])).mul(beta.unsqueeze(3));
        }
        let state = state.add(k.mul(update));
        (vec![state.clone()], vec![q.matmul(&state), state])
    };
    let graph = StepGraph::of(length, &[past.cast(DType::F32)], &[q, k, v, decay, beta], step);
    let (last, stacked) = graph.repeated(Some(Location::caller()));
    let scale = Some(call.number("scale", 0.0)?).filter(|&scale| scale != 0.0);
    let y = stacked[0].mul(scale.unwrap_or((key_width as f64).sqrt().recip())).transpose(0, 1);
    let y = y.reshape(&[batch, length, heads.max(query_heads) * value_width]);
    all([y.cast(dtype), last[0].cast(past.dtype()), stacked[1].transpose(0, 1).cast(past.dtype())])
}

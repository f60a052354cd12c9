//! The attention of BERT, GPT-2 and their relatives, with masks that are numbers to add.

use super::{refuse, with_bias};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Binary, DType};
use crate::onnx::call::{Call, fail};
use crate::onnx::ops::Outputs;
use crate::onnx::ops::checked::{all, binary, concat, raw, require, reshape};
use crate::onnx::ops::linear::product;
use crate::onnx::ops::quantize::Quantized;
use crate::tensor::raw::Options;

/// The attribute `scale`, in which 0 stands for the usual one.
pub(super) fn scale(call: &Call) -> Result<Option<f64>> {
    Ok(Some(call.number("scale", 0.0)?).filter(|&scale| scale != 0.0))
}

/// What a mask adds to the scores `[batch, heads, queries, keys]`.
fn masking(call: &Call, mask: &Node, [batch, queries, keys]: [usize; 3]) -> Result<Node> {
    let key = Node::iota(&[keys], DType::I32);
    let mask = mask.cast(DType::I32);
    let bound = |start: usize| mask.narrow(0, start, batch).reshape(&[batch, 1, 1, 1]);
    let is_seen = match *mask.shape() {
        [len] if len == batch => key.lt(bound(0)),
        // The ends, and then the starts.
        [len] if len == 2 * batch => key.lt(bound(0)).min(bound(batch).le(&key)),
        [_, len] => reshape(&mask, &[batch, 1, 1, len])?.gt(0.0),
        [_, _, _] => reshape(&mask, &[batch, 1, queries, keys])?.gt(0.0),
        _ => return fail(format_args!("a mask of the shape {:?} is not implemented", mask.shape())),
    };
    let [seen, hidden] =
        [0.0, call.number("mask_filter_value", -1e4)?].map(|it| Node::constant(it, &[], DType::F32));
    Ok(is_seen.select(&seen, &hidden))
}

/// `[batch, length, heads * width]`, from operands `[batch, heads, length, width]` and the inputs at `mask` and `bias`.
fn attend(call: &Call, [q, k, v]: [&Node; 3], mask: usize, bias: Option<usize>) -> Result<Node> {
    let sizes = [q.shape()[0], q.shape()[2], k.shape()[2]];
    let mut added = bias.and_then(|at| call.optional(at)).map(|bias| bias.cast(DType::F32));
    if let Some(mask) = call.optional(mask) {
        let mask = masking(call, mask, sizes)?;
        added = Some(added.map_or(Ok(mask.clone()), |bias| binary(Binary::Add, &bias, &mask))?);
    }
    let causal = call.flag("unidirectional", false)?;
    let options =
        Options { causal, scale: scale(call)?, bias: added.as_ref().map(raw), ..Options::default() };
    let [q, k, v] = [q, k, v].map(|x| raw(&x.cast(DType::F32)));
    raw(&q.attention(&k, &v, &options)?).merge_heads()
}

/// From the queries, keys and values side by side. The past keys and values are stacked, as are the present ones.
fn of_projections(
    call: &Call,
    all_three: &Node,
    [mask, past]: [usize; 2],
    bias: Option<usize>,
) -> Result<[Node; 2]> {
    let &[_, _, total] = all_three.shape() else { return fail("its input must have 3 axes") };
    let thirds = [total as i64 / 3; 3];
    let widths = call.ints("qkv_hidden_sizes")?.unwrap_or(&thirds);
    let fit = widths.len() == 3 && widths.iter().all(|width| (1..=total as i64).contains(width));
    require(fit && widths.iter().sum::<i64>() == total as i64, "its weights do not split into three")?;
    let heads = call.count("num_heads", None)?;
    let part = |at: usize| {
        let start = widths[..at].iter().sum::<i64>() as usize;
        raw(&all_three.fixed_narrow(2, start, widths[at] as usize)).split_heads(heads)
    };
    let (q, mut k, mut v) = (part(0)?, part(1)?, part(2)?);
    if call.optional(past).is_some() {
        let (past, [2, ..]) = call.ranked::<5>(past)? else {
            return fail("its past must hold keys and values");
        };
        let half = |at: usize| past.narrow(0, at, 1).squeeze(&[0]).cast(q.dtype());
        (k, v) = (concat(&[&half(0), &k], 2)?, concat(&[&half(1), &v], 2)?);
    }
    let y = attend(call, [&q, &k, &v], mask, bias)?;
    let present = if call.wants(1) { concat(&[&k.unsqueeze(0), &v.unsqueeze(0)], 0)? } else { y.clone() };
    Ok([y, present])
}

const UNKNOWN: [&str; 2] = ["do_rotary", "past_present_share_buffer"];

pub(super) fn projected(call: &Call) -> Result<Outputs> {
    refuse(call, &UNKNOWN, 6)?;
    let x = call.real(0)?;
    let all_three = with_bias(call, &product(x, call.edge(1)?, false)?, 2)?;
    all(of_projections(call, &all_three, [3, 4], Some(5))?.map(|y| y.cast(x.dtype())))
}

pub(super) fn quantized(call: &Call) -> Result<Outputs> {
    refuse(call, &UNKNOWN, 9)?;
    let scales = [call.real(3)?, call.real(4)?];
    let all_three = Quantized::of(call, 0, 6)?.scaled_matmul(Quantized::of(call, 1, 7)?, scales)?;
    all(of_projections(call, &with_bias(call, &all_three, 2)?, [5, 8], None)?
        .map(|y| y.cast(scales[0].dtype())))
}

pub(super) fn multi_head(call: &Call) -> Result<Outputs> {
    refuse(call, &[], 8)?;
    require(!call.wants(3), "its output of scores is not implemented")?;
    let is_packed = call.node(0)?.rank() != 3 || call.optional(2).is_none();
    require(!is_packed, "queries, keys and values that are packed together are not implemented")?;
    let (heads, width) = (call.count("num_heads", None)?, call.node(0)?.shape()[2]);
    let operand = |at: usize| -> Result<Node> {
        let x = call.real(at)?;
        // Keys and values that are in heads already have their bias too.
        if x.rank() == 4 {
            return Ok(x.clone());
        }
        let (x, [_, _, own]) = call.ranked(at)?;
        let Some(bias) = call.optional(3) else { return raw(x).split_heads(heads) };
        require(bias.rank() == 1 && bias.len() >= at * width + own, "its bias is too short")?;
        raw(&x.add(bias.fixed_narrow(0, at * width, own).cast(x.dtype()))).split_heads(heads)
    };
    let with_past = |at: usize| match call.optional(at + 5) {
        Some(past) => concat(&[past, &operand(at)?], 2),
        None => operand(at),
    };
    let (q, k, v) = (operand(0)?, with_past(1)?, with_past(2)?);
    all([attend(call, [&q, &k, &v], 4, Some(5))?.cast(q.dtype()), k, v])
}

//! The attention and the rope of Llama and its relatives.

use super::attention::scale;
use super::refuse;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::DType;
use crate::onnx::call::{Call, fail};
use crate::onnx::ops::Outputs;
use crate::onnx::ops::attention::turned;
use crate::onnx::ops::checked::{all, concat, expand, indices, one, raw, require, reshape};
use crate::tensor::raw::Options;

/// Turns `x [batch, heads, length, width]` by the rows at `positions [batch, length]` of the input `cosines` and the next.
fn rotated(call: &Call, x: &Node, positions: &Node, cosines: usize, is_interleaved: bool) -> Result<Node> {
    let table = |at: usize| {
        let (table, [rows, _]) = call.ranked(at)?;
        raw(table).gather_rows(&raw(&indices(positions, rows)?))
    };
    let width = 2 * call.ranked::<2>(cosines)?.1[1];
    Ok(turned(&x.widened(), [&table(cosines)?, &table(cosines + 1)?], width, is_interleaved)?.cast(x.dtype()))
}

pub(super) fn rotary(call: &Call) -> Result<Outputs> {
    refuse(call, &["is_packed_batching"], 4)?;
    let (given, ids) = (call.real(0)?, call.node(1)?);
    let x = match *given.shape() {
        [_, _, _, _] => given.clone(),
        // Without a number of heads, the tables span one.
        [_, _, features] => match call.int("num_heads")?.unwrap_or(0) {
            0 => raw(given).split_heads((features / (2 * call.ranked::<2>(2)?.1[1]).max(1)).max(1))?,
            _ => raw(given).split_heads(call.count("num_heads", None)?)?,
        },
        _ => return fail("its input must have 3 or 4 axes"),
    };
    let len = x.shape()[2];
    // A single position is that of the first token.
    let positions = match ids.len() {
        1 => Node::iota(&[1, len], ids.dtype()).add(ids.reshape(&[])),
        _ => reshape(ids, &[x.shape()[0], len])?,
    };
    let y = rotated(call, &x, &positions, 2, call.flag("interleaved", false)?)?;
    one(if given.rank() == 4 { y } else { raw(&y).merge_heads()? })
}

/// The queries, keys and values in heads. They may lie side by side in the first input.
fn operands(call: &Call) -> Result<[Node; 3]> {
    let (heads, kv_heads) = (call.count("num_heads", None)?, call.count("kv_num_heads", None)?);
    let in_heads = |at: usize, heads: usize| raw(call.ranked::<3>(at).and(call.real(at))?).split_heads(heads);
    if call.optional(1).is_some() {
        return Ok([in_heads(0, heads)?, in_heads(1, kv_heads)?, in_heads(2, kv_heads)?]);
    }
    let packed = in_heads(0, heads + 2 * kv_heads)?;
    Ok([(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]
        .map(|(start, len)| packed.fixed_narrow(1, start, len)))
}

/// Each sequence's new keys follow its own past ones, and the rest of the present ones is zeros.
pub(super) fn attention(call: &Call) -> Result<Outputs> {
    refuse(call, &["smooth_softmax"], 11)?;
    require(!call.wants(3), "its output of scores is not implemented")?;
    let [mut q, mut k, v] = operands(call)?;
    let (batch, len) = (q.shape()[0], q.shape()[2]);
    require(
        batch > 0 && [&k, &v].iter().all(|x| x.shape()[0] == batch && x.shape()[2] == len),
        "its inputs do not fit each other",
    )?;
    let room = call.optional(3).map_or(Ok(0), |_| call.ranked::<4>(3).map(|(_, sizes)| sizes[2]))?;
    let (ends, total) = (call.list(5)?, call.one_int(6, None)?);
    require(ends.len() == batch, "it needs a length for each sequence")?;
    require(
        (len as i64..=(room + len) as i64).contains(&total),
        format_args!("{total} is no possible total length"),
    )?;
    let mut starts = Vec::new();
    for last in ends {
        // A first prompt may be padded at its end.
        let start = if total == len as i64 { 0 } else { last.saturating_add(1).saturating_sub(len as i64) };
        require((0..=total - len as i64).contains(&start), format_args!("no sequence can end at {last}"))?;
        starts.push(start as usize);
    }
    if call.flag("do_rotary", false)? {
        let firsts = call.node(5)?.cast(DType::I64).reshape(&[batch, 1]).add(1.0 - len as f64);
        let own = Node::iota(&[1, len], DType::I64);
        let positions = match call.optional(9) {
            Some(ids) => expand(ids, &[batch, len])?,
            None if total == len as i64 => own,
            None => own.add(firsts),
        };
        let is_interleaved = call.flag("rotary_interleaved", false)?;
        (q, k) = (
            rotated(call, &q, &positions, 7, is_interleaved)?,
            rotated(call, &k, &positions, 7, is_interleaved)?,
        );
    }

    let options = Options {
        causal: true,
        scale: scale(call)?,
        window: call.int("local_window_size")?.and_then(|size| size.try_into().ok()),
        soft_cap: Some(call.number("softcap", 0.0)?).filter(|&cap| cap > 0.0),
        ..Options::default()
    };
    let mut results: [Vec<Node>; 3] = Default::default();
    let mut first = 0;
    // Neighbours of one length go together, which is usually all.
    for alike in starts.chunk_by(|a, b| a == b) {
        let (start, rows) = (alike[0], |x: &Node| x.fixed_narrow(0, first, alike.len()));
        let with_past = |new: &Node, at: usize| match start {
            0 => Ok(rows(new)),
            _ => concat(
                &[
                    &rows(&expand(call.node(at)?, &new.resized(2, room))?).fixed_narrow(2, 0, start),
                    &rows(new),
                ],
                2,
            ),
        };
        let (keys, values) = (with_past(&k, 3)?, with_past(&v, 4)?);
        let bias = match call.optional(10) {
            Some(bias) => {
                let (_, [_, heads, _, width]) = call.ranked(10)?;
                require(width >= start + len, "its bias is too short")?;
                let bias = expand(bias, &[batch, heads, len, width])?;
                Some(raw(&rows(&bias).fixed_narrow(3, 0, start + len).widened()))
            }
            None => None,
        };
        let [queries, seen_keys, seen_values] = [&rows(&q), &keys, &values].map(|x| raw(&x.widened()));
        let y = queries.attention(&seen_keys, &seen_values, &Options { bias, ..options.clone() })?;
        let rest = room.max(total as usize) - start - len;
        let padded = |x: &Node| {
            if rest == 0 { x.clone() } else { x.pad(2, 0, rest, &Node::constant(0.0, &[], x.dtype())) }
        };
        for (all, own) in
            results.iter_mut().zip([raw(&y).merge_heads()?.cast(q.dtype()), padded(&keys), padded(&values)])
        {
            all.push(own);
        }
        first += alike.len();
    }
    all(results.map(|parts| Node::concat(&parts.iter().collect::<Vec<_>>(), 0)))
}

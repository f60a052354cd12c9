//! Attention and rotary embeddings.

use super::Outputs;
use super::checked::{self, all, concat, indices, one, places, raw, require, reshape, same_type};
use super::movement::padded;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Reduction, Unary};
use crate::onnx::call::{Call, fail};
use crate::tensor::raw::Options;

/// `[batch, heads, length, width]`, from that or from `[batch, length, heads * width]`.
fn by_head(call: &Call, at: usize, heads: &str) -> Result<Node> {
    let x = call.real(at)?;
    match *x.shape() {
        [_, _, _, _] => Ok(x.clone()),
        [_, _, _] => raw(x).split_heads(call.count(heads, None)?),
        _ => fail(format_args!("its input {at} must have 3 or 4 axes")),
    }
}

/// Undoes that, for a result that is to be like `x`.
fn like(y: &Node, x: &Node) -> Result<Node> {
    let y = y.cast(x.dtype());
    if x.rank() == 4 { Ok(y) } else { raw(&y).merge_heads() }
}

/// What is added to `scores`, which is minus infinity for a key that a query must not see.
fn bias(call: &Call, scores: &Node) -> Result<Option<Node>> {
    let &[batch, _, queries, keys] = scores.shape() else { unreachable!("scores have four axes") };
    let [nothing, hidden] = [0.0, f64::NEG_INFINITY].map(|value| Node::constant(value, &[], scores.dtype()));
    let mut bias = None;
    if let Some(mask) = call.optional(3) {
        let mask = if mask.dtype() == DType::Bool {
            mask.select(&nothing, &hidden)
        } else {
            mask.cast(scores.dtype())
        };
        let last = mask.rank().max(1) - 1;
        // Opset 23 broadcasts a single column, and later ones hide the keys after it.
        let columns = mask.shape().last().filter(|&&len| len != 1 || call.opset > 23);
        let missing = columns.map_or(0, |&len| keys.saturating_sub(len));
        let mask =
            if missing > 0 { padded(&mask, last, [0, missing as i64], "constant", &hidden)? } else { mask };
        bias = Some(checked::beside(&mask, scores)?);
    }
    let lengths =
        call.optional(6).map(|lengths| reshape(&lengths.cast(DType::I64), &[batch, 1, 1, 1])).transpose()?;
    let past = call.optional(4).map_or(0, |past| past.shape()[2]);
    let key = places(scores, 3);
    // How far each key lies before its query.
    let distance = match &lengths {
        Some(lengths) => places(scores, 2).add(lengths.sub(queries as f64)).sub(&key),
        None => places(scores, 2).add(past as f64).sub(&key),
    };
    let window = |attribute| {
        Ok::<_, crate::Error>(call.int(attribute)?.filter(|&size| size >= 0).map(|size| size as f64))
    };
    let conditions = [
        call.flag("is_causal", false)?.then(|| distance.gt(-1.0)),
        window("left_window_size")?.map(|size| distance.le(size)),
        window("right_window_size")?.map(|size| distance.neg().le(size)),
        lengths.map(|lengths| key.lt(lengths)),
    ];
    for is_seen in conditions.into_iter().flatten() {
        bias = Some(is_seen.select(bias.as_ref().unwrap_or(&nothing), &hidden));
    }
    Ok(bias)
}

pub(super) fn attention(call: &Call) -> Result<Outputs> {
    let q = by_head(call, 0, "q_num_heads")?;
    let with_past = |at: usize| {
        let new = by_head(call, at, "kv_num_heads")?;
        call.optional(at + 3).map_or_else(|| Ok(new.clone()), |past| concat(&[past, &new], 2))
    };
    let (keys, values) = (with_past(1)?, with_past(2)?);
    same_type(&q, &keys)?;
    let (heads, kv_heads) = (q.shape()[1], keys.shape()[1]);
    let are_grouped = kv_heads > 0 && heads.is_multiple_of(kv_heads) && values.shape()[1] == kv_heads;
    require(are_grouped, format_args!("{heads} query heads do not split among {kv_heads} key heads"))?;
    let dtype = q.dtype().wide();
    let q = q.cast(dtype);
    let [k, v] = [&keys, &values].map(|x| x.cast(dtype));

    let scale = call.number("scale", (q.shape()[3] as f64).sqrt().recip())?;
    let cap = Some(call.number("softcap", 0.0)?).filter(|&cap| cap > 0.0);
    let products = checked::matmul(&q, &k.repeat(1, heads / kv_heads, true).t())?.mul(scale);
    let bias = bias(call, &products)?;
    let options =
        Options { scale: Some(scale), soft_cap: cap, bias: bias.as_ref().map(raw), ..Options::default() };
    let y = like(&raw(&q).attention(&raw(&k), &raw(&v), &options)?, call.node(0)?)?;
    if !call.wants(3) {
        return all([y, keys, values]);
    }
    let capped = cap.map_or_else(|| products.clone(), |cap| products.div(cap).unary(Unary::Tanh).mul(cap));
    let biased = bias.map_or_else(|| capped.clone(), |bias| capped.add(bias));
    let shown = match call.int("qk_matmul_output_mode")?.unwrap_or(0) {
        0 => products,
        1 => capped,
        2 => biased,
        _ => {
            let sees_nothing = super::reduce::extreme(&biased, &[3], Reduction::Max).eq(f64::NEG_INFINITY);
            raw(&biased).softmax(3, false)?.except_where(&sees_nothing, 0.0)
        }
    };
    all([y, keys, values, shown.cast(call.node(0)?.dtype())])
}

/// `x [batch, heads, length, features]` with its first `width` features turned, by tables `[batch, length, width / 2]`.
pub(super) fn turned(
    x: &Node,
    [cosines, sines]: [&Node; 2],
    width: usize,
    is_interleaved: bool,
) -> Result<Node> {
    let features = x.shape()[3];
    require(
        width <= features && width.is_multiple_of(2),
        format_args!("it cannot turn {width} of {features} features"),
    )?;
    let members = if is_interleaved { 4 } else { 3 };
    let spread = |table: &Node| {
        require(table.rank() == 3, "it needs cosines and sines for each position of each sequence")?;
        checked::beside(&table.unsqueeze(1), &x.narrow(3, 0, width / 2)).map(|table| table.unsqueeze(members))
    };
    let (cosines, sines) = (spread(cosines)?, spread(sines)?);
    let sines = Node::concat(&[&sines.neg(), &sines], members);
    let y = x.narrow(3, 0, width).rotate_pairs(&cosines, &sines, !is_interleaved);
    Ok(Node::concat(&[&y, &x.narrow(3, width, features - width)], 3))
}

pub(super) fn rotary(call: &Call) -> Result<Outputs> {
    let x = by_head(call, 0, "num_heads")?.widened();
    let width = call.int("rotary_embedding_dim")?.filter(|&width| width != 0);
    let width = width.map_or(x.shape()[3], |width| width as usize);
    let table = |at: usize| match call.optional(3) {
        Some(ids) => {
            raw(call.ranked::<2>(at)?.0).gather_rows(&raw(&indices(ids, call.node(at)?.shape()[0])?))
        }
        None => call.node(at).cloned(),
    };
    one(like(&turned(&x, [&table(1)?, &table(2)?], width, call.flag("interleaved", false)?)?, call.node(0)?)?)
}

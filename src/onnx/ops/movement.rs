//! Operators that rearrange elements.

use super::Outputs;
use super::checked::{self, all, concat, expand, joint_shape, one, pick, raw, require};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Dims, count};
use crate::memory::try_collect;
use crate::onnx::call::{Call, as_axis, position, positions};
use crate::onnx::tensors::checked_shape;

pub(in crate::onnx) fn reshaped(call: &Call) -> Result<Dims> {
    let old = call.edge(0)?.shape();
    let asked = call.list(1)?;
    let copies_zeros = !call.flag("allowzero", false)?;
    let stated = |(axis, &size): (usize, &i64)| match size {
        -1 => 1,
        0 if copies_zeros => old.get(axis).map_or(-1, |&size| size as i64),
        size => size,
    };
    let mut shape = checked_shape(&asked.iter().enumerate().map(stated).collect::<Vec<_>>())?;
    let open: Dims = (0..asked.len()).filter(|&axis| asked[axis] == -1).collect();
    if let [axis] = open[..] {
        shape[axis] = count(old).checked_div(count(&shape)).unwrap_or(0);
    }
    require(
        open.len() < 2 && count(&shape) == count(old),
        format_args!("the shape {old:?} cannot become {asked:?}"),
    )?;
    Ok(shape)
}

pub(in crate::onnx) fn squeezed(call: &Call) -> Result<Dims> {
    let old = call.edge(0)?.shape();
    let axes = match call.moved_list("axes", 1)? {
        Some(axes) => positions(&axes, old.len())?,
        None => (0..old.len()).filter(|&axis| old[axis] == 1).collect(),
    };
    require(
        axes.iter().all(|&axis| old[axis] == 1),
        format_args!("the axes {axes:?} of {old:?} are not all of size 1"),
    )?;
    Ok((0..old.len()).filter(|axis| !axes.contains(axis)).map(|axis| old[axis]).collect())
}

pub(in crate::onnx) fn unsqueezed(call: &Call) -> Result<Dims> {
    let mut shape = Dims::from_slice(call.edge(0)?.shape());
    let axes = call.moved_list("axes", 1)?.unwrap_or_default();
    checked_shape(&vec![1; shape.len() + axes.len()])?;
    let mut axes = positions(&axes, shape.len() + axes.len())?;
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    Ok(shape)
}

pub(super) fn flatten(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let given = call.int("axis")?.unwrap_or(1);
    let (rows, cols) =
        x.shape().split_at(if given == x.rank() as i64 { x.rank() } else { position(given, x.rank())? });
    one(x.reshape(&[count(rows), count(cols)]))
}

pub(super) fn transpose(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let order: Vec<isize> = match call.ints("perm")? {
        Some(order) => order.iter().map(|&axis| as_axis(axis)).collect(),
        None => (0..x.rank() as isize).rev().collect(),
    };
    one(raw(x).permute(&order)?)
}

pub(super) fn broadcast(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let target = Node::constant(0.0, &checked_shape(&call.list(1)?)?, x.dtype());
    one(expand(x, &joint_shape(&[x, &target], 0)?)?)
}

pub(super) fn join(call: &Call) -> Result<Outputs> {
    let pieces = call.nodes()?;
    one(concat(&pieces, call.axis("axis", 0, pieces[0].rank())?)?)
}

pub(super) fn split(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let axis = call.axis("axis", 0, x.rank())?;
    let (whole, parts) = (x.shape()[axis], call.step.outputs.len().max(1));
    let even = whole.div_ceil(parts);
    let sizes = call.moved_list("split", 1)?;
    let sizes = sizes.unwrap_or_else(|| {
        (0..parts).map(|part| even.min(whole.saturating_sub(part * even)) as i64).collect()
    });
    require(sizes.len() == parts, format_args!("it has {} sizes for {parts} parts", sizes.len()))?;
    all(pieces(x, axis, &sizes)?)
}

/// `x` cut along `axis`.
pub(super) fn pieces(x: &Node, axis: usize, sizes: &[i64]) -> Result<Vec<Node>> {
    let sizes: Vec<usize> = sizes.iter().map(|&size| size.try_into().unwrap_or(usize::MAX)).collect();
    let (whole, total) = (x.shape()[axis], sizes.iter().copied().fold(0, usize::saturating_add));
    require(
        total == whole,
        format_args!("an axis of {whole} does not split into those {} parts", sizes.len()),
    )?;
    let (mut pieces, mut start) = (Vec::new(), 0);
    for len in sizes {
        pieces.push(x.narrow(axis, start, len));
        start += len;
    }
    Ok(pieces)
}

/// What a slice takes of one axis.
#[derive(Clone, Copy)]
pub(in crate::onnx) struct Range {
    pub axis: usize,
    pub start: usize,
    pub step: isize,
    pub len: usize,
}

pub(in crate::onnx) fn ranges(call: &Call) -> Result<Vec<Range>> {
    let shape = call.edge(0)?.shape();
    let (starts, ends) = (call.required_list("starts", 1)?, call.required_list("ends", 2)?);
    let axes = positions(
        &call.moved_list("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect()),
        shape.len(),
    )?;
    let steps = call.int_input(4)?.unwrap_or_else(|| vec![1; starts.len()]);
    let is_valid = [starts.len(), ends.len(), steps.len()] == [axes.len(); 3] && !steps.contains(&0);
    require(is_valid, "it needs a start, an end and a step other than 0 for each axis")?;
    let range = |at: usize| {
        let size = shape[axes[at]] as i64;
        let step = steps[at].clamp(-size.max(1), size.max(1));
        let from_start = |index: i64| if index < 0 { index.saturating_add(size) } else { index };
        let (start, end) = match step > 0 {
            true => (from_start(starts[at]).clamp(0, size), from_start(ends[at]).clamp(0, size)),
            false => (from_start(starts[at]).max(0).min(size - 1), from_start(ends[at]).clamp(-1, size - 1)),
        };
        let len = ((end - start + step - step.signum()) / step).max(0) as usize;
        Range { axis: axes[at], start: if len == 0 { 0 } else { start as usize }, step: step as isize, len }
    };
    Ok((0..axes.len()).map(range).collect())
}

pub(super) fn slice(call: &Call) -> Result<Outputs> {
    let take = |x: Node, Range { axis, start, step, len }| {
        if step == 1 { x.narrow(axis, start, len) } else { x.slice(axis, start, step, len) }
    };
    one(ranges(call)?.into_iter().fold(call.node(0)?.clone(), take))
}

pub(super) fn tile(call: &Call) -> Result<Outputs> {
    let (x, repeats) = (call.node(0)?, checked_shape(&call.list(1)?)?);
    require(repeats.len() == x.rank(), "it needs a count for each axis")?;
    checked_shape(
        &repeats.iter().zip(x.shape()).map(|(times, size)| times.saturating_mul(*size)).collect::<Dims>(),
    )?;
    one(repeats.into_iter().enumerate().fold(x.clone(), |x, (axis, times)| x.repeat(axis, times, false)))
}

/// A negative margin cuts elements off.
pub(super) fn padded(x: &Node, axis: usize, margins: [i64; 2], mode: &str, value: &Node) -> Result<Node> {
    let whole = x.shape()[axis];
    let [cut_before, cut_after] = margins.map(|margin| margin.min(0).unsigned_abs() as usize);
    // What is cut off beyond the axis comes out of the other margin.
    let excess = cut_before.saturating_add(cut_after).saturating_sub(whole);
    let [before, after] = margins.map(|margin| (margin.max(0) as usize).saturating_sub(excess));
    let size = whole.saturating_sub(cut_before).saturating_sub(cut_after);
    let x = x.narrow(axis, if size == 0 { 0 } else { cut_before }, size);
    let len = checked_shape(&x.resized(axis, size.saturating_add(before).saturating_add(after)))?[axis];
    if len == size || mode == "constant" {
        return Ok(if len == size { x } else { x.pad(axis, before, after, value) });
    }
    if mode == "edge" {
        return raw(&x).pad_edge(axis as isize, before, after);
    }
    if mode == "reflect" && before.max(after) < size {
        return raw(&x).pad_reflect(axis as isize, before, after);
    }
    // These go round the axis, perhaps more than once.
    require(
        size > 0 && size <= u32::MAX as usize,
        format_args!("an axis of {size} cannot be padded from its own elements"),
    )?;
    let size = size as i64;
    let source = |at: usize| {
        let place = at as i64 - before as i64;
        match mode {
            "wrap" => place.rem_euclid(size),
            _ => size - 1 - (place.rem_euclid((2 * size - 2).max(1)) - (size - 1)).abs(),
        }
    };
    Ok(pick(&x, axis, try_collect((0..len).map(|at| source(at) as u32))?))
}

pub(super) fn pad(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let mode = call.choice("mode", &["constant", "edge", "reflect", "wrap"])?;
    let value = call
        .moved_float("value", 2)?
        .map_or_else(|| Ok(zero(x)), |value| checked::reshape(&value.cast(x.dtype()), &[]))?;
    let axes = call.int_input(3)?.map_or_else(|| Ok(x.all_axes()), |axes| positions(&axes, x.rank()))?;
    let margins = call.required_list("pads", 1)?;
    require(margins.len() == 2 * axes.len(), "it needs two margins for each axis")?;
    let mut axes_and_margins = axes.iter().zip(margins.iter().zip(&margins[axes.len()..]));
    one(axes_and_margins.try_fold(x.clone(), |x, (&axis, (&before, &after))| {
        padded(&x, axis, [before, after], mode, &value)
    })?)
}

pub(super) fn zero(like: &Node) -> Node {
    Node::constant(0.0, &[], like.dtype())
}

pub(super) fn center_crop_pad(call: &Call) -> Result<Outputs> {
    let (x, sizes) = (call.node(0)?, checked_shape(&call.list(1)?)?);
    let axes = call.ints("axes")?.map_or_else(|| Ok(x.all_axes()), |axes| positions(axes, x.rank()))?;
    require(sizes.len() == axes.len(), "it needs a size for each axis")?;
    one(axes.iter().zip(&sizes).try_fold(x.clone(), |x, (&axis, &size)| {
        let growth = size as i64 - x.shape()[axis] as i64;
        padded(&x, axis, [growth / 2, growth - growth / 2], "constant", &zero(&x))
    })?)
}

pub(super) fn depth_to_space(call: &Call) -> Result<Outputs> {
    let (x, [batch, channels, height, width]) = call.ranked(0)?;
    let side = call.count("blocksize", None)?;
    let depth = channels / side / side;
    let (split, order) = match call.choice("mode", &["DCR", "CRD"])? {
        "DCR" => ([batch, side, side, depth, height, width], [0, 3, 4, 1, 5, 2]),
        _ => ([batch, depth, side, side, height, width], [0, 1, 4, 2, 5, 3]),
    };
    one(checked::reshape(x, &split)?.permute(&order).reshape(&[batch, depth, height * side, width * side]))
}

pub(super) fn space_to_depth(call: &Call) -> Result<Outputs> {
    let (x, [batch, channels, height, width]) = call.ranked(0)?;
    let side = call.count("blocksize", None)?;
    let (rows, cols) = (height / side, width / side);
    let order =
        if call.choice("mode", &["DCR", "CRD"])? == "DCR" { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    let blocks = checked::reshape(x, &[batch, channels, rows, side, cols, side])?;
    one(blocks.permute(&order).reshape(&[batch, channels * side * side, rows, cols]))
}

pub(super) fn triangle(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let reach = (raw(x).size("triangle", -2)? + raw(x).size("triangle", -1)?) as i64;
    one(x.triangle(!call.flag("upper", true)?, call.one_int(1, Some(0))?.clamp(-reach, reach) as isize))
}

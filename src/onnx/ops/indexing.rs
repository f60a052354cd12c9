//! Operators that read or write by indices.

use std::panic::Location;

use super::Outputs;
use super::checked::{all, indices, one, places, raw, require, reshape, same_type};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Dims, Reduction, count};
use crate::onnx::call::{Call, position};
use crate::onnx::origin::Origin;
use crate::onnx::tensors::checked_shape;

pub(super) fn gather(call: &Call) -> Result<Outputs> {
    let (x, given) = (call.node(0)?, call.edge(1)?);
    let axis = call.axis("axis", 0, x.rank())?;
    let shape = checked_shape(&[&x.shape()[..axis], given.shape(), &x.shape()[axis + 1..]].concat())?;
    if let Some(only) = given.number() {
        return one(x.narrow(axis, position(only as i64, x.shape()[axis])?, 1).reshape(&shape));
    }
    let index = indices(given.node(), x.shape()[axis])?;
    one(match &call.edge(0)?.origin {
        Origin::Weights(table) if axis == 0 && x.rank() == 2 => table.rows(&index, Location::caller()),
        _ => raw(x).index_select(axis as isize, &raw(&index.reshape(&[index.len()])))?.reshape(&shape),
    })
}

/// The part of `x` that indices of a smaller shape reach, apart from `axis`.
fn corner(x: &Node, index: &Node, axis: usize) -> Result<Node> {
    let fits =
        x.rank() == index.rank() && (0..x.rank()).all(|at| at == axis || index.shape()[at] <= x.shape()[at]);
    require(fits, format_args!("indices of the shape {:?} do not fit {:?}", index.shape(), x.shape()))?;
    Ok((0..x.rank()).filter(|&at| at != axis).fold(x.clone(), |x, at| x.narrow(at, 0, index.shape()[at])))
}

pub(super) fn gather_elements(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let axis = call.axis("axis", 0, x.rank())?;
    let index = indices(call.node(1)?, x.shape()[axis])?;
    one(raw(&corner(x, &index, axis)?).gather(axis as isize, &raw(&index))?)
}

/// The row-major position in `sizes` of these coordinates, each of which is checked.
fn flat_position(coordinates: impl IntoIterator<Item = Node>, sizes: &[usize]) -> Result<Node> {
    coordinates.into_iter().zip(sizes).try_fold(
        Node::constant(0.0, &[], DType::I64),
        |flat, (coordinate, &size)| {
            let coordinate = raw(&indices(&coordinate, size)?).to_idx(size)?.cast(DType::I64);
            Ok(flat.mul(size as f64).add(coordinate))
        },
    )
}

/// `x` as rows, and the row that each tuple along the last axis of `tuples` names. Their first `shared` axes are those of `x`.
fn rows_at(x: &Node, tuples: &Node, shared: usize) -> Result<(Node, Node)> {
    let (&width, leading) = tuples.shape().split_last().unwrap_or((&usize::MAX, &[]));
    let depth = shared.saturating_add(width);
    let fits = depth <= x.rank() && leading.get(..shared) == Some(&x.shape()[..shared]);
    require(fits, format_args!("indices of the shape {:?} do not fit {:?}", tuples.shape(), x.shape()))?;
    checked_shape(&[leading, &x.shape()[depth..]].concat())?;
    let all = Node::constant(0.0, leading, DType::I64);
    let own = (0..width).map(|at| tuples.narrow(leading.len(), at, 1).reshape(leading));
    let rows = flat_position((0..shared).map(|axis| places(&all, axis)).chain(own), x.shape())?;
    Ok((x.regroup(0..depth, &[count(&x.shape()[..depth])]), rows.expand(leading)))
}

pub(super) fn gather_nd(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let (table, rows) = rows_at(x, call.node(1)?, call.axis("batch_dims", 0, x.rank())?)?;
    one(raw(&table).gather_rows(&raw(&rows))?)
}

/// `x` with `updates` at the places `index` along its first axis, combined as the attribute `reduction` says.
fn scattered(call: &Call, x: &Node, index: &Node, updates: &Node) -> Result<Node> {
    let scatter =
        |x: &Node, updates: &Node, reduction| raw(x).scatter(0, &raw(index), &raw(updates), reduction);
    let reduction = match call.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])? {
        "add" => Reduction::Sum,
        "mul" => Reduction::Prod,
        "max" => Reduction::Max,
        "min" => Reduction::Min,
        "none" => return scatter(x, updates, None),
        _ => {
            // The old value counts as one, and a mean of integers is rounded down.
            let dtype = if x.dtype().is_float() {
                DType::F64
            } else if x.dtype() == DType::U64 {
                DType::U64
            } else {
                DType::I64
            };
            let ones = |like: &Node| Node::constant(1.0, like.shape(), dtype);
            let sums = scatter(&x.cast(dtype), &updates.cast(dtype), Some(Reduction::Sum))?;
            let counts = scatter(&ones(x), &ones(updates), Some(Reduction::Sum))?;
            let sums = if dtype.is_float() { sums } else { sums.sub(sums.floored_rem(&counts)) };
            return Ok(sums.div(counts).cast(x.dtype()));
        }
    };
    scatter(x, updates, Some(reduction))
}

pub(super) fn scatter_elements(call: &Call) -> Result<Outputs> {
    let (x, index, updates) = (call.node(0)?, call.node(1)?, call.node(2)?);
    let axis = call.axis("axis", 0, x.rank())?;
    same_type(x, updates)?;
    corner(x, index, axis)?;
    let coordinates = (0..x.rank()).map(|at| if at == axis { index.clone() } else { places(index, at) });
    let flat = |x: &Node| x.reshape(&[x.len()]);
    let targets = flat_position(coordinates, x.shape())?.expand(index.shape());
    let updates = reshape(updates, index.shape())?;
    one(scattered(call, &flat(x), &flat(&targets), &flat(&updates))?.reshape(x.shape()))
}

pub(super) fn scatter_nd(call: &Call) -> Result<Outputs> {
    let (x, updates) = (call.node(0)?, call.node(2)?);
    same_type(x, updates)?;
    let (table, rows) = rows_at(x, call.node(1)?, 0)?;
    let width = count(&table.shape()[1..]);
    let rows = rows.reshape(&[rows.len(), 1]).expand(&[rows.len(), width]);
    let table = table.reshape(&[table.shape()[0], width]);
    one(scattered(call, &table, &rows, &reshape(updates, rows.shape())?)?.reshape(x.shape()))
}

/// A vector with one value for each item along `axis`, in a shape that broadcasts to that of `x`.
fn along(vector: &Node, x: &Node, axis: usize) -> Result<Node> {
    let shape: Dims = (0..x.rank()).map(|at| if at == axis { x.shape()[at] } else { 1 }).collect();
    reshape(&vector.cast(DType::I64), &shape)
}

pub(super) fn tensor_scatter(call: &Call) -> Result<Outputs> {
    let (cache, update) = (call.node(0)?, call.node(1)?);
    let axis = call.axis("axis", -2, cache.rank())?;
    same_type(cache, update)?;
    require(update.rank() == cache.rank(), "the update must have the axes of the cache")?;
    let mut index = places(update, axis);
    if let Some(starts) = call.optional(2) {
        index = index.add(along(starts, update, 0)?);
    }
    if call.choice("mode", &["linear", "circular"])? == "circular" {
        index = index.floored_rem(&index.number(cache.shape()[axis] as f64));
    }
    one(raw(cache).scatter(axis as isize, &raw(&index.expand(update.shape())), &raw(update), None)?)
}

/// The first so many steps of each sequence, in reverse.
pub(super) fn reversed(x: &Node, lengths: &Node, time: usize, batch: usize) -> Result<Node> {
    let (steps, lengths) = (places(x, time), along(lengths, x, batch)?);
    let index = lengths.sub(&steps).sub(1.0).only_where(&steps.lt(&lengths), &steps);
    raw(x).gather(time as isize, &raw(&index.expand(x.shape())))
}

pub(super) fn reverse_sequence(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    one(reversed(
        x,
        call.node(1)?,
        call.axis("time_axis", 0, x.rank())?,
        call.axis("batch_axis", 1, x.rank())?,
    )?)
}

pub(super) fn nonzero(call: &Call) -> Result<Outputs> {
    one(raw(&call.node(0)?.ne(0.0)).nonzero()?.t().cast(DType::I64))
}

pub(super) fn compress(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let (x, axis) = match call.int("axis")? {
        Some(axis) => (x.clone(), position(axis, x.rank())?),
        None => (x.reshape(&[x.len()]), 0),
    };
    let chosen = raw(&call.ranked::<1>(1)?.0.ne(0.0)).nonzero()?;
    one(raw(&x).index_select(axis as isize, &raw(&chosen.reshape(&[chosen.len()])))?)
}

pub(super) fn top_k(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let count = checked_shape(&[call.one_int(1, call.int("k")?)?])?[0];
    let axis = call.axis("axis", -1, x.rank())? as isize;
    let [values, places] = raw(x).sorted("TopK", axis, call.flag("largest", true)?, Some(count))?;
    all([values, places.cast(DType::I64)])
}

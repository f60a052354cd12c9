//! Sequences of tensors, and optional values.

use std::rc::Rc;

use super::checked::{concat, require};
use super::control::given;
use super::movement::pieces;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::DType;
use crate::onnx::call::{Call, fail, position};
use crate::onnx::fold::Small;
use crate::onnx::item::{Item, MAX_SEQUENCE};
use crate::onnx::value::Edge;

type Items = [Option<Item>];

/// The first input.
pub(super) fn sequence(items: &Items) -> Result<&[Rc<Edge>]> {
    match items.first() {
        Some(Some(Item::Sequence(edges))) => Ok(edges),
        _ => fail("its first input must be a sequence"),
    }
}

/// The first input, unless that is left out or absent.
pub(super) fn present(items: &Items) -> Option<Item> {
    items.first()?.clone().filter(|item| !matches!(item, Item::Absent))
}

pub(super) fn has_element(items: &Items) -> Item {
    let truth = Small::sizes(&[present(items).is_some().into()], &[]);
    Edge::from(Small { dtype: DType::Bool, ..truth }).into()
}

pub(super) fn construct(items: &Items) -> Result<Item> {
    let edges = given(items, 0)?.iter().map(|item| item.tensor().cloned()).collect::<Result<Vec<_>>>()?;
    Item::sequence_of(edges.into_iter().map(Rc::new))
}

pub(super) fn length(items: &Items) -> Result<Item> {
    Ok(Edge::from(Small::sizes(&[sequence(items)?.len()], &[])).into())
}

pub(super) fn at(call: &Call, items: &Items) -> Result<Item> {
    let edges = sequence(items)?;
    Ok(Edge::clone(&edges[position(call.one_int(1, None)?, edges.len())?]).into())
}

pub(super) fn insert(call: &Call, items: &Items) -> Result<Item> {
    let mut edges = sequence(items)?.to_vec();
    let place = match call.one_int(2, Some(edges.len() as i64))? {
        end if end == edges.len() as i64 => edges.len(),
        place => position(place, edges.len())?,
    };
    edges.insert(place, Rc::new(call.edge(1)?.clone()));
    Item::sequence_of(edges.into_iter())
}

pub(super) fn erase(call: &Call, items: &Items) -> Result<Item> {
    let mut edges = sequence(items)?.to_vec();
    edges.remove(position(call.one_int(1, Some(-1))?, edges.len())?);
    Item::sequence_of(edges.into_iter())
}

pub(super) fn split(call: &Call) -> Result<Item> {
    let x = call.node(0)?;
    let axis = call.axis("axis", 0, x.rank())?;
    let whole = x.shape()[axis];
    let sizes: Vec<i64> = if call.edge(1).is_ok_and(|sizes| !sizes.shape().is_empty()) {
        call.list(1)?
    } else {
        let size = usize::try_from(call.one_int(1, Some(1))?).unwrap_or(0);
        require(size > 0, "the size of its pieces must be at least 1")?;
        let count = whole.div_ceil(size);
        require(
            count <= MAX_SEQUENCE,
            format_args!("it makes {count} tensors, and the limit is {MAX_SEQUENCE}"),
        )?;
        (0..count).map(|piece| size.min(whole - piece * size) as i64).collect()
    };
    let keeps_axis = call.edge(1).is_ok() || call.flag("keepdims", true)?;
    let element_type = call.edge(0)?.element_type();
    let edge =
        |piece: Node| Edge::typed(&if keeps_axis { piece } else { piece.squeeze(&[axis]) }, element_type);
    Item::sequence_of(pieces(x, axis, &sizes)?.into_iter().map(edge).map(Rc::new))
}

pub(super) fn join(call: &Call, items: &Items) -> Result<Item> {
    let edges = sequence(items)?;
    let Some(first) = edges.first() else { return fail("its sequence is empty") };
    let (rank, is_stacked) = (first.shape().len(), call.flag("new_axis", false)?);
    require(
        edges.iter().all(|edge| edge.shape().len() == rank),
        "its tensors differ in their number of axes",
    )?;
    let axis = call.axis("axis", 0, rank + usize::from(is_stacked))?;
    let piece = |edge: &Rc<Edge>| if is_stacked { edge.node().unsqueeze(axis) } else { edge.node().clone() };
    let pieces: Vec<Node> = edges.iter().map(piece).collect();
    Ok(Edge::typed(&concat(&pieces.iter().collect::<Vec<_>>(), axis)?, first.element_type()).into())
}

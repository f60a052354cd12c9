//! Ops that take positions from a tensor, or find them.

use std::panic::Location;

use super::{Raw, fail};
use crate::backend::Array;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Dims, Reduction, Site, count};
use crate::memory::try_zeros;

fn add_rows(base: &Node, index: &Node, rows: &Node, site: Site) -> Node {
    base.checked_total(site, |base| base.scatter_rows(index, &rows.cast(base.dtype()), true, site))
}

impl Raw {
    #[track_caller]
    pub(crate) fn gather_rows(&self, index: &Self) -> Result<Node> {
        self.axis("gather_rows", 0)?;
        Ok(self.node.gather_rows(&index.node, Location::caller()))
    }

    #[track_caller]
    pub(crate) fn scatter_rows(
        &self,
        op: &'static str,
        index: &Self,
        rows: &Self,
        reduce: Option<Reduction>,
    ) -> Result<Node> {
        self.axis(op, 0)?;
        let row = &self.node.shape()[1..];
        let shape = [index.node.shape(), row].concat();
        rows.expands_to(op, &shape)?;
        let rows = rows.node.expand(&shape);
        match reduce {
            None => return Ok(self.node.scatter_rows(&index.node, &rows, false, Location::caller())),
            Some(Reduction::Sum) => return Ok(add_rows(&self.node, &index.node, &rows, Location::caller())),
            Some(_) => {}
        }
        let listed = [index.node.len(), count(row)];
        let table = self.node.reshape(&[self.node.shape()[0], count(row)]);
        let index = index.node.reshape(&[listed[0], 1]).expand(&listed);
        Ok(table
            .scatter(0, &index, &rows.reshape(&listed), reduce, Location::caller())
            .reshape(self.node.shape()))
    }

    #[track_caller]
    pub(crate) fn gather(&self, axis: isize, index: &Self) -> Result<Node> {
        let axis = self.axis("gather", axis)?;
        self.matches_apart_from("gather", index, axis)?;
        Ok(self.node.gather(axis, &index.node, Location::caller()))
    }

    #[track_caller]
    pub(crate) fn scatter(
        &self,
        axis: isize,
        index: &Self,
        values: &Self,
        reduce: Option<Reduction>,
    ) -> Result<Node> {
        let axis = self.axis("scatter", axis)?;
        self.matches_apart_from("scatter", index, axis)?;
        values.expands_to("scatter", index.node.shape())?;
        let values = values.node.expand(index.node.shape());
        let site = Location::caller();
        let scatter = |base: &Node| base.scatter(axis, &index.node, &values.cast(base.dtype()), reduce, site);
        Ok(if reduce == Some(Reduction::Sum) {
            self.node.checked_total(site, scatter)
        } else {
            scatter(&self.node)
        })
    }

    /// The length of this list of indices.
    fn listed(&self, op: &'static str) -> Result<usize> {
        let &[len] = self.node.shape() else {
            return fail(op, format_args!("the index must have one axis, but has the shape {self}"));
        };
        Ok(len)
    }

    #[track_caller]
    pub(crate) fn index_select(&self, axis: isize, index: &Self) -> Result<Node> {
        index.listed("index_select")?;
        Ok(self.node.index_select(self.axis("index_select", axis)?, &index.node, Location::caller()))
    }

    #[track_caller]
    pub(crate) fn index_add(&self, axis: isize, index: &Self, values: &Self) -> Result<Node> {
        const OP: &str = "index_add";
        let axis = self.axis(OP, axis)?;
        let shape = self.node.resized(axis, index.listed(OP)?);
        values.expands_to(OP, &shape)?;
        let rows = values.node.expand(&shape).transpose(0, axis);
        Ok(add_rows(&self.node.transpose(0, axis), &index.node, &rows, Location::caller()).transpose(0, axis))
    }

    /// These indices as u32. Evaluating them is an error unless all are below `bound`.
    #[track_caller]
    pub(crate) fn to_idx(&self, bound: usize) -> Result<Node> {
        self.positions_fit("to_idx", bound)?;
        Ok(self.node.checked_below(bound, Location::caller()))
    }

    /// A new last axis, as booleans.
    #[track_caller]
    pub(crate) fn one_hot(&self, classes: usize) -> Node {
        let column = self.node.checked_below(classes, Location::caller()).unsqueeze(self.node.rank());
        Node::iota(&[classes], column.dtype()).eq(column)
    }

    /// It evaluates the tensor, since the result's size depends on the values.
    pub(crate) fn nonzero(&self) -> Result<Node> {
        let shape = self.node.shape();
        shape.iter().try_for_each(|&size| self.positions_fit("nonzero", size))?;
        let is_set = self.node.cast(DType::Bool).array()?;
        let is_set = is_set.dense::<bool>()?;
        let found = is_set.iter().filter(|&&is_set| is_set).count();
        let mut rows = try_zeros::<u32>(found.saturating_mul(shape.len()))?;
        let strides: Dims = (1..=shape.len()).map(|later| count(&shape[later..])).collect();
        let positions = (0..is_set.len()).filter(|&at| is_set[at]);
        let coordinates =
            positions.flat_map(|at| strides.iter().zip(shape).map(move |(stride, size)| at / stride % size));
        rows.iter_mut().zip(coordinates).for_each(|(place, coordinate)| *place = coordinate as u32);
        let rows = Array::from_vec(rows, &[found, shape.len()]);
        let device = self.node.device();
        Ok(Node::from_array(device.unwrap_or_default().hold(rows)?, device))
    }
}

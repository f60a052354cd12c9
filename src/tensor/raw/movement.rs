//! Views, joining and splitting.

use super::{Raw, fail, position};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Dims, count};
use crate::shape::check;
use crate::shape::describe::{Axes, Axis, Part};

impl Raw {
    /// Takes each size of `to` from this tensor's axes. One that does not follow gets what is left.
    #[track_caller]
    pub(crate) fn reshape(&self, to: &Axes) -> Result<Node> {
        let known: Vec<Option<usize>> = (0..to.listed().0)
            .rev()
            .map(|later| to.before(later).resolve(self.axes, self.node.shape()))
            .collect();
        let rest = self.node.len().checked_div(count(&known.iter().flatten().copied().collect::<Dims>()));
        let sizes: Option<Dims> = known.iter().map(|size| size.or(rest)).collect();
        match sizes.filter(|sizes| count(sizes) == self.node.len()) {
            Some(sizes) => Self::fitted("reshape", self.reshape_sized(&sizes, to)?, to),
            None => fail(
                "reshape",
                format_args!("cannot reshape {self}, of {} elements, into {to}", self.node.len()),
            ),
        }
    }

    #[track_caller]
    pub(crate) fn reshape_sized(&self, sizes: &[usize], to: &Axes) -> Result<Node> {
        if count(sizes) != self.node.len() {
            return fail(
                "reshape",
                format_args!(
                    "cannot reshape {self} into {sizes:?}: {} elements are not {}",
                    self.node.len(),
                    count(sizes)
                ),
            );
        }
        // A named dim stays in its place if as many elements follow it as before.
        let following = |axes: &Axes, sizes: &[usize], name: &Axis| {
            let mut places = (0..sizes.len()).filter(|&later| axes.before(later).is(name));
            places
                .next()
                .filter(|_| places.next().is_none())
                .map(|later| count(&sizes[sizes.len() - later..]))
        };
        for (name, _) in
            self.backwards().filter(|&(axis, size)| axis.size.is_none() && size > 1 && self.node.len() > 0)
        {
            if let (Some(before), Some(after)) =
                (following(self.axes, self.node.shape(), name), following(to, sizes, name))
            {
                self.require(
                    "reshape",
                    check::unless(
                        before == after,
                        check::REORDERS,
                        &[Part::Shape(self.axes), Part::Shape(to)],
                    ),
                )?;
            }
        }
        Ok(self.node.reshape(sizes))
    }

    #[track_caller]
    pub(crate) fn flatten(&self, from: isize, expected: &Axis) -> Result<Node> {
        let from = self.axis("flatten", from)?;
        let features = count(&self.node.shape()[from..]);
        self.require("flatten", check::flatten(Some(features), expected.size))?;
        Ok(self.node.regroup(from..self.node.rank(), &[features]))
    }

    /// `axes` are this tensor's with `name` in the place of `axis`.
    pub(crate) fn renamed(&self, axis: isize, name: &Axis, axes: &Axes) -> Result<Node> {
        let size = Some(self.size("rename", axis)?);
        self.require("rename", check::equal(size, name.size, "the axis has size #, not #"))?;
        Self::fitted("rename", self.node.clone(), axes)
    }

    #[track_caller]
    pub(crate) fn permute(&self, order: &[isize]) -> Result<Node> {
        if order.len() != self.node.rank() {
            return fail("permute", format_args!("{order:?} does not list every axis of the shape {self}"));
        }
        Ok(self.node.permute(&self.axes_of("permute", order)?))
    }

    pub(crate) fn transpose(&self, a: isize, b: isize) -> Result<Node> {
        Ok(self.node.transpose(self.axis("transpose", a)?, self.axis("transpose", b)?))
    }

    pub(crate) fn at(&self, axis: isize, index: usize) -> Result<Node> {
        Ok(self.slice("at", axis, index, 1, 1)?.squeeze(&[self.axis("at", axis)?]))
    }

    #[track_caller]
    pub(crate) fn squeeze(&self, axis: isize) -> Result<Node> {
        self.require(
            "squeeze",
            check::equal(Some(self.size("squeeze", axis)?), Some(1), "the axis has size #, not #"),
        )?;
        Ok(self.node.squeeze(&[self.axis("squeeze", axis)?]))
    }

    /// Where a new axis goes.
    #[track_caller]
    fn gap(&self, op: &'static str, axis: isize) -> Result<usize> {
        let Some(at) = position(axis, self.node.rank() + 1) else {
            return fail(op, format_args!("cannot insert an axis at {axis} in the shape {self}"));
        };
        Ok(at)
    }

    #[track_caller]
    pub(crate) fn unsqueeze(&self, axis: isize) -> Result<Node> {
        Ok(self.node.unsqueeze(self.gap("unsqueeze", axis)?))
    }

    #[track_caller]
    pub(crate) fn expand(&self, sizes: &[usize]) -> Result<Node> {
        self.expands_to("expand", sizes)?;
        Ok(self.node.expand(sizes))
    }

    #[track_caller]
    pub(crate) fn slice(
        &self,
        op: &'static str,
        axis: isize,
        start: usize,
        step: usize,
        len: usize,
    ) -> Result<Node> {
        let end = if len == 0 {
            start
        } else {
            (len - 1).saturating_mul(step).saturating_add(start).saturating_add(1)
        };
        self.require(op, check::slice(start, end, step, Some(self.size(op, axis)?)))?;
        Ok(self.node.slice(self.axis(op, axis)?, start, step as isize, len))
    }

    #[track_caller]
    pub(crate) fn split(&self, axis: isize, first: usize, second: usize) -> Result<[Node; 2]> {
        self.require("split", check::split(Some(self.size("split", axis)?), Some(first), Some(second)))?;
        Ok([self.slice("split", axis, 0, 1, first)?, self.slice("split", axis, first, 1, second)?])
    }

    /// The position of the axis, and the size of each chunk.
    #[track_caller]
    pub(crate) fn chunks(&self, axis: isize, chunks: usize) -> Result<(usize, usize)> {
        let size = self.size("chunk", axis)?;
        self.require("chunk", check::chunk(Some(size), chunks))?;
        Ok((self.axis("chunk", axis)?, size / chunks))
    }

    #[track_caller]
    pub(crate) fn cat(pieces: &[&Self], axis: isize, expected: &Axis) -> Result<Node> {
        let Some(first) = pieces.first() else { return fail("cat", "there are no tensors to join") };
        let axis = first.axis("cat", axis)?;
        for piece in pieces {
            first.matches_apart_from("cat", piece, axis)?;
        }
        let joined = Node::concat(&pieces.iter().map(|piece| &piece.node).collect::<Vec<_>>(), axis);
        first.require(
            "cat",
            check::equal(
                Some(joined.shape()[axis]),
                expected.size,
                "the joined axis has size #, but # is expected",
            ),
        )?;
        Ok(joined)
    }

    #[track_caller]
    pub(crate) fn stack(pieces: &[&Self], axis: isize, expected: &Axis) -> Result<Node> {
        let Some(first) = pieces.first() else { return fail("stack", "there are no tensors to stack") };
        if let Some(other) = pieces.iter().find(|piece| piece.node.shape() != first.node.shape()) {
            return first.mismatch("stack", other, "they must be equal");
        }
        first.require(
            "stack",
            check::equal(Some(pieces.len()), expected.size, "there are # tensors, but # are expected"),
        )?;
        let axis = first.gap("stack", axis)?;
        let layers: Vec<Node> = pieces.iter().map(|piece| piece.node.unsqueeze(axis)).collect();
        Ok(Node::concat(&layers.iter().collect::<Vec<_>>(), axis))
    }

    #[track_caller]
    pub(crate) fn roll(&self, axis: isize, shift: isize) -> Result<Node> {
        let size = self.size("roll", axis)?;
        let axis = self.axis("roll", axis)?;
        let moved = (shift as i128).checked_rem_euclid(size as i128).unwrap_or(0) as usize;
        if moved == 0 {
            return Ok(self.node.clone());
        }
        let stay = size - moved;
        Ok(Node::concat(&[&self.node.narrow(axis, stay, moved), &self.node.narrow(axis, 0, stay)], axis))
    }

    #[track_caller]
    pub(crate) fn pad_reflect(&self, axis: isize, before: usize, after: usize) -> Result<Node> {
        const OP: &str = "pad_reflect";
        let size = self.size(OP, axis)?;
        let axis = self.axis(OP, axis)?;
        self.require(OP, check::reflect(Some(size), before, after))?;
        let first = self.node.slice(axis, before, -1, before);
        let last = self.node.slice(axis, size.saturating_sub(2), -1, after);
        Ok(Node::concat(&[&first, &self.node, &last], axis))
    }

    #[track_caller]
    pub(crate) fn pad_edge(&self, axis: isize, before: usize, after: usize) -> Result<Node> {
        const OP: &str = "pad_edge";
        let size = self.size(OP, axis)?;
        let axis = self.axis(OP, axis)?;
        self.require(OP, check::not_empty(OP, Some(size)))?;
        let copies =
            |at: usize, count: usize| self.node.narrow(axis, at, 1).expand(&self.node.resized(axis, count));
        Ok(Node::concat(&[&copies(0, before), &self.node, &copies(size - 1, after)], axis))
    }

    #[track_caller]
    pub(crate) fn split_heads(&self, heads: usize) -> Result<Node> {
        let length = self.axis("split_heads", -2)?;
        let width = self.size("split_heads", -1)?;
        self.require("split_heads", check::heads(Some(width), Some(heads)))?;
        Ok(self.node.regroup(length + 1..length + 2, &[heads, width / heads]).transpose(length, length + 1))
    }

    #[track_caller]
    pub(crate) fn merge_heads(&self) -> Result<Node> {
        let heads = self.axis("merge_heads", -3)?;
        let width = self.node.shape()[heads] * self.node.shape()[heads + 2];
        Ok(self.node.transpose(heads, heads + 1).regroup(heads + 1..heads + 3, &[width]))
    }
}

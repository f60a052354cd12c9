//! The run-time shape checks of the ops on tensors, in functions that are not generic and so are compiled once.
//!
//! They take axes and windows as values, and return a shape error as an error that names the op and the shapes.

mod attention;
mod augment;
mod fourier;
mod indexing;
#[cfg(feature = "linalg")]
mod linalg;
mod linear;
mod movement;
mod reduce;
mod window;

use std::fmt;

pub(crate) use attention::{Documents, Heads, Options};
#[cfg(feature = "linalg")]
pub(crate) use linalg::System;
pub(crate) use reduce::{Over, Reducer};
pub(crate) use window::settings;

use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::{BitOp, Node};
use crate::ir::{Binary, Dims};
use crate::shape::check::Verdict;
use crate::shape::describe::{Axes, Axis};
use crate::shape::equivalence::are_one_axis;

/// A node, with what its type says of each axis.
#[derive(Clone)]
pub struct Raw {
    pub(crate) node: Node,
    axes: &'static Axes,
}

crate::opaque::debug_as_name!([] Raw);

pub(crate) fn fail<T>(op: &'static str, problem: impl fmt::Display) -> Result<T> {
    Err(Error::shape(op, problem.to_string()))
}

/// Runs at run time a check that the build could not decide.
pub(crate) fn require(op: &'static str, verdict: Verdict) -> Result<()> {
    verdict.map_or(Ok(()), |message| fail(op, message.as_str()))
}

pub(crate) fn require_share(op: &'static str, name: &str, value: f64) -> Result<()> {
    if !(0.0..=1.0).contains(&value) {
        return fail(op, format_args!("{name} must be between 0 and 1, but is {value}"));
    }
    Ok(())
}

/// The position of `axis` among `rank`, which may count from the end.
pub(crate) fn position(axis: isize, rank: usize) -> Option<usize> {
    rank.checked_add_signed(axis).filter(|_| axis < 0).or(usize::try_from(axis).ok()).filter(|&at| at < rank)
}

/// The same values on `device`.
pub(crate) fn to_device(node: &Node, device: Device) -> Result<Node> {
    if node.device() == Some(device) {
        return Ok(node.clone());
    }
    const OP: &str = "`to_device`";
    node.scopes().refuse_to_cut(OP)?;
    Ok(Node::cut_from(node.scopes(), OP, device.hold(node.resident()?)?, Some(device)))
}

impl Raw {
    pub(crate) fn new(node: Node, axes: &'static Axes) -> Self {
        debug_assert!(
            axes.rank().is_none_or(|rank| rank == node.rank())
                && axes
                    .backwards()
                    .zip(node.shape().iter().rev())
                    .all(|(axis, &size)| axis.size.is_none_or(|fixed| fixed == size)),
            "an op of type {axes} has the sizes {:?}",
            node.shape()
        );
        Self { node, axes }
    }

    pub(crate) fn with_node(&self, node: Node) -> Self {
        Self::new(node, self.axes)
    }

    /// What the type says of each axis, and its size, from the last.
    fn backwards(&self) -> impl Iterator<Item = (&'static Axis, usize)> + Clone {
        self.axes.backwards().zip(self.node.shape().iter().rev().copied())
    }

    /// What the type says of each axis, from the last.
    pub(crate) fn axes(&self) -> Vec<&'static Axis> {
        self.axes.backwards().take(self.node.rank()).collect()
    }

    /// Whether a tensor of the same type may have another size on its first axis alone.
    pub(crate) fn can_vary_in_rows(&self) -> bool {
        let other = |&rows: &usize| self.node.resized(0, rows + 1);
        self.node.shape().first().is_some_and(|rows| self.axes.admit(&other(rows)).is_ok())
    }

    /// Fails, with this tensor's shape, if the check does.
    pub(crate) fn require(&self, op: &'static str, verdict: Verdict) -> Result<()> {
        if let Some(message) = verdict {
            return fail(op, format_args!("{}; the shape is {self}", message.as_str()));
        }
        Ok(())
    }

    pub(crate) fn axis(&self, op: &'static str, axis: isize) -> Result<usize> {
        let Some(at) = position(axis, self.node.rank()) else {
            return fail(op, format_args!("axis {axis} is out of range for the shape {self}"));
        };
        Ok(at)
    }

    pub(crate) fn size(&self, op: &'static str, axis: isize) -> Result<usize> {
        Ok(self.node.shape()[self.axis(op, axis)?])
    }

    pub(crate) fn mismatch<T>(&self, op: &'static str, other: &Self, why: impl fmt::Display) -> Result<T> {
        fail(op, format_args!("the shapes {self} and {other} do not fit: {why}"))
    }

    /// Fails unless the two give each run-time dim that they share one size.
    fn agree(&self, op: &'static str, other: &Self) -> Result<()> {
        for (axis, size) in self.backwards().filter(|(axis, _)| axis.size.is_none()) {
            if let Some((_, found)) =
                other.backwards().find(|&(theirs, found)| found != size && theirs.is(axis))
            {
                return self.mismatch(
                    op,
                    other,
                    format_args!("{axis} is {size} in one and {found} in the other"),
                );
            }
        }
        Ok(())
    }

    /// Fails if a named dim lies along another of `axes`, which start from the last, whatever their sizes. It stands in
    /// for the type checker where a value has outlived its type.
    ///
    /// A name may lie along a constant, as `Batch` may along a 1, unless the other side has that name elsewhere.
    pub(crate) fn lines_up(&self, op: &'static str, axes: &[&'static Axis]) -> Result<()> {
        let own = self.axes();
        let strays = |name: &Axis, along: &Axis, others: &[&Axis]| {
            let is_elsewhere = along.size.is_some() && others.iter().any(|other| other.is(name));
            name.is_named() && !along.stretches() && (along.is_named() || is_elsewhere)
        };
        for (axis, other) in own.iter().zip(axes) {
            if (strays(axis, other, axes) || strays(other, axis, &own))
                && !axis.is(other)
                && !are_one_axis(axis, other)
            {
                let names: Vec<String> = axes.iter().rev().map(ToString::to_string).collect();
                let problem = format_args!("{axis} lies along {other}");
                return fail(
                    op,
                    format_args!("the shape {self} does not line up with [{}]: {problem}", names.join(", ")),
                );
            }
        }
        Ok(())
    }

    /// Fails unless the two broadcast, apart from their last `skipped` axes.
    pub(crate) fn broadcasts(&self, op: &'static str, other: &Self, skipped: usize) -> Result<()> {
        self.agree(op, other)?;
        for ((axis, size), (theirs, found)) in self.backwards().zip(other.backwards()).skip(skipped) {
            if size != found && !(size == 1 && axis.stretches()) && !(found == 1 && theirs.stretches()) {
                return self.mismatch(
                    op,
                    other,
                    format_args!("an axis of {size} does not broadcast with one of {found}"),
                );
            }
        }
        Ok(())
    }

    /// Fails unless this broadcasts to `sizes` without changing them.
    pub(crate) fn expands_to(&self, op: &'static str, sizes: &[usize]) -> Result<()> {
        let stretches = |((axis, size), &wanted): ((&Axis, usize), &usize)| {
            size == wanted || (size == 1 && axis.stretches())
        };
        if self.node.rank() > sizes.len() || !self.backwards().zip(sizes.iter().rev()).all(stretches) {
            return fail(op, format_args!("cannot expand the shape {self} to {sizes:?}"));
        }
        Ok(())
    }

    /// Fails unless the two have the same sizes on every axis but `axis`.
    fn matches_apart_from(&self, op: &'static str, other: &Self, axis: usize) -> Result<()> {
        if self.node.rank() != other.node.rank() || self.node.resized(axis, 0) != other.node.resized(axis, 0)
        {
            return self.mismatch(op, other, format_args!("they may differ only on axis {axis}"));
        }
        Ok(())
    }

    /// `swapped` puts `other` on the left.
    #[track_caller]
    pub(crate) fn binary(
        &self,
        op: &'static str,
        primitive: Binary,
        other: &Self,
        swapped: bool,
    ) -> Result<Node> {
        self.broadcasts(op, other, 0)?;
        Ok(if swapped {
            other.node.binary(primitive, &self.node)
        } else {
            self.node.binary(primitive, &other.node)
        })
    }

    /// `swapped` puts `other` on the left.
    #[track_caller]
    pub(crate) fn bitwise(&self, op: &'static str, bits: BitOp, other: &Self, swapped: bool) -> Result<Node> {
        self.broadcasts(op, other, 0)?;
        let (left, right) = if swapped { (other, self) } else { (self, other) };
        Ok(left.node.bitwise(bits, &right.node))
    }

    #[track_caller]
    pub(crate) fn logaddexp(&self, other: &Self) -> Result<Node> {
        self.broadcasts("logaddexp", other, 0)?;
        Ok(self.node.in_wide_type(|x| x.logaddexp(&other.node.widened())))
    }

    #[track_caller]
    pub(crate) fn remainder(&self, divisor: &Self) -> Result<Node> {
        self.broadcasts("remainder", divisor, 0)?;
        Ok(self.node.floored_rem(&divisor.node))
    }

    #[track_caller]
    pub(crate) fn masked_fill(&self, mask: &Self, value: &Self) -> Result<Node> {
        mask.expands_to("masked_fill", self.node.shape())?;
        Ok(self.node.except_where(&mask.node, &value.node))
    }

    #[track_caller]
    pub(crate) fn select(&self, yes: &Self, no: &Self) -> Result<Node> {
        self.broadcasts("select", yes, 0)?;
        self.broadcasts("select", no, 0)?;
        yes.broadcasts("select", no, 0)?;
        Ok(self.node.select(&yes.node, &no.node))
    }

    /// The node, once its sizes are known to fit `axes`.
    pub(crate) fn fitted(op: &'static str, node: Node, axes: &Axes) -> Result<Node> {
        if let Err(problem) = axes.admit(node.shape()) {
            return fail(op, problem);
        }
        Ok(node)
    }

    fn axes_of(&self, op: &'static str, axes: &[isize]) -> Result<Dims> {
        let mut positions = Dims::new();
        for &axis in axes {
            let at = self.axis(op, axis)?;
            if positions.contains(&at) {
                return fail(op, format_args!("{axes:?} lists an axis of the shape {self} twice"));
            }
            positions.push(at);
        }
        Ok(positions)
    }
}

/// Like `[Batch=32, 784]`.
impl fmt::Display for Raw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |(axis, size): (&Axis, usize)| {
            if axis.size.is_some() || axis.stretches() { size.to_string() } else { format!("{axis}={size}") }
        };
        let mut sizes: Vec<String> = self.backwards().map(show).collect();
        sizes.reverse();
        write!(f, "[{}]", sizes.join(", "))
    }
}

//! The run-time shape checks of the ops on tensors, in functions that are not generic and so are compiled once.
//!
//! A misfit here is a mistake in the program, so it panics at the user's line, naming the op and the shapes.

mod linear;
mod movement;
mod reduce;

use std::cell::Cell;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};

pub(crate) use reduce::{Over, Reducer};

use crate::backend::Device;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Binary, Dims};
use crate::shape::check::Verdict;
use crate::shape::describe::{Axes, Axis};

/// A node, with what its type says of each axis.
#[derive(Clone)]
pub struct Raw {
    pub(crate) node: Node,
    axes: &'static Axes,
}

crate::opaque::debug_as_name!([] Raw);

#[track_caller]
pub(crate) fn fail(op: &str, problem: impl fmt::Display) -> ! {
    if cfg!(panic = "unwind") && IS_TRYING.get() {
        // Unlike a panic, this prints nothing.
        panic::resume_unwind(Box::new(format!("{op}: {problem}")));
    }
    panic!("{op}: {problem}")
}

thread_local! {
    static IS_TRYING: Cell<bool> = const { Cell::new(false) };
}

/// The result of `work`, or what it panics with. For code whose shapes come from a file, where a misfit is bad
/// input and no mistake in the program.
pub(crate) fn attempt<R>(work: impl FnOnce() -> R) -> Result<R, String> {
    let was_trying = IS_TRYING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_TRYING.set(was_trying);
    outcome.map_err(|payload| match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(payload) => payload.downcast_ref::<&str>().copied().unwrap_or("it panicked").to_owned(),
    })
}

/// Runs at run time a check that the build could not decide.
#[track_caller]
pub(crate) fn require(op: &str, verdict: Verdict) {
    if let Some(message) = verdict {
        fail(op, message.as_str());
    }
}

#[track_caller]
pub(crate) fn require_share(op: &str, name: &str, value: f64) {
    if !(0.0..=1.0).contains(&value) {
        fail(op, format_args!("{name} must be between 0 and 1, but is {value}"));
    }
}

/// The position of `axis` among `rank`, which may count from the end.
fn position(axis: isize, rank: usize) -> Option<usize> {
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

    /// Whether a tensor of the same type may have another size on its first axis alone.
    pub(crate) fn can_vary_in_rows(&self) -> bool {
        let other = |&rows: &usize| self.node.resized(0, rows + 1);
        self.node.shape().first().is_some_and(|rows| self.axes.admit(&other(rows)).is_ok())
    }

    /// Fails, with this tensor's shape, if the check does.
    #[track_caller]
    pub(crate) fn require(&self, op: &str, verdict: Verdict) {
        if let Some(message) = verdict {
            fail(op, format_args!("{}; the shape is {self}", message.as_str()));
        }
    }

    #[track_caller]
    pub(crate) fn axis(&self, op: &str, axis: isize) -> usize {
        let Some(at) = position(axis, self.node.rank()) else {
            fail(op, format_args!("axis {axis} is out of range for the shape {self}"))
        };
        at
    }

    #[track_caller]
    pub(crate) fn size(&self, op: &str, axis: isize) -> usize {
        self.node.shape()[self.axis(op, axis)]
    }

    #[track_caller]
    pub(crate) fn misfit(&self, op: &str, other: &Self, why: impl fmt::Display) -> ! {
        fail(op, format_args!("the shapes {self} and {other} do not fit: {why}"))
    }

    /// Fails unless the two give each run-time dim that they share one size.
    #[track_caller]
    fn agree(&self, op: &str, other: &Self) {
        for (axis, size) in self.backwards().filter(|(axis, _)| axis.size.is_none()) {
            if let Some((_, found)) =
                other.backwards().find(|&(theirs, found)| found != size && theirs.is(axis))
            {
                self.misfit(op, other, format_args!("{axis} is {size} in one and {found} in the other"));
            }
        }
    }

    /// Fails unless the two broadcast, apart from their last `skipped` axes.
    #[track_caller]
    pub(crate) fn broadcasts(&self, op: &str, other: &Self, skipped: usize) {
        self.agree(op, other);
        for ((axis, size), (theirs, found)) in self.backwards().zip(other.backwards()).skip(skipped) {
            if size != found && !(size == 1 && axis.stretches()) && !(found == 1 && theirs.stretches()) {
                self.misfit(
                    op,
                    other,
                    format_args!("an axis of {size} does not broadcast with one of {found}"),
                );
            }
        }
    }

    /// Fails unless this broadcasts to `sizes` without changing them.
    #[track_caller]
    pub(crate) fn expands_to(&self, op: &str, sizes: &[usize]) {
        let stretches = |((axis, size), &wanted): ((&Axis, usize), &usize)| {
            size == wanted || (size == 1 && axis.stretches())
        };
        if self.node.rank() > sizes.len() || !self.backwards().zip(sizes.iter().rev()).all(stretches) {
            fail(op, format_args!("cannot expand the shape {self} to {sizes:?}"));
        }
    }

    /// Fails unless the two have the same sizes on every axis but `axis`.
    #[track_caller]
    fn matches_apart_from(&self, op: &str, other: &Self, axis: usize) {
        if self.node.rank() != other.node.rank() || self.node.resized(axis, 0) != other.node.resized(axis, 0)
        {
            self.misfit(op, other, format_args!("they may differ only on axis {axis}"));
        }
    }

    /// `swapped` puts `other` on the left.
    #[track_caller]
    pub(crate) fn binary(&self, op: &str, primitive: Binary, other: &Self, swapped: bool) -> Node {
        self.broadcasts(op, other, 0);
        if swapped {
            other.node.binary(primitive, &self.node)
        } else {
            self.node.binary(primitive, &other.node)
        }
    }

    /// Fails unless all three broadcast.
    #[track_caller]
    pub(crate) fn broadcasts_with_both(&self, op: &str, a: &Self, b: &Self, skipped: usize) {
        self.broadcasts(op, a, skipped);
        self.broadcasts(op, b, skipped);
        a.broadcasts(op, b, skipped);
    }

    /// The node, once its sizes are known to fit `axes`.
    #[track_caller]
    pub(crate) fn fitted(op: &str, node: Node, axes: &Axes) -> Node {
        if let Err(problem) = axes.admit(node.shape()) {
            fail(op, problem);
        }
        node
    }

    #[track_caller]
    fn axes_of(&self, op: &str, axes: &[isize]) -> Dims {
        let mut positions = Dims::new();
        for &axis in axes {
            let at = self.axis(op, axis);
            if positions.contains(&at) {
                fail(op, format_args!("{axes:?} lists an axis of the shape {self} twice"));
            }
            positions.push(at);
        }
        positions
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

//! Reductions and sorting.

use std::panic::Location;

use super::{Raw, fail};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Composite, Reduction};
use crate::shape::check;

#[derive(Clone, Copy)]
pub(crate) enum Reducer {
    Plain(Reduction),
    /// "Any" as a maximum and "all" as a minimum, which unlike those have a value over nothing.
    Logical(Reduction),
    Position(Reduction),
    Mean,
    Variance(usize),
    Deviation(usize),
    Norm(f64),
    LogSumExp,
}

#[derive(Clone, Copy)]
pub(crate) enum Over<'a> {
    Dropping(&'a [isize]),
    Keeping(&'a [isize]),
    All,
}

impl Raw {
    #[track_caller]
    pub(crate) fn reduce(&self, op: &'static str, reducer: Reducer, over: Over) -> Result<Node> {
        let x = &self.node;
        let mut axes = match over {
            Over::Dropping(axes) | Over::Keeping(axes) => self.axes_of(op, axes)?,
            Over::All => x.all_axes(),
        };
        axes.sort_unstable();
        let count = axes.iter().fold(1usize, |count, &axis| count.saturating_mul(x.shape()[axis]));
        if let Reducer::Plain(Reduction::Max | Reduction::Min)
        | Reducer::Position(_)
        | Reducer::Norm(f64::INFINITY | f64::NEG_INFINITY) = reducer
        {
            self.require(op, check::not_empty(op, Some(count)))?;
        }
        let reduced = match reducer {
            Reducer::Plain(reduction @ (Reduction::Sum | Reduction::Prod)) if !x.can_count(count) => {
                x.checked_total(Location::caller(), |x| x.reduce(reduction, &axes))
            }
            Reducer::Plain(reduction) | Reducer::Logical(reduction) => x.reduce(reduction, &axes),
            Reducer::Position(reduction) => {
                self.positions_fit(op, count)?;
                x.position_of(reduction, &axes)
            }
            Reducer::Mean => x.mean(&axes),
            Reducer::Variance(correction) => x.variance(&axes, correction),
            Reducer::Deviation(correction) => x.deviation(&axes, correction),
            Reducer::Norm(p) if p.is_nan() => return fail(op, "the order must be a number, but is NaN"),
            Reducer::Norm(p) => x.norm(&axes, p),
            Reducer::LogSumExp => x.logsumexp(&axes),
        };
        Ok(if let Over::Keeping(_) = over { reduced } else { reduced.squeeze(&axes) })
    }

    #[track_caller]
    pub(crate) fn cumsum(&self, axis: isize) -> Result<Node> {
        let axis = self.axis("cumsum", axis)?;
        let x = &self.node;
        if x.can_count(x.shape()[axis]) {
            return Ok(x.cumsum(axis));
        }
        Ok(x.checked_total(Location::caller(), |x| x.cumsum(axis)))
    }

    #[track_caller]
    pub(super) fn positions_fit(&self, op: &'static str, count: usize) -> Result<()> {
        self.require(
            op,
            check::at_most(
                Some(count),
                Some(u32::MAX as usize),
                "# positions do not fit a u32, which ends at #",
            ),
        )?;
        Ok(())
    }

    #[track_caller]
    pub(crate) fn softmax(&self, axis: isize, log: bool) -> Result<Node> {
        let axis = self.axis("softmax", axis)?;
        Ok(self.node.composite(if log {
            Composite::LogSoftmax { axis }
        } else {
            Composite::Softmax { axis }
        }))
    }

    /// With `None`, the whole axis.
    #[track_caller]
    pub(crate) fn sorted(
        &self,
        op: &'static str,
        axis: isize,
        descending: bool,
        len: Option<usize>,
    ) -> Result<[Node; 2]> {
        let (axis, size) = (self.axis(op, axis)?, self.size(op, axis)?);
        self.positions_fit(op, size)?;
        self.require(op, check::topk(len, Some(size)))?;
        Ok(self.node.sorted(axis, descending, len.unwrap_or(size)))
    }
}

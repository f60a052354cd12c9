//! Linear recurrences, and the selective scan of state-space models.

use super::Node;
use crate::ir::{Op, count};

impl Node {
    /// `h[t] = self[t] h[t - 1] + terms[t]` along `axis`, from 0. Both have one shape.
    pub fn recurrence(&self, terms: &Self, axis: usize) -> Self {
        let (before, from) = self.shape().split_at(axis);
        let shape = [count(before), from[0], count(&from[1..])];
        Self::new(Op::Recurrence, &[&self.reshape(&shape), &terms.reshape(&shape)]).reshape(self.shape())
    }

    /// As a recurrence, whose gradient never divides, so zeros need no exception.
    pub fn cumprod(&self, axis: usize) -> Self {
        let is_first = self.positions(axis).eq(0.0);
        // Adding -0 changes nothing, not even the sign of a zero.
        self.in_wide_type(|x| x.except_where(&is_first, 0.0).recurrence(&x.only_where(&is_first, -0.0), axis))
    }

    /// Each element moved one step on along `axis`, with zeros first.
    pub fn delayed(&self, axis: usize) -> Self {
        self.pad(axis, 1, 0, &Self::constant(0.0, &[], self.dtype())).narrow(axis, 0, self.shape()[axis])
    }
}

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

    /// Each element moved one step on along `axis`, with zeros first.
    pub fn delayed(&self, axis: usize) -> Self {
        self.pad(axis, 1, 0, &Self::constant(0.0, &[], self.dtype())).narrow(axis, 0, self.shape()[axis])
    }
}

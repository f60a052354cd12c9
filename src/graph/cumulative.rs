//! Running totals that are no linear recurrence. They take as many passes as the axis has bits.

use super::Node;

impl Node {
    /// Each element moved `steps` on along `axis`, with `first` before them.
    pub fn delayed_by(&self, axis: usize, steps: usize, first: f64) -> Self {
        let padded = self.pad(axis, steps, 0, &Self::constant(first, &[], self.dtype()));
        padded.narrow(axis, 0, self.shape()[axis])
    }

    /// For an associative `combine` with the neutral element `identity`.
    pub fn prefix_scan(&self, axis: usize, identity: f64, combine: impl Fn(&Self, &Self) -> Self) -> Self {
        let mut totals = self.clone();
        let mut distance = 1;
        while distance < self.shape()[axis] {
            totals = combine(&totals.delayed_by(axis, distance, identity), &totals);
            distance = distance.saturating_mul(2);
        }
        totals
    }

    pub fn logcumsumexp(&self, axis: usize) -> Self {
        self.in_wide_type(|x| x.prefix_scan(axis, f64::NEG_INFINITY, Self::logaddexp))
    }
}

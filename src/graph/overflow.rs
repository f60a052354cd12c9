//! Checks that run inside a plan. Totals of integers keep their type, so one that does not fit it is an error.

use super::Node;
use crate::ir::{Arg, DType, Elementwise, Op, Reduction, Requirement, Site};

impl Node {
    /// `total` of this node, where that may add or multiply many elements.
    ///
    /// For an integer of under 64 bits, evaluating the result is an error if it has wrapped. Those of 64 wrap, as in PyTorch.
    pub fn checked_total(&self, site: Site, total: impl Fn(&Self) -> Self) -> Self {
        let dtype = self.dtype();
        let wrapped = total(self);
        if !matches!(dtype, DType::U8 | DType::U32 | DType::I32) {
            return wrapped;
        }
        // Wrapping moves a result by 256 or more, and f64 rounds one that fits by far less. It gives NaN only for a product
        // with a 0, which fits.
        let distance = total(&self.cast(DType::F64)).sub(wrapped.cast(DType::F64)).abs();
        let half_the_range = 2f64.powi(8 * dtype.size() as i32 - 1);
        wrapped.failing_if(&distance.gt(half_the_range), Requirement::NoOverflow(dtype), site)
    }

    /// This node. Evaluating it is the error of `requirement` if any of `is_unmet` is true.
    pub fn failing_if(&self, is_unmet: &Self, requirement: Requirement, site: Site) -> Self {
        let anywhere = is_unmet.reduce(Reduction::Max, &is_unmet.all_axes()).reshape(&[]);
        let checked = Self::with_argument(Op::Check(requirement), &[&anywhere], Arg::Site(site));
        // So that nothing reads it without the check.
        self.except_where(&checked, 0.0)
    }

    /// Whether this is a cast of booleans to a type that can count `len` of them. Their totals need no check.
    pub fn can_count(&self, len: usize) -> bool {
        let is_mask = *self.op() == Op::Map(Elementwise::Cast)
            && self.state().inputs.first().is_some_and(|input| input.dtype() == DType::Bool);
        is_mask && self.dtype().holds(len)
    }
}

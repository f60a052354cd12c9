//! The norm of a step's gradients, the check that they are finite, and clipping.

use super::Core;
use crate::graph::Node;
use crate::ir::{DType, Op};
use crate::module::BufferUpdate;

/// Evaluating either of its nodes fails if a gradient, or a buffer's news, is not finite.
pub(super) struct Clipping {
    /// In f32.
    pub norm: Node,
    /// Every update depends on it, so no plan can write a weight before the check has passed.
    factor: Node,
    max_value: Option<f64>,
}

impl Clipping {
    pub fn new<'a>(core: &Core, gradients: impl Iterator<Item = &'a Node>, blends: &[BufferUpdate]) -> Self {
        let term = |gradient: &Node| match core.max_norm {
            // Behind a fence, the norm has the same bits whether or not the gradients are computed in its plan.
            Some(_) => gradient.then(Op::Fence).square().total(),
            // Times 0, an infinity is NaN, which tells it from a square that only overflows.
            None => gradient.square().add(gradient.mul(0.0)).total(),
        };
        let terms: Vec<Node> =
            gradients.map(term).chain(blends.iter().map(|blend| blend.toward.mul(0.0).total())).collect();
        let dtype = if terms.iter().any(|term| term.dtype() == DType::F64) { DType::F64 } else { DType::F32 };
        let total = terms.iter().map(|term| term.cast(dtype)).reduce(|sum, term| sum.add(term));
        let total = total.unwrap_or_else(|| Node::constant(0.0, &[], dtype));

        // Clipping cannot scale by a norm that has overflowed.
        let tested = if core.max_norm.is_some() { total.mul(0.0) } else { total.min(0.0) };
        let zero = tested.cast(DType::F32).then(Op::RequireFinite).cast(dtype);
        let norm = total.sqrt().add(&zero);
        let factor = match core.max_norm {
            Some(max_norm) => norm.number(max_norm).div(norm.add(1e-6)).min(1.0),
            None => zero.add(1.0),
        };
        Self { norm: norm.cast(DType::F32), factor, max_value: core.max_value }
    }

    pub fn apply(&self, gradient: &Node) -> Node {
        let scaled = gradient.mul(self.factor.cast(gradient.dtype()));
        match self.max_value {
            Some(limit) => scaled.min(scaled.number(limit)).max(scaled.number(-limit)),
            None => scaled,
        }
    }
}

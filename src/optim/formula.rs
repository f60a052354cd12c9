//! The built-in rules, as graphs that never change and numbers that do. A compiled step computes only the numbers again.

use smallvec::SmallVec;

use super::Step;
use crate::graph::Node;
use crate::ir::{DType, Scalar};
use crate::tensor::DynTensor;

/// No formula takes more, so they need no allocation.
pub(super) type Numbers<T> = SmallVec<[T; 8]>;

/// Out of users' reach, since a formula that took a number from elsewhere would be replayed wrongly.
pub trait Formula: std::fmt::Debug {
    /// All of the update that may differ from step to step.
    fn numbers(&self, step: &Step) -> Numbers<f64>;

    /// As `UpdateRule::update`.
    fn apply(&self, terms: Terms<'_>, state: &mut [DynTensor]) -> DynTensor;
}

/// What a formula is applied to.
#[derive(Debug)]
pub struct Terms<'a> {
    pub(super) numbers: Numbers<DynTensor>,
    pub(super) weights: &'a DynTensor,
    pub(super) gradient: &'a DynTensor,
    has_decay: bool,
}

impl<'a> Terms<'a> {
    pub(super) fn new(
        formula: &dyn Formula,
        step: &Step,
        weights: &'a DynTensor,
        gradient: &'a DynTensor,
    ) -> Self {
        let numbers = formula.numbers(step).into_iter().map(number).map(DynTensor::wrap).collect();
        Self { numbers, weights, gradient, has_decay: step.weight_decay != 0.0 }
    }

    pub(super) fn numbers<const N: usize>(&self) -> &[DynTensor; N] {
        self.numbers[..].try_into().expect("a formula takes the numbers that it has given")
    }

    /// The gradient with that of an L2 penalty added.
    pub(super) fn penalized(&self, decay: &DynTensor) -> DynTensor {
        if self.has_decay { self.gradient + self.weights * decay } else { self.gradient.clone() }
    }
}

/// A run-time number, so that another value compiles no new plan.
pub(super) fn number(value: f64) -> Node {
    Node::scalar(Scalar::Float(value), &[], DType::F32)
}

/// The methods of `UpdateRule` that follow from a formula.
macro_rules! update_by_formula {
    () => {
        fn update(
            &self,
            step: &Step,
            weights: &DynTensor,
            gradient: &DynTensor,
            state: &mut [DynTensor],
        ) -> DynTensor {
            self.apply(Terms::new(self, step, weights, gradient), state)
        }

        fn formula(&self) -> Option<&dyn Formula> {
            Some(self)
        }
    };
}
pub(super) use update_by_formula;

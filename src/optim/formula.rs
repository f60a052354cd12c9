//! The built-in rules, as graphs that never change and numbers that do. A compiled step computes only the numbers again.

use smallvec::SmallVec;

use super::{Step, UpdateRule};
use crate::graph::Node;
use crate::tensor::DynTensor;

/// No formula takes more, so they need no allocation.
pub(super) type Numbers<T> = SmallVec<[T; 8]>;

/// Out of users' reach, since a formula that took a number from elsewhere would be replayed wrongly.
pub(crate) trait Formula: std::fmt::Debug {
    /// All of the update that may differ from step to step.
    fn numbers(&self, step: &Step) -> Numbers<f64>;

    fn has_matmuls(&self) -> bool {
        false
    }

    /// As `UpdateRule::update`, but on f32 or f64.
    fn apply(&self, terms: Terms<'_>, state: &mut [Node]) -> Node;
}

/// How the public `UpdateRule` hands one over.
#[derive(Clone, Copy, Debug)]
pub struct BuiltIn<'a>(pub(crate) &'a dyn Formula);

impl dyn UpdateRule + '_ {
    /// `None` for a user's rule.
    pub(crate) fn formula(&self) -> Option<&dyn Formula> {
        self.built_in().map(|BuiltIn(formula)| formula)
    }
}

/// What a formula is applied to.
pub(crate) struct Terms<'a> {
    pub(super) numbers: Numbers<Node>,
    pub(super) weights: &'a Node,
    pub(super) gradient: &'a Node,
    pub(super) matrices: usize,
    has_decay: bool,
}

impl<'a> Terms<'a> {
    pub(super) fn new(formula: &dyn Formula, step: &Step, weights: &'a Node, gradient: &'a Node) -> Self {
        let number = |value| weights.number(value);
        let numbers = formula.numbers(step).into_iter().map(number).collect();
        Self { numbers, weights, gradient, matrices: step.matrices, has_decay: step.weight_decay != 0.0 }
    }

    pub(super) fn numbers<const N: usize>(&self) -> &[Node; N] {
        self.numbers[..].try_into().expect("a formula takes the numbers that it has given")
    }

    /// The gradient with that of an L2 penalty added.
    pub(super) fn penalized(&self, decay: &Node) -> Node {
        if self.has_decay { self.gradient.add(self.weights.mul(decay)) } else { self.gradient.clone() }
    }
}

/// `UpdateRule::update` for a rule that has a formula.
pub(super) fn update(
    formula: &dyn Formula,
    step: &Step,
    [weights, gradient]: [&DynTensor; 2],
    state: &mut [DynTensor],
) -> DynTensor {
    let mut nodes: Vec<Node> = state.iter().map(|tensor| tensor.node().clone()).collect();
    let new = formula.apply(Terms::new(formula, step, weights.node(), gradient.node()), &mut nodes);
    for (tensor, node) in state.iter_mut().zip(nodes) {
        *tensor = DynTensor::wrap(node);
    }
    DynTensor::wrap(new)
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
            super::formula::update(self, step, [weights, gradient], state)
        }

        fn built_in(&self) -> Option<super::formula::BuiltIn<'_>> {
            Some(super::formula::BuiltIn(self))
        }
    };
}
pub(super) use update_by_formula;

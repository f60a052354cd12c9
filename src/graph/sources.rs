//! What an evaluated node remembers of the tensors that it came from, once it has let go of its inputs.
//!
//! It serves to refuse a loss that was built before its gradient's closure. A full record would grow with every
//! turn of a loop, so it is a sample: it may lack a source, and never lists a false one.

use super::node::Value;
use super::{Node, walk};
use crate::ir::Op;

/// The lowest and the highest of some node ids.
#[derive(Clone, Copy)]
struct Extremes([u64; 2]);

impl Extremes {
    const NONE: Self = Self([u64::MAX, 0]);

    fn with(self, Self([low, high]): Self) -> Self {
        Self([self.0[0].min(low), self.0[1].max(high)])
    }
}

/// Some of the nodes from which a gradient could have reached a value.
#[derive(Clone, Copy)]
pub(super) struct Sources {
    /// Those that were read through an alias, as a model's weights are. Apart, so that data does not crowd them out.
    variables: Extremes,
    /// Other tensors that the user held.
    tensors: Extremes,
}

impl Sources {
    pub const NONE: Self = Self { variables: Extremes::NONE, tensors: Extremes::NONE };

    /// Adds `input` of `op`, which has `its_sources`.
    pub fn add(&mut self, op: &Op, input: &Node, is_held: bool, its_sources: Self) {
        self.variables = self.variables.with(its_sources.variables);
        self.tensors = self.tensors.with(its_sources.tensors);
        let own = Extremes([input.id(); 2]);
        if *op == Op::Alias {
            self.variables = self.variables.with(own);
        } else if is_held {
            self.tensors = self.tensors.with(own);
        }
    }

    fn ids(self) -> impl Iterator<Item = u64> {
        self.variables.0.into_iter().chain(self.tensors.0)
    }
}

impl Node {
    /// Whether it is built on one of `vmap`'s placeholders, which have no value and belong to no scope.
    pub fn comes_from_an_example(&self) -> bool {
        let mut is_found = false;
        walk(&[self], |node, state| {
            let is_placeholder = matches!((node.op(), &state.value), (Op::Input(_), Value::Pending));
            is_found |= is_placeholder && !node.scopes().any_is_open();
            !is_found
        });
        is_found
    }

    /// Whether it is known to be a differentiable function of one of `others`, whenever it was built.
    pub fn derives_from(&self, others: &[Self]) -> bool {
        let mut ids: Vec<u64> =
            others.iter().filter(|other| other.dtype().is_float()).map(Self::id).collect();
        ids.sort_unstable();
        let mut is_found = false;
        walk(&[self], |node, state| {
            is_found |= state.sources().ids().chain([node.id()]).any(|id| ids.binary_search(&id).is_ok());
            !is_found && node.has_derivative()
        });
        is_found
    }
}

//! Grouped matmuls, in which each row chooses one of several matrices: the ops, their definitions, and sorting rows into groups.

use std::panic::Location;

use super::{Node, Weights};
use crate::ir::{Composite, DType, Op};

/// Rows in the order of the matrices that they have chosen, which is how grouped matmuls take them.
pub(crate) struct Grouping {
    /// The choices, sorted.
    pub index: Node,
    /// For each of those, the row that it came from.
    pub sources: Node,
    /// For each row, its position among the sorted ones.
    pub places: Node,
}

impl Grouping {
    /// `choices` is a vector of u32.
    #[track_caller]
    pub fn new(choices: &Node) -> Self {
        let [index, sources] = choices.sorted(0, false, choices.len());
        let [_, places] = sources.sorted(0, false, choices.len());
        Self { index, sources, places }
    }
}

impl Weights {
    /// See `Composite::RoutedLinear`.
    #[track_caller]
    pub fn routed_product(&self, x: &Node, index: &Node, matrices: usize, transposed: bool) -> Node {
        if x.len() == 0 || self.node.len() == 0 {
            let cols = if transposed { self.shape()[0] / matrices } else { self.shape()[1] };
            return Node::constant(0.0, &[index.len(), cols], DType::F32);
        }
        let op = Composite::RoutedLinear { matrices, transposed, encoding: self.encoding };
        Node::new(Op::Composite(op), &[x, &self.node, index])
    }

    /// The same for `choices` in any order.
    #[track_caller]
    pub fn unsorted_routed_product(
        &self,
        x: &Node,
        choices: &Node,
        matrices: usize,
        transposed: bool,
    ) -> Node {
        let Grouping { index, sources, places } = Grouping::new(choices);
        let sorted = x.gather_rows(&sources, Location::caller());
        self.routed_product(&sorted, &index, matrices, transposed).gather_rows(&places, Location::caller())
    }

    /// As the product with all matrices, of which only the chosen part counts.
    pub(super) fn define_routed_product(
        &self,
        x: &Node,
        index: &Node,
        matrices: usize,
        transposed: bool,
    ) -> Node {
        if !transposed {
            return self.decoded_product(&in_chosen_parts(x, index, matrices), false);
        }
        let all = self.decoded_product(x, true);
        chosen_parts(&all.regroup(1..2, &[matrices, all.shape()[1] / matrices]), index)
            .sum(&[1])
            .squeeze(&[1])
    }
}

impl Node {
    /// See `Composite::RoutedWeightGrad`, whose `dy` this is.
    #[track_caller]
    pub fn routed_weight_gradient(&self, x: &Self, index: &Self, matrices: usize) -> Self {
        Self::new(Op::Composite(Composite::RoutedWeightGrad { matrices }), &[self, x, index])
    }

    pub(super) fn define_routed_weight_gradient(&self, x: &Self, index: &Self, matrices: usize) -> Self {
        in_chosen_parts(&self.widened(), index, matrices).t().matmul(&x.widened())
    }
}

/// `[rows, parts, n]` with zeros in all but the part that each row's `index` names.
fn chosen_parts(parts: &Node, index: &Node) -> Node {
    parts.only_where(&parts.positions(1).eq(index.reshape(&[index.len(), 1, 1])), 0.0)
}

/// `[rows, n]` as `[rows, parts n]`, with each row in the part that its `index` names and zeros elsewhere.
fn in_chosen_parts(x: &Node, index: &Node, parts: usize) -> Node {
    let (rows, cols) = (x.shape()[0], x.shape()[1]);
    chosen_parts(&x.unsqueeze(1).expand(&[rows, parts, cols]), index).reshape(&[rows, parts * cols])
}

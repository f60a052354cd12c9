//! The sum of the gradients that reach one node.

use crate::graph::Node;
use crate::ir::{Arg, Op, View};

/// The gradient of a slice of the node.
struct Slice {
    axis: usize,
    start: usize,
    step: isize,
    gradient: Node,
}

/// The gradients that have reached a node so far.
#[derive(Default)]
pub(super) struct Cotangent {
    whole: Option<Node>,
    /// Kept apart, because padding each to the node's size would make a loop over its rows quadratic.
    slices: Vec<Slice>,
}

impl Cotangent {
    pub fn add(&mut self, gradient: Node) {
        self.whole = Some(match self.whole.take() {
            Some(sum) => sum.add(gradient),
            None => gradient,
        });
    }

    pub fn add_to_slice(&mut self, axis: usize, start: usize, step: isize, gradient: Node) {
        self.slices.push(Slice { axis, start, step, gradient });
    }

    pub fn absorb(&mut self, other: Self) {
        other.whole.into_iter().for_each(|gradient| self.add(gradient));
        self.slices.extend(other.slices);
    }

    /// The gradient of `node`. `None` if none has reached it.
    pub fn finish(mut self, node: &Node) -> Option<Node> {
        if !self.slices.is_empty() {
            let joined = self.concatenated(node).unwrap_or_else(|| self.added_in_place(node));
            self.add(joined);
        }
        self.whole
    }

    /// The slices side by side, if they tile the node.
    fn concatenated(&self, node: &Node) -> Option<Node> {
        let axis = self.slices[0].axis;
        let mut sorted: Vec<&Slice> = self.slices.iter().collect();
        sorted.sort_by_key(|slice| slice.start);
        let follow = |end: usize, slice: &&Slice| {
            ((slice.axis, slice.start, slice.step) == (axis, end, 1))
                .then(|| end + slice.gradient.shape()[axis])
        };
        let is_tiled = sorted.iter().try_fold(0, follow)? == node.shape()[axis];
        is_tiled.then(|| Node::concat(&sorted.iter().map(|slice| &slice.gradient).collect::<Vec<_>>(), axis))
    }

    /// Zeros in the node's shape, with each slice added where it belongs.
    fn added_in_place(&self, node: &Node) -> Node {
        let padded = |&Slice { axis, start, step, ref gradient }: &Slice| {
            gradient.view_adjoint(View::Slice { axis, step }, node.shape(), Some(Arg::Bits(start as u64)))
        };
        match &self.slices.iter().map(padded).collect::<Vec<_>>()[..] {
            [only] => only.clone(),
            terms => Node::new(Op::AddN, &terms.iter().collect::<Vec<_>>()),
        }
    }
}

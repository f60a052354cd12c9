//! Reverse-mode differentiation. Gradients are more graph, so they fuse and can be differentiated again.

mod rules;

use smallvec::SmallVec;

use crate::graph::{Node, Scope, Visit, walk};
use crate::ir::{Arg, Composite, Op, View};

/// The gradient of `output`, which has one element, for each of the scope's variables that it depends on.
pub(crate) fn gradients(scope: &Scope, output: &Node) -> Vec<Option<Node>> {
    let seed = Node::constant(1.0, output.shape(), output.dtype());
    pull_back(output, seed, &scope.variables, scope.start)
}

/// `output`, marked so that the backward pass builds the nodes from the id `start` on a second time.
pub(crate) fn recomputed(output: &Node, start: u64) -> Node {
    Node::new(Op::Recompute, &[output], output.shape(), output.dtype(), Some(Arg::Bits(start)))
}

fn position(visits: &[Visit], node: &Node) -> Option<usize> {
    visits.binary_search_by_key(&node.id(), |visit| visit.node.id()).ok()
}

/// Nodes with ids below `start`, which the variables are among, count as having no inputs.
fn pull_back(output: &Node, seed: Node, variables: &[Node], start: u64) -> Vec<Option<Node>> {
    let (visits, _) =
        walk(&[output], |node, _| node.id() > start && node.dtype().is_float() && *node.op() != Op::Detach);
    let place = |variable: &Node| position(&visits, variable).filter(|_| variable.dtype().is_float());
    let places: Vec<Option<usize>> = variables.iter().map(place).collect();
    let mut is_active = vec![false; visits.len()];
    places.iter().flatten().for_each(|&place| is_active[place] = true);
    for (at, visit) in visits.iter().enumerate() {
        is_active[at] |= visit.inputs().any(|input| is_active[input]);
    }

    let mut sums: Vec<Sum> = visits.iter().map(|_| Sum::default()).collect();
    sums[visits.len() - 1].add(seed);
    for (at, visit) in
        visits.iter().enumerate().rev().filter(|(at, visit)| is_active[*at] && !visit.inputs.is_empty())
    {
        let Some(d_result) = std::mem::take(&mut sums[at]).finish(&visit.node) else { continue };
        let inputs: SmallVec<[&Node; 4]> = visit.inputs().map(|input| &visits[input].node).collect();
        match (visit.node.op(), visit.node.arg()) {
            (Op::Recompute, Some(start)) => {
                let active = |node: &Node| position(&visits, node).filter(|&place| is_active[place]);
                through_rebuilt(inputs[0], d_result, start.bits(), active)
                    .into_iter()
                    .for_each(|(place, d)| sums[place].add(d));
            }
            (&Op::View(View::Slice { axis, step }), Some(start)) => {
                sums[visit.inputs[0] as usize].slices.push(Slice {
                    axis,
                    start: start.bits() as usize,
                    step,
                    gradient: d_result,
                });
            }
            (&Op::Concat { axis }, _) => {
                let mut start = 0;
                for (input, piece) in visit.inputs().zip(inputs) {
                    sums[input].add(d_result.narrow(axis, start, piece.shape()[axis]));
                    start += piece.shape()[axis];
                }
            }
            (Op::Composite(Composite::Custom), _) => {
                let gradients = visit.node.custom_gradients(&inputs[1..], &d_result);
                let pairs = visit.inputs().skip(1).zip(gradients);
                pairs.filter(|&(input, _)| is_active[input]).for_each(|(input, d)| sums[input].add(d));
            }
            // Last input first: a layer's weight gradient then frees its activations before the pass moves on.
            _ => {
                for (which, input) in visit.inputs().enumerate().rev().filter(|&(_, input)| is_active[input])
                {
                    if let Some(gradient) = rules::gradient(&visit.node, &inputs, which, &d_result) {
                        sums[input].add(gradient.sum_to(inputs[which].shape()));
                    }
                }
            }
        }
    }
    places.into_iter().map(|place| std::mem::take(&mut sums[place?]).finish(&visits[place?].node)).collect()
}

/// Builds the nodes from `start` to `output` again, and pulls `seed` back through the copy to what they read.
fn through_rebuilt(
    output: &Node,
    seed: Node,
    start: u64,
    active: impl Fn(&Node) -> Option<usize>,
) -> Vec<(usize, Node)> {
    let (region, _) = walk(&[output], |node, _| node.id() > start);
    // Behind fences, the compiler cannot tell that it has computed all this before.
    let fence = |visit: &Visit| visit.inputs.is_empty().then(|| visit.node.then(Op::Fence));
    let mut copies: Vec<Option<Node>> = region.iter().map(fence).collect();
    let boundary =
        region.iter().zip(&copies).filter_map(|(visit, fence)| Some((active(&visit.node)?, fence.clone()?)));
    let (places, variables): (Vec<usize>, Vec<Node>) = boundary.unzip();
    let copy_start = Node::fresh_id();
    for (at, visit) in region.iter().enumerate().filter(|(_, visit)| !visit.inputs.is_empty()) {
        let inputs: Vec<&Node> = visit.inputs().filter_map(|input| copies[input].as_ref()).collect();
        // A mark inside refers to ids of the original, and the copy is dropped soon enough without it.
        copies[at] = Some(if *visit.node.op() == Op::Recompute {
            inputs[0].clone()
        } else {
            visit.node.rebuilt_on(&inputs)
        });
    }
    let copy = copies.pop().flatten().expect("every node has been copied");
    let gradients = pull_back(&copy, seed, &variables, copy_start);
    places.into_iter().zip(gradients).filter_map(|(place, gradient)| Some((place, gradient?))).collect()
}

struct Slice {
    axis: usize,
    start: usize,
    step: isize,
    gradient: Node,
}

/// The gradients that have reached a node so far.
#[derive(Default)]
struct Sum {
    whole: Option<Node>,
    /// Kept apart, because slices that tile the node can be joined instead of padded and added.
    slices: Vec<Slice>,
}

impl Sum {
    fn add(&mut self, gradient: Node) {
        self.whole = Some(match self.whole.take() {
            Some(sum) => sum.add(gradient),
            None => gradient,
        });
    }

    fn finish(mut self, of: &Node) -> Option<Node> {
        let mut slices = std::mem::take(&mut self.slices);
        let Some(axis) = slices.first().map(|slice| slice.axis) else { return self.whole };
        let mut sorted: Vec<&Slice> = slices.iter().collect();
        sorted.sort_by_key(|slice| slice.start);
        let follow = |end: usize, slice: &&Slice| {
            ((slice.axis, slice.start, slice.step) == (axis, end, 1))
                .then(|| end + slice.gradient.shape()[axis])
        };
        if sorted.iter().try_fold(0, follow) == Some(of.shape()[axis]) {
            self.add(Node::concat(&sorted.iter().map(|slice| &slice.gradient).collect::<Vec<_>>(), axis));
            slices.clear();
        }
        for Slice { axis, start, step, gradient } in slices {
            let spread = Op::Spread(View::Slice { axis, step });
            self.add(Node::new(spread, &[&gradient], of.shape(), of.dtype(), Some(Arg::Bits(start as u64))));
        }
        self.whole
    }
}

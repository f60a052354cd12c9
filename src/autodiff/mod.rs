//! Reverse-mode differentiation. Gradients are more graph, so they fuse and can be differentiated again.

mod cotangent;
mod for_loop;
mod numerical;
mod rules;

use cotangent::Cotangent;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::error::Error;
use crate::graph::{Node, Scope, Visit, sites, walk};
use crate::ir::{Arg, Composite, Op, Site, View};

const CAPTURED: &str = "a custom op's use of a tensor that is none of its inputs";

/// The gradient of `output`, which has one element, for each of `variables` that it depends on.
///
/// Those count only through the aliases that have been made of them since `scope` opened.
pub(crate) fn gradients(scope: &Scope, variables: &[Node], output: &Node) -> Vec<Option<Node>> {
    weighted_gradients(scope, variables, &[(output, Node::constant(1.0, output.shape(), output.dtype()))])
}

/// The same for several outputs of any shapes, each with its own gradient.
pub(crate) fn weighted_gradients(
    scope: &Scope,
    variables: &[Node],
    seeds: &[(&Node, Node)],
) -> Vec<Option<Node>> {
    let visits = differentiable_part(seeds, scope.start());
    let cut = visits.iter().find_map(|visit| visit.node.cut_by().filter(|_| scope.contains(&visit.node)));
    if let Some(op) = cut {
        return variables
            .iter()
            .map(|variable| Some(variable.failing_like(move || Error::no_gradient(op))))
            .collect();
    }
    pull_back_along(&visits, seeds, variables)
}

/// Makes `gradients` fail where there are none only because one of `outputs` was built from `variables` too early.
pub(crate) fn fail_if_built_earlier(
    scope: &Scope,
    outputs: &[Node],
    variables: &[Node],
    gradients: &mut [Option<Node>],
    site: Site,
) {
    let is_early = |output: &Node| !scope.contains(output) && output.derives_from(variables);
    if gradients.iter().all(Option::is_none) && outputs.iter().any(is_early) {
        for (gradient, variable) in gradients.iter_mut().zip(variables) {
            *gradient = Some(variable.failing_like(move || Error::built_before_closure(site)));
        }
    }
}

/// `output`, marked so that the backward pass builds the nodes from the id `start` on a second time.
pub(crate) fn recomputed(output: &Node, start: u64) -> Node {
    Node::with_argument(Op::Recompute, &[output], Arg::Bits(start))
}

fn position(visits: &[Visit], node: &Node) -> Option<usize> {
    visits.binary_search_by_key(&node.id(), |visit| visit.node.id()).ok()
}

/// What a gradient can reach from the outputs. Nodes with ids below `start` count as having no inputs.
fn differentiable_part(seeds: &[(&Node, Node)], start: u64) -> Vec<Visit> {
    let outputs: SmallVec<[&Node; 1]> = seeds.iter().map(|&(output, _)| output).collect();
    walk(&outputs, |node, _| node.id() > start && node.dtype().is_float() && *node.op() != Op::Detach).0
}

/// The gradient of each of `variables`, whose ids are below `start`, given `seed` as that of `output`.
fn pull_back(output: &Node, seed: Node, variables: &[Node], start: u64) -> Vec<Option<Node>> {
    let seeds = [(output, seed)];
    pull_back_along(&differentiable_part(&seeds, start), &seeds, variables)
}

fn pull_back_along(visits: &[Visit], seeds: &[(&Node, Node)], variables: &[Node]) -> Vec<Option<Node>> {
    let place = |variable: &Node| position(visits, variable).filter(|_| variable.dtype().is_float());
    let places: Vec<Option<usize>> = variables.iter().map(place).collect();
    let mut is_active = vec![false; visits.len()];
    places.iter().flatten().for_each(|&place| is_active[place] = true);
    for (at, visit) in visits.iter().enumerate() {
        is_active[at] |= visit.inputs().any(|input| is_active[input]);
    }

    // A profile blames a gradient on the line of its forward op.
    let sites = sites(visits);
    let mut sums: Vec<Cotangent> = visits.iter().map(|_| Cotangent::default()).collect();
    for (output, seed) in seeds {
        sums[position(visits, output).expect("the walk starts there")].add(seed.clone());
    }
    // For each `ForLoop`, the gradients of its results. One backward loop takes them all.
    let mut loop_seeds = FxHashMap::<usize, Vec<(usize, Node)>>::default();
    for (at, visit) in
        visits.iter().enumerate().rev().filter(|(at, visit)| is_active[*at] && !visit.inputs.is_empty())
    {
        let sum = std::mem::take(&mut sums[at]);
        // Unfinished, so that the slices of all aliases of a variable are joined at once.
        if *visit.node.op() == Op::Alias {
            sums[visit.inputs[0] as usize].absorb(sum);
            continue;
        }
        if let Some(seeds) = loop_seeds.remove(&at) {
            let inputs: Vec<&Node> = visit.inputs().map(|input| &visits[input].node).collect();
            let wanted: Vec<bool> = visit.inputs().map(|input| is_active[input]).collect();
            for (which, gradient) in for_loop::gradients(&visit.node, &inputs, &wanted, &seeds) {
                sums[visit.inputs[which] as usize].add(gradient);
            }
            continue;
        }
        let Some(d_result) = sum.finish(&visit.node) else { continue };
        let inputs: SmallVec<[&Node; 4]> = visit.inputs().map(|input| &visits[input].node).collect();
        match (visit.node.op(), visit.node.arg()) {
            (Op::Recompute, Some(start)) => {
                let active = |node: &Node| position(visits, node).filter(|&place| is_active[place]);
                through_rebuilt(inputs[0], d_result, start.bits(), active)
                    .into_iter()
                    .for_each(|(place, d)| sums[place].add(d));
            }
            (&Op::View(View::Slice { axis, step }), Some(start)) => {
                sums[visit.inputs[0] as usize].add_to_slice(axis, start.bits() as usize, step, d_result);
            }
            (&Op::View(View::Narrow { axis, start }), _) => {
                sums[visit.inputs[0] as usize].add_to_slice(axis, start, 1, d_result);
            }
            (&Op::Concat { axis }, _) => {
                let mut start = 0;
                for (input, piece) in visit.inputs().zip(inputs) {
                    sums[input].add(d_result.narrow(axis, start, piece.shape()[axis]));
                    start += piece.shape()[axis];
                }
            }
            (Op::Composite(Composite::Custom), _) => {
                let gradients = visit.node.gradient_rule()(&inputs[1..], &visit.node, &d_result);
                let pairs = visit.inputs().skip(1).zip(gradients);
                pairs.filter(|&(input, _)| is_active[input]).for_each(|(input, d)| sums[input].add(d));
                // Its formula was given detached inputs, so it has captured some other tensor.
                let formula = visit.inputs[0] as usize;
                if is_active[formula] {
                    sums[formula].add(d_result.failing_like(|| Error::no_gradient(CAPTURED)));
                }
            }
            (&Op::Output(index), _) if matches!(inputs[0].op(), Op::ForLoop(_)) => {
                loop_seeds.entry(visit.inputs[0] as usize).or_default().push((index, d_result));
            }
            // Straight to the tuple's inputs, so that one op can give all their gradients.
            (&Op::Output(index), _) => {
                let tuple = &visits[visit.inputs[0] as usize];
                let operands: Vec<&Node> = tuple.inputs().map(|input| &visits[input].node).collect();
                let wanted: Vec<bool> = tuple.inputs().map(|input| is_active[input]).collect();
                let output = rules::Output { tuple: &tuple.node, index, y: &visit.node };
                for (which, gradient) in rules::of_output(output, &operands, &wanted, &d_result) {
                    gradient.note_site(sites[at]);
                    sums[tuple.inputs[which] as usize].add(gradient);
                }
            }
            // Last input first: a layer's weight gradient then frees its activations before the pass moves on.
            _ => {
                for (which, input) in visit.inputs().enumerate().rev().filter(|&(_, input)| is_active[input])
                {
                    if let Some(gradient) = rules::gradient(&visit.node, &inputs, which, &d_result) {
                        let gradient = gradient.sum_to(inputs[which].shape());
                        gradient.note_site(sites[at]);
                        sums[input].add(gradient);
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
    // An alias stays as it is, since scopes and traces know their variables by it.
    let (region, _) = walk(&[output], |node, _| node.id() > start && *node.op() != Op::Alias);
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

//! The gradient of a `ForLoop` is another, which runs the backward pass of its body from the last step to the first.
//!
//! It carries the gradients of the carries, and the running totals of those of the invariants. What it needs of the forward
//! pass it gets as slices of the forward loop's stacked values.

use rustc_hash::FxHashSet;

use super::{differentiable_part, pull_back_along};
use crate::graph::{Carry, Node, Sliced, StepGraph, walk};
use crate::ir::{ForLoop, Instr, Op};

/// The gradients of those of the `inputs` of `tuple` that are `wanted`, each with its position. `seeds` are the gradients of
/// some of its results, each with that result's index.
pub(super) fn gradients(
    tuple: &Node,
    inputs: &[&Node],
    wanted: &[bool],
    seeds: &[(usize, Node)],
) -> Vec<(usize, Node)> {
    let for_loop = tuple.for_loop();
    let carried = carries_with_gradients(for_loop, wanted, seeds);
    let stand_in = |(at, &input): (usize, &&Node)| match at {
        _ if at < for_loop.carries => input.placeholder(),
        _ if for_loop.is_sliced(at) => input.placeholder_for_row(),
        // One for each position, since a tensor may be given twice.
        _ if wanted[at] => input.then(Op::Alias),
        _ => input.clone(),
    };
    let step_inputs: Vec<Node> = inputs.iter().enumerate().map(stand_in).collect();
    let start = Node::fresh_id();
    let values = tuple.one_step(&step_inputs);
    let value_of = |result: usize| &values[for_loop.body.outputs[result]];

    let d_next: Vec<Node> = carried.iter().map(|&carry| inputs[carry].placeholder()).collect();
    let mut step_seeds: Vec<(&Node, Node)> =
        carried.iter().map(|&at| value_of(at)).zip(d_next.clone()).collect();
    let mut slices = Vec::new();
    for (result, seed) in seeds.iter().filter(|(result, _)| *result >= for_loop.carries) {
        let slice = Sliced::new(seed.clone());
        step_seeds.push((value_of(*result), slice.one.clone()));
        slices.push(slice);
    }
    let others = (for_loop.carries..inputs.len()).filter(|&at| wanted[at]);
    let positions: Vec<usize> = carried.iter().copied().chain(others).collect();
    let variables: Vec<Node> = positions.iter().map(|&at| step_inputs[at].clone()).collect();
    let backward_start = Node::fresh_id();
    let of_step = pull_back_along(&differentiable_part(&step_seeds, start), &step_seeds, &variables);
    let roots: Vec<&Node> = of_step.iter().flatten().collect();
    if roots.is_empty() {
        return Vec::new();
    }
    let (visits, _) = walk(&roots, |node, _| node.id() > backward_start);
    let read: FxHashSet<u64> = visits.iter().map(|visit| visit.node.id()).collect();
    for at in to_keep(for_loop, values.iter().map(|value| read.contains(&value.id())).collect()) {
        slices.push(Sliced { all: tuple.stacked(at), one: values[at].clone() });
    }
    for at in (0..inputs.len()).filter(|&at| for_loop.is_sliced(at)) {
        slices.push(Sliced { all: inputs[at].clone(), one: step_inputs[at].clone() });
    }

    // Beside each carry and each output: the input whose gradient it gives, if any.
    let (mut carries, mut of_carries) = (Vec::new(), Vec::new());
    let (mut outputs, mut of_outputs) = (Vec::new(), Vec::new());
    let mut d_next = d_next.into_iter();
    for (at, gradient) in positions.into_iter().zip(of_step) {
        if let Some(current) = d_next.next() {
            let own = seeds.iter().filter(|(result, _)| *result == at).map(|(_, seed)| seed.clone());
            let first = own.reduce(|sum, seed| sum.add(seed)).unwrap_or_else(|| current.zeros_like());
            of_carries.push((gradient.is_some() && wanted[at]).then_some(at));
            carries.push(Carry { first, next: gradient.unwrap_or_else(|| current.zeros_like()), current });
        } else if let Some(gradient) = gradient {
            if for_loop.is_sliced(at) {
                of_outputs.push(Some(at));
                outputs.push(gradient);
            } else {
                of_carries.push(Some(at));
                carries.push(running_total(&gradient));
            }
        }
    }
    let (steps, is_reversed) = (for_loop.steps, !for_loop.is_reversed);
    let (last, stacked) =
        StepGraph { start, steps, is_reversed, carries, slices, outputs }.repeated(tuple.site());
    let all = of_carries.into_iter().zip(last).chain(of_outputs.into_iter().zip(stacked));
    all.filter_map(|(at, gradient)| Some((at?, gradient.cast(inputs[at?].dtype())))).collect()
}

fn running_total(term: &Node) -> Carry {
    let term = term.widened();
    let current = term.placeholder();
    Carry { first: term.zeros_like(), next: current.add(term), current }
}

fn passes_gradients(instr: &Instr) -> bool {
    instr.dtype.is_float() && instr.op != Op::Detach
}

/// The carries that lie between a wanted input and a seed, over any number of steps. For any other the gradient is zero, which
/// must not be multiplied by an infinite slope.
fn carries_with_gradients(for_loop: &ForLoop, wanted: &[bool], seeds: &[(usize, Node)]) -> Vec<usize> {
    let (instrs, outputs) = (&for_loop.body.instrs, &for_loop.body.outputs);
    // A graph of the instructions and then the carries, with an edge from each to what it depends on.
    let carry = |index: usize| instrs.len() + index;
    let mut edges: Vec<(usize, usize)> = (0..for_loop.carries).map(|at| (carry(at), outputs[at])).collect();
    let mut sources: Vec<usize> = (0..for_loop.carries).filter(|&at| wanted[at]).map(carry).collect();
    for (at, instr) in instrs.iter().enumerate().filter(|(_, instr)| passes_gradients(instr)) {
        match for_loop.input_of(instr) {
            Some(input) if input < for_loop.carries => edges.push((at, carry(input))),
            Some(input) if wanted[input] => sources.push(at),
            _ => edges.extend(instr.inputs().map(|input| (at, input))),
        }
    }
    let seeded = |&(result, _): &(usize, Node)| match result < for_loop.carries {
        true => carry(result),
        false => outputs[result],
    };
    let len = carry(for_loop.carries);
    let leads_to_a_seed = reached(len, edges.iter().copied(), seeds.iter().map(seeded).collect());
    let is_active = reached(len, edges.iter().map(|&(user, input)| (input, user)), sources);
    (0..for_loop.carries).filter(|&at| leads_to_a_seed[carry(at)] && is_active[carry(at)]).collect()
}

/// For each of `len` vertices, whether `edges` lead there from one of `pending`.
fn reached(len: usize, edges: impl Iterator<Item = (usize, usize)>, mut pending: Vec<usize>) -> Vec<bool> {
    let mut successors = vec![Vec::new(); len];
    edges.for_each(|(from, to)| successors[from].push(to));
    let mut is_reached = vec![false; len];
    while let Some(at) = pending.pop() {
        is_reached[at] = true;
        pending.append(&mut successors[at]);
    }
    is_reached
}

/// The instructions whose values the forward loop is to stack, given which the backward pass reads. It makes views and
/// tuples again, and elementwise values whose inputs it has anyway.
fn to_keep(for_loop: &ForLoop, mut is_needed: Vec<bool>) -> Vec<usize> {
    let instrs = &for_loop.body.instrs;
    let moves_nothing = |op: &Op| matches!(op, Op::View(_)) || op.is_identity();
    for (at, instr) in instrs.iter().enumerate().rev() {
        if is_needed[at] && (moves_nothing(&instr.op) || instr.op.is_tuple()) {
            instr.inputs().for_each(|input| is_needed[input] = true);
        }
    }
    let mut kept = Vec::new();
    let mut is_at_hand = Vec::<bool>::with_capacity(instrs.len());
    for (at, instr) in instrs.iter().enumerate() {
        let is_free = match &instr.op {
            Op::Input(_) => for_loop.input_of(instr) >= Some(for_loop.carries),
            op if op.is_tuple() => is_needed[at],
            Op::Const(_) | Op::Iota | Op::Map(_) | Op::Output(_) => true,
            Op::Composite(op) => op.is_elementwise(),
            op => moves_nothing(op),
        };
        let is_free = is_free && instr.inputs().all(|input| is_at_hand[input]);
        if is_needed[at] && !is_free {
            kept.push(at);
        }
        is_at_hand.push(is_needed[at] || is_free);
    }
    kept
}

//! A `ForLoop` for a batch is one loop, whose body is batched. So are all its carries.

use super::{Operand, map};
use crate::graph::composite::Results;
use crate::graph::{Carry, Node, Sliced, StepGraph};

/// Of its results, only those whose indices are `used` mean anything.
pub(super) fn batched(tuple: &Node, operands: &[Operand], size: usize, used: &[usize]) -> Results {
    let for_loop = tuple.for_loop();
    let start = Node::fresh_id();
    let firsts: Vec<Node> = operands[..for_loop.carries].iter().map(|first| first.for_all(size)).collect();
    let current: Vec<Node> = firsts.iter().map(Node::placeholder).collect();
    // What a step reads, and whether that has the batch's axis.
    let mut inputs: Vec<(Node, bool)> = current.iter().map(|carry| (carry.clone(), true)).collect();
    let mut slices = Vec::new();
    for (at, operand) in operands.iter().enumerate().skip(for_loop.carries) {
        let is_batched = operand.batch.is_some();
        let input = operand.batch.unwrap_or(operand.example);
        if for_loop.is_sliced(at) {
            let slice = Sliced::new(if is_batched { input.transpose(0, 1) } else { input.clone() });
            inputs.push((slice.one.clone(), is_batched));
            slices.push(slice);
        } else {
            inputs.push((input.clone(), is_batched));
        }
    }

    let stacked = used.iter().copied().filter(|&index| index >= for_loop.carries);
    let indices: Vec<usize> = (0..for_loop.carries).chain(stacked).collect();
    let batches: Vec<Node> =
        inputs.iter().filter(|(_, is_batched)| *is_batched).map(|it| it.0.clone()).collect();
    let mut next = map(size, &batches, |examples| {
        let mut examples = examples.iter();
        let mut step_inputs = Vec::with_capacity(inputs.len());
        for (input, is_batched) in &inputs {
            let example = if *is_batched { examples.next() } else { None };
            step_inputs.push(example.unwrap_or(input).clone());
        }
        let values = tuple.one_step(&step_inputs);
        indices.iter().map(|&index| values[for_loop.body.outputs[index]].clone()).collect()
    });
    let outputs = next.split_off(for_loop.carries);
    let carries = firsts.into_iter().zip(current).zip(next);
    let carries = carries.map(|((first, current), next)| Carry { first, current, next }).collect();
    let (steps, is_reversed) = (for_loop.steps, for_loop.is_reversed);
    let (last, stacked) =
        StepGraph { start, steps, is_reversed, carries, slices, outputs }.repeated(tuple.site());

    let mut results = Results::from_elem(tuple.clone(), for_loop.body.outputs.len());
    let batched = last.into_iter().chain(stacked.iter().map(|all| all.transpose(0, 1)));
    for (index, result) in indices.into_iter().zip(batched) {
        results[index] = result;
    }
    results
}

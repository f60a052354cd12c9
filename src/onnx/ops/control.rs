//! Branches and loops. A loop builds its body once for each trip, so shapes may change from one to the next.

use std::rc::Rc;

use super::checked::{concat, require};
use crate::error::Result;
use crate::graph::{Node, evaluate, settle};
use crate::onnx::call::{Call, fail, position};
use crate::onnx::fold::Small;
use crate::onnx::graph::{Graph, Run};
use crate::onnx::item::Item;
use crate::onnx::value::Edge;

/// For all loops of one call of a model together.
const MAX_TRIPS: u64 = 1_000_000;

/// A loop evaluates what it has built after so many steps, so that its memory does not grow with its trips.
const STEPS_PER_EVALUATION: u64 = 512;

pub(super) fn branch(call: &Call, _: &[Option<Item>], run: &mut Run) -> Result<Vec<Item>> {
    let name = if call.one_int(0, None)? != 0 { "then_branch" } else { "else_branch" };
    call.graph(name)?.build(Vec::new(), run)
}

/// Fails unless `trips` more are within the limit.
fn require_room(trips: u64, run: &Run) -> Result<()> {
    require(
        run.trips.saturating_add(trips) <= MAX_TRIPS,
        format_args!("the model's loops take more than {MAX_TRIPS} trips, which is the limit"),
    )
}

/// The inputs from `first` on, none of which may be left out.
pub(super) fn given(items: &[Option<Item>], first: usize) -> Result<Vec<Item>> {
    let items: Option<Vec<Item>> = items.iter().skip(first).cloned().collect();
    items.map_or_else(|| fail("one of its inputs is missing"), Ok)
}

/// One trip of a loop.
pub(super) fn trip(body: &Graph, inputs: Vec<Item>, run: &mut Run) -> Result<Vec<Item>> {
    require_room(1, run)?;
    run.trips += 1;
    run.steps += 1;
    body.build(inputs, run)
}

/// What one output of a body has been on each trip.
#[derive(Default)]
struct Stack {
    /// The earlier ones, joined along a new first axis.
    chunks: Vec<Edge>,
    latest: Vec<Edge>,
}

fn joined(edges: &[Edge]) -> Result<Edge> {
    let nodes: Vec<&Node> = edges.iter().map(Edge::node).collect();
    Ok(Edge::typed(&concat(&nodes, 0)?, edges[0].element_type()))
}

impl Stack {
    fn push(&mut self, row: &Edge) {
        self.latest.push(Edge::typed(&row.node().unsqueeze(0), row.element_type()));
    }

    fn join_latest(&mut self) -> Result<()> {
        if !self.latest.is_empty() {
            self.chunks.push(joined(&std::mem::take(&mut self.latest))?);
        }
        Ok(())
    }
}

/// A loop under way. The first outputs of its body are carried to the next trip, and the others are stacked.
struct Loop<'a> {
    body: &'a Graph,
    carried: Vec<Item>,
    stacks: Vec<Stack>,
    /// The run's count of steps at the last evaluation.
    evaluated_at: u64,
}

impl<'a> Loop<'a> {
    fn new(body: &'a Graph, carried: Vec<Item>, run: &Run) -> Result<Self> {
        let Some(stacked) = body.outputs.len().checked_sub(carried.len()) else {
            return fail(format_args!("its body must give at least {} outputs", carried.len()));
        };
        let stacks = std::iter::repeat_with(Stack::default).take(stacked).collect();
        Ok(Self { body, carried, stacks, evaluated_at: run.steps })
    }

    /// The body's inputs are `before`, what is carried, and `after`.
    fn advance(&mut self, before: Option<Item>, after: Vec<Item>, run: &mut Run) -> Result<()> {
        let count = self.carried.len();
        let inputs = before.into_iter().chain(self.carried.drain(..)).chain(after).collect();
        self.carried = trip(self.body, inputs, run)?;
        for (stack, row) in self.stacks.iter_mut().zip(self.carried.split_off(count)) {
            stack.push(row.tensor()?);
        }
        if run.steps - self.evaluated_at >= STEPS_PER_EVALUATION {
            self.evaluated_at = run.steps;
            self.stacks.iter_mut().try_for_each(Stack::join_latest)?;
            settle(&self.newest())?;
        }
        Ok(())
    }

    /// The nodes that the last trip may have left pending.
    fn newest(&self) -> Vec<&Node> {
        let stacked = self.stacks.iter().filter_map(|stack| stack.latest.last().or(stack.chunks.last()));
        let edges = self.carried.iter().flat_map(Item::edges).chain(stacked);
        edges
            .filter(|edge| edge.small.is_none())
            .map(Edge::node)
            .filter(|node| !node.is_evaluated())
            .collect()
    }

    /// For a loop whose first carried value is its condition.
    fn goes_on(&self) -> Result<bool> {
        let condition = self.carried[0].tensor()?;
        if condition.small.is_none() && !condition.node().is_evaluated() {
            // In one plan with the rest, which shares its work.
            evaluate(&self.newest())?;
        }
        match condition.values()?[..] {
            [only] => Ok(only.to_f64() != 0.0),
            _ => fail("its condition must be one boolean"),
        }
    }

    /// What is carried, and the stacks.
    fn finish(self) -> Result<(Vec<Item>, Vec<Edge>)> {
        let mut stacked = Vec::new();
        for (mut stack, port) in self.stacks.into_iter().zip(&self.body.output_ports[self.carried.len()..]) {
            stack.join_latest()?;
            stacked.push(match port {
                _ if !stack.chunks.is_empty() => joined(&stack.chunks)?,
                Some(port) => port.empty_stack()?,
                None => return fail("it takes no trip, and the file does not say the type of an output"),
            });
        }
        Ok((self.carried, stacked))
    }
}

/// As in ONNX Runtime, the body's condition counts even if the node has none.
pub(super) fn repeat(call: &Call, items: &[Option<Item>], run: &mut Run) -> Result<Vec<Item>> {
    let body = call.graph("body")?;
    let most = call.one_int(0, Some(i64::MAX))?.max(0) as u64;
    let condition = call.edge(1).cloned().unwrap_or_else(|_| Small::truth().into());
    let mut state = Loop::new(body, [vec![condition.into()], given(items, 2)?].concat(), run)?;
    let mut done = 0;
    while done < most && state.goes_on()? {
        if done == 1 && body.never_changes(1, 0) {
            require_room(most - 1, run)?;
        }
        let number = Edge::from(Small::sizes(&[done as usize], &[]));
        state.advance(Some(number.into()), Vec::new(), run)?;
        done += 1;
    }
    let (carried, stacked) = state.finish()?;
    Ok(carried.into_iter().skip(1).chain(stacked.into_iter().map(Item::from)).collect())
}

/// The number at `at` of a list that has one for each scanned input or output.
fn nth(call: &Call, attribute: &str, at: usize) -> Result<i64> {
    match call.ints(attribute)?.map(|list| list.get(at)) {
        Some(None) => fail(format_args!("`{attribute}` is too short")),
        number => Ok(number.flatten().copied().unwrap_or(0)),
    }
}

fn row(x: &Edge, axis: usize, at: usize) -> Item {
    Edge::typed(&x.node().narrow(axis, at, 1).squeeze(&[axis]), x.element_type()).into()
}

/// A scan of `inputs`: the first states, and then the tensors that it runs along.
fn scanned(call: &Call, mut inputs: Vec<Item>, run: &mut Run) -> Result<Vec<Item>> {
    let count = call.count("num_scan_inputs", None)?;
    require(count <= inputs.len(), format_args!("it has fewer than {count} inputs"))?;
    let directions = if call.opset < 9 { "directions" } else { "scan_input_directions" };
    let sequences = inputs.split_off(inputs.len() - count);
    let mut sources = Vec::new();
    for (at, sequence) in sequences.iter().enumerate() {
        let x = sequence.tensor()?;
        let axis = position(nth(call, "scan_input_axes", at)?, x.shape().len())?;
        sources.push((x, axis, nth(call, directions, at)? != 0));
    }
    let lengths: Vec<usize> = sources.iter().map(|&(x, axis, _)| x.shape()[axis]).collect();
    let len = lengths[0];
    require(
        lengths.iter().all(|&other| other == len),
        format_args!("its inputs have the lengths {lengths:?}"),
    )?;
    require_room(len as u64, run)?;

    let mut state = Loop::new(call.graph("body")?, inputs, run)?;
    for step in 0..len {
        let rows = sources
            .iter()
            .map(|&(x, axis, is_reversed)| row(x, axis, if is_reversed { len - 1 - step } else { step }));
        state.advance(None, rows.collect(), run)?;
    }
    let (mut outputs, stacked) = state.finish()?;
    for (at, stack) in stacked.iter().enumerate() {
        let y = stack.node();
        let y = if nth(call, "scan_output_directions", at)? != 0 { y.flip(0) } else { y.clone() };
        let mut order: Vec<usize> = (1..y.rank()).collect();
        order.insert(position(nth(call, "scan_output_axes", at)?, y.rank())?, 0);
        outputs.push(Edge::typed(&y.permute(&order), stack.element_type()).into());
    }
    Ok(outputs)
}

pub(super) fn scan(call: &Call, items: &[Option<Item>], run: &mut Run) -> Result<Vec<Item>> {
    if call.opset >= 9 {
        return scanned(call, given(items, 0)?, run);
    }
    // In opset 8, all inputs and outputs have a batch as their first axis.
    require(call.optional(0).is_none(), "`sequence_lens` is not implemented")?;
    let inputs = (1..items.len().max(2)).map(|at| call.edge(at)).collect::<Result<Vec<_>>>()?;
    let batch = inputs[0].shape().first().copied().unwrap_or(0);
    let fits = batch > 0 && inputs.iter().all(|x| x.shape().first() == Some(&batch));
    require(fits, "its inputs must begin with one batch axis, which is not empty")?;
    require_room(batch as u64, run)?;
    let mut stacks: Vec<Stack> = Vec::new();
    for example in 0..batch {
        let outputs = scanned(call, inputs.iter().map(|x| row(x, 0, example)).collect(), run)?;
        stacks.resize_with(outputs.len(), Stack::default);
        for (stack, output) in stacks.iter_mut().zip(&outputs) {
            stack.push(output.tensor()?);
        }
    }
    stacks.iter().map(|stack| Ok(joined(&stack.latest)?.into())).collect()
}

/// Runs the body on each tensor of the first sequence, with those at the same place in other sequences.
pub(super) fn map_sequences(call: &Call, items: &[Option<Item>], run: &mut Run) -> Result<Vec<Item>> {
    let (body, inputs) = (call.graph("body")?, given(items, 0)?);
    let len = super::sequence::sequence(items)?.len();
    let mut results = vec![Vec::new(); body.outputs.len()];
    for at in 0..len {
        let argument = |input: &Item| match input {
            Item::Sequence(edges) if edges.len() == len => Ok(Edge::clone(&edges[at]).into()),
            Item::Sequence(edges) => {
                fail(format_args!("its sequences have {len} and {} tensors", edges.len()))
            }
            other => Ok(other.clone()),
        };
        let outputs = trip(body, inputs.iter().map(argument).collect::<Result<_>>()?, run)?;
        for (result, output) in results.iter_mut().zip(&outputs) {
            result.push(Rc::new(output.tensor()?.clone()));
        }
    }
    results.into_iter().map(|edges| Item::sequence_of(edges.into_iter())).collect()
}

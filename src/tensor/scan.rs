//! Running a function of one step over a sequence.

use std::panic::Location;

use super::tensors::{Nodes, Prefixed, Tensors, filled, nodes, prefixed};
use super::vmap::{Examples, batch_size};
use super::{Tensor, raw, shape_error};
use crate::error::Result;
use crate::graph::{Node, StepGraph};
use crate::ir::DType;
use crate::shape;
use crate::shape::{Dim, Dyn, Size};

/// What [`scan`] goes through: tensors with one first axis, as for [`vmap`](crate::vmap), or just a number of steps, as a
/// `usize` or a [`Size`].
#[diagnostic::on_unimplemented(
    message = "`scan` needs tensors with a first axis, or a number of steps, found `{Self}`"
)]
pub trait Steps {
    /// The axis that numbers the steps.
    type Count: Dim;
    /// What one step gets: the tensors without that axis, or else the step's number, from 0.
    type Step;
    #[doc(hidden)]
    fn sequences(&self) -> Nodes;
    /// With the next of `nodes` in the place of each tensor.
    #[doc(hidden)]
    fn step(&self, nodes: &mut Nodes) -> Self::Step;
}

#[diagnostic::do_not_recommend]
impl<X: Examples> Steps for X {
    type Count = X::Batch;
    type Step = X::Example;

    fn sequences(&self) -> Nodes {
        Nodes::new(nodes(self))
    }

    fn step(&self, nodes: &mut Nodes) -> X::Example {
        self.example(nodes)
    }
}

impl<D: Dim> Steps for Size<D> {
    type Count = D;
    type Step = Tensor<(), u32>;

    fn sequences(&self) -> Nodes {
        self.get().sequences()
    }

    fn step(&self, nodes: &mut Nodes) -> Self::Step {
        nodes.next()
    }
}

impl Steps for usize {
    type Count = Dyn;
    type Step = Tensor<(), u32>;

    fn sequences(&self) -> Nodes {
        Nodes::new(vec![Node::iota(&[*self], DType::U32)])
    }

    fn step(&self, nodes: &mut Nodes) -> Self::Step {
        nodes.next()
    }
}

/// A recurrence, as JAX's `lax.scan`. For each of the `steps`, `function` turns the carry and that step's slice into the next
/// carry and an output, which may be `()`. It gives the last carry, and the outputs with the steps as their first axis.
///
/// The function runs once, and its graph becomes the body of a loop, so the plan is as small for any number of steps. It
/// cannot read a step's values. What it captures or reads of a model is shared by all steps, and gets its gradient.
/// Whatever it draws at random differs from step to step.
///
/// ```
/// # use shapewise::prelude::*;
/// let deposits = Tensor::new([1.0f32, 2.0, 3.0]);
/// let (last, balances) = scan(Tensor::new(0.0f32), &deposits, |balance, deposit| {
///     let balance = balance * 2.0 + deposit;
///     (balance.clone(), balance)
/// });
/// assert_eq!((last.item()?, balances.to_vec()?), (11.0, vec![1.0, 4.0, 11.0]));
///
/// // With a number of steps, each gets its own number.
/// let (total, ()) = scan(Tensor::new(0u32), 5, |total, step| (total + step, ()));
/// assert_eq!(total.item()?, 10);
/// # Ok::<(), Error>(())
/// ```
///
/// # Panics
/// If the first axes of the tensors differ in size, or the next carry has other run-time sizes than the first.
#[doc(alias = "fori_loop")]
#[track_caller]
pub fn scan<C: Tensors, X: Steps, Y: Tensors>(
    carry: C,
    steps: X,
    function: impl FnOnce(&C::Owned, &X::Step) -> (C::Owned, Y),
) -> (C::Owned, Prefixed<shape![X::Count], Y>) {
    let mut outputs = None;
    let mut function = Some(function);
    let (last, stacked) = repeat(&nodes(&carry), &steps.sequences().rest(), &mut |current, slices| {
        let function = function.take().expect("the function runs once");
        let step = steps.step(&mut Nodes::new(slices.to_vec()));
        let (next, given) = function(&filled(&carry, current.iter().cloned()), &step);
        let listed = (nodes(&next), nodes(&given));
        outputs = Some(given);
        listed
    });
    let outputs = outputs.expect("the function has run");
    (filled(&carry, last), prefixed::<shape![X::Count], _>(&outputs, stacked))
}

/// From the carries and the slices to the next carries and the outputs.
type StepFunction<'a> = dyn FnMut(&[Node], &[Node]) -> (Vec<Node>, Vec<Node>) + 'a;

/// The last carries, and the stacked outputs.
#[track_caller]
fn repeat(carries: &[Node], sequences: &[Node], step: &mut StepFunction) -> (Vec<Node>, Vec<Node>) {
    // No stand-in could follow a shape error here, since the function would have nothing to run on.
    let steps = match batch_size("scan", sequences) {
        Ok(steps) => steps,
        Err(error) => panic!("{error}"),
    };
    let mut outcome = Ok(());
    let graph = StepGraph::of(steps, carries, sequences, |current, slices| {
        let (next, outputs) = step(current, slices);
        outcome = keeps_its_shapes(current, &next);
        (if outcome.is_ok() { next } else { current.to_vec() }, outputs)
    });
    shape_error::report(outcome);
    graph.repeated(Some(Location::caller()))
}

fn keeps_its_shapes(current: &[Node], next: &[Node]) -> Result<()> {
    let [before, after] = [current, next].map(|carry| carry.iter().map(Node::shape).collect::<Vec<_>>());
    if before != after {
        return raw::fail(
            "scan",
            format_args!("the carry has the shapes {before:?}, but a step gives {after:?}"),
        );
    }
    Ok(())
}

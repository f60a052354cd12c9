//! Functions whose graph is built once and run many times.

use std::marker::PhantomData;

use super::recording::{Mismatch, Recorder, Recording};
use super::tracer::open_scopes;
use crate::error::{Error, Result};
use crate::graph::{Interface, Node, Replay, Scopes, evaluate};
use crate::tensor::Tensors;
use crate::tensor::tensors::{filled, map_nodes, nodes};

const OP: &str = "a traced function";

/// Builds the graph of `function` once, for inputs like `example`, so that [`Traced::call`] need not.
///
/// Each call reads the current weights of the parameters that the function used, on whichever thread, and draws new
/// dropout masks. A call is an error once those layers have changed in another way: in precision, device, mode or
/// adapters, or because some of them have been dropped, as by an assignment. If all have, the trace goes on with their
/// weights. The function's own code does not run again, so the layers, other tensors, numbers and branches that it used are
/// fixed now.
/// It cannot read a value that depends on its inputs, nor one that depends on a model and that it goes on to use.
///
/// ```
/// # use shapewise::prelude::*;
/// let (a, b) = (Tensor::new([1.0f32, 4.0]), Tensor::new([10.0f32, 20.0]));
/// let mut f = trace((&a, &b), |(a, b)| a.sqrt() + b)?;
/// assert_eq!(f.call((&a, &b))?.to_vec()?, [11.0, 22.0]);
/// // `a` is the same tensor as before, so its square root is not taken again.
/// assert_eq!(f.call((&a, &a))?.to_vec()?, [2.0, 6.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// If it has read such a value, or its result depends on the inputs of another function that is being traced.
pub fn trace<X: Tensors, Y: Tensors>(
    example: X,
    function: impl FnOnce(&X::Owned) -> Y,
) -> Result<Traced<X::Owned, Y::Owned>> {
    let (recorder, arguments) = Recorder::start(&example);
    let outputs = function(&arguments);
    let interface = Interface { outputs: nodes(&outputs), ..Interface::default() };
    let results = interface.outputs.len();
    let recording = recorder.finish(interface, results)?.into_partial()?;
    Ok(Traced { recording, outputs: map_nodes(&outputs, Node::placeholder), marker: PhantomData })
}

/// A function from `X` to `Y`, made by [`trace`].
pub struct Traced<X, Y> {
    recording: Recording,
    /// How the outputs are arranged.
    outputs: Y,
    marker: PhantomData<fn(X)>,
}

crate::opaque::debug_as_name!([X, Y] Traced<X, Y>);

impl<X, Y: Tensors<Owned = Y>> Traced<X, Y> {
    /// Evaluates the function. Only the kernels run that depend on an input which is not the same tensor as in
    /// the last call, or on weights that have changed.
    ///
    /// # Errors
    /// If an input has other run-time sizes or another device than the example's, if the model has changed in more
    /// than its values, if a gradient would have to pass through the call, or as for [`Tensor::eval`](crate::Tensor::eval).
    pub fn call(&mut self, inputs: impl Tensors<Owned = X>) -> Result<Y> {
        let arguments = nodes(&inputs);
        check(&self.recording, self.recording.mismatch(&inputs), &arguments)?;
        let scopes = evaluate_inputs(&self.recording, arguments)?;
        let results = self.recording.call(&inputs, Replay::run)?;
        let cut = |result: &Node| Ok(Node::cut_from(&scopes, OP, result.resident()?, result.device()));
        Ok(filled(&self.outputs, results.iter().map(cut).collect::<Result<Vec<_>>>()?))
    }
}

/// A trace cannot run its function again, so what would make a step record anew is an error.
fn check(recording: &Recording, mismatch: Option<Mismatch>, arguments: &[Node]) -> Result<()> {
    let changed = |what: &str| Error::shape("call", format!("{what} since it was traced; trace it again"));
    let forms = recording.arguments();
    Err(match mismatch {
        None | Some(Mismatch::Orphaned) => return Ok(()),
        Some(Mismatch::ArgumentCount) => Error::shape(
            "call",
            format!("it was traced with {} inputs, but is given {}", forms.len(), arguments.len()),
        ),
        Some(Mismatch::Argument(at)) => {
            let (number, shape, traced) = (at + 1, arguments[at].shape(), forms[at].shape());
            match arguments[at].device() {
                Some(device) if shape == traced => Error::device(format!(
                    "input {number} is on {device}, but the function was traced on {}",
                    recording.device()
                )),
                _ => Error::shape(
                    "call",
                    format!("input {number} has the shape {shape:?}, but was traced with {traced:?}"),
                ),
            }
        }
        Some(Mismatch::Setting(change)) => changed(change.describe()),
        Some(Mismatch::WeightsMoved(device)) => {
            Error::device(format!("the weights have moved to {device}; trace it again"))
        }
        Some(Mismatch::Precision) => changed("the precision of the weights has changed"),
    })
}

/// Evaluates the arguments and the weights in one plan. Gives the scopes that the results belong to: those of the
/// arguments, and those of a read of each of the weights.
fn evaluate_inputs(recording: &Recording, mut inputs: Vec<Node>) -> Result<Scopes> {
    let mut scopes = if recording.uses_a_model() { open_scopes() } else { Scopes::default() };
    for slot in recording.weights() {
        let weights = slot.lock();
        scopes.add(&slot.watchers.scopes_of(&weights));
        inputs.push(weights.clone());
    }
    for input in &inputs {
        scopes.add(input.scopes());
    }
    scopes.refuse_to_cut(OP)?;
    evaluate(&inputs.iter().collect::<Vec<_>>())?;
    Ok(scopes)
}

//! Functions whose graph is built once and run many times.

use std::marker::PhantomData;
use std::sync::Arc;

use super::Slot;
use super::form::Form;
use super::setting::Settings;
use super::stream::Source;
use super::tracer::{Reads, Tracer, open_scopes};
use crate::error::{Error, Result};
use crate::graph::{Key, Node, Partial, Scopes};
use crate::tensor::Tensors;
use crate::tensor::tensors::{map_nodes, nodes};

/// The classes of inputs that change together. Each argument has one of its own, as far as they last.
const WEIGHTS: usize = 0;
const KEYS: usize = 1;
const ARGUMENTS: std::ops::Range<usize> = 2..Partial::CLASSES;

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
    let arguments = map_nodes(&example, Node::placeholder);
    let tracer = Tracer::start();
    let outputs = function(&arguments);
    let results = nodes(&outputs);
    let recording = Recording::new(nodes(&arguments), tracer.reads_behind(&results)?, &results)?;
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
        let mut results = self.recording.call(nodes(&inputs))?.into_iter();
        Ok(map_nodes(&self.outputs, |_| results.next().expect("there is a result for each output")))
    }
}

struct Recording {
    replay: Partial,
    arguments: Vec<Node>,
    weights: Vec<(Arc<Slot>, Form)>,
    settings: Settings,
    keys: Vec<Arc<Source>>,
}

impl Recording {
    fn new(arguments: Vec<Node>, reads: Reads, outputs: &[Node]) -> Result<Self> {
        let mut inputs: Vec<(&Node, usize)> = arguments.iter().zip(ARGUMENTS.cycle()).collect();
        inputs.extend(reads.weights.iter().map(|(_, node)| (node, WEIGHTS)));
        inputs.extend(reads.keys.iter().flat_map(|draw| &draw.key.0).map(|half| (half, KEYS)));
        let replay = Partial::new(&inputs, KEYS, outputs)?;
        let weights =
            reads.weights.into_iter().map(|(slot, _)| (slot.clone(), Form::of_slot(&slot))).collect();
        Ok(Self {
            replay,
            arguments,
            weights,
            settings: reads.settings,
            keys: reads.keys.into_iter().map(|draw| draw.source).collect(),
        })
    }

    fn call(&mut self, mut inputs: Vec<Node>) -> Result<Vec<Node>> {
        if inputs.len() != self.arguments.len() {
            return Err(Error::shape(
                "call",
                format!("it was traced with {} inputs, but is given {}", self.arguments.len(), inputs.len()),
            ));
        }
        for (number, (input, traced)) in (1..).zip(inputs.iter().zip(&self.arguments)) {
            if input.shape() != traced.shape() {
                let shape = input.shape();
                let traced = traced.shape();
                return Err(Error::shape(
                    "call",
                    format!("input {number} has the shape {shape:?}, but was traced with {traced:?}"),
                ));
            }
            if let Some(device) = input.device().filter(|&device| device != self.replay.device()) {
                return Err(Error::device(format!(
                    "input {number} is on {device}, but the function was traced on {}",
                    self.replay.device()
                )));
            }
        }
        let changed =
            |what: &str| Error::shape("call", format!("{what} since it was traced; trace it again"));
        if let Some(change) = self.settings.change().filter(|_| !self.settings.all_are_dropped()) {
            return Err(changed(change.describe()));
        }
        for (slot, form) in &self.weights {
            let weights = slot.current().node();
            if let Some(device) = weights.device().filter(|&device| device != self.replay.device()) {
                return Err(Error::device(format!("the weights have moved to {device}; trace it again")));
            }
            if !form.admits_slot(slot.current(), self.replay.device()) {
                return Err(changed("the precision of the weights has changed"));
            }
            inputs.push(weights);
        }
        const OP: &str = "a traced function";
        // Those of a read of each of the weights, and those of the arguments.
        let mut scopes =
            if self.weights.is_empty() && self.keys.is_empty() { Scopes::default() } else { open_scopes() };
        for slot in self.weights.iter().map(|(slot, _)| slot.current()) {
            scopes.add(&slot.watchers.scopes_of(&slot.lock()));
        }
        inputs.iter().for_each(|input| scopes.add(input.scopes()));
        scopes.refuse_to_cut(OP)?;
        inputs.extend(self.keys.iter().flat_map(|source| Key::evaluated(source.draw()).0));
        let outputs = self.replay.call(&inputs.iter().collect::<Vec<_>>())?;
        Ok(outputs.into_iter().map(|(array, device)| Node::cut_from(&scopes, OP, array, device)).collect())
    }
}

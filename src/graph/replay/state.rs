//! State that a replay updates in place: weights, an optimizer's moments, caches.
//!
//! A node that nothing else can reach gives up its value for the run, and then stands for the new one under a new
//! identity. So no node is made, and after a panic in the run the old ones say that they are lost.

use std::sync::Arc;

use super::Replay;
use crate::backend::Array;
use crate::error::Result;
use crate::graph::Node;
use crate::graph::node::{Ready, Value};
use crate::graph::sources::Sources;

/// Calls its argument on each tensor of a state, in the order of [`Interface::state`](super::Interface::state).
type ForEachTensor<'a> = dyn FnMut(&mut dyn FnMut(&mut Node)) + 'a;

impl Replay {
    /// Runs on a state, and replaces all of its tensors, or after an error none. All other inputs are bound.
    pub fn update(&mut self, state: &mut ForEachTensor) -> Result<()> {
        let mut outcome = Ok(());
        self.visit(state, |replay, (_, input), node| {
            if outcome.is_ok() {
                outcome = replay.bind(input, node);
            }
        });
        outcome?;
        self.visit(state, |replay, (_, input), node| replay.lend(input, node));
        if let Err(error) = self.run() {
            self.visit(state, |replay, (_, input), node| replay.take_back(input, node));
            return Err(error);
        }
        self.visit(state, |replay, (output, _), node| replay.deliver(output, node));
        Ok(())
    }

    /// Visits each tensor of `state` with its output and its input.
    fn visit(
        &mut self,
        state: &mut ForEachTensor,
        mut visit: impl FnMut(&mut Self, (usize, usize), &mut Node),
    ) {
        let mut at = 0;
        state(&mut |node| {
            let interface = self.state[at];
            visit(self, interface, node);
            at += 1;
        });
    }

    /// Lets the run overwrite this input, if `node` is the one handle on it.
    fn lend(&mut self, input: usize, node: &mut Node) {
        if self.inputs[input].is_some()
            && let Some(mut ready) = node.take_value()
        {
            ready.array.take();
            self.boxes.push(ready);
        }
    }

    /// Gives a lent node its value again, after a run that has failed.
    fn take_back(&mut self, input: usize, node: &Node) {
        let mut state = node.state();
        if let (Value::Lost, Some(array)) = (&state.value, self.inputs[input].and_then(|at| self.array(at))) {
            state.value = Value::Ready(self.boxed(array));
        }
    }

    /// Lets a result of the next run take the memory of `node`, if this is the one handle on it.
    pub fn recycle(&mut self, node: &mut Node) {
        if let Some(mut ready) = node.take_value() {
            self.bindings.spares.push(ready.array.take().storage().clone());
            self.boxes.push(ready);
        }
    }

    /// After a run that has succeeded, makes `node` the handle on an output of its shape and type.
    pub fn deliver(&mut self, output: usize, node: &mut Node) {
        let (value, device) = self.outputs[output];
        let array = self.array(value).expect("a run computes every output");
        node.renew(self.boxed(array), device);
    }

    /// Lets go of the inputs and the outputs. Replaced state that could not be overwritten serves the next run.
    ///
    /// A partial replay keeps its values, since its next run starts from them.
    pub fn end_call(&mut self) {
        if self.partial.is_some() {
            return self.release_spares();
        }
        for donor in self.values.iter().filter_map(|value| value.donor) {
            let storage = self.bindings.inputs[self.values[donor].slot].take();
            self.bindings.spares.extend(storage.filter(|storage| Arc::strong_count(storage) == 1));
        }
        for value in &mut self.values {
            value.array = None;
            self.bindings.inputs[value.slot] = None;
        }
    }

    /// Frees the memory that was to serve the next run.
    pub fn release_spares(&mut self) {
        self.bindings.spares.clear();
    }

    fn boxed(&mut self, array: Array) -> Box<Ready> {
        let ready = Ready { array, sources: Sources::NONE };
        match self.boxes.pop() {
            Some(mut empty) => {
                *empty = ready;
                empty
            }
            None => Box::new(ready),
        }
    }
}

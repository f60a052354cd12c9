//! State that a replay updates in place: weights, an optimizer's moments, caches.
//!
//! A node that nothing else can reach gives up its value for the run, and then stands for the new one under a new
//! identity. So no node is made, and after a panic in the run the old ones say that they are lost.

use std::sync::Arc;

use super::Replay;
use crate::backend::Array;
use crate::graph::Node;
use crate::graph::node::{Ready, Value};
use crate::graph::sources::Sources;

impl Replay {
    /// Lets the run use the memory of `node`, if this is the one handle on it. If it is bound to an input, the run may
    /// overwrite that; otherwise any result may take it.
    pub fn lend(&mut self, input: Option<usize>, node: &mut Node) {
        if input.is_some_and(|input| self.inputs[input].is_none()) {
            return;
        }
        if let Some(mut ready) = node.take_value() {
            let array = ready.array.take();
            self.bindings.spares.extend(input.is_none().then(|| array.storage().clone()));
            self.boxes.push(ready);
        }
    }

    /// After a run that has failed, for a node that was offered as this input.
    pub fn take_back(&mut self, input: usize, node: &Node) {
        let mut state = node.state();
        if let (Value::Lost, Some(array)) = (&state.value, self.inputs[input].and_then(|at| self.array(at))) {
            state.value = Value::Ready(self.boxed(array));
        }
    }

    /// After a run that has succeeded, makes `node` the handle on an output of its shape and type.
    pub fn deliver(&mut self, output: usize, node: &mut Node) {
        let (array, device) = self.output(output);
        node.renew(self.boxed(array), device);
    }

    /// Lets go of the inputs and the outputs. Replaced state that could not be overwritten serves the next run.
    pub fn clear(&mut self) {
        for donor in self.places.iter().filter_map(|place| place.donor) {
            let storage = self.bindings.inputs[self.places[donor].slot].take();
            self.bindings.spares.extend(storage.filter(|storage| Arc::strong_count(storage) == 1));
        }
        for place in &mut self.places {
            (place.array, self.bindings.inputs[place.slot]) = (None, None);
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

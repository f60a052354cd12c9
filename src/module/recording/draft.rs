//! One run of a closure on placeholders: its graph, and the weights, random keys and settings that it has used.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Form, Recording};
use crate::error::Result;
use crate::graph::{Interface, Node, Partial, Replay, Scopes, evaluate, fingerprint};
use crate::module::Slot;
use crate::module::setting::Settings;
use crate::module::tracer::{Draw, Reads, Tracer};
use crate::tensor::Tensors;
use crate::tensor::tensors::{map_nodes, nodes};

/// Equal for two runs of a closure that compute the same: a hash of the graph, and the slots that it reads.
pub(super) type Identity = (u64, Vec<u64>);

/// Notes what a closure uses, for as long as it lives.
pub(in crate::module) struct Recorder {
    tracer: Tracer,
    arguments: Vec<Node>,
}

impl Recorder {
    /// Also gives the placeholders that the closure is to be called with.
    pub fn start<X: Tensors>(example: &X) -> (Self, X::Owned) {
        let tracer = Tracer::start();
        let scopes = tracer.scope().as_set();
        let arguments = map_nodes(example, |node| node.placeholder_in(scopes.clone()));
        (Self { tracer, arguments: nodes(&arguments) }, arguments)
    }

    /// The scopes for any further placeholders.
    pub fn scopes(&self) -> Scopes {
        self.tracer.scope().as_set()
    }

    /// Whether this thread has asked for a value that depends on the placeholders or on weights.
    pub fn has_read_a_value(&self) -> bool {
        self.tracer.scope().was_read()
    }

    /// `interface` is the closure's own, and so many of its first outputs are the `results` of a call.
    ///
    /// Fails if a value on the way to the outputs has been computed, and so would never change.
    pub fn finish(self, mut interface: Interface, results: usize) -> Result<Draft> {
        let Reads { weights: mut reads, keys, settings } = self.tracer.reads_behind(&interface.outputs)?;
        let first_argument = interface.inputs.len();
        interface.inputs.extend(self.arguments);
        let first_weight = interface.inputs.len();
        // Threads may have read them in any order.
        reads.sort_by_key(|(slot, _)| slot.id);
        let mut weights = Vec::new();
        for (slot, read) in reads {
            let form = Form::of_slot(&slot);
            weights.push((slot, form));
            interface.inputs.push(read);
        }
        let first_key = interface.numbers.len();
        interface.numbers.extend(keys.iter().flat_map(|draw| draw.key.0.clone()));
        let start = self.tracer.scope().start();
        Ok(Draft {
            start,
            interface,
            results,
            first_argument,
            first_weight,
            first_key,
            weights,
            keys,
            settings,
        })
    }
}

pub(in crate::module) struct Draft {
    /// Below the id of every node that the closure has built.
    pub(super) start: u64,
    pub(super) interface: Interface,
    pub(super) results: usize,
    pub(super) first_argument: usize,
    first_weight: usize,
    pub(super) first_key: usize,
    /// One for each input from `first_weight` on.
    pub(super) weights: Vec<(Arc<Slot>, Form)>,
    pub(super) keys: Vec<Draw>,
    pub(super) settings: Settings,
}

impl Draft {
    pub(super) fn arguments(&self) -> &[Node] {
        &self.interface.inputs[self.first_argument..self.first_weight]
    }

    /// Makes all reads of the same weights one input, as they are in the program of an ordinary evaluation.
    pub(super) fn merge_reads(&mut self) {
        let reads = self.interface.inputs.split_off(self.first_weight);
        let mut known: FxHashSet<u64> = self.interface.inputs.iter().map(Node::id).collect();
        for (read, weights) in reads.into_iter().zip(std::mem::take(&mut self.weights)) {
            let node = read.aliased().filter(|_| !read.is_evaluated()).unwrap_or(read);
            if known.insert(node.id()) {
                self.weights.push(weights);
                self.interface.inputs.push(node);
            }
        }
    }

    /// Takes back the draws that other threads have made for the closure. Its own thread's have moved no stream on.
    pub(super) fn rewind_draws(&self) {
        for draw in self.keys.iter().filter(|draw| !draw.is_own) {
            draw.source.rewind();
        }
    }

    /// What is older than `start` counts by which tensor or parameter it is, and the rest by how it was built.
    pub(super) fn identity(&self, start: u64) -> Result<Identity> {
        let slots = self.weights.iter().map(|(slot, _)| slot.id).filter(|&id| id < start);
        Ok((fingerprint(&self.interface, start)?, slots.collect()))
    }

    /// A recording whose every call runs the whole graph. Inputs that are older than `start` are evaluated now.
    pub(super) fn into_whole(self, start: u64) -> Result<Recording> {
        // First weights may still be pending, and would each take a plan as they are bound.
        evaluate(&self.interface.inputs.iter().filter(|input| input.id() < start).collect::<Vec<_>>())?;
        let replay = Replay::new(&self.interface)?;
        Ok(Recording::new(self, replay))
    }

    /// A recording whose calls run only what follows from a changed input.
    pub fn into_partial(self) -> Result<Recording> {
        let replay = Partial::replay(&self.interface, self.first_weight)?;
        Ok(Recording::new(self, replay))
    }
}

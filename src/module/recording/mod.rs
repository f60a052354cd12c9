//! A closure's graph, built once and bound anew for each call. `trace`, `TrainStep` and `DecodeStep` are all made of it.
//!
//! A [`Recorder`] runs the closure on placeholders and gives a [`Draft`], which becomes a [`Recording`]. A trace is one
//! recording. A step keeps one for each set of sizes, in [`Recordings`].

mod draft;
mod form;
mod steps;

use std::sync::Arc;

pub(super) use draft::{Draft, Recorder};
pub(crate) use form::Form;
pub(crate) use steps::Recordings;

use super::Slot;
use super::setting::{Change, Settings};
use super::stream::Source;
use crate::backend::Device;
use crate::error::Result;
use crate::graph::{Node, Replay};
use crate::tensor::Tensors;
use crate::tensor::tensors::for_each_node;

/// A result of up to this size is never released, so that steps whose sizes take turns allocate no loss.
const SMALL_BYTES: usize = 64 << 10;

/// The replay has the closure's own inputs and numbers first. The arguments, the weights and the random keys follow.
pub(super) struct Recording {
    replay: Replay,
    first_argument: usize,
    first_key: usize,
    arguments: Vec<Form>,
    /// The weights that the closure reads, apart from those among its own inputs.
    weights: Vec<(Arc<Slot>, Form)>,
    keys: Vec<Arc<Source>>,
    settings: Settings,
    /// The results of the last call, which are the replay's first outputs. Once the caller has dropped one, its memory serves again.
    results: Vec<Node>,
    is_in_a_call: bool,
}

/// Why a recording does not stand for its closure in a call.
pub(super) enum Mismatch {
    ArgumentCount,
    /// The argument at this position has another shape or device.
    Argument(usize),
    Setting(Change),
    WeightsMoved(Device),
    Precision,
    /// It still computes what it did, but its layers are gone, or one of its parameters has been tied to another.
    Orphaned,
}

impl Recording {
    fn new(draft: Draft, replay: Replay) -> Self {
        Self {
            replay,
            first_argument: draft.first_argument,
            first_key: draft.first_key,
            arguments: draft.arguments().iter().map(Form::of).collect(),
            results: draft.interface.outputs[..draft.results].iter().map(Node::placeholder).collect(),
            weights: draft.weights,
            keys: draft.keys.into_iter().map(|draw| draw.source).collect(),
            settings: draft.settings,
            is_in_a_call: false,
        }
    }

    pub fn device(&self) -> Device {
        self.replay.device()
    }

    pub fn arguments(&self) -> &[Form] {
        &self.arguments
    }

    pub fn weights(&self) -> impl Iterator<Item = &Arc<Slot>> {
        self.weights.iter().map(|(slot, _)| slot.current())
    }

    /// Whether it reads weights or draws random keys.
    pub fn uses_a_model(&self) -> bool {
        !self.weights.is_empty() || !self.keys.is_empty()
    }

    /// `None` if it serves for these arguments, and for the layers and weights as they are now.
    pub fn mismatch(&self, arguments: &impl Tensors) -> Option<Mismatch> {
        let device = self.device();
        let mut count = 0;
        let mut wrong = None;
        for_each_node(arguments, |node| {
            if wrong.is_none() && self.arguments.get(count).is_some_and(|form| !form.admits(node, device)) {
                wrong = Some(count);
            }
            count += 1;
        });
        if count != self.arguments.len() {
            return Some(Mismatch::ArgumentCount);
        }
        wrong.map(Mismatch::Argument).or_else(|| self.model_mismatch())
    }

    fn model_mismatch(&self) -> Option<Mismatch> {
        let device = self.device();
        let change = self.settings.change();
        if let Some(change) = change
            && !self.settings.all_are_dropped()
        {
            return Some(Mismatch::Setting(change));
        }
        let mut is_orphaned = change.is_some();
        for (recorded, form) in &self.weights {
            let slot = recorded.current();
            if !form.admits_slot(slot, device) {
                return Some(match slot.node().device() {
                    Some(other) if other != device => Mismatch::WeightsMoved(other),
                    _ => Mismatch::Precision,
                });
            }
            is_orphaned |= !Arc::ptr_eq(recorded, slot);
        }
        is_orphaned.then_some(Mismatch::Orphaned)
    }

    /// One call, which gives the results. `run` binds the closure's own inputs and runs the replay.
    pub fn call(
        &mut self,
        arguments: &impl Tensors,
        run: impl FnOnce(&mut Replay) -> Result<()>,
    ) -> Result<&[Node]> {
        // A panic may have left something behind.
        if self.is_in_a_call {
            self.replay.end_call();
        }
        self.is_in_a_call = true;
        for result in &mut self.results {
            self.replay.recycle(result);
        }
        let outcome = self.bind(arguments).and_then(|()| run(&mut self.replay));
        if outcome.is_ok() {
            for (output, result) in self.results.iter_mut().enumerate() {
                self.replay.deliver(output, result);
            }
        }
        self.replay.end_call();
        self.is_in_a_call = false;
        outcome.map(|()| &self.results[..])
    }

    /// Binds the arguments and the current weights, and draws new random keys.
    fn bind(&mut self, arguments: &impl Tensors) -> Result<()> {
        let mut input = self.first_argument;
        let mut outcome = Ok(());
        for_each_node(arguments, |node| {
            if outcome.is_ok() {
                outcome = self.replay.bind(input, node);
            }
            input += 1;
        });
        outcome?;
        for (input, (slot, _)) in (input..).zip(&self.weights) {
            self.replay.bind(input, &slot.current().node())?;
        }
        for (first, source) in (self.first_key..).step_by(2).zip(&self.keys) {
            self.replay.set_key(first, source.draw());
        }
        Ok(())
    }

    /// Frees the large memory that was to serve the next call.
    fn release_memory(&mut self) {
        for result in &mut self.results {
            if result.len() * result.dtype().size() > SMALL_BYTES {
                *result = result.placeholder();
            }
        }
        self.replay.release_spares();
    }
}

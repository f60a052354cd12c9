//! The recordings of one compiled step: one for each set of sizes, checked against the closure from time to time.
//!
//! A step that would be wrong from its second call on is refused. The closure runs twice, and must build the same graph
//! both times, without reading a value of its own making.

use super::draft::Identity;
use super::{Draft, Recorder, Recording};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::{Interface, Node, Replay, Scopes};
use crate::tensor::Tensors;
use crate::tensor::tensors::{filled, map_nodes, nodes};

/// The sets of sizes that one step keeps a graph for.
const MAX_GRAPHS: usize = 64;
/// The most calls from one check to the next. A young graph is checked more often.
const CHECK_INTERVAL: u64 = 64;

const READS: &str = "reads a value, which would stay as it is now; return the tensor and read it after the call, \
                     or choose with `select`";
const CHANGES: &str = "builds another graph each time, as with a counter or an `Rng` of its own; pass what changes as a \
                       tensor among the inputs, and take the `Rng` of `TrainStep::with_rng`";
const IS_STALE: &str = "builds another graph now than it did, as with a `Mutex`, an atomic or an `Rng` that it captures, \
                        so some of the last 64 calls have used old values; pass what changes as a tensor among the inputs";

/// Builds a step's graph on placeholders for its arguments `X`. It is also given the scopes for any that it makes itself.
///
/// It gives its own interface, the results `Y` that are its first outputs, and the details `T` that it needs to bind it.
pub(crate) trait Build<X, Y, T>: FnMut(&X, &Scopes) -> Result<(Interface, Y, T)> {}

impl<X, Y, T, F: FnMut(&X, &Scopes) -> Result<(Interface, Y, T)>> Build<X, Y, T> for F {}

/// The graphs of a step that returns `Y`, each with the details `T` of its interface. The one that was used last comes first.
pub(crate) struct Recordings<Y, T> {
    graphs: Vec<Graph<Y, T>>,
    calls: u64,
}

struct Graph<Y, T> {
    recording: Recording,
    identity: Identity,
    /// How the results are arranged.
    template: Y,
    details: T,
    calls: u64,
}

impl<Y, T> Default for Recordings<Y, T> {
    fn default() -> Self {
        Self { graphs: Vec::new(), calls: 0 }
    }
}

/// Runs the closure once.
fn draft<X: Tensors, Y: Tensors, T>(
    example: &X,
    build: &mut impl Build<X::Owned, Y, T>,
) -> Result<(Draft, Y, T)> {
    let (recorder, arguments) = Recorder::start(example);
    let (interface, results, details) = build(&arguments, &recorder.scopes())?;
    if recorder.has_read_a_value() {
        return Err(Error::not_compilable(READS));
    }
    let mut draft =
        recorder.finish(interface, nodes(&results).len()).map_err(|_| Error::not_compilable(READS))?;
    draft.merge_reads();
    draft.rewind_draws();
    Ok((draft, results, details))
}

impl<Y: Tensors<Owned = Y>, T> Recordings<Y, T> {
    /// Whether there is a graph for `arguments` whose details and device `fit`. That is then the current one.
    pub fn choose(&mut self, arguments: &impl Tensors, mut fit: impl FnMut(&T, Device) -> bool) -> bool {
        let position = self.graphs.iter().position(|Graph { recording, details, .. }| {
            recording.mismatch(arguments).is_none() && fit(details, recording.device())
        });
        // Only the current graph keeps large memory for its next call, or a step would hold that of every set of sizes.
        if position != Some(0)
            && let Some(current) = self.graphs.first_mut()
        {
            current.recording.release_memory();
        }
        if let Some(position) = position {
            self.graphs[..=position].rotate_right(1);
        }
        position.is_some()
    }

    /// Builds a graph, which becomes the current one.
    pub fn record<X: Tensors>(
        &mut self,
        arguments: &X,
        build: &mut impl Build<X::Owned, Y, T>,
    ) -> Result<()> {
        let start = Node::fresh_id();
        let first = draft(arguments, build)?.0.identity(start)?;
        let (second, results, details) = draft(arguments, build)?;
        if second.identity(start)? != first {
            return Err(Error::not_compilable(CHANGES));
        }
        // Later runs will find what the first has cached, as the second did.
        let identity = second.identity(second.start)?;
        let recording = second.into_whole(start)?;
        // A graph of layers that are gone can never fit again, and keeps their weights.
        self.graphs.retain(|graph| !graph.recording.settings.any_is_dropped());
        self.graphs.truncate(MAX_GRAPHS - 1);
        let template = map_nodes(&results, Node::placeholder);
        self.graphs.insert(0, Graph { recording, identity, template, details, calls: 0 });
        Ok(())
    }

    /// The details of the current graph.
    pub fn details(&self) -> &T {
        &self.graphs[0].details
    }

    /// Counts a call of the current graph. At its calls 4, 8, 16 and 32, and at every 64th of the graph or of the step,
    /// it fails unless `build` still gives that graph. The next call then builds anew.
    pub fn check<X: Tensors>(&mut self, arguments: &X, build: &mut impl Build<X::Owned, Y, T>) -> Result<()> {
        let current = &mut self.graphs[0];
        current.calls += 1;
        self.calls += 1;
        let is_young = (4..CHECK_INTERVAL).contains(&current.calls) && current.calls.is_power_of_two();
        let is_due =
            current.calls.is_multiple_of(CHECK_INTERVAL) || self.calls.is_multiple_of(CHECK_INTERVAL);
        if !is_young && !is_due {
            return Ok(());
        }
        let error = match draft(arguments, build).and_then(|(draft, ..)| draft.identity(draft.start)) {
            Ok(identity) if identity == current.identity => return Ok(()),
            Ok(_) => Error::not_compilable(IS_STALE),
            Err(error) => error,
        };
        self.graphs.clear();
        Err(error)
    }

    /// Takes back the random keys of the last call, so that the closure draws them again.
    pub fn rewind_draws(&self) {
        self.graphs[0].recording.keys.iter().for_each(|source| source.rewind());
    }

    /// One call of the current graph. `run` binds the closure's own inputs and runs the replay.
    pub fn call(
        &mut self,
        arguments: &impl Tensors,
        run: impl FnOnce(&mut Replay, &T) -> Result<()>,
    ) -> Result<Y> {
        let Graph { recording, template, details, .. } = &mut self.graphs[0];
        let results = recording.call(arguments, |replay| run(replay, details))?;
        Ok(filled(template, results.iter().cloned()))
    }
}

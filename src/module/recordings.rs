//! The graphs of one compiled step: one for each set of sizes, checked against the closure from time to time.

use super::recorded::{Build, Recorded};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::{Node, Replay};
use crate::tensor::Tensors;
use crate::tensor::tensors::{map_nodes, nodes};

/// The sets of sizes that one step keeps a graph for.
const MAX_RECORDINGS: usize = 64;
/// The most calls from one check to the next. A young graph is checked more often.
const CHECK_INTERVAL: u64 = 64;

/// A result of up to this size is kept for any graph, so that steps whose sizes take turns allocate no loss.
const SMALL_BYTES: usize = 64 << 10;

const IS_STALE: &str = "builds another graph now than it did, as with a `Mutex`, an atomic or an `Rng` that it captures, \
                        so some of the last 64 calls have used old values; pass what changes as a tensor among the inputs";

/// The graphs of a step that returns `Y`, each with the details `T` of its ports. The one that was used last comes first.
pub(crate) struct Recordings<Y, T> {
    all: Vec<Recording<Y, T>>,
    calls: u64,
}

struct Recording<Y, T> {
    recorded: Recorded,
    results: Results<Y>,
    details: T,
    calls: u64,
    is_in_a_call: bool,
}

impl<Y, T> Default for Recordings<Y, T> {
    fn default() -> Self {
        Self { all: Vec::new(), calls: 0 }
    }
}

impl<Y: Tensors<Owned = Y>, T> Recordings<Y, T> {
    /// Whether there is a graph for `arguments` whose details and device `fit`. That is then the current one.
    pub fn choose(&mut self, arguments: &impl Tensors, mut fit: impl FnMut(&T, Device) -> bool) -> bool {
        let fits = |Recording { recorded, details, .. }: &Recording<Y, T>| {
            recorded.fits(arguments) && fit(details, recorded.replay.device())
        };
        let position = self.all.iter().position(fits);
        if position != Some(0) {
            self.release_current();
        }
        if let Some(position) = position {
            self.all[..=position].rotate_right(1);
        }
        position.is_some()
    }

    /// Only the current graph keeps large memory for its next call, or a step would hold that of every set of sizes.
    fn release_current(&mut self) {
        if let Some(Recording { recorded, results, .. }) = self.all.first_mut() {
            results.release();
            recorded.replay.release_spares();
        }
    }

    /// Builds a graph, which becomes the current one. Its first outputs are the results that `build` gives.
    pub fn record<X: Tensors>(
        &mut self,
        arguments: &X,
        build: &mut impl Build<X::Owned, (Y, T)>,
    ) -> Result<()> {
        let (recorded, (results, details)) = Recorded::new(arguments, build)?;
        // A graph of layers that are gone can never fit again, and keeps their weights.
        self.all.retain(|recording| !recording.recorded.settings.any_is_dropped());
        self.all.truncate(MAX_RECORDINGS - 1);
        let results = Results::like(&results);
        self.all.insert(0, Recording { recorded, results, details, calls: 0, is_in_a_call: false });
        Ok(())
    }

    /// Those of the current graph.
    pub fn details(&self) -> &T {
        &self.all[0].details
    }

    /// Counts a call of the current graph. At its calls 4, 8, 16 and 32, and at every 64th of the graph or of the step,
    /// it fails unless `build` still gives that graph. The next call then builds anew.
    pub fn check<X: Tensors>(
        &mut self,
        arguments: &X,
        build: &mut impl Build<X::Owned, (Y, T)>,
    ) -> Result<()> {
        let current = &mut self.all[0];
        current.calls += 1;
        self.calls += 1;
        let is_young = (4..CHECK_INTERVAL).contains(&current.calls) && current.calls.is_power_of_two();
        let is_due = [current.calls, self.calls].iter().any(|calls| calls.is_multiple_of(CHECK_INTERVAL));
        if !is_young && !is_due {
            return Ok(());
        }
        let outcome = match current.recorded.is_current(arguments, build) {
            Ok(true) => return Ok(()),
            Ok(false) => Err(Error::not_compilable(IS_STALE)),
            Err(error) => Err(error),
        };
        self.all.clear();
        outcome
    }

    /// One call of the current graph. `run` binds the closure's own ports, runs the replay, and takes the outputs from
    /// the position on that it is given.
    pub fn call(
        &mut self,
        arguments: &impl Tensors,
        run: impl FnOnce(&mut Replay, &T, usize) -> Result<()>,
    ) -> Result<Y> {
        let Recording { recorded, results, details, is_in_a_call, .. } = &mut self.all[0];
        // A panic may have left something behind.
        if *is_in_a_call {
            recorded.replay.clear();
        }
        *is_in_a_call = true;
        results.lend(&mut recorded.replay);
        let outcome =
            recorded.bind(arguments).and_then(|()| run(&mut recorded.replay, details, results.last.len()));
        let outcome = outcome.map(|()| results.deliver(&mut recorded.replay));
        recorded.replay.clear();
        *is_in_a_call = false;
        outcome
    }
}

/// The tensors that a step returns, which are the first outputs of its replay.
struct Results<Y> {
    /// How they are arranged.
    template: Y,
    /// Those of the last call. Once the caller has dropped them, their memory serves again.
    last: Vec<Node>,
}

impl<Y: Tensors<Owned = Y>> Results<Y> {
    fn like(results: &Y) -> Self {
        let template = map_nodes(results, Node::placeholder);
        Self { last: nodes(&template).iter().map(Node::placeholder).collect(), template }
    }

    fn release(&mut self) {
        for node in self.last.iter_mut().filter(|node| node.len() * node.dtype().size() > SMALL_BYTES) {
            *node = node.placeholder();
        }
    }

    /// Before a run.
    fn lend(&mut self, replay: &mut Replay) {
        self.last.iter_mut().for_each(|node| replay.lend(None, node));
    }

    /// After it.
    fn deliver(&mut self, replay: &mut Replay) -> Y {
        self.last.iter_mut().enumerate().for_each(|(output, node)| replay.deliver(output, node));
        let mut last = self.last.iter();
        map_nodes(&self.template, |_| last.next().expect("there is a node for each result").clone())
    }
}

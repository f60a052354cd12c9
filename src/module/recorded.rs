//! What all compiled steps share: a closure's graph, which is built once, and bound anew for each call.
//!
//! A step that would be wrong from its second call on is refused. The closure runs twice, and must build the same graph
//! both times, without reading a value of its own making.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::Slot;
use super::form::Form;
use super::setting::Settings;
use super::stream::Source;
use super::tracer::{Reads, Tracer};
use crate::error::{Error, Result};
use crate::graph::{Key, Node, Ports, Replay, Scopes, evaluate, fingerprint};
use crate::ir::{DType, Scalar};
use crate::tensor::Tensors;
use crate::tensor::tensors::{for_each_node, map_nodes, nodes};

const READS: &str = "reads a value, which would stay as it is now; return the tensor and read it after the call, \
                     or choose with `select`";
const CHANGES: &str = "builds another graph each time, as with a counter or an `Rng` of its own; pass what changes as a \
                       tensor among the inputs, and take the `Rng` of `TrainStep::with_rng`";

/// Builds a closure's graph on stand-ins for its arguments. It is also given the scopes for any that it makes itself.
pub(crate) trait Build<X, T>: FnMut(&X, &Scopes) -> Result<(Ports, T)> {}

impl<X, T, F: FnMut(&X, &Scopes) -> Result<(Ports, T)>> Build<X, T> for F {}

/// The graph of a closure. Its replay has the ports that the closure has given, followed by some that are bound here.
pub(super) struct Recorded {
    pub replay: Replay,
    pub settings: Settings,
    /// The first of those inputs, and of those numbers.
    first_input: usize,
    first_number: usize,
    arguments: Vec<Form>,
    /// Those that it reads, and that are not among the closure's own inputs.
    weights: Vec<(Arc<Slot>, Form)>,
    keys: Vec<Arc<Source>>,
    identity: Identity,
}

/// Equal for two runs of a closure that compute the same: a hash of the graph, and the slots that it reads.
type Identity = (u64, Vec<u64>);

/// One run of a closure.
struct Draft<T> {
    /// Below the id of every node that it has built.
    start: u64,
    ports: Ports,
    first_input: usize,
    first_number: usize,
    weights: Vec<(Arc<Slot>, Form)>,
    keys: Vec<Arc<Source>>,
    settings: Settings,
    details: T,
}

impl<T> Draft<T> {
    fn new<X: Tensors>(example: &X, build: &mut impl Build<X::Owned, T>) -> Result<Self> {
        let tracer = Tracer::start();
        let (start, scopes) = (tracer.scope().start(), tracer.scope().as_set());
        let arguments = map_nodes(example, |node| node.placeholder_in(scopes.clone()));
        let (mut ports, details) = build(&arguments, &scopes)?;
        let reads = tracer.reads_behind(&ports.outputs).ok().filter(|_| !tracer.scope().was_read());
        let Reads { weights: mut reads, keys, settings } = reads.ok_or(Error::not_compilable(READS))?;
        let (first_input, first_number) = (ports.inputs.len(), ports.numbers.len());
        ports.inputs.extend(nodes(&arguments));
        let mut known: FxHashSet<u64> = ports.inputs.iter().map(Node::id).collect();
        let mut weights = Vec::new();
        // Threads may have read them in any order.
        reads.sort_by_key(|(slot, _)| slot.id);
        for (slot, read) in reads {
            let node = read.aliased().ok_or(Error::not_compilable(READS))?;
            if known.insert(node.id()) {
                let form = Form::of_slot(&slot);
                weights.push((slot, form));
                ports.inputs.push(node);
            }
        }
        ports.numbers.extend(keys.iter().flat_map(|draw| draw.key.0.clone()));
        keys.iter().filter(|draw| !draw.is_own).for_each(|draw| draw.source.rewind());
        let keys = keys.into_iter().map(|draw| draw.source).collect();
        Ok(Self { start, ports, first_input, first_number, weights, keys, settings, details })
    }

    /// What is older than `start` counts by which tensor or parameter it is, and the rest by how it was built.
    fn identity(&self, start: u64) -> Result<Identity> {
        let slots = self.weights.iter().map(|(slot, _)| slot.id).filter(|&id| id < start);
        Ok((fingerprint(&self.ports, start)?, slots.collect()))
    }
}

impl Recorded {
    pub fn new<X: Tensors, T>(example: &X, build: &mut impl Build<X::Owned, T>) -> Result<(Self, T)> {
        let start = Node::fresh_id();
        let first = Draft::new(example, build)?.identity(start)?;
        let draft = Draft::new(example, build)?;
        if draft.identity(start)? != first {
            return Err(Error::not_compilable(CHANGES));
        }
        // Later runs will find what the first has cached, as the second did.
        let identity = draft.identity(draft.start)?;
        let Draft { ports, first_input, first_number, weights, keys, settings, details, .. } = draft;
        // First weights may still be pending, and would each take a plan as they are bound.
        evaluate(&ports.inputs.iter().filter(|input| input.id() < start).collect::<Vec<_>>())?;
        let arguments = nodes(example).iter().map(Form::of).collect();
        let replay = Replay::new(&ports)?;
        Ok((
            Self { replay, settings, first_input, first_number, arguments, weights, keys, identity },
            details,
        ))
    }

    /// Whether the closure would build this graph now.
    pub fn is_current<X: Tensors, T>(
        &self,
        example: &X,
        build: &mut impl Build<X::Owned, T>,
    ) -> Result<bool> {
        let draft = Draft::new(example, build)?;
        Ok(draft.identity(draft.start)? == self.identity)
    }

    /// Whether it serves for these arguments, and for the layers and weights as they are now.
    pub fn fits(&self, arguments: &impl Tensors) -> bool {
        let device = self.replay.device();
        let mut forms = self.arguments.iter();
        let mut fit = true;
        for_each_node(arguments, |node| fit &= forms.next().is_some_and(|form| form.admits(node, device)));
        let is_as_it_was = |(slot, form): &(Arc<Slot>, Form)| {
            Arc::ptr_eq(slot, slot.current()) && form.admits_slot(slot, device)
        };
        fit && forms.next().is_none()
            && self.weights.iter().all(is_as_it_was)
            && self.settings.change().is_none()
    }

    /// Binds the arguments and the weights that it reads, and draws its random keys.
    pub fn bind(&mut self, arguments: &impl Tensors) -> Result<()> {
        let mut inputs = self.first_input..;
        let mut outcome = Ok(());
        let mut bind = |node: &Node| {
            if let (Ok(()), Some(input)) = (&outcome, inputs.next()) {
                outcome = node
                    .scopes()
                    .refuse_to_cut("a compiled step")
                    .and_then(|()| self.replay.bind(input, node));
            }
        };
        for_each_node(arguments, &mut bind);
        self.weights.iter().for_each(|(slot, _)| bind(&slot.node()));
        outcome?;
        for (first, source) in (self.first_number..).step_by(2).zip(&self.keys) {
            set_key(&mut self.replay, first, source.draw());
        }
        Ok(())
    }
}

/// Makes `bits` the random key whose halves are the numbers `first` and the next.
pub(crate) fn set_key(replay: &mut Replay, first: usize, bits: u64) {
    for (number, half) in (first..).zip(Key::halves(bits)) {
        replay.set_number(number, Scalar::Int(half.into()).encode(DType::U32));
    }
}

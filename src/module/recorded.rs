//! What all compiled steps share: a closure's graph, which is built once, and bound anew for each call.
//!
//! A step that would be wrong from its second call on is refused. The closure runs twice, and must build the same graph
//! both times, without reading a value of its own making.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::Slot;
use super::stream::Source;
use super::tracer::{Reads, Tracer};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::{Key, Node, Ports, Replay, Scopes, evaluate, fingerprint};
use crate::ir::{DType, Dims, Scalar};
use crate::tensor::Tensors;
use crate::tensor::tensors::{for_each_node, map_nodes, nodes};

/// The sets of sizes that one step keeps a graph for.
const MAX_RECORDINGS: usize = 64;

const READS: &str = "reads a value, which would stay as it is now; return the tensor and read it after the call, \
                     or choose with `select`";
const CHANGES: &str = "builds another graph each time, as with a counter or an `Rng` of its own; pass what changes as a \
                       tensor among the inputs";

/// The shape and the type that a graph is built for.
pub(crate) struct Form {
    shape: Dims,
    dtype: DType,
}

impl Form {
    pub fn of(node: &Node) -> Self {
        Self { shape: Dims::from_slice(node.shape()), dtype: node.dtype() }
    }

    /// Whether `node` can stand where one of this form stood, in a graph that runs on `device`.
    pub fn admits(&self, node: &Node, device: Device) -> bool {
        self.shape[..] == *node.shape()
            && self.dtype == node.dtype()
            && node.device().unwrap_or(device) == device
    }
}

/// The graph of a closure. Its replay has the ports that the closure has given, followed by some that are bound here.
pub(crate) struct Recorded {
    pub replay: Replay,
    /// The first of those inputs, and of those numbers.
    first_input: usize,
    first_number: usize,
    arguments: Vec<Form>,
    /// Those that it reads, and that are not among the closure's own inputs.
    weights: Vec<(Arc<Slot>, Form)>,
    keys: Vec<Arc<Source>>,
    is_in_a_call: bool,
}

/// One run of a closure.
struct Draft<T> {
    ports: Ports,
    first_input: usize,
    first_number: usize,
    weights: Vec<(Arc<Slot>, Form)>,
    keys: Vec<Arc<Source>>,
    details: T,
}

impl<T> Draft<T> {
    fn new<X: Tensors>(
        example: &X,
        build: &mut impl FnMut(&X::Owned, &Scopes) -> Result<(Ports, T)>,
    ) -> Result<Self> {
        let tracer = Tracer::start();
        let scopes = tracer.scope().as_set();
        let arguments = map_nodes(example, |node| node.placeholder_in(scopes.clone()));
        let (mut ports, details) = build(&arguments, &scopes)?;
        let reads = tracer.reads_behind(&ports.outputs).ok().filter(|_| !tracer.scope().was_read());
        let Reads { weights: reads, keys } = reads.ok_or(Error::NotCompilable { problem: READS })?;
        let (first_input, first_number) = (ports.inputs.len(), ports.numbers.len());
        ports.inputs.extend(nodes(&arguments));
        let mut known: FxHashSet<u64> = ports.inputs.iter().map(Node::id).collect();
        let mut weights = Vec::new();
        for (slot, read) in reads {
            let node = read.aliased().ok_or(Error::NotCompilable { problem: READS })?;
            if known.insert(node.id()) {
                weights.push((slot, Form::of(&node)));
                ports.inputs.push(node);
            }
        }
        ports.numbers.extend(keys.iter().flat_map(|draw| draw.key.0.clone()));
        keys.iter().filter(|draw| !draw.is_own).for_each(|draw| draw.source.rewind());
        let keys = keys.into_iter().map(|draw| draw.source).collect();
        Ok(Self { ports, first_input, first_number, weights, keys, details })
    }
}

impl Recorded {
    /// `build` is given stand-ins for the arguments, and the scopes for any that it makes itself.
    pub fn new<X: Tensors, T>(
        example: &X,
        mut build: impl FnMut(&X::Owned, &Scopes) -> Result<(Ports, T)>,
    ) -> Result<(Self, T)> {
        let start = Node::fresh_id();
        let first = fingerprint(&Draft::new(example, &mut build)?.ports, start)?;
        let Draft { ports, first_input, first_number, weights, keys, details } =
            Draft::new(example, &mut build)?;
        if fingerprint(&ports, start)? != first {
            return Err(Error::NotCompilable { problem: CHANGES });
        }
        // First weights may still be pending, and would each take a plan as they are bound.
        evaluate(&ports.inputs.iter().filter(|input| input.id() < start).collect::<Vec<_>>())?;
        let arguments = nodes(example).iter().map(Form::of).collect();
        Ok((
            Self {
                replay: Replay::new(&ports)?,
                first_input,
                first_number,
                arguments,
                weights,
                keys,
                is_in_a_call: false,
            },
            details,
        ))
    }

    /// Whether it serves for these arguments, and for the weights as they are now.
    pub fn fits(&self, arguments: &impl Tensors) -> bool {
        let device = self.replay.device();
        let mut forms = self.arguments.iter();
        let mut fit = true;
        for_each_node(arguments, |node| fit &= forms.next().is_some_and(|form| form.admits(node, device)));
        fit && forms.next().is_none()
            && self.weights.iter().all(|(slot, form)| form.admits(&slot.lock(), device))
    }

    /// One call on arguments that it fits. `run` binds the closure's own ports, runs the replay, and takes the outputs
    /// that follow the results.
    pub fn call<Y: Tensors<Owned = Y>>(
        &mut self,
        arguments: &impl Tensors,
        results: &mut Results<Y>,
        run: impl FnOnce(&mut Replay) -> Result<()>,
    ) -> Result<Y> {
        // A panic may have left something behind.
        if std::mem::replace(&mut self.is_in_a_call, true) {
            self.replay.clear();
        }
        results.lend(&mut self.replay);
        let outcome = self.bind(arguments).and_then(|()| run(&mut self.replay));
        let outcome = outcome.map(|()| results.deliver(&mut self.replay));
        self.replay.clear();
        self.is_in_a_call = false;
        outcome
    }

    /// Binds the arguments and the weights that it reads, and draws its random keys.
    fn bind(&mut self, arguments: &impl Tensors) -> Result<()> {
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
        let halves = self.keys.iter().flat_map(|source| Key::halves(source.draw()));
        for (number, half) in (self.first_number..).zip(halves) {
            self.replay.set_number(number, Scalar::Int(half.into()).encode(DType::U32));
        }
        Ok(())
    }
}

/// The tensors that a step returns, which are the first outputs of its replay.
pub(crate) struct Results<Y> {
    /// How they are arranged.
    template: Y,
    /// Those of the last call. Once the caller has dropped them, their memory serves again.
    last: Vec<Node>,
}

impl<Y: Tensors<Owned = Y>> Results<Y> {
    pub fn like(results: &Y) -> Self {
        let template = map_nodes(results, Node::placeholder);
        Self { last: nodes(&template).iter().map(Node::placeholder).collect(), template }
    }

    pub fn len(&self) -> usize {
        self.last.len()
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

/// The graphs of one step. The one that was used last comes first.
pub(crate) struct Recordings<T>(Vec<T>);

impl<T> Default for Recordings<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Recordings<T> {
    /// Whether there is one that `fits`, which is then the [`current`](Self::current) one.
    pub fn choose(&mut self, fits: impl FnMut(&T) -> bool) -> bool {
        self.0.iter().position(fits).map(|at| self.0[..=at].rotate_right(1)).is_some()
    }

    /// It becomes the current one.
    pub fn add(&mut self, recording: T) {
        self.0.truncate(MAX_RECORDINGS - 1);
        self.0.insert(0, recording);
    }

    pub fn current(&mut self) -> &mut T {
        &mut self.0[0]
    }
}

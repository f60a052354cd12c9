//! The graphs of a compiled training step, for whoever holds its model and its optimizer.

use super::draws::Draws;
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::{Interface, Node, Scopes};
use crate::ir::Site;
use crate::module::{Form, Grads, Module, NamedParam, Recordings, named_params, record_gradients};
use crate::optim::{Fit, Optimizer, RecordedUpdate, UpdateRule};
use crate::tensor::tensors::{map_nodes, nodes};
use crate::tensor::{Rng, Tensor, Tensors};

/// A user's rule that has built so many graphs is taken to build a new one for each step.
const MAX_RULE_GRAPHS: usize = 16;

/// From a model, a batch and a generator to the loss and what a call returns.
type Function<'a, M, X, Y> = dyn Fn(&M, &X, &mut Rng) -> (Tensor<()>, Y) + 'a;

/// Every call must be given the same model and optimizer, with nothing changed but their tensors and the learning rate.
pub(super) struct Compiled<'a, M: ?Sized, X, Y> {
    closure: Closure<'a, M, X, Y>,
    pub rng: Rng,
    whole: Recordings<Y, Details<RecordedUpdate>>,
    gradients: Recordings<Y, Details<GradientOutputs>>,
    /// Those of the optimizer, for the current call.
    numbers: Vec<u64>,
    /// How many more graphs a user's rule may build. At 0, only the gradients are compiled.
    rule_graphs_left: usize,
}

struct Closure<'a, M: ?Sized, X, Y> {
    function: Box<Function<'a, M, X, Y>>,
    site: Site,
    /// The model's parameters and buffers, by slot.
    named: Vec<NamedParam>,
}

/// The outputs of a replay that follow its results.
struct GradientOutputs {
    first: usize,
    /// With placeholders for the gradients and the blends, in the order of the outputs.
    template: Grads,
}

struct Details<T> {
    /// Of each parameter and buffer.
    forms: Vec<Form>,
    draws: Draws,
    rest: T,
}

impl<M: Module + ?Sized, X: Tensors<Owned = X>, Y: Tensors<Owned = Y>> Closure<'_, M, X, Y> {
    /// Whether `graphs` has one for `batch` whose details `fit`. That is then the current one.
    fn choose<T>(
        &mut self,
        graphs: &mut Recordings<Y, Details<T>>,
        model: &M,
        batch: &impl Tensors<Owned = X>,
        mut fit: impl FnMut(&T, &[NamedParam]) -> bool,
    ) -> bool {
        let is_known = graphs.choose(batch, |details: &Details<T>, device: Device| {
            self.named.iter().zip(&details.forms).all(|(named, form)| form.admits_slot(&named.slot, device))
                && fit(&details.rest, &self.named)
        });
        if !is_known {
            self.named = named_params(model);
            self.named.sort_unstable_by_key(|named| named.slot.id);
        }
        is_known
    }

    /// Records the graph for `batch` unless it `is_known`, and checks it now and then. `finish` adds to the interface what is
    /// to become of the gradients.
    fn prepare<T>(
        &mut self,
        graphs: &mut Recordings<Y, Details<T>>,
        is_known: bool,
        model: &M,
        batch: &impl Tensors<Owned = X>,
        mut finish: impl FnMut(&[NamedParam], Grads, &mut Interface, &Scopes) -> Result<T>,
    ) -> Result<()> {
        let versions = || self.named.iter().map(|named| named.slot.lock().id()).collect::<Vec<_>>();
        let mut build = |batch: &X, scopes: &Scopes| {
            // With another seed for each run, whatever is drawn and not found among the keys shows as another graph.
            let (before, seed) = (versions(), Node::fresh_id());
            let mut rng = Rng::new(seed);
            let (_, results, grads) =
                record_gradients(model, self.site, |model| (self.function)(model, batch, &mut rng));
            if versions() != before {
                return Err(Error::not_compilable("sets a parameter or a buffer; use `Buffer::blend`"));
            }
            let mut interface = Interface { outputs: nodes(&results), ..Interface::default() };
            let rest = finish(&self.named, grads, &mut interface, scopes)?;
            let draws = Draws::find(seed, &rng, &mut interface)?;
            let forms = self.named.iter().map(|named| Form::of_slot(&named.slot)).collect();
            Ok((interface, results, Details { forms, draws, rest }))
        };
        if !is_known {
            graphs.record(batch, &mut build)?;
        }
        graphs.check(batch, &mut build)
    }
}

impl<'a, M: Module + ?Sized, X: Tensors<Owned = X>, Y: Tensors<Owned = Y>> Compiled<'a, M, X, Y> {
    pub fn new(function: impl Fn(&M, &X, &mut Rng) -> (Tensor<()>, Y) + 'a, rng: Rng, site: Site) -> Self {
        let closure = Closure { function: Box::new(function), site, named: Vec::new() };
        Self {
            closure,
            rng,
            whole: Recordings::default(),
            gradients: Recordings::default(),
            numbers: Vec::new(),
            rule_graphs_left: MAX_RULE_GRAPHS,
        }
    }

    /// For when the model may have changed in any way.
    pub fn forget(&mut self) {
        self.whole = Recordings::default();
        self.gradients = Recordings::default();
        self.rule_graphs_left = MAX_RULE_GRAPHS;
    }

    /// One whole step.
    pub fn step<R: UpdateRule>(
        &mut self,
        model: &mut M,
        optimizer: &mut Optimizer<R>,
        batch: &impl Tensors<Owned = X>,
    ) -> Result<Y> {
        if self.rule_graphs_left == 0 || !self.prepare_whole(model, optimizer, batch)? {
            (self.rule_graphs_left, self.whole) = (0, Recordings::default());
            let (results, grads) = self.gradients_for(optimizer, model, batch)?;
            return optimizer.step(model, grads).map(|()| results);
        }
        let Optimizer { core, rule } = optimizer;
        let rng = self.rng.clone();
        let outcome = self.whole.call(batch, |replay, Details { draws, rest: update, .. }| {
            draws.bind(replay, &mut self.rng);
            update.run((core, rule), &self.closure.named, &self.numbers, replay)
        });
        let Err(Error::NonFiniteGradients { .. }) = outcome else { return outcome };
        // The ordinary step has the same bits, and a graph in which to find the cause.
        self.rng = rng;
        self.whole.rewind_draws();
        let (results, grads) = self.lazy_gradients(model, batch);
        optimizer.step(model, grads).map(|()| results)
    }

    /// Makes the graph of the next whole step the current one, and finds its numbers. False if a user's rule allows none.
    fn prepare_whole<R: UpdateRule>(
        &mut self,
        model: &M,
        Optimizer { core, rule }: &Optimizer<R>,
        batch: &impl Tensors<Owned = X>,
    ) -> Result<bool> {
        let mut has_other_graph = false;
        let is_known = self.closure.choose(&mut self.whole, model, batch, |update, named| {
            let fit = update.find_numbers((core, rule), named, &mut self.numbers);
            has_other_graph |= fit == Fit::OtherGraph;
            fit == Fit::Yes
        });
        if !is_known {
            self.rule_graphs_left -= usize::from(has_other_graph);
            if !RecordedUpdate::is_possible((core, rule), &self.closure.named) {
                return Ok(false);
            }
        }
        self.closure.prepare(
            &mut self.whole,
            is_known,
            model,
            batch,
            |named, grads, interface, scopes| {
                RecordedUpdate::new((core, rule), named, grads, interface, scopes)
            },
        )?;
        let update = &self.whole.details().rest;
        Ok(is_known || update.find_numbers((core, rule), &self.closure.named, &mut self.numbers) == Fit::Yes)
    }

    /// The results and the gradients, for a step of `optimizer`. One that detects anomalies needs their graph.
    pub fn gradients_for<R>(
        &mut self,
        optimizer: &Optimizer<R>,
        model: &M,
        batch: &impl Tensors<Owned = X>,
    ) -> Result<(Y, Grads)> {
        if optimizer.core.detects_anomalies {
            Ok(self.lazy_gradients(model, batch))
        } else {
            self.gradients(model, batch)
        }
    }

    /// As in the ordinary loop.
    fn lazy_gradients(&mut self, model: &M, batch: &impl Tensors<Owned = X>) -> (Y, Grads) {
        let batch = map_nodes(batch, Node::clone);
        let function = |model: &M| (self.closure.function)(model, &batch, &mut self.rng);
        let (_, results, mut grads) = record_gradients(model, self.closure.site, function);
        grads.losses.extend(nodes(&results));
        (results, grads)
    }

    /// All evaluated.
    fn gradients(&mut self, model: &M, batch: &impl Tensors<Owned = X>) -> Result<(Y, Grads)> {
        let is_known = self.closure.choose(&mut self.gradients, model, batch, |_, _| true);
        self.closure.prepare(&mut self.gradients, is_known, model, batch, |_, mut grads, interface, _| {
            grads.losses.clear();
            let first = interface.outputs.len();
            grads.for_each_node(|node| {
                interface.outputs.push(node.clone());
                *node = node.placeholder();
            });
            Ok(GradientOutputs { first, template: grads })
        })?;
        let named = &self.closure.named;
        let mut grads = self.gradients.details().rest.template.clone();
        // Before the weights are bound, so that a step on another thread in between makes these stale.
        for entry in &mut grads.entries {
            if let Ok(at) = named.binary_search_by_key(&entry.slot, |named| named.slot.id) {
                entry.version = named[at].slot.lock().id();
            }
        }
        let results = self.gradients.call(batch, |replay, details| {
            details.draws.bind(replay, &mut self.rng);
            replay.run()?;
            let mut output = details.rest.first;
            grads.for_each_node(|node| {
                replay.deliver(output, node);
                output += 1;
            });
            Ok(())
        })?;
        Ok((results, grads))
    }
}

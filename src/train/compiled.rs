//! The graphs of a compiled training step, for whoever holds its model and its optimizer.

use crate::error::{Error, Result};
use crate::graph::{Ports, Scopes};
use crate::ir::Site;
use crate::module::{Form, Grads, Held, Module, Recorded, Recordings, Results, held, record_gradients};
use crate::optim::{Optimizer, RecordedUpdate, UpdateRule};
use crate::tensor::tensors::nodes;
use crate::tensor::{Tensor, Tensors};

/// From a model and a batch to the loss and what a call returns.
type Function<'a, M, X, Y> = dyn Fn(&M, &X) -> (Tensor<()>, Y) + 'a;

/// Every call must be given the same model and optimizer, with nothing changed but their tensors and the learning rate.
pub(super) struct Compiled<'a, M: ?Sized, X, Y> {
    function: Box<Function<'a, M, X, Y>>,
    site: Site,
    /// By slot.
    held: Vec<Held>,
    whole: Recordings<Graph<Y, RecordedUpdate>>,
    /// With gradients and blends that have no values, in the order of the outputs that follow the results.
    gradients: Recordings<Graph<Y, Grads>>,
}

struct Graph<Y, T> {
    recorded: Recorded,
    /// Of each parameter and buffer, with whether it is frozen.
    forms: Vec<(Form, bool)>,
    results: Results<Y>,
    rest: T,
}

impl<Y, T> Graph<Y, T> {
    fn fits(&self, held: &[Held], batch: &impl Tensors) -> bool {
        let device = self.recorded.replay.device();
        let is_as_it_was = |(held, (form, is_frozen)): (&Held, &(Form, bool))| {
            held.slot.is_frozen() == *is_frozen && form.admits(&held.slot.lock(), device)
        };
        self.recorded.fits(batch) && held.iter().zip(&self.forms).all(is_as_it_was)
    }
}

impl<'a, M: Module + ?Sized, X: Tensors<Owned = X>, Y: Tensors<Owned = Y>> Compiled<'a, M, X, Y> {
    pub fn new(function: impl Fn(&M, &X) -> (Tensor<()>, Y) + 'a, site: Site) -> Self {
        let function = Box::new(function);
        Self {
            function,
            site,
            held: Vec::new(),
            whole: Recordings::default(),
            gradients: Recordings::default(),
        }
    }

    /// For when the model may have changed in any way.
    pub fn forget(&mut self) {
        self.whole = Recordings::default();
        self.gradients = Recordings::default();
    }

    /// One whole step.
    pub fn step<R: UpdateRule>(
        &mut self,
        model: &mut M,
        optimizer: &mut Optimizer<R>,
        batch: &impl Tensors<Owned = X>,
    ) -> Result<Y> {
        // A user's rule may compute its numbers in any way, so it has to be asked each time.
        if optimizer.rule.formula().is_none() {
            let (results, grads) = self.gradients(model, batch)?;
            return optimizer.step(model, grads).map(|()| results);
        }
        let Optimizer { core, rule } = optimizer;
        if !self.whole.choose(|graph| graph.fits(&self.held, batch)) {
            let graph = self.record(model, batch, |held, grads, ports, scopes| {
                RecordedUpdate::new((core, rule), held, grads, ports, scopes)
            })?;
            self.whole.add(graph);
        }
        let Graph { recorded, results, rest: update, .. } = self.whole.current();
        recorded.call(batch, results, |replay| update.run((core, rule), &self.held, replay))
    }

    /// The results and the gradients, all evaluated.
    pub fn gradients(&mut self, model: &M, batch: &impl Tensors<Owned = X>) -> Result<(Y, Grads)> {
        if !self.gradients.choose(|graph| graph.fits(&self.held, batch)) {
            let graph = self.record(model, batch, |_, mut grads, ports, _| {
                grads.losses.clear();
                grads.for_each_node(|node| ports.outputs.push(std::mem::replace(node, node.placeholder())));
                Ok(grads)
            })?;
            self.gradients.add(graph);
        }
        let Graph { recorded, results, rest: template, .. } = self.gradients.current();
        let mut grads = template.clone();
        // Before the weights are bound, so that a step on another thread in between makes these stale.
        for entry in &mut grads.entries {
            let at = self.held.binary_search_by_key(&entry.slot, |held| held.slot.id);
            entry.version = at.map_or(entry.version, |at| self.held[at].slot.lock().id());
        }
        let mut output = results.len();
        let results = recorded.call(batch, results, |replay| {
            replay.run()?;
            grads.for_each_node(|node| {
                replay.deliver(output, node);
                output += 1;
            });
            Ok(())
        })?;
        Ok((results, grads))
    }

    /// `finish` adds to the ports what is to become of the gradients.
    fn record<T>(
        &mut self,
        model: &M,
        batch: &impl Tensors<Owned = X>,
        mut finish: impl FnMut(&[Held], Grads, &mut Ports, &Scopes) -> Result<T>,
    ) -> Result<Graph<Y, T>> {
        self.held = held(model);
        self.held.sort_unstable_by_key(|held| held.slot.id);
        let versions = || self.held.iter().map(|held| held.slot.lock().id()).collect::<Vec<_>>();
        let before = versions();
        let (recorded, (results, rest)) = Recorded::new(batch, |batch, scopes| {
            let (_, results, grads) =
                record_gradients(model, self.site, |model| (self.function)(model, batch));
            if versions() != before {
                return Err(Error::NotCompilable {
                    problem: "sets a parameter or a buffer; use `Buffer::blend`",
                });
            }
            let mut ports = Ports { outputs: nodes(&results), ..Ports::default() };
            let rest = finish(&self.held, grads, &mut ports, scopes)?;
            Ok((ports, (Results::like(&results), rest)))
        })?;
        let form = |held: &Held| (Form::of(&held.slot.node()), held.slot.is_frozen());
        Ok(Graph { recorded, forms: self.held.iter().map(form).collect(), results, rest })
    }
}

//! The gradients of a model's parameters.

use std::fmt;
use std::panic::Location;

use super::watch::Watch;
use super::{BufferUpdate, Module, NamedParam, Param, Trainable, named_params};
use crate::autodiff;
use crate::error::{Error, Result};
use crate::graph::{self, Node};
use crate::shape::Shape;
use crate::tensor::tensors::nodes;
use crate::tensor::{Tensor, TensorOf, Tensors};

/// The value of `loss` for `model`, and its gradient for each parameter.
///
/// Nothing is computed yet: an optimizer's `step` runs the loss, the gradients and the update as one plan, so
/// read the loss after it. Whatever `loss` builds from the model's parameters is differentiated, on any thread.
/// Tensors that were built earlier are constants, and if those are all that leads to the model, the step is an error.
#[track_caller]
pub fn value_and_grad<M: Module + ?Sized>(
    model: &M,
    loss: impl FnOnce(&M) -> Tensor<()>,
) -> (Tensor<()>, Grads) {
    let (loss, (), grads) = record(model, Location::caller(), |model| (loss(model), ()));
    (loss, grads)
}

/// [`value_and_grad`] of a function that gives further tensors beside the loss. PyTorch's `has_aux`.
///
/// The step computes them in its plan, from the weights that it then replaces, so read them after it too.
///
/// ```
/// # use shapewise::{prelude::*, value_and_grad_with};
/// # let mut model = Linear::<4, 3>::new(&mut Rng::new(0));
/// # let (x, labels) = (Tensor::<shape![2, 4]>::ones(), Tensor::new([0u32, 2]));
/// let (loss, accuracy, grads) = value_and_grad_with(&model, |model| {
///     let logits = model.forward(&x);
///     (cross_entropy(&logits, &labels), logits.argmax::<-1>().eq(&labels).cast::<f32>().mean_all())
/// });
/// Sgd::new(0.1).step(&mut model, grads)?;
/// println!("{} {}", loss.item()?, accuracy.item()?);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn value_and_grad_with<M: Module + ?Sized, Y: Tensors>(
    model: &M,
    function: impl FnOnce(&M) -> (Tensor<()>, Y),
) -> (Tensor<()>, Y, Grads) {
    let (loss, further, mut grads) = record(model, Location::caller(), function);
    grads.losses.extend(nodes(&further));
    (loss, further, grads)
}

/// An error names `site`.
pub(crate) fn record<M: Module + ?Sized, Y>(
    model: &M,
    site: &'static Location<'static>,
    function: impl FnOnce(&M) -> (Tensor<()>, Y),
) -> (Tensor<()>, Y, Grads) {
    let recording = Recording::start(named_params(model));
    let (loss, further) = function(model);
    let grads = recording.finish(loss.node(), site);
    (loss, further, grads)
}

/// An error names `site`.
pub(crate) fn try_value_and_grad<M: Module + ?Sized>(
    model: &M,
    site: &'static Location<'static>,
    loss: impl FnOnce(&M) -> Result<Tensor<()>>,
) -> Result<(Tensor<()>, Grads)> {
    let recording = Recording::start(named_params(model));
    let loss = loss(model)?;
    Ok((loss.clone(), recording.finish(loss.node(), site)))
}

struct Recording {
    /// For each parameter and buffer of the model: the parameter's entry, with no gradient yet.
    entries: Vec<Option<Entry>>,
    watch: Watch,
}

impl Recording {
    fn start(named: Vec<NamedParam>) -> Self {
        let versions: Vec<u64> = named.iter().map(|named| named.slot.lock().id()).collect();
        named.iter().for_each(|named| named.slot.leave_relatives());
        let watch = Watch::start(&named);
        let entry = |(NamedParam { mut paths, slot, is_buffer }, version)| {
            (!is_buffer).then(|| Entry { path: paths.swap_remove(0), slot: slot.id, version, gradient: None })
        };
        Self { entries: named.into_iter().zip(versions).map(entry).collect(), watch }
    }

    fn finish(mut self, loss: &Node, site: &'static Location<'static>) -> Grads {
        let (positions, variables) = self.watch.variables();
        let mut gradients = autodiff::gradients(&self.watch.scope, &variables, loss);
        autodiff::fail_if_built_earlier(
            &self.watch.scope,
            std::slice::from_ref(loss),
            &variables,
            &mut gradients,
            site,
        );
        for (position, gradient) in positions.into_iter().zip(gradients) {
            self.entries[position].as_mut().expect("a variable is a parameter").add(gradient);
        }
        let entries = self.entries.into_iter().flatten().collect();
        Grads {
            entries,
            blends: self.watch.blends(loss),
            losses: vec![loss.clone()],
            divisors: loss.divisors(),
        }
    }
}

/// Gradients, and the version of the weights that they belong to. An optimizer's `step` consumes them.
///
/// They also carry what the forward pass has to say to the model's [`Buffer`](crate::Buffer)s.
#[derive(Clone)]
pub struct Grads {
    pub(crate) entries: Vec<Entry>,
    /// In the order in which they are to be applied.
    pub(crate) blends: Vec<BufferUpdate>,
    /// To be evaluated with the gradients, while the old weights are still there.
    pub(crate) losses: Vec<Node>,
    /// What the loss is a mean over, if that is not its examples. A sum of several batches has none.
    pub(crate) divisors: Vec<Node>,
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub path: String,
    pub slot: u64,
    pub version: u64,
    /// `None` if the parameter is frozen, or the loss does not depend on it.
    pub gradient: Option<Node>,
}

impl Entry {
    fn add(&mut self, gradient: Option<Node>) {
        self.gradient = self.gradient.take().into_iter().chain(gradient).reduce(|sum, term| sum.add(term));
    }

    /// Fails unless the parameter was found, at the version that the gradient belongs to.
    pub fn check(&self, version: Option<u64>) -> Result<()> {
        match version {
            None => Err(Error::foreign_gradients(self.path.clone())),
            Some(version) if version != self.version => Err(Error::stale_gradients(self.path.clone())),
            Some(_) => Ok(()),
        }
    }
}

/// In the type of `param`, which is f32 for all those that `Module::parameters` lists.
pub(super) fn gradient_of<S: Shape, T: Trainable>(entries: &[Entry], param: &Param<S, T>) -> Option<Node> {
    let entry = entries.iter().find(|entry| entry.slot == param.slot().id)?;
    entry.gradient.as_ref().map(|gradient| gradient.cast(T::DTYPE))
}

impl Grads {
    /// The gradient of one parameter. `None` if it is frozen or the loss ignores it; a step then leaves it alone.
    pub fn get<S: Shape, T: Trainable>(&self, param: &Param<S, T>) -> Option<Tensor<S, T>> {
        gradient_of(&self.entries, param).map(Tensor::wrap)
    }

    /// Replaces the gradient of one parameter: by itself with noise, say.
    ///
    /// # Errors
    /// If the parameter is of another model, or `gradient` has other run-time sizes.
    pub fn set<S: Shape, T: Trainable>(
        &mut self,
        param: &Param<S, T>,
        gradient: &impl TensorOf<S, T>,
    ) -> Result<()> {
        let gradient = gradient.tensor();
        let shape = param.slot().shape();
        let Some(entry) = self.entries.iter_mut().find(|entry| entry.slot == param.slot().id) else {
            return Err(Error::custom(
                "set: the parameter is not of the model that these gradients belong to",
            ));
        };
        if shape[..] != *gradient.node().shape() {
            return Err(Error::shape(
                "set",
                format!("the parameter has the shape {shape:?}, the gradient {}", gradient.raw),
            ));
        }
        entry.gradient = Some(gradient.node().cast(param.slot().trained_dtype()));
        Ok(())
    }

    /// Multiplies every gradient by `factor`.
    pub fn scale(&mut self, factor: f64) {
        for gradient in self.entries.iter_mut().filter_map(|entry| entry.gradient.as_mut()) {
            *gradient = gradient.mul(gradient.number(factor));
        }
    }

    /// Adds the gradients of another batch.
    ///
    /// # Errors
    /// If they belong to another model, or to other weights. Then these are as they were.
    pub fn accumulate(&mut self, other: Self) -> Result<()> {
        for (at, theirs) in other.entries.iter().enumerate() {
            theirs.check(
                self.entries.get(at).filter(|ours| ours.slot == theirs.slot).map(|ours| ours.version),
            )?;
        }
        for (ours, theirs) in self.entries.iter_mut().zip(other.entries) {
            ours.add(theirs.gradient);
        }
        self.blends.extend(other.blends);
        self.losses.extend(other.losses);
        self.divisors.clear();
        Ok(())
    }

    /// The gradients, what the buffers are to move towards, and the divisors.
    pub(crate) fn for_each_node(&mut self, visit: impl FnMut(&mut Node)) {
        let gradients = self.entries.iter_mut().filter_map(|entry| entry.gradient.as_mut());
        let statistics = self.blends.iter_mut().map(|blend| &mut blend.toward);
        gradients.chain(statistics).chain(&mut self.divisors).for_each(visit);
    }

    /// Makes these, of a mean over `count` things, those of a sum over them divided by `total`.
    pub(crate) fn reweigh(&mut self, count: f64, total: f64) {
        if count == 0.0 {
            // The gradient of a mean of nothing may be NaN, which no weight of 0 would take out.
            let gradients = self.entries.iter_mut().filter_map(|entry| entry.gradient.as_mut());
            gradients.for_each(|gradient| *gradient = gradient.zeros_like());
        } else if count != total {
            self.scale(count / total);
        }
    }

    /// Computes the losses and the gradients now, which lets go of the graphs behind them.
    ///
    /// # Errors
    /// As for [`Tensor::eval`].
    pub fn eval(&mut self) -> Result<()> {
        let gradients = self.entries.iter().filter_map(|entry| entry.gradient.as_ref());
        let statistics = self.blends.iter().map(|blend| &blend.toward);
        graph::evaluate(&self.losses.iter().chain(gradients).chain(statistics).collect::<Vec<_>>())?;
        self.losses.clear();
        Ok(())
    }
}

/// The path and shape of each gradient.
impl fmt::Debug for Grads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map()
            .entries(self.entries.iter().map(|entry| (&entry.path, entry.gradient.as_ref().map(Node::shape))))
            .finish()
    }
}

//! The gradients of a model's parameters.

use std::fmt;
use std::sync::Arc;

use super::{Module, Param, Slot, slots};
use crate::autodiff;
use crate::error::{Error, Result};
use crate::graph::{self, Node, Scope};
use crate::shape::Shape;
use crate::tensor::Tensor;

/// The value of `loss` for `model`, and its gradient for each parameter.
///
/// Nothing is computed yet: an optimizer's `step` runs the loss, the gradients and the update as one plan, so
/// read the loss after it. Whatever `loss` builds from the model's parameters is tracked, and tensors that
/// were built earlier are constants.
pub fn value_and_grad<M: Module + ?Sized>(
    model: &M,
    loss: impl FnOnce(&M) -> Tensor<()>,
) -> (Tensor<()>, Grads) {
    let slots = slots(model);
    let scope = Scope::open(slots.iter().map(|(_, slot)| slot.node()).collect());
    let loss = loss(model);
    let grads = Grads::new(slots, &scope, loss.node());
    (loss, grads)
}

/// Gradients, and the version of the weights that they belong to. An optimizer's `step` consumes them.
#[derive(Clone)]
pub struct Grads {
    pub(crate) entries: Vec<Entry>,
    /// To be evaluated with the gradients, while the old weights are still there.
    pub(crate) losses: Vec<Node>,
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub path: String,
    pub slot: u64,
    pub version: u64,
    /// `None` if the loss does not depend on the parameter.
    pub gradient: Option<Node>,
}

impl Entry {
    /// Fails unless the parameter was found, at the version that the gradient belongs to.
    pub fn check(&self, version: Option<u64>) -> Result<()> {
        match version {
            None => Err(Error::ForeignGradients { path: self.path.clone() }),
            Some(version) if version != self.version => {
                Err(Error::StaleGradients { path: self.path.clone() })
            }
            Some(_) => Ok(()),
        }
    }
}

impl Grads {
    fn new(slots: Vec<(String, Arc<Slot>)>, scope: &Scope, loss: &Node) -> Self {
        let found = slots.into_iter().zip(&scope.variables).zip(autodiff::gradients(scope, loss));
        let entries = found.map(|(((path, slot), weights), gradient)| Entry {
            path,
            slot: slot.id,
            version: weights.id(),
            gradient,
        });
        Self { entries: entries.collect(), losses: vec![loss.clone()] }
    }

    /// The gradient of one parameter. `None` if the loss does not depend on it; a step then leaves it alone.
    pub fn get<S: Shape>(&self, param: &Param<S>) -> Option<Tensor<S>> {
        self.entries.iter().find(|entry| entry.slot == param.slot().id)?.gradient.clone().map(Tensor::wrap)
    }

    /// Every gradient times `factor`.
    #[must_use]
    pub fn scale(mut self, factor: f32) -> Self {
        for gradient in self.entries.iter_mut().filter_map(|entry| entry.gradient.as_mut()) {
            *gradient = gradient.mul(gradient.number(factor.into()));
        }
        self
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
            ours.gradient =
                ours.gradient.take().into_iter().chain(theirs.gradient).reduce(|sum, term| sum.add(term));
        }
        self.losses.extend(other.losses);
        Ok(())
    }

    /// Computes the losses and the gradients now, which lets go of the graphs behind them.
    ///
    /// # Errors
    /// As for [`Tensor::eval`].
    pub fn eval(&mut self) -> Result<()> {
        let gradients = self.entries.iter().filter_map(|entry| entry.gradient.as_ref());
        graph::evaluate(&self.losses.iter().chain(gradients).collect::<Vec<_>>())?;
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

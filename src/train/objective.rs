//! What a `Trainer` minimizes: a loss whose graph is built for each batch, or once.

use super::compiled::Compiled;
use super::measure::Measured;
use crate::error::Result;
use crate::ir::Site;
use crate::module::{Grads, Module, try_value_and_grad};
use crate::optim::{Optimizer, UpdateRule};
use crate::tensor::{Rng, Tensor, Tensors};

pub(super) trait Objective<M: Module + ?Sized, R: UpdateRule, B> {
    fn gradients(&mut self, model: &M, optimizer: &Optimizer<R>, batch: &B) -> Result<(Measured, Grads)>;

    /// For when the model may have changed in any way.
    fn forget(&mut self) {}

    /// A step on this batch alone.
    fn step(&mut self, model: &mut M, optimizer: &mut Optimizer<R>, batch: &B) -> Result<Measured> {
        let (loss, grads) = self.gradients(model, optimizer, batch)?;
        optimizer.step(model, grads).map(|()| loss)
    }
}

pub(super) struct Rebuilt<F> {
    pub loss: F,
    pub site: Site,
}

impl<M: Module + ?Sized, R: UpdateRule, B, F: Fn(&M, &B) -> Result<Tensor<()>>> Objective<M, R, B>
    for Rebuilt<F>
{
    fn gradients(&mut self, model: &M, _: &Optimizer<R>, batch: &B) -> Result<(Measured, Grads)> {
        let (value, grads) = try_value_and_grad(model, self.site, |model| (self.loss)(model, batch))?;
        Ok((Measured { value, divisors: grads.divisors.clone() }, grads))
    }
}

/// A loss and its divisors.
type Counted = (Tensor<()>, Vec<Tensor<()>>);

fn measured((value, divisors): Counted) -> Measured {
    Measured { value, divisors: divisors.into_iter().map(|divisor| divisor.raw.node).collect() }
}

pub(super) fn compiled<'a, M: Module + ?Sized, B: Tensors<Owned = B>>(
    loss: impl Fn(&M, &B) -> Tensor<()> + 'a,
    site: Site,
) -> Compiled<'a, M, B, Counted> {
    let function = move |model: &M, batch: &B, _: &mut Rng| {
        let loss = loss(model, batch);
        let divisors = loss.node().divisors().into_iter().map(Tensor::wrap).collect();
        (loss.clone(), (loss, divisors))
    };
    Compiled::new(function, Rng::new(0), site)
}

impl<M: Module + ?Sized, R: UpdateRule, B: Tensors<Owned = B>> Objective<M, R, B>
    for Compiled<'_, M, B, Counted>
{
    fn gradients(&mut self, model: &M, optimizer: &Optimizer<R>, batch: &B) -> Result<(Measured, Grads)> {
        self.gradients_for(optimizer, model, batch).map(|(loss, grads)| (measured(loss), grads))
    }

    fn forget(&mut self) {
        Compiled::forget(self);
    }

    fn step(&mut self, model: &mut M, optimizer: &mut Optimizer<R>, batch: &B) -> Result<Measured> {
        Compiled::step(self, model, optimizer, batch).map(measured)
    }
}

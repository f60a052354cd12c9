//! What a `Trainer` minimizes: a loss whose graph is built for each batch, or once.

use super::compiled::Compiled;
use super::measure::Measured;
use crate::error::Result;
use crate::ir::{DType, Site};
use crate::module::{Grads, Module, try_value_and_grad};
use crate::nn::label_counts;
use crate::optim::{Optimizer, UpdateRule};
use crate::tensor::{Rng, Tensor, Tensors};

pub(super) trait Objective<M: Module + ?Sized, R: UpdateRule, B> {
    fn gradients(&mut self, model: &M, batch: &B) -> Result<(Measured, Grads)>;

    /// A step on this batch alone.
    fn step(&mut self, model: &mut M, optimizer: &mut Optimizer<R>, batch: &B) -> Result<Measured> {
        let (loss, grads) = self.gradients(model, batch)?;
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
    fn gradients(&mut self, model: &M, batch: &B) -> Result<(Measured, Grads)> {
        let (built, label_counts) =
            label_counts(|| try_value_and_grad(model, self.site, |model| (self.loss)(model, batch)));
        built.map(|(value, grads)| (Measured { value, label_counts }, grads))
    }
}

/// A loss and its counts of labels.
type Counted = (Tensor<()>, Vec<Tensor<()>>);

fn measured((value, counts): Counted) -> Measured {
    Measured { value, label_counts: counts.into_iter().map(|count| count.raw.node).collect() }
}

pub(super) fn compiled<'a, M: Module + ?Sized, B: Tensors<Owned = B>>(
    loss: impl Fn(&M, &B) -> Tensor<()> + 'a,
    site: Site,
) -> Compiled<'a, M, B, Counted> {
    let function = move |model: &M, batch: &B, _: &mut Rng| {
        let (loss, counts) = label_counts(|| loss(model, batch));
        // One from inside `vmap` has no value.
        let counts = counts.iter().filter(|count| !count.comes_from_an_example());
        (loss.clone(), (loss, counts.map(|count| Tensor::wrap(count.cast(DType::F32))).collect()))
    };
    Compiled::new(function, Rng::new(0), site)
}

impl<M: Module + ?Sized, R: UpdateRule, B: Tensors<Owned = B>> Objective<M, R, B>
    for Compiled<'_, M, B, Counted>
{
    fn gradients(&mut self, model: &M, batch: &B) -> Result<(Measured, Grads)> {
        Compiled::gradients(self, model, batch).map(|(loss, grads)| (measured(loss), grads))
    }

    fn step(&mut self, model: &mut M, optimizer: &mut Optimizer<R>, batch: &B) -> Result<Measured> {
        Compiled::step(self, model, optimizer, batch).map(measured)
    }
}

//! A moving average of a model.

use crate::error::{Error, Result};
use crate::graph::{self, Node};
use crate::ir::{DType, Op};
use crate::module::{Module, NamedParam, Visitor, named_params};
use crate::tensor::raw::to_device;

/// An exponential moving average of a model's parameters and buffers, which often predicts better than the model.
///
/// As a [`Module`] it has the model's own paths, so it is saved and loaded as that is.
///
/// ```
/// # use shapewise::{optim::Ema, prelude::*};
/// let mut model = Param::new(Tensor::new(0f32));
/// let mut average = Ema::new(&model, 0.75);
/// model.set(&Tensor::new(8.0))?; // as a step would
/// average.update(&model)?;
/// assert_eq!(average.model().tensor().item()?, 2.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ema<M> {
    model: M,
    decay: f64,
}

impl<M: Module> Ema<M> {
    /// It starts as a copy of `model`, in evaluation mode. Each update keeps the share `decay` of it.
    pub fn new(model: &M, decay: f64) -> Self
    where
        M: Clone,
    {
        let mut model = model.duplicate();
        model.set_training(false);
        Self { model, decay }
    }

    /// The average.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// Sets the decay, as to raise it while training goes on. It compiles no new plan.
    pub fn set_decay(&mut self, decay: f64) {
        self.decay = decay;
    }

    /// Moves the average towards `model`, in one plan and in place. Weights in less than f32 stay as they are.
    ///
    /// # Errors
    /// If the decay is not between 0 and 1, the model has other parts or sizes by now, or evaluation fails. Then
    /// nothing has changed.
    pub fn update(&mut self, model: &M) -> Result<()> {
        self.lend().update(model)
    }

    pub(crate) fn lend(&mut self) -> Average<'_, M> {
        Average { model: &mut self.model, decay: self.decay }
    }
}

/// An [`Ema`], for code whose model need not be `Sized`.
pub(crate) struct Average<'a, M: ?Sized> {
    pub model: &'a mut M,
    decay: f64,
}

impl<M: Module + ?Sized> Average<'_, M> {
    pub fn check(&self) -> Result<()> {
        Error::check_setting("the decay", self.decay, (0.0..=1.0).contains(&self.decay), "between 0 and 1")
    }

    pub fn update(&mut self, model: &M) -> Result<()> {
        self.check()?;
        blend(&named_params(self.model), &named_params(model), self.decay)
    }

    /// Takes the weights that `model` keeps in less than f32, which are never averaged.
    pub fn take_narrow_weights(&mut self, model: &M) {
        for (average, current) in named_params(self.model).iter().zip(named_params(model)) {
            if current.slot.is_narrow() && average.slot.shape() == current.slot.shape() {
                average.slot.take_weights_of(&current.slot);
            }
        }
    }

    /// Makes it equal to `model`.
    pub fn restart(&mut self, model: &M) -> Result<()> {
        blend(&named_params(self.model), &named_params(model), 0.0)
    }
}

#[diagnostic::do_not_recommend]
impl<M: Module> Module for Ema<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.model.visit(visitor);
    }
}

fn blend(averages: &[NamedParam], current: &[NamedParam], decay: f64) -> Result<()> {
    let describe = |named: &[NamedParam], at: usize| {
        named.get(at).map(|named| (named.paths[0].clone(), named.slot.shape()))
    };
    let differs = |&at: &usize| describe(averages, at) != describe(current, at);
    if let Some(at) = (0..averages.len().max(current.len())).find(differs) {
        let show = |named| {
            describe(named, at).map_or("nothing".to_owned(), |(path, shape)| format!("`{path}` of {shape:?}"))
        };
        return Err(Error::shape(
            "Ema",
            format!("the average has {} where the model has {}", show(averages), show(current)),
        ));
    }
    let mut slots = Vec::new();
    let mut targets = Vec::new();
    for (average, current) in averages.iter().zip(current) {
        let [old, new] = [average, current].map(|named| named.slot.node());
        // Weights that both still have from the base model stay its own, so that saving adapters leaves them out.
        let is_base = average.slot.base_id().is_some_and(|id| current.slot.base_id() == Some(id));
        if matches!(old.dtype(), DType::F32 | DType::F64) && new.dtype() == old.dtype() && !is_base {
            slots.push(&average.slot);
            targets.push(
                old.device().map_or(Ok(new.clone()), |device| to_device(&new, device))?.then(Op::Detach),
            );
        }
    }
    let mut values: Vec<_> = slots.iter().map(|slot| slot.lock()).collect();
    // What stands still keeps its bits, and an infinity does not become NaN.
    let moved = |(old, target): (&Node, Node)| {
        if decay == 0.0 {
            return target.copied();
        }
        old.add(target.sub(old).mul(old.number(1.0 - decay))).except_where(&old.eq(&target), old)
    };
    let blended: Vec<Node> = values.iter().map(|old| &**old).zip(targets).map(moved).collect();
    let donations: Vec<(usize, &Node)> = values.iter().map(|old| &**old).enumerate().collect();
    graph::evaluate_donating(&blended.iter().collect::<Vec<_>>(), &donations)?;
    values.iter_mut().zip(blended).for_each(|(value, new)| **value = new);
    Ok(())
}

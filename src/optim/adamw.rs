//! Adam with decoupled weight decay.

use rustc_hash::FxHashMap;

use super::step::{State, Stepper, common_settings, number};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::module::{Grads, Module};

/// Adam with bias correction and decoupled weight decay, as in PyTorch.
///
/// ```
/// # use shapewise::prelude::*;
/// let optimizer = AdamW::new(3e-4).betas(0.9, 0.95).weight_decay(0.1).clip_norm(1.0);
/// ```
#[derive(Clone)]
pub struct AdamW {
    stepper: Stepper,
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
}

impl AdamW {
    /// With betas of 0.9 and 0.999, an epsilon of 1e-8, a decay of 0.01 and no clipping.
    pub fn new(learning_rate: f64) -> Self {
        Self { stepper: Stepper::new(learning_rate), betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01 }
    }

    /// How much of the running mean of the gradient, and of its square, each step keeps.
    #[must_use]
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// What is added to the divisor.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Each step shrinks the weights by `learning_rate * weight_decay`. With 0 this is Adam.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    common_settings!();

    /// Updates `model`.
    ///
    /// # Errors
    /// If the step is [refused](super), a setting is out of range, or evaluation fails. Then nothing has changed.
    pub fn step<M: Module + ?Sized>(&mut self, model: &mut M, grads: Grads) -> Result<()> {
        let mut rule = self.rule()?;
        self.stepper.step(model, grads, &mut rule)
    }

    fn rule(&self) -> Result<impl FnMut(&Node, &Node, &State) -> (Node, Vec<Node>) + use<>> {
        let (Self { betas, eps, weight_decay, .. }, rate) = (self, self.learning_rate());
        for beta in betas {
            Error::check_setting("a beta", *beta, (0.0..1.0).contains(beta), "at least 0 and below 1")?;
        }
        Error::check_setting("eps", *eps, *eps as f32 > 0.0, "above 0")?;
        Error::check_setting(
            "the weight decay",
            *weight_decay,
            (0.0..=f32::MAX.into()).contains(weight_decay),
            "finite and at least 0",
        )?;
        let (betas, eps, shrink) = (*betas, number(*eps), number(1.0 - rate * weight_decay));
        let blends = betas.map(|beta| (number(beta), number(1.0 - beta)));
        // By step count, which differs only where a parameter has at times had no gradient.
        let mut corrections = FxHashMap::default();
        Ok(move |weights: &Node, gradient: &Node, state: &State| {
            let [step_size, root_scale] = &*corrections.entry(state.steps).or_insert_with(|| {
                let [first, second] = betas.map(|beta| 1.0 - beta.powf((state.steps + 1) as f64));
                [number(rate / first), number(second.sqrt().recip())]
            });
            let blended = |moment: usize, news: Node| match state.moments.get(moment) {
                Some(old) => old.mul(&blends[moment].0).add(news),
                None => news,
            };
            let mean = blended(0, gradient.mul(&blends[0].1));
            let square = blended(1, gradient.mul(&blends[1].1).mul(gradient));
            let change = mean.mul(step_size).div(square.sqrt().mul(root_scale).add(&eps));
            (weights.mul(&shrink).sub(change), vec![mean, square])
        })
    }
}

//! Stochastic gradient descent.

use super::formula::{Formula, Numbers, Terms, update_by_formula};
use super::{Optimizer, Step, UpdateRule};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::shape::Sizes;
use crate::tensor::DynTensor;

/// Stochastic gradient descent, as in PyTorch. Its weight decay is an L2 penalty that is added to the gradient.
pub type Sgd = Optimizer<SgdRule>;

/// The rule of [`Sgd`].
#[derive(Clone, Copy, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SgdRule {
    momentum: f64,
    nesterov: bool,
}

impl Sgd {
    /// With no momentum, decay or clipping.
    pub fn new(learning_rate: f64) -> Self {
        Self::with_rule(SgdRule::default(), learning_rate)
    }

    /// Steps along a running sum of the gradients, of which each step keeps this share.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { rule: SgdRule { momentum, nesterov: false }, ..self }
    }

    /// Nesterov's momentum, which looks one step ahead.
    #[must_use]
    pub fn nesterov(self, momentum: f64) -> Self {
        Self { rule: SgdRule { momentum, nesterov: true }, ..self }
    }
}

impl UpdateRule for SgdRule {
    fn name(&self) -> &str {
        "sgd"
    }

    fn initial_state(&self, sizes: &[usize]) -> Vec<(&'static str, DynTensor)> {
        let velocity = || ("momentum_buffer", DynTensor::zeros_sized(Sizes::any(sizes)));
        (self.momentum != 0.0).then(velocity).into_iter().collect()
    }

    fn check(&self) -> Result<()> {
        Error::check_setting(
            "Nesterov's momentum",
            self.momentum,
            !self.nesterov || self.momentum > 0.0,
            "above 0",
        )?;
        Error::check_setting(
            "the momentum",
            self.momentum,
            (0.0..1.0).contains(&self.momentum),
            "at least 0 and below 1",
        )
    }

    update_by_formula!();
}

impl Formula for SgdRule {
    fn numbers(&self, step: &Step) -> Numbers<f64> {
        Numbers::from_slice(&[step.weight_decay, self.momentum, step.learning_rate])
    }

    fn apply(&self, terms: Terms<'_>, state: &mut [Node]) -> Node {
        let [decay, momentum, rate] = terms.numbers();
        let mut direction = terms.penalized(decay);
        if let [velocity] = state {
            *velocity = velocity.mul(momentum).add(&direction);
            direction = if self.nesterov { direction.add(velocity.mul(momentum)) } else { velocity.clone() };
        }
        terms.weights.sub(direction.mul(rate))
    }
}

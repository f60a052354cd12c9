//! RMSprop.

use super::formula::{Formula, Numbers, Terms, update_by_formula};
use super::{Optimizer, Step, UpdateRule};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::shape::Sizes;
use crate::tensor::DynTensor;

/// RMSprop, as in PyTorch: each step is divided by the root of a running mean of the gradient's square. Its weight decay
/// is an L2 penalty that is added to the gradient.
pub type RmsProp = Optimizer<RmsPropRule>;

/// The rule of [`RmsProp`].
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RmsPropRule {
    alpha: f64,
    eps: f64,
    momentum: f64,
    centered: bool,
}

impl Default for RmsPropRule {
    fn default() -> Self {
        Self { alpha: 0.99, eps: 1e-8, momentum: 0.0, centered: false }
    }
}

impl RmsProp {
    /// With an `alpha` of 0.99, an epsilon of 1e-8, and no momentum, decay or clipping.
    pub fn new(learning_rate: f64) -> Self {
        Self::with_rule(RmsPropRule::default(), learning_rate)
    }

    /// How much of the running mean each step keeps.
    #[must_use]
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.rule.alpha = alpha;
        self
    }

    /// What is added to the divisor.
    #[must_use]
    pub fn eps(mut self, eps: f64) -> Self {
        self.rule.eps = eps;
        self
    }

    /// Steps along a running sum of the divided gradients, of which each step keeps this share.
    #[must_use]
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.rule.momentum = momentum;
        self
    }

    /// Divides by the gradient's standard deviation instead.
    #[must_use]
    pub fn centered(mut self) -> Self {
        self.rule.centered = true;
        self
    }
}

impl UpdateRule for RmsPropRule {
    fn name(&self) -> &str {
        "rmsprop"
    }

    fn initial_state(&self, sizes: &[usize]) -> Vec<(&'static str, DynTensor)> {
        let names = [
            Some("square_avg"),
            self.centered.then_some("grad_avg"),
            (self.momentum != 0.0).then_some("momentum_buffer"),
        ];
        names.into_iter().flatten().map(|name| (name, DynTensor::zeros_sized(Sizes::any(sizes)))).collect()
    }

    fn check(&self) -> Result<()> {
        for (name, share) in [("alpha", self.alpha), ("the momentum", self.momentum)] {
            Error::check_setting(name, share, (0.0..1.0).contains(&share), "at least 0 and below 1")?;
        }
        Error::check_setting("eps", self.eps, self.eps as f32 > 0.0, "above 0")
    }

    update_by_formula!();
}

impl Formula for RmsPropRule {
    fn numbers(&self, step: &Step) -> Numbers<f64> {
        Numbers::from_slice(&[
            step.weight_decay,
            self.alpha,
            1.0 - self.alpha,
            self.eps,
            self.momentum,
            step.learning_rate,
        ])
    }

    fn apply(&self, terms: Terms<'_>, state: &mut [Node]) -> Node {
        let [decay, kept, new, eps, momentum, rate] = terms.numbers();
        let gradient = terms.penalized(decay);
        state[0] = state[0].mul(kept).add(gradient.mul(new).mul(&gradient));
        let mut spread = state[0].clone();
        if self.centered {
            state[1] = state[1].mul(kept).add(gradient.mul(new));
            // Rounding may take a variance below 0.
            spread = spread.sub(state[1].square()).max(0.0);
        }
        let mut direction = gradient.div(spread.sqrt().add(eps));
        if let Some(velocity) = state.get_mut(1 + usize::from(self.centered)) {
            *velocity = velocity.mul(momentum).add(direction);
            direction = velocity.clone();
        }
        terms.weights.sub(direction.mul(rate))
    }
}

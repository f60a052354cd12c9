//! Adam, with its weight decay added to the gradient or decoupled from it.

use super::formula::{Formula, Numbers, Terms, update_by_formula};
use super::{Optimizer, Step, UpdateRule};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::shape::Sizes;
use crate::tensor::DynTensor;

/// Adam with bias correction, as in PyTorch. Its weight decay is an L2 penalty that is added to the gradient.
pub type Adam = Optimizer<AdamRule<false>>;

/// Adam with decoupled weight decay, as in PyTorch: each step shrinks the weights by the rate times the decay.
pub type AdamW = Optimizer<AdamRule<true>>;

/// The rule of [`Adam`] and of [`AdamW`].
#[derive(Clone, Copy, Debug, Default, serde::Deserialize)]
#[serde(transparent)]
pub struct AdamRule<const DECOUPLED: bool>(Settings);

#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    betas: [f64; 2],
    eps: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { betas: [0.9, 0.999], eps: 1e-8 }
    }
}

impl<const DECOUPLED: bool> Optimizer<AdamRule<DECOUPLED>> {
    /// With betas of 0.9 and 0.999, an epsilon of 1e-8 and no clipping. The decay is 0.01 in AdamW, and 0 in Adam.
    pub fn new(learning_rate: f64) -> Self {
        Self::with_rule(AdamRule::default(), learning_rate)
    }

    /// How much of the running mean of the gradient, and of its square, each step keeps.
    #[must_use]
    pub fn betas(mut self, first: f64, second: f64) -> Self {
        self.rule.0.betas = [first, second];
        self
    }

    /// What is added to the divisor.
    #[must_use]
    pub fn eps(mut self, eps: f64) -> Self {
        self.rule.0.eps = eps;
        self
    }
}

impl<const DECOUPLED: bool> UpdateRule for AdamRule<DECOUPLED> {
    fn name(&self) -> &str {
        if DECOUPLED { "adamw" } else { "adam" }
    }

    fn default_weight_decay(&self) -> f64 {
        if DECOUPLED { 0.01 } else { 0.0 }
    }

    fn initial_state(&self, sizes: &[usize]) -> Vec<(&'static str, DynTensor)> {
        ["exp_avg", "exp_avg_sq"].map(|name| (name, DynTensor::zeros_sized(Sizes::any(sizes)))).into()
    }

    fn check(&self) -> Result<()> {
        for beta in self.0.betas {
            Error::check_setting("a beta", beta, (0.0..1.0).contains(&beta), "at least 0 and below 1")?;
        }
        Error::check_setting("eps", self.0.eps, self.0.eps as f32 > 0.0, "above 0")
    }

    update_by_formula!();
}

impl<const DECOUPLED: bool> Formula for AdamRule<DECOUPLED> {
    fn numbers(&self, step: &Step) -> Numbers<f64> {
        let Settings { betas: [first, second], eps } = self.0;
        let [mean_bias, square_bias] = self.0.betas.map(|beta| 1.0 - libm::pow(beta, step.count as f64));
        let decay = if DECOUPLED { 1.0 - step.learning_rate * step.weight_decay } else { step.weight_decay };
        let rate = step.learning_rate / mean_bias;
        [first, 1.0 - first, second, 1.0 - second, square_bias.sqrt().recip(), eps, rate, decay].into()
    }

    fn apply(&self, terms: Terms<'_>, state: &mut [Node]) -> Node {
        let [first, first_rest, second, second_rest, correction, eps, rate, decay] = terms.numbers();
        let gradient = if DECOUPLED { terms.gradient.clone() } else { terms.penalized(decay) };
        state[0] = state[0].mul(first).add(gradient.mul(first_rest));
        state[1] = state[1].mul(second).add(gradient.mul(second_rest).mul(&gradient));
        let divisor = state[1].sqrt().mul(correction).add(eps);
        let change = state[0].mul(rate).div(divisor);
        if DECOUPLED { terms.weights.mul(decay).sub(change) } else { terms.weights.sub(change) }
    }
}

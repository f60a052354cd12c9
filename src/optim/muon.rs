//! Muon: momentum whose matrices are orthogonalized.

use super::formula::{Formula, Numbers, Terms, update_by_formula};
use super::{Optimizer, Step, UpdateRule};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::count;
use crate::shape::Sizes;
use crate::tensor::DynTensor;

/// Muon, as in PyTorch: each step is the momentum with its singular values brought near 1. Its weight decay is decoupled.
///
/// It is for the matrices of hidden layers, so it usually is the [optimizer of a group](super::ParamGroup::optimizer). Filters
/// count as a matrix with a row for each output channel, and each expert of a mixture as a matrix of its own.
/// The products are in bf16 under mixed precision, and otherwise in f32.
pub type Muon = Optimizer<MuonRule>;

/// The rule of [`Muon`].
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MuonRule {
    momentum: f64,
    nesterov: bool,
    iterations: usize,
    match_adamw: bool,
}

impl Default for MuonRule {
    fn default() -> Self {
        Self { momentum: 0.95, nesterov: true, iterations: 5, match_adamw: false }
    }
}

/// Keller Jordan's, of `x`, `x³` and `x⁵`. They raise small singular values fast, and leave all within about a third of 1.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.7750, 2.0315];
const SMALLEST_NORM: f64 = 1e-7;
const MAX_ITERATIONS: usize = 99;

impl Muon {
    /// With Nesterov's momentum of 0.95, five iterations and a decay of 0.1.
    pub fn new(learning_rate: f64) -> Self {
        Self::with_rule(MuonRule::default(), learning_rate)
    }

    /// Each step keeps this share of the gradients' running mean.
    #[must_use]
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.rule.momentum = momentum;
        self
    }

    /// With plain momentum, which does not look one step ahead.
    #[must_use]
    pub fn without_nesterov(mut self) -> Self {
        self.rule.nesterov = false;
        self
    }

    /// The number of Newton-Schulz iterations. PyTorch's `ns_steps`.
    #[must_use]
    pub fn iterations(mut self, iterations: usize) -> Self {
        self.rule.iterations = iterations;
        self
    }

    /// Scales each update to the size of AdamW's, so that its rate and decay carry over. PyTorch's `match_rms_adamw`.
    #[must_use]
    pub fn match_adamw(mut self) -> Self {
        self.rule.match_adamw = true;
        self
    }
}

impl UpdateRule for MuonRule {
    fn name(&self) -> &str {
        "muon"
    }

    fn default_weight_decay(&self) -> f64 {
        0.1
    }

    fn initial_state(&self, sizes: &[usize]) -> Vec<(&'static str, DynTensor)> {
        vec![("momentum_buffer", DynTensor::zeros_sized(Sizes::any(sizes)))]
    }

    fn check(&self) -> Result<()> {
        let Self { momentum, iterations, .. } = *self;
        Error::check_setting(
            "the momentum",
            momentum,
            (0.0..1.0).contains(&momentum),
            "at least 0 and below 1",
        )?;
        Error::check_setting(
            "the number of iterations",
            iterations as f64,
            iterations <= MAX_ITERATIONS,
            "below 100",
        )
    }

    fn accepts(&self, sizes: &[usize]) -> bool {
        sizes.len() >= 2
    }

    update_by_formula!();
}

impl Formula for MuonRule {
    fn numbers(&self, step: &Step) -> Numbers<f64> {
        let decay = 1.0 - step.learning_rate * step.weight_decay;
        Numbers::from_slice(&[self.momentum, 1.0 - self.momentum, decay, step.learning_rate])
    }

    fn has_matmuls(&self) -> bool {
        true
    }

    fn apply(&self, terms: Terms<'_>, state: &mut [Node]) -> Node {
        let [momentum, rest, decay, rate] = terms.numbers();
        let blended = |mean: &Node| mean.mul(momentum).add(terms.gradient.mul(rest));
        state[0] = blended(&state[0]);
        let direction = if self.nesterov { blended(&state[0]) } else { state[0].clone() };

        let sizes = direction.shape();
        let (rows, columns) = (sizes[0] / terms.matrices.max(1), count(&sizes[1..]));
        let scale = if self.match_adamw {
            0.2 * (rows.max(columns) as f64).sqrt()
        } else {
            (rows as f64 / columns.max(1) as f64).max(1.0).sqrt()
        };
        let stack: &[usize] =
            if terms.matrices == 1 { &[rows, columns] } else { &[terms.matrices, rows, columns] };
        let change = orthogonalized(&direction.reshape(stack), self.iterations).reshape(sizes);
        terms.weights.mul(decay).sub(change.mul(rate.mul(scale)))
    }
}

/// The Newton-Schulz iteration, with the Gram matrix of the shorter side.
fn orthogonalized(matrices: &Node, iterations: usize) -> Node {
    let [a, b, c] = COEFFICIENTS;
    let [rows, columns] = [2, 1].map(|back| matrices.rank() - back);
    let is_tall = matrices.shape()[rows] > matrices.shape()[columns];
    let mut x = matrices.div(matrices.square().sum(&[rows, columns]).sqrt().max(SMALLEST_NORM));
    for _ in 0..iterations {
        let gram = if is_tall { x.t().matmul(&x) } else { x.matmul(&x.t()) };
        let factor = gram.matmul(&gram).mul(c).add(gram.mul(b));
        let product = if is_tall { x.matmul(&factor) } else { factor.matmul(&x) };
        x = product.add(x.mul(a));
    }
    x
}

//! The gated MLP of Llama.

use super::Dense;
use crate::shape::compare::after;
use crate::shape::{Dim, Project, Size, check};
use crate::{Forward, Module, Rng, Tensor};

/// `down(silu(gate(x)) * up(x))`, through `F` features: `[.., D] -> [.., D]`.
///
/// Its layers have the paths of Hugging Face's files: `gate_proj`, `up_proj` and `down_proj`.
#[derive(Module, Clone, Debug)]
#[non_exhaustive]
pub struct SwiGlu<D: Dim, F: Dim> {
    /// Before the SiLU.
    #[module(rename = "gate_proj")]
    pub gate: Dense<D, F>,
    /// What the gate scales.
    #[module(rename = "up_proj")]
    pub up: Dense<D, F>,
    /// Back to `D`.
    #[module(rename = "down_proj")]
    pub down: Dense<F, D>,
}

impl<D: Dim, F: Dim> SwiGlu<D, F> {
    /// With the weights of [`Dense::new`], and no biases.
    pub fn new(rng: &mut Rng) -> Self {
        const { check::require([check::constant("new", D::AXIS), check::constant("new", F::AXIS)]) };
        Self::new_sized(Size::constant(), Size::constant(), rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    pub fn new_sized(width: Size<D>, hidden: Size<F>, rng: &mut Rng) -> Self {
        let [gate, up] = [(); 2].map(|()| Dense::new_sized(width, hidden, rng).without_bias());
        Self { gate, up, down: Dense::new_sized(hidden, width, rng).without_bias() }
    }
}

impl<S: Project<D>, D: Dim, F: Dim> Forward<Tensor<S>> for SwiGlu<D, F> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let x = x.clone().into_dyn();
        let gate = self.gate.forward(&x);
        let up = self.up.forward(&x);
        self.down.forward(&(gate.silu() * up)).fit()
    }
}

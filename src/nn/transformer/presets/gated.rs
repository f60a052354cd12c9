//! The gated MLP of Llama.

use crate::nn::transformer::mlp::{MlpPass, Up};
use crate::nn::{Activation, Dense};
use crate::shape::compare::after;
use crate::shape::{Dim, Project, Size, check};
use crate::{Forward, Module, Rng, Tensor};

/// `down(silu(gate(x)) * up(x))`, through `F` features: `[.., D] -> [.., D]`.
///
/// A preset of [`Mlp`](crate::nn::Mlp). Its layers have the paths of Hugging Face's files:
/// `gate_proj`, `up_proj` and `down_proj`.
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
    pub fn new_sized(width: Size<D>, intermediate_size: Size<F>, rng: &mut Rng) -> Self {
        Self {
            gate: Dense::new_sized(width, intermediate_size, rng).without_bias(),
            up: Dense::new_sized(width, intermediate_size, rng).without_bias(),
            down: Dense::new_sized(intermediate_size, width, rng).without_bias(),
        }
    }
}

impl<S: Project<D>, D: Dim, F: Dim> Forward<Tensor<S>> for SwiGlu<D, F> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let pass = MlpPass {
            up: Up::Gated { gate: &self.gate, up: &self.up },
            activation: Activation::Silu,
            dropout: None,
            down: &self.down,
        };
        pass.forward(&x.clone().into_dyn()).fit()
    }
}

//! The MLP of a transformer.

use std::marker::PhantomData;

use super::{MlpNames, Part, Projection, projection};
use crate::nn::{Activation, Dropout, MixtureOfExperts};
use crate::shape::compare::after;
use crate::shape::{Dim, Dyn, Project, Size, check};
use crate::{DynTensor, Forward, Module, Rng, Tensor, Visitor};

/// The projections to the intermediate size.
#[derive(Clone, Debug)]
pub(super) enum Up<L> {
    Plain(L),
    Gated {
        gate: L,
        up: L,
    },
    /// The gate and then what it scales, from one matmul.
    Fused(L),
}

/// The parts of an MLP, for the forward pass that all MLPs share.
pub(super) struct MlpPass<'a> {
    pub up: Up<&'a dyn Part>,
    pub activation: Activation,
    pub dropout: Option<&'a Dropout>,
    pub down: &'a dyn Part,
}

impl MlpPass<'_> {
    #[track_caller]
    pub fn forward(&self, x: &DynTensor) -> DynTensor {
        let mut intermediate = match self.up {
            Up::Plain(up) => self.activation.forward(&up.apply(x)),
            Up::Gated { gate, up } => {
                let (gate, up) = (gate.apply(x), up.apply(x));
                self.activation.forward(&gate) * up
            }
            Up::Fused(gate_up) => {
                let [gate, up] = gate_up.apply(x).chunk::<-1, 2>();
                self.activation.forward(&gate) * up
            }
        };
        if let Some(dropout) = self.dropout {
            intermediate = dropout.forward(&intermediate);
        }
        self.down.apply(&intermediate)
    }
}

/// Describes an [`Mlp`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MlpConfig {
    intermediate_size: usize,
    activation: Activation,
    is_gated: bool,
    is_fused: bool,
    has_bias: bool,
}

impl MlpConfig {
    /// `down(activation(up(x)))`, with biases.
    pub fn new(intermediate_size: usize, activation: Activation) -> Self {
        Self { intermediate_size, activation, is_gated: false, is_fused: false, has_bias: true }
    }

    /// `down(activation(gate(x)) * up(x))`: SwiGLU with SiLU, and GeGLU with GELU.
    pub fn gated(self) -> Self {
        Self { is_gated: true, ..self }
    }

    /// Gated, with `gate` and then `up` in one matrix, as in Phi-3.
    pub fn fused(self) -> Self {
        Self { is_fused: true, ..self.gated() }
    }

    /// No projection has a bias.
    pub fn without_bias(self) -> Self {
        Self { has_bias: false, ..self }
    }

    /// An MLP for `hidden_size` features, with the weights of [`Dense::new`](crate::nn::Dense::new).
    pub fn build<D: Dim>(&self, hidden_size: Size<D>, rng: &mut Rng) -> Mlp<D> {
        let Self { intermediate_size, activation, has_bias, .. } = *self;
        let mut widen = |outputs| projection(hidden_size.get(), outputs, has_bias, rng);
        let up = if self.is_fused {
            Up::Fused(widen(intermediate_size.saturating_mul(2)))
        } else if self.is_gated {
            Up::Gated { gate: widen(intermediate_size), up: widen(intermediate_size) }
        } else {
            Up::Plain(widen(intermediate_size))
        };
        let down = projection(intermediate_size, hidden_size.get(), has_bias, rng);
        Mlp { up, down, activation, dropout: None, names: MlpNames::DEFAULT, marker: PhantomData }
    }
}

/// The MLP of a transformer: `[.., D] -> [.., D]`. An [`MlpConfig`] builds it.
#[derive(Clone, Debug)]
pub struct Mlp<D: Dim> {
    up: Up<Projection>,
    down: Projection,
    activation: Activation,
    dropout: Option<Dropout>,
    pub(super) names: MlpNames,
    marker: PhantomData<fn() -> D>,
}

#[diagnostic::do_not_recommend]
impl<D: Dim> Module for Mlp<D> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let names = &self.names;
        match &self.up {
            Up::Plain(up) => visitor.child(names.up, up),
            Up::Gated { gate, up } => {
                visitor.child(names.gate, gate);
                visitor.child(names.up, up);
            }
            Up::Fused(gate_up) => visitor.child(names.gate_up, gate_up),
        }
        visitor.child(names.down, &self.down);
        visitor.child("activation_dropout", &self.dropout);
    }
}

impl<D: Dim> Mlp<D> {
    /// In training mode, drops this share of the intermediate features, as T5 does.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn dropout(self, rate: f64, rng: &mut Rng) -> Self {
        Self { dropout: Some(Dropout::new(rate, rng)), ..self }
    }

    /// With these paths for its parameters.
    #[must_use]
    pub fn named(self, names: MlpNames) -> Self {
        Self { names, ..self }
    }

    fn pass(&self) -> MlpPass<'_> {
        MlpPass {
            up: match &self.up {
                Up::Plain(up) => Up::Plain(up),
                Up::Gated { gate, up } => Up::Gated { gate, up },
                Up::Fused(gate_up) => Up::Fused(gate_up),
            },
            activation: self.activation,
            dropout: self.dropout.as_ref(),
            down: &self.down,
        }
    }
}

impl<S: Project<D>, D: Dim> Forward<Tensor<S>> for Mlp<D> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        self.pass().forward(&x.clone().into_dyn()).fit()
    }
}

/// What follows attention in a [`TransformerBlock`](super::TransformerBlock). Either kind converts with `into`.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a model has a few, which never move")]
pub enum BlockMlp<D: Dim> {
    /// One MLP for all tokens.
    Dense(Mlp<D>),
    /// A few of many MLPs for each token.
    Experts(MixtureOfExperts<D, Dyn, Dyn>),
}

impl<D: Dim> From<Mlp<D>> for BlockMlp<D> {
    fn from(mlp: Mlp<D>) -> Self {
        Self::Dense(mlp)
    }
}

impl<D: Dim, F: Dim, E: Dim> From<MixtureOfExperts<D, F, E>> for BlockMlp<D> {
    fn from(experts: MixtureOfExperts<D, F, E>) -> Self {
        Self::Experts(experts.with_dyn_sizes())
    }
}

#[diagnostic::do_not_recommend]
impl<D: Dim> Module for BlockMlp<D> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match self {
            Self::Dense(mlp) => mlp.visit(visitor),
            Self::Experts(experts) => experts.visit(visitor),
        }
    }
}

impl<S: Project<D>, D: Dim> Forward<Tensor<S>> for BlockMlp<D> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        match self {
            Self::Dense(mlp) => mlp.forward(x),
            Self::Experts(experts) => experts.forward(x),
        }
    }
}

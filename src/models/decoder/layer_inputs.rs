//! Gemma 4's per-layer embeddings: a few features of each token for every layer, which that layer gates and adds.

use std::f32::consts::FRAC_1_SQRT_2;

use super::block::{activation, norm};
use super::{Architecture, LayerInputs};
use crate::models::dims::{Batch, HiddenSize, Seq};
use crate::models::{HiddenStates, Tokens};
use crate::nn::Activation;
use crate::prelude::*;

/// The input of one layer, or those of all layers side by side.
pub(super) type LayerInput = Tensor<shape![Batch, Seq, Dyn]>;

#[derive(Module, Clone, Debug)]
pub(super) struct LayerEmbeddings {
    embed_tokens_per_layer: Embedding<Dyn, Dyn>,
    per_layer_model_projection: Dense<HiddenSize, Dyn>,
    per_layer_projection_norm: RmsNorm<Dyn>,
    #[module(skip)]
    size: usize,
}

impl LayerEmbeddings {
    pub fn new(
        architecture: &Architecture,
        LayerInputs { vocab_size, size }: LayerInputs,
        rng: &mut Rng,
    ) -> Self {
        let hidden_size = HiddenSize::size(architecture.hidden_size);
        let all = Dyn::size(architecture.layers.len().saturating_mul(size));
        Self {
            embed_tokens_per_layer: Embedding::new_sized(Dyn::size(vocab_size), all, rng),
            per_layer_model_projection: Dense::new_sized(hidden_size, all, rng).without_bias(),
            per_layer_projection_norm: norm(architecture, Dyn::size(size)),
            size,
        }
    }

    /// The inputs of all layers, for tokens whose usual embeddings are `x`.
    pub fn forward(&self, tokens: &Tokens, x: &HiddenStates) -> LayerInput {
        let looked_up = self.embed_tokens_per_layer.forward(tokens) * (self.size as f32).sqrt();
        let projected = self.per_layer_model_projection.forward(x) / (x.size::<2>().get() as f32).sqrt();
        let by_layer = sizes![Dyn::size(projected.len() / self.size), Dyn::size(self.size)];
        let normed = self.per_layer_projection_norm.forward(&projected.into_dyn().reshape_sized(by_layer));
        (normed.into_dyn().reshape_sized(looked_up.sizes()) + looked_up) * FRAC_1_SQRT_2
    }

    /// The part of `all` that is for `layer`.
    pub fn of_layer(&self, all: &LayerInput, layer: usize) -> LayerInput {
        all.narrow_sized::<2, _>(layer * self.size, Dyn::size(self.size))
    }
}

#[derive(Module, Clone, Debug)]
pub(super) struct LayerInputGate {
    per_layer_input_gate: Dense<HiddenSize, Dyn>,
    per_layer_projection: Dense<Dyn, HiddenSize>,
    post_per_layer_input_norm: RmsNorm<HiddenSize>,
    activation: Activation,
}

impl LayerInputGate {
    pub fn new(architecture: &Architecture, sizes: LayerInputs, rng: &mut Rng) -> Self {
        let (hidden_size, size) = (HiddenSize::size(architecture.hidden_size), Dyn::size(sizes.size));
        Self {
            per_layer_input_gate: Dense::new_sized(hidden_size, size, rng).without_bias(),
            per_layer_projection: Dense::new_sized(size, hidden_size, rng).without_bias(),
            post_per_layer_input_norm: norm(architecture, hidden_size),
            activation: activation(architecture),
        }
    }

    /// What the layer adds to the residual `x` for its `input`.
    pub fn forward(&self, x: &HiddenStates, input: &LayerInput) -> HiddenStates {
        let gated = self.activation.forward(&self.per_layer_input_gate.forward(x)) * input;
        self.post_per_layer_input_norm.forward(&self.per_layer_projection.forward(&gated))
    }
}

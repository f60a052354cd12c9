//! Builds the blocks that an [`Architecture`] describes, and runs them.

use super::layer_inputs::{LayerInput, LayerInputGate};
use super::{Architecture, ClampedSwiGlu, Experts, KeySource, Layer};
use crate::Visitor;
use crate::models::HiddenStates;
use crate::models::dims::{Batch, HiddenSize};
use crate::models::transformer::dropout_seeds;
use crate::nn::{
    Activation, AttentionConfig, AttentionNames, BlockMlp, BlockNames, Cache, GatedDeltaNet, KeysAndValues,
    MixtureOfExperts, Mlp, MlpConfig, MlpNames, MultiHeadAttention, Rotation, TransformerBlock,
};
use crate::prelude::*;

dim!(pub HeadDim);

/// Those of one layer, for the later layers that have none of their own.
pub(super) type SharedKeys = Option<KeysAndValues<shape![Batch]>>;

/// What tells a token of those before it.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has a few, which never move")]
enum Mixer {
    Attention(MultiHeadAttention<HiddenSize, HeadDim>),
    Delta(GatedDeltaNet<HiddenSize>),
}

#[diagnostic::do_not_recommend]
impl Module for Mixer {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match self {
            Self::Attention(attention) => attention.visit(visitor),
            Self::Delta(delta) => delta.visit(visitor),
        }
    }
}

/// A [`TransformerBlock`], and what Gemma 4 adds to it.
#[derive(Clone, Debug)]
pub(super) struct Block {
    core: TransformerBlock<HiddenSize, HeadDim, Mixer>,
    beside_mlp: Option<ExpertsBesideMlp>,
    input_gate: Option<LayerInputGate>,
    scalar: Option<Buffer<shape![1]>>,
}

#[diagnostic::do_not_recommend]
impl Module for Block {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        // In the files, the parts of all three are the layer's own.
        self.core.visit(visitor);
        self.beside_mlp.visit(visitor);
        self.input_gate.visit(visitor);
        visitor.child("layer_scalar", &self.scalar);
    }
}

impl Block {
    pub fn new(architecture: &Architecture, layer: &Layer, rng: &mut Rng) -> Self {
        let seeds = &mut dropout_seeds(rng);
        let hidden_size = HiddenSize::size(architecture.hidden_size);
        let mut names = if architecture.sandwich_norms { BlockNames::GEMMA } else { BlockNames::LLAMA };
        let mixer = if let Some(delta) = layer.delta {
            names.attn = "linear_attn";
            Mixer::Delta(delta.build(hidden_size, architecture.norm_eps, rng))
        } else {
            Mixer::Attention(
                attention(architecture, layer, rng).dropout(architecture.attention_dropout, seeds),
            )
        };
        let mlp: BlockMlp<_> = match &layer.experts {
            Some(sizes) if !sizes.beside_mlp => experts(architecture, sizes, rng).into(),
            _ => mlp(architecture, layer.intermediate_size.unwrap_or(architecture.intermediate_size), rng)
                .into(),
        };
        let mut core = TransformerBlock::with_mixer(norm(architecture, hidden_size), mixer, mlp, names)
            .dropout(architecture.residual_dropout, seeds);
        if architecture.sandwich_norms {
            core = core.sandwich_norms();
        }
        let beside_mlp = layer.experts.filter(|sizes| sizes.beside_mlp);
        Self {
            core,
            beside_mlp: beside_mlp.map(|sizes| ExpertsBesideMlp::new(architecture, &sizes, rng)),
            input_gate: architecture.layer_inputs.map(|sizes| LayerInputGate::new(architecture, sizes, rng)),
            scalar: architecture.layer_scalars.then(|| Buffer::new(Tensor::ones())),
        }
    }

    /// The first half. `source` is the number of the layer whose part of `cache` it uses, and `keys` are that layer's.
    pub fn attend(
        &self,
        x: &HiddenStates,
        rotation: Option<&Rotation<HeadDim>>,
        cache: &mut Cache,
        source: usize,
        keys: &mut SharedKeys,
    ) -> HiddenStates {
        self.core.attend_by(x, |mixer, x| match mixer {
            Mixer::Attention(attention) => {
                attention.forward_sharing(x, rotation, &AttentionOptions::new(), cache.layer(source), keys)
            }
            Mixer::Delta(delta) => delta.forward_cached(x, cache, source),
        })
    }

    /// The second half, which takes each token alone.
    pub fn feed_forward(&self, x: &HiddenStates, input: Option<LayerInput>) -> HiddenStates {
        let mut y = match &self.beside_mlp {
            Some(experts) => {
                self.core.feed_forward_by(x, |mlp, normed| experts.join(&mlp.forward(normed), x))
            }
            None => self.core.feed_forward(x),
        };
        if let (Some(gate), Some(input)) = (&self.input_gate, input) {
            y = &y + gate.forward(&y, &input);
        }
        match &self.scalar {
            Some(scalar) => y * scalar.tensor(),
            None => y,
        }
    }
}

/// Gemma 4's experts. They and their router each normalize the residual for themselves.
#[derive(Clone, Debug)]
struct ExpertsBesideMlp {
    experts: MixtureOfExperts<HiddenSize, Dyn, Dyn>,
    router_scale: Param<shape![HiddenSize]>,
    expert_scales: Param<shape![Dyn]>,
    mlp_out_norm: RmsNorm<HiddenSize>,
    norm: RmsNorm<HiddenSize>,
    out_norm: RmsNorm<HiddenSize>,
    norm_eps: f64,
}

#[diagnostic::do_not_recommend]
impl Module for ExpertsBesideMlp {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.experts.visit(visitor);
        visitor.child("router.scale", &self.router_scale);
        visitor.child("router.per_expert_scale", &self.expert_scales);
        visitor.child("post_feedforward_layernorm_1", &self.mlp_out_norm);
        visitor.child("pre_feedforward_layernorm_2", &self.norm);
        visitor.child("post_feedforward_layernorm_2", &self.out_norm);
    }
}

impl ExpertsBesideMlp {
    fn new(architecture: &Architecture, sizes: &Experts, rng: &mut Rng) -> Self {
        let hidden_size = HiddenSize::size(architecture.hidden_size);
        Self {
            experts: experts(architecture, sizes, rng),
            router_scale: Param::new(Tensor::ones_sized(sizes![hidden_size])),
            expert_scales: Param::new(Tensor::ones_sized(sizes![Dyn::size(sizes.count)])),
            mlp_out_norm: norm(architecture, hidden_size),
            norm: norm(architecture, hidden_size),
            out_norm: norm(architecture, hidden_size),
            norm_eps: architecture.norm_eps,
        }
    }

    /// The sum of the MLP's output and the experts' for the residual `x`.
    fn join(&self, mlp_output: &HiddenStates, x: &HiddenStates) -> HiddenStates {
        let scale = self.router_scale.tensor() / (x.size::<2>().get() as f32).sqrt();
        let to_score = x.rms_norm::<-1>(self.norm_eps) * scale;
        let scales = self.expert_scales.tensor();
        let output = self.experts.forward_routed_by(&self.norm.forward(x), &to_score, Some(&scales));
        self.mlp_out_norm.forward(mlp_output) + self.out_norm.forward(&output)
    }
}

pub(super) fn norm<D: Dim>(architecture: &Architecture, size: Size<D>) -> RmsNorm<D> {
    let norm = RmsNorm::new_sized(size).eps(architecture.norm_eps);
    if architecture.zero_centered_norms { norm.zero_centered() } else { norm }
}

pub(super) fn activation(architecture: &Architecture) -> Activation {
    if architecture.gelu_gate { Activation::GeluTanh } else { Activation::Silu }
}

fn attention(
    architecture: &Architecture,
    layer: &Layer,
    rng: &mut Rng,
) -> MultiHeadAttention<HiddenSize, HeadDim> {
    let head_dim = HeadDim::size(architecture.head_dim_of(layer));
    let mut config = AttentionConfig::new(architecture.heads, head_dim)
        .kv_heads(architecture.kv_heads_of(layer))
        .biases([architecture.qkv_bias; 3], architecture.out_bias)
        .causal()
        .window(layer.window)
        .scale(architecture.attention_scale)
        .soft_cap(architecture.attention_cap);
    config = match layer.keys {
        KeySource::Own => config,
        KeySource::OwnAsValues => config.values_from_keys(),
        KeySource::Layer(_) => config.without_keys(),
    };
    if architecture.fused_projections {
        config = config.fused();
    }
    if architecture.attention_gate {
        config = config.gated();
    }
    if architecture.attention_sinks {
        config = config.sinks();
    }
    let mut attention = config.build(HiddenSize::size(architecture.hidden_size), rng);
    if architecture.head_norms {
        attention = attention.head_norms(norm(architecture, head_dim));
    }
    if architecture.value_norms {
        attention = attention.value_norm(norm(architecture, head_dim).without_weights());
    }
    attention.named(AttentionNames::LLAMA)
}

fn mlp(architecture: &Architecture, intermediate_size: usize, rng: &mut Rng) -> Mlp<HiddenSize> {
    let mut config = MlpConfig::new(intermediate_size, activation(architecture)).gated();
    if architecture.fused_projections {
        config = config.fused();
    }
    if !architecture.mlp_bias {
        config = config.without_bias();
    }
    config.build(HiddenSize::size(architecture.hidden_size), rng).named(MlpNames::LLAMA)
}

fn experts(
    architecture: &Architecture,
    sizes: &Experts,
    rng: &mut Rng,
) -> MixtureOfExperts<HiddenSize, Dyn, Dyn> {
    let hidden_size = HiddenSize::size(architecture.hidden_size);
    let (intermediate_size, count) = (Dyn::size(sizes.intermediate_size), Dyn::size(sizes.count));
    let mut experts = MixtureOfExperts::new_sized(hidden_size, intermediate_size, count, sizes.chosen, rng)
        .router_named(architecture.router_name);
    if sizes.beside_mlp {
        experts = experts.activation(activation(architecture));
    }
    if sizes.normalized {
        experts = experts.normalized();
    }
    if sizes.biases {
        experts = experts.with_biases();
    }
    if let Some(ClampedSwiGlu { alpha, limit }) = architecture.expert_clamp {
        experts = experts.clamped(alpha, limit);
    }
    if let Some(size) = sizes.shared_size {
        experts = experts.with_shared_expert(mlp(architecture, size, rng), rng);
    }
    experts
}

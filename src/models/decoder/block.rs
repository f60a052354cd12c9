//! Builds the blocks that an [`Architecture`] describes.

use super::{Architecture, Experts, Layer};
use crate::models::dims::HiddenSize;
use crate::models::transformer::dropout_seeds;
use crate::nn::{
    Activation, AttentionConfig, BlockMlp, BlockNames, MixtureOfExperts, MlpConfig, MultiHeadAttention,
    TransformerBlock,
};
use crate::prelude::*;

dim!(pub HeadDim);

pub(super) type Block = TransformerBlock<HiddenSize, HeadDim>;

pub(super) fn norm<D: Dim>(architecture: &Architecture, size: Size<D>) -> RmsNorm<D> {
    let norm = RmsNorm::new_sized(size).eps(architecture.norm_eps);
    if architecture.zero_centered_norms { norm.zero_centered() } else { norm }
}

pub(super) fn block(architecture: &Architecture, layer: &Layer, rng: &mut Rng) -> Block {
    let seeds = &mut dropout_seeds(rng);
    let norm = norm(architecture, HiddenSize::size(architecture.hidden_size));
    let attention = attention(architecture, layer, rng).dropout(architecture.attention_dropout, seeds);
    let block = TransformerBlock::new(norm, attention, mlp(architecture, layer, rng))
        .dropout(architecture.residual_dropout, seeds);
    if architecture.sandwich_norms {
        block.sandwich_norms().named(BlockNames::GEMMA)
    } else {
        block.named(BlockNames::LLAMA)
    }
}

fn attention(
    architecture: &Architecture,
    layer: &Layer,
    rng: &mut Rng,
) -> MultiHeadAttention<HiddenSize, HeadDim> {
    let head_dim = HeadDim::size(architecture.head_dim);
    let mut config = AttentionConfig::new(architecture.heads, head_dim)
        .kv_heads(architecture.kv_heads)
        .biases([architecture.qkv_bias; 3], architecture.out_bias)
        .causal()
        .window(layer.window)
        .scale(architecture.attention_scale)
        .soft_cap(architecture.attention_cap);
    if architecture.fused_projections {
        config = config.fused();
    }
    let attention = config.build(HiddenSize::size(architecture.hidden_size), rng);
    if architecture.head_norms { attention.head_norms(norm(architecture, head_dim)) } else { attention }
}

fn mlp(architecture: &Architecture, layer: &Layer, rng: &mut Rng) -> BlockMlp<HiddenSize> {
    let hidden_size = HiddenSize::size(architecture.hidden_size);
    if let Some(Experts { count, chosen, intermediate_size, normalized }) = layer.experts {
        let experts = MixtureOfExperts::new_sized(
            hidden_size,
            Dyn::size(intermediate_size),
            Dyn::size(count),
            chosen,
            rng,
        );
        return if normalized { experts.normalized().into() } else { experts.into() };
    }
    let activation = if architecture.gelu_gate { Activation::GeluTanh } else { Activation::Silu };
    let mut config = MlpConfig::new(architecture.intermediate_size, activation).gated();
    if architecture.fused_projections {
        config = config.fused();
    }
    if !architecture.mlp_bias {
        config = config.without_bias();
    }
    config.build(hidden_size, rng).into()
}

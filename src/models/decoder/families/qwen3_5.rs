//! Qwen3.5: gated delta layers, with a gated attention after every few of them.

use super::{FULL, LINEAR, experts, layers_of_kind};
use crate::error::Result;
use crate::io::Config;
use crate::models::decoder::{Architecture, Experts, Layer};
use crate::models::fields::Fields;
use crate::models::limits;
use crate::models::settings::decoders as keys;
use crate::nn::GatedDeltaConfig;

pub(super) fn dense(config: &Config) -> Result<Architecture> {
    let config = &keys::QWEN3_5.apply(config)?;
    // Its rope has sections for the rows and the columns of images, in all of which a text has the same positions.
    let mut architecture = Architecture::from_config(config)?;
    let size = |field, default, max| config.number(field, Some(default), 1..=max);
    let delta = GatedDeltaConfig {
        key_heads: size("linear_num_key_heads", 16, limits::HEADS)?,
        key_dim: size("linear_key_head_dim", 128, limits::HEAD_DIM)?,
        value_heads: size("linear_num_value_heads", 32, limits::HEADS)?,
        value_dim: size("linear_value_head_dim", 128, limits::HEAD_DIM)?,
        kernel_size: size("linear_conv_kernel_dim", 4, limits::KERNEL)?,
    };
    let interval = size("full_attention_interval", 4, usize::MAX)?;
    let implied = |layer: usize| !(layer + 1).is_multiple_of(interval);
    let are_linear = layers_of_kind(config, architecture.layers.len(), [LINEAR, FULL], implied)?;
    for (layer, is_linear) in architecture.layers.iter_mut().zip(are_linear) {
        if is_linear {
            *layer = Layer { delta: Some(delta), ..Layer::default() };
        }
    }
    Ok(Architecture { head_norms: true, zero_centered_norms: true, attention_gate: true, ..architecture })
}

pub(super) fn with_experts(config: &Config) -> Result<Architecture> {
    let config = &keys::QWEN3_5_MOE.apply(config)?;
    let mut architecture = dense(config)?;
    let shared_size =
        config.number("shared_expert_intermediate_size", None, 1..=limits::INTERMEDIATE_SIZE)?;
    let experts = experts(config, ["num_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
    for layer in &mut architecture.layers {
        layer.experts = Some(Experts { shared_size: Some(shared_size), ..experts });
    }
    Ok(architecture)
}

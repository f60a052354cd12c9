//! Mixtral: Mistral with experts in every layer.

use super::{experts, turning_whole_heads, window, with_one_window};
use crate::error::Result;
use crate::io::Config;
use crate::models::decoder::Architecture;
use crate::models::settings::decoders as keys;

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    let config = &keys::MIXTRAL.apply(config)?;
    let mut architecture = with_one_window(turning_whole_heads(config)?, window(config)?);
    let experts = experts(config, ["num_local_experts", "num_experts_per_tok", "intermediate_size"])?;
    for layer in &mut architecture.layers {
        layer.experts = Some(experts);
    }
    Ok(architecture)
}

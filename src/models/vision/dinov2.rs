//! How DINOv2's blocks differ from a ViT's: they have layer scales, stochastic depth, and perhaps SwiGLU.

use super::vit;
use crate::io::Config;
use crate::models::fields::Fields;
use crate::models::limits;
use crate::models::transformer::{Block, BlockConfig, Rates, dropout_rate, dropout_seeds};
use crate::nn::{Activation, BlockNames, MlpConfig, MlpNames};
use crate::prelude::*;

const NAMES: BlockNames = BlockNames {
    attn_norm: "norm1",
    attn_scale: "layer_scale1.lambda1",
    mlp: "mlp",
    mlp_parts: MlpNames { up: "fc1", down: "fc2", ..MlpNames::DEFAULT },
    mlp_norm: "norm2",
    mlp_scale: "layer_scale2.lambda1",
    lists_norms_first: true,
    ..vit::NAMES
};
const SWIGLU: MlpNames = MlpNames { gate_up: "weights_in", down: "weights_out", ..MlpNames::DEFAULT };

/// Describes its blocks, as far as they are like any other model's.
pub(super) fn block(config: &Config) -> Result<BlockConfig> {
    let hidden_size = config.number("hidden_size", None, 1..=limits::HIDDEN_SIZE)? as f64;
    let ratios = hidden_size.recip()..=limits::INTERMEDIATE_SIZE as f64 / hidden_size;
    let intermediate_size = (hidden_size * config.number("mlp_ratio", Some(4.0), ratios)?) as usize;
    let mut block = vit::block(&config.clone().set("intermediate_size", intermediate_size), NAMES)?;
    if config.or("use_swiglu_ffn", false)? {
        // Its three matrices then have about as many weights as the usual two.
        let size = (intermediate_size * 2 / 3).next_multiple_of(8);
        block.mlp = MlpConfig::new(size, Activation::Silu).fused();
        block.names.mlp_parts = SWIGLU;
    }
    Ok(block)
}

pub(super) fn blocks(
    config: &Config,
    block: &BlockConfig,
    count: usize,
    rng: &mut Rng,
) -> Result<Vec<Block>> {
    let scale = config.number("layerscale_value", Some(1.0f32), -1e30..=1e30)?;
    let scales = Tensor::full_sized(sizes![block.hidden_size], scale);
    let drop_path = dropout_rate(config, "drop_path_rate", 0.0)?;
    // `hidden_dropout_prob` is for the embeddings alone.
    let block = BlockConfig { dropout: Rates { residual: 0.0, ..block.dropout }, ..block.clone() };
    let plain = block.build(count, rng);
    let seeds = &mut dropout_seeds(rng);
    Ok(plain.into_iter().map(|block| block.layer_scales(&scales).drop_path(drop_path, seeds)).collect())
}

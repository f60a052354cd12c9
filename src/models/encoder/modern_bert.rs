//! ModernBERT's blocks: norms first, ropes, and layers that see the whole text between layers that see a window of it.

use serde_json::{Map, Value};

use super::TextBatch;
use crate::Visitor;
use crate::io::Config;
use crate::models::dims::HiddenSize;
use crate::models::fields::Fields;
use crate::models::limits;
use crate::models::transformer::{self, Block, BlockConfig, BlockFields, Rates, States, dropout_rate};
use crate::nn::{AttentionNames, BlockNames, MlpNames, Norm, Positions};
use crate::prelude::*;

pub(super) const NAMES: BlockNames = BlockNames {
    attn_parts: AttentionNames { qkv: "Wqkv", out: "Wo", ..AttentionNames::DEFAULT },
    mlp_parts: MlpNames { gate_up: "Wi", down: "Wo", ..MlpNames::DEFAULT },
    ..BlockNames::DEFAULT
};
pub(super) const FIELDS: BlockFields = BlockFields { activation: "hidden_activation", ..BlockFields::BERT };

const GLOBAL: &str = "full_attention";
const LOCAL: &str = "sliding_attention";

/// Each of the model's norms is a copy of this one.
pub(super) fn norm(config: &Config, hidden_size: Size<HiddenSize>) -> Result<Norm<HiddenSize>> {
    let norm = LayerNorm::new_sized(hidden_size).eps(config.eps("norm_eps", 1e-5)?);
    Ok(if config.or("norm_bias", false)? { norm.into() } else { norm.without_bias().into() })
}

/// Gives BERT's `block` ModernBERT's norms, projections and dropout.
pub(super) fn adapt(block: &mut BlockConfig, config: &Config) -> Result<()> {
    block.norm = norm(config, block.hidden_size)?;
    block.is_pre_norm = true;
    block.attention = block.attention.fused();
    if !config.or("attention_bias", false)? {
        block.attention = block.attention.without_bias();
    }
    block.mlp = block.mlp.fused();
    if !config.or("mlp_bias", false)? {
        block.mlp = block.mlp.without_bias();
    }
    block.dropout = Rates {
        attention: dropout_rate(config, "attention_dropout", 0.0)?,
        activation: dropout_rate(config, "mlp_dropout", 0.0)?,
        ..Rates::default()
    };
    Ok(())
}

/// For each layer, whether it sees only a window.
fn local_layers(config: &Config) -> Result<Vec<bool>> {
    let layers = config.layers("num_hidden_layers")?;
    if config.optional::<Value>("layer_types")?.is_none() {
        let period = config.number("global_attn_every_n_layers", Some(3), 1..=usize::MAX)?;
        return Ok((0..layers).map(|layer| !layer.is_multiple_of(period)).collect());
    }
    let expected = format!("{layers} of `{GLOBAL}` and `{LOCAL}`");
    let are_valid = |types: &Vec<String>| {
        types.len() == layers && types.iter().all(|kind| kind == GLOBAL || kind == LOCAL)
    };
    Ok(config.checked("layer_types", None, &expected, are_valid)?.iter().map(|kind| kind == LOCAL).collect())
}

/// The rope of one type of layer. Version 4 of transformers has its base in `base_field`, and 5 in a table for that type.
fn rotary(
    config: &Config,
    layer_type: &str,
    base_field: &str,
    usual_base: f64,
    head_dim: usize,
) -> Result<Rotary> {
    let mut rope = Map::new();
    if let Ok(by_type) = config.get("rope_parameters") {
        rope = by_type.or(layer_type, Map::new())?;
    }
    rope.extend(config.or("rope_scaling", Map::new())?);
    rope.entry("rope_theta").or_insert(config.number(base_field, Some(usual_base), 1e-9..=1e30)?.into());
    let config = config.without(&["rope_scaling"]).set("rope_parameters", rope);
    config.get("rope_parameters")?.only("partial_rotary_factor", &[1.into()])?;
    Rotary::from_config(&config, Dyn::size(head_dim))
}

#[derive(Clone, Debug)]
pub(super) struct ModernBert {
    blocks: Vec<Block>,
    is_local: Vec<bool>,
    global_rope: Rotary,
    local_rope: Rotary,
    final_norm: Norm<HiddenSize>,
}

#[diagnostic::do_not_recommend]
impl Module for ModernBert {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child("layers", &self.blocks);
        visitor.child("final_norm", &self.final_norm);
    }
}

impl ModernBert {
    /// `global` describes the blocks that see the whole text.
    pub fn new(config: &Config, global: &BlockConfig, rng: &mut Rng) -> Result<Self> {
        let head_dim = global.hidden_size.get() / config.get(FIELDS.heads)?.parse::<usize>()?;
        let both_sides = config.number("local_attention", Some(128), 0..=limits::CONTEXT)?;
        let each_side = config.number("sliding_window", Some(both_sides / 2), 0..=limits::CONTEXT)?;
        let local = BlockConfig { attention: global.attention.window(each_side + 1), ..global.clone() };

        let is_local = local_layers(config)?;
        let mut blocks = Vec::new();
        for &is_local in &is_local {
            let block = if is_local { &local } else { global }.build(1, rng).remove(0);
            blocks.push(block.attn_dropout(global.dropout.attention, &mut transformer::dropout_seeds(rng)));
        }
        // The embeddings have just been normalized.
        if let Some(first) = blocks.first_mut() {
            first.attn_norm = Norm::Identity;
        }
        Ok(Self {
            blocks,
            is_local,
            global_rope: rotary(config, GLOBAL, "global_rope_theta", 160_000.0, head_dim)?,
            local_rope: rotary(config, LOCAL, "local_rope_theta", 10_000.0, head_dim)?,
            final_norm: global.norm.clone(),
        })
    }

    /// From the embeddings of `texts`.
    #[track_caller]
    pub fn encode(&self, mut x: States, texts: &TextBatch) -> States {
        let positions = Positions::new(x.size::<1>().get());
        let global = (self.global_rope.at_positions(&positions), texts.self_attention());
        let local = (self.local_rope.at_positions(&positions), texts.windowed_attention());
        for (block, &is_local) in self.blocks.iter().zip(&self.is_local) {
            let (rotation, options) = if is_local { &local } else { &global };
            x = block.forward_with(&x, Some(rotation), options, None);
        }
        self.final_norm.forward(&x)
    }
}

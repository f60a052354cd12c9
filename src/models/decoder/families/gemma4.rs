//! Gemma 4. Its full layers have wider heads than its sliding ones. The small models give each layer an embedding of its own and
//! let their last layers share keys, and the large ones take their keys as values and may have experts beside each MLP.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{FULL, SLIDING, experts, refuse_partial_rope, set_windows, window};
use crate::error::Result;
use crate::io::Config;
use crate::models::decoder::{Architecture, Experts, KeySource, Layer, LayerInputs, Rope};
use crate::models::fields::Fields;
use crate::models::limits;
use crate::models::settings::decoders as keys;

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    let config = &keys::GEMMA4.apply(config)?;
    refuse_partial_rope(&[config])?;
    let mut architecture = Architecture::read(config, &Config::of("default"))?;
    let slides = |layer: usize| !(layer + 1).is_multiple_of(6);
    let mut sliding = set_windows(&mut architecture, config, window(config)?, slides)?;
    // As in transformers, whatever the config says.
    if let (Some(last), Some(slides)) = (architecture.layers.last_mut(), sliding.last_mut()) {
        (last.window, *slides) = (None, false);
    }
    set_heads(&mut architecture.layers, config, &sliding)?;
    set_ropes(&mut architecture, config, &sliding)?;
    share_keys(&mut architecture, config, &sliding)?;
    if config.or("enable_moe_block", false)? {
        let experts = experts(config, ["num_experts", "top_k_experts", "moe_intermediate_size"])?;
        for layer in &mut architecture.layers {
            layer.experts = Some(Experts { beside_mlp: true, ..experts });
        }
    }
    Ok(Architecture {
        head_norms: true,
        value_norms: true,
        sandwich_norms: true,
        gelu_gate: true,
        layer_scalars: true,
        router_name: "router.proj",
        layer_inputs: layer_inputs(config)?,
        embedding_scale: Some((architecture.hidden_size as f64).sqrt()),
        attention_scale: Some(1.0),
        logit_cap: config.optional_number("final_logit_softcapping", 1e-9..=1e30)?,
        ..architecture
    })
}

/// The model that reads pixels and sounds without encoders has the same decoder, with fewer options.
pub(super) fn unified(config: &Config) -> Result<Architecture> {
    architecture(&keys::GEMMA4_UNIFIED.apply(config)?.set("hidden_size_per_layer_input", 0))
}

/// Published configs state the heads of all full layers at once, and transformers writes them for each.
fn set_heads(layers: &mut [Layer], config: &Config, sliding: &[bool]) -> Result<()> {
    let keys_are_values = config.or("attention_k_eq_v", false)?;
    let has_table = config.get("per_layer_config").is_ok();
    for (layer, _) in layers.iter_mut().zip(sliding).filter(|(_, slides)| !**slides) {
        if keys_are_values {
            layer.keys = KeySource::OwnAsValues;
        }
        if !has_table {
            layer.head_dim = Some(config.number("global_head_dim", Some(512), 1..=limits::HEAD_DIM)?);
        }
        if !has_table && keys_are_values {
            layer.kv_heads = config.optional_number("num_global_key_value_heads", 1..=limits::HEADS)?;
        }
    }
    let table: BTreeMap<String, BTreeMap<String, Value>> = config.or("per_layer_config", BTreeMap::new())?;
    for (number, fields) in table {
        let own = config.get("per_layer_config")?.get(&number)?;
        let Some(layer) = number.parse().ok().and_then(|number: usize| layers.get_mut(number)) else {
            return Err(own.error(format_args!("`per_layer_config` is for `{number}`, which is no layer")));
        };
        if let Some(other) = fields.keys().find(|key| *key != "head_dim" && *key != "num_key_value_heads") {
            return Err(own.not_implemented(other));
        }
        layer.head_dim = own.optional_number("head_dim", 1..=limits::HEAD_DIM)?;
        layer.kv_heads = own.optional_number("num_key_value_heads", 1..=limits::HEADS)?;
    }
    Ok(())
}

fn set_ropes(architecture: &mut Architecture, config: &Config, sliding: &[bool]) -> Result<()> {
    let is_stated = config.optional::<Value>("rope_parameters")?.is_some();
    for (at, &slides) in sliding.iter().enumerate() {
        let table = match (is_stated, slides) {
            (true, _) => config.get("rope_parameters")?.get(if slides { SLIDING } else { FULL })?,
            (false, true) => Config::of("default"),
            (false, false) => {
                Config::of("proportional").set("partial_rotary_factor", 0.25).set("rope_theta", 1e6)
            }
        };
        if table.or("rope_type", table.or("type", String::new())?)? != "proportional" {
            refuse_partial_rope(&[&table])?;
        }
        let head_dim = architecture.head_dim_of(&architecture.layers[at]);
        architecture.layers[at].rope = Some(Rope::read(config, &table, head_dim, architecture.context)?);
    }
    Ok(())
}

/// Each of the last layers takes the keys of the last layer of its own kind that has any.
fn share_keys(architecture: &mut Architecture, config: &Config, sliding: &[bool]) -> Result<()> {
    let first = sliding.len() - config.number("num_kv_shared_layers", Some(0), 0..=sliding.len())?;
    let is_wide = config.or("use_double_wide_mlp", false)?;
    for (at, layer) in architecture.layers.iter_mut().enumerate().skip(first) {
        let Some(source) = sliding[..first].iter().rposition(|&slides| slides == sliding[at]) else {
            return Err(
                config.error(format_args!("`num_kv_shared_layers` leaves layer {at} no keys to share"))
            );
        };
        layer.keys = KeySource::Layer(source);
        layer.intermediate_size = is_wide.then_some(2 * architecture.intermediate_size);
    }
    Ok(())
}

fn layer_inputs(config: &Config) -> Result<Option<LayerInputs>> {
    let size = config.number("hidden_size_per_layer_input", Some(0), 0..=limits::HIDDEN_SIZE)?;
    if size == 0 {
        return Ok(None);
    }
    Ok(Some(LayerInputs {
        vocab_size: config.number("vocab_size_per_layer_input", None, 1..=limits::OUTPUTS)?,
        size,
    }))
}

//! Gemma 2 and 3.

use serde_json::{Map, Value};

use super::{FULL, SLIDING, refuse_partial_rope, set_windows, window};
use crate::error::Result;
use crate::io::Config;
use crate::models::decoder::{Architecture, Rope, rope};
use crate::models::fields::Fields;
use crate::models::limits;
use crate::models::settings::decoders as keys;

/// What Gemma 2 and 3 share. Each `pattern`th layer attends to all, and the others slide. Returns which do, too.
fn gemma(config: &Config, rope: &Config, pattern: usize) -> Result<(Architecture, Vec<bool>)> {
    let config = &keys::GEMMA.apply(config)?;
    refuse_partial_rope(&[config, rope])?;
    let mut architecture = Architecture::read(config, rope)?;
    let slides = |layer: usize| !(layer + 1).is_multiple_of(pattern);
    let sliding = set_windows(&mut architecture, config, window(config)?, slides)?;
    let scalar: f64 = config.number("query_pre_attn_scalar", Some(256.0), 1e-9..=1e30)?;
    let architecture = Architecture {
        sandwich_norms: true,
        zero_centered_norms: true,
        gelu_gate: true,
        embedding_scale: Some((architecture.hidden_size as f64).sqrt()),
        attention_scale: Some(scalar.sqrt().recip()),
        attention_cap: config.optional_number("attn_logit_softcapping", 1e-9..=1e30)?,
        logit_cap: config.optional_number("final_logit_softcapping", 1e-9..=1e30)?,
        ..architecture
    };
    Ok((architecture, sliding))
}

pub(super) fn gemma2(config: &Config) -> Result<Architecture> {
    let config = &keys::GEMMA2.apply(config)?;
    Ok(gemma(config, &rope::parameters(config)?, 2)?.0)
}

/// The ropes of Gemma 3's full layers and of its sliding ones. `rope_scaling` overrides keys of the first.
fn gemma3_ropes(config: &Config) -> Result<[Config; 2]> {
    let ropes: Map<String, Value> = config.or("rope_parameters", Map::new())?;
    if ropes.keys().any(|kind| kind != FULL && kind != SLIDING) {
        return Err(config.error(format_args!("`rope_parameters` must have only `{FULL}` and `{SLIDING}`")));
    }
    let of_layers = |kind| match ropes.get(kind) {
        Some(Value::Null) | None => Ok(Config::of("default").set("rope_type", "default")),
        Some(_) => config.get("rope_parameters")?.get(kind),
    };
    let (mut global, mut local) = (of_layers(FULL)?, of_layers(SLIDING)?);
    let scaling: Map<String, Value> = config.or("rope_scaling", Map::new())?;
    for (key, value) in scaling.iter().filter(|(_, value)| !value.is_null()) {
        global = global.set(key, value);
    }
    // transformers would pass over the older name, and so leave the rope as it was.
    if let (Some(older), Some(kind)) = (scaling.get("type"), global.optional::<Value>("rope_type")?)
        && *older != kind
    {
        return Err(config.error("`rope_scaling` must name its kind under `rope_type`"));
    }
    if local.get("rope_theta").is_err() {
        local = local.set("rope_theta", config.or("rope_local_base_freq", 1e4)?);
    }
    refuse_partial_rope(&[&local])?;
    Ok([global, local])
}

pub(super) fn gemma3(config: &Config) -> Result<Architecture> {
    let config = &keys::GEMMA3.apply(config)?;
    let [global, local] = gemma3_ropes(config)?;
    let pattern = config.number("sliding_window_pattern", Some(6), 1..=usize::MAX)?;
    let (mut architecture, sliding) = gemma(config, &global, pattern)?;
    // Its configs state the context that their linear scaling has already stretched.
    if global.or("rope_type", String::new())? == "linear" {
        architecture.context = config.number("max_position_embeddings", None, 1..=limits::CONTEXT)?;
    }
    let local = Rope::read(config, &local, architecture.head_dim, architecture.context)?;
    for (layer, slides) in architecture.layers.iter_mut().zip(sliding) {
        if slides {
            layer.rope = Some(local.clone());
        }
    }
    Ok(Architecture { head_norms: true, ..architecture })
}

//! The rotary embedding that a config describes.

use std::collections::BTreeMap;
use std::f64::consts::TAU;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::fields::Fields;
use crate::error::Result;
use crate::network::Config;
use crate::nn::{Pairing, Rotary};
use crate::shape::{Dim, Size};

/// Within this, no angle overflows an f32.
const POSITIVE: RangeInclusive<f64> = 1e-9..=1e30;

/// Version 4 of transformers writes `rope_theta` and `rope_scaling`, and version 5 has both in `rope_parameters`.
fn parameters(config: &Config) -> Result<Config> {
    for field in ["rope_scaling", "rope_parameters"] {
        let table: BTreeMap<String, Value> = config.or(field, BTreeMap::new())?;
        if let Some((layers, _)) = table.iter().find(|(_, value)| value.is_object()) {
            let problem = format!("a rope for one type of layer, as for `{layers}`, is not implemented");
            return Err(config.get(field)?.error(problem));
        }
        if !table.is_empty() {
            return config.get(field);
        }
    }
    Ok(Config::of("default"))
}

/// For heads of `width`, in a model of `context` positions.
pub(super) fn rotary<D: Dim>(config: &Config, width: Size<D>, context: usize) -> Result<Rotary<D>> {
    let rope = parameters(config)?;
    for config in [config, &rope] {
        config.only("partial_rotary_factor", &[1.into(), 1.0.into()])?;
    }
    let holder = if rope.optional::<Value>("rope_theta")?.is_some() { &rope } else { config };
    let plain =
        Rotary::new_sized(width, holder.number("rope_theta", Some(10_000.0), POSITIVE)?, Pairing::HalfSplit);
    match &rope.or("rope_type", rope.or("type", "default".to_owned())?)?[..] {
        "default" => Ok(plain),
        "linear" => {
            let factor = rope.number("factor", None, POSITIVE)?;
            Ok(plain.scaled(|frequency| frequency / factor))
        }
        // Slow turns are stretched, fast ones are kept, and those in between are blended.
        "llama3" => {
            const ORIGINAL: &str = "original_max_position_embeddings";
            let holder = if config.optional::<Value>(ORIGINAL)?.is_some() { config } else { &rope };
            let original = holder.number(ORIGINAL, Some(context as f64), POSITIVE)?;
            let factor = rope.number("factor", None, POSITIVE)?;
            let low = rope.number("low_freq_factor", None, POSITIVE)?;
            let high = rope.number("high_freq_factor", None, low..=*POSITIVE.end())?;
            Ok(plain.scaled(|frequency| {
                let turns = original * frequency / TAU;
                let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                frequency * (kept + (1.0 - kept) / factor)
            }))
        }
        other => Err(rope.error(format_args!("the rope scaling `{other}` is not implemented"))),
    }
}

//! gpt-oss: attention with sinks, every other layer of it in a window, and experts with biases and a clamped SwiGLU.

use serde_json::{Value, json};

use super::{experts, refuse_partial_rope, set_windows, window};
use crate::error::Result;
use crate::io::Config;
use crate::models::decoder::{Architecture, ClampedSwiGlu, Experts, rope};
use crate::models::fields::Fields;
use crate::models::settings::decoders as keys;

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    let mut config = keys::GPT_OSS.apply(config)?;
    if config.optional::<Value>("quantization_config")?.is_some_and(|it| it["quant_method"] != "mxfp4") {
        return Err(config.not_implemented("quantization_config"));
    }
    if config.optional::<Value>("rope_parameters")?.is_none() {
        let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
        config = config.set("rope_parameters", yarn);
    }
    let (config, rope) = (&config, &rope::parameters(&config)?);
    refuse_partial_rope(&[config, rope])?;

    let mut architecture = Architecture::read(config, rope)?;
    set_windows(&mut architecture, config, window(config)?, |layer| layer.is_multiple_of(2))?;
    let experts = experts(config, ["num_local_experts", "num_experts_per_tok", "intermediate_size"])?;
    for layer in &mut architecture.layers {
        layer.experts = Some(Experts { biases: true, ..experts });
    }
    let clamp = ClampedSwiGlu {
        alpha: config.number("swiglu_alpha", Some(1.702), 1e-9..=1e30)?,
        limit: config.number("swiglu_limit", Some(7.0), 1e-9..=1e30)?,
    };
    Ok(Architecture {
        attention_sinks: true,
        expert_clamp: Some(clamp),
        router_name: "router",
        ..architecture
    })
}

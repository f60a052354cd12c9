//! The keys of `gemma4`. Its plain keys are for the full layers, and those that end in `_swa` for the sliding ones.

use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::models::decoder::{FULL, SLIDING};
use crate::models::gguf::Gguf;

/// The keys that may have a value for each layer.
pub(super) const BY_LAYER: [&str; 2] = [MLP_SIZE, KV_HEADS];
const MLP_SIZE: &str = "feed_forward_length";
const KV_HEADS: &str = "attention.head_count_kv";
/// A pair of features whose frequency is divided by more than this does not turn.
const STILL: f64 = 1e20;

/// `head_dim` and `rope` are those of the full layers.
pub(super) fn fields(gguf: &Gguf, layers: u64, head_dim: u64, rope: &Value) -> Result<Value> {
    let kinds = gguf.layer_types(layers, 6)?;
    let sliding_dim = gguf.own("attention.key_length_swa")?.unwrap_or(head_dim);
    for key in ["gemma4.attention.value_length_swa", "gemma4.rope.dimension_count_swa"] {
        gguf.only(key, &[sliding_dim.into()])?;
    }

    let kv_heads = by_layer(gguf, KV_HEADS, kinds.len())?;
    let mut per_layer = Map::new();
    for (at, (kind, heads)) in kinds.iter().zip(&kv_heads).enumerate() {
        if *kind == FULL {
            per_layer.insert(at.to_string(), json!({"head_dim": head_dim, "num_key_value_heads": heads}));
        } else if *heads != kv_heads[0] {
            per_layer.insert(at.to_string(), json!({"num_key_value_heads": heads}));
        }
    }
    let shared: usize = gguf.own("attention.shared_kv_layers")?.unwrap_or(0);
    let (mlp_size, is_wide) = mlp_size(gguf, kinds.len(), shared)?;
    let lacks_values = |layer: usize| {
        ["attn_v", "attn_qkv"]
            .iter()
            .all(|part| gguf.file.entry(&format!("blk.{layer}.{part}.weight")).is_none())
    };
    let table = gguf.file.entry("per_layer_token_embd.weight");
    Ok(json!({
        "head_dim": sliding_dim,
        "num_key_value_heads": kv_heads.first(),
        "per_layer_config": per_layer,
        "intermediate_size": mlp_size,
        "use_double_wide_mlp": is_wide,
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": kinds.iter().position(|&kind| kind == FULL).is_some_and(lacks_values),
        "layer_types": kinds,
        "sliding_window": gguf.own::<u64>("attention.sliding_window")?,
        "hidden_size_per_layer_input": gguf.own("embedding_length_per_layer_input")?.unwrap_or(0u64),
        "vocab_size_per_layer_input": table.and_then(|table| table.sizes().first()).unwrap_or(&0),
        "enable_moe_block": gguf.file.entry("blk.0.ffn_gate_inp.weight").is_some(),
        "top_k_experts": gguf.own::<u64>("expert_used_count")?,
        "final_logit_softcapping": gguf.own::<f64>("final_logit_softcapping")?.filter(|&cap| cap != 0.0),
        "rope_parameters": {
            FULL: proportional(gguf, rope, head_dim)?,
            SLIDING: {"rope_type": "default", "rope_theta": gguf.own("rope.freq_base_swa")?.unwrap_or(1e4)},
        },
    }))
}

/// A key's value for each layer, whether the file has one or a list.
fn by_layer(gguf: &Gguf, key: &str, layers: usize) -> Result<Vec<u64>> {
    let mut values = gguf.own_list(key)?;
    if values.is_empty() {
        values = vec![gguf.own(key)?.unwrap_or_default(); layers];
    }
    let numbers: Option<Vec<u64>> = values.iter().map(Value::as_u64).collect();
    numbers
        .filter(|numbers| numbers.len() == layers)
        .ok_or_else(|| gguf.error(format!("its `gemma4.{key}` must be a number, or one for each layer")))
}

/// The features within the first MLPs, and whether the layers that share keys have twice as many.
fn mlp_size(gguf: &Gguf, layers: usize, shared: usize) -> Result<(Option<u64>, bool)> {
    let sizes = by_layer(gguf, MLP_SIZE, layers)?;
    let Some(&first) = sizes.first() else { return Ok((None, false)) };
    let (own, sharing) = sizes.split_at(layers.saturating_sub(shared));
    let all_are = |sizes: &[u64], wanted: u64| sizes.iter().all(|&size| size == wanted);
    if !all_are(own, first) || !all_are(sharing, first) && !all_are(sharing, first.saturating_mul(2)) {
        let problem =
            format!("its `gemma4.{MLP_SIZE}` differs from layer to layer in a way that is not implemented");
        return Err(Error::unsupported(gguf.error(problem)));
    }
    Ok((Some(first), !all_are(sharing, first)))
}

/// The file has a divisor for each frequency, which is huge for the pairs that do not turn.
fn proportional(gguf: &Gguf, rope: &Value, head_dim: u64) -> Result<Value> {
    let Some(divisors) = rope["short_factor"].as_array() else { return Ok(rope.clone()) };
    let factor = divisors.first().unwrap_or(&Value::Null);
    let turning = divisors.iter().take_while(|&divisor| divisor == factor).count();
    let is_plain = rope["attention_factor"] == 1.0 && 2 * divisors.len() as u64 == head_dim;
    if !is_plain || divisors[turning..].iter().any(|divisor| divisor.as_f64() < Some(STILL)) {
        return Err(Error::unsupported(gguf.error("its `rope_freqs.weight` is of no proportional rope")));
    }
    // Half a feature more, since the share is rounded down when it is read.
    let share = ((2 * turning) as f64 + 0.5) / head_dim as f64;
    let mut table = json!({"rope_type": "proportional", "rope_theta": rope["rope_theta"], "partial_rotary_factor": share.min(1.0)});
    if *factor != 1.0 {
        table["factor"] = factor.clone();
    }
    Ok(table)
}

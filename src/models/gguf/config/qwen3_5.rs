//! The keys of `qwen35` and `qwen35moe`.

use serde_json::{Value, json};

use super::Fields;
use crate::error::Result;
use crate::models::decoder::{FULL, LINEAR};
use crate::models::gguf::Gguf;

const FIELDS: [[&str; 2]; 6] = [
    ["ssm.conv_kernel", "linear_conv_kernel_dim"],
    ["ssm.group_count", "linear_num_key_heads"],
    ["ssm.state_size", "linear_key_head_dim"],
    ["ssm.time_step_rank", "linear_num_value_heads"],
    ["full_attention_interval", "full_attention_interval"],
    ["expert_shared_feed_forward_length", "shared_expert_intermediate_size"],
];

/// `common` are the fields that every architecture has.
pub(super) fn fields(gguf: &Gguf, common: &Fields, layers: u64) -> Result<Value> {
    let mut fields = Value::from(gguf.fields(&FIELDS)?);
    let sizes = gguf.own::<u64>("ssm.inner_size")?.zip(gguf.own::<u64>("ssm.time_step_rank")?);
    let Some(value_dim) = sizes.and_then(|(all, heads)| all.checked_div(heads)) else {
        return Err(gguf.error("it needs an `ssm.inner_size`, and an `ssm.time_step_rank` above 0"));
    };
    fields["linear_value_head_dim"] = value_dim.into();
    // Without a key, all of a head turns, and not the quarter that a config would imply.
    fields["partial_rotary_factor"] = json!(1);

    // The last blocks guess further tokens, which decoding does not need.
    let layers = layers.saturating_sub(gguf.own("nextn_predict_layers")?.unwrap_or(0));
    if common["num_hidden_layers"].is_u64() {
        fields["num_hidden_layers"] = layers.into();
    }
    let are_linear = gguf.own_list("attention.recurrent_layers")?;
    if !are_linear.is_empty() {
        let kind = |switch: &Value| if *switch != false && *switch != 0 { LINEAR } else { FULL };
        fields["layer_types"] = are_linear.iter().take(layers as usize).map(kind).collect();
    }
    if let Some(size) = common.get("moe_intermediate_size").filter(|_| common["intermediate_size"].is_null())
    {
        fields["intermediate_size"] = size.clone();
    }
    Ok(fields)
}

//! From GGUF's metadata to a `config.json`.

mod gemma4;
mod qwen3_5;

use serde_json::{Map, Value, json};

use super::Gguf;
use crate::error::{Error, Result, short_name};
use crate::io::Config;
use crate::models::decoder::{FULL, SLIDING};
use crate::models::limits;

/// GGUF's name for each, its `model_type`, and its class in transformers.
const ARCHITECTURES: [[&str; 3]; 12] = [
    ["gemma2", "gemma2", "Gemma2ForCausalLM"],
    ["gemma3", "gemma3_text", "Gemma3ForCausalLM"],
    ["gemma4", "gemma4_text", "Gemma4ForCausalLM"],
    ["gpt-oss", "gpt_oss", "GptOssForCausalLM"],
    ["llama", "llama", "LlamaForCausalLM"],
    ["phi3", "phi3", "Phi3ForCausalLM"],
    ["qwen2", "qwen2", "Qwen2ForCausalLM"],
    ["qwen3", "qwen3", "Qwen3ForCausalLM"],
    ["qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM"],
    ["qwen35moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"],
    ["qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"],
    ["smollm3", "smollm3", "SmolLM3ForCausalLM"],
];

/// Those that may have experts. Mixtral is a `llama` that has.
const WITH_EXPERTS: [&str; 5] = ["gemma4", "gpt-oss", "llama", "qwen35moe", "qwen3moe"];

/// Keys after the architecture's name, and the fields that they are.
const FIELDS: [[&str; 2]; 13] = [
    ["context_length", "max_position_embeddings"],
    ["embedding_length", "hidden_size"],
    ["feed_forward_length", "intermediate_size"],
    ["block_count", "num_hidden_layers"],
    ["attention.head_count", "num_attention_heads"],
    ["attention.head_count_kv", "num_key_value_heads"],
    ["attention.key_length", "head_dim"],
    ["attention.layer_norm_rms_epsilon", "rms_norm_eps"],
    ["attn_logit_softcapping", "attn_logit_softcapping"],
    ["final_logit_softcapping", "final_logit_softcapping"],
    ["expert_count", "num_experts"],
    ["expert_used_count", "num_experts_per_tok"],
    ["expert_feed_forward_length", "moe_intermediate_size"],
];
/// llama.cpp has no defaults for these, so those of transformers must not stand in.
const REQUIRED: [&str; 5] = [
    "max_position_embeddings",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
];

type Fields = Map<String, Value>;

impl Gguf {
    pub(super) fn architecture(&self) -> Result<[&'static str; 3]> {
        let name: String = self.get("general.architecture")?.unwrap_or_default();
        ARCHITECTURES.into_iter().find(|[known, ..]| *known == name).ok_or_else(|| {
            let known = ARCHITECTURES.map(|[name, ..]| name).join("`, `");
            Error::unsupported(self.error(format!(
                "the architecture `{}` is not supported in GGUF, only `{known}`",
                short_name(&name)
            )))
        })
    }

    /// A key of the architecture's own.
    pub(super) fn own<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let key = format!("{}.{key}", self.architecture()?[0]);
        if self.metadata.items(&key).len() > 0 {
            return Err(Error::unsupported(
                self.error(format!("its `{key}` differs from layer to layer, which is not implemented")),
            ));
        }
        self.get(&key)
    }

    /// A list of the architecture's own, with an item for each layer. It is empty if there is none.
    fn own_list(&self, key: &str) -> Result<Vec<Value>> {
        let key = format!("{}.{key}", self.architecture()?[0]);
        Ok(self.metadata.items(&key).take(limits::LAYERS + 1).collect())
    }

    pub(super) fn fields(&self, table: &[[&str; 2]]) -> Result<Fields> {
        let mut fields = Fields::new();
        for [key, field] in table {
            fields.extend(self.own(key)?.map(|value| (field.to_string(), value)));
        }
        Ok(fields)
    }

    pub fn config(&self) -> Result<Config> {
        let [name, model_type, class] = self.architecture()?;
        let has = |tensor| self.file.entry(tensor).is_some();
        let is_common = |[key, _]: &[&str; 2]| name != "gemma4" || !gemma4::BY_LAYER.contains(key);
        let mut fields = self.fields(&Vec::from_iter(FIELDS.into_iter().filter(is_common)))?;
        for field in REQUIRED {
            fields.entry(field).or_insert(Value::Null);
        }
        let heads = fields["num_attention_heads"].clone();
        fields.entry("num_key_value_heads").or_insert(heads);
        let size = |field: &str| fields.get(field).and_then(Value::as_u64);
        let has_experts = size("num_experts") > Some(0);
        if has_experts && !WITH_EXPERTS.contains(&name) {
            return Err(Error::unsupported(
                self.error(format!("a mixture of experts of the architecture `{name}` is not implemented")),
            ));
        }
        let shared_width = size("hidden_size")
            .zip(size("num_attention_heads"))
            .and_then(|(all, heads)| all.checked_div(heads));
        let head_dim = size("head_dim").or(shared_width).unwrap_or(1);
        let mut rope = self.rope(head_dim, size("max_position_embeddings"))?;
        if name == "gpt-oss" && rope["rope_type"] == "yarn" && rope.get("truncate").is_none() {
            // Its first files were written before there was a key for this.
            rope["truncate"] = false.into();
        }
        self.refuse_the_rest(name, head_dim, &rope)?;
        let window = self.own::<u64>("attention.sliding_window")?.filter(|&window| window > 0);
        let layers = size("num_hidden_layers").unwrap_or(0).min(limits::LAYERS as u64);
        // No key tells the scale of the largest Gemmas' attention, so their depth does.
        let is_27b = matches!((name, size("num_hidden_layers")), ("gemma2", Some(46)) | ("gemma3", Some(62)));
        let scalar = shared_width.filter(|_| is_27b).unwrap_or(head_dim);

        let table = self.file.entry("token_embd.weight").and_then(|table| table.sizes().first().copied());
        let vocabulary = table.unwrap_or_else(|| self.metadata.items("tokenizer.ggml.tokens").len());

        let particular = match name {
            "gemma2" => json!({
                "query_pre_attn_scalar": scalar,
                "sliding_window": window.unwrap_or(4096),
                "layer_types": self.layer_types(layers, 2)?,
            }),
            "gemma3" => json!({
                "query_pre_attn_scalar": scalar,
                "sliding_window": window,
                "layer_types": if window.is_some() { self.layer_types(layers, 6)? } else { vec![FULL; layers as usize] },
                "final_logit_softcapping": self.own::<f64>("final_logit_softcapping")?.filter(|&cap| cap != 0.0),
                "rope_parameters": {
                    "full_attention": rope,
                    "sliding_attention": {"rope_type": "default", "rope_theta": self.own("rope.freq_base_swa")?.unwrap_or(1e4)},
                },
            }),
            "gemma4" => gemma4::fields(self, layers, head_dim, &rope)?,
            "gpt-oss" => json!({
                "intermediate_size": size("moe_intermediate_size"),
                "sliding_window": window,
                "layer_types": self.layer_types(layers, 2)?,
                "attention_bias": has("blk.0.attn_output.bias"),
            }),
            "llama" if has_experts => {
                json!({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]})
            }
            "qwen35" | "qwen35moe" => qwen3_5::fields(self, &fields, layers)?,
            "phi3" => json!({
                "sliding_window": window,
                "original_max_position_embeddings": rope.get("original_max_position_embeddings").map_or(4096.into(), Value::clone),
            }),
            "qwen3moe" => json!({"norm_topk_prob": true}),
            _ => {
                json!({"attention_bias": has("blk.0.attn_output.bias"), "mlp_bias": has("blk.0.ffn_up.bias")})
            }
        };
        let common = json!({
            "model_type": model_type,
            "architectures": [class],
            "vocab_size": vocabulary,
            "head_dim": head_dim,
            "tie_word_embeddings": !has("output.weight"),
            "rope_parameters": rope,
            "bos_token_id": self.token("bos")?,
            "eos_token_id": self.end_tokens()?,
            "pad_token_id": self.token("padding")?,
        });
        for table in [common, particular] {
            fields.extend(table.as_object().cloned().unwrap_or_default());
        }
        Ok(self.as_config(fields))
    }

    /// The other keys that llama.cpp reads for our architectures.
    fn refuse_the_rest(&self, name: &str, head_dim: u64, rope: &Value) -> Result<()> {
        let only = |key: &str, implemented: &[Value]| self.only(&format!("{name}.{key}"), implemented);
        self.only("prism.hadamard.version", &[])?;
        only("attention.causal", &[true.into()])?;
        if !name.starts_with("qwen35") {
            only("nextn_predict_layers", &[0.into()])?;
        }
        only("expert_weights_scale", &[0.into(), 1.into()])?;
        only("expert_group_count", &[0.into(), 1.into()])?;
        only("attention.value_length", &[head_dim.into()])?;
        if matches!(name, "gemma2" | "gemma3") {
            for key in ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"]
            {
                only(key, &[head_dim.into()])?;
            }
        }
        match name {
            "gemma2" | "gpt-oss" => only("rope.freq_base_swa", &[rope["rope_theta"].clone()]),
            "gemma3" => only("rope.scaling.attn_factor", &[1.into()]),
            _ => Ok(()),
        }
    }

    /// Which layers slide. The file has a switch for each, or the period of those that do not.
    fn layer_types(&self, layers: u64, usual_period: u64) -> Result<Vec<&'static str>> {
        const KEY: &str = "attention.sliding_window_pattern";
        let kind = |slides| if slides { SLIDING } else { FULL };
        let switches = self.own_list(KEY)?;
        if !switches.is_empty() {
            return Ok(switches.into_iter().map(|switch| kind(switch != false && switch != 0)).collect());
        }
        let period = self.own(KEY)?.unwrap_or(usual_period);
        Ok((1..=layers).map(|number| kind(!number.is_multiple_of(period))).collect())
    }
}

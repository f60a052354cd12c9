//! From GGUF's metadata to a `config.json`.

use serde_json::{Map, Value, json};

use super::Gguf;
use crate::error::{Result, short_name};
use crate::ir::DType;
use crate::models::limits;
use crate::network::Config;

/// GGUF's name for each, its `model_type`, and its class in transformers.
const ARCHITECTURES: [[&str; 3]; 8] = [
    ["gemma2", "gemma2", "Gemma2ForCausalLM"],
    ["gemma3", "gemma3_text", "Gemma3ForCausalLM"],
    ["llama", "llama", "LlamaForCausalLM"],
    ["phi3", "phi3", "Phi3ForCausalLM"],
    ["qwen2", "qwen2", "Qwen2ForCausalLM"],
    ["qwen3", "qwen3", "Qwen3ForCausalLM"],
    ["qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"],
    ["smollm3", "smollm3", "SmolLM3ForCausalLM"],
];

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
const ROPE_FIELDS: [[&str; 2]; 10] = [
    ["rope.freq_base", "rope_theta"],
    ["rope.scaling.type", "rope_type"],
    ["rope.scale_linear", "factor"],
    ["rope.scaling.factor", "factor"],
    ["rope.scaling.original_context_length", "original_max_position_embeddings"],
    ["rope.scaling.attn_factor", "attention_factor"],
    ["rope.scaling.yarn_attn_factor", "attention_factor"],
    ["rope.scaling.yarn_beta_fast", "beta_fast"],
    ["rope.scaling.yarn_beta_slow", "beta_slow"],
    ["rope.scaling.yarn_truncate", "truncate"],
];

type Fields = Map<String, Value>;

impl Gguf {
    pub(super) fn architecture(&self) -> Result<[&'static str; 3]> {
        let name: String = self.get("general.architecture")?.unwrap_or_default();
        ARCHITECTURES.into_iter().find(|[known, ..]| *known == name).ok_or_else(|| {
            let known = ARCHITECTURES.map(|[name, ..]| name).join("`, `");
            self.error(format!(
                "the architecture `{}` is not supported in GGUF, only `{known}`",
                short_name(&name)
            ))
        })
    }

    /// A key of the architecture's own.
    pub(super) fn own<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let key = format!("{}.{key}", self.architecture()?[0]);
        if self.metadata.items(&key).len() > 0 {
            return Err(
                self.error(format!("its `{key}` differs from layer to layer, which is not implemented"))
            );
        }
        self.get(&key)
    }

    fn fields(&self, table: &[[&str; 2]]) -> Result<Fields> {
        let mut fields = Fields::new();
        for [key, field] in table {
            fields.extend(self.own(key)?.map(|value| (field.to_string(), value)));
        }
        Ok(fields)
    }

    pub fn config(&self) -> Result<Config> {
        let [name, model_type, class] = self.architecture()?;
        let has = |tensor| self.file.entry(tensor).is_some();
        let mut fields = self.fields(&FIELDS)?;
        let size = |field: &str| fields.get(field).and_then(Value::as_u64);
        if name != "qwen3moe" && size("num_experts") > Some(0) {
            return Err(
                self.error(format!("a mixture of experts of the architecture `{name}` is not implemented"))
            );
        }
        let shared_width = size("hidden_size")
            .zip(size("num_attention_heads"))
            .and_then(|(all, heads)| all.checked_div(heads));
        let head_width = size("head_dim").or(shared_width).unwrap_or(1);
        let rope = self.rope(head_width, size("max_position_embeddings"))?;
        let window = self.own::<u64>("attention.sliding_window")?.filter(|&window| window > 0);
        // No key tells the scale of the largest Gemmas' attention, so their depth does.
        let is_27b = matches!((name, size("num_hidden_layers")), ("gemma2", Some(46)) | ("gemma3", Some(62)));
        let scalar = shared_width.filter(|_| is_27b).unwrap_or(head_width);

        let table = self.file.entry("token_embd.weight").and_then(|table| table.sizes().first().copied());
        let vocabulary = table.unwrap_or_else(|| self.metadata.items("tokenizer.ggml.tokens").len());

        let particular = match name {
            "gemma2" => json!({"query_pre_attn_scalar": scalar, "sliding_window": window.unwrap_or(4096)}),
            "gemma3" => json!({
                "query_pre_attn_scalar": scalar,
                "sliding_window": window,
                "sliding_window_pattern": window.map_or(Ok(Some(1)), |_| self.own("attention.sliding_window_pattern"))?.unwrap_or(6),
                "rope_parameters": {
                    "full_attention": rope,
                    "sliding_attention": {"rope_type": "default", "rope_theta": self.own("rope.freq_base_swa")?.unwrap_or(1e4)},
                },
            }),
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
            "head_dim": head_width,
            "tie_word_embeddings": !has("output.weight"),
            "rope_parameters": rope,
            "bos_token_id": self.token("bos")?,
            "eos_token_id": self.end_tokens()?,
            "pad_token_id": self.token("padding")?,
        });
        for table in [common, particular] {
            fields.extend(table.as_object().cloned().unwrap_or_default());
        }
        Ok(Config::named(&self.file.path().display().to_string(), fields.into()))
    }

    /// The sampling that it recommends, as a `generation_config.json`.
    pub fn generation_config(&self) -> Result<Config> {
        let mut fields = Fields::new();
        for (key, field) in [("temp", "temperature"), ("top_k", "top_k"), ("top_p", "top_p")] {
            fields
                .extend(self.get(&format!("general.sampling.{key}"))?.map(|value| (field.to_owned(), value)));
        }
        fields.insert("do_sample".into(), (!fields.is_empty()).into());
        fields.extend(
            self.get("general.sampling.penalty_repeat")?.map(|value| ("repetition_penalty".into(), value)),
        );
        Ok(Config::named(&self.file.path().display().to_string(), fields.into()))
    }

    fn rope(&self, head_width: u64, context: Option<u64>) -> Result<Fields> {
        let mut rope = self.fields(&ROPE_FIELDS)?;
        if rope.get("factor").and_then(Value::as_f64).is_some_and(|factor| factor != 0.0) {
            rope.entry("rope_type").or_insert("linear".into());
        }
        if rope.get("rope_type").is_none_or(|kind| kind == "none") {
            rope.insert("rope_type".into(), "default".into());
        }
        if let Some(turned) = self.own::<u64>("rope.dimension_count")?.filter(|&turned| turned != head_width)
        {
            // Half a feature more, since the share is rounded down when it is read.
            rope.insert("partial_rotary_factor".into(), ((turned as f64 + 0.5) / head_width as f64).into());
        }
        // Llama 3's scaling is stored as a divisor for each frequency, which is how LongRoPE states its own.
        let fixed = self.divisors("rope_freqs.weight")?;
        if fixed.is_some() {
            rope.insert("attention_factor".into(), 1.0.into());
            rope.insert("factor".into(), 1.0.into());
            rope.insert("original_max_position_embeddings".into(), context.into());
        }
        for (tensor, field) in
            [("rope_factors_short.weight", "short_factor"), ("rope_factors_long.weight", "long_factor")]
        {
            if let Some(divisors) = self.divisors(tensor)?.or(fixed.clone()) {
                rope.insert("rope_type".into(), "longrope".into());
                rope.insert(field.into(), divisors);
            }
        }
        Ok(rope)
    }

    fn divisors(&self, tensor: &str) -> Result<Option<Value>> {
        let Some(entry) = self.file.entry(tensor) else { return Ok(None) };
        if !matches!(entry.sizes(), [0..=limits::HEAD_WIDTH]) {
            return Err(entry.error("must have one number for each frequency"));
        }
        Ok(Some(entry.read(DType::F32, false)?.array()?.to_vec::<f32>()?.into()))
    }
}

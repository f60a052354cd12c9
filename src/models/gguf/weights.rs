//! From GGUF's tensors to those of transformers.

use super::Gguf;
use crate::error::{Error, Result};
use crate::io::{Entry, TensorFile};

const TYPES: &str = "F32, F16, BF16, Q8_0, Q4_0, Q4_K, Q5_K and Q6_K";

/// What a layer's tensor is called there, or one outside the layers.
fn their_name(part: &str, is_gemma: bool) -> Option<&'static str> {
    Some(match part {
        "token_embd" => "model.embed_tokens",
        "output_norm" => "model.norm",
        "output" => "lm_head",
        "attn_norm" => "input_layernorm",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_qkv" => "self_attn.qkv_proj",
        "attn_output" => "self_attn.o_proj",
        "attn_q_norm" => "self_attn.q_norm",
        "attn_k_norm" => "self_attn.k_norm",
        "ffn_norm" if is_gemma => "pre_feedforward_layernorm",
        "ffn_norm" | "post_attention_norm" => "post_attention_layernorm",
        "post_ffw_norm" => "post_feedforward_layernorm",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" => "mlp.up_proj",
        "ffn_down" => "mlp.down_proj",
        "ffn_gate_inp" => "mlp.gate",
        "ffn_gate_exps" => "mlp.experts.gate_proj",
        "ffn_up_exps" => "mlp.experts.up_proj",
        "ffn_down_exps" => "mlp.experts.down_proj",
        _ => return None,
    })
}

impl Gguf {
    pub fn weights(&self) -> Result<TensorFile> {
        let entries = self.file.entries().iter().filter(|entry| !entry.name().starts_with("rope_"));
        self.file.with_entries(entries.map(|entry| self.as_theirs(entry)).collect::<Result<_>>()?)
    }

    /// A tensor that is not known keeps its name, and is so reported as unexpected.
    fn as_theirs(&self, entry: &Entry) -> Result<Entry> {
        if let Some(stored) = entry.unreadable_type() {
            return Err(Error::unsupported(
                entry.error(format_args!("has the type {stored}, which is not implemented; {TYPES} are")),
            ));
        }
        let [architecture, ..] = self.architecture()?;
        let is_gemma = architecture.starts_with("gemma");
        let (layer, part, role) = match entry.name().split('.').collect::<Vec<_>>()[..] {
            ["blk", layer, part, role] => (format!("model.layers.{layer}."), part, role),
            [part, role] => (String::new(), part, role),
            _ => return Ok(entry.clone()),
        };
        let name = match (architecture, part) {
            ("phi3", "ffn_up") => Some("mlp.gate_up_proj"),
            _ => their_name(part, is_gemma),
        };
        let Some(name) = name else { return Ok(entry.clone()) };
        let entry = match (architecture, part) {
            ("llama" | "smollm3", "attn_q") => split_pairs(entry, self.own("attention.head_count")?)?,
            ("llama" | "smollm3", "attn_k") => split_pairs(
                entry,
                self.own("attention.head_count_kv")?.or(self.own("attention.head_count")?),
            )?,
            // The file has the 1 added in.
            _ if is_gemma && part.ends_with("norm") => entry.mapped(|weight| weight - 1.0),
            _ if part.ends_with("_exps") => entry.clone().flattened(),
            _ => entry.clone(),
        };
        Ok(entry.named(format!("{layer}{name}.{role}")))
    }
}

/// The file has the two features that a rope turns together side by side. They go to the two halves of their head.
fn split_pairs(entry: &Entry, heads: Option<usize>) -> Result<Entry> {
    let rows = entry.sizes().first().copied().unwrap_or(0);
    let pairs = heads.and_then(|heads| Some((heads, rows.checked_div(heads)? / 2)));
    let is_whole = entry.encoding().is_none() || entry.sizes().len() > 1;
    let Some((_, pairs)) = pairs.filter(|&(heads, pairs)| pairs > 0 && 2 * pairs * heads == rows && is_whole)
    else {
        return Err(entry.error("does not split into heads of an even width"));
    };
    Ok(entry.reordered(move |row| {
        let within = row % (2 * pairs);
        row - within + within % pairs * 2 + within / pairs
    }))
}

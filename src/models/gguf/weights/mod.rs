//! From GGUF's tensors to those of transformers.

mod delta;
mod names;

use names::Name;

use super::Gguf;
use crate::Precision;
use crate::error::{Error, Result};
use crate::io::{Entry, TensorFile};
use crate::models::decoder::layout::experts::gate_and_up;
use crate::models::decoder::{Architecture, Families};

const TYPES: &str =
    "F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS and MXFP4";

impl Gguf {
    pub fn weights(&self) -> Result<TensorFile> {
        self.weights_for(Precision::F32)
    }

    /// The same for a model of this `precision`, which decides the type of a tensor that must be decoded to be rearranged.
    pub fn weights_for(&self, precision: Precision) -> Result<TensorFile> {
        let [kind, ..] = self.architecture()?;
        // Only these need the sizes of the layers. Any other file has its tensors whatever its config is.
        let has_sizes = |entry: &Entry| entry.name().contains(".attn_qkv.") && kind != "phi3";
        let mut sizes = None;
        if kind.starts_with("qwen35") || self.file.entries().iter().any(has_sizes) {
            sizes = Some(Families::new().architecture(&self.config()?)?);
        }
        let guesses_further = self.own::<u64>("nextn_predict_layers")? > Some(0);

        let mut entries = Vec::new();
        for entry in self.file.entries().iter().filter(|entry| !entry.name().starts_with("rope_")) {
            let name = Name::parse(entry.name());
            let layer = name.and_then(|name| name.layer).zip(sizes.as_ref());
            if guesses_further && layer.is_some_and(|(layer, sizes)| layer >= sizes.layers.len()) {
                continue;
            }
            if let Some(stored) = entry.unreadable_type() {
                return Err(Error::unsupported(
                    entry.error(format_args!("has the type {stored}, which is not implemented; {TYPES} are")),
                ));
            }
            // A tensor that is not known keeps its name, and is so reported as unexpected.
            let Some(name) = name else {
                entries.push(entry.clone());
                continue;
            };
            let delta = layer.and_then(|(layer, sizes)| sizes.layers.get(layer)?.delta);
            for (part, mut entry) in unfused(entry, name, sizes.as_ref())? {
                if let Some(sizes) = delta {
                    entry = delta::as_theirs(&entry, part, sizes, precision)?;
                }
                entries.push(self.as_theirs(entry, Name { part, ..name })?);
            }
        }
        self.file.with_entries(entries)
    }

    fn as_theirs(&self, entry: Entry, name: Name) -> Result<Entry> {
        let [kind, ..] = self.architecture()?;
        let Some(theirs) = name.theirs(kind) else { return Ok(entry) };
        let entry = match (kind, name.part) {
            ("llama" | "smollm3", "attn_q") => split_pairs(&entry, self.own("attention.head_count")?)?,
            ("llama" | "smollm3", "attn_k") => split_pairs(
                &entry,
                self.own("attention.head_count_kv")?.or(self.own("attention.head_count")?),
            )?,
            // The file has the 1 added in.
            ("gemma2" | "gemma3" | "qwen35" | "qwen35moe", part)
                if part.ends_with("norm") && part != "ssm_norm" =>
            {
                entry.mapped(|weight| weight - 1.0)
            }
            (_, part)
                if name.role == "weight" && (part.ends_with("_exps") || part == "ffn_gate_inp_shexp") =>
            {
                entry.flattened()
            }
            _ => entry,
        };
        Ok(entry.named(theirs))
    }
}

/// The projections that a fused one holds, each with the name that GGUF has for it. Any other tensor is its only part.
fn unfused<'a>(entry: &Entry, name: Name<'a>, sizes: Option<&Architecture>) -> Result<Vec<(&'a str, Entry)>> {
    let whole = || Ok(vec![(name.part, entry.clone())]);
    if name.part == "ffn_gate_up_exps" {
        let Some([gate, up]) = gate_and_up(entry, false) else { return whole() };
        return Ok(vec![("ffn_gate_exps", gate), ("ffn_up_exps", up)]);
    }
    let Some((sizes, layer)) = sizes.and_then(|sizes| Some((sizes, sizes.layers.get(name.layer?)?))) else {
        return whole();
    };
    let parts = match (name.part, layer.delta) {
        ("attn_qkv", None) => {
            let head_dim = sizes.head_dim_of(layer);
            let queries = sizes.heads * head_dim * if sizes.attention_gate { 2 } else { 1 };
            let keys = sizes.kv_heads_of(layer) * head_dim;
            vec![("attn_q", queries), ("attn_k", keys), ("attn_v", keys)]
        }
        ("attn_qkv_gate", Some(delta)) => {
            let values = delta.value_heads * delta.value_dim;
            vec![("attn_qkv", 2 * delta.key_heads * delta.key_dim + values), ("attn_gate", values)]
        }
        ("ssm_beta_alpha", Some(delta)) => {
            vec![("ssm_beta", delta.value_heads), ("ssm_alpha", delta.value_heads)]
        }
        _ => return whole(),
    };
    let rows: usize = parts.iter().map(|(_, rows)| rows).sum();
    if entry.sizes().first() != Some(&rows) {
        return Err(entry.error(format_args!("must have {rows} rows, for the projections that it holds")));
    }
    let (mut start, mut entries) = (0, Vec::new());
    for (part, rows) in parts {
        entries.push((part, entry.selected(rows, move |row| start + row)));
        start += rows;
    }
    Ok(entries)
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

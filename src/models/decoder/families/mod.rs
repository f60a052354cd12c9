//! What the config of each `model_type` means. Absent fields have the defaults that transformers gives them.

mod gemma;
mod gemma4;
mod gpt_oss;
mod mixtral;
mod qwen3_5;

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Architecture, CausalLm, Experts, rope};
use crate::Precision;
use crate::error::Result;
use crate::io::Config;
use crate::models::fields::Fields;
use crate::models::settings::decoders as keys;
use crate::models::transformer::dropout_rate;
use crate::models::{ModelFiles, limits};

type Family = Arc<dyn Fn(&Config) -> Result<Architecture> + Send + Sync>;

pub(in crate::models) const SLIDING: &str = "sliding_attention";
pub(in crate::models) const FULL: &str = "full_attention";
pub(in crate::models) const LINEAR: &str = "linear_attention";

/// The families of decoders, by the `model_type` of their configs.
///
/// ```
/// # use shapewise::{models::decoder::*, network::Config};
/// let families = Families::new().with("scaled_llama", |config| {
///     let mut architecture = Architecture::from_config(config)?;
///     architecture.embedding_scale = Some(config.get("embedding_multiplier")?.parse()?);
///     Ok(architecture)
/// });
/// # let config = Config::from_json(r#"{"model_type": "scaled_llama", "embedding_multiplier": 12, "vocab_size": 8,
/// #     "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 8}"#)?;
/// assert_eq!(families.architecture(&config)?.embedding_scale, Some(12.0));
/// # Ok::<(), shapewise::Error>(())
/// ```
#[derive(Clone)]
pub struct Families(BTreeMap<String, Family>);

crate::opaque::debug_as_name!([] Families);

impl Default for Families {
    fn default() -> Self {
        Self::new()
    }
}

impl Families {
    /// Those that come with the library.
    pub fn new() -> Self {
        Self(BTreeMap::new())
            .with("gemma2", gemma::gemma2)
            .with("gemma3_text", gemma::gemma3)
            .with_nested("gemma4", gemma4::architecture)
            .with_nested("gemma4_unified", gemma4::unified)
            .with("gpt_oss", gpt_oss::architecture)
            .with("llama", llama)
            .with("mistral", mistral)
            .with("mixtral", mixtral::architecture)
            .with("phi3", phi3)
            .with("qwen2", qwen2)
            .with("qwen3", qwen3)
            .with_nested("qwen3_5", qwen3_5::dense)
            .with_nested("qwen3_5_moe", qwen3_5::with_experts)
            .with("qwen3_moe", qwen3_moe)
            .with("smollm3", smollm3)
    }

    /// With one more, or with another meaning for a `model_type`.
    #[must_use]
    pub fn with(
        mut self,
        model_type: &str,
        family: impl Fn(&Config) -> Result<Architecture> + Send + Sync + 'static,
    ) -> Self {
        self.0.insert(model_type.to_owned(), Arc::new(family));
        self
    }

    /// For a model that also sees or hears: its text model alone, whose `model_type` ends in `_text`, and as its `text_config`.
    fn with_nested(self, model_type: &str, family: fn(&Config) -> Result<Architecture>) -> Self {
        let text_type = format!("{model_type}_text");
        self.with(&text_type, family).with(model_type, move |config| {
            let text = config.get("text_config")?.set("model_type", &text_type);
            text.kind("model_type", &[&text_type])?;
            let mut architecture = family(&text)?;
            // Either may say so. A head that differs from the embedding is untied when it is loaded.
            architecture.tied_head |= config.or("tie_word_embeddings", false)?;
            Ok(architecture)
        })
    }

    pub(in crate::models) fn kinds(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }

    /// That of a `config.json`.
    ///
    /// # Errors
    /// If its family is unknown, or it has an option that is not implemented or a number out of range.
    pub fn architecture(&self, config: &Config) -> Result<Architecture> {
        let architecture = self.0[&config.kind("model_type", &self.kinds())?](config)?;
        architecture.check().map_err(|error| config.error(error))?;
        Ok(architecture)
    }

    /// The model in `files`, in evaluation mode.
    ///
    /// # Errors
    /// As for [`architecture`](Self::architecture), or if the weights cannot be read or do not fit.
    pub fn load(&self, files: &ModelFiles, precision: Precision) -> Result<CausalLm> {
        CausalLm::load_as(&self.architecture(files.config())?, files, precision)
    }
}

/// Only Phi-3 turns a part of each head; transformers fails on any other that is asked to, or turns all of it.
fn refuse_partial_rope(tables: &[&Config]) -> Result<()> {
    tables.iter().try_for_each(|table| table.only("partial_rotary_factor", &[1.into()]))
}

fn turning_whole_heads(config: &Config) -> Result<Architecture> {
    refuse_partial_rope(&[config, &rope::parameters(config)?])?;
    Architecture::from_config(config)
}

fn window(config: &Config) -> Result<Option<usize>> {
    config.optional_number("sliding_window", 1..=usize::MAX)
}

/// Whether each layer is of the first of two `kinds`, by `layer_types` or else as `implied`.
fn layers_of_kind(
    config: &Config,
    layers: usize,
    [kind, other]: [&str; 2],
    implied: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let implied = (0..layers).map(|at| if implied(at) { kind } else { other }.to_owned()).collect();
    let is_valid =
        |kinds: &Vec<String>| kinds.len() == layers && kinds.iter().all(|it| it == kind || it == other);
    let expected = format!("`{other}` or `{kind}` for each layer");
    let kinds = config.checked("layer_types", Some(implied), &expected, is_valid)?;
    Ok(kinds.iter().map(|it| it == kind).collect())
}

/// Experts whose chosen probabilities sum to 1, from the fields for their number, the number chosen, and their size.
fn experts(config: &Config, [count, chosen, size]: [&str; 3]) -> Result<Experts> {
    let count = config.number(count, None, 1..=limits::EXPERTS)?;
    Ok(Experts {
        count,
        chosen: config.number(chosen, None, 1..=count)?,
        intermediate_size: config.number(size, None, 1..=limits::INTERMEDIATE_SIZE)?,
        normalized: true,
        ..Experts::default()
    })
}

/// Gives `window` to the layers that `layer_types` names, or without that to those for which `slides` holds.
/// Returns which they are.
fn set_windows(
    architecture: &mut Architecture,
    config: &Config,
    window: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let sliding = layers_of_kind(config, architecture.layers.len(), [SLIDING, FULL], slides)?;
    for (layer, &slides) in architecture.layers.iter_mut().zip(&sliding) {
        layer.window = window.filter(|&window| slides && window < architecture.context);
    }
    Ok(sliding)
}

fn with_one_window(mut architecture: Architecture, window: Option<usize>) -> Architecture {
    let window = window.filter(|&window| window < architecture.context);
    for layer in &mut architecture.layers {
        layer.window = window;
    }
    architecture
}

/// For the families whose window is off unless a switch says otherwise.
fn chosen_window(config: &Config) -> Result<Option<usize>> {
    if config.or("use_sliding_window", false)? { window(config) } else { Ok(None) }
}

fn llama(config: &Config) -> Result<Architecture> {
    let architecture = turning_whole_heads(&keys::LLAMA.apply(config)?)?;
    // transformers would apply it when it generates, and not in a forward pass.
    if config.optional::<usize>("sliding_window")?.is_some_and(|window| window < architecture.context) {
        return Err(config.not_implemented("sliding_window"));
    }
    Ok(architecture)
}

fn mistral(config: &Config) -> Result<Architecture> {
    let config = &keys::MISTRAL.apply(config)?;
    let mut architecture = turning_whole_heads(config)?;
    set_windows(&mut architecture, config, window(config)?, |_| true)?;
    Ok(architecture)
}

fn qwen(config: &Config) -> Result<Architecture> {
    let config = &keys::QWEN.apply(config)?;
    let mut architecture = turning_whole_heads(config)?;
    let first = config.or("max_window_layers", 28)?;
    set_windows(&mut architecture, config, chosen_window(config)?, |layer| layer >= first)?;
    Ok(architecture)
}

fn qwen2(config: &Config) -> Result<Architecture> {
    Ok(Architecture { qkv_bias: true, out_bias: false, ..qwen(config)? })
}

fn qwen3(config: &Config) -> Result<Architecture> {
    Ok(Architecture { head_norms: true, ..qwen(&keys::QWEN3.apply(config)?)? })
}

fn qwen3_moe(config: &Config) -> Result<Architecture> {
    let config = &keys::QWEN3_MOE.apply(config)?;
    let mut architecture = with_one_window(turning_whole_heads(config)?, chosen_window(config)?);
    let experts = experts(config, ["num_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
    let experts = Experts { normalized: config.or("norm_topk_prob", false)?, ..experts };
    let step = config.number("decoder_sparse_step", Some(1), 1..=usize::MAX)?;
    let dense: Vec<usize> = config.or("mlp_only_layers", Vec::new())?;
    for (at, layer) in architecture.layers.iter_mut().enumerate() {
        if (at + 1).is_multiple_of(step) && !dense.contains(&at) {
            layer.experts = Some(experts);
        }
    }
    Ok(Architecture { head_norms: true, ..architecture })
}

fn smollm3(config: &Config) -> Result<Architecture> {
    let config = &keys::SMOLLM3.apply(config)?;
    let mut architecture = turning_whole_heads(config)?;
    let layers = architecture.layers.len();
    let interval = config.number("no_rope_layer_interval", Some(4), 1..=usize::MAX)?;
    let implied = (1..=layers).map(|number| u8::from(!number.is_multiple_of(interval))).collect();
    // In spite of its name, a 1 there gives a layer its rope.
    let turns: Vec<u8> =
        config.checked("no_rope_layers", Some(implied), "a 0 or a 1 for each layer", |turns: &Vec<u8>| {
            turns.len() >= layers
        })?;
    for (layer, &has_rope) in architecture.layers.iter_mut().zip(&turns) {
        if has_rope == 0 {
            layer.rope = None;
        }
    }
    let is_chosen = config.or("use_sliding_window", false)?;
    set_windows(&mut architecture, config, window(config)?, |layer| is_chosen && turns[layer] == 0)?;
    Ok(architecture)
}

fn phi3(config: &Config) -> Result<Architecture> {
    let config = &keys::PHI3.apply(config)?;
    let mut rope = rope::parameters(config)?;
    // Its early configs have another name for LongRoPE.
    if rope.or("rope_type", rope.or("type", String::new())?)? == "yarn" {
        rope = rope.set("rope_type", "longrope");
    }
    // transformers does not apply its `embd_pdrop`.
    let residual_dropout = dropout_rate(config, "resid_pdrop", 0.0)?;
    let architecture =
        Architecture { fused_projections: true, residual_dropout, ..Architecture::read(config, &rope)? };
    Ok(with_one_window(architecture, window(config)?))
}

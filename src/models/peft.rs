//! [`Lora`] adapters in the folders of Python's PEFT: `adapter_config.json` and `adapter_model.safetensors`.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::fields::Fields;
use super::place::Place;
use super::save::write_json;
use super::{ModelFiles, gpt2};
use crate::Module;
use crate::error::Result;
use crate::io::{NamedTensors, TensorFile};
use crate::module::Adapter;
use crate::network::Config;
use crate::nn::Lora;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";

/// The path that one of our layers has in transformers.
fn their_path(base: &ModelFiles, path: &str) -> String {
    if base.is_of("gpt2") {
        gpt2::their_name(&format!("{path}.")).trim_end_matches('.').to_owned()
    } else {
        path.to_owned()
    }
}

/// Saves the adapters of a model that was loaded from `base`, for `PeftModel.from_pretrained`.
///
/// # Errors
/// If the model has none, or a file cannot be written.
pub fn save<M: Module + ?Sized>(folder: impl AsRef<Path>, model: &M, base: &ModelFiles) -> Result<()> {
    let folder = folder.as_ref();
    let mut tensors = NamedTensors::new().with_metadata("format", "pt");
    let mut layers = Vec::new();
    for (path, adapter) in Lora::adapters_to_save(model, folder)? {
        let path = their_path(base, &path);
        for (name, matrix) in Adapter::NAMES.iter().zip([&adapter.down, &adapter.up]) {
            tensors.push(format!("{PREFIX}{path}.{name}"), matrix.slot().node());
        }
        let rank = adapter.down.slot().shape()[0];
        layers.push((path, rank, adapter.scale * rank as f64));
    }
    let (_, rank, alpha) = layers[0];
    let ranks: BTreeMap<_, _> =
        layers.iter().filter(|layer| layer.1 != rank).map(|layer| (&layer.0, layer.1)).collect();
    let alphas: BTreeMap<_, _> =
        layers.iter().filter(|layer| layer.2 != alpha).map(|layer| (&layer.0, layer.2)).collect();
    let config = json!({
        "peft_type": "LORA",
        "task_type": base.config().get("architectures").is_ok_and(|classes| is_causal(&classes)).then_some("CAUSAL_LM"),
        "base_model_name_or_path": base.name().to_string_lossy(),
        "target_modules": layers.iter().map(|layer| &layer.0).collect::<Vec<_>>(),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "fan_in_fan_out": base.is_of("gpt2"),
    });
    tensors.save_safetensors(folder.join(WEIGHTS))?;
    write_json(&folder.join(CONFIG), &config)
}

fn is_causal(classes: &Config) -> bool {
    let is_causal = |class: &String| class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel");
    classes.parse::<Vec<String>>().is_ok_and(|classes| classes.iter().any(is_causal))
}

/// Freezes a model that was loaded from `base`, and adds the adapters in a folder, or under a name on the hub.
///
/// # Errors
/// If they are not plain LoRA, do not fit the model, or the model has adapters already. Then nothing has changed.
pub fn load<M: Module + ?Sized>(
    name_or_folder: impl AsRef<Path>,
    model: &mut M,
    base: &ModelFiles,
) -> Result<()> {
    let place = Place::open(name_or_folder.as_ref(), CONFIG, false)?;
    let config = Config::open(place.path(CONFIG)?)?;
    refuse_variants(&config)?;
    let usual_alpha = config.number("lora_alpha", Some(8.0), 0.0..=1e30)?;
    let alphas: BTreeMap<String, f64> = config.or("alpha_pattern", BTreeMap::new())?;
    if let Some(pattern) =
        alphas.keys().find(|pattern| plain(pattern).contains(|c| "*+?|()[]{}\\$".contains(c)))
    {
        return Err(
            config.error(format_args!("the expression `{pattern}` in `alpha_pattern` is not implemented"))
        );
    }
    let is_stabilized = config.or("use_rslora", false)?;

    let as_ours = |name: &str| {
        let name = name.strip_prefix(PREFIX).unwrap_or(name);
        Some(if base.is_of("gpt2") { gpt2::our_name(name) } else { name.to_owned() })
    };
    let file = TensorFile::open(place.path(WEIGHTS)?)?.renamed(as_ours)?;
    let mut scales = BTreeMap::new();
    for entry in file.entries() {
        let Some(path) = entry.name().strip_suffix(Adapter::NAMES[0]).and_then(|path| path.strip_suffix('.'))
        else {
            continue;
        };
        let theirs = their_path(base, path);
        let mut own = alphas.iter().filter(|(pattern, _)| matches(pattern, &theirs)).map(|(_, &alpha)| alpha);
        let alpha = own.next().unwrap_or(usual_alpha);
        if own.any(|other| other != alpha) {
            return Err(config.error(format_args!("`alpha_pattern` has several values for `{theirs}`")));
        }
        let rank = entry.sizes().first().map_or(1.0, |&rank| rank.max(1) as f64);
        scales.insert(path.to_owned(), alpha / if is_stabilized { rank.sqrt() } else { rank });
    }
    Lora::load_scaled(&file, &scales, model)
}

/// Those that compute something else, or that change the base model too.
fn refuse_variants(config: &Config) -> Result<()> {
    config.only("peft_type", &["LORA".into()])?;
    config.only("bias", &["none".into()])?;
    let harmless: [Value; 5] =
        [true.into(), false.into(), "gaussian".into(), "eva".into(), "orthogonal".into()];
    config.only("init_lora_weights", &harmless)?;
    for switch in ["use_dora", "use_qalora", "use_bdlora", "lora_bias"] {
        config.only(switch, &[false.into()])?;
    }
    let lists = [
        "modules_to_save",
        "layer_replication",
        "target_parameters",
        "trainable_token_indices",
        "alora_invocation_tokens",
    ];
    lists.into_iter().try_for_each(|list| config.only(list, &[json!([])]))
}

fn plain(pattern: &str) -> String {
    pattern.trim_start_matches('^').replace("\\.", ".")
}

/// A pattern is a layer's whole path, or without a `^` its end.
fn matches(pattern: &str, path: &str) -> bool {
    path.strip_suffix(&plain(pattern))
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.') && !pattern.starts_with('^'))
}

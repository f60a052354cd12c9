//! Says in PEFT's terms how a model differs from its base.
//!
//! A changed layer becomes one of the `modules_to_save`, which PEFT replaces whole and gives no adapter. Anything else that
//! has changed is written under its name in PEFT's model, into which PEFT loads whatever fits.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::names::{self, PREFIX};
use crate::io::NamedTensors;
use crate::models::ModelFiles;
use crate::models::decoder::layout::experts;
use crate::models::save::class_of;
use crate::module::Adapter;
use crate::nn::lora::{AdapterSettings, Layer, Part};
use crate::prelude::*;

/// How the name of a class in transformers ends, and PEFT's name for its task.
const TASKS: [[&str; 2]; 5] = [
    ["ForCausalLM", "CAUSAL_LM"],
    ["LMHeadModel", "CAUSAL_LM"],
    ["T5ForConditionalGeneration", "SEQ_2_SEQ_LM"],
    ["ForSequenceClassification", "SEQ_CLS"],
    ["ForTokenClassification", "TOKEN_CLS"],
];
/// For the tasks that end in `_CLS`, PEFT takes these for modules to save whatever the config says.
const HEADS: [&str; 2] = ["classifier", "pre_classifier"];

const SMALLEST: AdapterSettings = AdapterSettings { rank: 1, scale: 1.0, dropout: 0.0 };

/// An adapter that is written, under the path that its layer has here.
struct Target<'a> {
    layer: &'a Layer,
    settings: AdapterSettings,
}

/// The config and the tensors. `layers` are all of the model's.
pub(super) fn contents<M: Module + ?Sized>(
    base: &ModelFiles,
    model: &M,
    layers: &[Layer],
) -> Result<(Value, NamedTensors)> {
    let parts = Part::all(model);
    let class = class_of(base, &parts).unwrap_or_default();
    let task = TASKS.iter().find(|[ending, _]| class.ends_with(ending)).map(|[_, task]| *task);
    let whole = modules_to_save(base, task, layers, &parts);
    let targets = targets(layers, &whole);
    let changed = parts.iter().filter(|part| part.is_changed).flat_map(|part| &part.paths);
    let loose: BTreeSet<&str> = changed.map(String::as_str).filter(|name| !is_within(&whole, name)).collect();

    let values = Lora::weights_merging(model, |name| is_within(&whole, name));
    let tensors = tensors(base, values, &targets, &whole, &loose)?
        .renamed(|name| Some(format!("{PREFIX}{}", names::their_name(base, name))))
        .transposed(|name| names::is_transposed(base, name))
        .with_metadata("format", "pt");

    let mut config = config(base, &targets);
    config["task_type"] = task.into();
    let has_biases = loose.iter().any(|name| split(name).1 == "bias");
    config["bias"] = if has_biases { "all" } else { "none" }.into();
    if !whole.is_empty() {
        config["modules_to_save"] = whole.iter().map(|module| names::their_layer(base, module)).collect();
    }
    Ok((config, tensors))
}

/// What PEFT needs of the model's `values`, still under our paths. `loose` has changed outside the modules to save.
fn tensors(
    base: &ModelFiles,
    values: NamedTensors,
    targets: &[Target],
    whole: &BTreeSet<&str>,
    loose: &BTreeSet<&str>,
) -> Result<NamedTensors> {
    let adapted: BTreeSet<&str> = targets.iter().map(|target| &target.layer.path[..]).collect();
    let mut tensors = values.clone().renamed(|name| {
        let (module, role) = split(name);
        if Adapter::NAMES.iter().any(|ending| name.ends_with(ending)) {
            // Those within the modules to save have been merged.
            (!is_within(whole, name)).then(|| name.to_owned())
        } else if is_within(whole, name) {
            Some(name.to_owned())
        } else if !loose.contains(name) || experts::mixture_of(name).is_some() {
            None
        } else if adapted.contains(module) {
            Some(format!("{module}.base_layer.{role}"))
        } else {
            Some(name.to_owned())
        }
    });
    for Target { layer, settings } in targets.iter().filter(|target| target.layer.adapter.is_none()) {
        for (name, sizes) in Adapter::NAMES.into_iter().zip(layer.adapter_sizes(settings.rank)) {
            tensors = tensors.with(layer.name(name), &DynTensor::<f32>::zeros_sized(Sizes::any(sizes)));
        }
    }
    // PEFT needs all of a module's state.
    for (name, ..) in values.list().filter(|(name, ..)| is_within(whole, name)) {
        if let Some(norm) = name.strip_suffix("running_mean") {
            tensors = tensors.with(format!("{norm}num_batches_tracked"), &Tensor::<(), i64>::zeros());
        }
    }
    let mixtures: BTreeSet<&str> = loose.iter().filter_map(|name| experts::mixture_of(name)).collect();
    for mixture in mixtures {
        experts::add_fused(&mut tensors, mixture, &values, base)?;
    }
    Ok(tensors)
}

/// The path of a tensor's module, and its name in that.
fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

/// The paths of the modules that hold the tensor or the module `name`.
fn parents(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[..dot])
}

fn is_within(modules: &BTreeSet<&str>, name: &str) -> bool {
    parents(name).any(|parent| modules.contains(parent))
}

/// None of them lies within another.
fn modules_to_save<'a>(
    base: &ModelFiles,
    task: Option<&str>,
    layers: &'a [Layer],
    parts: &'a [Part],
) -> BTreeSet<&'a str> {
    let changed: Vec<&Part> = parts.iter().filter(|part| part.is_changed).collect();
    let all = || parts.iter().flat_map(|part| &part.paths);
    let mut whole = BTreeSet::new();
    if task.is_some_and(|task| task.ends_with("_CLS")) {
        whole.extend(all().filter_map(|name| parents(name).next()).filter(|top| HEADS.contains(top)));
    }
    // T5 looks its tokens up through other modules than `shared`, which are tied to it, as its head may be.
    let is_t5_table = |name: &str| base.is_of("t5") && name == "shared.weight";
    let has_new_t5_table = changed.iter().any(|part| part.paths.len() == 1 && is_t5_table(&part.paths[0]));
    for layer in layers {
        let must_leave_tie = layer.is_untied || has_new_t5_table && layer.path == "lm_head";
        if must_leave_tie || layer.adapter.is_some() && !can_be_adapted(base, &layer.path) {
            whole.insert(&layer.path[..]);
        }
    }
    // That takes in the layers with adapters, whose matrices lie one step deeper.
    let containers: BTreeSet<&str> = all().flat_map(|name| parents(split(name).0)).collect();
    // A copy of a module would cut its ties.
    for name in changed.iter().filter(|part| part.paths.len() == 1).map(|part| &part.paths[0]) {
        let (module, role) = split(name);
        let is_special = is_t5_table(name) || experts::mixture_of(name).is_some();
        if role != "bias" && !module.is_empty() && !containers.contains(module) && !is_special {
            whole.insert(module);
        }
    }
    whole.iter().copied().filter(|module| !is_within(&whole, module)).collect()
}

/// transformers takes the weights of a router and of some of Mamba's layers without calling a linear layer.
fn can_be_adapted(base: &ModelFiles, path: &str) -> bool {
    let is_of_mamba = base.is_of("mamba") && (path.ends_with(".dt_proj") || path.ends_with(".out_proj"));
    !is_of_mamba && !path.ends_with(".mlp.gate") && !path.ends_with(".mlp.router")
}

/// The adapters outside the modules to save.
fn targets<'a>(layers: &'a [Layer], whole: &BTreeSet<&str>) -> Vec<Target<'a>> {
    let outside: Vec<&Layer> =
        layers.iter().filter(|layer| !is_within(whole, &layer.name("weight"))).collect();
    let mut targets: Vec<Target> =
        outside.iter().filter_map(|layer| Some(Target { layer, settings: layer.adapter? })).collect();
    // PEFT needs at least one, so it gets one that adds nothing.
    if targets.is_empty()
        && let Some(layer) = outside.first()
    {
        targets.push(Target { layer, settings: SMALLEST });
    }
    targets
}

fn config(base: &ModelFiles, targets: &[Target]) -> Value {
    let first = targets.first().map_or(SMALLEST, |first| first.settings);
    let (mut modules, mut ranks, mut alphas) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
    for Target { layer, settings } in targets {
        let path = names::their_layer(base, &layer.path);
        if settings.rank != first.rank {
            ranks.insert(path.clone(), settings.rank);
        }
        if settings.alpha() != first.alpha() {
            alphas.insert(path.clone(), settings.alpha());
        }
        modules.push(path);
    }
    json!({
        "peft_type": "LORA",
        "base_model_name_or_path": base.name().to_string_lossy(),
        "target_modules": modules,
        "r": first.rank,
        "lora_alpha": first.alpha(),
        "lora_dropout": first.dropout,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "fan_in_fan_out": base.is_of("gpt2"),
    })
}

//! Says in PEFT's terms how a model differs from its base.
//!
//! A changed layer becomes one of the `modules_to_save`, which PEFT replaces whole and gives no adapter. Anything else that
//! has changed is written under its name in PEFT's model, into which PEFT loads whatever fits.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::names::{self, PREFIX};
use crate::graph::Node;
use crate::io::NamedTensors;
use crate::ir::DType;
use crate::models::ModelFiles;
use crate::models::save::class_of;
use crate::module::{Adapter, Held, weights};
use crate::nn::lora::Layer;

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

/// An adapter as it is written, under the path that its layer has here.
struct Target<'a> {
    path: &'a str,
    down: Node,
    up: Node,
    scale: f64,
}

impl Target<'_> {
    fn rank(&self) -> usize {
        self.down.shape()[0]
    }

    fn alpha(&self) -> f64 {
        self.scale * self.rank() as f64
    }
}

/// The config and the tensors. `parts` are all of the model's, and `changed` those that differ from the base.
pub(super) fn contents(
    base: &ModelFiles,
    layers: &[Layer],
    parts: &[Held],
    changed: &[Held],
) -> (Value, NamedTensors) {
    let class = class_of(base, parts).unwrap_or_default();
    let task = TASKS.iter().find(|[ending, _]| class.ends_with(ending)).map(|[_, task]| *task);
    let whole = modules_to_save(base, task, layers, parts, changed);
    let targets = targets(layers, &whole);

    let mut tensors = NamedTensors::new().with_metadata("format", "pt");
    let mut push = |name: &str, node: Node| {
        let name = names::their_name(base, name);
        let node = if names::is_transposed(base, &name) { node.t() } else { node };
        tensors.push(format!("{PREFIX}{name}"), node);
    };
    for target in &targets {
        for (name, matrix) in Adapter::NAMES.iter().zip([&target.down, &target.up]) {
            push(&format!("{}.{name}", target.path), matrix.clone());
        }
    }
    let values = values(layers, parts, &whole);
    for (name, node) in values.iter().filter(|(name, _)| is_within(&whole, name)) {
        push(name, node.clone());
        // PEFT needs all of a module's state.
        if let Some(norm) = name.strip_suffix("running_mean") {
            push(&format!("{norm}num_batches_tracked"), Node::constant(0.0, &[], DType::I64));
        }
    }
    let mut has_biases = false;
    let mut mixtures = BTreeSet::new();
    for name in changed.iter().flat_map(|part| &part.paths).filter(|name| !is_within(&whole, name)) {
        let (module, role) = split(name);
        has_biases |= role == "bias";
        if let Some(mixture) = names::mixture_of(name) {
            mixtures.insert(mixture);
        } else if targets.iter().any(|target| target.path == module) {
            push(&format!("{module}.base_layer.{role}"), values[&name[..]].clone());
        } else {
            push(name, values[&name[..]].clone());
        }
    }
    for (name, node) in mixtures.into_iter().filter_map(|path| names::their_experts(path, &values)).flatten()
    {
        push(&name, node);
    }

    let mut config = config(base, &targets);
    config["task_type"] = task.into();
    config["bias"] = if has_biases { "all" } else { "none" }.into();
    if !whole.is_empty() {
        config["modules_to_save"] = whole.iter().map(|module| names::their_layer(base, module)).collect();
    }
    (config, tensors)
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
    parts: &'a [Held],
    changed: &'a [Held],
) -> BTreeSet<&'a str> {
    let all = || parts.iter().flat_map(|part| &part.paths);
    let mut whole = BTreeSet::new();
    if task.is_some_and(|task| task.ends_with("_CLS")) {
        whole.extend(all().filter_map(|name| parents(name).next()).filter(|top| HEADS.contains(top)));
    }
    // T5 looks its tokens up through other modules than `shared`, which are tied to it, as its head may be.
    let is_t5_table = |name: &str| base.is_of("t5") && name == "shared.weight";
    let has_new_t5_table = changed.iter().any(|part| part.paths.len() == 1 && is_t5_table(&part.paths[0]));
    for layer in layers {
        let must_leave_tie = layer.weight.is_untied() || has_new_t5_table && layer.path == "lm_head";
        if must_leave_tie || layer.adapter.is_some() && !can_be_adapted(base, &layer.path) {
            whole.insert(&layer.path[..]);
        }
    }
    // That takes in the layers with adapters, whose matrices lie one step deeper.
    let containers: BTreeSet<&str> = all().flat_map(|name| parents(split(name).0)).collect();
    // A copy of a module would cut its ties.
    for name in changed.iter().filter(|part| part.paths.len() == 1).map(|part| &part.paths[0]) {
        let (module, role) = split(name);
        let is_special = is_t5_table(name) || names::mixture_of(name).is_some();
        if role != "bias" && !module.is_empty() && !containers.contains(module) && !is_special {
            whole.insert(module);
        }
    }
    whole.iter().copied().filter(|module| !is_within(&whole, module)).collect()
}

/// transformers takes the weights of a router and of some of Mamba's layers without calling a linear layer.
fn can_be_adapted(base: &ModelFiles, path: &str) -> bool {
    let is_of_mamba = base.is_of("mamba") && (path.ends_with(".dt_proj") || path.ends_with(".out_proj"));
    !is_of_mamba && !path.ends_with(".mlp.gate")
}

/// The adapters outside the modules to save.
fn targets<'a>(layers: &'a [Layer], whole: &BTreeSet<&str>) -> Vec<Target<'a>> {
    let mut outside = layers.iter().filter(|layer| !is_within(whole, &layer.name("weight")));
    let target = |layer: &'a Layer| {
        let Adapter { down, up, scale } = layer.adapter.as_ref()?;
        Some(Target { path: &layer.path, down: down.slot().node(), up: up.slot().node(), scale: *scale })
    };
    let mut targets: Vec<Target> = outside.clone().filter_map(target).collect();
    // PEFT needs at least one, so it gets one that adds nothing.
    if targets.is_empty()
        && let Some(Layer { path, weight, .. }) = outside.next()
    {
        let zeros = |shape: [usize; 2]| Node::constant(0.0, &shape, DType::F32);
        let shape = weight.shape();
        targets.push(Target { path, down: zeros([1, shape[1]]), up: zeros([shape[0], 1]), scale: 1.0 });
    }
    targets
}

/// All of the model's tensors but its adapters'. Those adapters that lie within the modules to save are merged.
fn values<'a>(layers: &[Layer], parts: &'a [Held], whole: &BTreeSet<&str>) -> BTreeMap<&'a str, Node> {
    let mut values = BTreeMap::new();
    for Held { paths, slot, .. } in parts {
        let node = weights::without_blocks(slot.weights());
        values.extend(paths.iter().map(|path| (&path[..], node.clone())));
    }
    values.retain(|name, _| !Adapter::NAMES.iter().any(|ending| name.ends_with(ending)));
    for layer in layers.iter().filter(|layer| layer.adapter.is_some()) {
        let name = layer.name("weight");
        if let Some(node) = values.get_mut(&name[..]).filter(|_| is_within(whole, &name)) {
            *node = layer.merged();
        }
    }
    values
}

fn config(base: &ModelFiles, targets: &[Target]) -> Value {
    let (rank, alpha) = targets.first().map_or((1, 1.0), |first| (first.rank(), first.alpha()));
    let (mut modules, mut ranks, mut alphas) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
    for target in targets {
        let path = names::their_layer(base, target.path);
        if target.rank() != rank {
            ranks.insert(path.clone(), target.rank());
        }
        if target.alpha() != alpha {
            alphas.insert(path.clone(), target.alpha());
        }
        modules.push(path);
    }
    json!({
        "peft_type": "LORA",
        "base_model_name_or_path": base.name().to_string_lossy(),
        "target_modules": modules,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "fan_in_fan_out": base.is_of("gpt2"),
    })
}

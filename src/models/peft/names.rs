//! PEFT names a tensor after its place in a running model of transformers, which is not always that in the model's files.

use crate::DynTensor;
use crate::error::Result;
use crate::io::{Entry, NamedTensors, TensorFile};
use crate::models::decoder::layout::unfused;
use crate::models::{ModelFiles, gpt2};
use crate::shape::Any;

pub(super) const PREFIX: &str = "base_model.model.";

/// Parts of a ViT's paths in the files and here, and what transformers 5 turns them into, in this order.
const VIT: [[&str; 2]; 7] = [
    ["vit.encoder.layer.", "vit.layers."],
    [".attention.attention.query.", ".attention.q_proj."],
    [".attention.attention.key.", ".attention.k_proj."],
    [".attention.attention.value.", ".attention.v_proj."],
    [".attention.output.dense.", ".attention.o_proj."],
    [".intermediate.dense.", ".mlp.fc1."],
    [".output.dense.", ".mlp.fc2."],
];

/// How the names of our stacks of experts end.
const EXPERTS: [&str; 3] =
    [".experts.gate_proj.weight", ".experts.up_proj.weight", ".experts.down_proj.weight"];
/// transformers has `[experts, 2 * hidden, width]` for the first two, and `[experts, width, hidden]` for the third.
const GATE_UP: &str = ".experts.gate_up_proj";
const DOWN: &str = ".experts.down_proj";

pub(super) fn unprefixed(name: &str) -> &str {
    name.strip_prefix(PREFIX).unwrap_or(name)
}

pub(super) fn their_name(base: &ModelFiles, name: &str) -> String {
    if base.is_of("gpt2") {
        gpt2::their_name(name)
    } else if base.is_of("vit") {
        let mut name = name.to_owned();
        for [ours, theirs] in VIT {
            name = name.replacen(ours, theirs, 1);
        }
        name
    } else {
        name.to_owned()
    }
}

fn our_name(base: &ModelFiles, name: &str) -> String {
    if base.is_of("gpt2") {
        gpt2::our_name(name)
    } else if base.is_of("vit") {
        let mut name = name.to_owned();
        for [ours, theirs] in VIT {
            name = name.replacen(theirs, ours, 1);
        }
        name
    } else {
        name.to_owned()
    }
}

pub(super) fn their_layer(base: &ModelFiles, path: &str) -> String {
    their_name(base, &format!("{path}.")).trim_end_matches('.').to_owned()
}

pub(super) fn our_layer(base: &ModelFiles, path: &str) -> String {
    our_name(base, &format!("{path}.")).trim_end_matches('.').to_owned()
}

/// An adapter's matrices have one layout, whichever its layer has.
pub(super) fn is_transposed(base: &ModelFiles, their_name: &str) -> bool {
    base.is_of("gpt2") && gpt2::is_transposed(their_name) && !their_name.contains(".lora_")
}

/// The path of the layer, if `name` is one of its stacks of experts.
pub(super) fn mixture_of(name: &str) -> Option<&str> {
    EXPERTS.iter().find_map(|ending| name.strip_suffix(ending))
}

/// The experts of the layer at `path`, as transformers holds them. `tensors` are all of the model's.
pub(super) fn their_experts(path: &str, tensors: &NamedTensors) -> Result<[(String, DynTensor); 2]> {
    let [gate, up, down] = EXPERTS.map(|ending| tensors.get::<Any, f32>(&format!("{path}{ending}")));
    let (gate, up, down) = (gate?, up?, down?);
    let (width, hidden) = (gate.size::<-1>().get(), down.size::<-1>().get());
    let experts = gate.size::<0>().get() / hidden.max(1);
    let by_expert = [experts, hidden, width];
    let gate_up = DynTensor::try_cat(&[&gate.try_reshape(&by_expert)?, &up.try_reshape(&by_expert)?], 1)?;
    Ok([
        (format!("{path}{GATE_UP}"), gate_up),
        (format!("{path}{DOWN}"), down.try_reshape(&[experts, width, hidden])?),
    ])
}

/// PEFT's tensors under our paths and in our layouts.
pub(super) fn as_ours(base: &ModelFiles, file: &TensorFile) -> Result<TensorFile> {
    let rename = |name: &str| {
        let name = unprefixed(name);
        // PEFT repeats the biases of its modules to save, and an encoder without a head has no use for a pooler.
        let is_unused = name.contains(".original_module.")
            || name.contains(".modules_to_save.")
            || name.starts_with("pooler.");
        (!is_unused).then(|| our_name(base, &name.replacen(".base_layer.", ".", 1)))
    };
    let file = file.transposed(|name| is_transposed(base, name)).renamed(rename)?;
    let ours = |entry: &Entry| unfused(entry).unwrap_or_else(|| vec![entry.clone()]);
    file.with_entries(file.entries().iter().flat_map(ours).collect())
}

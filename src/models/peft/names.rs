//! PEFT names a tensor after its place in a running model of transformers, which is not always that in the model's files.

use crate::error::Result;
use crate::io::TensorFile;
use crate::models::decoder::layout::{experts, nested, unnested};
use crate::models::{ModelFiles, gpt2};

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
    } else if base.is_of("gemma4") || base.is_of("gemma4_unified") {
        // `AutoModelForCausalLM` gives the whole of these, and of Qwen3.5 only the text model.
        nested(name)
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
        unnested(name)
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
    experts::stacked(&file, base)
}

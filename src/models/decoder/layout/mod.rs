//! Where the files of a decoder differ from its parameters: in how they hold experts, and in what else they hold.

pub(in crate::models) mod experts;

use super::{Architecture, KeySource};
use crate::error::Result;
use crate::io::{Entry, NamedTensors, TensorFile};
use crate::models::ModelFiles;
use crate::models::tied::with_prefix;

/// Where the text model lies within one that also sees or hears. transformers 5 writes the first.
const TEXT_MODEL: [&str; 2] = ["model.language_model.", "language_model."];

/// The parts of Mixtral's names in its files, and here.
const MIXTRAL: [[&str; 2]; 4] = [
    [".block_sparse_moe.", ".mlp."],
    [".w1.", ".gate_proj."],
    [".w3.", ".up_proj."],
    [".w2.", ".down_proj."],
];

/// What a model that also sees or hears calls this part of its text model.
pub(in crate::models) fn nested(name: &str) -> String {
    name.strip_prefix("model.").map_or_else(|| name.to_owned(), |rest| format!("{}{rest}", TEXT_MODEL[0]))
}

/// The inverse of [`nested`].
pub(in crate::models) fn unnested(name: &str) -> String {
    name.strip_prefix(TEXT_MODEL[0]).map_or_else(|| name.to_owned(), |rest| format!("model.{rest}"))
}

fn within_text_model(name: &str) -> Option<&str> {
    TEXT_MODEL.iter().find_map(|prefix| name.strip_prefix(prefix))
}

/// The tensors of the decoder, and those of the encoders of images and sounds and of the layers that guess further tokens.
fn decoder_and_rest(file: &TensorFile) -> (Vec<&Entry>, Vec<&Entry>) {
    let is_nested = file.entries().iter().any(|entry| within_text_model(entry.name()).is_some());
    file.entries().iter().partition(|entry| match entry.name() {
        name if is_nested => within_text_model(name).is_some() || name.starts_with("lm_head."),
        name => !name.starts_with("mtp."),
    })
}

/// Older files hold the rotary frequencies, which follow from the config. Gemma 4's hold weights for keys that are never computed.
fn is_unused(name: &str, architecture: &Architecture) -> bool {
    let ["model", "layers", layer, "self_attn", "k_proj" | "v_proj" | "k_norm", _] =
        name.split('.').collect::<Vec<_>>()[..]
    else {
        return name.ends_with(".inv_freq");
    };
    let layer = layer.parse().ok().and_then(|layer: usize| architecture.layers.get(layer));
    layer.is_some_and(|layer| matches!(layer.keys, KeySource::Layer(_)))
}

pub(super) fn as_ours(
    file: &TensorFile,
    files: &ModelFiles,
    architecture: &Architecture,
) -> Result<TensorFile> {
    let our_name = |name: &str| {
        let mut name = within_text_model(name).unwrap_or(name).to_owned();
        if name.contains(MIXTRAL[0][0]) {
            for [theirs, ours] in MIXTRAL {
                name = name.replacen(theirs, ours, 1);
            }
        }
        name
    };
    let (decoder, _) = decoder_and_rest(file);
    let file =
        file.with_entries(decoder.into_iter().map(|it| it.clone().named(our_name(it.name()))).collect())?;
    let parts = ["embed_tokens.", "embed_tokens_per_layer.", "per_layer_", "layers.", "norm."];
    let file = with_prefix(&file, "model.", &parts)?;
    let file = file.renamed(|name| (!is_unused(name, architecture)).then(|| name.to_owned()))?;
    experts::stacked(&file, files)
}

/// A model's tensors as `files` would hold them, with those of `files` that it has passed over.
pub(in crate::models) fn as_theirs(tensors: NamedTensors, files: &ModelFiles) -> Result<NamedTensors> {
    let tensors = experts::as_theirs(tensors, files)?;
    // Any model may be saved, and only a decoder has been renamed.
    if tensors.list().all(|(name, ..)| name != "model.embed_tokens.weight") {
        return Ok(tensors);
    }
    let (is_nested, is_mixtral) = (files.config().get("text_config").is_ok(), files.is_of("mixtral"));
    let mut tensors = tensors.renamed(|name| {
        let mut name = name.to_owned();
        if is_mixtral {
            for [theirs, ours] in MIXTRAL {
                name = name.replacen(ours, theirs, 1);
            }
        }
        Some(if is_nested { nested(&name) } else { name })
    });
    // A model that was built from the config alone may have no file.
    let Ok(file) = files.weights() else { return Ok(tensors) };
    for entry in decoder_and_rest(&file).1 {
        if let Some(dtype) = entry.dtype()
            && tensors.list().all(|(own, ..)| own != entry.name())
        {
            // A copy, since the file may be replaced while this is saved.
            tensors.push(entry.name().to_owned(), entry.read(dtype, false)?);
        }
    }
    Ok(tensors)
}

//! [`Lora`] adapters in the folders of Python's PEFT: `adapter_config.json` and `adapter_model.safetensors`.

mod embeddings;
mod names;
mod settings;
mod writing;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use settings::Settings;

use super::ModelFiles;
use super::save::json_file;
use super::store::FileStore;
use crate::Module;
use crate::error::Result;
use crate::io::Config;
use crate::io::TensorFile;
use crate::io::folder::Folder;
use crate::module::{Adapter, Conversion};
use crate::nn::Lora;
use crate::nn::lora::{Layer, Part, Saved};

pub(super) const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

/// Saves the adapters of a model that was loaded from `base`, for `PeftModel.from_pretrained`, with all else that
/// [`Lora::save`] would. A new head and other trained layers become `modules_to_save`. PEFT has one
/// `lora_dropout` for all adapters, so it gets that of the first.
///
/// # Errors
/// If the model has none, has that of `base` only as a field, or a file cannot be written. The folder is then as it was.
pub fn save<M: Module + ?Sized>(folder: impl AsRef<Path>, model: &M, base: &ModelFiles) -> Result<()> {
    let layers = Lora::layers_to_save(model, folder.as_ref())?;
    base.refuse_wrapper(&Part::all(model), folder.as_ref())?;
    let (config, tensors) = writing::contents(base, model, &layers)?;
    let files = Folder {
        config: (CONFIG, json_file(&config)),
        weights: (WEIGHTS, tensors),
        others: Vec::new(),
        obsolete: Vec::new(),
    };
    files.save(folder.as_ref())
}

/// Freezes a model that was loaded from `base`, and adds the adapters in a folder, or under a name on the hub. The
/// `modules_to_save` and biases that come with them are loaded without rounding, and thawed. An adapter on an embedding
/// is merged into it. The others apply their `lora_dropout` while the model is in training mode.
///
/// # Errors
/// If they are not plain LoRA, do not fit the model, or the model has adapters already. Then nothing has changed.
pub fn load<M: Module + ?Sized>(
    name_or_folder: impl AsRef<Path>,
    model: &mut M,
    base: &ModelFiles,
) -> Result<()> {
    let place = FileStore::open(name_or_folder.as_ref(), CONFIG, false)?;
    let settings = Settings::read(Config::open(place.path(CONFIG)?)?)?;
    let theirs = TensorFile::open(place.path(WEIGHTS)?)?;
    let scales = scales_of(&theirs, Adapter::NAMES[0], base, &settings)?;
    let table_scales = scales_of(&theirs, embeddings::NAMES[0], base, &settings)?;

    let (file, parts) = (names::as_ours(base, &theirs)?, Part::all(model));
    let whole = modules_to_save(base, &settings, &parts, &file)?;
    let mut trainable = whole.clone();
    if settings.trains_biases {
        let names = file.entries().iter().map(|entry| entry.name().to_owned());
        trainable.extend(names.filter(|name| name.ends_with(".bias")));
    }
    // PEFT copies each of its modules to save, which cuts their ties, and a table's adapter leaves a tied head alone.
    let mut leave_tie: BTreeSet<String> =
        table_scales.keys().map(|table| format!("{table}.weight")).collect();
    if !settings.keeps_ties {
        leave_tie.extend(whole.iter().cloned());
    }
    let untied = tied_layers(model, &parts, &leave_tie);
    let file = without_base_weights(&file, &parts, &whole)?;
    let file = embeddings::merged(file, &table_scales, model, &parts)?;
    let dropouts = scales.keys().map(|layer| (layer.clone(), settings.dropout)).collect();
    Saved { file, scales, dropouts, trainable, untied, conversion: Conversion::Lossless }.load_into(model)
}

/// By our path of its layer, the scale of each adapter whose first matrix has the name `down`.
fn scales_of(
    theirs: &TensorFile,
    down: &str,
    base: &ModelFiles,
    settings: &Settings,
) -> Result<BTreeMap<String, f64>> {
    let mut scales = BTreeMap::new();
    for entry in theirs.entries() {
        let name = names::unprefixed(entry.name());
        if let Some(layer) = name.strip_suffix(down).and_then(|layer| layer.strip_suffix('.')) {
            let rank = entry.sizes().first().copied().unwrap_or(0);
            scales.insert(names::our_layer(base, layer), settings.scale(layer, rank)?);
        }
    }
    Ok(scales)
}

/// The linear layers in the ties that any of `paths` belongs to.
fn tied_layers<M: Module + ?Sized>(model: &M, parts: &[Part], paths: &BTreeSet<String>) -> BTreeSet<String> {
    let ties = parts.iter().filter(|part| part.paths.iter().any(|path| paths.contains(path)));
    let tied: BTreeSet<&String> = ties.flat_map(|part| &part.paths).collect();
    let layers =
        Layer::all(model).into_iter().filter(|layer| layer.is_shared && tied.contains(&layer.name("weight")));
    layers.map(|layer| layer.path).collect()
}

/// The paths of all that lies within `modules_to_save`, which `file` must have.
fn modules_to_save(
    base: &ModelFiles,
    settings: &Settings,
    parts: &[Part],
    file: &TensorFile,
) -> Result<BTreeSet<String>> {
    let mut whole = BTreeSet::new();
    for path in parts.iter().flat_map(|part| &part.paths) {
        // A ViT has our paths in older versions of transformers.
        if settings.saves_whole(&names::their_name(base, path))
            || base.is_of("vit") && settings.saves_whole(path)
        {
            if file.entry(path).is_none() {
                return Err(settings
                    .error("modules_to_save", format_args!("takes in `{path}`, which {WEIGHTS} lacks")));
            }
            whole.insert(path.clone());
        }
    }
    Ok(whole)
}

/// PEFT also saves the weights below an adapter on the head. Where they are the base model's, a quantized one keeps its own.
fn without_base_weights(file: &TensorFile, parts: &[Part], whole: &BTreeSet<String>) -> Result<TensorFile> {
    let mut unchanged = BTreeSet::new();
    for part in parts {
        for entry in
            part.paths.iter().filter(|path| !whole.contains(*path)).filter_map(|path| file.entry(path))
        {
            if entry.sizes().len() == 2 && part.has_base_values_of(entry)? {
                unchanged.insert(entry.name());
            }
        }
    }
    file.renamed(|name| (!unchanged.contains(name)).then(|| name.to_owned()))
}

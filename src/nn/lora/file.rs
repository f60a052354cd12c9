//! Adapters in a file, with whatever else has changed since the base model. `docs/files.md` gives the format.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::outline::is_changed;
use super::{Layer, Lora, bare_layers, check_dropout, install, is_of_an_adapter};
use crate::error::{Error, Result};
use crate::io::limits::{MAX_TENSORS, check_json};
use crate::io::{CHECKSUM, Entry, OwnFormat, TensorFile};
use crate::ir::DType;
use crate::module::weights::{self, Matching};
use crate::module::{Adapter, Conversion, Item, NamedParam, for_each, named_params};
use crate::{Module, Param, Rng, Tensor};

/// The keys of the metadata that hold the fields of [`Saved`] as JSON.
const SCALES: &str = "shapewise.scales";
const DROPOUTS: &str = "shapewise.dropouts";
const TRAINABLE: &str = "shapewise.trainable";
const UNTIED: &str = "shapewise.untied";

impl Lora {
    /// Saves the adapters as safetensors, with every other parameter and buffer that is not as in the base model: a new
    /// head, whatever else was trained, and a batch norm's statistics.
    ///
    /// The base model is what was first loaded into this one, or else what it held when it first got adapters.
    ///
    /// # Errors
    /// If the model has none, or the file cannot be written. One that was there is then as it was.
    pub fn save<M: Module + ?Sized>(path: impl AsRef<Path>, model: &M) -> Result<()> {
        let layers = Self::layers_to_save(model, path.as_ref())?;
        let (mut scales, mut dropouts) = (BTreeMap::new(), BTreeMap::new());
        for layer in &layers {
            let Some(adapter) = layer.adapter else { continue };
            scales.insert(&layer.path, adapter.scale);
            if adapter.dropout > 0.0 {
                dropouts.insert(&layer.path, adapter.dropout);
            }
        }
        let untied: Vec<_> = layers.iter().filter(|layer| layer.is_untied).map(|layer| &layer.path).collect();
        let changed: Vec<NamedParam> = named_params(model).into_iter().filter(is_changed).collect();
        let trainable = changed.iter().filter(|named| !named.is_buffer && !named.slot.is_frozen());
        let trainable: Vec<_> = trainable.map(|named| &named.paths[0]).collect();

        let mut parts = named_params(model);
        parts.retain(is_of_an_adapter);
        parts.extend_from_slice(&changed);
        let mut tensors = weights::named(&parts).with_metadata(SCALES, to_json(&scales));
        // A release that passes over this key gives the same outputs in evaluation, so the version stays.
        if !dropouts.is_empty() {
            tensors = tensors.with_metadata(DROPOUTS, to_json(&dropouts));
        }
        if !changed.is_empty() || !untied.is_empty() {
            tensors =
                tensors.with_metadata(TRAINABLE, to_json(&trainable)).with_metadata(UNTIED, to_json(&untied));
            tensors.require_version_2();
        }
        tensors.save_as(OwnFormat::ADAPTERS, path.as_ref())
    }

    /// Freezes the model, and puts in the adapters and all else that [`save`](Self::save) wrote. Nothing is rounded, and
    /// what was being trained is thawed. The adapters have their [dropout](Self::dropout) again, in the model's own mode.
    ///
    /// # Errors
    /// If the file is unreadable or damaged, does not fit the model, or the model has adapters already. Then
    /// nothing has changed.
    pub fn load<M: Module + ?Sized>(path: impl AsRef<Path>, model: &mut M) -> Result<()> {
        let file = TensorFile::open(path)?;
        file.verify()?;
        if !file.is(OwnFormat::ADAPTERS) || !file.metadata().contains_key(SCALES) {
            return Err(Error::file(file.path(), "it is no file of adapters that `Lora::save` wrote"));
        }
        let dropouts: BTreeMap<String, f64> = from_json(&file, DROPOUTS)?;
        for &rate in dropouts.values() {
            check_dropout(rate).map_err(|problem| Error::file(file.path(), problem.to_string()))?;
        }
        let saved = Saved {
            scales: from_json(&file, SCALES)?,
            dropouts,
            trainable: from_json(&file, TRAINABLE)?,
            untied: from_json(&file, UNTIED)?,
            conversion: Conversion::restoring(&file),
            file,
        };
        saved.load_into(model)
    }

    /// All linear layers, of which at least one has an adapter. The error is about the file `to`.
    pub(crate) fn layers_to_save<M: Module + ?Sized>(model: &M, to: &Path) -> Result<Vec<Layer>> {
        let layers = Layer::all(model);
        if layers.iter().all(|layer| layer.adapter.is_none()) {
            return Err(Error::file(to, "it was not written: the model has no adapters"));
        }
        Ok(layers)
    }
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every key is a string")
}

/// Empty if the file has no such key.
fn from_json<T: DeserializeOwned + Default>(file: &TensorFile, key: &str) -> Result<T> {
    let Some(json) = file.metadata().get(key) else { return Ok(T::default()) };
    let parsed = check_json(json.as_bytes(), MAX_TENSORS)
        .and_then(|()| serde_json::from_str(json).map_err(|error| error.to_string()));
    parsed.map_err(|problem| {
        Error::file(
            file.path(),
            format!("it is no file of adapters that `Lora::save` wrote: in its `{key}`: {problem}"),
        )
    })
}

/// What a file of adapters says, in the model's own paths.
pub(crate) struct Saved {
    /// The adapters' matrices, and any of the model's other parameters and buffers.
    pub file: TensorFile,
    /// That of each adapter, by the path of its layer.
    pub scales: BTreeMap<String, f64>,
    /// The rate of each adapter that has dropout.
    pub dropouts: BTreeMap<String, f64>,
    /// Those of the other parameters that are thawed.
    pub trainable: BTreeSet<String>,
    /// The layers that get weights of their own in place of tied ones.
    pub untied: BTreeSet<String>,
    pub conversion: Conversion,
}

impl Saved {
    /// Reads all before it changes anything.
    pub fn load_into<M: Module + ?Sized>(&self, model: &mut M) -> Result<()> {
        let layers = bare_layers(model)?;
        let mut parts = named_params(model);
        let mut copies = BTreeMap::new();
        for layer in layers.iter().filter(|layer| layer.is_tied && self.untied.contains(&layer.path)) {
            let (name, copy) = (layer.name("weight"), layer.weight.untied_copy());
            parts.iter_mut().for_each(|part| part.paths.retain(|path| *path != name));
            parts.push(NamedParam { paths: vec![name], slot: copy.clone(), is_buffer: false });
            copies.insert(&layer.path[..], copy);
        }
        parts.retain(|part| part.paths.iter().any(|path| self.file.entry(path).is_some()));

        let mut matching = Matching::new(&self.file);
        let adapted = layers.iter().filter(|layer| self.scales.contains_key(&layer.path));
        let found: Vec<_> = adapted.map(|layer| (layer, self.find(layer, &mut matching))).collect();
        let others = matching.weights(parts.clone());
        matching.finish(|name| name == CHECKSUM)?;
        let mut adapters = BTreeMap::new();
        // The file has no random state. A checkpoint does, for a run that is to go on bit for bit.
        let rng = &mut Rng::new(0);
        for (layer, entries) in found {
            let device = layer.weight.node().device().unwrap_or_default();
            let read = |entry: &Entry| {
                Tensor::wrap(entry.read(DType::F32, false)?).to_device(device).map(Param::new)
            };
            let matrices = [read(entries[0])?, read(entries[1])?];
            let dropout = self.dropouts.get(&layer.path).copied().unwrap_or(0.0);
            let adapter = Adapter::new(matrices, self.scales[&layer.path], dropout, rng);
            adapters.insert(layer.path.clone(), adapter);
        }
        let others = others.read(self.conversion)?;

        for_each(model, |path, item| {
            if let (Item::Linear(tied, slot), Some(copy)) = (item, copies.get(path)) {
                slot.untie(tied, copy.clone());
            }
        });
        install(model, adapters);
        others.commit();
        for part in parts.iter().filter(|part| part.paths.iter().any(|path| self.trainable.contains(path))) {
            part.slot.set_frozen(false);
        }
        Ok(())
    }

    /// The two matrices of a layer's adapter, unless `matching` will fail.
    fn find<'a>(&self, layer: &Layer, matching: &mut Matching<'a>) -> Vec<&'a Entry> {
        let names = Adapter::NAMES.map(|part| layer.name(part));
        let rank = self.file.entry(&names[0]).and_then(|down| down.sizes().first().copied()).unwrap_or(0);
        names
            .iter()
            .zip(layer.adapter_sizes(rank))
            .filter_map(|(name, shape)| matching.need(name, &shape))
            .collect()
    }
}

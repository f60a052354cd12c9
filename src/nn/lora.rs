//! Low-rank adaptation.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::Init;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::io::limits::{MAX_TENSORS, check_json};
use crate::io::{OwnFormat, TensorFile};
use crate::ir::DType;
use crate::module::weights::{self, Matching};
use crate::module::{Adapter, AdapterSlot, Held, Item, Slot, check_patterns, for_each, held, matches};
use crate::shape::{Any, Sizes};
use crate::{Module, Param, Rng, Tensor};

/// The scale of each adapter by the path of its layer, as JSON.
const SCALES: &str = "shapewise.scales";

/// LoRA: trains a small product `B A` beside the frozen weights of [`Dense`](super::Dense) layers.
///
/// It works on one layer or on any model, in any [`Precision`](crate::Precision), and changes no type.
///
/// ```
/// # use shapewise::prelude::*;
/// let rng = &mut Rng::new(0);
/// let mut model = (Linear::<64, 64>::new(rng), Relu, Linear::<64, 10>::new(rng));
/// Lora::new(4).on(["0"]).attach(&mut model, rng)?;
/// let trainable = model.parameters().into_iter().filter(|(_, param)| !param.is_frozen());
/// assert_eq!(trainable.map(|(path, _)| path).collect::<Vec<_>>(), ["0.lora_A.weight", "0.lora_B.weight"]);
/// // Train as usual, then `Lora::save(path, &model)`, or:
/// Lora::merge(&mut model)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lora {
    rank: usize,
    alpha: f64,
    patterns: Vec<String>,
}

impl Lora {
    /// Adapters of this rank, with an alpha of twice that, on every linear layer whose weights are not tied.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 2.0 * rank as f64, patterns: vec!["*".to_owned()] }
    }

    /// An adapter's output is scaled by `alpha / rank`.
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Only on the layers whose paths match, as for a [`ParamGroup`](crate::optim::ParamGroup): `["*.q_proj"]`.
    #[must_use]
    pub fn on(self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { patterns: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Freezes the model and adds the adapters. They start at 0, so its outputs are as they were.
    ///
    /// # Errors
    /// If a setting is out of range, a pattern matches no layer, or the model has adapters already.
    pub fn attach<M: Module + ?Sized>(&self, model: &mut M, rng: &mut Rng) -> Result<()> {
        Error::check_setting("the rank", self.rank as f64, self.rank > 0, "at least 1")?;
        Error::check_not_negative("alpha", self.alpha)?;
        let layers = bare_layers(model)?;
        check_patterns(&self.patterns, layers.iter().map(|(path, _)| path))?;
        let chosen =
            layers.into_iter().filter(|(path, _)| self.patterns.iter().any(|pattern| matches(pattern, path)));
        let adapter = |(path, weight): (String, Arc<Slot>)| {
            let [down, up] = shapes(&weight, self.rank);
            // A sixth of He's variance is that of PyTorch's linear layers.
            let down = Param::new(Init::HeUniform.tensor(Sizes::any(down), rng) / 6f32.sqrt());
            (
                path,
                Adapter {
                    down,
                    up: Param::new(Tensor::zeros_sized(Sizes::any(up))),
                    scale: self.alpha / self.rank as f64,
                },
            )
        };
        install(model, chosen.map(adapter).collect());
        Ok(())
    }

    /// Saves the adapters alone, as safetensors.
    ///
    /// # Errors
    /// If the model has none, or the file cannot be written. One that was there is then as it was.
    pub fn save<M: Module + ?Sized>(path: impl AsRef<Path>, model: &M) -> Result<()> {
        let adapters = Self::adapters_to_save(model, path.as_ref())?;
        let scales: BTreeMap<_, _> =
            adapters.into_iter().map(|(path, adapter)| (path, adapter.scale)).collect();
        let mut adapters = held(model);
        adapters.retain(is_of_an_adapter);
        let scales = serde_json::to_string(&scales).expect("every key is a string");
        weights::named(&adapters).with_metadata(SCALES, scales).save_as(OwnFormat::ADAPTERS, path.as_ref())
    }

    /// Freezes the model and adds the adapters that [`save`](Self::save) wrote.
    ///
    /// # Errors
    /// If the file is unreadable or damaged, does not fit the model, or the model has adapters already. Then
    /// nothing has changed.
    pub fn load<M: Module + ?Sized>(path: impl AsRef<Path>, model: &mut M) -> Result<()> {
        let file = TensorFile::open(path)?;
        let layers = bare_layers(model)?;
        install(model, read(&file, &stored_scales(&file)?, layers)?);
        Ok(())
    }

    /// The same from any file that has their matrices, with the scale of each by the path of its layer.
    pub(crate) fn load_scaled<M: Module + ?Sized>(
        file: &TensorFile,
        scales: &BTreeMap<String, f64>,
        model: &mut M,
    ) -> Result<()> {
        let adapters = read(file, scales, bare_layers(model)?)?;
        install(model, adapters);
        Ok(())
    }

    /// At least one, each with the path of its layer. The error is about the file `to`.
    pub(crate) fn adapters_to_save<M: Module + ?Sized>(
        model: &M,
        to: &Path,
    ) -> Result<Vec<(String, Adapter)>> {
        let mut adapters = Vec::new();
        for_each_layer(model, |path, _, slot| {
            adapters.extend(slot.with(|adapter| (path.to_owned(), adapter.clone())))
        });
        if adapters.is_empty() {
            return Err(Error::file(to, "it was not written: the model has no adapters"));
        }
        Ok(adapters)
    }

    /// The model's parameters and buffers by path, as they would be after a merge in f32.
    pub(crate) fn merged_weights<M: Module + ?Sized>(model: &M) -> Vec<(String, Node)> {
        let mut changes = BTreeMap::new();
        for_each_layer(model, |_, weight, slot| {
            changes.extend(slot.with(|adapter| (weight.id, change(adapter))))
        });
        let merged = |Held { mut paths, slot, .. }| {
            let weights = slot.weights();
            let node = match changes.get(&slot.id) {
                Some(change) => weights.decoded().add(change.node()),
                None if weights.encoding.is_some() => weights.decoded(),
                None => weights.node,
            };
            (paths.swap_remove(0), node)
        };
        held(model).into_iter().filter(|held| !is_of_an_adapter(held)).map(merged).collect()
    }

    /// Adds the adapters into the weights and removes them, so that they cost no more time. The weights keep
    /// their precision, which rounds the sum, and stay frozen.
    ///
    /// # Errors
    /// If memory runs out. Each layer is then either merged or as it was.
    pub fn merge<M: Module + ?Sized>(model: &mut M) -> Result<()> {
        let mut outcome = Ok(());
        for_each_layer(model, |_, weight, slot| {
            if let Some(change) = slot.with(change).filter(|_| outcome.is_ok()) {
                let mut weight = Param::<Any>::of_slot(weight.clone());
                outcome = weight.set(&(weight.tensor() + change));
                if outcome.is_ok() {
                    // A traced function may still read the adapter, and must not add it a second time.
                    slot.with(|Adapter { up, .. }| {
                        let zeros = up.slot().node().zeros_like();
                        *up.slot().lock() = zeros;
                    });
                    slot.set(None);
                }
            }
        });
        outcome
    }
}

/// What an adapter adds to its layer's weights.
fn change(Adapter { down, up, scale }: &Adapter) -> Tensor<Any> {
    up.tensor().matmul(&down.tensor()) * *scale as f32
}

fn is_of_an_adapter(held: &Held) -> bool {
    Adapter::NAMES.iter().any(|name| held.paths[0].ends_with(name))
}

fn for_each_layer<M: Module + ?Sized>(model: &M, mut visit: impl FnMut(&str, &Arc<Slot>, &AdapterSlot)) {
    for_each(model, |path, item| {
        if let Item::Linear(weight, slot) = item {
            visit(path, weight, slot);
        }
    });
}

/// The layers that can take an adapter. Merging one into tied weights would change their other uses too.
fn bare_layers<M: Module + ?Sized>(model: &M) -> Result<Vec<(String, Arc<Slot>)>> {
    let tied: Vec<u64> =
        held(model).iter().filter(|held| held.paths.len() > 1).map(|held| held.slot.id).collect();
    let mut layers = Vec::new();
    let mut has_adapters = false;
    for_each_layer(model, |path, weight, slot| {
        has_adapters |= slot.with(|_| ()).is_some();
        layers.extend((!tied.contains(&weight.id)).then(|| (path.to_owned(), weight.clone())));
    });
    if has_adapters {
        Err(Error::custom("the model has LoRA adapters already; merge them first"))
    } else {
        Ok(layers)
    }
}

fn shapes(weight: &Slot, rank: usize) -> [[usize; 2]; 2] {
    let shape = weight.shape();
    [[rank, shape[1]], [shape[0], rank]]
}

fn install<M: Module + ?Sized>(model: &mut M, mut adapters: BTreeMap<String, Adapter>) {
    model.set_frozen(true);
    for_each_layer(model, |path, _, slot| slot.set(adapters.remove(path)));
}

fn stored_scales(file: &TensorFile) -> Result<BTreeMap<String, f64>> {
    file.verify()?;
    let scales = file.metadata().get(SCALES).filter(|_| file.is(OwnFormat::ADAPTERS));
    scales
        .filter(|scales| check_json(scales.as_bytes(), MAX_TENSORS).is_ok())
        .and_then(|scales| serde_json::from_str(scales).ok())
        .ok_or_else(|| Error::file(file.path(), "it is no file of adapters that `Lora::save` wrote"))
}

fn read(
    file: &TensorFile,
    scales: &BTreeMap<String, f64>,
    layers: Vec<(String, Arc<Slot>)>,
) -> Result<BTreeMap<String, Adapter>> {
    let mut matching = Matching::new(file);
    let mut found = Vec::new();
    for (path, weight) in layers.iter().filter(|(path, _)| scales.contains_key(path)) {
        let names = Adapter::NAMES.map(|name| format!("{path}.{name}").trim_start_matches('.').to_owned());
        let rank = file.entry(&names[0]).and_then(|down| down.sizes().first().copied()).unwrap_or(0);
        let entries: Vec<_> = names
            .iter()
            .zip(shapes(weight, rank))
            .filter_map(|(name, shape)| matching.need(name, &shape))
            .collect();
        found.push((path, weight.node().device().unwrap_or_default(), entries));
    }
    matching.finish(|name| name == crate::io::CHECKSUM)?;
    let mut adapters = BTreeMap::new();
    for (path, device, entries) in found {
        let param =
            |at: usize| Tensor::wrap(entries[at].read(DType::F32, false)?).to_device(device).map(Param::new);
        adapters.insert(path.clone(), Adapter { down: param(0)?, up: param(1)?, scale: scales[path] });
    }
    Ok(adapters)
}

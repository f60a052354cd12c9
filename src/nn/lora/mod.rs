//! Low-rank adaptation.

mod file;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(crate) use file::Saved;

use super::Init;
use crate::error::{Error, Result};
use crate::graph::{Node, Weights};
use crate::module::{
    Adapter, AdapterSlot, Held, Item, Slot, base, check_patterns, for_each, held, matches, weights,
};
use crate::shape::Sizes;
use crate::{Module, Param, Rng, Tensor};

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

    /// Only on the layers whose paths match, as for a [`ParamGroup`](crate::optim::ParamGroup): `["*.q_proj"]`. A
    /// layer with tied weights gets one only if its whole path is among them: `["lm_head"]`.
    #[must_use]
    pub fn on(self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { patterns: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Freezes the model and adds the adapters. They start at 0, so its outputs are as they were. Thaw whatever else is
    /// to be trained, such as a new head, afterwards.
    ///
    /// # Errors
    /// If a setting is out of range, a pattern matches no layer, or the model has adapters already.
    pub fn attach<M: Module + ?Sized>(&self, model: &mut M, rng: &mut Rng) -> Result<()> {
        Error::check_setting("the rank", self.rank as f64, self.rank > 0, "at least 1")?;
        Error::check_not_negative("alpha", self.alpha)?;
        let mut layers = bare_layers(model)?;
        layers.retain(|layer| !layer.is_shared || self.patterns.contains(&layer.path));
        check_patterns(&self.patterns, layers.iter().map(|layer| &layer.path))?;
        let chosen = layers
            .into_iter()
            .filter(|layer| self.patterns.iter().any(|pattern| matches(pattern, &layer.path)));
        let adapter = |Layer { path, weight, .. }| {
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

    /// Adds the adapters into the weights and removes them, so that they cost no more time.
    ///
    /// Weights of fewer bits become f32, since rounding the sum would lose much of the training, and stay frozen. A layer
    /// with tied weights is untied, so that their other uses stay as they are.
    ///
    /// # Errors
    /// If memory runs out. Each layer is then either merged or as it was.
    pub fn merge<M: Module + ?Sized>(model: &mut M) -> Result<()> {
        let tied: BTreeSet<String> =
            Layer::all(model).into_iter().filter(|layer| layer.is_tied).map(|layer| layer.path).collect();
        let mut outcome = Ok(());
        for_each(model, |path, item| {
            if let (Item::Linear(weight, slot), Ok(())) = (item, &outcome) {
                outcome = merge_layer(weight, slot, tied.contains(path));
            }
        });
        outcome
    }

    /// The model's parameters and buffers by path, without blocks, as they would be after a merge.
    pub(crate) fn merged_weights<M: Module + ?Sized>(model: &M) -> Vec<(String, Node)> {
        let mut merged = BTreeMap::new();
        for layer in Layer::all(model).iter().filter(|layer| layer.adapter.is_some()) {
            merged.insert(layer.name("weight"), layer.merged());
        }
        let mut tensors = Vec::new();
        for Held { paths, slot, .. } in held(model).into_iter().filter(|held| !is_of_an_adapter(held)) {
            if let Some(path) = paths.iter().find(|path| !merged.contains_key(*path)) {
                tensors.push((path.clone(), weights::without_blocks(slot.weights())));
            }
            tensors.extend(paths.iter().filter_map(|path| merged.remove_entry(path)));
        }
        tensors
    }

    /// The parameters and buffers that the base model lacks or has other values for, apart from the adapters.
    pub(crate) fn changed<M: Module + ?Sized>(model: &M) -> Vec<Held> {
        let mut changed = held(model);
        changed.retain(|held| held.slot.base_id().is_none() && !is_of_an_adapter(held));
        changed
    }
}

/// A linear layer of a model.
pub(crate) struct Layer {
    pub path: String,
    pub weight: Arc<Slot>,
    pub adapter: Option<Adapter>,
    /// Whether its weights have another path in this model.
    pub is_shared: bool,
    /// Whether they have any other use, which may lie outside the part that was walked.
    is_tied: bool,
}

impl Layer {
    pub fn all<M: Module + ?Sized>(model: &M) -> Vec<Self> {
        let shared: BTreeSet<u64> =
            held(model).iter().filter(|held| held.paths.len() > 1).map(|held| held.slot.id).collect();
        let mut layers = Vec::new();
        for_each(model, |path, item| {
            if let Item::Linear(weight, slot) = item {
                let is_shared = shared.contains(&weight.id);
                layers.push(Self {
                    path: path.to_owned(),
                    weight: weight.clone(),
                    adapter: slot.with(Adapter::clone),
                    is_shared,
                    is_tied: weight.is_tied() || is_shared,
                });
            }
        });
        layers
    }

    /// The path of one of its parts.
    pub fn name(&self, part: &str) -> String {
        if self.path.is_empty() { part.to_owned() } else { format!("{}.{part}", self.path) }
    }

    /// Its weights with its adapter added, as f32.
    pub fn merged(&self) -> Node {
        match &self.adapter {
            Some(adapter) => merged(&self.weight, adapter),
            None => self.weight.weights().decoded(),
        }
    }
}

fn merged(weight: &Slot, Adapter { down, up, scale }: &Adapter) -> Node {
    let change = up.tensor().matmul(&down.tensor()) * *scale as f32;
    weight.weights().decoded().add(change.node())
}

fn merge_layer(weight: &Arc<Slot>, slot: &AdapterSlot, is_tied: bool) -> Result<()> {
    let Some(sum) = slot.with(|adapter| merged(weight, adapter)) else { return Ok(()) };
    let sum = Weights { node: weight.placed(&sum)?, encoding: None };
    if is_tied {
        let own = weight.untied_copy();
        own.replace(sum);
        slot.untie(weight, own);
    } else {
        weight.replace(sum);
    }
    slot.set(None);
    Ok(())
}

fn is_of_an_adapter(held: &Held) -> bool {
    Adapter::NAMES.iter().any(|name| held.paths[0].ends_with(name))
}

fn bare_layers<M: Module + ?Sized>(model: &M) -> Result<Vec<Layer>> {
    let layers = Layer::all(model);
    if layers.iter().any(|layer| layer.adapter.is_some()) {
        return Err(Error::custom(
            "the model has LoRA adapters already; merge them to build on them, or load the model anew to switch",
        ));
    }
    Ok(layers)
}

fn shapes(weight: &Slot, rank: usize) -> [[usize; 2]; 2] {
    let shape = weight.shape();
    [[rank, shape[1]], [shape[0], rank]]
}

fn install<M: Module + ?Sized>(model: &mut M, mut adapters: BTreeMap<String, Adapter>) {
    base::establish(&held(model));
    model.set_frozen(true);
    for_each(model, |path, item| {
        if let Item::Linear(_, slot) = item {
            slot.set(adapters.remove(path));
        }
    });
}

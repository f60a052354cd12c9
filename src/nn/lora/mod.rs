//! Low-rank adaptation.

mod file;
mod outline;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(crate) use file::Saved;
pub(crate) use outline::{AdapterSettings, Layer, Part};

use super::Init;
use crate::error::{Error, Result};
use crate::graph::{Node, Weights};
use crate::io::NamedTensors;
use crate::module::{
    Adapter, AdapterSlot, Item, NamedParam, Slot, as_if_evaluating, base, check_patterns, for_each, matches,
    named_params, weights, without_adapters,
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
    dropout: f64,
    patterns: Vec<String>,
}

impl Lora {
    /// Adapters of this rank, with an alpha of twice that, on every linear layer whose weights are not tied.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 2.0 * rank as f64, dropout: 0.0, patterns: vec!["*".to_owned()] }
    }

    /// An adapter's output is scaled by `alpha / rank`.
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// In training mode, drops this share of each adapter's input, as PEFT's `lora_dropout` does. The frozen weights get
    /// all of it. A pretrained model is loaded in evaluation mode, so call [`set_training`](Module::set_training).
    #[must_use]
    #[doc(alias = "lora_dropout")]
    pub fn dropout(self, rate: f64) -> Self {
        Self { dropout: rate, ..self }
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
        check_dropout(self.dropout)?;
        let mut layers = bare_layers(model)?;
        layers.retain(|layer| !layer.is_shared || self.patterns.contains(&layer.path));
        check_patterns(&self.patterns, layers.iter().map(|layer| &layer.path))?;
        layers.retain(|layer| self.patterns.iter().any(|pattern| matches(pattern, &layer.path)));
        let mut adapters = BTreeMap::new();
        for layer in layers {
            let [down, up] = layer.adapter_sizes(self.rank);
            // A sixth of He's variance is that of PyTorch's linear layers.
            let down = Param::new(Init::HeUniform.tensor(Sizes::any(down), rng) / 6f32.sqrt());
            let up = Param::new(Tensor::zeros_sized(Sizes::any(up)));
            let scale = self.alpha / self.rank as f64;
            adapters.insert(layer.path, Adapter::new([down, up], scale, self.dropout, rng));
        }
        install(model, adapters);
        Ok(())
    }

    /// Runs `work` with all adapters switched off and all layers in evaluation mode, so that a model is its own
    /// reference model, as for DPO. PEFT's `disable_adapter`.
    ///
    /// It copies no weights and changes no model, so it may stand inside a loss, also that of a
    /// [`TrainStep`](crate::train::TrainStep). It applies to the ops that this thread builds inside `work`, whenever they are
    /// evaluated. The results are the base model's, unless other weights have changed: by training, or by
    /// loading a PEFT folder with `modules_to_save` or an embedding's adapter, which is merged.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// # let rng = &mut Rng::new(0);
    /// # let (mut model, x) = (Linear::<8, 4>::new(rng), Tensor::<shape![2, 8]>::ones());
    /// Lora::new(2).attach(&mut model, rng)?;
    /// let (drift, _) = value_and_grad(&model, |model| {
    ///     let reference = Lora::disabled(|| model.forward(&x));
    ///     mse_loss(&model.forward(&x), &reference)
    /// });
    /// assert_eq!(drift.item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "disable_adapter")]
    pub fn disabled<R>(work: impl FnOnce() -> R) -> R {
        without_adapters(|| as_if_evaluating(work))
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

    /// The parameters and buffers as they would be after a [`merge`](Self::merge), to be saved in another program's
    /// layout. The model keeps its adapters, and need not have any.
    ///
    /// Merged and quantized weights are f32. Tied weights come once, under their first path. Nothing is computed yet.
    pub fn merged_weights<M: Module + ?Sized>(model: &M) -> NamedTensors {
        let mut merged = merged_layers(model, |_| true);
        let mut tensors = NamedTensors::new();
        for NamedParam { paths, slot, .. } in
            named_params(model).into_iter().filter(|named| !is_of_an_adapter(named))
        {
            if let Some(path) = paths.iter().find(|path| !merged.contains_key(*path)) {
                tensors.push(path.clone(), weights::without_blocks(slot.weights()));
            }
            for (path, sum) in paths.iter().filter_map(|path| merged.remove_entry(path)) {
                tensors.push(path, sum);
            }
        }
        tensors
    }

    /// Every parameter and buffer under each of its paths, the adapters' too. The weights whose paths are chosen have
    /// their adapters merged in.
    pub(crate) fn weights_merging<M: Module + ?Sized>(
        model: &M,
        is_chosen: impl Fn(&str) -> bool,
    ) -> NamedTensors {
        let mut merged = merged_layers(model, is_chosen);
        let mut tensors = NamedTensors::new();
        for NamedParam { paths, slot, .. } in named_params(model) {
            for path in paths {
                let values = merged.remove(&path).unwrap_or_else(|| weights::without_blocks(slot.weights()));
                tensors.push(path, values);
            }
        }
        tensors
    }
}

fn check_dropout(rate: f64) -> Result<()> {
    Error::check_setting("the adapters' dropout", rate, (0.0..=1.0).contains(&rate), "between 0 and 1")
}

/// By the path of its weights, the merged weights of each chosen layer that has an adapter.
fn merged_layers<M: Module + ?Sized>(model: &M, is_chosen: impl Fn(&str) -> bool) -> BTreeMap<String, Node> {
    let mut sums = BTreeMap::new();
    for_each(model, |path, item| {
        let Item::Linear(weight, slot) = item else { return };
        let name = outline::path_within(path, "weight");
        if is_chosen(&name)
            && let Some(sum) = slot.with(|adapter| merged(weight, adapter))
        {
            sums.insert(name, sum);
        }
    });
    sums
}

fn merged(weight: &Slot, Adapter { down, up, scale, .. }: &Adapter) -> Node {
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

fn is_of_an_adapter(named: &NamedParam) -> bool {
    Adapter::NAMES.iter().any(|name| named.paths[0].ends_with(name))
}

fn bare_layers<M: Module + ?Sized>(model: &M) -> Result<Vec<Layer>> {
    let layers = Layer::all(model);
    if layers.iter().any(|layer| layer.adapter.is_some()) {
        return Err(Error::adapters(
            "the model has LoRA adapters already; merge them to build on them, or load the model anew to switch",
        ));
    }
    Ok(layers)
}

fn install<M: Module + ?Sized>(model: &mut M, mut adapters: BTreeMap<String, Adapter>) {
    base::establish(&named_params(model));
    model.set_frozen(true);
    for_each(model, |path, item| {
        if let Item::Linear(_, slot) = item {
            slot.set(adapters.remove(path));
        }
    });
}

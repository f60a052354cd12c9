//! A model's linear layers and its other parts as plain data: what a file of adapters, ours or PEFT's, has to say of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::is_of_an_adapter;
use crate::Module;
use crate::error::Result;
use crate::io::Entry;
use crate::module::{Adapter, Conversion, Item, NamedParam, Slot, for_each, named_params};

#[derive(Clone, Copy)]
pub(crate) struct AdapterSettings {
    pub rank: usize,
    pub scale: f64,
    pub dropout: f64,
}

impl AdapterSettings {
    fn of(adapter: &Adapter) -> Self {
        Self { rank: adapter.down.slot().shape()[0], scale: adapter.scale, dropout: adapter.dropout() }
    }

    pub fn alpha(self) -> f64 {
        self.scale * self.rank as f64
    }
}

/// A linear layer of a model.
pub(crate) struct Layer {
    pub path: String,
    pub adapter: Option<AdapterSettings>,
    /// Whether its weights have another path in this model.
    pub is_shared: bool,
    /// Whether the base model ties its weights to others, and this one no longer does.
    pub is_untied: bool,
    /// Whether they have any other use, which may lie outside the part that was walked.
    pub(super) is_tied: bool,
    pub(super) weight: Arc<Slot>,
}

impl Layer {
    pub fn all<M: Module + ?Sized>(model: &M) -> Vec<Self> {
        let shared: BTreeSet<u64> = named_params(model)
            .iter()
            .filter(|named| named.paths.len() > 1)
            .map(|named| named.slot.id)
            .collect();
        let mut layers = Vec::new();
        for_each(model, |path, item| {
            if let Item::Linear(weight, slot) = item {
                let is_shared = shared.contains(&weight.id);
                layers.push(Self {
                    path: path.to_owned(),
                    adapter: slot.with(AdapterSettings::of),
                    is_shared,
                    is_untied: weight.is_untied(),
                    is_tied: weight.is_tied() || is_shared,
                    weight: weight.clone(),
                });
            }
        });
        layers
    }

    /// The path of one of its parts.
    pub fn name(&self, part: &str) -> String {
        path_within(&self.path, part)
    }

    /// Those of the two matrices of an adapter for it.
    pub fn adapter_sizes(&self, rank: usize) -> [[usize; 2]; 2] {
        let shape = self.weight.shape();
        [[rank, shape[1]], [shape[0], rank]]
    }
}

pub(super) fn path_within(layer: &str, part: &str) -> String {
    if layer.is_empty() { part.to_owned() } else { format!("{layer}.{part}") }
}

/// A parameter or a buffer.
pub(crate) struct Part {
    /// More than one if it is tied.
    pub paths: Vec<String>,
    /// Whether the base model lacks it or has other values for it. An adapter's matrices do not count.
    pub is_changed: bool,
    slot: Arc<Slot>,
}

impl Part {
    pub fn all<M: Module + ?Sized>(model: &M) -> Vec<Self> {
        let part =
            |named: NamedParam| Self { is_changed: is_changed(&named), paths: named.paths, slot: named.slot };
        named_params(model).into_iter().map(part).collect()
    }

    /// Whether it has the base model's values, and `entry` would become just those in its precision.
    pub fn has_base_values_of(&self, entry: &Entry) -> Result<bool> {
        Ok(self.slot.base_id().is_some() && Conversion::gives_the_same(entry, &self.slot)?)
    }
}

pub(super) fn is_changed(named: &NamedParam) -> bool {
    named.slot.base_id().is_none() && !is_of_an_adapter(named)
}

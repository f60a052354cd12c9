//! A model's parameters and buffers, to and from files. Loading checks and reads all before it changes any.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::conversion::{Conversion, same_bits};
use super::{NamedParam, Precision, Slot, base};
use crate::error::{Error, Result};
use crate::graph::{Node, Weights};
use crate::io::{Entry, NamedTensors, PRECISIONS, TensorFile};
use crate::ir::DType;

/// What the names begin with of the tensors and the metadata that this library keeps beside the weights.
pub(crate) const RESERVED: &str = "shapewise.";

/// For this library's own formats: each as it is kept, quantized ones as their blocks.
pub(crate) fn named(named: &[NamedParam]) -> NamedTensors {
    gather(named, |weights| weights.node)
}

/// With quantized ones as f32, since safetensors has no type for blocks that other programs would know.
pub(crate) fn for_pytorch(named: &[NamedParam]) -> NamedTensors {
    gather(named, without_blocks)
}

pub(crate) fn without_blocks(weights: Weights) -> Node {
    if weights.encoding.is_some() { weights.decoded() } else { weights.node }
}

fn gather(named: &[NamedParam], to_store: fn(Weights) -> Node) -> NamedTensors {
    let mut tensors = NamedTensors::new();
    let mut precisions = BTreeMap::new();
    for NamedParam { paths, slot, .. } in named {
        let weights = slot.weights();
        let precision = slot.precision_notes().widened_from.unwrap_or(Precision::of(&weights));
        if precision != Precision::F32 {
            precisions.insert(&paths[0], precision.to_string());
        }
        tensors.push(paths[0].clone(), to_store(weights));
    }
    if precisions.is_empty() {
        return tensors;
    }
    tensors.require_version_2();
    tensors.with_metadata(PRECISIONS, serde_json::to_string(&precisions).expect("every key is a string"))
}

pub(crate) fn load(named: Vec<NamedParam>, file: &TensorFile) -> Result<()> {
    load_as(named, file, Conversion::ToModel)
}

pub(crate) fn load_as(named: Vec<NamedParam>, file: &TensorFile, conversion: Conversion) -> Result<()> {
    file.verify()?;
    let mut matching = Matching::new(file);
    let found = matching.weights(named.clone());
    matching.finish(|name| name.starts_with(RESERVED))?;
    found.read(conversion)?.commit();
    base::establish(&named);
    Ok(())
}

/// Pairs what is needed with what a file holds, and gathers every mismatch.
pub(crate) struct Matching<'a> {
    file: &'a TensorFile,
    taken: FxHashSet<&'a str>,
    missing: Vec<String>,
    misshapen: Vec<(String, Vec<usize>, Vec<usize>)>,
}

impl<'a> Matching<'a> {
    pub fn new(file: &'a TensorFile) -> Self {
        Self { file, taken: FxHashSet::default(), missing: Vec::new(), misshapen: Vec::new() }
    }

    /// `None` only if `finish` will fail.
    pub fn need(&mut self, name: &str, shape: &[usize]) -> Option<&'a Entry> {
        let Some(entry) = self.file.entry(name) else {
            self.missing.push(name.to_owned());
            return None;
        };
        self.taken.insert(entry.name());
        if entry.sizes() != shape {
            self.misshapen.push((name.to_owned(), shape.to_vec(), entry.sizes().to_vec()));
        }
        Some(entry)
    }

    pub fn weights(&mut self, named: Vec<NamedParam>) -> Found<'a> {
        let mut found = Vec::new();
        for NamedParam { paths, slot, .. } in named {
            let stored: Vec<&String> = paths.iter().filter(|path| self.file.entry(path).is_some()).collect();
            let names = if stored.is_empty() { vec![&paths[0]] } else { stored };
            let entries = names.into_iter().filter_map(|name| self.need(name, &slot.shape())).collect();
            // PyTorch's batch norms keep a count that they do not use at a fixed momentum.
            let counts = paths.iter().filter_map(|path| path.strip_suffix("running_mean"));
            let counts = counts.filter_map(|layer| self.file.entry(&format!("{layer}num_batches_tracked")));
            self.taken.extend(counts.map(Entry::name));
            found.push((slot, entries));
        }
        Found(found)
    }

    pub fn finish(self, may_be_left: impl Fn(&str) -> bool) -> Result<()> {
        let Self { file, taken, missing, misshapen } = self;
        let names = file.entries().iter().map(Entry::name);
        let unexpected: Vec<String> =
            names.filter(|name| !taken.contains(name) && !may_be_left(name)).map(String::from).collect();
        if missing.is_empty() && unexpected.is_empty() && misshapen.is_empty() {
            return Ok(());
        }
        Err(Error::mismatch(file.path().to_owned(), missing, unexpected, misshapen))
    }
}

/// Each slot, with the tensors that a file holds under its paths.
pub(crate) struct Found<'a>(Vec<(Arc<Slot>, Vec<&'a Entry>)>);

impl Found<'_> {
    pub fn read(self, conversion: Conversion) -> Result<Staged> {
        let mut staged = Vec::new();
        for (slot, entries) in self.0 {
            require_equal(&entries, Precision::of(&slot.weights()).dtype())?;
            let new = conversion.read(entries[0], &slot)?;
            // What the base model has already stays its own, and stays mapped if it is.
            if slot.base_id().is_some() && same_bits(&new, &slot.weights())? {
                continue;
            }
            let widened_from = conversion.widened_from(entries[0], &new);
            staged.push((slot, new, widened_from));
        }
        Ok(Staged(staged))
    }
}

/// `entries` are those of one slot.
fn require_equal(entries: &[&Entry], dtype: DType) -> Result<()> {
    let first = entries[0];
    for twin in &entries[1..] {
        let differences = twin.read(dtype, true)?.ne(first.read(dtype, true)?).cast(DType::F32).total();
        if differences.array()?.get::<f32>(0) > 0.0 {
            return Err(
                twin.error(format_args!("differs from `{}`, but the model ties the two", first.name()))
            );
        }
    }
    Ok(())
}

/// Values that have been read, and only wait to be put in place. Some come with the precision that they were widened from.
pub(crate) struct Staged(Vec<(Arc<Slot>, Weights, Option<Precision>)>);

impl Staged {
    pub fn commit(self) {
        for (slot, weights, widened_from) in self.0 {
            slot.replace(weights);
            if widened_from.is_some() {
                slot.precision_notes().widened_from = widened_from;
            }
        }
    }
}

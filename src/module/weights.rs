//! A model's parameters and buffers, to and from files. Loading checks and reads all before it changes any.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Held, Slot};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::io::{Entry, NamedTensors, TensorFile};
use crate::ir::DType;

/// What the names begin with of the tensors and the metadata that this library keeps beside the weights.
pub(crate) const RESERVED: &str = "shapewise.";

pub(crate) fn named(held: &[Held]) -> NamedTensors {
    let mut tensors = NamedTensors::new();
    for (path, weights) in held.iter().map(|held| (held.paths[0].clone(), held.slot.weights())) {
        // Safetensors has no type for blocks.
        tensors.push(path, if weights.encoding.is_some() { weights.decoded() } else { weights.node });
    }
    tensors
}

pub(crate) fn load(held: Vec<Held>, file: &TensorFile) -> Result<()> {
    file.verify()?;
    let mut matching = Matching::new(file);
    let found = matching.weights(held);
    matching.finish(|name| name.starts_with(RESERVED))?;
    found.read().map(Staged::commit)
}

/// Pairs what is needed with what a file holds, and gathers every misfit.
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

    pub fn weights(&mut self, held: Vec<Held>) -> Found<'a> {
        let mut found = Vec::new();
        for Held { paths, slot, .. } in held {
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
        Err(Error::Mismatch { path: file.path().to_owned(), missing, unexpected, misshapen })
    }
}

/// Each slot, with the tensors that a file holds under its paths.
pub(crate) struct Found<'a>(Vec<(Arc<Slot>, Vec<&'a Entry>)>);

impl Found<'_> {
    pub fn read(self) -> Result<Staged> {
        let read = |(slot, entries): (Arc<Slot>, Vec<&Entry>)| {
            if let (Some(encoding), [only]) = (slot.weights().encoding, &entries[..])
                && let Some(blocks) = only.blocks(encoding)?
            {
                return slot.placed(&blocks).map(|new| (slot, new));
            }
            let dtype = Some(slot.node().dtype()).filter(|dtype| dtype.is_float()).unwrap_or(DType::F32);
            let mut new = entries[0].read(dtype, false)?;
            if !new.array()?.layout().is_contiguous() {
                // Flattening lays out by rows what was stored by columns, and rows are what decoding streams.
                new = new.reshape(&[new.len()]).reshape(new.shape());
            }
            for twin in &entries[1..] {
                let differences = twin.read(dtype, true)?.ne(&new).cast(DType::F32).total();
                if differences.array()?.get::<f32>(0) > 0.0 {
                    let first = entries[0].name();
                    return Err(
                        twin.error(format_args!("differs from `{first}`, but the model ties the two"))
                    );
                }
            }
            slot.prepared(&new).map(|new| (slot, new))
        };
        self.0.into_iter().map(read).collect::<Result<_>>().map(Staged)
    }
}

/// Values that have been read, and only wait to be put in place.
pub(crate) struct Staged(Vec<(Arc<Slot>, Node)>);

impl Staged {
    pub fn commit(self) {
        self.0.into_iter().for_each(|(slot, node)| *slot.lock() = node);
    }
}

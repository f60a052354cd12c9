//! Remembers the pages that sequences have filled, so that a later one with the same start need not read it.
//!
//! It is a trie whose edges are the tokens of one page, as in vLLM's automatic prefix caching. The keys are the tokens themselves,
//! so no collision of hashes can give a request another one's cache.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::LanguageModel;
use super::pages::{BlockTable, Page};
use super::sequence::Sequence;
use crate::DynTensor;
use crate::graph::Node;
use crate::ir::{DType, PAGE};
use crate::module::{AdapterSlot, Item, as_if_evaluating, for_each};
use crate::nn::LengthDependence;

/// A model's states are far larger than a page, so they are kept for only one block in so many.
const BLOCKS_PER_STATE: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Parent {
    /// The start of a sequence that is longer than so many of its rope's thresholds.
    Start(usize),
    Block(u64),
}

type Key = (Parent, [u32; PAGE]);

/// What the model has kept of one page of tokens.
struct Block {
    id: u64,
    /// One for each group of the cache.
    pages: Vec<Arc<Page>>,
    /// The model's other tensors after these tokens, if they were kept.
    states: Option<Vec<DynTensor>>,
    last_used: u64,
}

#[derive(Default)]
pub(super) struct PrefixCache {
    /// The most blocks.
    capacity: usize,
    blocks: HashMap<Key, Block>,
    /// The keys by their last use. A block is used later than those that follow it, so leaves go first.
    by_age: BTreeMap<u64, Key>,
    /// The blocks that have states, the oldest first.
    with_states: VecDeque<Key>,
    /// Gives the ids and the times.
    clock: u64,
    /// The version of the weights that all blocks were read with. `None` while there is no capacity.
    weights: Option<u64>,
    rope: LengthDependence,
    is_recurrent: bool,
}

impl PrefixCache {
    /// With no capacity yet.
    pub fn new(rope: LengthDependence, is_recurrent: bool) -> Self {
        Self { rope, is_recurrent, ..Self::default() }
    }

    pub fn set_capacity(&mut self, tokens: usize) {
        self.capacity = tokens / PAGE;
        self.shrink_to(self.capacity);
    }

    /// Comes before each step. It drops all blocks if the weights have changed, and notes which sequences were read with
    /// these weights alone.
    pub fn follow_weights(&mut self, model: &dyn LanguageModel, sequences: &mut [&mut Sequence]) {
        let weights = (self.capacity > 0).then(|| version_of(model));
        if weights != self.weights {
            self.shrink_to(0);
            self.weights = weights;
        }
        for sequence in sequences {
            if sequence.read == 0 || sequence.weights == weights {
                sequence.weights = weights;
            } else {
                sequence.weights = None;
            }
        }
    }

    /// `None` if the sequence can share nothing, as when its rope is stretched for its own length.
    fn start_of(&self, sequence: &Sequence) -> Option<Parent> {
        let len = sequence.tokens.len();
        let is_stretched = self.rope.stretches_from.is_some_and(|original| len > original);
        let crossed = self.rope.thresholds.iter().filter(|&&threshold| len > threshold).count();
        (self.weights.is_some() && !is_stretched).then_some(Parent::Start(crossed))
    }

    /// The known blocks that `tokens` begin with, and the parent of the next.
    fn path(&self, mut parent: Parent, tokens: &[u32]) -> (Vec<Key>, Parent) {
        let mut path = Vec::new();
        for &page in tokens.as_chunks().0 {
            let Some(block) = self.blocks.get(&(parent, page)) else { break };
            path.push((parent, page));
            parent = Parent::Block(block.id);
        }
        (path, parent)
    }

    /// Lets `sequence` skip to the end of its longest known start. `empty` are the tables of one that has read nothing.
    ///
    /// For a model with states, it gives the position at which those are worth keeping: where the sequence leaves the known
    /// blocks, since others may leave them there too, and then at the last page of its prompt.
    pub fn reuse(&mut self, sequence: &mut Sequence, empty: Vec<BlockTable>) -> Option<usize> {
        // The last token must be read for its logits.
        let reusable = (sequence.tokens.len() - 1) / PAGE * PAGE;
        if reusable <= sequence.read {
            return None;
        }
        let (path, _) = self.path(self.start_of(sequence)?, &sequence.tokens[..reusable]);
        let can_resume = |key: &Key| !self.is_recurrent || self.blocks[key].states.is_some();
        if let Some(last) = path.iter().rposition(can_resume)
            && (last + 1) * PAGE > sequence.read
        {
            self.resume(sequence, &path[..=last], empty);
        }
        let stops = [path.len() * PAGE, reusable];
        stops.into_iter().find(|&stop| self.is_recurrent && stop > sequence.read)
    }

    fn resume(&mut self, sequence: &mut Sequence, path: &[Key], mut tables: Vec<BlockTable>) {
        for (group, table) in tables.iter_mut().enumerate() {
            table.pages.extend(path.iter().map(|key| self.blocks[key].pages[group].clone()));
        }
        let last = path[path.len() - 1];
        let states = self.blocks[&last].states.clone();
        if let Some(states) = &states {
            self.keep_states(last, states.clone());
        }
        sequence.skip_to(path.len() * PAGE, tables, states.unwrap_or_default());
        sequence.weights = self.weights;
        self.touch(path);
    }

    /// Takes in the pages that `sequence` has filled since the last time, and its states if `with_states`.
    pub fn remember(&mut self, sequence: &mut Sequence, with_states: bool) {
        let filled = sequence.read / PAGE;
        if filled <= sequence.remembered || sequence.weights != self.weights {
            return;
        }
        let Some(start) = self.start_of(sequence) else { return };
        sequence.remembered = filled;
        let tokens = &sequence.tokens[..filled.min(self.capacity) * PAGE];
        let (mut path, mut parent) = self.path(start, tokens);
        for (index, &page) in tokens.as_chunks().0.iter().enumerate().skip(path.len()) {
            // A window may have freed a page whose block has been evicted.
            let Some(pages) = sequence.tables.iter().map(|table| table.page(index).cloned()).collect() else {
                break;
            };
            self.clock += 1;
            self.blocks.insert((parent, page), Block { id: self.clock, pages, states: None, last_used: 0 });
            path.push((parent, page));
            parent = Parent::Block(self.clock);
        }
        if with_states && path.len() * PAGE == sequence.read {
            self.keep_states(path[path.len() - 1], sequence.states.clone());
        }
        self.touch(&path);
        self.shrink_to(self.capacity);
    }

    fn keep_states(&mut self, key: Key, states: Vec<DynTensor>) {
        self.with_states.retain(|other| *other != key);
        self.with_states.push_back(key);
        self.block(&key).states = Some(states);
        while self.with_states.len() > self.capacity.div_ceil(BLOCKS_PER_STATE)
            && let Some(oldest) = self.with_states.pop_front()
        {
            self.block(&oldest).states = None;
        }
    }

    fn block(&mut self, key: &Key) -> &mut Block {
        self.blocks.get_mut(key).expect("its key was found or listed")
    }

    fn touch(&mut self, path: &[Key]) {
        for key in path.iter().rev() {
            self.clock += 1;
            let now = self.clock;
            let before = std::mem::replace(&mut self.block(key).last_used, now);
            self.by_age.remove(&before);
            self.by_age.insert(now, *key);
        }
    }

    fn evict(&mut self, key: Key) {
        let block = self.blocks.remove(&key).expect("its key was listed");
        self.by_age.remove(&block.last_used);
        if block.states.is_some() {
            self.with_states.retain(|other| *other != key);
        }
    }

    /// Evicts the oldest blocks beyond so many.
    fn shrink_to(&mut self, blocks: usize) {
        while self.blocks.len() > blocks
            && let Some((_, &oldest)) = self.by_age.first_key_value()
        {
            self.evict(oldest);
        }
    }

    /// Frees up to `count` pages of a group, by evicting the oldest blocks whose pages no sequence holds.
    pub fn free(&mut self, group: usize, count: usize) {
        let is_idle = |key: &Key| Arc::strong_count(&self.blocks[key].pages[group]) == 1;
        let idle: Vec<Key> = self.by_age.values().copied().filter(is_idle).take(count).collect();
        for key in idle {
            self.evict(key);
        }
    }
}

/// A number that changes with the model's weights and adapters, which can be set while it is shared.
fn version_of(model: &dyn LanguageModel) -> u64 {
    let mut hasher = DefaultHasher::new();
    let mut are_adapters_on = None;
    for_each(model, |_, item| match item {
        Item::Param(slot) | Item::Buffer(slot) => slot.node().id().hash(&mut hasher),
        Item::Linear(_, adapter) if are_adapters_on.is_none() => are_adapters_on = is_on(adapter),
        _ => {}
    });
    are_adapters_on.hash(&mut hasher);
    hasher.finish()
}

/// Whether a layer's adapter acts, which it does not under `Lora::disabled`. `None` if it has none.
fn is_on(slot: &AdapterSlot) -> Option<bool> {
    let features = slot.with(|adapter| adapter.down.slot().shape()[1])?;
    Some(as_if_evaluating(|| slot.correction(&Node::constant(0.0, &[1, features], DType::F32))).is_some())
}

//! A session's tokens, and what the model has kept of them.

use super::pages::BlockTable;
use super::sampler::LogitsRow;
use crate::DynTensor;
use crate::nn::LengthDependence;

/// A clone is a fork: it shares all pages and states.
#[derive(Clone, Default)]
pub(super) struct Sequence {
    pub tokens: Vec<u32>,
    /// How many of them the model has read.
    pub read: usize,
    /// One for each group of the cache. Like the states, it is empty until something has been read.
    pub tables: Vec<BlockTable>,
    /// The model's other tensors, each flattened.
    pub states: Vec<DynTensor>,
    /// Those after its last token, until a token is chosen from them.
    pub logits: Option<LogitsRow>,
    /// Its length when it was last read, on which some ropes depend.
    length_when_read: usize,
}

impl Sequence {
    pub fn extend(&mut self, tokens: &[u32]) {
        if !tokens.is_empty() {
            self.tokens.extend(tokens);
            self.logits = None;
        }
    }

    pub fn truncate(&mut self, len: usize) {
        if len < self.tokens.len() {
            self.tokens.truncate(len);
            self.logits = None;
            self.forget_from(len);
        }
    }

    /// A state cannot be rewound, nor a window past its freed pages, so with those it forgets all.
    pub fn forget_from(&mut self, position: usize) {
        if position >= self.read {
            return;
        }
        if self.states.is_empty() && self.tables.iter().all(|table| table.serves(position)) {
            self.read = position;
            self.tables.iter_mut().for_each(|table| table.truncate(position));
        } else {
            self.forget();
        }
    }

    /// Lets go of all but the tokens.
    pub fn forget(&mut self) {
        *self = Self { tokens: std::mem::take(&mut self.tokens), ..Self::default() };
    }

    /// Forgets what no longer serves for a sequence of this length, which is not 0. Gives the tokens that must then be read
    /// for its logits.
    pub fn refresh(&mut self, rope: &LengthDependence) -> usize {
        if self.logits.is_some() {
            return 0;
        }
        let (old, new) = (self.length_when_read, self.tokens.len());
        let has_crossed = rope.thresholds.iter().any(|&threshold| (old > threshold) != (new > threshold));
        let has_shrunk = rope.stretches_from.is_some_and(|original| old > original.max(new));
        if has_crossed || has_shrunk {
            self.forget();
        }
        self.forget_from(new - 1);
        self.length_when_read = new;
        new - self.read
    }
}

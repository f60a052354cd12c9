//! A session's tokens, and what the model has kept of them.

use super::Reply;
use super::pages::BlockTable;
use super::sampler::LogitsRow;
use crate::DynTensor;
use crate::ir::PAGE;
use crate::nn::LengthDependence;

#[derive(Default)]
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
    /// The version of the weights, if it is known to have been read with one alone.
    pub weights: Option<u64>,
    /// How many of its pages the prefix cache has been offered.
    pub remembered: usize,
    /// Within a step that scores its tokens, how many of the likeliest to list with each.
    pub scoring: Option<usize>,
    /// That of its last request.
    pub reply: Reply,
}

impl Sequence {
    /// It shares all pages and states, and has had no request.
    pub fn fork(&self) -> Self {
        Self {
            tokens: self.tokens.clone(),
            tables: self.tables.clone(),
            states: self.states.clone(),
            logits: self.logits.clone(),
            reply: Reply::default(),
            ..*self
        }
    }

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
            self.remembered = self.remembered.min(position / PAGE);
            self.tables.iter_mut().for_each(|table| table.truncate(position));
        } else {
            self.forget();
        }
    }

    /// Lets go of all that the model has kept.
    pub fn forget(&mut self) {
        let Self { tokens, scoring, reply, .. } = std::mem::take(self);
        *self = Self { tokens, scoring, reply, ..Self::default() };
    }

    /// Takes what another sequence has kept of its first `read` tokens, which are whole pages.
    pub fn skip_to(&mut self, read: usize, tables: Vec<BlockTable>, states: Vec<DynTensor>) {
        if self.reply.generated_tokens == 0 {
            self.reply.cached_tokens = (self.reply.cached_tokens + read - self.read).min(read);
        }
        (self.read, self.remembered, self.tables, self.states) = (read, read / PAGE, tables, states);
        self.slide_windows();
    }

    /// Frees the pages that lie well behind its windows.
    pub fn slide_windows(&mut self) {
        self.tables.iter_mut().for_each(|table| table.slide_to(self.read));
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
        if self.reply.generated_tokens == 0 && self.reply.ending.is_none() {
            self.reply.cached_tokens = self.reply.cached_tokens.min(self.read);
        }
        new - self.read
    }
}

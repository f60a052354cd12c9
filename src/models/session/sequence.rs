//! A session's tokens, and what the model has kept of them.

use super::fallback::Fallback;
use crate::backend::Pages;
use crate::ir::DType;
use crate::models::LanguageModel;
use crate::models::packed::Packed;

pub(super) struct Sequence {
    pub tokens: Vec<u32>,
    /// How many of them the model has read.
    pub seen: usize,
    pub pages: Pages,
    /// In place of pages, where the model or its device has no use for them.
    pub fallback: Option<Fallback>,
    /// Its length when it was last read, on which some ropes depend.
    read_as: usize,
}

impl Sequence {
    pub fn new(dtype: DType) -> Self {
        Self { tokens: Vec::new(), seen: 0, pages: Pages::new(dtype), fallback: None, read_as: 0 }
    }

    pub fn fork(&self) -> Self {
        let seen = if self.fallback.is_some() { 0 } else { self.seen };
        Self { tokens: self.tokens.clone(), seen, pages: self.pages.clone(), fallback: None, ..*self }
    }

    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.forget_from(len);
    }

    /// A fallback cannot be rewound, and so forgets all.
    pub fn forget_from(&mut self, position: usize) {
        if position < self.seen {
            self.seen = if self.fallback.take().is_some() { 0 } else { position };
            self.pages.truncate(self.seen);
        }
    }

    /// How many tokens `model` has yet to read.
    pub fn unread(&mut self, model: &dyn LanguageModel) -> usize {
        let new = self.tokens.len();
        let old = std::mem::replace(&mut self.read_as, new);
        let is_stale = |model: &dyn Packed| {
            model.threshold().is_some_and(|threshold| (old > threshold) != (new > threshold))
                || model.stretches_from().is_some_and(|original| old > original.max(new))
        };
        if model.packed().is_some_and(is_stale) {
            self.forget_from(0);
        }
        self.tokens.len() - self.seen
    }
}

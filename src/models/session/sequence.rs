//! A session's tokens, and what the model has kept of them.

use super::fallback::Fallback;
use crate::backend::Pages;
use crate::ir::DType;
use crate::models::LanguageModel;

pub(super) struct Sequence {
    pub tokens: Vec<u32>,
    /// How many of them the model has read.
    pub seen: usize,
    pub pages: Pages,
    /// In place of pages, where the model or its device has no use for them.
    pub fallback: Option<Fallback>,
    /// Whether they were read as a sequence past the model's threshold.
    is_long: bool,
}

impl Sequence {
    pub fn new(dtype: DType) -> Self {
        Self { tokens: Vec::new(), seen: 0, pages: Pages::new(dtype), fallback: None, is_long: false }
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
        let threshold = model.packed().and_then(|model| model.threshold());
        let is_long = threshold.is_some_and(|threshold| self.tokens.len() > threshold);
        if std::mem::replace(&mut self.is_long, is_long) != is_long {
            self.forget_from(0);
        }
        self.tokens.len() - self.seen
    }
}

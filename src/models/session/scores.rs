//! One sequence's scores, where the model has left them.

use crate::backend::Array;
use crate::error::Result;

#[derive(Clone)]
pub(super) struct Scores {
    /// The vocabulary is its last axis.
    pub all: Array,
    pub row: usize,
}

impl Scores {
    pub fn read<R>(&self, read: impl FnOnce(&[f32]) -> Result<R>) -> Result<R> {
        let vocabulary = self.all.layout().innermost().0;
        read(&self.all.dense()?[self.row * vocabulary..][..vocabulary])
    }
}

//! A forward pass over the tokens of several sequences at once, which lie one after the other.

use super::{Batch, Logits, Seq, Tokens};
use crate::nn::Positions;
use crate::prelude::*;
use crate::shape::Dyn;

/// A model's features for each token.
pub type Rows = Tensor<shape![Batch, Seq, Dyn]>;

/// A transformer whose tokens meet only in its caches, which keep the sequences apart.
pub trait Packed {
    fn caches(&self) -> usize;

    fn features(&self, tokens: &Tokens, positions: &Positions, caches: &mut [KvCache]) -> Rows;

    /// Each row is scored on its own, so it is given only those that are wanted.
    fn scores(&self, features: &Rows) -> Logits;

    /// A sequence that crosses this length must be read again from its start.
    fn threshold(&self) -> Option<usize> {
        None
    }

    /// What was read in a sequence longer than this does not serve a shorter one.
    fn stretches_from(&self) -> Option<usize> {
        None
    }
}

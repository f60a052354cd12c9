//! What T5 and Whisper share: their loss, and their decoder as a language model.

use super::encoder::TextBatch;
use super::transformer::Memory;
use super::{HiddenStates, LanguageModel, Logits, Tokens};
use crate::Visitor;
use crate::nn::{Cache, Positions, unreduced};
use crate::prelude::*;

/// The mean cross-entropy of the targets' tokens, each given `start` and those before it. `logits` runs the decoder.
pub(super) fn loss(targets: &TextBatch, start: u32, logits: impl FnOnce(&Tokens) -> Logits) -> Tensor<()> {
    let len = targets.tokens.size::<1>();
    let start = Tokens::full_sized(sizes![targets.tokens.size::<0>(), super::Seq::size(1)], start);
    let inputs =
        Tensor::cat_all::<1, super::Seq>(&[start, targets.tokens.clone()]).narrow_sized::<1, _>(0, len);
    let losses = unreduced::cross_entropy(&logits(&inputs), &targets.tokens);
    targets.mask().select(&losses, 0.0).sum_all() / targets.lengths.cast::<f32>().sum_all()
}

/// A model with an encoder and a decoder.
pub(super) trait Seq2Seq: Module + Send + Sync {
    fn decode(
        &self,
        memories: &[Memory],
        tokens: &Tokens,
        positions: &Positions,
        cache: &mut Cache,
    ) -> HiddenStates;

    fn logits(&self, hidden: &HiddenStates) -> Logits;

    fn decoder_context(&self) -> usize;

    fn vocabulary(&self) -> usize;
}

/// A decoder that attends to one encoded input, and so is a language model like any other.
pub(super) struct Conditioned<'a, M: Seq2Seq> {
    model: &'a M,
    memories: Vec<Memory>,
}

impl<'a, M: Seq2Seq> Conditioned<'a, M> {
    /// Evaluates the memories, which every step reads.
    pub fn new(model: &'a M, memories: Vec<Memory>) -> Result<Self> {
        Memory::eval(&memories).map(|()| Self { model, memories })
    }
}

impl<M: Seq2Seq> Module for Conditioned<'_, M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.model.visit(visitor);
    }
}

impl<M: Seq2Seq> Forward<Tokens> for Conditioned<'_, M> {
    type Output = Logits;

    fn forward(&self, tokens: &Tokens) -> Logits {
        self.head(&self.hidden_states(tokens))
    }
}

impl<M: Seq2Seq> LanguageModel for Conditioned<'_, M> {
    fn backbone(&self, tokens: &Tokens, positions: &Positions, cache: &mut Cache) -> HiddenStates {
        self.model.decode(&self.memories, tokens, positions, cache)
    }

    fn head(&self, hidden: &HiddenStates) -> Logits {
        self.model.logits(hidden)
    }

    fn context(&self) -> usize {
        self.model.decoder_context()
    }

    fn vocabulary(&self) -> Option<usize> {
        Some(self.model.vocabulary())
    }
}

//! Texts of different lengths as one input.

use std::ops::Range;

use crate::memory::try_zeros;
use crate::models::dims::HiddenSize;
use crate::models::transformer::{Options, States};
use crate::models::{Batch, Seq, Tokens};
use crate::prelude::*;

/// The tokens of some texts, each padded at its end to the length of the longest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TextBatch {
    /// With the padding.
    pub tokens: Tokens,
    /// For pairs, which of the two texts each token belongs to.
    pub type_ids: Tokens,
    /// How many of each row's tokens are no padding.
    pub lengths: Tensor<shape![Batch], u32>,
    /// For each row, where its tokens come from, without the padding. `None` is for what the tokenizer has added: special
    /// tokens and a prompt. It is empty unless a tokenizer has made the batch.
    #[doc(alias = "offset_mapping")]
    pub offsets: Vec<Vec<Option<Offset>>>,
}

/// The part of a text that a token stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offset {
    /// 1 for the second text of a pair, and otherwise 0.
    #[doc(alias = "sequence_id")]
    pub text: usize,
    /// Whole characters of that text, as it was given. Tokens that share a character each have all of it.
    pub bytes: Range<usize>,
}

/// The most tokens of a text or a pair, with the special ones, and what becomes of one that has more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// It is an error.
    AtMost(usize),
    /// Its end is cut off, or its start if the tokenizer's `truncation_side` says so.
    TruncateTo(usize),
}

/// Each row filled up with `padding`. It goes to the device of the model that it meets.
pub(in crate::models) fn padded<R: AsRef<[u32]>>(rows: &[R], padding: u32) -> Result<Tokens> {
    // Heads read the first position, even of no texts.
    let len = rows.iter().map(|row| row.as_ref().len()).fold(1, usize::max);
    let mut all = try_zeros(rows.len().saturating_mul(len))?;
    all.fill(padding);
    for (to, row) in all.chunks_mut(len).zip(rows) {
        to[..row.as_ref().len()].copy_from_slice(row.as_ref());
    }
    Tensor::on_any_device(all, [rows.len(), len])
}

impl TextBatch {
    /// From tensors of one's own, such as the inputs of a [`TrainStep`](crate::train::TrainStep).
    pub fn new(tokens: Tokens, type_ids: Tokens, lengths: Tensor<shape![Batch], u32>) -> Self {
        Self { tokens, type_ids, lengths, offsets: Vec::new() }
    }

    /// From the tokens of single texts, which it fills up with the token `padding`.
    ///
    /// # Errors
    /// If memory runs out.
    pub fn from_tokens<R: AsRef<[u32]>>(texts: &[R], padding: u32) -> Result<Self> {
        let tokens = padded(texts, padding)?;
        let lengths = texts.iter().map(|text| text.as_ref().len() as u32).collect();
        let type_ids = Tensor::on_any_device(try_zeros(tokens.len())?, tokens.sizes())?;
        Ok(Self::new(tokens, type_ids, Tensor::on_any_device(lengths, [texts.len()])?))
    }

    /// True for the tokens that are no padding: transformers' `attention_mask`.
    #[doc(alias = "attention_mask")]
    pub fn mask(&self) -> Tensor<shape![Batch, Seq], bool> {
        Tensor::<shape![Seq], u32>::arange_sized(sizes![self.tokens.size::<1>()])
            .lt(self.lengths.unsqueeze::<1>())
    }

    /// Of the texts to themselves. It spends no work on the padding.
    pub(in crate::models) fn self_attention(&self) -> Options {
        AttentionOptions::new().padded(&self.lengths.unsqueeze::<1>()).into_dyn()
    }

    /// The same for a layer with a window, which does not go with `padded`. The padding is a document of its own.
    pub(super) fn windowed_attention(&self) -> Options {
        AttentionOptions::new().documents(&self.mask().cast::<u32>()).into_dyn()
    }

    /// The sum of the features of each text's tokens, and their number, which is at least 1.
    pub(super) fn sums(
        &self,
        states: &States,
    ) -> (Tensor<shape![Batch, HiddenSize]>, Tensor<shape![Batch, 1]>) {
        let count = self.lengths.cast::<f32>().clamp(1.0, f32::INFINITY).unsqueeze::<1>();
        (self.mask().unsqueeze::<2>().select(states, 0.0).sum::<1>(), count)
    }

    /// Of other sequences to the texts.
    pub(in crate::models) fn cross_attention(&self) -> Options {
        AttentionOptions::new().lengths(&self.lengths.unsqueeze::<1>()).into_dyn()
    }
}

//! What a language model is to the token loop.

use super::Decode;
use super::dims::{Batch, HiddenSize, Seq, Vocab};
use crate::error::{Error, Result};
use crate::module::as_if_evaluating;
use crate::nn::{Cache, Positions, cross_entropy};
use crate::shape::{Dim, check};
use crate::tensor::{raw, shape_error};
use crate::{Forward, Module, Tensor, shape};

/// Sequences of token ids.
pub type Tokens = Tensor<shape![Batch, Seq], u32>;
/// For each position, the features that a head is given.
pub type HiddenStates = Tensor<shape![Batch, Seq, HiddenSize]>;
/// For each position, a score for each token that may follow it.
pub type Logits = Tensor<shape![Batch, Seq, Vocab]>;

/// A model that predicts the next token. It holds no state of a sequence, so many threads can share it.
///
/// A model states its [`backbone`](Self::backbone) and its [`head`](Self::head). Training, decoding, paging and batching
/// follow from those, and its `forward` is `self.head(&self.hidden_states(tokens))`. `examples/mistral.rs` is a whole one.
pub trait LanguageModel: Module + Forward<Tokens, Output = Logits> + Send + Sync {
    /// All layers up to the final norm, for `tokens` that stand at `positions` and continue what `cache` holds.
    ///
    /// Where [`cache.layer(i)`](Cache::layer) is `Some`, attention must go through it, and tokens must learn of each other in no
    /// other way than that and [`with_state`](Cache::with_state): a session may give the tokens of one sequence as rows of the
    /// batch, beside those of other sequences. [`check_decoding`](super::check_decoding) tests that.
    ///
    /// Decoding builds the graph in evaluation mode, once for each size, under the rules of a [`DecodeStep`](crate::nn::DecodeStep).
    fn backbone(&self, tokens: &Tokens, positions: &Positions, cache: &mut Cache) -> HiddenStates;

    /// The logits of each position, from its own hidden state alone.
    fn head(&self, hidden: &HiddenStates) -> Logits;

    /// The most tokens that a sequence may have.
    fn context(&self) -> usize;

    /// The number of tokens that it knows. With that, a [`Session`](super::Session) refuses any other at once.
    #[doc(alias = "vocab_size")]
    fn vocabulary(&self) -> Option<usize> {
        None
    }

    /// The [`backbone`](Self::backbone)'s result for whole sequences, as for a value or reward head.
    ///
    /// # Panics
    /// If they are longer than the context.
    #[track_caller]
    #[doc(alias = "last_hidden_state")]
    fn hidden_states(&self, tokens: &Tokens) -> HiddenStates {
        let len = tokens.size::<1>().get();
        shape_error::report(require_context("forward", len, self.context()));
        self.backbone(tokens, &Positions::new(len), &mut Cache::none())
    }

    /// Begins a batch of sequences that grow together, up to `capacity` tokens, for a search of your own.
    fn decode(&self, capacity: usize) -> Decode<'_> {
        Decode::of(self, capacity)
    }

    /// The mean cross-entropy of each token but the first, given those before it.
    ///
    /// # Errors
    /// If there are fewer than two, or those before the last are more than the context holds.
    fn loss(&self, tokens: &Tokens) -> Result<Tensor<()>> {
        let len = tokens.size::<1>().get();
        // The last token is only predicted, so it needs no room.
        check_length(len, 2, self.context(), 1)?;
        let part = |start| tokens.narrow_sized::<1, _>(start, Seq::size(len - 1));
        Ok(cross_entropy(&self.forward(&part(0)), &part(1)))
    }
}

/// `unseen` of the tokens never go into the model.
pub(crate) fn check_length(tokens: usize, least: usize, context: usize, unseen: usize) -> Result<()> {
    if tokens < least {
        Err(Error::text_too_short(tokens, least))
    } else if tokens - unseen > context {
        Err(Error::text_too_long(tokens, context))
    } else {
        Ok(())
    }
}

pub(super) fn require_context(op: &'static str, len: usize, context: usize) -> Result<()> {
    raw::require(op, check::at_most(Some(len), Some(context), "# tokens do not fit a context of #"))
}

/// The backbone's result for the last token of each row.
pub(super) fn last_hidden_states<M: LanguageModel + ?Sized>(
    model: &M,
    tokens: &Tokens,
    mut positions: Positions,
    cache: &mut Cache,
) -> HiddenStates {
    positions.wants_only_last = true;
    positions.wanted(&as_if_evaluating(|| model.backbone(tokens, &positions, cache)))
}

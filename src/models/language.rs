//! What all language models can do.

use super::decoder::Families;
use super::fields::Fields;
use super::packed::Packed;
use super::{Batch, Decode, Gpt2, Mamba, ModelFiles, Seq, Vocab};
use crate::error::{Error, Result};
use crate::nn::cross_entropy;
use crate::shape::Dim;
use crate::{Forward, Module, Precision, Tensor, shape};

/// Sequences of token ids.
pub type Tokens = Tensor<shape![Batch, Seq], u32>;
/// For each position, a score for each token that may follow it.
pub type Logits = Tensor<shape![Batch, Seq, Vocab]>;

/// A model that predicts the next token. It holds no state of a sequence, so many threads can share it.
///
/// Its `forward` gives the scores after every position: `[Batch, Seq] -> [Batch, Seq, Vocab]`, in [these dims](super::dims).
/// It panics if they are longer than the context.
pub trait LanguageModel: Module + Forward<Tokens, Output = Logits> + Send + Sync {
    /// Begins sequences of up to `capacity` tokens, which remember what they need of the earlier ones.
    fn decode(&self, capacity: usize) -> Decode<'_>;

    /// The most tokens that a sequence may have.
    fn context(&self) -> usize;

    /// The number of tokens that it knows. With that, a [`Session`](super::session::Session) refuses any other at once.
    fn vocabulary(&self) -> Option<usize> {
        None
    }

    #[doc(hidden)]
    fn packed(&self) -> Option<&dyn Packed> {
        None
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
pub(super) fn check_length(tokens: usize, least: usize, context: usize, unseen: usize) -> Result<()> {
    match tokens {
        _ if tokens < least => Err(Error::text_too_short(tokens, least)),
        _ if tokens - unseen > context => Err(Error::text_too_long(tokens, context)),
        _ => Ok(()),
    }
}

/// The capacity for a sequence of `len` tokens: `wanted`, unless that is on the other side of the model's threshold.
pub(super) fn capacity_for(model: &dyn LanguageModel, len: usize, wanted: usize) -> usize {
    let threshold = model.packed().and_then(Packed::threshold);
    threshold.filter(|&threshold| len <= threshold).map_or(wanted, |threshold| wanted.min(threshold))
}

/// The features of the last position.
pub(super) fn last<D: Dim>(x: &Tensor<shape![Batch, Seq, D]>) -> Tensor<shape![Batch, D]> {
    x.at::<1>(x.size::<1>().get().saturating_sub(1))
}

/// Loads whichever of the supported architectures the config names, in evaluation mode.
///
/// # Errors
/// If the architecture or one of its options is not implemented, or the weights do not fit it.
pub fn load_language_model(files: &ModelFiles, precision: Precision) -> Result<Box<dyn LanguageModel>> {
    let families = Families::new();
    Ok(match &files.config().kind("model_type", &[&["gpt2", "mamba"], &families.kinds()[..]].concat())?[..] {
        "gpt2" => Box::new(Gpt2::load(files, precision)?),
        "mamba" => Box::new(Mamba::load(files, precision)?),
        _ => Box::new(families.load(files, precision)?),
    })
}

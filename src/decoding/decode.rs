//! A batch of sequences that grow together.

use super::dims::{Batch, Seq, Vocab};
use super::model::{last_hidden_states, require_context};
use super::{LanguageModel, Tokens};
use crate::error::Result;
use crate::nn::{Cache, DecodeStep, Positions};
use crate::tensor::shape_error;
use crate::{Tensor, TensorOf, shape};

/// The number of tokens so far.
type Start = Tensor<(), u32>;

/// Sequences that are being decoded together, from [`LanguageModel::decode`]. It gives logits and chooses no token.
pub struct Decode<'a> {
    step: DecodeStep<'a, Cache, (Tokens, Start), Tensor<shape![Batch, Vocab]>>,
    cache: Cache,
    len: usize,
    context: usize,
}

crate::opaque::debug_as_name!([] Decode<'_>);

impl<'a> Decode<'a> {
    pub(super) fn of<M: LanguageModel + ?Sized>(model: &'a M, capacity: usize) -> Self {
        let context = model.context();
        let step = DecodeStep::new(move |cache: &mut Cache, (tokens, start): &(Tokens, Start)| {
            let mut positions = Positions::following(start, tokens.size::<1>().get());
            positions.final_length = Some(capacity.min(context));
            model.head(&last_hidden_states(model, tokens, positions, cache)).at::<1>(0)
        });
        Self { step, cache: Cache::new(capacity), len: 0, context }
    }

    /// The step's inputs, and the length after it.
    fn inputs(&self, tokens: &Tokens) -> ((Tokens, Start), Result<usize>) {
        let len = self.len + tokens.size::<1>().get();
        let start = crate::tensor::on_no_device(vec![self.len as u32], &[]);
        ((tokens.clone(), start), require_context("decode", len, self.context).map(|()| len))
    }

    /// Takes one or more further tokens of each sequence, and gives the logits of the one after them: `[Batch, Seq] -> [Batch, Vocab]`.
    ///
    /// # Panics
    /// If the sequences outgrow their capacity or the model's context.
    pub fn feed(&mut self, tokens: &impl TensorOf<shape![Batch, Seq], u32>) -> Tensor<shape![Batch, Vocab]> {
        let (inputs, len) = self.inputs(tokens.tensor());
        self.len = shape_error::report(len).unwrap_or(self.len);
        self.step.build(&mut self.cache, &inputs)
    }

    /// The same, evaluated. A number of tokens that comes again builds no graph.
    ///
    /// # Errors
    /// As for [`DecodeStep::call`].
    pub fn step(
        &mut self,
        tokens: &impl TensorOf<shape![Batch, Seq], u32>,
    ) -> Result<Tensor<shape![Batch, Vocab]>> {
        let (inputs, len) = self.inputs(tokens.tensor());
        let len = len?;
        let logits = self.step.call(&mut self.cache, inputs)?;
        self.len = len;
        Ok(logits)
    }
}

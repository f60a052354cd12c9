//! A batch of sequences that grow together.

use super::dims::{Batch, Seq, Vocab};
use super::model::{check_length, last_hidden_states, require_context};
use super::{LanguageModel, Tokens};
use crate::error::{Error, Result};
use crate::module::as_if_evaluating;
use crate::nn::{Cache, DecodeStep, Positions};
use crate::tensor::{raw, shape_error};
use crate::{DynTensor, Tensor, TensorOf, shape};

/// The number of tokens so far.
type Start = Tensor<(), u32>;

/// Sequences that are being decoded together, from [`LanguageModel::decode`]. It gives logits and chooses no token.
pub struct Decode<'a> {
    step: DecodeStep<'a, Cache, (Tokens, Start), Tensor<shape![Batch, Vocab]>>,
    cache: Cache,
    sequences: usize,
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
            let longest = cache.longest_layer() + tokens.size::<1>().get();
            let hidden = last_hidden_states(model, tokens, positions, cache);
            if cache.longest_layer() > longest {
                shape_error::report::<()>(raw::fail(
                    "backbone",
                    "a layer attends through its cache once in a pass",
                ));
            }
            as_if_evaluating(|| model.head(&hidden)).at::<1>(0)
        });
        Self { step, cache: Cache::new(capacity), sequences: 0, len: 0, context }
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
        self.sequences = tokens.tensor().size::<0>().get();
        self.step.build(&mut self.cache, &inputs)
    }

    /// The same, evaluated. A number of tokens that comes again builds no graph.
    ///
    /// # Errors
    /// If there are no tokens, or as for [`DecodeStep::call`].
    pub fn step(
        &mut self,
        tokens: &impl TensorOf<shape![Batch, Seq], u32>,
    ) -> Result<Tensor<shape![Batch, Vocab]>> {
        let (inputs, len) = self.inputs(tokens.tensor());
        let len = len?;
        check_length(len - self.len, 1, self.context, 0)?;
        let logits = self.step.call(&mut self.cache, inputs)?;
        (self.sequences, self.len) = (tokens.tensor().size::<0>().get(), len);
        Ok(logits)
    }

    /// Goes on with these of its sequences, in this order, as a beam search does. One may come several times, or not at all.
    ///
    /// # Errors
    /// If it has no such sequence.
    #[doc(alias = "reorder_cache")]
    pub fn select(&mut self, sequences: &[usize]) -> Result<()> {
        if let Some(&missing) = sequences.iter().find(|&&sequence| sequence >= self.sequences) {
            let problem = format!("there is no sequence {missing} among its {}", self.sequences);
            return Err(Error::shape("select", problem));
        }
        let rows: Vec<u32> = sequences.iter().map(|&sequence| sequence as u32).collect();
        let rows: DynTensor<u32> = crate::tensor::on_no_device(rows, &[sequences.len()]);
        self.cache = self.cache.select(rows.node(), self.sequences)?;
        self.sequences = sequences.len();
        Ok(())
    }
}

//! Sequences that are being decoded.

use super::{Batch, Seq, Tokens, Vocab};
use crate::error::Result;
use crate::nn::{DecodeState, DecodeStep};
use crate::shape::check;
use crate::tensor::{misfit, raw};
use crate::{Tensor, TensorOf, shape};

/// For each sequence, a score for each token that may come next.
type Scores = Tensor<shape![Batch, Vocab]>;

/// Sequences that are being decoded, from [`LanguageModel::decode`](super::LanguageModel::decode).
pub struct Decode<'a>(Box<dyn Feed + Send + 'a>);

crate::opaque::debug_as_name!([] Decode<'_>);

trait Feed {
    fn feed(&mut self, tokens: &Tokens) -> Scores;

    fn step(&mut self, tokens: &Tokens) -> Result<Scores> {
        let scores = self.feed(tokens);
        scores.eval().map(|()| scores)
    }
}

impl<F: FnMut(&Tokens) -> Scores> Feed for F {
    fn feed(&mut self, tokens: &Tokens) -> Scores {
        self(tokens)
    }
}

struct Compiled<'a, S> {
    step: DecodeStep<'a, S, Tokens, Scores>,
    state: S,
    seen: usize,
    context: usize,
}

impl<S> Compiled<'_, S> {
    fn length_with(&self, tokens: &Tokens) -> Result<usize> {
        let len = self.seen + tokens.size::<1>().get();
        let fits = check::at_most(Some(len), Some(self.context), "# tokens do not fit a context of #");
        raw::require("decode", fits).map(|()| len)
    }
}

impl<S: DecodeState> Feed for Compiled<'_, S> {
    fn feed(&mut self, tokens: &Tokens) -> Scores {
        self.seen = misfit::report(self.length_with(tokens)).unwrap_or(self.seen);
        self.step.build(&mut self.state, tokens)
    }

    fn step(&mut self, tokens: &Tokens) -> Result<Scores> {
        let len = self.length_with(tokens)?;
        self.step.call(&mut self.state, tokens).inspect(|_| self.seen = len)
    }
}

impl<'a> Decode<'a> {
    /// From a function that does what [`feed`](Self::feed) says, and keeps the caches.
    pub fn new(feed: impl FnMut(&Tokens) -> Tensor<shape![Batch, Vocab]> + Send + 'a) -> Self {
        Self(Box::new(feed))
    }

    /// From a function that is given the caches, and so can be a [`DecodeStep`], for sequences of up to `context` tokens.
    pub fn compiled<S: DecodeState + Send + 'a>(
        state: S,
        context: usize,
        feed: impl Fn(&mut S, &Tokens) -> Tensor<shape![Batch, Vocab]> + Send + Sync + 'a,
    ) -> Self {
        Self(Box::new(Compiled { step: DecodeStep::new(feed), state, seen: 0, context }))
    }

    /// Takes one or more further tokens of each sequence, and scores the one after them: `[Batch, Seq] -> [Batch, Vocab]`.
    ///
    /// # Panics
    /// If the sequences outgrow their capacity or the model's context.
    pub fn feed(&mut self, tokens: &impl TensorOf<shape![Batch, Seq], u32>) -> Tensor<shape![Batch, Vocab]> {
        let tokens = tokens.tensor();
        self.0.feed(tokens)
    }

    /// The same, evaluated. If it is [`compiled`](Self::compiled), a number of tokens that comes again builds no graph.
    ///
    /// # Errors
    /// As for [`DecodeStep::call`].
    pub fn step(
        &mut self,
        tokens: &impl TensorOf<shape![Batch, Seq], u32>,
    ) -> Result<Tensor<shape![Batch, Vocab]>> {
        let tokens = tokens.tensor();
        self.0.step(tokens)
    }
}

//! Continuing a prompt, a token at a time.

use super::language::{capacity_for, check_length};
use super::session::unseeded_rng;
use super::{Decode, LanguageModel, Sampling, Tokens};
use crate::backend::try_collect;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{DType, Reduction};
use crate::tensor::{Rng, on_no_device};

/// The most tokens of a prompt that go through the model at once, which bounds the memory.
const CHUNK: usize = 512;

/// The tokens that follow a prompt, each computed when it is asked for.
pub struct Generation<'a> {
    model: &'a dyn LanguageModel,
    decode: Decode<'a>,
    capacity: usize,
    /// The prompt, and what has followed it.
    tokens: Vec<u32>,
    /// How many of them the model has seen.
    seen: usize,
    limit: usize,
    ends: Vec<u32>,
    sampling: Sampling,
    rng: Rng,
}

crate::opaque::debug_as_name!([] Generation<'_>);

impl<'a> Generation<'a> {
    /// Up to `most` tokens, and fewer if the context is full before that. Without a [`seed`](Self::seed), each
    /// generation samples its own.
    ///
    /// The caches are made for that many at once, so with a long context `most` decides the memory.
    ///
    /// # Errors
    /// If the prompt is empty or longer than the context, or a setting is out of range.
    pub fn new(
        model: &'a dyn LanguageModel,
        prompt: &[u32],
        most: usize,
        sampling: Sampling,
    ) -> Result<Self> {
        check_length(prompt.len(), 1, model.context(), 0)?;
        sampling.check()?;
        // The last token is never fed back, so it needs no room.
        let limit = prompt.len().saturating_add(most).min(model.context().saturating_add(1));
        let capacity = capacity(model, prompt.len(), limit);
        Ok(Self {
            model,
            decode: model.decode(capacity),
            capacity,
            tokens: try_collect(prompt.iter().copied())?,
            seen: 0,
            limit,
            ends: Vec::new(),
            sampling,
            rng: unseeded_rng(),
        })
    }

    /// One seed always gives the same tokens.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { rng: Rng::new(seed), ..self }
    }

    /// Stops at any of these tokens, such as a model's [`end_tokens`](super::ModelFiles::end_tokens), without giving it.
    #[must_use]
    pub fn stop_at(self, ends: Vec<u32>) -> Self {
        Self { ends, ..self }
    }

    fn choose(&mut self) -> Result<u32> {
        if self.tokens.len() > self.capacity {
            self.capacity = capacity(self.model, self.tokens.len(), self.limit);
            self.decode = self.model.decode(self.capacity);
            self.seen = 0;
        }
        let mut chosen = Choice::Among(Vec::new());
        for chunk in self.tokens[self.seen..].chunks(CHUNK) {
            let tokens: Tokens = on_no_device(chunk.to_vec(), &[1, chunk.len()]);
            // A prompt comes once, so compiling a step for it would not pay.
            let scores =
                if self.seen == 0 { self.decode.feed(&tokens) } else { self.decode.step(&tokens)? };
            let picks_there = self.sampling.is_greedy() && scores.device().is_gpu();
            chosen =
                if picks_there { Choice::likeliest(scores.node())? } else { Choice::Among(scores.to_vec()?) };
        }
        self.seen = self.tokens.len();
        match chosen {
            Choice::Among(logits) => self.sampling.choose(&logits, &self.tokens, &mut self.rng),
            Choice::Made { token, score } if score.is_finite() => Ok(token),
            Choice::Made { score, .. } => Err(Error::non_finite_logits(score)),
        }
    }
}

/// For a sequence of `len` tokens that will have up to `limit`.
fn capacity(model: &dyn LanguageModel, len: usize, limit: usize) -> usize {
    // Rounded up, so that requests of about one length share their plans.
    capacity_for(model, len, (limit - 1).checked_next_multiple_of(256).unwrap_or(limit))
}

/// What the host reads of a token's scores.
enum Choice {
    Among(Vec<f32>),
    Made { token: u32, score: f32 },
}

impl Choice {
    /// It is found where the scores lie, which spares a GPU sending all of them.
    fn likeliest(scores: &Node) -> Result<Self> {
        let parts = [scores.position_of(Reduction::Max, &[1]), scores.reduce(Reduction::Max, &[1])];
        let both = Node::concat(&parts.map(|part| part.cast(DType::F64)).each_ref(), 1).array()?;
        Ok(Self::Made { token: both.get::<f64>(0) as u32, score: both.get::<f64>(1) as f32 })
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        let chosen = (self.tokens.len() < self.limit).then(|| self.choose())?;
        match chosen {
            Ok(token) if !self.ends.contains(&token) => self.tokens.push(token),
            _ => self.limit = 0,
        }
        Some(chosen).filter(|chosen| self.limit > 0 || chosen.is_err())
    }
}

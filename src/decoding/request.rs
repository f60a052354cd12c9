//! What to generate.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};

use super::Sampling;
use crate::error::Result;
use crate::tensor::Rng;

/// How many tokens to generate, and how to choose them.
#[derive(Clone, Debug)]
pub struct Request {
    pub(super) max_tokens: usize,
    sampling: Sampling,
    ends: Vec<u32>,
    suppressed_at_first: Vec<u32>,
    /// Without a seed it is made for the first token, so that clones of a request differ too.
    rng: Option<Rng>,
    pub(super) generated: usize,
    pub(super) has_met_an_end: bool,
    pub(super) has_failed: bool,
}

/// Why a request has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "FinishReason")]
pub enum Ending {
    /// One of its end tokens came.
    EndToken,
    /// It has as many tokens as it asked for.
    Limit,
}

impl Request {
    /// For up to `max_tokens`. Without a [`seed`](Self::seed), each request and each clone of one samples its own.
    pub fn new(max_tokens: usize, sampling: Sampling) -> Self {
        Self {
            max_tokens,
            sampling,
            ends: Vec::new(),
            suppressed_at_first: Vec::new(),
            rng: None,
            generated: 0,
            has_met_an_end: false,
            has_failed: false,
        }
    }

    /// One seed always gives the same tokens.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { rng: Some(Rng::new(seed)), ..self }
    }

    /// Stops at any of these tokens, such as a model's [`end_tokens`](crate::models::ModelFiles::end_tokens).
    #[must_use]
    pub fn stop_at(self, ends: Vec<u32>) -> Self {
        Self { ends, ..self }
    }

    /// The tokens that it stops at.
    pub fn end_tokens(&self) -> &[u32] {
        &self.ends
    }

    /// Never begins with one of these tokens.
    #[must_use]
    pub fn begin_suppress_tokens(self, suppressed_at_first: Vec<u32>) -> Self {
        Self { suppressed_at_first, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        self.sampling.check()
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        if self.has_met_an_end {
            Some(Ending::EndToken)
        } else {
            (self.generated >= self.max_tokens).then_some(Ending::Limit)
        }
    }

    /// As it is before the next token.
    pub(super) fn rng(&mut self) -> &mut Rng {
        // The standard library keys each of its hashers anew, from the system's randomness.
        self.rng.get_or_insert_with(|| Rng::new(RandomState::new().hash_one(())))
    }

    pub(super) fn next_sampling(&self) -> Cow<'_, Sampling> {
        let mut sampling = Cow::Borrowed(&self.sampling);
        if self.generated == 0 && !self.suppressed_at_first.is_empty() {
            sampling.to_mut().suppressed.extend(&self.suppressed_at_first);
        }
        sampling
    }

    /// Counts a token that has been chosen, and the random number that it took.
    pub(super) fn take(&mut self, token: u32) {
        self.rng().uniform();
        self.generated += 1;
        self.has_met_an_end = self.ends.contains(&token);
    }
}

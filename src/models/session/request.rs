//! What to generate.

use std::hash::{BuildHasher, RandomState};

use crate::error::Result;
use crate::models::Sampling;
use crate::tensor::Rng;

/// How many tokens to generate, and how to choose them.
#[derive(Clone, Debug)]
pub struct Request {
    left: usize,
    sampling: Sampling,
    ends: Vec<u32>,
    /// Without a seed it is made for the first token, so that clones of a request differ too.
    rng: Option<Rng>,
}

/// Why a request has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// One of its end tokens came.
    EndToken,
    /// It has as many tokens as it asked for.
    Limit,
}

impl Request {
    /// For up to `most` tokens. Without a [`seed`](Self::seed), each request and each clone of one samples its own.
    pub fn new(most: usize, sampling: Sampling) -> Self {
        Self { left: most, sampling, ends: Vec::new(), rng: None }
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

    pub(in crate::models) fn check(&self) -> Result<()> {
        self.sampling.check()
    }

    pub(in crate::models) fn most(&self) -> usize {
        self.left
    }

    pub(in crate::models) fn is_spent(&self) -> bool {
        self.left == 0
    }

    pub(in crate::models) fn ends_at(&self, token: u32) -> bool {
        self.ends.contains(&token)
    }

    pub(in crate::models) fn choose(&mut self, scores: &[f32], earlier: &[u32]) -> Result<u32> {
        let rng = self.rng.get_or_insert_with(unseeded_rng);
        let token = self.sampling.choose(scores, earlier, rng)?;
        self.left -= 1;
        Ok(token)
    }
}

/// Another one on each call, and in each process.
pub(in crate::models) fn unseeded_rng() -> Rng {
    // The standard library keys each of its hashers anew, from the system's randomness.
    Rng::new(RandomState::new().hash_one(()))
}

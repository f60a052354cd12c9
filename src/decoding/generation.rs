//! Continuing a prompt with a model that is only borrowed.

use super::engine::{Engine, Model};
use super::sequence::Sequence;
use super::{LanguageModel, Request, Sampling};
use crate::error::Result;
use crate::ir::DType;

/// The cache has room for so many new tokens from the start, and grows if more come.
const RESERVED_TOKENS: usize = 1024;

/// The tokens that follow a prompt, each computed when it is asked for. It is a [`Session`](super::Session) of one request.
pub struct Generation<'a> {
    engine: Engine<'a>,
    sequence: Sequence,
    request: Request,
}

crate::opaque::debug_as_name!([] Generation<'_>);

impl<'a> Generation<'a> {
    /// Up to `max_tokens`, and fewer if the context is full before that. Without a [`seed`](Self::seed), each
    /// generation samples its own.
    ///
    /// # Errors
    /// If the prompt is empty, longer than the context or has an unknown token, if a setting is out of range, or if the
    /// model fails.
    pub fn new(
        model: &'a dyn LanguageModel,
        prompt: &[u32],
        max_tokens: usize,
        sampling: Sampling,
    ) -> Result<Self> {
        Self::for_request(model, prompt, Request::new(max_tokens, sampling))
    }

    /// The same for a request that is already made.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn for_request(model: &'a dyn LanguageModel, prompt: &[u32], mut request: Request) -> Result<Self> {
        let engine = Engine::new(Model::Borrowed(model), DType::F32);
        let mut sequence = Sequence::default();
        engine.set_tokens(&mut sequence, 0, prompt)?;
        engine.check_length(&sequence)?;
        request.check()?;
        // The last token is never read, so it needs no room.
        request.max_tokens = request.max_tokens.min((model.context() - prompt.len()).saturating_add(1));
        // Rounded up, so that requests of about one length share their plans.
        let tokens = (prompt.len() + request.max_tokens.min(RESERVED_TOKENS)).next_multiple_of(256);
        engine.with_runner(|runner| runner.cache.reserve(tokens, 1))?;
        Ok(Self { engine, sequence, request })
    }

    /// One seed always gives the same tokens.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { request: self.request.seed(seed), ..self }
    }

    /// Stops at any of these tokens, such as a model's [`end_tokens`](crate::models::ModelFiles::end_tokens), without giving it.
    #[must_use]
    pub fn stop_at(self, ends: Vec<u32>) -> Self {
        Self { request: self.request.stop_at(ends), ..self }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        self.engine.next_token(&mut self.sequence, &mut self.request)
    }
}

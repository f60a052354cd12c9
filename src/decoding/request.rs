//! What to generate.

use std::fmt::Debug;

use super::Sampling;
use crate::error::{Error, Result};

/// The most tokens that a request may have listed beside each of its own.
const MAX_TOP_LOGPROBS: usize = 100;

/// Makes text of tokens as they come. Tokenizers lie in a layer above this one.
pub(crate) trait Detokenizer: Debug + Send + Sync {
    /// The text that `token` settles.
    fn push(&mut self, token: u32) -> Result<String>;

    /// What has been held back.
    fn finish(&mut self) -> Result<String>;

    /// From now on it drops no space, so that the text is the one that a constraint sees.
    fn keep_spaces(&mut self);

    fn duplicate(&self) -> Box<dyn Detokenizer>;
}

/// Says which tokens may come next, as a grammar does.
pub(crate) trait Constraint: Debug + Send + Sync {
    fn allows(&mut self, token: u32) -> Result<bool>;

    /// Sets the logit of each token that it does not allow to minus infinity.
    fn mask(&mut self, logits: &mut [f32]) -> Result<()>;

    /// Whether the text may end here.
    fn can_end(&mut self) -> Result<bool>;

    /// Takes a token that it allows, and says whether the text must end with it.
    fn push(&mut self, token: u32) -> Result<bool>;

    fn duplicate(&self) -> Box<dyn Constraint>;
}

impl Clone for Box<dyn Detokenizer> {
    fn clone(&self) -> Self {
        self.duplicate()
    }
}

impl Clone for Box<dyn Constraint> {
    fn clone(&self) -> Self {
        self.duplicate()
    }
}

/// How many tokens to generate, how to choose them, and what to tell of them in its [`Reply`](super::Reply).
#[derive(Clone, Debug)]
pub struct Request {
    pub(super) max_tokens: usize,
    pub(super) sampling: Sampling,
    pub(super) ends: Vec<u32>,
    pub(super) seed: Option<u64>,
    pub(super) logprobs: Option<usize>,
    pub(super) prompt_logprobs: Option<usize>,
    pub(crate) decoder: Option<Box<dyn Detokenizer>>,
    pub(crate) constraint: Option<Box<dyn Constraint>>,
}

impl Request {
    /// For up to `max_tokens`. Without a [`seed`](Self::seed), each request and each clone of one samples its own.
    pub fn new(max_tokens: usize, sampling: Sampling) -> Self {
        Self {
            max_tokens,
            sampling,
            ends: Vec::new(),
            seed: None,
            logprobs: None,
            prompt_logprobs: None,
            decoder: None,
            constraint: None,
        }
    }

    /// One seed always gives the same tokens.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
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

    /// Stops as soon as the reply's text has one of these, which is then cut off. They may span tokens, and take the place of
    /// those in a model's files. There may be 64, of up to 1,024 bytes each. The request needs a decoder, from `decode_with`.
    #[must_use]
    pub fn stop_strings(mut self, stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.sampling.stop_strings = stops.into_iter().map(Into::into).collect();
        self
    }

    /// Never begins with one of these tokens.
    #[must_use]
    pub fn begin_suppress_tokens(mut self, suppressed_at_first: Vec<u32>) -> Self {
        self.sampling.suppressed_at_first = suppressed_at_first;
        self
    }

    /// Reports the log-probability of each token, and of the `top` likeliest in its place, which may be up to 100.
    #[must_use]
    #[doc(alias = "top_logprobs")]
    pub fn logprobs(self, top: usize) -> Self {
        Self { logprobs: Some(top), ..self }
    }

    /// The same for the prompt's tokens. The model then reads all of them, whatever it has cached, and runs its head on each.
    /// With a `max_tokens` of 0, it only scores the prompt.
    #[must_use]
    pub fn prompt_logprobs(self, top: usize) -> Self {
        Self { prompt_logprobs: Some(top), ..self }
    }

    /// For a model with so many tokens, if it says that.
    pub(super) fn check(&self, vocabulary: Option<usize>) -> Result<()> {
        self.sampling.check()?;
        self.sampling.check_tokens(vocabulary.unwrap_or(usize::MAX))?;
        let top = self.logprobs.max(self.prompt_logprobs).unwrap_or(0);
        Error::check_setting(
            "the number of top logprobs",
            top as f64,
            top <= MAX_TOP_LOGPROBS,
            "at most 100",
        )?;
        if self.sampling.stop_strings.is_empty() { Ok(()) } else { self.check_decoder("`stop_strings`") }
    }

    pub(super) fn check_decoder(&self, purpose: &str) -> Result<()> {
        match self.decoder {
            Some(_) => Ok(()),
            None => Err(Error::invalid_input(format_args!(
                "for {purpose}, a request needs a decoder: call `decode_with(tokenizer.decoder(..))` on it"
            ))),
        }
    }
}

//! What a request has brought about.

use super::logits::{Softmax, likelier, likeliest};
use crate::error::{Error, Result};

/// Why a request has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "FinishReason")]
pub enum Ending {
    /// One of its end tokens came.
    EndToken,
    /// It has as many tokens as it asked for.
    Limit,
    /// One of its stop strings came.
    StopString,
    /// Its text matches its guide, which allows no more.
    GuideComplete,
}

/// The text, the log-probabilities and the counts of a request, so far. They only grow, so a reader can keep its own offsets.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub(super) text: String,
    pub(super) logprobs: Vec<TokenLogprobs>,
    pub(super) prompt_logprobs: Vec<TokenLogprobs>,
    pub(super) prompt_tokens: usize,
    pub(super) cached_tokens: usize,
    pub(super) generated_tokens: usize,
    pub(super) ending: Option<Ending>,
    pub(super) stop_string: Option<String>,
}

impl Reply {
    /// The text that is settled, if the request has a decoder. The start of a character or of a stop string is held back
    /// until the rest is known. Neither a stop string nor an end token is part of it.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// One for each token but an end token, if the request [asks for them](super::Request::logprobs).
    pub fn logprobs(&self) -> &[TokenLogprobs] {
        &self.logprobs
    }

    /// One for each token of the prompt but the first, if the request [asks for them](super::Request::prompt_logprobs).
    pub fn prompt_logprobs(&self) -> &[TokenLogprobs] {
        &self.prompt_logprobs
    }

    /// The tokens that the session had when the request began.
    #[doc(alias = "usage")]
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// Those of them that the model did not have to read, since this session or another had read them.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// The tokens that have been added to the session, an end token too.
    #[doc(alias = "completion_tokens")]
    pub fn generated_tokens(&self) -> usize {
        self.generated_tokens
    }

    /// `None` while it goes on, and if it has failed or was cancelled.
    #[doc(alias = "finish_reason")]
    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    /// The stop string that has ended it.
    pub fn stop_string(&self) -> Option<&str> {
        self.stop_string.as_deref()
    }
}

/// The natural logarithm of a token's probability by the model's own logits, before any penalty, guide or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenLogprobs {
    /// The token that came.
    pub token: u32,
    /// Its log-probability.
    pub logprob: f32,
    /// The likeliest tokens in its place with their log-probabilities, the highest first.
    pub top: Vec<(u32, f32)>,
}

impl TokenLogprobs {
    pub(super) fn of(token: u32, logits: &[f32], top: usize) -> Result<Self> {
        let softmax = Softmax::of(logits, 1.0)?;
        let log_total = libm::log(softmax.total(logits));
        let logprob = |logit: f32| (softmax.log_weight(logit.into()) - log_total) as f32;
        let own = *logits.get(token as usize).ok_or_else(|| Error::unknown_token(token, logits.len()))?;
        let mut likeliest = likeliest(logits, top, f32::NEG_INFINITY)?;
        likeliest.sort_unstable_by(likelier);
        let top = likeliest.iter().map(|&(token, logit)| (token, logprob(logit))).collect();
        Ok(Self { token, logprob: logprob(own), top })
    }
}

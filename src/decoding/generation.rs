//! A request that runs alone.

use super::engine::{Engine, Model};
use super::job::Job;
use super::sequence::Sequence;
use super::{LanguageModel, Reply, Request, Sampling, Session};
use crate::error::Result;
use crate::ir::DType;

/// The cache has room for so many new tokens from the start, and grows if more come.
const RESERVED_TOKENS: usize = 1024;

/// The tokens that follow a prompt, each computed when it is asked for. It continues a [`Session`], or has a cache of its own
/// and only borrows a model.
pub struct Generation<'a> {
    source: Source<'a>,
    job: Job,
}

enum Source<'a> {
    Own(Box<(Engine<'a>, Sequence)>),
    Session(&'a mut Session),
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
        engine.check_request(&sequence, &request)?;
        // The last token is never read, so it needs no room.
        request.max_tokens = request.max_tokens.min((model.context() - prompt.len()).saturating_add(1));
        // Rounded up, so that requests of about one length share their plans.
        let tokens = (prompt.len() + request.max_tokens.min(RESERVED_TOKENS)).next_multiple_of(256);
        engine.with_runner(|runner| runner.cache.reserve(tokens, 1))?;
        let job = Job::begin(request, &mut sequence);
        Ok(Self { source: Source::Own(Box::new((engine, sequence))), job })
    }

    pub(super) fn in_session(session: &'a mut Session, request: Request) -> Self {
        let job = Job::begin(request, &mut session.sequence);
        Self { source: Source::Session(session), job }
    }

    /// One seed always gives the same tokens.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.job.request.seed = Some(seed);
        self
    }

    /// Stops at any of these tokens, such as a model's [`end_tokens`](crate::models::ModelFiles::end_tokens), without giving it.
    #[must_use]
    pub fn stop_at(mut self, ends: Vec<u32>) -> Self {
        self.job.request.ends = ends;
        self
    }

    /// The text, the log-probabilities and the counts so far.
    pub fn reply(&self) -> &Reply {
        match &self.source {
            Source::Own(own) => &own.1.reply,
            Source::Session(session) => session.reply(),
        }
    }

    /// The reply's text in place of its tokens, piece by piece as it settles. The request needs a decoder, from `decode_with`.
    pub fn text(mut self) -> impl Iterator<Item = Result<String>> + use<'a> {
        let refusal = self.job.request.check_decoder("its text").err();
        self.job.has_failed |= refusal.is_some();
        let mut given = 0;
        let pieces = std::iter::from_fn(move || {
            loop {
                let has_ended = match self.next() {
                    Some(Err(error)) => return Some(Err(error)),
                    item => item.is_none(),
                };
                let piece = &self.reply().text[given..];
                given += piece.len();
                if has_ended || !piece.is_empty() {
                    return (!piece.is_empty()).then(|| Ok(piece.to_owned()));
                }
            }
        });
        refusal.map(Err).into_iter().chain(pieces)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        match &mut self.source {
            Source::Own(own) => own.0.next_token(&mut own.1, &mut self.job),
            Source::Session(session) => session.engine.next_token(&mut session.sequence, &mut self.job),
        }
    }
}

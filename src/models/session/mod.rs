//! Sequences that own their caches, alone or in batches, as a service needs them.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use shapewise::models::session::{Request, Session};
//! use shapewise::models::{ModelFiles, Sampling, load_language_model};
//! use shapewise::{Precision, Result};
//!
//! let model = Arc::from(load_language_model(&ModelFiles::open("model.gguf")?, Precision::Stored)?);
//! let mut session = Session::new(model);
//! session.push(&[1, 4093, 198])?;
//! let reply = session.generate(Request::new(20, Sampling::greedy())).collect::<Result<Vec<u32>>>()?;
//! # Ok::<(), shapewise::Error>(())
//! ```

mod batch;
mod engine;
mod fallback;
mod request;
mod runner;
mod scores;
mod sequence;

use std::sync::Arc;

pub use batch::{Event, SessionBatch, Ticket};
use engine::Engine;
pub(super) use request::unseeded_rng;
pub use request::{Ending, Request};
use sequence::Sequence;

use super::LanguageModel;
use super::language::check_length;
use crate::Precision;
use crate::backend::try_collect;
use crate::error::{Error, Result};
use crate::ir::DType;

/// One sequence of tokens, and what the model remembers of them. It grows as needed, and can go to another thread.
///
/// Tokens go through the model only when scores are needed. After any error the session is as it was, and can go on.
pub struct Session {
    engine: Arc<Engine>,
    sequence: Sequence,
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Session of {} tokens", self.tokens().len())
    }
}

impl Session {
    /// With no tokens. It builds the model's graphs as it needs them, and shares them with its [forks](Self::fork).
    pub fn new(model: Arc<dyn LanguageModel>) -> Self {
        Self { engine: Arc::new(Engine::new(model)), sequence: Sequence::new(DType::F32) }
    }

    /// With its keys and values in `F16` or `BF16`, which take half the memory of `F32`, and are faster.
    ///
    /// # Errors
    /// For any other precision.
    pub fn cache_in(mut self, precision: Precision) -> Result<Self> {
        let dtype = match precision {
            Precision::F32 => DType::F32,
            Precision::F16 => DType::F16,
            Precision::BF16 => DType::BF16,
            other => {
                return Err(Error::custom(format_args!(
                    "a cache is f32, f16 or bf16, and cannot be {other}"
                )));
            }
        };
        let tokens = std::mem::take(&mut self.sequence.tokens);
        self.sequence = Sequence::new(dtype);
        self.sequence.tokens = tokens;
        Ok(self)
    }

    /// All that have been pushed or generated.
    pub fn tokens(&self) -> &[u32] {
        &self.sequence.tokens
    }

    /// Adds tokens at the end.
    ///
    /// # Errors
    /// If one is not in the vocabulary, or the context cannot hold them.
    pub fn push(&mut self, tokens: &[u32]) -> Result<()> {
        self.replace_from(self.tokens().len(), tokens)
    }

    /// Replaces all its tokens, and keeps what it remembers of the start that the old and the new share. So each turn
    /// of a chat can set the whole conversation, and only the new part is read.
    ///
    /// # Errors
    /// As for [`push`](Self::push).
    pub fn set_tokens(&mut self, tokens: &[u32]) -> Result<()> {
        let shared = self.tokens().iter().zip(tokens).take_while(|(old, new)| old == new).count();
        self.replace_from(shared, &tokens[shared..])
    }

    fn replace_from(&mut self, start: usize, tokens: &[u32]) -> Result<()> {
        let model = &self.engine.model;
        check_length(start + tokens.len(), 0, model.context(), 0)?;
        let vocabulary = model.vocabulary().unwrap_or(usize::MAX);
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::unknown_token(token, vocabulary));
        }
        let room = self.sequence.tokens.try_reserve(tokens.len());
        room.map_err(|_| Error::out_of_memory(size_of_val(tokens)))?;
        self.rewind(start);
        self.sequence.tokens.extend(tokens);
        Ok(())
    }

    /// Keeps only the first `len` tokens.
    pub fn rewind(&mut self, len: usize) {
        self.sequence.truncate(len);
    }

    /// Has the model read its tokens now, so that forks need not each do that.
    ///
    /// # Errors
    /// If the model fails, as when memory runs out.
    pub fn prefill(&mut self) -> Result<()> {
        while self.sequence.unread(&*self.engine.model) > 1 {
            self.engine.step(&mut [&mut self.sequence], false)?;
        }
        Ok(())
    }

    /// A session with the same tokens that goes on by itself. The two share the cache of what has been read so far.
    #[must_use]
    pub fn fork(&self) -> Self {
        Self { engine: self.engine.clone(), sequence: self.sequence.fork() }
    }

    /// A score for each token that may come next.
    ///
    /// # Errors
    /// If it has no tokens or its context is full, or the model fails.
    pub fn scores(&mut self) -> Result<Vec<f32>> {
        self.with_scores(|scores, _| try_collect(scores.iter().copied()))
    }

    fn check_room(&self) -> Result<()> {
        check_length(self.tokens().len(), 1, self.engine.model.context(), 0)
    }

    fn with_scores<R>(&mut self, read: impl FnOnce(&[f32], &[u32]) -> Result<R>) -> Result<R> {
        self.check_room()?;
        loop {
            if let Some(scores) = self.engine.step(&mut [&mut self.sequence], true)?.remove(0) {
                return scores.read(|scores| read(scores, self.tokens()));
            }
        }
    }

    /// The tokens that follow, each computed when it is asked for and added to the session. An end token is added too,
    /// but not given. If the context is full before the request has ended, the last item is an error.
    pub fn generate(&mut self, mut request: Request) -> impl Iterator<Item = Result<u32>> {
        let mut is_first = true;
        let mut has_ended = false;
        std::iter::from_fn(move || {
            if std::mem::take(&mut is_first)
                && let Err(refusal) = request.check().and_then(|()| self.check_room())
            {
                has_ended = true;
                return Some(Err(refusal));
            }
            if has_ended || request.is_spent() {
                return None;
            }
            let chosen = self.with_scores(|scores, earlier| request.choose(scores, earlier));
            self.sequence.tokens.extend(chosen.as_ref());
            let is_end = chosen.as_ref().is_ok_and(|&token| request.ends_at(token));
            has_ended = is_end || chosen.is_err();
            (!is_end).then_some(chosen)
        })
    }
}

//! One sequence that owns its cache.

use std::sync::Arc;

use super::engine::{Engine, Model, cache_type};
use super::sequence::Sequence;
use super::{Generation, LanguageModel, Reply, Request};
use crate::Precision;
use crate::error::Result;
use crate::ir::DType;

/// One sequence of tokens, and what the model remembers of them. It grows as needed, and can go to another thread.
///
/// Tokens go through the model only when logits are needed. After any error the session is as it was, and can go on.
pub struct Session {
    pub(super) engine: Arc<Engine<'static>>,
    pub(super) sequence: Sequence,
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Session of {} tokens", self.tokens().len())
    }
}

impl Session {
    /// With no tokens. It makes a cache and the model's graphs as it needs them, and shares them with its [forks](Self::fork).
    pub fn new(model: Arc<dyn LanguageModel>) -> Self {
        Self {
            engine: Arc::new(Engine::new(Model::Shared(model), DType::F32)),
            sequence: Sequence::default(),
        }
    }

    /// With its keys and values in `F16` or `BF16`, which take half the memory of `F32`, and are faster.
    ///
    /// # Errors
    /// For any other precision.
    pub fn cache_in(mut self, precision: Precision) -> Result<Self> {
        let dtype = cache_type(precision)?;
        if dtype != self.engine.dtype {
            self.sequence.forget();
            self.engine = Arc::new(Engine::new(self.engine.model.clone(), dtype));
        }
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
        let end = self.tokens().len();
        self.engine.set_tokens(&mut self.sequence, end, tokens)
    }

    /// Replaces all its tokens, and keeps what it remembers of the start that the old and the new share. So each turn
    /// of a chat can set the whole conversation, and only the new part is read.
    ///
    /// # Errors
    /// As for [`push`](Self::push).
    pub fn set_tokens(&mut self, tokens: &[u32]) -> Result<()> {
        let shared = self.tokens().iter().zip(tokens).take_while(|(old, new)| old == new).count();
        self.engine.set_tokens(&mut self.sequence, shared, &tokens[shared..])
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
        while self.prefill_step()? > 0 {}
        Ok(())
    }

    /// One step of [`prefill`](Self::prefill), of a size that suits the device, and the number of tokens that are then left.
    /// Between steps you can report progress or give up, and what has been read stays read.
    ///
    /// # Errors
    /// As for that.
    pub fn prefill_step(&mut self) -> Result<usize> {
        // The last token is read for its logits, which a fork may not need.
        let left = |sequence: &Sequence| sequence.tokens.len().saturating_sub(sequence.read + 1);
        if left(&self.sequence) > 0 {
            self.engine.check_length(&self.sequence)?;
            self.engine.with_runner(|runner| runner.step(&mut [&mut self.sequence], false))?;
        }
        Ok(left(&self.sequence))
    }

    /// A session with the same tokens that goes on by itself. The two share the cache of what has been read so far.
    #[must_use]
    pub fn fork(&self) -> Self {
        Self { engine: self.engine.clone(), sequence: self.sequence.fork() }
    }

    /// The logit of each token that may come next.
    ///
    /// # Errors
    /// If it has no tokens or more than the context, as after generating to its end, or the model fails.
    #[doc(alias = "logits")]
    pub fn scores(&mut self) -> Result<Vec<f32>> {
        self.engine.check_length(&self.sequence)?;
        loop {
            if let Some(logits) = &self.sequence.logits {
                return logits.on_host()?.to_vec();
            }
            self.engine.with_runner(|runner| runner.step(&mut [&mut self.sequence], true))?;
        }
    }

    /// The tokens that follow, each computed when it is asked for and added to the session. An end token is added too,
    /// but not given. If the context is full before the request has ended, the last item is an error.
    pub fn generate(&mut self, request: Request) -> Generation<'_> {
        Generation::in_session(self, request)
    }

    /// The text, the log-probabilities and the counts of its last request, alone or in a batch.
    pub fn reply(&self) -> &Reply {
        &self.sequence.reply
    }
}

//! A model with its cache and its compiled steps, of which sessions, batches and generations are uses.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::paged_cache::Limits;
use super::pages::lock;
use super::runner::Runner;
use super::sequence::Sequence;
use super::{LanguageModel, check_length};
use crate::Precision;
use crate::error::{Error, Result};
use crate::ir::DType;

#[derive(Clone)]
pub(super) enum Model<'a> {
    Shared(Arc<dyn LanguageModel + 'a>),
    Borrowed(&'a (dyn LanguageModel + 'a)),
}

impl<'a> Deref for Model<'a> {
    type Target = dyn LanguageModel + 'a;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Shared(model) => &**model,
            Self::Borrowed(model) => *model,
        }
    }
}

/// The type of a cache in this precision.
pub(super) fn cache_type(precision: Precision) -> Result<DType> {
    match precision {
        Precision::F32 => Ok(DType::F32),
        Precision::F16 => Ok(DType::F16),
        Precision::BF16 => Ok(DType::BF16),
        other => Err(Error::unsupported(format_args!("a cache is f32, f16 or bf16, and cannot be {other}"))),
    }
}

/// A model with a paged cache and compiled steps. Threads that share one take turns, a step at a time.
pub(super) struct Engine<'a> {
    pub model: Model<'a>,
    pub dtype: DType,
    /// For the cache, which takes them over whenever it is used.
    limits: Mutex<Limits>,
    /// Held while waiting for the runner, so that a thread which has just had its turn cannot pass those that wait.
    queue: Mutex<()>,
    /// Made when it is first needed.
    runner: Mutex<Option<Runner<'a>>>,
    /// Whether a thread has ever had to wait for its turn.
    is_contended: AtomicBool,
    /// For steps that cannot use the pool of the thread that asks for them. Made when it is first needed.
    own_pool: Mutex<Option<ThreadPool>>,
}

impl<'a> Engine<'a> {
    pub fn new(model: Model<'a>, dtype: DType) -> Self {
        Self {
            model,
            dtype,
            limits: Mutex::default(),
            queue: Mutex::default(),
            runner: Mutex::default(),
            is_contended: AtomicBool::new(false),
            own_pool: Mutex::default(),
        }
    }

    pub fn set_limits(&self, limits: Limits) {
        *lock(&self.limits) = limits;
    }

    pub fn with_runner<R: Send>(&self, work: impl FnOnce(&mut Runner<'a>) -> Result<R> + Send) -> Result<R> {
        let place_in_queue = lock(&self.queue);
        let mut guard = self.runner.try_lock().unwrap_or_else(|error| {
            drop(error);
            self.is_contended.store(true, Relaxed);
            lock(&self.runner)
        });
        drop(place_in_queue);
        let runner = match &mut *guard {
            Some(runner) => runner,
            None => guard.insert(Runner::new(&self.model, self.dtype)?),
        };
        runner.cache.set_limits(*lock(&self.limits));
        // Threads of rayon's that wait for their turn cannot help with this one. And one that waits within a host op takes up
        // other jobs, such as a fork's step, which would wait for this step for ever.
        let is_on_rayon = rayon::current_thread_index().is_some();
        if is_on_rayon && (runner.has_host_ops || self.is_contended.load(Relaxed)) {
            return self.in_own_pool(|| work(runner));
        }
        work(runner)
    }

    fn in_own_pool<R: Send>(&self, work: impl FnOnce() -> Result<R> + Send) -> Result<R> {
        let mut guard = lock(&self.own_pool);
        let pool = match &mut *guard {
            Some(pool) => pool,
            None => {
                let builder = ThreadPoolBuilder::new().num_threads(rayon::current_num_threads());
                guard.insert(builder.build().map_err(Error::model_failed)?)
            }
        };
        // From a plain thread, since this one would take up other jobs while it waits in `install`.
        let outcome = std::thread::scope(|scope| scope.spawn(|| pool.install(work)).join());
        outcome.unwrap_or_else(|payload| std::panic::resume_unwind(payload))
    }

    /// Fails unless the model can give logits for `sequence`.
    pub fn check_length(&self, sequence: &Sequence) -> Result<()> {
        check_length(sequence.tokens.len(), 1, self.model.context(), 0)
    }

    /// Replaces the tokens from `start` on. After an error the sequence is as it was.
    pub fn set_tokens(&self, sequence: &mut Sequence, start: usize, tokens: &[u32]) -> Result<()> {
        check_length(start + tokens.len(), 0, self.model.context(), 0)?;
        let vocabulary = self.model.vocabulary().unwrap_or(usize::MAX);
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::unknown_token(token, vocabulary));
        }
        sequence.tokens.try_reserve(tokens.len()).map_err(|_| Error::out_of_memory(size_of_val(tokens)))?;
        sequence.truncate(start);
        sequence.extend(tokens);
        Ok(())
    }

    /// Moves what `other`, an engine of the same model, has kept of `sequence` into this one's cache. After an error the
    /// sequence is as it was.
    pub fn adopt(&self, sequence: &mut Sequence, other: &Self) -> Result<()> {
        let mut tables = sequence.tables.clone();
        for (group, table) in tables.iter_mut().enumerate() {
            let allocator = self.with_runner(|runner| Ok(runner.cache.groups[group].allocator.clone()))?;
            let missing = table.pages.iter().filter(|page| page.copy_among(&allocator).is_none()).count();
            self.with_runner(|runner| runner.cache.make_room(group, missing, missing + 1))?;
            for page in &mut table.pages {
                let copy = match page.copy_among(&allocator) {
                    Some(copy) => copy,
                    None => {
                        let contents = other.with_runner(|runner| runner.cache.read_page(group, page))?;
                        self.with_runner(|runner| runner.cache.page_with(group, &contents))?
                    }
                };
                page.note_copy(&copy);
                *page = copy;
            }
        }
        sequence.tables = tables;
        Ok(())
    }
}

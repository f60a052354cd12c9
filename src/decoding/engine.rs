//! The token loop, of which sessions, batches and generations are uses.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::pages::lock;
use super::runner::Runner;
use super::sampler::{Choice, choose_on_host};
use super::sequence::Sequence;
use super::{LanguageModel, Request, check_length};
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

/// A sequence, and what is to be generated after it.
pub(super) type Task<'t> = (&'t mut Sequence, &'t mut Request);

/// A model with a paged cache and compiled steps. Threads that share one take turns, a step at a time.
pub(super) struct Engine<'a> {
    pub model: Model<'a>,
    pub dtype: DType,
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
            queue: Mutex::default(),
            runner: Mutex::default(),
            is_contended: AtomicBool::new(false),
            own_pool: Mutex::default(),
        }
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

    /// One turn of the loop: it reads on in each sequence, and adds a token to those that it has read to their ends.
    /// Gives `None` for the others.
    pub fn step(&self, tasks: &mut [Task]) -> Result<Vec<Option<Result<u32>>>> {
        let mut sequences: Vec<&mut Sequence> =
            tasks.iter_mut().map(|(sequence, _)| &mut **sequence).collect();
        self.with_runner(|runner| runner.step(&mut sequences, true))?;

        let chosen = if self.model.device().target().has_own_memory {
            self.with_runner(|runner| append_on_device(runner, tasks))?
        } else {
            // Not under the lock: while it waits, a thread of rayon's may take up another session's step.
            let chosen = choose_on_host(&choices(tasks));
            append(tasks, chosen)
        };
        for ((_, request), outcome) in tasks.iter_mut().zip(&chosen) {
            if let Some(Ok(token)) = outcome {
                request.take(*token);
            }
        }
        Ok(chosen)
    }

    /// The next item of a request that runs alone. An end token is added to the sequence, but not given.
    pub fn next_token(&self, sequence: &mut Sequence, request: &mut Request) -> Option<Result<u32>> {
        if request.has_failed {
            return None;
        }
        let outcome = self.try_next_token(sequence, request).transpose();
        request.has_failed = matches!(outcome, Some(Err(_)));
        outcome
    }

    fn try_next_token(&self, sequence: &mut Sequence, request: &mut Request) -> Result<Option<u32>> {
        if request.generated == 0 {
            request.check().and_then(|()| self.check_length(sequence))?;
        }
        while request.ending().is_none() {
            self.check_length(sequence)?;
            if let Some(token) = self.step(&mut [(sequence, request)])?.remove(0).transpose()? {
                return Ok((!request.has_met_an_end).then_some(token));
            }
        }
        Ok(None)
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

/// One for each sequence that has been read to its end.
fn choices<'c>(tasks: &'c mut [Task]) -> Vec<Choice<'c>> {
    let mut choices = Vec::new();
    for (sequence, request) in tasks {
        if let Some(logits) = &sequence.logits {
            choices.push(Choice::new(logits, &sequence.tokens, request));
        }
    }
    choices
}

/// Adds the tokens of those `choices` to their sequences.
fn append(tasks: &mut [Task], chosen: Vec<Result<u32>>) -> Vec<Option<Result<u32>>> {
    let mut chosen = chosen.into_iter();
    let mut outcomes = Vec::new();
    for (sequence, _) in tasks {
        let outcome = if sequence.logits.is_some() { chosen.next() } else { None };
        if let Some(Ok(token)) = outcome {
            sequence.extend(&[token]);
        }
        outcomes.push(outcome);
    }
    outcomes
}

/// Where all are decoding, the pass that reads the new tokens is queued before the host knows them, so the device does not wait.
fn append_on_device(runner: &mut Runner, tasks: &mut [Task]) -> Result<Vec<Option<Result<u32>>>> {
    let chosen = runner.sampler.choose(&choices(tasks))?;
    let goes_on = tasks.iter().any(|(_, request)| request.generated + 1 < request.max_tokens);
    let mut sequences: Vec<&mut Sequence> = tasks.iter_mut().map(|(sequence, _)| &mut **sequence).collect();
    let Some(tokens) =
        chosen.tokens.as_ref().filter(|tokens| goes_on && runner.can_read_ahead(&sequences, tokens))
    else {
        return Ok(append(tasks, chosen.wait()?));
    };
    let earlier_logits: Vec<_> = sequences.iter().map(|sequence| sequence.logits.clone()).collect();
    runner.read_ahead(&mut sequences, tokens);

    let outcomes = chosen.wait();
    for (at, (sequence, logits)) in sequences.into_iter().zip(earlier_logits).enumerate() {
        let last = sequence.tokens.len() - 1;
        if let Ok(Ok(token)) = outcomes.as_ref().map(|all| &all[at]) {
            sequence.tokens[last] = *token;
        } else {
            sequence.truncate(last);
            sequence.logits = logits;
        }
    }
    Ok(outcomes?.into_iter().map(Some).collect())
}

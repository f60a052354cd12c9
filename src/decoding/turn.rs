//! One turn of the token loop: read, choose, append.

use rayon::prelude::*;

use super::engine::Engine;
use super::job::Job;
use super::runner::Runner;
use super::sequence::Sequence;
use super::{Ending, Request};
use crate::backend::Array;
use crate::error::Result;

/// A sequence, and what is being generated after it.
pub(super) struct Task<'t> {
    pub sequence: &'t mut Sequence,
    pub job: &'t mut Job,
    /// The token that a turn has added, or why it could add none.
    pub outcome: Option<Result<u32>>,
}

impl<'t> Task<'t> {
    pub fn new(sequence: &'t mut Sequence, job: &'t mut Job) -> Self {
        Self { sequence, job, outcome: None }
    }

    fn is_ready(&self) -> bool {
        self.sequence.logits.is_some() && self.sequence.reply.ending.is_none()
    }
}

impl Engine<'_> {
    /// Fails unless `request` can begin after `sequence`.
    pub fn check_request(&self, sequence: &Sequence, request: &Request) -> Result<()> {
        request.check(self.model.vocabulary())?;
        self.check_length(sequence)
    }

    /// Reads on in each sequence, and adds a token to those that it has read to their ends. After an error it has added none.
    pub fn step(&self, tasks: &mut [Task]) -> Result<()> {
        self.read(tasks)?;
        let count = tasks.len();
        let has_sampler = self.model.device().target().has_own_memory;
        let ready = tasks.iter_mut().filter(|task| task.is_ready());
        let (mut on_device, on_host): (Vec<_>, Vec<_>) =
            ready.partition(|task| has_sampler && !task.job.needs_host());
        if !on_device.is_empty() {
            let is_whole_step = on_device.len() == count;
            self.with_runner(|runner| append_on_device(runner, &mut on_device, is_whole_step))?;
        }
        // Not under the lock: while it waits, a thread of rayon's may take up another session's step.
        append_on_host(on_host);
        Ok(())
    }

    fn read(&self, tasks: &mut [Task]) -> Result<()> {
        let mut sequences = Vec::new();
        for Task { sequence, job, .. } in tasks.iter_mut() {
            sequence.scoring = job.scoring(&sequence.reply);
            sequences.push(&mut **sequence);
        }
        let outcome = self.with_runner(|runner| runner.step(&mut sequences, true));
        for Task { sequence, job, .. } in tasks {
            sequence.scoring = None;
            job.end_if_idle(&mut sequence.reply);
        }
        outcome
    }

    /// The next item of a request that runs alone. An end token is added to the sequence, but not given.
    pub fn next_token(&self, sequence: &mut Sequence, job: &mut Job) -> Option<Result<u32>> {
        if job.has_failed {
            return None;
        }
        self.try_next_token(sequence, job).inspect_err(|_| job.fail(&mut sequence.reply)).transpose()
    }

    fn try_next_token(&self, sequence: &mut Sequence, job: &mut Job) -> Result<Option<u32>> {
        if sequence.reply.generated_tokens == 0 {
            self.check_request(sequence, &job.request)?;
            job.end_if_idle(&mut sequence.reply);
        }
        while sequence.reply.ending.is_none() {
            self.check_length(sequence)?;
            let mut task = Task::new(sequence, job);
            self.step(std::slice::from_mut(&mut task))?;
            if let Some(token) = task.outcome.transpose()? {
                return Ok((sequence.reply.ending != Some(Ending::EndToken)).then_some(token));
            }
        }
        Ok(None)
    }
}

/// The requests go in parallel, with their masks and their log-probabilities.
fn append_on_host(tasks: Vec<&mut Task>) {
    let logits_of = |task: &&mut Task| task.sequence.logits.as_ref().expect("it has been read").on_host();
    let rows: Vec<Result<Array>> = tasks.iter().map(logits_of).collect();
    tasks.into_par_iter().zip(rows).for_each(|(task, row)| {
        task.outcome = Some(row.and_then(|row| task.job.advance(task.sequence, &row.dense()?)));
    });
}

fn append_on_device(runner: &mut Runner, tasks: &mut [&mut Task], is_whole_step: bool) -> Result<()> {
    let tokens = choose_on_device(runner, tasks, is_whole_step)?;
    for (task, token) in tasks.iter_mut().zip(tokens) {
        task.outcome =
            Some(token.and_then(|token| task.job.take(token, &mut task.sequence.reply).map(|()| token)));
    }
    Ok(())
}

/// Adds a token to each sequence. If they are all of the step's, the pass that reads the new tokens is queued before the host knows
/// them, so the device does not wait.
fn choose_on_device(
    runner: &mut Runner,
    tasks: &mut [&mut Task],
    is_whole_step: bool,
) -> Result<Vec<Result<u32>>> {
    let choices: Vec<_> = tasks.iter().map(|task| task.job.choice(task.sequence)).collect();
    let chosen = runner.sampler.choose(&choices)?;
    let goes_on =
        tasks.iter().any(|task| task.sequence.reply.generated_tokens + 1 < task.job.request.max_tokens);
    let mut sequences: Vec<&mut Sequence> = tasks.iter_mut().map(|task| &mut *task.sequence).collect();
    let can_read_ahead = |tokens: &&_| is_whole_step && goes_on && runner.can_read_ahead(&sequences, tokens);
    let Some(tokens) = chosen.tokens.as_ref().filter(can_read_ahead) else {
        let outcomes = chosen.wait()?;
        for (sequence, outcome) in sequences.into_iter().zip(&outcomes) {
            if let Ok(token) = outcome {
                sequence.extend(&[*token]);
            }
        }
        return Ok(outcomes);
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
    outcomes
}

//! Continuous batching.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::engine::{Engine, Model, cache_type};
use super::job::Job;
use super::paged_cache::Limits;
use super::queue::{Budget, Member, Queue};
use super::scheduler::MAX_SEQUENCES;
use super::turn::Task;
use super::{Ending, LanguageModel, Reply, Request, Session};
use crate::Precision;
use crate::error::{Error, Result};
use crate::ir::DType;

/// `warm_up` reserves the smaller of these.
const WARM_TOKENS: usize = 1 << 15;
const WARM_BYTES: usize = 1 << 30;
/// The default capacity of the prefix cache.
const PREFIX_TOKENS: usize = 8192;

/// Names a request in a [`SessionBatch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

/// What a step has done for a request.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a step has few, and a box would be the user's to open")]
pub enum Event {
    /// Its next token.
    Token(Ticket, u32),
    /// It has left the batch, for this reason. The session has its [`Reply`], and can go on, after an error too.
    Finished(Ticket, Session, Result<Ending>),
}

/// Sessions that go through the model together, each with its own length and sampling. They join and leave between steps,
/// and each gets the tokens that it would get alone, up to rounding.
pub struct SessionBatch {
    /// One for each type of cache among its sessions. The first is that of the batch's own type.
    engines: Vec<Arc<Engine<'static>>>,
    limits: Limits,
    queue: Queue,
    /// Those that ended as they joined, which the next step will report first.
    ended: BTreeMap<Ticket, (Session, Result<Ending>)>,
    tickets: u64,
}

impl std::fmt::Debug for SessionBatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "SessionBatch of {} requests", self.len())
    }
}

impl SessionBatch {
    /// With no requests yet.
    pub fn new(model: Arc<dyn LanguageModel>) -> Self {
        let batch = Self {
            engines: vec![Arc::new(Engine::new(Model::Shared(model), DType::F32))],
            limits: Limits::default(),
            queue: Queue::default(),
            ended: BTreeMap::new(),
            tickets: 0,
        };
        batch.prefix_cache(PREFIX_TOKENS)
    }

    /// Lets the running requests have so many tokens together. The later ones wait, in order.
    ///
    /// A request counts by its length so far. If they outgrow the budget, the newest goes back to wait, and later reads its tokens
    /// again. One whose prompt and `max_tokens` exceed the budget ends at once, with [`Error::CacheFull`]. The pages of a session that
    /// is not running do not count, so drop those that you no longer need.
    #[must_use]
    pub fn cache_budget(self, tokens: usize) -> Self {
        let limits = Limits { budget: Some(tokens), ..self.limits };
        self.with_limits(limits)
    }

    /// Remembers up to so many tokens of its requests, finished ones too, so that a prompt which begins with the same pages of 32
    /// tokens need not read those. The least recently used go first. It is 8,192 at first, and 0 turns it off.
    ///
    /// They give way before the cache would outgrow its budget or what has been reserved.
    #[must_use]
    #[doc(alias = "enable_prefix_caching")]
    pub fn prefix_cache(self, tokens: usize) -> Self {
        let limits = Limits { prefixes: tokens, ..self.limits };
        self.with_limits(limits)
    }

    fn with_limits(self, limits: Limits) -> Self {
        self.engines.iter().for_each(|engine| engine.set_limits(limits));
        Self { limits, ..self }
    }

    /// What a token's keys and values take in the cache.
    ///
    /// # Errors
    /// If the model fails.
    pub fn bytes_per_token(&self) -> Result<usize> {
        self.engines[0].with_runner(|runner| Ok(runner.cache.bytes_per_token()))
    }

    /// For sessions whose caches are [in this precision](Session::cache_in), which [`warm_up`](Self::warm_up) and
    /// [`reserve`](Self::reserve) then prepare for. A session of another precision keeps it, and shares no pass with these.
    ///
    /// # Errors
    /// As for that.
    pub fn cache_in(mut self, precision: Precision) -> Result<Self> {
        let at = self.engine_for(cache_type(precision)?);
        self.engines.swap(0, at);
        Ok(self)
    }

    fn engine_for(&mut self, dtype: DType) -> usize {
        if let Some(at) = self.engines.iter().position(|engine| engine.dtype == dtype) {
            return at;
        }
        let engine = Engine::new(self.engines[0].model.clone(), dtype);
        engine.set_limits(self.limits);
        self.engines.push(Arc::new(engine));
        self.engines.len() - 1
    }

    /// Makes room in the cache for so many tokens, of all its sessions together. Without that the cache doubles whenever it is
    /// full, and each size needs plans of its own. On a CPU, memory counts only once it has been written.
    ///
    /// # Errors
    /// If the memory is not to be had, or the model fails.
    pub fn reserve(&mut self, tokens: usize) -> Result<()> {
        self.engines[0].with_runner(|runner| runner.cache.reserve(tokens, usize::MAX))
    }

    /// Compiles now all that any step will need, so that no request waits for that until the cache has to grow. Unless
    /// [`reserve`](Self::reserve) has come first, it reserves the [budget](Self::cache_budget), or without one 32,768 tokens,
    /// or 1 GiB if that is less.
    ///
    /// # Errors
    /// If the model fails, as when memory runs out.
    pub fn warm_up(&mut self) -> Result<()> {
        self.engines[0].with_runner(|runner| {
            if !runner.cache.is_reserved {
                let tokens = WARM_TOKENS.min(WARM_BYTES / runner.cache.bytes_per_token().max(1));
                runner.cache.reserve(self.limits.budget.unwrap_or(tokens), MAX_SEQUENCES)?;
            }
            runner.warm_up()
        })
    }

    /// Adds a request, for the tokens that [`Session::generate`] would give. One that cannot be served is
    /// [finished](Event::Finished) with its error by the next step.
    pub fn join(&mut self, mut session: Session, request: Request) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        let job = Job::begin(request, &mut session.sequence);
        let mut member = Member { ticket, session, job };
        let verdict = self.check(&member);
        if verdict.is_ok() {
            member.job.end_if_idle(&mut member.session.sequence.reply);
        }
        match verdict.map(|()| member.session.reply().ending).transpose() {
            Some(ending) => _ = self.ended.insert(ticket, (member.session, ending)),
            None => _ = self.queue.waiting.insert(ticket, member),
        }
        ticket
    }

    fn check(&self, member: &Member) -> Result<()> {
        let Session { engine, sequence } = &member.session;
        if !std::ptr::addr_eq(&*engine.model, &*self.engines[0].model) {
            return Err(Error::wrong_model());
        }
        engine.check_request(sequence, &member.job.request)?;
        match self.limits.budget {
            Some(budget) if member.longest() > budget => Err(Error::cache_full(member.longest(), budget)),
            _ => Ok(()),
        }
    }

    /// Cancels a request, and gives its session back. `None` if a step has reported its end.
    pub fn leave(&mut self, ticket: Ticket) -> Option<Session> {
        match self.queue.remove(ticket) {
            Some(member) => Some(member.into_session()),
            None => self.ended.remove(&ticket).map(|(session, _)| session),
        }
    }

    /// The text, the log-probabilities and the counts of a request so far. `None` once a step has reported its end, even while you
    /// handle that step's last token: the session in [`Event::Finished`] then has the whole reply.
    pub fn reply(&self, ticket: Ticket) -> Option<&Reply> {
        match self.queue.get(ticket) {
            Some(member) => Some(member.session.reply()),
            None => self.ended.get(&ticket).map(|(session, _)| session.reply()),
        }
    }

    /// The requests whose ends have not been reported.
    pub fn len(&self) -> usize {
        self.queue.running.len() + self.waiting() + self.ended.len()
    }

    /// Those of them that wait for their turn, or have joined since the last step.
    pub fn waiting(&self) -> usize {
        self.queue.waiting.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Gives a token to each request that is decoding, all in one pass through the model, and reads on in the prompts. Past
    /// 256 requests or the budget, the later ones wait.
    ///
    /// # Errors
    /// If memory runs out. All requests are then as they were. Any other error ends only the requests that meet it alone.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        self.schedule();
        let mut outcomes: Vec<Option<Result<u32>>> = self.queue.running.iter().map(|_| None).collect();
        for engine in &self.engines {
            let (mut places, mut tasks) = (Vec::new(), Vec::new());
            for (at, Member { session, job, .. }) in self.queue.running.iter_mut().enumerate() {
                if Arc::ptr_eq(&session.engine, engine) {
                    places.push(at);
                    tasks.push(Task::new(&mut session.sequence, job));
                }
            }
            match step_together(engine, &mut tasks) {
                Ok(()) => {
                    for (at, task) in places.into_iter().zip(tasks) {
                        outcomes[at] = task.outcome;
                    }
                }
                Err(error) if outcomes.iter().all(Option::is_none) => return Err(error),
                // Others have their tokens, which must be reported. These will try again.
                Err(_) => {}
            }
        }

        let mut events = Vec::new();
        while let Some((ticket, (session, ending))) = self.ended.pop_first() {
            events.push(Event::Finished(ticket, session, ending));
        }
        for (mut member, outcome) in std::mem::take(&mut self.queue.running).into_iter().zip(outcomes) {
            let Member { ticket, session, job } = &mut member;
            let ending = report(*ticket, session, outcome, &mut events);
            match ending.inspect_err(|_| job.fail(&mut session.sequence.reply)).transpose() {
                Some(ending) => events.push(Event::Finished(member.ticket, member.into_session(), ending)),
                None => self.queue.running.push(member),
            }
        }
        Ok(events)
    }

    /// The sequences' states may take as much memory again as the keys and values of so many `tokens`.
    fn budget_of(&self, tokens: usize) -> Result<Budget> {
        self.engines[0].with_runner(|runner| {
            let room = runner.cache.bytes_per_token().saturating_mul(tokens);
            let fitting = room.checked_div(runner.state_bytes()).filter(|_| room > 0);
            let sequences = fitting.map_or(MAX_SEQUENCES, |fitting| fitting.clamp(1, MAX_SEQUENCES));
            Ok(Budget { tokens, sequences, can_preempt: runner.rope.stretches_from.is_none() })
        })
    }

    fn schedule(&mut self) {
        let unlimited = Budget { tokens: usize::MAX, sequences: MAX_SEQUENCES, can_preempt: true };
        let budget = match self.limits.budget {
            // If the model fails here, the step meets that error again, and reports it.
            Some(tokens) if !self.is_empty() => {
                self.budget_of(tokens).unwrap_or(Budget { tokens, can_preempt: false, ..unlimited })
            }
            _ => unlimited,
        };
        self.queue.schedule(budget);
        for at in 0..self.queue.running.len() {
            let engine = self.engine_for(self.queue.running[at].session.engine.dtype);
            move_in(&mut self.queue.running[at].session, &self.engines[engine]);
        }
    }
}

/// Gives the session this engine's cache, with a copy of what it has in another.
fn move_in(session: &mut Session, engine: &Arc<Engine<'static>>) {
    if Arc::ptr_eq(engine, &session.engine) {
        return;
    }
    // Its tokens are then read again, and that step reports what is wrong.
    if engine.adopt(&mut session.sequence, &session.engine).is_err() {
        session.sequence.forget();
    }
    session.engine = engine.clone();
}

/// As `Engine::step`. After an error each request runs alone, so that one bad token fails no other.
fn step_together(engine: &Engine, tasks: &mut [Task]) -> Result<()> {
    if tasks.is_empty() {
        return Ok(());
    }
    if let outcome @ (Ok(()) | Err(Error::OutOfMemory { .. })) = engine.step(tasks) {
        return outcome;
    }
    for task in tasks {
        if let Err(error) = engine.step(std::slice::from_mut(task)) {
            task.outcome = Some(Err(error));
        }
    }
    Ok(())
}

/// Tells of the token that a step has added, and whether the request has ended.
fn report(
    ticket: Ticket,
    session: &Session,
    outcome: Option<Result<u32>>,
    events: &mut Vec<Event>,
) -> Result<Option<Ending>> {
    let ending = session.reply().ending;
    if let Some(token) = outcome.transpose()?
        && ending != Some(Ending::EndToken)
    {
        events.push(Event::Token(ticket, token));
    }
    if ending.is_none() {
        session.engine.check_length(&session.sequence)?;
    }
    Ok(ending)
}

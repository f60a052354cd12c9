//! Continuous batching.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::engine::{Engine, Model, cache_type};
use super::scheduler::MAX_SEQUENCES;
use super::{Ending, LanguageModel, Request, Session};
use crate::Precision;
use crate::error::{Error, Result};
use crate::ir::DType;

/// `warm_up` reserves the smaller of these.
const WARM_TOKENS: usize = 1 << 15;
const WARM_BYTES: usize = 1 << 30;

/// Names a request in a [`SessionBatch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

/// What a step has done for a request.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a step has few, and a box would be the user's to open")]
pub enum Event {
    /// Its next token.
    Token(Ticket, u32),
    /// It has left the batch, for this reason. The session can go on, after an error too.
    Finished(Ticket, Session, Result<Ending>),
}

struct Member {
    ticket: Ticket,
    session: Session,
    request: Request,
}

/// Sessions that go through the model together, each with its own length and sampling. They join and leave between steps,
/// and each gets the tokens that it would get alone, up to rounding.
pub struct SessionBatch {
    /// One for each type of cache among its sessions. The first is that of the batch's own type.
    engines: Vec<Arc<Engine<'static>>>,
    /// The requests that a step works on, in the order in which they came. Each needs a row of the step.
    running: Vec<Member>,
    /// The later ones. A step does not touch them, so they take neither time nor a cache.
    waiting: BTreeMap<Ticket, Member>,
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
        Self {
            engines: vec![Arc::new(Engine::new(Model::Shared(model), DType::F32))],
            running: Vec::new(),
            waiting: BTreeMap::new(),
            ended: BTreeMap::new(),
            tickets: 0,
        }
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
        self.engines.push(Arc::new(Engine::new(self.engines[0].model.clone(), dtype)));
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
    /// [`reserve`](Self::reserve) has come first, it reserves 32,768 tokens, or 1 GiB if that is less.
    ///
    /// # Errors
    /// If the model fails, as when memory runs out.
    pub fn warm_up(&mut self) -> Result<()> {
        self.engines[0].with_runner(|runner| {
            if !runner.cache.is_reserved {
                let tokens = WARM_TOKENS.min(WARM_BYTES / runner.cache.bytes_per_token().max(1));
                runner.cache.reserve(tokens, MAX_SEQUENCES)?;
            }
            runner.warm_up()
        })
    }

    /// Adds a request, for the tokens that [`Session::generate`] would give. One that cannot be served is
    /// [finished](Event::Finished) with its error by the next step.
    pub fn join(&mut self, session: Session, request: Request) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        let verdict = if std::ptr::addr_eq(&*session.engine.model, &*self.engines[0].model) {
            request.check().and_then(|()| session.engine.check_length(&session.sequence))
        } else {
            Err(Error::wrong_model())
        };
        if verdict.is_ok() && request.ending().is_none() {
            self.waiting.insert(ticket, Member { ticket, session, request });
        } else {
            self.ended.insert(ticket, (session, verdict.map(|()| Ending::Limit)));
        }
        ticket
    }

    /// Cancels a request, and gives its session back. `None` if a step has reported its end.
    pub fn leave(&mut self, ticket: Ticket) -> Option<Session> {
        if let Ok(at) = self.running.binary_search_by_key(&ticket, |member| member.ticket) {
            return Some(self.running.remove(at).into_session());
        }
        if let Some(member) = self.waiting.remove(&ticket) {
            return Some(member.session);
        }
        self.ended.remove(&ticket).map(|(session, _)| session)
    }

    /// The requests whose ends have not been reported.
    pub fn len(&self) -> usize {
        self.running.len() + self.waiting.len() + self.ended.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Gives a token to each request that is decoding, all in one pass through the model, and reads on in the prompts. Past
    /// 256 requests, the later ones wait.
    ///
    /// # Errors
    /// If memory runs out. All requests are then as they were. Any other error ends only the requests that meet it alone.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        while self.running.len() < MAX_SEQUENCES
            && let Some((_, mut member)) = self.waiting.pop_first()
        {
            self.move_in(&mut member.session);
            self.running.push(member);
        }
        let mut outcomes: Vec<Option<Result<u32>>> = self.running.iter().map(|_| None).collect();
        for engine in &self.engines {
            let (mut places, mut members) = (Vec::new(), Vec::new());
            for (at, member) in self.running.iter_mut().enumerate() {
                if Arc::ptr_eq(&member.session.engine, engine) {
                    places.push(at);
                    members.push(member);
                }
            }
            match step_together(engine, members) {
                Ok(all) => {
                    for (at, outcome) in places.into_iter().zip(all) {
                        outcomes[at] = outcome;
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
        for (member, outcome) in std::mem::take(&mut self.running).into_iter().zip(outcomes) {
            let ending = match outcome {
                None => None,
                Some(Ok(token)) => member.report(token, &mut events),
                Some(Err(error)) => Some(Err(error)),
            };
            match ending {
                Some(ending) => events.push(Event::Finished(member.ticket, member.into_session(), ending)),
                None => self.running.push(member),
            }
        }
        Ok(events)
    }

    /// Gives the session this batch's cache, with a copy of what it has in another.
    fn move_in(&mut self, session: &mut Session) {
        let at = self.engine_for(session.engine.dtype);
        let engine = &self.engines[at];
        if Arc::ptr_eq(engine, &session.engine) {
            return;
        }
        // Its tokens are then read again, and that step reports what is wrong.
        if engine.adopt(&mut session.sequence, &session.engine).is_err() {
            session.sequence.forget();
        }
        session.engine = engine.clone();
    }
}

/// As `Engine::step`. After an error each request runs alone, so that one bad token fails no other.
fn step_together(engine: &Engine, mut members: Vec<&mut Member>) -> Result<Vec<Option<Result<u32>>>> {
    if members.is_empty() {
        return Ok(Vec::new());
    }
    let mut tasks: Vec<_> =
        members.iter_mut().map(|member| (&mut member.session.sequence, &mut member.request)).collect();
    match engine.step(&mut tasks) {
        Ok(outcomes) => return Ok(outcomes),
        Err(error @ Error::OutOfMemory { .. }) => return Err(error),
        Err(_) => {}
    }
    let mut outcomes = Vec::new();
    for task in tasks {
        outcomes.push(match engine.step(&mut [task]) {
            Ok(mut alone) => alone.remove(0),
            Err(error) => Some(Err(error)),
        });
    }
    Ok(outcomes)
}

impl Member {
    /// Its logits are a row of the whole batch's, which an idle session must not keep in memory.
    fn into_session(mut self) -> Session {
        self.session.sequence.logits = None;
        self.session
    }

    /// Tells of the token that has been added, and whether the request ends with it.
    fn report(&self, token: u32, events: &mut Vec<Event>) -> Option<Result<Ending>> {
        if !self.request.has_met_an_end {
            events.push(Event::Token(self.ticket, token));
        }
        match self.request.ending() {
            Some(ending) => Some(Ok(ending)),
            None => self.session.engine.check_length(&self.session.sequence).err().map(Err),
        }
    }
}

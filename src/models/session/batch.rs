//! Continuous batching.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::engine::Engine;
use super::runner::MAX_ROWS;
use super::scores::Scores;
use super::{Ending, Request, Session};
use crate::error::{Error, Result};
use crate::models::LanguageModel;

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
    engine: Arc<Engine>,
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
            engine: Arc::new(Engine::new(model)),
            running: Vec::new(),
            waiting: BTreeMap::new(),
            ended: BTreeMap::new(),
            tickets: 0,
        }
    }

    /// Compiles now all that any step will need, so that no request waits for that. It does nothing on a GPU, nor for
    /// Mamba or a model of your own.
    ///
    /// # Errors
    /// If the model fails, as when memory runs out.
    pub fn warm_up(&mut self) -> Result<()> {
        self.engine.warm_up()
    }

    /// Adds a request, for the tokens that [`Session::generate`] would give. One that cannot be served is
    /// [finished](Event::Finished) with its error by the next step.
    pub fn join(&mut self, session: Session, request: Request) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        let verdict = match Arc::ptr_eq(&session.engine.model, &self.engine.model) {
            true => request.check().and_then(|()| session.check_room()),
            false => Err(Error::custom("the session is of another model than the batch")),
        };
        if verdict.is_ok() && !request.is_spent() {
            self.waiting.insert(ticket, Member { ticket, session, request });
        } else {
            self.ended.insert(ticket, (session, verdict.map(|()| Ending::Limit)));
        }
        ticket
    }

    /// Cancels a request, and gives its session back. `None` if a step has reported its end.
    pub fn leave(&mut self, ticket: Ticket) -> Option<Session> {
        if let Ok(at) = self.running.binary_search_by_key(&ticket, |member| member.ticket) {
            return Some(self.running.remove(at).session);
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

    /// One pass through the model, of up to 256 tokens: one of each request that is decoding, and then parts of prompts.
    /// Past 256 requests, the later ones wait.
    ///
    /// # Errors
    /// If that pass fails, as when memory runs out. All requests are then as they were.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        while self.running.len() < MAX_ROWS
            && let Some((_, member)) = self.waiting.pop_first()
        {
            self.running.push(member);
        }
        let scores = self.scores()?;
        let choose = |(member, scores): (&mut Member, Option<Result<Scores>>)| {
            let Member { session, request, .. } = member;
            scores.map(|scores| scores?.read(|scores| request.choose(scores, session.tokens())))
        };
        let chosen: Vec<_> = self.running.par_iter_mut().zip(scores).map(choose).collect();

        let mut events = Vec::new();
        while let Some((ticket, (session, ending))) = self.ended.pop_first() {
            events.push(Event::Finished(ticket, session, ending));
        }
        for (mut member, chosen) in std::mem::take(&mut self.running).into_iter().zip(chosen) {
            match chosen.map_or(Ok(None), |token| member.take(token?, &mut events)).transpose() {
                Some(ending) => events.push(Event::Finished(member.ticket, member.session, ending)),
                None => self.running.push(member),
            }
        }
        Ok(events)
    }

    /// For each running request, `None` if its turn has not come.
    fn scores(&mut self) -> Result<Vec<Option<Result<Scores>>>> {
        let mut sequences: Vec<_> =
            self.running.iter_mut().map(|member| &mut member.session.sequence).collect();
        if self.engine.is_packed && !sequences.is_empty() {
            return Ok(self
                .engine
                .step(&mut sequences, true)?
                .into_iter()
                .map(|scores| scores.map(Ok))
                .collect());
        }
        // Each has a pass of its own, whose failure is its own too.
        let alone =
            |sequence| self.engine.step(&mut [sequence], true).map(|mut scores| scores.remove(0)).transpose();
        Ok(sequences.into_iter().map(alone).collect())
    }
}

impl Member {
    /// Adds the token that was chosen, and tells whether the request ends with it.
    fn take(&mut self, token: u32, events: &mut Vec<Event>) -> Result<Option<Ending>> {
        self.session.sequence.tokens.push(token);
        if self.request.ends_at(token) {
            return Ok(Some(Ending::EndToken));
        }
        events.push(Event::Token(self.ticket, token));
        if self.request.is_spent() {
            Ok(Some(Ending::Limit))
        } else {
            self.session.check_room().map(|()| None)
        }
    }
}

//! Which requests of a batch run, and which wait.

use std::collections::BTreeMap;

use super::job::Job;
use super::{Session, Ticket};
use crate::ir::PAGE;

pub(super) struct Member {
    pub ticket: Ticket,
    pub session: Session,
    pub job: Job,
}

impl Member {
    /// The most tokens that it can come to have in the cache.
    pub fn longest(&self) -> usize {
        let len = self.session.reply().prompt_tokens.saturating_add(self.job.request.max_tokens);
        len.min(self.session.engine.model.context())
    }

    /// The pages that it has after so many more tokens.
    fn pages_after(&self, tokens: usize) -> usize {
        self.session.tokens().len().saturating_add(tokens).min(self.longest()).div_ceil(PAGE)
    }

    /// Its logits are a row of the whole batch's, which an idle session must not keep in memory.
    pub fn into_session(mut self) -> Session {
        self.session.sequence.logits = None;
        self.session
    }
}

/// What the running requests may take of the cache together.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    pub tokens: usize,
    /// How many may run at once.
    pub sequences: usize,
    /// Whether a sequence that is read again gets the keys that it had. If not, each counts at its final length.
    pub can_preempt: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    /// The requests that a step works on, in the order in which they came. Each needs a row of the step.
    pub running: Vec<Member>,
    /// The later ones. A step does not touch them, so they take neither time nor a cache.
    pub waiting: BTreeMap<Ticket, Member>,
}

impl Queue {
    pub fn get(&self, ticket: Ticket) -> Option<&Member> {
        match self.running.binary_search_by_key(&ticket, |member| member.ticket) {
            Ok(at) => Some(&self.running[at]),
            Err(_) => self.waiting.get(&ticket),
        }
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<Member> {
        match self.running.binary_search_by_key(&ticket, |member| member.ticket) {
            Ok(at) => Some(self.running.remove(at)),
            Err(_) => self.waiting.remove(&ticket),
        }
    }

    /// Lets the oldest requests run, as many as fit. The very oldest always does, so the batch cannot stall.
    pub fn schedule(&mut self, budget: Budget) {
        let pages = budget.tokens.div_ceil(PAGE);
        // A request begins only if all have room for another page, so that it is not sent back at once.
        let [to_go_on, to_begin] = if budget.can_preempt { [1, 1 + PAGE] } else { [usize::MAX; 2] };
        let needed = |members: &[Member], tokens| -> usize {
            members.iter().map(|member| member.pages_after(tokens)).fold(0, usize::saturating_add)
        };
        while self.running.len() > 1
            && needed(&self.running, to_go_on) > pages
            && let Some(mut newest) = self.running.pop()
        {
            newest.session.sequence.forget();
            self.waiting.insert(newest.ticket, newest);
        }
        let mut taken = needed(&self.running, to_begin);
        while self.running.len() < budget.sequences
            && let Some(oldest) = self.waiting.first_entry()
        {
            taken = taken.saturating_add(oldest.get().pages_after(to_begin));
            if taken > pages && !self.running.is_empty() {
                break;
            }
            self.running.push(oldest.remove());
        }
    }
}

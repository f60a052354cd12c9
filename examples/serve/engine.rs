//! The thread that steps the batch. It never waits for a client.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};

use shapewise::models::LanguageModel;
use shapewise::models::session::{
    Ending, Event, Reply, Request, Session, SessionBatch, Ticket, TokenLogprobs,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::common::Failure;
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::options::Options;

/// One reply to be generated.
pub struct Job {
    pub prompt: Arc<[u32]>,
    pub request: Request,
}

/// What is new in a reply.
#[derive(Default)]
pub struct Update {
    /// The job's position among those of its request.
    pub index: usize,
    pub text: String,
    pub logprobs: Vec<TokenLogprobs>,
    /// They all come with the first update.
    pub prompt_logprobs: Vec<TokenLogprobs>,
    pub end: Option<End>,
}

#[derive(Clone, Copy)]
pub struct End {
    pub ending: Ending,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
}

impl Update {
    pub fn append(&mut self, later: Self) {
        self.text += &later.text;
        self.logprobs.extend(later.logprobs);
        self.prompt_logprobs.extend(later.prompt_logprobs);
        self.end = later.end;
    }

    /// OpenAI's word for it, if the reply has ended.
    pub fn finish_reason(&self) -> Option<&'static str> {
        self.end.map(|end| if end.ending == Ending::Limit { "length" } else { "stop" })
    }
}

/// It never holds more than the replies that were asked for, and it closes after the last. To drop it cancels them.
pub type Updates = UnboundedReceiver<ApiResult<Update>>;
type Submission = (Vec<Job>, UnboundedSender<ApiResult<Update>>);

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    /// Since the start.
    pub generated_tokens: u64,
}

pub struct Engine {
    submissions: mpsc::Sender<Submission>,
    load: Arc<Mutex<Load>>,
    /// The most tokens of a prompt and its reply.
    pub context: usize,
    pub vocabulary: usize,
}

impl Engine {
    /// With what tells if its thread panics.
    pub fn start(
        model: Arc<dyn LanguageModel>,
        options: &Options,
    ) -> Result<(Self, oneshot::Receiver<()>), Failure> {
        let batch = SessionBatch::new(model.clone()).cache_in(options.cache)?;
        let fitting = limits::CACHE_BYTES / batch.bytes_per_token()?.max(1);
        let budget = options.cache_budget.unwrap_or(fitting.min(limits::CACHE_TOKENS));
        if options.cache_budget.is_none() && budget < model.context() {
            log::warn!(
                "a request may have {budget} of the model's {} tokens; --cache-budget gives it more",
                model.context()
            );
        }
        let mut batch = batch.cache_budget(budget).prefix_cache(options.prefix_cache);
        // Warming up runs thousands of tokens through the model, which can take a CPU minutes.
        if options.warm_up {
            batch.warm_up()?;
        } else {
            batch.reserve(budget)?;
        }

        let (submissions, submitted) = mpsc::channel();
        let (context, vocabulary) = (model.context().min(budget), model.vocabulary().unwrap_or(usize::MAX));
        let engine = Self { submissions, load: Arc::default(), context, vocabulary };
        let empty = Session::new(model).cache_in(options.cache)?;
        let worker =
            Worker { batch, empty, clients: BTreeMap::new(), load: engine.load.clone(), generated_tokens: 0 };
        let (fail, failure) = oneshot::channel();
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            if catch_unwind(AssertUnwindSafe(|| worker.run(&submitted))).is_err() {
                _ = fail.send(());
            }
        })?;
        Ok((engine, failure))
    }

    pub fn submit(&self, jobs: Vec<Job>) -> Updates {
        let (sender, updates) = unbounded_channel();
        // If the thread has failed, the updates close at once.
        _ = self.submissions.send((jobs, sender));
        updates
    }

    pub fn load(&self) -> Load {
        *self.load.lock().expect("nothing panics with this lock")
    }
}

/// Where a reply goes, and how much of it has gone.
struct Client {
    updates: UnboundedSender<ApiResult<Update>>,
    index: usize,
    sent_bytes: usize,
    sent_logprobs: usize,
    sent_prompt_logprobs: usize,
}

impl Client {
    fn send(&mut self, reply: &Reply, ending: Option<Ending>) {
        let update = Update {
            index: self.index,
            text: reply.text()[self.sent_bytes..].to_owned(),
            logprobs: reply.logprobs()[self.sent_logprobs..].to_vec(),
            prompt_logprobs: reply.prompt_logprobs()[self.sent_prompt_logprobs..].to_vec(),
            end: ending.map(|ending| End {
                ending,
                prompt_tokens: reply.prompt_tokens(),
                cached_tokens: reply.cached_tokens(),
                generated_tokens: reply.generated_tokens(),
            }),
        };
        if update.text.is_empty() && update.logprobs.is_empty() && update.end.is_none() {
            return;
        }
        self.sent_bytes = reply.text().len();
        self.sent_logprobs = reply.logprobs().len();
        self.sent_prompt_logprobs = reply.prompt_logprobs().len();
        _ = self.updates.send(Ok(update));
    }

    fn fail(self, error: impl Into<ApiError>) {
        _ = self.updates.send(Err(error.into()));
    }
}

struct Worker {
    batch: SessionBatch,
    /// Each job's session is a fork of it.
    empty: Session,
    clients: BTreeMap<Ticket, Client>,
    load: Arc<Mutex<Load>>,
    generated_tokens: u64,
}

impl Worker {
    fn run(mut self, submitted: &mpsc::Receiver<Submission>) {
        while let Ok(first) = submitted.recv() {
            self.join(first);
            while !self.batch.is_empty() {
                for submission in submitted.try_iter() {
                    self.join(submission);
                }
                for (ticket, _) in self.clients.extract_if(.., |_, client| client.updates.is_closed()) {
                    self.batch.leave(ticket);
                }
                self.step();
                let waiting = self.batch.waiting();
                let load = Load {
                    running: self.batch.len() - waiting,
                    waiting,
                    generated_tokens: self.generated_tokens,
                };
                *self.load.lock().expect("nothing panics with this lock") = load;
            }
        }
    }

    fn join(&mut self, (jobs, updates): Submission) {
        for (index, Job { prompt, request }) in jobs.into_iter().enumerate() {
            let client = Client {
                updates: updates.clone(),
                index,
                sent_bytes: 0,
                sent_logprobs: 0,
                sent_prompt_logprobs: 0,
            };
            let mut session = self.empty.fork();
            match session.push(&prompt) {
                Ok(()) => _ = self.clients.insert(self.batch.join(session, request), client),
                Err(error) => client.fail(error),
            }
        }
    }

    fn step(&mut self) {
        match self.batch.step() {
            Ok(events) => events.into_iter().for_each(|event| self.report(event)),
            // Memory has run out, and all are as they were. Without the newest, the others may fit.
            Err(error) => {
                if let Some((ticket, client)) = self.clients.pop_last() {
                    self.batch.leave(ticket);
                    client.fail(error);
                }
            }
        }
    }

    fn report(&mut self, event: Event) {
        match event {
            Event::Token(ticket, _) => {
                self.generated_tokens += 1;
                if let (Some(client), Some(reply)) = (self.clients.get_mut(&ticket), self.batch.reply(ticket))
                {
                    client.send(reply, None);
                }
            }
            Event::Finished(ticket, session, outcome) => {
                let Some(mut client) = self.clients.remove(&ticket) else { return };
                match outcome {
                    Ok(ending) => client.send(session.reply(), Some(ending)),
                    Err(error) => client.fail(error),
                }
            }
        }
    }
}

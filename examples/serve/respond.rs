//! Sends a request's replies, whole or as server-sent events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use shapewise::models::Tokenizer;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_stream::wrappers::ReceiverStream;

use crate::engine::{End, Job, Update, Updates};
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::server::{Server, blocking};
use crate::settings::Settings;

/// Writes one of the `choices` in an endpoint's own shape.
pub trait ChoiceWriter: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole response, and of a chunk.
    const OBJECTS: [&str; 2];

    /// It gets each update for a chunk, or else all of them as one. `None` if a chunk would say nothing.
    fn write(&mut self, tokenizer: &Tokenizer, update: Update, is_chunk: bool) -> ApiResult<Option<Value>>;
}

/// A request that is ready for the engine.
pub struct Task<W> {
    pub settings: Settings,
    pub jobs: Vec<Job>,
    /// One for each job.
    pub writers: Vec<W>,
}

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

/// Letters and digits that differ from call to call. They are no secret.
pub fn random_id(len: usize) -> String {
    let keyed = RandomState::new();
    (0..len).filter_map(|at| char::from_digit((keyed.hash_one(at) % 36) as u32, 36)).collect()
}

/// JSON has no infinity, and this is what OpenAI sends for one.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

pub async fn respond<W: ChoiceWriter>(
    server: Arc<Server>,
    Task { settings, jobs, writers }: Task<W>,
    places: OwnedSemaphorePermit,
) -> ApiResult<Response> {
    let head = json!({
        "id": format!("{}-{}", W::ID_PREFIX, random_id(24)),
        "object": W::OBJECTS[usize::from(settings.stream)],
        "created": now(),
        "model": server.name,
    });
    let (updates, ends) = (server.engine.submit(jobs), vec![None; writers.len()]);
    let mut responder = Responder { server, settings, writers, head, updates, ends, _places: places };
    if !responder.settings.stream {
        return responder.whole().await;
    }

    // Until the first update, an error can still have its own status.
    let first = responder.next().await?;
    let (events, stream) = mpsc::channel(1);
    tokio::spawn(async move {
        tokio::select! {
            _ = responder.stream(first, &events) => {}
            () = events.closed() => {}
        }
    });
    Ok(Sse::new(ReceiverStream::new(stream)).keep_alive(KeepAlive::new()).into_response())
}

/// When a client hangs up, this is dropped, which cancels its jobs and frees its places in the queue.
struct Responder<W> {
    server: Arc<Server>,
    settings: Settings,
    writers: Vec<W>,
    /// What each response and chunk begins with.
    head: Value,
    updates: Updates,
    ends: Vec<Option<End>>,
    _places: OwnedSemaphorePermit,
}

impl<W: ChoiceWriter> Responder<W> {
    /// `None` once all replies have ended.
    async fn next(&mut self) -> ApiResult<Option<Update>> {
        if self.ends.iter().all(Option::is_some) {
            return Ok(None);
        }
        let update =
            self.updates.recv().await.ok_or_else(|| ApiError::internal("the engine has stopped"))??;
        self.ends[update.index] = update.end;
        Ok(Some(update))
    }

    async fn whole(mut self) -> ApiResult<Response> {
        let mut replies: Vec<Update> =
            (0..self.writers.len()).map(|index| Update { index, ..Update::default() }).collect();
        while let Some(update) = self.next().await? {
            replies[update.index].append(update);
        }
        // With log-probabilities, this may be megabytes.
        blocking(move || {
            let mut choices = Vec::new();
            for reply in replies {
                choices.extend(self.choice(reply)?);
            }
            Ok(Json(self.with_head(choices, self.usage())).into_response())
        })
        .await
    }

    /// `None` if the client has gone, or has stopped reading.
    async fn stream(
        &mut self,
        first: Option<Update>,
        events: &mpsc::Sender<Result<Event, Infallible>>,
    ) -> Option<()> {
        let send =
            |data: String| events.send_timeout(Ok(Event::default().data(data)), limits::CLIENT_PATIENCE);
        let mut next = Ok(first);
        while let Some(update) = next.transpose() {
            match update.and_then(|update| self.choice(update)) {
                Ok(Some(choice)) => send(self.with_head(vec![choice], Value::Null).to_string()).await.ok()?,
                Ok(None) => {}
                Err(error) => return send(error.to_json().to_string()).await.ok(),
            }
            next = self.next().await;
        }
        if self.settings.include_usage {
            send(self.with_head(Vec::new(), self.usage()).to_string()).await.ok()?;
        }
        send("[DONE]".to_owned()).await.ok()
    }

    fn choice(&mut self, update: Update) -> ApiResult<Option<Value>> {
        self.writers[update.index].write(&self.server.tokenizer, update, self.settings.stream)
    }

    fn with_head(&self, choices: Vec<Value>, usage: Value) -> Value {
        let mut response = self.head.clone();
        response["choices"] = choices.into();
        response["usage"] = usage;
        response
    }

    fn usage(&self) -> Value {
        // A prompt counts once, however many replies it gets.
        let prompts = || self.ends.iter().step_by(self.settings.n).flatten();
        let prompt_tokens: usize = prompts().map(|end| end.prompt_tokens).sum();
        let cached_tokens: usize = prompts().map(|end| end.cached_tokens).sum();
        let completion_tokens: usize = self.ends.iter().flatten().map(|end| end.generated_tokens).sum();
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        })
    }
}

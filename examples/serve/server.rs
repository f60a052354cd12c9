//! What all requests share, and the routes.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};
use shapewise::models::chat::{ChatTemplate, ToolFormat};
use shapewise::models::{Sampling, Tokenizer};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::access::{self, Access};
use crate::body::{self, Params};
use crate::common::{self, Failure};
use crate::embeddings::{self, Embeddings};
use crate::engine::Engine;
use crate::error::{ApiError, ApiResult};
use crate::options::Options;
use crate::respond::{self, ChoiceWriter, Task};
use crate::{chat, completions};

pub struct Server {
    /// The model's, as the command line has it.
    pub name: String,
    pub engine: Engine,
    pub tokenizer: Tokenizer,
    /// A base model has none, and then this is why.
    pub template: Result<ChatTemplate, String>,
    pub tool_format: Option<ToolFormat>,
    /// For what a request does not set.
    pub sampling: Sampling,
    pub end_tokens: Vec<u32>,
    pub embeddings: Option<Arc<Embeddings>>,
    /// A request holds a permit for each of its replies, from before its body is read until they have been sent.
    queue: Arc<Semaphore>,
    queue_size: usize,
    started: u64,
}

impl Server {
    /// With what tells of the engine's failure.
    pub fn load(options: &Options) -> Result<(Self, oneshot::Receiver<()>), Failure> {
        let files = options.model.open()?;
        let template = match &options.template {
            Some(path) => Ok(ChatTemplate::new(&common::read_text(path)?, &files)?),
            None => ChatTemplate::load(&files).map_err(|error| error.to_string()),
        };
        if let Err(cause) = &template {
            log::warn!("chats will be refused: {cause}");
        }
        // A model that recommends no temperature reads as greedy, and OpenAI's default is to sample.
        let mut sampling = files.sampling()?;
        if sampling == sampling.clone().with_temperature(0.0) {
            sampling = sampling.with_temperature(1.0);
        }
        let (tokenizer, end_tokens) = (Tokenizer::load(&files)?, files.end_tokens()?);
        let embeddings =
            options.embedding_model.as_ref().map(|name| Embeddings::load(name, options.model.on.device));
        let embeddings = embeddings.transpose()?.map(Arc::new);
        let (engine, failure) = Engine::start(options.model.load(&files)?.into(), options)?;
        let server = Self {
            name: options.model.name(),
            engine,
            tokenizer,
            tool_format: template.as_ref().ok().and_then(ChatTemplate::tool_format),
            template,
            sampling,
            end_tokens,
            embeddings,
            queue: Arc::new(Semaphore::new(options.queue)),
            queue_size: options.queue,
            started: respond::now(),
        };
        Ok((server, failure))
    }

    pub fn routes(self, access: Access) -> Router {
        let refusal = |status: StatusCode| {
            move |uri: Uri| async move { ApiError::new(status, format_args!("{status}: {}", uri.path())) }
        };
        Router::new()
            .route("/v1/chat/completions", post(|server, request| generate(server, request, chat::prepare)))
            .route("/v1/completions", post(|server, request| generate(server, request, completions::prepare)))
            .route("/v1/embeddings", post(embeddings::answer))
            .route("/v1/models", get(models))
            .route("/v1/models/{*name}", get(model))
            .route("/health", get(health))
            .fallback(refusal(StatusCode::NOT_FOUND))
            .method_not_allowed_fallback(refusal(StatusCode::METHOD_NOT_ALLOWED))
            .layer(middleware::from_fn_with_state(access, access::check))
            .with_state(Arc::new(self))
    }

    /// Gives a request a place in the queue, and has `prepare` read its parameters on another thread.
    pub async fn admit<T: Send + 'static>(
        self: &Arc<Self>,
        request: Request,
        prepare: fn(&Self, Params) -> ApiResult<T>,
    ) -> ApiResult<(T, OwnedSemaphorePermit)> {
        let place = self.places(1)?;
        let (server, body) = (self.clone(), body::read(request).await?);
        // The place goes along, since that thread works on even if the client hangs up.
        blocking(move || Ok((prepare(&server, Params::parse(&body)?)?, place))).await
    }

    fn places(&self, count: usize) -> ApiResult<OwnedSemaphorePermit> {
        self.queue.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let problem = format!("the queue of {} replies is full; try again soon", self.queue_size);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, problem).code("rate_limit_exceeded")
        })
    }

    fn models(&self) -> Vec<Value> {
        let names = [&self.name].into_iter().chain(self.embeddings.iter().map(|embeddings| &embeddings.name));
        names
            .map(|name| json!({"id": name, "object": "model", "created": self.started, "owned_by": "local"}))
            .collect()
    }
}

/// Runs what would hold up the other connections.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}

async fn generate<W: ChoiceWriter>(
    State(server): State<Arc<Server>>,
    request: Request,
    prepare: fn(&Server, Params) -> ApiResult<Task<W>>,
) -> ApiResult<Response> {
    let (task, mut places) = server.admit(request, prepare).await?;
    if task.jobs.len() > server.queue_size {
        return Err(ApiError::invalid(
            "n",
            format_args!("the queue has room for {} replies", server.queue_size),
        ));
    }
    places.merge(server.places(task.jobs.len() - 1)?);
    respond::respond(server, task, places).await
}

async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(json!({"object": "list", "data": server.models()}))
}

async fn model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> ApiResult<Json<Value>> {
    server.models().into_iter().find(|model| model["id"] == name).map(Json).ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, format_args!("there is no model `{name}`"))
            .code("model_not_found")
    })
}

async fn health(State(server): State<Arc<Server>>) -> Json<Value> {
    let load = server.engine.load();
    Json(json!({
        "running": load.running,
        "waiting": load.waiting,
        "generated_tokens": load.generated_tokens,
        "free_places": server.queue.available_permits(),
        "context": server.engine.context,
    }))
}

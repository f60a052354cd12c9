//! `/v1/embeddings`: a vector for each text.

use std::path::Path;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use shapewise::models::encoder::{Embedder, Limit, TextBatch};
use shapewise::models::{ModelFiles, Tokenizer};
use shapewise::prelude::*;
use tokio::sync::Mutex;

use crate::body::Params;
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::server::{Server, blocking};

/// As many texts go through the model at once.
const BATCH: usize = 16;

pub struct Embeddings {
    pub name: String,
    tokenizer: Tokenizer,
    model: Embedder,
    /// Requests take turns, batch by batch, so that they neither fill all threads nor wait for a long one to end.
    turn: Arc<Mutex<()>>,
}

impl Embeddings {
    pub fn load(name: &Path, device: Device) -> Result<Self> {
        let files = ModelFiles::open(name)?;
        let mut model = Embedder::load(&files, Precision::F32)?;
        model.to_device(device)?;
        Ok(Self {
            name: name.display().to_string(),
            tokenizer: Tokenizer::load(&files)?,
            model,
            turn: Arc::default(),
        })
    }

    fn vectors(&self, texts: &TextBatch) -> ApiResult<Vec<Vec<f32>>> {
        let vectors = self.model.forward(texts);
        Ok(vectors.to_vec()?.chunks(vectors.size::<1>().get()).map(<[f32]>::to_vec).collect())
    }
}

struct Task {
    embeddings: Arc<Embeddings>,
    batches: Vec<TextBatch>,
    tokens: u32,
    dimensions: Option<usize>,
    as_base64: bool,
}

fn prepare(server: &Server, mut params: Params) -> ApiResult<Task> {
    let Some(embeddings) = server.embeddings.clone() else {
        let problem = "the server has no model for embeddings; start it with `--embedding-model`";
        return Err(ApiError::new(StatusCode::NOT_FOUND, problem).code("model_not_found"));
    };
    let inputs: Vec<Value> = params.list("input", limits::EMBEDDING_INPUTS)?;
    // Clients that send tokens have made them with OpenAI's tokenizer, and would get meaningless vectors.
    let Some(texts) = inputs.iter().map(Value::as_str).collect::<Option<Vec<_>>>() else {
        return Err(ApiError::unsupported("input", "only texts are implemented, and no tokens"));
    };
    if texts.is_empty() || texts.contains(&"") {
        return Err(params.invalid("input", "it must be one or more texts that are not empty"));
    }
    let as_base64 = match params.optional::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(params.invalid("encoding_format", "it must be `float` or `base64`")),
    };
    let dimensions = params.optional("dimensions")?;
    params.finish()?;

    let (mut batches, mut tokens) = (Vec::new(), 0);
    for texts in texts.chunks(BATCH) {
        let limit = Limit::AtMost(embeddings.model.context());
        let batch = embeddings.tokenizer.encode_batch(texts, limit).map_err(ApiError::blame("input"))?;
        tokens += batch.lengths.to_vec()?.iter().sum::<u32>();
        batches.push(batch);
    }
    Ok(Task { embeddings, batches, tokens, dimensions, as_base64 })
}

pub async fn answer(State(server): State<Arc<Server>>, request: Request) -> ApiResult<Response> {
    let (Task { embeddings, batches, tokens, dimensions, as_base64 }, _place) =
        server.admit(request, prepare).await?;
    let mut vectors = Vec::new();
    for batch in batches {
        let (turn, embeddings) = (embeddings.turn.clone().lock_owned().await, embeddings.clone());
        vectors.extend(
            blocking(move || {
                let _turn = turn;
                embeddings.vectors(&batch)
            })
            .await?,
        );
        let size = vectors[0].len();
        if dimensions.is_some_and(|wanted| wanted != size) {
            return Err(ApiError::unsupported(
                "dimensions",
                format_args!("only the model's {size} are implemented"),
            ));
        }
    }
    blocking(move || {
        let item = |(index, vector): (usize, Vec<f32>)| {
            json!({"object": "embedding", "index": index, "embedding": encoded(vector, as_base64)})
        };
        let data: Vec<Value> = vectors.into_iter().enumerate().map(item).collect();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(Json(json!({"object": "list", "data": data, "model": embeddings.name, "usage": usage})).into_response())
    })
    .await
}

fn encoded(vector: Vec<f32>, as_base64: bool) -> Value {
    if !as_base64 {
        return vector.into();
    }
    BASE64_STANDARD.encode(vector.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<u8>>()).into()
}

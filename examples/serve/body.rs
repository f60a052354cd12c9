//! A request's body, and the parameters in it.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::body::BodyDataStream;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::time::timeout;
use tokio_stream::StreamExt;

use crate::access::header_text;
use crate::error::{ApiError, ApiResult};
use crate::limits::{BODY_BYTES, CLIENT_PATIENCE};

/// These change no reply.
const IGNORED: [&str; 9] = [
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
];

pub async fn read(request: Request) -> ApiResult<Vec<u8>> {
    // A web page can post any other type without the server's consent.
    let kind = header_text(request.headers(), header::CONTENT_TYPE).split(';').next().unwrap_or_default();
    if !kind.trim().eq_ignore_ascii_case("application/json") {
        let problem = "the header `Content-Type` must be `application/json`";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, problem));
    }
    let declared: u64 = header_text(request.headers(), header::CONTENT_LENGTH).parse().unwrap_or(0);
    let pieces = request.into_body().into_data_stream();
    if declared > BODY_BYTES as u64 {
        return Err(too_large(pieces));
    }
    let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body has not arrived in time");
    timeout(CLIENT_PATIENCE, collect(pieces)).await.map_err(late)?
}

async fn collect(mut pieces: BodyDataStream) -> ApiResult<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
        if body.len() + piece.len() > BODY_BYTES {
            return Err(too_large(pieces));
        }
        body.extend_from_slice(&piece);
    }
    Ok(body)
}

fn too_large(mut rest: BodyDataStream) -> ApiError {
    // Most clients read the answer only once they have sent all, and would see a broken connection instead.
    tokio::spawn(timeout(CLIENT_PATIENCE, async move { while let Some(Ok(_)) = rest.next().await {} }));
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format_args!("the body has more than {BODY_BYTES} bytes"))
        .code("request_too_large")
}

/// The fields of an object that have not been read yet. One that is null counts as absent.
pub struct Params {
    /// What goes before a field's name in messages, such as `messages[2].`.
    prefix: String,
    fields: Map<String, Value>,
}

impl Params {
    pub fn parse(body: &[u8]) -> ApiResult<Self> {
        let fields = serde_json::from_slice(body).map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, format_args!("the body is no JSON object: {error}"))
        })?;
        let mut params = Self::new(String::new(), fields);
        params.ignore(&IGNORED);
        Ok(params)
    }

    /// Those of an object within the body, which is called `name`.
    pub fn within(name: &str, value: Value) -> ApiResult<Self> {
        match value {
            Value::Object(fields) => Ok(Self::new(format!("{name}."), fields)),
            _ => Err(ApiError::invalid(name, "it must be an object")),
        }
    }

    fn new(prefix: String, mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self { prefix, fields }
    }

    pub fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn invalid(&self, name: &str, problem: impl Display) -> ApiError {
        ApiError::invalid(&self.full_name(name), problem)
    }

    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<Option<T>> {
        let value = self.fields.shift_remove(name).map(serde_json::from_value);
        value.transpose().map_err(|error| self.invalid(name, error))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<T> {
        self.optional(name)?
            .ok_or_else(|| self.invalid(name, "it is missing").code("missing_required_parameter"))
    }

    pub fn flag(&mut self, name: &str) -> ApiResult<bool> {
        Ok(self.optional(name)?.unwrap_or(false))
    }

    pub fn number<T>(&mut self, name: &str, range: RangeInclusive<T>) -> ApiResult<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.optional(name)? {
            Some(number) if !range.contains(&number) => {
                Err(self.invalid(name, format_args!("it must be from {} to {}", range.start(), range.end())))
            }
            number => Ok(number),
        }
    }

    /// A list of up to `limit` items, which is empty if it is absent. One string counts as a list of that.
    pub fn list<T: DeserializeOwned>(&mut self, name: &str, limit: usize) -> ApiResult<Vec<T>> {
        if let Some(text @ Value::String(_)) = self.fields.get_mut(name) {
            *text = Value::Array(vec![text.take()]);
        }
        let items: Vec<T> = self.optional(name)?.unwrap_or_default();
        if items.len() > limit {
            return Err(
                self.invalid(name, format_args!("it has {} items, and the limit is {limit}", items.len()))
            );
        }
        Ok(items)
    }

    pub fn object(&mut self, name: &str) -> ApiResult<Option<Self>> {
        self.optional(name)?.map(|value| Self::within(&self.full_name(name), value)).transpose()
    }

    pub fn required_object(&mut self, name: &str) -> ApiResult<Self> {
        Self::within(&self.full_name(name), self.required(name)?)
    }

    pub fn ignore(&mut self, names: &[&str]) {
        self.fields.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// For a parameter of which only one value is implemented.
    pub fn only(&mut self, name: &str, implemented: Value) -> ApiResult<()> {
        match self.fields.shift_remove(name) {
            Some(value) if value != implemented => Err(ApiError::unsupported(
                &self.full_name(name),
                format_args!("only {implemented} is implemented"),
            )),
            _ => Ok(()),
        }
    }

    /// Refuses whatever has not been read, since the client expects it to have an effect.
    pub fn finish(self) -> ApiResult<()> {
        match self.fields.keys().next() {
            Some(name) => Err(ApiError::unsupported(&self.full_name(name), "it is not implemented")),
            None => Ok(()),
        }
    }
}

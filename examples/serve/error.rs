//! Errors in OpenAI's shape.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use shapewise::Error;

pub type ApiResult<T> = Result<T, ApiError>;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: shortened(message.to_string()), param: None, code: None }
    }

    /// For a parameter with a wrong value.
    pub fn invalid(param: &str, problem: impl Display) -> Self {
        let error = Self::new(StatusCode::BAD_REQUEST, format_args!("`{param}`: {problem}"));
        Self { param: Some(shortened(param.to_owned())), ..error }
    }

    /// For a parameter that would change the reply, and is not implemented.
    pub fn unsupported(param: &str, problem: impl Display) -> Self {
        Self::invalid(param, problem).code("unsupported_parameter")
    }

    pub fn internal(problem: impl Display) -> Self {
        log::error!("{problem}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, problem)
    }

    /// Blames a parameter for an error of the library, unless memory has run out.
    pub fn blame(param: &str) -> impl Fn(Error) -> Self {
        move |error| match error {
            Error::OutOfMemory { .. } => error.into(),
            Error::TextTooLong { .. } => Self::invalid(param, error).code("context_length_exceeded"),
            _ => Self::invalid(param, error),
        }
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

/// A message may quote what the client has sent, which may be megabytes.
fn shortened(mut text: String) -> String {
    if let Some((end, _)) = text.char_indices().nth(1000) {
        text.replace_range(end.., "...");
    }
    text
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::Setting { .. }
            | Error::InvalidInput { .. }
            | Error::UnknownToken { .. }
            | Error::TextTooShort { .. }
            | Error::Unsupported { .. } => Self::new(StatusCode::BAD_REQUEST, error),
            Error::TextTooLong { .. } | Error::CacheFull { .. } => {
                Self::new(StatusCode::BAD_REQUEST, error).code("context_length_exceeded")
            }
            Error::OutOfMemory { .. } => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => Self::internal(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.to_json())).into_response();
        let (name, value) = match self.status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

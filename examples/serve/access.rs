//! Who may use the server.

use std::env::{self, VarError};
use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::common::Failure;
use crate::error::{ApiError, ApiResult};

/// The key is no flag, since any user of a machine can see a command line.
const KEY: &str = "SHAPEWISE_API_KEY";

#[derive(Clone)]
pub enum Access {
    WithKey(String),
    /// The programs on this machine, but not the pages in its browser.
    Local,
}

impl Access {
    pub fn from_environment(host: IpAddr) -> Result<Self, Failure> {
        match env::var(KEY) {
            Ok(key) if !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Ok(Self::WithKey(key))
            }
            Ok(_) | Err(VarError::NotUnicode(_)) => {
                Err(format!("{KEY} must be one or more characters of ASCII, without spaces").into())
            }
            Err(VarError::NotPresent) if host.is_loopback() => Ok(Self::Local),
            Err(VarError::NotPresent) => {
                Err(format!("other machines can reach {host}, so it needs an API key: set {KEY}").into())
            }
        }
    }
}

/// Empty if there is none.
pub fn header_text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

pub async fn check(State(access): State<Access>, request: Request, next: Next) -> ApiResult<Response> {
    match access {
        Access::WithKey(key) if !has_key(request.headers(), &key) => {
            let problem = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            Err(ApiError::new(StatusCode::UNAUTHORIZED, problem).code("invalid_api_key"))
        }
        // Any web page can make its own name resolve to this machine, and then read the replies.
        Access::Local if !is_local(header_text(request.headers(), header::HOST)) => {
            let problem =
                format!("without {KEY}, the header `Host` must be `localhost` or a loopback address");
            Err(ApiError::new(StatusCode::FORBIDDEN, problem))
        }
        _ => Ok(next.run(request).await),
    }
}

fn has_key(headers: &HeaderMap, key: &str) -> bool {
    let (scheme, given) = header_text(headers, header::AUTHORIZATION).split_once(' ').unwrap_or_default();
    scheme.eq_ignore_ascii_case("bearer") && given.trim().as_bytes().ct_eq(key.as_bytes()).into()
}

fn is_local(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

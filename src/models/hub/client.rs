//! Requests to the hub: redirects, the token, retries, and downloads that resume.

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::time::Duration;

use ureq::Response;
use url::Url;

use super::failure::{Failure, Refusal};
use super::is_word;
use super::settings::{self, Token};

const MAX_REDIRECTS: usize = 10;
const LONGEST_CONNECT: Duration = Duration::from_secs(30);
/// How long the hub may take to show that it is there.
const LONGEST_PING: Duration = Duration::from_secs(2);

/// What the hub says of a file.
pub(super) struct Description {
    pub commit: String,
    /// The hash of its contents.
    pub tag: String,
    pub size: Option<u64>,
}

pub(super) struct Client {
    endpoint: Url,
    token: Token,
    /// Cleared once the hub has refused the token but answered without it.
    sends_token: Cell<bool>,
    head_time_out: Duration,
    get_time_out: Duration,
}

impl Client {
    pub fn new() -> Result<Self, String> {
        let token = settings::token();
        Ok(Self {
            endpoint: settings::endpoint()?,
            sends_token: Cell::new(matches!(token, Token::Found { .. })),
            token,
            head_time_out: settings::time_out("HF_HUB_ETAG_TIMEOUT")?,
            get_time_out: settings::time_out("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }

    pub fn url(&self, model: &str, revision: &str, file: &str) -> Url {
        let parts = model.split('/').chain(["resolve", revision]).chain(file.split('/'));
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(parts);
        url
    }

    pub fn describe(&self, url: &Url) -> Result<Description, Failure> {
        let mut retries = 0;
        loop {
            match self.try_describe(url) {
                Ok(description) => return Ok(description),
                Err(failure) => failure.back_off(retries)?,
            }
            retries += 1;
        }
    }

    /// Asks for a file once, and waits only briefly.
    pub fn ping(mut self, url: &Url) -> Result<(), String> {
        self.head_time_out = self.head_time_out.min(LONGEST_PING);
        self.send("HEAD", url, 0).map(drop).map_err(|failure| self.explain(&failure))
    }

    fn try_describe(&self, url: &Url) -> Result<Description, Failure> {
        let mut url = url.clone();
        let mut commit = None;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send("HEAD", &url, 0)?;
            let word = |name: &str| {
                let value = response.header(name)?.trim_start_matches("W/").trim_matches('"');
                is_word(value).then(|| value.to_owned())
            };
            let next = redirect(&url, &response)?;
            commit = word("x-repo-commit").or(commit);
            let tag = word("x-linked-etag").or(word("etag"));
            let size = word("x-linked-size").or(word("content-length").filter(|_| next.is_none()));
            // A renamed model points within the hub. A large file points elsewhere, but is described here.
            let is_last = next.as_ref().is_none_or(|next| next.origin() != url.origin());
            match (&commit, tag, next) {
                (Some(commit), Some(tag), _) if is_last => {
                    let size = size.and_then(|size| size.parse().ok());
                    return Ok(Description { commit: commit.clone(), tag, size });
                }
                (.., Some(next)) => url = next,
                _ => return Err(Failure::Lasting("the server does not answer as the hub does".to_owned())),
            }
        }
        Err(too_many_redirects())
    }

    /// Writes a file of `size` bytes to `sink`. The outer error is the sink's.
    pub fn download(
        &self,
        url: &Url,
        size: Option<u64>,
        sink: &mut dyn Write,
    ) -> io::Result<Result<(), Failure>> {
        let mut written = 0;
        let mut retries = 0;
        loop {
            let before = written;
            let failure = match self.body_from(url, written) {
                Ok(body) => match copy(body, sink, &mut written, size)? {
                    Ok(()) => return Ok(Ok(())),
                    Err(failure) => failure,
                },
                // The server was there a moment ago, so it may well come back.
                Err(Failure::Unreachable(cause)) if written > 0 => Failure::Broken(cause),
                Err(failure) => failure,
            };
            if written > before && matches!(failure, Failure::Broken(_)) {
                retries = 0;
            } else if let Err(failure) = failure.back_off(retries) {
                return Ok(Err(failure));
            } else {
                retries += 1;
            }
        }
    }

    /// The bytes of a file from `start` on.
    fn body_from(&self, url: &Url, start: u64) -> Result<impl Read, Failure> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send("GET", &url, start)?;
            if let Some(next) = redirect(&url, &response)? {
                url = next;
                continue;
            }
            // A server that knows no ranges sends the whole file again.
            let first = if response.status() == 206 { range_start(&response) } else { Some(0) };
            let Some(repeated) = first.and_then(|first| start.checked_sub(first)) else {
                return Err(Failure::Broken("the server sent another part than was asked for".to_owned()));
            };
            let mut body = response.into_reader();
            return match io::copy(&mut body.by_ref().take(repeated), &mut io::sink()) {
                Ok(skipped) if skipped == repeated => Ok(body),
                _ => Err(Failure::Broken("the answer ended early".to_owned())),
            };
        }
        Err(too_many_redirects())
    }

    /// One request, and a second without the token if that is refused: a public model needs none.
    fn send(&self, method: &str, url: &Url, start: u64) -> Result<Response, Failure> {
        let secret = match &self.token {
            Token::Found { secret, .. } if self.sends_token.get() && self.is_own(url) => Some(&secret[..]),
            _ => None,
        };
        match self.send_as(secret, method, url, start) {
            Err(refused) if secret.is_some() && refused.is_status(&[401]) => {
                match self.send_as(None, method, url, start) {
                    Err(again) if again.is_status(&[401, 403]) => Err(refused),
                    answer => {
                        self.sends_token.set(answer.is_err());
                        answer
                    }
                }
            }
            answer => answer,
        }
    }

    fn send_as(
        &self,
        secret: Option<&str>,
        method: &str,
        url: &Url,
        start: u64,
    ) -> Result<Response, Failure> {
        let time_out = if method == "HEAD" { self.head_time_out } else { self.get_time_out };
        let mut agent = ureq::builder()
            .try_proxy_from_env(false)
            .redirects(0)
            .timeout_connect(time_out.min(LONGEST_CONNECT))
            .timeout_read(time_out);
        if let Some(proxy) = settings::proxy(url).map_err(Failure::Lasting)? {
            agent = agent.proxy(proxy);
        }
        let mut request = agent.build().request_url(method, url).set("Accept-Encoding", "identity");
        if let Some(secret) = secret {
            request = request.set("Authorization", &format!("Bearer {secret}"));
        }
        if start > 0 {
            request = request.set("Range", &format!("bytes={start}-"));
        }
        Ok(request.call()?)
    }

    /// Whether `url` is at the endpoint, or at its upgrade to HTTPS. No other server gets the token.
    fn is_own(&self, url: &Url) -> bool {
        let is_upgrade = url.scheme() == "https" && url.host() == self.endpoint.host();
        url.origin() == self.endpoint.origin() || is_upgrade && url.port() == self.endpoint.port()
    }

    /// What went wrong, and what to do about it.
    pub fn explain(&self, failure: &Failure) -> String {
        const RETRY: &str = "check the connection and try again, or give a folder that holds the model";
        let Refusal { status, message, wait, .. } = match failure {
            Failure::Status(refusal) => refusal,
            Failure::Unreachable(cause) | Failure::Broken(cause) => return format!("{cause}; {RETRY}"),
            Failure::Lasting(cause) => return cause.clone(),
        };
        let advice = match (status, wait) {
            (401 | 403 | 404, _) => format!("check the name or the folder, and {}", self.advice_on_token()),
            (_, Some(seconds @ 1..)) => format!("try again in {seconds} seconds"),
            _ => RETRY.to_owned(),
        };
        let message = match &self.token {
            Token::Found { secret, .. } => message.replace(secret, "***"),
            _ => message.clone(),
        };
        format!("the server answers {status}: \"{message}\"; {advice}")
    }

    fn advice_on_token(&self) -> String {
        match &self.token {
            Token::Found { source, .. } => format!("that the token in {source} is valid for this model"),
            Token::Malformed { source } => {
                format!("the token in {source}, which was not sent since it has characters that no token has")
            }
            Token::Disabled => "for a gated model unset HF_HUB_DISABLE_IMPLICIT_TOKEN".to_owned(),
            Token::Absent => "for a gated model set HF_TOKEN".to_owned(),
        }
    }
}

/// Where an answer to `url` points, if it is a redirect.
fn redirect(url: &Url, response: &Response) -> Result<Option<Url>, Failure> {
    if !(300..400).contains(&response.status()) {
        return Ok(None);
    }
    let next = response.header("location").and_then(|location| url.join(location).ok());
    next.map(Some).ok_or_else(|| Failure::Lasting("the server redirects to no valid address".to_owned()))
}

fn too_many_redirects() -> Failure {
    Failure::Lasting("there are too many redirects".to_owned())
}

/// The 900 of `Content-Range: bytes 900-999/1000`.
fn range_start(response: &Response) -> Option<u64> {
    response.header("content-range")?.strip_prefix("bytes ")?.split('-').next()?.parse().ok()
}

/// As `io::copy`, which does not tell the reader's errors from the sink's, nor how far it came.
fn copy(
    mut body: impl Read,
    sink: &mut dyn Write,
    written: &mut u64,
    size: Option<u64>,
) -> io::Result<Result<(), Failure>> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let read = match body.read(&mut buffer) {
            Ok(0) if size.is_none_or(|size| size == *written) => return Ok(Ok(())),
            Ok(0) => return Ok(Err(Failure::Broken(format!("it ended after {written} bytes")))),
            Ok(read) => read,
            Err(_) if size == Some(*written) => return Ok(Ok(())),
            Err(error) => return Ok(Err(Failure::Broken(error.to_string()))),
        };
        *written += read as u64;
        if let Some(size) = size.filter(|size| *written > *size) {
            return Ok(Err(Failure::Lasting(format!("the server sent more than its {size} bytes"))));
        }
        sink.write_all(&buffer[..read])?;
    }
}

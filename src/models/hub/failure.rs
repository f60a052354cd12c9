//! Why a request failed, and whether to send it again.

use std::error::Error;
use std::time::Duration;

use ureq::ErrorKind;

/// How often in a row a request is sent again.
const RETRIES: u32 = 5;
/// The hub's rate limits have windows of five minutes.
const LONGEST_WAIT: u64 = 300;

/// It never holds an address, which may have a password or a signature in it.
pub(super) enum Failure {
    /// The server has said no.
    Status(Refusal),
    /// No connection was made, as when the machine is offline.
    Unreachable(String),
    /// The connection broke, or timed out.
    Broken(String),
    /// Asking again would not help.
    Lasting(String),
}

pub(super) struct Refusal {
    pub status: u16,
    /// The hub's name for the cause, such as `EntryNotFound`. A mirror may give none.
    pub code: String,
    pub message: String,
    /// The seconds that it asks us to wait.
    pub wait: Option<u64>,
}

impl Failure {
    pub fn is_status(&self, statuses: &[u16]) -> bool {
        matches!(self, Self::Status(refusal) if statuses.contains(&refusal.status))
    }

    pub fn has_code(&self, code: &str) -> bool {
        matches!(self, Self::Status(refusal) if refusal.code == code)
    }

    /// Waits for the next try, after `retries` earlier ones, or gives up.
    pub fn back_off(self, retries: u32) -> Result<(), Self> {
        let asked = match &self {
            Self::Status(Refusal { status: 408 | 429 | 500..=599, wait, .. }) => *wait,
            Self::Broken(_) => None,
            _ => return Err(self),
        };
        let seconds = asked.unwrap_or(1 << retries.min(3));
        if retries == RETRIES || seconds > LONGEST_WAIT {
            return Err(self);
        }
        if seconds > 1 {
            log::warn!("the hub is busy or out of reach; trying again in {seconds} seconds");
        }
        std::thread::sleep(Duration::from_secs(seconds));
        Ok(())
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        let transport = match error {
            ureq::Error::Status(_, response) => return Self::Status(Refusal::of(&response)),
            ureq::Error::Transport(transport) => transport,
        };
        let details = [transport.message().map(String::from), transport.source().map(ToString::to_string)];
        let mut cause = transport.kind().to_string();
        for detail in details.iter().flatten() {
            cause = format!("{cause}: {detail}");
        }
        match transport.kind() {
            ErrorKind::Io | ErrorKind::BadStatus => Self::Broken(cause),
            _ => Self::Unreachable(cause),
        }
    }
}

impl Refusal {
    fn of(response: &ureq::Response) -> Self {
        // As in `"resolvers";r=0;t=55`.
        let reset =
            || response.header("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
        Self {
            status: response.status(),
            code: response.header("x-error-code").unwrap_or_default().to_owned(),
            message: response.header("x-error-message").unwrap_or(response.status_text()).to_owned(),
            wait: response.header("retry-after").or_else(reset).and_then(|seconds| seconds.parse().ok()),
        }
    }
}

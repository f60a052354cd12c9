//! The variables of the environment that huggingface_hub reads.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use url::Url;

/// The first of `names` that is set and not empty, with its value.
fn first_set<'a>(names: &[&'a str]) -> Option<(&'a str, String)> {
    names.iter().find_map(|&name| Some((name, env::var(name).ok().filter(|value| !value.is_empty())?)))
}

/// The first of `names` that is set, if it says yes.
fn switched_on<'a>(names: &[&'a str]) -> Option<&'a str> {
    let (name, value) = first_set(names)?;
    ["1", "true", "yes", "on"].contains(&&value.to_lowercase()[..]).then_some(name)
}

/// With `~` and variables expanded, since a `.env` or a Dockerfile passes them on as they are written.
fn path(names: &[&str]) -> Option<PathBuf> {
    let (_, value) = first_set(names)?;
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(&value, home, |name| env::var(name).ok()).as_ref().into())
}

fn home() -> PathBuf {
    let caches = || path(&["XDG_CACHE_HOME"]).unwrap_or(env::home_dir().unwrap_or_default().join(".cache"));
    path(&["HF_HOME"]).unwrap_or_else(|| caches().join("huggingface"))
}

pub(super) fn cache() -> PathBuf {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home().join("hub"))
}

/// The variable that forbids the network, if one does.
pub(super) fn offline() -> Option<&'static str> {
    switched_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub(super) fn endpoint() -> Result<Url, String> {
    let address = first_set(&["HF_ENDPOINT"]).map_or("https://huggingface.co".to_owned(), |(_, value)| value);
    let endpoint = Url::parse(&address).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    endpoint.ok_or_else(|| "HF_ENDPOINT must be an address that begins with https:// or http://".to_owned())
}

/// How long the server may be silent, by the variable `name`.
pub(super) fn time_out(name: &str) -> Result<Duration, String> {
    /// A mirror may fetch the whole file before it answers.
    const DEFAULT: f64 = 300.0;
    /// Longer ones overflow the system's clocks.
    const LONGEST: f64 = 1e6;
    let seconds = match first_set(&[name]).map(|(_, value)| value.trim().parse::<f64>()) {
        None | Some(Ok(0.0)) => DEFAULT,
        Some(Ok(seconds)) if seconds > 0.0 => seconds.clamp(0.001, LONGEST),
        Some(_) => return Err(format!("{name} must be a number of seconds")),
    };
    Ok(Duration::from_secs_f64(seconds))
}

/// The user's token. It has no `Debug`, so that it cannot be printed by mistake.
pub(super) enum Token {
    Found {
        secret: String,
        source: String,
    },
    /// It cannot go into a header.
    Malformed {
        source: String,
    },
    Disabled,
    Absent,
}

pub(super) fn token() -> Token {
    if switched_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]).is_some() {
        return Token::Disabled;
    }
    let (source, text) = match first_set(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
        Some((name, value)) => (name.to_owned(), value),
        None => {
            let file = path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home().join("token"));
            let bytes = fs::read(&file).unwrap_or_default();
            (file.display().to_string(), encoding_rs::UTF_8.decode(&bytes).0.into_owned())
        }
    };
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Token::Absent,
        secret if secret.chars().all(|c| c.is_ascii_graphic()) => {
            Token::Found { secret: secret.to_owned(), source }
        }
        _ => Token::Malformed { source },
    }
}

/// The proxy for `url`. `ureq` would take `all_proxy` over that of the scheme, and does not read `no_proxy`.
pub(super) fn proxy(url: &Url) -> Result<Option<ureq::Proxy>, String> {
    if first_set(&["no_proxy", "NO_PROXY"]).is_some_and(|(_, list)| is_listed(url, &list)) {
        return Ok(None);
    }
    let own = format!("{}_proxy", url.scheme());
    let own_in_capitals = own.to_uppercase();
    let Some((name, address)) = first_set(&[&own, &own_in_capitals, "all_proxy", "ALL_PROXY"]) else {
        return Ok(None);
    };
    // The address stays out of the message, since it may hold a password.
    match ureq::Proxy::new(&address) {
        Ok(proxy) if !address.starts_with("socks") => Ok(Some(proxy)),
        _ => Err(format!("{name} names no HTTP proxy, and no other kind is supported; set {own} to one")),
    }
}

/// Whether a list like `no_proxy` has the host of `url`, or a domain above it.
fn is_listed(url: &Url, list: &str) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let names = [host.to_owned(), format!("{host}:{}", url.port_or_known_default().unwrap_or(0))];
    list.split(',').map(|entry| entry.trim().trim_start_matches('.').to_lowercase()).any(|entry| {
        entry == "*" || names.iter().any(|name| *name == entry || name.ends_with(&format!(".{entry}")))
    })
}

#[cfg(test)]
mod tests {
    use super::is_listed;

    #[test]
    fn a_list_of_hosts_covers_their_subdomains_and_nothing_else() {
        let cases = [
            ("localhost, .Example.com", true),
            ("hub.example.com:443", true),
            ("*", true),
            ("hub.example.com:80", false),
            ("ample.com,hub,", false),
        ];
        let url = "https://hub.example.com/a/b".parse().unwrap();
        for (list, expected) in cases {
            assert_eq!(is_listed(&url, list), expected, "{list}");
        }
    }
}

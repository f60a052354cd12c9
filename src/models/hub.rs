//! Files from the Hugging Face hub, through its usual cache.

use std::env;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo, RepoType};

use crate::error::{Error, Result};

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn is_offline() -> bool {
    setting("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&value.to_lowercase()[..]))
}

fn cache() -> Cache {
    let usual = || {
        Some(
            setting("XDG_CACHE_HOME")
                .map(PathBuf::from)
                .or(env::home_dir().map(|home| home.join(".cache")))?
                .join("huggingface"),
        )
    };
    let home = || setting("HF_HOME").map(PathBuf::from).or_else(usual).unwrap_or_default().join("hub");
    Cache::new(setting("HF_HUB_CACHE").map_or_else(home, PathBuf::from))
}

/// The first of `files` that the cache has, or else the first that the hub has.
pub(super) fn first_of(place: &Path, files: &[&str]) -> Result<Option<PathBuf>> {
    let is_word = |word: &str| {
        !word.is_empty()
            && !word.starts_with('.')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let Some(name) = place
        .to_str()
        .filter(|name| name.split('/').count() <= 2 && name.split('/').all(is_word) && !place.exists())
    else {
        return Err(Error::file(
            place,
            "it is neither a model's folder nor a name like `openai-community/gpt2`",
        ));
    };
    if let Some(file) = files.iter().find(|file| !file.split('/').all(is_word)) {
        return Err(Error::file(place, format!("`{file}` is not the name of a file within it")));
    }
    let cache = cache();
    if let Some(path) = files.iter().find_map(|file| cache.model(name.to_owned()).get(file)) {
        return Ok(Some(path));
    }
    // Further files come from the commit that the cached ones are of.
    let home = cache.path().join(Repo::model(name.to_owned()).folder_name());
    let revision = std::fs::read_to_string(home.join("refs/main"))
        .map_or("main".to_owned(), |commit| commit.trim().to_owned());
    let absent = home.join(".no_exist").join(&revision);
    if files.iter().all(|file| absent.join(file).exists()) {
        return Ok(None);
    }
    let failed = |file: &str, cause: &str| Error::file(place, format!("cannot download its {file}: {cause}"));
    if is_offline() {
        return Err(failed(files[0], "it is not cached, and HF_HUB_OFFLINE is set"));
    }
    let mut builder = ApiBuilder::from_cache(cache.clone()).with_progress(std::io::stderr().is_terminal());
    builder = setting("HF_ENDPOINT").into_iter().fold(builder, ApiBuilder::with_endpoint);
    builder = setting("HF_TOKEN").into_iter().fold(builder, |builder, token| builder.with_token(Some(token)));
    let repo = builder
        .build()
        .map_err(|error| failed(files[0], &error.to_string()))?
        .repo(Repo::with_revision(name.to_owned(), RepoType::Model, revision));
    for file in files {
        let error = match repo.download(file) {
            Ok(path) => return Ok(Some(path)),
            Err(error) => error,
        };
        remove_partial(&home.join("blobs"));
        let advice = match &error {
            ApiError::RequestError(cause) => match **cause {
                ureq::Error::Status(404, _) if *file != "config.json" => {
                    // Noted as Python's libraries do. If that fails, the hub is merely asked again.
                    let _ =
                        std::fs::create_dir_all(&absent).and_then(|()| std::fs::write(absent.join(file), ""));
                    continue;
                }
                ureq::Error::Status(401 | 403 | 404, _) => {
                    "check the name or the folder, and for a gated model set HF_TOKEN"
                }
                _ => "check the connection and try again, or give a folder that holds the model",
            },
            _ => "check the connection and the space in the cache, and try again",
        };
        return Err(failed(file, &format!("{error}; {advice}")));
    }
    Ok(None)
}

/// Removes what was half downloaded, unless another process is still at it.
fn remove_partial(blobs: &Path) {
    for part in blobs.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
        if part.extension().is_some_and(|extension| extension == "part")
            && let Ok(lock) = std::fs::File::open(part.with_extension("lock"))
            && lock.try_lock().is_ok()
        {
            let _ = std::fs::remove_file(part);
        }
    }
}

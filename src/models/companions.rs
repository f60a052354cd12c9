//! The files that go with a model as they are: all that transformers and sentence-transformers read beside its config
//! and its weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use serde_json::Value;

use super::ModelFiles;
use super::fields::Fields;
use super::folder::CONFIG;
use super::save::json_file;
use super::store::FileStore;
use crate::error::{Error, Result};
use crate::io::Config;

const GENERATION: &str = "generation_config.json";
const MODULES: &str = "modules.json";
const TEMPLATES: &str = "additional_chat_templates";

/// The hub is asked for these by name.
const USUAL: [&str; 20] = [
    GENERATION,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    MODULES,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];

/// Each by its path within the folder.
pub(super) type Companions = BTreeMap<String, Vec<u8>>;

pub(super) fn read(files: &ModelFiles) -> Result<Companions> {
    if let Some(gguf) = files.gguf() {
        let mut generation: Value = gguf.generation_config()?.parse()?;
        for token in ["bos_token_id", "eos_token_id", "pad_token_id"] {
            generation[token] = files.config().or(token, Value::Null)?;
        }
        let companions = [(GENERATION.to_owned(), json_file(&generation))].into_iter();
        #[cfg(feature = "tokenizers")]
        if gguf.metadata.items("tokenizer.ggml.tokens").len() > 0 {
            let tokenizer =
                super::text::as_files(files)?.into_iter().map(|(name, bytes)| (name.to_owned(), bytes));
            return Ok(companions.chain(tokenizer).collect());
        }
        return Ok(companions.collect());
    }
    let mut companions = Companions::new();
    add(&mut companions, files, USUAL.map(String::from))?;
    // For a model on the hub this is its folder in the cache, which has whatever else has been read of it.
    let folder = files.optional(CONFIG)?.and_then(|config| config.path().parent().map(Path::to_owned));
    let held = files.store().and_then(FileStore::held);
    let list = |within: &str| match &held {
        Some(names) => {
            let is_within = |name: &&String| name.rsplit_once('/').unwrap_or_default().0 == within;
            names.iter().filter(is_within).cloned().collect()
        }
        None => listing(&folder.clone().unwrap_or_default(), within),
    };
    let mut names = settings_among(list);
    if companions.contains_key("chat_template.jinja") {
        names.extend(["tool_use", "rag"].map(|name| format!("{TEMPLATES}/{name}.jinja")));
    }
    let has_code = |json: &Vec<u8>| {
        serde_json::from_slice(json).is_ok_and(|config: Value| config.get("auto_map").is_some())
    };
    if files.config().get("auto_map").is_ok() || companions.get("tokenizer_config.json").is_some_and(has_code)
    {
        names.extend(list("").into_iter().filter(|name| name.ends_with(".py")));
    }
    if companions.contains_key(MODULES) {
        names.extend(
            ["roberta", "distilbert", "xlm-roberta"].map(|kind| format!("sentence_{kind}_config.json")),
        );
        for module in module_folders(&Config::read(&files.file(MODULES)?)?)? {
            names.extend(["config.json", "model.safetensors"].map(|name| format!("{module}/{name}")));
            names.extend(list(&module));
        }
    }
    add(&mut companions, files, names)?;
    Ok(companions)
}

/// Those of `names` that `files` have.
fn add(
    companions: &mut Companions,
    files: &ModelFiles,
    names: impl IntoIterator<Item = String>,
) -> Result<()> {
    for name in names {
        if !companions.contains_key(&name)
            && let Some(file) = files.optional(&name)?
        {
            companions.insert(name, file.map().map_err(Error::io("read", file.path()))?.to_vec());
        }
    }
    Ok(())
}

/// The files in `folder` that would have a say in how a model is loaded from it.
pub(super) fn settings_in(folder: &Path) -> BTreeSet<String> {
    settings_among(|within| listing(folder, within))
}

/// `list` gives the files of a subfolder, as [`listing`] does.
fn settings_among(list: impl Fn(&str) -> Vec<String>) -> BTreeSet<String> {
    let is_setting = |name: &String| {
        // Older names, and those of other kinds of processor.
        let is_config = name.ends_with("_config.json")
            && ["sentence_", "video_", "audio_"].iter().any(|start| name.starts_with(start));
        let is_versioned = name.starts_with("tokenizer.model.v")
            || name.starts_with("tokenizer.") && name.ends_with(".json");
        USUAL.contains(&&name[..]) || is_config || is_versioned
    };
    let templates = list(TEMPLATES).into_iter().filter(|name| name.ends_with(".jinja"));
    list("").into_iter().filter(is_setting).chain(templates).collect()
}

/// The paths from `folder` of the files that lie directly in its subfolder `within`.
fn listing(folder: &Path, within: &str) -> Vec<String> {
    let entries = folder.join(within).read_dir().into_iter().flatten().flatten();
    let names = entries
        .filter(|entry| entry.path().is_file())
        .filter_map(|entry| entry.file_name().into_string().ok());
    let names = names.filter(|name| !name.starts_with('.'));
    names.map(|name| if within.is_empty() { name } else { format!("{within}/{name}") }).collect()
}

/// Those of sentence-transformers' modules, apart from the model's own.
fn module_folders(modules: &Config) -> Result<Vec<String>> {
    let mut folders = Vec::new();
    for module in modules.parse::<Vec<Value>>()? {
        let path = module["path"].as_str().unwrap_or_default().trim_end_matches('/');
        if matches!(path, "" | ".") {
            continue;
        }
        if !Path::new(path).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(modules.error(format_args!("the module in `{path}` lies outside the model's folder")));
        }
        folders.push(path.to_owned());
    }
    Ok(folders)
}

//! The files that sentence-transformers keeps beside a model. The tokenizer and the model each apply their share.

use serde_json::{Value, json};
use std::collections::BTreeMap;

use super::Keys;
use crate::error::{Error, Result, short_name};
use crate::io::{Config, InputFile};
use crate::models::ModelFiles;
use crate::models::fields::Fields;

pub const MODULES: &str = "modules.json";
const MODEL: &str = "config_sentence_transformers.json";
/// Early versions named this file after the architecture.
const TRANSFORMER: [&str; 4] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_xlm-roberta_config.json",
];

const ANY_TRANSFORMER: Keys = Keys {
    only: r#"{"model_args": [{}], "model_kwargs": [{}], "tokenizer_args": [{}], "processor_kwargs": [{}],
        "config_args": [{}], "config_kwargs": [{}], "processing_kwargs": [{}], "tokenizer_name_or_path": [],
        "query_length": [], "document_length": [], "query_expansion": []}"#,
    ..Keys::NONE
};
const EMBEDDING_TRANSFORMER: Keys = Keys {
    only: r#"{"transformer_task": ["feature-extraction"], "module_output_name": ["token_embeddings"],
        "modality_config": [{"text": {"method": "forward", "method_output_name": "last_hidden_state"}}]}"#,
    ..Keys::NONE
};
const SCORING_TRANSFORMER: Keys = Keys {
    only: r#"{"transformer_task": ["sequence-classification"], "module_output_name": ["scores"],
        "modality_config": [{"text": {"method": "forward", "method_output_name": "logits"}}]}"#,
    ..Keys::NONE
};
const NORMALIZE: Keys = Keys {
    only: r#"{"module_input_name": ["sentence_embedding"], "module_output_name": ["sentence_embedding"]}"#,
    ..Keys::NONE
};

/// A file that is absent has no keys.
#[derive(Debug)]
pub struct SentenceFiles {
    modules: Config,
    /// The settings of the module `Transformer`.
    pub transformer: Config,
    /// Those of the whole model.
    pub model: Config,
    /// Those of the module `Pooling`, if there is one.
    pub pooling: Option<Config>,
}

fn first_or_empty(files: &ModelFiles, names: &[&str]) -> Result<Config> {
    match files.first_of(names)? {
        Some(file) => Config::read(&file),
        None => Ok(Config::named(names[0], json!({}))),
    }
}

/// The class and the folder of each module. A class of sentence-transformers loses its package.
fn listed(modules: &Config) -> Result<Vec<[String; 2]>> {
    let describe = |module: &Value| {
        let [kind, path] = ["type", "path"].map(|field| module[field].as_str().unwrap_or_default());
        let own = kind.strip_prefix("sentence_transformers.").and_then(|rest| rest.rsplit('.').next());
        [own.unwrap_or(kind).to_owned(), path.to_owned()]
    };
    Ok(modules.parse::<Vec<Value>>()?.iter().map(describe).collect())
}

impl SentenceFiles {
    /// `modules` is the `modules.json` of `files`, without which the others do not count.
    pub fn open(modules: &InputFile, files: &ModelFiles) -> Result<Self> {
        let modules = Config::read(modules)?;
        let is_pooled = listed(&modules)?.iter().any(|module| *module == ["Pooling", "1_Pooling"]);
        Ok(Self {
            transformer: first_or_empty(files, &TRANSFORMER)?,
            model: first_or_empty(files, &[MODEL])?,
            pooling: if is_pooled {
                Some(Config::read(&files.file("1_Pooling/config.json")?)?)
            } else {
                None
            },
            modules,
        })
    }

    /// For a model that need not be one of sentence-transformers.
    pub fn find(files: &ModelFiles) -> Result<Option<Self>> {
        let modules = files.optional(MODULES)?;
        modules.map(|modules| Self::open(&modules, files)).transpose()
    }

    fn refuse_module<T>(&self, at: usize) -> Result<T> {
        let modules: Vec<Value> = self.modules.parse()?;
        let [kind, path] = ["type", "path"].map(|field| modules[at][field].as_str().unwrap_or_default());
        Err(Error::unsupported(
            self.modules.error(format_args!("the module `{kind}` in `{path}` is not implemented")),
        ))
    }

    /// Refuses all that an embedder does not implement. Returns whether its vectors are normalized.
    pub fn check_embedder(&self, files: &ModelFiles) -> Result<bool> {
        self.model.only("model_type", &["SentenceTransformer".into()])?;
        ANY_TRANSFORMER.check(&self.transformer)?;
        EMBEDDING_TRANSFORMER.check(&self.transformer)?;
        self.default_prompt()?;
        let (mut is_pooled, mut is_normalized) = (false, false);
        for (at, [kind, path]) in listed(&self.modules)?.iter().enumerate() {
            match (&kind[..], &path[..]) {
                ("Transformer", "") => {}
                ("Pooling", "1_Pooling") => (is_pooled, is_normalized) = (true, false),
                ("Normalize", path) => {
                    if !path.is_empty()
                        && let Some(settings) = files.optional(&format!("{path}/config.json"))?
                    {
                        NORMALIZE.check(&Config::read(&settings)?)?;
                    }
                    // Before the pooling there is no vector to normalize.
                    is_normalized = is_pooled;
                }
                _ => return self.refuse_module(at),
            }
        }
        if !is_pooled {
            return Err(self.modules.error("it has no module `Pooling`"));
        }
        Ok(is_normalized)
    }

    pub fn is_cross_encoder(&self) -> bool {
        self.model.optional::<String>("model_type").is_ok_and(|kind| kind.as_deref() == Some("CrossEncoder"))
    }

    /// Refuses all that a classifier does not implement.
    pub fn check_cross_encoder(&self) -> Result<()> {
        ANY_TRANSFORMER.check(&self.transformer)?;
        SCORING_TRANSFORMER.check(&self.transformer)?;
        match listed(&self.modules)?.iter().position(|module| *module != ["Transformer", ""]) {
            Some(at) => self.refuse_module(at),
            None => Ok(()),
        }
    }

    /// What goes before each text, unless another prompt is chosen.
    pub fn default_prompt(&self) -> Result<String> {
        match self.model.optional::<String>("default_prompt_name")? {
            Some(name) => self.prompt(&name, "`default_prompt_name`"),
            None => Ok(String::new()),
        }
    }

    /// `asker` is what has named it, for the error.
    pub fn prompt(&self, name: &str, asker: &str) -> Result<String> {
        let mut prompts: BTreeMap<String, Option<String>> = self.model.or("prompts", BTreeMap::new())?;
        let Some(prompt) = prompts.remove(name) else {
            let known = Vec::from_iter(prompts.keys().map(|known| format!("`{known}`"))).join(", ");
            let name = short_name(name);
            return Err(self
                .model
                .error(format_args!("{asker} is `{name}`, but its `prompts` are [{known}]")));
        };
        let prompt = prompt.unwrap_or_default();
        if let Some(pooling) = self.pooling.as_ref().filter(|_| !prompt.is_empty()) {
            pooling.only("include_prompt", &[true.into()])?;
        }
        Ok(prompt)
    }
}

/// The length to which sentence-transformers truncates, if the files state one.
pub fn max_seq_length(files: &ModelFiles, sentence: Option<&SentenceFiles>) -> Result<usize> {
    if let Some(sentence) = sentence
        && let Some(stated) = sentence.transformer.optional_number("max_seq_length", 1..=usize::MAX)?
    {
        return Ok(stated);
    }
    let tokenizer = first_or_empty(files, &["tokenizer_config.json"])?;
    // For "no limit" it has a number that no integer holds.
    Ok(tokenizer.or("model_max_length", tokenizer.or("max_len", f64::INFINITY)?)? as usize)
}

//! One rule for all of a model's files: a key that changes results in Python, or in llama.cpp, is applied here or
//! refused by name.
//!
//! Each kind of file has a table of [`Keys`], which a reader applies first. It then reads just the keys that it
//! implements, under one name each.

pub(super) mod architectures;
pub(super) mod decoders;
pub(super) mod generation;
pub(super) mod sentence;

use serde_json::{Map, Value};

use super::ModelFiles;
use super::fields::Fields;
use crate::error::Result;
use crate::io::Config;

/// What the library that wrote a kind of file does with its keys.
#[derive(Debug)]
pub(super) struct Keys {
    /// Pairs of another name for a key, and its own. The other name wins.
    pub aliases: &'static [[&'static str; 2]],
    /// Keys that our shared readers know from other models, and that mean nothing to this one.
    pub unread: &'static [&'static str],
    /// In JSON, the value of each absent key. A null in the file stays, since it turns an option off.
    pub defaults: &'static str,
    /// In JSON, the implemented values of each key that has others. An absent key and a null always are.
    pub only: &'static str,
}

fn table(json: &str) -> Map<String, Value> {
    serde_json::from_str(json).expect("a table of keys is JSON")
}

impl Keys {
    pub const NONE: Self = Self { aliases: &[], unread: &[], defaults: "{}", only: "{}" };

    /// `config` as that library sees it, unless it has a value that is not implemented.
    pub fn apply(&self, config: &Config) -> Result<Config> {
        let mut config = config.without(self.unread);
        for [alias, key] in self.aliases {
            if let Some(value) = config.optional::<Value>(alias)? {
                config = config.set(key, value);
            }
        }
        self.check(&config)?;
        for (key, value) in table(self.defaults) {
            if config.get(&key).is_err() {
                config = config.set(&key, value);
            }
        }
        Ok(config)
    }

    /// Refuses the values that are not implemented.
    pub fn check(&self, config: &Config) -> Result<()> {
        for (key, values) in table(self.only) {
            config.only(&key, values.as_array().expect("the implemented values are a list"))?;
        }
        Ok(())
    }
}

/// The settings of an `image_processor` or a `feature_extractor`. transformers looks for them in
/// `processor_config.json` first, and then in `preprocessor_config.json`.
pub(super) fn preprocessor(files: &ModelFiles, kind: &str) -> Result<Option<Config>> {
    if let Some(config) = files.optional_config("processor_config.json")?
        && let Ok(nested) = config.get(kind)
    {
        return Ok(Some(nested));
    }
    files.optional_config("preprocessor_config.json")
}

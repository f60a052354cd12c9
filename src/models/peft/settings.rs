//! `adapter_config.json`. Each key that changes PEFT's results is applied, or refused by name.

use std::collections::BTreeMap;
use std::fmt::Display;

use regex_lite::Regex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::io::Config;
use crate::models::fields::Fields;

/// Those that compute something else, or that adapt other things than linear layers. Each must be absent, false or empty.
const VARIANTS: [&str; 12] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
    "velora_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
];

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore<T> {
    One(T),
    More(Vec<T>),
}

impl<T> OneOrMore<T> {
    fn into_vec(self) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::More(all) => all,
        }
    }
}

/// A choice of layers.
enum Modules {
    /// Each is a whole path, or its end.
    Names(Vec<String>),
    Expression(Regex),
}

impl Modules {
    /// `None` leaves the choice to the file's tensors, which PEFT wrote by it. So does an expression with look-around.
    fn read(config: &Config, key: &str) -> Result<Option<Self>> {
        Ok(match config.optional(key)? {
            Some(OneOrMore::More(names)) => Some(Self::Names(names)),
            Some(OneOrMore::<String>::One(pattern)) if pattern != "all-linear" => {
                Regex::new(&format!("^(?:{pattern})$")).ok().map(Self::Expression)
            }
            _ => None,
        })
    }

    fn has(&self, layer: &str) -> bool {
        match self {
            Self::Names(names) => names.iter().any(|name| ends_in(layer, name)),
            Self::Expression(expression) => expression.is_match(layer),
        }
    }
}

fn ends_in(path: &str, end: &str) -> bool {
    path.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// All paths here are those of transformers.
pub(super) struct Settings {
    config: Config,
    rank: usize,
    alpha: f64,
    ranks: Vec<(Regex, usize)>,
    alphas: Vec<(Regex, f64)>,
    is_rank_stabilized: bool,
    targets: Option<Modules>,
    excluded: Option<Modules>,
    /// The numbers of the blocks that have adapters, or none for all.
    blocks: Vec<usize>,
    /// The first that matches a path captures the number of its block.
    block_numbers: Vec<Regex>,
    modules_to_save: Vec<String>,
    pub dropout: f64,
    pub trains_biases: bool,
    pub keeps_ties: bool,
}

impl Settings {
    pub fn read(config: Config) -> Result<Self> {
        config.only("peft_type", &["LORA".into()])?;
        config.only("bias", &["none".into(), "all".into(), "lora_only".into()])?;
        // The others change the base model's weights, or how the adapters compute.
        let harmless: [Value; 5] =
            [true.into(), false.into(), "gaussian".into(), "eva".into(), "orthogonal".into()];
        config.only("init_lora_weights", &harmless)?;
        VARIANTS.into_iter().try_for_each(|key| config.only(key, &[false.into(), json!([])]))?;

        let mut lists = config.or("layers_pattern", OneOrMore::<String>::More(Vec::new()))?.into_vec();
        lists.retain(|list| !list.is_empty());
        if lists.is_empty() {
            lists.push(r".*?\.[^.]*".to_owned());
        }
        let number_after = |list: &String| {
            expression(&config, "layers_pattern", list, [r"^(?:.*?\.)??", r"\.(?P<block>\d+)\."])
        };
        Ok(Self {
            rank: config.number("r", Some(8), 1..=usize::MAX)?,
            alpha: config.number("lora_alpha", Some(8.0), 0.0..=1e30)?,
            dropout: config.number("lora_dropout", Some(0.0), 0.0..=1.0)?,
            ranks: by_layer(&config, "rank_pattern")?,
            alphas: by_layer(&config, "alpha_pattern")?,
            is_rank_stabilized: config.or("use_rslora", false)?,
            targets: Modules::read(&config, "target_modules")?,
            excluded: Modules::read(&config, "exclude_modules")?,
            blocks: config.or("layers_to_transform", OneOrMore::More(Vec::new()))?.into_vec(),
            block_numbers: lists.iter().map(number_after).collect::<Result<_>>()?,
            modules_to_save: config.or("modules_to_save", Vec::new())?,
            trains_biases: config.or("bias", "none".to_owned())? != "none",
            keeps_ties: config.or("ensure_weight_tying", false)?,
            config,
        })
    }

    pub fn error(&self, key: &str, problem: impl Display) -> Error {
        self.config.error(format_args!("`{key}` {problem}"))
    }

    /// Whether the tensor `name` lies within one of the `modules_to_save`.
    pub fn saves_whole(&self, name: &str) -> bool {
        let mut modules = name.match_indices('.').map(|(dot, _)| &name[..dot]);
        modules.any(|module| self.modules_to_save.iter().any(|saved| ends_in(module, saved)))
    }

    /// That of the adapter of `rank` which the file has for `layer`.
    pub fn scale(&self, layer: &str, rank: usize) -> Result<f64> {
        if let Some(key) = self.key_that_leaves_out(layer) {
            return Err(self.error(key, format_args!("leaves out `{layer}`, whose adapter is in the file")));
        }
        let ranks = values_for(&self.ranks, layer);
        if !ranks.contains(&rank) && (!ranks.is_empty() || rank != self.rank) {
            let key = if ranks.is_empty() { "r" } else { "rank_pattern" };
            return Err(
                self.error(key, format_args!("does not fit `{layer}`, whose adapter has the rank {rank}"))
            );
        }
        let alphas = values_for(&self.alphas, layer);
        let alpha = alphas.first().copied().unwrap_or(self.alpha);
        // PEFT takes the first, but sorts them as it saves, so that it may have trained with another.
        if alphas.iter().any(|&other| other != alpha) {
            return Err(self.error("alpha_pattern", format_args!("has several values for `{layer}`")));
        }
        let rank = rank.max(1) as f64;
        Ok(alpha / if self.is_rank_stabilized { rank.sqrt() } else { rank })
    }

    /// PEFT would pass over the adapter of such a layer.
    fn key_that_leaves_out(&self, layer: &str) -> Option<&'static str> {
        if self.excluded.as_ref().is_some_and(|excluded| excluded.has(layer)) {
            return Some("exclude_modules");
        }
        match &self.targets {
            // With an adapter on the tokens, PEFT then gives the tied head one too.
            _ if self.keeps_ties && ["lm_head", "proj_out"].contains(&layer) => None,
            Some(targets) if !targets.has(layer) => Some("target_modules"),
            // A layer that is named in full is in any case a target.
            Some(Modules::Names(names))
                if !self.blocks.is_empty() && names.iter().all(|name| name != layer) =>
            {
                let found = self.block_numbers.iter().find_map(|expression| expression.captures(layer));
                let block = found.and_then(|found| found["block"].parse().ok());
                block.is_none_or(|block| !self.blocks.contains(&block)).then_some("layers_to_transform")
            }
            _ => None,
        }
    }
}

fn expression(config: &Config, key: &str, pattern: &str, [before, after]: [&str; 2]) -> Result<Regex> {
    Regex::new(&format!("{before}(?:{pattern}){after}")).map_err(|error| {
        config.error(format_args!("the expression `{pattern}` in `{key}` is not implemented: {error}"))
    })
}

/// A table whose keys are expressions for a layer's whole path, or for its end.
fn by_layer<T: DeserializeOwned>(config: &Config, key: &str) -> Result<Vec<(Regex, T)>> {
    let table: BTreeMap<String, T> = config.or(key, BTreeMap::new())?;
    let compile =
        |(pattern, value): (String, T)| Ok((expression(config, key, &pattern, [r"^(?:.*\.)?", "$"])?, value));
    table.into_iter().map(compile).collect()
}

fn values_for<T: Copy>(table: &[(Regex, T)], layer: &str) -> Vec<T> {
    table.iter().filter(|(expression, _)| expression.is_match(layer)).map(|&(_, value)| value).collect()
}

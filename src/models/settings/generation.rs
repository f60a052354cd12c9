//! The keys of `generation_config.json`. Those of a text's greatest length are not read, since a request states that.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Keys;
use crate::error::Result;
use crate::io::Config;
use crate::models::Sampling;
use crate::models::fields::Fields;

pub const FILE: &str = "generation_config.json";

const ANY_DECODING: Keys = Keys {
    only: r#"{"num_beams": [1], "penalty_alpha": [0], "dola_layers": [], "constraints": [], "force_words_ids": [],
        "guidance_scale": [1], "encoder_repetition_penalty": [1], "encoder_no_repeat_ngram_size": [0],
        "forced_bos_token_id": [], "forced_eos_token_id": [],
        "exponential_decay_length_penalty": [], "watermarking_config": [], "token_healing": [false],
        "cache_implementation": ["dynamic", "static", "hybrid", "hybrid_chunked", "sliding_window", "paged", "offloaded",
            "offloaded_static", "offloaded_hybrid", "offloaded_hybrid_chunked", "dynamic_full"]}"#,
    ..Keys::NONE
};

/// These count only with `do_sample`.
const RANDOM_DECODING: Keys = Keys { only: r#"{"top_h": []}"#, ..Keys::NONE };

/// What [`sampling`] applies, and Whisper's own sampling does not.
const NOT_IN_WHISPER: Keys = Keys {
    only: r#"{"sequence_bias": [], "bad_words_ids": [], "min_length": [0], "min_new_tokens": [0], "stop_strings": [[]]}"#,
    ..Keys::NONE
};

/// Whisper's decoding is always greedy, and has no second tries.
const WHISPER: Keys = Keys {
    only: r#"{"do_sample": [false], "repetition_penalty": [1], "no_repeat_ngram_size": [0], "no_speech_threshold": [],
        "logprob_threshold": [], "compression_ratio_threshold": [], "condition_on_prev_tokens": [false],
        "return_timestamps": [false]}"#,
    ..Keys::NONE
};

pub fn sampling(config: &Config) -> Result<Sampling> {
    ANY_DECODING.check(config)?;
    let mut sampling = Sampling::greedy();
    if config.or("do_sample", false)? {
        RANDOM_DECODING.check(config)?;
        let top_k = usize::try_from(config.or("top_k", 50i64)?).ok().filter(|&top_k| top_k > 0);
        sampling = Sampling::temperature(config.or("temperature", 1.0)?)
            .top_k(top_k.unwrap_or(usize::MAX))
            .top_p(config.or("top_p", 1.0)?)
            .min_p(config.or("min_p", 0.0)?)
            .typical_p(config.or("typical_p", 1.0)?)
            .epsilon_cutoff(config.or("epsilon_cutoff", 0.0)?)
            .eta_cutoff(config.or("eta_cutoff", 0.0)?);
    }
    // Of two biases for one sequence, the later counts.
    let biases: Vec<(Vec<u32>, f32)> = config.or("sequence_bias", Vec::new())?;
    let biases: BTreeMap<_, _> = biases.into_iter().collect();
    sampling = sampling
        .sequence_bias(biases.into_iter().collect())
        .bad_words(config.or("bad_words_ids", Vec::new())?)
        .repetition_penalty(config.or("repetition_penalty", 1.0)?)
        .no_repeat_ngram_size(config.or("no_repeat_ngram_size", 0)?)
        .suppress_tokens(config.or("suppress_tokens", Vec::new())?);
    sampling.suppressed_at_first = config.or("begin_suppress_tokens", Vec::new())?;
    sampling.stop_strings = one_or_several(config, "stop_strings")?.unwrap_or_default();
    sampling.min_length = config.or("min_length", 0)?;
    if let Some(count) = config.optional("min_new_tokens")? {
        sampling = sampling.min_new_tokens(count);
    }
    sampling.check().map_err(|error| config.error(error))?;
    Ok(sampling)
}

pub fn check_for_whisper(config: &Config) -> Result<()> {
    ANY_DECODING.check(config)?;
    NOT_IN_WHISPER.check(config)?;
    WHISPER.check(config)
}

fn one_or_several<T: DeserializeOwned>(config: &Config, field: &str) -> Result<Option<Vec<T>>> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Values<T> {
        One(T),
        Several(Vec<T>),
    }
    Ok(config.optional(field)?.map(|values| match values {
        Values::One(value) => vec![value],
        Values::Several(values) => values,
    }))
}

/// `None` if it names none.
pub fn end_tokens(config: &Config) -> Result<Option<Vec<u32>>> {
    one_or_several(config, "eos_token_id")
}

/// For the models that stop at one token only.
pub fn end_token(config: &Config, default: u32) -> Result<u32> {
    match end_tokens(config)?.as_deref() {
        None => Ok(default),
        Some(&[only]) => Ok(only),
        Some(_) => Err(config.error("`eos_token_id` must be one token for this model")),
    }
}

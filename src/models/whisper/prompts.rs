//! The special tokens that tell Whisper what to do, as transformers reads them from a model's files.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::timestamps::Timestamps;
use crate::error::{Error, Result};
use crate::io::Config;
use crate::models::fields::Fields;
use crate::models::settings::generation::end_token;

/// The models for English alone have fewer tokens.
const MULTILINGUAL_VOCABULARY: usize = 51_865;
/// Those of OpenAI's models. Each ends with the token for no timestamps and then 1501 timestamps.
const USUAL_VOCABULARIES: RangeInclusive<u32> = 51_864..=51_866;

#[derive(Clone, Debug)]
pub(super) struct Prompts {
    pub start: u32,
    pub end: u32,
    is_multilingual: bool,
    /// By codes such as `en`. Older files have none.
    pub languages: BTreeMap<String, u32>,
    /// The language of a model that was tuned for one. Older files force its token instead.
    named_language: Option<String>,
    forced_first: Option<u32>,
    /// What follows the language.
    task: Vec<u32>,
    /// What must come before that, unless the first token is the forced one.
    missing_task: Option<u32>,
    no_timestamps: Option<u32>,
    pub timestamps: Option<Timestamps>,
    /// Whether short recordings are decoded with timestamps too.
    pub prefers_timestamps: bool,
    pub suppressed: Vec<u32>,
    pub suppressed_at_first: Vec<u32>,
}

fn code(language: &str) -> String {
    language.trim_matches(['<', '|', '>']).to_lowercase()
}

/// What older files put after the start token. `None` leaves a place to the model.
fn forced(generation: &Config, model: &Config) -> Result<Vec<Option<u32>>> {
    const FIELD: &str = "forced_decoder_ids";
    let forced: Vec<(usize, Option<u32>)> = generation.or(FIELD, model.or(FIELD, Vec::new())?)?;
    if !forced.iter().map(|&(place, _)| place).eq(1..=forced.len()) {
        return Err(generation.error(format_args!("the places of `{FIELD}` must be 1, 2 and so on")));
    }
    Ok(forced.into_iter().map(|(_, token)| token).collect())
}

/// Older files do not say where the timestamps begin.
fn timestamps(generation: &Config, model: &Config, end: u32) -> Result<Option<Timestamps>> {
    let vocabulary: u32 = model.or("vocab_size", 0)?;
    let usual = USUAL_VOCABULARIES.contains(&vocabulary).then(|| vocabulary - 1502);
    let none = generation.optional("no_timestamps_token_id")?.or(usual);
    let max_initial = generation.optional("max_initial_timestamp_index")?;
    Ok(none.filter(|none| none.saturating_add(1) < vocabulary).map(|none| Timestamps {
        none,
        end,
        max_initial,
    }))
}

impl Prompts {
    pub fn of(generation: &Config, model: &Config) -> Result<Self> {
        let token = |field, default| generation.or(field, model.or(field, default)?);
        let is_multilingual =
            generation.or("is_multilingual", model.or("vocab_size", 0)? >= MULTILINGUAL_VOCABULARY)?;
        let table = |field| {
            Ok::<_, Error>(generation.optional(field)?.filter(|_| is_multilingual).unwrap_or_default())
        };
        let [languages, tasks]: [BTreeMap<String, u32>; 2] = [table("lang_to_id")?, table("task_to_id")?];
        let named_language: Option<String> = generation.optional("language")?;
        let named_task: Option<String> = generation.optional("task")?;
        let is_named = named_language.is_some() || named_task.is_some();
        let forced = if is_named { Vec::new() } else { forced(generation, model)? };
        let named_task = named_task.as_deref().unwrap_or("transcribe");
        let task: Vec<u32> = match (forced.get(1..), tasks.get(named_task)) {
            (Some(forced @ [_, ..]), _) => forced.iter().flatten().copied().collect(),
            (_, None) if named_task != "transcribe" => {
                return Err(
                    generation.error(format_args!("`task_to_id` has no token for the task `{named_task}`"))
                );
            }
            (_, task) => task.into_iter().copied().collect(),
        };
        let end = end_token(generation, end_token(model, 50256)?)?;
        let timestamps = timestamps(generation, model, end)?;
        let prefers_timestamps = generation.or("return_timestamps", false)?;
        if prefers_timestamps && timestamps.is_none() {
            return Err(generation
                .error("`return_timestamps` is true, but no timestamps follow a `no_timestamps_token_id`"));
        }
        Ok(Self {
            start: token("decoder_start_token_id", 50257)?,
            end,
            is_multilingual,
            languages: languages.into_iter().map(|(name, id)| (code(&name), id)).collect(),
            named_language: named_language.filter(|_| is_multilingual).as_deref().map(code),
            forced_first: forced.first().copied().flatten(),
            missing_task: tasks
                .get(named_task)
                .copied()
                .filter(|_| !tasks.values().any(|token| task.contains(token))),
            task,
            no_timestamps: generation.optional("no_timestamps_token_id")?,
            timestamps,
            prefers_timestamps,
            suppressed: generation.or("suppress_tokens", Vec::new())?,
            suppressed_at_first: generation.or("begin_suppress_tokens", Vec::new())?,
        })
    }

    /// The token of the language with that code, or of the one that the files name.
    pub fn language(&self, chosen: Option<&str>) -> Result<Option<u32>> {
        let Some(code) = chosen.or(self.named_language.as_deref()) else { return Ok(self.forced_first) };
        if let Some(&token) = self.languages.get(code) {
            return Ok(Some(token));
        }
        if !self.is_multilingual {
            return if code == "en" {
                Ok(self.forced_first)
            } else {
                Err(Error::unknown_language(code.to_owned(), vec!["en".to_owned()]))
            };
        }
        let known: Vec<String> = self.languages.keys().cloned().collect();
        if known.is_empty() {
            return Err(Error::unsupported(format_args!(
                "the model has no language `{code}`, since its generation_config.json lacks `lang_to_id`"
            )));
        }
        if chosen.is_none() {
            return Err(Error::unsupported(format_args!(
                "the model's files name the language `{code}`; give its code, one of {}",
                known.join(", ")
            )));
        }
        Err(Error::unknown_language(code.to_owned(), known))
    }

    /// From the start token on.
    pub fn prompt(&self, language: Option<u32>) -> Vec<u32> {
        let missing_task = self.missing_task.filter(|_| language != self.forced_first);
        let mut prompt = [&[self.start], language.as_slice(), missing_task.as_slice(), &self.task].concat();
        prompt.extend(self.no_timestamps.filter(|token| prompt.last() != Some(token)));
        prompt
    }
}

//! `/v1/completions`: what follows a text.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use shapewise::models::Tokenizer;
use shapewise::models::session::{TextDecoder, TokenLogprobs};

use crate::body::Params;
use crate::engine::Update;
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::respond::{ChoiceWriter, Task, finite};
use crate::server::Server;
use crate::settings::Settings;

/// OpenAI's.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a text, a list of tokens, or a list of either")]
enum Prompts {
    One(Prompt),
    Several(Vec<Prompt>),
}

pub fn prepare(server: &Server, mut params: Params) -> ApiResult<Task<Writer>> {
    let prompts = match params.required("prompt")? {
        Prompts::One(prompt) => vec![prompt],
        Prompts::Several(prompts) => prompts,
    };
    let mut settings = Settings::read(server, &mut params)?;
    let echo = params.flag("echo")?;
    settings.prompts = prompts.len();
    settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    settings.logprobs = params.number("logprobs", 0..=limits::TOP_LOGPROBS)?;
    settings.prompt_logprobs = settings.logprobs.filter(|_| echo);
    params.only("best_of", json!(settings.n))?;
    params.only("suffix", json!(""))?;
    params.finish()?;
    if prompts.len() * settings.n > limits::CHOICES {
        return Err(ApiError::invalid(
            "prompt",
            format_args!("a request may ask for up to {} replies", limits::CHOICES),
        ));
    }

    let (tokenizer, mut jobs, mut writers) = (&server.tokenizer, Vec::new(), Vec::new());
    for prompt in prompts {
        let (tokens, text) = match prompt {
            Prompt::Text(text) => {
                (tokenizer.encode_prompt(&text).map_err(ApiError::blame("prompt"))?, Some(text))
            }
            Prompt::Tokens(tokens) => (tokens, None),
        };
        jobs.extend(settings.jobs(server, "prompt", &tokens, tokenizer.decoder(&tokens))?);
        let mut writer = Writer { echo: None, positions: None };
        if echo {
            writer.echo = Some((text.map_or_else(|| tokenizer.decode(&tokens), Ok)?, tokens[0]));
        }
        if settings.logprobs.is_some() {
            writer.positions =
                Some(Positions { decoder: tokenizer.decoder(if echo { &[] } else { &tokens }), offset: 0 });
        }
        writers.extend(vec![writer; settings.n]);
    }
    Ok(Task { settings, jobs, writers })
}

#[derive(Clone)]
pub struct Writer {
    /// The prompt's text and its first token, until they have been sent.
    echo: Option<(String, u32)>,
    /// If log-probabilities are wanted.
    positions: Option<Positions>,
}

/// Counts the characters before each token.
#[derive(Clone)]
struct Positions {
    decoder: TextDecoder,
    offset: usize,
}

impl Positions {
    fn next(&mut self, token: u32) -> ApiResult<usize> {
        let offset = self.offset;
        self.offset += self.decoder.push(token)?.chars().count();
        Ok(offset)
    }
}

impl ChoiceWriter for Writer {
    const ID_PREFIX: &str = "cmpl";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn write(&mut self, tokenizer: &Tokenizer, update: Update, _: bool) -> ApiResult<Option<Value>> {
        let (prompt, first_token) = self.echo.take().unzip();
        let mut logprobs = Value::Null;
        if let Some(positions) = &mut self.positions {
            // Nothing predicts the first token of a prompt.
            let mut rows: Vec<(u32, Option<&TokenLogprobs>)> =
                Vec::from_iter(first_token.map(|token| (token, None)));
            rows.extend(
                update.prompt_logprobs.iter().chain(&update.logprobs).map(|row| (row.token, Some(row))),
            );
            logprobs = json!({
                "tokens": Vec::from_iter(rows.iter().map(|&(token, _)| spelling(tokenizer, token))),
                "token_logprobs": Vec::from_iter(rows.iter().map(|(_, row)| row.map(|row| finite(row.logprob)))),
                "top_logprobs": Vec::from_iter(rows.iter().map(|(_, row)| row.map(|row| likeliest(tokenizer, row)))),
                "text_offset": rows.iter().map(|&(token, _)| positions.next(token)).collect::<ApiResult<Vec<_>>>()?,
            });
        }
        Ok(Some(json!({
            "index": update.index,
            "text": prompt.unwrap_or_default() + &update.text,
            "logprobs": logprobs,
            "finish_reason": update.finish_reason(),
        })))
    }
}

/// With the token itself, even if it is not among them.
fn likeliest(tokenizer: &Tokenizer, row: &TokenLogprobs) -> Map<String, Value> {
    let mut likeliest = Map::new();
    for &(token, logprob) in row.top.iter().chain([&(row.token, row.logprob)]) {
        likeliest.entry(spelling(tokenizer, token)).or_insert(finite(logprob).into());
    }
    likeliest
}

/// A token that is only part of a character is written as OpenAI does, as in `bytes:\xe6\x97`.
fn spelling(tokenizer: &Tokenizer, token: u32) -> String {
    String::from_utf8(tokenizer.token_bytes(token))
        .unwrap_or_else(|error| format!("bytes:{}", error.as_bytes().escape_ascii()))
}

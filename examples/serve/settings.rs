//! The parameters that chats and completions share.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use shapewise::models::Sampling;
use shapewise::models::session::{Guide, Request, TextDecoder};

use crate::body::Params;
use crate::engine::Job;
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::server::Server;

pub struct Settings {
    /// The replies to each prompt.
    pub n: usize,
    pub prompts: usize,
    pub stream: bool,
    pub include_usage: bool,
    pub max_tokens: Option<usize>,
    /// How many of the likeliest tokens come with each log-probability, if those are wanted.
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub guide: Option<Guide>,
    sampling: Sampling,
    seed: Option<i64>,
    stop: Vec<String>,
    ignore_eos: bool,
}

impl Settings {
    /// Without log-probabilities, which each endpoint asks for in its own way.
    pub fn read(server: &Server, params: &mut Params) -> ApiResult<Self> {
        let mut include_usage = false;
        if let Some(mut options) = params.object("stream_options")? {
            include_usage = options.flag("include_usage")?;
            options.ignore(&["include_obfuscation"]);
            options.finish()?;
        }
        let mut stop: Vec<String> = params.list("stop", usize::MAX)?;
        stop.retain(|text| !text.is_empty());
        Ok(Self {
            n: params.number("n", 1..=limits::CHOICES)?.unwrap_or(1),
            prompts: 1,
            stream: params.flag("stream")?,
            include_usage,
            max_tokens: params.optional("max_tokens")?,
            logprobs: None,
            prompt_logprobs: None,
            sampling: sampling(server, params)?,
            seed: params.optional("seed")?,
            stop,
            ignore_eos: params.flag("ignore_eos")?,
            guide: guide(server, params)?,
        })
    }

    /// One for each of the `n` replies to `prompt`, which has come from the parameter `param`.
    pub fn jobs(
        &self,
        server: &Server,
        param: &str,
        prompt: &[u32],
        decoder: TextDecoder,
    ) -> ApiResult<Vec<Job>> {
        let (tokens, context) = (prompt.len(), server.engine.context);
        if tokens == 0 {
            return Err(ApiError::invalid(param, "it has no tokens"));
        }
        if tokens >= context {
            let problem =
                format!("it has {tokens} tokens, and the maximum context length is {context} with the reply");
            return Err(ApiError::invalid(param, problem).code("context_length_exceeded"));
        }
        let max_tokens = self.max_tokens_after(tokens, context)?;
        let mut request = Request::new(max_tokens, self.sampling.clone()).decode_with(decoder);
        if !self.stop.is_empty() {
            request = request.stop_strings(&self.stop);
        }
        if !self.ignore_eos {
            request = request.stop_at(server.end_tokens.clone());
        }
        if let Some(top) = self.logprobs {
            request = request.logprobs(top);
        }
        if let Some(top) = self.prompt_logprobs {
            request = request.prompt_logprobs(top);
        }
        if let Some(guide) = &self.guide {
            request = request.guide(guide);
        }
        let prompt: Arc<[u32]> = prompt.into();
        let job = |choice: usize| {
            let request = match self.seed {
                Some(seed) => request.clone().seed(seed.cast_unsigned().wrapping_add(choice as u64)),
                None => request.clone(),
            };
            Job { prompt: prompt.clone(), request }
        };
        Ok((0..self.n).map(job).collect())
    }

    fn max_tokens_after(&self, prompt_tokens: usize, context: usize) -> ApiResult<usize> {
        let max_tokens = self.max_tokens.unwrap_or(usize::MAX).min(context - prompt_tokens);
        let Some(top) = self.logprobs else { return Ok(max_tokens) };
        let room = limits::LOGPROBS / (self.prompts * self.n * (top + 1));
        let echoed = if self.prompt_logprobs.is_some() { prompt_tokens } else { 0 };
        if self.max_tokens.is_some() && echoed + max_tokens > room {
            let problem =
                format!("a request may ask for up to {} log-probabilities in all", limits::LOGPROBS);
            return Err(ApiError::invalid("logprobs", problem));
        }
        Ok(max_tokens.min(room))
    }
}

fn sampling(server: &Server, params: &mut Params) -> ApiResult<Sampling> {
    let mut sampling = server.sampling.clone();
    if let Some(temperature) = params.number("temperature", 0.0..=2.0)? {
        sampling = sampling.with_temperature(temperature);
    }
    if let Some(top_p) = params.number("top_p", 0.0..=1.0)? {
        sampling = sampling.top_p(f64::max(top_p, f64::MIN_POSITIVE));
    }
    if let Some(top_k) = params.number("top_k", -1..=i32::MAX)? {
        sampling = sampling.top_k(if top_k > 0 { top_k as usize } else { usize::MAX });
    }
    if let Some(min_p) = params.number("min_p", 0.0..=1.0)? {
        sampling = sampling.min_p(min_p);
    }
    if let Some(penalty) = params.number("presence_penalty", -2.0..=2.0)? {
        sampling = sampling.presence_penalty(penalty);
    }
    if let Some(penalty) = params.number("frequency_penalty", -2.0..=2.0)? {
        sampling = sampling.frequency_penalty(penalty);
    }
    if let Some(penalty) = params.number("repetition_penalty", 0.01..=100.0)? {
        sampling = sampling.repetition_penalty(penalty);
    }
    if let Some(tokens) = params.optional("min_tokens")? {
        sampling = sampling.min_new_tokens(tokens);
    }
    Ok(sampling.logit_bias(logit_bias(server, params)?))
}

fn logit_bias(server: &Server, params: &mut Params) -> ApiResult<BTreeMap<u32, f32>> {
    let biases: BTreeMap<u32, f32> = params.optional("logit_bias")?.unwrap_or_default();
    let problem = if biases.len() > limits::BIASED_TOKENS {
        format!("it has more than {} tokens", limits::BIASED_TOKENS)
    } else if let Some(token) = biases.keys().find(|&&token| token as usize >= server.engine.vocabulary) {
        format!("the model has no token {token}")
    } else if biases.values().any(|bias| bias.abs() > 100.0) {
        "each bias must be from -100 to 100".to_owned()
    } else {
        return Ok(biases);
    };
    Err(params.invalid("logit_bias", problem))
}

fn guide(server: &Server, params: &mut Params) -> ApiResult<Option<Guide>> {
    let format = params.object("response_format")?.map(|format| response_format(server, format));
    match (format.transpose()?.flatten(), params.optional::<String>("guided_regex")?) {
        (Some(_), Some(_)) => {
            Err(params.invalid("guided_regex", "it cannot be combined with `response_format`"))
        }
        (None, Some(regex)) => {
            Guide::regex(&server.tokenizer, &regex).map(Some).map_err(ApiError::blame("guided_regex"))
        }
        (guide, None) => Ok(guide),
    }
}

fn response_format(server: &Server, mut format: Params) -> ApiResult<Option<Guide>> {
    let guide = match &format.required::<String>("type")?[..] {
        "text" => None,
        "json_object" => Some(Guide::json_object(&server.tokenizer)),
        "json_schema" => {
            let mut described = format.required_object("json_schema")?;
            let schema: Value = described.required("schema")?;
            // A reply always keeps to its schema.
            described.ignore(&["name", "description", "strict"]);
            described.finish()?;
            Some(Guide::json_schema(&server.tokenizer, &schema))
        }
        _ => return Err(format.invalid("type", "it must be `text`, `json_object` or `json_schema`")),
    };
    format.finish()?;
    guide.transpose().map_err(ApiError::blame("response_format"))
}

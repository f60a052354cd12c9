//! `/v1/chat/completions`: the next message of a conversation.

mod messages;
mod tools;
mod writer;

use serde_json::{Map, Value, json};
use tools::Tools;
use writer::Writer;

use crate::body::Params;
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::respond::Task;
use crate::server::Server;
use crate::settings::Settings;

pub fn prepare(server: &Server, mut params: Params) -> ApiResult<Task<Writer>> {
    let mut template = server.template.clone().map_err(|cause| {
        ApiError::invalid(
            "messages",
            format_args!("{cause}; use /v1/completions, or start the server with `--template`"),
        )
    })?;
    let messages = messages::read(&mut params)?;
    let tools = Tools::read(&mut params)?;
    let mut settings = Settings::read(server, &mut params)?;
    settings.max_tokens = params.optional("max_completion_tokens")?.or(settings.max_tokens);
    settings.logprobs =
        match (params.flag("logprobs")?, params.number("top_logprobs", 0..=limits::TOP_LOGPROBS)?) {
            (true, top) => Some(top.unwrap_or(0)),
            (false, None | Some(0)) => None,
            (false, Some(_)) => return Err(params.invalid("top_logprobs", "it needs `logprobs` to be true")),
        };
    let variables: Map<String, Value> = params.optional("chat_template_kwargs")?.unwrap_or_default();
    params.only("modalities", json!(["text"]))?;
    params.finish()?;

    let parser = tools.apply(server, &mut settings)?;
    // A guide leaves no room for the thoughts that some templates end by opening.
    if settings.guide.is_some() {
        template = template.with("enable_thinking", false);
    }
    for (name, value) in variables {
        template = template.with(&name, value);
    }
    if !tools.list.is_empty() {
        template = template.with("tools", &tools.list);
    }
    let prompt = template.encode(&server.tokenizer, &messages).map_err(ApiError::blame("messages"))?;

    let mut decoder = server.tokenizer.decoder(&[]);
    if parser.is_some() {
        decoder = decoder.keep_special_tokens();
    }
    let jobs = settings.jobs(server, "messages", &prompt, decoder)?;
    let writers = vec![Writer::new(parser, tools.max_calls, settings.logprobs.is_some()); jobs.len()];
    Ok(Task { settings, jobs, writers })
}

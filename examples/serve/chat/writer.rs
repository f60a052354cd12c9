//! A reply as a chat's `message`, or as its `delta`s.

use serde_json::{Value, json};
use shapewise::models::Tokenizer;
use shapewise::models::chat::{ReplyPart, ToolCall, ToolParser};
use shapewise::models::session::TokenLogprobs;

use crate::engine::Update;
use crate::error::ApiResult;
use crate::respond::{ChoiceWriter, finite, random_id};

/// Mistral's templates refuse any other length, and no other template minds.
const CALL_ID_LEN: usize = 9;

#[derive(Clone)]
pub struct Writer {
    parser: Option<ToolParser>,
    max_calls: usize,
    has_logprobs: bool,
    has_begun: bool,
    calls: usize,
}

impl Writer {
    pub fn new(parser: Option<ToolParser>, max_calls: usize, has_logprobs: bool) -> Self {
        Self { parser, max_calls, has_logprobs, has_begun: false, calls: 0 }
    }

    fn text_and_calls(&mut self, update: &Update, is_chunk: bool) -> (String, Vec<Value>) {
        let Some(parser) = &mut self.parser else { return (update.text.clone(), Vec::new()) };
        let mut parts = parser.push(&update.text);
        if let Some(parser) = self.parser.take_if(|_| update.end.is_some()) {
            parts.extend(parser.finish());
        }
        let (mut text, mut calls) = (String::new(), Vec::new());
        for part in parts {
            match part {
                ReplyPart::Text(piece) => text += &piece,
                ReplyPart::Call(_) if self.calls == self.max_calls => {}
                ReplyPart::Call(ToolCall { name, arguments, .. }) => {
                    let function = json!({"name": name, "arguments": Value::from(arguments).to_string()});
                    let mut call =
                        json!({"id": random_id(CALL_ID_LEN), "type": "function", "function": function});
                    if is_chunk {
                        call["index"] = json!(self.calls);
                    }
                    calls.push(call);
                    self.calls += 1;
                }
            }
        }
        (text, calls)
    }
}

impl ChoiceWriter for Writer {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn write(&mut self, tokenizer: &Tokenizer, update: Update, is_chunk: bool) -> ApiResult<Option<Value>> {
        let (text, calls) = self.text_and_calls(&update, is_chunk);
        let mut message = json!({});
        if !self.has_begun {
            // A reply of nothing but calls has no content, and a stream does not know that yet.
            let may_lack_content = self.parser.is_some() || !calls.is_empty();
            message = json!({"role": "assistant", "content": if may_lack_content { None } else { Some("") }});
            self.has_begun = true;
        }
        if !text.is_empty() {
            message["content"] = text.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        if message == json!({}) && update.logprobs.is_empty() && update.end.is_none() {
            return Ok(None);
        }

        let finish_reason = match update.finish_reason() {
            Some("stop") if self.calls > 0 => Some("tool_calls"),
            reason => reason,
        };
        let mut choice = json!({"index": update.index, "logprobs": null, "finish_reason": finish_reason});
        choice[if is_chunk { "delta" } else { "message" }] = message;
        if self.has_logprobs {
            choice["logprobs"]["content"] =
                update.logprobs.iter().map(|row| logprobs(tokenizer, row)).collect();
        }
        Ok(Some(choice))
    }
}

fn logprobs(tokenizer: &Tokenizer, row: &TokenLogprobs) -> Value {
    let entry = |token: u32, logprob: f32| {
        let bytes = tokenizer.token_bytes(token);
        json!({"token": String::from_utf8_lossy(&bytes), "logprob": finite(logprob), "bytes": bytes})
    };
    let mut chosen = entry(row.token, row.logprob);
    chosen["top_logprobs"] = row.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
    chosen
}

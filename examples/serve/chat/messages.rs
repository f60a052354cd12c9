//! OpenAI's messages, as templates expect them.

use serde_json::{Value, json};
use shapewise::models::chat::{Message, ToolCall};

use crate::body::Params;
use crate::error::ApiResult;
use crate::limits;

pub fn read(params: &mut Params) -> ApiResult<Vec<Message>> {
    let messages = objects(params, "messages", limits::MESSAGES)?;
    if messages.is_empty() {
        return Err(params.invalid("messages", "there must be at least one"));
    }
    messages.into_iter().map(message).collect()
}

fn objects(params: &mut Params, name: &str, limit: usize) -> ApiResult<Vec<Params>> {
    let items = params.list(name, limit)?.into_iter().enumerate();
    items.map(|(at, item)| Params::within(&format!("{}[{at}]", params.full_name(name)), item)).collect()
}

fn message(mut fields: Params) -> ApiResult<Message> {
    let role: String = fields.required("role")?;
    let role = match &role[..] {
        "system" | "developer" => "system",
        "user" | "assistant" | "tool" => &role,
        _ => {
            return Err(
                fields.invalid("role", "it must be `system`, `developer`, `user`, `assistant` or `tool`")
            );
        }
    };
    let content = match fields.optional("content")? {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => text_of(&fields, parts)?,
        None if role == "assistant" => String::new(),
        _ => return Err(fields.invalid("content", "it must be a text or a list of parts")),
    };
    let mut message = Message::new(role, &content);
    let calls = objects(&mut fields, "tool_calls", usize::MAX)?;
    if !calls.is_empty() {
        message =
            message.with("tool_calls", calls.into_iter().map(tool_call).collect::<ApiResult<Vec<_>>>()?);
    }
    for name in ["name", "tool_call_id", "reasoning_content"] {
        if let Some(text) = fields.optional::<String>(name)? {
            message = message.with(name, text);
        }
    }
    // Clients send a reply back with all that they have added to it.
    fields.ignore(&["refusal", "annotations", "parsed"]);
    fields.finish().map(|()| message)
}

fn text_of(message: &Params, parts: Vec<Value>) -> ApiResult<String> {
    let mut texts: Vec<String> = Vec::new();
    for (at, part) in parts.into_iter().enumerate() {
        let mut part = Params::within(&message.full_name(&format!("content[{at}]")), part)?;
        part.only("type", json!("text"))?;
        texts.push(part.required("text")?);
    }
    Ok(texts.join("\n"))
}

fn tool_call(mut call: Params) -> ApiResult<ToolCall> {
    call.only("type", json!("function"))?;
    let mut function = call.required_object("function")?;
    // The API has them as JSON in a string, and templates want an object.
    let json: String = function.required("arguments")?;
    let arguments = serde_json::from_str(if json.trim().is_empty() { "{}" } else { &json })
        .map_err(|error| function.invalid("arguments", format_args!("it is no JSON object: {error}")))?;
    Ok(ToolCall { name: function.required("name")?, arguments, id: call.optional("id")? })
}

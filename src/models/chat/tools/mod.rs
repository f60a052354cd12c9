//! The calls of tools in a model's reply.

mod parser;
mod syntax;

pub use parser::{ReplyPart, ToolParser};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::{ADD_PROMPT, ChatTemplate, Message};

/// A model's call of a tool.
///
/// It serializes as templates expect it, so `Message::new("assistant", text).with("tool_calls", calls)` puts the reply into
/// the conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// The function's name. The model may have made it up.
    pub name: String,
    /// By their names. They have not been checked against the tool's schema.
    pub arguments: Map<String, Value>,
    /// Only some of Mistral's models write one. Their templates need one of nine letters or digits.
    pub id: Option<String>,
}

impl Serialize for ToolCall {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut call =
            json!({"type": "function", "function": {"name": self.name, "arguments": self.arguments}});
        if let Some(id) = &self.id {
            call["id"] = json!(id);
        }
        call.serialize(serializer)
    }
}

/// How a model writes the calls of tools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolFormat {
    /// `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`, as in Qwen2.5, Qwen3 and Hermes.
    Hermes,
    /// `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, as in Qwen3-Coder and Qwen3.5.
    QwenXml,
    /// A reply that begins with `{"name": "f", "parameters": {"x": 1}}`, or has that after `<|python_tag|>`.
    Llama3,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]`, or in newer models `[TOOL_CALLS]f[ARGS]{"x": 1}`.
    Mistral,
}

/// What each format makes of the call `probe(x="y")`, without white space.
const PROBES: [(&str, ToolFormat); 7] = [
    (r#"<tool_call>{"name":"probe","arguments":{"x":"y"}}</tool_call>"#, ToolFormat::Hermes),
    ("<tool_call><function=probe><parameter=x>y</parameter></function></tool_call>", ToolFormat::QwenXml),
    (r#"<|end_header_id|>{"name":"probe","parameters":{"x":"y"}}"#, ToolFormat::Llama3),
    (r#"<|python_tag|>{"name":"probe","parameters":{"x":"y"}}"#, ToolFormat::Llama3),
    (r#"[TOOL_CALLS][{"name":"probe","arguments":{"x":"y"}"#, ToolFormat::Mistral),
    ("[TOOL_CALLS]probe[ARGS]{", ToolFormat::Mistral),
    ("[TOOL_CALLS]probe[CALL_ID]", ToolFormat::Mistral),
];

impl ChatTemplate {
    /// The format in which it writes a call, and so the one that its model has learnt. `None` if it writes none, or one that
    /// [`ToolParser`] cannot read.
    pub fn tool_format(&self) -> Option<ToolFormat> {
        // Many templates share their tags and differ within them, so only a rendering tells.
        let parameters = json!({"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]});
        let tool = json!({"type": "function", "function": {"name": "probe", "description": "Probes.", "parameters": parameters}});
        let arguments = Map::from_iter([("x".to_owned(), json!("y"))]);
        let call = ToolCall { name: "probe".to_owned(), arguments, id: Some("123456789".to_owned()) };
        let messages =
            [Message::new("user", "Go."), Message::new("assistant", "").with("tool_calls", [call])];
        let mut text = self.clone().with("tools", [tool]).with(ADD_PROMPT, false).render(&messages).ok()?;
        text.retain(|letter| !letter.is_whitespace());
        PROBES.into_iter().find(|(written, _)| text.contains(written)).map(|(_, format)| format)
    }
}

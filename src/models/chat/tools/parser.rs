//! Tells a reply's text from its calls, as it comes.

use serde::Serialize;
use serde_json::Value;

use super::syntax::{Miss, Reader, Tools};
use super::{ToolCall, ToolFormat};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq)]
pub enum ReplyPart {
    /// For the user. It is never empty.
    Text(String),
    /// A whole call.
    Call(ToolCall),
}

/// Finds the calls of tools in a reply, which may come in pieces of any size. Text is passed on as soon as it cannot be the
/// start of a call. The white space before a call is dropped, and what is malformed or cut short stays text.
///
/// The marks of some formats are special tokens, so decode the reply with those.
///
/// ```
/// use shapewise::models::chat::{ReplyPart, ToolFormat, ToolParser};
///
/// let mut parser = ToolParser::new(ToolFormat::Hermes, ());
/// assert_eq!(parser.push("Let me see.\n<tool_"), [ReplyPart::Text("Let me see.".into())]);
/// let parts = parser.push(r#"call>{"name": "time", "arguments": {}}</tool_call>"#);
/// assert!(matches!(&parts[..], [ReplyPart::Call(call)] if call.name == "time"));
/// assert_eq!(parser.finish(), []);
/// ```
#[derive(Clone, Debug)]
pub struct ToolParser {
    format: ToolFormat,
    tools: Tools,
    /// What has been neither passed on nor read as a call.
    pending: String,
    last: Last,
}

/// What was passed on last.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Last {
    Nothing,
    Text,
    Call,
}

impl ToolParser {
    /// `tools` is the list that the template was given, or `()`. Its schemas say which of Qwen's XML values are strings, and its
    /// names tell a call of Llama's from a reply in JSON.
    pub fn new(format: ToolFormat, tools: impl Serialize) -> Self {
        let tools = Tools::new(&serde_json::to_value(tools).unwrap_or(Value::Null));
        Self { format, tools, pending: String::new(), last: Last::Nothing }
    }

    /// What the next piece of the reply settles.
    pub fn push(&mut self, piece: &str) -> Vec<ReplyPart> {
        // A long call is not read again for each token, but only for one that could end it.
        let held = self.pending.trim_start();
        let is_in_call = held.starts_with(self.opener()) || held.starts_with('{');
        self.pending.push_str(piece);
        if is_in_call && !piece.contains(['}', ']', '>']) { Vec::new() } else { self.settle(false) }
    }

    /// What has been held back, now that the reply has ended.
    pub fn finish(mut self) -> Vec<ReplyPart> {
        let mut parts = self.settle(true);
        if self.last != Last::Call || !self.pending.trim().is_empty() {
            self.pass_on(self.pending.len(), &mut parts);
        }
        parts
    }

    fn opener(&self) -> &'static str {
        match self.format {
            ToolFormat::Hermes | ToolFormat::QwenXml => "<tool_call>",
            ToolFormat::Llama3 => "<|python_tag|>",
            ToolFormat::Mistral => "[TOOL_CALLS]",
        }
    }

    /// Where the next call may begin, and where it does without its opener.
    fn next_call(&self) -> Option<(usize, usize)> {
        // Llama's calls need no opener unless text comes before them, and a semicolon may stand between two.
        if self.format == ToolFormat::Llama3 && self.last != Last::Text {
            let mut rest = self.pending.trim_start();
            if self.last == Last::Call {
                rest = rest.strip_prefix(';').unwrap_or(rest).trim_start();
            }
            if rest.starts_with('{') || rest.is_empty() && self.pending.contains(';') {
                return Some((0, self.pending.len() - rest.len()));
            }
        }
        self.pending.find(self.opener()).map(|start| (start, start + self.opener().len()))
    }

    fn settle(&mut self, has_ended: bool) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        while let Some((start, body)) = self.next_call() {
            let text = self.pending[..start].trim_end().len();
            let mut reader = Reader::new(&self.pending[body..], has_ended, &self.tools);
            let outcome = reader.calls(self.format);
            let end = self.pending.len() - reader.rest().len();
            match outcome {
                Ok(calls) => {
                    self.pass_on(text, &mut parts);
                    self.pending.drain(..end - text);
                    parts.extend(calls.into_iter().map(ReplyPart::Call));
                    self.last = Last::Call;
                }
                Err(Miss::Incomplete) => {
                    self.pass_on(text, &mut parts);
                    return parts;
                }
                Err(Miss::NoCall) => {
                    self.pass_on(body, &mut parts);
                    self.last = Last::Text;
                }
            }
        }
        let opener = self.opener();
        let begun = (1..opener.len()).rfind(|&len| self.pending.ends_with(&opener[..len])).unwrap_or(0);
        self.pass_on(self.pending[..self.pending.len() - begun].trim_end().len(), &mut parts);
        parts
    }

    /// Makes text of the first `len` pending bytes.
    fn pass_on(&mut self, len: usize, parts: &mut Vec<ReplyPart>) {
        if len == 0 {
            return;
        }
        match parts.last_mut() {
            Some(ReplyPart::Text(text)) => text.extend(self.pending.drain(..len)),
            _ => parts.push(ReplyPart::Text(self.pending.drain(..len).collect())),
        }
        self.last = Last::Text;
    }
}

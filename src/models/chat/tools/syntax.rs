//! Reads what follows the opener of a call, in each format.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Deserializer, Map, Value};

use super::{ToolCall, ToolFormat};

/// Why nothing has been read.
pub(super) enum Miss {
    /// More text may make a call of it.
    Incomplete,
    NoCall,
}

type Read<T> = Result<T, Miss>;

/// The schema of each function's parameters, by its name. The parsers of many replies share them.
#[derive(Clone, Debug)]
pub(super) struct Tools(Arc<BTreeMap<String, Value>>);

impl Tools {
    pub fn new(tools: &Value) -> Self {
        let entry = |tool: &Value| {
            let function = tool.get("function").unwrap_or(tool);
            Some((function["name"].as_str()?.to_owned(), function["parameters"].clone()))
        };
        Self(Arc::new(tools.as_array().into_iter().flatten().filter_map(entry).collect()))
    }

    /// The value that XML's `text` stands for. Strings are written bare there, so only the schema tells `"1"` from `1`.
    fn value_of(&self, function: &str, parameter: &str, text: &str) -> Value {
        let root = self.0.get(function).unwrap_or(&Value::Null);
        let allows = |kind| allows(root, &root["properties"][parameter], kind);
        let parsed = match text.trim() {
            // As templates print them.
            "True" => Some(Value::Bool(true)),
            "False" => Some(Value::Bool(false)),
            "None" => Some(Value::Null),
            json => serde_json::from_str(json).ok(),
        };
        match parsed {
            Some(value) if !allows("string") || !value.is_string() && allows(kind_of(&value)) => value,
            _ => text.into(),
        }
    }
}

fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Whether `schema` names this type. Its references are to parts of `root`, and may form a cycle.
fn allows(root: &Value, schema: &Value, kind: &str) -> bool {
    let is_kind = |name: &Value| name == kind || name == "number" && kind == "integer";
    let (mut unseen, mut followed) = (vec![schema], BTreeSet::new());
    while let Some(schema) = unseen.pop() {
        let listed = |key| schema[key].as_array().into_iter().flatten();
        if listed("type").chain([&schema["type"]]).any(is_kind)
            || listed("enum").chain(schema.get("const")).any(|value| kind_of(value) == kind)
        {
            return true;
        }
        unseen.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(listed));
        if let Some(pointer) = schema["$ref"].as_str().and_then(|path| path.strip_prefix('#'))
            && followed.insert(pointer)
        {
            unseen.extend(root.pointer(pointer));
        }
    }
    false
}

pub(super) struct Reader<'a> {
    rest: &'a str,
    has_ended: bool,
    tools: &'a Tools,
}

impl<'a> Reader<'a> {
    pub fn new(text: &'a str, has_ended: bool, tools: &'a Tools) -> Self {
        Self { rest: text, has_ended, tools }
    }

    pub fn rest(&self) -> &'a str {
        self.rest
    }

    /// One call, or those of one list.
    pub fn calls(&mut self, format: ToolFormat) -> Read<Vec<ToolCall>> {
        let call = match format {
            ToolFormat::Hermes => call_of(&self.json()?)?,
            ToolFormat::QwenXml => self.xml_call()?,
            ToolFormat::Llama3 => self.llama_call()?,
            ToolFormat::Mistral if self.rest.trim_start().starts_with('[') => return self.list_of_calls(),
            ToolFormat::Mistral => self.mistral_call()?,
        };
        // A model may end its turn without closing its last call.
        let is_last = self.has_ended && self.rest.trim().is_empty();
        if matches!(format, ToolFormat::Hermes | ToolFormat::QwenXml) && !is_last {
            self.expect("</tool_call>")?;
        }
        Ok(vec![call])
    }

    fn llama_call(&mut self) -> Read<ToolCall> {
        let object = self.json()?;
        let call = call_of(&object)?;
        let Tools(tools) = self.tools;
        // Nothing else tells it from a reply such as `{"name": "Ada"}`.
        let is_call = if tools.is_empty() {
            object.get("parameters").is_some()
        } else {
            tools.contains_key(&call.name)
        };
        if is_call { Ok(call) } else { Err(Miss::NoCall) }
    }

    fn list_of_calls(&mut self) -> Read<Vec<ToolCall>> {
        self.json()?.as_array().ok_or(Miss::NoCall)?.iter().map(call_of).collect()
    }

    fn mistral_call(&mut self) -> Read<ToolCall> {
        let name = self.word()?;
        let id = if self.takes("[CALL_ID]")? { Some(self.word()?) } else { None };
        self.expect("[ARGS]")?;
        Ok(ToolCall { name, arguments: arguments_of(&self.json()?)?, id })
    }

    fn xml_call(&mut self) -> Read<ToolCall> {
        self.expect("<function=")?;
        let name = self.word()?;
        self.expect(">")?;
        let mut arguments = Map::new();
        while self.takes("<parameter=")? {
            let parameter = self.until(">")?;
            let text = self.until("</parameter>")?;
            // The tags have lines of their own. Any other white space belongs to the value.
            let text = text.strip_prefix('\n').unwrap_or(text);
            let text = text.strip_suffix('\n').unwrap_or(text);
            arguments.insert(parameter.to_owned(), self.tools.value_of(&name, parameter, text));
        }
        self.expect("</function>")?;
        Ok(ToolCall { name, arguments, id: None })
    }

    /// For text that ends too early.
    fn cut_short(&self) -> Miss {
        if self.has_ended { Miss::NoCall } else { Miss::Incomplete }
    }

    /// Whether `tag` comes next, after any white space.
    fn takes(&mut self, tag: &str) -> Read<bool> {
        let text = self.rest.trim_start();
        match text.strip_prefix(tag) {
            Some(rest) => self.rest = rest,
            None if tag.starts_with(text) => return Err(self.cut_short()),
            None => return Ok(false),
        }
        Ok(true)
    }

    fn expect(&mut self, tag: &str) -> Read<()> {
        if self.takes(tag)? { Ok(()) } else { Err(Miss::NoCall) }
    }

    fn until(&mut self, tag: &str) -> Read<&'a str> {
        let (text, rest) = self.rest.split_once(tag).ok_or_else(|| self.cut_short())?;
        self.rest = rest;
        Ok(text)
    }

    /// A name or an id.
    fn word(&mut self) -> Read<String> {
        let text = self.rest.trim_start();
        let end = text.find(|letter: char| letter.is_whitespace() || "<>[]{}".contains(letter));
        let (word, rest) = text.split_at(end.ok_or_else(|| self.cut_short())?);
        self.rest = rest;
        if word.is_empty() { Err(Miss::NoCall) } else { Ok(word.to_owned()) }
    }

    /// An object or a list. A tag within one of its strings is no tag.
    fn json(&mut self) -> Read<Value> {
        if self.rest.trim_start().starts_with(|letter| letter != '{' && letter != '[') {
            return Err(Miss::NoCall);
        }
        let mut values = Deserializer::from_str(self.rest).into_iter();
        match values.next() {
            Some(Ok(value)) => {
                self.rest = &self.rest[values.byte_offset()..];
                Ok(value)
            }
            Some(Err(error)) if !error.is_eof() => Err(Miss::NoCall),
            _ => Err(self.cut_short()),
        }
    }
}

fn call_of(object: &Value) -> Read<ToolCall> {
    let name = object["name"].as_str().filter(|name| !name.is_empty()).ok_or(Miss::NoCall)?.to_owned();
    let arguments = arguments_of(object.get("arguments").unwrap_or(&object["parameters"]))?;
    Ok(ToolCall { name, arguments, id: object["id"].as_str().map(str::to_owned) })
}

fn arguments_of(value: &Value) -> Read<Map<String, Value>> {
    match value {
        Value::Object(arguments) => Ok(arguments.clone()),
        Value::Null => Ok(Map::new()),
        // As OpenAI's API has them, which some models imitate.
        Value::String(json) => serde_json::from_str(json).map_err(|_| Miss::NoCall),
        _ => Err(Miss::NoCall),
    }
}

//! `tools` and `tool_choice`.

use serde_json::{Value, json};
use shapewise::models::chat::{ToolFormat, ToolParser};
use shapewise::models::session::Guide;

use crate::body::Params;
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::server::Server;
use crate::settings::Settings;

pub struct Tools {
    /// As the client has sent them, for the template.
    pub list: Vec<Value>,
    pub max_calls: usize,
    choice: Choice,
}

enum Choice {
    None,
    Auto,
    /// The reply must be a call of one of these functions.
    Required(Vec<Value>),
}

impl Tools {
    pub fn read(params: &mut Params) -> ApiResult<Self> {
        let list: Vec<Value> = params.list("tools", limits::TOOLS)?;
        for (at, tool) in list.iter().enumerate() {
            check(Params::within(&format!("tools[{at}]"), tool.clone())?)?;
        }
        let mut functions = list.iter().map(|tool| tool["function"].clone());
        let choice = match params.optional("tool_choice")?.unwrap_or(json!("auto")) {
            choice if choice == "none" || choice == "auto" && list.is_empty() => Choice::None,
            choice if choice == "auto" => Choice::Auto,
            choice if choice == "required" && !list.is_empty() => Choice::Required(functions.collect()),
            choice => match functions.find(|function| function["name"] == choice["function"]["name"]) {
                Some(function) => Choice::Required(vec![function]),
                None => {
                    let problem =
                        "it must be `none` or `auto`, or with `tools` it may be `required` or one of those";
                    return Err(params.invalid("tool_choice", problem));
                }
            },
        };
        let max_calls = if params.optional("parallel_tool_calls")? == Some(false) { 1 } else { usize::MAX };
        Ok(Self { list, max_calls, choice })
    }

    /// Sets the guide that a required call needs. Returns what finds the calls in a reply, if there may be any.
    pub fn apply(&self, server: &Server, settings: &mut Settings) -> ApiResult<Option<ToolParser>> {
        let format = match &self.choice {
            Choice::None => return Ok(None),
            Choice::Auto => self.format_for_auto(server, settings)?,
            Choice::Required(functions) => {
                let key =
                    if server.tool_format == Some(ToolFormat::Llama3) { "parameters" } else { "arguments" };
                let guide = Guide::json_schema(&server.tokenizer, &schema_of_a_call(functions, key));
                settings.guide = Some(guide.map_err(ApiError::blame("tools"))?);
                // In that format, a call is a reply of nothing but JSON.
                ToolFormat::Llama3
            }
        };
        Ok(Some(ToolParser::new(format, &self.list)))
    }

    /// Where the model chooses between text and calls, no guide can hold it to either.
    fn format_for_auto(&self, server: &Server, settings: &Settings) -> ApiResult<ToolFormat> {
        const ADVICE: &str = "so `tool_choice` must be `none`, `required` or a function";
        if let Some(at) = self.list.iter().position(|tool| tool["function"]["strict"] == true) {
            let problem = format!("only a required call is held to its schema, {ADVICE}");
            return Err(ApiError::unsupported(&format!("tools[{at}].function.strict"), problem));
        }
        if settings.guide.is_some() {
            return Err(ApiError::unsupported(
                "tool_choice",
                format_args!("the reply has a format to keep to, {ADVICE}"),
            ));
        }
        server.tool_format.ok_or_else(|| {
            ApiError::unsupported(
                "tools",
                format_args!("the model's template writes no calls in a known format, {ADVICE}"),
            )
        })
    }
}

fn check(mut tool: Params) -> ApiResult<()> {
    tool.only("type", json!("function"))?;
    let mut function = tool.required_object("function")?;
    let name: String = function.required("name")?;
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
    if !(1..=128).contains(&name.len()) || !name.chars().all(is_allowed) {
        return Err(
            function.invalid("name", "it must be 1 to 128 letters, digits, underscores, dashes or dots")
        );
    }
    function.object("parameters").map(drop)
}

/// `{"name": ..., KEY: ...}` for any of the functions.
fn schema_of_a_call(functions: &[Value], key: &str) -> Value {
    let call = |(at, function): (usize, &Value)| {
        let mut arguments = function["parameters"].clone();
        if arguments.is_null() {
            arguments["additionalProperties"] = json!(false);
        }
        arguments["type"] = json!("object");
        move_references(&mut arguments, &format!("#/anyOf/{at}/properties/{key}"));
        json!({
            "type": "object",
            "properties": {"name": {"const": function["name"]}, key: arguments},
            "required": ["name", key],
            "additionalProperties": false,
        })
    };
    json!({"anyOf": Vec::from_iter(functions.iter().enumerate().map(call))})
}

/// For a schema that becomes the part `root` of another.
fn move_references(schema: &mut Value, root: &str) {
    if let Some(Value::String(reference)) = schema.get_mut("$ref")
        && (reference == "#" || reference.starts_with("#/"))
    {
        reference.replace_range(..1, root);
    }
    match schema {
        Value::Object(fields) => fields.values_mut().for_each(|part| move_references(part, root)),
        Value::Array(items) => items.iter_mut().for_each(|part| move_references(part, root)),
        _ => {}
    }
}

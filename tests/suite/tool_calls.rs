//! Calls of tools in replies. The replies are written as the models' own templates write them.

use serde_json::{Value, json};
use shapewise::models::ModelFiles;
use shapewise::models::chat::ToolFormat::{Hermes, Llama3, Mistral, QwenXml};
use shapewise::models::chat::{ChatTemplate, Message, ReplyPart, ToolCall, ToolFormat, ToolParser};
use shapewise::prelude::*;

use crate::common::*;

fn tools() -> Value {
    let properties = json!({
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "code": {"$ref": "#/$defs/code"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "exact": {"type": "boolean"},
        "hours": {"type": "array"},
    });
    let code = json!({"anyOf": [{"$ref": "#/$defs/code"}, {"enum": ["007", "12"]}]});
    let parameters = json!({"type": "object", "properties": properties, "$defs": {"code": code}});
    json!([
        {"type": "function", "function": {"name": "weather", "parameters": parameters}},
        {"type": "function", "function": {"name": "time"}},
    ])
}

/// Each text as a string, and each call as its name and its arguments.
fn parsed<'a>(format: ToolFormat, pieces: impl IntoIterator<Item = &'a str>) -> Value {
    let mut parser = ToolParser::new(format, tools());
    let mut parts: Vec<ReplyPart> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
    parts.extend(parser.finish());
    let mut all = Vec::new();
    for part in parts {
        match (part, all.last_mut()) {
            (ReplyPart::Text(more), Some(Value::String(text))) => text.push_str(&more),
            (ReplyPart::Text(text), _) => all.push(json!(text)),
            (ReplyPart::Call(call), _) => all.push(json!([call.name, call.arguments])),
        }
    }
    all.into()
}

/// Whole, letter by letter, and cut in two at each place.
#[track_caller]
fn assert_parsed(format: ToolFormat, reply: &str, expected: &Value) {
    assert_eq!(&parsed(format, reply.split_inclusive(|_| true)), expected, "{reply:?} by letters");
    for (at, _) in reply.char_indices() {
        assert_eq!(&parsed(format, [&reply[..at], &reply[at..]]), expected, "{reply:?} cut at {at}");
    }
}

#[test]
fn calls_are_found_wherever_the_reply_is_cut() {
    let both = json!(["Hm, 晴れ?", ["weather", {"city": "東京", "days": 2}], ["time", {}]]);
    let replies = [
        (
            Hermes,
            "Hm, 晴れ?\n<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"東京\", \"days\": 2}}\n</tool_call>\n\
             <tool_call>\n{\"name\": \"time\", \"arguments\": {}}\n</tool_call>\n",
        ),
        (
            QwenXml,
            "Hm, 晴れ?\n\n<tool_call>\n<function=weather>\n<parameter=city>\n東京\n</parameter>\n<parameter=days>\n2\n</parameter>\n\
             </function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>",
        ),
        (
            Llama3,
            r#"Hm, 晴れ?<|python_tag|>{"name": "weather", "parameters": {"city": "東京", "days": 2}}; {"name": "time", "parameters": {}} "#,
        ),
        (
            Mistral,
            r#"Hm, 晴れ?[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "東京", "days": 2}}, {"name": "time", "arguments": {}}]"#,
        ),
        (
            Mistral,
            r#"Hm, 晴れ?[TOOL_CALLS]weather[ARGS]{"city": "東京", "days": 2}[TOOL_CALLS]time[CALL_ID]a1b2c3d4e[ARGS]{}"#,
        ),
    ];
    for (format, reply) in replies {
        assert_parsed(format, reply, &both);
    }
}

#[test]
fn what_models_write_at_the_edges_of_a_format_is_understood() {
    let time = json!(["time", {}]);
    let cases = [
        (Llama3, "\n{\"type\": \"function\", \"name\": \"time\", \"parameters\": {}}", json!([time])),
        (Hermes, r#"<tool_call>{"name": "time"}"#, json!([time])),
        (
            Hermes,
            r#"<tool_call>{"arguments": "{}", "name": "time"}</tool_call> Done. "#,
            json!([time, " Done. "]),
        ),
        (
            Hermes,
            r#"<tool_call>{"name": "weather", "arguments": {"city": "}</tool_call>", "days": -1.5e3}}</tool_call>"#,
            json!([["weather", {"city": "}</tool_call>", "days": -1500.0}]]),
        ),
        (
            Hermes,
            r#"I write <tool_call> now. <tool_call>{"name": "time", "arguments": {}}</tool_call>"#,
            json!(["I write <tool_call> now.", time]),
        ),
    ];
    for (format, reply, expected) in cases {
        assert_parsed(format, reply, &expected);
    }
}

#[test]
fn what_is_no_whole_call_stays_text() {
    let replies = [
        (Hermes, " a < b, <tool> and <tool_ \n"),
        (Hermes, "So:\n<tool_call>\n{\"name\": \"time\", \"argum"),
        (Hermes, "<tool_call>{'name': 'time'}</tool_call>"),
        (Hermes, r#"<tool_call>{"name": "time", "arguments": [1]}</tool_call>"#),
        (QwenXml, "<tool_call>\n<function=weather>\n<parameter=city>\nOslo"),
        (Llama3, r#"{"name": "Ada", "parameters": {}}"#),
        (Llama3, r#"Write {"name": "time", "parameters": {}}"#),
        (Llama3, "<|python_tag|>print(1)"),
        (Llama3, "{a, b}; c"),
        (Mistral, "[TOOL_CALLS]time is up [1]"),
    ];
    for (format, reply) in replies {
        assert_parsed(format, reply, &json!([reply]));
    }
}

#[test]
fn the_schema_says_which_values_in_xml_are_strings() {
    let cases = [
        ("city", "1984", json!("1984")),
        ("city", " two\nlines\n", json!(" two\nlines\n")),
        ("city", "\"quoted\"", json!("\"quoted\"")),
        ("code", "12", json!("12")),
        ("note", "None", json!(null)),
        ("note", "true", json!("true")),
        ("exact", "True", json!(true)),
        ("hours", "[1, \"2\"]", json!([1, "2"])),
        ("days", "many", json!("many")),
    ];
    for (name, text, value) in cases {
        let reply = format!(
            "<tool_call>\n<function=weather>\n<parameter={name}>\n{text}\n</parameter>\n</function>\n</tool_call>"
        );
        assert_parsed(QwenXml, &reply, &json!([["weather", {name: value}]]));
    }
}

#[test]
fn text_is_passed_on_at_once_and_a_call_when_it_ends() {
    let mut parser = ToolParser::new(Mistral, ());
    assert_eq!(parser.push("See ["), [ReplyPart::Text("See".into())]);
    assert_eq!(parser.push("1]."), [ReplyPart::Text(" [1].".into())]);
    assert_eq!(parser.push("[TOOL_CALLS]time[CALL_ID]a1b2c3d4e[ARGS]{"), []);
    let call = ToolCall { name: "time".into(), arguments: Default::default(), id: Some("a1b2c3d4e".into()) };
    assert_eq!(parser.push("}"), [ReplyPart::Call(call)]);
}

#[test]
fn a_templates_format_is_that_in_which_it_writes_a_call() -> Result<()> {
    let files = ModelFiles::open(fixture_file("../gguf/quantized.gguf"))?;
    let cases = [
        (r#"<tool_call> {{ f | tojson }} </tool_call>"#, Some(Hermes)),
        (
            "<tool_call><function={{ f.name }}>{% for k, v in f.arguments | items %}<parameter={{ k }}>{{ v }}</parameter>\
             {% endfor %}</function></tool_call>",
            Some(QwenXml),
        ),
        (
            r#"<|python_tag|>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }} }"#,
            Some(Llama3),
        ),
        ("[TOOL_CALLS][{{ f | tojson }}]", Some(Mistral)),
        ("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", Some(Mistral)),
        ("<tool_call>{{ f.name }}({{ f.arguments | tojson }})</tool_call>", None),
        ("{{ raise_exception('no tools') }}", None),
    ];
    for (written, format) in cases {
        let source = format!(
            "{{% for call in messages[-1].tool_calls %}}{{% set f = call.function %}}{written}{{% endfor %}}"
        );
        let template = ChatTemplate::new(&source, &files)?;
        assert_eq!(template.tool_format(), format, "{written}");
        if let Some(format) = format {
            let arguments = serde_json::from_str(r#"{"city": "12", "days": 12}"#).unwrap();
            let call = ToolCall { name: "weather".into(), arguments, id: None };
            let reply = template.render(&[Message::new("assistant", "").with("tool_calls", [call])])?;
            assert_parsed(format, &reply, &json!([["weather", {"city": "12", "days": 12}]]));
        }
    }
    assert_eq!(ChatTemplate::load(&files)?.tool_format(), None);
    Ok(())
}

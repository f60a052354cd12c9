//! The example `serve` on a tiny model. `tests/server/check.py` has real models, and OpenAI's own client.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use shapewise::models::chat::{ChatTemplate, Message};
use shapewise::models::session::{Request, Session};
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::examples::{command, failure};
use crate::gguf::gguf_fixture;

const KEY: &str = "SHAPEWISE_API_KEY";
const LOCAL: &str = "Host: localhost\r\nContent-Type: application/json";
const CHAT: &str = "POST /v1/chat/completions";

fn serve() -> Command {
    let mut command =
        command("serve", &["--model", gguf_fixture("quantized.gguf").to_str().unwrap(), "--port", "0"]);
    command.env_remove(KEY);
    command
}

struct Server {
    process: Child,
    address: String,
}

impl Server {
    fn start(command: &mut Command) -> Self {
        let mut server =
            Self { process: command.stdout(Stdio::piped()).spawn().unwrap(), address: String::new() };
        let line = BufReader::new(server.process.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        server.address = line.strip_prefix("listening on http://").unwrap().to_owned();
        assert!(server.address.starts_with("127.0.0.1:"));
        server
    }

    /// The status and the body of the answer. In HTTP/1.0, that has no chunks.
    fn exchange(&self, route: &str, headers: &str, length: usize, body: &str) -> (u16, String) {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let request = format!("{route} HTTP/1.0\r\n{headers}\r\nContent-Length: {length}\r\n\r\n{body}");
        stream.write_all(request.as_bytes()).unwrap();
        let mut reader = BufReader::new(stream);
        let head: Vec<String> =
            reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = String::new();
        reader.take(length.unwrap_or(u64::MAX)).read_to_string(&mut body).unwrap();
        (head[0][9..12].parse().unwrap(), body)
    }

    fn ask(&self, route: &str, headers: &str, body: &str) -> (u16, Value) {
        let (status, body) = self.exchange(route, headers, body.len(), body);
        (status, serde_json::from_str(&body).unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// A request for a chat, with these fields too.
fn chat(fields: &Value) -> String {
    let mut body =
        json!({"model": "any", "messages": [{"role": "user", "content": "the user"}], "max_tokens": 12});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body.to_string()
}

#[test]
fn a_reply_is_that_of_a_session_whole_and_streamed() -> Result<()> {
    let files = ModelFiles::open(gguf_fixture("quantized.gguf"))?;
    let tokenizer = Tokenizer::load(&files)?;
    let mut model = load_language_model(&files, Precision::Stored)?;
    model.to_device(chosen_device().map_or(Ok(Device::cpu()), |name| name.parse())?)?;
    let mut session = Session::new(model.into());
    session.push(&ChatTemplate::load(&files)?.encode(&tokenizer, &[Message::new("user", "the user")])?)?;
    let request = Request::new(12, Sampling::greedy()).stop_at(files.end_tokens()?);
    let expected: String = tokenizer.stream(&[], session.generate(request)).collect::<Result<_>>()?;
    assert!(!expected.is_empty());

    let server = Server::start(&mut serve());
    let (_, whole) = server.ask(CHAT, LOCAL, &chat(&json!({"temperature": 0, "user": "me", "stop": null})));
    assert_eq!(whole["choices"][0]["message"]["content"], expected, "{whole}");
    let body = chat(&json!({"temperature": 0, "stream": true}));
    let (_, events) = server.exchange(CHAT, LOCAL, body.len(), &body);
    let chunks = events
        .strip_suffix("data: [DONE]\n\n")
        .unwrap()
        .lines()
        .filter_map(|line| line.strip_prefix("data: "));
    let text = |chunk: Value| chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default().to_owned();
    assert_eq!(chunks.map(|chunk| text(serde_json::from_str(chunk).unwrap())).collect::<String>(), expected);
    Ok(())
}

#[test]
fn a_bad_request_is_refused_by_the_name_of_its_parameter() {
    let server = Server::start(serve().args(["--queue", "4"]));
    let said = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let schema = |schema: Value| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let tools =
        |strict| json!({"tools": [{"type": "function", "function": {"name": "f", "strict": strict}}]});
    let cases = [
        (json!({"reasoning_effort": "high"}), "reasoning_effort", "not implemented"),
        (json!({"modalities": ["audio"]}), "modalities", "only [\"text\"]"),
        (json!({"temperature": 3, "stream": true}), "temperature", "from 0 to 2"),
        (json!({"max_tokens": -1}), "max_tokens", "-1"),
        (json!({"n": 0}), "n", "from 1 to 128"),
        (json!({"n": 5}), "n", "room for 4"),
        (json!({"top_logprobs": 2}), "top_logprobs", "needs `logprobs`"),
        (json!({"n": 128, "logprobs": true, "top_logprobs": 20, "max_tokens": 1000}), "logprobs", "in all"),
        (json!({"logit_bias": {"999999": 1}}), "logit_bias", "no token 999999"),
        (json!({"messages": []}), "messages", "at least one"),
        (json!({"messages": [{"role": "tool", "content": ""}]}), "messages", "no such role"),
        (said(json!([{"type": "image_url"}])), "messages[0].content[0].type", "only \"text\""),
        (said(json!("1 ".repeat(5000))), "messages", "maximum context length"),
        (schema(json!({"type": "colour"})), "response_format", "colour"),
        (schema(json!({"description": "x".repeat(200_000)})), "response_format", "limit"),
        (tools(false), "tools", "no calls in a known format"),
        (tools(true), "tools[0].function.strict", "only a required call"),
        (json!({"tool_choice": "required"}), "tool_choice", "with `tools`"),
    ];
    for (fields, param, cause) in cases {
        let (status, answer) = server.ask(CHAT, LOCAL, &chat(&fields));
        let error = &answer["error"];
        assert_eq!(
            (status, &error["param"], &error["type"]),
            (400, &json!(param), &json!("invalid_request_error")),
            "{answer}"
        );
        assert_contains(error["message"].as_str().unwrap(), &[cause]);
    }

    let others = [
        (CHAT, "{".to_owned(), 400),
        (CHAT, "[".repeat(100_000), 400),
        (CHAT, chat(&json!({"stop": ["x".repeat(2000)], "stream": true})), 400),
        ("POST /v1/completions", json!({"prompt": [999_999]}).to_string(), 400),
        ("POST /v1/completions", json!({"prompt": []}).to_string(), 400),
        ("POST /v1/embeddings", json!({"input": "x"}).to_string(), 404),
        ("GET /v1/models/other", String::new(), 404),
        ("GET /v1/images", String::new(), 404),
        ("GET /v1/completions", String::new(), 405),
    ];
    for (route, body, expected) in others {
        let (status, answer) = server.ask(route, LOCAL, &body);
        assert!(status == expected && answer["error"]["message"].is_string(), "{route}: {status} {answer}");
    }
    assert_eq!(server.exchange(CHAT, LOCAL, 3 << 20, "").0, 413);
    assert_eq!(server.ask(CHAT, LOCAL, &chat(&json!({"n": 2}))).0, 200);
}

#[test]
fn without_a_key_it_answers_no_web_page() {
    let server = Server::start(&mut serve());
    let cases = [
        ("127.0.0.1:8000", "application/json; charset=utf-8", 200),
        ("[::1]:8000", "application/json", 200),
        ("localhost.example", "application/json", 403),
        ("127.0.0.1.example:8000", "application/json", 403),
        ("localhost", "text/plain", 415),
    ];
    for (host, kind, status) in cases {
        let headers = format!("Host: {host}\r\nContent-Type: {kind}");
        assert_eq!(server.ask(CHAT, &headers, &chat(&json!({}))).0, status, "{headers}");
    }
}

#[test]
fn other_machines_need_a_key_and_then_every_request_does() {
    // With a model that is not there, it could not go on to listen even if this check failed.
    let refusal = |host, key: Option<&str>| {
        let mut command = command("serve", &["--model", "./absent.gguf", "--port", "0", "--host", host]);
        failure(command.env_remove(KEY).envs(key.map(|key| (KEY, key))).output().unwrap())
    };
    assert_contains(&refusal("0.0.0.0", None), &["needs an API key", KEY]);
    assert_contains(&refusal("127.0.0.1", Some("")), &[KEY, "one or more"]);

    let server = Server::start(serve().env(KEY, "sesame"));
    for (authorization, status) in
        [("Bearer sesame", 200), ("Bearer sesam", 401), ("Bearer sesame2", 401), ("sesame", 401), ("", 401)]
    {
        for route in ["GET /v1/models", "GET /health"] {
            let headers = format!("Host: models.example\r\nAuthorization: {authorization}");
            assert_eq!(server.ask(route, &headers, "").0, status, "{authorization}");
        }
    }
}

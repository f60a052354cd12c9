//! Chats with a model: `cargo run --release --features pretrained --example chat -- --model NAME_OR_PATH`.

mod common;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use common::{Failure, not_negative};
use shapewise::models::chat::{ChatTemplate, Message};
use shapewise::models::session::{Request, Session};
use shapewise::models::*;
use shapewise::prelude::*;

/// Replies to each line of its input, and remembers the conversation.
#[derive(Parser)]
#[command(name = "chat", allow_negative_numbers = true)]
struct Options {
    #[command(flatten)]
    model: common::pretrained::Model,
    /// Instructions that come before the conversation
    #[arg(long, allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens of a reply
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    /// Higher is bolder; 0 always takes the likeliest token [default: the model's own sampling]
    #[arg(long, value_parser = not_negative)]
    temperature: Option<f64>,
    /// Decides the samples
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How the keys and values are kept: f32, f16 or bf16
    #[arg(long, default_value_t = Precision::F32)]
    cache: Precision,
    /// A Jinja file, in place of the model's own template
    #[arg(long, value_name = "FILE")]
    template: Option<PathBuf>,
}

fn main() -> ExitCode {
    common::run(|options: Options, _| run(&options).map(|()| ExitCode::SUCCESS))
}

fn run(options: &Options) -> Result<(), Failure> {
    let files = options.model.open()?;
    let template = match &options.template {
        Some(path) => ChatTemplate::new(&common::read_text(path)?, &files)?,
        None => ChatTemplate::load(&files)?,
    };
    let tokenizer = Tokenizer::load(&files)?;
    let sampling =
        options.temperature.map_or_else(|| files.sampling(), |chosen| Ok(Sampling::temperature(chosen)))?;
    let ends = files.end_tokens()?;
    let mut session = Session::new(Arc::from(options.model.load(&files)?)).cache_in(options.cache)?;
    let mut messages = Vec::from_iter(options.system.iter().map(|text| Message::new("system", text)));

    let mut out = io::stdout();
    invite();
    for (turn, line) in (0..).zip(io::stdin().lines()) {
        let line = line.map_err(|error| format!("cannot read the input: {error}"))?;
        messages.push(Message::new("user", line.trim_start_matches('\u{feff}')));
        // The session reads only what is new in it.
        session.set_tokens(&template.encode(&tokenizer, &messages)?)?;
        let request = Request::new(options.tokens, sampling.clone()).seed(options.seed.wrapping_add(turn));
        let request = request.stop_at(ends.clone()).decode_with(tokenizer.decoder(&[]));
        for piece in session.generate(request).text() {
            out.write_all(piece?.as_bytes()).and_then(|()| out.flush())?;
        }
        writeln!(out)?;
        messages.push(Message::new("assistant", session.reply().text()));
        invite();
    }
    Ok(())
}

fn invite() {
    if io::stdin().is_terminal() {
        eprint!("> ");
    }
}

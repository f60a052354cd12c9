//! Continues or scores a text: `cargo run --release --features pretrained --example generate -- --model NAME_OR_PATH`.

mod common;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use clap::Parser;
use common::{Failure, not_negative, positive, read_text};
use shapewise::models::session::{Ending, Request, Session};
use shapewise::models::*;
use shapewise::prelude::*;

/// Continues a prompt with a pretrained language model, or scores a text.
#[derive(Parser)]
#[command(name = "generate", allow_negative_numbers = true)]
struct Options {
    #[command(flatten)]
    model: common::pretrained::Model,
    /// The text to continue
    #[arg(long, default_value = "Once upon a time", allow_hyphen_values = true)]
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 100)]
    tokens: usize,
    /// Higher is bolder; 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.8, value_parser = not_negative)]
    temperature: f64,
    /// Samples among this many of the likeliest tokens; 0 for all
    #[arg(long, default_value_t = 40)]
    top_k: usize,
    /// Samples among the fewest tokens whose probabilities reach this sum
    #[arg(long, default_value_t = 1.0, value_parser = positive)]
    top_p: f64,
    /// Above 1, makes the tokens that have come up less likely
    #[arg(long, default_value_t = 1.0, value_parser = positive)]
    repetition_penalty: f64,
    /// Ends the text before this string; it may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Decides the sample
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Prints the mean cross-entropy of this file's tokens instead
    #[arg(long, value_name = "FILE")]
    score: Option<PathBuf>,
}

fn main() -> ExitCode {
    common::run(|options: Options, _| run(&options).map(|()| ExitCode::SUCCESS))
}

fn run(options: &Options) -> Result<(), Failure> {
    let scored = options.score.as_deref().map(read_text).transpose()?;
    let files = options.model.open()?;
    let model = options.model.load(&files)?;
    let tokenizer = Tokenizer::load(&files)?;
    let mut out = io::stdout();
    if let Some(text) = scored {
        let tokens = tokenizer.encode(&text)?;
        let loss = model
            .loss(&Tokens::from_slice(&tokens, [1, tokens.len()])?.to_device(options.model.on.device)?)?
            .item()?;
        return Ok(writeln!(out, "tokens {} loss {loss:.5}", tokens.len())?);
    }

    let top_k = if options.top_k == 0 { usize::MAX } else { options.top_k };
    let sampling = Sampling::temperature(options.temperature).top_k(top_k).top_p(options.top_p);
    let prompt = tokenizer.encode_prompt(&options.prompt)?;
    let context = model.context();
    let mut session = Session::new(Arc::from(model));
    session.push(&prompt)?;
    // The last token is never read, so it needs no room.
    let max_tokens = options.tokens.min((context - prompt.len()).saturating_add(1));
    let request = Request::new(max_tokens, sampling.repetition_penalty(options.repetition_penalty));
    let request = request.seed(options.seed).stop_at(files.end_tokens()?).stop_strings(&options.stop);
    let mut generation = session.generate(request.decode_with(tokenizer.decoder(&prompt)));
    // A prompt or a setting that is refused prints nothing.
    let mut token = generation.next().transpose()?;
    write!(out, "{}", options.prompt)?;
    let (mut times, mut printed) = (Vec::new(), 0);
    loop {
        let text = generation.reply().text();
        out.write_all(&text.as_bytes()[printed..]).and_then(|()| out.flush())?;
        printed = text.len();
        if token.is_none() {
            break;
        }
        times.push(Instant::now());
        token = generation.next().transpose()?;
    }
    writeln!(out)?;
    if max_tokens < options.tokens && generation.reply().ending() == Some(Ending::Limit) {
        eprintln!("stopped, since the model's context of {context} tokens is full");
    }
    if let [first, .., last] = times[..] {
        eprintln!(
            "{} tokens, {:.1} a second",
            times.len(),
            (times.len() - 1) as f64 / (last - first).as_secs_f64()
        );
    }
    Ok(())
}

//! Writes speech down: `cargo run --release --features pretrained --example transcribe -- --model NAME_OR_DIR FILE.wav`.

mod common;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use shapewise::models::whisper::{Whisper, read_wav};
use shapewise::models::{ModelFiles, Tokenizer};
use shapewise::prelude::*;

/// Prints what is said in a WAV file of any length.
#[derive(Parser)]
#[command(name = "transcribe")]
struct Options {
    /// A Whisper on the Hugging Face hub, such as openai/whisper-tiny, or a folder
    #[arg(long, value_name = "NAME_OR_DIR")]
    model: PathBuf,
    /// The recording
    #[arg(value_name = "FILE.wav")]
    recording: PathBuf,
    /// Its language, such as en or de [default: the model's own, or the one that is heard at the start]
    #[arg(long, value_name = "CODE")]
    language: Option<String>,
    /// How the weights are kept: f32, bf16, f16, q8, q8_0 or q4
    #[arg(long, default_value = "f32", value_parser = common::pretrained::weights)]
    weights: Precision,
    #[command(flatten)]
    on: common::On,
}

fn main() -> ExitCode {
    common::run(|options: Options, _| {
        let samples = read_wav(&options.recording)?;
        let files = ModelFiles::open(&options.model)?;
        let tokenizer = Tokenizer::load(&files)?;
        let mut model = Whisper::load(&files, options.weights)?;
        model.to_device(options.on.device)?;
        let tokens = model.transcribe(&samples, options.language.as_deref())?;
        writeln!(io::stdout(), "{}", tokenizer.decode(&tokens)?.trim())?;
        Ok(ExitCode::SUCCESS)
    })
}

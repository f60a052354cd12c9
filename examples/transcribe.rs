//! Writes speech down: `cargo run --release --features pretrained --example transcribe -- --model NAME_OR_DIR FILE`.

mod common;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use shapewise::models::whisper::{Whisper, read_audio};
use shapewise::models::{ModelFiles, Tokenizer};
use shapewise::prelude::*;

/// Prints what is said in a recording of any length.
#[derive(Parser)]
#[command(name = "transcribe")]
struct Options {
    /// A Whisper on the Hugging Face hub, such as openai/whisper-tiny, or a folder
    #[arg(long, value_name = "NAME_OR_DIR")]
    model: PathBuf,
    /// A WAV, MP3, FLAC or Ogg Vorbis file
    #[arg(value_name = "FILE")]
    recording: PathBuf,
    /// Its language, such as en or de [default: the model's own, or the one that is heard at the start]
    #[arg(long, value_name = "CODE")]
    language: Option<String>,
    /// Prints a line for each segment, with its start and its end
    #[arg(long)]
    timestamps: bool,
    /// How the weights are kept: f32, bf16, f16, q8, q8_0 or q4
    #[arg(long, default_value = "f32", value_parser = common::pretrained::weights)]
    weights: Precision,
    #[command(flatten)]
    on: common::On,
}

fn main() -> ExitCode {
    common::run(|options: Options, _| {
        let samples = read_audio(&options.recording)?;
        let files = ModelFiles::open(&options.model)?;
        let tokenizer = Tokenizer::load(&files)?;
        let mut model = Whisper::load(&files, options.weights)?;
        model.to_device(options.on.device)?;
        let language = options.language.as_deref();
        if options.timestamps {
            for segment in model.segments(&samples, language)? {
                let text = tokenizer.decode(&segment.tokens)?;
                writeln!(
                    io::stdout(),
                    "[{} --> {}] {}",
                    clock(segment.start),
                    clock(segment.end),
                    text.trim()
                )?;
            }
        } else {
            writeln!(io::stdout(), "{}", tokenizer.decode(&model.transcribe(&samples, language)?)?.trim())?;
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// As in subtitles, such as `01:02:03.040`.
fn clock(seconds: f64) -> String {
    let millis = (seconds * 1000.0).round() as u64;
    let (hours, minutes, seconds) = (millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60);
    format!("{hours:02}:{minutes:02}:{seconds:02}.{:03}", millis % 1000)
}

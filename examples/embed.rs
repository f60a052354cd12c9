//! Embeds texts: `cargo run --release --features pretrained --example embed -- --model NAME_OR_DIR TEXT...`.

mod common;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use shapewise::models::encoder::{Embedder, Limit};
use shapewise::models::{ModelFiles, Tokenizer};
use shapewise::prelude::*;

/// As many texts go through the model at once.
const BATCH: usize = 32;

/// Prints a line for each text: its embedding, separated by spaces.
#[derive(Parser)]
#[command(name = "embed")]
struct Options {
    /// A name on the Hugging Face hub, such as sentence-transformers/all-MiniLM-L6-v2, or a folder
    #[arg(long, value_name = "NAME_OR_DIR")]
    model: PathBuf,
    /// What to embed
    #[arg(required = true, value_name = "TEXT")]
    texts: Vec<String>,
    /// Cuts a text that is too long for the model, which is otherwise an error
    #[arg(long)]
    truncate: bool,
    /// How the weights are kept: f32, bf16, f16, q8, q8_0 or q4
    #[arg(long, default_value = "f32", value_parser = common::pretrained::weights)]
    weights: Precision,
    #[command(flatten)]
    on: common::On,
}

fn main() -> ExitCode {
    common::run(|options: Options, _| {
        let files = ModelFiles::open(&options.model)?;
        let tokenizer = Tokenizer::load(&files)?;
        let mut model = Embedder::load(&files, options.weights)?;
        model.to_device(options.on.device)?;
        let limit = if options.truncate {
            Limit::TruncateTo(model.context())
        } else {
            Limit::AtMost(model.context())
        };
        // All of them first, so that a refusal comes before any output.
        let batches = options.texts.chunks(BATCH).map(|texts| tokenizer.encode_batch(texts, limit));
        for batch in batches.collect::<Result<Vec<_>>>()? {
            let embeddings = model.forward(&batch);
            for embedding in embeddings.to_vec()?.chunks(embeddings.size::<1>().get()) {
                writeln!(
                    io::stdout(),
                    "{}",
                    embedding.iter().map(f32::to_string).collect::<Vec<_>>().join(" ")
                )?;
            }
        }
        Ok(ExitCode::SUCCESS)
    })
}

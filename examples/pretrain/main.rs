//! Pretrains a GPT by nanochat's recipe: `cargo run --release --example pretrain -- TEXT_OR_TOKENS`.

#[path = "../common/mod.rs"]
mod common;
mod model;

use std::io::{self, Write};
use std::{path::PathBuf, process::ExitCode};

use common::{Failure, On};
use model::{Gpt, Seq, Vocab};
use shapewise::prelude::*;

/// Pretrains a small GPT with Muon, on packed documents.
#[derive(clap::Parser)]
struct Options {
    /// A .bin or .npy file of tokens, or any text, whose bytes are then its tokens
    corpus: PathBuf,
    /// Each takes 8 rows of 256 tokens
    #[arg(long, default_value_t = 200)]
    steps: u64,
    /// The size of the vocabulary of a file of tokens
    #[arg(long, default_value_t = 50304)]
    vocabulary: usize,
    /// The token that begins each document
    #[arg(long, default_value_t = 50256)]
    bos: u32,
    #[command(flatten)]
    on: On,
}

fn main() -> ExitCode {
    common::run(|options, _| pretrain(options).map(|()| ExitCode::SUCCESS))
}

fn pretrain(Options { corpus, steps, vocabulary, bos, on }: Options) -> Result<(), Failure> {
    let (tokens, vocabulary) = match corpus.extension().and_then(|extension| extension.to_str()) {
        Some("bin" | "npy") => (TokenFile::open(&corpus, Seq::size(256))?, vocabulary),
        _ => (TokenFile::open_raw(&corpus, TokenType::U8, Seq::size(256))?, 256),
    };
    let batches = Batches::new(tokens, 8)?.shuffled(0).prefetched(1);
    let mut model = Gpt::new(Vocab::size(vocabulary), bos, &mut Rng::new(0));
    model.to_device(on.device)?;
    let mut optimizer = model::optimizer().schedule(Schedule::linear(steps.max(1), 0.0));
    let mut step = TrainStep::new(&mut model, &mut optimizer, Gpt::loss);
    for (number, batch) in (1..=steps).zip((0..).flat_map(|epoch| batches.epoch(epoch))) {
        let (inputs, targets) = batch?;
        let loss = step.call((inputs.to_device(on.device)?, targets.to_device(on.device)?))?;
        if number % 10 == 0 || number == steps {
            writeln!(io::stdout(), "step {number} loss {:.6}", loss.item()?)?;
        }
    }
    Ok(())
}

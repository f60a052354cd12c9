//! Trains a byte-level GPT and prints a sample: `cargo run --release --example tiny_lm -- [CORPUS]`.

mod corpus;
mod model;
mod options;
mod sample;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use corpus::{Corpus, batch};
use indicatif::{ProgressBar, ProgressStyle};
use model::Gpt;
use options::Options;
use shapewise::Profile;
use shapewise::prelude::*;

type Failure = Box<dyn std::error::Error>;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        // As under `| head`: the reader has seen all that it wants.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), Failure> {
    let options = Options::from_command_line()?;
    let corpus = Corpus::read(options.corpus.as_deref())?;
    let mut rng = Rng::new(options.seed);
    let mut model = Gpt::new(options.dropout, &mut rng)?;
    writeln!(io::stdout(), "parameters {}", model.parameter_count())?;

    let started = Instant::now();
    let mut training = || train(&mut model, &corpus, &options, &mut rng);
    if options.profile {
        let (result, profile) = Profile::record(training);
        eprintln!("{profile}");
        result?;
    } else {
        training()?;
    }
    let seconds = started.elapsed().as_secs_f64();

    model.set_training(false);
    let text = sample::sample(&model, &options, &mut rng)?;
    writeln!(io::stdout(), "{}", String::from_utf8_lossy(&text))?;
    eprintln!("trained for {seconds:.1} s");
    Ok(())
}

fn train(model: &mut Gpt, corpus: &Corpus, options: &Options, rng: &mut Rng) -> Result<(), Failure> {
    let mut optimizer = AdamW::new(options.learning_rate).clip_norm(1.0);
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {per_sec}, {eta} left")?;
    let bar = ProgressBar::new(options.steps).with_style(style);
    let report = |line: String| bar.suspend(|| writeln!(io::stdout(), "{line}"));
    for step in 1..=options.steps {
        let (text, next) = batch(&corpus.training, options.batch_size, rng)?;
        let (loss, grads) = value_and_grad(&*model, |model| model.loss(&text, &next));
        optimizer.step(model, grads)?;

        if step % options.log_interval as u64 == 0 {
            report(format!("step {step} loss {:.6}", loss.item()?))?;
        }
        if step % options.eval_interval as u64 == 0 || step == options.steps {
            report(format!("step {step} validation loss {:.6}", validate(model, corpus, options)?))?;
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(())
}

/// The mean loss on held-out windows: the same ones every time, so that the figures can be compared.
fn validate(model: &mut Gpt, corpus: &Corpus, options: &Options) -> Result<f64, Failure> {
    let (mut rng, mut total) = (Rng::new(options.seed), 0.0);
    model.set_training(false);
    for _ in 0..options.eval_batches {
        let (text, next) = batch(&corpus.validation, options.batch_size, &mut rng)?;
        total += f64::from(model.loss(&text, &next).item()?);
    }
    model.set_training(true);
    Ok(total / options.eval_batches as f64)
}

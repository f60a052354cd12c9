//! Trains LoRA adapters: `cargo run --release --features pretrained --example finetune -- --model NAME CORPUS ..`.

mod common;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use common::{Failure, Interruption, at_least_one, keep_earlier, positive, read_text, share, step_bar};
use shapewise::models::*;
use shapewise::prelude::*;

/// Fine-tunes a pretrained language model on a text file, and saves the adapters for `generate --adapter`.
#[derive(Parser)]
#[command(name = "finetune", allow_negative_numbers = true)]
struct Options {
    /// A name on the Hugging Face hub, a folder, or a GGUF file
    #[arg(long, value_name = "NAME_OR_PATH")]
    model: PathBuf,
    /// A text file; its last tenth is held out
    corpus: PathBuf,
    /// Training steps
    #[arg(long, default_value_t = 50)]
    steps: u64,
    /// Where to save the adapters: at each validation, at the end, and on Ctrl-C
    #[arg(long, value_name = "PATH")]
    output: PathBuf,
    /// Also saves them at the end as a folder for PEFT
    #[arg(long, value_name = "DIR")]
    peft: Option<PathBuf>,
    /// Also saves the whole model at the end, as a folder for transformers
    #[arg(long, value_name = "DIR")]
    merged: Option<PathBuf>,
    /// How the frozen weights are kept: f32, bf16, f16, q8, q4, or a type of GGUF such as q8_0 or q4_k [default: f32, or as in the GGUF file]
    #[arg(long, value_parser = common::pretrained::weights)]
    weights: Option<Precision>,
    /// The rank of each adapter
    #[arg(long, default_value_t = 8, value_parser = at_least_one)]
    rank: usize,
    /// The share of each adapter's input that dropout zeros
    #[arg(long, default_value_t = 0.0, value_parser = share)]
    dropout: f64,
    /// Windows in each step
    #[arg(long, default_value_t = 1, value_parser = at_least_one)]
    batch_size: usize,
    /// Tokens that each window predicts
    #[arg(long, default_value_t = 128, value_parser = at_least_one)]
    length: usize,
    /// AdamW's learning rate
    #[arg(long, default_value_t = 5e-4, value_parser = positive)]
    learning_rate: f64,
    /// Steps between validations
    #[arg(long, default_value_t = 50, value_parser = at_least_one)]
    eval_interval: usize,
    /// Windows in each validation
    #[arg(long, default_value_t = 8, value_parser = at_least_one)]
    eval_windows: usize,
    /// Steps between lines of training loss
    #[arg(long, default_value_t = 10, value_parser = at_least_one)]
    log_interval: usize,
    /// Decides the adapters' first weights, their dropout and the windows
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    on: common::On,
}

fn main() -> ExitCode {
    common::run(|options: Options, _| run(&options))
}

fn run(options: &Options) -> Result<ExitCode, Failure> {
    let (text, files) = (read_text(&options.corpus)?, ModelFiles::open(&options.model)?);
    let mut training = Tokenizer::load(&files)?.encode(&text)?;
    // A short corpus gets short windows.
    let window = options.length.saturating_add(1).min(training.len() / 10);
    if window < 2 {
        return Err(format!(
            "{} is too short: it has {} tokens and needs 20",
            options.corpus.display(),
            training.len()
        )
        .into());
    }
    let held_out = training.split_off(training.len() - training.len() / 10);
    let mut model =
        load_language_model(&files, common::pretrained::precision(options.weights, &options.model))?;
    let rng = &mut Rng::new(options.seed);
    let (window, base) = (window.min(model.context()), model.parameter_count());
    Lora::new(options.rank).dropout(options.dropout).attach(&mut model, rng)?;
    model.to_device(options.on.device)?;
    keep_earlier(&options.output)?;
    Lora::save(&options.output, &model)?;

    let (interruption, bar) = (Interruption::catch()?, step_bar(0, options.steps)?);
    let report = |line: String| bar.suspend(|| writeln!(io::stdout(), "{line}"));
    report(format!("parameters {base} frozen, {} trained", model.parameter_count() - base))?;
    report(format!("step 0 validation loss {:.6}", validate(&mut *model, &held_out, window, options)?))?;
    let mut optimizer = AdamW::new(options.learning_rate).clip_norm(1.0);
    for step in 1..=options.steps {
        let windows = (0..options.batch_size)
            .flat_map(|_| &training[rng.below(training.len() - window + 1)..][..window]);
        let tokens = Tokens::from_vec(windows.copied().collect(), [options.batch_size, window])?
            .to_device(options.on.device)?;
        let (loss, grads) = value_and_grad(&model, |model| model.loss(&tokens).expect("the window fits"));
        optimizer.step(&mut model, grads)?;

        let validates = step % options.eval_interval as u64 == 0 || step == options.steps;
        let is_interrupted = interruption.has_come();
        if validates || is_interrupted {
            Lora::save(&options.output, &model)?;
        }
        if is_interrupted && step < options.steps {
            eprintln!("interrupted, and saved after step {step}");
            return Ok(Interruption::EXIT.into());
        }
        if step % options.log_interval as u64 == 0
            && let Err(error) = report(format!("step {step} loss {:.6}", loss.item()?))
        {
            Lora::save(&options.output, &model)?;
            eprintln!("cannot write the output; saved after step {step}");
            return Err(error.into());
        }
        if validates {
            report(format!(
                "step {step} validation loss {:.6}",
                validate(&mut *model, &held_out, window, options)?
            ))?;
        }
        bar.inc(1);
    }
    if let Some(folder) = &options.peft {
        peft::save(folder, &model, &files)?;
    }
    if let Some(folder) = &options.merged {
        files.save(folder, &model)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The mean loss of windows that are spread evenly over the held-out tokens, without dropout. It leaves the model in
/// training mode.
fn validate(model: &mut dyn LanguageModel, tokens: &[u32], window: usize, options: &Options) -> Result<f32> {
    model.set_training(false);
    let windows = tokens.chunks_exact(window).step_by((tokens.len() / window).div_ceil(options.eval_windows));
    let losses = windows
        .map(|tokens| {
            model.loss(&Tokens::from_slice(tokens, [1, window])?.to_device(options.on.device)?)?.item()
        })
        .collect::<Result<Vec<_>>>()?;
    model.set_training(true);
    Ok(losses.iter().sum::<f32>() / losses.len() as f32)
}

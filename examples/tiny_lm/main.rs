//! Trains a byte-level GPT and prints a sample: `cargo run --release --example tiny_lm -- [CORPUS]`.
//!
//! With the feature `mpi`, the same program trains on all the ranks that `mpirun` starts.

#[path = "../common/mod.rs"]
mod common;
mod corpus;
mod model;
mod options;
mod resume;
mod sample;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use clap::ArgMatches;
use common::{Failure, Interruption, keep_earlier, step_bar};
use corpus::{Corpus, batch};
use indicatif::ProgressBar;
use model::{Bytes, Gpt};
use options::Options;
use shapewise::Profile;
use shapewise::prelude::*;
use shapewise::train::TrainStep;

fn main() -> ExitCode {
    common::run(train_and_sample)
}

fn train_and_sample(mut options: Options, flags: &ArgMatches) -> Result<ExitCode, Failure> {
    let cluster = Cluster::join()?;
    let is_first = cluster.rank() == 0;
    let resumed = resume::open(&mut options, flags)?;
    let corpus = Corpus::read(options.corpus.as_deref())?;
    let mut run = Run::new(&options, &corpus, resumed, cluster)?;
    let interruption =
        if options.checkpoint.is_some() { Interruption::catch()? } else { Interruption::default() };
    if is_first {
        writeln!(io::stdout(), "parameters {}", run.model.parameter_count())?;
    }

    let started = Instant::now();
    if options.profile && is_first {
        let (result, profile) = Profile::record(|| run.train(&corpus, &options, &interruption));
        eprintln!("{profile:#}");
        result?;
    } else {
        run.train(&corpus, &options, &interruption)?;
    }
    let seconds = started.elapsed().as_secs_f64();
    let is_interrupted = run.cluster.any(interruption.has_come())?;
    drop(run.cluster);
    if !is_first {
        return Ok(ExitCode::SUCCESS);
    } else if is_interrupted {
        eprintln!("interrupted, and saved after step {}; go on with --resume", run.optimizer.steps());
        return Ok(Interruption::EXIT.into());
    }
    drop(interruption);

    run.model.set_training(false);
    let text = sample::sample(&run.model, &options, &mut run.progress.rng)?;
    writeln!(io::stdout(), "{}", String::from_utf8_lossy(&text))?;
    eprintln!("trained for {seconds:.1} s");
    Ok(ExitCode::SUCCESS)
}

struct Run {
    model: Gpt,
    optimizer: AdamW,
    progress: Progress,
    cluster: Cluster,
}

impl Run {
    fn new(
        options: &Options,
        corpus: &Corpus,
        resumed: Option<Checkpoint>,
        cluster: Cluster,
    ) -> Result<Self, Failure> {
        let mut progress = Progress::new(Rng::new(options.seed));
        let mut model = Gpt::new(options.dropout, &mut progress.rng)?;
        model.to_device(options.on.device)?;
        let mut optimizer = AdamW::new(options.learning_rate).clip_norm(1.0);
        if let Some(checkpoint) = resumed {
            progress = checkpoint.restore(&mut model, &mut optimizer)?;
            optimizer.set_learning_rate(options.learning_rate);
            let advice =
                if optimizer.steps() < options.steps { "" } else { "; raise --steps to train further" };
            if cluster.rank() == 0 {
                eprintln!("resuming after step {} of {}{advice}", optimizer.steps(), options.steps);
            }
        }
        resume::note(options, corpus, &mut progress);
        cluster.require_same("checkpoint", format_args!("one of step {}", optimizer.steps()))?;
        cluster.require_same("corpus", format_args!("one with the CRC-32 {}", corpus.fingerprint()))?;
        cluster.broadcast(&mut model)?;
        if cluster.rank() == options.batch_size {
            eprintln!(
                "warning: with --batch-size {}, some of the {} ranks have no work",
                options.batch_size,
                cluster.ranks()
            );
        }
        let run = Self { model, optimizer, progress, cluster };
        if let Some(path) = checkpoint(options, &run.cluster).filter(|_| !options.resume) {
            keep_earlier(path)?;
            // A path that cannot be written shows now, before any work is at stake.
            Checkpoint::save(path, &run.model, &run.optimizer, &run.progress)?;
        }
        Ok(run)
    }

    fn train(
        &mut self,
        corpus: &Corpus,
        options: &Options,
        interruption: &Interruption,
    ) -> Result<(), Failure> {
        let (is_first, examples) = (self.cluster.rank() == 0, self.cluster.share(options.batch_size).len());
        let bar =
            if is_first { step_bar(self.optimizer.steps(), options.steps)? } else { ProgressBar::hidden() };
        let loss = |model: &Gpt, (text, next): &(Bytes, Bytes)| model.loss(text, next);
        let mut training = TrainStep::new(&mut self.model, &mut self.optimizer, loss);
        for step in training.optimizer().steps() + 1..=options.steps {
            let (text, next) = batch(
                &corpus.training,
                options.batch_size,
                &self.cluster,
                options.on.device,
                &mut self.progress.rng,
            )?;
            let loss = training.call_on(&self.cluster, (text, next), examples)?;
            self.progress.batch += 1;

            let is_due = |interval: usize| step % interval as u64 == 0;
            let mut lines = String::new();
            if is_due(options.log_interval) {
                lines +=
                    &format!("step {step} loss {:.6}\n", self.cluster.mean(loss.item()?.into(), examples)?);
            }
            if is_due(options.eval_interval) || step == options.steps {
                lines += &format!(
                    "step {step} validation loss {:.6}\n",
                    validate(training.model_mut(), corpus, options, &self.cluster)?
                );
            }
            let printed = if lines.is_empty() || !is_first {
                Ok(())
            } else {
                bar.suspend(|| io::stdout().write_all(lines.as_bytes()))
            };
            let stops =
                self.cluster.any(interruption.has_come() || printed.is_err())? || step == options.steps;
            if let Some(path) =
                checkpoint(options, &self.cluster).filter(|_| stops || is_due(options.checkpoint_interval))
            {
                Checkpoint::save(path, training.model(), training.optimizer(), &self.progress)?;
            }
            if stops {
                return Ok(printed?);
            }
            bar.inc(1);
        }
        Ok(())
    }
}

/// Only rank 0 saves.
fn checkpoint<'a>(options: &'a Options, cluster: &Cluster) -> Option<&'a Path> {
    options.checkpoint.as_deref().filter(|_| cluster.rank() == 0)
}

/// The mean loss on held-out windows: the same ones every time, so that the figures can be compared.
fn validate(model: &mut Gpt, corpus: &Corpus, options: &Options, cluster: &Cluster) -> Result<f64, Failure> {
    let (mut rng, mut total) = (Rng::new(options.seed), 0.0);
    model.set_training(false);
    for _ in 0..options.eval_batches {
        let (text, next) =
            batch(&corpus.validation, options.batch_size, cluster, options.on.device, &mut rng)?;
        total += f64::from(model.loss(&text, &next).item()?);
    }
    model.set_training(true);
    Ok(cluster.mean(total / options.eval_batches as f64, cluster.share(options.batch_size).len())?)
}

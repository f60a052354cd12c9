//! Learns to draw: `cargo run --release --example diffusion -- [DIR] --output samples.png`.

#[path = "../common/mod.rs"]
mod common;
mod pictures;
mod process;
mod unet;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use common::{Failure, Interruption, at_least_one, step_bar};
use process::Images;
use shapewise::optim::Ema;
use shapewise::prelude::*;
use unet::{Batch, Unet};

/// Trains a diffusion model on 28 by 28 grey images, and writes a grid of its samples.
#[derive(Parser)]
#[command(name = "diffusion")]
struct Options {
    /// A folder with the training images of Fashion-MNIST or MNIST, gzipped or not [default: shapes that it draws]
    dir: Option<PathBuf>,
    /// The PNG file for the samples
    #[arg(long, value_name = "PICTURE")]
    output: PathBuf,
    /// Steps to train for; after Ctrl-C it samples from what it has learnt so far
    #[arg(long, default_value_t = 1000, value_parser = at_least_one)]
    steps: usize,
    /// Images in each step
    #[arg(long, default_value_t = 32, value_parser = at_least_one)]
    batch_size: usize,
    /// Prints the mean loss after this many steps
    #[arg(long, default_value_t = 50, value_parser = at_least_one)]
    log_interval: usize,
    /// Samples along each side of the picture
    #[arg(long, default_value_t = 8, value_parser = grid_side)]
    grid: usize,
    /// Steps from noise to a sample
    #[arg(long, default_value_t = 40, value_parser = at_least_one)]
    sampling_steps: usize,
    /// Decides the weights, the order of the images and the noise
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    on: common::On,
}

fn grid_side(text: &str) -> Result<usize, String> {
    common::checked(text, |side| (1..=32).contains(side), "a whole number from 1 to 32")
}

fn main() -> ExitCode {
    common::run(|options: Options, _| {
        pictures::check_path(&options.output)?;
        let rng = &mut Rng::new(options.seed);
        let images = match &options.dir {
            Some(dir) => pictures::read(dir)?,
            None => pictures::draw(4096, rng),
        };
        let interruption = Interruption::catch()?;
        let model = train(&images.to_device(options.on.device)?, &options, &interruption, rng)?;
        let code = if interruption.has_come() { Interruption::EXIT.into() } else { ExitCode::SUCCESS };
        drop(interruption);
        let samples = process::sample(model.model(), options.grid.pow(2), options.sampling_steps, rng)?;
        pictures::write(&samples, options.grid, &options.output)?;
        Ok(code)
    })
}

/// The average of the weights, which draws better than the last of them do.
fn train(
    images: &Images,
    options: &Options,
    interruption: &Interruption,
    rng: &mut Rng,
) -> Result<Ema<Unet>, Failure> {
    let mut model = Unet::new(rng);
    model.to_device(options.on.device)?;
    writeln!(io::stdout(), "parameters {}", model.parameter_count())?;
    let steps = options.steps as u64;
    let schedule = Schedule::cosine(steps, 0.1).warm_up(steps.div_ceil(20));
    let mut optimizer = AdamW::new(2e-3).schedule(schedule).clip_norm(1.0);
    let mut average = Ema::new(&model, 0.0);
    let bar = step_bar(0, steps)?;
    let mut losses = Vec::new();
    for step in (1..=options.steps).take_while(|_| !interruption.has_come()) {
        let count = images.size::<0>().get() as u32;
        let chosen = Tensor::randint_sized(sizes![Batch::size(options.batch_size)], 0, count, rng);
        let (loss, grads) =
            value_and_grad(&model, |model| process::loss(model, &images.gather_rows(&chosen), rng));
        optimizer.step(&mut model, grads)?;
        // It forgets the first weights quickly, and later ones slowly.
        average.set_decay((step as f64 / (step + 10) as f64).min(0.999));
        average.update(&model)?;
        losses.push(loss.item()?);
        if step % options.log_interval == 0 || step == options.steps {
            let mean = losses.iter().sum::<f32>() / losses.len() as f32;
            bar.suspend(|| writeln!(io::stdout(), "step {step} loss {mean:.6}"))?;
            losses.clear();
        }
        bar.inc(1);
    }
    Ok(average)
}

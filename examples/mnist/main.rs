//! Classifies MNIST or Fashion-MNIST: `cargo run --release --example mnist -- DIR [--model cnn]`.

#[path = "../common/mod.rs"]
mod common;
mod models;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use common::{Failure, at_least_one};
use models::{Batch, CLASSES, Classifier, Images, Logits};
use shapewise::io::{TensorFile, find_idx};
use shapewise::prelude::*;

/// Trains a classifier of 28 by 28 images, and prints its confusion matrix and accuracy on the test set.
#[derive(Parser)]
#[command(name = "mnist")]
struct Options {
    /// The folder with the four IDX files, gzipped or not
    dir: PathBuf,
    /// The network
    #[arg(long, value_enum, default_value_t = Model::Mlp)]
    model: Model,
    /// Passes over the training set
    #[arg(long, default_value_t = 10, value_parser = at_least_one)]
    epochs: usize,
    /// Decides the weights, the order of the images and dropout
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Saves the run here as it goes, and goes on from here if it was stopped
    #[arg(long, value_name = "PATH")]
    checkpoint: Option<PathBuf>,
    /// Writes each epoch's measures here
    #[arg(long, value_name = "PATH")]
    csv: Option<PathBuf>,
    /// Draws the loss curves here
    #[arg(long, value_name = "PATH")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    on: common::On,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    /// 784-128-10, with SGD
    Mlp,
    /// Two convolutions with batch norm, with Adam
    Cnn,
}

type Examples = (Images<u8>, Tensor<shape![Batch], u32>);

fn main() -> ExitCode {
    common::run(|options: Options, _| {
        let training =
            Batches::new(read(&options.dir, "train", options.on.device)?, 64)?.shuffled(options.seed);
        let test = Batches::new(read(&options.dir, "t10k", options.on.device)?, 250)?;
        let rng = &mut Rng::new(options.seed);
        match options.model {
            Model::Mlp => run(models::mlp(rng), Sgd::new(0.05), &training, &test, &options)?,
            Model::Cnn => {
                let schedule = Schedule::cosine(options.epochs.saturating_mul(training.len()) as u64, 0.0);
                run(models::cnn(rng), Adam::new(3e-3).schedule(schedule), &training, &test, &options)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    })
}

fn read(dir: &Path, set: &str, device: Device) -> Result<Examples, Failure> {
    let open = |name: &str| TensorFile::open(find_idx(dir, &format!("{set}-{name}-ubyte"))?);
    let (image_file, label_file) = (open("images-idx3")?, open("labels-idx1")?);
    let images = image_file.only::<shape![Batch, 28, 28], u8>()?;
    let labels = label_file.only::<shape![Batch], u32>()?;
    let (count, file) = (images.size::<0>().get(), label_file.path().display());
    if labels.len() != count || count == 0 {
        let other = image_file.path().display();
        return Err(format!("{other} has {count} images, and {file} has {} labels", labels.len()).into());
    }
    match labels.max_all().item()? {
        label if label as usize >= CLASSES => {
            Err(format!("{file} has the label {label}, but the classes are 0 to 9").into())
        }
        _ => Ok((images.unsqueeze::<1>().to_device(device)?, labels.to_device(device)?)),
    }
}

fn classify(model: &impl Classifier, images: &Images<u8>) -> Logits {
    model.forward(&(images.cast::<f32>() / 255.0))
}

fn run(
    mut model: impl Classifier,
    mut optimizer: Optimizer<impl UpdateRule>,
    training: &Batches<Examples>,
    test: &Batches<Examples>,
    options: &Options,
) -> Result<(), Failure> {
    model.to_device(options.on.device)?;
    writeln!(io::stdout(), "{}", model.summary())?;
    let mut trainer = Trainer::new(&mut model, &mut optimizer, training)
        .epochs(options.epochs)
        .validate_on(test)
        .metric("accuracy", |model, (images, labels)| {
            classify(model, images).argmax::<-1>().eq(labels).cast::<f32>().mean_all()
        });
    if let Some(path) = &options.checkpoint {
        trainer = trainer.checkpoint(path, 200);
    }
    if let Some(path) = &options.csv {
        trainer = trainer.csv(path);
    }
    if let Some(path) = &options.svg {
        trainer = trainer.svg(path);
    }
    trainer.fit_compiled(|model, (images, labels)| cross_entropy(&classify(model, images), labels))?;

    model.set_training(false);
    let mut confusion = [[0; CLASSES]; CLASSES];
    for batch in test.epoch(0) {
        let (images, labels) = batch?;
        for (label, guess) in
            labels.to_vec()?.into_iter().zip(classify(&model, &images).argmax::<-1>().to_vec()?)
        {
            confusion[label as usize][guess as usize] += 1;
        }
    }
    Ok(report(&confusion, &mut io::stdout())?)
}

fn report(confusion: &[[usize; CLASSES]; CLASSES], out: &mut impl Write) -> io::Result<()> {
    let cells = |counts: &[usize]| counts.iter().map(|count| format!("{count:6}")).collect::<String>();
    writeln!(out, "confusion matrix: a row for each true class, a column for each guess")?;
    writeln!(out, "  {}", cells(&std::array::from_fn::<_, CLASSES, _>(|class| class)))?;
    for (class, row) in confusion.iter().enumerate() {
        writeln!(out, "{class}:{}", cells(row))?;
    }
    let right: usize = (0..CLASSES).map(|class| confusion[class][class]).sum();
    writeln!(
        out,
        "test accuracy {:.2}%",
        100.0 * right as f64 / confusion.iter().flatten().sum::<usize>() as f64
    )
}

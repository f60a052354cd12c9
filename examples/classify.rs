//! Says what an image shows: `cargo run --release --features pretrained --example classify -- IMAGE`.

mod common;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use shapewise::models::dims::Classes;
use shapewise::models::vision::ImageClassifier;
use shapewise::models::*;
use shapewise::prelude::*;

/// Prints the five likeliest classes of an image, each with its probability, its number and its name.
#[derive(Parser)]
#[command(name = "classify")]
struct Options {
    /// A JPEG, PNG, WebP, GIF or BMP file
    image: PathBuf,
    /// A ViT, a DINOv2 or a ResNet, of transformers or timm, by its name on the Hugging Face hub or as a folder
    #[arg(long, value_name = "NAME_OR_DIR", default_value = "timm/resnet18.a1_in1k")]
    model: PathBuf,
    #[command(flatten)]
    on: common::On,
}

fn main() -> ExitCode {
    common::run(|options: Options, _| {
        let files = ModelFiles::open(&options.model)?;
        let image = read_image(&options.image, &files)?.to_device(options.on.device)?;
        let mut model = ImageClassifier::load(&files, Precision::F32)?;
        model.to_device(options.on.device)?;
        let probabilities = model.forward(&image).softmax::<-1>().at::<0>(0);
        let names = class_names(&files, probabilities.len()).unwrap_or_else(|error| {
            eprintln!("warning: the classes have no names: {error}");
            Vec::new()
        });
        let (best, classes) = probabilities.topk_sized::<0, _>(Classes::size(probabilities.len().min(5)));
        for (probability, class) in best.to_vec()?.into_iter().zip(classes.to_vec()?) {
            let line = format!(
                "{:.2}% {class} {}",
                100.0 * probability,
                names.get(class as usize).map_or("", String::as_str)
            );
            writeln!(io::stdout(), "{}", line.trim_end())?;
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// timm's configs leave out the names of ImageNet's 1000 classes, so those come from the config of another model.
fn class_names(files: &ModelFiles, classes: usize) -> Result<Vec<String>> {
    match files.labels() {
        Err(_) if classes == 1000 => ModelFiles::open("microsoft/resnet-50")?.labels(),
        names => names,
    }
}

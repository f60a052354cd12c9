//! The fixtures' models of every kind behind one interface, for the tests of saving.

use std::path::PathBuf;

use shapewise::models::encoder::{Classifier, Encoder, TextBatch, TokenClassifier};
use shapewise::models::t5::T5;
use shapewise::models::vision::ImageClassifier;
use shapewise::models::whisper::Whisper;
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;

pub fn fixture(name: &str) -> PathBuf {
    fixture_file("..").join(name)
}

pub enum Model {
    Language(Box<dyn LanguageModel>),
    Encoder(Box<Encoder>),
    Classifier(Box<Classifier>),
    TokenClassifier(Box<TokenClassifier>),
    Images(Box<ImageClassifier>),
    T5(Box<T5>),
    Whisper(Box<Whisper>, [usize; 3]),
}

fn waves<S: Shape>(sizes: &[usize]) -> Tensor<S> {
    tensor(&(0..sizes.iter().product()).map(|at: usize| (at as f32).sin()).collect::<Vec<_>>(), sizes).fit()
}

impl Model {
    /// `class` is the end of the name that transformers has for a text encoder's class.
    pub fn load(files: &ModelFiles, class: &str, precision: Precision) -> Result<Self> {
        let size = |field| files.config().get(field)?.parse::<usize>();
        Ok(match (&files.config().get("model_type")?.parse::<String>()?[..], class) {
            (_, "Model") => Self::Encoder(Encoder::load(files, precision)?.into()),
            (_, "TokenClassification") => {
                Self::TokenClassifier(TokenClassifier::load(files, precision)?.into())
            }
            ("bert" | "distilbert" | "roberta" | "xlm-roberta", _) => {
                Self::Classifier(Classifier::load(files, precision)?.into())
            }
            ("vit" | "resnet", _) => Self::Images(ImageClassifier::load(files, precision)?.into()),
            ("t5", _) => Self::T5(T5::load(files, precision)?.into()),
            ("whisper", _) => {
                let sizes = [1, size("num_mel_bins")?, 2 * size("max_source_positions")?];
                Self::Whisper(Whisper::load(files, precision)?.into(), sizes)
            }
            _ => Self::Language(load_language_model(files, precision)?),
        })
    }

    pub fn module(&mut self) -> &mut dyn Module {
        match self {
            Self::Language(model) => model,
            Self::Encoder(model) => model,
            Self::Classifier(model) => model,
            Self::TokenClassifier(model) => model,
            Self::Images(model) => model,
            Self::T5(model) => model,
            Self::Whisper(model, _) => model,
        }
    }

    /// A classifier's last layer need not start the same in another program.
    pub fn change_new_head(&mut self) {
        let (last, _) = self.module().parameters().pop().unwrap();
        if let Some(head) = last.strip_suffix(".bias").filter(|head| head.starts_with("classifier")) {
            for (_, mut param) in
                self.module().parameters().into_iter().filter(|(path, _)| path.starts_with(head))
            {
                param.set(&(param.tensor() * -2.)).unwrap();
            }
        }
    }

    /// On the inputs of `tests/fixtures/make_adapters.py`.
    pub fn output(&self) -> Vec<f64> {
        let tokens = Tokens::from_slice(&[1, 5, 7, 3], [1, 4]).unwrap();
        let texts = TextBatch::from_tokens(&[[1, 5, 7, 3]], 0).unwrap();
        match self {
            Self::Language(model) => values(&model.forward(&tokens)),
            Self::Encoder(model) => values(&model.forward(&texts)),
            Self::Classifier(model) => values(&model.forward(&texts)),
            Self::TokenClassifier(model) => values(&model.forward(&texts)),
            Self::Images(model) => values(&model.forward(&waves(&[1, 3, 12, 12]))),
            Self::T5(model) => values(&model.forward(&texts, &tokens)),
            Self::Whisper(model, sizes) => values(&model.forward(&waves(sizes), &tokens)),
        }
    }
}

/// Stands in for training: moves each parameter whose path has one of `parts`, and the adapters.
pub fn perturb(model: &(impl Module + ?Sized), parts: &[&str]) {
    let rng = &mut Rng::new(1);
    for (path, mut param) in model.parameters() {
        if path.contains("lora_B") || parts.iter().any(|part| path.contains(part)) {
            let old = param.tensor();
            param.set(&(normal(&old.sizes(), rng) * 0.05 + old)).unwrap();
        }
    }
}

#[track_caller]
pub fn assert_same_output(name: &str, got: &[f64], expected: &[f64]) {
    let error = relative_error(got, expected);
    assert!(error < 2e-5, "{name}: the outputs differ by {error} of the largest");
}

//! What the release stored opens, and gives the same outputs.

#[path = "../fixtures/released/cases.rs"]
mod cases;

use std::path::{Path, PathBuf};

use cases::{Case, Subject, step};
use shapewise::io::TensorFile;
use shapewise::network::{Network, Registry};
use shapewise::prelude::*;

use crate::common::*;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/released").join(name)
}

fn stored(kind: &str, name: &str) -> PathBuf {
    fixture(&format!("{kind}/{name}.safetensors"))
}

/// The release's results, by the name of a case and what was computed.
struct Expected(TensorFile);

impl Expected {
    fn open() -> Result<Self> {
        TensorFile::open(fixture("expected.safetensors")).map(Self)
    }

    #[track_caller]
    fn check(&self, name: &str, kind: &str, got: &DynTensor) -> Result<()> {
        let expected: DynTensor = self.0.get(&format!("{name}.{kind}"))?;
        assert_eq!(got.sizes()[..], expected.sizes()[..], "{name}.{kind}");
        assert_near(&format!("{name}.{kind}"), &values(got), &values(&expected), 2e-5, 1e-4);
        Ok(())
    }
}

fn evaluated(subject: &mut Box<dyn Subject>) -> DynTensor {
    subject.set_training(false);
    subject.output()
}

fn weights_and_adapters_open(cases: Vec<Case>) -> Result<()> {
    let expected = Expected::open()?;
    for Case { name, mut subject } in cases {
        subject.load_weights(stored("weights", &name))?;
        expected.check(&name, "output", &evaluated(&mut subject))?;
        if expected.0.entry(&format!("{name}.adapted")).is_some() {
            Lora::load(stored("adapters", &name), &mut subject)?;
            expected.check(&name, "adapted", &evaluated(&mut subject))?;
        }
    }
    Ok(())
}

/// The next two losses depend on the weights, the masks of dropout and the optimizer's state.
fn training_resumes<R: UpdateRule>(cases: Vec<Case>, optimizer: fn() -> Optimizer<R>) -> Result<()> {
    let expected = Expected::open()?;
    for Case { name, mut subject } in cases {
        let mut optimizer = optimizer();
        let progress =
            Checkpoint::open(stored("checkpoints", &name))?.restore(&mut subject, &mut optimizer)?;
        assert_eq!((progress.batch, optimizer.steps()), (3, 3), "{name}");
        let losses = [step(&mut subject, &mut optimizer)?, step(&mut subject, &mut optimizer)?];
        expected.check(&name, "losses", &vector(&losses))?;
    }
    Ok(())
}

fn layers_open(build: fn(&mut Rng) -> Result<Vec<Case>>) -> Result<()> {
    weights_and_adapters_open(build(&mut Rng::new(10))?)?;
    training_resumes(build(&mut Rng::new(11))?, cases::layer_optimizer)
}

/// The release left out a model's dropout, so its steps are those of a config without any, and its checkpoints have
/// no random state for the dropout that the usual configs ask for.
fn models_open(build: fn(f64, &mut Rng) -> Result<Vec<Case>>) -> Result<()> {
    weights_and_adapters_open(build(0.1, &mut Rng::new(10))?)?;
    training_resumes(build(0.0, &mut Rng::new(11))?, cases::model_optimizer)?;
    let expected = Expected::open()?;
    for Case { name, mut subject } in build(0.1, &mut Rng::new(12))? {
        Checkpoint::open(stored("checkpoints", &name))?
            .restore(&mut subject, &mut cases::model_optimizer())?;
        expected.check(&name, "output", &evaluated(&mut subject))?;
    }
    Ok(())
}

#[test]
fn transformer_layers() -> Result<()> {
    layers_open(|rng| Ok(cases::transformer_layers(rng)))
}

#[test]
fn convolutions_and_their_norms() -> Result<()> {
    layers_open(|rng| Ok(cases::convolutions_and_their_norms(rng)))
}

#[test]
fn recurrent_layers() -> Result<()> {
    layers_open(|rng| Ok(cases::recurrent_layers(rng)))
}

#[test]
fn layers_in_fewer_bits() -> Result<()> {
    layers_open(cases::layers_in_fewer_bits)
}

#[test]
fn networks() -> Result<()> {
    layers_open(cases::networks)?;
    for (name, _, input) in cases::network_configs()? {
        let network = Network::load(stored("networks", name), &Registry::standard())?;
        Expected::open()?.check(name, "output", &network.forward(&input))?;
    }
    Ok(())
}

#[test]
fn language_models() -> Result<()> {
    models_open(cases::language_models)
}

#[test]
fn text_encoders() -> Result<()> {
    models_open(cases::text_encoders)
}

#[test]
fn image_and_sequence_models() -> Result<()> {
    models_open(cases::image_and_sequence_models)
}

#[test]
fn timm_resnets() -> Result<()> {
    let path = folder("released_resnet18").join("weights.safetensors");
    cases::weights_for(&std::fs::read_to_string(fixture("resnet18.txt")).unwrap())?
        .save_safetensors(&path)?;
    for Case { name, mut subject } in cases::timm_resnets(&mut Rng::new(10))? {
        subject.load_weights(&path)?;
        Expected::open()?.check(&name, "output", &evaluated(&mut subject))?;
    }
    std::fs::remove_file(path).unwrap();
    Ok(())
}

//! Quantized and 16-bit weights in files, and the layers that a model spares them.

use shapewise::io::TensorFile;
use shapewise::models::*;
use shapewise::network::{Config, Network, Registry};
use shapewise::prelude::*;

use crate::common::*;
use crate::small_models::*;

const NARROW: [Precision; 16] = {
    use Precision::*;
    [BF16, F16, Q8, Q8_0, Q4_0, Q4K, Q5K, Q6K, Q4_1, Q5_0, Q5_1, Q2K, Q3K, IQ4NL, IQ4XS, MXFP4]
};

fn layer(precision: Precision, seed: u64) -> Result<Linear<256, 2>> {
    let mut layer = Linear::new(&mut Rng::new(seed));
    layer.set_precision(precision).map(|()| layer)
}

fn input() -> DynTensor {
    normal(&[3, 256], &mut Rng::new(9))
}

#[test]
fn a_quantized_model_resumes_with_the_same_bits_from_a_file_of_its_own_size() -> Result<()> {
    let (source, path) = (fixture("gguf/quantized.gguf"), folder("resumed_gguf").join("run"));
    let files = ModelFiles::open(&source)?;
    let adapted = |precision| -> Result<Model> {
        let mut model = Model::load(&files, "", precision)?;
        Lora::new(2).attach(model.module(), &mut Rng::new(0)).map(|()| model)
    };
    let mut model = adapted(Precision::Stored)?;
    perturb(model.module(), &[]);
    Checkpoint::save(&path, model.module(), &Adam::new(0.1), &Progress::new(Rng::new(0)))?;
    assert!(path.metadata().unwrap().len() < source.metadata().unwrap().len() * 5 / 4);
    for precision in [Precision::Stored, Precision::Q8_0, Precision::F32] {
        let mut again = adapted(precision)?;
        Checkpoint::open(&path)?.restore(again.module(), &mut Adam::new(0.1))?;
        assert_eq!(again.output(), model.output(), "{precision}");
    }
    // The restored base is still the base, so only adapters are saved.
    let mut again = adapted(Precision::Stored)?;
    Checkpoint::open(&path)?.restore(again.module(), &mut Adam::new(0.1))?;
    Lora::save(&path, again.module())?;
    let file = TensorFile::open(&path)?;
    assert!(
        file.entries()
            .iter()
            .all(|entry| entry.name().contains("lora_") || entry.name().contains("checksum"))
    );
    Ok(())
}

#[test]
fn every_precision_comes_back_from_every_kind_of_file() -> Result<()> {
    let path = folder("every_precision").join("file");
    let config = Config::network([256], [Config::of("linear").set("outputs", 2)]);
    for precision in NARROW {
        let model = layer(precision, 0)?;
        Checkpoint::save(&path, &model, &Sgd::new(0.1), &Progress::new(Rng::new(0)))?;
        let (mut restored, mut loaded, mut wide) =
            (layer(Precision::F32, 1)?, layer(precision, 1)?, layer(Precision::F32, 1)?);
        Checkpoint::open(&path)?.restore(&mut restored, &mut Sgd::new(0.1))?;
        loaded.load_weights(&path)?;
        wide.load_weights(&path)?;
        for again in [restored, loaded] {
            assert_eq!(
                (again.summary(), bits(&again.forward(&input()))),
                (model.summary(), bits(&model.forward(&input())))
            );
        }
        assert_eq!((weights(&wide), wide.weight.is_frozen()), (weights(&model), false));
        assert_eq!(bits(&TensorFile::open(&path)?.get::<Any, f32>("weight")?), weights(&model)[0]);

        model.save_weights(&path)?;
        let (mut same, mut other) = (layer(precision, 0)?, layer(precision, 1)?);
        same.load_weights(&path)?;
        other.load_weights(&path)?;
        assert_eq!((same.summary(), weights(&same)), (model.summary(), weights(&model)));
        assert_eq!(weights(&other), weights(&model), "{precision}");

        let mut network = Network::new(&config, &Registry::standard(), &mut Rng::new(0))?;
        network.set_precision(precision)?;
        network.save(&path)?;
        let again = Network::load(&path, &Registry::standard())?;
        assert_eq!(
            (again.summary(), bits(&again.forward(&input()))),
            (network.summary(), bits(&network.forward(&input())))
        );
    }
    Ok(())
}

#[test]
fn restoring_never_rounds() -> Result<()> {
    let (path, model) = (folder("never_rounds").join("run"), layer(Precision::F32, 0)?);
    Checkpoint::save(&path, &model, &Sgd::new(0.1), &Progress::new(Rng::new(0)))?;
    for precision in NARROW {
        let mut again = layer(precision, 1)?;
        Checkpoint::open(&path)?.restore(&mut again, &mut Sgd::new(0.1))?;
        assert_eq!((weights(&again), again.weight.is_frozen()), (weights(&model), true), "{precision}");
    }
    Ok(())
}

/// These files were written once, from `layer(Precision::Q4K, 0)` and a network of it. They must never be written again.
#[test]
fn files_of_version_2_load() -> Result<()> {
    let expected = values(&layer(Precision::F32, 0)?.weight.tensor());
    let mut model = layer(Precision::F32, 1)?;
    Checkpoint::open(fixture_file("checkpoint_v2.safetensors"))?.restore(&mut model, &mut Sgd::new(0.1))?;
    let network = Network::load(fixture_file("network_v2.safetensors"), &Registry::standard())?;
    for model in [&model as &dyn Module, &network] {
        // The weights lie within 1/16 of 0, and four bits have 15 steps between their ends.
        assert_near("weights", &values(&model.parameters()[0].1.tensor()), &expected, 1. / 8. / 15., 0.);
        assert_contains(&model.summary(), &["frozen, q4_k"]);
    }
    Ok(())
}

#[test]
fn set_precision_spares_what_loading_spares() -> Result<()> {
    for base in
        ["models/gpt2", "decoders/qwen3_moe", "encoders/bert", "encoders/roberta_tokens", "encoders/vit"]
    {
        let files = ModelFiles::open(fixture(base))?;
        let class = if base.ends_with("tokens") { "TokenClassification" } else { "" };
        for precision in [Precision::BF16, Precision::Q8_0] {
            let (mut loaded, mut set) =
                (Model::load(&files, class, precision)?, Model::load(&files, class, Precision::F32)?);
            set.module().set_precision(precision)?;
            assert_eq!((set.module().summary(), set.output()), (loaded.module().summary(), loaded.output()));
        }
    }
    Ok(())
}

#[test]
fn a_model_of_ones_own_states_its_exceptions_and_clones_keep_them() -> Result<()> {
    let mut model = [layer(Precision::F32, 0)?, layer(Precision::F32, 1)?];
    model[1].set_precision_rule(|asked| if asked == Precision::Q4_0 { Precision::Q8_0 } else { asked });
    for (asked, kept) in [(Precision::Q4_0, ["q4_0", "q8_0"]), (Precision::BF16, ["bf16", "bf16"])] {
        let mut copy = model.clone();
        copy.set_precision(asked)?;
        copy.iter().zip(kept).for_each(|(layer, kept)| assert_contains(&layer.summary(), &[kept]));
    }
    Ok(())
}

#[test]
fn a_weight_that_f16_cannot_hold_is_an_error() {
    let mut layer = Dense::from_params(Param::new(Tensor::new([[1f32, 70000.]])), None);
    assert_contains(&error_message(layer.set_precision(Precision::F16)), &["`weight`", "70000", "f16"]);
    assert_values(&layer.weight.tensor(), &[1., 70000.]);
}

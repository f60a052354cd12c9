//! Models in training mode, against transformers (`tests/fixtures/make_dropout.py`).
//!
//! The two draw other masks, so means are compared. Right code misses by more than one standard error a third of the
//! time, so the limits are a few of them. The seeds are fixed, and so is each result.

use serde_json::{Value, json};
use shapewise::models::encoder::{Classifier, TextBatch, TokenClassifier};
use shapewise::models::t5::T5;
use shapewise::models::vision::ImageClassifier;
use shapewise::models::whisper::Whisper;
use shapewise::models::{Gpt2, Images, ModelFiles, Tokens, dims, load_language_model};
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::changed;

fn fixture(name: &str) -> std::path::PathBuf {
    fixture_file("..").join(name)
}

fn expected(part: &str) -> Value {
    let all: Value =
        serde_json::from_slice(&std::fs::read(fixture("dropout/expected.json")).unwrap()).unwrap();
    all[part].clone()
}

/// How far a mean of `samples` samples is from that of transformers, in standard errors of their difference.
fn standard_errors(mean: f64, samples: usize, case: &Value) -> f64 {
    let number = |key: &str| case[key].as_f64().unwrap();
    let error = number("deviation") * (1.0 / samples as f64 + 1.0 / number("samples")).sqrt();
    (mean - number("mean")).abs() / error
}

#[test]
fn distilbert_has_the_mean_loss_of_transformers() -> Result<()> {
    const PASSES: usize = 200;
    let (case, file) = (expected("loss"), TensorFile::open(fixture("dropout/distilbert.safetensors"))?);
    let tokens: Tokens = file.get("tokens")?;
    let texts = TextBatch::new(tokens.clone(), Tensor::zeros_sized(tokens.sizes()), file.get("lengths")?);
    let labels: Tensor<shape![dims::Batch], u32> = file.get("labels")?;
    let loss = |model: &Classifier| cross_entropy(&model.forward(&texts), &labels).item().map(f64::from);

    let mut model = Classifier::load(&ModelFiles::open(fixture("dropout/distilbert"))?, Precision::F32)?;
    let evaluated = case["evaluated"].as_f64().unwrap();
    assert_near("a loaded model's loss", &[loss(&model)?], &[evaluated], 1e-6, 1e-4);
    model.set_training(true);
    let mut total = 0.0;
    for _ in 0..PASSES {
        total += loss(&model)?;
    }
    let distance = standard_errors(total / PASSES as f64, PASSES, &case);
    assert!(distance < 1.0, "{distance}");

    // The test can fail: transformers is far outside without any one of its four dropouts, or without all.
    let without = case["without"].as_object().unwrap();
    assert_eq!(without.len(), 4);
    for mean in without.values().map(|mean| mean.as_f64().unwrap()).chain([evaluated]) {
        assert!(standard_errors(mean, PASSES, &case) > 6.0, "{mean}");
    }
    Ok(())
}

/// Gives the logits of so many copies of one input, in training mode or not.
type Run = Box<dyn FnMut(usize, bool) -> Vec<f64>>;

fn run<M: Module + 'static, S: Shape>(
    mut model: M,
    logits: impl Fn(&M, usize) -> Tensor<S> + 'static,
) -> Run {
    Box::new(move |copies, is_training| {
        model.set_training(is_training);
        values(&logits(&model, copies))
    })
}

fn texts(copies: usize) -> TextBatch {
    TextBatch::from_tokens(&vec![[5, 9, 2, 17]; copies], 0).unwrap()
}

/// Copies of the first row of a tensor that is stored beside the model.
fn repeated<S: Shape>(model: &str, name: &str, copies: usize) -> Tensor<S> {
    let all: DynTensor =
        TensorFile::open(fixture(&format!("{model}.safetensors"))).unwrap().get(name).unwrap();
    let sizes = [&[copies], &all.sizes()[1..]].concat();
    tensor(&all.at::<0>(0).to_vec().unwrap().repeat(copies), &sizes).fit()
}

fn load(name: &str, files: &ModelFiles) -> Result<Run> {
    let precision = Precision::F32;
    Ok(match name {
        "encoders/bert"
        | "encoders/distilbert"
        | "encoders/xlm_roberta"
        | "encoder_families/mpnet"
        | "encoder_families/modernbert" => {
            run(Classifier::load(files, precision)?, |model, copies| model.forward(&texts(copies)))
        }
        "encoders/roberta_tokens" => {
            run(TokenClassifier::load(files, precision)?, |model, copies| model.forward(&texts(copies)))
        }
        "encoders/vit" => run(ImageClassifier::load(files, precision)?, |model, copies| {
            model.forward(&repeated::<shape![dims::Batch, 3, dims::Height, dims::Width]>(
                "encoders/vit",
                "images",
                copies,
            ))
        }),
        "encoder_families/dinov2" => run(ImageClassifier::load(files, precision)?, |model, copies| {
            let pixels = (0..copies * 192).map(|at| ((at % 192) as f32).sin()).collect();
            model.forward(&Images::from_vec(pixels, [copies, 3, 8, 8]).unwrap())
        }),
        "encoders/t5" => run(T5::load(files, precision)?, |model, copies| {
            model.forward(&texts(copies), &texts(copies).tokens)
        }),
        "encoders/whisper" => run(Whisper::load(files, precision)?, |model, copies| {
            let mel =
                repeated::<shape![dims::Batch, dims::Bands, dims::Frames]>("encoders/whisper", "mel", copies);
            model.forward(&mel, &texts(copies).tokens)
        }),
        _ => {
            run(load_language_model(files, precision)?, |model, copies| model.forward(&texts(copies).tokens))
        }
    })
}

/// Each rate of a config is on alone, and a sample is the mean square of how far it moves the logits of one input.
///
/// The fixture has what leaving out each line of transformers would give. Most are over 6 standard errors away. Those in and
/// after T5's MLP, after its self-attention, after Whisper's MLPs and after its encoder's attention are not, and may not show.
fn each_rate_moves_the_logits_as_in_transformers(models: &[&str]) -> Result<()> {
    assert_rates(&expected("logits"), models)
}

fn assert_rates(cases: &Value, models: &[&str]) -> Result<()> {
    const COPIES: usize = 1024;
    const PASSES: usize = 4;
    for name in models {
        let cases: Vec<_> = cases.as_array().unwrap().iter().filter(|case| case["model"] == *name).collect();
        assert!(!cases.is_empty(), "{name}");
        for case in cases {
            let folder =
                changed(fixture(name), &name.replace('/', "_dropout_"), "config.json", &case["rates"]);
            let mut run = load(name, &ModelFiles::open(folder)?)?;
            let exact = run(1, false);
            let moved: Vec<f64> = (0..PASSES).flat_map(|_| run(COPIES, true)).collect();
            let squares =
                moved.iter().zip(exact.iter().cycle()).map(|(moved, exact)| (moved - exact).powi(2));
            let mean = squares.sum::<f64>() / moved.len() as f64;
            assert!(standard_errors(mean, PASSES * COPIES, case) < 4.0, "{mean} for {case}");
        }
    }
    Ok(())
}

#[test]
fn text_encoders_drop_where_transformers_does() -> Result<()> {
    let models = ["encoders/bert", "encoders/distilbert", "encoders/xlm_roberta", "encoders/roberta_tokens"];
    each_rate_moves_the_logits_as_in_transformers(&models)
}

#[test]
fn vit_t5_and_whisper_drop_where_transformers_does() -> Result<()> {
    each_rate_moves_the_logits_as_in_transformers(&["encoders/vit", "encoders/t5", "encoders/whisper"])
}

/// These are from `tests/fixtures/make_encoder_families.py`.
#[test]
fn mpnet_modernbert_and_dinov2_drop_where_transformers_does() -> Result<()> {
    let cases =
        serde_json::from_slice(&std::fs::read(fixture("encoder_families/dropout.json")).unwrap()).unwrap();
    assert_rates(
        &cases,
        &["encoder_families/mpnet", "encoder_families/modernbert", "encoder_families/dinov2"],
    )
}

#[test]
fn decoders_drop_where_transformers_does() -> Result<()> {
    each_rate_moves_the_logits_as_in_transformers(&["models/gpt2", "decoders/phi3", "decoders/gemma2"])
}

#[test]
fn a_new_model_drops_nothing_until_it_trains_and_then_resumes_its_masks() -> Result<()> {
    let config = ModelFiles::open(fixture("models/gpt2"))?.config().clone().set("attn_pdrop", 0.5);
    let tokens = texts(2).tokens;
    let mut model = Gpt2::new(&config, &mut Rng::new(0))?;
    let evaluated = bits(&model.forward(&tokens));
    assert_eq!(bits(&model.forward(&tokens)), evaluated);
    model.set_training(true);
    assert_ne!(bits(&model.forward(&tokens)), evaluated);

    let path = folder("dropout_checkpoint").join("checkpoint.safetensors");
    Checkpoint::save(&path, &model, &Sgd::new(0.1), &Progress::new(Rng::new(0)))?;
    let mut resumed = Gpt2::new(&config, &mut Rng::new(1))?;
    Checkpoint::open(&path)?.restore(&mut resumed, &mut Sgd::new(0.1))?;
    resumed.set_training(true);
    assert_eq!(bits(&resumed.forward(&tokens)), bits(&model.forward(&tokens)));
    Ok(())
}

#[test]
fn a_rate_out_of_range_is_refused_by_name() -> Result<()> {
    for (name, key) in [
        ("encoders/bert", "classifier_dropout"),
        ("models/gpt2", "attn_pdrop"),
        ("decoders/phi3", "resid_pdrop"),
    ] {
        let files =
            ModelFiles::open(changed(fixture(name), "wrong_rate", "config.json", &json!({key: 1.5})))?;
        assert_contains(&error_message(load(name, &files)), &[key, "from 0.0 to 1.0"]);
    }
    Ok(())
}

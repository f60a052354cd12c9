//! Encoders, image classifiers, T5 and Whisper, against transformers (`tests/fixtures/make_encoders.py`).

use std::path::PathBuf;

use serde_json::json;
use shapewise::io::TensorFile;
use shapewise::models::encoder::*;
use shapewise::models::session::Request;
use shapewise::models::t5::T5;
use shapewise::models::vision::ImageClassifier;
use shapewise::models::whisper::Whisper;
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::{assert_stored, changed, contents};

pub fn encoder_fixture(name: &str) -> PathBuf {
    fixture_file("../encoders").join(name)
}

pub fn files(name: &str) -> ModelFiles {
    ModelFiles::open(encoder_fixture(name)).unwrap()
}

pub fn expected(name: &str) -> TensorFile {
    TensorFile::open(encoder_fixture(&format!("{name}.safetensors"))).unwrap()
}

fn texts(file: &TensorFile, [tokens, lengths]: [&str; 2]) -> Result<TextBatch> {
    let tokens: Tokens = file.get(tokens)?;
    let type_ids = file.get("type_ids").unwrap_or_else(|_| Tensor::zeros_sized(tokens.sizes()));
    Ok(TextBatch::new(tokens, type_ids, file.get(lengths)?))
}

fn sources(name: &str) -> TextBatch {
    texts(&expected(name), ["tokens", "lengths"]).unwrap()
}

#[track_caller]
pub fn assert_gradient<M: Module>(
    model: &M,
    file: &TensorFile,
    ending: &str,
    loss: impl FnOnce(&M) -> Tensor<()>,
) {
    let (_, param) = model.parameters().into_iter().rfind(|(path, _)| path.ends_with(ending)).unwrap();
    assert_stored(&value_and_grad(model, loss).1.get(&param).unwrap(), file, "gradient");
}

#[test]
fn text_classifiers_have_the_logits_and_the_gradients_of_transformers_on_a_padded_batch() -> Result<()> {
    for name in ["bert", "distilbert", "xlm_roberta"] {
        let (model, texts) = (Classifier::load(&files(name), Precision::F32)?, sources(name));
        assert_stored(&model.forward(&texts), &expected(name), "logits");
        assert_gradient(&model, &expected(name), "word_embeddings.weight", |model| {
            model.forward(&texts).sin().sum_all()
        });
    }
    let (model, texts) =
        (TokenClassifier::load(&files("roberta_tokens"), Precision::F32)?, sources("roberta_tokens"));
    assert_stored(
        &texts.mask().unsqueeze::<2>().select(model.forward(&texts), 0.),
        &expected("roberta_tokens"),
        "logits",
    );
    assert_eq!(model.context(), 14);
    assert_contains(
        &error_message(Classifier::load(&files("roberta_tokens"), Precision::F32)),
        &["`TokenClassifier`"],
    );
    assert_contains(
        &error_message(TokenClassifier::load(&files("bert"), Precision::F32)),
        &["load it as a `Classifier`"],
    );
    Ok(())
}

#[test]
fn an_embedder_pools_and_normalizes_as_its_files_say() -> Result<()> {
    let states = values(&expected("bert").get::<Any, f32>("states")?);
    let folder = changed(encoder_fixture("bert"), "embedder", "config.json", &json!({}));
    std::fs::create_dir(folder.join("1_Pooling")).unwrap();
    let load = |pooling: serde_json::Value, last: &str| {
        let module = |path: &str, kind: &str| json!({"path": path, "type": format!("sentence_transformers.models.{kind}")});
        let modules = json!([module("", "Transformer"), module("1_Pooling", "Pooling"), module("", last)]);
        std::fs::write(folder.join("modules.json"), modules.to_string()).unwrap();
        std::fs::write(folder.join("1_Pooling/config.json"), pooling.to_string()).unwrap();
        Embedder::load(&ModelFiles::open(&folder)?, Precision::F32)
    };
    let cases: [(_, fn(&[f64]) -> f64); 4] = [
        (json!({"pooling_mode_mean_tokens": true}), |all| all.iter().sum::<f64>() / all.len() as f64),
        (json!({"pooling_mode": "cls"}), |all| all[0]),
        (json!({"pooling_mode_max_tokens": true}), |all| all.iter().copied().fold(f64::MIN, f64::max)),
        (json!({"pooling_mode": "mean_sqrt_len_tokens"}), |all| {
            all.iter().sum::<f64>() / (all.len() as f64).sqrt()
        }),
    ];
    for (pooling, pool) in cases {
        let feature = |text: usize, at: usize| {
            pool(&Vec::from_iter((0..[9, 14, 1][text]).map(|token| states[(text * 14 + token) * 8 + at])))
        };
        let pooled: Vec<f64> = (0..24).map(|at| feature(at / 8, at % 8)).collect();
        let length = |at: usize| pooled[at / 8 * 8..][..8].iter().map(|x| x * x).sum::<f64>().sqrt();
        let normalized: Vec<f64> = (0..24).map(|at| pooled[at] / length(at)).collect();
        for (last, wanted) in [("Transformer", &pooled), ("Normalize", &normalized)] {
            assert_near(
                last,
                &values(&load(pooling.clone(), last)?.forward(&sources("bert"))),
                wanted,
                3e-5,
                0.,
            );
        }
    }
    assert_contains(
        &error_message(load(json!({"pooling_mode": "cls"}), "Dense")),
        &["models.Dense", "not implemented"],
    );
    for (file, limit, context) in [
        ("tokenizer_config.json", json!({"model_max_length": 1e30}), 16),
        ("tokenizer_config.json", json!({"model_max_length": 9}), 9),
        ("sentence_bert_config.json", json!({"max_seq_length": 12}), 12),
    ] {
        std::fs::write(folder.join(file), limit.to_string()).unwrap();
        assert_eq!(load(json!({"pooling_mode": "cls"}), "Normalize")?.context(), context);
    }
    assert_contains(&error_message(load(json!({"pooling_mode": "lasttoken"}), "Normalize")), &["lasttoken"]);
    Ok(())
}

#[test]
fn a_classifier_with_new_labels_is_fine_tuned_and_saved() -> Result<()> {
    // A file with no such head at all, and one with a head for other labels.
    for name in ["roberta_tokens", "bert"] {
        let (files, texts) = (files(name).with_new_labels(&["no", "yes"]), sources(name));
        let (mut model, mut optimizer) = (Classifier::load(&files, Precision::F32)?, AdamW::new(0.02));
        let labels = Tensor::<shape![dims::Batch], u32>::from_vec(vec![1, 0, 1], [3])?;
        for _ in 0..30 {
            let (_, grads) = value_and_grad(&model, |model| cross_entropy(&model.forward(&texts), &labels));
            optimizer.step(&mut model, grads)?;
        }
        assert!(cross_entropy(&model.forward(&texts), &labels).item()? < 0.1);
        let saved = folder("fine_tuned");
        files.save(&saved, &model)?;
        let again = ModelFiles::open(&saved)?;
        assert_eq!(again.labels()?, ["no", "yes"]);
        assert_eq!(
            bits(&Classifier::load(&again, Precision::F32)?.forward(&texts)),
            bits(&model.forward(&texts))
        );
    }
    Ok(())
}

#[test]
fn image_classifiers_have_the_logits_of_transformers() -> Result<()> {
    for name in ["vit", "resnet", "resnet_basic"] {
        let images: Images = expected(name).get("images")?;
        assert_stored(
            &ImageClassifier::load(&files(name), Precision::F32)?.forward(&images),
            &expected(name),
            "logits",
        );
        let other = ImageClassifier::load(&files(name).with_new_labels(&["a"; 5]), Precision::F32)?;
        assert_eq!(other.forward(&images).sizes()[..], [2, 5]);
    }
    let vit = ImageClassifier::load(&files("vit"), Precision::F32)?;
    let small = Images::from_vec(vec![0.; 3 * 64], [1, 3, 8, 8])?;
    assert_contains(&panic_message(|| vit.forward(&small)), &["images of 12 x 12"]);
    Ok(())
}

#[test]
fn t5_has_the_loss_the_gradients_and_the_tokens_of_transformers() -> Result<()> {
    for name in ["t5", "t5_gated"] {
        let (model, file) = (T5::load(&files(name), Precision::F32)?, expected(name));
        let (sources, targets) = (sources(name), texts(&file, ["targets", "target_lengths"])?);
        assert_stored(&model.loss(&sources, &targets), &file, "loss");
        assert_gradient(&model, &file, "relative_attention_bias.weight", |model| {
            model.loss(&sources, &targets)
        });
        let request = || Request::new(20, Sampling::greedy().repetition_penalty(2.));
        let greedy = file.get::<Any, u32>("greedy")?.to_vec()?;
        // The model has no token 99.
        for end in [99, greedy[5]] {
            let folder =
                changed(encoder_fixture(name), "t5_end", "config.json", &json!({"eos_token_id": end}));
            let model = T5::load(&ModelFiles::open(folder)?, Precision::F32)?;
            let tokens = model.generate(&sources.tokens.to_vec()?[..20], request())?;
            assert_eq!(tokens, greedy.split(|&token| token == end).next().unwrap());
        }
        assert!(matches!(model.generate(&[], request()), Err(Error::TextTooShort { .. })));
        assert!(matches!(model.generate(&[2; 4097], request()), Err(Error::TextTooLong { .. })));
    }
    Ok(())
}

#[test]
fn whisper_has_the_spectrogram_and_the_loss_of_transformers() -> Result<()> {
    let (model, file) = (Whisper::load(&files("whisper"), Precision::F32)?, expected("whisper"));
    let samples = file.get::<Any, f32>("samples")?.to_vec()?;
    let mel = model.log_mel(&[&samples])?;
    assert_stored(&mel, &file, "mel");
    let targets = TextBatch::from_tokens(&[file.get::<Any, u32>("targets")?.to_vec()?], 0)?;
    assert_stored(&model.loss(&mel, &targets), &file, "loss");

    // Each token that the caches give is the likeliest after all before it.
    let tokens = model.transcribe(&samples, None)?;
    let inputs = Tokens::from_vec([&[20], &tokens[..]].concat(), [1, tokens.len() + 1])?;
    let likeliest = model.forward(&mel, &inputs).argmax_over::<axes![2]>().to_vec()?;
    assert!(tokens.len() > 3 && likeliest.starts_with(&tokens), "{tokens:?}, {likeliest:?}");
    assert!(model.transcribe(&samples.repeat(4), None)?.len() > 2 * tokens.len());
    assert_eq!(model.transcribe(&[], None)?, [0; 0]);
    assert_contains(&error_message(model.transcribe(&samples, Some("de"))), &["no language `de`"]);
    assert_contains(&error_message(model.transcribe(&[0., f32::NAN], None)), &["sample 1"]);
    Ok(())
}

#[test]
fn whisper_is_prompted_as_its_files_say() -> Result<()> {
    let folder = changed(encoder_fixture("whisper"), "prompts", "config.json", &json!({}));
    let target = |mut settings: serde_json::Value, has_tables: bool, language| {
        if has_tables {
            settings["is_multilingual"] = true.into();
            settings["lang_to_id"] = json!({"<|en|>": 10, "<|de|>": 11});
            settings["task_to_id"] = json!({"transcribe": 12, "translate": 13});
        }
        settings["no_timestamps_token_id"] = 14.into();
        std::fs::write(folder.join("generation_config.json"), settings.to_string()).unwrap();
        Whisper::load(&ModelFiles::open(&folder)?, Precision::F32)?.targets(&[[5]], language)?.tokens.to_vec()
    };
    let forced = |ids| json!({"forced_decoder_ids": ids});
    // Up to the text, these are the first tokens of transformers' `generate`.
    assert_eq!(target(json!({}), true, Some("de"))?, [11, 12, 14, 5, 19]);
    assert_eq!(target(json!({"language": "<|de|>", "task": "translate"}), true, None)?, [11, 13, 14, 5, 19]);
    assert_eq!(target(json!({"language": "german"}), true, Some("en"))?, [10, 12, 14, 5, 19]);
    assert_eq!(target(forced(json!([[1, 11], [2, 13], [3, 14]])), false, None)?, [11, 13, 14, 5, 19]);
    assert_eq!(target(forced(json!([[1, 12], [2, 14]])), true, Some("de"))?, [11, 12, 14, 5, 19]);
    assert_eq!(target(forced(json!([[1, 14]])), false, Some("en"))?, [14, 5, 19]);

    assert_contains(
        &error_message(target(json!({"language": "german"}), true, None)),
        &["`german`", "de, en"],
    );
    assert_contains(&error_message(target(json!({"task": "sing"}), true, Some("en"))), &["`sing`"]);
    assert_contains(&error_message(target(forced(json!([[1, null], [2, 12]])), true, None)), &["need one"]);
    Ok(())
}

#[test]
fn no_texts_give_no_scores() -> Result<()> {
    let none = TextBatch::from_tokens(&[[0]; 0], 0)?;
    assert!(Classifier::load(&files("bert"), Precision::F32)?.forward(&none).to_vec()?.is_empty());
    assert!(Embedder::load(&files("bert"), Precision::F32)?.forward(&none).to_vec()?.is_empty());
    Ok(())
}

#[test]
fn the_padding_attends_to_nothing_and_a_text_is_as_it_would_be_alone() -> Result<()> {
    let config = files("bert").config().clone().set("max_position_embeddings", 700);
    let model = Encoder::new(&config, &mut Rng::new(0))?;
    let text = |len: u32| Vec::from_iter((0..len).map(|at| at * at % 23));
    let states = |texts: &[Vec<u32>]| values(&model.forward(&TextBatch::from_tokens(texts, 0).unwrap()));
    for len in [1, 97, 530] {
        let beside = states(&[text(len), text(700)]);
        let (own, padding) = beside[..700 * 8].split_at(len as usize * 8);
        assert_near("alone", own, &states(&[text(len)]), 1e-5, 0.);
        let after_another = states(&[vec![3; len as usize], text(700)]);
        assert_eq!(padding, &after_another[len as usize * 8..700 * 8]);
    }
    Ok(())
}

#[test]
fn saved_folders_have_the_tensors_that_transformers_wrote() -> Result<()> {
    for name in
        ["bert", "distilbert", "xlm_roberta", "roberta_tokens", "vit", "resnet", "t5_gated", "whisper"]
    {
        let (files, saved) = (files(name), folder("saved_encoder"));
        let model: Box<dyn Module> = match name {
            "roberta_tokens" => Box::new(TokenClassifier::load(&files, Precision::F32)?),
            "vit" | "resnet" => Box::new(ImageClassifier::load(&files, Precision::F32)?),
            "t5_gated" => Box::new(T5::load(&files, Precision::F32)?),
            "whisper" => Box::new(Whisper::load(&files, Precision::F32)?),
            _ => Box::new(Classifier::load(&files, Precision::F32)?),
        };
        files.save(&saved, &model)?;
        let mut theirs = contents(encoder_fixture(name));
        theirs.retain(|(name, ..)| !name.ends_with("num_batches_tracked"));
        assert!(contents(saved) == theirs, "{name}");
    }
    Ok(())
}

#[test]
fn t5s_decoder_serves_beams_of_several_sources_and_a_batch_of_sessions() -> Result<()> {
    let t5 = T5::load(&files("t5"), Precision::F32)?;
    let texts: [&[u32]; 2] = [&[3, 4, 5], &[6, 7]];
    let start = t5.start_token();
    let beams = Tokens::from_slice(&[start, 1, 2, start, 3, 4, start, 5, 6, start, 7, 8], [4, 3])?;
    let decoder = t5.decoder_for(&TextBatch::from_tokens(&texts, 0)?)?;
    let mut decode = decoder.decode(3);
    decode.step(&beams.narrow_sized::<1, _>(0, dims::Seq::size(2)))?;
    let found = decode.step(&beams.narrow_sized::<1, _>(2, dims::Seq::size(1)))?;
    let repeated = TextBatch::from_tokens(&[texts[0], texts[0], texts[1], texts[1]], 0)?;
    assert_near("beams", &values(&found), &values(&t5.forward(&repeated, &beams).at::<1>(2)), 2e-5, 2e-5);
    assert!(decoder.decode(3).step(&Tokens::from_slice(&[start; 3], [3, 1])?).is_err());

    assert!(check_decoding(&t5.decoder_for(&TextBatch::from_tokens(&texts[..1], 0)?)?)? < 1e-4);
    let whisper = Whisper::load(&files("whisper"), Precision::F32)?;
    assert!(check_decoding(&whisper.decoder_for(&whisper.log_mel(&[&[0.1, -0.2, 0.3][..]])?)?)? < 1e-4);
    Ok(())
}

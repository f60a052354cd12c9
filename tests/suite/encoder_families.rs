//! MPNet, ModernBERT, DINOv2, questions and offsets, against transformers (`tests/fixtures/make_encoder_families.py`).

use std::path::PathBuf;

use serde_json::json;
use shapewise::models::encoder::*;
use shapewise::models::vision::{ImageClassifier, ImageEncoder};
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::{assert_stored, changed, contents};
use crate::encoders::assert_gradient;

fn fixture(name: &str) -> PathBuf {
    fixture_file("../encoder_families").join(name)
}

fn files(name: &str) -> ModelFiles {
    ModelFiles::open(fixture(name)).unwrap()
}

fn expected(name: &str) -> TensorFile {
    TensorFile::open(fixture(&format!("{name}.safetensors"))).unwrap()
}

fn batch(name: &str) -> TextBatch {
    let stored = |key| expected(name).get::<Any, u32>(key).unwrap().to_vec().unwrap();
    let (tokens, lengths) = (stored("tokens"), stored("lengths"));
    let rows =
        tokens.chunks(tokens.len() / lengths.len()).zip(lengths).map(|(row, len)| &row[..len as usize]);
    TextBatch::from_tokens(&Vec::from_iter(rows), 0).unwrap()
}

fn without_padding<D: Dim>(
    x: Tensor<shape![dims::Batch, dims::Seq, D]>,
    texts: &TextBatch,
) -> Tensor<shape![dims::Batch, dims::Seq, D]> {
    let kept: DynTensor = texts.mask().unsqueeze::<2>().cast::<f32>().into_dyn();
    (x.into_dyn() * kept).fit()
}

/// Of the model's logits, and of their gradient for its table of tokens.
#[track_caller]
fn assert_logits<M: Module, S: Shape>(
    name: &str,
    mut model: M,
    logits: impl Fn(&M, &TextBatch) -> Tensor<S>,
) {
    let (texts, file) = (batch(name), expected(name));
    assert_stored(&logits(&model, &texts), &file, "logits");
    // The gradients are sums of terms of up to 30 that cancel, so both sides compute them in f64.
    model.to_device(Device::reference()).unwrap();
    let table =
        if name.starts_with("modernbert") { "tok_embeddings.weight" } else { "word_embeddings.weight" };
    assert_gradient(&model, &file, table, |model| logits(model, &texts).sin().sum_all());
}

#[test]
fn each_head_has_the_logits_and_the_gradients_of_transformers_on_a_padded_batch() -> Result<()> {
    for name in ["mpnet", "modernbert", "modernbert_mean"] {
        assert_logits(name, Classifier::load(&files(name), Precision::F32)?, |model, texts| {
            model.forward(texts)
        });
    }
    for name in ["mpnet_tokens", "modernbert_tokens"] {
        let model = TokenClassifier::load(&files(name), Precision::F32)?;
        assert_logits(name, model, |model, texts| without_padding(model.forward(texts), texts));
    }
    for name in ["bert_questions", "modernbert_questions"] {
        assert_logits(name, QuestionAnswerer::load(&files(name), Precision::F32)?, |model, texts| {
            let (starts, ends) = model.forward(texts);
            without_padding(
                Tensor::cat_all::<2, Dyn>(&[starts.unsqueeze::<2>(), ends.unsqueeze::<2>()]),
                texts,
            )
        });
    }
    Ok(())
}

#[test]
fn encoders_and_embedders_have_the_states_of_transformers() -> Result<()> {
    for (name, context) in [("mpnet", 158), ("modernbert", 160), ("modernbert_mean", 160)] {
        let (model, texts) = (Encoder::load(&files(name), Precision::F32)?, batch(name));
        assert_stored(&without_padding(model.forward(&texts), &texts), &expected(name), "states");
        assert_eq!(model.context(), context);

        let states: HiddenStates = expected(name).get("states")?;
        let means = states.sum::<1>() / texts.lengths.cast::<f32>().unsqueeze::<1>();
        let embedder = Embedder::load(&files(name), Precision::F32)?;
        assert_near(name, &values(&embedder.forward(&texts)), &values(&means), 3e-5, 0.);
        assert!(embedder.forward(&TextBatch::from_tokens(&[[0]; 0], 0)?).to_vec()?.is_empty());
    }
    Ok(())
}

#[test]
fn dinov2_has_the_outputs_of_transformers_at_any_size() -> Result<()> {
    let (model, file) = (ImageClassifier::load(&files("dinov2"), Precision::F32)?, expected("dinov2"));
    for size in ["same", "larger", "smaller"] {
        let images: Images = file.get(size)?;
        assert_stored(&model.forward(&images), &file, &format!("{size}.logits"));
    }
    let larger: Images = file.get("larger")?;
    assert_gradient(&model, &file, "position_embeddings", |model| model.forward(&larger).sin().sum_all());
    let tiny = Images::from_vec(vec![0.; 3 * 3 * 8], [1, 3, 3, 8])?;
    assert_contains(&panic_message(|| model.forward(&tiny)), &["at least 4 x 4", "[3, 8]"]);

    let encoder = ImageEncoder::load(&files("dinov2_swiglu"), Precision::F32)?;
    assert_stored(&encoder.forward(&larger), &expected("dinov2_swiglu"), "pooled");
    assert_stored(&encoder.hidden_states(&larger).unwrap(), &expected("dinov2_swiglu"), "states");
    Ok(())
}

#[test]
fn an_image_encoder_is_a_classifier_without_its_head() -> Result<()> {
    let images: Images = expected("dinov2").get("same")?;
    for files in [files("dinov2"), crate::encoders::files("vit"), crate::encoders::files("resnet")] {
        let classifier = ImageClassifier::load(&files, Precision::F32)?;
        let encoder = ImageEncoder::load(&files, Precision::F32)?;
        assert_eq!(bits(&encoder.forward(&images)), bits(&classifier.encoder.forward(&images)));
    }
    Ok(())
}

#[test]
fn a_new_head_learns_on_each_family() -> Result<()> {
    let labels = Tensor::<shape![dims::Batch], u32>::from_vec(vec![1, 0, 1], [3])?;
    for name in ["mpnet_tokens", "modernbert_tokens"] {
        let files = files(name).with_new_labels(&["no", "yes"]);
        let (mut model, mut optimizer, texts) =
            (Classifier::load(&files, Precision::F32)?, AdamW::new(0.02), batch(name));
        for _ in 0..30 {
            let (_, grads) = value_and_grad(&model, |model| cross_entropy(&model.forward(&texts), &labels));
            optimizer.step(&mut model, grads)?;
        }
        assert!(cross_entropy(&model.forward(&texts), &labels).item()? < 0.1, "{name}");
        assert_eq!(QuestionAnswerer::load(&files, Precision::F32)?.forward(&texts).0.sizes()[..], [3, 20]);
    }
    let files = files("dinov2").with_new_labels(&["no", "yes"]);
    let (mut model, mut optimizer) = (ImageClassifier::load(&files, Precision::F32)?, AdamW::new(0.02));
    let images: Images = expected("dinov2").get("same")?;
    let labels = labels.narrow_sized::<0, _>(0, dims::Batch::size(2));
    for _ in 0..30 {
        let (_, grads) = value_and_grad(&model, |model| cross_entropy(&model.forward(&images), &labels));
        optimizer.step(&mut model, grads)?;
    }
    assert!(cross_entropy(&model.forward(&images), &labels).item()? < 0.1);
    Ok(())
}

#[test]
fn saved_folders_have_the_tensors_that_transformers_wrote() -> Result<()> {
    for name in ["mpnet", "modernbert_mean", "modernbert_tokens", "bert_questions", "dinov2", "dinov2_swiglu"]
    {
        let (files, saved) = (files(name), folder("saved_family"));
        let model: Box<dyn Module> = match name {
            "modernbert_tokens" => Box::new(TokenClassifier::load(&files, Precision::F32)?),
            "bert_questions" => Box::new(QuestionAnswerer::load(&files, Precision::F32)?),
            "dinov2" => Box::new(ImageClassifier::load(&files, Precision::F32)?),
            "dinov2_swiglu" => Box::new(ImageEncoder::load(&files, Precision::F32)?),
            _ => Box::new(Classifier::load(&files, Precision::F32)?),
        };
        files.save(&saved, &model)?;
        assert!(contents(saved.clone()) == contents(fixture(name)), "{name}");
        let class = |files: &ModelFiles| files.config().get("architectures")?.parse::<Vec<String>>();
        assert_eq!(class(&ModelFiles::open(saved)?)?, class(&files)?);
    }
    Ok(())
}

#[test]
fn a_model_is_saved_with_the_class_of_the_head_that_it_has_now() -> Result<()> {
    let save = |files: &ModelFiles, model: &dyn Module, class: &str| {
        let saved = folder(class);
        files.save(&saved, model)?;
        let saved = ModelFiles::open(saved)?;
        assert_eq!(saved.config().get("architectures")?.parse::<Vec<String>>()?, [class]);
        Ok::<_, Error>(saved.with_new_labels(&["start", "end"]))
    };
    let precision = Precision::F32;
    save(&files("modernbert"), &Encoder::load(&files("modernbert"), precision)?, "ModernBertModel")?;
    let bare = save(&files("mpnet"), &Encoder::load(&files("mpnet"), precision)?, "MPNetModel")?;
    save(&bare, &Classifier::load(&bare, precision)?, "MPNetForSequenceClassification")?;
    save(&bare, &QuestionAnswerer::load(&bare, precision)?, "MPNetForQuestionAnswering")?;
    let bare = save(&files("dinov2"), &ImageEncoder::load(&files("dinov2"), precision)?, "Dinov2Model")?;
    save(&bare, &ImageClassifier::load(&bare, precision)?, "Dinov2ForImageClassification")?;
    Ok(())
}

#[test]
fn another_head_and_wrong_settings_are_refused_by_name() {
    let questions = files("modernbert_questions");
    assert_contains(
        &error_message(TokenClassifier::load(&questions, Precision::F32)),
        &["`QuestionAnswerer`"],
    );
    assert_contains(&error_message(Classifier::load(&questions, Precision::F32)), &["`QuestionAnswerer`"]);
    assert_contains(
        &error_message(QuestionAnswerer::load(&files("mpnet"), Precision::F32)),
        &["`Classifier`"],
    );
    let three = questions.with_new_labels(&["a", "b", "c"]);
    assert_contains(&error_message(QuestionAnswerer::load(&three, Precision::F32)), &["3 labels"]);

    let cases = [
        ("mpnet", json!({"relative_attention_num_buckets": 16}), "`relative_attention_num_buckets`"),
        ("modernbert", json!({"classifier_pooling": "max"}), "`classifier_pooling`"),
        ("modernbert", json!({"layer_types": ["full_attention"]}), "`layer_types`"),
        (
            "modernbert",
            json!({"layer_types": null, "global_attn_every_n_layers": 0}),
            "`global_attn_every_n_layers`",
        ),
        ("modernbert", json!({"rope_scaling": {"rope_type": "other"}}), "`other`"),
        ("modernbert", json!({"rope_scaling": {"partial_rotary_factor": 0.5}}), "`partial_rotary_factor`"),
        ("modernbert", json!({"num_attention_heads": 8}), "does not divide by 2"),
        ("dinov2", json!({"patch_size": 15}), "`patch_size`"),
        ("dinov2", json!({"mlp_ratio": 0}), "`mlp_ratio`"),
        ("dinov2", json!({"drop_path_rate": 2}), "`drop_path_rate`"),
    ];
    for (name, changes, cause) in cases {
        let files =
            ModelFiles::open(changed(fixture(name), "family_settings", "config.json", &changes)).unwrap();
        let message = match name {
            "dinov2" => error_message(ImageEncoder::load(&files, Precision::F32)),
            _ => error_message(Classifier::load(&files, Precision::F32)),
        };
        assert_contains(&message, &["config.json", cause]);
    }
}

#[cfg(feature = "pretrained")]
mod with_tokenizers {
    use serde::Deserialize;
    use serde_json::Value;

    use super::*;
    use crate::settings::Case;

    fn as_json(offsets: &[Option<Offset>]) -> Value {
        let triple = |offset: &Offset| [offset.text, offset.bytes.start, offset.bytes.end];
        json!(Vec::from_iter(offsets.iter().map(|offset| offset.as_ref().map(triple))))
    }

    #[test]
    fn each_class_of_tokenizer_gives_the_offsets_of_transformers() -> Result<()> {
        for case in Case::all("offset") {
            let (tokenizer, name) = (Tokenizer::load(&case.open())?, case.name());
            let [first, second] = [0, 1].map(|at| case.others["texts"][at].as_str().unwrap());
            let alone = tokenizer.encode_with_offsets(first)?;
            let triples = alone.iter().map(|(token, bytes)| json!([token, bytes.start, bytes.end]));
            assert_eq!(Value::from_iter(triples), case.others["alone"], "{name}");

            let pair = tokenizer.encode_pairs(&[(first, second)], Limit::TruncateTo(14))?;
            assert_eq!(pair.tokens.to_vec()?, case.tokens, "{name}");
            assert_eq!(as_json(&pair.offsets[0]), case.others["pair"], "{name}");
        }
        Ok(())
    }

    #[test]
    fn offsets_leave_out_a_prompt_and_the_padding() -> Result<()> {
        let files = json!({"config_sentence_transformers.json": {"prompts": {"query": "q: "}},
            "modules.json": [{"path": "", "type": "sentence_transformers.models.Transformer"}]});
        let case = Case { tokenizer: "word_pieces".to_owned(), ..Case::of("encoders/bert", files) };
        let tokenizer = Tokenizer::load(&case.open())?.with_prompt_name("query")?;
        let batch = tokenizer.encode_batch(&["é  b", ""], Limit::AtMost(16))?;
        assert_eq!(as_json(&batch.offsets[0]), json!([null, null, null, [0, 0, 2], [0, 4, 5], null]));
        assert_eq!(as_json(&batch.offsets[1]), json!([null, null, null, null]));
        Ok(())
    }

    #[derive(Deserialize)]
    struct Asked {
        question: String,
        passage: String,
        text: String,
        bytes: [usize; 2],
        score: f64,
        no_answer_score: f64,
    }

    fn assert_answers(files: &ModelFiles, cases: &str) -> Result<Vec<Asked>> {
        let (model, tokenizer) = (QuestionAnswerer::load(files, Precision::F32)?, Tokenizer::load(files)?);
        let cases: Vec<Asked> = serde_json::from_slice(&std::fs::read(fixture(cases)).unwrap()).unwrap();
        for case in &cases {
            let answer = model.answer(&tokenizer, &case.question, &case.passage)?.unwrap();
            assert_eq!((answer.text, [answer.bytes.start, answer.bytes.end]), (&case.text[..], case.bytes));
            let scores = [answer.score, answer.no_answer_score].map(f64::from);
            assert_near(&case.text, &scores, &[case.score, case.no_answer_score], 0., 1e-3);
        }
        Ok(cases)
    }

    #[test]
    fn an_answer_is_the_best_span_in_any_window_of_the_passage() -> Result<()> {
        let files = files("bert_questions");
        assert_eq!(assert_answers(&files, "answers.json")?.len(), 6);

        let (model, tokenizer) = (QuestionAnswerer::load(&files, Precision::F32)?, Tokenizer::load(&files)?);
        assert_eq!(model.answer(&tokenizer, "a?", " \n")?, None);
        assert!(model.answer(&tokenizer, &"a ".repeat(20), "b c d")?.is_some());
        assert_contains(
            &error_message(model.answer(&tokenizer, &"a ".repeat(21), "b")),
            &["question takes 24 tokens"],
        );
        Ok(())
    }

    /// Within 1e-4 of the largest value.
    #[track_caller]
    fn assert_real<S: Shape>(got: &Tensor<S>, key: &str) {
        let error = relative_error(&values(got), &values(&expected("real").get::<Any, f32>(key).unwrap()));
        assert!(error < 1e-4, "{key}: {error}");
    }

    #[test]
    #[ignore = "downloads 440 MB"]
    fn real_mpnet_embeds_as_in_sentence_transformers() -> Result<()> {
        let files = ModelFiles::open("sentence-transformers/all-mpnet-base-v2")?;
        let (model, long) = (Embedder::load(&files, Precision::F32)?, "long ".repeat(400));
        let texts = [
            "The cat sat on the mat.",
            "Naïve café prices rose in Zürich, said Anna <mask> of 東芝.",
            "no",
            &long,
        ];
        let tokenizer = Tokenizer::load(&files)?;
        let mut vectors = Vec::new();
        // The long one alone, since padding the others to its length would take four times as long.
        for texts in texts.chunks(3) {
            vectors.push(model.forward(&tokenizer.encode_batch(texts, Limit::TruncateTo(model.context()))?));
        }
        assert_real(&Tensor::cat_all::<0, dims::Batch>(&vectors), "mpnet");
        Ok(())
    }

    #[test]
    #[ignore = "downloads 90 MB"]
    fn real_dinov2_has_the_features_of_transformers() -> Result<()> {
        let files = ModelFiles::open("facebook/dinov2-small")?;
        let image = read_image(crate::encoder_inputs::picture("real_dinov2"), &files)?;
        let model = ImageEncoder::load(&files, Precision::F32)?;
        assert_real(&model.forward(&image), "dinov2");
        assert_real(&model.hidden_states(&image).unwrap().at::<1>(200), "dinov2.patch");
        Ok(())
    }

    #[test]
    #[ignore = "downloads 260 MB"]
    fn real_distilbert_answers_as_in_transformers() -> Result<()> {
        let files = ModelFiles::open("distilbert/distilbert-base-cased-distilled-squad")?;
        let Asked { question, passage, .. } = &assert_answers(&files, "real.json")?[0];
        let pair = Tokenizer::load(&files)?.encode_pairs(&[(question, passage)], Limit::AtMost(512))?;
        let (starts, ends) = QuestionAnswerer::load(&files, Precision::F32)?.forward(&pair);
        assert_real(&starts, "starts");
        assert_real(&ends, "ends");
        Ok(())
    }
}

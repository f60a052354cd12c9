//! The settings of tokenizers, of sentence-transformers and of image processors (`tests/fixtures/make_settings.py`).

use serde_json::{Value, json};
use shapewise::models::encoder::*;
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::settings::{Case, gguf_with};

const TEXTS: [&str; 3] = ["a B c . a b c a ' s c b", " a  b ", "b</s>a b, c"];

#[test]
fn a_tokenizer_gives_the_tokens_and_the_text_of_its_class_in_transformers() -> Result<()> {
    for case in Case::all("tokenizer") {
        let (tokenizer, name) = (Tokenizer::load(&case.open())?, case.name());
        for (at, text) in TEXTS.into_iter().enumerate() {
            let tokens = tokenizer.encode_prompt(text)?;
            assert_eq!(json!(tokens), case.others["prompts"][at], "{text:?} in {name}");
            assert_eq!(tokenizer.decode(&tokens)?, case.others["decoded"][at], "{name}");
            let streamed: String =
                tokenizer.stream(&[], tokens.into_iter().map(Ok)).collect::<Result<_>>()?;
            assert_eq!(streamed, case.others["decoded"][at], "{name}");
        }
        let pair = tokenizer.encode_pairs(&[(TEXTS[0], TEXTS[2])], Limit::TruncateTo(11))?;
        assert_eq!(json!(pair.tokens.to_vec()?), case.others["pair"], "{name}");
        assert_eq!(json!(pair.type_ids.to_vec()?), case.others["type_ids"], "{name}");
    }
    Ok(())
}

#[test]
fn what_a_model_was_trained_with_is_kept_where_transformers_would_guess() -> Result<()> {
    let cased = Tokenizer::load(&bert(json!({})).open())?;
    assert_eq!(cased.encode("B b")?, [8, 6]);
    // As in SmolLM2, a step that the class lacks parts a space from what follows.
    let steps = json!([{"type": "Split", "pattern": {"String": "a"}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true}]);
    let files = json!({"config.json": {"model_type": "llama"}, "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"},
        "tokenizer.json": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}});
    let case = Case { tokenizer: "byte_level".to_owned(), ..Case::of("", files) };
    assert_eq!(Tokenizer::load(&case.open())?.encode("b a")?, [7, 5, 6]);
    Ok(())
}

#[test]
#[ignore = "downloads 3 MB"]
fn real_flan_t5_has_the_tokens_of_transformers() -> Result<()> {
    let tokenizer = Tokenizer::load(&ModelFiles::open("google/flan-t5-small")?)?;
    let tokens = tokenizer.encode_prompt("Question: What is the capital of France? Answer: ")?;
    assert_eq!(tokens, [11860, 10, 363, 19, 8, 1784, 13, 1410, 58, 11801, 10, 1]);
    Ok(())
}

#[test]
fn a_gguf_file_that_names_no_pre_tokenizer_gets_that_of_llama_cpp() -> Result<()> {
    let keys = json!({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.tokens": ["1", "11", "Ġ", ".", "Ġ."], "tokenizer.ggml.merges": ["1 1", "Ġ ."]});
    // It cuts before punctuation, and digits in threes.
    assert_eq!(Tokenizer::load(&gguf_with("qwen2", &keys)?)?.encode("1111 .")?, [1, 0, 0, 2, 3]);
    Ok(())
}

fn embeddings(files: &ModelFiles, tokenizer: &Tokenizer) -> Result<Vec<f64>> {
    let model = Embedder::load(files, Precision::F32)?;
    Ok(values(&model.forward(&tokenizer.encode_batch(&TEXTS, Limit::TruncateTo(model.context()))?)))
}

#[test]
fn an_embedder_gives_the_vectors_of_sentence_transformers() -> Result<()> {
    for case in Case::all("sentence") {
        let files = case.open();
        assert_near(&case.name(), &embeddings(&files, &Tokenizer::load(&files)?)?, &case.values, 3e-5, 0.);
    }
    Ok(())
}

#[test]
fn a_named_prompt_takes_the_place_of_the_default_one() -> Result<()> {
    let case = Case::all("sentence").into_iter().find(|case| case.others.contains_key("documents")).unwrap();
    let files = case.open();
    let tokenizer = Tokenizer::load(&files)?.with_prompt_name("document")?;
    let expected: Vec<f64> = serde_json::from_value(case.others["documents"].clone()).unwrap();
    assert_near("document", &embeddings(&files, &tokenizer)?, &expected, 3e-5, 0.);
    assert_contains(&error_message(tokenizer.with_prompt_name("title")), &["`title`", "`query`"]);
    Ok(())
}

#[test]
fn a_classifier_predicts_as_a_cross_encoder_does() -> Result<()> {
    for case in Case::all("cross_encoder") {
        let files = case.open();
        let model = Classifier::load(&files, Precision::F32)?;
        let limit = Limit::TruncateTo(model.context());
        let pairs = Tokenizer::load(&files)?.encode_pairs(&[(TEXTS[1], TEXTS[0])], limit)?;
        assert_near(&case.name(), &values(&model.predict(&pairs)), &case.values, 3e-5, 0.);
    }
    // With one class and no word on it, the activation is the sigmoid.
    let files = bert(json!({})).open().with_new_labels(&["relevance"]);
    let (model, text) = (Classifier::load(&files, Precision::F32)?, TextBatch::from_tokens(&[[2, 5, 3]], 0)?);
    assert_values(&model.predict(&text), &[1. / (1. + (-values(&model.forward(&text))[0]).exp())]);
    Ok(())
}

fn bert(files: Value) -> Case {
    Case { tokenizer: "word_pieces".to_owned(), ..Case::of("encoders/bert", files) }
}

#[test]
fn settings_of_an_embedder_that_are_not_implemented_are_refused_by_name() {
    let cases = [
        ("sentence_bert_config.json", "transformer_task", json!("fill-mask")),
        ("sentence_bert_config.json", "tokenizer_args", json!({"do_lower_case": false})),
        ("sentence_bert_config.json", "processing_kwargs", json!({"text": {"max_length": 4}})),
        (
            "sentence_bert_config.json",
            "modality_config",
            json!({"text": {"method_output_name": "pooler_output"}}),
        ),
        ("config_sentence_transformers.json", "model_type", json!("SparseEncoder")),
        ("config_sentence_transformers.json", "default_prompt_name", json!("title")),
        ("1_Pooling/config.json", "include_prompt", json!(false)),
        ("2_Normalize/config.json", "module_input_name", json!("token_embeddings")),
        ("tokenizer_config.json", "padding_side", json!("left")),
        ("tokenizer_config.json", "truncation_side", json!("middle")),
    ];
    for (file, key, value) in cases {
        let mut case = Case::all("sentence").swap_remove(1);
        case.files.entry(file).or_insert(json!({}))[key] = value;
        let files = case.open();
        let outcome = Tokenizer::load(&files).and_then(|tokenizer| embeddings(&files, &tokenizer));
        assert_contains(&error_message(outcome), &[file, &format!("`{key}`")]);
    }
}

#[test]
fn a_text_beyond_the_encoders_positions_is_an_error_under_any_limit() -> Result<()> {
    for (model, context) in [("encoders/bert", 16), ("encoders/distilbert", 16), ("encoders/xlm_roberta", 14)]
    {
        let tokenizer = Tokenizer::load(&Case { model: model.to_owned(), ..bert(json!({})) }.open())?;
        let text = |tokens: usize| "a ".repeat(tokens - 2);
        for limit in [Limit::TruncateTo(20), Limit::TruncateTo(1024), Limit::AtMost(1024)] {
            assert_eq!(tokenizer.encode_batch(&[text(context)], limit)?.tokens.len(), context);
            let long = tokenizer.encode_batch(&[text(context + 1)], limit);
            assert!(
                matches!(long, Err(Error::TextTooLong { context: told, .. }) if told == context),
                "{model}"
            );
            assert!(tokenizer.encode_pairs(&[("a", text(30))], limit).is_err());
        }
        assert_eq!(tokenizer.encode_batch(&[text(30)], Limit::TruncateTo(context))?.tokens.len(), context);
    }
    Ok(())
}

fn pixels(case: &Case) -> Result<Images> {
    let folder = case.folder();
    let pixel =
        |col: u32, row: u32| image::Rgb([1, 2, 3].map(|channel| (row * row + 5 * col * channel) as u8));
    image::RgbImage::from_fn(45, 30, pixel).save(folder.join("picture.png")).unwrap();
    read_image(folder.join("picture.png"), &ModelFiles::open(&folder)?)
}

#[test]
fn a_picture_is_prepared_by_the_processor_that_the_files_name() -> Result<()> {
    for case in Case::all("image") {
        assert_near(&case.name(), &values(&pixels(&case)?), &case.values, 1e-5, 1e-5);
    }
    let refused =
        json!({"image_processor_type": "LevitImageProcessor", "do_pad": true, "size": {"shortest_edge": 12}});
    for (key, value) in refused.as_object().unwrap() {
        let case = Case::of("encoders/vit", json!({"preprocessor_config.json": {key: value}}));
        assert_contains(&error_message(pixels(&case)), &["preprocessor_config.json", &format!("`{key}`")]);
    }
    Ok(())
}

//! A key of a model's files that changes results is applied or refused by name. What Python makes of each case is from
//! `tests/fixtures/make_settings.py`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use shapewise::io::{NamedTensors, TensorFile};
use shapewise::models::encoder::*;
use shapewise::models::session::Request;
use shapewise::models::t5::T5;
use shapewise::models::vision::ImageClassifier;
use shapewise::models::whisper::Whisper;
use shapewise::models::*;
use shapewise::network::Config;
use shapewise::prelude::*;

use crate::common::*;

pub fn fixture(name: &str) -> PathBuf {
    fixture_file("..").join(name)
}

/// A small model with some fields of its files changed, and Python's results for it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Case {
    pub model: String,
    pub tokenizer: String,
    pub files: Map<String, Value>,
    pub gguf: Map<String, Value>,
    pub values: Vec<f64>,
    pub tokens: Vec<u32>,
    #[cfg(feature = "pretrained")]
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

impl Case {
    pub fn all(kind: &str) -> Vec<Self> {
        let text = fs::read(fixture(&format!("settings/{kind}_cases.json"))).unwrap();
        let cases: Vec<Self> = serde_json::from_slice(&text).unwrap();
        assert!(!cases.is_empty());
        cases
    }

    pub fn of(model: &str, files: Value) -> Self {
        Self { model: model.to_owned(), files: serde_json::from_value(files).unwrap(), ..Self::default() }
    }

    pub fn name(&self) -> String {
        format!("{}{} {} {}", self.model, self.tokenizer, json!(self.files), json!(self.gguf))
    }

    /// A folder of the running test's own, in which the fields that are `"absent"` are taken out.
    pub fn folder(&self) -> PathBuf {
        let copy = folder(&std::thread::current().name().unwrap().replace("::", "_"));
        if !self.model.is_empty() {
            for entry in fixture(&self.model).read_dir().unwrap().flatten() {
                fs::copy(entry.path(), copy.join(entry.file_name())).unwrap();
            }
        }
        if !self.tokenizer.is_empty() {
            fs::copy(fixture(&format!("settings/{}.json", self.tokenizer)), copy.join("tokenizer.json"))
                .unwrap();
        }
        for (name, changes) in &self.files {
            let (path, mut contents) = (copy.join(name), changes.clone());
            if let Value::Object(changes) = changes {
                let old = fs::read(&path).unwrap_or_else(|_| b"{}".to_vec());
                let mut fields: Map<String, Value> = serde_json::from_slice(&old).unwrap();
                fields.extend(changes.clone());
                fields.retain(|_, value| value != "absent");
                contents = fields.into();
            }
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents.to_string()).unwrap();
        }
        copy
    }

    pub fn open(&self) -> ModelFiles {
        ModelFiles::open(self.folder()).unwrap()
    }
}

fn prompt() -> Vec<u32> {
    (0..14).map(|at| (3 * at * at + at + 2) % 19).collect()
}

/// After the last token of the prompt.
fn scores(files: &ModelFiles) -> Result<Vec<f64>> {
    let text = TextBatch::from_tokens(&[prompt()], 0)?;
    let logits = match &files.config().get("model_type")?.parse::<String>()?[..] {
        "distilbert" => return Ok(values(&Classifier::load(files, Precision::F32)?.forward(&text))),
        "t5" => T5::load(files, Precision::F32)?.forward(&text, &text.tokens),
        "whisper" => {
            let model = Whisper::load(files, Precision::F32)?;
            model.forward(&model.log_mel(&[&[0.5; 100]])?, &text.tokens)
        }
        _ => load_language_model(files, Precision::F32)?.forward(&text.tokens),
    };
    Ok(values(&logits.at::<1>(13)))
}

fn scores_of(path: impl AsRef<Path>) -> Vec<f64> {
    scores(&ModelFiles::open(path).unwrap()).unwrap()
}

#[test]
fn the_keys_of_a_config_give_the_scores_of_transformers() -> Result<()> {
    for case in Case::all("config").iter().filter(|case| case.gguf.is_empty()) {
        assert_near(&case.name(), &scores(&case.open())?, &case.values, 3e-5, 3e-5);
    }
    Ok(())
}

#[test]
fn absent_sizes_are_those_of_transformers() -> Result<()> {
    let rng = &mut Rng::new(0);
    let count =
        |model: &dyn Module| -> usize { model.parameters().iter().map(|(_, it)| it.tensor().len()).sum() };
    let of = |model_type: &str| Config::from_json(&json!({"model_type": model_type}).to_string()).unwrap();
    // The sizes of GPT-2, of BERT without its pooler, of T5-small, of Whisper tiny and of ResNet-50 with two classes.
    assert_eq!(count(&Gpt2::new(&of("gpt2"), rng)?), 124_439_808);
    assert_eq!(count(&Encoder::new(&of("bert"), rng)?), 108_891_648);
    assert_eq!(count(&T5::new(&of("t5"), rng)?), 60_506_624);
    assert_eq!(count(&Whisper::new(&of("whisper"), rng)?), 37_760_640);
    assert_eq!(count(&ImageClassifier::new(&of("resnet"), rng)?), 23_512_130);
    let mistral = decoder::Families::new().architecture(&of("mistral"))?;
    assert_eq!((mistral.kv_heads, mistral.context), (8, 131_072));
    Ok(())
}

#[test]
fn keys_that_are_not_implemented_are_refused_by_name() {
    let cases = [
        ("decoders/gemma2", "config.json", json!({"partial_rotary_factor": 0.5})),
        ("decoders/gemma3", "config.json", json!({"rope_scaling": {"type": "yarn", "factor": 2}})),
        ("decoders/gemma3", "config.json", json!({"rope_parameters": {"rope_type": "linear", "factor": 2}})),
        ("decoders/qwen3_moe", "config.json", json!({"output_router_logits": true})),
        ("decoders/qwen3", "config.json", json!({"transformers_weights": "other.safetensors"})),
        ("models/llama", "config.json", json!({"sliding_window": 4})),
        ("models/llama", "config.json", json!({"attention_chunk_size": 4})),
        ("encoders/t5", "config.json", json!({"dense_act_fn": "mish"})),
        ("encoders/t5", "generation_config.json", json!({"eos_token_id": [1, 2]})),
        ("encoders/whisper", "generation_config.json", json!({"num_beams": 5})),
        ("encoders/whisper", "generation_config.json", json!({"repetition_penalty": 1.2})),
        ("encoders/whisper", "generation_config.json", json!({"no_speech_threshold": 0.6})),
        ("encoders/whisper", "generation_config.json", json!({"return_timestamps": true})),
        ("encoders/whisper", "preprocessor_config.json", json!({"sampling_rate": 8000})),
        ("encoders/whisper", "preprocessor_config.json", json!({"padding_value": 0.5})),
    ];
    for (model, file, changes) in cases {
        let key = changes.as_object().unwrap().keys().next().unwrap();
        let files = Case::of(model, json!({file: changes})).open();
        assert_contains(&error_message(scores(&files)), &[file, &format!("`{key}`")]);
    }
}

#[test]
fn a_scaled_rope_stretches_a_context_that_was_left_alone() -> Result<()> {
    let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16});
    let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 16});
    let cases = [
        (&yarn, 16, 64),
        (&yarn, 20, 64),
        (&yarn, 100, 100),
        (&json!({"type": "yarn", "factor": 2}), 16, 32),
        (&json!({"type": "linear", "factor": 2}), 16, 32),
        (&llama3, 16, 128),
        (&llama3, 64, 64),
    ];
    for (rope, stated, context) in cases {
        let changes = json!({"config.json": {"rope_scaling": rope, "max_position_embeddings": stated}});
        let model = load_language_model(&Case::of("decoders/qwen3", changes).open(), Precision::F32)?;
        assert_eq!(model.context(), context, "{rope} in {stated}");
    }
    Ok(())
}

/// A copy of a model in which `edit` has changed the tensors.
fn with_tensors(model: &str, edit: impl FnOnce(&mut BTreeMap<String, DynTensor>)) -> PathBuf {
    let (file, copy) = (TensorFile::open(fixture(model)).unwrap(), Case::of(model, json!({})).folder());
    let read = |name: &str| (name.to_owned(), file.get(name).unwrap());
    let mut tensors = file.entries().iter().map(|entry| read(entry.name())).collect();
    edit(&mut tensors);
    let mut named = NamedTensors::new();
    for (name, tensor) in &tensors {
        named = named.with(name, tensor);
    }
    named.save_safetensors(copy.join("model.safetensors")).unwrap();
    copy
}

#[test]
fn tensors_load_under_the_other_names_that_transformers_takes() -> Result<()> {
    let cases = [
        ("decoders/gemma2", "model.", ""),
        ("decoders/qwen3_moe", "model.", ""),
        ("decoders/gemma2", "model.embed_tokens.", "lm_head."),
        ("models/mamba", "backbone.", ""),
        ("models/mamba", "backbone.embeddings.", "backbone.embedding."),
        ("encoders/whisper", "model.", ""),
        ("encoders/t5", "shared.", "encoder.embed_tokens."),
        ("encoders/t5", "shared.", "decoder.embed_tokens."),
        ("encoders/t5", "shared.", "lm_head."),
    ];
    for (model, old, new) in cases {
        let renamed = with_tensors(model, |tensors| {
            let all = std::mem::take(tensors).into_iter();
            tensors.extend(all.map(|(name, tensor)| (name.replacen(old, new, 1), tensor)));
        });
        assert_eq!(scores_of(renamed), scores_of(fixture(model)), "{model} with `{new}` for `{old}`");
    }
    assert_eq!(scores_of(fixture("settings/qwen3_moe")), scores_of(fixture("decoders/qwen3_moe")));

    let expected = TensorFile::open(fixture("encoders/vit.safetensors"))?;
    let vit = ImageClassifier::load(&ModelFiles::open(fixture("settings/vit"))?, Precision::F32)?;
    let logits = values(&expected.get::<Any, f32>("logits")?);
    assert_near("vit", &values(&vit.forward(&expected.get("images")?)), &logits, 3e-5, 3e-5);
    Ok(())
}

#[test]
fn a_head_that_differs_from_the_embedding_is_not_tied_to_it() {
    let cases = [
        ("decoders/smollm3", "model.embed_tokens.weight", "lm_head.weight"),
        ("models/gpt2", "transformer.wte.weight", "lm_head.weight"),
        ("models/mamba", "backbone.embeddings.weight", "lm_head.weight"),
        ("encoders/whisper", "model.decoder.embed_tokens.weight", "proj_out.weight"),
    ];
    for (model, embedding, head) in cases {
        for scale in [1., 2.] {
            let copy = with_tensors(model, |all| _ = all.insert(head.to_owned(), &all[embedding] * scale));
            let scaled: Vec<f64> = scores_of(fixture(model)).iter().map(|x| x * f64::from(scale)).collect();
            assert_near(model, &scores_of(copy), &scaled, 1e-5, 1e-5);
        }
    }
    let name = "decoder.embed_tokens.weight";
    let copy = with_tensors("encoders/t5", |all| _ = all.insert(name.to_owned(), &all["shared.weight"] * 2.));
    assert_contains(&error_message(scores(&ModelFiles::open(copy).unwrap())), &[name, "differs"]);
}

#[test]
fn a_generation_config_gives_the_tokens_of_transformers() -> Result<()> {
    for case in Case::all("generation") {
        let files = case.open();
        let tokens = if case.model.ends_with("t5") {
            T5::load(&files, Precision::F32)?
                .generate(&prompt(), Request::new(10, files.sampling()?).seed(0))?
        } else {
            let model = load_language_model(&files, Precision::F32)?;
            Generation::new(&*model, &prompt(), 10, files.sampling()?)?.seed(0).collect::<Result<_>>()?
        };
        assert_eq!(tokens, case.tokens, "{}", case.name());
    }
    Ok(())
}

fn sampling(settings: &Value) -> Result<Sampling> {
    Case::of("", json!({"config.json": {}, "generation_config.json": settings})).open().sampling()
}

#[test]
fn min_p_keeps_the_tokens_that_reach_its_share_of_the_likeliest() -> Result<()> {
    // At this temperature the probabilities are as 4 : 8 : 1 : 2.
    let logits = [4f32, 8., 1., 2.].map(|odds| 2. * odds.ln());
    let rng = &mut Rng::new(0);
    for (min_p, top_p, kept) in
        [(0.2, 1., &[0, 1, 3][..]), (0.3, 1., &[0, 1]), (0.3, 0.6, &[0, 1]), (0.2, 0.5, &[1])]
    {
        let sampling =
            sampling(&json!({"do_sample": true, "temperature": 2, "min_p": min_p, "top_p": top_p}))?;
        let drawn = (0..200).map(|_| sampling.choose(&logits, &[], rng).unwrap());
        assert_eq!(Vec::from_iter(std::collections::BTreeSet::from_iter(drawn)), kept, "{min_p}, {top_p}");
    }
    Ok(())
}

#[test]
fn ways_of_generating_that_are_not_implemented_are_refused_by_name() -> Result<()> {
    let refused = json!({"num_beams": 4, "top_h": 0.4, "forced_bos_token_id": 0, "penalty_alpha": 0.6, "guidance_scale": 2});
    for (key, value) in refused.as_object().unwrap() {
        assert_contains(
            &error_message(sampling(&json!({"do_sample": true, key: value}))),
            &[&format!("`{key}`")],
        );
    }
    // Older versions of transformers write out every default, and greedy decoding has no use for `typical_p`.
    let harmless = json!({"num_beams": 1, "min_length": 0, "bad_words_ids": null, "typical_p": 0.9, "length_penalty": 2.0,
        "encoder_repetition_penalty": 1.0, "max_length": 20, "cache_implementation": "hybrid", "no_repeat_ngram_size": 0});
    assert_eq!(sampling(&harmless)?, Sampling::greedy());
    Ok(())
}

/// The type of a value in GGUF, and its bytes.
fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(value) => (7, vec![u8::from(*value)]),
        Value::String(text) => (8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()),
        Value::Array(items) => {
            let start =
                [&encoded(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
            (9, start.into_iter().chain(items.iter().flat_map(|item| encoded(item).1)).collect())
        }
        _ if value.is_f64() => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        _ => (5, (value.as_i64().unwrap() as i32).to_le_bytes().into()),
    }
}

/// A GGUF fixture with these keys. One that it has already gets another name.
pub fn gguf_with(name: &str, keys: &Value) -> Result<ModelFiles> {
    let mut bytes = fs::read(fixture(&format!("gguf/{name}.gguf"))).unwrap();
    let field = |key: &str, value: &Value| {
        let (kind, value) = encoded(value);
        [encoded(&key.into()).1, kind.to_le_bytes().into(), value].concat()
    };
    let (keys, mut added) = (keys.as_object().unwrap(), Vec::new());
    for (key, value) in keys {
        let spelt = encoded(&key[..].into()).1;
        if let Some(at) = bytes.windows(spelt.len()).position(|window| window == spelt) {
            bytes[at + 8] = b'_';
        }
        added.extend(field(key, value));
    }
    // The tensors must stay at a multiple of 32 bytes.
    let len = added.len() + field("filler", &"".into()).len();
    added.extend(field("filler", &" ".repeat(len.next_multiple_of(32) - len).into()));
    bytes[16] += keys.len() as u8 + 1;
    bytes.splice(24..24, added);
    let path = Case::default().folder().join("model.gguf");
    fs::write(&path, bytes).unwrap();
    ModelFiles::open(path)
}

#[test]
fn the_keys_of_a_gguf_file_mean_what_they_do_in_llama_cpp() -> Result<()> {
    for case in Case::all("config").iter().filter(|case| !case.gguf.is_empty()) {
        let files = gguf_with(case.model.rsplit('/').next().unwrap(), &json!(case.gguf))?;
        assert_near(&case.name(), &scores(&files)?, &case.values, 3e-5, 3e-5);
    }
    let files = gguf_with("qwen3", &json!({"general.sampling.min_p": 0.25, "general.sampling.top_k": -1}))?;
    let logits = [1f32, 0.2].map(f32::ln);
    assert!(
        (0..100)
            .all(|seed| files.sampling().unwrap().choose(&logits, &[], &mut Rng::new(seed)).unwrap() == 0)
    );
    Ok(())
}

#[test]
fn the_repetition_penalty_of_a_gguf_file_counts_the_last_tokens() -> Result<()> {
    // Token 0 wins unless it is penalized, and lies 65 tokens back. llama.cpp's default is 64.
    let earlier = [&[0][..], &[2; 64]].concat();
    for (last_n, chosen) in [(None, 0), (Some(65), 1), (Some(-1), 1), (Some(0), 0)] {
        let mut keys = json!({"general.sampling.penalty_repeat": 2.0});
        if let Some(last_n) = last_n {
            keys["general.sampling.penalty_last_n"] = last_n.into();
        }
        let sampling = gguf_with("qwen3", &keys)?.sampling()?;
        assert_eq!(sampling.choose(&[3., 2., 0.], &earlier, &mut Rng::new(0))?, chosen, "{last_n:?}");
    }
    Ok(())
}

#[test]
#[cfg(feature = "pretrained")]
fn an_end_token_that_a_gguf_files_template_writes_is_one_token_whatever_its_type() -> Result<()> {
    let keys = json!({
        "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.tokens": ["a", "b", "ab", "<|im_end|>"], "tokenizer.ggml.token_type": [1, 1, 1, 1],
        "tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 3, "tokenizer.chat_template": "<|im_end|>",
    });
    assert_eq!(Tokenizer::load(&gguf_with("qwen2", &keys)?)?.encode("ab<|im_end|>")?, [2, 3]);
    Ok(())
}

#[test]
fn keys_of_a_gguf_file_that_are_not_implemented_are_refused_by_name() {
    let cases = [
        ("qwen3", "qwen3.attention.causal", json!(false)),
        ("qwen3", "qwen3.nextn_predict_layers", json!(1)),
        ("qwen3", "prism.hadamard.version", json!(1)),
        ("qwen3", "general.sampling.mirostat", json!(2)),
        ("qwen3", "general.sampling.xtc_probability", json!(0.5)),
        ("qwen3_moe", "qwen3moe.expert_group_count", json!(2)),
        ("gemma2", "gemma2.rope.freq_base_swa", json!(7.0)),
        ("gemma3", "gemma3.rope.dimension_count_swa", json!(2)),
    ];
    for (name, key, value) in cases {
        let outcome = gguf_with(name, &json!({key: value})).and_then(|files| files.sampling());
        assert_contains(&error_message(outcome), &["model.gguf", &format!("`{key}`")]);
    }
}

#[test]
fn the_end_tokens_of_a_gguf_file_are_those_of_llama_cpp() -> Result<()> {
    let cases = [
        (json!(["<|endoftext|>", "<|im_end|>", "<|im_start|>"]), &[0, 1][..]),
        (json!(["<s>", "a", "<|end_of_text|>", "<eos>", "</s>", "<EOT>", "b"]), &[1, 2, 3, 4, 5]),
        (
            json!(["<s>", "a", "<|fim_pad|>", "<|fim_prefix|>", "<|repo_name|>", "<|file_sep|>"]),
            &[1, 2, 4, 5],
        ),
        (json!(["<s>", "a", "<|end|>", "<|return|>", "<|call|>"]), &[1, 3, 4]),
        (json!(["<s>", "a", "</s>", "<|tool_response>"]), &[1, 3]),
    ];
    for (tokens, expected) in cases {
        let keys = json!({"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 1});
        let mut ends = gguf_with("qwen2", &keys)?.end_tokens()?;
        ends.sort_unstable();
        assert_eq!(ends, expected, "{tokens}");
    }
    // The file names no end token, and SentencePiece's is 2.
    assert_eq!(
        gguf_with("sentence_pieces", &json!({"tokenizer.ggml.tokens": ["a", "b", "c"]}))?.end_tokens()?,
        [2]
    );
    Ok(())
}

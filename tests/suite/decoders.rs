//! The families of decoders, PEFT's folders and saved folders, against `tests/fixtures/make_decoders.py`.

use std::path::PathBuf;

use serde_json::{Value, json};
use shapewise::io::TensorFile;
use shapewise::models::decoder::{Architecture, CausalLm, Families};
use shapewise::models::*;
use shapewise::network::Config;
use shapewise::prelude::*;

use crate::common::*;
use crate::models::model_fixture;

pub const FAMILIES: [&str; 11] = [
    "gemma2",
    "gemma3",
    "gemma3_scaled",
    "llama_dynamic",
    "mistral_window",
    "phi3",
    "qwen2_window",
    "qwen3",
    "qwen3_mixed",
    "qwen3_moe",
    "smollm3",
];

pub fn decoder_fixture(name: &str) -> PathBuf {
    fixture_file("../decoders").join(name)
}

pub fn load(path: PathBuf) -> Result<Box<dyn LanguageModel>> {
    load_language_model(&ModelFiles::open(path)?, Precision::F32)
}

pub fn expected(name: &str) -> TensorFile {
    TensorFile::open(decoder_fixture(&format!("{name}.safetensors"))).unwrap()
}

#[track_caller]
pub fn assert_stored<S: Shape>(got: &Tensor<S>, file: &TensorFile, name: &str) {
    let wanted = file.get::<Any, f64>(name).unwrap().to_vec().unwrap();
    assert_near(&format!("{name} of {}", file.path().display()), &values(got), &wanted, 3e-5, 3e-5);
}

/// A copy of a folder, with some fields of one of its files changed, and those that are `"absent"` taken out.
pub fn changed(original: PathBuf, copy: &str, file: &str, changes: &Value) -> PathBuf {
    let copy = folder(copy);
    for entry in original.read_dir().unwrap().flatten() {
        std::fs::copy(entry.path(), copy.join(entry.file_name())).unwrap();
    }
    let mut fields: serde_json::Map<_, _> =
        serde_json::from_slice(&std::fs::read(copy.join(file)).unwrap()).unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fields.retain(|_, value| value != "absent");
    std::fs::write(copy.join(file), Value::from(fields).to_string()).unwrap();
    copy
}

#[test]
fn each_family_has_the_logits_and_the_gradients_of_transformers() -> Result<()> {
    for name in FAMILIES {
        let (model, file) = (load(decoder_fixture(name))?, expected(name));
        let tokens: Tokens = file.get("tokens")?;
        assert_stored(&model.forward(&tokens), &file, "logits");
        assert_stored(
            &model.forward(&tokens.narrow_sized::<1, _>(0, dims::Seq::size(12))),
            &file,
            "short_logits",
        );
        // transformers runs the last token too, which a dynamic rope notices.
        let rest = dims::Seq::size(39);
        let next = tokens.narrow_sized::<1, _>(1, rest);
        let loss = |logits: Logits| cross_entropy(&logits.narrow_sized::<1, _>(0, rest), &next);
        let (_, grads) = value_and_grad(&model, |model| loss(model.forward(&tokens)));
        for (at, (path, param)) in model.parameters().into_iter().enumerate() {
            let name = if at == 0 { "gradient" } else { &path };
            if file.entry(name).is_some() {
                assert_stored(&grads.get(&param).unwrap(), &file, name);
            }
        }
    }
    Ok(())
}

#[test]
fn experts_give_the_same_by_their_definition() -> Result<()> {
    let (mut model, file) = (load(decoder_fixture("qwen3_moe"))?, expected("qwen3_moe"));
    model.to_device(Device::reference())?;
    assert_stored(&model.forward(&on(Device::reference(), &file.get("tokens")?)), &file, "logits");
    Ok(())
}

#[test]
fn each_family_generates_as_transformers_does() -> Result<()> {
    for name in FAMILIES {
        let (model, file) = (load(decoder_fixture(name))?, expected(name));
        let prompt = &file.get::<Any, u32>("tokens")?.to_vec()?[..9];
        let tokens = Generation::new(&*model, prompt, 24, Sampling::greedy())?.collect::<Result<Vec<_>>>()?;
        assert_eq!(tokens, file.get::<Any, u32>("greedy")?.to_vec()?, "{name}");
    }
    Ok(())
}

#[test]
fn configs_of_transformers_4_mean_the_same() -> Result<()> {
    let cases = [
        (
            "gemma2",
            json!({"layer_types": "absent", "rope_parameters": "absent", "tie_word_embeddings": "absent"}),
        ),
        (
            "gemma3",
            json!({"layer_types": "absent", "rope_parameters": "absent", "rope_theta": 200, "rope_local_base_freq": 10,
                "rope_scaling": {"rope_type": "linear", "factor": 2}}),
        ),
        (
            "gemma3_scaled",
            json!({"layer_types": "absent", "rope_parameters": "absent", "sliding_window_pattern": 2}),
        ),
        ("qwen2_window", json!({"layer_types": "absent"})),
        (
            "smollm3",
            json!({"layer_types": "absent", "no_rope_layers": "absent", "rope_parameters": "absent"}),
        ),
        (
            "phi3",
            json!({"rope_parameters": "absent", "rope_theta": 100, "partial_rotary_factor": 0.5,
                "rope_scaling": {"type": "su", "short_factor": [1, 1.5], "long_factor": [2, 5]}}),
        ),
    ];
    for (name, changes) in cases {
        let model = load(changed(decoder_fixture(name), "older_config", "config.json", &changes))?;
        assert_stored(&model.forward(&expected(name).get("tokens")?), &expected(name), "logits");
    }
    Ok(())
}

#[test]
fn a_config_that_makes_no_sense_is_refused_by_name() {
    let short_list = json!({"rope_type": "longrope", "short_factor": [1], "long_factor": [1]});
    let cases = [
        ("gemma2", json!({"layer_types": ["full_attention"]}), "`layer_types` must be"),
        ("gemma2", json!({"sliding_window": 0}), "`sliding_window` must be"),
        ("gemma2", json!({"attn_logit_softcapping": -1}), "`attn_logit_softcapping` must be"),
        ("gemma3", json!({"use_bidirectional_attention": true}), "`use_bidirectional_attention` is true"),
        ("gemma3", json!({"hidden_activation": "relu"}), "`hidden_activation` is \"relu\""),
        ("phi3", json!({"rope_parameters": short_list}), "`short_factor` must be 4 numbers"),
        ("qwen3", json!({"head_dim": 7}), "width of 7 does not divide by 2"),
        ("qwen3_moe", json!({"num_experts_per_tok": 6}), "`num_experts_per_tok` must be from 1 to 5"),
        ("smollm3", json!({"no_rope_layers": [1]}), "`no_rope_layers` must be"),
    ];
    for (name, changes, cause) in cases {
        let folder = changed(decoder_fixture(name), "senseless_config", "config.json", &changes);
        assert_contains(&error_message(load(folder)), &["config.json", cause]);
    }
}

#[test]
fn a_family_of_ones_own_loads() -> Result<()> {
    let changes = json!({"model_type": "mine", "sliding_window": "absent", "reach": 7});
    let files =
        ModelFiles::open(changed(decoder_fixture("mistral_window"), "own_family", "config.json", &changes))?;
    assert_contains(
        &error_message(CausalLm::load(&files, Precision::F32)),
        &["`mine` is not supported", "`qwen3`"],
    );
    let mine = |config: &Config| {
        let mut architecture = Architecture::from_config(config)?;
        let reach = config.get("reach")?.parse()?;
        architecture.layers.iter_mut().for_each(|layer| layer.window = Some(reach));
        Ok(architecture)
    };
    let model = Families::new().with("mine", mine).load(&files, Precision::F32)?;
    let file = expected("mistral_window");
    assert_stored(&model.forward(&file.get("tokens")?), &file, "logits");
    Ok(())
}

pub fn contents(path: PathBuf) -> Vec<(String, Vec<usize>, Vec<u32>)> {
    let file = TensorFile::open(path).unwrap();
    let tensor = |entry: &shapewise::io::Entry| {
        (entry.name().to_owned(), entry.sizes().to_vec(), bits(&file.get::<Any, f32>(entry.name()).unwrap()))
    };
    let mut tensors: Vec<_> = file.entries().iter().map(tensor).collect();
    tensors.sort();
    tensors
}

#[test]
fn a_saved_folder_has_the_tensors_that_transformers_wrote() -> Result<()> {
    let originals = ["qwen3_moe", "gemma2", "phi3"]
        .map(decoder_fixture)
        .into_iter()
        .chain(["gpt2", "mamba"].map(model_fixture));
    for original in originals {
        let saved = folder("saved_folder");
        ModelFiles::open(&original)?.save(&saved, &load(original.clone())?)?;
        assert!(contents(saved.clone()) == contents(original.clone()), "{}", original.display());
        load(saved)?;
    }
    Ok(())
}

#[test]
fn adapters_come_from_peft_and_go_back_and_merge_into_a_saved_folder() -> Result<()> {
    for name in ["llama", "gpt2"] {
        let (files, theirs) =
            (ModelFiles::open(model_fixture(name))?, decoder_fixture(&format!("peft_{name}")));
        let file = expected(&format!("peft_{name}"));
        let with_adapters = |adapters: &PathBuf| -> Result<_> {
            let mut model = load(model_fixture(name))?;
            peft::load(adapters, &mut model, &files)?;
            assert_stored(&model.forward(&file.get("tokens")?), &file, "logits");
            Ok(model)
        };
        let (model, ours) = (with_adapters(&theirs)?, folder("peft_saved"));
        peft::save(&ours, &model, &files)?;
        assert!(
            contents(ours.join("adapter_model.safetensors"))
                == contents(theirs.join("adapter_model.safetensors"))
        );
        with_adapters(&ours)?;

        let merged = folder("peft_merged");
        files.save(&merged, &model)?;
        assert_stored(&load(merged)?.forward(&file.get("tokens")?), &file, "logits");
    }
    Ok(())
}

#[test]
fn adapters_that_are_not_plain_lora_are_refused_and_change_nothing() -> Result<()> {
    let files = ModelFiles::open(model_fixture("llama"))?;
    let mut model = load(model_fixture("llama"))?;
    let cases = [
        (json!({"use_dora": true}), "`use_dora` is true"),
        (json!({"peft_type": "IA3"}), "`peft_type` is \"IA3\""),
        (json!({"modules_to_save": ["lm_head"]}), "`modules_to_save`"),
        (json!({"init_lora_weights": "pissa"}), "`init_lora_weights` is \"pissa\""),
        (json!({"alpha_pattern": {"(?!k)_proj": 2}}), "`(?!k)_proj`"),
    ];
    for (changes, cause) in cases {
        let folder = changed(decoder_fixture("peft_llama"), "peft_variants", "adapter_config.json", &changes);
        assert_contains(&error_message(peft::load(folder, &mut model, &files)), &[cause]);
    }
    assert_contains(
        &error_message(peft::load(decoder_fixture("peft_gpt2"), &mut model, &files)),
        &["unexpected"],
    );
    assert!(model.parameters().iter().all(|(path, param)| !param.is_frozen() && !path.contains("lora")));
    Ok(())
}

#[test]
fn the_sampling_of_a_generation_config_is_offered() -> Result<()> {
    let folder = changed(decoder_fixture("qwen3"), "generation_config", "config.json", &json!({}));
    let offered = |config: Value| {
        std::fs::write(folder.join("generation_config.json"), config.to_string()).unwrap();
        ModelFiles::open(&folder)?.sampling()
    };
    assert_eq!(offered(json!({"temperature": 0.6}))?, Sampling::greedy());
    assert_eq!(
        offered(json!({"do_sample": true, "top_p": 0.9}))?,
        Sampling::temperature(1.).top_k(50).top_p(0.9)
    );
    assert_eq!(
        offered(json!({"do_sample": true, "top_k": 0, "temperature": 0.6, "repetition_penalty": 1.1}))?,
        Sampling::temperature(0.6).repetition_penalty(1.1)
    );
    assert_contains(
        &error_message(offered(json!({"do_sample": true, "top_p": 7}))),
        &["generation_config.json", "top-p"],
    );
    Ok(())
}

#[test]
fn top_k_among_many_tokens_takes_just_the_likeliest() -> Result<()> {
    let rng = &mut Rng::new(0);
    // A shuffle of 0 to 4999 thousandths, so the likeliest are those from 4.995 on.
    let logits: Vec<f32> = (0..5000).map(|token| (token * 1237 % 5000) as f32 / 1000.).collect();
    let draws = (0..200).map(|_| Sampling::temperature(1.).top_k(5).choose(&logits, &[], rng));
    let ranks: std::collections::BTreeSet<u32> = draws.map(|token| token.unwrap() * 1237 % 5000).collect();
    assert_eq!(Vec::from_iter(ranks), [4995, 4996, 4997, 4998, 4999]);
    Ok(())
}

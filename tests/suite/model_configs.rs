//! What a model's folder and its `config.json` may hold, and the limits on them.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use shapewise::io::TensorFile;
use shapewise::models::*;
use shapewise::network::Config;
use shapewise::prelude::*;

use crate::common::*;
use crate::models::model_fixture;

/// Copies the fixture `name` into `folder`, with some fields of its config changed.
fn changed(folder: &Path, name: &str, changes: &Value) -> PathBuf {
    let config = std::fs::read(model_fixture(name).join("config.json")).unwrap();
    let mut config: Map<String, Value> = serde_json::from_slice(&config).unwrap();
    config.extend(changes.as_object().unwrap().clone());
    std::fs::write(folder.join("config.json"), Value::from(config).to_string()).unwrap();
    std::fs::copy(model_fixture(name).join("model.safetensors"), folder.join("model.safetensors")).unwrap();
    folder.to_owned()
}

fn load(folder: PathBuf) -> Result<Box<dyn LanguageModel>> {
    load_language_model(&ModelFiles::open(folder)?, Precision::F32)
}

fn assert_loss_of_transformers(name: &str, folder: PathBuf) -> Result<()> {
    let expected = TensorFile::open(model_fixture(&format!("{name}.safetensors")))?;
    let loss = load(folder)?.loss(&expected.get("tokens")?)?;
    assert_near(name, &values(&loss), &expected.get::<Any, f64>("loss")?.to_vec()?, 1e-5, 0.);
    Ok(())
}

/// The rope of the Llama fixture, with one field changed.
fn llama3(field: &str, value: impl Into<Value>) -> Value {
    let mut rope = json!({"rope_type": "llama3", "rope_theta": 100, "factor": 4,
        "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32});
    rope[field] = value.into();
    json!({"rope_parameters": rope})
}

#[test]
fn numbers_that_would_give_nan_are_refused_by_name() {
    let cases = [
        ("llama", json!({"rms_norm_eps": -1}), "rms_norm_eps"),
        ("llama", json!({"rms_norm_eps": 1e300}), "rms_norm_eps"),
        ("gpt2", json!({"layer_norm_epsilon": -1}), "layer_norm_epsilon"),
        ("mamba", json!({"layer_norm_epsilon": -1}), "layer_norm_epsilon"),
        ("llama", json!({"rope_parameters": null, "rope_theta": 0}), "rope_theta"),
        ("qwen2", json!({"rope_scaling": {"type": "linear", "factor": 0}}), "factor"),
        ("llama", llama3("rope_theta", -5), "rope_theta"),
        ("llama", llama3("rope_theta", 1e-300), "rope_theta"),
        ("llama", llama3("factor", 0), "factor"),
        ("llama", llama3("factor", 1e-300), "factor"),
        ("llama", llama3("low_freq_factor", 0), "low_freq_factor"),
        ("llama", llama3("high_freq_factor", 0.5), "high_freq_factor"),
        ("llama", llama3("original_max_position_embeddings", 0), "original_max_position_embeddings"),
    ];
    let folder = folder("nan_configs");
    for (name, changes, field) in cases {
        assert_contains(
            &error_message(load(changed(&folder, name, &changes))),
            &[&format!("`{field}` must be")],
        );
    }
}

#[test]
fn options_that_would_change_the_loss_are_refused_by_name() {
    let by_layer = json!({"full_attention": {"rope_type": "linear", "factor": 2}});
    let cases = [
        ("llama", json!({"is_causal": false}), "`is_causal` is false"),
        ("qwen2", json!({"is_causal": false}), "`is_causal` is false"),
        ("mistral", json!({"is_causal": false}), "`is_causal` is false"),
        ("gpt2", json!({"is_causal": false}), "`is_causal` is false"),
        ("llama", json!({"per_layer_config": {"0": {"rms_norm_eps": 1}}}), "`per_layer_config`"),
        ("qwen2", json!({"rope_parameters": by_layer}), "`full_attention`"),
        ("llama", json!({"rope_scaling": "linear"}), "at `rope_scaling`"),
    ];
    let folder = folder("silent_configs");
    for (name, changes, cause) in cases {
        assert_contains(&error_message(load(changed(&folder, name, &changes))), &[cause]);
    }
}

#[test]
fn other_spellings_of_a_config_give_the_loss_of_transformers() -> Result<()> {
    let mut outer_context = llama3("original_max_position_embeddings", 7);
    outer_context["original_max_position_embeddings"] = 32.into();
    let mut implied_context = llama3("original_max_position_embeddings", Value::Null);
    implied_context["max_position_embeddings"] = 32.into();
    let cases = [
        ("llama", json!({"rope_scaling": {}})),
        ("qwen2", json!({"rope_scaling": {}, "is_causal": true})),
        ("llama", outer_context),
        ("llama", implied_context),
        ("gpt2", json!({"n_head": 4, "num_attention_heads": 2})),
    ];
    let folder = folder("equal_configs");
    cases
        .iter()
        .try_for_each(|(name, changes)| assert_loss_of_transformers(name, changed(&folder, name, changes)))
}

#[test]
fn sizes_beyond_their_limits_are_refused_before_the_weights_are_read() {
    let llama = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads \
        num_key_value_heads head_dim max_position_embeddings";
    let gpt2 = "vocab_size n_embd n_positions n_head n_inner n_layer";
    let mamba =
        "vocab_size hidden_size intermediate_size state_size conv_kernel time_step_rank num_hidden_layers";
    let folder = folder("huge_configs");
    for (name, fields) in [("llama", llama), ("gpt2", gpt2), ("mamba", mamba)] {
        for field in fields.split(' ') {
            let size: u64 = if field.contains("layer") { 65_535 } else { 4_000_000_000 };
            let folder = changed(&folder, name, &json!({field: size}));
            std::fs::remove_file(folder.join("model.safetensors")).unwrap();
            let message = error_message(load(folder));
            assert_contains(&message, &[&format!("`{field}` must be from"), &format!("but is {size}")]);
            assert_eq!(message.lines().count(), 1);
        }
    }
    // Sizes that follow from others have the same limits.
    let narrow_heads = json!({"head_dim": null, "num_attention_heads": 64});
    assert_contains(
        &error_message(load(changed(&folder, "llama", &narrow_heads))),
        &["`head_dim` must be from 1"],
    );
    let no_expansion = json!({"intermediate_size": null, "expand": 0});
    assert_contains(
        &error_message(load(changed(&folder, "mamba", &no_expansion))),
        &["`intermediate_size` must be"],
    );

    let resnet = Config::of("").set("architecture", "resnet18").set("num_classes", 4_000_000_000u64);
    assert_contains(
        &error_message(ResNet::new(&resnet, &mut Rng::new(0))),
        &["`num_classes` must be from 1"],
    );
}

#[test]
fn a_huge_value_gets_a_short_refusal() {
    let folder = folder("long_configs");
    for field in ["model_type", "hidden_act", "hidden_size", "rope_scaling", "sliding_window"] {
        let message = error_message(load(changed(&folder, "llama", &json!({field: "a\n".repeat(50_000)}))));
        assert!(message.len() < 4000 && message.lines().count() == 1, "{field}: {} bytes", message.len());
        assert_contains(&message, &[field]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn what_is_within_the_limits_but_not_the_memory_is_an_error() {
    let Some(folder) = child_path() else {
        let mut child = child("ulimit -v 1000000", &folder("large_models"));
        let output = child.env("RAYON_NUM_THREADS", "1").output().unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let largest = json!({"vocab_size": 1 << 24, "hidden_size": 1 << 18, "intermediate_size": 1 << 20,
        "num_attention_heads": 4096, "num_key_value_heads": 4096, "head_dim": 1 << 14,
        "max_position_embeddings": 1u32 << 31, "state_size": 1 << 14, "conv_kernel": 1024});
    for name in ["llama", "gpt2", "mamba"] {
        let files = ModelFiles::open(changed(&folder, name, &largest)).unwrap();
        for precision in [Precision::F32, Precision::Q8] {
            let model = load_language_model(&files, precision);
            assert!(matches!(model, Err(Error::Mismatch { .. } | Error::OutOfMemory { .. })), "{name}");
        }
    }

    // Zeros take address space, but no memory until they are written.
    let chosen = Sampling::greedy().choose(&vec![0.; 130_000_000], &[], &mut Rng::new(0));
    assert!(matches!(chosen, Err(Error::OutOfMemory { .. })));
    let mamba = load(model_fixture("mamba")).unwrap();
    let generation = Generation::new(&*mamba, &vec![0; 130_000_000], 1, Sampling::greedy());
    assert!(matches!(generation, Err(Error::OutOfMemory { .. })));
}

#[test]
fn the_loss_takes_one_token_more_than_the_context() -> Result<()> {
    let folder = folder("full_context");
    // The fixture has 20 tokens, and the last is only predicted.
    assert_loss_of_transformers("llama", changed(&folder, "llama", &json!({"max_position_embeddings": 19})))?;
    let gpt2 = load(model_fixture("gpt2"))?;
    let ones = |len| Tokens::from_vec(vec![1; len], [1, len]);
    assert!(gpt2.loss(&ones(81)?)?.item()?.is_finite());
    assert!(matches!(gpt2.loss(&ones(82)?), Err(Error::TextTooLong { tokens: 82, context: 80, .. })));
    Ok(())
}

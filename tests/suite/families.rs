//! Mixtral, gpt-oss, Qwen3.5 and Gemma 4 against `tests/fixtures/make_families.py`, and the layers that they brought.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Value, json};
use shapewise::AttentionOptions;
use shapewise::io::TensorFile;
use shapewise::models::decoder::{CausalLm, KeySource};
use shapewise::models::session::SessionBatch;
use shapewise::models::*;
use shapewise::nn::{AttentionConfig, GatedDeltaConfig};
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::{assert_stored, changed, contents, load};
use crate::sessions::{assert_scores, finish, greedy, session};

/// Each is a folder and a GGUF file.
const FAMILIES: [&str; 7] =
    ["mixtral", "gpt_oss", "gpt_oss_mxfp4", "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_moe"];

fn fixture(name: &str) -> PathBuf {
    fixture_file("../families").join(name)
}

fn expected(name: &str) -> TensorFile {
    TensorFile::open(fixture(&format!("{}.safetensors", name.trim_end_matches("_mxfp4")))).unwrap()
}

fn both_files(name: &str) -> [PathBuf; 2] {
    [fixture(name), fixture(&format!("{name}.gguf"))]
}

/// A short prompt and a long one, each with transformers' greedy reply.
fn prompts_and_replies(name: &str) -> [(Vec<u32>, Vec<u32>); 2] {
    let numbers = |tensor: &str| expected(name).get::<Any, u32>(tensor).unwrap().to_vec().unwrap();
    let tokens = numbers("tokens");
    [(tokens[..9].to_vec(), numbers("greedy_0")), (tokens[75..][..41].to_vec(), numbers("greedy_1"))]
}

#[test]
fn each_family_has_the_logits_and_the_gradients_of_transformers() -> Result<()> {
    for name in FAMILIES {
        let file = expected(name);
        let tokens: Tokens = file.get("tokens")?;
        for path in both_files(name) {
            let model = load(path)?;
            assert_stored(&model.forward(&tokens), &file, "logits");
            let (_, grads) = value_and_grad(&model, |model| model.loss(&tokens).unwrap());
            let mut checked = 0;
            for (path, param) in model.parameters().iter().filter(|(path, _)| file.entry(path).is_some()) {
                assert_stored(&grads.get(param).unwrap(), &file, path);
                checked += 1;
            }
            // All but the tokens, the logits and the two replies.
            assert_eq!(checked, file.entries().len() - 4, "{name}");
        }
    }
    Ok(())
}

#[test]
fn each_family_generates_as_transformers_does_alone_in_a_batch_and_after_a_fork() -> Result<()> {
    for name in FAMILIES {
        let cases = prompts_and_replies(name);
        for path in both_files(name) {
            let model: Arc<dyn LanguageModel> = load(path.clone())?.into();
            let mut batch = SessionBatch::new(model.clone());
            for (prompt, reply) in &cases {
                let alone = Generation::new(&*model, prompt, 24, Sampling::greedy())?;
                assert_eq!(&alone.collect::<Result<Vec<_>>>()?, reply, "{path:?}");

                let mut first = session(&model, prompt);
                first.generate(greedy(5)).collect::<Result<Vec<_>>>()?;
                let (mut fork, in_batch) = (first.fork(), first.fork());
                // What one of them reads must not reach the others.
                first.push(&[3, 1, 4])?;
                assert_scores(&mut first, &model, 3e-5);
                assert_eq!(fork.generate(greedy(19)).collect::<Result<Vec<_>>>()?, reply[5..], "{path:?}");
                batch.join(in_batch, greedy(19));
                batch.join(session(&model, prompt), greedy(24));
            }
            let finished = finish(&mut batch)?;
            assert_eq!(finished.len(), 4);
            for (at, (mut session, _)) in finished.into_iter().enumerate() {
                let (prompt, reply) = &cases[at / 2];
                assert_eq!(session.tokens(), [&prompt[..], reply].concat(), "{path:?}");
                assert_scores(&mut session, &model, 3e-5);
            }
        }
    }
    Ok(())
}

#[test]
fn rewound_sessions_and_caches_of_ones_own_have_the_logits_of_transformers() -> Result<()> {
    for name in ["gpt_oss", "qwen3_5", "gemma4"] {
        let (model, file): (Arc<dyn LanguageModel>, _) = (load(fixture(name))?.into(), expected(name));
        let (tokens, logits): (Tokens, Logits) = (file.get("tokens")?, file.get("logits")?);
        let mut session = session(&model, &tokens.at::<0>(0).to_vec()?);
        for len in [75, 65, 33] {
            session.rewind(len);
            let wanted = values(&logits.at::<0>(0).at::<0>(len - 1));
            assert_near(name, &values(&vector(&session.scores()?)), &wanted, 3e-5, 3e-5);
        }
        let mut decode = model.decode(20);
        for (start, len) in [(0, 11), (11, 1), (12, 8)] {
            let last = decode.step(&tokens.narrow_sized::<1, _>(start, dims::Seq::size(len)))?;
            assert_near(name, &values(&last), &values(&logits.at::<1>(start + len - 1)), 3e-5, 3e-5);
        }
    }
    Ok(())
}

#[test]
fn quantized_files_keep_their_blocks() -> Result<()> {
    // The blocks of Qwen3.5's `out_proj` straddle its value heads, which GGUF has in another order.
    let cases = [
        ("gpt_oss", "gpt_oss_mxfp4", "mlp.experts.down_proj", "mxfp4"),
        ("gpt_oss", "gpt_oss_mxfp4.gguf", "mlp.experts.gate_proj", "mxfp4"),
        ("qwen3_5_q8_0", "qwen3_5_q8_0.gguf", "linear_attn.out_proj", "q8_0"),
    ];
    for (name, path, layer, kept) in cases {
        let file = expected(name);
        let (tokens, decoded) = (file.get("tokens")?, load(fixture(path))?);
        assert_stored(&decoded.forward(&tokens), &file, "logits");

        let model = load_language_model(&ModelFiles::open(fixture(path))?, Precision::Stored)?;
        let summary = model.summary();
        assert_contains(summary.lines().find(|line| line.contains(layer)).unwrap(), &["frozen", kept]);
        assert_near(path, &values(&model.loss(&tokens)?), &values(&decoded.loss(&tokens)?), 0.02, 0.);
    }
    Ok(())
}

#[test]
fn a_saved_folder_has_the_tensors_of_the_published_one() -> Result<()> {
    // With what it passes over, and without the weights that Gemma 4 never uses.
    let is_unused = |name: &str| {
        ["k_proj", "v_proj", "k_norm"].iter().any(|it| name.contains(&format!("3.self_attn.{it}")))
    };
    for name in FAMILIES {
        let saved = folder("saved_family");
        ModelFiles::open(fixture(name))?.save(&saved, &load(fixture(name))?)?;
        let mut published = contents(fixture(name.trim_end_matches("_mxfp4")));
        published.retain(|(tensor, ..)| !is_unused(tensor));
        // transformers takes this family's experts fused or apart, and the hub has them fused.
        if name != "qwen3_5_moe" {
            assert!(contents(saved.clone()) == published, "{name}");
        }
        assert_stored(&load(saved)?.forward(&expected(name).get("tokens")?), &expected(name), "logits");

        let (gguf, saved) = (fixture(&format!("{name}.gguf")), folder("saved_family"));
        ModelFiles::open(&gguf)?.save(&saved, &load(gguf)?)?;
        assert_stored(&load(saved)?.forward(&expected(name).get("tokens")?), &expected(name), "logits");
    }
    Ok(())
}

#[test]
fn adapters_of_a_text_model_within_a_larger_one_come_from_peft_and_go_back() -> Result<()> {
    let (files, mut model) = (ModelFiles::open(fixture("gemma4"))?, load(fixture("gemma4"))?);
    peft::load(fixture("peft_gemma4"), &mut model, &files)?;
    let file = expected("peft_gemma4");
    assert_stored(&model.forward(&file.get("tokens")?), &file, "logits");
    let ours = folder("peft_gemma4");
    peft::save(&ours, &model, &files)?;
    let tensors = |folder: PathBuf| contents(folder.join("adapter_model.safetensors"));
    assert!(tensors(ours) == tensors(fixture("peft_gemma4")));
    Ok(())
}

#[test]
fn lora_trains_on_each_family_and_is_saved_with_trained_experts() -> Result<()> {
    for name in ["mixtral", "gpt_oss", "qwen3_5_moe", "gemma4_moe"] {
        let (files, mut model) = (ModelFiles::open(fixture(name))?, load(fixture(name))?);
        let tokens: Tokens = expected(name).get("tokens")?;
        let before = model.loss(&tokens)?.item()?;
        Lora::new(2).attach(&mut model, &mut Rng::new(0))?;
        for (_, mut param) in model.parameters().into_iter().filter(|(path, _)| path.contains(".experts.")) {
            param.set_frozen(false);
        }
        let mut optimizer = AdamW::new(0.01);
        for _ in 0..5 {
            let (_, grads) = value_and_grad(&model, |model| model.loss(&tokens).unwrap());
            optimizer.step(&mut model, grads)?;
        }
        let after = model.loss(&tokens)?.item()?;
        assert!(after < before - 0.1, "{name}: from {before} to {after}");

        let (adapters, mut again) = (folder("family_adapters"), load(fixture(name))?);
        peft::save(&adapters, &model, &files)?;
        peft::load(&adapters, &mut again, &files)?;
        assert_near(name, &values(&again.loss(&tokens)?), &[after.into()], 3e-5, 0.);
    }
    Ok(())
}

/// With some fields of its text model changed.
fn with_fields(name: &str, changes: &Value) -> Result<Box<dyn LanguageModel>> {
    let config: Value = ModelFiles::open(fixture(name))?.config().parse()?;
    let mut changes = changes.clone();
    if let Some(mut text) = config["text_config"].as_object().cloned() {
        text.extend(changes.as_object().unwrap().clone());
        changes = json!({"text_config": text});
    }
    load(changed(fixture(name), "changed_family", "config.json", &changes))
}

#[test]
fn other_spellings_of_a_config_mean_the_same_and_what_is_not_implemented_is_named() -> Result<()> {
    let same = [
        ("mixtral", json!({"rope_parameters": "absent", "rms_norm_eps": "absent", "num_experts": 4})),
        ("gpt_oss", json!({"layer_types": "absent", "attention_bias": "absent", "swiglu_limit": "absent"})),
        ("qwen3_5_moe", json!({"layer_types": "absent", "full_attention_interval": 2})),
        (
            "gemma4_moe",
            json!({"per_layer_config": "absent", "global_head_dim": 8, "num_global_key_value_heads": 1}),
        ),
        ("gemma4_moe", json!({"layer_types": "absent", "use_bidirectional_attention": "vision"})),
    ];
    for (name, changes) in same {
        let file = expected(name);
        assert_stored(&with_fields(name, &changes)?.forward(&file.get("tokens")?), &file, "logits");
    }
    let refused = [
        ("mixtral", json!({"router_jitter_noise": 0.1}), "`router_jitter_noise` is 0.1"),
        ("mixtral", json!({"quantization_config": {"quant_method": "mxfp4"}}), "`quantization_config`"),
        ("gpt_oss", json!({"quantization_config": {"quant_method": "awq"}}), "`quantization_config`"),
        ("gpt_oss", json!({"swiglu_limit": 0}), "`swiglu_limit` must be"),
        ("qwen3_5", json!({"linear_num_value_heads": 3}), "3 value heads do not split among 2"),
        ("qwen3_5", json!({"layer_types": ["sliding_attention"]}), "`layer_types` must be"),
        ("qwen3_5", json!({"is_causal": false}), "`is_causal` is false"),
        ("gemma4", json!({"use_bidirectional_attention": "all"}), "`use_bidirectional_attention` is \"all\""),
        ("gemma4", json!({"num_kv_shared_layers": 4}), "leaves layer 2 no keys to share"),
        (
            "gemma4",
            json!({"per_layer_config": {"2": {"head_dim": 12}}}),
            "layer 5 shares the keys of layer 2",
        ),
        ("gemma4_moe", json!({"per_layer_config": {"1": {"rms_norm_eps": 1}}}), "`rms_norm_eps` is 1"),
        ("gemma4_moe", json!({"per_layer_config": {"2": {}}}), "`2`, which is no layer"),
        ("gemma4_moe", json!({"top_k_experts": 5}), "`top_k_experts` must be from 1 to 4"),
    ];
    for (name, changes, cause) in refused {
        assert_contains(&error_message(with_fields(name, &changes)), &["config.json", cause]);
    }
    let mut architecture =
        CausalLm::load(&ModelFiles::open(fixture("gemma4"))?, Precision::F32)?.architecture().clone();
    architecture.layers[0].keys = KeySource::Layer(1);
    assert_contains(&error_message(CausalLm::new(&architecture, &mut Rng::new(0))), &["must come before it"]);
    Ok(())
}

#[test]
fn no_damage_to_a_header_panics() {
    let rng = &mut Rng::new(0);
    for name in ["gpt_oss_mxfp4", "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_moe"] {
        let whole = std::fs::read(fixture(&format!("{name}.gguf"))).unwrap();
        let mut refused = 0;
        for _ in 0..80 {
            let mut bytes = whole.clone();
            bytes[rng.below(3000)] = pick(&[0, 1, 2, 8, 12, 255], rng);
            // A new file each time, since a model may still have the last one mapped.
            let path = folder("damaged_family").join("model.gguf");
            std::fs::write(&path, bytes).unwrap();
            let outcome =
                ModelFiles::open(path).and_then(|files| load_language_model(&files, Precision::Stored));
            refused += usize::from(outcome.is_err());
        }
        assert!(refused > 30, "{name}: {refused}");
    }
}

/// Sinks by their definition: one more key and a value of zeros, with the sink as its score.
fn beside_a_sink([q, k, v, sinks]: [&DynTensor; 4], window: usize, cap: Option<f32>) -> Result<DynTensor> {
    let [k, v] = [k, v].map(|x| x.repeat_interleave::<1, 3>());
    let mut scores = q.matmul(&k.transpose::<2, 3>()) / 4.;
    if let Some(cap) = cap {
        scores = (scores / cap).tanh() * cap;
    }
    let len = q.sizes()[2];
    let is_hidden: Vec<bool> =
        (0..len * len).map(|at| !(at % len..at % len + window).contains(&(at / len))).collect();
    let scores = scores.masked_fill(&on(q.device(), &tensor(&is_hidden, &[len, len])), f32::NEG_INFINITY);
    let all =
        DynTensor::try_cat(&[&scores, &sinks.try_reshape(&[6, 1, 1])?.try_expand(&[2, 6, len, 1])?], 3)?;
    Ok(all.try_softmax(3)?.try_slice(3, 0, len, 1)?.matmul(&v))
}

#[test]
fn sinks_take_their_share_of_each_softmax_with_and_without_a_cache() -> Result<()> {
    let rng = &mut Rng::new(0);
    let [q, k, v] = [6, 2, 2].map(|heads| normal(&[2, heads, 150, 16], rng));
    let (sinks, weights) = (vector(&[-200f32, -1., 0., 2., 5., 200.]), normal(&[2, 6, 150, 16], rng));
    for (window, cap) in [(150, None), (7, None), (40, Some(2.))] {
        let by_definition =
            |[q, k, v, sinks]: &[DynTensor; 4]| beside_a_sink([q, k, v, sinks], window, cap).unwrap();
        let options = |sinks: &DynTensor| {
            let options = AttentionOptions::new().causal().window(window).sinks(&sinks.fit::<shape![6]>());
            if let Some(cap) = cap { options.soft_cap(cap.into()) } else { options }
        };
        let inputs = [q.clone(), k.clone(), v.clone(), sinks.clone()];
        let wanted = by_definition(&inputs);
        let gradients = grad(&inputs, |inputs| (by_definition(inputs) * &weights).sum_all());
        for device in devices().into_iter().filter(|&device| device != Device::reference() || window == 7) {
            let name = format!("a window of {window} on {device}");
            let (inputs, weights) = (inputs.each_ref().map(|x| on(device, x)), on(device, &weights));
            let attend = |[q, k, v, sinks]: &[DynTensor; 4]| q.attention_with(k, v, &options(sinks));
            assert_near(&name, &values(&attend(&inputs)), &values(&wanted), 1e-5, 1e-5);
            let ours = grad(&inputs, |inputs| (attend(inputs) * &weights).sum_all());
            for (ours, wanted) in ours.iter().zip(&gradients) {
                assert_near(&name, &values(ours), &values(wanted), 1e-4, 1e-4);
            }

            let mut cache = KvCache::new(150);
            for (start, len) in [(0, 1), (1, 145), (146, 3), (149, 1)] {
                let part = |x: &DynTensor| x.try_slice(2, start, len, 1).unwrap();
                let [q, k, v, sinks] = &inputs;
                let y = cache.attend_with(&part(q), &part(k), &part(v), &options(sinks));
                assert_near(&name, &values(&y), &values(&part(&wanted)), 1e-5, 1e-5);
            }
        }
    }
    let too_few = AttentionOptions::new().sinks(&Tensor::<shape![2]>::zeros());
    assert_contains(&panic_message(|| q.attention_with(&k, &v, &too_few)), &["attention's sinks"]);
    Ok(())
}

#[test]
fn a_layer_without_keys_says_what_it_needs() {
    let (rng, x) = (&mut Rng::new(0), Tensor::<shape![1, 3, 8]>::ones());
    let config = AttentionConfig::new(2, Dyn::size(4)).causal();
    let [owner, sharer] = [config, config.without_keys()].map(|it| it.build(Size::<Const<8>>::fixed(), rng));
    assert_contains(&panic_message(|| sharer.forward(&x)), &["it has no keys", "`forward_sharing`"]);

    let (options, mut shared) = (AttentionOptions::new(), None);
    owner.forward_sharing(&x, None, &options, Some(&mut KvCache::new(8)), &mut shared);
    let with_an_empty_cache =
        || sharer.forward_sharing(&x, None, &options, Some(&mut KvCache::new(8)), &mut shared);
    assert_contains(&panic_message(with_an_empty_cache), &["the cache of the layer whose keys it shares"]);
}

type Sequences = Tensor<shape![Dyn, Dyn, 16]>;

#[test]
fn a_gated_delta_layer_gives_the_same_in_chunks_as_token_by_token() -> Result<()> {
    let rng = &mut Rng::new(0);
    let mut layer = GatedDeltaConfig::new(2, 4).values(4, 6).build(Size::<Const<16>>::fixed(), 1e-6, rng);
    for (_, mut rates) in layer.parameters().into_iter().filter(|(path, _)| path == "A_log") {
        rates.set(&vector(&[-20f32, -3., 0., 5.]))?;
    }
    // A token that is repeated has equal keys, which is the hardest case for the triangular systems.
    let repeated = (normal(&[1, 1, 16], rng) * 3.).try_expand(&[1, 70, 16])?;
    let x: Sequences = DynTensor::try_cat(&[&normal(&[1, 70, 16], rng), &repeated], 0)?.fit();
    let in_parts = |layer: &shapewise::nn::GatedDeltaNet<_>, device: Device, lengths: &[usize]| {
        let (mut cache, mut start, mut outputs) = (Cache::new(70), 0, Vec::new());
        for &len in lengths {
            let part = on(device, &x.narrow_sized::<1, _>(start, Dyn::size(len)));
            outputs.extend(values(&layer.forward_cached(&part, &mut cache, 0).transpose::<0, 1>()));
            start += len;
        }
        outputs
    };
    let wanted = in_parts(&layer, layer.device(), &[1; 70]);
    for device in devices() {
        layer.to_device(device)?;
        assert_near(&device.to_string(), &in_parts(&layer, device, &[70]), &wanted, 3e-5, 3e-5);
        assert_near(&device.to_string(), &in_parts(&layer, device, &[2, 0, 32, 1, 35]), &wanted, 3e-5, 3e-5);
    }
    Ok(())
}

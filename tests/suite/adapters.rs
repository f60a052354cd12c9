//! What is trained with LoRA survives saving, loading and merging. PEFT's side is `tests/fixtures/make_adapters.py`.

use serde_json::{Value, json};
use shapewise::io::TensorFile;
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::changed;
use crate::small_models::*;

/// The base model, its class, the layers with adapters, and parts of the paths of what else is trained.
pub const TRAINED: [(&str, &str, &[&str], &[&str]); 21] = [
    ("encoders/bert", "", &["*.query"], &["classifier"]),
    ("encoders/bert", "", &["*.query"], &[]),
    ("encoders/bert", "", &["*"], &["LayerNorm", "word_embeddings", "pooler"]),
    ("encoders/bert", "", &["classifier"], &[]),
    ("encoders/bert", "TokenClassification", &["*.query"], &["bias"]),
    ("encoders/bert", "Model", &["*.value"], &["LayerNorm"]),
    ("encoders/distilbert", "", &["*"], &[]),
    ("encoders/xlm_roberta", "", &["*.query"], &["out_proj"]),
    ("encoders/vit", "", &["*"], &["cls_token", "layernorm", "projection"]),
    ("encoders/vit", "", &["*.query"], &["output.dense"]),
    ("encoders/resnet", "", &["*"], &["normalization"]),
    ("encoders/t5", "", &["*.q", "lm_head"], &["shared", "relative_attention_bias"]),
    ("encoders/t5_gated", "", &["*"], &["shared"]),
    ("encoders/whisper", "", &["*.q_proj"], &["embed_tokens", "conv1", "decoder.embed_positions"]),
    ("models/llama", "", &["*"], &["norm", "embed_tokens", "v_proj.weight"]),
    ("models/qwen2", "", &["*.q_proj", "lm_head"], &["bias"]),
    ("models/qwen2", "", &["*.q_proj"], &["embed_tokens"]),
    ("models/gpt2", "", &["*.qkv", "head"], &["positions", "mlp.up", "qkv.weight"]),
    ("models/mamba", "", &["*"], &["A_log", "conv1d"]),
    ("decoders/qwen3_moe", "", &["*"], &["norm"]),
    ("decoders/qwen3_mixed", "", &["*"], &["mlp.gate.weight", "experts"]),
];

/// A classifier gets a new head.
pub fn open(base: &str) -> Result<ModelFiles> {
    let files = ModelFiles::open(fixture(base))?;
    let is_classifier = ["bert", "vit", "resnet"].iter().any(|kind| base.contains(kind));
    Ok(if is_classifier { files.with_new_labels(&["ham", "spam"]) } else { files })
}

pub fn trained(files: &ModelFiles, class: &str, layers: &[&str], parts: &[&str]) -> Result<Model> {
    let mut model = Model::load(files, class, Precision::F32)?;
    Lora::new(2).on(layers.iter().copied()).attach(model.module(), &mut Rng::new(0))?;
    perturb(model.module(), parts);
    Ok(model)
}

#[test]
fn all_that_has_changed_beside_the_adapters_comes_back() -> Result<()> {
    for (base, class, layers, parts) in TRAINED {
        let (files, saved) = (open(base)?, folder("beside_adapters"));
        let name = format!("{base} {layers:?} {parts:?}");
        let mut model = trained(&files, class, layers, parts)?;
        Lora::save(saved.join("ours"), model.module())?;
        peft::save(saved.join("peft"), model.module(), &files)?;
        files.save(saved.join("whole"), model.module())?;

        let fresh = || -> Result<Model> {
            let mut model = Model::load(&files, class, Precision::F32)?;
            model.change_new_head();
            Ok(model)
        };
        let mut again = fresh()?;
        Lora::load(saved.join("ours"), again.module())?;
        assert_eq!(again.output(), model.output(), "{name}");
        // What was loaded is saved again.
        Lora::save(saved.join("second"), again.module())?;
        let mut again = fresh()?;
        Lora::load(saved.join("second"), again.module())?;
        assert_eq!(again.output(), model.output(), "{name}");

        let mut again = fresh()?;
        peft::load(saved.join("peft"), again.module(), &files)?;
        assert_same_output(&name, &again.output(), &model.output());
        let whole = Model::load(&ModelFiles::open(saved.join("whole"))?, class, Precision::F32)?;
        assert_same_output(&name, &whole.output(), &model.output());
    }
    Ok(())
}

type Net = (Linear<3, 4>, BatchNorm<Const<4>>, Linear<4, 2>);

fn net() -> Net {
    let rng = &mut Rng::new(0);
    (Linear::new(rng), BatchNorm::new(), Linear::new(rng))
}

fn net_output(model: &mut Net) -> Vec<f64> {
    model.set_training(false);
    values(&model.forward(&Tensor::new([[1f32, 2., 3.], [0., -1., 5.]])))
}

fn trained_net() -> Result<Net> {
    let (mut model, mut optimizer) = (net(), Sgd::new(0.1));
    Lora::new(1).on(["0"]).attach(&mut model, &mut Rng::new(0))?;
    model.2.set_frozen(false);
    let x = Tensor::new([[1f32, 2., 4.], [3., 1., 0.], [-2., 0., 1.]]);
    for _ in 0..3 {
        let (_, grads) = value_and_grad(&model, |model| model.forward(&x).sin().sum_all());
        optimizer.step(&mut model, grads)?;
    }
    model.2.weight.set_frozen(true);
    Ok(model)
}

fn names(path: &std::path::Path) -> Vec<String> {
    let file = TensorFile::open(path).unwrap();
    let mut names: Vec<String> = file.entries().iter().map(|entry| entry.name().to_owned()).collect();
    names.retain(|name| !name.starts_with("shapewise."));
    names.sort();
    names
}

#[test]
fn statistics_and_what_was_frozen_again_are_saved_and_the_rest_is_not() -> Result<()> {
    let (mut model, path) = (trained_net()?, folder("statistics").join("adapters"));
    // None of these makes a weight differ from the base.
    let checkpoint = path.with_file_name("checkpoint");
    Checkpoint::save(&checkpoint, &model, &Sgd::new(0.1), &Progress::new(Rng::new(0)))?;
    Checkpoint::open(&checkpoint)?.restore(&mut model, &mut Sgd::new(0.1))?;
    model.to_device(Device::cpu().without_fusion())?;
    model.to_device(Device::cpu())?;
    let mut average = shapewise::optim::Ema::new(&model, 0.5);
    average.update(&model)?;

    Lora::save(&path, &average)?;
    let changed =
        ["0.lora_A.weight", "0.lora_B.weight", "1.running_mean", "1.running_var", "2.bias", "2.weight"];
    assert_eq!(names(&path), changed);
    // The fixture was written once, by the lines above. It must never be written again.
    for path in [path, fixture("models/adapters_v2.safetensors")] {
        let mut again = net();
        Lora::load(&path, &mut again)?;
        assert_same_output("loaded", &net_output(&mut again), &net_output(&mut model));
        let trainable = again.parameters().into_iter().filter(|(_, param)| !param.is_frozen());
        assert_eq!(trainable.map(|(path, _)| path).collect::<Vec<_>>(), [changed[0], changed[1], "2.bias"]);
    }
    Ok(())
}

#[test]
fn training_from_before_the_adapters_and_earlier_merges_are_saved() -> Result<()> {
    let (files, path) = (open("models/qwen2")?, folder("earlier").join("adapters"));
    let mut model = Model::load(&files, "", Precision::F32)?;
    perturb(model.module(), &["model.norm"]);
    for layers in [["*.q_proj", "lm_head"], ["*.v_proj", "*.up_proj"]] {
        Lora::merge(model.module())?;
        Lora::new(2).on(layers).attach(model.module(), &mut Rng::new(0))?;
        perturb(model.module(), &[]);
    }
    Lora::save(&path, model.module())?;
    peft::save(path.with_file_name("peft"), model.module(), &files)?;
    let [mut ours, mut theirs] = [(); 2].map(|()| Model::load(&files, "", Precision::F32).unwrap());
    Lora::load(&path, ours.module())?;
    peft::load(path.with_file_name("peft"), theirs.module(), &files)?;
    assert_eq!(ours.output(), model.output());
    assert_same_output("PEFT", &theirs.output(), &model.output());
    Ok(())
}

#[test]
fn a_trained_layer_is_not_rounded_to_the_precision_of_the_model_that_loads_it() -> Result<()> {
    let (files, saved) = (open("models/llama")?, folder("not_rounded"));
    let mut model = trained(&files, "", &["*.q_proj"], &["lm_head"])?;
    Lora::save(saved.join("ours"), model.module())?;
    peft::save(&saved, model.module(), &files)?;
    let [mut ours, mut theirs] = [(); 2].map(|()| Model::load(&files, "", Precision::Q4_0).unwrap());
    Lora::load(saved.join("ours"), ours.module())?;
    peft::load(&saved, theirs.module(), &files)?;
    let head = |model: &mut Model| bits(&model.module().parameters().pop().unwrap().1.tensor());
    assert!(head(&mut ours) == head(&mut model) && head(&mut theirs) == head(&mut model));
    Ok(())
}

#[test]
fn pefts_folders_give_pefts_logits_and_go_back_under_its_names() -> Result<()> {
    let logits = TensorFile::open(fixture("adapters/logits.safetensors"))?;
    assert_eq!(logits.entries().len(), 12);
    for name in logits.entries().iter().map(|entry| entry.name()) {
        let (theirs, ours) = (fixture("adapters").join(name), folder("peft_again"));
        let config = shapewise::network::Config::open(theirs.join("adapter_config.json"))?;
        let files = ModelFiles::open(fixture(&config.get("base_model_name_or_path")?.parse::<String>()?))?;
        for adapters in [&theirs, &ours] {
            let mut model = Model::load(&files, "", Precision::F32)?;
            peft::load(adapters, model.module(), &files)?;
            assert_same_output(name, &model.output(), &values(&logits.get::<Any, f32>(name)?));
            peft::save(&ours, model.module(), &files)?;
        }
        if ["vit", "bert_classes", "roberta_classes", "untied_head"].contains(&name) {
            assert_eq!(names(&ours), names(&theirs));
        }
    }
    Ok(())
}

#[test]
fn a_new_head_is_saved_as_peft_saves_a_classifiers() -> Result<()> {
    let (files, saved) = (open("encoders/bert")?, folder("peft_head"));
    peft::save(&saved, trained(&files, "", &["*.query"], &[])?.module(), &files)?;
    let config: Value = shapewise::network::Config::open(saved.join("adapter_config.json"))?.parse()?;
    assert_eq!(
        (&config["task_type"], &config["modules_to_save"]),
        (&json!("SEQ_CLS"), &json!(["classifier"]))
    );
    Ok(())
}

#[test]
fn settings_that_peft_would_follow_to_other_results_are_refused_by_name() -> Result<()> {
    let files = ModelFiles::open(fixture("models/llama"))?;
    let mut model = Model::load(&files, "", Precision::F32)?;
    let cases = [
        ("arrow_config", json!({"top_k": 3})),
        ("kasa_config", json!({"beta": 0.1})),
        ("monteclora_config", json!({"num_samples": 8})),
        ("use_bdlora", json!({"nblocks": 2})),
        ("target_modules", json!(["q_proj"])),
        ("target_modules", json!(".*q_proj")),
        ("exclude_modules", json!(["down_proj"])),
        ("layers_to_transform", json!([1])),
        ("r", json!(4)),
        ("lora_dropout", json!(1.5)),
        ("alpha_pattern", json!({"(?!q)_proj": 2})),
    ];
    for (key, value) in cases {
        let folder =
            changed(fixture("decoders/peft_llama"), "peft_keys", "adapter_config.json", &json!({key: value}));
        assert_contains(&error_message(peft::load(folder, model.module(), &files)), &[&format!("`{key}`")]);
    }
    assert!(model.module().parameters().iter().all(|(_, param)| !param.is_frozen()));
    Ok(())
}

#[test]
fn a_merge_widens_the_layer_and_keeps_a_change_that_is_far_below_one_step() -> Result<()> {
    use Precision::*;
    let path = folder("widened").join("weights");
    for precision in [BF16, F16, Q8, Q8_0, Q4_0, Q4K, Q5K, Q6K] {
        let new = || -> Result<_> {
            let mut model =
                (Linear::<256, 4>::new(&mut Rng::new(0)), Linear::<256, 4>::new(&mut Rng::new(1)));
            model.set_precision(precision).map(|()| model)
        };
        let mut model = new()?;
        Lora::new(1).alpha(1.).on(["0"]).attach(&mut model, &mut Rng::new(0))?;
        let mut parts = model.0.parameters();
        parts[2].1.set(&tensor(&[1e-3; 256], &[1, 256]))?;
        parts[3].1.set(&tensor(&[1e-3; 4], &[4, 1]))?;
        let expected: Vec<f64> =
            values(&model.0.weight.tensor()).iter().map(|weight| weight + 1e-6).collect();
        Lora::merge(&mut model)?;
        assert_near(&precision.to_string(), &values(&model.0.weight.tensor()), &expected, 1e-8, 0.);
        assert!(model.0.weight.is_frozen());
        assert_contains(&model.1.summary(), &[&format!("frozen, {precision}")]);

        // Nor does a model of the old precision round it away when it loads the weights.
        model.save_weights(&path)?;
        let mut again = new()?;
        again.load_weights(&path)?;
        assert_eq!(weights(&again), weights(&model), "{precision}");
    }
    Ok(())
}

#[test]
fn a_merge_into_a_tied_layer_leaves_the_other_uses_of_its_weights_alone() -> Result<()> {
    for is_merged_alone in [false, true] {
        let table = Embedding::<Const<5>, Const<3>>::new(&mut Rng::new(0));
        let (head, before) = (table.tied_head(), bits(&table.weight.tensor()));
        let mut model = (table, head);
        Lora::new(1).attach(&mut model.1, &mut Rng::new(0))?;
        perturb(&model, &[]);
        let ids = Tensor::new([0u32, 3]);
        let expected = values(&model.forward(&ids));
        if is_merged_alone { Lora::merge(&mut model.1) } else { Lora::merge(&mut model) }?;
        assert_eq!(bits(&model.0.weight.tensor()), before);
        assert_same_output("merged", &values(&model.forward(&ids)), &expected);
        assert_same_output("cloned", &values(&model.clone().forward(&ids)), &expected);
        assert_eq!(
            model.parameters().into_iter().map(|(path, _)| path).collect::<Vec<_>>(),
            ["0.weight", "1.weight"]
        );
    }
    Ok(())
}

/// Its frozen weights, `A` and `B` are each the identity, so that it gives `x + 3 dropout(x)`.
fn identities(rate: f64) -> Result<Linear<16, 16>> {
    let mut layer = Linear::new(&mut Rng::new(0)).without_bias();
    Lora::new(16).alpha(48.).dropout(rate).attach(&mut layer, &mut Rng::new(1))?;
    let identity: Vec<f32> = (0..256).map(|at| f32::from(at % 17 == 0)).collect();
    for (_, mut param) in layer.parameters() {
        param.set(&tensor(&identity, &[16, 16]))?;
    }
    Ok(layer)
}

fn on_ones(layer: &Linear<16, 16>) -> Vec<f64> {
    values(&layer.forward(&Tensor::<shape![256, 16]>::ones()))
}

#[test]
fn dropout_acts_on_the_adapters_input_in_training_mode_only() -> Result<()> {
    let mut layer = identities(0.25)?;
    let first = on_ones(&layer);
    // A dropped input leaves the frozen path's 1, and a kept one is scaled by 4 / 3.
    let dropped = first.iter().filter(|&&y| y == 1.).count();
    assert!(first.iter().all(|&y| y == 1. || (y - 5.).abs() < 1e-5));
    assert!(dropped.abs_diff(1024) < 110, "{dropped} of 4096 is over four deviations from a quarter");
    assert_ne!(on_ones(&layer), first);

    // Were the output dropped instead, an `A` that sums its input would give only 1 and 65.
    layer.parameters()[1].1.set(&tensor(&[1.; 256], &[16, 16]))?;
    for row in on_ones(&layer).chunks(16) {
        let kept = (row[0] - 1.) / 4.;
        assert!(row.iter().all(|&y| y == row[0]) && (kept - kept.round()).abs() < 1e-4, "{row:?}");
    }
    layer.set_training(false);
    assert_eq!(on_ones(&layer), [49.; 4096]);
    assert_eq!(on_ones(&layer.clone()), [49.; 4096]);
    assert_contains(&error_message(identities(1.5)), &["dropout", "between 0 and 1", "1.5"]);
    Ok(())
}

#[test]
fn the_gradient_sees_the_mask_of_the_forward_pass() -> Result<()> {
    let layer = identities(0.5)?;
    let (loss, grads) =
        value_and_grad(&layer, |layer| layer.forward(&Tensor::<shape![64, 16]>::ones()).sum_all());
    // The adapter's share of the loss is linear in `A`, which is the identity.
    let of_down = values(&grads.get(&layer.parameters()[1].1).unwrap());
    assert_eq!(of_down.iter().step_by(17).sum::<f64>(), values(&loss)[0] - 1024.);
    Ok(())
}

#[test]
fn dropout_goes_on_in_a_compiled_step_and_from_a_checkpoint() -> Result<()> {
    let build = |seed| -> Result<_> {
        let mut model = (Linear::<6, 8>::new(&mut Rng::new(0)), Linear::<8, 2>::new(&mut Rng::new(1)));
        Lora::new(2).dropout(0.4).attach(&mut model, &mut Rng::new(seed))?;
        Ok((model, AdamW::new(0.05)))
    };
    type Model = (Linear<6, 8>, Linear<8, 2>);
    let loss = |model: &Model, x: &Tensor<shape![5, 6]>| model.forward(x).square().mean_all();
    let (x, path) = (Tensor::normal(&mut Rng::new(2)), folder("lora_dropout").join("checkpoint"));

    let (mut model, mut optimizer) = build(3)?;
    for step in 1..=6 {
        let (_, grads) = value_and_grad(&model, |model| loss(model, &x));
        optimizer.step(&mut model, grads)?;
        if step == 2 {
            Checkpoint::save(&path, &model, &optimizer, &Progress::new(Rng::new(0)))?;
        }
    }
    assert!(TensorFile::open(&path)?.entry("shapewise.random.1.lora_dropout.stream").is_some());

    let (mut resumed, mut optimizer) = build(4)?;
    Checkpoint::open(&path)?.restore(&mut resumed, &mut optimizer)?;
    let mut step = shapewise::train::TrainStep::new(&mut resumed, &mut optimizer, loss);
    for _ in 0..4 {
        step.call(x.clone())?;
    }
    drop(step);
    assert_eq!(weights(&resumed), weights(&model));
    Ok(())
}

#[test]
fn both_files_carry_the_rate_and_a_loaded_model_stays_in_its_mode() -> Result<()> {
    let (files, saved) = (open("models/llama")?, folder("saved_dropout"));
    let mut model = Model::load(&files, "", Precision::F32)?;
    Lora::new(2).dropout(0.25).attach(model.module(), &mut Rng::new(0))?;
    perturb(model.module(), &[]);
    Lora::save(saved.join("ours"), model.module())?;
    peft::save(saved.join("peft"), model.module(), &files)?;
    assert_eq!(TensorFile::open(saved.join("ours"))?.metadata()["shapewise.adapters"], "1");

    let [mut ours, mut theirs] = [(); 2].map(|()| Model::load(&files, "", Precision::F32).unwrap());
    Lora::load(saved.join("ours"), ours.module())?;
    peft::load(saved.join("peft"), theirs.module(), &files)?;
    for mut again in [ours, theirs] {
        assert_eq!(again.output(), model.output());
        again.module().set_training(true);
        assert_ne!(again.output(), model.output());
        peft::save(saved.join("again"), again.module(), &files)?;
        let config = shapewise::network::Config::open(saved.join("again/adapter_config.json"))?;
        assert_eq!(config.get("lora_dropout")?.parse::<f64>()?, 0.25);
    }
    Ok(())
}

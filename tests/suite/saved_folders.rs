//! A saved folder has all that its model needs, and never mixes two saves.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use shapewise::io::{NamedTensors, TensorFile};
use shapewise::models::*;
use shapewise::prelude::*;

use crate::adapters::{TRAINED, open, trained};
use crate::common::*;
use crate::decoders::changed;
use crate::small_models::*;

fn listing(folder: &Path) -> Vec<String> {
    let names = folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<String> = names.collect();
    names.sort();
    names
}

fn config_of(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap()
}

/// Two of these differ in their weights, in their adapters' alpha, and in their config.
fn generation(number: usize) -> Result<(ModelFiles, Model)> {
    let labels = [["a", "b"], ["c", "d"]][number];
    let files = ModelFiles::open(fixture("encoders/bert"))?.with_new_labels(&labels);
    let mut model = Model::load(&files, "", Precision::F32)?;
    Lora::new(2)
        .alpha([4., 32.][number])
        .on(["*.value"])
        .attach(model.module(), &mut Rng::new(number as u64))?;
    perturb(model.module(), &[]);
    Ok((files, model))
}

fn save(kind: &str, folder: &Path, (files, model): &mut (ModelFiles, Model)) -> Result<()> {
    if kind == "peft" {
        peft::save(folder, model.module(), files)
    } else {
        files.save(folder, model.module())
    }
}

/// The number of the generation in `folder`. It panics if that is a mixture.
fn load(kind: &str, folder: &Path, outputs: &[Vec<f64>; 2]) -> Result<usize> {
    let files = if kind == "peft" { generation(0)?.0 } else { ModelFiles::open(folder)? };
    let mut model = Model::load(&files, "", Precision::F32)?;
    if kind == "peft" {
        peft::load(folder, model.module(), &files)?;
    }
    let output = model.output();
    let number =
        outputs.iter().position(|expected| relative_error(&output, expected) < 2e-5).expect("it is neither");
    assert!(kind == "peft" || files.labels()?[0] == ["a", "c"][number], "it has the other's labels");
    Ok(number)
}

#[test]
fn a_save_that_fails_leaves_the_old_folder() -> Result<()> {
    let mut generations = [generation(0)?, generation(1)?];
    let outputs = generations.each_ref().map(|(_, model)| model.output());
    for (kind, config) in [("peft", "adapter_config.json"), ("whole", "config.json")] {
        let folder = folder("failed_save");
        save(kind, &folder, &mut generations[0])?;
        let (before, mut permissions) =
            (listing(&folder), folder.join(config).metadata().unwrap().permissions());
        permissions.set_readonly(true);
        fs::set_permissions(folder.join(config), permissions).unwrap();
        assert_contains(&error_message(save(kind, &folder, &mut generations[1])), &[config, "read-only"]);
        assert_eq!((load(kind, &folder, &outputs)?, listing(&folder)), (0, before));
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_kill_between_the_files_leaves_either_folder_or_an_error_that_says_so() -> Result<()> {
    use std::os::unix::fs::MetadataExt;
    if let Some(folder) = child_path() {
        return save(folder.file_name().unwrap().to_str().unwrap(), &folder, &mut generation(1)?);
    }
    let mut generations = [generation(0)?, generation(1)?];
    let outputs = generations.each_ref().map(|(_, model)| model.output());
    for (kind, weights) in [("peft", "adapter_model.safetensors"), ("whole", "model.safetensors")] {
        let folder = folder("killed_save").join(kind);
        let inode = || folder.join(weights).metadata().unwrap().ino();
        for _ in 0..4 {
            save(kind, &folder, &mut generations[0])?;
            assert_eq!((load(kind, &folder, &outputs)?, listing(&folder).len()), (0, 2));
            let (old, mut saver) = (inode(), child("", &folder).spawn().unwrap());
            while inode() == old && saver.try_wait().unwrap().is_none() {}
            saver.kill().and_then(|()| saver.wait()).unwrap();
            match load(kind, &folder, &outputs) {
                Ok(number) => assert_eq!(number, 1),
                Err(error) => assert_contains(&error.to_string(), &["a save was cut off"]),
            }
        }
    }
    Ok(())
}

#[test]
fn a_save_that_was_cut_off_can_be_finished_by_hand() -> Result<()> {
    let (folder, mut saved) = (folder("cut_off"), generation(0)?);
    save("whole", &folder, &mut saved)?;
    fs::rename(folder.join("config.json"), folder.join("config.json.shapewise-new")).unwrap();
    assert_contains(&error_message(ModelFiles::open(&folder)), &["a save was cut off", ".shapewise-new"]);
    save("whole", &folder, &mut saved)?;
    assert_eq!(listing(&folder), ["config.json", "model.safetensors"]);
    Ok(())
}

#[test]
fn a_model_is_saved_over_the_shards_that_it_came_from() -> Result<()> {
    let folder = changed(fixture("models/llama"), "over_shards", "config.json", &json!({}));
    let (whole, mut map) = (TensorFile::open(&folder)?, serde_json::Map::new());
    for (number, entries) in whole.entries().chunks(8).enumerate() {
        let (name, mut shard) = (format!("model-{number}.safetensors"), NamedTensors::new());
        for entry in entries {
            shard = shard.with(entry.name(), &whole.get::<Any, f32>(entry.name())?);
            map.insert(entry.name().to_owned(), name.clone().into());
        }
        shard.save_safetensors(folder.join(name))?;
    }
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    fs::write(folder.join("model.safetensors.index.json"), json!({"weight_map": map}).to_string()).unwrap();
    fs::write(folder.join("notes.txt"), "mine").unwrap();

    let files = ModelFiles::open(&folder)?;
    let mut model = Model::load(&files, "", Precision::F32)?;
    perturb(model.module(), &["norm"]);
    files.save(&folder, model.module())?;
    assert_eq!(listing(&folder), ["config.json", "model.safetensors", "notes.txt"]);
    assert_eq!(Model::load(&ModelFiles::open(&folder)?, "", Precision::F32)?.output(), model.output());
    Ok(())
}

#[test]
fn every_file_of_settings_goes_with_the_model() -> Result<()> {
    let source = changed(fixture("encoders/bert"), "many_settings", "config.json", &json!({}));
    let modules =
        json!([{"path": ""}, {"path": "pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"}]).to_string();
    let settings = [
        ("processor_config.json", "{}"),
        ("chat_template.json", "{}"),
        ("sentencepiece.bpe.model", "pieces"),
        ("sentence_roberta_config.json", "{}"),
        ("additional_chat_templates/mine.jinja", "{{ messages }}"),
        ("modules.json", &modules),
        ("pooling/config.json", "{}"),
        ("2_Dense/config.json", "{}"),
        ("2_Dense/model.safetensors", "weights"),
    ];
    for (name, text) in settings {
        fs::create_dir_all(source.join(name).parent().unwrap()).unwrap();
        fs::write(source.join(name), text).unwrap();
    }
    let (files, saved) = (ModelFiles::open(&source)?, folder("all_settings"));
    let mut model = Model::load(&files, "Model", Precision::F32)?;
    files.save(&saved, model.module())?;
    for (name, text) in settings {
        assert_eq!(fs::read_to_string(saved.join(name)).ok().as_deref(), Some(text), "{name}");
    }
    // The encoder has no use for a pooler, but transformers' has one.
    let pooler = |folder, name| bits(&TensorFile::open(folder).unwrap().get::<Any, f32>(name).unwrap());
    assert_eq!(pooler(&saved, "pooler.dense.weight"), pooler(&source, "bert.pooler.dense.weight"));

    // What is there already, and would change what is loaded, is neither deleted nor left in force.
    let plain = ModelFiles::open(fixture("encoders/bert"))?;
    for stray in ["processor_config.json", "additional_chat_templates/mine.jinja", "adapter_config.json"] {
        let used = folder("used_folder");
        fs::create_dir(used.join("additional_chat_templates")).unwrap();
        fs::write(used.join(stray), "{}").unwrap();
        assert_contains(&error_message(plain.save(&used, model.module())), &["nothing was written", stray]);
    }
    Ok(())
}

#[test]
fn the_config_names_the_class_of_the_model_that_is_saved() -> Result<()> {
    let cases = [
        ("bert", "", "BertForSequenceClassification"),
        ("bert", "TokenClassification", "BertForTokenClassification"),
        ("bert", "Model", "BertModel"),
        ("distilbert", "", "DistilBertForSequenceClassification"),
        ("roberta_tokens", "", "RobertaForSequenceClassification"),
        ("xlm_roberta", "TokenClassification", "XLMRobertaForTokenClassification"),
        ("vit", "", "ViTForImageClassification"),
        ("resnet", "", "ResNetForImageClassification"),
    ];
    for (base, class, expected) in cases {
        let (files, saved) = (open(&format!("encoders/{base}"))?, folder("saved_class"));
        files.save(&saved, Model::load(&files, class, Precision::F32)?.module())?;
        assert_eq!(config_of(&saved)["architectures"], json!([expected]));
    }
    Ok(())
}

#[test]
fn trained_norms_beside_16_bits_are_not_declared_as_16_bits() -> Result<()> {
    let (files, saved) = (open("models/llama")?, folder("saved_dtype"));
    let mut model = Model::load(&files, "", Precision::BF16)?;
    for (parts, dtype) in [(&[][..], "bfloat16"), (&["norm"], "float32")] {
        perturb(model.module(), parts);
        files.save(&saved, model.module())?;
        assert_eq!(config_of(&saved)["dtype"], dtype);
    }
    Ok(())
}

#[test]
#[ignore = "needs Python with transformers and PEFT"]
fn transformers_and_peft_load_what_is_saved() -> Result<()> {
    let all = folder("for_python");
    let ggufs = ["llama", "gemma2", "gemma3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"]
        .map(|name| format!("gguf/{name}.gguf"));
    let ggufs = ggufs.iter().map(|base| (&base[..], "", &["*"][..], &["norm"][..]));
    for (number, (base, class, layers, parts)) in
        TRAINED.map(|case| case as (&str, _, _, _)).into_iter().chain(ggufs).enumerate()
    {
        let (files, case) = (open(base)?, all.join(format!("{number:02}_{}", base.replace('/', "_"))));
        let mut untrained = Model::load(&files, class, Precision::F32)?;
        untrained.change_new_head();
        files.save(case.join("base"), untrained.module())?;
        let mut model = trained(&files, class, layers, parts)?;
        peft::save(case.join("adapters"), model.module(), &files)?;
        files.save(case.join("whole"), model.module())?;
        NamedTensors::new()
            .with("output", &vector(&model.output()))
            .save_safetensors(case.join("output.safetensors"))?;
    }
    let mut python = std::process::Command::new("python3");
    assert!(python.arg(fixture("make_adapters.py")).arg("--check").arg(all).status().unwrap().success());
    Ok(())
}

#[test]
fn a_model_of_ones_own_goes_to_another_layout_and_back() -> Result<()> {
    use shapewise::DType;
    use shapewise::io::Entry;
    let path = folder("own_layout").join("weights");
    let mut layer = Linear::<2, 4>::new(&mut Rng::new(0));
    layer.weight.set(&Tensor::new([[0f32, 1.], [2., 3.], [4., 5.], [6., 7.]]))?;
    layer.set_precision(Precision::BF16)?;
    let halves = |name: &str| (name == "weight").then(|| vec!["k".to_owned(), "v".to_owned()]);
    let theirs = Lora::merged_weights(&layer)
        .renamed(|name| (name != "bias").then(|| name.to_owned()))
        .chunked(halves)?;
    assert_eq!(
        theirs.list().collect::<Vec<_>>(),
        [("k", &[2, 2][..], DType::BF16), ("v", &[2, 2], DType::BF16)]
    );
    assert_eq!(
        theirs.clone().transposed(|name| name == "v").get::<shape![2, 2], f32>("v")?.to_vec()?,
        [4., 6., 5., 7.]
    );
    theirs.save_safetensors(&path)?;

    let file = TensorFile::open(&path)?;
    let [k, v] = ["k", "v"].map(|name| file.entry(name).unwrap().clone());
    assert!(k.differs_from(&v)? && !k.differs_from(&k)?);
    let reversed = Entry::stacked(vec![k.clone(), v])?.selected(4, |row| 3 - row).named("weight");
    layer.load_weights_from(
        &file.with_entries(vec![reversed])?.with("bias", &Tensor::new([1f32, 2., 3., 4.]))?,
    )?;
    assert_values(&layer.forward(&Tensor::new([1f32, 0.])), &[7., 6., 5., 4.]);

    let beyond = file.with_entries(vec![k.selected(1, |_| 2)])?;
    let by_columns =
        file.with_entries(vec![file.transposed(|_| true).entries()[0].selected(1, |_| 0).named("k")])?;
    let failures = [
        (error_message(beyond.get::<Any, f32>("k")), "no row 2"),
        (error_message(by_columns.get::<Any, f32>("k")), "not stored by rows"),
        (error_message(Entry::stacked(Vec::new())), "no tensors"),
        (error_message(theirs.get::<Any, f32>("q")), "no tensor `q`"),
        (error_message(theirs.get::<shape![4], f32>("k")), "does not fit"),
        (
            error_message(theirs.chunked(|name| Some(vec![name.to_owned(); 3]))),
            "does not divide into 3 parts",
        ),
    ];
    for (message, cause) in failures {
        assert_contains(&message, &[cause]);
    }
    Ok(())
}

#[test]
fn a_model_that_is_only_a_field_of_another_is_not_saved_under_names_that_nothing_reads() -> Result<()> {
    #[derive(Module)]
    struct Reward {
        model: Box<dyn LanguageModel>,
    }

    for [name, layer] in [["gpt2", "*.qkv"], ["llama", "*.q_proj"], ["mamba", "*.in_proj"]] {
        let files = ModelFiles::open(format!("tests/fixtures/models/{name}"))?;
        let mut reward = Reward { model: load_language_model(&files, Precision::F32)? };
        Lora::new(2).on([layer]).attach(&mut reward, &mut Rng::new(0))?;
        let folder = folder(&format!("wrapped_{name}"));
        for outcome in [files.save(&folder, &reward), peft::save(&folder, &reward, &files)] {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains("under `model`"), "{error}");
        }
        assert!(!folder.join("config.json").exists());
        files.save(&folder, &reward.model)?;
    }
    Ok(())
}

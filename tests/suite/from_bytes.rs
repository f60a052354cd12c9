//! Models and tokenizers from bytes in memory, against the same files on disk.

use std::fs;
use std::path::Path;

use serde_json::{Map, json};
use shapewise::io::TensorFile;
use shapewise::models::chat::{ChatTemplate, Message};
use shapewise::models::encoder::Embedder;
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::files::gguf_part;

type Files = Vec<(String, Vec<u8>)>;

fn read(name: &str) -> Vec<u8> {
    fs::read(fixture_file("..").join(name)).unwrap()
}

fn files_in(folder: &Path) -> Files {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut files: Files = paths
        .map(|path| (path.file_name().unwrap().to_str().unwrap().to_owned(), fs::read(path).unwrap()))
        .collect();
    files.sort();
    files
}

fn held(files: Files) -> Result<ModelFiles> {
    ModelFiles::from_bytes("in memory", files)
}

fn logits(files: &ModelFiles) -> Result<Vec<u32>> {
    let tokens = Tokens::from_vec(vec![1, 5, 7, 3], [1, 4])?;
    Ok(bits(&load_language_model(files, Precision::Stored)?.forward(&tokens)))
}

/// The logits, a prompt, and the settings for generation.
fn behaviour(files: &ModelFiles) -> Result<(Vec<u32>, Vec<u32>, Vec<u32>, Sampling)> {
    let prompt =
        ChatTemplate::load(files)?.encode(&Tokenizer::load(files)?, &[Message::new("user", "the 日本")])?;
    Ok((logits(files)?, prompt, files.end_tokens()?, files.sampling()?))
}

#[test]
fn a_gguf_file_loads_at_any_alignment_and_in_parts() -> Result<()> {
    let expected = behaviour(&ModelFiles::open(fixture_file("../gguf/quantized.gguf"))?)?;
    for shift in [0, 1, 2] {
        let bytes: &'static [u8] = &[vec![0; shift], read("gguf/quantized.gguf")].concat().leak()[shift..];
        assert_eq!(behaviour(&ModelFiles::from_bytes("tiny", [("model.gguf", bytes)])?)?, expected);
    }
    let whole = logits(&ModelFiles::open(fixture_file("../gguf/qwen2.gguf"))?)?;
    assert_eq!(logits(&held([3, 1, 2].map(gguf_part).into())?)?, whole);
    Ok(())
}

#[test]
fn a_folders_files_load_and_are_saved_as_from_disk() -> Result<()> {
    let [first, from_disk, from_memory] = ["bytes_first", "bytes_from_disk", "bytes_from_memory"].map(folder);
    let gguf = ModelFiles::open(fixture_file("../gguf/quantized.gguf"))?;
    let model = load_language_model(&gguf, Precision::F32)?;
    gguf.save(&first, &model)?;
    // Only a listing finds this one.
    fs::write(first.join("tokenizer.model.v3"), "kept").unwrap();
    let (on_disk, in_memory) = (ModelFiles::open(&first)?, held(files_in(&first))?);
    assert_eq!(behaviour(&in_memory)?, behaviour(&on_disk)?);
    on_disk.save(&from_disk, &model)?;
    in_memory.save(&from_memory, &model)?;
    assert!(files_in(&from_memory) == files_in(&from_disk));
    Ok(())
}

#[test]
fn shards_are_found_by_their_index() -> Result<()> {
    let name = "models/llama/model.safetensors";
    let mut files = vec![("config.json".to_owned(), read("models/llama/config.json"))];
    let (mut weight_map, whole) = (Map::new(), TensorFile::from_bytes(name, read(name))?);
    for (at, entry) in whole.entries().iter().enumerate() {
        weight_map.insert(entry.name().to_owned(), json!(format!("{}.safetensors", at % 2)));
    }
    files.push(("model.safetensors.index.json".into(), json!({"weight_map": weight_map}).to_string().into()));
    files.push(("0.safetensors".into(), read(name)));
    assert_contains(
        &error_message(held(files.clone())?.weights()),
        &["in memory", "it has no 1.safetensors"],
    );
    files.push(("1.safetensors".into(), read(name)));
    assert_eq!(logits(&held(files)?)?, logits(&ModelFiles::open(fixture_file("../models/llama"))?)?);
    Ok(())
}

#[test]
fn an_embedder_finds_the_settings_in_its_subfolders() -> Result<()> {
    let mut files = files_in(&fixture_file("../encoders/bert"));
    let modules = json!([
        {"type": "sentence_transformers.models.Transformer", "path": ""},
        {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
    ]);
    files.push(("modules.json".into(), modules.to_string().into()));
    files.push(("1_Pooling/config.json".into(), json!({"pooling_mode": "cls"}).to_string().into()));
    let texts = encoder::TextBatch::from_tokens(&[[1, 5, 7]], 0)?;
    let first_token =
        encoder::Encoder::load(&held(files.clone())?, Precision::F32)?.forward(&texts).at::<1>(0);
    assert_values(&Embedder::load(&held(files)?, Precision::F32)?.forward(&texts), &values(&first_token));
    Ok(())
}

#[test]
fn a_tokenizer_needs_no_config() -> Result<()> {
    let files = ModelFiles::from_bytes("words", [("vocab.txt", b"[UNK]\n[CLS]\n[SEP]\nred\n##der\n")])?;
    assert_eq!(Tokenizer::load(&files)?.encode_prompt("Redder red")?, [1, 3, 4, 3, 2]);
    assert_contains(&error_message(load_language_model(&files, Precision::F32)), &["no config.json"]);
    Ok(())
}

#[test]
fn what_is_wrong_with_the_files_is_named() -> Result<()> {
    let file = |name: &str, bytes: &[u8]| (name.to_owned(), bytes.to_vec());
    let gguf = read("gguf/qwen2.gguf");
    let cases = [
        (vec![], "it has no config.json"),
        (vec![file("config.json", b"{")], "config.json, line 1"),
        (vec![file("config.json", b"{}"), file("config.json", b"{}")], "two of its files"),
        (vec![file("a.gguf", &gguf), file("b.gguf", &gguf)], "several models: a.gguf, b.gguf"),
        (vec![file("a.gguf", &gguf[..100])], "truncated"),
        (vec![gguf_part(1), gguf_part(3)], "model-00002-of-00003.gguf is missing"),
    ];
    for (files, cause) in cases {
        assert_contains(&error_message(held(files)), &["in memory", cause]);
    }
    assert_contains(
        &error_message(held(vec![file("config.json", b"{}")])?.path("config.json")),
        &["has no path"],
    );
    Ok(())
}

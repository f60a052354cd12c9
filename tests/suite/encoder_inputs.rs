//! Batches of texts, pictures and WAV files for the encoders. The ignored tests fetch real models.

use std::path::{Path, PathBuf};
use std::process::Command;

use shapewise::models::encoder::*;
use shapewise::models::session::Request;
use shapewise::models::t5::T5;
use shapewise::models::vision::ImageClassifier;
use shapewise::models::whisper::{Whisper, read_wav};
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::{assert_stored, changed};
use crate::encoders::{encoder_fixture, expected, files};
use crate::examples::{failure, run, stdout};

const TEXTS: [&str; 3] =
    ["The cat sat on the mat.", "Naïve café prices rose in Zürich, said Anna Schmidt of Siemens.", "no"];
const SPEECH: &str = "The quick brown fox jumps over the lazy dog, and then it runs home.";

/// The small BERT, with a `vocab.txt` as Windows saves it.
fn bert_with_words(name: &str) -> PathBuf {
    let folder = changed(encoder_fixture("bert"), name, "config.json", &serde_json::json!({}));
    let words = "\u{feff}[UNK] [CLS] [SEP] [PAD] a b ##c e".replace(' ', "\r\n");
    std::fs::write(folder.join("vocab.txt"), words).map(|()| folder).unwrap()
}

#[test]
fn texts_and_pairs_are_framed_padded_and_truncated_by_choice() -> Result<()> {
    let tokenizer = Tokenizer::load(&ModelFiles::open(bert_with_words("batches"))?)?;
    let batch = tokenizer.encode_batch(&["A bc É", "", "z"], Limit::AtMost(6))?;
    assert_eq!(batch.tokens.to_vec()?, [1, 4, 5, 6, 7, 2, 1, 2, 3, 3, 3, 3, 1, 0, 2, 3, 3, 3]);
    assert_eq!(batch.mask().cast::<u32>().sum::<1>().to_vec()?, [6, 2, 3]);

    let pairs = [("a", "b b b b b b"), ("a a a a a", "b b b b b")];
    let batch = tokenizer.encode_pairs(&pairs, Limit::TruncateTo(7))?;
    assert_eq!(batch.tokens.to_vec()?, [1, 4, 2, 5, 5, 5, 2, 1, 4, 4, 2, 5, 5, 2]);
    assert_eq!(batch.type_ids.to_vec()?, [0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1]);
    assert!(matches!(
        tokenizer.encode_pairs(&pairs, Limit::AtMost(7)),
        Err(Error::TextTooLong { tokens: 10, context: 7, .. })
    ));
    for most in 0..6 {
        assert_eq!(tokenizer.encode_pairs(&pairs, Limit::TruncateTo(most)).is_ok(), most > 3);
    }
    assert_eq!(tokenizer.encode_batch(&[""; 0], Limit::AtMost(0))?.tokens.len(), 0);
    Ok(())
}

#[test]
fn the_config_decides_on_the_case_and_names_a_tokenizer_that_is_not_berts() -> Result<()> {
    let folder = bert_with_words("cased");
    let tokens = |config: &str| {
        std::fs::write(folder.join("tokenizer_config.json"), config).unwrap();
        Tokenizer::load(&ModelFiles::open(&folder)?)?.encode("A b")
    };
    assert_eq!(tokens(r#"{"do_lower_case": false, "tokenizer_class": "BertTokenizerFast"}"#)?, [0, 5]);
    assert_contains(
        &error_message(tokens(r#"{"tokenizer_class": "BertJapaneseTokenizer"}"#)),
        &["BertJapaneseTokenizer"],
    );
    Ok(())
}

fn numbers(printed: &str) -> Vec<f64> {
    printed.split_whitespace().map(|number| number.parse().unwrap()).collect()
}

#[test]
fn embed_prints_a_line_for_each_text_whatever_is_beside_it() {
    let (folder, long) = (bert_with_words("embed"), "a ".repeat(20));
    let embed = |texts: &[&str]| run("embed", &[&["--model", folder.to_str().unwrap()], texts].concat(), &[]);
    let both = stdout(embed(&["a b", &long, "--truncate"]));
    assert_eq!(both.lines().count(), 2);
    assert_near("alone", &numbers(&stdout(embed(&["a b"]))), &numbers(&both)[..8], 1e-5, 0.);
    assert_contains(&failure(embed(&[&long])), &["22 tokens", "context of 16"]);
}

pub fn picture(name: &str) -> PathBuf {
    let path = folder(name).join("picture.png");
    let pixel =
        |col: u32, row: u32| image::Rgb([1, 2, 3].map(|channel| (row * row + 5 * col * channel) as u8));
    image::RgbImage::from_fn(45, 30, pixel).save(&path).map(|()| path).unwrap()
}

#[test]
fn pictures_are_prepared_as_by_the_processors_of_transformers() -> Result<()> {
    let path = picture("processors");
    for name in ["vit", "resnet"] {
        assert_stored(&read_image(&path, &files(name))?, &expected("pixels"), name);
    }
    let printed = stdout(run(
        "classify",
        &[path.to_str().unwrap(), "--model", encoder_fixture("vit").to_str().unwrap()],
        &[],
    ));
    assert_eq!(printed.lines().filter(|line| line.contains("LABEL_")).count(), 3, "{printed}");
    Ok(())
}

/// A tone of 440 Hz for a second. The channels are louder and softer by turns, and their mean has an amplitude of a half.
fn wav(rate: u32, channels: u16, bits: u16, is_float: bool) -> Vec<u8> {
    let mut data = Vec::new();
    for (at, channel) in (0..rate).flat_map(|at| (0..channels).map(move |channel| (at, channel))) {
        let loudness = if channels == 1 { 0.5 } else { [0.25, 0.75][usize::from(channel % 2)] };
        let sample = loudness * (std::f64::consts::TAU * 440. * f64::from(at) / f64::from(rate)).sin();
        let whole =
            (sample * 2f64.powi(i32::from(bits) - 1)).round() as i32 + if bits == 8 { 128 } else { 0 };
        data.extend(
            &if is_float { (sample as f32).to_le_bytes() } else { whole.to_le_bytes() }
                [..usize::from(bits / 8)],
        );
    }
    let frame = channels * bits / 8;
    let halves = |a: u16, b: u16| u32::from(a) | u32::from(b) << 16;
    let format =
        [halves(if is_float { 3 } else { 1 }, channels), rate, rate * u32::from(frame), halves(frame, bits)];
    let chunk = |name: &[u8], bytes: &[u8]| [name, &(bytes.len() as u32).to_le_bytes(), bytes].concat();
    let format = chunk(b"fmt ", format.map(u32::to_le_bytes).as_flattened());
    chunk(b"RIFF", &[b"WAVE".to_vec(), format, chunk(b"LIST", b"INFO"), chunk(b"data", &data)].concat())
}

#[test]
fn wav_files_of_the_usual_kinds_give_the_same_samples() -> Result<()> {
    let path = folder("wav").join("tone.wav");
    let read = |bytes: &[u8]| std::fs::write(&path, bytes).map(|()| read_wav(&path)).unwrap();
    let tone: Vec<f64> =
        (0..16_000).map(|at| 0.5 * (std::f64::consts::TAU * 440. * f64::from(at) / 16e3).sin()).collect();
    let kinds = [
        (16_000, 1, 16, false),
        (8000, 1, 8, false),
        (22_050, 1, 16, false),
        (44_100, 2, 24, false),
        (48_000, 6, 32, true),
    ];
    for (rate, channels, bits, is_float) in kinds {
        let samples: Vec<f64> =
            read(&wav(rate, channels, bits, is_float))?.into_iter().map(f64::from).collect();
        assert_eq!(samples.len(), 16_000);
        // Resampling may be early or late by half a sample, in which the tone moves by 0.043.
        assert_near(&format!("{rate} Hz"), &samples[300..15_700], &tone[300..15_700], 0.05, 0.);
    }
    // As espeak-ng and ffmpeg write to a pipe, and as a recorder leaves a file when it is killed within a sample.
    let whole = wav(16_000, 2, 24, false);
    for len in [0x7fff_f000, u32::MAX, 0] {
        let mut unfinished = [&whole[..], &[7]].concat();
        [4, 52].into_iter().for_each(|at| unfinished[at..at + 4].copy_from_slice(&len.to_le_bytes()));
        assert_eq!(read(&unfinished)?, read(&whole)?);
    }
    // 24 valid bits in 32, after a chunk of an odd length.
    let plain = wav(16_000, 1, 32, false);
    let extension = b"\x16\0\x18\0\x04\0\0\0\x01\0\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71";
    let parts =
        [&plain[..16], b"\x28\0\0\0\xfe\xff", &plain[22..36], extension, b"bext\x01\0\0\0?\0", &plain[36..]];
    assert_eq!(read(&parts.concat())?, read(&plain)?);
    assert!((0..60).all(|len| read(&whole[..len]).is_ok() == (len >= 56)));
    assert_contains(&error_message(read(b"ID3 and then an MP3")), &["tone.wav", "WAV"]);
    assert_contains(&error_message(read(&wav(10, 1, 16, false))), &["rate of 10 Hz"]);
    Ok(())
}

/// Within 1e-4 of the largest value.
#[track_caller]
fn assert_real(key: &str, got: &[f64]) {
    let wanted = values(&expected("real").get::<Any, f32>(key).unwrap());
    assert_near(key, got, &wanted, 1e-4 * wanted.iter().fold(0., |most, x| x.abs().max(most)), 0.);
}

fn open(name: &str) -> (ModelFiles, Tokenizer) {
    let files = ModelFiles::open(name).unwrap();
    Tokenizer::load(&files).map(|tokenizer| (files, tokenizer)).unwrap()
}

#[test]
#[ignore = "downloads 180 MB"]
fn real_minilms_embed_and_rerank_as_in_transformers() -> Result<()> {
    let flags = ["--model", "sentence-transformers/all-MiniLM-L6-v2", "--truncate"];
    assert_real(
        "minilm",
        &numbers(&stdout(run("embed", &[&flags[..], &TEXTS, &[&"long ".repeat(300)]].concat(), &[]))),
    );
    let (files, tokenizer) = open("cross-encoder/ms-marco-MiniLM-L6-v2");
    let pairs =
        tokenizer.encode_pairs(&TEXTS.map(|text| ("Where did the cat sit?", text)), Limit::AtMost(512))?;
    assert_real("reranker", &values(&Classifier::load(&files, Precision::F32)?.forward(&pairs)));
    Ok(())
}

#[test]
#[ignore = "downloads 700 MB"]
fn real_text_classifiers_have_the_logits_of_transformers() -> Result<()> {
    let (files, tokenizer) = open("distilbert/distilbert-base-uncased-finetuned-sst-2-english");
    let texts = tokenizer.encode_batch(&TEXTS, Limit::AtMost(512))?;
    assert_real("sst2", &values(&Classifier::load(&files, Precision::F32)?.forward(&texts)));
    let (files, tokenizer) = open("dslim/bert-base-NER");
    let texts = tokenizer.encode_batch(&TEXTS[1..2], Limit::AtMost(512))?;
    assert_real("ner", &values(&TokenClassifier::load(&files, Precision::F32)?.forward(&texts)));
    Ok(())
}

#[test]
#[ignore = "downloads 550 MB"]
fn real_image_classifiers_have_the_logits_of_transformers_and_timm() -> Result<()> {
    let path = picture("real_pictures");
    for (key, name) in [
        ("vit", "google/vit-base-patch16-224"),
        ("resnet", "microsoft/resnet-50"),
        ("timm", "timm/resnet50.a1_in1k"),
    ] {
        let files = ModelFiles::open(name)?;
        assert_real(
            key,
            &values(&ImageClassifier::load(&files, Precision::F32)?.forward(&read_image(&path, &files)?)),
        );
    }
    Ok(())
}

#[test]
#[ignore = "downloads 240 MB"]
fn real_t5_gives_the_tokens_of_transformers() -> Result<()> {
    let (files, tokenizer) = open("google-t5/t5-small");
    let source = tokenizer.encode_prompt(&format!("translate English to German: {}", SPEECH.repeat(5)))?;
    let request = Request::new(150, Sampling::greedy());
    let tokens = T5::load(&files, Precision::F32)?.generate(&source, request)?;
    assert_eq!([tokens, files.end_tokens()?].concat(), expected("real").get::<Any, u32>("t5")?.to_vec()?);
    Ok(())
}

fn speak(text: &str, path: &Path) {
    assert!(
        Command::new("espeak-ng").args(["-s", "140", "-w"]).arg(path).arg(text).status().unwrap().success()
    );
}

#[test]
#[ignore = "downloads 150 MB, and needs espeak-ng"]
fn real_whisper_gives_the_tokens_of_transformers_and_hears_a_long_recording_to_its_end() -> Result<()> {
    const NAME: &str = "openai/whisper-tiny";
    let path = folder("speech").join("speech.wav");
    speak(SPEECH, &path);
    let tokens =
        Whisper::load(&ModelFiles::open(NAME)?, Precision::F32)?.transcribe(&read_wav(&path)?, None)?;
    assert_eq!(tokens, expected("real").get::<Any, u32>("whisper")?.to_vec()?);

    let days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
    speak(
        &days
            .map(|day| {
                format!(
                    "On {day} morning we all go to the market, and in the evening we come back to the house. "
                )
            })
            .concat(),
        &path,
    );
    assert!(read_wav(&path)?.len() > 35 * 16_000);
    assert_contains(&stdout(run("transcribe", &["--model", NAME, path.to_str().unwrap()], &[])), &days);
    Ok(())
}

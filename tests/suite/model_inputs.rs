//! Text and images on their way into a model and out of it. The fixtures are from `tests/fixtures/make_inputs.py`.

use std::collections::BTreeMap;
use std::path::Path;

use image::ImageEncoder;
use serde::Deserialize;
use serde_json::{Value, json};
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::models::model_fixture;

fn cases<T: serde::de::DeserializeOwned>(name: &str) -> Vec<T> {
    let cases: Vec<T> = serde_json::from_slice(&std::fs::read(model_fixture(name)).unwrap()).unwrap();
    assert!(!cases.is_empty());
    cases
}

fn with_config(folder: &Path, config: Value) -> ModelFiles {
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
    ModelFiles::open(folder).unwrap()
}

/// A model whose tokenizer has a token for each byte, as GPT-2's has.
pub fn byte_level(folder: &Path) -> ModelFiles {
    std::fs::copy(model_fixture("tokenizer.json"), folder.join("tokenizer.json")).unwrap();
    with_config(folder, json!({}))
}

const B: u32 = 256;
const SPACE_B: u32 = 257;
const SPACE_A: u32 = 258;
const START: u32 = 259;

/// A tokenizer like Llama 2's, in which the tokens below 256 are the bytes that it falls back on.
pub fn byte_fallback(folder: &Path) -> Tokenizer {
    let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
    let vocab: BTreeMap<String, u32> =
        bytes.chain(["b", "▁b", "▁a", "<s>"].map(String::from)).zip(0..).collect();
    let tokenizer = json!({
        "added_tokens": [{"id": START, "content": "<s>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}],
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": []},
    });
    std::fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    Tokenizer::load(&with_config(folder, json!({}))).unwrap()
}

fn streamed(tokenizer: &Tokenizer, prompt: &[u32], tokens: &[u32]) -> Result<String> {
    tokenizer.stream(prompt, tokens.iter().copied().map(Ok)).collect()
}

#[test]
fn a_stream_replaces_broken_bytes_and_gives_only_what_follows_the_prompt() -> Result<()> {
    let tokenizer = byte_fallback(&folder("stream_fallback"));
    let cases: &[(&str, &[u32], &[u32], &str)] = &[
        ("a stray byte", &[B], &[0x0A, 0xE2, SPACE_B, SPACE_A], "\n\u{fffd} b a"),
        ("no prompt", &[], &[B, 0x0A, 0xE2, SPACE_B, SPACE_A], "b\n\u{fffd} b a"),
        ("the prompt ends in a byte", &[B, 0x0A], &[0xE2, SPACE_B], "\u{fffd} b"),
        ("the prompt ends in a stray byte", &[B, 0x0A, 0xE2], &[SPACE_B, SPACE_A], " b a"),
        ("the prompt ends in U+FFFD", &[B, 0xEF, 0xBF, 0xBD], &[SPACE_A], " a"),
        ("the prompt ends within a character", &[B, 0xF0, 0x9F], &[0xA6, 0x80, B], "🦀b"),
        ("the stream ends within a character", &[B], &[SPACE_A, 0xE2, 0x82], " a\u{fffd}"),
        ("a text has no leading space", &[START], &[SPACE_B, SPACE_A], "b a"),
        ("special and unknown tokens", &[B, START, START, START, START, START], &[9999, SPACE_A], " a"),
    ];
    for &(name, prompt, tokens, expected) in cases {
        assert_eq!(streamed(&tokenizer, prompt, tokens)?, expected, "{name}");
    }
    Ok(())
}

#[test]
fn a_stream_of_any_bytes_reads_as_lossy_utf8() -> Result<()> {
    const ALPHABET: &str = "a\né€🦀";
    let fallback = byte_fallback(&folder("stream_any_fallback"));
    let level = Tokenizer::load(&byte_level(&folder("stream_any_level")))?;
    let tokenizers = [(fallback, ALPHABET.bytes().map(u32::from).collect()), {
        let tokens = level.encode(ALPHABET)?;
        (level, tokens)
    }];
    let rng = &mut Rng::new(0);
    for (tokenizer, token_of) in &tokenizers {
        for _ in 0..300 {
            // Short runs of the alphabet's bytes, which begin and end anywhere.
            let mut picks = Vec::new();
            for _ in 0..8 {
                picks.extend((rng.below(ALPHABET.len())..ALPHABET.len()).take(1 + rng.below(4)));
            }
            let bytes: Vec<u8> = picks.iter().map(|&at| ALPHABET.as_bytes()[at]).collect();
            let tokens: Vec<u32> = picks.iter().map(|&at| token_of[at]).collect();
            let cut = rng.below(bytes.len());
            let whole = String::from_utf8_lossy(&bytes);
            let prompt = String::from_utf8_lossy(&bytes[..cut]);
            // A character that the prompt only begins is not yet part of it.
            let expected = whole
                .strip_prefix(&*prompt)
                .or_else(|| whole.strip_prefix(prompt.strip_suffix('\u{fffd}')?))
                .unwrap();
            assert_eq!(streamed(tokenizer, &tokens[..cut], &tokens[cut..])?, expected, "{bytes:x?} at {cut}");
        }
    }
    Ok(())
}

#[test]
fn a_decoder_outlives_its_tokenizer_and_can_keep_special_tokens() -> Result<()> {
    let tokenizer = byte_fallback(&folder("decoder"));
    let cases = [
        (tokenizer.decoder(&[]), ["a", "", "", "", "日", " b", "", "\u{fffd}"]),
        (tokenizer.decoder(&[B]).keep_special_tokens(), [" a", "<s>", "", "", "日", " b", "", "\u{fffd}"]),
    ];
    drop(tokenizer);
    for (mut decoder, expected) in cases {
        let pieces = std::thread::spawn(move || {
            let pieces = [SPACE_A, START, 0xE6, 0x97, 0xA5, SPACE_B, 0xE6].map(|token| decoder.push(token));
            pieces.into_iter().chain([decoder.finish()]).collect::<Result<Vec<_>>>()
        });
        assert_eq!(pieces.join().unwrap()?, expected);
    }
    Ok(())
}

#[test]
fn a_token_has_the_bytes_that_it_adds_to_a_text() -> Result<()> {
    let fallback = byte_fallback(&folder("token_bytes_fallback"));
    let bytes = [0xE6, B, SPACE_A, START, 9999].map(|token| fallback.token_bytes(token));
    assert_eq!(bytes, [&b"\xE6"[..], b"b", b" a", b"<s>", b""]);

    let level = Tokenizer::load(&byte_level(&folder("token_bytes_level")))?;
    let text: String = ('\0'..'\u{200}').chain("日本🦀".chars()).collect();
    let bytes: Vec<u8> =
        level.encode(&text)?.into_iter().flat_map(|token| level.token_bytes(token)).collect();
    assert_eq!(bytes, text.as_bytes());
    Ok(())
}

#[test]
fn tokens_declared_beside_the_tokenizer_are_those_of_transformers() -> Result<()> {
    #[derive(Deserialize)]
    struct Case {
        files: BTreeMap<String, String>,
        text: String,
        tokens: Vec<u32>,
        decoded: String,
    }
    for Case { files, text, tokens, decoded } in cases("declared_tokens.json") {
        let folder = folder("declared_tokens");
        files.iter().for_each(|(name, contents)| std::fs::write(folder.join(name), contents).unwrap());
        let tokenizer = Tokenizer::load(&byte_level(&folder))?;
        assert_eq!(tokenizer.encode_prompt(&text)?, tokens, "{files:?}");
        assert_eq!(tokenizer.decode(&tokens)?, decoded, "{files:?}");
        assert_eq!(streamed(&tokenizer, &[], &tokens)?, decoded, "{files:?}");
    }
    let folder = folder("declared_tokens");
    std::fs::write(folder.join("tokenizer_config.json"), r#"{"eos_token": 2}"#).unwrap();
    assert_contains(
        &error_message(Tokenizer::load(&byte_level(&folder))),
        &["tokenizer_config.json", "eos_token"],
    );
    Ok(())
}

/// A timm config that leaves the pixels between 0 and 1, with some `changes`.
fn preparing(folder: &Path, changes: &Value) -> ModelFiles {
    let mut config = json!({"input_size": [3, 4, 4], "mean": [0, 0, 0], "std": [1, 1, 1]});
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    with_config(folder, json!({"pretrained_cfg": config}))
}

fn pixels(path: &Path, files: &ModelFiles) -> Result<Vec<u8>> {
    Ok(read_image(path, files)?.to_vec()?.iter().map(|value| (value * 255.).round() as u8).collect())
}

#[test]
fn an_image_has_the_pixels_that_timm_gets_from_pillow() -> Result<()> {
    #[derive(Deserialize)]
    struct Case {
        source: [u32; 2],
        orientation: u8,
        config: Value,
        crc32: u32,
    }
    let folder = folder("timm_pixels");
    let path = folder.join("picture.png");
    for Case { source: [width, height], orientation, config, crc32 } in cases("images.json") {
        let pixel =
            |x, y| image::Rgb([0, 1, 2].map(|channel| (x * x + 3 * x * y + 7 * y + 80 * channel) as u8));
        let mut encoder = image::codecs::png::PngEncoder::new(std::fs::File::create(&path).unwrap());
        // A little-endian TIFF header, and a directory with the one entry.
        let exif = [&b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"[..], &[orientation], &[0; 7]].concat();
        encoder.set_exif_metadata(exif).unwrap();
        image::RgbImage::from_fn(width, height, pixel).write_with_encoder(encoder).unwrap();
        let pixels = pixels(&path, &preparing(&folder, &config))?;
        assert_eq!(crc32fast::hash(&pixels), crc32, "{width} x {height}, turned by {orientation}: {config}");
    }
    Ok(())
}

#[test]
fn every_kind_of_pixel_becomes_red_green_and_blue() -> Result<()> {
    use image::{DynamicImage, ImageBuffer, Luma, LumaA, Rgb, Rgba};
    let cases: [(DynamicImage, [u8; 3]); 6] = [
        (ImageBuffer::from_pixel(9, 5, Luma([7u8])).into(), [7; 3]),
        (ImageBuffer::from_pixel(9, 5, LumaA([7u8, 200])).into(), [7; 3]),
        (ImageBuffer::from_pixel(9, 5, Rgba([1u8, 2, 3, 4])).into(), [1, 2, 3]),
        (ImageBuffer::from_pixel(9, 5, Luma([0x0709u16])).into(), [7; 3]),
        (ImageBuffer::from_pixel(9, 5, Rgb([0x0109u16, 0x0209, 0x0309])).into(), [1, 2, 3]),
        (ImageBuffer::from_pixel(9, 5, Rgba([0x0109u16, 0x0209, 0x0309, 0])).into(), [1, 2, 3]),
    ];
    let folder = folder("pixel_kinds");
    let path = folder.join("picture.png");
    for (image, colour) in cases {
        image.save(&path).unwrap();
        let expected = colour.map(|value| [value; 16]).concat();
        assert_eq!(pixels(&path, &preparing(&folder, &json!({})))?, expected, "{:?}", image.color());
    }
    Ok(())
}

#[test]
fn settings_that_make_no_image_are_refused_by_name() {
    let folder = folder("image_settings");
    let path = folder.join("picture.png");
    image::RgbImage::new(4, 4).save(&path).unwrap();
    let cases = [
        ("std", json!([1, 0, 1])),
        ("mean", json!([0, 1e300, 0])),
        ("crop_pct", json!(-1)),
        ("crop_pct", json!(1e-300)),
        ("input_size", json!([3, 0, 4])),
        ("input_size", json!([3, 4, 65535])),
    ];
    for (field, value) in cases {
        let files = preparing(&folder, &json!({field: value}));
        assert_contains(&error_message(read_image(&path, &files)), &[&format!("`{field}` must be")]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn an_image_or_a_text_too_large_for_the_memory_is_an_error() {
    let Some(folder) = child_path() else {
        let output = child("ulimit -v 700000", &folder("large_inputs")).output().unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let path = folder.join("picture.png");
    image::RgbImage::new(4, 4).save(&path).unwrap();
    let image = read_image(&path, &preparing(&folder, &json!({"input_size": [3, 16384, 16384]})));
    assert!(matches!(image, Err(Error::OutOfMemory { .. })));
    let tokens = Tokenizer::load(&byte_level(&folder)).unwrap().encode(&"a ".repeat(20_000_000));
    assert!(matches!(tokens, Err(Error::OutOfMemory { .. })));
}

#[test]
fn a_tokenizers_file_beyond_the_limit_is_not_read() {
    let folder = folder("large_tokenizer");
    let files = byte_level(&folder);
    std::fs::File::create(folder.join("tokenizer.json")).unwrap().set_len((256 << 20) + 1).unwrap();
    assert_contains(&error_message(Tokenizer::load(&files)), &["tokenizer.json", "limit of 256 MiB"]);
    std::fs::remove_dir_all(folder).unwrap();
}

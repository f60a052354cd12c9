//! Whisper's segments against transformers, and compressed sounds against libsndfile (`tests/fixtures/make_speech.py`).

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde::Deserialize;
use serde_json::{Value, json};
use shapewise::models::ModelFiles;
use shapewise::models::whisper::{Segment, Whisper, audio_from_bytes, read_audio};
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::changed;
use crate::examples::{run, stdout};

const WINDOW: usize = 6400;

fn fixture(name: &str) -> PathBuf {
    fixture_file("../speech").join(name)
}

fn json_fixture<T: serde::de::DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

/// The small model, with `changes` to its `generation_config.json` in the folder `copy`.
fn whisper(copy: &str, changes: &Value) -> Result<Whisper> {
    let folder = changed(fixture("whisper"), copy, "generation_config.json", changes);
    Whisper::load(&ModelFiles::open(folder)?, Precision::F32)
}

fn warble(len: usize, pitch: f64) -> Vec<f32> {
    let sample =
        |at: f64| (pitch * at + 300. * (at / 700.).sin()).sin() * if at < 2000. { 0.9 } else { 0.05 };
    (0..len).map(|at| sample(at as f64) as f32).collect()
}

fn as_json(segments: &[Segment]) -> Value {
    let entry =
        |segment: &Segment| json!({"start": segment.start, "end": segment.end, "tokens": segment.tokens});
    segments.iter().map(entry).collect()
}

fn tokens_of(segments: Vec<Segment>) -> Vec<u32> {
    segments.into_iter().flat_map(|segment| segment.tokens).collect()
}

#[test]
fn recordings_of_any_length_have_the_segments_of_transformers() -> Result<()> {
    #[derive(Deserialize)]
    struct Case {
        changes: Value,
        samples: usize,
        pitch: f64,
        language: Option<String>,
        segments: Value,
    }
    let cases: Vec<Case> = json_fixture("segments.json");
    assert_eq!(cases.len(), 20);
    for Case { changes, samples, pitch, language, segments } in cases {
        let (model, samples) = (whisper("segments", &changes)?, warble(samples, pitch));
        let found = model.segments(&samples, language.as_deref())?;
        assert_eq!(as_json(&found), segments, "{} samples with {changes}", samples.len());
        if samples.len() > WINDOW {
            assert_eq!(model.transcribe(&samples, language.as_deref())?, tokens_of(found));
        }
    }
    Ok(())
}

#[test]
fn silence_has_no_segments_and_delays_those_after_it() -> Result<()> {
    let model = whisper("silent_segments", &json!({}))?;
    for len in [0, 100, 5 * WINDOW + 1] {
        assert_eq!(model.segments(&vec![0.; len], None)?, []);
        assert_eq!(model.transcribe(&vec![0.; len], None)?, [0; 0]);
    }
    let after =
        |windows: usize| model.segments(&[vec![0.; windows * WINDOW], warble(9000, 0.5)].concat(), None);
    let (early, late) = (after(1)?, after(6)?);
    assert!(early[0].start >= 0.4);
    assert_near("delay", &[late[0].start - early[0].start], &[2.], 1e-9, 0.);
    assert_eq!(tokens_of(early), tokens_of(late));
    Ok(())
}

#[test]
fn the_files_say_whether_there_are_timestamps() -> Result<()> {
    let short = warble(6300, 0.5);
    let usual = whisper("timed", &json!({}))?;
    let timed = whisper("timed", &json!({"return_timestamps": true}))?;
    assert_eq!(timed.transcribe(&short, None)?, tokens_of(usual.segments(&short, None)?));
    assert_ne!(timed.transcribe(&short, None)?, usual.transcribe(&short, None)?);

    let without = whisper("timed", &json!({"no_timestamps_token_id": "absent"}))?;
    assert_contains(&error_message(without.segments(&short, None)), &["`no_timestamps_token_id`"]);
    assert_contains(&error_message(usual.segments(&[0., f32::INFINITY], None)), &["sample 1"]);
    Ok(())
}

#[test]
#[ignore = "downloads 150 MB, and needs espeak-ng and sox"]
fn real_whisper_follows_a_long_recording_as_transformers_does() -> Result<()> {
    const NAME: &str = "openai/whisper-tiny";
    let real: Value = json_fixture("real.json");
    let folder = folder("long_speech");
    let execute = |program: &str, arguments: &[&str]| {
        assert!(Command::new(program).args(arguments).current_dir(&folder).status().unwrap().success());
    };
    execute("espeak-ng", &["-s", "130", "-w", "speech.wav", real["text"].as_str().unwrap()]);
    execute("sox", &["-D", "-v", "0.9", "speech.wav", "-r", "16000", "speech.flac"]);
    let path = folder.join("speech.flac");
    let samples = read_audio(&path)?;
    assert!(samples.len() > 60 * 16_000);
    let model = Whisper::load(&ModelFiles::open(NAME)?, Precision::F32)?;
    assert_eq!(as_json(&model.segments(&samples, None)?), real["segments"]);

    let printed = stdout(run("transcribe", &["--model", NAME, "--timestamps", path.to_str().unwrap()], &[]));
    assert_eq!(printed.lines().count(), real["segments"].as_array().unwrap().len());
    assert_contains(&printed, &["[00:00:00.000 --> 00:00:0", "--> 00:01:0", "Monday", "Sunday"]);
    Ok(())
}

const COMPRESSED: [&str; 3] = ["flac.flac", "vorbis.ogg", "lame.mp3"];

fn sound(name: &str) -> Vec<u8> {
    fs::read(fixture("sounds").join(name)).unwrap()
}

fn decode(bytes: &[u8]) -> Result<Vec<f32>> {
    audio_from_bytes("upload", bytes)
}

fn widened(samples: Vec<f32>) -> Vec<f64> {
    samples.into_iter().map(f64::from).collect()
}

#[test]
fn compressed_sounds_give_the_samples_of_libsndfile_without_gaps() -> Result<()> {
    let expected = TensorFile::open(fixture("sounds.safetensors"))?;
    for name in COMPRESSED {
        let samples = read_audio(fixture("sounds").join(name))?;
        assert_eq!((samples.len(), &samples), (9001, &decode(&sound(name))?), "{name}");
        assert_near(name, &widened(samples), &values(&expected.get::<Any, f32>(name)?), 1e-5, 0.);
    }
    let tone =
        Vec::from_iter((0..8000).map(|at| 0.5 * (std::f64::consts::TAU * 440. * f64::from(at) / 16e3).sin()));
    for name in ["tone.mp3", "tone.ogg"] {
        let samples = widened(decode(&sound(name))?);
        assert_eq!(samples.len(), 8000, "{name}");
        // Resampling may be early or late by half a sample, in which the tone moves by 0.043.
        assert_near(name, &samples[300..7700], &tone[300..7700], 0.06, 0.);
    }
    Ok(())
}

#[test]
fn tags_change_nothing_and_no_sound_is_lost_from_joined_or_untagged_files() -> Result<()> {
    // Its contents look like frames, as those of a picture may.
    let before = [&b"ID3\x03\0\0\0\0\x01\0"[..], &[0; 64], &b"\xff\xfb\x90\0".repeat(16)].concat();
    let after = [&b"TAG"[..], &[b' '; 125]].concat();
    let mp3 = sound("lame.mp3");
    assert_eq!(decode(&[&before[..], &mp3, &after].concat())?, decode(&mp3)?);
    assert_eq!(decode(&[&[0; 300][..], &mp3].concat())?, decode(&mp3)?);
    assert_eq!(decode(&[before, sound("flac.flac")].concat())?, decode(&sound("flac.flac"))?);

    assert_eq!(decode(&sound("vorbis.ogg").repeat(2))?, decode(&sound("vorbis.ogg"))?.repeat(2));
    assert!(decode(&mp3.repeat(2))?.len() >= 2 * 9001);
    assert_contains(
        &error_message(decode(&[sound("vorbis.ogg"), sound("tone.ogg")].concat())),
        &["16000 to 44100 Hz"],
    );
    assert_contains(
        &error_message(decode(&[mp3, sound("tone.mp3")].concat())),
        &["its rate or its channels change"],
    );

    // Without its first frame, nothing states the length of a file whose bit rate varies.
    let fading = sound("fading.mp3");
    let second_frame = 4 + fading[4..].windows(2).position(|bytes| bytes == &fading[..2]).unwrap();
    assert!(decode(&fading[second_frame..])?.len() >= decode(&fading)?.len());
    Ok(())
}

#[test]
fn a_sound_that_is_cut_anywhere_is_an_error_or_gives_its_start() -> Result<()> {
    for name in COMPRESSED {
        let (bytes, mut partial) = (sound(name), 0);
        let whole = decode(&bytes)?;
        for len in (0..bytes.len()).step_by(bytes.len() / 60) {
            match decode(&bytes[..len]) {
                Ok(samples) => {
                    assert!(!samples.is_empty() && whole.starts_with(&samples), "{len} bytes of {name}");
                    partial += 1;
                }
                Err(error) => assert_contains(&error.to_string(), &["upload"]),
            }
        }
        // All the sound of that Ogg file is on one page.
        assert!(partial > 10 || name == "vorbis.ogg", "{name}");
    }
    Ok(())
}

#[test]
fn a_damaged_sound_is_an_error_or_still_has_sound() {
    let rng = &mut Rng::new(0);
    for name in COMPRESSED {
        for _ in 0..40 {
            let mut bytes = sound(name);
            let start = rng.below(bytes.len());
            for byte in bytes[start..].iter_mut().take(pick(&[1, 30, 500], rng)) {
                *byte = rng.below(256) as u8;
            }
            if let Ok(samples) = decode(&bytes) {
                assert!(samples.iter().all(|sample| sample.abs() <= 1.), "{name} at {start}");
                assert!(samples.iter().any(|sample| sample.abs() > 0.01), "{name} at {start}");
            }
        }
    }
}

#[test]
fn other_formats_and_endless_sounds_are_refused_by_name() {
    let mut endless = sound("flac.flac");
    // The low 32 bits of the number of samples.
    endless[22..26].fill(0xff);
    let cases = [
        (sound("opus.ogg"), "it is Opus"),
        (sound("tone.mp2"), "MP2"),
        ([&b"\0\0\0\x20ftypM4A "[..], &sound("lame.mp3")].concat(), "M4A"),
        (b"\x1a\x45\xdf\xa3".to_vec(), "WebM"),
        (b"<html>Not found</html>".to_vec(), "WAV, MP3, FLAC or Ogg Vorbis"),
        (Vec::new(), "WAV, MP3, FLAC or Ogg Vorbis"),
        (endless, "which is the limit"),
    ];
    for (bytes, cause) in cases {
        assert_contains(&error_message(decode(&bytes)), &["upload", cause]);
    }
}

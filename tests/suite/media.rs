//! Pictures and recordings as users have them, whole or not. The fixtures are from `tests/fixtures/make_media.py`.

use std::fs;
use std::path::{Path, PathBuf};

use shapewise::models::image_from_bytes;
use shapewise::models::whisper::{Whisper, read_wav};
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;

fn fixture(name: &str) -> PathBuf {
    fixture_file("../media").join(name)
}

fn fixtures(folder: &str) -> Vec<PathBuf> {
    fixture(folder).read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_picture_that_is_cut_anywhere_is_an_error_or_has_all_its_pixels() -> Result<()> {
    let (files, cut) =
        (ModelFiles::open(fixture_file("../encoders/vit"))?, folder("cut_pictures").join("cut"));
    let read = |bytes: &[u8]| {
        fs::write(&cut, bytes).unwrap();
        read_image(&cut, &files)?.to_vec()
    };
    let pictures = fixtures("pictures");
    assert_eq!(pictures.len(), 9);
    for path in pictures {
        let bytes = fs::read(&path).unwrap();
        let whole = read(&bytes)?;
        assert_eq!(image_from_bytes("upload", &bytes, &files)?.to_vec()?, whole, "{path:?}");
        for len in 0..bytes.len() {
            assert!(read(&bytes[..len]).ok().is_none_or(|pixels| pixels == whole), "{len} bytes of {path:?}");
        }
        // Phones put a video after the picture.
        assert_eq!(read(&[&bytes[..], b"\0\0\0\x18ftypmp42\xff\xd8\xff"].concat())?, whole, "{path:?}");
    }
    let jpeg = fs::read(fixture("pictures/thumbnail.jpg")).unwrap();
    assert_contains(&error_message(read(&jpeg[..jpeg.len() - 20])), &["truncated"]);
    let upload = image_from_bytes("upload", &jpeg[..jpeg.len() - 20], &files);
    assert_contains(&error_message(upload), &["upload", "truncated"]);
    // A download that has reserved its room.
    assert_contains(&error_message(read(&[&jpeg[..jpeg.len() - 20], &[0; 20]].concat())), &["truncated"]);
    Ok(())
}

#[test]
fn a_wav_file_gives_the_samples_that_sox_reads_or_names_its_compression() -> Result<()> {
    let mut sounds = fixtures("sounds");
    sounds.retain(|path| path.extension().is_some_and(|extension| extension == "wav"));
    assert_eq!(sounds.len(), 8);
    for path in sounds {
        let stored = fs::read(path.with_extension("f32")).unwrap();
        let expected: Vec<f64> =
            stored.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into()).collect();
        let samples: Vec<f64> = read_wav(&path)?.into_iter().map(f64::from).collect();
        assert_near(&path.display().to_string(), &samples, &expected, 1e-6, 0.);
    }
    for (name, cause) in
        [("ima-adpcm", "IMA ADPCM"), ("ms-adpcm", "Microsoft ADPCM"), ("gsm-full-rate", "GSM")]
    {
        assert_contains(&error_message(read_wav(fixture(&format!("{name}.wav")))), &[cause]);
    }
    Ok(())
}

fn chunk(name: &[u8; 4], claimed: u32, contents: &[u8]) -> Vec<u8> {
    [name, &claimed.to_le_bytes(), contents].concat()
}

/// For one channel of integers at 16 kHz.
fn format(bytes_per_second: u16, frame_bytes: u16, bits: u16) -> Vec<u8> {
    let fields = [1, 1, 16_000, 0, bytes_per_second, 0, frame_bytes, bits];
    chunk(b"fmt ", 16, fields.map(u16::to_le_bytes).as_flattened())
}

fn riff(claimed: u32, chunks: &[&[u8]]) -> Vec<u8> {
    chunk(b"RIFF", claimed, &[b"WAVE", &chunks.concat()[..]].concat())
}

fn read(folder: &Path, bytes: &[u8]) -> Result<Vec<f32>> {
    fs::write(folder.join("sound.wav"), bytes).unwrap();
    read_wav(folder.join("sound.wav"))
}

#[test]
fn a_wav_file_gives_all_its_samples_whatever_its_header_claims() -> Result<()> {
    let folder = folder("wav_lengths");
    let (usual, tags) = (format(32_000, 2, 16), chunk(b"LIST", 8, b"INFOabcd"));
    // Silence, a ramp, and samples that read as letters.
    for numbers in [[0; 100], std::array::from_fn(|at| at as i16 * 300 - 15_000), [0x6161; 100]] {
        let bytes = numbers.map(i16::to_le_bytes).concat();
        let data = |claimed| chunk(b"data", claimed, &bytes);
        let sizes =
            chunk(b"ds64", 28, &[&[288u64, 200, 100].map(u64::to_le_bytes).concat()[..], &[0; 4]].concat());
        let rf64 = [b"RF64", &riff(u32::MAX, &[&sizes, &usual, &data(u32::MAX), &tags])[4..]].concat();
        let cases = [
            ("only the first block is counted", riff(76, &[&usual, &data(40)])),
            ("all but the last sample is counted", riff(234, &[&usual, &data(198)])),
            ("only the outer length is right", riff(236, &[&usual, &data(40)])),
            ("nothing is counted", riff(36, &[&usual, &data(0)])),
            ("the outer length is unknown", riff(u32::MAX, &[&usual, &data(0)])),
            ("more is counted", riff(2036, &[&usual, &data(2000)])),
            ("tags follow", riff(252, &[&usual, &data(200), &tags])),
            ("tags follow that are not counted", riff(236, &[&usual, &data(200), &tags, &tags])),
            ("the tags are cut", riff(252, &[&usual, &data(200), &tags[..10]])),
            ("the tags' header is cut", riff(252, &[&usual, &data(200), &tags[..3]])),
            ("an ID3 tag follows", riff(236, &[&usual, &data(200), b"TAG", &[0; 125]])),
            ("an odd chunk has no padding", riff(245, &[&usual, &chunk(b"note", 1, b"a"), &data(200)])),
            ("the derived fields are empty", riff(236, &[&format(0, 0, 16), &data(200)])),
            ("12 bits are valid", riff(236, &[&format(32_000, 2, 12), &data(200)])),
            ("RF64", rf64),
        ];
        for (name, file) in cases {
            assert_eq!(read(&folder, &file)?, numbers.map(|number| f32::from(number) / 32_768.), "{name}");
        }
    }
    // The padding after an odd length is no sample, and Python writes none.
    for rest in [&[0][..], &[], &tags, &[&[0], &tags[..]].concat()] {
        let file =
            riff(39 + rest.len() as u32, &[&format(16_000, 1, 8), &chunk(b"data", 3, &[0, 128, 192]), rest]);
        assert_eq!(read(&folder, &file)?, [-1., 0., 0.5]);
    }
    let as_by_arecord = riff(40, &[&format(64_000, 4, 24), &chunk(b"data", 4, &[0, 0, 0xc0, 0])]);
    assert_eq!(read(&folder, &as_by_arecord)?, [-0.5]);
    assert!(read(&folder, &riff(52, &[&usual, &chunk(b"data", 0, &[]), &tags]))?.is_empty());

    let whole = riff(38, &[&usual, &chunk(b"data", 2, &[0, 0])]);
    assert_contains(&error_message(read(&folder, &whole.repeat(2))), &["another WAV file follows"]);
    assert_contains(&error_message(read(&folder, &whole[..30])), &["ends before its samples"]);
    Ok(())
}

#[test]
fn silence_has_no_words() -> Result<()> {
    const WINDOW: usize = 6400;
    let model = Whisper::load(&ModelFiles::open(fixture_file("../encoders/whisper"))?, Precision::F32)?;
    let rng = &mut Rng::new(0);
    let dither: Vec<f32> = (0..3 * WINDOW).map(|_| (rng.below(3) as f32 - 1.) / 32_768.).collect();
    for silence in [vec![0.; 100], vec![0.; 3 * WINDOW], vec![0.01; 3 * WINDOW], dither] {
        assert_eq!(model.transcribe(&silence, None)?, [0; 0]);
    }
    for loudness in [0.5, 0.001] {
        let sound: Vec<f32> = (0..3000).map(|at| (at as f32 * 0.2).sin() * loudness).collect();
        let tokens = model.transcribe(&sound, None)?;
        assert!(!tokens.is_empty());
        assert_eq!(model.transcribe(&[sound, vec![0.; 3 * WINDOW]].concat(), None)?, tokens);
    }
    Ok(())
}

//! Files of tokens, which these tests write byte by byte as the formats' own writers do.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use shapewise::prelude::*;

use crate::common::*;

type Tokens = TokenFile<Batch, Seq>;

fn stream(count: usize, vocabulary: usize) -> Vec<u32> {
    let mut rng = Rng::new(vocabulary as u64);
    (0..count).map(|_| rng.below(vocabulary) as u32).collect()
}

fn little_endian(tokens: &[u32], width: usize) -> Vec<u8> {
    tokens.iter().flat_map(|&token| u64::from(token).to_le_bytes().into_iter().take(width)).collect()
}

fn llm_c(magic: u32, version: u32, tokens: &[u32], width: usize) -> Vec<u8> {
    let mut header = [0; 256];
    header[..3].copy_from_slice(&[magic, version, tokens.len() as u32]);
    [little_endian(&header, 4), little_endian(tokens, width)].concat()
}

fn npy(descr: &str, fortran_order: &str, shape: &str, values: &[u8]) -> Vec<u8> {
    let text = format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': {shape}, }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{text:117}\n").as_bytes(), values].concat()
}

fn written(folder: &Path, name: &str, bytes: &[u8]) -> PathBuf {
    fs::write(folder.join(name), bytes).unwrap();
    folder.join(name)
}

/// Each window in order, as its inputs and its targets.
fn windows(data: Tokens) -> Result<Vec<(Vec<u32>, Vec<u32>)>> {
    let mut all = Vec::new();
    for batch in Batches::new(data, 3)?.epoch(0) {
        let (inputs, targets) = batch?;
        let length = inputs.size::<1>().get();
        let (inputs, targets) = (inputs.to_vec()?, targets.to_vec()?);
        all.extend(inputs.chunks(length).zip(targets.chunks(length)).map(|(x, y)| (x.to_vec(), y.to_vec())));
    }
    Ok(all)
}

fn expected(tokens: &[u32], length: usize, stride: usize) -> Vec<(Vec<u32>, Vec<u32>)> {
    tokens
        .windows(length + 1)
        .step_by(stride)
        .map(|all| (all[..length].to_vec(), all[1..].to_vec()))
        .collect()
}

#[test]
fn every_format_gives_the_same_windows() -> Result<()> {
    let folder = folder("token_formats");
    let (bytes, narrow, wide) = (stream(600, 256), stream(600, 65_536), stream(600, 200_000));
    let big_endian: Vec<u8> = wide.iter().flat_map(|token| token.to_be_bytes()).collect();
    let cases = [
        ("nanogpt", little_endian(&narrow, 2), None, &narrow),
        ("characters", little_endian(&bytes, 2), None, &bytes),
        ("raw_u8", little_endian(&bytes, 1), Some(TokenType::U8), &bytes),
        ("raw_u16", little_endian(&narrow, 2), Some(TokenType::U16), &narrow),
        ("raw_u32", little_endian(&wide, 4), Some(TokenType::U32), &wide),
        ("gpt2", llm_c(20_240_520, 1, &narrow, 2), None, &narrow),
        ("llama3", llm_c(20_240_801, 7, &wide, 4), None, &wide),
        ("npy_u16", npy("<u2", "False", "(600,)", &little_endian(&narrow, 2)), None, &narrow),
        ("npy_i64", npy("<i8", "False", "(20, 30)", &little_endian(&wide, 8)), None, &wide),
        ("npy_big_endian", npy(">i4", "False", "(600,)", &big_endian), None, &wide),
    ];
    for (name, file, token_type, tokens) in cases {
        let path = written(&folder, name, &file);
        // With 599 the last token is needed, and with 100 one is lacking for a sixth window.
        for length in [1, 7, 100, 599] {
            let data = match token_type {
                Some(token_type) => Tokens::open_raw(&path, token_type, Seq::size(length))?,
                None => Tokens::open(&path, Seq::size(length))?,
            };
            assert_eq!(windows(data)?, expected(tokens, length, length), "{name}, {length}");
        }
    }
    assert_eq!(windows(Tokens::from_tokens(wide.clone(), Seq::size(7))?)?, expected(&wide, 7, 7));
    Ok(())
}

#[test]
fn shards_are_one_stream_that_can_be_split_and_strided() -> Result<()> {
    let (folder, tokens) = (folder("token_shards"), stream(100, 50_257));
    let shard = |range: std::ops::Range<usize>| {
        written(&folder, &format!("{range:?}"), &llm_c(20_240_520, 1, &tokens[range], 2))
    };
    let data = Tokens::open_shards([0..41, 41..41, 41..43, 43..100].map(shard), Seq::size(8))?;
    assert_eq!((data.tokens(), data.read(39..45)?), (100, tokens[39..45].to_vec()));
    assert_eq!(windows(data.clone())?, expected(&tokens, 8, 8));
    let (training, validation) = data.stride(3)?.split(0.25)?;
    assert_eq!(validation.read(0..25)?, tokens[75..]);
    assert_contains(&error_message(training.read(70..76)), &["70..76", "75"]);
    assert_contains(&error_message(training.batch(&[23], &mut Rng::new(0))), &["no example 23"]);
    assert_contains(
        &error_message(validation.clone().split(0.2)),
        &["validation has 5 tokens", "window of 8"],
    );
    assert_contains(&error_message(validation.clone().split(10.0)), &["between 0 and 1"]);
    assert_eq!(windows(training)?, expected(&tokens[..75], 8, 3));
    assert_eq!(windows(validation)?, expected(&tokens[75..], 8, 3));
    Ok(())
}

#[test]
#[cfg(unix)] // where the gap in the file takes no room
fn a_file_larger_than_memory_is_read_only_where_it_is_needed() -> Result<()> {
    let (path, tail) = (folder("token_large").join("large.bin"), stream(70_001, 50_257));
    let mut file = File::create(&path)?;
    file.seek(SeekFrom::Start((2 * 70_000) << 20))?;
    file.write_all(&little_endian(&tail, 2))?;
    let data = Tokens::open(&path, Seq::size(70_000))?;
    fs::remove_file(&path)?;
    assert_eq!(data.count()?, (1 << 20) + 1);
    let (inputs, targets) = data.batch(&[1 << 20], &mut Rng::new(0))?;
    assert!(inputs.to_vec()? == tail[..70_000] && targets.to_vec()? == tail[1..]);
    Ok(())
}

#[test]
fn a_wrong_file_is_an_error_that_names_it_and_the_cause() -> Result<()> {
    let (folder, tokens) = (folder("token_errors"), stream(600, 50_257));
    let whole = llm_c(20_240_520, 1, &tokens, 2);
    let values = little_endian(&tokens, 2);
    let cases = [
        ("empty", vec![], "empty"),
        ("odd", values[..1199].to_vec(), "truncated"),
        ("cut_header", whole[..500].to_vec(), "inside its llm.c header"),
        ("cut_tokens", whole[..2000].to_vec(), "claims 1200 bytes of data, but it holds 976"),
        ("two_in_one", whole.repeat(2), "holds more"),
        ("later_version", llm_c(20_240_520, 2, &tokens, 2), "version 2"),
        ("cut_npy", npy("<u2", "False", "(601,)", &values), "truncated"),
        ("floats", npy("<f4", "False", "(300,)", &values), "not integers"),
        ("fortran", npy("<u2", "True", "(20, 30)", &values), "Fortran"),
        ("wide", little_endian(&stream(600, 128_256), 4), "TokenType::U32"),
        ("text", "Un café, s'il vous plaît.\r\n".repeat(20).into_bytes(), "looks like text"),
        ("pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n".to_vec(), "Git LFS"),
        ("gzipped", [&[0x1f, 0x8b, 8, 0], &values[..]].concat(), "archive"),
    ];
    for (name, bytes, cause) in cases {
        let message = error_message(Tokens::open(written(&folder, name, &bytes), Seq::size(4)));
        assert_contains(&message, &[name, cause]);
    }
    assert_contains(&error_message(Tokens::open(&folder, Seq::size(4))), &["token_errors", "folder"]);
    assert_contains(&error_message(Tokens::from_tokens(tokens, Seq::size(600))), &["600 tokens", "too few"]);
    assert_contains(&error_message(Tokens::from_tokens(0..9u8, Seq::size(0))), &["length", "at least 1"]);

    for (descr, bad) in [("<i8", -100), ("<u8", 1 << 32)] {
        let values: Vec<u8> = [1, 2, 3, bad, 5].into_iter().flat_map(i64::to_le_bytes).collect();
        let data =
            Tokens::open(written(&folder, "bad", &npy(descr, "False", "(5,)", &values)), Seq::size(2))?;
        assert_contains(&error_message(windows(data)), &["bad", "token number 3"]);
    }

    let path = written(&folder, "shrinking", &whole);
    let data = Tokens::open(&path, Seq::size(4))?;
    File::options().write(true).open(&path)?.set_len(1100)?;
    assert_contains(&error_message(windows(data)), &["shrinking", "has shrunk"]);
    Ok(())
}

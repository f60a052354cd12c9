//! Tells a file's format from its first bytes, and explains the files that people get by mistake.

use super::Parsed;
use super::stored::Stored;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Safetensors,
    ShardIndex,
    Npy,
    Zip,
    Idx,
    Gzip,
    Gguf,
}

pub(super) const NPY_MAGIC: &[u8] = b"\x93NUMPY";
pub(super) const PICKLE: &str = "it is a PyTorch or Python pickle, which only Python can read; save it with `safetensors.torch.save_file`";

pub(super) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

pub(super) fn format(bytes: &[u8]) -> Parsed<Format> {
    let text = without_bom(bytes).trim_ascii_start();
    let why = match bytes {
        [b'G', b'G', b'U', b'F', _, _, _, _, ..] if bytes[4..8] != [0; 4] => return Ok(Format::Gguf),
        // It has no magic number, and the length that it begins with may look like any other's.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return Ok(Format::Safetensors),
        [0x1f, 0x8b, ..] => return Ok(Format::Gzip),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => return Ok(Format::Zip),
        _ if bytes.starts_with(NPY_MAGIC) => return Ok(Format::Npy),
        &[0, 0, code, ..] if Stored::of_idx(code).is_some() => return Ok(Format::Idx),
        [] => "it is empty",
        [0x80, 2..=5, ..] => PICKLE,
        [0x89, b'H', b'D', b'F', ..] => "it is an HDF5 file; save its tensors as safetensors or npz",
        [_, _, _, _, _, _, _, _, b'{', b'"' | b'}', ..]
            if bytes[..8].iter().any(|byte| !(9..127).contains(byte)) =>
        {
            return Ok(Format::Safetensors);
        }
        _ if text.starts_with(b"{") => return Ok(Format::ShardIndex),
        _ => failed_download(bytes).unwrap_or(match bytes.len() {
            ..=8 => "it is truncated: it ends before any header does",
            _ => "it is not a safetensors, npy, npz or IDX file, or its first bytes are damaged",
        }),
    };
    Err(why.to_owned())
}

/// What a download has left in the place of the file, if it has.
pub(super) fn failed_download(bytes: &[u8]) -> Option<&'static str> {
    match without_bom(bytes).trim_ascii_start() {
        text if text.starts_with(b"version https://git-lfs") => {
            Some("it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
        }
        [b'<', b'!' | b'?' | b'h' | b'H', ..] => {
            Some("it is an HTML page, not the file itself; download it again from a direct link")
        }
        _ => None,
    }
}

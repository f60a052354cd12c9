//! How much a header or a config may hold. `docs/files.md` lists the limits.

use super::Parsed;
use crate::error::short_name;
pub(crate) use crate::shape::sizes::MAX_AXES;

/// In a file or in all shards of a model, and as many entries of metadata.
pub(crate) const MAX_TENSORS: usize = 1_000_000;
/// The bytes of JSON in a safetensors header, which is that format's own limit, in an index or in a config.
pub(crate) const MAX_JSON_BYTES: usize = 100_000_000;
/// With `.npy` after it, it still fits a zip archive.
const MAX_NAME_BYTES: usize = 65_000;

pub(super) fn check_axes(axes: usize) -> Parsed<()> {
    if axes > MAX_AXES {
        return Err(format!("its header claims a tensor of {axes} axes, and the limit is {MAX_AXES}"));
    }
    Ok(())
}

pub(crate) fn check_tensors(count: usize) -> Parsed<()> {
    if count > MAX_TENSORS {
        return Err(format!("it has more than {MAX_TENSORS} tensors, which is the limit"));
    }
    Ok(())
}

pub(super) fn check_name(name: &str) -> Parsed<()> {
    if name.len() > MAX_NAME_BYTES {
        return Err(format!(
            "`{}` is a name of {} bytes, and the limit is {MAX_NAME_BYTES}",
            short_name(name),
            name.len()
        ));
    }
    Ok(())
}

/// Fails if the lists and tables of `json` hold more than `limit` values in all. To be called before parsing, which
/// takes many times the text's memory, and aborts if there is none.
pub(crate) fn check_json(json: &[u8], limit: usize) -> Parsed<()> {
    if json.len() > MAX_JSON_BYTES {
        return Err(format!("it has more than {MAX_JSON_BYTES} bytes, which is the limit"));
    }
    let mut values = 0;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' if is_in_string => _ = bytes.next(),
            // Each value follows one of these.
            b',' | b'[' | b'{' if !is_in_string => values += 1,
            _ => {}
        }
        if values > limit {
            return Err(format!("it has more than {limit} values, which is the limit"));
        }
    }
    Ok(())
}

//! How a file may hold the head of a language model: not at all, as a copy of the embedding, or as its own.

use crate::io::TensorFile;
use crate::prelude::*;

/// A model that was saved without its head has no `prefix` before the names that begin with one of `parts`.
pub(super) fn with_prefix(file: &TensorFile, prefix: &str, parts: &[&str]) -> Result<TensorFile> {
    file.renamed(|name| {
        let is_bare = parts.iter().any(|part| name.starts_with(part));
        Some(if is_bare { format!("{prefix}{name}") } else { name.to_owned() })
    })
}

/// As in transformers, a tied `layer` gets weights of its own if its tensor `head` differs from `embedding`. Returns
/// the tensors to load, without a mere copy.
pub(super) fn untie_if_different<I: Dim, O: Dim>(
    layer: &mut Dense<I, O>,
    file: TensorFile,
    [embedding, head]: [&str; 2],
) -> Result<TensorFile> {
    let (Some(a), Some(b)) = (file.entry(embedding), file.entry(head)) else { return Ok(file) };
    if !a.differs_from(b)? {
        return file.renamed(|name| (name != head).then(|| name.to_owned()));
    }
    layer.weight = layer.weight.duplicate();
    Ok(file)
}

//! Patterns that choose parts of a model by path.

use crate::error::{Error, Result};

/// Fails if a pattern matches none of `paths`, which is most likely a typo.
pub(crate) fn check_patterns<'a>(
    patterns: &[String],
    paths: impl Iterator<Item = &'a String> + Clone,
) -> Result<()> {
    Error::check_setting("the number of patterns", 0.0, !patterns.is_empty(), "at least 1")?;
    match patterns.iter().find(|pattern| !paths.clone().any(|path| matches(pattern, path))) {
        Some(pattern) => Err(Error::pattern(pattern.clone(), paths.take(1).cloned().collect())),
        None => Ok(()),
    }
}

/// Whether `pattern` stands for `path`, or for the part of it before some dot.
pub(crate) fn matches(pattern: &str, path: &str) -> bool {
    let mut ends = path.match_indices('.').map(|(dot, _)| dot).chain([path.len()]);
    ends.any(|end| matches_whole(pattern, &path[..end]))
}

fn matches_whole(pattern: &str, text: &str) -> bool {
    let Some(((first, rest), (_, last))) = pattern.split_once('*').zip(pattern.rsplit_once('*')) else {
        return pattern == text;
    };
    let between = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    let mut middle = rest[..rest.len() - last.len()].split('*');
    between.and_then(|text| middle.try_fold(text, |text, piece| Some(text.split_once(piece)?.1))).is_some()
}

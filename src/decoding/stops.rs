//! Finds stop strings in a text that comes piece by piece.

use crate::error::{Error, Result};

const MAX_STOP_STRINGS: usize = 64;
const MAX_BYTES: usize = 1024;

pub(super) fn check(stops: &[String]) -> Result<()> {
    if stops.len() > MAX_STOP_STRINGS {
        return Err(Error::invalid_input(format_args!(
            "a request may have {MAX_STOP_STRINGS} stop strings, but has {}",
            stops.len()
        )));
    }
    match stops.iter().find(|stop| !(1..=MAX_BYTES).contains(&stop.len())) {
        Some(stop) => Err(Error::invalid_input(format_args!(
            "a stop string must have from 1 to {MAX_BYTES} bytes, but one has {}",
            stop.len()
        ))),
        None => Ok(()),
    }
}

/// Moves to `settled` the start of `held` that is no part of a stop string, whatever follows. Gives the stop string that is
/// complete first, if any is, so it does not matter where the pieces end.
pub(super) fn settle<'s>(held: &mut String, settled: &mut String, stops: &'s [String]) -> Option<&'s str> {
    let found = stops.iter().filter_map(|stop| Some((held.find(stop)?, stop)));
    if let Some((start, stop)) = found.min_by_key(|&(start, stop)| (start + stop.len(), start)) {
        settled.push_str(&held[..start]);
        held.clear();
        return Some(stop);
    }
    let begins_a_stop = |&start: &usize| stops.iter().any(|stop| stop.starts_with(&held[start..]));
    let end = held.char_indices().map(|(start, _)| start).find(begins_a_stop).unwrap_or(held.len());
    settled.extend(held.drain(..end));
    None
}

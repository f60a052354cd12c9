//! Tells the user of faults that cost only speed, which nothing else would show.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Mutex;

use super::lock;

/// Prints `what` with its `cause`, unless the process has printed `what` before.
pub(super) fn warn_once(what: &str, cause: impl Display) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = lock(&PRINTED).insert(what.to_owned());
    if is_new {
        log::warn!("{what}: {cause}");
    }
}

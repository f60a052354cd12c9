//! Counts the bytes that are in use, on the host and on GPUs.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::backend::profile;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

pub(in crate::backend) fn live_bytes() -> usize {
    LIVE_BYTES.load(Relaxed)
}

/// Bytes that count as held for as long as this lives.
pub(in crate::backend) struct Counted(pub(super) usize);

impl Counted {
    pub fn new(bytes: usize) -> Self {
        let live = LIVE_BYTES.fetch_add(bytes, Relaxed) + bytes;
        profile::note(|profile| profile.peak_bytes = profile.peak_bytes.max(live));
        Self(bytes)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE_BYTES.fetch_sub(self.0, Relaxed);
    }
}

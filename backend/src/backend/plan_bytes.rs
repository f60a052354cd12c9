//! Counts the host's memory that plans take, for the profile and for the plan cache.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::profile;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

pub(super) fn live() -> usize {
    LIVE_BYTES.load(Relaxed)
}

/// Bytes that count as a plan's for as long as this lives.
pub struct PlanBytes(usize);

impl PlanBytes {
    pub fn new(bytes: usize) -> Self {
        let live = LIVE_BYTES.fetch_add(bytes, Relaxed) + bytes;
        profile::note(|profile| profile.plan_bytes = profile.plan_bytes.max(live));
        Self(bytes)
    }

    pub fn get(&self) -> usize {
        self.0
    }
}

impl Drop for PlanBytes {
    fn drop(&mut self) {
        LIVE_BYTES.fetch_sub(self.0, Relaxed);
    }
}

//! The randomness that a layer draws on as it trains.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use super::{Item, Module, Visitor, tracer};
use crate::graph::Key;
use crate::tensor::Rng;

/// A seed and a count of draws, so that `forward` can draw through `&self`.
#[derive(Debug)]
pub(crate) struct Stream(Arc<Source>);

#[derive(Debug)]
pub(super) struct Source {
    seed: AtomicU64,
    draws: AtomicU64,
    /// The number of clones, and the draws before the last of them.
    clones: Mutex<(u64, u64)>,
}

impl Source {
    pub fn draw(&self) -> u64 {
        Rng::new(self.seed.load(Relaxed)).skipped(self.draws.fetch_add(1, Relaxed)).next_u64()
    }

    /// Takes back a draw.
    pub fn rewind(&self) {
        self.draws.fetch_sub(1, Relaxed);
    }
}

impl Stream {
    pub fn new(rng: &mut Rng) -> Self {
        Self(Arc::new(Source { seed: rng.next_u64().into(), draws: 0.into(), clones: Mutex::default() }))
    }

    pub fn key(&self) -> Key {
        tracer::draw_key(&self.0)
    }

    /// The seed and the count.
    pub fn state(&self) -> [u64; 2] {
        [&self.0.seed, &self.0.draws].map(|number| number.load(Relaxed))
    }

    pub fn set_state(&self, [seed, draws]: [u64; 2]) {
        self.0.seed.store(seed, Relaxed);
        self.0.draws.store(draws, Relaxed);
        *self.0.clones.lock().unwrap_or_else(PoisonError::into_inner) = (0, draws);
    }

    /// Another handle on the same stream.
    pub fn shared(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Each clone has a seed of its own, and the original's draws stay as they would have been.
impl Clone for Stream {
    fn clone(&self) -> Self {
        let [seed, draws] = self.state();
        let mut clones = self.0.clones.lock().unwrap_or_else(PoisonError::into_inner);
        // The count starts again after each draw, so that a resumed run, which knows only the state, makes the same clones.
        let earlier = if clones.1 == draws { clones.0 } else { 0 };
        *clones = (earlier + 1, draws);
        // Ranks take their seeds from the complement of this one, and masks their keys from the seed itself.
        let here = Rng::new(seed.rotate_left(32) ^ 1).skipped(draws).next_u64();
        Self::new(&mut Rng::new(here).skipped(earlier))
    }
}

impl Module for Stream {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.item(Item::Stream(self));
    }
}

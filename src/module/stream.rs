//! The randomness that a layer draws on as it trains.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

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
        Self::at([rng.next_u64(), 0])
    }

    fn at([seed, draws]: [u64; 2]) -> Self {
        Self(Arc::new(Source { seed: seed.into(), draws: draws.into() }))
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
    }

    /// Another handle on the same stream.
    pub fn shared(&self) -> Self {
        Self(self.0.clone())
    }
}

/// The copy goes on from the same place by itself.
impl Clone for Stream {
    fn clone(&self) -> Self {
        Self::at(self.state())
    }
}

impl Module for Stream {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.item(Item::Stream(self));
    }
}

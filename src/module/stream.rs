//! The randomness that a layer draws on as it trains.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::{Item, Module, Visitor, trace};
use crate::graph::Key;
use crate::tensor::Rng;

/// A seed and a count of draws, so that `forward` can draw through `&self`, and whether it should.
#[derive(Debug)]
pub(crate) struct Stream {
    source: Arc<Source>,
    training: AtomicBool,
}

#[derive(Debug)]
pub(super) struct Source {
    start: Rng,
    draws: AtomicU64,
}

impl Source {
    pub fn draw(&self) -> u64 {
        self.start.skipped(self.draws.fetch_add(1, Relaxed)).next_u64()
    }
}

impl Stream {
    pub fn new(rng: &mut Rng) -> Self {
        let source = Source { start: Rng::new(rng.next_u64()), draws: AtomicU64::new(0) };
        Self { source: Arc::new(source), training: AtomicBool::new(true) }
    }

    /// The next key, or `None` in evaluation mode.
    pub fn key(&self) -> Option<Key> {
        self.training.load(Relaxed).then(|| trace::draw_key(&self.source))
    }

    pub(super) fn set_training(&self, training: bool) {
        self.training.store(training, Relaxed);
    }
}

/// The copy goes on from the same place by itself.
impl Clone for Stream {
    fn clone(&self) -> Self {
        let source =
            Source { start: self.source.start.clone(), draws: self.source.draws.load(Relaxed).into() };
        Self { source: Arc::new(source), training: self.training.load(Relaxed).into() }
    }
}

impl Module for Stream {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.item(Item::Stream(self));
    }
}

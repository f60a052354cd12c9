//! A dataset whose batches pass through a function.

use std::fmt;
use std::sync::Arc;

use super::Dataset;
use super::batches::moved_to;
use crate::backend::Device;
use crate::error::Result;
use crate::tensor::{Rng, Tensors};

/// What [`Dataset::transformed`] gives: the examples of `D`, in batches `Y`.
///
/// The function is no part of its type, so a [`Trainer`](super::Trainer) can train with one and validate with another.
pub struct Transformed<D: Dataset, Y> {
    data: D,
    transform: Arc<dyn Fn(D::Batch, &mut Rng) -> Y + Send + Sync>,
}

impl<D: Dataset, Y> Transformed<D, Y> {
    pub(super) fn new(data: D, transform: impl Fn(D::Batch, &mut Rng) -> Y + Send + Sync + 'static) -> Self {
        Self { data, transform: Arc::new(transform) }
    }
}

impl<D: Dataset, Y: Tensors<Owned = Y>> Dataset for Transformed<D, Y> {
    type Batch = Y;

    fn count(&self) -> Result<usize> {
        self.data.count()
    }

    fn batch(&self, examples: &[usize], rng: &mut Rng) -> Result<Y> {
        let batch = self.data.batch(examples, rng)?;
        Ok((self.transform)(batch, rng))
    }

    fn batch_to_device(&self, batch: Y, device: Device) -> Result<Y> {
        moved_to(&batch, device)
    }
}

impl<D: Dataset + Clone, Y> Clone for Transformed<D, Y> {
    fn clone(&self) -> Self {
        Self { data: self.data.clone(), transform: self.transform.clone() }
    }
}

impl<D: Dataset, Y> fmt::Debug for Transformed<D, Y> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transformed").finish_non_exhaustive()
    }
}

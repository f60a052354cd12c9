//! A loss or a metric over many batches, and what each batch weighs in it.

use super::Cluster;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::DType;
use crate::nn::label_counts;
use crate::tensor::Tensor;

/// Over examples or labels, so that a batch with fewer counts for less.
#[derive(Clone, Default)]
pub(super) struct Mean {
    pub sum: f64,
    pub count: usize,
}

impl Mean {
    /// Adds a batch, given this rank's mean over its share of it.
    pub fn add(&mut self, mean: f64, count: usize, cluster: &Cluster) -> Result<()> {
        let (mean, count) = cluster.mean_and_count(mean, count)?;
        // The mean of nothing is NaN, which no weight of 0 would take out.
        if count > 0 {
            self.sum += mean * count as f64;
            self.count = self.count.saturating_add(count);
        }
        Ok(())
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.count as f64
    }
}

/// The size of this rank's share of a batch.
#[derive(Clone, Copy)]
pub(super) enum Share {
    Examples(usize),
    /// As `Trainer::count_by` gives it.
    Counted(usize),
}

impl Share {
    pub fn of<B>(
        batch: &B,
        examples: usize,
        count: Option<&(dyn Fn(&B) -> Tensor<()> + '_)>,
    ) -> Result<Self> {
        // The batch of a rank without examples is only a stand-in.
        let Some(count) = count.filter(|_| examples > 0) else { return Ok(Self::Examples(examples)) };
        let count = f64::from(count(batch).item()?);
        let is_whole = count.fract() == 0.0 && (0.0..1e15).contains(&count);
        Error::check_setting(
            "what `count_by` gives",
            count,
            is_whole,
            "a whole number from 0 to below 1e15",
        )?;
        Ok(Self::Counted(count as usize))
    }

    pub fn size(self) -> usize {
        let (Self::Examples(size) | Self::Counted(size)) = self;
        size
    }
}

/// A loss or a metric of one batch.
pub(super) struct Measured {
    pub value: Tensor<()>,
    pub label_counts: Vec<Node>,
}

impl Measured {
    pub fn of(measure: impl FnOnce() -> Result<Tensor<()>>) -> Result<Self> {
        let (value, label_counts) = label_counts(measure);
        Ok(Self { value: value?, label_counts })
    }

    /// What it is a mean over: the user's count, else the labels that its loss does not ignore, else the examples.
    pub fn count(&self, share: Share) -> usize {
        let Share::Examples(examples @ 1..) = share else { return share.size() };
        // A count within a function that is being traced has no value.
        let read = |count: &Node| Tensor::<()>::wrap(count.cast(DType::F32)).item().ok();
        let counts: Vec<f32> = self.label_counts.iter().filter_map(read).collect();
        match counts[..] {
            [labels] => labels as usize,
            _ if counts.contains(&0.0) => 0,
            _ => examples,
        }
    }
}

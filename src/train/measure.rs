//! A loss or a metric over many batches, and what each batch weighs in it.

use super::Cluster;
use crate::error::{Error, Result};
use crate::graph::{Node, divisor_values};
use crate::tensor::Tensor;

/// Over examples or labels, so that a batch with fewer counts for less.
#[derive(Clone, Default)]
pub(super) struct Mean {
    pub sum: f64,
    pub weight: f64,
}

impl Mean {
    /// Adds a batch, given this rank's mean over its share of it.
    pub fn add(&mut self, mean: f64, weight: f64, cluster: &Cluster) -> Result<()> {
        let (mean, weight) = cluster.mean_and_weight(mean, weight)?;
        // The mean of nothing is NaN, which no weight of 0 would take out.
        if weight > 0.0 {
            self.sum += mean * weight;
            self.weight += weight;
        }
        Ok(())
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.weight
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
    pub divisors: Vec<Node>,
}

impl Measured {
    pub fn of(value: Tensor<()>) -> Self {
        Self { divisors: value.node().divisors(), value }
    }

    /// What it is a mean over: the user's count, else the labels that count in its loss, else the examples. It has
    /// several of those if it has losses with different divisors.
    fn divisors(&self, share: Share) -> Vec<f64> {
        match share {
            Share::Examples(examples) => divisor_values(&self.divisors, examples),
            Share::Counted(count) => vec![count as f64],
        }
    }

    /// What it weighs in a logged mean.
    pub fn weight(&self, share: Share) -> f64 {
        match self.divisors(share)[..] {
            [only] => only,
            ref several if several.contains(&0.0) => 0.0,
            _ => share.size() as f64,
        }
    }

    /// What its gradient weighs in a step on several batches or ranks.
    pub fn gradient_weight(&self, share: Share) -> Result<f64> {
        match self.divisors(share)[..] {
            [first, second, ..] => Err(Error::unsupported(format!(
                "the loss adds a mean over {first} labels or examples to one over {second}, so no weight for each batch \
                 gives the step of one large batch; say with `Trainer::count_by` what a batch weighs"
            ))),
            ref only => Ok(only[0]),
        }
    }
}

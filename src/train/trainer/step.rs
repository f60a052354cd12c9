//! One step of the optimizer, on batches that are accumulated or shared among ranks.

use std::ops::Range;

use super::{Minimized, Trainer};
use crate::error::Result;
use crate::module::{Grads, Module};
use crate::optim::UpdateRule;
use crate::train::measure::{Mean, Share};
use crate::train::{Cluster, Dataset};

impl<M: Module + ?Sized, R: UpdateRule, D: Dataset> Trainer<'_, M, R, D> {
    /// Takes one step on `batches`, which have these `indices` in the epoch, and adds their losses to `mean`.
    /// Returns the step's own loss, or `None` if nothing in them counts.
    pub(super) fn step(
        &mut self,
        indices: Range<usize>,
        batches: impl Iterator<Item = Result<D::Batch>>,
        objective: &mut Minimized<M, R, D>,
        mean: &mut Mean,
        cluster: &Cluster,
    ) -> Result<Option<f64>> {
        let own_examples = |index| cluster.share(self.batches.order.size_of(index)).len();
        let is_accumulated = indices.len() > 1;
        // Counts are known only once their batches have been fetched, so their total divides the sum afterwards.
        let divisor =
            if self.count.is_some() { 1 } else { indices.clone().map(own_examples).sum::<usize>().max(1) };
        let mut losses = Vec::new();
        let mut sum = None::<Grads>;
        let mut total_weight = 0.0;
        for (index, batch) in indices.zip(batches) {
            let batch = batch?;
            let share = Share::of(&batch, own_examples(index), self.count.as_deref())?;
            if !is_accumulated && cluster.ranks() == 1 && share.size() > 0 {
                let loss = objective.step(self.model, self.optimizer, &batch)?;
                let value = loss.value.item()?.into();
                mean.add(value, loss.weight(share), cluster)?;
                return Ok(Some(value));
            }
            let (loss, mut grads) = objective.gradients(self.model, self.optimizer, &batch)?;
            let weight = loss.gradient_weight(share)?;
            total_weight += weight;
            grads.reweigh(weight, if is_accumulated { divisor } else { share.size() } as f64);
            match &mut sum {
                Some(sum) => {
                    if !self.optimizer.core.detects_anomalies {
                        sum.eval()?;
                    }
                    sum.accumulate(grads)?;
                }
                None => sum = Some(grads),
            }
            losses.push((loss, share));
        }
        let mut sum = sum.expect("a step has a batch");
        let total = losses.iter().fold(0, |total: usize, (_, share)| total.saturating_add(share.size()));
        if self.count.is_some() {
            if !cluster.any(total > 0)? {
                return Ok(None);
            }
            if is_accumulated {
                sum.scale(1.0 / total.max(1) as f64);
            }
        }
        let grads = cluster.average_by_weight(&*self.model, sum, total, total_weight)?;
        self.optimizer.step(self.model, grads)?;
        let mut own = Mean::default();
        for (loss, share) in losses {
            own.add(loss.value.item()?.into(), loss.weight(share), cluster)?;
        }
        mean.sum += own.sum;
        mean.weight += own.weight;
        Ok(Some(own.mean()))
    }
}

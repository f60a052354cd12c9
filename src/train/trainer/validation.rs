//! The loss and the metrics on the validation data.

use super::{Measure, Trainer, shares};
use crate::error::Result;
use crate::module::{Module, device_of, evaluating};
use crate::optim::UpdateRule;
use crate::tensor::eval;
use crate::train::measure::{Mean, Measured, Share};
use crate::train::{Cluster, Dataset};

impl<M: Module + ?Sized, R: UpdateRule, D: Dataset> Trainer<'_, M, R, D> {
    /// The loss and each metric, or nothing without validation data.
    pub(super) fn validate(&mut self, loss: &Measure<M, D>, cluster: &Cluster) -> Result<Vec<f64>> {
        let Some(batches) = self.validation else { return Ok(Vec::new()) };
        let mut means = vec![Mean::default(); 1 + self.metrics.len()];
        let model = self.average.as_mut().map_or(&mut *self.model, |average| &mut *average.model);
        evaluating(model, |model| {
            for (index, batch) in shares(batches, 0, 0, cluster, device_of(model)).enumerate() {
                let batch = batch?;
                let examples = cluster.share(batches.order.size_of(index)).len();
                let share = Share::of(&batch, examples, self.count.as_deref())?;
                let mut measures = vec![Measured::of(loss(model, &batch)?)];
                for (_, metric) in &self.metrics {
                    measures.push(Measured::of(metric(model, &batch)?));
                }
                // In one plan, they share the forward pass.
                eval(measures.iter().map(|measure| measure.value.clone()).collect::<Vec<_>>())?;
                let has_no_labels = measures[0].weight(share) == 0.0;
                for (mean, measure) in means.iter_mut().zip(measures) {
                    let value = f64::from(measure.value.item()?);
                    // A metric of one's own over the labels that count, such as an accuracy, is then 0 / 0.
                    let weight = if has_no_labels && value.is_nan() { 0.0 } else { measure.weight(share) };
                    mean.add(value, weight, cluster)?;
                }
            }
            Ok(means.iter().map(Mean::mean).collect())
        })
    }
}

//! Which epoch is the best so far. It follows from the history alone, so a resumed run knows it too.

use std::path::PathBuf;

use crate::train::History;

#[derive(Default)]
pub(super) struct Monitor {
    /// `None` for the validation loss, or without validation the training loss.
    pub measure: Option<String>,
    pub wants_highest: bool,
    /// So many epochs in a row may fail to beat the best.
    pub patience: Option<usize>,
    pub best_path: Option<PathBuf>,
}

impl Monitor {
    pub fn measure(&self, has_validation: bool) -> &str {
        self.measure.as_deref().unwrap_or(if has_validation { "validation_loss" } else { "loss" })
    }

    /// The epochs since the first one with the best value. NaN is never the best.
    pub fn epochs_since_best(&self, history: &History, has_validation: bool) -> usize {
        let mut best = None;
        let mut since = 0;
        for value in history.get(self.measure(has_validation)).unwrap_or_default() {
            let is_better = |best: f64| if self.wants_highest { value > best } else { value < best };
            if !value.is_nan() && best.is_none_or(is_better) {
                (best, since) = (Some(value), 0);
            } else {
                since += 1;
            }
        }
        since
    }
}

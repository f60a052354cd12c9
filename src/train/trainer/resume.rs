//! Saving a run's checkpoint, and going on from it.

use std::io::ErrorKind;
use std::path::Path;

use super::Trainer;
use crate::error::{Error, Result};
use crate::module::Module;
use crate::optim::UpdateRule;
use crate::train::checkpoint::{Parts, write};
use crate::train::run::Run;
use crate::train::{Checkpoint, Dataset};

impl<M: Module + ?Sized, R: UpdateRule, D: Dataset> Trainer<'_, M, R, D> {
    /// The run that the checkpoint holds, or a new one if there is none.
    pub(super) fn resume(&mut self) -> Result<Run> {
        let new_run = Run { subject: self.subject.clone(), ..Run::default() };
        let Some((path, _)) = &self.checkpoint else { return Ok(new_run) };
        let checkpoint = match Checkpoint::open(path) {
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => return Ok(new_run),
            opened => opened?,
        };
        let run = Run::of(checkpoint.progress(), &self.subject, self.batches.order, path)?;
        let core = &self.optimizer.core;
        let settings = (core.learning_rate, core.group_scale, core.schedule.clone());
        let has_average = checkpoint.has_average();
        if has_average && self.average.is_none() {
            return Err(Error::file(
                path,
                "it holds a moving average; give the trainer an `ema`, or a new path",
            ));
        }
        let parts = Parts::of(self.model).with_average(self.averaged_model().filter(|_| has_average));
        checkpoint.restore_parts(parts, &self.optimizer.rule, &mut self.optimizer.core)?;
        if let Some(average) = &mut self.average {
            average.take_narrow_weights(self.model);
            if !has_average {
                average.restart(self.model)?;
            }
        }
        let core = &mut self.optimizer.core;
        (core.learning_rate, core.group_scale, core.schedule) = settings;
        self.log.say(&format!("resuming from {} after step {}", path.display(), self.optimizer.steps()));
        Ok(run)
    }

    pub(super) fn save(&self, run: &Run) -> Result<()> {
        let Some((path, _)) = self.checkpoint.as_ref().filter(|_| self.is_first_rank()) else {
            return Ok(());
        };
        let parts = Parts::of(self.model).with_average(self.averaged_model());
        write(path, &parts, &self.optimizer.rule, &self.optimizer.core, &run.to_progress(self.batches.order))
    }

    /// Its weights are those that were validated.
    pub(super) fn save_best(&self, path: &Path, run: &Run) -> Result<()> {
        if !self.is_first_rank() {
            return Ok(());
        }
        let mut core = self.optimizer.core.clone();
        let mut parts = Parts::of(self.model);
        if let Some(average) = self.averaged_model() {
            parts = parts.with_weights_of(average, &mut core);
        }
        write(path, &parts, &self.optimizer.rule, &core, &run.to_progress(self.batches.order))
    }

    fn averaged_model(&self) -> Option<&M> {
        self.average.as_ref().map(|average| &*average.model)
    }

    fn is_first_rank(&self) -> bool {
        self.cluster.is_none_or(|cluster| cluster.rank() == 0)
    }
}

//! Saving a run's checkpoint, and going on from it.

use std::io::ErrorKind;

use super::Trainer;
use crate::error::{Error, Result};
use crate::module::Module;
use crate::optim::UpdateRule;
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
        let settings = (self.optimizer.core.learning_rate, self.optimizer.core.schedule.clone());
        checkpoint.restore(self.model, self.optimizer)?;
        (self.optimizer.core.learning_rate, self.optimizer.core.schedule) = settings;
        self.log.say(&format!("resuming from {} after step {}", path.display(), self.optimizer.steps()));
        Ok(run)
    }

    pub(super) fn save(&self, run: &Run) -> Result<()> {
        let is_first = self.cluster.is_none_or(|cluster| cluster.rank() == 0);
        let Some((path, _)) = self.checkpoint.as_ref().filter(|_| is_first) else { return Ok(()) };
        Checkpoint::save(path, &*self.model, self.optimizer, &run.to_progress(self.batches.order))
    }
}

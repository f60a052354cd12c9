//! A run from its start to its end: epochs, batches, and when to log and save.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use indicatif::ProgressBar;

use super::hooks::After;
use super::{Measure, Minimized, Trainer, shares};
use crate::error::Result;
use crate::io::require_writable;
use crate::module::{Module, device_of};
use crate::optim::UpdateRule;
use crate::train::log::Log;
use crate::train::measure::Mean;
use crate::train::run::Run;
use crate::train::{Cluster, Dataset, History};

impl<M: Module + ?Sized, R: UpdateRule, D: Dataset> Trainer<'_, M, R, D> {
    /// `loss` is that of `objective`, for validation.
    pub(super) fn minimize(
        mut self,
        objective: &mut Minimized<M, R, D>,
        loss: &Measure<M, D>,
    ) -> Result<History> {
        self.check()?;
        let alone = Cluster::alone();
        let cluster = self.cluster.unwrap_or(&alone);
        if cluster.rank() > 0 {
            self.log = Log::silent();
        }
        // This also waits for rank 0, which may still be saving the end of an earlier run.
        cluster.require_same("data and settings", self.describe())?;
        let mut run = self.resume()?;
        let rule = self.optimizer.rule.built_in().map_or(String::new(), |rule| format!(" by {:?}", rule.0));
        cluster.require_same("checkpoint and optimizer", format_args!("{:?}{rule}", self.optimizer))?;
        cluster.broadcast(self.model)?;
        if let Some(average) = &mut self.average {
            cluster.broadcast(average.model)?;
        }
        // Now, so that a path that cannot be written shows before any work is at stake.
        self.save(&run)?;
        if let Some(path) = self.monitor.best_path.as_ref().filter(|_| cluster.rank() == 0) {
            require_writable(path)?;
        }
        self.log.write(&run.history)?;
        let trained = self.train(&mut run, objective, loss, cluster);
        // After an error too, since the chart may show its cause.
        let drawn = self.log.draw(&run.history);
        trained.and(drawn).map(|()| run.history)
    }

    /// The epochs that are left.
    fn train(
        &mut self,
        run: &mut Run,
        objective: &mut Minimized<M, R, D>,
        loss: &Measure<M, D>,
        cluster: &Cluster,
    ) -> Result<()> {
        self.call_hooks(After::Resuming, f64::NAN, run, objective);
        let per_epoch = self.batches.len();
        let done = run.history.len().saturating_mul(per_epoch).saturating_add(run.batch);
        let bar = self.log.bar(self.epochs.saturating_mul(per_epoch), done);
        while run.history.len() < self.epochs && self.train_epoch(run, objective, &bar, cluster)? {
            let training_loss = run.loss.mean();
            let mut values = vec![training_loss, self.optimizer.scheduled_rate()];
            values.extend(self.validate(loss, cluster)?);
            let measures: Vec<(&str, f64)> = self.measure_names().zip(values).collect();
            self.log.announce(run.history.len() + 1, &measures, &bar);
            run.history.push(measures);
            (run.batch, run.loss) = (0, Mean::default());
            if let Err(error) = self.log.write(&run.history).and_then(|()| self.keep_if_best(run)) {
                return self.save(run).and(Err(error));
            }
            self.call_hooks(After::Epoch, training_loss, run, objective);
            // A resumed run must know of the best epoch, or it would put an earlier one in its place.
            if self.best_path(run).is_some() {
                self.save(run)?;
            }
        }
        let saved = self.save(run).and(self.require_sound_hooks(cluster));
        // A rule of the user's may have settings that differ between the ranks.
        saved.and(cluster.require_same_weights(&*self.model))
    }

    fn epochs_since_best(&self, run: &Run) -> usize {
        self.monitor.epochs_since_best(&run.history, self.validation.is_some())
    }

    /// Where to keep the last epoch, if that is the best.
    fn best_path(&self, run: &Run) -> Option<&Path> {
        self.monitor.best_path.as_deref().filter(|_| self.epochs_since_best(run) == 0)
    }

    fn keep_if_best(&self, run: &Run) -> Result<()> {
        self.best_path(run).map_or(Ok(()), |path| self.save_best(path, run))
    }

    /// Whether it reached the end of the epoch.
    fn train_epoch(
        &mut self,
        run: &mut Run,
        objective: &mut Minimized<M, R, D>,
        bar: &ProgressBar,
        cluster: &Cluster,
    ) -> Result<bool> {
        if self.monitor.patience.is_some_and(|patience| self.epochs_since_best(run) >= patience) {
            let measure = self.monitor.measure(self.validation.is_some());
            let best = run.history.len() - self.epochs_since_best(run);
            bar.suspend(|| {
                self.log.say(&format!("stopping early: {measure} has not improved since epoch {best}"))
            });
            self.is_stopping = true;
        }
        let all = self.batches;
        let mut batches = shares(all, run.history.len(), run.batch, cluster, device_of(self.model));
        while run.batch < all.len() {
            if cluster.any(self.is_stopping || self.stop.is_some_and(|flag| flag.load(Relaxed)))? {
                return Ok(false);
            }
            let taken = self.accumulated.min(all.len() - run.batch);
            let loss =
                self.step(run.batch..run.batch + taken, &mut batches, objective, &mut run.loss, cluster)?;
            run.batch += taken;
            bar.set_message(format!("epoch {}, loss {:.4}", run.history.len() + 1, run.loss.mean()));
            bar.inc(taken as u64);
            let Some(loss) = loss else { continue };
            if let Some(average) = &mut self.average {
                average.update(self.model)?;
            }
            self.call_hooks(After::Step, loss, run, objective);
            let is_due = |&(_, every): &(PathBuf, u64)| self.optimizer.steps().is_multiple_of(every);
            if self.checkpoint.as_ref().is_some_and(is_due) {
                self.save(run)?;
            }
        }
        Ok(true)
    }
}

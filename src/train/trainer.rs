//! The training loop.

use std::io;
use std::ops::Range;
use std::panic::Location;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use indicatif::ProgressBar;

use super::log::Log;
use super::measure::{Mean, Measured, Share};
use super::objective::{Objective, Rebuilt, compiled};
use super::run::Run;
use super::{Batches, Checkpoint, Cluster, Dataset, History, Verbosity};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::module::{Grads, Module, device_of, evaluating};
use crate::optim::{Optimizer, UpdateRule};
use crate::tensor::{Tensor, Tensors, eval};

type Measure<'a, M, D> = dyn Fn(&M, &<D as Dataset>::Batch) -> Result<Tensor<()>> + 'a;
type Minimized<'a, M, R, D> = dyn Objective<M, R, <D as Dataset>::Batch> + 'a;
type Count<'a, D> = dyn Fn(&<D as Dataset>::Batch) -> Tensor<()> + 'a;

/// A training loop with validation, logs and checkpoints.
///
/// ```
/// # use shapewise::prelude::*;
/// dim!(Batch);
/// let rng = &mut Rng::new(0);
/// let x = Tensor::<_>::normal_sized(sizes![Batch::size(100), 2], rng);
/// let y = x.sum_keep::<-1>();
/// let batches = Batches::new((x, y), 16)?.shuffled(0);
///
/// let (mut model, mut optimizer) = (Linear::<2, 1>::new(rng), Sgd::new(0.1));
/// let history = Trainer::new(&mut model, &mut optimizer, &batches)
///     .epochs(5)
///     .fit(|model, (x, y)| mse_loss(&model.forward(x), y))?;
/// assert!(history.get("loss").unwrap()[4] < 1e-3);
/// # Ok::<(), Error>(())
/// ```
pub struct Trainer<'a, M: ?Sized, R, D: Dataset> {
    model: &'a mut M,
    optimizer: &'a mut Optimizer<R>,
    batches: &'a Batches<D>,
    validation: Option<&'a Batches<D>>,
    metrics: Vec<(String, Box<Measure<'a, M, D>>)>,
    count: Option<Box<Count<'a, D>>>,
    epochs: usize,
    accumulated: usize,
    checkpoint: Option<(PathBuf, u64)>,
    stop: Option<&'a AtomicBool>,
    cluster: Option<&'a Cluster>,
    log: Log,
    /// Where the user has made it, for errors.
    site: &'static Location<'static>,
    /// A description that a checkpoint must share, for models whose tensors do not tell them apart.
    pub(crate) subject: String,
}

crate::opaque::debug_as_name!([M: ?Sized, R, D: Dataset] Trainer<'_, M, R, D>);

impl<'a, M: Module + ?Sized, R: UpdateRule, D: Dataset> Trainer<'a, M, R, D> {
    /// For one epoch of `batches`. The model trains in the mode that it is in, and each batch goes to its device.
    #[track_caller]
    pub fn new(model: &'a mut M, optimizer: &'a mut Optimizer<R>, batches: &'a Batches<D>) -> Self {
        Self {
            model,
            optimizer,
            batches,
            validation: None,
            metrics: Vec::new(),
            count: None,
            epochs: 1,
            accumulated: 1,
            checkpoint: None,
            stop: None,
            cluster: None,
            log: Log::default(),
            site: Location::caller(),
            subject: "a typed model".to_owned(),
        }
    }

    /// The total, which counts those that a checkpoint has done.
    #[must_use]
    pub fn epochs(self, epochs: usize) -> Self {
        Self { epochs, ..self }
    }

    /// Takes one step for this many batches, as on one large batch, and holds one at a time. A batch weighs by its
    /// examples, or under a [`CrossEntropy`](crate::nn::CrossEntropy) by the labels that count.
    #[must_use]
    pub fn accumulate(self, batches: usize) -> Self {
        Self { accumulated: batches, ..self }
    }

    /// Says how many things the loss and the metrics of a batch are a mean over, where those are not its examples:
    /// the positions of a mask of one's own, for instance. Accumulated batches and the shares of ranks then weigh by that,
    /// so the step is that of one large batch. No step is taken where nothing counts.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// dim!(Batch);
    /// const PADDING: i64 = -100;
    /// let x = Tensor::<shape![Batch, 3, 1]>::zeros_sized(sizes![Batch::size(2), 3, 1]);
    /// let labels = Tensor::<shape![Batch, 3], i64>::from_vec(vec![0, 0, 0, 1, PADDING, PADDING], [2, 3])?;
    /// let batches = Batches::new((x, labels), 1)?;
    ///
    /// let mut model = Linear::<1, 2>::new(&mut Rng::new(0));
    /// let options = CrossEntropy::new().ignore_index(PADDING);
    /// Trainer::new(&mut model, &mut Sgd::new(1.0), &batches)
    ///     .accumulate(2)
    ///     .count_by(|(_, labels)| labels.ne(PADDING).cast::<f32>().sum_all())
    ///     .fit(|model, (x, labels)| options.loss(&model.forward(x), labels))?;
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn count_by(self, count: impl Fn(&D::Batch) -> Tensor<()> + 'a) -> Self {
        Self { count: Some(Box::new(count)), ..self }
    }

    /// After each epoch, measures the loss and the metrics on these, in evaluation mode.
    #[must_use]
    pub fn validate_on(self, batches: &'a Batches<D>) -> Self {
        Self { validation: Some(batches), ..self }
    }

    /// Something more to measure on the validation data, as a mean over a batch.
    #[must_use]
    pub fn metric(mut self, name: &str, metric: impl Fn(&M, &D::Batch) -> Tensor<()> + 'a) -> Self {
        self.metrics.push((name.to_owned(), Box::new(move |model, batch| Ok(metric(model, batch)))));
        self
    }

    /// Saves a [`Checkpoint`] after each `every` steps and at the end. If there is one at `path` already, the run
    /// goes on from it, with the rate and the schedule that the optimizer has now, so that a run can be extended.
    #[must_use]
    pub fn checkpoint(self, path: impl Into<PathBuf>, every: u64) -> Self {
        Self { checkpoint: Some((path.into(), every)), ..self }
    }

    /// Once `flag` is set, as by a handler of Ctrl-C, the run saves its checkpoint and returns.
    #[must_use]
    pub fn stop_on(self, flag: &'a AtomicBool) -> Self {
        Self { stop: Some(flag), ..self }
    }

    /// Trains on all ranks of `cluster`, from the weights of rank 0. All are given the same batches and optimizer,
    /// and each takes its share of every batch. All get the same history. Rank 0 alone logs and saves, and to resume,
    /// every rank must see the checkpoint.
    #[must_use]
    pub fn cluster(self, cluster: &'a Cluster) -> Self {
        Self { cluster: Some(cluster), ..self }
    }

    /// Keeps the [`History`] in a CSV file, which gets a line after each epoch.
    #[must_use]
    pub fn csv(mut self, path: impl Into<PathBuf>) -> Self {
        self.log.csv = Some(path.into());
        self
    }

    /// Keeps the loss curves in an SVG file. It is drawn after each of the first 100 epochs, then whenever they have
    /// grown by a twentieth, and at the end.
    #[must_use]
    pub fn svg(mut self, path: impl Into<PathBuf>) -> Self {
        self.log.svg = Some(path.into());
        self
    }

    /// What it shows as it goes.
    #[must_use]
    pub fn verbosity(mut self, verbosity: Verbosity) -> Self {
        self.log.verbosity = verbosity;
        self
    }

    /// Trains on `loss`, which is a mean over a batch, and returns the measures of the epochs that are complete.
    ///
    /// # Errors
    /// If there is no data, a setting is out of range, a step is refused, or a file cannot be read or written.
    /// The last checkpoint is then intact.
    pub fn fit(self, loss: impl Fn(&M, &D::Batch) -> Tensor<()>) -> Result<History> {
        self.try_fit(|model, batch| Ok(loss(model, batch)))
    }

    /// [`fit`](Self::fit) with a step that is built once, as by [`TrainStep`](super::TrainStep). It gives the same bits.
    ///
    /// # Errors
    /// As for `fit`, or if `loss` cannot be compiled.
    pub fn fit_compiled(self, loss: impl Fn(&M, &D::Batch) -> Tensor<()> + Sync) -> Result<History>
    where
        D::Batch: Tensors<Owned = D::Batch>,
    {
        let objective = &mut compiled(&loss, self.site);
        self.minimize(objective, &|model, batch| Ok(loss(model, batch)))
    }

    pub(crate) fn try_fit(self, loss: impl Fn(&M, &D::Batch) -> Result<Tensor<()>>) -> Result<History> {
        let objective = &mut Rebuilt { loss: &loss, site: self.site };
        self.minimize(objective, &loss)
    }

    /// `loss` is that of `objective`, for validation.
    fn minimize(mut self, objective: &mut Minimized<M, R, D>, loss: &Measure<M, D>) -> Result<History> {
        self.check()?;
        let alone = Cluster::alone();
        let cluster = self.cluster.unwrap_or(&alone);
        if cluster.rank() > 0 {
            self.log = Log::silent();
        }
        // This also waits for rank 0, which may still be saving the end of an earlier run.
        cluster.require_same("data and settings", self.describe())?;
        let mut run = self.resume()?;
        let rule = self.optimizer.rule.formula().map_or(String::new(), |rule| format!(" by {rule:?}"));
        cluster.require_same("checkpoint and optimizer", format_args!("{:?}{rule}", self.optimizer))?;
        cluster.broadcast(self.model)?;
        // Now, so that a path that cannot be written shows before any work is at stake.
        self.save(&run)?;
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
        let per_epoch = self.batches.len();
        let done = run.history.len().saturating_mul(per_epoch).saturating_add(run.batch);
        let bar = self.log.bar(self.epochs.saturating_mul(per_epoch), done);
        while run.history.len() < self.epochs && self.train_epoch(run, objective, &bar, cluster)? {
            let mut measures =
                vec![("loss", run.loss.mean()), ("learning_rate", self.optimizer.scheduled_rate())];
            let validated = self.validate(loss, cluster)?;
            let names = ["validation_loss"].into_iter().chain(self.metrics.iter().map(|(name, _)| &name[..]));
            measures.extend(names.zip(validated));
            self.log.announce(run.history.len() + 1, &measures, &bar);
            run.history.push(measures);
            (run.batch, run.loss) = (0, Mean::default());
            if let Err(error) = self.log.write(&run.history) {
                return self.save(run).and(Err(error));
            }
        }
        // A rule of the user's may have settings that differ between the ranks.
        self.save(run).and(cluster.require_same_weights(&*self.model))
    }

    /// What decides the calls that a rank makes.
    fn describe(&self) -> String {
        let validation = self.validation.map_or("nothing".to_owned(), |batches| batches.order.to_string());
        let Self { epochs, accumulated, batches: Batches { order, .. }, metrics, .. } = self;
        let counted = if self.count.is_some() { " by `count_by`" } else { "" };
        format!(
            "{epochs} epochs of {order}, {accumulated} a step{counted}, with {} metrics on {validation}",
            metrics.len()
        )
    }

    fn check(&self) -> Result<()> {
        let every = self.checkpoint.as_ref().map_or(1, |&(_, every)| every as usize);
        let validated = self.validation.map_or(usize::from(self.metrics.is_empty()), Batches::len);
        let counts = [
            ("the number of training batches", self.batches.len()),
            ("the number of validation batches", validated),
            ("the number of batches to accumulate", self.accumulated),
            ("the number of steps between checkpoints", every),
        ];
        counts
            .into_iter()
            .try_for_each(|(name, count)| Error::check_setting(name, count as f64, count > 0, "at least 1"))
    }

    /// Whether it reached the end of the epoch.
    fn train_epoch(
        &mut self,
        run: &mut Run,
        objective: &mut Minimized<M, R, D>,
        bar: &ProgressBar,
        cluster: &Cluster,
    ) -> Result<bool> {
        let all = self.batches;
        let mut batches = shares(all, run.history.len(), run.batch, cluster, device_of(self.model));
        while run.batch < all.len() {
            if cluster.any(self.stop.is_some_and(|flag| flag.load(Relaxed)))? {
                return Ok(false);
            }
            let taken = self.accumulated.min(all.len() - run.batch);
            let has_stepped =
                self.step(run.batch..run.batch + taken, &mut batches, objective, &mut run.loss, cluster)?;
            run.batch += taken;
            bar.set_message(format!("epoch {}, loss {:.4}", run.history.len() + 1, run.loss.mean()));
            bar.inc(taken as u64);
            let is_due = |&(_, every): &(PathBuf, u64)| self.optimizer.steps().is_multiple_of(every);
            if has_stepped && self.checkpoint.as_ref().is_some_and(is_due) {
                self.save(run)?;
            }
        }
        Ok(true)
    }

    /// Takes one step on `batches`, which have these `places` in the epoch, and adds their losses to `mean`.
    /// Returns false if nothing in them counts.
    fn step(
        &mut self,
        places: Range<usize>,
        batches: impl Iterator<Item = Result<D::Batch>>,
        objective: &mut Minimized<M, R, D>,
        mean: &mut Mean,
        cluster: &Cluster,
    ) -> Result<bool> {
        let own_examples = |place| cluster.share(self.batches.order.size_of(place)).len();
        let is_accumulated = places.len() > 1;
        // Counts are known only once their batches have been fetched, so their total divides the sum afterwards.
        let divisor =
            if self.count.is_some() { 1 } else { places.clone().map(own_examples).sum::<usize>().max(1) };
        let mut losses = Vec::new();
        let mut sum = None::<Grads>;
        let mut total_weight = 0.0;
        for (place, batch) in places.zip(batches) {
            let batch = batch?;
            let share = Share::of(&batch, own_examples(place), self.count.as_deref())?;
            if !is_accumulated && cluster.ranks() == 1 && share.size() > 0 {
                let loss = objective.step(self.model, self.optimizer, &batch)?;
                return mean.add(loss.value.item()?.into(), loss.weight(share), cluster).map(|()| true);
            }
            let (loss, mut grads) = objective.gradients(self.model, &batch)?;
            let weight = loss.gradient_weight(share)?;
            total_weight += weight;
            grads.reweigh(weight, if is_accumulated { divisor } else { share.size() } as f64);
            match &mut sum {
                Some(sum) => sum.eval().and_then(|()| sum.accumulate(grads))?,
                None => sum = Some(grads),
            }
            losses.push((loss, share));
        }
        let mut sum = sum.expect("a step has a batch");
        let total = losses.iter().fold(0, |total: usize, (_, share)| total.saturating_add(share.size()));
        if self.count.is_some() {
            if !cluster.any(total > 0)? {
                return Ok(false);
            }
            if is_accumulated {
                sum.scale(1.0 / total.max(1) as f64);
            }
        }
        let grads = cluster.average_by_weight(&*self.model, sum, total, total_weight)?;
        self.optimizer.step(self.model, grads)?;
        for (loss, share) in losses {
            mean.add(loss.value.item()?.into(), loss.weight(share), cluster)?;
        }
        Ok(true)
    }

    /// The loss and each metric, or nothing without validation data.
    fn validate(&mut self, loss: &Measure<M, D>, cluster: &Cluster) -> Result<Vec<f64>> {
        let Some(batches) = self.validation else { return Ok(Vec::new()) };
        let mut means = vec![Mean::default(); 1 + self.metrics.len()];
        evaluating(self.model, |model| {
            for (place, batch) in shares(batches, 0, 0, cluster, device_of(model)).enumerate() {
                let batch = batch?;
                let examples = cluster.share(batches.order.size_of(place)).len();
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

    fn resume(&mut self) -> Result<Run> {
        let checkpoint = match self.checkpoint.as_ref().map(|(path, _)| (path, Checkpoint::open(path))) {
            Some((_, Err(Error::Io { cause, .. }))) if cause.kind() == io::ErrorKind::NotFound => None,
            Some((path, checkpoint)) => Some((path, checkpoint?)),
            None => None,
        };
        let Some((path, checkpoint)) = checkpoint else {
            return Ok(Run { subject: self.subject.clone(), ..Run::default() });
        };
        let run = Run::of(checkpoint.progress(), &self.subject, self.batches.order, path)?;
        let settings = (self.optimizer.core.learning_rate, self.optimizer.core.schedule.clone());
        checkpoint.restore(self.model, self.optimizer)?;
        (self.optimizer.core.learning_rate, self.optimizer.core.schedule) = settings;
        self.log.say(&format!("resuming from {} after step {}", path.display(), self.optimizer.steps()));
        Ok(run)
    }

    fn save(&self, run: &Run) -> Result<()> {
        let is_first = self.cluster.is_none_or(|cluster| cluster.rank() == 0);
        let Some((path, _)) = self.checkpoint.as_ref().filter(|_| is_first) else { return Ok(()) };
        Checkpoint::save(path, &*self.model, self.optimizer, &run.to_progress(self.batches.order))
    }
}

/// This rank's part of each batch of an epoch from the `first` on, where the model is.
fn shares<D: Dataset>(
    batches: &Batches<D>,
    epoch: usize,
    first: usize,
    cluster: &Cluster,
    device: Option<Device>,
) -> impl Iterator<Item = Result<D::Batch>> {
    batches.parts_from(epoch, first, |size| cluster.share(size)).map(move |batch| match device {
        Some(device) => batches.data.batch_to_device(batch?, device),
        None => batch,
    })
}

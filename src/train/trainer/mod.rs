//! The training loop's settings, and the calls that start it.

mod epochs;
mod hooks;
mod monitor;
mod resume;
mod step;
mod validation;

use std::panic::Location;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use hooks::Hook;
pub use hooks::TrainerState;
use monitor::Monitor;

use super::log::Log;
use super::objective::{Objective, Rebuilt, compiled};
use super::{Batches, Cluster, Dataset, History, Verbosity};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::module::Module;
use crate::optim::{Average, Ema, Optimizer, UpdateRule};
use crate::tensor::{Tensor, Tensors};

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
    /// Whether a hook has asked to stop.
    is_stopping: bool,
    hook_error: Option<Error>,
    start_hooks: Vec<Box<Hook<'a, M>>>,
    step_hooks: Vec<Box<Hook<'a, M>>>,
    epoch_hooks: Vec<Box<Hook<'a, M>>>,
    monitor: Monitor,
    average: Option<Average<'a, M>>,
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
            is_stopping: false,
            hook_error: None,
            start_hooks: Vec::new(),
            step_hooks: Vec::new(),
            epoch_hooks: Vec::new(),
            monitor: Monitor::default(),
            average: None,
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

    /// Saves a [`Checkpoint`](super::Checkpoint) after each `every` steps and at the end. If there is one at `path` already, the run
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

    /// Calls `hook` after each step, on every rank. If it fails, the run saves its checkpoint and returns that error.
    #[must_use]
    #[doc(alias = "callback")]
    pub fn after_step(mut self, hook: impl FnMut(&mut TrainerState<M>) -> Result<()> + 'a) -> Self {
        self.step_hooks.push(Box::new(hook));
        self
    }

    /// The same after each epoch, whose measures are then the last of the history.
    #[must_use]
    pub fn after_epoch(mut self, hook: impl FnMut(&mut TrainerState<M>) -> Result<()> + 'a) -> Self {
        self.epoch_hooks.push(Box::new(hook));
        self
    }

    /// The same before the first step, once any checkpoint has been read. Here a resumed run can do again what its hooks
    /// did earlier, such as to lower the rate or to thaw a part.
    #[must_use]
    pub fn on_start(mut self, hook: impl FnMut(&mut TrainerState<M>) -> Result<()> + 'a) -> Self {
        self.start_hooks.push(Box::new(hook));
        self
    }

    /// Ends the run once this many epochs in a row have not beaten the best one.
    ///
    /// The best has the lowest validation loss, or without validation the lowest loss, unless
    /// [`best_by_highest`](Self::best_by_highest) or [`best_by_lowest`](Self::best_by_lowest) names another measure.
    #[must_use]
    pub fn early_stopping(mut self, patience: usize) -> Self {
        self.monitor.patience = Some(patience);
        self
    }

    /// Saves a [`Checkpoint`](super::Checkpoint) after each epoch that is the best so far. Its weights are those that were
    /// validated, and `load_weights` takes them.
    #[must_use]
    pub fn keep_best(mut self, path: impl Into<PathBuf>) -> Self {
        self.monitor.best_path = Some(path.into());
        self
    }

    /// The best epoch is the one in which this [`metric`](Self::metric) is highest.
    #[must_use]
    pub fn best_by_highest(mut self, measure: &str) -> Self {
        (self.monitor.measure, self.monitor.wants_highest) = (Some(measure.to_owned()), true);
        self
    }

    /// The best epoch is the one in which this metric, `loss` or `validation_loss` is lowest.
    #[must_use]
    pub fn best_by_lowest(mut self, measure: &str) -> Self {
        (self.monitor.measure, self.monitor.wants_highest) = (Some(measure.to_owned()), false);
        self
    }

    /// Updates `average` after each step, and validates that in the model's place. Checkpoints hold it too.
    #[must_use]
    pub fn ema(self, average: &'a mut Ema<M>) -> Self
    where
        M: Sized,
    {
        Self { average: Some(average.lend()), ..self }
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

    /// [`fit`](Self::fit) with a step that is built once, as by [`TrainStep`](crate::train::TrainStep). It gives the same bits.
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

    /// What decides the calls that a rank makes.
    fn describe(&self) -> String {
        let validation = self.validation.map_or("nothing".to_owned(), |batches| batches.order.to_string());
        let Self { epochs, accumulated, batches: Batches { order, .. }, metrics, .. } = self;
        let counted = if self.count.is_some() { " by `count_by`" } else { "" };
        let averaged = if self.average.is_some() { " of a moving average" } else { "" };
        format!(
            "{epochs} epochs of {order}, {accumulated} a step{counted}, with {} metrics{averaged} on {validation}",
            metrics.len()
        )
    }

    fn check(&self) -> Result<()> {
        let every = self.checkpoint.as_ref().map_or(1, |&(_, every)| every as usize);
        if let (Some((name, _)), None) = (self.metrics.first(), self.validation) {
            return Err(Error::invalid_input(format!(
                "the metric `{name}` needs validation batches; call `validate_on`"
            )));
        }
        let counts = [
            ("the number of training batches", self.batches.len()),
            ("the number of validation batches", self.validation.map_or(1, Batches::len)),
            ("the number of batches to accumulate", self.accumulated),
            ("the number of steps between checkpoints", every),
            ("the patience", self.monitor.patience.unwrap_or(1)),
        ];
        for (name, count) in counts {
            Error::check_setting(name, count as f64, count > 0, "at least 1")?;
        }
        self.average.as_ref().map_or(Ok(()), Average::check)?;
        if let Some((path, _)) = &self.checkpoint
            && self.monitor.best_path.as_ref() == Some(path)
        {
            return Err(Error::file(path, "it is the path of both the latest checkpoint and the best"));
        }
        let monitored = self.monitor.measure(self.validation.is_some());
        if !self.measure_names().any(|name| name == monitored) {
            let known = self.measure_names().map(str::to_owned).collect();
            return Err(Error::unknown_name("measure", monitored.to_owned(), known));
        }
        Ok(())
    }

    /// Those of each epoch of the history.
    fn measure_names(&self) -> impl Iterator<Item = &str> {
        let validated = self.validation.map(|_| "validation_loss");
        ["loss", "learning_rate"]
            .into_iter()
            .chain(validated)
            .chain(self.metrics.iter().map(|(name, _)| &name[..]))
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
        Some(device) => batches.dataset().batch_to_device(batch?, device),
        None => batch,
    })
}

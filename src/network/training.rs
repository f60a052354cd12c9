//! Training by name, on the ordinary loop.

use std::path::PathBuf;

use serde::Deserialize;

use super::{Config, Network, Registry, also_known};
use crate::error::{Error, Result};
use crate::ir::Element;
use crate::module::{Module, evaluating};
use crate::shape::Shape;
use crate::tensor::{DynTensor, Tensor};
use crate::train::{Batches, History, Trainer, Verbosity};

/// How [`Network::fit`] trains.
#[derive(Clone, Debug)]
pub struct Training {
    optimizer: Config,
    loss: Config,
    settings: Settings,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    epochs: usize,
    batch_size: usize,
    only_full: bool,
    seed: u64,
    verbosity: Verbosity,
    checkpoint: Option<PathBuf>,
    checkpoint_interval: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            epochs: 1,
            batch_size: 32,
            only_full: false,
            seed: 0,
            verbosity: Verbosity::default(),
            checkpoint: None,
            checkpoint_interval: 1000,
        }
    }
}

impl Training {
    /// With [an optimizer's config](Registry::optimizer) and [a loss's name or config](Registry::loss), for one epoch in batches of 32.
    pub fn new(optimizer: Config, loss: impl Into<Config>) -> Self {
        Self { optimizer, loss: loss.into(), settings: Settings::default() }
    }

    /// From `optimizer`, `loss`, and any of `epochs`, `batch_size`, `only_full`, `seed`, `verbosity` (`silent`, `epochs` or
    /// `bar`), `checkpoint` and `checkpoint_interval`.
    ///
    /// # Errors
    /// If a field is unknown, missing or of the wrong type.
    pub fn from_config(config: &Config) -> Result<Self> {
        const PARTS: [&str; 2] = ["optimizer", "loss"];
        let settings = config.split(&PARTS)[1].parse().map_err(|error| also_known(error, &PARTS))?;
        Ok(Self { settings, optimizer: config.get("optimizer")?, loss: config.get("loss")? })
    }

    /// Passes over the data.
    #[must_use]
    pub fn epochs(mut self, epochs: usize) -> Self {
        self.settings.epochs = epochs;
        self
    }

    /// Examples in each step.
    #[must_use]
    pub fn batch_size(mut self, batch_size: usize) -> Self {
        self.settings.batch_size = batch_size;
        self
    }

    /// Leaves out a short last batch, as batch norm needs where that would hold one example.
    #[must_use]
    pub fn only_full(mut self) -> Self {
        self.settings.only_full = true;
        self
    }

    /// Decides the order of the examples.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// What it shows as it goes.
    #[must_use]
    pub fn verbosity(mut self, verbosity: Verbosity) -> Self {
        self.settings.verbosity = verbosity;
        self
    }

    /// As [`Trainer::checkpoint`].
    #[must_use]
    pub fn checkpoint(mut self, path: impl Into<PathBuf>, every: u64) -> Self {
        (self.settings.checkpoint, self.settings.checkpoint_interval) = (Some(path.into()), every);
        self
    }
}

impl Network {
    /// Trains on shuffled batches of the rows of `inputs` and `targets`, and leaves it in evaluation mode.
    ///
    /// For validation, metrics and logs, give a [`Trainer`] the network and [`Registry::optimizer`].
    ///
    /// # Errors
    /// Before any step: if a name or a setting is wrong, the data does not fit the network or the loss, or the
    /// checkpoint is of another network or loss. Then as
    /// for [`Trainer::fit`].
    pub fn fit<S: Shape, R: Shape>(
        &mut self,
        registry: &Registry,
        training: &Training,
        inputs: &Tensor<S, impl Element>,
        targets: &Tensor<R, impl Element>,
    ) -> Result<History> {
        self.fit_dyn(registry, training, inputs.cast().into_dyn(), targets.cast().into_dyn())
    }

    fn fit_dyn(
        &mut self,
        registry: &Registry,
        training: &Training,
        inputs: DynTensor,
        targets: DynTensor,
    ) -> Result<History> {
        let Training { optimizer, loss: named, settings } = training;
        let ((name, _), loss) = (named.component()?, registry.loss(named)?);
        let mut optimizer = registry.optimizer(optimizer)?;
        let batches =
            Batches::new((inputs.clone(), targets.clone()), settings.batch_size)?.shuffled(settings.seed);
        let batches = if settings.only_full { batches.only_full() } else { batches };
        let predictions = evaluating(self, |network| network.try_forward(&inputs))?;
        loss.forward(&predictions, &targets)
            .map_err(|error| Error::shape("fit", format!("the loss `{name}`: {error}")))?;
        drop(predictions);

        self.set_training(true);
        let subject = format!("the network {} with the loss `{name}`", self.config());
        let mut trainer = Trainer::new(self, &mut optimizer, &batches)
            .epochs(settings.epochs)
            .verbosity(settings.verbosity);
        trainer.subject = subject;
        if let Some(path) = &settings.checkpoint {
            trainer = trainer.checkpoint(path, settings.checkpoint_interval);
        }
        let history = trainer
            .try_fit(|network, (inputs, targets)| loss.forward(&network.try_forward(inputs)?, targets));
        self.set_training(false);
        history
    }
}

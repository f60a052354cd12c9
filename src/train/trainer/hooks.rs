//! What a user's code sees of a run, and may do to it, between steps.

use super::{Minimized, Trainer};
use crate::error::{Error, Result};
use crate::module::Module;
use crate::optim::{Core, UpdateRule};
use crate::tensor::Tensor;
use crate::train::run::Run;
use crate::train::{Cluster, Dataset, History};

pub(super) type Hook<'a, M> = dyn FnMut(&mut TrainerState<M>) -> Result<()> + 'a;

/// A run as it stands, for the hooks of [`Trainer::on_start`], [`Trainer::after_step`] and [`Trainer::after_epoch`].
pub struct TrainerState<'a, M: ?Sized> {
    model: &'a mut M,
    average: Option<&'a M>,
    optimizer: &'a mut Core,
    history: &'a History,
    loss: f64,
    is_stopping: bool,
    has_lent_the_model: bool,
}

crate::opaque::debug_as_name!([M: ?Sized] TrainerState<'_, M>);

impl<M: ?Sized> TrainerState<'_, M> {
    /// The model that is being trained.
    pub fn model(&self) -> &M {
        self.model
    }

    /// The model to change, as to thaw a part. A compiled step then builds its graph again.
    pub fn model_mut(&mut self) -> &mut M {
        self.has_lent_the_model = true;
        self.model
    }

    /// The moving average of [`Trainer::ema`].
    pub fn average(&self) -> Option<&M> {
        self.average
    }

    /// The optimizer's steps so far.
    pub fn steps(&self) -> u64 {
        self.optimizer.steps
    }

    /// The measures of the epochs that are complete.
    pub fn history(&self) -> &History {
        self.history
    }

    /// The training loss of the step, or of the epoch, that has just ended. At the start it is NaN.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// As [`Optimizer::gradient_norm`](crate::optim::Optimizer::gradient_norm).
    pub fn gradient_norm(&self) -> Option<Tensor<()>> {
        self.optimizer.gradient_norm()
    }

    /// The rate before the schedule scales it.
    pub fn learning_rate(&self) -> f64 {
        self.optimizer.learning_rate
    }

    /// As [`Optimizer::set_learning_rate`](crate::optim::Optimizer::set_learning_rate).
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.optimizer.learning_rate = learning_rate;
    }

    /// As [`Optimizer::scale_learning_rates`](crate::optim::Optimizer::scale_learning_rates).
    pub fn scale_learning_rates(&mut self, factor: f64) {
        self.optimizer.scale_learning_rates(factor);
    }

    /// Ends the run before its next step, on all ranks. It saves its checkpoint.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }
}

#[derive(Clone, Copy)]
pub(super) enum After {
    Resuming,
    Step,
    Epoch,
}

impl<M: Module + ?Sized, R: UpdateRule, D: Dataset> Trainer<'_, M, R, D> {
    /// A hook that fails stops the run, so that all ranks leave together and what has been learnt is saved.
    pub(super) fn call_hooks(
        &mut self,
        after: After,
        loss: f64,
        run: &Run,
        objective: &mut Minimized<M, R, D>,
    ) {
        if self.hook_error.is_some() {
            return;
        }
        let mut state = TrainerState {
            model: &mut *self.model,
            average: self.average.as_ref().map(|average| &*average.model),
            optimizer: &mut self.optimizer.core,
            history: &run.history,
            loss,
            is_stopping: false,
            has_lent_the_model: false,
        };
        let hooks = match after {
            After::Resuming => &mut self.start_hooks,
            After::Step => &mut self.step_hooks,
            After::Epoch => &mut self.epoch_hooks,
        };
        self.hook_error = hooks.iter_mut().try_for_each(|hook| hook(&mut state)).err();
        self.is_stopping |= state.is_stopping || self.hook_error.is_some();
        if state.has_lent_the_model {
            objective.forget();
        }
    }

    /// The error of a hook on any rank.
    pub(super) fn require_sound_hooks(&mut self, cluster: &Cluster) -> Result<()> {
        let has_failed = cluster.any(self.hook_error.is_some());
        match self.hook_error.take() {
            Some(error) => Err(error),
            None if has_failed? => Err(Error::custom("a hook has failed on another rank")),
            None => Ok(()),
        }
    }
}

//! Optimizers, parameter groups and schedules.
//!
//! An [`Optimizer`] is an [`UpdateRule`] with what all rules share: the learning rate and its schedule, groups,
//! clipping, and state that checkpoints save. [`Sgd`], [`Adam`], [`AdamW`], [`RmsProp`] and [`Muon`] are such.

mod adam;
mod commit;
mod diagnosis;
mod ema;
mod formula;
mod group;
mod lbfgs;
mod muon;
mod norm;
mod recorded;
mod rms_prop;
mod rule;
mod rule_graph;
mod schedule;
mod sgd;
mod stacking;
pub(crate) mod state;
mod step;

use rustc_hash::FxHashMap;

pub use adam::{Adam, AdamRule, AdamW};
pub(crate) use ema::Average;
pub use ema::Ema;
pub use group::ParamGroup;
pub use lbfgs::Lbfgs;
pub use muon::{Muon, MuonRule};
pub(crate) use recorded::{Fit, RecordedUpdate};
pub use rms_prop::{RmsProp, RmsPropRule};
pub use rule::{Step, UpdateRule};
pub use schedule::Schedule;
pub use sgd::{Sgd, SgdRule};
use state::State;

use crate::error::Result;
use crate::graph::Node;
use crate::module::{Grads, Module, named_params};
use crate::tensor::Tensor;

/// Updates a model from its gradients, by the rule `R`.
///
/// ```
/// # use shapewise::prelude::*;
/// let optimizer = AdamW::new(3e-4)
///     .weight_decay(0.1)
///     .group(ParamGroup::new(["*bias", "*norm"]).weight_decay(0.0))
///     .schedule(Schedule::cosine(900, 0.1).warm_up(100))
///     .clip_norm(1.0);
/// ```
#[derive(Clone)]
pub struct Optimizer<R> {
    pub(crate) rule: R,
    pub(crate) core: Core,
}

/// All but the rule, so that the work is compiled once.
#[derive(Clone, Default)]
pub(crate) struct Core {
    pub learning_rate: f64,
    /// What `scale_learning_rates` has multiplied the groups' own rates by.
    pub group_scale: Option<f64>,
    pub schedule: Schedule,
    weight_decay: f64,
    groups: Vec<ParamGroup>,
    max_norm: Option<f64>,
    max_value: Option<f64>,
    pub detects_anomalies: bool,
    pub steps: u64,
    /// That of the last step's gradients, unless it was refused.
    last_norm: Option<Node>,
    /// By slot.
    states: FxHashMap<u64, State>,
}

impl Core {
    pub fn scale_learning_rates(&mut self, factor: f64) {
        self.learning_rate *= factor;
        self.group_scale = Some(self.group_scale.unwrap_or(1.0) * factor);
    }

    pub fn gradient_norm(&self) -> Option<Tensor<()>> {
        self.last_norm.clone().map(Tensor::wrap)
    }
}

impl<R: UpdateRule> Optimizer<R> {
    /// With a constant rate, the rule's own weight decay and no clipping.
    pub fn with_rule(rule: R, learning_rate: f64) -> Self {
        Self {
            core: Core { learning_rate, weight_decay: rule.default_weight_decay(), ..Core::default() },
            rule,
        }
    }

    /// How strongly weights are pulled towards 0. Each rule says how it applies this.
    #[must_use]
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.core.weight_decay = weight_decay;
        self
    }

    /// Gives some parameters a rate, a decay or a rule of their own. Where two groups set the same, the later one counts.
    #[must_use]
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.core.groups.push(group);
        self
    }

    /// Scales the rate, and those of the groups, from step to step.
    #[must_use]
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.core.schedule = schedule;
        self
    }

    /// Scales all gradients down together whenever their norm is above `max_norm`.
    #[must_use]
    pub fn clip_norm(mut self, max_norm: f64) -> Self {
        self.core.max_norm = Some(max_norm);
        self
    }

    /// Clamps each element of each gradient to within `max_value` of 0, after any clipping by norm.
    #[must_use]
    pub fn clip_value(mut self, max_value: f64) -> Self {
        self.core.max_value = Some(max_value);
        self
    }

    /// Makes the error of a refused step name the op that first gave NaN or an infinity, and its line.
    ///
    /// That step's graph then runs once more, with a check after each op. Other steps cost no more, except that
    /// accumulated batches keep their graphs, and so are not compiled. Of gradients that have been evaluated before the
    /// step, as those that ranks exchange are, only the parameter is known.
    #[must_use]
    pub fn detect_anomaly(mut self) -> Self {
        self.core.detects_anomalies = true;
        self
    }

    /// The rate before the schedule scales it.
    pub fn learning_rate(&self) -> f64 {
        self.core.learning_rate
    }

    /// Sets the rate before the schedule scales it. Groups with their own keep theirs. It compiles no new plan.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.core.learning_rate = learning_rate;
    }

    /// Multiplies the rate, and those of all groups, as when the loss has stopped falling. A checkpoint keeps the result.
    pub fn scale_learning_rates(&mut self, factor: f64) {
        self.core.scale_learning_rates(factor);
    }

    /// The rate of the next step.
    pub fn scheduled_rate(&self) -> f64 {
        self.core.learning_rate * self.core.schedule.factor(self.core.steps)
    }

    /// The steps taken so far, without those that were refused.
    pub fn steps(&self) -> u64 {
        self.core.steps
    }

    /// The norm of all gradients in the last step, before clipping. `None` before the first step, and after a refused one.
    #[doc(alias = "grad_norm")]
    pub fn gradient_norm(&self) -> Option<Tensor<()>> {
        self.core.gradient_norm()
    }

    /// Updates the parameters and buffers of `model`.
    ///
    /// It evaluates the loss, the gradients and the update as one plan, and overwrites the weights in place unless
    /// some tensor still needs the old ones.
    ///
    /// # Errors
    /// If a gradient is not finite, or belongs to older weights or to another model; if no parameter that trains has
    /// one; if a setting is out of range, or a group matches nothing; or if evaluation fails. Then nothing has changed.
    pub fn step<M: Module + ?Sized>(&mut self, model: &mut M, grads: Grads) -> Result<()> {
        self.core.step(&self.rule, named_params(model), grads)
    }
}

impl<R: UpdateRule> std::fmt::Debug for Optimizer<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Core { learning_rate, schedule, weight_decay, groups, max_norm, max_value, steps, .. } =
            &self.core;
        f.debug_struct("Optimizer")
            .field("rule", &self.rule.name())
            .field("steps", steps)
            .field("learning_rate", learning_rate)
            .field("schedule", schedule)
            .field("weight_decay", weight_decay)
            .field("groups", groups)
            .field("clip_norm", max_norm)
            .field("clip_value", max_value)
            .finish()
    }
}

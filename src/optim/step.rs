//! What the steps of all optimizers share: the checks, clipping, and committing all or nothing.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::error::{Error, Result};
use crate::graph::{self, Node};
use crate::ir::{DType, Op, Scalar};
use crate::module::{Grads, Module, Slot, slots};
use crate::tensor::raw::to_device;

/// What an optimizer remembers of one parameter.
#[derive(Clone, Default)]
pub(super) struct State {
    pub steps: u64,
    /// In the parameter's shape.
    pub moments: Vec<Node>,
}

/// A run-time number, so that another value compiles no new plan.
pub(super) fn number(value: f64) -> Node {
    Node::scalar(Scalar::Float(value), &[], DType::F32)
}

#[derive(Clone)]
pub(super) struct Stepper {
    pub learning_rate: f64,
    pub max_norm: Option<f64>,
    states: FxHashMap<u64, State>,
}

/// `(weights, gradient, state so far) -> (new weights, new moments)`
type Rule<'a> = &'a mut dyn FnMut(&Node, &Node, &State) -> (Node, Vec<Node>);

impl Stepper {
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, max_norm: None, states: FxHashMap::default() }
    }

    pub fn step<M: Module + ?Sized>(&mut self, model: &M, grads: Grads, rule: Rule) -> Result<()> {
        self.step_slots(slots(model), grads, rule)
    }

    fn step_slots(&mut self, mut slots: Vec<(String, Arc<Slot>)>, grads: Grads, rule: Rule) -> Result<()> {
        let (rate, norm) = (self.learning_rate, self.max_norm.unwrap_or(1.0));
        Error::check_setting(
            "the learning rate",
            rate,
            (0.0..=f32::MAX.into()).contains(&rate),
            "finite and at least 0",
        )?;
        Error::check_setting("the clipping norm", norm, norm > 0.0, "above 0")?;
        // In one order on every thread, since two models may share parameters.
        slots.sort_unstable_by_key(|(_, slot)| slot.id);
        let mut weights: Vec<_> = slots.iter().map(|(_, slot)| slot.lock()).collect();
        let mut stepped = Vec::new();
        for entry in grads.entries {
            let at = slots.binary_search_by_key(&entry.slot, |(_, slot)| slot.id).ok();
            entry.check(at.map(|at| weights[at].id()))?;
            stepped.extend(
                at.zip(entry.gradient).map(|(at, gradient)| (at, entry.slot, gradient.then(Op::Detach))),
            );
        }
        for (_, slot, gradient) in &stepped {
            for moment in self.states.get_mut(slot).into_iter().flat_map(|state| &mut state.moments) {
                if let Some(device) =
                    gradient.device().filter(|&device| moment.device().is_some_and(|own| own != device))
                {
                    *moment = to_device(moment, device)?;
                }
            }
        }

        // Every update depends on the check, so no plan can write a weight before it has passed.
        let factor = self.checked_factor(stepped.iter().map(|(.., gradient)| gradient));
        let (first_step, mut updates) = (State::default(), Vec::new());
        for (at, slot, gradient) in stepped {
            let (new, moments) =
                rule(&weights[at], &gradient.mul(&factor), self.states.get(&slot).unwrap_or(&first_step));
            updates.push((at, slot, new, moments));
        }
        drop(factor);
        let (mut outputs, mut donations): (Vec<&Node>, _) = (grads.losses.iter().collect(), Vec::new());
        for (at, slot, new, moments) in &updates {
            let old_moments = self.states.get(slot).into_iter().flat_map(|state| &state.moments);
            donations.extend((outputs.len()..).zip([&*weights[*at]].into_iter().chain(old_moments)));
            outputs.extend([new].into_iter().chain(moments));
        }
        graph::evaluate_donating(&outputs, &donations)?;

        for (at, slot, new, moments) in updates {
            *weights[at] = new;
            let state = self.states.entry(slot).or_default();
            *state = State { steps: state.steps + 1, moments };
        }
        Ok(())
    }

    /// What to scale the gradients by. Evaluating it fails if one of them is not finite.
    fn checked_factor<'a>(&self, gradients: impl Iterator<Item = &'a Node>) -> Node {
        // Times 0, a finite number cannot overflow the sum, and any other makes it NaN.
        let term = |gradient: &Node| {
            if self.max_norm.is_some() { gradient.square() } else { gradient.mul(0.0) }.total()
        };
        let terms: Vec<Node> = gradients.map(term).collect();
        let total = terms
            .into_iter()
            .reduce(|sum, term| sum.add(term))
            .unwrap_or_else(|| number(0.0))
            .then(Op::RequireFinite);
        match self.max_norm {
            Some(max_norm) => number(max_norm).div(total.sqrt().add(1e-6)).min(1.0),
            None => total.add(1.0),
        }
    }
}

/// The settings that every optimizer has, for one with a field `stepper`.
macro_rules! common_settings {
    () => {
        /// Scales all gradients down together whenever their norm is above `max_norm`.
        #[must_use]
        pub fn clip_norm(mut self, max_norm: f64) -> Self {
            self.stepper.max_norm = Some(max_norm);
            self
        }

        /// The current learning rate.
        pub fn learning_rate(&self) -> f64 {
            self.stepper.learning_rate
        }

        /// Sets the rate of the steps to come. It compiles no new plan.
        pub fn set_learning_rate(&mut self, learning_rate: f64) {
            self.stepper.learning_rate = learning_rate;
        }
    };
}
pub(super) use common_settings;

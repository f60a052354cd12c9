//! The graph of one step: the checks, clipping, and the rule's update of each parameter.

use super::commit::{Commit, Target};
use super::formula::{Numbers, Terms, number};
use super::state::State;
use super::{Core, ParamGroup, Step, UpdateRule};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::Op;
use crate::module::{BufferUpdate, Grads, NamedParam};
use crate::tensor::DynTensor;
use crate::tensor::raw::to_device;

/// A model's parameters and buffers, as a step finds them.
pub(super) struct Snapshot<'a> {
    /// Sorted by slot.
    pub named: &'a [NamedParam],
    pub values: Vec<&'a Node>,
    pub is_frozen: &'a [bool],
}

/// The graph of a step.
pub(super) struct Update {
    pub changes: Vec<Change>,
    /// To be evaluated with them.
    pub others: Vec<Node>,
}

impl Update {
    pub fn targets(&self) -> Vec<Target> {
        self.changes
            .iter()
            .map(|change| Target { at: change.at, is_trained: change.state.is_some() })
            .collect()
    }
}

/// What is to become of one parameter or buffer.
pub(super) struct Change {
    pub at: usize,
    pub value: Node,
    /// `None` for a buffer.
    pub state: Option<StateChange>,
}

pub(super) struct StateChange {
    pub old: State,
    pub new: Vec<Node>,
    /// The run-time numbers of the rule's formula.
    pub numbers: Numbers<Node>,
}

/// What a parameter's groups set.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Overrides {
    learning_rate: Option<f64>,
    weight_decay: Option<f64>,
}

impl Core {
    pub(super) fn step(
        &mut self,
        rule: &dyn UpdateRule,
        mut named: Vec<NamedParam>,
        grads: Grads,
    ) -> Result<()> {
        self.check(rule, &named)?;
        named.sort_unstable_by_key(|named| named.slot.id);
        let is_frozen: Vec<bool> = named.iter().map(|named| named.slot.is_frozen()).collect();
        let mut commit = Commit::lock(self, &named);
        let Commit { core, values, .. } = &mut commit;
        let snapshot = Snapshot {
            named: &named,
            values: values.iter().map(|value| &**value).collect(),
            is_frozen: &is_frozen,
        };
        let update = core.build(rule, &snapshot, grads, |at, device| {
            core.state_on(rule, named[at].slot.id, values[at].shape(), device)
        })?;

        let targets = update.targets();
        let mut new = Vec::new();
        for Change { at, value, state } in update.changes {
            new.push(value);
            if let Some(state) = state {
                core.states.insert(named[at].slot.id, state.old);
                new.extend(state.new);
            }
        }
        commit.evaluate(&targets, new, &update.others)
    }

    /// `state_of` gives the state of the parameter at a position, for a gradient on a device.
    pub(super) fn build(
        &self,
        rule: &dyn UpdateRule,
        Snapshot { named, values, is_frozen }: &Snapshot,
        mut grads: Grads,
        mut state_of: impl FnMut(usize, Option<Device>) -> Result<State>,
    ) -> Result<Update> {
        let position = |slot: u64| named.binary_search_by_key(&slot, |named| named.slot.id).ok();
        let mut gradients = Vec::new();
        for entry in grads.entries {
            let at = position(entry.slot);
            entry.check(at.map(|at| values[at].id()))?;
            if let (Some(at), Some(gradient)) = (at, entry.gradient)
                && !is_frozen[at]
            {
                gradients.push((at, gradient.then(Op::Detach)));
            }
        }
        let any_trains =
            named.iter().zip(*is_frozen).any(|(named, is_frozen)| !named.is_buffer && !is_frozen);
        if any_trains && gradients.is_empty() && grads.blends.is_empty() {
            return Err(Error::nothing_to_train());
        }

        // Every update depends on the check, so no plan can write a weight before it has passed.
        let factor = self.checked_factor(gradients.iter().map(|(_, gradient)| gradient), &grads.blends);
        let mut changes = Vec::with_capacity(gradients.len());
        for (at, gradient) in gradients {
            let mut gradient = gradient.mul(&factor);
            if let Some(limit) = self.max_value {
                gradient = gradient.min(number(limit)).max(number(-limit));
            }
            let state = state_of(at, gradient.device())?;
            changes.push(self.update(rule, (at, &named[at]), values[at], gradient, state)?);
        }
        // No buffer's update depends on the check, so it is an output of its own.
        if !grads.blends.is_empty() {
            grads.losses.push(factor);
        }
        for (at, blend) in grads.blends.into_iter().filter_map(|blend| Some((position(blend.slot)?, blend))) {
            match changes.iter_mut().find(|change| change.at == at) {
                Some(change) => change.value = blend.applied_to(&change.value),
                None => {
                    let value = blend.applied_to(values[at]);
                    changes.push(Change { at, value, state: None });
                }
            }
        }
        Ok(Update { changes, others: grads.losses })
    }

    pub(crate) fn check(&self, rule: &dyn UpdateRule, named: &[NamedParam]) -> Result<()> {
        self.check_numbers()?;
        self.groups.iter().try_for_each(|group| group.check(named))?;
        rule.check()
    }

    pub(super) fn check_numbers(&self) -> Result<()> {
        Error::check_not_negative("the learning rate", self.learning_rate)?;
        Error::check_not_negative("the weight decay", self.weight_decay)?;
        self.schedule.check()?;
        Error::check_not_negative(
            "the scheduled rate",
            self.learning_rate * self.schedule.factor(self.steps),
        )?;
        for (name, limit) in [("the clipping norm", self.max_norm), ("the clipping value", self.max_value)] {
            if let Some(limit) = limit {
                Error::check_setting(name, limit, limit > 0.0, "above 0")?;
            }
        }
        Ok(())
    }

    /// What to scale the gradients by. Evaluating it fails if one of them, or a buffer's news, is not finite.
    fn checked_factor<'a>(&self, gradients: impl Iterator<Item = &'a Node>, blends: &[BufferUpdate]) -> Node {
        // Times 0, a finite number cannot overflow the sum, and any other makes it NaN.
        let nothing = |x: &Node| x.mul(0.0).total();
        // Behind a fence, the norm has the same bits whether or not the gradients are computed in its plan.
        let term = |gradient: &Node| {
            if self.max_norm.is_some() {
                gradient.then(Op::Fence).square().total()
            } else {
                nothing(gradient)
            }
        };
        let terms: Vec<Node> =
            gradients.map(term).chain(blends.iter().map(|blend| nothing(&blend.toward))).collect();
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

    /// That of a parameter of these sizes, on the device that its model may have moved to.
    pub(super) fn state_on(
        &self,
        rule: &dyn UpdateRule,
        slot: u64,
        sizes: &[usize],
        device: Option<Device>,
    ) -> Result<State> {
        let mut state = self.states.get(&slot).cloned().unwrap_or_else(|| State::initial(rule, sizes));
        for tensor in &mut state.tensors {
            if let Some(device) = device.filter(|&device| tensor.device().is_some_and(|own| own != device)) {
                *tensor = to_device(tensor, device)?;
            }
        }
        Ok(state)
    }

    pub(super) fn overrides(&self, param: &NamedParam) -> Overrides {
        let apply = |so_far: Overrides, group: &ParamGroup| Overrides {
            learning_rate: group.learning_rate.or(so_far.learning_rate),
            weight_decay: group.weight_decay.or(so_far.weight_decay),
        };
        self.groups.iter().filter(|group| group.holds(param)).fold(Overrides::default(), apply)
    }

    /// For the next update of a parameter that has had so many.
    pub(super) fn settings(&self, overrides: Overrides, updates: u64) -> Step {
        Step {
            learning_rate: overrides.learning_rate.unwrap_or(self.learning_rate)
                * self.schedule.factor(self.steps),
            weight_decay: overrides.weight_decay.unwrap_or(self.weight_decay),
            count: updates + 1,
        }
    }

    /// The new weights and state of one parameter.
    fn update(
        &self,
        rule: &dyn UpdateRule,
        (at, param): (usize, &NamedParam),
        weights: &Node,
        gradient: Node,
        old: State,
    ) -> Result<Change> {
        let step = self.settings(self.overrides(param), old.steps);
        let mut state: Vec<DynTensor> = old.tensors.iter().cloned().map(DynTensor::wrap).collect();
        let [weights, gradient] = [weights.clone(), gradient].map(DynTensor::wrap);
        let (numbers, new) = match rule.formula() {
            Some(formula) => {
                let terms = Terms::new(formula, &step, &weights, &gradient);
                (
                    terms.numbers.iter().map(|number| number.node().clone()).collect(),
                    formula.apply(terms, &mut state),
                )
            }
            None => (Numbers::new(), rule.update(&step, &weights, &gradient, &mut state)),
        };
        let befores = [weights.node()].into_iter().chain(&old.tensors);
        for (before, after) in befores.zip([&new].into_iter().chain(&state)) {
            if before.shape() != after.node().shape() {
                let (name, path, before) = (rule.name(), &param.paths[0], before.shape());
                let problem =
                    format!("for `{path}`, the rule `{name}` turned the shape {before:?} into {}", after.raw);
                return Err(Error::shape("step", problem));
            }
        }
        // Gradients tell parameters apart by their nodes, so a rule must not give two the same one.
        let value = if new.node().is_shared() { new.node().then(Op::Detach) } else { new.raw.node };
        let new = state.into_iter().map(|tensor| tensor.raw.node).collect();
        Ok(Change { at, value, state: Some(StateChange { old, new, numbers }) })
    }
}

//! One step: the checks, clipping, and committing all or nothing.

use super::state::State;
use super::{Core, Step, UpdateRule};
use crate::error::{Error, Result};
use crate::graph::{self, Node};
use crate::ir::{DType, Op, Scalar};
use crate::module::{Blend, Grads, Held};
use crate::tensor::DynTensor;
use crate::tensor::raw::to_device;

/// A run-time number, so that another value compiles no new plan.
fn number(value: f64) -> Node {
    Node::scalar(Scalar::Float(value), &[], DType::F32)
}

/// What is to become of one parameter or buffer.
struct Change {
    at: usize,
    value: Node,
    /// `None` for a buffer.
    state: Option<State>,
}

impl Core {
    pub(super) fn step(
        &mut self,
        rule: &dyn UpdateRule,
        mut held: Vec<Held>,
        mut grads: Grads,
    ) -> Result<()> {
        self.check(rule, &held)?;
        // In one order on every thread, since two models may share parameters.
        held.sort_unstable_by_key(|held| held.slot.id);
        let position = |slot: u64| held.binary_search_by_key(&slot, |held| held.slot.id).ok();
        let is_frozen: Vec<bool> = held.iter().map(|held| held.slot.is_frozen()).collect();
        let mut values: Vec<_> = held.iter().map(|held| held.slot.lock()).collect();
        let mut gradients = Vec::new();
        for entry in grads.entries {
            let at = position(entry.slot);
            entry.check(at.map(|at| values[at].id()))?;
            let trainable = at.filter(|&at| !is_frozen[at]);
            gradients
                .extend(trainable.zip(entry.gradient).map(|(at, gradient)| (at, gradient.then(Op::Detach))));
        }

        // Every update depends on the check, so no plan can write a weight before it has passed.
        let factor = self.checked_factor(gradients.iter().map(|(_, gradient)| gradient), &grads.blends);
        let mut changes = Vec::new();
        for (at, gradient) in gradients {
            let mut gradient = gradient.mul(&factor);
            if let Some(most) = self.max_value {
                gradient = gradient.min(number(most)).max(number(-most));
            }
            let (value, state) = self.update(rule, &held[at], &values[at], gradient)?;
            changes.push(Change { at, value, state: Some(state) });
        }
        // No buffer's update depends on it.
        grads.losses.extend((!grads.blends.is_empty()).then_some(factor));
        for (at, blend) in grads.blends.into_iter().filter_map(|blend| Some((position(blend.slot)?, blend))) {
            match changes.iter_mut().find(|change| change.at == at) {
                Some(change) => change.value = blend.applied_to(&change.value),
                None => changes.push(Change { at, value: blend.applied_to(&values[at]), state: None }),
            }
        }

        let (mut outputs, mut donations): (Vec<&Node>, _) = (grads.losses.iter().collect(), Vec::new());
        for Change { at, value, state } in &changes {
            let old_state = self.states.get(&held[*at].slot.id).into_iter().flat_map(|state| &state.tensors);
            let new_state = state.iter().flat_map(|state| &state.tensors);
            let pairs = [(&*values[*at], value)].into_iter().chain(old_state.zip(new_state.clone()));
            // What a rule hands back unchanged is still needed.
            let replaced = (outputs.len()..).zip(pairs).filter(|(_, (_, new))| !new.is_evaluated());
            donations.extend(replaced.map(|(output, (old, _))| (output, old)));
            outputs.extend([value].into_iter().chain(new_state));
        }
        graph::evaluate_donating(&outputs, &donations)?;

        for Change { at, value, state } in changes {
            *values[at] = value;
            self.states.extend(state.map(|state| (held[at].slot.id, state)));
        }
        self.steps += 1;
        Ok(())
    }

    pub(crate) fn check(&self, rule: &dyn UpdateRule, held: &[Held]) -> Result<()> {
        Error::check_not_negative("the learning rate", self.learning_rate)?;
        Error::check_not_negative("the weight decay", self.weight_decay)?;
        self.schedule.check()?;
        Error::check_not_negative(
            "the scheduled rate",
            self.learning_rate * self.schedule.factor(self.steps),
        )?;
        for (name, limit) in [("the clipping norm", self.max_norm), ("the clipping value", self.max_value)] {
            limit.map_or(Ok(()), |limit| Error::check_setting(name, limit, limit > 0.0, "above 0"))?;
        }
        self.groups.iter().try_for_each(|group| group.check(held))?;
        rule.check()
    }

    /// What to scale the gradients by. Evaluating it fails if one of them, or a buffer's news, is not finite.
    fn checked_factor<'a>(&self, gradients: impl Iterator<Item = &'a Node>, blends: &[Blend]) -> Node {
        // Times 0, a finite number cannot overflow the sum, and any other makes it NaN.
        let nothing = |x: &Node| x.mul(0.0).total();
        let term = |gradient: &Node| {
            if self.max_norm.is_some() { gradient.square().total() } else { nothing(gradient) }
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

    /// The new weights and state of one parameter.
    fn update(
        &self,
        rule: &dyn UpdateRule,
        param: &Held,
        weights: &Node,
        gradient: Node,
    ) -> Result<(Node, State)> {
        let mut old =
            self.states.get(&param.slot.id).cloned().unwrap_or_else(|| State::initial(rule, weights.shape()));
        for tensor in &mut old.tensors {
            // The model may have moved.
            if let Some(device) =
                gradient.device().filter(|&device| tensor.device().is_some_and(|own| own != device))
            {
                *tensor = to_device(tensor, device)?;
            }
        }
        let (mut learning_rate, mut weight_decay) = (self.learning_rate, self.weight_decay);
        for group in self.groups.iter().filter(|group| group.holds(param)) {
            learning_rate = group.learning_rate.unwrap_or(learning_rate);
            weight_decay = group.weight_decay.unwrap_or(weight_decay);
        }
        let step = Step {
            learning_rate: learning_rate * self.schedule.factor(self.steps),
            weight_decay,
            count: old.steps + 1,
        };

        let mut state: Vec<DynTensor> = old.tensors.iter().cloned().map(DynTensor::wrap).collect();
        let new =
            rule.update(&step, &DynTensor::wrap(weights.clone()), &DynTensor::wrap(gradient), &mut state);
        for (before, after) in [weights].into_iter().chain(&old.tensors).zip([&new].into_iter().chain(&state))
        {
            if before.shape() != after.node().shape() {
                let (name, path, before) = (rule.name(), &param.paths[0], before.shape());
                let problem =
                    format!("for `{path}`, the rule `{name}` turned the shape {before:?} into {}", after.raw);
                return Err(Error::shape("step", problem));
            }
        }
        // Gradients tell parameters apart by their nodes, so a rule must not give two the same one.
        let new = if new.node().is_shared() { new.node().then(Op::Detach) } else { new.raw.node };
        Ok((
            new,
            State { steps: step.count, tensors: state.into_iter().map(|tensor| tensor.raw.node).collect() },
        ))
    }
}

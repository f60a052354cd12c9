//! The graph of one step: the checks, clipping, and the rule's update of each parameter.

use rustc_hash::FxHashMap;

use super::commit::{Commit, Target};
use super::diagnosis::{Suspect, diagnose};
use super::norm::Clipping;
use super::rule_graph::RuleGraph;
use super::stacking::stack_matmuls;
use super::state::State;
use super::{Core, Step, UpdateRule};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::Op;
use crate::module::{Grads, NamedParam};
use crate::tensor::raw::to_device;

/// A model's parameters and buffers, as a step finds them.
pub(super) struct Snapshot<'a> {
    /// Sorted by slot.
    pub named: &'a [NamedParam],
    pub values: Vec<&'a Node>,
    /// `None` for a buffer, or a parameter that is frozen.
    pub overrides: &'a [Option<Overrides>],
}

/// The graph of a step.
pub(super) struct Update {
    pub changes: Vec<Change>,
    /// The losses, which are to be evaluated with them.
    pub others: Vec<Node>,
    /// That of the gradients. Evaluating it fails if the step is to be refused.
    pub norm: Node,
    suspects: Vec<Suspect>,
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
}

/// The graph that a rule has built for the parameter at a position, from the `old` state.
pub(super) struct RuleCall {
    pub at: usize,
    pub overrides: Overrides,
    pub old: State,
    pub graph: RuleGraph,
}

/// What sets the update of a parameter apart, beside its shape.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Overrides {
    /// Each is the position of the last group that sets it.
    learning_rate: Option<usize>,
    weight_decay: Option<usize>,
    rule: Option<usize>,
    /// As [`Step::matrices`].
    matrices: usize,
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
        let overrides = self.trained_overrides(&named);
        self.last_norm = None;
        let mut commit = Commit::lock(self, &named);
        let Commit { core, values, .. } = &mut commit;
        let snapshot = Snapshot {
            named: &named,
            values: values.iter().map(|value| &**value).collect(),
            overrides: &overrides,
        };
        let state_of = |at: usize, rule: &dyn UpdateRule, device| {
            core.state_on(rule, named[at].slot.id, &values[at], device)
        };
        let update = core.build(rule, &snapshot, grads, state_of, |_| ())?;

        let targets = update.targets();
        let Update { changes, mut others, norm, suspects } = update;
        let mut new = Vec::new();
        for Change { at, value, state } in changes {
            new.push(value);
            if let Some(state) = state {
                core.states.insert(named[at].slot.id, state.old);
                new.extend(state.new);
            }
        }
        others.push(norm);
        let outcome = commit.evaluate(&targets, new, &others);
        drop(commit);
        let norm = others.pop().expect("the norm is the last");
        match outcome {
            Ok(()) => {
                self.last_norm = Some(norm);
                Ok(())
            }
            Err(refusal @ Error::NonFiniteGradients { .. }) => {
                let path = |at: usize| named[at].paths[0].clone();
                Err(diagnose(&norm, &others, &suspects, path, self.detects_anomalies).unwrap_or(refusal))
            }
            Err(error) => Err(error),
        }
    }

    /// `state_of` gives the state of the parameter at a position, for its rule and a gradient on a device. `inspect` sees
    /// each graph as its rule has built it.
    pub(super) fn build(
        &self,
        rule: &dyn UpdateRule,
        Snapshot { named, values, overrides }: &Snapshot,
        grads: Grads,
        mut state_of: impl FnMut(usize, &dyn UpdateRule, Option<Device>) -> Result<State>,
        mut inspect: impl FnMut(&RuleCall),
    ) -> Result<Update> {
        let position = |slot: u64| named.binary_search_by_key(&slot, |named| named.slot.id).ok();
        let mut gradients = Vec::new();
        let mut suspects = Vec::new();
        for entry in grads.entries {
            let at = position(entry.slot);
            entry.check(at.map(|at| values[at].id()))?;
            if let (Some(at), Some(gradient)) = (at, entry.gradient)
                && let Some(overrides) = overrides[at]
            {
                let gradient = gradient.then(Op::Detach);
                suspects.push(Suspect { node: gradient.id(), at });
                gradients.push((at, overrides, gradient));
            }
        }
        if overrides.iter().any(Option::is_some) && gradients.is_empty() && grads.blends.is_empty() {
            return Err(Error::nothing_to_train());
        }
        for blend in &grads.blends {
            suspects.extend(position(blend.slot).map(|at| Suspect { node: blend.toward.id(), at }));
        }

        let clipping = Clipping::new(self, gradients.iter().map(|(.., gradient)| gradient), &grads.blends);
        let mut calls = Vec::with_capacity(gradients.len());
        for (at, overrides, gradient) in gradients {
            let rule = self.rule_of(overrides, rule);
            let old = state_of(at, rule, gradient.device())?;
            let inputs = [values[at].clone(), clipping.apply(&gradient)];
            let graph = self.call_rule(rule, overrides, &named[at].paths[0], inputs, &old)?;
            let call = RuleCall { at, overrides, old, graph };
            inspect(&call);
            calls.push(call);
        }
        stack_alike(&mut calls);

        let mut changes: Vec<Change> = calls.into_iter().map(Change::from).collect();
        for (at, blend) in grads.blends.into_iter().filter_map(|blend| Some((position(blend.slot)?, blend))) {
            match changes.iter_mut().find(|change| change.at == at) {
                Some(change) => change.value = blend.applied_to(&change.value),
                None => {
                    let value = blend.applied_to(values[at]);
                    changes.push(Change { at, value, state: None });
                }
            }
        }
        Ok(Update { changes, others: grads.losses, norm: clipping.norm, suspects })
    }

    pub(crate) fn check(&self, rule: &dyn UpdateRule, named: &[NamedParam]) -> Result<()> {
        self.check_numbers()?;
        self.groups.iter().try_for_each(|group| group.check(named))?;
        rule.check()
    }

    pub(super) fn check_numbers(&self) -> Result<()> {
        Error::check_not_negative("the learning rate", self.learning_rate)?;
        Error::check_not_negative("the factor of the groups' rates", self.group_scale.unwrap_or(1.0))?;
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

    /// That of a parameter with these weights, on the device that its model may have moved to.
    pub(super) fn state_on(
        &self,
        rule: &dyn UpdateRule,
        slot: u64,
        weights: &Node,
        device: Option<Device>,
    ) -> Result<State> {
        let mut state = self.states.get(&slot).cloned().unwrap_or_else(|| State::initial(rule, weights));
        for tensor in &mut state.tensors {
            if let Some(device) = device.filter(|&device| tensor.device().is_some_and(|own| own != device)) {
                *tensor = to_device(tensor, device)?;
            }
        }
        Ok(state)
    }

    pub(super) fn overrides(&self, param: &NamedParam) -> Overrides {
        let mut overrides = Overrides { matrices: param.slot.matrices(), ..Overrides::default() };
        for (at, group) in self.groups.iter().enumerate().filter(|(_, group)| group.holds(param)) {
            overrides.learning_rate = group.learning_rate.map(|_| at).or(overrides.learning_rate);
            overrides.weight_decay = group.weight_decay.map(|_| at).or(overrides.weight_decay);
            overrides.rule = group.rule.as_ref().map(|_| at).or(overrides.rule);
        }
        overrides
    }

    /// As [`Snapshot::overrides`].
    pub(super) fn trained_overrides(&self, named: &[NamedParam]) -> Vec<Option<Overrides>> {
        let trains = |param: &NamedParam| !param.is_buffer && !param.slot.is_frozen();
        named.iter().map(|param| trains(param).then(|| self.overrides(param))).collect()
    }

    /// A group's rule, or else the optimizer's `own`.
    pub(super) fn rule_of<'a>(&'a self, overrides: Overrides, own: &'a dyn UpdateRule) -> &'a dyn UpdateRule {
        match overrides.rule.and_then(|at| self.groups[at].rule.as_ref()) {
            Some(group) => &*group.rule,
            None => own,
        }
    }

    /// For the next update of a parameter that has had so many.
    pub(super) fn settings(&self, overrides: Overrides, updates: u64) -> Step {
        let learning_rate = overrides.learning_rate.and_then(|at| self.groups[at].learning_rate);
        let learning_rate = learning_rate.map(|rate| rate * self.group_scale.unwrap_or(1.0));
        let weight_decay = overrides.weight_decay.and_then(|at| self.groups[at].weight_decay);
        Step {
            learning_rate: learning_rate.unwrap_or(self.learning_rate) * self.schedule.factor(self.steps),
            weight_decay: weight_decay.unwrap_or(self.weight_decay),
            count: updates + 1,
            matrices: overrides.matrices,
        }
    }

    /// The graph of the new weights and state of one parameter.
    pub(super) fn call_rule(
        &self,
        rule: &dyn UpdateRule,
        overrides: Overrides,
        path: &str,
        [weights, gradient]: [Node; 2],
        old: &State,
    ) -> Result<RuleGraph> {
        let name = rule.name();
        if !rule.accepts(weights.shape()) {
            let problem = format!(
                "the rule `{name}` cannot update `{path}` of the shape {:?}; give the rule to a `ParamGroup` of what it \
                 suits, such as its `matrices()`",
                weights.shape()
            );
            return Err(Error::shape("step", problem));
        }
        let inputs = [weights.clone(), gradient].into_iter().chain(old.tensors.iter().cloned()).collect();
        let graph = RuleGraph::build(rule, &self.settings(overrides, old.steps), inputs);
        for (before, after) in [&weights].into_iter().chain(&old.tensors).zip(&graph.outputs) {
            let (before, after) = (before.shape(), after.shape());
            if before != after {
                let problem =
                    format!("for `{path}`, the rule `{name}` turned the shape {before:?} into {after:?}");
                return Err(Error::shape("step", problem));
            }
        }
        Ok(graph)
    }
}

/// Batches the matmuls of the calls that have the same settings and shape.
fn stack_alike(calls: &mut [RuleCall]) {
    let mut kinds = FxHashMap::default();
    let mut sets: Vec<Vec<&mut RuleGraph>> = Vec::new();
    for RuleCall { overrides, old, graph, .. } in calls.iter_mut().filter(|call| call.graph.may_multiply) {
        let weights = &graph.outputs[0];
        let kind = (*overrides, old.steps, weights.shape().to_vec(), weights.dtype(), weights.device());
        let set = *kinds.entry(kind).or_insert(sets.len());
        if set == sets.len() {
            sets.push(Vec::new());
        }
        sets[set].push(graph);
    }
    sets.iter_mut().for_each(|set| stack_matmuls(set));
}

impl From<RuleCall> for Change {
    fn from(RuleCall { at, old, graph, .. }: RuleCall) -> Self {
        let mut new = graph.into_outputs();
        let value = new.remove(0);
        // Gradients tell parameters apart by their nodes, so a rule must not give two the same one.
        let value = if value.is_shared() { value.then(Op::Detach) } else { value };
        Self { at, value, state: Some(StateChange { old, new }) }
    }
}

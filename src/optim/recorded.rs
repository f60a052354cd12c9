//! An optimizer's part of a compiled step, for a rule that has a formula: its inputs and outputs, and the numbers of each call.

use super::commit::{Commit, Target};
use super::formula::Numbers;
use super::state::State;
use super::step::{Overrides, Snapshot};
use super::{Core, UpdateRule};
use crate::error::Result;
use crate::graph::{self, Interface, Node, Replay, Scopes};
use crate::ir::{DType, Scalar};
use crate::module::{Grads, NamedParam};

/// Where a replay has the updates of one model. Its first inputs are the parameters and buffers.
pub(crate) struct RecordedUpdate {
    targets: Vec<Target>,
    /// The positions of the parameters and buffers that are no targets.
    unchanged: Vec<usize>,
    trained: Vec<Trained>,
}

/// A parameter that the rule updates.
struct Trained {
    at: usize,
    /// Where the replay has the numbers of its formula.
    first_number: usize,
    overrides: Overrides,
}

impl RecordedUpdate {
    /// Adds the step that takes `grads` to `interface`, which has no inputs yet. `named` is sorted by slot.
    pub fn new(
        (core, rule): (&Core, &dyn UpdateRule),
        named: &[NamedParam],
        grads: Grads,
        interface: &mut Interface,
        scopes: &Scopes,
    ) -> Result<Self> {
        core.check(rule, named)?;
        let is_frozen: Vec<bool> = named.iter().map(|named| named.slot.is_frozen()).collect();
        let values: Vec<Node> = named.iter().map(|named| named.slot.node()).collect();
        let snapshot = Snapshot { named, values: values.iter().collect(), is_frozen: &is_frozen };
        let update = core.build(rule, &snapshot, grads, |at, _| {
            let mut state = State::initial(rule, values[at].shape());
            state.tensors.iter_mut().for_each(|tensor| *tensor = tensor.placeholder_in(scopes.clone()));
            Ok(state)
        })?;

        let targets = update.targets();
        let mut is_changed = vec![false; named.len()];
        let mut trained = Vec::new();
        interface.inputs = values;
        interface.outputs.extend(update.others);
        for change in update.changes {
            let at = change.at;
            is_changed[at] = true;
            interface.replace(at, change.value);
            let Some(state) = change.state else { continue };
            for (old, new) in state.old.tensors.into_iter().zip(state.new) {
                interface.replace(interface.inputs.len(), new);
                interface.inputs.push(old);
            }
            trained.push(Trained {
                at,
                first_number: interface.numbers.len(),
                overrides: core.overrides(&named[at]),
            });
            interface.numbers.extend(state.numbers);
        }
        let unchanged = (0..named.len()).filter(|&at| !is_changed[at]).collect();
        Ok(Self { targets, unchanged, trained })
    }

    /// Takes the step, whole or not at all. All the other inputs of `replay` are bound.
    pub fn run(
        &self,
        (core, rule): (&mut Core, &dyn UpdateRule),
        named: &[NamedParam],
        replay: &mut Replay,
    ) -> Result<()> {
        core.check_numbers()?;
        let mut commit = Commit::lock(core, named);
        self.make_states(rule, named, &mut commit, replay)?;
        for &at in &self.unchanged {
            replay.bind(at, &commit.values[at])?;
        }
        self.set_numbers((commit.core, rule), named, replay);
        commit.replay(&self.targets, replay)
    }

    /// Gives the parameters that lack one a state, on the step's device.
    fn make_states(
        &self,
        rule: &dyn UpdateRule,
        named: &[NamedParam],
        Commit { core, values, .. }: &mut Commit,
        replay: &Replay,
    ) -> Result<()> {
        let device = replay.device();
        let is_here = |tensor: &Node| tensor.device().is_none_or(|own| own == device);
        let mut made = Vec::new();
        for &Trained { at, .. } in &self.trained {
            let slot = named[at].slot.id;
            if !core.states.get(&slot).is_some_and(|state| state.tensors.iter().all(is_here)) {
                let state = core.state_on(rule, slot, values[at].shape(), Some(device))?;
                made.extend_from_slice(&state.tensors);
                core.states.insert(slot, state);
            }
        }
        graph::evaluate(&made.iter().collect::<Vec<_>>())
    }

    fn set_numbers(&self, (core, rule): (&Core, &dyn UpdateRule), named: &[NamedParam], replay: &mut Replay) {
        let formula = rule.formula().expect("the rule is the one that was recorded");
        // Most parameters have the numbers of the one before.
        let mut previous = None;
        let mut numbers = Numbers::new();
        for &Trained { at, first_number, overrides } in &self.trained {
            let steps = core.states[&named[at].slot.id].steps;
            if previous != Some((overrides, steps)) {
                previous = Some((overrides, steps));
                let values = formula.numbers(&core.settings(overrides, steps));
                numbers = values.into_iter().map(|value| Scalar::Float(value).encode(DType::F32)).collect();
            }
            for (number, &bits) in (first_number..).zip(&numbers) {
                replay.set_number(number, bits);
            }
        }
    }
}

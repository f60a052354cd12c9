//! An optimizer's part of a compiled step, for a rule that has a formula.

use std::sync::MutexGuard;

use smallvec::SmallVec;

use super::formula::{Formula, Numbers};
use super::state::State;
use super::step::{Change, Overrides, Subject, Update};
use super::{Core, UpdateRule};
use crate::error::Result;
use crate::graph::{self, Node, Ports, Replay, Scopes};
use crate::ir::{DType, Scalar};
use crate::module::{Grads, Held};

/// Locking up to so many parameters and buffers allocates nothing.
type Locks<'a> = SmallVec<[MutexGuard<'a, Node>; 512]>;

/// Where a replay has the updates of one model. Its first inputs are the parameters and buffers.
pub(crate) struct RecordedUpdate(Vec<Ported>);

/// The ports of one change.
struct Ported {
    at: usize,
    /// That of the value. Those of the state follow.
    output: usize,
    /// `None` for a buffer.
    state: Option<StatePorts>,
}

#[derive(Clone, Copy)]
struct StatePorts {
    first_input: usize,
    first_number: usize,
    overrides: Overrides,
}

impl RecordedUpdate {
    /// Adds the step that takes `grads` to `ports`, which have no inputs yet. `held` is sorted by slot.
    pub fn new(
        (core, rule): (&Core, &dyn UpdateRule),
        held: &[Held],
        grads: Grads,
        ports: &mut Ports,
        scopes: &Scopes,
    ) -> Result<Self> {
        core.check(rule, held)?;
        let is_frozen: Vec<bool> = held.iter().map(|held| held.slot.is_frozen()).collect();
        let values: Vec<Node> = held.iter().map(|held| held.slot.node()).collect();
        ports.inputs.clone_from(&values);
        let mut first_inputs = vec![0; held.len()];
        let subject = Subject { held, values: values.iter().collect(), is_frozen: &is_frozen };
        let Update { changes, others } = core.build(rule, &subject, grads, |at, _| {
            let mut state = State::initial(rule, values[at].shape());
            state.tensors.iter_mut().for_each(|tensor| *tensor = tensor.placeholder_in(scopes.clone()));
            first_inputs[at] = ports.inputs.len();
            ports.inputs.extend_from_slice(&state.tensors);
            Ok(state)
        })?;
        ports.outputs.extend(others);
        let port = |Change { at, value, state, numbers }| {
            let (output, first_input, first_number) =
                (ports.outputs.len(), first_inputs[at], ports.numbers.len());
            let ported = state.as_ref().map(|_| StatePorts {
                first_input,
                first_number,
                overrides: core.overrides(&held[at]),
            });
            let state = state.into_iter().flat_map(|state| state.tensors).zip(first_input..);
            for (new, input) in [(value, at)].into_iter().chain(state) {
                ports.donations.push((ports.outputs.len(), input));
                ports.outputs.push(new);
            }
            ports.numbers.extend(numbers);
            Ported { at, output, state: ported }
        };
        Ok(Self(changes.into_iter().map(port).collect()))
    }

    /// Takes the step, whole or not at all. All the other ports of `replay` are bound.
    pub fn run(
        &self,
        (core, rule): (&mut Core, &dyn UpdateRule),
        held: &[Held],
        replay: &mut Replay,
    ) -> Result<()> {
        let formula = rule.formula().expect("the rule is the one that was recorded");
        let mut values: Locks = held.iter().map(|held| held.slot.lock()).collect();
        let outcome = core
            .check_numbers()
            .and_then(|()| self.make_states((core, rule), held, &values, replay))
            .and_then(|()| self.bind(core, formula, held, &values, replay))
            .and_then(|()| {
                self.for_each_tensor(core, held, &mut values, |[input, _], node| {
                    replay.lend(Some(input), node)
                });
                replay.run().inspect_err(|_| {
                    self.for_each_tensor(core, held, &mut values, |[input, _], node| {
                        replay.take_back(input, node)
                    });
                })
            });
        if outcome.is_err() {
            core.states.retain(|_, state| state.steps > 0);
            return outcome;
        }
        self.for_each_tensor(core, held, &mut values, |[_, output], node| replay.deliver(output, node));
        for (at, _) in self.trained() {
            core.states.entry(held[at].slot.id).and_modify(|state| state.steps += 1);
        }
        core.steps += 1;
        Ok(())
    }

    fn trained(&self) -> impl Iterator<Item = (usize, StatePorts)> {
        self.0.iter().filter_map(|change| Some((change.at, change.state?)))
    }

    /// Gives the parameters that lack one a state, on the step's device.
    fn make_states(
        &self,
        (core, rule): (&mut Core, &dyn UpdateRule),
        held: &[Held],
        values: &Locks,
        replay: &Replay,
    ) -> Result<()> {
        let device = replay.device();
        let is_here = |tensor: &Node| tensor.device().is_none_or(|own| own == device);
        let mut made = Vec::new();
        for (at, _) in self.trained() {
            let slot = held[at].slot.id;
            if !core.states.get(&slot).is_some_and(|state| state.tensors.iter().all(is_here)) {
                let state = core.state_on(rule, slot, values[at].shape(), Some(device))?;
                made.extend_from_slice(&state.tensors);
                core.states.insert(slot, state);
            }
        }
        graph::evaluate(&made.iter().collect::<Vec<_>>())
    }

    fn bind(
        &self,
        core: &Core,
        formula: &dyn Formula,
        held: &[Held],
        values: &Locks,
        replay: &mut Replay,
    ) -> Result<()> {
        values.iter().enumerate().try_for_each(|(input, value)| replay.bind(input, value))?;
        // Most parameters have the numbers of the one before.
        let (mut known, mut numbers) = (None, Numbers::new());
        for (at, ports) in self.trained() {
            let state = &core.states[&held[at].slot.id];
            (ports.first_input..)
                .zip(&state.tensors)
                .try_for_each(|(input, tensor)| replay.bind(input, tensor))?;
            if known.replace((ports.overrides, state.steps)) != known {
                let values = formula.numbers(&core.settings(ports.overrides, state.steps));
                numbers = values.into_iter().map(|value| Scalar::Float(value).encode(DType::F32)).collect();
            }
            (ports.first_number..).zip(&numbers).for_each(|(number, &bits)| replay.set_number(number, bits));
        }
        Ok(())
    }

    /// Calls `visit([input, output], node)` on each tensor that the step replaces.
    fn for_each_tensor(
        &self,
        core: &mut Core,
        held: &[Held],
        values: &mut Locks,
        mut visit: impl FnMut([usize; 2], &mut Node),
    ) {
        for &Ported { at, output, state } in &self.0 {
            visit([at, output], &mut values[at]);
            if let Some((ports, state)) = state.zip(core.states.get_mut(&held[at].slot.id)) {
                for (part, tensor) in state.tensors.iter_mut().enumerate() {
                    visit([ports.first_input + part, output + 1 + part], tensor);
                }
            }
        }
    }
}

//! An optimizer's part of a compiled step: its inputs and outputs, and the numbers of each call.
//!
//! A built-in rule states its numbers. A user's rule may compute them in any way, so it is called on stand-ins, once for
//! each class of parameters. If it builds the graph that was recorded, that graph's numbers are the new ones.

use rustc_hash::FxHashMap;

use super::commit::{Commit, Target};
use super::rule_graph::Listing;
use super::state::State;
use super::step::{Overrides, RuleCall, Snapshot};
use super::{Core, UpdateRule};
use crate::error::Result;
use crate::graph::{self, Follows, Interface, Node, Replay, Scope, Scopes};
use crate::ir::{DType, Scalar};
use crate::module::{Grads, NamedParam};

/// Where a replay has the updates of one model. Its first inputs are the parameters and buffers.
pub(crate) struct RecordedUpdate {
    targets: Vec<Target>,
    /// The positions of the parameters and buffers that are no targets.
    unchanged: Vec<usize>,
    classes: Vec<Class>,
    /// The output that is the gradients' norm.
    norm: usize,
}

/// Parameters for which a rule has built the same graph with the same numbers.
struct Class {
    overrides: Overrides,
    dtype: DType,
    /// That of the graph, for a user's rule.
    structure: Option<u64>,
    /// How many numbers each member has.
    numbers: usize,
    members: Vec<Member>,
}

struct Member {
    at: usize,
    /// Where the replay has its numbers.
    first_number: usize,
}

/// Whether a recorded update serves for the next step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fit {
    Yes,
    /// The parameters of a class have had different numbers of updates by now.
    OtherClasses,
    /// A user's rule builds another graph for this step, or reads a value.
    OtherGraph,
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
        let overrides = core.trained_overrides(named);
        let values: Vec<Node> = named.iter().map(|named| named.slot.node()).collect();
        let snapshot = Snapshot { named, values: values.iter().collect(), overrides: &overrides };
        let state_of = |at: usize, rule: &dyn UpdateRule, _| {
            let mut state = State::initial(rule, &values[at]);
            state.steps = core.updates_of(&named[at]);
            state.tensors.iter_mut().for_each(|tensor| *tensor = tensor.placeholder_in(scopes.clone()));
            Ok(state)
        };
        let mut classes = Vec::<Class>::new();
        let mut known = FxHashMap::default();
        let classify = |RuleCall { at, overrides, old, graph }: &RuleCall| {
            let listing = core.rule_of(*overrides, rule).formula().is_none().then(|| graph.listing());
            let numbers: Vec<Node> = match &listing {
                Some(listing) => listing.numbers().cloned().collect(),
                None => graph.formula_numbers.to_vec(),
            };
            let (structure, dtype) = (listing.as_ref().map(Listing::structure), values[*at].dtype());
            let bits: Vec<u64> = listing.iter().flat_map(Listing::bits).collect();
            let class =
                *known.entry((*overrides, old.steps, dtype, structure, bits)).or_insert(classes.len());
            if class == classes.len() {
                let (overrides, numbers) = (*overrides, numbers.len());
                classes.push(Class { overrides, dtype, structure, numbers, members: Vec::new() });
            }
            classes[class].members.push(Member { at: *at, first_number: interface.numbers.len() });
            interface.numbers.extend(numbers);
        };
        let update = core.build(rule, &snapshot, grads, state_of, classify)?;

        let targets = update.targets();
        let mut is_changed = vec![false; named.len()];
        interface.inputs = values;
        interface.outputs.extend(update.others);
        let norm = interface.outputs.len();
        interface.outputs.push(update.norm);
        for change in update.changes {
            is_changed[change.at] = true;
            interface.replace(change.at, change.value);
            let Some(state) = change.state else { continue };
            for (old, new) in state.old.tensors.into_iter().zip(state.new) {
                interface.replace(interface.inputs.len(), new);
                interface.inputs.push(old);
            }
        }
        let unchanged = (0..named.len()).filter(|&at| !is_changed[at]).collect();
        Ok(Self { targets, unchanged, classes, norm })
    }

    /// Whether the next update can be recorded, which one that reads a value cannot.
    pub fn is_possible((core, rule): (&Core, &dyn UpdateRule), named: &[NamedParam]) -> bool {
        named.iter().zip(core.trained_overrides(named)).all(|(param, overrides)| match overrides {
            Some(overrides) if core.rule_of(overrides, rule).formula().is_none() => {
                probe((core, rule), overrides, param).is_some()
            }
            _ => true,
        })
    }

    /// If it fits, `numbers` are those of the next step, class by class.
    pub fn find_numbers(
        &self,
        (core, rule): (&Core, &dyn UpdateRule),
        named: &[NamedParam],
        numbers: &mut Vec<u64>,
    ) -> Fit {
        numbers.clear();
        for Class { overrides, dtype, structure, members, .. } in &self.classes {
            let first = &named[members[0].at];
            let updates = core.updates_of(first);
            if members.iter().any(|member| core.updates_of(&named[member.at]) != updates) {
                return Fit::OtherClasses;
            }
            if let Some(formula) = core.rule_of(*overrides, rule).formula() {
                let values = formula.numbers(&core.settings(*overrides, updates));
                numbers.extend(values.into_iter().map(|value| Scalar::Float(value).encode(*dtype)));
                continue;
            }
            let Some(listing) = probe((core, rule), *overrides, first) else { return Fit::OtherGraph };
            if Some(listing.structure()) != *structure {
                return Fit::OtherGraph;
            }
            numbers.extend(listing.bits());
        }
        Fit::Yes
    }

    /// Takes the step with the `numbers` that were found for it, whole or not at all. All the other inputs of `replay` are bound.
    pub fn run(
        &self,
        (core, rule): (&mut Core, &dyn UpdateRule),
        named: &[NamedParam],
        mut numbers: &[u64],
        replay: &mut Replay,
    ) -> Result<()> {
        core.check_numbers()?;
        let mut norm = core.last_norm.take().unwrap_or_else(|| Node::constant(0.0, &[], DType::F32));
        replay.recycle(&mut norm);
        let mut commit = Commit::lock(core, named);
        self.make_states(rule, named, &mut commit, replay)?;
        for &at in &self.unchanged {
            replay.bind(at, &commit.values[at])?;
        }
        for class in &self.classes {
            let own = numbers.split_off(..class.numbers).expect("each class has its numbers");
            for member in &class.members {
                (member.first_number..).zip(own).for_each(|(number, &bits)| replay.set_number(number, bits));
            }
        }
        commit.replay(&self.targets, replay)?;
        replay.deliver(self.norm, &mut norm);
        commit.core.last_norm = Some(norm);
        Ok(())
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
        for class in &self.classes {
            for &Member { at, .. } in &class.members {
                let slot = named[at].slot.id;
                if !core.states.get(&slot).is_some_and(|state| state.tensors.iter().all(is_here)) {
                    let rule = core.rule_of(class.overrides, rule);
                    let state = core.state_on(rule, slot, &values[at], Some(device))?;
                    made.extend_from_slice(&state.tensors);
                    core.states.insert(slot, state);
                }
            }
        }
        graph::evaluate(&made.iter().collect::<Vec<_>>())
    }
}

/// The graph of a user's rule for the next update of `param`. `None` if the rule reads a value or fails.
///
/// The stand-ins are ones and no placeholders, since a rule has no way to return the error of reading those.
fn probe(
    (core, rule): (&Core, &dyn UpdateRule),
    overrides: Overrides,
    param: &NamedParam,
) -> Option<Listing> {
    let rule = core.rule_of(overrides, rule);
    let scope = Scope::open(Follows::Everything);
    let scopes = scope.as_set();
    let stand_in = |like: &Node| Node::constant(1.0, like.shape(), like.dtype()).alias_in(scopes.clone());
    let weights = param.slot.node();
    let state = core.states.get(&param.slot.id).cloned().unwrap_or_else(|| State::initial(rule, &weights));
    let state = State { tensors: state.tensors.iter().map(stand_in).collect(), ..state };
    let inputs = [stand_in(&weights), stand_in(&weights)];
    let graph = core.call_rule(rule, overrides, &param.paths[0], inputs, &state).ok()?;
    (!scope.was_read()).then(|| graph.listing())
}

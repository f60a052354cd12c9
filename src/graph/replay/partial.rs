//! Lets a replay run only the part of its graph that changed inputs lead to.
//!
//! Inputs come in classes that change together. Between calls the replay keeps the outputs, and each value that
//! depends on fewer classes than something that reads it: those are what a partial run can start from.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Interface, Replay, capture, number_node};
use crate::error::Result;
use crate::graph::{Node, cache};
use crate::ir::Op;

/// A set of classes, as bits.
type Classes = u64;

const WEIGHTS: Classes = 1 << 0;
/// They change on every call.
const NUMBERS: Classes = 1 << 1;
/// Each argument has a bit of its own, as far as they last.
const ARGUMENT_BITS: Range<u32> = 2..Classes::BITS;

/// What has changed since a replay's last run, and which of its values depend on that.
pub(crate) struct Partial {
    /// What each stored value is computed from. For an input that is nothing.
    dependencies: Vec<Classes>,
    inputs: Vec<Input>,
    changed: Classes,
}

struct Input {
    class: Classes,
    /// The id of the node that it was last bound to.
    node: u64,
}

impl Partial {
    /// A partial replay. The inputs before `first_weight` change one by one, and the others together.
    pub fn replay(interface: &Interface, first_weight: usize) -> Result<Replay> {
        let arguments = ARGUMENT_BITS.cycle().take(first_weight).map(|bit| 1 << bit);
        let mut input_classes: Vec<Classes> = arguments.collect();
        input_classes.resize(interface.inputs.len(), WEIGHTS);
        let mut class_of: FxHashMap<u64, Classes> =
            interface.inputs.iter().map(Node::id).zip(input_classes.iter().copied()).collect();
        class_of.extend(interface.numbers.iter().map(|number| (number_node(number).id(), NUMBERS)));

        let capture = capture(interface)?;
        let mut classes = Vec::<Classes>::new();
        let mut is_free = Vec::<bool>::new();
        let mut is_kept = vec![false; capture.visits.len()];
        for (at, (visit, instr)) in capture.visits.iter().zip(&capture.program.instrs).enumerate() {
            let own = class_of.get(&visit.node.id()).copied().unwrap_or(0);
            classes.push(instr.inputs().fold(own, |all, input| all | classes[input]));
            let moves_nothing =
                instr.inputs.is_empty() || matches!(instr.op, Op::View(_)) || instr.op.is_identity();
            is_free.push(moves_nothing && instr.inputs().all(|input| is_free[input]));
            for input in instr.inputs() {
                let is_worth_keeping = !is_free[input] && classes[input] & NUMBERS == 0;
                is_kept[input] |= is_worth_keeping && classes[input] != classes[at];
            }
        }

        // Its many variants would crowd the plan cache.
        let compile = |device, program| cache::compile(device, program).map(Arc::new);
        let mut replay = Replay::keeping(capture, interface, is_kept, compile);
        let mut dependencies: Vec<Classes> = replay.values.iter().map(|value| classes[value.instr]).collect();
        for &input in replay.inputs.iter().flatten() {
            dependencies[input] = 0;
        }
        let inputs = input_classes.into_iter().map(|class| Input { class, node: 0 }).collect();
        replay.partial = Some(Self { dependencies, inputs, changed: 0 });
        Ok(replay)
    }

    pub(super) fn note_binding(&mut self, input: usize, node: &Node) {
        let input = &mut self.inputs[input];
        if input.node != node.id() {
            input.node = node.id();
            self.changed |= input.class;
        }
    }
}

impl Replay {
    /// Empties the stored values that depend on what has changed since the last run.
    pub(super) fn drop_outdated_values(&mut self) {
        let Some(partial) = &mut self.partial else { return };
        for (value, dependencies) in self.values.iter_mut().zip(&partial.dependencies) {
            if dependencies & (partial.changed | NUMBERS) != 0 {
                value.store(None, &mut self.bindings);
            }
        }
        partial.changed = 0;
    }
}

//! A replay of only the part of a graph that its changed inputs lead to.
//!
//! Inputs come in classes that change together. Between calls it keeps the outputs, and each value that
//! depends on fewer classes than something that reads it: those are what a partial run can start from.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Ports, Replay, capture};
use crate::backend::{Array, Device};
use crate::error::Result;
use crate::graph::{Node, cache, evaluate};
use crate::ir::Op;

/// A set of classes.
type Classes = u64;

pub(crate) struct Partial {
    replay: Replay,
    /// What each instruction depends on.
    classes: Vec<Classes>,
    /// For each input: its class, and the node that it last was.
    inputs: Vec<(usize, u64)>,
}

impl Partial {
    pub const CLASSES: usize = Classes::BITS as usize;

    pub fn device(&self) -> Device {
        self.replay.device()
    }

    /// `inputs` are distinct nodes, each with its class. Those of the class `volatile` change on every call.
    pub fn new(inputs: &[(&Node, usize)], volatile: usize, outputs: &[Node]) -> Result<Self> {
        let class_of: FxHashMap<u64, usize> =
            inputs.iter().map(|(node, class)| (node.id(), *class)).collect();
        let nodes = inputs.iter().map(|&(node, _)| node.clone()).collect();
        let ports = Ports { inputs: nodes, outputs: outputs.to_vec(), ..Ports::default() };
        let capture = capture(&ports)?;
        let mut classes = Vec::<Classes>::new();
        let mut is_free = Vec::<bool>::new();
        let mut is_kept = vec![false; capture.visits.len()];
        for (at, (visit, instr)) in capture.visits.iter().zip(&capture.program.instrs).enumerate() {
            let own = class_of.get(&visit.node.id()).map_or(0, |class| 1 << class);
            classes.push(instr.inputs().fold(own, |all, input| all | classes[input]));
            let moves_nothing =
                instr.inputs.is_empty() || matches!(instr.op, Op::View(_)) || instr.op.is_identity();
            is_free.push(moves_nothing && instr.inputs().all(|input| is_free[input]));
            for input in
                instr.inputs().filter(|&input| !is_free[input] && classes[input] & 1 << volatile == 0)
            {
                is_kept[input] |= classes[input] != classes[at];
            }
        }
        // Its many variants would crowd the plan cache.
        let compile = |device, program| cache::compile(device, program).map(Arc::new);
        let replay = Replay::keeping(capture, &ports, is_kept, compile);
        Ok(Self { replay, classes, inputs: inputs.iter().map(|&(_, class)| (class, 0)).collect() })
    }

    /// The value and the device of each output. `inputs` have the shapes and types of those that it was made with.
    pub fn call(&mut self, inputs: &[&Node]) -> Result<Vec<(Array, Option<Device>)>> {
        evaluate(inputs)?;
        let changed = inputs.iter().zip(&self.inputs).filter(|(node, (_, last))| node.id() != *last);
        let changed = changed.fold(0, |all: Classes, (_, (class, _))| all | 1 << class);
        for place in 0..self.replay.places.len() {
            if self.classes[self.replay.places[place].instr] & changed != 0 {
                self.replay.hold(place, None);
            }
        }
        for (at, node) in inputs.iter().enumerate() {
            self.replay.bind(at, node)?;
            self.inputs[at].1 = node.id();
        }
        self.replay.run()?;
        Ok((0..self.replay.outputs.len()).map(|output| self.replay.output(output)).collect())
    }
}

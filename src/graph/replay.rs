//! Runs a captured graph again on new inputs, and only the part of it that the changed ones lead to.
//!
//! Inputs come in classes that change together. Between calls it keeps the outputs, and each value that
//! depends on fewer classes than something that reads it: those are what a partial run can start from.

use rustc_hash::FxHashMap;

use super::capture::Capture;
use super::{Node, cache, evaluate, sites};
use crate::backend::{Array, Bindings, Device, Executable};
use crate::error::{Error, Result};
use crate::ir::{Arg, Instr, Op, Program, Strides};

/// A set of classes.
type Classes = u64;
const MAX_VARIANTS: usize = 64;

/// A value that is passed to a run, because it is an input or was kept.
struct Held {
    instr: usize,
    slot: usize,
    array: Option<Array>,
}

pub(crate) struct Replay {
    program: Program,
    bindings: Bindings,
    device: Option<Device>,
    /// What each instruction depends on.
    classes: Vec<Classes>,
    /// For each input: its class, the node that it last was, and its place in `held` if the graph uses it.
    inputs: Vec<(usize, u64, Option<usize>)>,
    held: Vec<Held>,
    /// The place of each output in `held`, and its device.
    outputs: Vec<(usize, Option<Device>)>,
    /// For the places that are to be computed and the strides of the others: the plan that does it.
    variants: FxHashMap<Vec<Option<Strides>>, Executable>,
}

impl Replay {
    pub const CLASSES: usize = Classes::BITS as usize;

    pub fn device(&self) -> Device {
        self.device.unwrap_or_default()
    }

    /// `inputs` are distinct nodes, each with its class. Those of the class `volatile` change on every call.
    pub fn new(inputs: &[(&Node, usize)], volatile: usize, outputs: &[&Node]) -> Result<Self> {
        let class_of: FxHashMap<u64, usize> =
            inputs.iter().map(|(node, class)| (node.id(), *class)).collect();
        let capture = Capture::new(outputs, |node| class_of.contains_key(&node.id()));
        capture.require_values()?;
        let Capture { visits, program, mut bindings, .. } = capture;
        bindings.sites = sites(&visits);
        let mut classes = Vec::<Classes>::new();
        let mut is_free = Vec::<bool>::new();
        let mut is_held = vec![false; visits.len()];
        for (at, (visit, instr)) in visits.iter().zip(&program.instrs).enumerate() {
            let own = class_of.get(&visit.node.id()).map_or(0, |class| 1 << class);
            classes.push(instr.inputs().fold(own, |all, input| all | classes[input]));
            let moves_nothing =
                instr.inputs.is_empty() || matches!(instr.op, Op::View(_)) || instr.op.is_identity();
            is_free.push(moves_nothing && instr.inputs().all(|input| is_free[input]));
            is_held[at] = own != 0;
            for input in
                instr.inputs().filter(|&input| !is_free[input] && classes[input] & 1 << volatile == 0)
            {
                is_held[input] |= classes[input] != classes[at];
            }
        }
        program.outputs.iter().for_each(|&output| is_held[output] = true);
        let hold = |instr| Held { instr, slot: bindings.push(Arg::Bits(0), None) as usize, array: None };
        let held: Vec<Held> = (0..visits.len()).filter(|&at| is_held[at]).map(hold).collect();
        let place =
            |node: &Node| held.binary_search_by_key(&node.id(), |held| visits[held.instr].node.id()).ok();
        Ok(Self {
            device: outputs.iter().find_map(|output| output.device()),
            inputs: inputs.iter().map(|&(node, class)| (class, 0, place(node))).collect(),
            outputs: outputs
                .iter()
                .map(|node| (place(node).expect("outputs are held"), node.device()))
                .collect(),
            program,
            bindings,
            classes,
            held,
            variants: FxHashMap::default(),
        })
    }

    /// The value and the device of each output. `inputs` have the shapes and types of those that it was made with.
    pub fn call(&mut self, inputs: &[&Node]) -> Result<Vec<(Array, Option<Device>)>> {
        evaluate(inputs)?;
        let is_new = |(node, (_, last, _)): &(&&Node, &(usize, u64, _))| node.id() != *last;
        let changed = inputs
            .iter()
            .zip(&self.inputs)
            .filter(is_new)
            .fold(0, |all: Classes, (_, (class, ..))| all | 1 << class);
        for place in 0..self.held.len() {
            if self.classes[self.held[place].instr] & changed != 0 {
                self.hold(place, None);
            }
        }
        for (at, node) in inputs.iter().enumerate() {
            if let (_, _, Some(place)) = self.inputs[at] {
                self.hold(place, Some(node.resident()?));
            }
            self.inputs[at].1 = node.id();
        }
        let missing: Vec<usize> =
            (0..self.held.len()).filter(|&place| self.held[place].array.is_none()).collect();
        if !missing.is_empty() {
            let key: Vec<_> = self
                .held
                .iter()
                .map(|held| held.array.as_ref().map(|array| array.layout().strides.clone()))
                .collect();
            if !self.variants.contains_key(&key) {
                if self.variants.len() == MAX_VARIANTS {
                    self.variants.clear();
                }
                self.variants.insert(key.clone(), cache::compile(self.device(), self.variant(&missing))?);
            }
            let arrays = self.variants[&key].run(&mut self.bindings)?;
            missing.into_iter().zip(arrays).for_each(|(place, array)| self.hold(place, Some(array)));
        }
        let output = |&(place, device): &(usize, _)| Some((self.held[place].array.clone()?, device));
        self.outputs.iter().map(output).collect::<Option<_>>().ok_or(Error::NoValue)
    }

    fn hold(&mut self, place: usize, array: Option<Array>) {
        let held = &mut self.held[place];
        self.bindings.args[held.slot] =
            Arg::Bits(array.as_ref().map_or(0, |array| array.layout().offset as u64));
        self.bindings.inputs[held.slot] = array.as_ref().map(|array| array.storage().clone());
        held.array = array;
    }

    /// The program that computes the `missing` places from the others.
    fn variant(&self, missing: &[usize]) -> Program {
        let mut program = Program {
            outputs: missing.iter().map(|&place| self.held[place].instr).collect(),
            ..self.program.clone()
        };
        for Held { instr, slot, array } in &self.held {
            if let (Some(array), instr) = (array, &mut program.instrs[*instr]) {
                let op = Op::Input(array.layout().strides.clone());
                *instr = Instr { op, inputs: Default::default(), slot: Some(*slot as u32), ..instr.clone() };
            }
        }
        program.without_dead_code()
    }
}

//! Runs a captured graph again, on new inputs and with new numbers.
//!
//! A replay stores the values of its inputs, of its outputs, and of whatever it keeps between runs. A run computes the
//! missing ones from the others. It allocates nothing once it has a plan for their strides.

mod partial;
mod state;

use std::sync::Arc;

pub(crate) use partial::Partial;
use rustc_hash::FxHashSet;

use super::capture::Capture;
use super::node::Ready;
use super::{Key, Node, cache, sites};
use crate::backend::{Array, Bindings, Device, Executable, Vacated};
use crate::error::Result;
use crate::ir::{Arg, DType, Instr, Op, Program, Scalar, Strides};

const MAX_VARIANTS: usize = 64;

/// The nodes through which a replay meets its caller, who knows each by its position here.
#[derive(Default)]
pub(crate) struct Interface {
    /// They are distinct.
    pub inputs: Vec<Node>,
    /// Nodes whose run-time argument is set for each run, or aliases of such.
    pub numbers: Vec<Node>,
    pub outputs: Vec<Node>,
    /// `(output, input)` for each tensor that [`Replay::update`] replaces. The input is donated to the output.
    pub state: Vec<(usize, usize)>,
}

impl Interface {
    /// Adds a tensor to the state: `new` is what an update makes of this input.
    pub fn replace(&mut self, input: usize, new: Node) {
        self.state.push((self.outputs.len(), input));
        self.outputs.push(new);
    }
}

/// The node that holds the run-time argument of one of [`Interface::numbers`].
pub(super) fn number_node(number: &Node) -> Node {
    number.aliased().unwrap_or_else(|| number.clone())
}

/// The value of an instruction that is an input or an output of a run.
struct StoredValue {
    instr: usize,
    slot: usize,
    /// `None` while it is missing. The bindings have its storage.
    array: Option<Vacated>,
    /// The stored value whose memory it may take.
    donor: Option<usize>,
}

impl StoredValue {
    fn strides(&self) -> Option<&Strides> {
        self.array.as_ref().map(|array| &array.layout().strides)
    }

    fn store(&mut self, array: Option<Array>, bindings: &mut Bindings) {
        let offset = array.as_ref().map_or(0, |array| array.layout().offset as u64);
        bindings.args[self.slot] = Arg::Bits(offset);
        bindings.inputs[self.slot] = array.as_ref().map(|array| array.storage().clone());
        self.array = array.map(Array::vacate);
    }
}

struct Variant {
    /// The strides of each stored value. It computes those that have none.
    strides: Vec<Option<Strides>>,
    executable: Arc<Executable>,
}

pub(crate) struct Replay {
    program: Program,
    bindings: Bindings,
    device: Option<Device>,
    values: Vec<StoredValue>,
    /// The stored value of each input, and the slot of each number, if the graph uses it.
    inputs: Vec<Option<usize>>,
    numbers: Vec<Option<usize>>,
    /// The stored value of each output, and its device.
    outputs: Vec<(usize, Option<Device>)>,
    /// As in `Interface`.
    state: Vec<(usize, usize)>,
    /// `None` if every run computes the whole graph.
    partial: Option<Partial>,
    /// The one that was used last comes first.
    variants: Vec<Variant>,
    compile: fn(Device, Program) -> Result<Arc<Executable>>,
    /// The boxes that lent values have left empty.
    #[allow(clippy::vec_box, reason = "it is the boxes that are to be used again")]
    boxes: Vec<Box<Ready>>,
}

impl Replay {
    /// It keeps nothing between calls, so its program is the one that evaluating the outputs would run.
    pub fn new(interface: &Interface) -> Result<Self> {
        let capture = capture(interface)?;
        let is_kept = vec![false; capture.visits.len()];
        Ok(Self::keeping(capture, interface, is_kept, cache::executable))
    }

    /// It also stores the values of the instructions that are marked.
    fn keeping(
        capture: Capture,
        interface: &Interface,
        mut is_stored: Vec<bool>,
        compile: fn(Device, Program) -> Result<Arc<Executable>>,
    ) -> Self {
        let Capture { visits, program, mut bindings, .. } = capture;
        bindings.sites = sites(&visits);
        let position = |node: &Node| visits.binary_search_by_key(&node.id(), |visit| visit.node.id()).ok();
        for at in interface.inputs.iter().chain(&interface.outputs).filter_map(position) {
            is_stored[at] = true;
        }
        let mut values = Vec::new();
        for instr in (0..visits.len()).filter(|&at| is_stored[at]) {
            let slot = bindings.push(Arg::Bits(0), None) as usize;
            values.push(StoredValue { instr, slot, array: None, donor: None });
        }
        let value = |node: &Node| values.binary_search_by_key(&position(node)?, |value| value.instr).ok();
        let inputs: Vec<_> = interface.inputs.iter().map(value).collect();
        let output = |node: &Node| (value(node).expect("an output is stored"), node.device());
        let outputs: Vec<_> = interface.outputs.iter().map(output).collect();
        // No plan knows of an input that is passed on as it is, so any would overwrite it.
        let given_out: FxHashSet<usize> = outputs.iter().map(|&(value, _)| value).collect();
        for &(output, input) in &interface.state {
            values[outputs[output].0].donor = inputs[input].filter(|donor| !given_out.contains(donor));
        }
        let slot = |number: &Node| Some(program.instrs[position(&number_node(number))?].slot());
        Self {
            device: interface.outputs.iter().find_map(Node::device),
            numbers: interface.numbers.iter().map(slot).collect(),
            program,
            bindings,
            values,
            inputs,
            outputs,
            state: interface.state.clone(),
            partial: None,
            variants: Vec::new(),
            compile,
            boxes: Vec::new(),
        }
    }

    pub fn device(&self) -> Device {
        self.device.unwrap_or_default()
    }

    /// `node` has the shape and the type of that input, and is evaluated if need be. No gradient can pass through a replay.
    pub fn bind(&mut self, input: usize, node: &Node) -> Result<()> {
        node.scopes().refuse_to_cut("a compiled step")?;
        if let Some(value) = self.inputs[input] {
            self.values[value].store(Some(node.resident()?), &mut self.bindings);
        }
        if let Some(partial) = &mut self.partial {
            partial.note_binding(input, node);
        }
        Ok(())
    }

    /// `bits` are as the node's own argument was.
    pub fn set_number(&mut self, number: usize, bits: u64) {
        if let Some(slot) = self.numbers[number] {
            self.bindings.args[slot] = Arg::Bits(bits);
        }
    }

    /// Makes `bits` the random key whose halves are the numbers `first` and the next.
    pub fn set_key(&mut self, first: usize, bits: u64) {
        for (number, half) in (first..).zip(Key::halves(bits)) {
            self.set_number(number, Scalar::Int(half.into()).encode(DType::U32));
        }
    }

    /// All inputs are bound. After an error they are as they were.
    pub fn run(&mut self) -> Result<()> {
        self.drop_outdated_values();
        if self.values.iter().all(|value| value.array.is_some()) {
            return Ok(());
        }
        self.choose_variant()?;
        self.variants[0].executable.run(&mut self.bindings)?;
        // The run has an output for each missing value, in order.
        for value in self.values.iter_mut().rev().filter(|value| value.array.is_none()) {
            let array = self.bindings.outputs.pop();
            value.store(array, &mut self.bindings);
        }
        Ok(())
    }

    fn array(&self, value: usize) -> Option<Array> {
        let StoredValue { slot, array, .. } = &self.values[value];
        Some(array.clone()?.refill(self.bindings.inputs[*slot].clone()?))
    }

    /// Puts first the variant for the stored values as they are.
    fn choose_variant(&mut self) -> Result<()> {
        let strides = || self.values.iter().map(StoredValue::strides);
        let fits = |variant: &Variant| variant.strides.iter().map(Option::as_ref).eq(strides());
        if let Some(at) = self.variants.iter().position(fits) {
            self.variants[..=at].rotate_right(1);
            return Ok(());
        }
        let executable = (self.compile)(self.device(), self.remaining_program())?;
        let variant = Variant { strides: strides().map(Option::<&Strides>::cloned).collect(), executable };
        self.variants.truncate(MAX_VARIANTS - 1);
        self.variants.insert(0, variant);
        Ok(())
    }

    /// The program that computes the missing values from the others.
    fn remaining_program(&self) -> Program {
        let mut program = Program { instrs: self.program.instrs.clone(), ..Program::default() };
        for value in &self.values {
            let Some(strides) = value.strides() else {
                if let Some(donor) = value.donor {
                    program.donations.push((program.outputs.len(), self.values[donor].slot));
                }
                program.outputs.push(value.instr);
                continue;
            };
            let instr = &mut program.instrs[value.instr];
            let op = Op::Input(strides.clone());
            *instr = Instr { op, inputs: Default::default(), slot: Some(value.slot as u32), ..instr.clone() };
        }
        program.without_dead_code()
    }
}

fn capture(interface: &Interface) -> Result<Capture> {
    let inputs: FxHashSet<u64> = interface.inputs.iter().map(Node::id).collect();
    let capture =
        Capture::new(&interface.outputs.iter().collect::<Vec<_>>(), |node| inputs.contains(&node.id()));
    capture.require_values().map(|()| capture)
}

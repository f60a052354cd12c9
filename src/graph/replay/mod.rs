//! Runs a captured graph again, on new inputs and with new numbers.
//!
//! The inputs, the outputs and whatever is kept between runs each have a place. A run computes the places that are
//! empty from the others. It allocates nothing once it has a plan for their strides.

mod partial;
mod state;

use std::sync::Arc;

pub(crate) use partial::Partial;
use rustc_hash::FxHashSet;

use super::capture::Capture;
use super::node::Ready;
use super::{Node, cache, sites};
use crate::backend::{Array, Bindings, Device, Executable, Vacated};
use crate::error::Result;
use crate::ir::{Arg, Instr, Op, Program, Strides};

const MAX_VARIANTS: usize = 64;

/// The nodes through which a replay meets its caller, who knows each by its position here.
#[derive(Default)]
pub(crate) struct Ports {
    /// They are distinct.
    pub inputs: Vec<Node>,
    /// Nodes whose run-time argument is set for each run, or aliases of such.
    pub numbers: Vec<Node>,
    pub outputs: Vec<Node>,
    /// `(output, input)`: the output may overwrite the input, if that is lent.
    pub donations: Vec<(usize, usize)>,
}

struct Place {
    instr: usize,
    slot: usize,
    /// The bindings have its storage.
    array: Option<Vacated>,
    /// The place whose memory it may take.
    donor: Option<usize>,
}

impl Place {
    fn strides(&self) -> Option<&Strides> {
        self.array.as_ref().map(|array| &array.layout().strides)
    }
}

struct Variant {
    /// Of each place. It computes those that have none.
    strides: Vec<Option<Strides>>,
    executable: Arc<Executable>,
}

pub(crate) struct Replay {
    program: Program,
    bindings: Bindings,
    device: Option<Device>,
    places: Vec<Place>,
    /// The place of each input, and the slot of each number, if the graph uses it.
    inputs: Vec<Option<usize>>,
    numbers: Vec<Option<usize>>,
    /// The place of each output, and its device.
    outputs: Vec<(usize, Option<Device>)>,
    /// The one that was used last comes first.
    variants: Vec<Variant>,
    compile: fn(Device, Program) -> Result<Arc<Executable>>,
    /// Those that lent values have left empty.
    #[allow(clippy::vec_box, reason = "it is the boxes that are to be used again")]
    boxes: Vec<Box<Ready>>,
}

impl Replay {
    /// It keeps nothing in between, so its program is the one that evaluating the outputs would run.
    pub fn new(ports: &Ports) -> Result<Self> {
        let capture = capture(ports)?;
        let is_kept = vec![false; capture.visits.len()];
        Ok(Self::keeping(capture, ports, is_kept, cache::executable))
    }

    /// The instructions that are marked get a place too.
    fn keeping(
        capture: Capture,
        ports: &Ports,
        mut has_place: Vec<bool>,
        compile: fn(Device, Program) -> Result<Arc<Executable>>,
    ) -> Self {
        let Capture { visits, program, mut bindings, .. } = capture;
        bindings.sites = sites(&visits);
        let position = |node: &Node| visits.binary_search_by_key(&node.id(), |visit| visit.node.id()).ok();
        ports.inputs.iter().chain(&ports.outputs).filter_map(position).for_each(|at| has_place[at] = true);
        let new_place = |instr| {
            let slot = bindings.push(Arg::Bits(0), None) as usize;
            Place { instr, slot, array: None, donor: None }
        };
        let mut places: Vec<Place> = (0..visits.len()).filter(|&at| has_place[at]).map(new_place).collect();
        let place = |node: &Node| places.binary_search_by_key(&position(node)?, |place| place.instr).ok();
        let inputs: Vec<_> = ports.inputs.iter().map(place).collect();
        let output = |node: &Node| (place(node).expect("an output has a place"), node.device());
        let outputs: Vec<_> = ports.outputs.iter().map(output).collect();
        // No plan knows of an input that is passed on as it is, so any would overwrite it.
        let given_out: FxHashSet<usize> = outputs.iter().map(|&(place, _)| place).collect();
        for &(output, input) in &ports.donations {
            places[outputs[output].0].donor = inputs[input].filter(|donor| !given_out.contains(donor));
        }
        let slot = |node: &Node| {
            let number = position(&node.aliased().unwrap_or_else(|| node.clone()))?;
            Some(program.instrs[number].slot())
        };
        Self {
            device: ports.outputs.iter().find_map(Node::device),
            numbers: ports.numbers.iter().map(slot).collect(),
            program,
            bindings,
            places,
            inputs,
            outputs,
            variants: Vec::new(),
            compile,
            boxes: Vec::new(),
        }
    }

    pub fn device(&self) -> Device {
        self.device.unwrap_or_default()
    }

    /// `node` has the shape and the type of that input, and is evaluated if need be.
    pub fn bind(&mut self, input: usize, node: &Node) -> Result<()> {
        if let Some(place) = self.inputs[input] {
            self.hold(place, Some(node.resident()?));
        }
        Ok(())
    }

    /// `bits` are as the node's own argument was.
    pub fn set_number(&mut self, number: usize, bits: u64) {
        if let Some(slot) = self.numbers[number] {
            self.bindings.args[slot] = Arg::Bits(bits);
        }
    }

    /// All inputs are bound. After an error they are as they were.
    pub fn run(&mut self) -> Result<()> {
        if self.places.iter().all(|place| place.array.is_some()) {
            return Ok(());
        }
        self.choose_variant()?;
        self.variants[0].executable.run(&mut self.bindings)?;
        // Each empty place has one, in order.
        for place in (0..self.places.len()).rev() {
            if self.places[place].array.is_none() {
                let array = self.bindings.outputs.pop();
                self.hold(place, array);
            }
        }
        Ok(())
    }

    /// The value of an output after a run, and its device.
    pub fn output(&self, output: usize) -> (Array, Option<Device>) {
        let (place, device) = self.outputs[output];
        (self.array(place).expect("a run fills every place"), device)
    }

    fn array(&self, place: usize) -> Option<Array> {
        let Place { slot, array, .. } = &self.places[place];
        Some(array.clone()?.refill(self.bindings.inputs[*slot].clone()?))
    }

    fn hold(&mut self, place: usize, array: Option<Array>) {
        let place = &mut self.places[place];
        let offset = array.as_ref().map_or(0, |array| array.layout().offset as u64);
        self.bindings.args[place.slot] = Arg::Bits(offset);
        self.bindings.inputs[place.slot] = array.as_ref().map(|array| array.storage().clone());
        place.array = array.map(Array::vacate);
    }

    /// Puts first the variant for the places as they are.
    fn choose_variant(&mut self) -> Result<()> {
        let strides = || self.places.iter().map(Place::strides);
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

    /// The program that computes the empty places from the others.
    fn remaining_program(&self) -> Program {
        let mut program = Program { instrs: self.program.instrs.clone(), ..Program::default() };
        for place in &self.places {
            let Some(strides) = place.strides() else {
                let donation = |donor: usize| (program.outputs.len(), self.places[donor].slot);
                program.donations.extend(place.donor.map(donation));
                program.outputs.push(place.instr);
                continue;
            };
            let instr = &mut program.instrs[place.instr];
            let op = Op::Input(strides.clone());
            *instr = Instr { op, inputs: Default::default(), slot: Some(place.slot as u32), ..instr.clone() };
        }
        program.without_dead_code()
    }
}

fn capture(ports: &Ports) -> Result<Capture> {
    let inputs: FxHashSet<u64> = ports.inputs.iter().map(Node::id).collect();
    let capture = Capture::new(&ports.outputs.iter().collect::<Vec<_>>(), |node| inputs.contains(&node.id()));
    capture.require_values().map(|()| capture)
}

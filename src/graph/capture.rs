//! Writes a graph down as a program, and chooses which values a run of it should keep.

use super::node::{Node, Value};
use super::sources::Sources;
use super::{Visit, walk};
use crate::backend::Bindings;
use crate::error::{Error, Result};
use crate::ir::{Arg, Instr, Op, Origin, Program, Strides};

/// A graph down to its evaluated nodes, as a program and what to run it on. Visits and instructions pair up.
pub(super) struct Capture {
    pub visits: Vec<Visit>,
    pub program: Program,
    pub bindings: Bindings,
    /// Whether an input has no value: it stands for a traced function's argument, or has been donated.
    pub is_missing_a_value: bool,
    has_lost_a_value: bool,
    worth_keeping: Vec<bool>,
}

/// What the walk finds in a node's state.
struct Found {
    slot: Option<u32>,
    /// If it is an input of the program.
    strides: Option<Strides>,
}

impl Capture {
    /// Nodes for which `is_input` holds become inputs with no data.
    pub fn new(outputs: &[&Node], is_input: impl Fn(&Node) -> bool) -> Self {
        let mut bindings = Bindings::default();
        let mut is_missing_a_value = false;
        let mut has_lost_a_value = false;
        // Both newest first, as the walk goes.
        let mut found = Vec::with_capacity(4);
        let mut worth_keeping = Vec::new();
        let (visits, outputs) = walk(outputs, |node, state| {
            let (slot, strides) = match &state.value {
                _ if is_input(node) => (Some(bindings.push(Arg::Bits(0), None)), Some(Strides::new())),
                Value::Ready(ready) => {
                    let layout = ready.array.layout();
                    let storage = ready.array.storage().clone();
                    (
                        Some(bindings.push(Arg::Bits(layout.offset as u64), Some(storage))),
                        Some(Strides::from_slice(&layout.strides)),
                    )
                }
                value => {
                    is_missing_a_value |= matches!(value, Value::Lent) || matches!(node.op(), Op::Input(_));
                    has_lost_a_value |= matches!(value, Value::Lost);
                    let kernel = node.host_kernel().map(|kernel| bindings.push_kernel(kernel));
                    let slot = kernel.or_else(|| node.body().map(|body| body.bind(&mut bindings)));
                    (slot.or_else(|| node.arg().map(|arg| bindings.push(arg, None))), None)
                }
            };
            let is_pending = strides.is_none();
            found.push(Found { slot, strides });
            worth_keeping.push(state.worth_keeping);
            is_pending
        });
        let instr = |(at, (visit, Found { slot, strides })): (u32, (&Visit, Found))| {
            let instr = visit.to_instr(slot, Origin(at));
            if let Some(strides) = strides { Instr { op: Op::Input(strides), ..instr } } else { instr }
        };
        worth_keeping.reverse();
        let instrs = (0..).zip(visits.iter().zip(found.into_iter().rev())).map(instr).collect();
        let program = Program { instrs, outputs, donations: Vec::new() };
        Self { visits, program, bindings, is_missing_a_value, has_lost_a_value, worth_keeping }
    }

    pub fn require_values(&self) -> Result<()> {
        match (self.has_lost_a_value, self.is_missing_a_value) {
            (true, _) => Err(Error::lost()),
            (_, true) => Err(Error::no_value()),
            _ => Ok(()),
        }
    }

    /// Adds to the outputs the nodes that someone else holds, and so may use again. Were they left pending, a
    /// loop that carries one along would compute its whole history on every turn.
    ///
    /// Elementwise work fuses so well, and is so often held only as a temporary of the calling statement, that
    /// it is kept only once it comes up a second time.
    pub fn keep_held_nodes(&mut self) {
        /// What it would take to compute a node again.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        enum Effort {
            Free,
            Elementwise,
            Costly,
        }
        let mut is_output = vec![false; self.visits.len()];
        self.program.outputs.iter().for_each(|&output| is_output[output] = true);
        let mut efforts = Vec::with_capacity(self.visits.len());
        for (at, (visit, instr)) in self.visits.iter().zip(&self.program.instrs).enumerate() {
            let own = match instr.op {
                Op::Input(_) => Effort::Elementwise,
                _ if self.worth_keeping[at] => Effort::Costly,
                Op::Const(_) | Op::Scalar | Op::Iota | Op::View(_) => Effort::Free,
                Op::Map(_) => Effort::Elementwise,
                Op::Composite(ref op) if op.is_elementwise() => Effort::Elementwise,
                ref op if op.is_identity() => Effort::Elementwise,
                _ => Effort::Costly,
            };
            let effort = instr.inputs().map(|input| efforts[input]).fold(own, Effort::max);
            let can_be_kept = !is_output[at] && !instr.inputs.is_empty() && !instr.op.is_tuple();
            let is_held = visit.outside_handles > 0 && can_be_kept;
            if is_held && effort == Effort::Costly {
                self.program.outputs.push(at);
            } else if is_held && effort == Effort::Elementwise {
                visit.node.state().worth_keeping = true;
            }
            efforts.push(if is_held || is_output[at] { effort.min(Effort::Elementwise) } else { effort });
        }
    }

    /// What each node is to remember if it becomes a value.
    pub fn sources(&self) -> Vec<Sources> {
        let mut all: Vec<Sources> = Vec::with_capacity(self.visits.len());
        for (visit, instr) in self.visits.iter().zip(&self.program.instrs) {
            let mut sources = Sources::NONE;
            if let Op::Input(_) = instr.op {
                sources = visit.node.state().sources();
            } else if visit.node.has_derivative() {
                for at in visit.inputs() {
                    let input = &self.visits[at];
                    sources.add(&instr.op, &input.node, input.outside_handles > 0, all[at]);
                }
            }
            all.push(sources);
        }
        all
    }
}

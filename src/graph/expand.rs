//! Replaces each composite that a device has no kernel for by its definition.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::composite::define;
use super::{Node, Visit, walk};
use crate::ir::{Arg, Composite, DType, Instr, Op, Origin, Program, Target};

/// The positions of an instruction's results: one, unless it is a tuple that has been written out.
type Results = SmallVec<[u32; 2]>;
type Types<'a> = SmallVec<[(&'a [usize], DType); 4]>;

/// A composite in simpler ops, for inputs of certain types. A model's layers repeat, so each is built once.
struct Definition {
    /// Those after its inputs, which have the first positions.
    instrs: Vec<Instr>,
    results: Vec<usize>,
}

impl Definition {
    fn new(op: &Composite, types: &Types) -> Self {
        let input = |&(shape, dtype): &(&[usize], DType)| Node::placeholder_of(shape, dtype);
        let inputs: Vec<Node> = types.iter().map(input).collect();
        let inputs: Vec<&Node> = inputs.iter().collect();
        let results = define(op, &inputs, Some(Arg::Inherited));
        let roots: Vec<&Node> = results.iter().chain(inputs.iter().copied()).collect();
        let (visits, mut positions) = walk(&roots, |_, _| true);
        positions.truncate(results.len());
        let instr = |visit: &Visit| {
            let slot = visit.node.arg().map(|arg| match arg {
                Arg::Inherited => 0,
                other => unreachable!("a definition takes no argument of its own, but has {other:?}"),
            });
            visit.to_instr(slot, Origin::default())
        };
        Self { instrs: visits[inputs.len()..].iter().map(instr).collect(), results: positions }
    }

    /// Writes it out in place of `composite`, whose inputs are among `instrs`.
    fn append(&self, composite: &Instr, inputs: &[u32], instrs: &mut Vec<Instr>) -> Results {
        let first = instrs.len();
        let moved = |at: usize| inputs.get(at).copied().unwrap_or_else(|| (first + at - inputs.len()) as u32);
        instrs.extend(self.instrs.iter().map(|instr| {
            let slot = instr.slot.and(composite.slot);
            let mut instr = Instr { slot, origin: composite.origin, ..instr.clone() };
            instr.inputs.iter_mut().for_each(|input| *input = moved(*input as usize));
            instr
        }));
        self.results.iter().map(|&result| moved(result)).collect()
    }
}

pub(super) fn expand(program: Program, target: Target) -> Program {
    let input_type = |at: usize| (&program.instrs[at].shape[..], program.instrs[at].dtype);
    let lacks =
        |op: &Composite, instr: &Instr| !(target.has_kernel)(op, input_type(instr.inputs[0] as usize).1);
    let is_lacking = |instr: &Instr| matches!(&instr.op, Op::Composite(op) if lacks(op, instr));
    if !program.instrs.iter().any(is_lacking) {
        return program;
    }
    let mut definitions = FxHashMap::<(&Composite, Types), Definition>::default();
    let mut instrs: Vec<Instr> = Vec::with_capacity(2 * program.instrs.len());
    let mut results: Vec<Results> = Vec::with_capacity(program.instrs.len());
    for instr in &program.instrs {
        let mut inputs = SmallVec::from_slice(&instr.inputs);
        inputs.iter_mut().for_each(|input: &mut u32| *input = results[*input as usize][0]);
        results.push(match instr.op {
            Op::Composite(ref op) if lacks(op, instr) => definitions
                .entry((op, instr.inputs().map(input_type).collect()))
                .or_insert_with_key(|(op, types)| Definition::new(op, types))
                .append(instr, &inputs, &mut instrs),
            Op::Output(index) if is_lacking(&program.instrs[instr.inputs[0] as usize]) => {
                smallvec![results[instr.inputs[0] as usize][index]]
            }
            _ => {
                instrs.push(Instr { inputs, ..instr.clone() });
                smallvec![instrs.len() as u32 - 1]
            }
        });
    }
    let outputs = program.outputs.iter().map(|&output| results[output][0] as usize).collect();
    let expanded = Program { instrs, outputs, donations: program.donations.clone() };
    // A definition may use simpler composites.
    expand(expanded.without_dead_code().verified("expand"), target)
}

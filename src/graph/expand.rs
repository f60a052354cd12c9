//! Replaces each composite that a device has no kernel for by its definition.

use super::composite::{Results, define};
use super::{Node, Visit, walk};
use crate::ir::{Arg, Composite, Instr, Op, Program, Target};

pub(super) fn expand(program: Program, target: Target) -> Program {
    let lacks = |op: &Composite, instr: &Instr| {
        !(target.has_kernel)(op, program.instrs[instr.inputs[0] as usize].dtype)
    };
    let is_lacking = |instr: &Instr| matches!(&instr.op, Op::Composite(op) if lacks(op, instr));
    if !program.instrs.iter().any(is_lacking) {
        return program;
    }
    let mut results: Vec<Results> = Vec::with_capacity(program.instrs.len());
    // For each instruction, an id below those of the nodes that it becomes.
    let mut starts = Vec::with_capacity(program.instrs.len());
    for instr in &program.instrs {
        starts.push(Node::fresh_id());
        let inputs: Vec<&Node> = instr.inputs().map(|input| &results[input][0]).collect();
        let arg = instr.slot.map(|slot| Arg::Slot(slot as usize));
        results.push(match instr.op {
            Op::Composite(ref op) if lacks(op, instr) => define(op, &inputs, arg),
            Op::Output(index) if !inputs[0].op().is_tuple() => {
                [results[instr.inputs[0] as usize][index].clone()].into_iter().collect()
            }
            _ => [Node::stated(instr.op.clone(), &inputs, &instr.shape, instr.dtype, arg)]
                .into_iter()
                .collect(),
        });
    }
    let roots: Vec<&Node> = program.outputs.iter().map(|&output| &results[output][0]).collect();
    let (visits, outputs) = walk(&roots, |_, _| true);
    let instr = |visit: &Visit| {
        let slot = visit.node.arg().map(|arg| match arg {
            Arg::Slot(slot) => slot as u32,
            other => unreachable!("a definition takes no argument of its own, but has {other:?}"),
        });
        let source = starts.partition_point(|&start| start < visit.node.id()) - 1;
        visit.to_instr(slot, program.instrs[source].origin)
    };
    let instrs = visits.iter().map(instr).collect();
    Program { instrs, outputs, donations: program.donations }.verified("expand")
}

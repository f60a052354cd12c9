//! Moves out of a loop what a device's own passes have added to its body for the invariants, such as the cast of a layer's
//! weights to bf16. The rest of what no step changes has never been in the body.

use std::sync::Arc;

use smallvec::SmallVec;

use super::trimmed;
use crate::ir::{Instr, Op, Program, Strides};

pub(in crate::graph) fn hoisted(program: Program) -> Program {
    let mut instrs = Vec::with_capacity(program.instrs.len());
    let mut moved: Vec<u32> = Vec::with_capacity(program.instrs.len());
    for mut instr in program.instrs {
        instr.inputs.iter_mut().for_each(|input| *input = moved[*input as usize]);
        hoist_from(&mut instr, &mut instrs);
        moved.push(instrs.len() as u32);
        instrs.push(instr);
    }
    let outputs = program.outputs.iter().map(|&output| moved[output] as usize).collect();
    trimmed(Program { instrs, outputs, donations: program.donations }).verified("hoist")
}

/// If `instr` is a loop, adds to `before` what it then takes as further invariants. That leaves dead code in both.
fn hoist_from(instr: &mut Instr, before: &mut Vec<Instr>) {
    let Instr { op: Op::ForLoop(for_loop), inputs, slot: Some(end), origin, .. } = instr else { return };
    let for_loop = Arc::make_mut(for_loop);
    let first_slot = *end - for_loop.arguments as u32;
    // For each instruction of the body, its copy outside if no step changes it.
    let mut copies = Vec::<Option<u32>>::with_capacity(for_loop.body.instrs.len());
    let mut operands = Vec::new();
    for own in &for_loop.body.instrs {
        let copy = if let Some(input) = for_loop.input_of(own) {
            (input >= for_loop.carries + for_loop.slices).then(|| inputs[input])
        } else if let Some(inputs) = own.inputs().map(|input| copies[input]).collect() {
            let slot = own.slot.map(|slot| first_slot + slot);
            before.push(Instr { inputs, slot, origin: *origin, ..own.clone() });
            Some(before.len() as u32 - 1)
        } else {
            // A map computes its operands in registers, where a matmul needs them in memory anyway.
            if !matches!(own.op, Op::Map(_)) {
                operands.extend(own.inputs());
            }
            None
        };
        copies.push(copy);
    }
    for operand in operands {
        let own = &mut for_loop.body.instrs[operand];
        if let Some(copy) = copies[operand].filter(|_| !own.inputs.is_empty()) {
            (own.op, own.inputs) = (Op::Input(Strides::new()), SmallVec::new());
            own.slot = Some((for_loop.arguments + inputs.len()) as u32);
            inputs.push(copy);
        }
    }
}

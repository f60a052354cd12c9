//! Mixed precision: gives every matrix product and convolution bf16 in place of its f32 operands.

use smallvec::smallvec;

use crate::ir::{Composite, DType, Elementwise, Instr, Op, Program, View};

pub(crate) fn round_products(program: Program) -> Program {
    let mut instrs = Vec::<Instr>::new();
    let mut moved = Vec::<u32>::new();
    for mut instr in program.instrs {
        instr.inputs.iter_mut().for_each(|input| *input = moved[*input as usize]);
        if matches!(
            instr.op,
            Op::Matmul(_) | Op::Composite(Composite::Linear { .. } | Composite::Convolution(..))
        ) {
            for input in &mut instr.inputs {
                if instrs[*input as usize].dtype == DType::F32 {
                    *input = cast_under_views(&mut instrs, *input);
                }
            }
        }
        moved.push(push(&mut instrs, instr));
    }
    let outputs = program.outputs.iter().map(|&output| moved[output] as usize).collect();
    Program { instrs, outputs, donations: program.donations }.without_dead_code().verified("mixed")
}

pub(super) fn push(instrs: &mut Vec<Instr>, instr: Instr) -> u32 {
    instrs.push(instr);
    instrs.len() as u32 - 1
}

/// Casts what the operand is a view of, so that a matrix and its transpose share one rounded copy. A slice may be
/// of something far larger, and is cast itself.
pub(super) fn cast_under_views(instrs: &mut Vec<Instr>, mut at: u32) -> u32 {
    let mut views = Vec::new();
    while matches!(&instrs[at as usize].op, Op::View(view) if !matches!(view, View::Slice { .. })) {
        views.push(instrs[at as usize].clone());
        at = instrs[at as usize].inputs[0];
    }
    let dtype = DType::BF16;
    let op = Op::Map(Elementwise::Cast);
    let cast = Instr { op, inputs: smallvec![at], dtype, slot: None, ..instrs[at as usize].clone() };
    let rounded = push(instrs, cast);
    views
        .into_iter()
        .rev()
        .fold(rounded, |at, view| push(instrs, Instr { inputs: smallvec![at], dtype, ..view }))
}

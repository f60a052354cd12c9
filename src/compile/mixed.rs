//! Mixed precision: rounds the f32 operands of every matrix product to bf16.

use smallvec::smallvec;

use crate::ir::{Composite, DType, Elementwise, Instr, Op, Program, View};

pub(crate) fn round_products(program: Program) -> Program {
    let mut instrs = Vec::<Instr>::new();
    let mut moved = Vec::<u32>::new();
    for mut instr in program.instrs {
        instr.inputs.iter_mut().for_each(|input| *input = moved[*input as usize]);
        let has_weights = matches!(instr.op, Op::Composite(Composite::Linear { .. }));
        if has_weights || instr.op == Op::Matmul {
            for (side, input) in instr.inputs.iter_mut().enumerate() {
                if instrs[*input as usize].dtype == DType::F32 {
                    let types = if has_weights && side == 1 {
                        &[DType::BF16][..]
                    } else {
                        &[DType::BF16, DType::F32]
                    };
                    *input = cast_under_views(&mut instrs, *input, types);
                }
            }
        }
        moved.push(push(&mut instrs, instr));
    }
    let outputs = program.outputs.iter().map(|&output| moved[output] as usize).collect();
    Program { instrs, outputs, donations: program.donations }.without_dead_code()
}

fn push(instrs: &mut Vec<Instr>, instr: Instr) -> u32 {
    instrs.push(instr);
    instrs.len() as u32 - 1
}

/// Casts what the operand is a view of, so that a matrix and its transpose share one rounded copy. A slice may be
/// of something far larger, and is cast itself.
fn cast_under_views(instrs: &mut Vec<Instr>, mut at: u32, types: &[DType]) -> u32 {
    let mut views = Vec::new();
    while matches!(&instrs[at as usize].op, Op::View(view) if !matches!(view, View::Slice { .. })) {
        views.push(instrs[at as usize].clone());
        at = instrs[at as usize].inputs[0];
    }
    for &dtype in types {
        let shape = instrs[at as usize].shape.clone();
        at = push(
            instrs,
            Instr { op: Op::Map(Elementwise::Cast), inputs: smallvec![at], shape, dtype, slot: None },
        );
    }
    let dtype = instrs[at as usize].dtype;
    views.into_iter().rev().fold(at, |at, view| push(instrs, Instr { inputs: smallvec![at], dtype, ..view }))
}

//! The casts to bf16 that the passes for mixed precision add to a program.

use smallvec::smallvec;

use crate::ir::{DType, Elementwise, Instr, Op, View};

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
    at = push(instrs, cast);
    for view in views.into_iter().rev() {
        at = push(instrs, Instr { inputs: smallvec![at], dtype, ..view });
    }
    at
}

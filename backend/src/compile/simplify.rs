//! Constant folding, exact identities, common subexpressions and dead code.
//!
//! No rewrite here changes a result, down to NaN, infinity and the sign of zero: `x * 0` and `x + 0` stay.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use crate::ir::{Binary, Elementwise, Instr, Op, Program, Scalar, Unary, View};

pub(super) fn simplify(program: Program) -> Program {
    let len = program.instrs.len();
    let mut kept: Vec<Instr> = Vec::with_capacity(len);
    // By their hashes, so that no instruction is held twice. A collision only leaves a repeat in the program.
    let mut known = FxHashMap::<u64, u32>::with_capacity_and_hasher(len, FxBuildHasher);
    let mut moved: Vec<u32> = Vec::with_capacity(len);
    for mut instr in program.instrs {
        instr.inputs.iter_mut().for_each(|input| *input = moved[*input as usize]);
        if let Some(bits) = folded(&instr, &kept) {
            instr = Instr { op: Op::Const(bits), inputs: SmallVec::new(), slot: None, ..instr };
        }
        let next = kept.len() as u32;
        let same = unchanged_input(&instr, &kept).or_else(|| {
            let first = *known.entry(FxBuildHasher.hash_one(&instr)).or_insert(next);
            (instr.op != Op::Fence && kept.get(first as usize) == Some(&instr)).then_some(first)
        });
        moved.push(same.unwrap_or(next));
        if same.is_none() {
            kept.push(instr);
        }
    }
    let outputs = program.outputs.iter().map(|&output| moved[output] as usize).collect();
    Program { instrs: kept, outputs, donations: program.donations }.without_dead_code()
}

fn constant(instr: &Instr) -> Option<Scalar> {
    let Op::Const(bits) = instr.op else { return None };
    Some(Scalar::decode(bits, instr.dtype).cast(instr.dtype))
}

fn folded(instr: &Instr, earlier: &[Instr]) -> Option<u64> {
    // Few have even one constant, so that comes first.
    constant(&earlier[instr.inputs().next()?])?;
    let args = instr.inputs().map(|input| constant(&earlier[input])).collect::<Option<SmallVec<[_; 3]>>>()?;
    let value = match instr.op {
        Op::View(_) => args[0],
        // A kernel's transcendental functions may round differently from ours.
        Op::Map(op) if op.cost() < Elementwise::Unary(Unary::Exp).cost() => op.apply(&args, instr.dtype),
        _ => return None,
    };
    Some(value.cast(instr.dtype).encode(instr.dtype))
}

/// The earlier instruction that already has the value of `instr`.
fn unchanged_input(instr: &Instr, earlier: &[Instr]) -> Option<u32> {
    let input = |position: usize| &earlier[instr.inputs[position] as usize];
    let is = |position, value: f64| {
        constant(input(position)).is_some_and(|c| c.to_f64().to_bits() == value.to_bits())
    };
    let same = match instr.op {
        Op::Alias | Op::Detach | Op::Recompute => instr.inputs[0],
        Op::View(View::Reshape | View::Expand) | Op::Map(Elementwise::Cast) => instr.inputs[0],
        Op::Map(Elementwise::Binary(Binary::Mul | Binary::Div)) if is(1, 1.0) => instr.inputs[0],
        Op::Map(Elementwise::Binary(Binary::Mul)) if is(0, 1.0) => instr.inputs[1],
        Op::Map(Elementwise::Binary(Binary::Sub)) if is(1, 0.0) => instr.inputs[0],
        Op::Map(Elementwise::Unary(Unary::Neg)) if input(0).op == instr.op => input(0).inputs[0],
        _ => return None,
    };
    let candidate = &earlier[same as usize];
    (candidate.shape == instr.shape && candidate.dtype == instr.dtype).then_some(same)
}

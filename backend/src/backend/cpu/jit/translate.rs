//! Turns a register program into the blocks of vector code that run before, along and after a row.
//!
//! Scratch slot `i` belongs to cursor `i`: it holds a value that is the same for the whole row, or a row's
//! running total.

use super::block::{Block, Compute, Copies, InMemory, Kind, MAX_COPIES};
use crate::backend::cpu::lane::AnyLane;
use crate::backend::cpu::math::{self, Machine, Micro};
use crate::backend::cpu::signature::Signature;
use crate::ir::plan::{Action, Step};
use crate::ir::{Binary, DType, Elementwise, Reduction, Unary};

const SIGN: u32 = 1 << 31;

fn constant(block: &mut Block, bits: u64, dtype: DType) -> Copies {
    let [a, b, c, d, ..] = AnyLane::new(bits, dtype).0;
    block.bits(u32::from_ne_bytes([a, b, c, d]))
}

fn identity(block: &mut Block, op: Reduction, dtype: DType) -> Copies {
    constant(block, op.identity(dtype).encode(dtype), dtype)
}

fn spread_into_slots(block: &mut Block, cursors: impl Iterator<Item = usize>) {
    for cursor in cursors {
        let value = block.each(|_| Kind::Broadcast { cursor }, &[]);
        block.each(|_| Kind::Save { slot: cursor }, &[value]);
    }
}

/// `(cursor, op, dtype)` of each row total.
fn row_accumulators(signature: &Signature) -> impl Iterator<Item = (usize, Reduction, DType)> {
    let of_rows = signature.accumulators.iter().enumerate().filter(|(_, (_, of_row, _))| *of_row);
    of_rows.map(|(total, &(op, _, register))| {
        (signature.accumulator_cursor(total), op, signature.steps[register].dtype)
    })
}

pub(super) fn scalars(signature: &Signature) -> usize {
    signature.steps.iter().filter(|step| matches!(step.action, Action::Scalar(_))).count()
}

pub(super) fn before_all(signature: &Signature) -> Block {
    let mut block = Block::new(1, false);
    spread_into_slots(&mut block, (0..scalars(signature)).map(|scalar| signature.scalar_cursor(scalar)));
    block
}

pub(super) fn before_row(signature: &Signature) -> Block {
    let mut block = Block::new(1, false);
    spread_into_slots(&mut block, (0..signature.varying.len()).filter(|&load| !signature.varying[load]));
    for (slot, op, dtype) in row_accumulators(signature) {
        let start = identity(&mut block, op, dtype);
        block.each(|_| Kind::Save { slot }, &[start]);
    }
    block
}

pub(super) fn after_row(signature: &Signature, lanes: usize) -> Option<Block> {
    let mut block = Block::new(1, false);
    for (cursor, op, dtype) in row_accumulators(signature) {
        let mut total = block.memory(InMemory::Slot(cursor));
        for distance in (0..lanes.ilog2()).rev().map(|power| 1 << power) {
            let other = block.compute(Compute::Swap(distance), &[total]);
            total = binary(&mut block, op.combiner(), dtype, total, other)?;
        }
        block.each(|_| Kind::StoreFirstLane { cursor }, &[total]);
    }
    Some(block)
}

pub(super) fn along_row(signature: &Signature, copies: usize, is_tail: bool) -> Option<Block> {
    let mut block = Block::new(copies, is_tail);
    let mut registers: Vec<Copies> = Vec::new();
    for step in &signature.steps {
        let value = match step.action {
            _ if step.dtype.wide().size() != size_of::<f32>() => return None,
            Action::Load(cursor) if signature.narrow[cursor] => {
                let halves = block.each(|vector| Kind::LoadHalves { cursor, vector }, &[]);
                block.unary(Micro::ShiftLeft(16), halves)
            }
            Action::Load(cursor) if signature.varying[cursor] => {
                block.each(|vector| Kind::Load { cursor, vector }, &[])
            }
            Action::Load(cursor) => block.memory(InMemory::Slot(cursor)),
            Action::Scalar(scalar) => block.memory(InMemory::Slot(signature.scalar_cursor(scalar))),
            Action::Const(bits) => constant(&mut block, bits, step.dtype),
            Action::Apply(op, ref inputs) => match as_extreme(&signature.steps, step) {
                Some(extreme) => block.binary(extreme, registers[inputs[1]], registers[inputs[2]]),
                None => {
                    let operands: Vec<Copies> = inputs.iter().map(|&input| registers[input]).collect();
                    apply(&mut block, op, signature.steps[inputs[0]].dtype, step.dtype, &operands)?
                }
            },
        };
        registers.push(value);
    }
    for (store, &register) in signature.stores.iter().enumerate() {
        let cursor = signature.store_cursor(store);
        if signature.narrow[cursor] {
            let halves = block.compute(Compute::ShiftRight(16), &[registers[register]]);
            block.each(|vector| Kind::StoreHalves { cursor, vector }, &[halves]);
        } else {
            block.each(|vector| Kind::Store { cursor, vector }, &[registers[register]]);
        }
    }
    for (total, &(op, of_row, register)) in signature.accumulators.iter().enumerate() {
        let cursor = signature.accumulator_cursor(total);
        let dtype = signature.steps[register].dtype;
        if of_row {
            add_to_row_total(&mut block, op, dtype, registers[register], cursor)?;
        } else {
            let so_far = block.each(|vector| Kind::Load { cursor, vector }, &[]);
            let total = binary(&mut block, op.combiner(), dtype, so_far, registers[register])?;
            block.each(|vector| Kind::Store { cursor, vector }, &[total]);
        }
    }
    Some(block)
}

/// A selection between the two floats that its condition compares, as in `clamp`, is one instruction, with the same bits.
fn as_extreme(steps: &[Step], step: &Step) -> Option<Micro> {
    let Action::Apply(Elementwise::Select, ref inputs) = step.action else { return None };
    let Action::Apply(Elementwise::Binary(Binary::Lt), ref compared) = steps[inputs[0]].action else {
        return None;
    };
    match [inputs[1], inputs[2]] {
        _ if !step.dtype.is_float() => None,
        [yes, no] if compared[..] == [yes, no] => Some(Micro::Min),
        [yes, no] if compared[..] == [no, yes] => Some(Micro::Max),
        _ => None,
    }
}

fn add_to_row_total(
    block: &mut Block,
    op: Reduction,
    dtype: DType,
    mut values: Copies,
    slot: usize,
) -> Option<()> {
    if block.is_tail {
        let mask = block.memory(InMemory::TailMask);
        let neutral = identity(block, op, dtype);
        values = block.apply(Micro::Select, [mask, values, neutral]);
    }
    // The copies are combined with each other first, so that a trip waits for the running total only once.
    let copies = std::mem::replace(&mut block.copies, 1);
    let mut total = [values[0]; MAX_COPIES];
    for &value in &values[1..copies] {
        total = binary(block, op.combiner(), dtype, total, [value; MAX_COPIES])?;
    }
    let so_far = block.memory(InMemory::Slot(slot));
    total = binary(block, op.combiner(), dtype, total, so_far)?;
    block.each(|_| Kind::Save { slot }, &[total]);
    block.copies = copies;
    Some(())
}

fn with_bits(block: &mut Block, op: Micro, a: Copies, bits: u32) -> Copies {
    let constant = block.bits(bits);
    block.binary(op, a, constant)
}

/// `from` is the type of the first operand, and `to` that of the result.
fn apply(block: &mut Block, op: Elementwise, from: DType, to: DType, operands: &[Copies]) -> Option<Copies> {
    let result = match (op, operands) {
        (Elementwise::Select, &[mask, yes, no]) => return Some(block.apply(Micro::Select, [mask, yes, no])),
        (Elementwise::Cast, &[x]) => cast(block, from, to, x)?,
        (Elementwise::Unary(op), &[x]) if from.is_float() => unary(block, op, x)?,
        (Elementwise::Binary(op), &[a, b]) => binary(block, op, from, a, b)?,
        _ => return None,
    };
    match to {
        DType::F16 => None,
        DType::BF16 => Some(round_to_bf16(block, result)),
        DType::U8 => Some(with_bits(block, Micro::And, result, 0xff)),
        _ => Some(result),
    }
}

/// To nearest, ties to even.
fn round_to_bf16(block: &mut Block, x: Copies) -> Copies {
    let kept = block.compute(Compute::ShiftRight(16), &[x]);
    let odd = with_bits(block, Micro::And, kept, 1);
    let half = with_bits(block, Micro::IntAdd, odd, 0x7fff);
    let raised = block.binary(Micro::IntAdd, x, half);
    let is_nan = block.compute(Compute::NotEqual, &[x, x]);
    let raised = block.binary(Micro::Or, raised, is_nan);
    with_bits(block, Micro::And, raised, 0xffff_0000)
}

fn cast(block: &mut Block, from: DType, to: DType, x: Copies) -> Option<Copies> {
    Some(match (from, to.is_float()) {
        _ if to == DType::Bool => {
            let zero = block.bits(0);
            binary(block, Binary::Ne, from, x, zero)?
        }
        (DType::Bool, true) => block.with(Micro::And, x, 1.0),
        (DType::Bool, false) => with_bits(block, Micro::And, x, 1),
        _ if from.is_float() == to.is_float() => x,
        (DType::I32 | DType::U8, true) => block.unary(Micro::SignedToFloat, x),
        (DType::U32, true) => {
            // Both halves convert exactly, and the multiply-add rounds once.
            let high = block.compute(Compute::ShiftRight(16), &[x]);
            let low = with_bits(block, Micro::And, x, 0xffff);
            let high = block.unary(Micro::SignedToFloat, high);
            let low = block.unary(Micro::SignedToFloat, low);
            block.scale_add(high, 65536.0, low)
        }
        _ => return None,
    })
}

fn unary(block: &mut Block, op: Unary, x: Copies) -> Option<Copies> {
    Some(match op {
        Unary::Neg => with_bits(block, Micro::Xor, x, SIGN),
        Unary::Abs => block.abs(x),
        Unary::Sqrt => block.compute(Compute::Sqrt, &[x]),
        Unary::Floor => block.compute(Compute::Floor, &[x]),
        Unary::Round => block.compute(Compute::Round, &[x]),
        Unary::Exp => math::exp(block, x),
        Unary::Log => math::log(block, x),
        Unary::Log1p => math::log1p(block, x),
        Unary::Tanh => math::tanh(block, x),
        Unary::Erf => math::erf(block, x),
        Unary::Sin | Unary::Cos => return None,
    })
}

fn binary(block: &mut Block, op: Binary, dtype: DType, a: Copies, b: Copies) -> Option<Copies> {
    if !dtype.is_float() {
        return binary_int(block, op, dtype, a, b);
    }
    let direct = match op {
        Binary::Add => Compute::Shared(Micro::Add),
        Binary::Sub => Compute::Shared(Micro::Sub),
        Binary::Mul => Compute::Shared(Micro::Mul),
        Binary::Div => Compute::Shared(Micro::Div),
        Binary::Eq => Compute::Shared(Micro::Equal),
        Binary::Lt => Compute::Shared(Micro::Less),
        Binary::Ne => Compute::NotEqual,
        Binary::Le => Compute::LessOrEqual,
        Binary::Max | Binary::Min => {
            // The instruction passes on a NaN in `b` only. All ones is a NaN.
            let extreme = block.binary(if op == Binary::Max { Micro::Max } else { Micro::Min }, a, b);
            let is_nan = block.compute(Compute::NotEqual, &[a, a]);
            return Some(block.binary(Micro::Or, extreme, is_nan));
        }
        Binary::Rem | Binary::Pow | Binary::Atan2 | Binary::Hash => return None,
    };
    Some(block.compute(direct, &[a, b]))
}

fn binary_int(block: &mut Block, op: Binary, dtype: DType, a: Copies, b: Copies) -> Option<Copies> {
    let greater = |block: &mut Block, a, b| {
        let [a, b] =
            [a, b].map(|x| if dtype == DType::I32 { x } else { with_bits(block, Micro::Xor, x, SIGN) });
        block.compute(Compute::SignedGreater, &[a, b])
    };
    let fold = |block: &mut Block, x, shift| {
        let shifted = block.compute(Compute::ShiftRight(shift), &[x]);
        block.binary(Micro::Xor, x, shifted)
    };
    Some(match op {
        Binary::Add => block.binary(Micro::IntAdd, a, b),
        Binary::Sub => block.binary(Micro::IntSub, a, b),
        Binary::Mul => block.compute(Compute::IntMul, &[a, b]),
        Binary::Eq => block.compute(Compute::IntEqual, &[a, b]),
        Binary::Lt => greater(block, b, a),
        Binary::Ne | Binary::Le => {
            let opposite = if op == Binary::Ne {
                block.compute(Compute::IntEqual, &[a, b])
            } else {
                greater(block, a, b)
            };
            with_bits(block, Micro::Xor, opposite, u32::MAX)
        }
        Binary::Max | Binary::Min => {
            let first = if op == Binary::Max { greater(block, a, b) } else { greater(block, b, a) };
            block.apply(Micro::Select, [first, a, b])
        }
        Binary::Hash => {
            let mut x = block.binary(Micro::Xor, a, b);
            for (shift, factor) in Binary::SCRAMBLE_ROUNDS {
                let operands = [fold(block, x, shift), block.bits(factor)];
                x = block.compute(Compute::IntMul, &operands);
            }
            fold(block, x, 16)
        }
        Binary::Div | Binary::Rem | Binary::Pow | Binary::Atan2 => return None,
    })
}

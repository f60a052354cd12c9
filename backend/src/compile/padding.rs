//! Pads the long sides of products with zeros. Tensor cores are fast only on rows of whole vectors, which a vocabulary of 50257
//! does not make.

use smallvec::smallvec;

use super::casts::push;
use crate::ir::{Dims, Instr, Op, View};

/// The elements of bf16 in 16 bytes.
const MULTIPLE: usize = 8;
/// Along a shorter side, a slow product costs less than the copies.
const SHORTEST: usize = 1024;

pub(super) fn padded_size(size: usize) -> usize {
    if size < SHORTEST { size } else { size.next_multiple_of(MULTIPLE) }
}

fn resized(shape: &[usize], axis: usize, size: usize) -> Dims {
    let mut shape = Dims::from_slice(shape);
    shape[axis] = size;
    shape
}

/// It pads what the operand is a view of, so that a matrix and its transpose share one copy.
pub(super) fn padded(instrs: &mut Vec<Instr>, at: u32, axis: usize) -> u32 {
    let mut views = Vec::new();
    let (mut source, mut along) = (at, axis);
    let size = instrs[at as usize].shape[axis];
    if padded_size(size) == size {
        return at;
    }
    loop {
        let view = &instrs[source as usize];
        let Some(&input) = view.inputs.first() else { break };
        let below = &instrs[input as usize].shape;
        let next = match &view.op {
            Op::View(View::Permute(order)) => order[along].into(),
            Op::View(View::Reshape) if along == view.shape.len() - 1 && below.last() == Some(&size) => {
                below.len() - 1
            }
            _ => break,
        };
        views.push(Instr { shape: resized(&view.shape, along, padded_size(size)), ..view.clone() });
        (source, along) = (input, next);
    }
    let like = Instr { slot: None, ..instrs[source as usize].clone() };
    let shape = resized(&like.shape, along, padded_size(size) - size);
    let zeros = push(instrs, Instr { op: Op::Const(0), inputs: smallvec![], shape, ..like.clone() });
    let shape = resized(&like.shape, along, padded_size(size));
    let whole = push(
        instrs,
        Instr { op: Op::Concat { axis: along }, inputs: smallvec![source, zeros], shape, ..like },
    );
    views.into_iter().rev().fold(whole, |at, view| push(instrs, Instr { inputs: smallvec![at], ..view }))
}

/// A result without what the padding has added to `shape`.
pub(super) fn trimmed(instrs: &mut Vec<Instr>, mut at: u32, shape: &[usize]) -> u32 {
    for (axis, &size) in shape.iter().enumerate() {
        let whole = instrs[at as usize].clone();
        if whole.shape[axis] != size {
            let shape = resized(&whole.shape, axis, size);
            at = push(
                instrs,
                Instr {
                    op: Op::View(View::Narrow { axis, start: 0 }),
                    inputs: smallvec![at],
                    shape,
                    ..whole
                },
            );
        }
    }
    at
}

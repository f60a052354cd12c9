//! What one step of each cell does to a run of its units, after the product with the weights.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement of `map`")]

use crate::backend::cpu::math::{self, Scalars};
use crate::backend::cpu::simd::MOST_LANES;
use crate::ir::Cell;

/// The first of a run of units in each gate, or in each part of a state. They lie `hidden` apart.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub start: *mut f32,
    pub hidden: usize,
}

impl Run {
    #[inline(always)]
    fn part(self, part: usize) -> *mut f32 {
        self.start.wrapping_add(part * self.hidden)
    }
}

/// Applies `formula` to `len` elements of each of `from`, and writes its results to `to`, which may be among them.
///
/// # Safety
/// Each pointer has `len` elements, those of `from` are initialized, and no other thread writes any meanwhile.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]
unsafe fn map<const A: usize, const B: usize>(
    len: usize,
    from: [*mut f32; A],
    to: [*mut f32; B],
    mut formula: impl FnMut([f32; A]) -> [f32; B],
) {
    macro_rules! group {
        ($first:expr, $lanes:expr) => {
            let mut inputs = [[0.0; MOST_LANES]; A];
            let mut results = [[0.0; MOST_LANES]; B];
            for at in 0..A {
                inputs[at].as_mut_ptr().copy_from_nonoverlapping(from[at].add($first), $lanes);
            }
            for lane in 0..MOST_LANES {
                let mut operands = [0.0; A];
                for at in 0..A {
                    operands[at] = inputs[at][lane];
                }
                let values = formula(operands);
                for at in 0..B {
                    results[at][lane] = values[at];
                }
            }
            for at in 0..B {
                to[at].add($first).copy_from_nonoverlapping(results[at].as_ptr(), $lanes);
            }
        };
    }
    let whole = len - len % MOST_LANES;
    for first in (0..whole).step_by(MOST_LANES) {
        group!(first, MOST_LANES);
    }
    if whole < len {
        group!(whole, len - whole);
    }
}

#[inline(always)]
fn sigmoid(machine: &mut Scalars, x: f32) -> f32 {
    1.0 / (1.0 + math::exp(machine, -x))
}

/// `gates` holds the products, and gets the gates.
#[inline(always)]
pub(super) unsafe fn forward(
    cell: Cell,
    len: usize,
    [gates, input, bias, before, after]: [Run; 5],
    mut m: Scalars,
) {
    let terms = |gate: usize| [gates.part(gate), input.part(gate), bias.part(gate)];
    let sigmoids: &[usize] = if cell == Cell::Lstm { &[0, 1, 3] } else { &[0, 1] };
    for &gate in sigmoids {
        map(
            len,
            terms(gate),
            [gates.part(gate)],
            #[inline(always)]
            |[a, b, c]| [sigmoid(&mut m, a + b + c)],
        );
    }
    match cell {
        Cell::Lstm => {
            map(
                len,
                terms(2),
                [gates.part(2)],
                #[inline(always)]
                |[a, b, c]| [math::tanh(&mut m, a + b + c)],
            );
            map(
                len,
                [gates.part(0), gates.part(1), gates.part(2), gates.part(3), before.part(1)],
                [after.part(0), after.part(1)],
                #[inline(always)]
                |[i, f, g, o, memory]| {
                    let memory = f * memory + i * g;
                    [o * math::tanh(&mut m, memory), memory]
                },
            );
        }
        Cell::Gru => map(
            len,
            [
                gates.part(0),
                gates.part(1),
                gates.part(2),
                bias.part(2),
                input.part(2),
                bias.part(3),
                before.part(0),
            ],
            [gates.part(2), gates.part(3), after.part(0)],
            #[inline(always)]
            |[r, z, product, bias_of_state, input, bias, hidden]| {
                let from_state = product + bias_of_state;
                let n = math::tanh(&mut m, r * from_state + input + bias);
                [from_state, n, (hidden - n) * z + n]
            },
        ),
    }
}

/// `carried` holds the gradient of the state `after`, and gets that of the state `before`, apart from what is yet to
/// pass through the weights.
#[inline(always)]
pub(super) unsafe fn backward(
    cell: Cell,
    len: usize,
    [gates, before, after, carried, d_gates]: [Run; 5],
    mut m: Scalars,
) {
    let [a, b, c, d] = [gates.part(0), gates.part(1), gates.part(2), gates.part(3)];
    let [d_a, d_b, d_c, d_d] = [d_gates.part(0), d_gates.part(1), d_gates.part(2), d_gates.part(3)];
    match cell {
        Cell::Lstm => map(
            len,
            [a, b, c, d, before.part(1), after.part(1), carried.part(0), carried.part(1)],
            [d_a, d_b, d_c, d_d, carried.part(0), carried.part(1)],
            #[inline(always)]
            |[i, f, g, o, old_memory, memory, d_hidden, d_memory]| {
                let squashed = math::tanh(&mut m, memory);
                let d_memory = d_memory + d_hidden * o * (1.0 - squashed * squashed);
                [
                    d_memory * g * (i * (1.0 - i)),
                    d_memory * old_memory * (f * (1.0 - f)),
                    d_memory * i * (1.0 - g * g),
                    d_hidden * squashed * (o * (1.0 - o)),
                    0.0,
                    d_memory * f,
                ]
            },
        ),
        Cell::Gru => map(
            len,
            [a, b, c, d, before.part(0), carried.part(0)],
            [d_a, d_b, d_c, d_d, carried.part(0)],
            #[inline(always)]
            |[r, z, from_state, n, hidden, d_hidden]| {
                let d_n = d_hidden * (1.0 - z) * (1.0 - n * n);
                let d_r = d_n * from_state * (r * (1.0 - r));
                let d_z = d_hidden * (hidden - n) * (z * (1.0 - z));
                [d_r, d_z, d_n * r, d_n, d_hidden * z]
            },
        ),
    }
}

/// Adds the first `parts` of `term` to those of `sum`.
#[inline(always)]
pub(super) unsafe fn add(parts: usize, len: usize, term: Run, sum: Run) {
    for part in 0..parts {
        map(
            len,
            [sum.part(part), term.part(part)],
            [sum.part(part)],
            #[inline(always)]
            |[sum, term]| [sum + term],
        );
    }
}

pub(super) unsafe fn copy(parts: usize, len: usize, from: Run, to: Run) {
    (0..parts).for_each(|part| to.part(part).copy_from_nonoverlapping(from.part(part), len));
}

pub(super) unsafe fn clear(parts: usize, len: usize, run: Run) {
    (0..parts).for_each(|part| run.part(part).write_bytes(0, len));
}

//! The LSTM and the GRU, forwards and backwards through time.
//!
//! The weights are packed once. A step then takes a block of units at a time: their product on the matmul's
//! micro-kernels, and their gates while that is in the first-level cache.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Frame` states")]

mod cells;

use std::ops::Range;

use cells::Run;

use super::caches::CACHES;
use super::chunk::{chunks, nth_chunk};
use super::matmul::{HasKernels, Kernels};
use super::operands::{Ahead, Matrix, Product, STRIP, Sliced};
use super::{Frame, Isa, team};
use crate::ir::Cell;
use crate::ir::plan::{Access, Call, Routine};

/// Those of a block. They are whole panels on every instruction set.
const UNITS: usize = 64;
/// That of one pass, at which the weights of a block stay in the first-level cache while the rows go by.
const DEPTH: usize = 128;
/// The rows of a block.
const ROWS: usize = 8 * STRIP;
/// The multiplications in a step from which sharing it out repays the wait for the other threads.
const SHARED_FROM: usize = 1 << 17;

pub(super) struct Kernel {
    call: Call,
    cell: Cell,
    isa: Isa,
    kernels: Kernels<f32>,
    steps: usize,
    batch: usize,
    hidden: usize,
}

/// The rows of the batch and the hidden units that are worked on together.
struct Block {
    rows: Range<usize>,
    units: Range<usize>,
}

impl Kernel {
    pub fn new(call: &Call, cell: Cell, isa: Isa) -> Self {
        let [steps, batch] = [0, 1].map(|axis| call.inputs[1].layout.shape[axis]);
        let hidden = call.inputs[0].layout.shape[1];
        Self { call: call.clone(), cell, isa, kernels: f32::kernels(isa), steps, batch, hidden }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.cell.gates() * self.hidden * self.hidden.next_multiple_of(UNITS) * size_of::<f32>()
    }

    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, frame: &Frame) {
        let is_forward = matches!(self.call.routine, Routine::Recurrent(_));
        self.pack(is_forward, frame);
        if is_forward {
            let first = self.matrix(&self.call.inputs[4], 0, frame);
            let states = self.matrix(&self.call.outputs[0], 0, frame);
            states.start.copy_from_nonoverlapping(first.start, self.call.inputs[4].layout.len());
            self.for_each_step(self.steps, |step, block| self.forward(step, block, frame));
        } else {
            self.for_each_step(self.steps + 1, |done, block| self.backward(self.steps - done, block, frame));
        }
    }

    /// The packed weights that lead to `units` in the forward pass, or from them in the backward one, for one gate.
    fn panels(&self, gate: usize, units: &Range<usize>, frame: &Frame) -> *mut f32 {
        let earlier = units.start / UNITS * self.cell.gates() + gate;
        frame.workspace.cast::<f32>().wrapping_add(earlier * self.hidden * UNITS)
    }

    unsafe fn pack(&self, is_forward: bool, frame: &Frame) {
        let weight = self.matrix(&self.call.inputs[0], 0, frame);
        team::for_each(self.hidden.div_ceil(UNITS), |task| {
            let units = nth_chunk(task, UNITS, self.hidden);
            for gate in 0..self.cell.gates() {
                let square = weight.from(gate * self.hidden, 0);
                let square = if is_forward { square.transposed() } else { square };
                let panels = self.panels(gate, &units, frame);
                (self.kernels.pack_panels)(square.from(0, units.start), self.hidden, units.len(), panels);
            }
        });
    }

    /// Calls `work` on every block of every step. A block may read what any block of its rows wrote a step earlier.
    ///
    /// No sum depends on how the work is shared out.
    fn for_each_step(&self, steps: usize, work: impl Fn(usize, &Block) + Sync) {
        let blocks = |step: usize, rows: Range<usize>, units: Range<usize>| {
            for units in chunks(units, UNITS) {
                chunks(rows.clone(), ROWS).for_each(|rows| work(step, &Block { rows, units: units.clone() }));
            }
        };
        let threads = team::threads();
        let unit_tasks = self.hidden.div_ceil(UNITS);
        let has_rows_for_all = self.batch >= threads * STRIP && self.workspace_bytes() <= CACHES.second / 2;
        let is_step_small = self.batch * self.call.inputs[0].layout.len() < SHARED_FROM;
        if has_rows_for_all || is_step_small || unit_tasks == 1 {
            // Each thread takes its rows through all steps, and waits for no other.
            let rows = self.batch.div_ceil(threads);
            team::for_each(self.batch.div_ceil(rows), |task| {
                (0..steps).for_each(|step| blocks(step, nth_chunk(task, rows, self.batch), 0..self.hidden));
            });
        } else {
            // Each thread keeps its share of the weights in its cache.
            for step in 0..steps {
                team::for_each(unit_tasks, |task| {
                    blocks(step, 0..self.batch, nth_chunk(task, UNITS, self.hidden))
                });
            }
        }
    }

    /// The matrix of one step, in an operand that has one for each, or one for all.
    fn matrix(&self, access: &Access, step: usize, frame: &Frame) -> Matrix<f32> {
        let layout = &access.layout;
        let cols = layout.innermost().0;
        let first = if layout.rank() == 3 { step % layout.shape[0] * self.batch * cols } else { 0 };
        let start = frame.origin::<f32>(access).wrapping_offset(layout.offset).wrapping_add(first);
        Matrix::row_major(start, if layout.rank() == 1 { 0 } else { cols })
    }

    #[inline(always)]
    fn run_in(&self, matrix: Matrix<f32>, row: usize, block: &Block) -> Run {
        Run { start: matrix.at(row, block.units.start), hidden: self.hidden }
    }

    #[inline(always)]
    unsafe fn is_active(&self, step: usize, row: usize, frame: &Frame) -> bool {
        let mask = &self.call.inputs[1];
        *frame.origin::<bool>(mask).offset(mask.layout.offset).add(step * self.batch + row)
    }

    /// The block's rows of `a`, times `panels`, into the block of `c`. Meanwhile it fetches that of `next`.
    unsafe fn multiply(
        &self,
        [a, c, next]: [Matrix<f32>; 3],
        panels: *mut f32,
        accumulate: bool,
        block: &Block,
    ) {
        let Block { rows, units } = block;
        for depths in chunks(0..self.hidden, DEPTH) {
            let is_first = depths.start == 0;
            let ahead = Ahead::of(next.from(rows.start, units.start), rows.len(), units.len());
            (self.kernels.multiply)(&Product {
                a: Sliced::strips_of(a.from(rows.start, depths.start)),
                b: self.kernels.packed_panels(panels, self.hidden).from(0, depths.start, 0),
                c: c.from(rows.start, units.start),
                rows: rows.len(),
                depth: depths.len(),
                cols: units.len(),
                accumulate: accumulate || !is_first,
                ahead: if is_first { ahead } else { Ahead::NOTHING },
            });
        }
    }

    unsafe fn forward(&self, step: usize, block: &Block, frame: &Frame) {
        let Call { inputs, outputs, .. } = &self.call;
        let [input, bias, gates] =
            [&inputs[2], &inputs[3], &outputs[1]].map(|access| self.matrix(access, step, frame));
        let [before, after] = [step, step + 1].map(|step| self.matrix(&outputs[0], step, frame));
        for gate in 0..self.cell.gates() {
            let [product, next] = [gates, input].map(|matrix| matrix.from(0, gate * self.hidden));
            self.multiply([before, product, next], self.panels(gate, &block.units, frame), false, block);
        }
        let len = block.units.len();
        self.isa.vectorize(
            #[inline(always)]
            |machine| {
                for row in block.rows.clone() {
                    let run = |matrix| self.run_in(matrix, row, block);
                    cells::forward(
                        self.cell,
                        len,
                        [run(gates), run(input), run(bias), run(before), run(after)],
                        machine,
                    );
                    if !self.is_active(step, row, frame) {
                        cells::copy(self.cell.parts(), len, run(before), run(after));
                    }
                }
            },
        );
    }

    /// Completes the gradient of the state number `state`, and takes it back through the gates that led to it.
    unsafe fn backward(&self, state: usize, block: &Block, frame: &Frame) {
        let Call { inputs, outputs, .. } = &self.call;
        let step = state.saturating_sub(1);
        let [before, gates, d_gates] =
            [&inputs[2], &inputs[3], &outputs[0]].map(|access| self.matrix(access, step, frame));
        let [after, d_after, carried, d_later_gates] = [&inputs[2], &inputs[4], &outputs[1], &outputs[0]]
            .map(|access| self.matrix(access, state, frame));
        let parts = self.cell.parts();
        let len = block.units.len();
        if state == self.steps {
            block.rows.clone().for_each(|row| cells::clear(parts, len, self.run_in(carried, row, block)));
        } else {
            for gate in 0..self.cell.gates() {
                let [d_gate, next] = [d_later_gates, gates].map(|matrix| matrix.from(0, gate * self.hidden));
                self.multiply([d_gate, carried, next], self.panels(gate, &block.units, frame), true, block);
            }
        }
        self.isa.vectorize(
            #[inline(always)]
            |machine| {
                for row in block.rows.clone() {
                    let run = |matrix| self.run_in(matrix, row, block);
                    cells::add(parts, len, run(d_after), run(carried));
                    if state > 0 && self.is_active(step, row, frame) {
                        let runs = [run(gates), run(before), run(after), run(carried), run(d_gates)];
                        cells::backward(self.cell, len, runs, machine);
                    } else if state > 0 {
                        cells::clear(Cell::KEPT, len, run(d_gates));
                    }
                }
            },
        );
    }
}

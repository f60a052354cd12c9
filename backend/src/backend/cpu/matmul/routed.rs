//! Products in which each row chooses its matrix, as among experts. Only the chosen matrices are read, each once for
//! all the neighbouring rows that choose it.

use super::blocking::INTEGER_COLS;
use super::{HasKernels, Kernels, Narrow};
use crate::backend::cpu::batched::Batched;
use crate::backend::cpu::chunk::{nth_chunk, tasks_for};
use crate::backend::cpu::operands::{Ahead, Product, Sliced};
use crate::backend::cpu::{Frame, Isa, team};
use crate::ir::Encoding;
use crate::ir::plan::{Access, Buffer, Call};

pub(in crate::backend::cpu) struct Routed {
    a: Batched,
    b: Batched,
    c: Batched,
    index: Access,
    kernels: Kernels<f32>,
    narrow: Option<Narrow<f32>>,
}

impl Routed {
    pub fn new(call: &Call, encoding: Option<Encoding>, buffers: &[Buffer], isa: Isa) -> Self {
        let [a, b, c] = [&call.inputs[0], &call.inputs[1], &call.outputs[0]].map(Batched::new);
        let kernels = f32::kernels(isa);
        let narrow = Narrow::new(buffers[call.inputs[1].buffer].dtype, encoding, &kernels, isa);
        Self { a, b, c, index: call.inputs[2].clone(), kernels, narrow }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.narrow.as_ref().map_or(0, |narrow| narrow.workspace_bytes(self.a.rows * self.a.cols))
    }

    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, frame: &Frame) {
        let Batched { rows, cols: depth, .. } = self.a;
        let matrices = self.b.cols / self.c.cols;
        let [a, b, c] = [&self.a, &self.b, &self.c].map(|side| side.matrix::<f32>(frame, 0));
        // SAFETY: the index is contiguous, and has an element for each row.
        let index = unsafe {
            std::slice::from_raw_parts(
                frame.origin::<u32>(&self.index).offset(self.index.layout.offset),
                rows,
            )
        };
        if let Some(narrow) = &self.narrow {
            // SAFETY: the workspace has the size that `narrow` has asked for.
            unsafe { narrow.prepare(a, rows, depth, frame.workspace) };
        }
        let across = tasks_for(rows.saturating_mul(depth * self.c.cols)).div_ceil(rows.min(matrices));
        let share = self.c.cols.div_ceil(across).next_multiple_of(INTEGER_COLS);
        let across = self.c.cols.div_ceil(share);
        team::for_each(rows * across, |task| {
            let first = task / across;
            // The first row of a run takes all of it.
            if first > 0 && index[first - 1] == index[first] {
                return;
            }
            let rows = index[first..].iter().take_while(|&&matrix| matrix == index[first]).count();
            let cols = nth_chunk(task % across, share, self.c.cols);
            let c = c.from(first, cols.start);
            if index[first] as usize >= matrices {
                // SAFETY: these rows and columns of the result are this task's alone.
                return (0..rows).for_each(|row| unsafe { c.at(row, 0).write_bytes(0, cols.len()) });
            }
            let col = index[first] as usize * self.c.cols + cols.start;
            let [a, b] = [a.from(first, 0), b.from(0, col)].map(|first| Sliced { first, step: 0 });
            let product =
                Product { a, b, c, rows, depth, cols: cols.len(), accumulate: false, ahead: Ahead::NOTHING };
            // SAFETY: as above, and the matrix is one of those that the weights hold.
            unsafe {
                match &self.narrow {
                    Some(narrow) => narrow.dots(&self.b, frame, product, [first, col], frame.workspace),
                    None => (self.kernels.dots)(&product),
                }
            }
        });
    }
}

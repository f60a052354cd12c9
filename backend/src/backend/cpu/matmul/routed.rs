//! Grouped matmuls, in which each row chooses its matrix, as among experts, and the gradient of those matrices.
//!
//! Each group of rows is a matmul of its own on the usual micro-kernels, and all share one round of tasks. No sum is split between
//! tasks, so the threads change no result.

#![allow(unsafe_op_in_unsafe_fn, reason = "each method passes on the requirement that `Frame` states")]

use std::mem::MaybeUninit;
use std::ops::Range;

use super::blocking::{FEW_ROWS, INTEGER_COLS};
use super::groups::{Group, Groups, MAX_TILE_ROWS, Task, TileShape, Tiles};
use super::{HasKernels, Kernels, Narrow};
use crate::backend::cpu::batched::Batched;
use crate::backend::cpu::caches::BlockSizes;
use crate::backend::cpu::chunk::{TASKS, chunks, even_size, tasks_for};
use crate::backend::cpu::operands::{Ahead, Matrix, Product, STRIP, Sliced};
use crate::backend::cpu::scratch::{Need, Parts, Scratch, padded};
use crate::backend::cpu::simd::SQUARE;
use crate::backend::cpu::{Frame, Isa, team};
use crate::ir::plan::{Access, Buffer, Call, Routine};

/// Each task packs for itself, so it should have this many times the work of a dense matmul's.
const TASK_FACTOR: usize = 4;

/// Along which axis the matrices follow each other.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stack {
    /// The columns of the right operand, as in a forward pass.
    Cols,
    /// Its depth, as in the input's gradient.
    Depth,
    /// The rows of the result, as in the weights' gradient. A group is then a part of the depth.
    Result,
}

pub(in crate::backend::cpu) struct Routed {
    a: Batched,
    b: Batched,
    c: Batched,
    index: Access,
    stack: Stack,
    matrices: usize,
    kernels: Kernels<f32>,
    narrow: Option<Narrow<f32>>,
    /// The greatest depth of a pass over a tile, and the most columns of a tile that is packed.
    max_depth: usize,
    max_cols: usize,
    /// Where the left operand of a narrow matrix lies in the workspace, which starts with the groups.
    prepared: usize,
    workspace_bytes: usize,
}

/// Where a task's operands and its result begin, and the depth of its sums.
struct Operands {
    a: Matrix<f32>,
    /// A row and a column, since a narrow operand has no addresses for its elements.
    b: [usize; 2],
    c: Matrix<f32>,
    depth: usize,
}

impl Routed {
    pub fn new(call: &Call, buffers: &[Buffer], isa: Isa) -> Self {
        let [a, b, c] = [&call.inputs[0], &call.inputs[1], &call.outputs[0]].map(Batched::new);
        let (stack, matrices, encoding) = match call.routine {
            Routine::RoutedLinear { transposed: true, encoding } => (Stack::Cols, b.cols / c.cols, encoding),
            Routine::RoutedLinear { encoding, .. } => (Stack::Depth, b.rows / a.cols, encoding),
            _ => (Stack::Result, c.rows / a.rows, None),
        };
        let kernels = f32::kernels(isa);
        let narrow = Narrow::new(buffers[call.inputs[1].buffer].dtype, encoding, &kernels, isa);
        let sizes = BlockSizes::of::<f32>();
        let max_depth = even_size(a.cols, sizes.depth, SQUARE);
        let max_cols = even_size(c.cols, sizes.cols_at(max_depth), kernels.panel);
        let mut workspace = Parts::default();
        workspace.add(matrices * size_of::<Group>());
        let for_dots = narrow.as_ref().filter(|_| stack == Stack::Cols);
        let prepared = workspace.add(for_dots.map_or(0, |narrow| narrow.workspace_bytes(a.rows * a.cols)));
        let (index, workspace_bytes) = (call.inputs[2].clone(), workspace.bytes);
        Self {
            a,
            b,
            c,
            index,
            stack,
            matrices,
            kernels,
            narrow,
            max_depth,
            max_cols,
            prepared,
            workspace_bytes,
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// Those of all groups together.
    fn rows(&self) -> usize {
        self.index.layout.len()
    }

    /// Whether a group of so many rows is multiplied in one pass over its matrix, with nothing packed.
    fn takes_dots(&self, rows: usize) -> bool {
        self.stack == Stack::Cols
            && (rows <= FEW_ROWS || self.narrow.as_ref().is_some_and(Narrow::takes_many_rows))
    }

    /// The elements of a task's packed strips, of its packed panels, and of one widened panel.
    fn scratch_lens(&self) -> [usize; 3] {
        if self.takes_dots(self.rows()) {
            return [0; 3];
        }
        let strip_rows = if self.stack == Stack::Result { self.a.rows.min(MAX_TILE_ROWS) } else { 0 };
        [
            strip_rows.next_multiple_of(STRIP) * self.max_depth,
            self.kernels.panels_len(self.max_depth, self.max_cols),
            if self.narrow.is_some() { self.kernels.panel * self.max_depth } else { 0 },
        ]
    }

    pub fn scratch(&self) -> Need {
        let bytes_per_task = self.scratch_lens().into_iter().map(padded::<f32>).sum();
        // Only a run knows its tiles. None is narrower than a vector, or has less than a row.
        Need { bytes_per_task, tasks: self.c.rows * self.c.cols.div_ceil(self.kernels.lanes) }
    }

    /// Those of a group of `len` rows.
    fn tiles(&self, len: usize) -> Option<Tiles> {
        if len == 0 && self.stack != Stack::Result {
            return None;
        }
        let work = (self.a.rows * self.a.cols).saturating_mul(self.c.cols);
        let all_tasks = tasks_for(work).min(tasks_for(work / TASK_FACTOR).max(TASKS));
        let tasks = (all_tasks * len + self.rows() / 2) / self.rows();
        let packed = TileShape { unit: self.kernels.panel, max_cols: self.max_cols, aspect: 2.0 };
        let (rows, shape) = match self.stack {
            // Strips cost more to pack than panels.
            Stack::Result => (self.a.rows, TileShape { aspect: 0.25, ..packed }),
            _ if self.takes_dots(len) => {
                (len, TileShape { unit: INTEGER_COLS, max_cols: self.c.cols, aspect: 8.0 })
            }
            _ => (len, packed),
        };
        Some(Tiles::new([rows, self.c.cols], tasks, shape))
    }

    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, frame: &Frame) {
        // SAFETY: the index is contiguous, and the workspace starts with aligned room for the groups.
        let (index, room) = unsafe {
            (
                std::slice::from_raw_parts(frame.first::<u32>(&self.index), self.rows()),
                std::slice::from_raw_parts_mut(frame.workspace.cast::<MaybeUninit<Group>>(), self.matrices),
            )
        };
        let groups = Groups::find(index, room, |len| self.tiles(len));
        if let Some(narrow) = &self.narrow
            && groups.all.iter().any(|group| self.takes_dots(group.rows.len()))
        {
            let prepared = frame.workspace.add(self.prepared);
            narrow.prepare(self.a.matrix(frame, 0), self.a.rows, self.a.cols, prepared);
        }
        // The tiles cover the result once, and each lies within one of the matrices.
        frame.scratch.for_each(Need { tasks: groups.tasks, ..self.scratch() }, |number, scratch| {
            let task = groups.task(number);
            if self.takes_dots(task.group.rows.len()) {
                self.by_dots(frame, &task);
            } else {
                let next = team::likely_next(number, groups.tasks).map(|next| groups.task(next));
                self.by_micro_kernels(frame, &task, next.as_ref(), scratch);
            }
        });
    }

    fn operands(&self, frame: &Frame, Task { group, rows, cols }: &Task) -> Operands {
        let [a, c] = [&self.a, &self.c].map(|side| side.matrix::<f32>(frame, 0));
        if self.stack == Stack::Result {
            return Operands {
                a: a.from(rows.start, group.rows.start),
                b: [group.rows.start, cols.start],
                c: c.from(group.matrix * self.a.rows + rows.start, cols.start),
                depth: group.rows.len(),
            };
        }
        let b = if self.stack == Stack::Cols {
            [0, group.matrix * self.c.cols + cols.start]
        } else {
            [group.matrix * self.a.cols, cols.start]
        };
        let top = group.rows.start + rows.start;
        Operands { a: a.from(top, 0), b, c: c.from(top, cols.start), depth: self.a.cols }
    }

    unsafe fn by_dots(&self, frame: &Frame, task: &Task) {
        let Operands { a, b: [_, col], c, depth } = self.operands(frame, task);
        let [a, b] = [a, self.b.matrix(frame, 0).from(0, col)].map(|first| Sliced { first, step: 0 });
        let (rows, cols) = (task.rows.len(), task.cols.len());
        let product = Product { a, b, c, rows, depth, cols, accumulate: false, ahead: Ahead::NOTHING };
        match &self.narrow {
            Some(narrow) => {
                let top = task.group.rows.start + task.rows.start;
                narrow.dots(&self.b, frame, product, [top, col], frame.workspace.add(self.prepared));
            }
            None => (self.kernels.dots)(&product),
        }
    }

    /// `next` is the task that this thread is likely to get afterwards.
    unsafe fn by_micro_kernels(&self, frame: &Frame, task: &Task, next: Option<&Task>, mut scratch: Scratch) {
        let [strips, panels, widened] = self.scratch_lens().map(|len| scratch.take::<f32>(len));
        let Operands { a, b: [first, col], c, depth } = self.operands(frame, task);
        let (rows, cols) = (task.rows.len(), task.cols.len());
        if depth == 0 {
            // The gradient of a matrix that no row has chosen.
            return (0..rows).for_each(|row| c.at(row, 0).write_bytes(0, cols));
        }
        for ks in self.passes(depth) {
            let from = [first + ks.start, col];
            match &self.narrow {
                Some(narrow) => {
                    narrow.pack(&self.kernels, &self.b, frame, from, [ks.len(), cols], [panels, widened]);
                }
                None => {
                    let b = self.b.matrix(frame, 0).from(from[0], from[1]);
                    (self.kernels.pack_panels)(b, ks.len(), cols, panels);
                }
            }
            let a = if self.stack == Stack::Result {
                (self.kernels.pack_strips)(a.from(0, ks.start), rows, ks.len(), strips);
                Sliced::packed_strips(strips, ks.len())
            } else {
                Sliced::strips_of(a.from(0, ks.start))
            };
            let ahead = match next {
                _ if ks.end < depth => self.ahead(frame, task, ks.end),
                Some(next) => self.ahead(frame, next, 0),
                None => Ahead::NOTHING,
            };
            let b = self.kernels.packed_panels(panels, ks.len());
            let accumulate = ks.start > 0;
            (self.kernels.multiply)(&Product { a, b, c, rows, depth: ks.len(), cols, accumulate, ahead });
        }
    }

    fn passes(&self, depth: usize) -> impl Iterator<Item = Range<usize>> {
        chunks(0..depth, even_size(depth, self.max_depth, SQUARE))
    }

    /// What a pass over a tile will take longest to pack, from the depth `k` on.
    fn ahead(&self, frame: &Frame, task: &Task, k: usize) -> Ahead {
        let Operands { a, b: [first, col], depth, .. } = self.operands(frame, task);
        let (depth, cols) = (self.max_depth.min(depth - k), task.cols.len());
        match &self.narrow {
            Some(narrow) => narrow.ahead(&self.b, frame, [first + k, col], depth, cols),
            None if self.stack == Stack::Result => Ahead::of(a.from(0, k), task.rows.len(), depth),
            None => Ahead::of(self.b.matrix::<f32>(frame, 0).from(first + k, col), depth, cols),
        }
    }
}

//! Moves weights from their own layout `[outputs, inputs, taps]` into the panels that the kernels read, and their
//! gradients back.

use std::ops::Range;
use std::sync::Arc;

use super::route::{Problem, Route};
use super::transforms::{self, transform_2d};
use super::winograd::{POINTS, SIDE};
use crate::backend::cpu::chunk::{chunks, nth_chunk};
use crate::backend::cpu::matmul::Kernels;
use crate::backend::cpu::operands::{Matrix, Sliced};
use crate::backend::cpu::scratch::{Need, padded};
use crate::backend::cpu::simd::{SQUARE, Simd, with_simd};
use crate::backend::cpu::{Frame, Isa};

/// The rows of a panel that pass through the first-level cache at once, and those that are worth a task.
const BLOCK_ROWS: usize = 96;
const TASK_ROWS: usize = 512;

/// The layout `[groups, panels, planes, channels, width]`, where a plane is a tap, or a point of Winograd's transform.
pub(super) struct Packing {
    groups: usize,
    channels: usize,
    cols: usize,
    /// The columns of a panel. Past the last column, there are zeros up to a whole vector.
    pub width: usize,
    /// The position in the kernel of each tap, in the order in which the walks take them.
    taps: Vec<usize>,
    is_winograd: bool,
    /// Whether the columns are the weights' inputs, as in the input's gradient. Otherwise they are the outputs.
    pub is_transposed: bool,
    /// The same for a depthwise convolution, whose groups lie side by side and are each transposed where they are.
    transposes_groups: bool,
    isa: Isa,
    kernels: Kernels<f32>,
}

/// What one task moves. Its rows pass through scratch memory as `[channels, taps, panel]`.
struct Block {
    group: usize,
    channels: Range<usize>,
    cols: Range<usize>,
}

impl Packing {
    /// With a plane for each tap in the kernel's own order.
    pub fn plain(problem: &Problem, route: Route) -> Self {
        let &Problem { groups, channels, cols, isa, kernels, .. } = problem;
        let width = problem.panel_width(route);
        let taps = (0..problem.taps).collect();
        Self {
            groups,
            channels,
            cols,
            width,
            taps,
            is_winograd: false,
            is_transposed: false,
            transposes_groups: false,
            isa,
            kernels,
        }
    }

    pub fn of_weights(problem: &Problem, route: Route, is_gradient: bool) -> Self {
        let plain = Self::plain(problem, route);
        if route == Route::Depthwise {
            return Self { transposes_groups: is_gradient && plain.channels > 1, ..plain };
        }
        let walks = problem.walks.iter();
        let taps = walks.flat_map(|walk| (0..walk.taps()).map(|tap| walk.in_kernel(walk.coordinates(tap))));
        let mut taps: Vec<usize> = taps.collect();
        // No walk has the taps that fall between the windows of a small image.
        let mut is_listed = vec![false; problem.taps];
        taps.iter().for_each(|&tap| is_listed[tap] = true);
        taps.extend((0..problem.taps).filter(|&tap| !is_listed[tap]));
        Self { taps, is_winograd: route == Route::Winograd, is_transposed: is_gradient, ..plain }
    }

    /// All that decides the packed weights, apart from their values.
    pub fn key(&self) -> Arc<[usize]> {
        let flags = [
            self.is_winograd.into(),
            self.is_transposed.into(),
            self.transposes_groups.into(),
            self.isa.set() as usize,
        ];
        [&[self.groups, self.channels, self.cols, self.width][..], &flags, &self.taps].concat().into()
    }

    fn panel_len(&self) -> usize {
        let planes = if self.is_winograd { POINTS } else { self.taps.len() };
        planes * self.channels * self.width
    }

    pub fn len(&self) -> usize {
        self.groups * self.cols.div_ceil(self.width) * self.panel_len()
    }

    /// The panels of a group from the column `col` on, with a row for each channel of each plane.
    #[inline(always)]
    pub fn panels(&self, packed: *mut f32, group: usize, col: usize) -> Sliced<f32> {
        let panel = group * self.cols.div_ceil(self.width) + col / self.width;
        let start = packed.wrapping_add(panel * self.panel_len() + col % self.width);
        Sliced { first: Matrix::row_major(start, self.width), step: self.panel_len() as isize }
    }

    fn block_channels(&self) -> usize {
        (BLOCK_ROWS / self.taps.len() / SQUARE * SQUARE).max(SQUARE).min(self.channels)
    }

    fn task_channels(&self) -> usize {
        TASK_ROWS.div_ceil(self.taps.len()).next_multiple_of(self.block_channels())
    }

    fn block_len(&self) -> usize {
        self.block_channels() * self.taps.len() * self.kernels.panel
    }

    fn block_cols(&self) -> usize {
        self.width.min(self.kernels.panel)
    }

    pub fn scratch(&self) -> Need {
        let tasks = self.groups
            * self.cols.div_ceil(self.block_cols())
            * self.channels.div_ceil(self.task_channels());
        Need { bytes_per_task: padded::<f32>(self.block_len()), tasks }
    }

    fn for_each_block(&self, frame: &Frame, job: impl Fn(&Block, Matrix<f32>) + Sync) {
        let across = self.cols.div_ceil(self.block_cols());
        let deep = self.channels.div_ceil(self.task_channels());
        frame.scratch.for_each(self.scratch(), |task, mut scratch| {
            let rows = Matrix::row_major(scratch.take(self.block_len()), self.kernels.panel);
            let cols = nth_chunk(task / deep % across, self.block_cols(), self.cols);
            for channels in
                chunks(nth_chunk(task % deep, self.task_channels(), self.channels), self.block_channels())
            {
                job(&Block { group: task / deep / across, channels, cols: cols.clone() }, rows);
            }
        });
    }

    /// A block's weights where the columns are outputs: a row for each tap of each channel.
    fn by_outputs(&self, weights: *mut f32, block: &Block) -> Matrix<f32> {
        let taps = self.taps.len();
        let filters = Matrix::row_major(weights, self.channels * taps);
        filters.from(block.group * self.cols + block.cols.start, block.channels.start * taps).transposed()
    }

    /// The weights of one group as they lie, for the `tap`-th of the walk: a row for each channel.
    pub fn weights_of_tap(&self, weights: *mut f32, tap: usize) -> Matrix<f32> {
        let taps = self.taps.len();
        let [row_stride, col_stride] =
            if self.is_transposed { [self.cols * taps, taps] } else { [taps, self.channels * taps] };
        Matrix {
            start: weights.wrapping_add(self.taps[tap]),
            row_stride: row_stride as isize,
            col_stride: col_stride as isize,
        }
    }

    /// # Safety
    /// See `Frame`. `weights` are contiguous, and `packed` has room for `len`.
    pub unsafe fn pack(&self, frame: &Frame, weights: *mut f32, packed: *mut f32) {
        let [weights, packed] = [weights, packed].map(|start| Matrix::row_major(start, 0));
        self.for_each_block(frame, |block, rows| {
            let [weights, packed] = [&weights, &packed].map(|matrix| matrix.start);
            self.read(weights, block, rows);
            let to = self.panels(packed, block.group, block.cols.start).first;
            with_simd!(self.isa, S => self.write_planes::<S>(rows, block, to));
        });
        if self.transposes_groups {
            self.transpose_groups(self.panels(packed.start, 0, 0).first);
        }
    }

    unsafe fn transpose_groups(&self, rows: Matrix<f32>) {
        let size = self.channels;
        for plane in 0..self.taps.len() {
            for first in (0..self.cols).step_by(size) {
                let square = rows.from(plane * size, first);
                for row in 1..size {
                    (0..row).for_each(|col| square.at(row, col).swap(square.at(col, row)));
                }
            }
        }
    }

    unsafe fn read(&self, weights: *mut f32, block: &Block, rows: Matrix<f32>) {
        let taps = self.taps.len();
        let pack_panels = self.kernels.pack_panels;
        if !self.is_transposed {
            return pack_panels(
                self.by_outputs(weights, block),
                block.channels.len() * taps,
                block.cols.len(),
                rows.start,
            );
        }
        let filters = Matrix::row_major(weights, self.cols * taps);
        let filters =
            filters.from(block.group * self.channels + block.channels.start, block.cols.start * taps);
        if taps == 1 {
            return pack_panels(filters, block.channels.len(), block.cols.len(), rows.start);
        }
        for channel in 0..block.channels.len() {
            let by_tap = Matrix::row_major(filters.at(channel, 0), taps).transposed();
            pack_panels(by_tap, taps, block.cols.len(), rows.at(channel * taps, 0));
        }
    }

    unsafe fn write_planes<S: Simd<Real = f32>>(&self, rows: Matrix<f32>, block: &Block, to: Matrix<f32>) {
        S::enable(
            #[inline(always)]
            || {
                for (at, channel) in block.channels.clone().enumerate() {
                    let by_tap = rows.from(at * self.taps.len(), 0);
                    let by_plane = Matrix::row_major(to.at(channel, 0), self.channels * self.width);
                    for col in (0..block.cols.len()).step_by(S::LANES) {
                        if self.is_winograd {
                            transform_2d::<S, transforms::Weight, 3, SIDE>(
                                #[inline(always)]
                                |y, x| S::load(by_tap.at(self.taps[y * 3 + x], col)),
                                #[inline(always)]
                                |y, x, point| S::store(by_plane.at(y * SIDE + x, col), point),
                            );
                            continue;
                        }
                        for (plane, &tap) in self.taps.iter().enumerate() {
                            S::store(by_plane.at(plane, col), S::load(by_tap.at(tap, col)));
                        }
                    }
                }
            },
        );
    }

    /// Writes to `weights` the sum of `parts` that lie one after another in this layout, which is `plain`.
    ///
    /// # Safety
    /// See `Frame`. All columns of the parts have been written.
    pub unsafe fn unpack_sum(&self, frame: &Frame, packed: *mut f32, parts: usize, weights: *mut f32) {
        let [weights, packed] = [weights, packed].map(|start| Matrix::row_major(start, 0));
        self.for_each_block(frame, |block, rows| {
            let [weights, packed] = [&weights, &packed].map(|matrix| matrix.start);
            let from = self.panels(packed, block.group, block.cols.start).first;
            with_simd!(self.isa, S => self.unpack_block::<S>(from, parts, block, rows, self.by_outputs(weights, block)));
        });
    }

    unsafe fn unpack_block<S: Simd<Real = f32>>(
        &self,
        from: Matrix<f32>,
        parts: usize,
        block: &Block,
        rows: Matrix<f32>,
        to: Matrix<f32>,
    ) {
        let taps = self.taps.len();
        let depth = block.channels.len() * taps;
        let cols = block.cols.len();
        let part_len = self.len();
        S::enable(
            #[inline(always)]
            || {
                for tap in 0..taps {
                    for (at, channel) in block.channels.clone().enumerate() {
                        for col in (0..cols).step_by(S::LANES) {
                            let lanes = S::LANES.min(cols - col);
                            let first = from.at(tap * self.channels + channel, col);
                            let mut sum = S::load_first(first, lanes);
                            for part in 1..parts {
                                sum = S::add(sum, S::load_first(first.add(part * part_len), lanes));
                            }
                            S::store(rows.at(at * taps + tap, col), sum);
                        }
                    }
                }
                let [whole_depth, whole_cols] = [depth, cols].map(|size| size - size % SQUARE);
                for col in (0..whole_cols).step_by(SQUARE) {
                    for k in (0..whole_depth).step_by(SQUARE) {
                        S::transpose(rows.at(k, col), rows.row_stride, to.at(k, col), to.col_stride as usize);
                    }
                }
                for col in 0..cols {
                    for k in if col < whole_cols { whole_depth } else { 0 }..depth {
                        to.at(k, col).write(*rows.at(k, col));
                    }
                }
            },
        );
    }
}

//! Convolution as a matrix product with a row for each pixel of the batch, and a depth of taps times channels.
//!
//! A block of the left operand is gathered from the images just before it is multiplied, and never leaves the cache.
//! For a 1 x 1 kernel the images are that operand as they lie.

use std::ops::Range;

use super::packing::Packing;
use super::route::{Problem, Route};
use super::{Cut, Operands, OutputTile};
use crate::backend::cpu::caches::BlockSizes;
use crate::backend::cpu::chunk::{chunks, even_size};
use crate::backend::cpu::operands::{Ahead, Matrix, Product, STRIP, Sliced};
use crate::backend::cpu::scratch::{Scratch, padded};
use crate::backend::cpu::simd::{MOST_LANES, Simd, with_simd};
use crate::backend::cpu::window_walk::{Run, WindowWalk};

/// The pixels that are gathered at once.
const BLOCK_PIXELS: usize = 16 * STRIP;
/// The most and the fewest pixels of a task. Fewer would not make up for reading the weights.
const MOST_PIXELS: usize = 32 * STRIP;
const FEWEST_PIXELS: usize = 4 * STRIP;
/// With few channels, a task has more pixels: this many elements of the larger of its operand and its result.
const TASK_ELEMENTS: usize = 1 << 14;
/// For the weights' gradient: the pixels of one pass, and the most rows of a task.
const PASS_PIXELS: usize = 96;
const GRADIENT_ROWS: usize = 48 * STRIP;

/// The row stride of gathered patches. It has room for a vector too many, and is no power of two.
fn pitch(depth: usize) -> usize {
    depth.next_multiple_of(MOST_LANES) + MOST_LANES
}

pub(super) struct Forward {
    /// That of one pass.
    depth: usize,
    /// The elements of the gathered patches, and of a block of the result where its pixels are no neighbours.
    scratch_lens: [usize; 2],
}

impl Forward {
    pub fn new(problem: &Problem) -> (Self, Cut) {
        let &Problem { pixels, groups, channels, cols, .. } = problem;
        let phases = problem.walks.len();
        let width = problem.panel_width(Route::Implicit);
        let sizes = BlockSizes::of::<f32>();
        let deepest = problem.walks.iter().map(WindowWalk::taps).max().unwrap_or(0).max(1) * channels;
        let depth = even_size(deepest, sizes.depth, MOST_LANES).min(deepest);
        let tasks = problem.tasks(1).div_ceil(groups);

        let most = MOST_PIXELS.max(TASK_ELEMENTS / deepest.max(cols)) * phases;
        let fewest_blocks = pixels.div_ceil(most);
        let most_blocks = (pixels / (FEWEST_PIXELS * phases)).max(fewest_blocks);
        // Tasks side by side each read the images, and tasks above one another each read the weights.
        let has_larger_images = pixels * (channels + cols) > deepest * cols;
        let down = if has_larger_images { most_blocks } else { fewest_blocks };
        let share = cols.div_ceil(tasks.div_ceil(down)).next_multiple_of(width);
        let task_cols = even_size(cols, share.min(sizes.cols_at(depth)), width);
        let down = tasks.div_ceil(cols.div_ceil(task_cols)).clamp(fewest_blocks, most_blocks);
        let most_pixels = pixels.div_ceil(down).next_multiple_of(STRIP);

        let scratch_lens =
            [BLOCK_PIXELS * pitch(depth), if phases > 1 { BLOCK_PIXELS * task_cols } else { 0 }];
        let cut = Cut { blocks: pixels.div_ceil(most_pixels), most_pixels, cols: task_cols };
        (Self { depth, scratch_lens }, cut)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch_lens.into_iter().map(padded::<f32>).sum()
    }

    /// `next_task` is the first panel of weights that the thread is likely to need afterwards.
    pub unsafe fn run(
        &self,
        problem: &Problem,
        operands: &Operands,
        place: &OutputTile,
        next_task: Matrix<f32>,
        mut scratch: Scratch,
    ) {
        let [patches, apart] = self.scratch_lens.map(|len| scratch.take::<f32>(len));
        let patches = Matrix::row_major(patches, pitch(self.depth));
        let cols = place.cols.len();
        let width = operands.packing.width;
        let source = operands.source.from(0, place.group * problem.channels);
        let target = operands.target.from(0, place.group * problem.cols + place.cols.start);
        let mut weights = operands.packing.panels(operands.packed, place.group, place.cols.start);
        for walk in &problem.walks {
            let depth = walk.taps() * problem.channels;
            let part = walk.part(&place.pixels);
            for pixels in chunks(part.clone(), even_size(part.len().max(1), BLOCK_PIXELS, STRIP)) {
                let c = if problem.walks.len() > 1 {
                    Matrix::row_major(apart, cols)
                } else {
                    target.from(pixels.start, 0)
                };
                if depth == 0 {
                    (0..pixels.len()).for_each(|row| c.at(row, 0).write_bytes(0, cols));
                }
                for ks in chunks(0..depth, self.depth) {
                    let a = left_operand(problem, walk, source, [pixels.clone(), ks.clone()], patches);
                    for (index, panel) in chunks(0..cols, width).enumerate() {
                        let next = match (panel.end < cols, ks.end < depth) {
                            (true, _) => weights.from(index + 1, ks.start, 0).first,
                            (false, true) => weights.first.from(ks.end, 0),
                            (false, false) => next_task,
                        };
                        (problem.kernels.multiply)(&Product {
                            a: Sliced::strips_of(a),
                            b: weights.from(index, ks.start, 0),
                            c: c.from(0, panel.start),
                            rows: pixels.len(),
                            depth: ks.len(),
                            cols: panel.len(),
                            accumulate: ks.start > 0,
                            ahead: Ahead::panel(next, pixels.len()),
                        });
                    }
                }
                if problem.walks.len() > 1 {
                    with_simd!(problem.isa, S => put_in_place::<S>(walk, pixels, c, cols, target));
                }
            }
            weights = weights.from(0, depth, 0);
        }
    }
}

/// The depths `ks` of the patches of `pixels`: in the source itself, or gathered into `patches`.
unsafe fn left_operand(
    problem: &Problem,
    walk: &WindowWalk,
    source: Matrix<f32>,
    [pixels, ks]: [Range<usize>; 2],
    patches: Matrix<f32>,
) -> Matrix<f32> {
    if walk.is_pointwise() {
        return source.from(pixels.start, ks.start);
    }
    with_simd!(problem.isa, S => gather::<S>(walk, source, problem.channels, [pixels, ks], patches));
    patches
}

/// It fills each row from the left in whole vectors, so whatever one writes too far, the next overwrites.
unsafe fn gather<S: Simd<Real = f32>>(
    walk: &WindowWalk,
    source: Matrix<f32>,
    channels: usize,
    [pixels, ks]: [Range<usize>; 2],
    patches: Matrix<f32>,
) {
    let [_, down, across] = &walk.axes;
    // A segment is the taps whose channels lie in one piece.
    let is_contiguous = across.dilation == 1 && source.row_stride == channels as isize;
    let segment_taps = if is_contiguous { across.taps } else { 1 };
    let segment_len = segment_taps * channels;
    let first_segment = ks.start / segment_len;
    let first_tap = walk.coordinates(first_segment * segment_taps);
    let source_step = across.stride as isize * source.row_stride;
    S::enable(
        #[inline(always)]
        || {
            walk.for_each_run(
                pixels.clone(),
                #[inline(always)]
                |run: &Run| {
                    let rows = patches.from(run.index - pixels.start, 0);
                    let [mut z, mut y, mut x] = first_tap;
                    for start in (first_segment * segment_len..ks.end).step_by(segment_len) {
                        let wanted = start.max(ks.start)..ks.end.min(start + segment_len);
                        let depth_of = |tap: usize| {
                            (start + tap.saturating_sub(x) * channels).clamp(wanted.start, wanted.end)
                        };
                        let inside = match run.inside[0].contains(&z) && run.inside[1].contains(&y) {
                            true => depth_of(run.inside[2].start)..depth_of(run.inside[2].end),
                            false => wanted.end..wanted.end,
                        };
                        let pixel = run.source + walk.distance([z, y, x]);
                        let from = source
                            .start
                            .wrapping_offset(pixel * source.row_stride)
                            .wrapping_add(inside.start - start);
                        zero::<S>(
                            rows.from(0, wanted.start - ks.start),
                            run.len,
                            inside.start - wanted.start,
                        );
                        let from = Matrix { start: from, row_stride: source_step, col_stride: 1 };
                        copy::<S>(from, rows.from(0, inside.start - ks.start), run.len, inside.len());
                        zero::<S>(rows.from(0, inside.end - ks.start), run.len, wanted.end - inside.end);
                        [z, y, x] = match (y + 1 < down.taps, x + segment_taps < across.taps) {
                            (_, true) => [z, y, x + segment_taps],
                            (true, false) => [z, y + 1, 0],
                            (false, false) => [z + 1, 0, 0],
                        };
                    }
                },
            );
        },
    );
}

/// It writes whole vectors.
#[inline(always)]
unsafe fn zero<S: Simd<Real = f32>>(to: Matrix<f32>, rows: usize, len: usize) {
    for vector in 0..len.div_ceil(S::LANES) {
        for row in 0..rows {
            S::store(to.at(row, vector * S::LANES), S::zero());
        }
    }
}

/// It writes whole vectors, and reads no more than `len`.
#[inline(always)]
unsafe fn copy<S: Simd<Real = f32>>(from: Matrix<f32>, to: Matrix<f32>, rows: usize, len: usize) {
    if len == 0 {
        return;
    }
    let last = (len - 1) / S::LANES * S::LANES;
    for row in 0..rows {
        let from = from.at(row, 0);
        let to = to.at(row, 0);
        for col in (0..last).step_by(S::LANES) {
            S::store(to.add(col), S::load(from.add(col)));
            // Or the compiler makes this loop a call of `memcpy`, which is slow for so few bytes.
            std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::Release);
        }
        S::store(to.add(last), S::load_first(from.add(last), len - last));
    }
}

/// Copies `rows`, which has one for each of the walk's `pixels`, to those pixels of `target`.
unsafe fn put_in_place<S: Simd<Real = f32>>(
    walk: &WindowWalk,
    pixels: Range<usize>,
    rows: Matrix<f32>,
    cols: usize,
    target: Matrix<f32>,
) {
    S::enable(
        #[inline(always)]
        || {
            walk.for_each_run(
                pixels.clone(),
                #[inline(always)]
                |run| {
                    for step in 0..run.len {
                        let from = rows.at(run.index - pixels.start + step, 0);
                        let to = target.at(run.target + step * walk.axes[2].target_step, 0);
                        for col in (0..cols).step_by(S::LANES) {
                            let lanes = S::LANES.min(cols - col);
                            S::store_first(to.add(col), S::load_first(from.add(col), lanes), lanes);
                        }
                    }
                },
            );
        },
    );
}

/// The weights' gradient: the transposed patches times the result's gradient, with the pixels as the depth.
pub(super) struct WeightGrad {
    /// Those of a task. Rows count taps times channels.
    pub rows: usize,
    pub cols: usize,
}

impl WeightGrad {
    pub fn new(problem: &Problem) -> Self {
        let rows = even_size(problem.taps * problem.channels, GRADIENT_ROWS, 8 * STRIP);
        let most_cols = BlockSizes::of::<f32>().cols_at(2 * rows);
        Self { rows, cols: even_size(problem.cols, most_cols, problem.panel_width(Route::Implicit)) }
    }

    fn scratch_lens(&self, problem: &Problem) -> [usize; 2] {
        [PASS_PIXELS * pitch(self.rows), PASS_PIXELS * problem.kernels.panel]
    }

    pub fn scratch_bytes(&self, problem: &Problem) -> usize {
        self.scratch_lens(problem).into_iter().map(padded::<f32>).sum()
    }

    /// Writes the rows `ks` of the sums over `place`'s pixels. The operands' target is the result's gradient, and is only read.
    pub unsafe fn run(
        &self,
        problem: &Problem,
        operands: &Operands,
        place: &OutputTile,
        ks: Range<usize>,
        mut scratch: Scratch,
    ) {
        let kernels = &problem.kernels;
        let [patches, panel] = self.scratch_lens(problem).map(|len| scratch.take::<f32>(len));
        let patches = Matrix::row_major(patches, pitch(self.rows));
        let source = operands.source.from(0, place.group * problem.channels);
        let gradient = operands.target.from(0, place.group * problem.cols);
        for pixels in chunks(place.pixels.clone(), even_size(place.pixels.len(), PASS_PIXELS, 4)) {
            let a = left_operand(problem, &problem.walks[0], source, [pixels.clone(), ks.clone()], patches);
            for cols in chunks(place.cols.clone(), operands.packing.width) {
                (kernels.pack_panels)(
                    gradient.from(pixels.start, cols.start),
                    pixels.len(),
                    cols.len(),
                    panel,
                );
                (kernels.multiply)(&Product {
                    a: Sliced::strips_of(a.transposed()),
                    b: kernels.packed_panels(panel, pixels.len()),
                    c: sums(operands.packing, operands.packed, place.group, [ks.start, cols.start]),
                    rows: ks.len(),
                    depth: pixels.len(),
                    cols: cols.len(),
                    accumulate: pixels.start > place.pixels.start,
                    ahead: Ahead::NOTHING,
                });
            }
        }
    }
}

fn sums(packing: &Packing, packed: *mut f32, group: usize, [row, col]: [usize; 2]) -> Matrix<f32> {
    packing.panels(packed, group, col).first.from(row, 0)
}

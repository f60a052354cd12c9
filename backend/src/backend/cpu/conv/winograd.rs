//! 3 x 3 convolutions of stride 1 by Winograd's F(4 x 4, 3 x 3), in all three passes.
//!
//! Each tile of 4 x 4 results takes 36 products for each pair of channels, where the plain sums take 144. A task
//! transforms a few tiles, multiplies one matrix for each of the 36 points, and transforms back, all in its own cache.
//! If a result is not finite, the task goes on to `repair` it.

use std::cell::Cell;
use std::ops::Range;

use super::route::Problem;
use super::transforms::{self, Transform, transform_2d};
use super::{Cut, Operands, OutputTile, repair};
use crate::backend::cpu::caches::CACHES;
use crate::backend::cpu::chunk::{chunks, even_size, nth_chunk};
use crate::backend::cpu::operands::{Ahead, Matrix, Product, STRIP, Sliced};
use crate::backend::cpu::scratch::{Scratch, padded};
use crate::backend::cpu::simd::{MOST_LANES, Simd, for_each_vector, with_simd};
use crate::backend::cpu::window_walk::WindowWalk;

/// The side of a tile of results, and that of the input that it reads.
const TILE: usize = 4;
pub(super) const SIDE: usize = TILE + 2;
pub(super) const POINTS: usize = SIDE * SIDE;

/// The tiles that are multiplied at once. More make up better for reading weights that are not in cache.
const TILES_BESIDE_CACHED_WEIGHTS: usize = 5 * STRIP;
const TILES_BESIDE_OTHERS: usize = 10 * STRIP;
/// The columns that are multiplied at once: a multiple of any panel.
const PRODUCT_COLS: usize = 64;
/// For the weights' gradient: the tiles of one pass, and the most channels and columns of a task.
const PASS_TILES: usize = 32;
const GRADIENT_SIDE: usize = 64;

/// The tiles that cover a batch of results, line by line.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    batch: usize,
    /// Each for the height and the width.
    tiles: [usize; 2],
    source: Grid,
    target: Grid,
}

/// Images, and where the first tile lies in each.
#[derive(Clone, Copy)]
struct Grid {
    sizes: [usize; 2],
    corner: [isize; 2],
}

impl Tiling {
    pub fn of(walk: &WindowWalk) -> Option<Self> {
        let [deep, down, across] = &walk.axes;
        let is_flat = (deep.taps, deep.len, deep.source_size, deep.first) == (1, 1, 1, 0);
        let fits = [down, across].iter().all(|axis| (axis.taps, axis.stride, axis.dilation) == (3, 1, 1));
        (is_flat && fits).then(|| Self {
            batch: walk.batch,
            tiles: [down.len.div_ceil(TILE), across.len.div_ceil(TILE)],
            source: Grid {
                sizes: [down.source_size, across.source_size],
                corner: [down.first, across.first],
            },
            target: Grid { sizes: [down.len, across.len], corner: [0; 2] },
        })
    }

    pub fn count(&self) -> usize {
        self.lines() * self.tiles[1]
    }

    fn lines(&self) -> usize {
        self.batch * self.tiles[0]
    }

    /// The pixels of the target that a tile has.
    pub fn pixels_of(&self, tile: usize) -> impl Iterator<Item = usize> {
        let [height, width] = self.target.sizes;
        let line = tile / self.tiles[1];
        let first_line = line / self.tiles[0] * height;
        let across = nth_chunk(tile % self.tiles[1], TILE, width);
        nth_chunk(line % self.tiles[0], TILE, height)
            .flat_map(move |y| across.clone().map(move |x| (first_line + y) * width + x))
    }

    /// The pixel of the source that `tap` covers for a pixel of the target, or `None` in the padding.
    pub fn source_pixel(&self, pixel: usize, tap: usize) -> Option<usize> {
        let [height, width] = self.target.sizes;
        let Grid { sizes, corner } = self.source;
        let y = (pixel / width % height + tap / 3).checked_add_signed(corner[0])?;
        let x = (pixel % width + tap % 3).checked_add_signed(corner[1])?;
        (y < sizes[0] && x < sizes[1]).then(|| (pixel / width / height * sizes[0] + y) * sizes[1] + x)
    }

    /// The addresses of a square of pixels from a tile's corner on, with `outside` for those that the image lacks.
    #[inline(always)]
    fn square<const N: usize>(
        &self,
        tile: usize,
        grid: Grid,
        images: Matrix<f32>,
        outside: *mut f32,
    ) -> [[*mut f32; N]; N] {
        let [height, width] = grid.sizes;
        let line = tile / self.tiles[1];
        let top = (line % self.tiles[0] * TILE).wrapping_add_signed(grid.corner[0]);
        let left = (tile % self.tiles[1] * TILE).wrapping_add_signed(grid.corner[1]);
        let first_line = line / self.tiles[0] * height;
        let mut square = [[outside; N]; N];
        for (down, addresses) in square.iter_mut().enumerate() {
            for (across, address) in addresses.iter_mut().enumerate() {
                // Before the image, they wrap around to more than any size.
                let [y, x] = [top.wrapping_add(down), left.wrapping_add(across)];
                if y < height && x < width {
                    *address = images.at((first_line + y) * width + x, 0);
                }
            }
        }
        square
    }

    /// Transforms the first `channels` of a square of `N` pixels at each of `tiles`, into the rows of `points`.
    unsafe fn transform_tiles<S: Simd<Real = f32>, T: Transform<N, SIDE>, const N: usize>(
        &self,
        tiles: Range<usize>,
        (grid, images): (Grid, Matrix<f32>),
        channels: usize,
        zeros: *mut f32,
        points: Points,
    ) {
        S::enable(
            #[inline(always)]
            || {
                for (row, tile) in tiles.enumerate() {
                    let square = self.square::<N>(tile, grid, images, zeros);
                    for_each_vector::<S>(
                        channels,
                        #[inline(always)]
                        |channel, lanes| {
                            let to = points.across(row, channel);
                            transform_2d::<S, T, N, SIDE>(
                                #[inline(always)]
                                |y, x| S::load_first(square[y][x].add(channel), lanes),
                                #[inline(always)]
                                |y, x, point| S::store(to.at(y * SIDE + x, 0), point),
                            );
                        },
                    );
                }
            },
        );
    }

    /// Transforms the rows of `products` into the first `cols` of the results of `tiles`. What lies outside goes to `spill`.
    /// Returns whether all are finite.
    unsafe fn write_results<S: Simd<Real = f32>>(
        &self,
        tiles: Range<usize>,
        products: Points,
        target: Matrix<f32>,
        cols: usize,
        spill: *mut f32,
    ) -> bool {
        let mut is_finite = true;
        S::enable(
            #[inline(always)]
            || {
                let totals = Totals::<S>::new();
                for (row, tile) in tiles.enumerate() {
                    let square = self.square::<TILE>(tile, self.target, target, spill);
                    for_each_vector::<S>(
                        cols,
                        #[inline(always)]
                        |col, lanes| {
                            let from = products.across(row, col);
                            transform_2d::<S, transforms::Output, SIDE, TILE>(
                                #[inline(always)]
                                |y, x| S::load_first(from.at(y * SIDE + x, 0), lanes),
                                #[inline(always)]
                                |y, x, result| {
                                    totals.add(x, result);
                                    S::store_first(square[y][x].add(col), result, lanes);
                                },
                            );
                        },
                    );
                }
                is_finite = totals.are_finite();
            },
        );
        is_finite
    }
}

/// Sums of results, which are finite only if those all are. There are two, so that an addition seldom waits for the last.
struct Totals<S: Simd>([Cell<S::Vector>; 2]);

impl<S: Simd<Real = f32>> Totals<S> {
    #[inline(always)]
    unsafe fn new() -> Self {
        Self([Cell::new(S::zero()), Cell::new(S::zero())])
    }

    #[inline(always)]
    unsafe fn add(&self, position: usize, results: S::Vector) {
        let total = &self.0[position % 2];
        total.set(S::add(total.get(), results));
    }

    #[inline(always)]
    unsafe fn are_finite(&self) -> bool {
        let mut lanes = [0.0; MOST_LANES];
        S::store(lanes.as_mut_ptr(), S::add(self.0[0].get(), self.0[1].get()));
        lanes.iter().all(|lane| lane.is_finite())
    }
}

/// A matrix for each point.
#[derive(Clone, Copy)]
struct Points {
    first: Matrix<f32>,
    step: usize,
}

impl Points {
    /// One more line keeps the matrices from sharing cache sets.
    fn step([rows, cols]: [usize; 2]) -> usize {
        ((rows * cols.div_ceil(MOST_LANES)) | 1) * MOST_LANES
    }

    fn bytes(sizes: [usize; 2]) -> usize {
        padded::<f32>(POINTS * Self::step(sizes))
    }

    fn take(scratch: &mut Scratch, sizes: [usize; 2]) -> Self {
        let step = Self::step(sizes);
        Self {
            first: Matrix::row_major(scratch.take(POINTS * step), sizes[1].next_multiple_of(MOST_LANES)),
            step,
        }
    }

    fn matrix(&self, point: usize) -> Matrix<f32> {
        Matrix { start: self.first.start.wrapping_add(point * self.step), ..self.first }
    }

    /// One element of each matrix, with a row for each point.
    #[inline(always)]
    fn across(&self, row: usize, col: usize) -> Matrix<f32> {
        Matrix::row_major(self.first.at(row, col), self.step)
    }
}

unsafe fn take_zeros(scratch: &mut Scratch, len: usize) -> *mut f32 {
    let zeros = scratch.take::<f32>(len);
    zeros.write_bytes(0, len);
    zeros
}

pub(super) struct Forward {
    tiling: Tiling,
    /// A task has whole lines of tiles, so that its pixels are neighbours.
    task_lines: usize,
    /// The sizes of the transformed input and of the products. Their rows are the tiles that are multiplied at once.
    inputs: [usize; 2],
    products: [usize; 2],
}

impl Forward {
    pub fn new(problem: &Problem) -> (Self, Cut) {
        let &Problem { channels, cols, kernels, .. } = problem;
        let tiling = Tiling::of(&problem.walks[0]).expect("the route has a tiling");
        let line = tiling.tiles[1];
        let is_cached = POINTS * channels * cols * size_of::<f32>() <= CACHES.second;
        let most_tiles = if is_cached { TILES_BESIDE_CACHED_WEIGHTS } else { TILES_BESIDE_OTHERS };
        let task_lines = even_size(tiling.lines(), (most_tiles / line).max(1), 1);
        let blocks = tiling.lines().div_ceil(task_lines);
        // Tasks that share their tiles each transform them again, so the columns are cut only for want of tasks.
        let across = (problem.tasks(1) / 2).max(1).div_ceil(blocks);
        let task_cols = even_size(cols, cols.div_ceil(across).next_multiple_of(kernels.panel), kernels.panel);
        let tiles = even_size(task_lines * line, most_tiles, 1);
        let method =
            Self { tiling, task_lines, inputs: [tiles, channels], products: [tiles, PRODUCT_COLS.min(cols)] };
        let most_pixels = task_lines * TILE * tiling.target.sizes[1];
        (method, Cut { blocks, most_pixels, cols: task_cols })
    }

    pub fn scratch_bytes(&self, problem: &Problem) -> usize {
        let rows = padded::<f32>(self.inputs[1]) + padded::<f32>(self.products[1]);
        (Points::bytes(self.inputs) + Points::bytes(self.products) + rows)
            .max(repair::forward_scratch_bytes(problem))
    }

    fn lines(&self, block: usize) -> Range<usize> {
        nth_chunk(block, self.task_lines, self.tiling.lines())
    }

    pub fn pixels(&self, block: usize) -> Range<usize> {
        let [height, width] = self.tiling.target.sizes;
        let down = self.tiling.tiles[0];
        let first_pixel = |line: usize| (line / down * height + line % down * TILE) * width;
        first_pixel(self.lines(block).start)..first_pixel(self.lines(block).end)
    }

    /// `weights` are the tensor's own.
    pub unsafe fn run(
        &self,
        problem: &Problem,
        operands: &Operands,
        weights: *mut f32,
        place: &OutputTile,
        scratch: Scratch,
    ) {
        let is_finite = self.run_transformed(problem, operands, place, scratch);
        if !is_finite {
            repair::forward(problem, &self.tiling, operands, weights, place, scratch);
        }
    }

    /// Returns whether all results are finite.
    unsafe fn run_transformed(
        &self,
        problem: &Problem,
        operands: &Operands,
        place: &OutputTile,
        mut scratch: Scratch,
    ) -> bool {
        let &Problem { channels, isa, kernels, .. } = problem;
        let tiling = &self.tiling;
        let inputs = Points::take(&mut scratch, self.inputs);
        let products = Points::take(&mut scratch, self.products);
        let zeros = take_zeros(&mut scratch, channels);
        let spill = scratch.take(self.products[1]);
        let lines = self.lines(place.block);
        let mut is_finite = true;
        for tiles in chunks(lines.start * tiling.tiles[1]..lines.end * tiling.tiles[1], self.inputs[0]) {
            let source = (tiling.source, operands.source);
            with_simd!(isa, S => tiling.transform_tiles::<S, transforms::Input, SIDE>(tiles.clone(), source, channels, zeros, inputs));
            for cols in chunks(place.cols.clone(), self.products[1]) {
                let weights = operands.packing.panels(operands.packed, 0, cols.start);
                for (index, panel) in chunks(0..cols.len(), operands.packing.width).enumerate() {
                    for point in 0..POINTS {
                        let b = weights.from(index, point * channels, 0);
                        (kernels.multiply)(&Product {
                            a: Sliced::strips_of(inputs.matrix(point)),
                            b,
                            c: products.matrix(point).from(0, panel.start),
                            rows: tiles.len(),
                            depth: channels,
                            cols: panel.len(),
                            accumulate: false,
                            // In this order, the packed weights are read from first to last.
                            ahead: Ahead::panel(b.first.from(channels, 0), tiles.len()),
                        });
                    }
                }
                let target = operands.target.from(0, cols.start);
                is_finite &= with_simd!(isa, S => tiling.write_results::<S>(tiles.clone(), products, target, cols.len(), spill));
            }
        }
        is_finite
    }
}

/// The weights' gradient: at each point, the transposed input times the result's gradient, with the tiles as the depth.
pub(super) struct WeightGrad {
    pub tiling: Tiling,
    /// Those of a task.
    pub channels: usize,
    pub cols: usize,
}

impl WeightGrad {
    pub fn new(problem: &Problem) -> Self {
        Self {
            tiling: Tiling::of(&problem.walks[0]).expect("the route has a tiling"),
            channels: even_size(problem.channels, GRADIENT_SIDE, MOST_LANES),
            cols: even_size(problem.cols, GRADIENT_SIDE, problem.kernels.panel).min(problem.cols),
        }
    }

    /// Those of the transformed input, of the transformed gradient, and of the sums.
    fn sizes(&self) -> [[usize; 2]; 3] {
        [[PASS_TILES, self.channels], [PASS_TILES, self.cols], [self.channels, self.cols]]
    }

    pub fn scratch_bytes(&self, problem: &Problem) -> usize {
        let bytes = self.sizes().into_iter().map(Points::bytes).sum::<usize>() + padded::<f32>(GRADIENT_SIDE);
        bytes.max(repair::weight_grad_scratch_bytes(problem, self.channels))
    }

    /// Writes the sums for `channels` over the tiles that `place` has for pixels. The operands' target is the result's
    /// gradient, and is only read.
    pub unsafe fn run(
        &self,
        problem: &Problem,
        operands: &Operands,
        place: &OutputTile,
        channels: Range<usize>,
        scratch: Scratch,
    ) {
        let is_finite = self.run_transformed(problem, operands, place, channels.clone(), scratch);
        if !is_finite {
            repair::weight_grad(problem, &self.tiling, operands, place, channels, scratch);
        }
    }

    /// Returns whether all sums are finite.
    unsafe fn run_transformed(
        &self,
        problem: &Problem,
        operands: &Operands,
        place: &OutputTile,
        channels: Range<usize>,
        mut scratch: Scratch,
    ) -> bool {
        let &Problem { isa, kernels, .. } = problem;
        let tiling = &self.tiling;
        let [inputs, gradients, sums] = self.sizes().map(|sizes| Points::take(&mut scratch, sizes));
        let zeros = take_zeros(&mut scratch, GRADIENT_SIDE);
        let source = (tiling.source, operands.source.from(0, channels.start));
        let gradient = (tiling.target, operands.target.from(0, place.cols.start));
        for tiles in chunks(place.pixels.clone(), even_size(place.pixels.len(), PASS_TILES, 4)) {
            with_simd!(isa, S => {
                tiling.transform_tiles::<S, transforms::Input, SIDE>(tiles.clone(), source, channels.len(), zeros, inputs);
                tiling.transform_tiles::<S, transforms::OutputAdjoint, TILE>(tiles.clone(), gradient, place.cols.len(), zeros, gradients);
            });
            for point in 0..POINTS {
                (kernels.multiply)(&Product {
                    a: Sliced::strips_of(inputs.matrix(point).transposed()),
                    b: kernels.panels_of(gradients.matrix(point)),
                    c: sums.matrix(point),
                    rows: channels.len(),
                    depth: tiles.len(),
                    cols: place.cols.len(),
                    accumulate: tiles.start > place.pixels.start,
                    ahead: Ahead::NOTHING,
                });
            }
        }
        let mut is_finite = true;
        for cols in chunks(place.cols.clone(), kernels.panel) {
            let to = operands.packing.panels(operands.packed, 0, cols.start).first.from(channels.start, 0);
            let from = Points { first: sums.first.from(0, cols.start - place.cols.start), ..sums };
            is_finite &= with_simd!(isa, S => write_taps::<S>(from, [channels.len(), cols.len()], to, problem.channels));
        }
        is_finite
    }
}

/// Transforms `sums` into `to`, where the rows of each tap begin `tap_rows` after those of the last.
/// Returns whether all are finite.
unsafe fn write_taps<S: Simd<Real = f32>>(
    sums: Points,
    [rows, cols]: [usize; 2],
    to: Matrix<f32>,
    tap_rows: usize,
) -> bool {
    let mut is_finite = true;
    S::enable(
        #[inline(always)]
        || {
            let totals = Totals::<S>::new();
            for row in 0..rows {
                for col in (0..cols).step_by(S::LANES) {
                    let from = sums.across(row, col);
                    let lanes = S::LANES.min(cols - col);
                    transform_2d::<S, transforms::WeightAdjoint, SIDE, 3>(
                        #[inline(always)]
                        |y, x| S::load_first(from.at(y * SIDE + x, 0), lanes),
                        #[inline(always)]
                        |y, x, tap| {
                            totals.add(x, tap);
                            S::store(to.at((y * 3 + x) * tap_rows + row, col), tap);
                        },
                    );
                }
            }
            is_finite = totals.are_finite();
        },
    );
    is_finite
}

//! The micro-kernels and the packing that feeds them, written once over `Simd`.
//!
//! A micro-kernel keeps `STRIP` rows by one panel of the product in registers. It reads the left operand an
//! element at a time, in place if one of its strides is 1, and the right operand a row of a panel at a time.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Kernels` states")]

use super::simd::{Arrays, Real, SQUARE, Simd, prefetch, prefetch_far};
use crate::backend::cpu::{InstructionSet, Isa};

pub(in crate::backend::cpu) const STRIP: usize = 6;
/// At least the lanes of any vector.
const MOST_LANES: usize = 16;
const LINE_BYTES: usize = 64;
/// The depth of one trip of the micro-kernel's loop.
const UNROLLED: usize = 4;

#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Matrix<T> {
    pub start: *mut T,
    pub row_stride: isize,
    pub col_stride: isize,
}

// SAFETY: it is only an address. The tasks that share one write to disjoint parts of it.
unsafe impl<T> Sync for Matrix<T> {}

impl<T> Matrix<T> {
    pub fn row_major(start: *mut T, row_stride: usize) -> Self {
        Self { start, row_stride: row_stride as isize, col_stride: 1 }
    }

    #[inline(always)]
    pub fn at(&self, row: usize, col: usize) -> *mut T {
        self.start.wrapping_offset(row as isize * self.row_stride + col as isize * self.col_stride)
    }

    pub fn from(&self, row: usize, col: usize) -> Self {
        Self { start: self.at(row, col), ..*self }
    }

    pub fn transposed(&self) -> Self {
        Self { start: self.start, row_stride: self.col_stride, col_stride: self.row_stride }
    }
}

/// A matrix cut along one axis into strips or panels. `first` describes the first, and the next is `step` on.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Sliced<T> {
    pub first: Matrix<T>,
    pub step: isize,
}

impl<T> Sliced<T> {
    /// A left operand where it lies. One of its strides must be 1.
    pub fn strips_of(first: Matrix<T>) -> Self {
        Self { step: first.row_stride * STRIP as isize, first }
    }

    /// What `Kernels::pack_strips` wrote.
    pub fn packed_strips(start: *mut T, depth: usize) -> Self {
        Self {
            first: Matrix { start, row_stride: 1, col_stride: STRIP as isize },
            step: (STRIP * depth) as isize,
        }
    }

    /// The same from the `index`-th strip or panel on, and from `row` and `col` within each.
    pub fn from(&self, index: usize, row: usize, col: usize) -> Self {
        let start = self.first.at(row, col).wrapping_offset(index as isize * self.step);
        Self { first: Matrix { start, ..self.first }, step: self.step }
    }
}

/// `c = a b`, or `c += a b`. The rows of `c` are contiguous, and those of `b` reach to a whole vector.
pub(in crate::backend::cpu) struct Product<T> {
    pub a: Sliced<T>,
    pub b: Sliced<T>,
    pub c: Matrix<T>,
    pub rows: usize,
    pub depth: usize,
    pub cols: usize,
    /// Without it, `c` is never read.
    pub accumulate: bool,
    pub ahead: Ahead,
}

/// Memory that will be packed next. The micro-kernels fetch it a line at a time while they multiply, so that
/// the arithmetic hides the wait.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Ahead {
    start: *const u8,
    /// There are `runs` stretches of `lines` cache lines, `stride` bytes apart.
    stride: isize,
    runs: usize,
    lines: usize,
}

impl Ahead {
    pub const NOTHING: Self = Self { start: std::ptr::null(), stride: 0, runs: 0, lines: 0 };

    pub fn of<T>(matrix: Matrix<T>, rows: usize, cols: usize) -> Self {
        let (stride, runs, len) = match (matrix.row_stride, matrix.col_stride) {
            (stride, 1) => (stride, rows, cols),
            (1, stride) => (stride, cols, rows),
            _ => return Self::NOTHING,
        };
        let lines = (matrix.start.addr() % LINE_BYTES + len * size_of::<T>()).div_ceil(LINE_BYTES);
        Self { start: matrix.start.cast(), stride: stride * size_of::<T>() as isize, runs, lines }
    }

    /// The first address and the stride of about `count` lines that have not been fetched. `taken` counts the
    /// lines and the runs that have.
    #[inline(always)]
    fn take(&self, count: usize, taken: &mut (usize, usize)) -> Option<(*const u8, isize)> {
        let (line, run) = *taken;
        *taken = if line + 1 < self.lines { (line + 1, run) } else { (0, run + count) };
        (run < self.runs).then(|| {
            (
                self.start.wrapping_offset(run as isize * self.stride).wrapping_add(line * LINE_BYTES),
                self.stride,
            )
        })
    }
}

/// The kernels of one instruction set. Each requires that its matrices have the sizes that it is given, that
/// what it reads is initialized, and that nothing else touches what it writes.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Kernels<T> {
    pub lanes: usize,
    /// The columns of a panel.
    pub panel: usize,
    pub multiply: unsafe fn(&Product<T>),
    /// `(matrix, depth, cols, panels)`, padding with zeros.
    pub pack_panels: unsafe fn(Matrix<T>, usize, usize, *mut T),
    /// `(matrix, rows, depth, strips)`
    pub pack_strips: unsafe fn(Matrix<T>, usize, usize, *mut T),
    /// A `Product` as dot products, for contiguous rows of `a` and columns of `b`, neither of them sliced.
    pub dots: unsafe fn(&Product<T>),
    /// A `Product` as weighted sums of the contiguous rows of `b`. Neither operand is sliced.
    pub row_sums: unsafe fn(&Product<T>),
}

impl<T: Real> Kernels<T> {
    fn of<S: Simd<Real = T>>() -> Self {
        let (lanes, panel) = (S::LANES, S::LANES * S::VECTORS);
        Self {
            lanes,
            panel,
            multiply: multiply::<S>,
            pack_panels: pack_panels::<S>,
            pack_strips: pack_strips::<S>,
            dots: dots::<S>,
            row_sums: row_sums::<S>,
        }
    }

    /// A right operand where it lies. Its rows must be contiguous.
    pub fn panels_of(&self, first: Matrix<T>) -> Sliced<T> {
        Sliced { first, step: self.panel as isize }
    }

    /// What `pack_panels` wrote.
    pub fn packed_panels(&self, start: *mut T, depth: usize) -> Sliced<T> {
        Sliced { first: Matrix::row_major(start, self.panel), step: (self.panel * depth) as isize }
    }

    /// The elements that `pack_panels` needs room for.
    pub fn panels_len(&self, depth: usize, cols: usize) -> usize {
        depth * cols.next_multiple_of(self.panel)
    }
}

pub(in crate::backend::cpu) trait HasKernels: Real {
    fn kernels(isa: Isa) -> Kernels<Self>;
}

impl HasKernels for f32 {
    fn kernels(isa: Isa) -> Kernels<Self> {
        match isa.set() {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => Kernels::of::<super::simd::x86::Avx512>(),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => Kernels::of::<super::simd::x86::Avx2>(),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => Kernels::of::<super::simd::arm::Neon>(),
            _ => Kernels::of::<Arrays<f32, 4, false>>(),
        }
    }
}

impl HasKernels for f64 {
    fn kernels(isa: Isa) -> Kernels<Self> {
        match isa.set() {
            InstructionSet::Avx2 | InstructionSet::Avx512 => Kernels::of::<Arrays<f64, 4, true>>(),
            _ => Kernels::of::<Arrays<f64, 2, false>>(),
        }
    }
}

unsafe fn multiply<S: Simd>(product: &Product<S::Real>) {
    if product.a.first.col_stride == 1 { strips::<S, true>(product) } else { strips::<S, false>(product) }
}

/// `BY_ROWS` says that the rows of `a` are contiguous. Otherwise its columns are.
#[inline(always)]
unsafe fn strips<S: Simd, const BY_ROWS: bool>(product: &Product<S::Real>) {
    let fetched = &mut (0, 0);
    for (index, row) in (0..product.rows).step_by(STRIP).enumerate() {
        let (a, c) = (product.a.from(index, 0, 0).first, product.c.from(row, 0));
        match product.rows - row {
            1 => strip::<S, 1, BY_ROWS>(product, a, c, fetched),
            2 => strip::<S, 2, BY_ROWS>(product, a, c, fetched),
            3 => strip::<S, 3, BY_ROWS>(product, a, c, fetched),
            4 => strip::<S, 4, BY_ROWS>(product, a, c, fetched),
            5 => strip::<S, 5, BY_ROWS>(product, a, c, fetched),
            _ => strip::<S, STRIP, BY_ROWS>(product, a, c, fetched),
        }
    }
}

#[inline(never)]
unsafe fn strip<S: Simd, const ROWS: usize, const BY_ROWS: bool>(
    product: &Product<S::Real>,
    a: Matrix<S::Real>,
    c: Matrix<S::Real>,
    fetched: &mut (usize, usize),
) {
    S::enable(
        #[inline(always)]
        || {
            let &Product { depth, cols, accumulate, .. } = product;
            let (mut b, panel) = (product.b.first, S::LANES * S::VECTORS);
            for col in (0..cols).step_by(panel) {
                let (c, width) = (c.from(0, col), panel.min(cols - col));
                let ahead = product.ahead.take(depth / UNROLLED, fetched).unwrap_or((b.start.cast(), 0));
                let tile = Tile { a, b, c, depth, width, accumulate, ahead };
                match width.div_ceil(S::LANES) {
                    1 => multiply_tile::<S, ROWS, 1, BY_ROWS>(tile),
                    3 if S::VECTORS > 2 => multiply_tile::<S, ROWS, 3, BY_ROWS>(tile),
                    4 if S::VECTORS > 2 => multiply_tile::<S, ROWS, 4, BY_ROWS>(tile),
                    _ => multiply_tile::<S, ROWS, 2, BY_ROWS>(tile),
                }
                b.start = b.start.wrapping_offset(product.b.step);
            }
        },
    );
}

/// One strip times one panel.
struct Tile<T> {
    a: Matrix<T>,
    b: Matrix<T>,
    c: Matrix<T>,
    depth: usize,
    width: usize,
    accumulate: bool,
    /// The address and stride of lines to fetch, one for each trip of the loop.
    ahead: (*const u8, isize),
}

/// The micro-kernel.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]
unsafe fn multiply_tile<S: Simd, const ROWS: usize, const VECTORS: usize, const BY_ROWS: bool>(
    tile: Tile<S::Real>,
) {
    let Tile { a, mut b, c, depth, width, accumulate, mut ahead } = tile;
    let mut a = if BY_ROWS { Matrix { col_stride: 1, ..a } } else { Matrix { row_stride: 1, ..a } };
    let zero = S::splat(S::Real::default());
    let mut sums = [[zero; VECTORS]; ROWS];
    for row in 0..ROWS {
        for col in (0..VECTORS * S::LANES).step_by(LINE_BYTES / size_of::<S::Real>()) {
            prefetch(c.at(row, 0).wrapping_add(col));
        }
    }
    macro_rules! step {
        () => {
            let mut right = [zero; VECTORS];
            for v in 0..VECTORS {
                right[v] = S::load(b.start.add(v * S::LANES));
            }
            for row in 0..ROWS {
                let left = S::splat(*a.at(row, 0));
                for v in 0..VECTORS {
                    sums[row][v] = S::mul_add(left, right[v], sums[row][v]);
                }
            }
            (a, b) = (a.from(0, 1), b.from(1, 0));
        };
    }
    for _ in 0..depth / UNROLLED {
        prefetch_far(ahead.0);
        ahead.0 = ahead.0.wrapping_offset(ahead.1);
        for _ in 0..UNROLLED {
            step!();
        }
    }
    for _ in 0..depth % UNROLLED {
        step!();
    }
    if width < VECTORS * S::LANES {
        let copy = sums;
        return store_edge(copy.as_ptr().cast(), VECTORS * S::LANES, c, ROWS, width, accumulate);
    }
    for row in 0..ROWS {
        for v in 0..VECTORS {
            let to = c.at(row, 0).add(v * S::LANES);
            S::store(to, if accumulate { S::add(S::load(to), sums[row][v]) } else { sums[row][v] });
        }
    }
}

#[inline(never)]
unsafe fn store_edge<T: Real>(
    sums: *const T,
    stride: usize,
    c: Matrix<T>,
    rows: usize,
    width: usize,
    accumulate: bool,
) {
    for row in 0..rows {
        for col in 0..width {
            let (sum, to) = (*sums.add(row * stride + col), c.at(row, 0).add(col));
            to.write(if accumulate { *to + sum } else { sum });
        }
    }
}

unsafe fn pack_panels<S: Simd>(from: Matrix<S::Real>, depth: usize, cols: usize, to: *mut S::Real) {
    S::enable(
        #[inline(always)]
        move || {
            let panel = S::LANES * S::VECTORS;
            let place = |k: usize, col: usize| to.add(col / panel * panel * depth + k * panel + col % panel);
            let (mut done_depth, mut done_cols) = (0, 0);
            if from.col_stride == 1 {
                (done_depth, done_cols) = (depth, cols - cols % S::LANES);
                // A few rows at a time, so that both the reads and the writes run along cache lines.
                for first in (0..depth).step_by(SQUARE) {
                    for col in (0..done_cols).step_by(S::LANES) {
                        for k in first..depth.min(first + SQUARE) {
                            prefetch(from.at(k + SQUARE, col));
                            S::store(place(k, col), S::load(from.at(k, col)));
                        }
                    }
                }
            } else if from.row_stride == 1 && panel >= SQUARE {
                (done_depth, done_cols) = (depth - depth % SQUARE, cols - cols % SQUARE);
                for col in (0..done_cols).step_by(SQUARE) {
                    for k in (0..done_depth).step_by(SQUARE) {
                        for next in 0..SQUARE / 2 {
                            prefetch(from.at(k, col + SQUARE + next + k / SQUARE % 2 * SQUARE / 2));
                        }
                        S::transpose(from.at(k, col), from.col_stride, place(k, col), panel);
                    }
                }
            }
            let padded = cols.next_multiple_of(S::LANES);
            for k in if done_cols == padded { done_depth } else { 0 }..depth {
                for col in if k < done_depth { done_cols } else { 0 }..padded {
                    place(k, col).write(if col < cols { *from.at(k, col) } else { S::Real::default() });
                }
            }
        },
    );
}

unsafe fn pack_strips<S: Simd>(from: Matrix<S::Real>, rows: usize, depth: usize, to: *mut S::Real) {
    S::enable(
        #[inline(always)]
        move || {
            let place = |strip: usize, k: usize| to.add((strip * depth + k) * STRIP);
            let whole = if from.row_stride == 1 { rows / STRIP } else { 0 };
            for first in (0..depth).step_by(SQUARE) {
                let some = first..depth.min(first + SQUARE);
                for strip in 0..whole {
                    for k in some.clone() {
                        prefetch(from.at(strip * STRIP, k + SQUARE));
                        place(strip, k).copy_from_nonoverlapping(from.at(strip * STRIP, k), STRIP);
                    }
                }
                for row in whole * STRIP..rows {
                    some.clone().for_each(|k| place(row / STRIP, k).add(row % STRIP).write(*from.at(row, k)));
                }
            }
        },
    );
}

unsafe fn dots<S: Simd>(product: &Product<S::Real>) {
    /// Columns that share each load of `a`, and that stream from memory side by side.
    const TOGETHER: usize = 4;
    S::enable(
        #[inline(always)]
        || {
            let &Product { a, b, c, rows, depth, cols, .. } = product;
            let (whole, zero) = (depth - depth % S::LANES, S::Real::default());
            for first in (0..cols).step_by(TOGETHER) {
                let rights: [_; TOGETHER] = std::array::from_fn(|i| b.first.at(0, (first + i).min(cols - 1)));
                for row in 0..rows {
                    let (left, mut sums) = (a.first.at(row, 0), [S::splat(zero); TOGETHER]);
                    for k in (0..whole).step_by(S::LANES) {
                        let x = S::load(left.add(k));
                        for i in 0..TOGETHER {
                            prefetch(
                                rights[i]
                                    .wrapping_offset(TOGETHER as isize * b.first.col_stride)
                                    .wrapping_add(k),
                            );
                            sums[i] = S::mul_add(x, S::load(rights[i].add(k)), sums[i]);
                        }
                    }
                    for i in 0..TOGETHER.min(cols - first) {
                        let mut lanes = [zero; MOST_LANES];
                        S::store(lanes.as_mut_ptr(), sums[i]);
                        let sum = lanes[..S::LANES].iter().fold(zero, |sum, &lane| sum + lane);
                        c.at(row, first + i)
                            .write((whole..depth).fold(sum, |sum, k| sum + *left.add(k) * *rights[i].add(k)));
                    }
                }
            }
        },
    );
}

unsafe fn row_sums<S: Simd>(product: &Product<S::Real>) {
    /// Rows of `b` that stream from memory side by side, and share each load and store of `c`.
    const TOGETHER: usize = 8;
    S::enable(
        #[inline(always)]
        || {
            let &Product { a, b, c, rows, depth, cols, .. } = product;
            (0..rows).for_each(|row| c.at(row, 0).write_bytes(0, cols));
            let whole = depth - depth % TOGETHER;
            for k in (0..whole).step_by(TOGETHER) {
                for row in 0..rows {
                    add_rows::<S, TOGETHER>(a.first.from(row, k), b.first.from(k, 0), c.at(row, 0), cols);
                }
            }
            for k in whole..depth {
                for row in 0..rows {
                    add_rows::<S, 1>(a.first.from(row, k), b.first.from(k, 0), c.at(row, 0), cols);
                }
            }
        },
    );
}

/// Adds to `sums` the first `N` rows of `b`, weighted by the first row of `a`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]
unsafe fn add_rows<S: Simd, const N: usize>(
    a: Matrix<S::Real>,
    b: Matrix<S::Real>,
    sums: *mut S::Real,
    cols: usize,
) {
    let mut weights = [S::splat(S::Real::default()); N];
    for k in 0..N {
        weights[k] = S::splat(*a.at(0, k));
    }
    let whole = cols - cols % S::LANES;
    for col in (0..whole).step_by(S::LANES) {
        let mut sum = S::load(sums.add(col));
        for k in 0..N {
            sum = S::mul_add(weights[k], S::load(b.at(k, 0).add(col)), sum);
        }
        S::store(sums.add(col), sum);
    }
    for col in whole..cols {
        *sums.add(col) = (0..N).fold(*sums.add(col), |sum, k| sum + *a.at(0, k) * *b.at(k, 0).add(col));
    }
}

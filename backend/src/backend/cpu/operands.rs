//! Matrices in memory, as the kernels of products are given them.

/// The rows of the product that a micro-kernel keeps in registers.
pub(in crate::backend) const STRIP: usize = 6;
/// The depth of one trip of the micro-kernel's loop.
pub(in crate::backend) const UNROLLED: usize = 4;
pub(in crate::backend) const LINE_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub(in crate::backend) struct Matrix<T> {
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

    /// The same address and strides, for elements of another type.
    #[inline(always)]
    pub fn cast<U>(&self) -> Matrix<U> {
        Matrix { start: self.start.cast(), row_stride: self.row_stride, col_stride: self.col_stride }
    }

    pub fn transposed(&self) -> Self {
        Self { start: self.start, row_stride: self.col_stride, col_stride: self.row_stride }
    }
}

/// A matrix cut along one axis into strips or panels. `first` describes the first, and the next is `step` on.
#[derive(Clone, Copy)]
pub(in crate::backend) struct Sliced<T> {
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
pub(in crate::backend) struct Product<T> {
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

/// Memory that will be needed next. The micro-kernels prefetch it while they multiply, so that the arithmetic hides
/// the wait.
#[derive(Clone, Copy)]
pub(in crate::backend) enum Ahead {
    /// `runs` runs of `lines` cache lines, `stride` bytes apart. They are fetched at a fixed rate.
    Runs { start: *const u8, stride: isize, runs: usize, lines: usize },
    /// One piece, which is fetched evenly over the whole product, at `rate` bytes for each step of a tile's depth.
    Stream { start: *const u8, rate: usize },
}

/// A tile's prefetches: the first address, and its advance for each step and for each trip of the unrolled loop.
pub(in crate::backend) struct Prefetches {
    pub address: *const u8,
    pub by_step: isize,
    pub by_trip: isize,
}

impl Ahead {
    pub const NOTHING: Self = Self::Runs { start: std::ptr::null(), stride: 0, runs: 0, lines: 0 };

    pub fn of<T>(matrix: Matrix<T>, rows: usize, cols: usize) -> Self {
        let (stride, runs, len) = match (matrix.row_stride, matrix.col_stride) {
            (stride, 1) => (stride, rows, cols),
            (1, stride) => (stride, cols, rows),
            _ => return Self::NOTHING,
        };
        let lines = (matrix.start.addr() % LINE_BYTES + len * size_of::<T>()).div_ceil(LINE_BYTES);
        Self::Runs { start: matrix.start.cast(), stride: stride * size_of::<T>() as isize, runs, lines }
    }

    /// A packed panel, during a product of `rows` rows with another panel of its size.
    pub fn panel<T>(panel: Matrix<T>, rows: usize) -> Self {
        let row_bytes = panel.row_stride as usize * size_of::<T>();
        Self::Stream { start: panel.start.cast(), rate: row_bytes.div_ceil(rows.div_ceil(STRIP)) }
    }

    /// The cache lines of its runs, and how many those are.
    #[inline(always)]
    pub fn lines(self) -> (impl Iterator<Item = *const u8>, usize) {
        let (mut start, stride, mut runs, lines) = match self {
            Self::Runs { start, stride, runs, lines } => (start, stride, runs, lines),
            Self::Stream { start, .. } => (start, 0, 0, 0),
        };
        let count = runs * lines;
        let mut line = 0;
        let next = move || {
            let address = (runs > 0).then(|| start.wrapping_add(line * LINE_BYTES));
            line += 1;
            if line >= lines {
                (start, line, runs) = (start.wrapping_offset(stride), 0, runs.saturating_sub(1));
            }
            address
        };
        (std::iter::from_fn(next), count)
    }

    /// The share of a tile of this depth. `taken` counts how far along a run, and how many runs, earlier tiles have got.
    #[inline(always)]
    pub(in crate::backend) fn take(&self, depth: usize, taken: &mut (usize, usize)) -> Option<Prefetches> {
        let (along, run) = *taken;
        match *self {
            Self::Runs { start, stride, runs, lines } => {
                *taken = if along + 1 < lines { (along + 1, run) } else { (0, run + depth / UNROLLED) };
                let address = start.wrapping_offset(run as isize * stride).wrapping_add(along * LINE_BYTES);
                (run < runs).then_some(Prefetches { address, by_step: 0, by_trip: stride })
            }
            Self::Stream { start, rate } => {
                taken.0 += depth * rate;
                let by_step = rate as isize;
                let by_trip = by_step * UNROLLED as isize;
                Some(Prefetches { address: start.wrapping_add(along), by_step, by_trip })
            }
        }
    }
}

/// In a dot product, the columns that share each load of `a`, and that stream from memory side by side.
pub(in crate::backend) const TOGETHER: usize = 4;
/// How far ahead of each stream its memory is asked for.
pub(in crate::backend) const AHEAD_BYTES: usize = 1024;

/// The columns that are taken together, with the last repeated to fill up. Each comes from its own quarter: four
/// streams that lie far apart keep half as many loads again in flight as four neighbours do.
#[inline(always)]
pub(in crate::backend) fn groups(cols: usize) -> impl Iterator<Item = [usize; TOGETHER]> {
    let quarter = cols.div_ceil(TOGETHER);
    (0..quarter).map(move |first| [0, 1, 2, 3].map(|stream| (first + stream * quarter).min(cols - 1)))
}

//! Matrices in memory, as the kernels of products are given them.

/// The rows of the product that a micro-kernel keeps in registers.
pub(in crate::backend) const STRIP: usize = 6;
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

/// Memory that will be packed next. The micro-kernels fetch it a line at a time while they multiply, so that
/// the arithmetic hides the wait.
#[derive(Clone, Copy)]
pub(in crate::backend) struct Ahead {
    start: *const u8,
    /// There are `runs` runs of `lines` cache lines, `stride` bytes apart.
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
    pub(in crate::backend) fn take(
        &self,
        count: usize,
        taken: &mut (usize, usize),
    ) -> Option<(*const u8, isize)> {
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

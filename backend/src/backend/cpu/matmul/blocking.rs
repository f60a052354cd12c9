//! Decides how a product is cut into tasks and cache blocks, and what is packed by whom.
//!
//! A strip of the left operand stays in the first-level cache while it meets a block of the right operand,
//! which stays in the second. No result depends on the number of threads.

use super::kernels::Kernels;
use crate::backend::cpu::caches::{BlockSizes, CACHES};
use crate::backend::cpu::chunk::{TASKS, even_size, tasks_for};
use crate::backend::cpu::operands::STRIP;
use crate::backend::cpu::simd::SQUARE;

/// Up to this many rows, the product is bound by reading the right operand, so packing it cannot pay.
pub(super) const FEW_ROWS: usize = 4;
/// The shortest run of a row of that operand that is worth streaming by itself.
const SHORTEST_STREAM: usize = 128;
/// The elements of the right operand that a task of dot products should have, and must have.
const LONG_STREAM: usize = 1 << 18;
const SHORT_STREAM: usize = 1 << 14;
/// As few as will do, where more of them cost speed.
const MIN_TASKS: usize = 6;
const MAX_ROWS: usize = 192;
/// With more rows, packing is too small a share to repay keeping a layer's weights packed.
pub(super) const KEPT_ROWS: usize = 256;
/// Integer products unpack the weights again for each block of rows, and take this many columns at once.
const MAX_INTEGER_ROWS: usize = 256;
pub(super) const INTEGER_COLS: usize = 32;
/// The fewest columns that make up for reading the left operand again.
const MIN_COLS: usize = 32;
/// The least depth that makes up for writing a task's sums out and adding them.
const SHORTEST_PART: usize = 512;
/// The most that is packed for all threads at once.
const SHARED_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    InPlace,
    /// Each task packs what it needs.
    Own,
    /// Packed once into the workspace, before the tasks that share it.
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// The micro-kernels.
    Tiles,
    /// For a matrix and a few vectors, in one pass and with nothing packed.
    Dots,
    RowSums,
}

/// The sizes of one product, and the strides of its operands as `(row, column)`.
#[derive(Clone, Copy)]
pub(super) struct Problem {
    /// Whether the right operand must be widened, and so can be read in place only by dot products.
    pub is_narrow: bool,
    /// Whether its dot products are in integers, and beat the micro-kernels for any number of rows.
    pub is_integer: bool,
    /// Whether it is a layer's weights.
    pub is_weights: bool,
    pub batches: usize,
    pub rows: usize,
    pub depth: usize,
    pub cols: usize,
    pub a: (isize, isize),
    pub b: (isize, isize),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Blocking {
    /// The size of a task. See also `cols_for`.
    pub rows: usize,
    pub cols: usize,
    /// For a product that only streams its right operand.
    stream: Option<Stream>,
    /// The depth of a task. Where a product has few elements for its depth, several tasks each sum a part of it.
    pub part: usize,
    /// The depth of one pass over a task.
    pub depth: usize,
    /// The columns of the right operand that are packed at once, if it is shared.
    pub slab: usize,
    pub a: Source,
    pub b: Source,
    pub route: Route,
}

/// The right operand of a matrix-vector product. Prefetching takes time to ramp up, so its tasks are as few and long as
/// keep the threads busy. No cut changes a dot product, so here alone the threads may count, and only as it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stream {
    batches: usize,
    depth: usize,
    cols: usize,
    /// A task's columns are a multiple of it.
    unit: usize,
}

impl Stream {
    fn cols_of(self, tasks: usize) -> usize {
        self.cols.div_ceil(tasks).next_multiple_of(self.unit)
    }

    fn max_tasks(self) -> usize {
        (self.depth.saturating_mul(self.cols) / SHORT_STREAM).max(1)
    }

    fn tasks(self, threads: usize) -> usize {
        let elements = self.depth.saturating_mul(self.cols).saturating_mul(self.batches);
        let rounds = (elements / LONG_STREAM / threads).clamp(1, TASKS / 2);
        (threads * rounds).div_ceil(self.batches).min(self.max_tasks())
    }
}

impl Blocking {
    /// The columns of a task when it runs: `cols`, or more for a stream that has few threads.
    pub fn cols_for(&self, threads: impl FnOnce() -> usize) -> usize {
        self.stream.map_or(self.cols, |stream| stream.cols_of(stream.tasks(threads())))
    }

    pub fn new<T>(problem: Problem, kernels: &Kernels<T>) -> Self {
        let Problem { is_narrow, is_integer, rows, depth, cols, a, b, .. } = problem;
        let has_dots = a.1 == 1 && b.0 == 1 && depth >= kernels.lanes;
        if has_dots && rows <= FEW_ROWS {
            Self::dots_of_few_rows(problem)
        } else if has_dots && is_integer {
            Self::integer_dots(problem)
        } else if has_dots && cols <= FEW_ROWS {
            Self::dots_of_few_cols(problem)
        } else if b.1 == 1 && rows <= FEW_ROWS && cols >= SHORTEST_STREAM && !is_narrow {
            Self::row_sums(problem, kernels)
        } else {
            Self::tiles(problem, kernels)
        }
    }

    /// In one pass, with nothing packed.
    fn in_place(problem: Problem, rows: usize, cols: usize, route: Route) -> Self {
        let source = Source::InPlace;
        Self {
            rows,
            cols,
            stream: None,
            part: problem.depth,
            depth: problem.depth,
            slab: problem.cols,
            a: source,
            b: source,
            route,
        }
    }

    fn dots_of_few_rows(problem: Problem) -> Self {
        let unit = if problem.is_integer { INTEGER_COLS } else { 1 };
        let stream = Stream { batches: problem.batches, depth: problem.depth, cols: problem.cols, unit };
        let cols = stream.cols_of(stream.max_tasks());
        Self { stream: Some(stream), ..Self::in_place(problem, problem.rows, cols, Route::Dots) }
    }

    fn integer_dots(problem: Problem) -> Self {
        let rows = even_size(problem.rows, MAX_INTEGER_ROWS, FEW_ROWS).min(problem.rows);
        let across = problem.tasks().div_ceil(problem.rows.div_ceil(rows));
        Self::in_place(
            problem,
            rows,
            problem.cols.div_ceil(across).next_multiple_of(INTEGER_COLS),
            Route::Dots,
        )
    }

    fn dots_of_few_cols(problem: Problem) -> Self {
        let rows = problem.rows.div_ceil(problem.tasks()).min(MAX_ROWS);
        Self::in_place(problem, rows, problem.cols, Route::Dots)
    }

    fn row_sums<T>(problem: Problem, kernels: &Kernels<T>) -> Self {
        let in_cache = CACHES.first / 2 / size_of::<T>() / problem.rows;
        let max_cols = problem.cols.div_ceil(problem.tasks()).clamp(SHORTEST_STREAM, in_cache);
        Self::in_place(
            problem,
            problem.rows,
            even_size(problem.cols, max_cols, kernels.panel),
            Route::RowSums,
        )
    }

    fn tiles<T>(problem: Problem, kernels: &Kernels<T>) -> Self {
        let size = size_of::<T>();
        let sizes = BlockSizes::of::<T>();
        // Weights that need no packing gain from fewer passes, if their columns make tasks enough. It is so whether or not
        // they are kept, for the same bits.
        let may_be_kept = problem.is_weights
            && !problem.is_narrow
            && problem.rows <= KEPT_ROWS
            && problem.cols >= TASKS / 2 * MIN_COLS;
        let deepest = if may_be_kept { 2 * sizes.depth } else { sizes.depth };
        let depth = even_size(problem.depth, deepest, SQUARE).min(problem.depth);
        let part = if may_be_kept { problem.depth } else { problem.part(depth, sizes.cols_at(depth)) };
        let tasks = problem.tasks().div_ceil(problem.depth.div_ceil(part));
        let [rows, cols] =
            task_size(Problem { depth: part, ..problem }, tasks, sizes.cols_at(depth), kernels);

        let can_share = |elements: usize| problem.batches < TASKS / 2 && elements * size <= SHARED_BYTES;
        let is_small = |rows: usize, stride: isize| rows * stride.unsigned_abs() * size <= CACHES.first;
        let a = match problem.a {
            (1, stride) if is_small(depth, stride) => Source::InPlace,
            (_, 1) => Source::InPlace,
            _ if problem.cols > cols && can_share(problem.rows * problem.depth) => Source::Shared,
            _ => Source::Own,
        };
        let is_read_once = problem.rows <= STRIP;
        let b = match problem.b {
            (stride, 1) if (is_small(problem.depth, stride) || is_read_once) && !problem.is_narrow => {
                Source::InPlace
            }
            _ if problem.rows > rows && can_share(problem.depth * cols) => Source::Shared,
            _ => Source::Own,
        };
        let slab = match b {
            Source::Shared => even_size(problem.cols, SHARED_BYTES / size / problem.depth, cols),
            Source::InPlace | Source::Own => problem.cols,
        };
        Self { rows, cols, stream: None, part, depth, slab, a, b, route: Route::Tiles }
    }
}

impl Problem {
    /// As many as one product is worth.
    fn tasks(self) -> usize {
        let work = self.rows.max(STRIP).saturating_mul(self.depth).saturating_mul(self.cols);
        tasks_for(work.saturating_mul(self.batches)).div_ceil(self.batches)
    }

    /// The depth of a task, in whole passes. It is cut only as far as tasks would otherwise be less than half their best size.
    fn part(self, pass: usize, max_cols: usize) -> usize {
        let tiles = self.rows.div_ceil(MAX_ROWS) * self.cols.div_ceil(max_cols);
        let parts = (self.tasks() / (2 * tiles)).min(self.depth / SHORTEST_PART);
        if parts < 2 || self.batches > 1 || self.is_narrow {
            self.depth
        } else {
            self.depth.div_ceil(parts).next_multiple_of(pass)
        }
    }
}

/// The rows and the columns of a task. Cutting one side makes several tasks read the whole of the other operand, so
/// it cuts the longer.
fn task_size<T>(problem: Problem, tasks: usize, max_cols: usize, kernels: &Kernels<T>) -> [usize; 2] {
    let Problem { rows: m, depth: k, cols: n, .. } = problem;
    let panel = kernels.panel;
    let tallest = even_size(m, MAX_ROWS, STRIP);
    let widest = even_size(n, max_cols, panel);
    let narrowest = MIN_COLS.min(2 * panel).max(panel);
    let share_of_rows = m.div_ceil(tasks.div_ceil(n.div_ceil(widest))).next_multiple_of(STRIP);
    let cols_beside = |rows: usize| {
        let share = n.div_ceil(tasks.div_ceil(m.div_ceil(rows))).next_multiple_of(panel);
        even_size(n, share.max(narrowest).min(widest), panel)
    };
    let is_uncached = k * widest.min(n) * size_of::<T>() > CACHES.second;
    if m >= n && n > narrowest && share_of_rows < MAX_ROWS / 4 && is_uncached {
        // So few rows cannot hide the wait for columns that have left the cache, so cut both.
        let down = MIN_TASKS.min(tasks).div_ceil(n.div_ceil(narrowest));
        let rows = even_size(m, m.div_ceil(down).next_multiple_of(STRIP).min(MAX_ROWS / 2), STRIP);
        return [rows, cols_beside(rows)];
    }
    if m >= n {
        return [even_size(m, share_of_rows.min(tallest), STRIP), widest];
    }
    // A wide right operand is then packed by its one task, while the arithmetic hides the wait for it.
    let rows = if m <= MAX_ROWS * 3 / 2 { m.next_multiple_of(STRIP) } else { tallest };
    let cols = cols_beside(rows);
    // An odd number of wide panels leaves a thread idle. Only what is shared must come in whole ones.
    let longer_half = |cols: usize| n.div_ceil(cols).div_ceil(2) * cols;
    let narrower = panel - kernels.lanes;
    let may_narrow =
        cols == panel && tasks > 1 && problem.batches % 2 == 1 && m <= rows && narrower >= MIN_COLS;
    [rows, if may_narrow && longer_half(narrower) < longer_half(panel) { narrower } else { cols }]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::matmul::HasKernels;
    use crate::backend::cpu::{InstructionSet, Isa};

    #[test]
    fn a_matrix_vector_product_is_cut_by_the_threads_that_run_it_and_not_by_those_that_plan_it() {
        let problem = Problem {
            is_narrow: false,
            is_integer: false,
            is_weights: false,
            batches: 1,
            rows: 1,
            depth: 512,
            cols: 512,
            a: (512, 1),
            b: (1, 512),
        };
        let [alone, in_company] = [1, 8].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| Blocking::new(problem, &f32::kernels(Isa::new(None).unwrap())))
        });
        assert_eq!(alone, in_company);
        assert_eq!([1, 2, 8].map(|threads| alone.cols_for(|| threads)), [512, 256, 64]);
    }

    #[test]
    fn work_is_cut_into_enough_tasks_and_no_more() {
        let cases = [
            ([8, 8, 64], 1..=1),
            ([32, 16, 64], 1..=1),
            ([128, 768, 192], 4..=TASKS),
            ([64, 8192, 10], 4..=TASKS),
            ([96, 8192, 64], 4..=TASKS),
            ([96, 8192, 96], 4..=TASKS),
            ([32, 50176, 27], 4..=TASKS),
            ([192, 8192, 192], TASKS..=64),
            ([768, 8192, 768], 64..=256),
            ([8192, 768, 3072], 128..=1024),
        ];
        for isa in InstructionSet::ALL.iter().filter_map(|&set| Isa::new(Some(set)).ok()) {
            for ([rows, depth, cols], expected) in cases.clone() {
                let a = (depth as isize, 1);
                let b = (cols as isize, 1);
                let problem = Problem {
                    is_narrow: false,
                    is_integer: false,
                    is_weights: false,
                    batches: 1,
                    rows,
                    depth,
                    cols,
                    a,
                    b,
                };
                let cut = Blocking::new(problem, &f32::kernels(isa));
                let tasks = rows.div_ceil(cut.rows) * cols.div_ceil(cut.cols) * depth.div_ceil(cut.part);
                assert!(expected.contains(&tasks), "{rows}x{depth}x{cols} has {tasks} tasks on {isa:?}");
            }
        }
    }
}

//! Decides how a product is cut into tasks and cache blocks, and what is packed by whom.
//!
//! A strip of the left operand stays in the first-level cache while it meets a block of the right operand,
//! which stays in the second. No result depends on the number of threads.

use super::kernels::Kernels;
use super::operands::STRIP;
use crate::backend::cpu::caches::CACHES;
use crate::backend::cpu::chunk::even_size;
use crate::backend::cpu::simd::SQUARE;

/// Up to this many rows, the product is bound by reading the right operand, so packing it cannot pay.
const FEW_ROWS: usize = 4;
/// The shortest run of a row of that operand that is worth streaming by itself.
const SHORTEST_STREAM: usize = 128;
/// The multiply-adds that are worth a task of their own.
const TASK_WORK: usize = 1 << 17;
/// The elements of the right operand that a task of dot products should have, and must have.
const LONG_STREAM: usize = 1 << 18;
const SHORT_STREAM: usize = 1 << 14;
/// Enough tasks to even out the threads' shares.
const TASKS: usize = 16;
/// As few as will do, where more of them cost speed.
const FEWEST_TASKS: usize = 6;
const MOST_ROWS: usize = 192;
/// The fewest columns that make up for reading the left operand again.
const FEWEST_COLS: usize = 32;
/// The most of the right operand that a pass meets. More gains nothing, and crowds the product out of a large cache.
const BLOCK_BYTES: usize = 448 << 10;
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
}

impl Stream {
    fn most_tasks(self) -> usize {
        (self.depth.saturating_mul(self.cols) / SHORT_STREAM).max(1)
    }

    fn tasks(self, threads: usize) -> usize {
        let elements = self.depth.saturating_mul(self.cols).saturating_mul(self.batches);
        let rounds = (elements / LONG_STREAM / threads).clamp(1, TASKS / 2);
        (threads * rounds).div_ceil(self.batches).min(self.most_tasks())
    }
}

impl Blocking {
    /// The columns of a task when it runs: `cols`, or more for a stream that has few threads.
    pub fn cols_for(&self, threads: impl FnOnce() -> usize) -> usize {
        self.stream.map_or(self.cols, |stream| stream.cols.div_ceil(stream.tasks(threads())))
    }

    pub fn new<T>(problem: Problem, kernels: &Kernels<T>) -> Self {
        let Problem { is_narrow, batches, rows: m, depth: k, cols: n, a, b } = problem;
        let size = size_of::<T>();
        let panel = kernels.panel;
        let work = m.max(STRIP).saturating_mul(k).saturating_mul(n);
        let tasks = (work / TASK_WORK).clamp(1, TASKS.div_ceil(batches));
        let streamed = |rows, cols, route| Self {
            rows,
            cols,
            stream: None,
            depth: k,
            slab: n,
            a: Source::InPlace,
            b: Source::InPlace,
            route,
        };
        let has_dots = a.1 == 1 && b.0 == 1 && k >= kernels.lanes;
        if has_dots && m <= FEW_ROWS {
            let stream = Stream { batches, depth: k, cols: n };
            return Self {
                stream: Some(stream),
                ..streamed(m, n.div_ceil(stream.most_tasks()), Route::Dots)
            };
        } else if has_dots && n <= FEW_ROWS {
            return streamed(m.div_ceil(tasks).min(MOST_ROWS), n, Route::Dots);
        } else if b.1 == 1 && m <= FEW_ROWS && n >= SHORTEST_STREAM && !is_narrow {
            let most = n.div_ceil(tasks).clamp(SHORTEST_STREAM, CACHES.first / 2 / size / m);
            return streamed(m, even_size(n, most, panel), Route::RowSums);
        }

        let depth = even_size(k, CACHES.first / size / 32, SQUARE).min(k);
        let most_cols = ((CACHES.second / 2).min(BLOCK_BYTES) / size / depth).min(1024);
        let mut rows = even_size(m, MOST_ROWS, STRIP);
        let mut cols = even_size(n, most_cols, panel);
        // Cutting one side makes several tasks read the whole of the other operand, so cut the longer.
        let share_of_rows = m.div_ceil(tasks.div_ceil(n.div_ceil(cols))).next_multiple_of(STRIP);
        let narrowest = FEWEST_COLS.min(2 * panel).max(panel);
        let with_rows = |rows: usize| {
            let share = n.div_ceil(tasks.div_ceil(m.div_ceil(rows))).next_multiple_of(panel);
            even_size(n, share.max(narrowest).min(cols), panel)
        };
        let is_uncached = k * cols.min(n) * size > CACHES.second;
        if m >= n && n > narrowest && share_of_rows < MOST_ROWS / 4 && is_uncached {
            // So few rows cannot hide the wait for columns that have left the cache, so cut both.
            let down = FEWEST_TASKS.div_ceil(n.div_ceil(narrowest));
            rows = even_size(m, m.div_ceil(down).next_multiple_of(STRIP).min(MOST_ROWS / 2), STRIP);
            cols = with_rows(rows);
        } else if m >= n {
            rows = even_size(m, share_of_rows.min(rows), STRIP);
        } else {
            // A wide right operand is then packed by its one task, while the arithmetic hides the wait for it.
            if m <= MOST_ROWS * 3 / 2 {
                rows = m.next_multiple_of(STRIP);
            }
            cols = with_rows(rows);
            // An odd number of wide panels leaves a thread idle. Only what is shared must come in whole ones.
            let longer_half = |cols: usize| n.div_ceil(cols).div_ceil(2) * cols;
            let narrower = panel - kernels.lanes;
            if cols == panel
                && tasks > 1
                && batches % 2 == 1
                && m <= rows
                && narrower >= FEWEST_COLS
                && longer_half(narrower) < longer_half(panel)
            {
                cols = narrower;
            }
        }

        let can_share = |elements: usize| batches < TASKS / 2 && elements * size <= SHARED_BYTES;
        let is_small = |rows: usize, stride: isize| rows * stride.unsigned_abs() * size <= CACHES.first;
        let a = match a {
            (1, stride) if is_small(depth, stride) => Source::InPlace,
            (_, stride) if stride != 1 && n > cols && can_share(m * k) => Source::Shared,
            (_, 1) => Source::InPlace,
            _ => Source::Own,
        };
        let b = match b {
            (stride, 1) if (is_small(k, stride) || m <= STRIP) && !is_narrow => Source::InPlace,
            _ if m > rows && can_share(k * cols) => Source::Shared,
            _ => Source::Own,
        };
        let slab = if b == Source::Shared { even_size(n, SHARED_BYTES / size / k, cols) } else { n };
        Self { rows, cols, stream: None, depth, slab, a, b, route: Route::Tiles }
    }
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
            ([192, 8192, 192], 4..=TASKS),
        ];
        for isa in InstructionSet::ALL.iter().filter_map(|&set| Isa::new(Some(set)).ok()) {
            for ([rows, depth, cols], expected) in cases.clone() {
                let a = (depth as isize, 1);
                let b = (cols as isize, 1);
                let problem = Problem { is_narrow: false, batches: 1, rows, depth, cols, a, b };
                let cut = Blocking::new(problem, &f32::kernels(isa));
                let tasks = rows.div_ceil(cut.rows) * cols.div_ceil(cut.cols);
                assert!(expected.contains(&tasks), "{rows}x{depth}x{cols} has {tasks} tasks on {isa:?}");
            }
        }
    }
}

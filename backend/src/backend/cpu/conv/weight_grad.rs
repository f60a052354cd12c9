//! The gradient of a convolution's weights.
//!
//! It is a sum over all pixels of the batch. Where the weights are too few to share out, the pixels are cut into parts
//! too. Each part has its own sums in the workspace, and those are added in order.

use super::packing::Packing;
use super::route::{Problem, Route};
use super::{Operands, OutputTile, depthwise, implicit, winograd};
use crate::backend::cpu::chunk::nth_chunk;
use crate::backend::cpu::scratch::Need;
use crate::backend::cpu::window_walk::{Pixels, WindowWalk};
use crate::backend::cpu::{Frame, Options};
use crate::ir::Convolution;
use crate::ir::plan::{Access, Call};

/// The fewest terms that make up for a part's own sums, and the most that keep a running sum accurate.
const FEWEST_TERMS: usize = 96;
const MOST_TERMS: usize = 1 << 16;

enum Method {
    Implicit(implicit::WeightGrad),
    Winograd(winograd::WeightGrad),
    Depthwise,
}

pub(in crate::backend::cpu) struct WeightGrad {
    problem: Problem,
    route: Route,
    method: Method,
    input: Pixels,
    gradient: Pixels,
    result: Access,
    packing: Packing,
    /// Each as the whole and a task's share: the terms of a sum, which are pixels or tiles, and the sums' rows.
    terms: [usize; 2],
    rows: [usize; 2],
    task_cols: usize,
}

impl WeightGrad {
    pub fn new(call: &Call, geometry: &Convolution, options: Options) -> Self {
        let [input, gradient] = [&call.inputs[0], &call.inputs[1]].map(Pixels::new);
        let walk = WindowWalk::forward(call.inputs[0].layout.shape[0], &geometry.slidings);
        let problem = Problem::new(vec![walk], [&input, &gradient], geometry, options.isa);
        let route = problem.route(options.winograd);
        let method = match route {
            Route::Pointwise | Route::Implicit => Method::Implicit(implicit::WeightGrad::new(&problem)),
            Route::Winograd => Method::Winograd(winograd::WeightGrad::new(&problem)),
            Route::Depthwise => Method::Depthwise,
        };
        let (terms, rows, task_cols) = match &method {
            Method::Implicit(it) => (problem.pixels, [problem.taps * problem.channels, it.rows], it.cols),
            Method::Winograd(it) => (it.tiling.count(), [problem.channels, it.channels], it.cols),
            Method::Depthwise => (problem.pixels, [1, 1], problem.cols),
        };
        let blocks = problem.groups * rows[0].div_ceil(rows[1]) * problem.cols.div_ceil(task_cols);
        let tasks = problem.tasks(if route == Route::Depthwise { depthwise::COST } else { 1 });
        // A power of two, which the threads share evenly.
        let parts = (tasks / blocks).min(terms / FEWEST_TERMS).max(1);
        let task_terms = terms.div_ceil(1 << parts.ilog2()).min(MOST_TERMS);
        let packing = Packing::plain(&problem, route);
        let result = call.outputs[0].clone();
        Self {
            problem,
            route,
            method,
            input,
            gradient,
            result,
            packing,
            terms: [terms, task_terms],
            rows,
            task_cols,
        }
    }

    pub fn route(&self) -> Route {
        self.route
    }

    /// The tasks along the parts, the groups, the rows and the columns.
    fn grid(&self) -> [usize; 4] {
        let [parts, down] = [self.terms, self.rows].map(|[whole, share]| whole.div_ceil(share));
        [parts, self.problem.groups, down, self.problem.cols.div_ceil(self.task_cols)]
    }

    pub fn workspace_bytes(&self) -> usize {
        self.grid()[0] * self.packing.len() * size_of::<f32>()
    }

    fn sums_scratch(&self) -> Need {
        let bytes_per_task = match &self.method {
            Method::Implicit(method) => method.scratch_bytes(&self.problem),
            Method::Winograd(method) => method.scratch_bytes(&self.problem),
            Method::Depthwise => depthwise::scratch_bytes(&self.problem),
        };
        Need { bytes_per_task, tasks: self.grid().iter().product() }
    }

    pub fn scratch(&self) -> Need {
        self.sums_scratch().or(self.packing.scratch())
    }

    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, frame: &Frame) {
        let [parts, groups, down, across] = self.grid();
        frame.scratch.for_each(self.sums_scratch(), |task, scratch| {
            let part = task / across / down / groups;
            let operands = Operands {
                source: self.input.matrix(frame),
                target: self.gradient.matrix(frame),
                packing: &self.packing,
                packed: frame.workspace.cast::<f32>().add(part * self.packing.len()),
            };
            let place = OutputTile {
                block: part,
                pixels: nth_chunk(part, self.terms[1], self.terms[0]),
                group: task / across / down % groups,
                cols: nth_chunk(task % across, self.task_cols, self.problem.cols),
            };
            let rows = nth_chunk(task / across % down, self.rows[1], self.rows[0]);
            match &self.method {
                Method::Implicit(method) => method.run(&self.problem, &operands, &place, rows, scratch),
                Method::Winograd(method) => method.run(&self.problem, &operands, &place, rows, scratch),
                Method::Depthwise => depthwise::weight_grad(&self.problem, &operands, &place, scratch),
            }
        });
        self.packing.unpack_sum(frame, frame.workspace.cast(), parts, frame.origin(&self.result));
    }
}

//! Convolution and its gradients, on images with their channels last. No route writes the windows out.
//!
//! The forward pass and the input's gradient are one kernel, on different walks. Both take the weights in panels,
//! which are kept while the weights do not change. Every cut depends on the shape alone, never on the threads.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Frame` states")]

mod depthwise;
mod epilogue;
mod implicit;
mod packing;
mod repair;
mod route;
mod transforms;
mod weight_grad;
mod winograd;

use std::ops::Range;
use std::sync::Arc;

use epilogue::Epilogue;
use packing::Packing;
use route::{Problem, Route};
pub(super) use weight_grad::WeightGrad;

use super::chunk::nth_chunk;
use super::operands::Matrix;
use super::scratch::{Need, Parts, Scratch};
use super::window_walk::{Pixels, WindowWalk};
use super::{Frame, Options, team};
use crate::backend::{Storage, derived};
use crate::ir::plan::{Access, Call, Loop, Plan};
use crate::ir::{ConvPass, Convolution};

/// No more weights are kept packed once all that is derived would take more.
const MOST_KEPT_BYTES: usize = 128 << 20;

/// The part of the result that a task completes.
struct OutputTile {
    /// The number of its block of pixels.
    block: usize,
    pixels: Range<usize>,
    group: usize,
    /// Within the group.
    cols: Range<usize>,
}

/// How the result is cut: into blocks of pixels, and each group's channels into `cols` at a time.
#[derive(Clone, Copy)]
struct Cut {
    blocks: usize,
    most_pixels: usize,
    cols: usize,
}

/// What a task works on.
struct Operands<'a> {
    source: Matrix<f32>,
    target: Matrix<f32>,
    packing: &'a Packing,
    packed: *mut f32,
}

// SAFETY: tasks only read the source and the weights, and each writes its own part of the target.
unsafe impl Sync for Operands<'_> {}

enum Method {
    Implicit(implicit::Forward),
    Winograd(winograd::Forward),
    Depthwise,
}

impl Method {
    fn new(route: Route, problem: &Problem) -> (Self, Cut) {
        match route {
            Route::Pointwise | Route::Implicit => {
                let (method, cut) = implicit::Forward::new(problem);
                (Self::Implicit(method), cut)
            }
            Route::Winograd => {
                let (method, cut) = winograd::Forward::new(problem);
                (Self::Winograd(method), cut)
            }
            Route::Depthwise => (Self::Depthwise, depthwise::cut(problem)),
        }
    }
}

/// A convolution's forward pass or its input's gradient, ready to run.
pub(super) struct Kernel {
    problem: Problem,
    route: Route,
    method: Method,
    cut: Cut,
    source: Pixels,
    target: Pixels,
    weights: Access,
    packing: Packing,
    /// The slot of the weights, if they are an input that the plan leaves as it is, and what their packing is kept under.
    kept_as: Option<(usize, Arc<[usize]>)>,
    epilogue: Option<Epilogue>,
    workspace_bytes: usize,
}

impl Kernel {
    pub fn new(
        call: &Call,
        pass: ConvPass,
        geometry: &Convolution,
        epilogue: Option<&Loop>,
        plan: &Plan,
        options: Options,
    ) -> Self {
        let [source, target] = [&call.inputs[0], &call.outputs[0]].map(Pixels::new);
        let weights = call.inputs[1].clone();
        let batch = call.inputs[0].layout.shape[0];
        let is_gradient = pass == ConvPass::InputGrad;
        let slidings = &geometry.slidings;
        let walks = if is_gradient {
            WindowWalk::backward(batch, slidings)
        } else {
            vec![WindowWalk::forward(batch, slidings)]
        };
        let problem = Problem::new(walks, [&source, &target], geometry, options.isa);
        let route = problem.route(options.winograd);
        let (method, cut) = Method::new(route, &problem);
        let packing = Packing::of_weights(&problem, route, is_gradient);
        let kept_as = plan.unchanged_input(&plan.buffers[weights.buffer]).map(|slot| (slot, packing.key()));
        // The packed weights come first.
        let mut workspace = Parts::default();
        workspace.add(packing.len() * size_of::<f32>());
        let epilogue = epilogue
            .map(|pass| Epilogue::new(pass, target.channels(), cut, &plan.buffers, options, &mut workspace));
        let workspace_bytes = workspace.bytes;
        Self {
            problem,
            route,
            method,
            cut,
            source,
            target,
            weights,
            packing,
            kept_as,
            epilogue,
            workspace_bytes,
        }
    }

    pub fn route(&self) -> Route {
        self.route
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn tasks(&self) -> usize {
        self.cut.blocks * self.problem.groups * self.problem.cols.div_ceil(self.cut.cols)
    }

    /// Enough for the packing too.
    pub fn scratch(&self) -> Need {
        let for_route = match &self.method {
            Method::Implicit(method) => method.scratch_bytes(),
            Method::Winograd(method) => method.scratch_bytes(&self.problem),
            Method::Depthwise => depthwise::scratch_bytes(&self.problem),
        };
        let for_epilogue = self.epilogue.as_ref().map_or(0, Epilogue::scratch_bytes);
        Need { bytes_per_task: for_route.max(for_epilogue), tasks: self.tasks() }.or(self.packing.scratch())
    }

    fn weights(&self, frame: &Frame) -> *mut f32 {
        frame.origin::<f32>(&self.weights).wrapping_offset(self.weights.layout.offset)
    }

    pub unsafe fn run(&self, frame: &Frame) {
        let weights = self.weights(frame);
        let kept = self.kept_weights(frame, weights);
        let packed = kept.as_ref().map_or(frame.workspace, |storage| storage.start()).cast();
        if kept.is_none() {
            self.packing.pack(frame, weights, packed);
        }
        let operands = Operands {
            source: self.source.matrix(frame),
            target: self.target.matrix(frame),
            packing: &self.packing,
            packed,
        };
        frame.scratch.for_each(Need { tasks: self.tasks(), ..self.scratch() }, |task, scratch| {
            self.task(frame, &operands, task, scratch);
        });
        self.epilogue.iter().for_each(|epilogue| epilogue.finish(frame));
    }

    unsafe fn kept_weights(&self, frame: &Frame, weights: *mut f32) -> Option<Arc<Storage>> {
        let (slot, key) = self.kept_as.as_ref()?;
        let storage = frame.bindings.input(*slot).0;
        storage.derived.get(weights.addr().wrapping_sub(storage.start().addr()) as isize, key, || {
            let packed = derived::storage_within(MOST_KEPT_BYTES, self.packing.len() * size_of::<f32>())?;
            self.packing.pack(frame, weights, packed.start().cast());
            Some(packed)
        })
    }

    /// A thread's next task shares the larger of the two operands with its last.
    fn place(&self, task: usize) -> OutputTile {
        let Cut { blocks, most_pixels, cols } = self.cut;
        let across = self.problem.cols.div_ceil(cols);
        let slabs = self.problem.groups * across;
        let has_larger_weights = self.packing.len() > self.source.count() * self.source.channels();
        let (block, slab) =
            if has_larger_weights { (task % blocks, task / blocks) } else { (task / slabs, task % slabs) };
        let pixels = match &self.method {
            Method::Winograd(method) => method.pixels(block),
            _ => nth_chunk(block, most_pixels, self.target.count()),
        };
        OutputTile {
            block,
            pixels,
            group: slab / across,
            cols: nth_chunk(slab % across, cols, self.problem.cols),
        }
    }

    unsafe fn task(&self, frame: &Frame, operands: &Operands, task: usize, scratch: Scratch) {
        let place = self.place(task);
        match &self.method {
            Method::Implicit(method) => {
                let next = self.place(team::likely_next(task, self.tasks()).unwrap_or(task));
                let weights = self.packing.panels(operands.packed, next.group, next.cols.start);
                method.run(&self.problem, operands, &place, weights.first, scratch);
            }
            Method::Winograd(method) => {
                method.run(&self.problem, operands, self.weights(frame), &place, scratch)
            }
            Method::Depthwise => depthwise::forward(&self.problem, operands, &place, scratch),
        }
        if let Some(epilogue) = &self.epilogue {
            let first = place.group * self.problem.cols;
            epilogue.run(
                frame,
                place.block,
                place.pixels,
                first + place.cols.start..first + place.cols.end,
                scratch,
            );
        }
    }
}

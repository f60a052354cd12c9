//! A convolution and its gradients. Images and filters have their channels last.
//!
//! Those that are bound by memory run on kernels of our own, which include the epilogue: see `depthwise` and `thin`. Others go
//! to cuBLASLt if they are plain matrix products, then to cuDNN, and last to the general kernel of `implicit`.

mod depthwise;
mod epilogue;
mod implicit;
mod pad;
mod thin;
mod tiling;

use super::in_place::copying;
use super::source::Header;
use super::windows::pixels;
use super::{Formula, Generator, Options, VECTOR_BYTES};
use crate::backend::gpu::product::{self, Gemm, Product};
use crate::ir::plan::{Access, Accumulator, Along, Call, Loop};
use crate::ir::{ConvPass, Convolution, DType, Layout, Reduction, Sliding};

const CONVOLUTION: Header = Header { text: include_str!("../headers/convolution.cuh"), uses: &[] };

/// One pass of a convolution. Each tensor is a matrix with a row for each pixel, or for each tap of each filter.
struct Problem<'a> {
    pass: ConvPass,
    geometry: &'a Convolution,
    x: Access,
    w: Access,
    y: Access,
    epilogue: Option<&'a Loop>,
}

impl Problem<'_> {
    fn axes(&self) -> &[Sliding] {
        &self.geometry.slidings.0
    }

    /// The images that the windows read, and those that have an element for each sum.
    fn source_and_result(&self) -> [&Access; 2] {
        if self.pass == ConvPass::InputGrad { [&self.y, &self.x] } else { [&self.x, &self.y] }
    }

    fn operations(&self) -> f64 {
        2.0 * self.w.layout.len() as f64 * rows(&self.y) as f64
    }

    /// Whether each pixel is a window of its own, so that the pass is a product of matrices.
    fn is_pointwise(&self) -> bool {
        let is_plain = |along: &Sliding| {
            along.kernel == 1 && along.stride == 1 && along.padding == 0 && along.windows == along.size
        };
        self.geometry.groups == 1 && self.axes().iter().all(is_plain)
    }
}

fn rows(matrix: &Access) -> usize {
    matrix.layout.shape[0]
}

fn channels(matrix: &Access) -> usize {
    matrix.layout.shape[1]
}

/// The distance between rows.
fn pitch(matrix: &Access) -> usize {
    matrix.layout.strides[0] as usize
}

impl Generator<'_> {
    pub(super) fn convolution(
        &mut self,
        call: &Call,
        pass: ConvPass,
        geometry: &Convolution,
        epilogue: Option<&Loop>,
    ) {
        let tensors = pass.roles([&call.inputs[0], &call.inputs[1], &call.outputs[0]]);
        let [x, w, y] = tensors.map(pixels);
        let problem = Problem { pass, geometry, x, w, y, epilogue };
        if self.depthwise(&problem) || self.thin(&problem) {
            return;
        }
        if !self.pointwise_by_library(&problem) {
            let shapes = tensors.map(|access| &access.layout);
            let product = product::Convolution::of(shapes, pass, self.dtype(&call.outputs[0]), geometry);
            let [first, second] = [0, 1].map(|at| self.packed(&pixels(&call.inputs[at])));
            let result = pixels(&call.outputs[0]);
            let tensors = pass.roles([&first, &second, &result]);
            let formula = Formula::Convolution(pass, geometry.clone());
            if !self.by_library(product.map(Product::Convolution), formula, &tensors) {
                self.implicit_product(tensors, pass, geometry);
            }
        }
        if let Some(pass) = epilogue {
            self.loops(1, vec![pass.clone()]);
        }
    }

    /// False if it is no plain product, or if no library takes that.
    fn pointwise_by_library(&mut self, problem: &Problem) -> bool {
        let Problem { x, w, y, .. } = problem;
        let Options { tf32_products, tf32_convolutions, .. } = self.options;
        let rounds_alike = self.dtype(x) != DType::F32 || tf32_products == tf32_convolutions;
        if !problem.is_pointwise() || !rounds_alike {
            return false;
        }
        let transposed = |matrix: &Access| matrix.with_layout(matrix.layout.permuted(&[1, 0]));
        let (left, right, result) = match problem.pass {
            ConvPass::Forward => (x.clone(), transposed(w), y),
            ConvPass::InputGrad => (y.clone(), w.clone(), x),
            ConvPass::WeightGrad => (transposed(y), x.clone(), w),
        };
        let dtype = self.dtype(result);
        let gemm = Gemm::of([&left.layout, &right.layout, &result.layout], dtype, dtype);
        let formula = Formula::Gemm { bias: false, residual: false };
        self.by_library(gemm.map(Product::Gemm), formula, &[&right, &left, result, result, result])
    }

    /// The same elements, aligned and without gaps.
    fn packed(&mut self, access: &Access) -> Access {
        if access.layout.is_contiguous() && self.is_aligned(access, [], VECTOR_BYTES) {
            access.clone()
        } else {
            self.copied(access)
        }
    }

    pub(super) fn copied(&mut self, access: &Access) -> Access {
        let copy = self.temporary(&access.layout.shape, self.dtype(access));
        self.loops(1, vec![copying(access, copy.clone(), &self.buffers)]);
        copy
    }

    /// How many of each `width` neighbouring channels one instruction can load.
    fn piece(&mut self, images: &Access, width: usize) -> usize {
        let size = self.dtype(images).size();
        let mut piece = VECTOR_BYTES / size;
        while !(width.is_multiple_of(piece)
            && self.is_aligned(images, [pitch(images) as isize], piece * size))
        {
            piece /= 2;
        }
        piece
    }

    /// A statement with which a warp prefetches its `next_share` of `images`, which are read in order in `shares` pieces.
    fn prefetch(&mut self, images: &Access, shares: usize) -> String {
        if !images.layout.is_contiguous() {
            return String::new();
        }
        format!("prefetch_share<{}, {shares}>({}, next_share);\n", images.layout.len(), self.pointer(images))
    }

    /// The same for the source, unless the windows skip some of it.
    fn prefetch_source(&mut self, problem: &Problem, shares: usize) -> String {
        let [source, _] = problem.source_and_result();
        let skips = problem.pass != ConvPass::InputGrad
            && problem.axes().iter().any(|along| along.stride > along.kernel);
        if skips { String::new() } else { self.prefetch(source, shares) }
    }

    /// Adds the rows of `partials` in a fixed order, and stores the `wanted` sums in `to`.
    fn add_parts(&mut self, partials: Access, wanted: Layout, to: &Access) {
        let [parts, len] = [rows(&partials), channels(&partials)];
        let sums = self.temporary(&[len], DType::F32);
        let along = Along::Column { segment: parts };
        let total = Accumulator { op: Reduction::Sum, along, register: 0, buffer: sums.buffer };
        self.loops(1, vec![self.reduction(partials, Some(len), total)]);
        let sum = self.element(&sums.with_layout(wanted), "item");
        let body = format!("{} = {sum};", self.element(to, "item"));
        self.launch_each(to.layout.len(), &body);
    }
}

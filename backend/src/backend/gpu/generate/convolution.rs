//! A convolution and its gradients: by cuDNN, or as a product whose windows are read from the images.
//!
//! Images and filters have their channels last.

use super::in_place::copying;
use super::matmul::Factors;
use super::windows::pixels;
use super::{BUSY_BLOCKS, Formula, Generator, TILE, VECTOR_BYTES};
use crate::backend::gpu::product::{self, Product};
use crate::ir::plan::{Access, Accumulator, Along, Call, Loop};
use crate::ir::{ConvPass, Convolution, DType, Reduction};

/// The fewest windows that make up for writing a part of the filters' gradient out.
const FEWEST_WINDOWS: usize = 256;

impl Generator<'_> {
    pub(super) fn convolution(
        &mut self,
        call: &Call,
        pass: ConvPass,
        geometry: &Convolution,
        epilogue: Option<&Loop>,
    ) {
        let shapes =
            pass.roles([&call.inputs[0], &call.inputs[1], &call.outputs[0]]).map(|access| &access.layout);
        let product = product::Convolution::of(shapes, pass, self.dtype(&call.outputs[0]), geometry);
        let [first, second] = [0, 1].map(|at| self.packed(&pixels(&call.inputs[at])));
        let result = pixels(&call.outputs[0]);
        let tensors = pass.roles([&first, &second, &result]);
        let formula = Formula::Convolution(pass, geometry.clone());
        if !self.by_library(product.map(Product::Convolution), formula, &tensors) {
            self.implicit_product(tensors, pass, geometry);
        }
        epilogue.into_iter().for_each(|pass| self.loops(1, vec![pass.clone()]));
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

    /// One product for each group.
    pub(super) fn implicit_product(
        &mut self,
        [x, w, y]: [&Access; 3],
        pass: ConvPass,
        geometry: &Convolution,
    ) {
        let Convolution { slidings, groups } = geometry;
        let [[all_pixels, all_inputs], [windows, all_outputs]] =
            [x, y].map(|images| [0, 1].map(|axis| images.layout.shape[axis]));
        let [inputs, outputs, taps] = [all_inputs / groups, all_outputs / groups, slidings.taps()];
        let filter = taps * inputs;
        // The gradient of the filters has few elements for its depth, which is so cut into parts.
        let tiles = groups * outputs.div_ceil(TILE) * filter.div_ceil(TILE);
        let span = windows.div_ceil(BUSY_BLOCKS.div_ceil(tiles)).max(FEWEST_WINDOWS).min(windows);
        let parts = if pass == ConvPass::WeightGrad { windows.div_ceil(span) } else { 1 };
        let partials = (parts > 1).then(|| self.temporary(&[parts * w.layout.len()], DType::F32));
        let [to_x, to_w, to_y] = [x, partials.as_ref().unwrap_or(w), y].map(|access| self.pointer(access));
        let group = format!("batch % {groups}");
        let of_x = |pixel: &str, input: &str| {
            format!("{to_x}[({pixel}) * {all_inputs} + {group} * {inputs} + {input}]")
        };
        let of_w =
            |output: &str, at: &str| format!("{to_w}[(batch * {outputs} + {output}) * {filter} + {at}]");
        let of_y = |window: &str, output: &str| {
            format!("{to_y}[({window}) * {all_outputs} + {group} * {outputs} + {output}]")
        };
        let read = |place: String, element: String| {
            format!("[=](I row, I col) -> f32 {{\n{place}return is_inside ? (f32){element} : 0.0f; }}")
        };
        let always = || "const bool is_inside = true;\n".to_owned();
        let (a, b, result, by_rows, sizes) = match pass {
            ConvPass::Forward => (
                read(
                    self.pixel_under(slidings, "row", &format!("col / {inputs}")),
                    of_x("at", &format!("col % {inputs}")),
                ),
                read(always(), of_w("col", "row")),
                of_y("row", "col"),
                [true, false],
                [*groups, windows, filter, outputs],
            ),
            ConvPass::InputGrad => (
                read(
                    self.window_over(slidings, "row", &format!("col / {outputs}")),
                    of_y("at", &format!("col % {outputs}")),
                ),
                read(
                    always(),
                    of_w(&format!("row % {outputs}"), &format!("row / {outputs} * {inputs} + col")),
                ),
                of_x("row", "col"),
                [true, true],
                [*groups, all_pixels, taps * outputs, inputs],
            ),
            ConvPass::WeightGrad => {
                let window = |at: &str| {
                    format!(
                        "const I window = batch / {groups} * {span} + {at};\nif (window >= {windows}) return 0.0f;\n"
                    )
                };
                let pixel = self.pixel_under(slidings, "window", &format!("col / {inputs}"));
                (
                    read(window("col") + &always(), of_y("window", "row")),
                    read(window("row") + &pixel, of_x("at", &format!("col % {inputs}"))),
                    of_w("row", "col"),
                    [false, true],
                    [parts * groups, outputs, span, filter],
                )
            }
        };
        let result = format!("[=](I row, I col) -> auto& {{ return {result}; }}");
        self.own_product(Factors { a, b, result, dtype: DType::F32, by_rows, sizes });
        partials.into_iter().for_each(|partials| self.add_parts(partials, w));
    }

    fn add_parts(&mut self, partials: Access, to: &Access) {
        let len = to.layout.len();
        let sums = self.temporary(&[len], DType::F32);
        let along = Along::Column { segment: partials.layout.len() / len };
        let total = Accumulator { op: Reduction::Sum, along, register: 0, buffer: sums.buffer };
        self.loops(1, vec![self.reduction(partials, Some(len), total)]);
        let body = format!("{} = {};", self.element(to, "item"), self.element(&sums, "item"));
        self.launch_each(len, &body);
    }
}

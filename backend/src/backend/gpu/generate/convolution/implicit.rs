//! Any convolution and its gradients, as a product whose windows are read from the images.

use crate::backend::gpu::generate::matmul::Factors;
use crate::backend::gpu::generate::{BUSY_BLOCKS, Generator, TILE};
use crate::ir::plan::Access;
use crate::ir::{ConvPass, Convolution, DType, Layout};

/// The fewest windows that make up for writing a part of the filters' gradient out.
const FEWEST_WINDOWS: usize = 256;

impl Generator<'_> {
    /// One product for each group.
    pub(in crate::backend::gpu::generate) fn implicit_product(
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
        let partials = (parts > 1).then(|| self.temporary(&[parts, w.layout.len()], DType::F32));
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
        if let Some(partials) = partials {
            self.add_parts(partials, Layout::dense(&[w.layout.len()]), w);
        }
    }
}

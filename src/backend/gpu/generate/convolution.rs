//! The forward pass of a convolution: by cuDNN, or as a product whose right operand is read from the images.

use super::Generator;
use super::matmul::Factors;
use crate::backend::gpu::product::{self, Product};
use crate::ir::plan::{Call, Loop};
use crate::ir::{Convolution, Sliding, count};

impl Generator<'_> {
    pub(super) fn convolution(&mut self, call: &Call, geometry: &Convolution, epilogue: Option<&Loop>) {
        let operands = [&call.inputs[0], &call.inputs[1], &call.outputs[0]];
        let product = product::Convolution::of(operands.map(|operand| &operand.layout), geometry);
        if !self.by_library(product.map(Product::Convolution), &operands) {
            self.implicit_product(call, geometry);
        }
        epilogue.into_iter().for_each(|pass| self.loops(1, vec![pass.clone()]));
    }

    /// One product for each group of each image.
    fn implicit_product(&mut self, call: &Call, Convolution { slidings, groups }: &Convolution) {
        let [images, filters] = [&call.inputs[0], &call.inputs[1]];
        let rows = filters.layout.shape[0] / groups;
        let channels = filters.layout.shape[1];
        let taps = slidings.taps();
        let depth = channels * taps;
        let cols = count(&slidings.output_shape(1, 1));
        let mut place = format!("I at = batch * {channels} + row / {taps};\n");
        let mut later_taps = taps;
        let mut later_windows = cols;
        for along @ &Sliding { size, kernel, stride, padding, dilation, windows } in slidings.0.iter() {
            self.reach(padding + size + along.padding_after());
            later_taps /= kernel;
            later_windows /= windows;
            place += &format!(
                "{{ const I x = col / {later_windows} % {windows} * {stride} + row / {later_taps} % {kernel} * {dilation} - {padding};\n\
                 if (x < 0 || x >= {size}) return 0.0f;\nat = at * {size} + x; }}\n"
            );
        }
        let factors = Factors {
            a: format!(
                "[=](I row, I col) {{ return {}[(batch % {groups} * {rows} + row) * {depth} + col]; }}",
                self.pointer(filters)
            ),
            b: format!("[=](I row, I col) -> f32 {{\n{place}return {}[at]; }}", self.pointer(images)),
            by_rows: [true; 2],
            sizes: [rows, depth, cols],
        };
        self.own_product(factors, &call.outputs[0]);
    }
}

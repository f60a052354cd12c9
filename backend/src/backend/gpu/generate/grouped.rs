//! Grouped matmuls for training experts: many rows on tensor cores, and the gradient of the experts' weights.
//!
//! The rows are sorted by expert. The grid suits any sizes of the groups, and a block finds its own in a table of where each starts.
//! Each sum is one block's, so no atomics are needed.

use super::source::{Header, TENSOR_CORES};
use super::{Generator, THREADS, TILE};
use crate::backend::gpu::cost::Unit;
use crate::ir::plan::{Access, Call};
use crate::ir::{DType, Encoding};

const HEADER: Header = Header {
    text: include_str!("headers/grouped_product.cuh"),
    uses: &[&Header { text: include_str!("headers/core_tiles.cuh"), uses: &[&TENSOR_CORES] }],
};
/// As in the header.
const SIDE: usize = 128;
const STEP: usize = 64;
/// The elements of bf16 that are copied at once, and by which a row in shared memory is padded.
const PIECE: usize = 8;

impl Generator<'_> {
    /// A `Routine::RoutedLinear`. False, with nothing done, unless tensor cores take it.
    pub(super) fn grouped_product(
        &mut self,
        call: &Call,
        transposed: bool,
        encoding: Option<Encoding>,
    ) -> bool {
        let (input, result) = (&call.inputs[0], &call.outputs[0]);
        let [rows, cols] = result.layout.shape[..] else { unreachable!("the result is a matrix") };
        let depth = input.layout.shape[1];
        if !self.cores_take_rows_of(input, result) {
            return false;
        }
        let plain = self.with_plain_weights(call, encoding);
        let weights = &plain.as_ref().unwrap_or(call).inputs[1];
        let stored = weights.with_layout(weights.layout.permuted(if transposed { &[1, 0] } else { &[0, 1] }));
        if self.dtype(weights) != DType::BF16 || !self.comes_in_packs(&stored, PIECE) {
            return false;
        }
        let experts = weights.layout.len() / (depth * cols);
        let starts = self.group_starts(&call.inputs[2], experts);

        let matrix = format!("{} + expert * {}", self.pointer(&stored), depth * cols);
        let right = if transposed {
            format!("Rows<I>{{{matrix} + first * {depth}, {depth}, (I){cols} - first, {depth}}}")
        } else {
            format!("Rows<I>{{{matrix} + first, {cols}, {depth}, (int)({cols} - first)}}")
        };
        // An expert's tiles have the slots from `start / SIDE + expert` on, which leaves room for a last one that is not full.
        let (slots, across) = (rows / SIDE + experts, cols.div_ceil(SIDE));
        let body = format!(
            "const u32* starts = {};\nconst I slot = block / {across}, first = block % {across} * {SIDE};\n\
             I expert = 0;\nfor (I later = {experts}; expert + 1 < later;) {{\nconst I middle = (expert + later) / 2;\n\
             if ((I)starts[middle] / {SIDE} + middle <= slot) expert = middle;\nelse later = middle;\n}}\n\
             const I start = starts[expert], top = start + (slot - expert - start / {SIDE}) * {SIDE}, len = (I)starts[expert + 1] - top;\n\
             if (len <= 0) continue;\n\
             product_on_cores<false, {}>(Rows<I>{{{} + top * {depth}, {depth}, len, {depth}}}, {right},\n\
             (I){depth}, {} + top * {cols} + first, (I){cols}, len, (I){cols} - first, {});",
            self.pointer(&starts),
            !transposed,
            self.pointer(input),
            self.pointer(result),
            self.memory_for_cores(),
        );
        self.reach(rows + 2 * SIDE + experts);
        self.function.operations = 2.0 * result.layout.len() as f64 * depth as f64;
        self.launch(slots * across, &body);
        true
    }

    /// A `Routine::RoutedWeightGrad`. A block takes one tile of one expert's gradient through all of that expert's rows.
    pub(super) fn grouped_weight_gradient(&mut self, call: &Call) {
        let (left, input, result) = (&call.inputs[0], &call.inputs[1], &call.outputs[0]);
        let [outputs, rows] = left.layout.shape[..] else { unreachable!("the gradient is a matrix") };
        let (cols, experts) = (input.layout.shape[1], result.layout.shape[0] / outputs);
        let starts = self.group_starts(&call.inputs[2], experts);

        let dy = left.with_layout(left.layout.permuted(&[1, 0]));
        let (side, multiply) = if self.cores_take_rows_of(&dy, result)
            && self.cores_take_rows_of(input, result)
        {
            let body = format!(
                "product_on_cores<true, true>(Rows<I>{{{} + start * {outputs} + top, {outputs}, len, (int)({outputs} - top)}},\n\
                 Rows<I>{{{} + start * {cols} + first, {cols}, len, (int)({cols} - first)}}, len,\n\
                 {} + (expert * {outputs} + top) * {cols} + first, (I){cols}, (I){outputs} - top, (I){cols} - first, {});",
                self.pointer(&dy),
                self.pointer(input),
                self.pointer(result),
                self.memory_for_cores(),
            );
            (SIDE, body)
        } else {
            let body = format!(
                "const I batch = 0;\nauto a = {};\nauto b = {};\nauto result = {};\nf32 sums[TILE / SIDE][TILE / SIDE] = {{}};\n\
                 add_product<false, true>(sums, {}, (I){outputs} - top, len, (I){cols} - first,\n\
                 [&](I row, I k) {{ return a(top + row, start + k); }}, [&](I k, I col) {{ return b(start + k, first + col); }});\n\
                 store_tile(sums, expert * {outputs} + top, (expert + 1) * {outputs}, first, (I){cols}, result);",
                self.operand(left, None, [outputs, rows]),
                self.operand(input, None, [rows, cols]),
                self.matrix(result),
                self.stage(DType::F32),
            );
            (TILE, body)
        };
        let (down, across) = (outputs.div_ceil(side), cols.div_ceil(side));
        let body = format!(
            "const u32* starts = {};\n\
             const I expert = block / {across} / {down}, top = block / {across} % {down} * {side}, first = block % {across} * {side};\n\
             const I start = starts[expert], len = (I)starts[expert + 1] - start;\n{multiply}",
            self.pointer(&starts),
        );
        self.function.operations = 2.0 * left.layout.len() as f64 * cols as f64;
        self.launch(experts * down * across, &body);
    }

    /// Whether the rows of a contiguous operand, and those of the result, can be moved in whole pieces.
    fn cores_take_rows_of(&mut self, operand: &Access, result: &Access) -> bool {
        self.options.abilities.has_tensor_cores()
            && self.dtype(operand) == DType::BF16
            && [operand, result].iter().all(|matrix| matrix.layout.shape[1].is_multiple_of(PIECE))
            && self.comes_in_packs(operand, PIECE)
            && self.comes_in_packs(result, PIECE)
    }

    /// Readies the job for `product_on_cores`, and gives an expression for its shared memory: two steps of two operands.
    fn memory_for_cores(&mut self) -> String {
        self.include(&HEADER);
        self.function.alone_with = Some(THREADS);
        self.function.resident = Some(2);
        self.function.unit = Unit::Half;
        format!("SHARED(u8, {})", self.share(4 * SIDE * (STEP + PIECE) * DType::BF16.size()))
    }

    /// The first row of each expert, and then the number of rows. They never fall, whatever `index` holds.
    fn group_starts(&mut self, index: &Access, experts: usize) -> Access {
        let rows = index.layout.len();
        let starts = self.temporary(&[experts + 1], DType::U32);
        let body = format!(
            "I low = item < {experts} ? 0 : {rows}, high = {rows};\nwhile (low < high) {{\nconst I middle = low + (high - low) / 2;\n\
             if ({}[middle] < (u32)item) low = middle + 1;\nelse high = middle;\n}}\n{}[item] = low;",
            self.pointer(index),
            self.pointer(&starts),
        );
        self.launch_each(experts + 1, &body);
        starts
    }
}

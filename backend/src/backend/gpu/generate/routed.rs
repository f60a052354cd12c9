//! Products of each row with the matrix of the expert that it has chosen.
//!
//! The rows are cut into groups, and a block takes a run of one expert within a group. They are sorted by expert, so a matrix
//! is read once for many rows. Many rows of bf16 are left to `grouped`.

use super::matmul::SIDE;
use super::streaming::{MAX_TOKENS, STRIP, Tiling};
use super::{Generator, TILE};
use crate::ir::plan::Call;
use crate::ir::{DType, Encoding};

impl Generator<'_> {
    pub(super) fn routed(&mut self, call: &Call, transposed: bool, encoding: Option<Encoding>) {
        if self.grouped_product(call, transposed, encoding) {
            return;
        }
        let (input, weights, result) = (&call.inputs[0], &call.inputs[1], &call.outputs[0]);
        let [rows, cols] = result.layout.shape[..] else { unreachable!("the result is a matrix") };
        let depth = input.layout.shape[1];
        let experts = weights.layout.len() / (depth * cols);
        // Most runs then fit a group.
        let group = (2 * rows.div_ceil(experts)).next_power_of_two().clamp(SIDE / 2, MAX_TOKENS);

        // Each makes `tile`'s part of the rows `top..top + len`, by `expert`'s matrix.
        let (tiles, multiply) = if let Some(product) = self.streamable(call) {
            let tiling = Tiling::new(&product, group, 1, usize::MAX);
            let in_block = tiling.groups();
            let body = format!(
                "{}stream.begin([&](int, int r) {{\n\
                 const I col = smaller((tile * {in_block} + (I)threadIdx.x / {}) * 16 + r, (I){cols} - 1);\n\
                 return {} + ((u64)expert * {cols} + col) * Weights::ROW_BYTES;\n}});\n\
                 stream.multiply([=](int token) {{ return {} + (top + smaller((I)token, len - 1)) * {depth}; }}, [] {{}});\n\
                 for (int element = threadIdx.x; element < {}; element += THREADS) {{\n\
                 const int r = element % 16, token = element / 16 % {group}, own = element / {};\n\
                 const I col = (tile * {in_block} + own) * 16 + r;\n\
                 if (token < len && col < {cols}) {}[(top + token) * {cols} + col] = is_known ? stream.total(own, 0, token, r) : 0.0f;\n}}\n\
                 __syncthreads();",
                self.stream(&product, tiling),
                tiling.sharers * 32,
                self.weight_bytes(&product),
                self.pointer(input),
                in_block * group * STRIP,
                group * STRIP,
                self.pointer(result),
            );
            (cols.div_ceil(STRIP * in_block), body)
        } else {
            let (stack, element) = if transposed {
                ([depth, experts * cols], format!("b(k, expert * {cols} + first + col)"))
            } else {
                ([experts * depth, cols], format!("b(expert * {depth} + k, first + col)"))
            };
            let by_rows = !transposed;
            let body = format!(
                "const I batch = 0, first = tile * {TILE};\nauto a = {};\nauto b = {};\nauto result = {};\n\
                 f32 sums[{}][{TILE} / SIDE] = {{}};\n\
                 if (is_known) add_product<true, {by_rows}>(sums, {}, len, (I){depth}, (I){cols} - first,\n\
                 [&](I row, I k) {{ return a(top + row, k); }}, [&](I k, I col) {{ return {element}; }});\n\
                 store_tile(sums, top, top + len, first, (I){cols}, result);",
                self.operand(input, None, [rows, depth]),
                self.operand(weights, encoding, stack),
                self.matrix(result),
                group.div_ceil(SIDE),
                self.stage(DType::F32),
            );
            (cols.div_ceil(TILE), body)
        };

        let groups = rows.div_ceil(group);
        // So many blocks share the runs of a group.
        let takers = experts.div_ceil(groups).min(group).min(rows);
        let body = format!(
            "const I tile = block % {tiles}, taker = block / {tiles} % {takers}, start = block / {} * {group};\n\
             const I end = smaller(start + {group}, (I){rows});\nconst u32* routes = {};\n\
             _Pragma(\"unroll 1\") for (I top = start, len, run = 0; top < end; top += len, run++) {{\n\
             for (len = 1; top + len < end && routes[top + len] == routes[top];) len++;\n\
             if (run % {takers} != taker) continue;\n\
             const bool is_known = routes[top] < {experts}u;\nconst I expert = is_known ? routes[top] : 0;\n{multiply}\n}}",
            tiles * takers,
            self.pointer(&call.inputs[2]),
        );
        let read = experts.min(rows) as f64 / experts as f64;
        let stored: Vec<_> = call.stored_inputs().collect();
        self.function.bytes = Some(read * self.bytes([&stored[1]]) + self.bytes([input, result]));
        self.function.operations = 2.0 * result.layout.len() as f64 * depth as f64;
        self.launch(groups * takers * tiles, &body);
    }
}

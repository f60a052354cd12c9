//! Scatter, in a time that is linear in its indices. Each place has one thread, which takes its values in order, so repeated
//! indices always give one result.
//!
//! With many lines or short ones, that is the thread of its line. Otherwise a stable radix sort brings equal indices together.

use super::elements::combine;
use super::loops::BUSY;
use super::{Generator, Parameter, THREADS};
use crate::ir::plan::{Access, Call};
use crate::ir::{DType, Reduction};

/// Up to this many indices, a line is not worth sorting.
const SHORT_LINE: usize = 64;
/// A digit has a value for each thread of a block.
const DIGIT_BITS: u32 = THREADS.ilog2();
/// The indices that a block counts and places.
const CHUNK: usize = 512;

impl Generator<'_> {
    pub(super) fn scatter(&mut self, call: &Call, axis: usize, reduce: Option<Reduction>, site: usize) {
        let [base, indices, values] = [0, 1, 2].map(|at| &call.inputs[at]);
        let result = &call.outputs[0];
        self.copy(base, result);
        if indices.layout.len() == 0 {
            return;
        }
        let (len, size) = (indices.layout.shape[axis], result.layout.shape[axis]);
        let (dtype, lines) = (self.dtype(result), result.layout.len() / size);
        // As when whole rows are scattered.
        let are_lines_alike =
            indices.layout.without(axis).axes().all(|(size, stride)| size == 1 || stride == 0);
        let sorted_lines = if are_lines_alike { 1 } else { lines };
        let order =
            (len > SHORT_LINE && lines < BUSY / 4).then(|| self.order_of(indices, axis, sorted_lines, size));
        self.function.bytes = Some(self.bytes([indices]) + 3.0 * self.bytes([values]));
        let position = match &order {
            Some(order) => format!("(I){}[line % {sorted_lines} * {len} + at]", self.pointer(order)),
            None => "at".to_owned(),
        };
        let start = format!(
            "const I line = item % {lines};\nauto position = [&](I at) {{ return {position}; }};\n\
             auto index_at = [&](I at) {{ return {}; }};\n",
            self.in_line(indices, axis, "line", "position(at)"),
        );
        let guard = self.guard(indices, size, site);
        let to = self.in_line(result, axis, "line", "index");
        let add = format!(
            "const {dtype} value = {};\nto = {};",
            self.in_line(values, axis, "line", "position(at)"),
            reduce.map_or("value".to_owned(), |op| combine(op.combiner(), "to", "value", dtype)),
        );
        if order.is_none() {
            let body = format!(
                "{start}for (I at = 0; at < {len}; at++) {{\nconst auto index = index_at(at);\n{guard}\n{dtype}& to = {to};\n{add}\n}}"
            );
            return self.launch_each(lines, &body);
        }
        // A galloping search finds the end of the run first, so that the loads of its values need not wait for each other.
        let body = format!(
            "{start}I at = item / {lines};\nconst auto index = index_at(at);\n{guard}\n\
             if (at == 0 || index_at(at - 1) != index) {{\n{dtype} to = {to};\n\
             I last = at;\nfor (I leap = 1; leap > 0;) {{\n\
             if (leap < {len} - last && index_at(last + leap) == index) last += leap, leap *= 2;\nelse leap /= 2;\n}}\n\
             _Pragma(\"unroll 8\") for (; at <= last; at++) {{\n{add}\n}}\n{to} = to;\n}}"
        );
        self.launch_each(lines * len, &body);
    }

    /// For each of the first `lines`, the positions of its indices in their order. Any that is not below `size` lies anywhere.
    fn order_of(&mut self, indices: &Access, axis: usize, lines: usize, size: usize) -> Access {
        let len = indices.layout.shape[axis];
        let chunks = len.div_ceil(CHUNK);
        let mut order: Option<Access> = None;
        for shift in (0..size.next_power_of_two().ilog2().max(1)).step_by(DIGIT_BITS as usize) {
            let counts = self.temporary(&[lines, chunks, THREADS], DType::U32);
            let next = self.temporary(&[lines, len], DType::U32);
            let walk = |generator: &mut Self, action: &str| {
                let digits = generator.digits(indices, axis, order.as_ref(), shift);
                generator.function.operations = (lines * len * THREADS) as f64;
                format!("{digits}{action}\n__syncthreads();")
            };
            let own_count = |generator: &mut Self| {
                format!("{}[block * THREADS + threadIdx.x]", generator.pointer(&counts))
            };
            let own_digits = "for (int at = 0; at < count; at++) if (digits[at] == threadIdx.x)";

            let count = format!("u32 found = 0;\n{own_digits} found++;\n{} = found;", own_count(self));
            let body = walk(self, &count);
            self.launch(lines * chunks, &body);

            self.counts_to_starts(&counts);

            let place = format!(
                "u32 to = {};\n{own_digits} {}[line * {len} + to++] = positions[at];",
                own_count(self),
                self.pointer(&next)
            );
            let body = walk(self, &place);
            self.launch(lines * chunks, &body);
            order = Some(next);
        }
        order.expect("there is a digit")
    }

    /// Statements that put the `count` `positions` of a block's chunk of a `line`, and a digit of each index, in shared memory.
    fn digits(&mut self, indices: &Access, axis: usize, order: Option<&Access>, shift: u32) -> String {
        let len = indices.layout.shape[axis];
        let chunks = len.div_ceil(CHUNK);
        let position = order.map_or("start + at".to_owned(), |order| {
            format!("{}[line * {len} + start + at]", self.pointer(order))
        });
        format!(
            "u32 *positions = SHARED(u32, {}), *digits = positions + {CHUNK};\n\
             const I line = block / {chunks}, start = block % {chunks} * {CHUNK}, count = smaller((I){CHUNK}, (I){len} - start);\n\
             for (I at = threadIdx.x; at < count; at += THREADS) {{\npositions[at] = {position};\n\
             digits[at] = ((u64){} >> {}) % THREADS;\n}}\n__syncthreads();\n",
            self.share(2 * CHUNK * size_of::<u32>()),
            self.in_line(indices, axis, "line", "positions[at]"),
            self.parameter(Parameter::Number(shift.into())),
        )
    }

    /// Replaces the count of each digit in each chunk by the number of indices of its line that come before those.
    fn counts_to_starts(&mut self, counts: &Access) {
        let [lines, chunks] = [0, 1].map(|axis| counts.layout.shape[axis]);
        let body = format!(
            "u32 *own = {} + block * {chunks} * THREADS + threadIdx.x, *totals = SHARED(u32, {}), total = 0, start = 0;\n\
             for (I chunk = 0; chunk < {chunks}; chunk++) total += own[chunk * THREADS];\n\
             totals[threadIdx.x] = total;\n__syncthreads();\n\
             for (u32 digit = 0; digit < threadIdx.x; digit++) start += totals[digit];\n\
             for (I chunk = 0; chunk < {chunks}; chunk++) {{\n\
             const u32 count = own[chunk * THREADS];\nown[chunk * THREADS] = start;\nstart += count;\n}}\n__syncthreads();",
            self.pointer(counts),
            self.share(THREADS * size_of::<u32>()),
        );
        self.launch(lines, &body);
    }
}

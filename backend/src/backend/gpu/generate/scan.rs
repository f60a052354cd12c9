//! Ops that take each line along an axis as a whole: cumulative sums, recurrences and sorting.

use super::elements::{combine, widened};
use super::loops::BUSY;
use super::{Generator, Parameter};
use crate::ir::plan::Call;
use crate::ir::{Binary, DType};

impl Generator<'_> {
    pub(super) fn cumsum(&mut self, call: &Call, axis: usize) {
        let source = &call.inputs[0];
        let result = &call.outputs[0];
        let len = result.layout.shape[axis];
        let dtype = self.dtype(result);
        let lines = result.layout.len() / len;
        let team = if len >= 32 && (lines < BUSY / 4 || result.layout.strides[axis] == 1) { 32 } else { 1 };
        // As on the CPU, floats are totalled in f64, where a long sum does not stall.
        let wide = if dtype.is_float() { DType::F64 } else { DType::U64 };
        let body = format!(
            "{wide} before = 0;\n\
             for (I at = lane; at - lane < {len}; at += {team}) {{\n\
             const bool is_inside = is_due && at < {len};\n\
             {wide} own = is_inside ? ({wide}){} : 0, all = own;\n\
             for (int mask = 1; mask < {team}; mask *= 2) {{\n\
             const {wide} other = EXCHANGE(all, mask);\nif (lane & mask) own += other;\nall += other;\n}}\n\
             if (is_inside) {} = ({dtype})(before + own);\nbefore += all;\n}}",
            self.in_line(source, axis, "item", "at"),
            self.in_line(result, axis, "item", "at"),
        );
        self.launch_teams(lines, team, &body);
    }

    pub(super) fn recurrence(&mut self, call: &Call) {
        let factors = &call.inputs[0];
        let terms = &call.inputs[1];
        let states = &call.outputs[0];
        let steps = states.layout.shape[1];
        let dtype = self.dtype(states);
        let body = format!(
            "{dtype} state;\nfor (I at = 0; at < {steps}; at++) {{\n\
             const {dtype} factor = {}, term = {};\n\
             if (at == 0) state = term;\nelse {{\nstate = {};\nstate = {};\n}}\n{} = state;\n}}",
            self.in_line(factors, 1, "item", "at"),
            self.in_line(terms, 1, "item", "at"),
            combine(Binary::Mul, "factor", "state", dtype),
            combine(Binary::Add, "state", "term", dtype),
            self.in_line(states, 1, "item", "at"),
        );
        self.launch_each(states.layout.len() / steps, &body);
    }

    /// A merge sort. In each round, every element finds its place by a binary search in the neighbouring run.
    pub(super) fn argsort(&mut self, call: &Call, axis: usize, descending: bool) {
        if self.top_k(call, axis, descending) {
            return;
        }
        let source = &call.inputs[0];
        let result = &call.outputs[0];
        let (len, wanted) = (source.layout.shape[axis], result.layout.shape[axis]);
        let rounds = len.next_power_of_two().ilog2().max(1) as usize;
        let whole =
            if wanted == len { result.clone() } else { self.temporary(&source.layout.shape, DType::U32) };
        let turns = [whole, self.temporary(&source.layout.shape, DType::U32)];
        let before = if descending { "precedes(b, a)" } else { "precedes(a, b)" };
        for round in 0..rounds {
            let from = &turns[(rounds - round) % 2];
            let to = if round + 1 == rounds { result } else { &turns[(rounds - round - 1) % 2] };
            let body = format!(
                "const I run = (I){}, line = item / {len}, at = item % {len};\n\
                 auto position = [&](I at) {{ return run == 1 ? (u32)at : {}; }};\n\
                 auto value = [&](I at) {{ return {}; }};\n\
                 auto before = [](decltype(value(0)) a, decltype(value(0)) b) {{ return {before}; }};\n\
                 const I own = at / run, first = smaller((own ^ 1) * run, (I){len});\n\
                 I low = first, high = smaller(first + run, (I){len});\n\
                 while (low < high) {{\nconst I middle = low + (high - low) / 2;\n\
                 const bool is_earlier = own & 1 ? !before(value(at), value(middle)) : before(value(middle), value(at));\n\
                 if (is_earlier) low = middle + 1;\nelse high = middle;\n}}\n\
                 const I place = at - (own & 1) * run + low - first;\nif (place < {}) {} = position(at);",
                self.parameter(Parameter::Number(1 << round)),
                self.in_line(from, axis, "line", "at"),
                widened(&self.in_line(source, axis, "line", "position(at)"), self.dtype(source)),
                to.layout.shape[axis],
                self.in_line(to, axis, "line", "place"),
            );
            self.launch_each(source.layout.len(), &body);
        }
    }
}

//! Gather, scatter, overwrite, and the check for finite values. Every index is checked before it is used.

use super::elements::{combine, widened};
use super::loops::BUSY;
use super::{Check, Generator};
use crate::ir::plan::{Access, Call};
use crate::ir::{Layout, Reduction};

impl Generator<'_> {
    /// A statement that reports `index` and ends the thread, unless it is below `size`. What the thread leaves
    /// unwritten does no harm: the run fails, and a later kernel that takes it for an index checks it too.
    fn guard(&mut self, indices: &Access, size: usize, site: usize) -> String {
        // A negative index is a very large one without its sign.
        let failure = self.failure(Check::Index { size, site, dtype: self.dtype(indices) }, "index");
        format!("if ((u64)index >= {size}ull) {{ {failure} return; }}")
    }

    pub(super) fn gather(&mut self, call: &Call, axis: usize, site: usize) {
        let source = &call.inputs[0];
        let indices = &call.inputs[1];
        let result = &call.outputs[0];
        let mut starts = Layout { shape: indices.layout.shape.clone(), ..source.layout.clone() };
        let stride = std::mem::take(&mut starts.strides[axis]);
        let body = format!(
            "const auto index = {};\n{}\n{} = {}[{} + (I)index * {stride}];",
            self.element(indices, "item"),
            self.guard(indices, source.layout.shape[axis], site),
            self.element(result, "item"),
            self.pointer(source),
            self.distance(&starts, "item"),
        );
        self.function.bytes = Some(self.bytes([indices]) + 2.0 * self.bytes([result]));
        self.launch_each(result.layout.len(), &body);
    }

    fn copy(&mut self, from: &Access, to: &Access) {
        let body = format!("{} = {};", self.element(to, "item"), self.element(from, "item"));
        self.launch_each(to.layout.len(), &body);
    }

    /// Each place has one owner, who goes through the indices in order, so repeated ones always give one result.
    pub(super) fn scatter(&mut self, call: &Call, axis: usize, reduce: Option<Reduction>, site: usize) {
        let indices = &call.inputs[1];
        let values = &call.inputs[2];
        let result = &call.outputs[0];
        self.copy(&call.inputs[0], result);
        if indices.layout.len() == 0 {
            return;
        }
        let size = result.layout.shape[axis];
        let dtype = self.dtype(result);
        let lines = result.layout.len() / size;
        // Every owner reads every index, so there are no more of them than keep the GPU busy.
        let owners = (BUSY / 4 / lines).clamp(1, size).next_power_of_two();
        let body = format!(
            "const I line = item % {lines};\n\
             for (I at = 0; at < {}; at++) {{\n\
             const auto index = {};\n{}\n\
             if ((I)((U)index % {owners}u) != item / {lines}) continue;\n\
             {dtype}& to = {};\nconst {dtype} value = {};\nto = {};\n}}",
            indices.layout.shape[axis],
            self.in_line(indices, axis, "line", "at"),
            self.guard(indices, size, site),
            self.in_line(result, axis, "line", "index"),
            self.in_line(values, axis, "line", "at"),
            reduce.map_or("value".to_owned(), |op| combine(op.combiner(), "to", "value", dtype)),
        );
        self.launch_each(lines * owners, &body);
    }

    pub(super) fn overwrite(&mut self, call: &Call, axis: usize, start: usize) {
        let base = &call.inputs[0];
        let values = &call.inputs[1];
        let result = &call.outputs[0];
        // Whether the base could be donated shows only in each run.
        let from = self.pointer(base);
        let to = self.pointer(result);
        self.declare(format_args!("if ({from} == {to}) return;"));
        self.function.bytes = Some(0.0);
        self.copy(base, result);
        if values.layout.len() > 0 {
            let mut places =
                result.with_layout(Layout { shape: values.layout.shape.clone(), ..result.layout.clone() });
            places.shifts.push((start as u32, result.layout.strides[axis]));
            self.copy(values, &places);
        }
    }

    pub(super) fn require_finite(&mut self, call: &Call) {
        let from = &call.inputs[0];
        let to = &call.outputs[0];
        let x = widened("value", self.dtype(from));
        let body = format!(
            "const auto value = {};\n{} = value;\nif ({x} - {x} != 0) {}",
            self.element(from, "item"),
            self.element(to, "item"),
            self.failure(Check::Finite, "0"),
        );
        self.launch_each(to.layout.len(), &body);
    }
}

//! Gather, overwrite, and the checks for finite values and other requirements. Every index is checked before it is used.

use super::elements::widened;
use super::in_place::{copying, places};
use super::{Check, Generator};
use crate::ir::plan::{Access, Call};
use crate::ir::{Layout, Requirement};

impl Generator<'_> {
    /// A statement that reports `index` and ends the thread, unless it is below `size`. What the thread leaves
    /// unwritten does no harm: the run fails, and a later kernel that takes it for an index checks it too.
    pub(super) fn guard(&mut self, indices: &Access, size: usize, site: usize) -> String {
        if self.is_in_range(indices, size) {
            return String::new();
        }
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

    pub(super) fn copy(&mut self, from: &Access, to: &Access) {
        self.loops(1, vec![copying(from, to.clone(), &self.buffers)]);
    }

    /// For a base that cannot have been donated.
    pub(super) fn overwrite(&mut self, call: &Call, axis: usize, start: usize) {
        self.copy(&call.inputs[0], &call.outputs[0]);
        if call.inputs[1].layout.len() > 0 {
            self.copy(&call.inputs[1], &places(call, axis, start));
        }
    }

    pub(super) fn check(&mut self, call: &Call, requirement: Requirement, site: usize) {
        let to = &call.outputs[0];
        let body = format!(
            "const auto is_unmet = {};\n{} = is_unmet;\nif (is_unmet) {}",
            self.element(&call.inputs[0], "item"),
            self.element(to, "item"),
            self.failure(Check::Requirement { requirement, site }, "0"),
        );
        self.launch_each(to.layout.len(), &body);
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

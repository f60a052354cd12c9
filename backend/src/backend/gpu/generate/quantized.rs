//! Weights in blocks, or of f16, for the kernels and libraries that take neither.

use smallvec::smallvec;

use super::Generator;
use super::in_place::copying;
use super::matmul::FEW_ROWS;
use super::source::Header;
use crate::backend::Codec;
use crate::ir::plan::{Access, Action, Call, Routine, Step};
use crate::ir::{DType, Elementwise, Encoding, Layout};

pub(super) const HEADER: Header = Header { text: include_str!("headers/quantized.cuh"), uses: &[] };

impl Generator<'_> {
    /// Returns the name of its struct.
    pub(super) fn format(&mut self, encoding: Encoding) -> &'static str {
        self.include(&Header { text: Codec::of(encoding).gpu_source, uses: &[&HEADER] });
        encoding.name
    }

    /// An expression for a pack of the `lanes` values from `position` on, among the blocks at `pointer`.
    pub(super) fn decoded(
        &mut self,
        encoding: Encoding,
        lanes: usize,
        pointer: &str,
        position: &str,
    ) -> String {
        format!("decoded<{}, {lanes}>({pointer}, (U)({position}))", self.format(encoding))
    }

    pub(super) fn decode(&mut self, blocks: &Access, encoding: Encoding, to: &Access) {
        let lanes = if self.comes_in_packs(to, 8) { 8 } else { 1 };
        let pointer = self.pointer(blocks);
        let body = format!(
            "const auto values = {};\nPack<{}, {lanes}> rounded;\nEACH(e, {lanes}) rounded.at[e] = values.at[e];\nstore(&{}, rounded);",
            self.decoded(encoding, lanes, &pointer, &format!("item * {lanes}")),
            self.dtype(to),
            self.element(to, &format!("item * {lanes}")),
        );
        self.launch_each(to.layout.len() / lanes, &body);
    }

    /// The product with a copy of its weights in the type of its input, which a library takes. `None` if they have that type, or
    /// if it has so few rows that the copy would cost more than it saves.
    pub(super) fn with_plain_weights(&mut self, call: &Call, encoding: Option<Encoding>) -> Option<Call> {
        let (input, weights) = (&call.inputs[0], &call.inputs[1]);
        let dtype = self.dtype(input);
        let is_plain = encoding.is_none() && self.dtype(weights) == dtype;
        let is_layer = self.buffers[weights.buffer].is_weights && weights.layout.rank() == 2;
        let holds_them = dtype == DType::F32 || dtype == DType::BF16 && self.options.approximates;
        if is_plain || !is_layer || !holds_them || input.layout.shape[0] <= FEW_ROWS {
            return None;
        }
        // The copy lies as the weights do.
        let is_transposed = weights.layout.strides[0] == 1;
        let order = if is_transposed { [1, 0] } else { [0, 1] };
        let stored = weights.with_layout(weights.layout.permuted(&order));
        let copy = self.temporary(&stored.layout.shape, dtype);
        match encoding {
            Some(encoding) => self.decode(&stored.blocks(encoding), encoding, &copy),
            None => self.cast(&stored, &copy),
        }
        let copy = copy.with_layout(Layout::dense(&stored.layout.shape).permuted(&order));
        Some(Call { routine: Routine::Matmul(None), inputs: vec![input.clone(), copy], ..call.clone() })
    }

    fn cast(&mut self, from: &Access, to: &Access) {
        let mut pass = copying(from, to.clone(), &self.buffers);
        pass.steps
            .push(Step { action: Action::Apply(Elementwise::Cast, smallvec![0]), dtype: self.dtype(to) });
        pass.stores[0].0 = 1;
        self.loops(1, vec![pass]);
    }
}

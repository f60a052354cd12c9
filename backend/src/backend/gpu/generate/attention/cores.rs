//! Launches of `core_attention.cuh`.

use super::{Backward, Heads};
use crate::backend::gpu::cost::Unit;
use crate::backend::gpu::generate::source::{Header, TENSOR_CORES};
use crate::backend::gpu::generate::{Generator, VECTOR_BYTES};
use crate::ir::DType;
use crate::ir::plan::Access;

const HEADER: Header =
    Header { text: include_str!("../headers/core_attention.cuh"), uses: &[&super::RULES, &TENSOR_CORES] };

const WARPS: usize = 4;
/// The side of what an instruction multiplies, and so the rows that a warp owns.
const SIDE: usize = 16;
/// A wider head would not stay in registers.
const WIDEST: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    Attend,
    OfQueries,
    OfKeys,
}

impl Pass {
    /// The most rows of a tile with which a thread spills no register.
    fn streamed(self, features: usize, has_options: bool) -> usize {
        let most = match self {
            Self::Attend | Self::OfQueries if features <= 64 => 64,
            Self::Attend | Self::OfQueries => 32,
            Self::OfKeys if features <= 64 => 32,
            Self::OfKeys => SIDE,
        };
        if has_options { (most / 2).max(SIDE) } else { most }
    }
}

impl Generator<'_> {
    pub(super) fn cores_take(&mut self, heads: Heads, results: &[Access]) -> bool {
        let fits =
            |width: usize| width <= WIDEST && (width * DType::BF16.size()).is_multiple_of(VECTOR_BYTES);
        // It rounds the weights, and its powers are approximate.
        self.options.abilities.has_tensor_cores()
            && self.options.approximates
            && fits(heads.width)
            && fits(heads.value_width)
            && results.iter().all(|result| self.dtype(result) == DType::BF16 && self.has_aligned_rows(result))
    }

    fn has_aligned_rows(&mut self, matrices: &Access) -> bool {
        let outer = matrices.layout.leading(matrices.layout.rank() - 1).coalesced();
        matrices.layout.innermost().1 == 1 && self.is_aligned(matrices, outer.strides, VECTOR_BYTES)
    }

    /// Each of `matrices`, or a copy whose rows are aligned.
    fn with_aligned_rows<const N: usize>(&mut self, matrices: [&Access; N]) -> [Access; N] {
        matrices.map(
            |matrices| if self.has_aligned_rows(matrices) { matrices.clone() } else { self.copied(matrices) },
        )
    }

    /// The `Rows` of the matrix `batch`, or only those that the rules count as keys.
    fn rows(&mut self, matrices: &Access, are_counted: bool) -> String {
        let rank = matrices.layout.rank();
        let &[rows, width] = matrices.layout.shape.last_chunk().expect("a matrix");
        format!(
            "Rows<I>{{{} + {}, {}, {}, {width}}}",
            self.pointer(matrices),
            self.distance(&matrices.layout.leading(rank - 2), "batch"),
            matrices.layout.strides[rank - 2],
            if are_counted { "rules.keys".to_owned() } else { rows.to_string() },
        )
    }

    pub(super) fn attend_on_cores(&mut self, heads: Heads, out: &Access, softmaxes: Option<&Access>) {
        let inputs = self.with_aligned_rows([0, 1, 2].map(|at| &heads.inputs[at]));
        let operands = [self.rows(out, false), self.softmaxes(softmaxes)];
        self.on_cores(heads, &inputs, Pass::Attend, &operands);
    }

    pub(super) fn gradients_on_cores(&mut self, heads: Heads, backward: &Backward) {
        let &Backward { softmaxes, summary, gradients, .. } = backward;
        let inputs = self.with_aligned_rows([0, 1, 2].map(|at| &heads.inputs[at]));
        let [d_out, out] = &self.with_aligned_rows([backward.d_out, backward.out]);
        let [a, b, c] = [d_out, out, &gradients[0]].map(|matrices| self.rows(matrices, false));
        let operands = [a, b, c, self.matrix(softmaxes), self.matrix(summary)];
        self.on_cores(heads, &inputs, Pass::OfQueries, &operands);
        let [a, b, c] = [d_out, &gradients[1], &gradients[2]].map(|matrices| self.rows(matrices, false));
        let operands = [a, b, c, self.matrix(summary)];
        self.on_cores(heads, &inputs, Pass::OfKeys, &operands);
    }

    fn on_cores(&mut self, heads: Heads, [q, k, v]: &[Access; 3], pass: Pass, operands: &[String]) {
        let Heads { options, count, .. } = heads;
        let features = heads.width.max(heads.value_width).next_multiple_of(SIDE);
        let streamed = pass.streamed(
            features,
            options.has_mask || options.has_bias || options.soft_cap.is_some() || options.dropout.is_some(),
        );
        let (method, products, rows) = match pass {
            Pass::Attend => ("attend", 2, heads.queries),
            Pass::OfQueries => ("of_queries", 3, heads.queries),
            Pass::OfKeys => ("of_keys", 4, heads.keys),
        };
        let tiles = rows.div_ceil(WARPS * SIDE);
        // Under causality, the blocks with the most work come first.
        let tile = if pass == Pass::OfKeys {
            format!("block / {count}")
        } else {
            format!("({} - block / {count})", tiles - 1)
        };
        let stage_bytes = streamed * (2 * (features + 8) * DType::BF16.size() + 3 * size_of::<f32>());
        self.share(2 * stage_bytes);
        let body = format!(
            "const I batch = block % {count};\n{}const CoreHead<{WARPS}, {features}, {streamed}, I, R> head = {{{},\n{},\n{}, rules}};\n\
             static_assert(sizeof(decltype(head)::Stage) == {stage_bytes});\nhead.{method}({tile} * {},\n{});",
            self.rules(heads),
            self.rows(q, false),
            self.rows(k, true),
            self.rows(v, true),
            WARPS * SIDE,
            operands.join(",\n"),
        );
        self.include(&HEADER);
        self.function.alone_with = Some(WARPS * 32);
        (self.function.operations, self.function.unit) = (heads.operations(products), Unit::Half);
        self.launch(count * tiles, &body);
    }
}

//! Launches of `core_attention.cuh`.

use super::tiling::{Pass, Tiling};
use super::{Backward, Heads};
use crate::backend::gpu::cost::Unit;
use crate::backend::gpu::generate::source::{Header, TENSOR_CORES};
use crate::backend::gpu::generate::{Generator, VECTOR_BYTES};
use crate::ir::DType;
use crate::ir::plan::Access;

const TILES: Header = Header { text: include_str!("../headers/core_tiles.cuh"), uses: &[&TENSOR_CORES] };
const WGMMA: Header = Header { text: include_str!("../headers/wgmma.cuh"), uses: &[] };
const WARPGROUP_TILES: Header =
    Header { text: include_str!("../headers/warpgroup_tiles.cuh"), uses: &[&TILES, &WGMMA] };
const HEADER: Header =
    Header { text: include_str!("../headers/core_attention.cuh"), uses: &[&super::RULES, &TILES] };

/// The sums of a wider head would not stay in registers.
const WIDEST: usize = 256;
/// Up to here, those of a key and of a value fit together.
const WIDEST_PAIR: usize = 128;
/// What the blocks that run together may stream, so that it comes from memory once and then from the second-level cache.
const CACHED_BYTES: f64 = 9e6;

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
        let &Backward { softmaxes, gradients, .. } = backward;
        let inputs = self.with_aligned_rows([0, 1, 2].map(|at| &heads.inputs[at]));
        let [d_out, out] = &self.with_aligned_rows([backward.d_out, backward.out]);
        let summary_len = 3 * heads.queries.next_multiple_of(VECTOR_BYTES / size_of::<f32>());
        let summaries = self.temporary(&[heads.count, summary_len], DType::F32);
        let summary = |this: &mut Self| format!("{} + batch * {summary_len}", this.pointer(&summaries));

        let mut operands = [d_out, out, &gradients[0]].map(|matrices| self.rows(matrices, false)).to_vec();
        operands.extend([self.matrix(softmaxes), summary(self)]);
        self.on_cores(heads, &inputs, Pass::OfQueries, &operands);

        let is_wide = heads.width.max(heads.value_width) > WIDEST_PAIR;
        let parts: &[_] = if is_wide { &[(true, false), (false, true)] } else { &[(true, true)] };
        for &(keys, values) in parts {
            let mut operands =
                [d_out, &gradients[1], &gradients[2]].map(|matrices| self.rows(matrices, false)).to_vec();
            operands.push(summary(self));
            self.on_cores(heads, &inputs, Pass::OfKeys { keys, values }, &operands);
        }
    }

    /// The number of blocks, and a statement that gives each its `batch` and its `tile` of `owned` rows.
    ///
    /// The grid goes through the heads a few at a time. Among those, the tiles with the most work under causality come first.
    fn grid(&self, heads: Heads, pass: Pass, owned: usize) -> (usize, String) {
        let count = heads.count;
        let owns_keys = matches!(pass, Pass::OfKeys { .. });
        let (rows, streamed_bytes) = if owns_keys {
            // The result's gradient is about as large as the queries.
            (heads.keys, 2.0 * self.bytes(&heads.inputs[..1]))
        } else {
            (heads.queries, self.bytes(&heads.inputs[1..3]))
        };
        let most_together = ((CACHED_BYTES / streamed_bytes * count as f64) as usize).min(count);
        let together = (1..=most_together).rfind(|&together| count.is_multiple_of(together)).unwrap_or(1);
        let tiles = rows.div_ceil(owned);
        let turn = format!("block / {together} % {tiles}");
        let tile = if owns_keys { turn } else { format!("{} - {turn}", tiles - 1) };
        let batch = format!("block / {together} / {tiles} * {together} + block % {together}");
        (count * tiles, format!("const I batch = {batch}, tile = {tile};\n"))
    }

    fn on_cores(&mut self, heads: Heads, [q, k, v]: &[Access; 3], pass: Pass, operands: &[String]) {
        let options = heads.options;
        let has_options = options.has_mask
            || options.has_bias
            || options.soft_cap.is_some()
            || options.dropout.is_some()
            || f64::from_bits(options.scale) <= 0.0;
        let width = heads.width.max(heads.value_width);
        let mut tiling = Tiling::new(self.options.abilities, pass, width, has_options, options.has_documents);
        // The tightest tiling has no register for a number of keys that is not a constant.
        if options.has_lengths {
            tiling.resident = tiling.resident.min(3);
        }
        let Tiling { features, warps, strips, streamed, in_registers, .. } = tiling;
        let (method, products) = match pass {
            Pass::Attend => ("attend".to_owned(), 2),
            Pass::OfQueries => ("of_queries".to_owned(), 3),
            Pass::OfKeys { keys, values } => {
                (format!("of_keys<{keys}, {values}>"), 1 + 2 * usize::from(keys) + usize::from(values))
            }
        };
        let (blocks, position) = self.grid(heads, pass, tiling.owned());
        let shared_bytes = tiling.shared_bytes(pass);
        // The `break` tells the compiler that a block takes one turn, so it keeps no addresses in registers for the next.
        let body = format!(
            "{position}{}\
             typedef CoreHead<{}<{warps}, {strips}, {features}>, {streamed}, {in_registers}, I, R> Head;\n\
             static_assert(sizeof(Head::Shared<{}>) == {shared_bytes});\n\
             const Head head = {{{},\n{},\n{}, rules}};\nhead.{method}(tile * Head::OWNED,\n{});\n\
             if (block_step >= {blocks}) break;",
            self.rules(heads),
            if tiling.uses_wgmma { "WarpgroupTiles" } else { "WarpTiles" },
            pass.owned_tiles(),
            self.rows(q, false),
            self.rows(k, true),
            self.rows(v, true),
            operands.join(",\n"),
        );
        if tiling.uses_wgmma {
            self.include(&WARPGROUP_TILES);
        }
        self.include(&HEADER);
        self.share(shared_bytes);
        self.function.alone_with = Some(warps * 32);
        self.function.resident = Some(tiling.resident);
        (self.function.operations, self.function.unit) = (heads.operations(products), Unit::Half);
        self.launch(blocks, &body);
    }
}

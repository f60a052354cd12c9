//! Launches of `tiled_attention.cuh`, which takes any operands on any GPU.

use super::{Backward, Heads};
use crate::backend::gpu::generate::matmul::{SIDE, tile_rows};
use crate::backend::gpu::generate::source::{Header, TILES};
use crate::backend::gpu::generate::{Generator, TILE, WIDEST};
use crate::ir::DType;
use crate::ir::plan::Access;

const HEADER: Header =
    Header { text: include_str!("../headers/tiled_attention.cuh"), uses: &[&TILES, &super::RULES] };

/// One launch: each block calls `method` for a tile of `rows`, and for a span of the `features`.
struct Pass<'a> {
    method: &'a str,
    products: usize,
    rows: usize,
    tile: usize,
    features: Option<usize>,
}

impl<'a> Pass<'a> {
    fn by_queries(heads: Heads, method: &'a str, products: usize, features: Option<usize>) -> Self {
        Self { method, products, rows: heads.queries, tile: tile_rows(heads.queries), features }
    }
}

impl Generator<'_> {
    pub(super) fn attend_in_tiles(&mut self, heads: Heads, out: &Access, softmaxes: Option<&Access>) {
        let operands = [self.matrix(out), self.softmaxes(softmaxes)];
        self.over_heads(heads, Pass::by_queries(heads, "attend", 2, Some(heads.value_width)), &operands);
    }

    pub(super) fn gradients_in_tiles(&mut self, heads: Heads, backward: &Backward) {
        let &Backward { d_out, out, softmaxes, gradients } = backward;
        // Three numbers for each query, which one launch leaves for the next.
        let summary = &self.temporary(&[heads.count, heads.queries, 3], DType::F32);
        let operands = [d_out, out, softmaxes, summary].map(|operand| self.matrix(operand));
        self.over_heads(heads, Pass::by_queries(heads, "summarize", 0, None), &operands);
        let operands = [d_out, summary, &gradients[0]].map(|operand| self.matrix(operand));
        self.over_heads(heads, Pass::by_queries(heads, "of_queries", 3, Some(heads.width)), &operands);
        let operands = [d_out, summary, &gradients[1], &gradients[2]].map(|operand| self.matrix(operand));
        let features = Some(heads.width.max(heads.value_width));
        self.over_heads(
            heads,
            Pass { method: "of_keys", products: 4, rows: heads.keys, tile: TILE, features },
            &operands,
        );
    }

    fn over_heads(&mut self, heads: Heads, pass: Pass, operands: &[String]) {
        let Heads { queries, width, value_width, .. } = heads;
        let span = pass.features.map_or(1, |features| features.next_multiple_of(SIDE).min(WIDEST));
        let tiles = pass.rows.div_ceil(pass.tile);
        let spans = pass.features.unwrap_or(1).div_ceil(span);
        let [q, k, v] = [0, 1, 2].map(|input| self.matrix(&heads.inputs[input]));
        let (features, first) = match pass.features {
            Some(_) => (format!("<{}>", span / SIDE), format!("block % {spans} * {span}, ")),
            None => Default::default(),
        };
        self.include(&HEADER);
        self.function.operations = heads.operations(pass.products);
        let body = format!(
            "const I batch = block / {spans} / {tiles};\n{}auto q = {q};\nauto k = {k};\nauto v = {v};\n\
             Head<{}, I, decltype(q), decltype(k), decltype(v), R> head =\n\
             {{{queries}, rules.keys, {width}, {value_width}, q, k, v, rules, {}, (f32 (*)[TILE + 1])SHARED(f32, {})}};\n\
             head.{}{features}(block / {spans} % {tiles} * {}, {first}{});",
            self.rules(heads),
            tile_rows(queries) / SIDE,
            self.stage(DType::F32),
            self.share(TILE * (TILE + 1) * size_of::<f32>()),
            pass.method,
            pass.tile,
            operands.join(",\n"),
        );
        self.launch(heads.count * tiles * spans, &body);
    }
}

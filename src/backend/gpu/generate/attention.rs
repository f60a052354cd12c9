//! Launches of the tiled attention in `tiles.cuh`.

use super::elements::constant;
use super::{Generator, TILE, WIDEST};
use crate::ir::plan::{Access, Call};
use crate::ir::{Attention, DType, Scalar};

/// The rows or columns of a tile that have a thread each.
pub(super) const SIDE: usize = 16;

fn sizes(access: &Access) -> [usize; 2] {
    *access.layout.shape.last_chunk().expect("a matrix")
}

/// How many rows a tile takes of this many.
pub(super) fn tile_rows(rows: usize) -> usize {
    rows.next_multiple_of(SIDE).min(TILE)
}

/// One launch: each block calls `method` for a tile of `rows`, and for a span of the `features`.
struct Pass<'a> {
    method: &'a str,
    rows: usize,
    tile: usize,
    features: Option<usize>,
    operands: &'a [&'a Access],
}

impl Generator<'_> {
    /// A function from a row and a column to that element of the matrix `batch`.
    fn matrix(&mut self, access: &Access) -> String {
        let [rows, cols] = sizes(access);
        let dtype = self.dtype(access);
        let pointer = self.pointer(access);
        let distance = self.in_matrix(&access.layout, rows, cols);
        format!("[=](I row, I col) -> {dtype}& {{ return {pointer}[{distance}]; }}")
    }

    pub(super) fn attention(&mut self, call: &Call, kind: Attention) {
        let [rows, features] = sizes(&call.outputs[0]);
        let operands: Vec<&Access> = call.outputs.iter().collect();
        let pass = Pass {
            method: "attend",
            rows,
            tile: tile_rows(rows),
            features: Some(features),
            operands: &operands,
        };
        self.over_heads(&call.inputs, kind, pass);
    }

    /// The scores are computed again for the queries and for the keys, which so need no atomics.
    pub(super) fn attention_gradients(&mut self, call: &Call, kind: Attention) {
        let ([d_out, out, softmaxes], inputs) = call.inputs.split_first_chunk().expect("there are inputs");
        let [d_q, d_k, d_v] = [0, 1, 2].map(|part| &call.outputs[part]);
        let [queries, width] = sizes(d_q);
        let [keys, value_width] = sizes(d_v);
        let summary = &self.temporary(&[d_q.layout.len() / queries / width, queries, 3], DType::F32);
        let by_queries = |method, features, operands| Pass {
            method,
            rows: queries,
            tile: tile_rows(queries),
            features,
            operands,
        };
        let from_forward = [d_out, out, softmaxes, summary];
        let operands = [d_out, summary, d_q];
        self.over_heads(inputs, kind, by_queries("summarize", None, &from_forward));
        self.over_heads(inputs, kind, by_queries("of_queries", Some(width), &operands));
        let features = Some(width.max(value_width));
        let operands = &[d_out, summary, d_k, d_v];
        self.over_heads(inputs, kind, Pass { method: "of_keys", rows: keys, tile: TILE, features, operands });
    }

    fn over_heads(&mut self, inputs: &[Access], kind: Attention, pass: Pass) {
        let [queries, width] = sizes(&inputs[0]);
        let [keys, value_width] = sizes(&inputs[2]);
        let span = pass.features.map_or(1, |features| features.next_multiple_of(SIDE).min(WIDEST));
        let products = match pass.method {
            "attend" => 2.0,
            "of_queries" => 3.0,
            "of_keys" => 4.0,
            _ => 0.0,
        };
        let visible = if kind.causal { 0.5 } else { 1.0 };
        self.function.operations = 2.0 * products * visible * inputs[0].layout.len() as f64 * keys as f64;
        let tiles = pass.rows.div_ceil(pass.tile);
        let spans = pass.features.unwrap_or(1).div_ceil(span);
        let [q, k, v] = [0, 1, 2].map(|input| self.matrix(&inputs[input]));
        let optional = kind.inputs(inputs);
        let mask =
            optional.mask.map_or_else(|| "[](I, I) { return true; }".to_owned(), |mask| self.matrix(mask));
        let keys = match optional.lengths {
            Some(lengths) => format!("(I)smaller({}(0, 0), {keys}u)", self.matrix(lengths)),
            None => keys.to_string(),
        };
        let operands: Vec<String> = pass.operands.iter().map(|operand| self.matrix(operand)).collect();
        let (features, first) = match pass.features {
            Some(_) => (format!("<{}>", span / SIDE), format!("block % {spans} * {span}, ")),
            None => Default::default(),
        };
        self.declare("__shared__ Stage<f32> stage;\n__shared__ f32 scores[TILE][TILE + 1];");
        let body = format!(
            "const I batch = block / {spans} / {tiles};\n\
             auto q = {q};\nauto k = {k};\nauto v = {v};\nauto mask = {mask};\nconst I keys = {keys};\n\
             Head<{}, I, decltype(q), decltype(k), decltype(v), decltype(mask)> head =\n\
             {{{queries}, keys, {width}, {value_width}, {}, {}, q, k, v, mask, stage, scores}};\n\
             head.{}{features}(block / {spans} % {tiles} * {}, {first}{});",
            tile_rows(queries) / SIDE,
            kind.causal,
            constant(Scalar::Float(f64::from_bits(kind.scale)), DType::F32),
            pass.method,
            pass.tile,
            operands.join(",\n"),
        );
        self.launch(inputs[0].layout.len() / queries / width * tiles * spans, &body);
    }
}

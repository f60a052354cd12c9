//! Attention and its gradients, on the matmul's micro-kernels.
//!
//! A thread holds the scores of one block of queries for one span of keys, so its memory grows with neither. From
//! span to span the softmax is carried online. The backward pass computes the scores again.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Head` states")]

mod block;
mod softmax;

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use block::{Block, QUERY_BLOCK, Rooms};
use softmax::{GROUP, Running};

use super::chunk::{chunks, even_size, nth_chunk};
use super::matmul::{Ahead, Batched, HasKernels, Kernels, Matrix, Product, STRIP, Sliced};
use super::scratch::{Need, Scratch, padded};
use super::{Frame, Isa};
use crate::ir::Attention;
use crate::ir::plan::{Call, Routine};

/// The most keys that are packed at once. Past one span, the backward pass costs two more products of its five.
const KEY_SPAN: usize = 4096;
/// The queries that make up for packing the keys again.
const TASK_QUERIES: usize = 8 * QUERY_BLOCK;
/// Up to this many queries, as in decoding, packing the keys cannot pay.
const FEW_QUERIES: usize = 2;
/// The keys whose scores one such query holds at once.
const UNPACKED_SPAN: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Unpacked,
    Forward,
    Backward,
}

/// A `Routine::Attention` or `Routine::AttentionGrad`, ready to run.
pub(super) struct Kernel {
    kind: Attention,
    route: Route,
    /// The result's gradient.
    d_out: Option<Batched>,
    /// Queries, keys, values, and a mask or a limit if there is one.
    inputs: Vec<Batched>,
    outputs: Vec<Batched>,
    isa: Isa,
    kernels: Kernels<f32>,
}

impl Kernel {
    pub fn new(call: &Call, kind: Attention, isa: Isa) -> Self {
        let mut inputs: Vec<Batched> = call.inputs.iter().map(Batched::new).collect();
        let d_out = matches!(call.routine, Routine::AttentionGrad(_)).then(|| inputs.remove(0));
        let has_mask = inputs.len() > 3 && !kind.limited;
        let route = if d_out.is_some() {
            Route::Backward
        } else if inputs[0].rows <= FEW_QUERIES
            && !has_mask
            && inputs[..3].iter().all(Batched::has_dense_rows)
        {
            Route::Unpacked
        } else {
            Route::Forward
        };
        let outputs = call.outputs.iter().map(Batched::new).collect();
        Self { kind, route, d_out, inputs, outputs, isa, kernels: f32::kernels(isa) }
    }

    /// The tasks of one head. The backward pass has one, since all queries add to the keys' gradients.
    fn parts(&self) -> usize {
        if self.route == Route::Forward { self.inputs[0].rows.div_ceil(TASK_QUERIES) } else { 1 }
    }

    fn rooms(&self) -> Rooms {
        let widest = self.inputs[0].cols.max(self.inputs[2].cols);
        Rooms::new(
            self.inputs[1].rows.min(KEY_SPAN),
            widest,
            self.kernels.panel,
            self.route == Route::Backward,
        )
    }

    pub fn scratch(&self) -> Need {
        let bytes_per_task = match self.route {
            Route::Unpacked => padded::<f32>(UNPACKED_SPAN) + padded::<f32>(self.inputs[2].cols),
            Route::Forward | Route::Backward => self.rooms().bytes(),
        };
        Need { bytes_per_task, tasks: self.outputs[0].count() * self.parts() }
    }

    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, frame: &Frame) {
        frame.scratch.for_each(self.scratch(), |task, scratch| {
            let index = task / self.parts();
            let head = self.head(index, frame);
            let output = |part: usize| self.outputs[part].matrix::<f32>(frame, index);
            match &self.d_out {
                Some(d_out) => {
                    let block = Block::new(&head, self.rooms(), scratch);
                    backward(&head, block, d_out.matrix(frame, index), [0, 1, 2].map(output));
                }
                None if self.route == Route::Unpacked => forward_unpacked(&head, scratch, output(0)),
                None => {
                    let queries = nth_chunk(task % self.parts(), TASK_QUERIES, head.queries);
                    forward(&head, Block::new(&head, self.rooms(), scratch), queries, output(0));
                }
            }
        });
    }

    unsafe fn head(&self, index: usize, frame: &Frame) -> Head {
        let [q, k, v, fourth @ ..] = &self.inputs[..] else { unreachable!("attention has three operands") };
        let limit = fourth
            .first()
            .filter(|_| self.kind.limited)
            .map(|limit| *limit.matrix::<u32>(frame, index).start);
        Head {
            q: q.matrix(frame, index),
            k: k.matrix(frame, index),
            v: v.matrix(frame, index),
            mask: fourth.first().filter(|_| !self.kind.limited).map(|mask| mask.matrix(frame, index)),
            causal: self.kind.causal,
            queries: q.rows,
            keys: limit.map_or(k.rows, |limit| k.rows.min(limit as usize)),
            width: q.cols,
            value_width: v.cols,
            isa: self.isa,
            kernels: self.kernels,
        }
    }
}

/// One head of one batch entry. What takes one requires what `Frame` does, and outputs that are this task's alone.
struct Head {
    q: Matrix<f32>,
    k: Matrix<f32>,
    v: Matrix<f32>,
    mask: Option<Matrix<bool>>,
    causal: bool,
    queries: usize,
    keys: usize,
    width: usize,
    value_width: usize,
    isa: Isa,
    kernels: Kernels<f32>,
}

impl Head {
    /// The end of the keys that causality lets `query` see.
    #[inline(always)]
    fn horizon(&self, query: usize) -> usize {
        if self.causal { (query + 1 + self.keys).saturating_sub(self.queries) } else { self.keys }
    }

    fn scale(&self) -> f32 {
        (self.width as f32).sqrt().recip()
    }

    /// The keys that any of `queries` may see, a span at a time.
    fn spans(&self, queries: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        chunks(0..self.horizon(queries.end - 1), KEY_SPAN)
    }
}

fn blocks(queries: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    chunks(queries.clone(), even_size(queries.len(), QUERY_BLOCK, STRIP))
}

unsafe fn fill_with_zeros(matrix: Matrix<f32>, rows: Range<usize>, cols: usize) {
    rows.for_each(|row| matrix.at(row, 0).write_bytes(0, cols));
}

/// `queries` are at most `TASK_QUERIES`.
unsafe fn forward(head: &Head, mut block: Block, queries: Range<usize>, out: Matrix<f32>) {
    let mut softmaxes = [Running::START; TASK_QUERIES];
    if head.spans(&queries).next().is_none() {
        fill_with_zeros(out, queries.clone(), head.value_width);
    }
    for span in head.spans(&queries) {
        block.enter_span(span.clone());
        let keys = block.pack_columns(0, head.k, head.width);
        let values = block.pack_rows(1, head.v, head.value_width);
        for rows in blocks(&queries) {
            let softmaxes = &mut softmaxes[rows.start - queries.start..][..rows.len()];
            let out = out.from(rows.start, 0);
            block.score_queries(rows, keys);
            block.extend_softmax(softmaxes);
            if span.start > 0 {
                for (row, softmax) in softmaxes.iter().enumerate() {
                    let earlier = from_raw_parts_mut(out.at(row, 0), head.value_width);
                    earlier.iter_mut().for_each(|value| *value *= softmax.earlier_share);
                }
            }
            block.mix(block.weights, values, out, head.value_width);
        }
    }
}

/// A query at a time, for contiguous rows and no mask.
unsafe fn forward_unpacked(head: &Head, mut scratch: Scratch, out: Matrix<f32>) {
    let weights = Matrix::row_major(scratch.take::<f32>(UNPACKED_SPAN), UNPACKED_SPAN);
    let later = Matrix::row_major(scratch.take::<f32>(head.value_width), head.value_width);
    let product = |a: Matrix<f32>, b: Matrix<f32>, c: Matrix<f32>, depth: usize, cols: usize| {
        let [a, b] = [a, b].map(|first| Sliced { first, step: 0 });
        Product { a, b, c, rows: 1, depth, cols, accumulate: false, ahead: Ahead::NOTHING }
    };
    fill_with_zeros(out, 0..head.queries, head.value_width);
    for query in 0..head.queries {
        let mut softmax = Running::START;
        for span in chunks(0..head.horizon(query), UNPACKED_SPAN) {
            let keys = head.k.from(span.start, 0).transposed();
            (head.kernels.dots)(&product(head.q.from(query, 0), keys, weights, head.width, span.len()));
            let padded_len = span.len().next_multiple_of(GROUP);
            (span.len()..padded_len).for_each(|key| weights.at(0, key).write(f32::NEG_INFINITY));
            head.isa.vectorize(
                #[inline(always)]
                |machine| {
                    softmax.extend(from_raw_parts_mut(weights.start, padded_len), head.scale(), machine)
                },
            );
            let sums = if span.start == 0 { out.from(query, 0) } else { later };
            (head.kernels.row_sums)(&product(
                weights,
                head.v.from(span.start, 0),
                sums,
                span.len(),
                head.value_width,
            ));
            for col in (0..head.value_width).filter(|_| span.start > 0) {
                *out.at(query, col) = *out.at(query, col) * softmax.earlier_share + *later.at(0, col);
            }
        }
    }
}

unsafe fn backward(head: &Head, mut block: Block, d_out: Matrix<f32>, gradients: [Matrix<f32>; 3]) {
    let [d_q, d_k, d_v] = gradients;
    fill_with_zeros(d_k, 0..head.keys, head.width);
    fill_with_zeros(d_v, 0..head.keys, head.value_width);
    // Within one span, a block's own scores give its whole softmax, and the keys are packed just once.
    let is_one_span = head.keys <= KEY_SPAN;
    for queries in chunks(0..head.queries, if is_one_span { head.queries } else { TASK_QUERIES }) {
        let whole = (!is_one_span).then(|| whole_softmaxes(head, &mut block, queries.clone(), d_out));
        if head.spans(&queries).next().is_none() {
            fill_with_zeros(d_q, queries.clone(), head.width);
        }
        for span in head.spans(&queries) {
            block.enter_span(span.clone());
            let keys = block.pack_columns(0, head.k, head.width);
            let values = block.pack_columns(1, head.v, head.value_width);
            let key_rows = block.pack_rows(2, head.k, head.width);
            for rows in blocks(&queries) {
                let mut own = [Running::START; QUERY_BLOCK];
                block.score_queries(rows.clone(), keys);
                block.score(d_out.from(rows.start, 0), head.value_width, values, block.d_scores);
                let softmaxes = match &whole {
                    Some(whole) => block.apply_softmax(&whole[rows.start - queries.start..]),
                    None => block.extend_softmax_and_mean(&mut own),
                };
                block.through_softmax(softmaxes);
                block.mix(block.d_scores, key_rows, d_q.from(rows.start, 0), head.width);
                block.add_to_keys(block.d_scores, head.q.from(rows.start, 0), d_k, head.width);
                block.add_to_keys(block.weights, d_out.from(rows.start, 0), d_v, head.value_width);
            }
        }
    }
}

/// The softmax of each of `queries` over all spans, with the mean of its weights' gradients.
unsafe fn whole_softmaxes(
    head: &Head,
    block: &mut Block,
    queries: Range<usize>,
    d_out: Matrix<f32>,
) -> [Running; TASK_QUERIES] {
    let mut softmaxes = [Running::START; TASK_QUERIES];
    for span in head.spans(&queries) {
        block.enter_span(span);
        let keys = block.pack_columns(0, head.k, head.width);
        let values = block.pack_columns(1, head.v, head.value_width);
        for rows in blocks(&queries) {
            block.score_queries(rows.clone(), keys);
            block.score(d_out.from(rows.start, 0), head.value_width, values, block.d_scores);
            block.extend_softmax_and_mean(&mut softmaxes[rows.start - queries.start..]);
        }
    }
    softmaxes
}

//! Attention and its gradients, on the matmul's micro-kernels.
//!
//! A thread holds the scores of one block of queries for one span of keys, so its memory grows with neither. From
//! span to span the softmax is carried online. The backward pass computes the scores again, and takes each softmax's
//! shift and sum from the forward pass.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Head` states")]

mod block;
mod head;
mod softmax;

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use block::{Block, Forward, QUERY_BLOCK, ScratchSizes};
use head::{Head, has_plain_scores};
use softmax::{GROUP, Running};

use super::batched::Batched;
use super::chunk::{chunks, even_size, nth_chunk};
use super::matmul::{HasKernels, Kernels};
use super::operands::{Ahead, Matrix, Product, STRIP, Sliced};
use super::scratch::{Need, Scratch, padded};
use super::{Frame, Isa};
use crate::ir::plan::{Access, Call, Routine};
use crate::ir::{Attention, AttentionInputs};

/// The most keys that are packed at once.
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
    options: Attention,
    route: Route,
    /// For the backward pass: the result's gradient, the result and the softmaxes.
    from_forward: Vec<Batched>,
    inputs: Vec<Batched>,
    outputs: Vec<Batched>,
    isa: Isa,
    kernels: Kernels<f32>,
}

impl Kernel {
    pub fn new(call: &Call, options: Attention, isa: Isa) -> Self {
        let is_backward = matches!(call.routine, Routine::AttentionGrad(_));
        // The halves of the random key have no axes.
        let batched = |input: &Access| match input.layout.rank() {
            0 => Batched::new(&input.with_layout(input.layout.expand(&[1, 1]))),
            _ => Batched::new(input),
        };
        let mut from_forward: Vec<Batched> = call.inputs.iter().map(batched).collect();
        let inputs = from_forward.split_off(if is_backward { Attention::GRAD_INPUTS } else { 0 });
        let is_plain = has_plain_scores(&options) && !options.has_mask && options.dropout.is_none();
        let route = if is_backward {
            Route::Backward
        } else if inputs[0].rows <= FEW_QUERIES && is_plain && inputs[..3].iter().all(Batched::has_dense_rows)
        {
            Route::Unpacked
        } else {
            Route::Forward
        };
        let outputs = call.outputs.iter().map(Batched::new).collect();
        Self { options, route, from_forward, inputs, outputs, isa, kernels: f32::kernels(isa) }
    }

    /// The tasks of one head. The backward pass has one, since all queries add to the keys' gradients.
    fn parts(&self) -> usize {
        if self.route == Route::Forward { self.inputs[0].rows.div_ceil(TASK_QUERIES) } else { 1 }
    }

    fn scratch_sizes(&self) -> ScratchSizes {
        let widest = self.inputs[0].cols.max(self.inputs[2].cols);
        ScratchSizes::new(
            self.inputs[1].rows.min(KEY_SPAN),
            widest,
            self.kernels.panel,
            self.route == Route::Backward,
        )
    }

    pub fn scratch(&self) -> Need {
        let bytes_per_task = match self.route {
            Route::Unpacked => padded::<f32>(UNPACKED_SPAN) + padded::<f32>(self.inputs[2].cols),
            Route::Forward | Route::Backward => self.scratch_sizes().bytes(),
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
            let softmaxes = || (self.outputs.len() > 1).then(|| output(1));
            let block = || Block::new(&head, self.scratch_sizes(), scratch);
            match self.route {
                Route::Unpacked => forward_unpacked(&head, scratch, output(0), softmaxes()),
                Route::Forward => {
                    let queries = nth_chunk(task % self.parts(), TASK_QUERIES, head.queries);
                    forward(&head, block(), queries, output(0), softmaxes());
                }
                Route::Backward => {
                    let [d_out, out, softmaxes] =
                        [0, 1, 2].map(|at| self.from_forward[at].matrix(frame, index));
                    let all_keys = self.inputs[1].rows;
                    backward(
                        &head,
                        block(),
                        Forward { d_out, out, softmaxes },
                        all_keys,
                        [0, 1, 2].map(output),
                    );
                }
            }
        });
    }

    unsafe fn head(&self, index: usize, frame: &Frame) -> Head {
        let inputs = self.options.inputs(&self.inputs);
        let floats = |input: &Batched| input.matrix::<f32>(frame, index);
        let sizes = [inputs.q.rows, inputs.k.rows, inputs.q.cols, inputs.v.cols];
        let inputs = AttentionInputs {
            q: floats(inputs.q),
            k: floats(inputs.k),
            v: floats(inputs.v),
            mask: inputs.mask.map(|mask| mask.matrix::<bool>(frame, index).cast()),
            lengths: inputs.lengths.map(floats),
            bias: inputs.bias.map(floats),
            random_key: inputs.random_key.map(|halves| halves.map(|half| half.matrix(frame, 0))),
        };
        Head::new(&self.options, inputs, index, sizes, (self.isa, self.kernels))
    }
}

fn blocks(queries: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    chunks(queries.clone(), even_size(queries.len(), QUERY_BLOCK, STRIP))
}

unsafe fn fill_with_zeros(matrix: Matrix<f32>, rows: Range<usize>, cols: usize) {
    rows.for_each(|row| matrix.at(row, 0).write_bytes(0, cols));
}

unsafe fn keep(softmaxes: Option<Matrix<f32>>, query: usize, softmax: &Running) {
    if let Some(to) = softmaxes {
        to.at(query, 0).write(if softmax.sum == 0.0 { 0.0 } else { softmax.shift });
        to.at(query, 1).write(softmax.sum);
    }
}

/// `queries` are at most `TASK_QUERIES`.
unsafe fn forward(
    head: &Head,
    mut block: Block,
    queries: Range<usize>,
    out: Matrix<f32>,
    kept: Option<Matrix<f32>>,
) {
    let mut softmaxes = [Running::START; TASK_QUERIES];
    let visible = head.visible_to_any(&queries);
    if visible.is_empty() {
        fill_with_zeros(out, queries.clone(), head.value_width);
    }
    for span in chunks(visible.clone(), KEY_SPAN) {
        let is_first = span.start == visible.start;
        block.enter_span(span, is_first);
        let keys = block.pack_columns(0, head.k, head.width);
        let values = block.pack_rows(1, head.v, head.value_width);
        for rows in blocks(&queries) {
            let softmaxes = &mut softmaxes[rows.start - queries.start..][..rows.len()];
            let out = out.from(rows.start, 0);
            block.score_queries(rows, keys);
            block.extend_softmax(softmaxes);
            for (row, softmax) in softmaxes.iter().enumerate().filter(|_| !is_first) {
                let earlier = from_raw_parts_mut(out.at(row, 0), head.value_width);
                earlier.iter_mut().for_each(|value| *value *= softmax.earlier_share);
            }
            block.mix(block.weights, values, out, head.value_width);
        }
    }
    queries.zip(&softmaxes).for_each(|(query, softmax)| keep(kept, query, softmax));
}

/// A query at a time, for contiguous rows and plain scores.
unsafe fn forward_unpacked(head: &Head, mut scratch: Scratch, out: Matrix<f32>, kept: Option<Matrix<f32>>) {
    let weights = Matrix::row_major(scratch.take::<f32>(UNPACKED_SPAN), UNPACKED_SPAN);
    let later = Matrix::row_major(scratch.take::<f32>(head.value_width), head.value_width);
    let product = |a: Matrix<f32>, b: Matrix<f32>, c: Matrix<f32>, depth: usize, cols: usize| {
        let [a, b] = [a, b].map(|first| Sliced { first, step: 0 });
        Product { a, b, c, rows: 1, depth, cols, accumulate: false, ahead: Ahead::NOTHING }
    };
    fill_with_zeros(out, 0..head.queries, head.value_width);
    for query in 0..head.queries {
        let mut softmax = Running::START;
        let visible = head.visible(query);
        for span in chunks(visible.clone(), UNPACKED_SPAN) {
            let keys = head.k.from(span.start, 0).transposed();
            (head.kernels.dots)(&product(head.q.from(query, 0), keys, weights, head.width, span.len()));
            let padded_len = span.len().next_multiple_of(GROUP);
            (span.len()..padded_len).for_each(|key| weights.at(0, key).write(f32::NEG_INFINITY));
            head.isa.vectorize(
                #[inline(always)]
                |machine| softmax.extend(from_raw_parts_mut(weights.start, padded_len), head.scale, machine),
            );
            let is_first = span.start == visible.start;
            let sums = if is_first { out.from(query, 0) } else { later };
            (head.kernels.row_sums)(&product(
                weights,
                head.v.from(span.start, 0),
                sums,
                span.len(),
                head.value_width,
            ));
            for col in (0..head.value_width).filter(|_| !is_first) {
                *out.at(query, col) = *out.at(query, col) * softmax.earlier_share + *later.at(0, col);
            }
        }
        keep(kept, query, &softmax);
    }
}

/// `all_keys` includes those that do not count.
unsafe fn backward(
    head: &Head,
    mut block: Block,
    forward: Forward,
    all_keys: usize,
    gradients: [Matrix<f32>; 3],
) {
    let [d_q, d_k, d_v] = gradients;
    fill_with_zeros(d_k, 0..all_keys, head.width);
    fill_with_zeros(d_v, 0..all_keys, head.value_width);
    let queries = 0..head.queries;
    let visible = head.visible_to_any(&queries);
    if visible.is_empty() {
        fill_with_zeros(d_q, queries.clone(), head.width);
    }
    for span in chunks(visible.clone(), KEY_SPAN) {
        block.enter_span(span.clone(), span.start == visible.start);
        let keys = block.pack_columns(0, head.k, head.width);
        let values = block.pack_columns(1, head.v, head.value_width);
        let key_rows = block.pack_rows(2, head.k, head.width);
        for rows in blocks(&queries) {
            let d_out = forward.d_out.from(rows.start, 0);
            block.score_queries(rows.clone(), keys);
            block.score(d_out, head.value_width, values, block.d_scores);
            block.through_softmax(&forward);
            block.mix(block.d_scores, key_rows, d_q.from(rows.start, 0), head.width);
            block.add_to_keys(block.d_scores, head.q.from(rows.start, 0), d_k, head.width);
            block.add_to_keys(block.weights, d_out, d_v, head.value_width);
        }
    }
}

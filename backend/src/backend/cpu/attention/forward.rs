//! The forward pass of some queries of a head.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Head` states")]

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::products::Products;
use super::softmax::{Running, Strip};
use super::task::{KEY_SPAN, QUERY_BLOCK, STRIP, Sizes, Task};
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::matmul::Kernels;
use crate::backend::cpu::operands::{Ahead, Matrix, Product, Sliced};
use crate::backend::cpu::scratch::Scratch;

/// The most queries of a task, which make up for packing the keys again.
pub(super) const TASK_QUERIES: usize = 5 * QUERY_BLOCK;

/// The result and, if they are wanted, the softmaxes, with a row for each query.
pub(super) struct Results<E> {
    pub out: Matrix<E>,
    pub softmaxes: Option<Matrix<f32>>,
}

/// The keys, the values, a strip of queries, its scores, those as an operand, and the sums of all the task's `queries`.
pub(super) fn scratch_lens(sizes: Sizes, queries: usize) -> [usize; 6] {
    let scores = STRIP * sizes.pitch();
    let sums = queries.next_multiple_of(STRIP) * sizes.features;
    [sizes.packed(), sizes.packed(), STRIP * sizes.features, scores, scores / 2, sums]
}

/// The scores and the sums of one query.
pub(super) fn unpacked_lens(sizes: Sizes) -> [usize; 3] {
    [sizes.pitch(), sizes.features, sizes.features]
}

impl<P: Products> Task<'_, P> {
    /// `queries` are at most `TASK_QUERIES`.
    pub unsafe fn forward(&self, queries: Range<usize>, results: &Results<P::Element>, mut scratch: Scratch) {
        let Self { head, products, sizes, .. } = self;
        let [keys, values, left, scores, operand, sums] =
            scratch_lens(*sizes, queries.len()).map(|len| scratch.take::<f32>(len));
        sums.write_bytes(0, queries.len().next_multiple_of(STRIP) * sizes.features);
        let sums = Matrix::row_major(sums, sizes.features);
        let scores = Matrix::row_major(scores, sizes.pitch());
        let operand = Matrix::row_major(operand.cast(), sizes.pitch());
        let mut softmaxes = [Running::START; TASK_QUERIES];
        for span in chunks(head.visible_to_any(&queries), KEY_SPAN) {
            let keys =
                products.pack_right(self.k.from(span.start, 0).transposed(), head.width, span.len(), keys);
            let values =
                products.pack_right(self.v.from(span.start, 0), span.len(), head.value_width, values);
            for strip in chunks(queries.clone(), P::STRIP).filter_map(|rows| self.strip(rows, &span)) {
                let first = strip.queries.start - queries.start;
                let left = products.pack_left(
                    self.q.from(strip.queries.start, 0),
                    strip.queries.len(),
                    head.width,
                    left,
                );
                self.score(&strip, (left, keys), head.width, scores);
                (self.softmaxes.extend)(&strip, [scores, sums.from(first, 0)], &mut softmaxes[first..]);
                let weights = self.operand(&strip, scores, operand);
                self.mix(&strip, (weights, values), sums.from(first, 0), head.value_width);
            }
        }
        self.finish(queries, &softmaxes, sums, results);
    }

    unsafe fn finish(
        &self,
        queries: Range<usize>,
        softmaxes: &[Running],
        sums: Matrix<f32>,
        results: &Results<P::Element>,
    ) {
        let width = self.head.value_width;
        self.isa.vectorize(
            #[inline(always)]
            |_| {
                for (row, (query, softmax)) in queries.zip(softmaxes).enumerate() {
                    let factor = softmax.factor();
                    from_raw_parts_mut(sums.at(row, 0), width).iter_mut().for_each(|sum| *sum *= factor);
                    self.products.store(sums.at(row, 0), results.out.at(query, 0), width);
                    if let Some(to) = results.softmaxes {
                        to.at(query, 0).write(if softmax.sum == 0.0 { 0.0 } else { softmax.shift });
                        to.at(query, 1).write(softmax.sum);
                    }
                }
            },
        );
    }
}

impl Task<'_, Kernels<f32>> {
    /// A query at a time with nothing packed, for contiguous rows.
    pub unsafe fn forward_unpacked(&self, results: &Results<f32>, mut scratch: Scratch) {
        let Self { head, products: kernels, .. } = self;
        let [scores, sums, later] =
            unpacked_lens(self.sizes).map(|len| Matrix::row_major(scratch.take::<f32>(len), len));
        let product = |a: Matrix<f32>, b: Matrix<f32>, c: Matrix<f32>, depth: usize, cols: usize| {
            let [a, b] = [a, b].map(|first| Sliced { first, step: 0 });
            Product { a, b, c, rows: 1, depth, cols, accumulate: false, ahead: Ahead::NOTHING }
        };
        for query in 0..head.queries {
            let mut softmax = [Running::START];
            sums.start.write_bytes(0, head.value_width);
            for span in chunks(head.visible(query), KEY_SPAN) {
                let keys = self.k.from(span.start, 0).transposed();
                (kernels.dots)(&product(self.q.from(query, 0), keys, scores, head.width, span.len()));
                let cover = 0..span.len().next_multiple_of(kernels.lanes);
                scores.at(0, span.len()).write_bytes(0, cover.end - span.len());
                let strip =
                    Strip { head, queries: query..query + 1, span: span.clone(), seen: 0..span.len(), cover };
                (self.softmaxes.extend)(&strip, [scores, sums], &mut softmax);
                (kernels.row_sums)(&product(
                    scores,
                    self.v.from(span.start, 0),
                    later,
                    span.len(),
                    head.value_width,
                ));
                (0..head.value_width).for_each(|col| *sums.start.add(col) += *later.start.add(col));
            }
            self.finish(query..query + 1, &softmax, sums, results);
        }
    }
}

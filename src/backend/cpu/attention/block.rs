//! The products of one block of queries with one span of keys. Keys that no query of a strip can see are skipped.

#![allow(unsafe_op_in_unsafe_fn, reason = "each method passes on the requirement that `Head` states")]

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::head::Head;
use super::softmax::{GROUP, Running, dot};
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::math::Scalars;
use crate::backend::cpu::operands::{Ahead, Matrix, Product, STRIP, Sliced};
use crate::backend::cpu::scratch::{Scratch, padded};

pub(super) const QUERY_BLOCK: usize = 11 * STRIP;
/// The keys that stay in cache while a block of queries meets them. A multiple of every panel width.
const KEY_BLOCK: usize = 256;

/// The sizes of a block's scratch memory, in elements.
#[derive(Clone, Copy)]
pub(super) struct ScratchSizes {
    row_stride: usize,
    /// `weights`, `d_scores`, and the four of `packs`.
    lens: [usize; 6],
}

impl ScratchSizes {
    pub fn new(keys: usize, widest: usize, panel: usize, is_backward: bool) -> Self {
        // The extra group keeps rows of a power-of-two length from sharing cache sets.
        let row_stride = keys.next_multiple_of(GROUP) + GROUP;
        let scores = QUERY_BLOCK * row_stride;
        // Only the columns of a packed operand are padded to whole panels.
        let as_columns = widest * keys.next_multiple_of(panel);
        let as_rows = keys * widest.next_multiple_of(panel);
        let by_query = QUERY_BLOCK * widest.next_multiple_of(panel);
        let lens = if is_backward {
            [scores, scores, as_columns, as_columns, as_rows, by_query]
        } else {
            [scores, 0, as_columns, as_rows, 0, by_query]
        };
        Self { row_stride, lens }
    }

    pub fn bytes(&self) -> usize {
        self.lens.into_iter().map(padded::<f32>).sum()
    }
}

/// What the backward pass of a head has from the forward one, with a row for each query.
pub(super) struct Forward {
    pub d_out: Matrix<f32>,
    pub out: Matrix<f32>,
    pub softmaxes: Matrix<f32>,
}

impl Forward {
    /// The weighted mean of the gradients of a query's weights, which is this dot product.
    #[inline(always)]
    unsafe fn mean_gradient(&self, query: usize, width: usize) -> f32 {
        if self.d_out.col_stride == 1 && self.out.col_stride == 1 {
            return dot(
                from_raw_parts(self.d_out.at(query, 0), width),
                from_raw_parts(self.out.at(query, 0), width),
            );
        }
        (0..width).map(|col| *self.d_out.at(query, col) * *self.out.at(query, col)).sum()
    }
}

/// Its keys are counted from the start of the span.
pub(super) struct Block<'a> {
    head: &'a Head,
    span: Range<usize>,
    is_first_span: bool,
    queries: Range<usize>,
    /// The keys that each strip of the queries sees, and those that any does.
    seen: [Range<usize>; QUERY_BLOCK / STRIP],
    seen_by_any: Range<usize>,
    /// The scores and then their softmax, and the gradient of that and then of the scores. Both are 0 outside of `seen`.
    pub weights: Matrix<f32>,
    pub d_scores: Matrix<f32>,
    /// Room for three packed operands as long as a span, and for one as long as a block.
    packs: [*mut f32; 4],
}

impl<'a> Block<'a> {
    pub fn new(head: &'a Head, sizes: ScratchSizes, mut scratch: Scratch) -> Self {
        let [weights, d_scores, packs @ ..] = sizes.lens.map(|len| scratch.take::<f32>(len));
        Self {
            head,
            span: 0..0,
            is_first_span: true,
            queries: 0..0,
            seen: Default::default(),
            seen_by_any: 0..0,
            weights: Matrix::row_major(weights, sizes.row_stride),
            d_scores: Matrix::row_major(d_scores, sizes.row_stride),
            packs,
        }
    }

    pub fn enter_span(&mut self, span: Range<usize>, is_first: bool) {
        self.span = span;
        self.is_first_span = is_first;
    }

    unsafe fn pack(&self, slot: usize, matrix: Matrix<f32>, depth: usize, cols: usize) -> Sliced<f32> {
        (self.head.kernels.pack_panels)(matrix, depth, cols, self.packs[slot]);
        self.head.kernels.packed_panels(self.packs[slot], depth)
    }

    /// The span's part of a matrix with a row for each key, as a right operand with a row for each key.
    pub unsafe fn pack_rows(&self, slot: usize, by_key: Matrix<f32>, width: usize) -> Sliced<f32> {
        self.pack(slot, by_key.from(self.span.start, 0), self.span.len(), width)
    }

    /// The same, with a column for each key.
    pub unsafe fn pack_columns(&self, slot: usize, by_key: Matrix<f32>, width: usize) -> Sliced<f32> {
        self.pack(slot, by_key.from(self.span.start, 0).transposed(), width, self.span.len())
    }

    /// The part of `keys` that lies in the span, counted from its start.
    #[inline(always)]
    fn in_span(&self, keys: Range<usize>) -> Range<usize> {
        let place = |key: usize| key.clamp(self.span.start, self.span.end) - self.span.start;
        place(keys.start)..place(keys.end)
    }

    /// Each strip of the block: its number, and its rows within the block.
    fn strips(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        chunks(0..self.queries.len(), STRIP).enumerate()
    }

    /// The keys from the first to the last that any of `queries` sees, from the start of a panel.
    unsafe fn seen_by(&self, queries: Range<usize>) -> Range<usize> {
        let mut visible = self.in_span(self.head.visible_to_any(&queries));
        if let Some(mask) = self.head.mask {
            let is_seen = |&key: &usize| queries.clone().any(|query| *mask.at(query, self.span.start + key));
            let first = visible.clone().find(is_seen).unwrap_or(visible.end);
            visible = first..(first..visible.end).rfind(is_seen).map_or(first, |last| last + 1);
        }
        if visible.is_empty() {
            return 0..0;
        }
        visible.start - visible.start % self.head.kernels.panel.max(GROUP)..visible.end
    }

    /// Moves to a block of queries, and fills `weights` with their scores.
    pub unsafe fn score_queries(&mut self, queries: Range<usize>, keys: Sliced<f32>) {
        self.queries = queries.clone();
        self.seen_by_any.start = self.span.len();
        self.seen_by_any.end = 0;
        for (strip, rows) in self.strips() {
            let seen = self.seen_by(queries.start + rows.start..queries.start + rows.end);
            if !seen.is_empty() {
                self.seen_by_any = self.seen_by_any.start.min(seen.start)..self.seen_by_any.end.max(seen.end);
            }
            self.seen[strip] = seen;
        }
        self.score(self.head.q.from(queries.start, 0), self.head.width, keys, self.weights);
    }

    /// The keys that a row's strip sees, in whole groups.
    #[inline(always)]
    unsafe fn row<'b>(&self, scores: Matrix<f32>, row: usize) -> &'b mut [f32] {
        let seen = &self.seen[row / STRIP];
        from_raw_parts_mut(scores.at(row, seen.start), seen.len().next_multiple_of(GROUP))
    }

    /// The query of a row, and the head's key that the row begins with.
    #[inline(always)]
    fn start_of(&self, row: usize) -> [usize; 2] {
        [self.queries.start + row, self.span.start + self.seen[row / STRIP].start]
    }

    /// Turns a row of products into scores, with minus infinity for the keys that its own query does not see.
    /// `capped` is as for `Head::adjust`, with positions in the row.
    #[inline(always)]
    unsafe fn scores<'b>(
        &self,
        row: usize,
        machine: Scalars,
        mut capped: impl FnMut(usize, f32),
    ) -> &'b mut [f32] {
        let [query, first] = self.start_of(row);
        let len = self.seen[row / STRIP].len();
        let visible = self.head.visible(query);
        let [start, end] = [visible.start, visible.end].map(|key| key.saturating_sub(first).min(len));
        let scores = self.row(self.weights, row);
        scores[..start].fill(f32::NEG_INFINITY);
        scores[end..].fill(f32::NEG_INFINITY);
        self.head.adjust(
            &mut scores[start..end],
            [query, first + start],
            machine,
            #[inline(always)]
            |at, derivative| capped(start + at, derivative),
        );
        scores
    }

    /// Adds the scores to the softmax of each row, and turns them into weights.
    pub unsafe fn extend_softmax(&self, softmaxes: &mut [Running]) {
        let scale = self.head.remaining_scale();
        self.head.isa.vectorize(
            #[inline(always)]
            |machine| {
                for (row, softmax) in softmaxes[..self.queries.len()].iter_mut().enumerate() {
                    let scores = self.scores(row, machine, |_, _| ());
                    softmax.extend(scores, scale, machine);
                    self.head.drop_out(scores, self.start_of(row));
                }
            },
        );
    }

    /// Turns the products into weights, and `d_scores` from the gradient of the weights into that of the products.
    pub unsafe fn through_softmax(&self, forward: &Forward) {
        let head = self.head;
        head.isa.vectorize(
            #[inline(always)]
            |machine| {
                for (row, query) in self.queries.clone().enumerate() {
                    let [shift, sum] = [0, 1].map(|part| *forward.softmaxes.at(query, part));
                    let mean = forward.mean_gradient(query, head.value_width);
                    let gradients = self.row(self.d_scores, row);
                    head.drop_out(gradients, self.start_of(row));
                    // The cap's derivative is known only now, so the mean is taken off before it.
                    let scores = self.scores(
                        row,
                        machine,
                        #[inline(always)]
                        |at, derivative| gradients[at] = (gradients[at] - mean) * derivative,
                    );
                    let mean = if head.has_soft_cap() { 0.0 } else { mean };
                    let softmax = Running { shift, sum, ..Running::START };
                    softmax.differentiate(
                        [scores, gradients],
                        [head.remaining_scale(), mean, head.scale],
                        machine,
                    );
                    head.drop_out(scores, self.start_of(row));
                }
            },
        );
    }

    /// `scores = left keys` where seen, and 0 for the other keys of the block.
    pub unsafe fn score(&self, left: Matrix<f32>, depth: usize, keys: Sliced<f32>, scores: Matrix<f32>) {
        let kernels = &self.head.kernels;
        let all = &self.seen_by_any;
        let a = if left.col_stride == 1 {
            Sliced::strips_of(left)
        } else {
            (kernels.pack_strips)(left, self.queries.len(), depth, self.packs[3]);
            Sliced::packed_strips(self.packs[3], depth)
        };
        self.for_each_piece(|strip, rows, seen| {
            (kernels.multiply)(&Product {
                ahead: Ahead::NOTHING,
                a: a.from(strip, 0, 0),
                b: keys.from(seen.start / kernels.panel, 0, 0),
                c: scores.from(rows.start, seen.start),
                rows: rows.len(),
                depth,
                // Panels are padded to whole vectors, and so may the scores be.
                cols: seen.len().next_multiple_of(kernels.lanes),
                accumulate: false,
            });
        });
        for row in (0..self.queries.len()).filter(|_| !all.is_empty()) {
            let seen = &self.seen[row / STRIP];
            let before = all.start..seen.start.max(all.start);
            for unseen in [before, seen.end.max(all.start)..all.end.next_multiple_of(GROUP)] {
                scores.at(row, unseen.start).write_bytes(0, unseen.len());
            }
        }
    }

    /// Calls `visit(strip, rows, keys)` on what each strip sees, a block of keys at a time.
    fn for_each_piece(&self, mut visit: impl FnMut(usize, Range<usize>, Range<usize>)) {
        for keys in chunks(self.seen_by_any.clone(), KEY_BLOCK) {
            for (strip, rows) in self.strips() {
                let seen = keys.start.max(self.seen[strip].start)..keys.end.min(self.seen[strip].end);
                if !seen.is_empty() {
                    visit(strip, rows, seen);
                }
            }
        }
    }

    /// `out = scores rows` in the first span, and `out += scores rows` in the others. `rows` has a row for each key.
    pub unsafe fn mix(&self, scores: Matrix<f32>, rows_by_key: Sliced<f32>, out: Matrix<f32>, cols: usize) {
        let is_first_span = self.is_first_span;
        let blind = (0..self.queries.len()).filter(|row| is_first_span && self.seen[row / STRIP].is_empty());
        blind.for_each(|row| out.at(row, 0).write_bytes(0, cols));
        self.for_each_piece(|strip, rows, seen| {
            (self.head.kernels.multiply)(&Product {
                ahead: Ahead::NOTHING,
                a: Sliced::strips_of(scores.from(rows.start, seen.start)),
                b: rows_by_key.from(0, seen.start, 0),
                c: out.from(rows.start, 0),
                rows: rows.len(),
                depth: seen.len(),
                cols,
                accumulate: !is_first_span || seen.start > self.seen[strip].start,
            });
        });
    }

    /// `by_key += transposed(scores) by_query`, where `by_key` has a row for each of all the keys.
    pub unsafe fn add_to_keys(
        &self,
        scores: Matrix<f32>,
        by_query: Matrix<f32>,
        by_key: Matrix<f32>,
        cols: usize,
    ) {
        let b = self.pack(3, by_query, self.queries.len(), cols);
        for keys in chunks(self.seen_by_any.clone(), STRIP) {
            let sees = |(strip, _): &(usize, _)| {
                self.seen[*strip].start < keys.end && keys.start < self.seen[*strip].end
            };
            let Some((_, first)) = self.strips().find(sees) else { continue };
            (self.head.kernels.multiply)(&Product {
                ahead: Ahead::NOTHING,
                a: Sliced::strips_of(scores.from(first.start, keys.start).transposed()),
                b: b.from(0, first.start, 0),
                c: by_key.from(self.span.start + keys.start, 0),
                rows: keys.len(),
                depth: self.queries.len() - first.start,
                cols,
                accumulate: true,
            });
        }
    }
}

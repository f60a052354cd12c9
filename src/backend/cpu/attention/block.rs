//! The products of one block of queries with one span of keys. Keys that no query of a strip can see are skipped.

#![allow(unsafe_op_in_unsafe_fn, reason = "each method passes on the requirement that `Head` states")]

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::Head;
use super::softmax::{GROUP, Running};
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::matmul::{Ahead, Matrix, Product, STRIP, Sliced};
use crate::backend::cpu::scratch::{Scratch, padded};

pub(super) const QUERY_BLOCK: usize = 11 * STRIP;
/// The keys that stay in cache while a block of queries meets them. A multiple of every panel width.
const KEY_BLOCK: usize = 256;

/// The sizes of a block's scratch memory, in elements.
#[derive(Clone, Copy)]
pub(super) struct Rooms {
    row_stride: usize,
    /// `weights`, `d_scores`, and the four of `packs`.
    lens: [usize; 6],
}

impl Rooms {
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

/// Its keys are counted from the start of the span.
pub(super) struct Block<'a> {
    head: &'a Head,
    span: Range<usize>,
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
    pub fn new(head: &'a Head, rooms: Rooms, mut scratch: Scratch) -> Self {
        let [weights, d_scores, packs @ ..] = rooms.lens.map(|len| scratch.take::<f32>(len));
        Self {
            head,
            span: 0..0,
            queries: 0..0,
            seen: Default::default(),
            seen_by_any: 0..0,
            weights: Matrix::row_major(weights, rooms.row_stride),
            d_scores: Matrix::row_major(d_scores, rooms.row_stride),
            packs,
        }
    }

    pub fn enter_span(&mut self, span: Range<usize>) {
        self.span = span;
    }

    unsafe fn pack(&self, room: usize, matrix: Matrix<f32>, depth: usize, cols: usize) -> Sliced<f32> {
        (self.head.kernels.pack_panels)(matrix, depth, cols, self.packs[room]);
        self.head.kernels.packed_panels(self.packs[room], depth)
    }

    /// The span's part of a matrix with a row for each key, as a right operand with a row for each key.
    pub unsafe fn pack_rows(&self, room: usize, by_key: Matrix<f32>, width: usize) -> Sliced<f32> {
        self.pack(room, by_key.from(self.span.start, 0), self.span.len(), width)
    }

    /// The same, with a column for each key.
    pub unsafe fn pack_columns(&self, room: usize, by_key: Matrix<f32>, width: usize) -> Sliced<f32> {
        self.pack(room, by_key.from(self.span.start, 0).transposed(), width, self.span.len())
    }

    /// The end of the span's keys that causality lets `query` see.
    #[inline(always)]
    fn horizon(&self, query: usize) -> usize {
        self.head.horizon(query).min(self.span.end).saturating_sub(self.span.start)
    }

    #[inline(always)]
    fn mask(&self) -> Option<Matrix<bool>> {
        self.head.mask.map(|mask| mask.from(0, self.span.start))
    }

    /// Each strip of the block: its number, and its rows within the block.
    fn strips(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        chunks(0..self.queries.len(), STRIP).enumerate()
    }

    /// The keys from the first to the last that any of `queries` sees, from the start of a panel.
    unsafe fn seen_by(&self, queries: Range<usize>) -> Range<usize> {
        let end = self.horizon(queries.end - 1);
        let Some(mask) = self.mask() else { return 0..end };
        let is_seen = |&key: &usize| queries.clone().any(|query| *mask.at(query, key));
        let Some(first) = (0..end).find(is_seen) else { return 0..0 };
        first - first % self.head.kernels.panel.max(GROUP)..(first..end).rfind(is_seen).unwrap_or(first) + 1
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

    /// A row of the scores, with minus infinity for the keys that its own query does not see.
    #[inline(always)]
    unsafe fn masked_row<'b>(&self, row: usize) -> &'b mut [f32] {
        let query = self.queries.start + row;
        let seen = &self.seen[row / STRIP];
        let scores = self.row(self.weights, row);
        let visible = self.horizon(query).min(seen.end).saturating_sub(seen.start);
        scores[visible..].fill(f32::NEG_INFINITY);
        if let Some(mask) = self.mask() {
            for (key, score) in (seen.start..).zip(&mut scores[..visible]) {
                *score = if *mask.at(query, key) { *score } else { f32::NEG_INFINITY };
            }
        }
        scores
    }

    /// Adds the scores to the softmax of each row, and turns them into weights.
    pub unsafe fn extend_softmax(&self, softmaxes: &mut [Running]) {
        let scale = self.head.scale();
        self.head.isa.vectorize(
            #[inline(always)]
            |machine| {
                for (row, softmax) in softmaxes[..self.queries.len()].iter_mut().enumerate() {
                    softmax.extend(self.masked_row(row), scale, machine);
                }
            },
        );
    }

    /// The same, and adds the gradients of the weights, in `d_scores`, to their mean.
    pub unsafe fn extend_softmax_and_mean<'b>(&self, softmaxes: &'b mut [Running]) -> &'b [Running] {
        self.extend_softmax(softmaxes);
        self.head.isa.vectorize(
            #[inline(always)]
            |_| {
                for (row, softmax) in softmaxes[..self.queries.len()].iter_mut().enumerate() {
                    softmax.extend_mean(self.row(self.weights, row), self.row(self.d_scores, row));
                }
            },
        );
        softmaxes
    }

    /// Turns the scores into weights, given the softmax of each row over all spans.
    pub unsafe fn apply_softmax<'b>(&self, softmaxes: &'b [Running]) -> &'b [Running] {
        let scale = self.head.scale();
        self.head.isa.vectorize(
            #[inline(always)]
            |machine| {
                for (row, softmax) in softmaxes[..self.queries.len()].iter().enumerate() {
                    softmax.apply(self.masked_row(row), scale, machine);
                }
            },
        );
        softmaxes
    }

    /// Turns `d_scores` from the gradient of the weights into that of the scores.
    pub unsafe fn through_softmax(&self, softmaxes: &[Running]) {
        let scale = self.head.scale();
        self.head.isa.vectorize(
            #[inline(always)]
            |_| {
                for (row, &Running { mean_gradient, .. }) in
                    softmaxes[..self.queries.len()].iter().enumerate()
                {
                    for (gradient, &weight) in
                        self.row(self.d_scores, row).iter_mut().zip(&*self.row(self.weights, row))
                    {
                        *gradient = (*gradient - mean_gradient) * weight * scale;
                    }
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
        let is_first_span = self.span.start == 0;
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

//! The backward pass of some keys of a head. It computes the scores again.
//!
//! The gradients of a span's keys and values are summed transposed, so that the weights are the right operand, and
//! products are as wide as the span however narrow the head is.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Head` states")]

use std::ops::Range;

use smallvec::SmallVec;

use super::products::Products;
use super::softmax::{Running, Strip, Summary};
use super::task::{KEY_SPAN, PANEL, QUERY_BLOCK, STRIP, Sizes, Task};
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::floats::Floats;
use crate::backend::cpu::operands::{Matrix, Sliced};
use crate::backend::cpu::scratch::Scratch;
use crate::backend::cpu::simd::{SQUARE, Simd, with_simd};

/// What it has from the forward pass, with a row for each query.
pub(super) struct Forward<E> {
    pub d_out: Matrix<E>,
    pub out: Matrix<E>,
    pub softmaxes: Matrix<f32>,
}

pub(super) struct Gradients<E> {
    /// What these keys add to that of the queries. It has whole strips of `Sizes::features`.
    pub of_queries: Matrix<f32>,
    pub of_keys: Matrix<E>,
    pub of_values: Matrix<E>,
}

/// In the order of the fields of `Room`, pairs twice.
pub(super) fn scratch_lens(sizes: Sizes, narrows: bool) -> [usize; 11] {
    let packed = sizes.packed();
    let block = QUERY_BLOCK * sizes.pitch();
    // Once narrowed, a strip's scores are no longer needed.
    let [scores, operand] = if narrows { [STRIP * sizes.pitch(), block / 2] } else { [block, 0] };
    let sums = sizes.features * sizes.pitch();
    [
        packed,
        packed,
        packed,
        scores,
        scores,
        operand,
        operand,
        sums,
        sums,
        QUERY_BLOCK * sizes.features,
        QUERY_BLOCK * PANEL,
    ]
}

/// A task's own memory.
struct Room<E> {
    /// The keys and the values as columns, and the keys as rows.
    packs: [*mut f32; 3],
    /// The weights, and the gradients of the scores.
    scores: [Matrix<f32>; 2],
    operands: [Matrix<E>; 2],
    /// The gradients of the values and of the keys, transposed.
    sums: [Matrix<f32>; 2],
    left: *mut f32,
    right: *mut f32,
}

impl<P: Products> Task<'_, P> {
    pub unsafe fn backward(
        &self,
        keys: Range<usize>,
        forward: &Forward<P::Element>,
        gradients: &Gradients<P::Element>,
        mut scratch: Scratch,
    ) {
        let Self { head, products, sizes, .. } = self;
        let [a, b, c, rows @ .., left, right] =
            scratch_lens(*sizes, P::NARROWS).map(|len| scratch.take::<f32>(len));
        let rows = rows.map(|start| Matrix::row_major(start, sizes.pitch()));
        let operands = [rows[2].cast(), rows[3].cast()];
        let room = Room {
            packs: [a, b, c],
            scores: [rows[0], rows[1]],
            operands,
            sums: [rows[4], rows[5]],
            left,
            right,
        };
        gradients.of_queries.start.write_bytes(0, head.queries.next_multiple_of(STRIP) * sizes.features);
        let visible = head.visible_to_any(&(0..head.queries));
        for all in chunks(keys, KEY_SPAN) {
            room.sums.iter().for_each(|sums| sums.start.write_bytes(0, sizes.features * sizes.pitch()));
            let span = all.start..all.end.min(visible.end);
            if span.end > span.start.max(visible.start) {
                let [k, v] = [self.k, self.v].map(|by_key| by_key.from(span.start, 0));
                let packs = [
                    products.pack_right(k.transposed(), head.width, span.len(), room.packs[0]),
                    products.pack_right(v.transposed(), head.value_width, span.len(), room.packs[1]),
                    products.pack_right(k, span.len(), head.width, room.packs[2]),
                ];
                for queries in chunks(0..head.queries, QUERY_BLOCK) {
                    self.block((queries, &span), packs, forward, gradients.of_queries, &room);
                }
            }
            self.store_transposed(
                room.sums[0],
                gradients.of_values.from(all.start, 0),
                [all.len(), head.value_width],
                room.left,
            );
            self.store_transposed(
                room.sums[1],
                gradients.of_keys.from(all.start, 0),
                [all.len(), head.width],
                room.left,
            );
        }
    }

    unsafe fn block(
        &self,
        (queries, span): (Range<usize>, &Range<usize>),
        [keys, values, key_rows]: [Sliced<f32>; 3],
        forward: &Forward<P::Element>,
        d_q: Matrix<f32>,
        room: &Room<P::Element>,
    ) {
        let Self { head, products, .. } = self;
        let all = || chunks(queries.clone(), P::STRIP);
        let mut strips: SmallVec<[Strip; 16]> = all().filter_map(|rows| self.strip(rows, span)).collect();
        let Some(start) = strips.iter().map(|strip| strip.seen.start).min() else { return };
        let end = strips.iter().map(|strip| strip.cover.end).fold(start, usize::max);
        let operands = if P::NARROWS { room.operands } else { room.scores.map(|scores| scores.cast()) };
        // Between two strips that see a key, one that sees none would be part of the same product.
        let blind = all().filter(|rows| strips.iter().all(|strip| strip.queries != *rows));
        for row in blind.flatten().map(|query| query - queries.start) {
            operands.iter().for_each(|operand| operand.at(row, start).write_bytes(0, end - start));
        }
        for strip in &mut strips {
            strip.cover = start..end;
            let (first, rows) = (strip.queries.start, strip.queries.len());
            let row = first - queries.start;
            let scores = room.scores.map(|scores| scores.from(if P::NARROWS { 0 } else { row }, 0));
            let q = products.pack_left(self.q.from(first, 0), rows, head.width, room.left);
            self.score(strip, (q, keys), head.width, scores[0]);
            let d_out = products.pack_left(forward.d_out.from(first, 0), rows, head.value_width, room.left);
            self.score(strip, (d_out, values), head.value_width, scores[1]);
            (self.softmaxes.differentiate)(strip, scores, &self.summaries(&strip.queries, forward));
            let [_, d_scores] = [0, 1].map(|at| self.operand(strip, scores[at], operands[at].from(row, 0)));
            self.mix(strip, (d_scores, key_rows), d_q.from(first, 0), head.width);
        }
        let by_query = [(forward.d_out, head.value_width), (self.q, head.width)];
        for (((by_query, width), weights), sums) in by_query.into_iter().zip(operands).zip(room.sums) {
            let left = products.pack_left(
                by_query.from(queries.start, 0).transposed(),
                width,
                queries.len(),
                room.left,
            );
            for keys in chunks(start..end, products.panel()) {
                let mut seeing =
                    strips.iter().filter(|strip| strip.seen.start < keys.end && keys.start < strip.seen.end);
                let Some(first) = seeing.next() else { continue };
                let rows = first.queries.start - queries.start
                    ..seeing.next_back().unwrap_or(first).queries.end - queries.start;
                let right = products.as_right(
                    weights.from(rows.start, keys.start),
                    rows.len(),
                    keys.len(),
                    room.right,
                );
                let left = left.from(0, P::words(rows.start));
                self.multiply((left, right), sums.from(0, keys.start), [width, rows.len(), keys.len()], true);
            }
        }
    }

    unsafe fn summaries(&self, queries: &Range<usize>, forward: &Forward<P::Element>) -> [Summary; STRIP] {
        let mut summaries = [(Running::START, 0.0); STRIP];
        with_simd!(self.isa, S => S::enable(
            #[inline(always)]
            || {
                for (query, summary) in queries.clone().zip(&mut summaries) {
                    let [shift, sum] = [0, 1].map(|part| *forward.softmaxes.at(query, part));
                    let rows = [forward.d_out.from(query, 0), forward.out.from(query, 0)];
                    *summary = (Running { shift, sum }, dot::<S, P>(rows, self.head.value_width));
                }
            },
        ));
        summaries
    }

    /// `to` has `keys` rows of `width`. `room` holds a few of those.
    unsafe fn store_transposed(
        &self,
        from: Matrix<f32>,
        to: Matrix<P::Element>,
        [keys, width]: [usize; 2],
        room: *mut f32,
    ) {
        let rows = Matrix::row_major(room, self.sizes.features);
        with_simd!(self.isa, S => S::enable(
            #[inline(always)]
            || {
                for keys in chunks(0..keys, SQUARE) {
                    for col in (0..width).step_by(SQUARE) {
                        S::transpose(from.at(col, keys.start), from.row_stride, rows.at(0, col), self.sizes.features);
                    }
                    keys.enumerate().for_each(|(row, key)| self.products.store(rows.at(row, 0), to.at(key, 0), width));
                }
            },
        ));
    }
}

/// Of the first rows. With the result and its gradient, it is the weighted mean of the gradients of a query's weights.
#[inline(always)]
unsafe fn dot<S: Floats, P: Products>([a, b]: [Matrix<P::Element>; 2], len: usize) -> f32 {
    let whole = if a.col_stride == 1 && b.col_stride == 1 { len - len % S::LANES } else { 0 };
    let mut sums = S::zero();
    for col in (0..whole).step_by(S::LANES) {
        sums = S::mul_add(P::load::<S>(a.start.add(col)), P::load::<S>(b.start.add(col)), sums);
    }
    (whole..len).fold(S::total(sums), |sum, col| sum + (*a.at(0, col)).into() * (*b.at(0, col)).into())
}

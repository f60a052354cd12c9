//! Attention and its gradients, a block of queries at a time, on the matmul's micro-kernels.
//!
//! A thread holds the scores of one block only, so memory grows with the length and not with its square. The
//! backward pass computes them again. Keys that no query of a strip can see are skipped.

#![allow(unsafe_op_in_unsafe_fn, reason = "each method passes on the requirement that `Head` states")]

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::loops::{even_size, stretch, stretches};
use super::math::{self, Scalars};
use super::matmul::{Ahead, Batched, HasKernels, Kernels, Matrix, Product, STRIP, Sliced};
use super::scratch::{Parts, Scratch};
use super::{Frame, Isa, team};
use crate::ir::Attention;
use crate::ir::plan::Call;

const QUERY_BLOCK: usize = 11 * STRIP;
/// The keys that stay in cache while a block of queries meets them. A multiple of every panel width.
const KEY_BLOCK: usize = 256;
/// The queries that make up for packing the keys again in another task.
const TASK_QUERIES: usize = 8 * QUERY_BLOCK;
/// Up to this many queries, as in decoding, packing the keys cannot pay.
const FEW_QUERIES: usize = 2;
/// Rows of scores are worked on in whole groups of this many.
const GROUP: usize = 16;

/// # Safety
/// See `Frame`.
pub(super) unsafe fn forward(call: &Call, kind: Attention, isa: Isa, frame: &Frame) {
    let inputs: Vec<Batched> = call.inputs.iter().map(Batched::new).collect();
    let output = Batched::new(&call.outputs[0]);
    let parts = output.rows.div_ceil(TASK_QUERIES);
    team::for_each(output.count() * parts, |task| {
        let mut head = Head::new(&inputs, task / parts, kind, isa, frame, false);
        if head.queries <= FEW_QUERIES
            && head.mask.is_none()
            && [head.q, head.k, head.v].iter().all(|x| x.col_stride == 1)
        {
            return head.attend_unpacked(output.matrix(frame, task));
        }
        let keys = head.packed(0, head.k.transposed(), head.width, head.keys);
        let values = head.packed(1, head.v, head.keys, head.value_width);
        let queries = stretch(task % parts, TASK_QUERIES, head.queries);
        for block in stretches(queries.clone(), even_size(queries.len(), QUERY_BLOCK, STRIP)) {
            head.weigh(block.clone(), keys);
            head.mix(
                head.weights,
                values,
                output.matrix(frame, task / parts).from(block.start, 0),
                head.value_width,
            );
        }
    });
}

/// # Safety
/// See `Frame`.
pub(super) unsafe fn backward(call: &Call, kind: Attention, isa: Isa, frame: &Frame) {
    let inputs: Vec<Batched> = call.inputs.iter().map(Batched::new).collect();
    let outputs: Vec<Batched> = call.outputs.iter().map(Batched::new).collect();
    team::for_each(outputs[0].count(), |index| {
        let mut head = Head::new(&inputs[1..], index, kind, isa, frame, true);
        let d_out = inputs[0].matrix::<f32>(frame, index);
        let [d_q, d_k, d_v] = [0, 1, 2].map(|part| outputs[part].matrix::<f32>(frame, index));
        let Head { queries, keys: key_count, width, value_width, .. } = head;
        let keys = head.packed(0, head.k.transposed(), width, key_count);
        let values = head.packed(1, head.v.transposed(), value_width, key_count);
        let key_rows = head.packed(2, head.k, key_count, width);
        for key in 0..key_count {
            d_k.at(key, 0).write_bytes(0, width);
            d_v.at(key, 0).write_bytes(0, value_width);
        }
        for block in stretches(0..queries, even_size(queries, QUERY_BLOCK, STRIP)) {
            head.weigh(block.clone(), keys);
            head.score(d_out.from(block.start, 0), value_width, values, head.slopes);
            head.through_softmax();
            head.mix(head.slopes, key_rows, d_q.from(block.start, 0), width);
            head.spread(head.slopes, head.q.from(block.start, 0), d_k, width);
            head.spread(head.weights, d_out.from(block.start, 0), d_v, value_width);
        }
    });
}

/// One head of one batch entry. Its methods require what `Frame` does, and outputs that are this task's alone.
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
    /// The current queries, the keys that each strip of them sees, and those that any does.
    block: Range<usize>,
    seen: [Range<usize>; QUERY_BLOCK / STRIP],
    seen_by_block: Range<usize>,
    /// The block's softmax, and the gradient of its scores. Both are 0 outside of `seen`.
    weights: Matrix<f32>,
    slopes: Matrix<f32>,
    /// Room for three packed operands as long as the keys, and for one as long as a block.
    packs: [*mut f32; 4],
    _scratch: Scratch,
}

impl Head {
    unsafe fn new(
        inputs: &[Batched],
        index: usize,
        kind: Attention,
        isa: Isa,
        frame: &Frame,
        backward: bool,
    ) -> Self {
        let kernels = f32::kernels(isa);
        let (queries, keys, width, value_width) =
            (inputs[0].rows, inputs[1].rows, inputs[0].cols, inputs[2].cols);
        let limit =
            inputs.get(3).filter(|_| kind.limited).map(|limit| *limit.matrix::<u32>(frame, index).start);
        let keys = limit.map_or(keys, |limit| keys.min(limit as usize));
        // The extra group keeps rows of a power-of-two length from sharing cache sets.
        let row = keys.next_multiple_of(GROUP) + GROUP;
        let widest = width.max(value_width).next_multiple_of(kernels.panel);
        let (scores, pack) = (QUERY_BLOCK * row, widest * keys.next_multiple_of(kernels.panel));
        let only_backward = |len| if backward { len } else { 0 };
        let mut parts = Parts::default();
        let lens = [scores, only_backward(scores), pack, pack, only_backward(pack), widest * QUERY_BLOCK];
        let offsets = lens.map(|len| parts.add(len * size_of::<f32>()));
        let mut scratch = Scratch::new(parts.bytes);
        let [weights, slopes, packs @ ..] =
            offsets.map(|offset| scratch.start::<u8>().wrapping_add(offset).cast::<f32>());
        Self {
            q: inputs[0].matrix(frame, index),
            k: inputs[1].matrix(frame, index),
            v: inputs[2].matrix(frame, index),
            mask: inputs.get(3).filter(|_| !kind.limited).map(|mask| mask.matrix(frame, index)),
            causal: kind.causal,
            queries,
            keys,
            width,
            value_width,
            isa,
            kernels,
            block: 0..0,
            seen: Default::default(),
            seen_by_block: 0..0,
            weights: Matrix::row_major(weights, row),
            slopes: Matrix::row_major(slopes, row),
            packs,
            _scratch: scratch,
        }
    }

    unsafe fn packed(&self, room: usize, matrix: Matrix<f32>, depth: usize, cols: usize) -> Sliced<f32> {
        (self.kernels.pack_panels)(matrix, depth, cols, self.packs[room]);
        self.kernels.packed_panels(self.packs[room], depth)
    }

    /// The whole forward pass, a query at a time, for contiguous rows and no mask.
    unsafe fn attend_unpacked(&self, out: Matrix<f32>) {
        let product = |a: Matrix<f32>, b: Matrix<f32>, c: Matrix<f32>, depth: usize, cols: usize| {
            let [a, b] = [a, b].map(|first| Sliced { first, step: 0 });
            Product { a, b, c, rows: 1, depth, cols, accumulate: false, ahead: Ahead::NOTHING }
        };
        for query in 0..self.queries {
            let (seen, weights) = (self.horizon(query), self.weights);
            (self.kernels.dots)(&product(
                self.q.from(query, 0),
                self.k.transposed(),
                weights,
                self.width,
                seen,
            ));
            (seen..seen.next_multiple_of(GROUP)).for_each(|key| weights.at(0, key).write(f32::NEG_INFINITY));
            let scores = from_raw_parts_mut(weights.start, seen.next_multiple_of(GROUP));
            self.isa.vectorize(
                #[inline(always)]
                |machine| softmax(scores, self.scale(), machine),
            );
            (self.kernels.row_sums)(&product(weights, self.v, out.from(query, 0), seen, self.value_width));
        }
    }

    /// The end of the keys that causality lets `query` see.
    #[inline(always)]
    fn horizon(&self, query: usize) -> usize {
        if self.causal { (query + 1 + self.keys).saturating_sub(self.queries) } else { self.keys }
    }

    /// Each strip of the block: its number, and its rows within the block.
    fn strips(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        stretches(0..self.block.len(), STRIP).enumerate()
    }

    /// The keys from the first to the last that any of `queries` sees, from the start of a panel.
    unsafe fn seen_by(&self, queries: Range<usize>) -> Range<usize> {
        let end = self.horizon(queries.end - 1);
        let Some(mask) = self.mask else { return 0..end };
        let is_seen = |&key: &usize| queries.clone().any(|query| *mask.at(query, key));
        let Some(first) = (0..end).find(is_seen) else { return 0..0 };
        first - first % self.kernels.panel.max(GROUP)..(first..end).rfind(is_seen).unwrap_or(first) + 1
    }

    /// Moves to a block of queries, and fills `weights`.
    unsafe fn weigh(&mut self, block: Range<usize>, keys: Sliced<f32>) {
        self.block = block.clone();
        (self.seen_by_block.start, self.seen_by_block.end) = (self.keys, 0);
        for (strip, rows) in self.strips() {
            let seen = self.seen_by(block.start + rows.start..block.start + rows.end);
            if !seen.is_empty() {
                self.seen_by_block =
                    self.seen_by_block.start.min(seen.start)..self.seen_by_block.end.max(seen.end);
            }
            self.seen[strip] = seen;
        }
        self.score(self.q.from(block.start, 0), self.width, keys, self.weights);
        self.isa.vectorize(
            #[inline(always)]
            |machine| {
                for row in 0..block.len() {
                    let (query, first) = (block.start + row, self.seen[row / STRIP].start);
                    let scores = self.row(self.weights, row);
                    let visible = self.horizon(query).min(self.seen[row / STRIP].end).saturating_sub(first);
                    scores[visible..].fill(f32::NEG_INFINITY);
                    if let Some(mask) = self.mask {
                        for (key, score) in (first..).zip(&mut scores[..visible]) {
                            *score = if *mask.at(query, key) { *score } else { f32::NEG_INFINITY };
                        }
                    }
                    softmax(scores, self.scale(), machine);
                }
            },
        );
    }

    fn scale(&self) -> f32 {
        (self.width as f32).sqrt().recip()
    }

    /// The keys that a row's strip sees, in whole groups.
    #[inline(always)]
    unsafe fn row<'a>(&self, scores: Matrix<f32>, row: usize) -> &'a mut [f32] {
        let seen = &self.seen[row / STRIP];
        from_raw_parts_mut(scores.at(row, seen.start), seen.len().next_multiple_of(GROUP))
    }

    /// `scores = left keys` where seen, and 0 for the other keys of the block.
    unsafe fn score(&self, left: Matrix<f32>, depth: usize, keys: Sliced<f32>, scores: Matrix<f32>) {
        let (rows, all) = (self.block.len(), &self.seen_by_block);
        let a = if left.col_stride == 1 {
            Sliced::strips_of(left)
        } else {
            (self.kernels.pack_strips)(left, rows, depth, self.packs[3]);
            Sliced::packed_strips(self.packs[3], depth)
        };
        self.for_each_piece(|strip, rows, seen| {
            // Panels are padded to whole vectors, and so may the scores be.
            let (cols, b) = (
                seen.len().next_multiple_of(self.kernels.lanes),
                keys.from(seen.start / self.kernels.panel, 0, 0),
            );
            let c = scores.from(rows.start, seen.start);
            (self.kernels.multiply)(&Product {
                ahead: Ahead::NOTHING,
                a: a.from(strip, 0, 0),
                b,
                c,
                rows: rows.len(),
                depth,
                cols,
                accumulate: false,
            });
        });
        for row in (0..rows).filter(|_| !all.is_empty()) {
            let seen = &self.seen[row / STRIP];
            let before = all.start..seen.start.max(all.start);
            for unseen in [before, seen.end.max(all.start)..all.end.next_multiple_of(GROUP)] {
                scores.at(row, unseen.start).write_bytes(0, unseen.len());
            }
        }
    }

    /// Calls `visit(strip, rows, keys)` on what each strip sees, a block of keys at a time.
    fn for_each_piece(&self, mut visit: impl FnMut(usize, Range<usize>, Range<usize>)) {
        for keys in stretches(self.seen_by_block.clone(), KEY_BLOCK) {
            for (strip, rows) in self.strips() {
                let seen = keys.start.max(self.seen[strip].start)..keys.end.min(self.seen[strip].end);
                if !seen.is_empty() {
                    visit(strip, rows, seen);
                }
            }
        }
    }

    /// `out = scores rows`, where `rows` has one row a key.
    unsafe fn mix(&self, scores: Matrix<f32>, rows_by_key: Sliced<f32>, out: Matrix<f32>, cols: usize) {
        let blind = (0..self.block.len()).filter(|row| self.seen[row / STRIP].is_empty());
        blind.for_each(|row| out.at(row, 0).write_bytes(0, cols));
        self.for_each_piece(|strip, rows, seen| {
            let (a, b) =
                (Sliced::strips_of(scores.from(rows.start, seen.start)), rows_by_key.from(0, seen.start, 0));
            let (c, accumulate) = (out.from(rows.start, 0), seen.start > self.seen[strip].start);
            (self.kernels.multiply)(&Product {
                ahead: Ahead::NOTHING,
                a,
                b,
                c,
                rows: rows.len(),
                depth: seen.len(),
                cols,
                accumulate,
            });
        });
    }

    /// `out += transposed(scores) rows`, where `rows` has one row a query of the block.
    unsafe fn spread(&self, scores: Matrix<f32>, rows_by_query: Matrix<f32>, out: Matrix<f32>, cols: usize) {
        let b = self.packed(3, rows_by_query, self.block.len(), cols);
        for keys in stretches(self.seen_by_block.clone(), STRIP) {
            let sees = |(strip, _): &(usize, _)| {
                self.seen[*strip].start < keys.end && keys.start < self.seen[*strip].end
            };
            let Some((_, first)) = self.strips().find(sees) else { continue };
            let (a, b) = (
                Sliced::strips_of(scores.from(first.start, keys.start).transposed()),
                b.from(0, first.start, 0),
            );
            let (c, depth) = (out.from(keys.start, 0), self.block.len() - first.start);
            (self.kernels.multiply)(&Product {
                ahead: Ahead::NOTHING,
                a,
                b,
                c,
                rows: keys.len(),
                depth,
                cols,
                accumulate: true,
            });
        }
    }

    /// Turns `slopes` from the gradient of the weights into that of the scores.
    unsafe fn through_softmax(&self) {
        let scale = self.scale();
        self.isa.vectorize(
            #[inline(always)]
            |_| {
                for row in 0..self.block.len() {
                    let (weights, slopes) = (self.row(self.weights, row), self.row(self.slopes, row));
                    let mut sums = [0.0; GROUP];
                    for (weights, slopes) in
                        weights.as_chunks::<GROUP>().0.iter().zip(slopes.as_chunks::<GROUP>().0)
                    {
                        for i in 0..GROUP {
                            sums[i] += weights[i] * slopes[i];
                        }
                    }
                    let mean = fold(sums, |a, b| a + b);
                    for (slope, &weight) in slopes.iter_mut().zip(&*weights) {
                        *slope = (*slope - mean) * weight * scale;
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn fold(mut lanes: [f32; GROUP], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = combine(lanes[i], lanes[i + half]);
        }
    }
    lanes[0]
}

/// The softmax of `scores * scale`, or zeros if every score is minus infinity.
#[inline(always)]
fn softmax(scores: &mut [f32], scale: f32, mut machine: Scalars) {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let mut peaks = [f32::MIN; GROUP];
    for group in scores.as_chunks::<GROUP>().0 {
        for i in 0..GROUP {
            peaks[i] = larger(peaks[i], group[i]);
        }
    }
    let peak = fold(peaks, larger);
    let mut sums = [0.0; GROUP];
    for group in scores.as_chunks_mut::<GROUP>().0 {
        for i in 0..GROUP {
            group[i] = math::exp(&mut machine, (group[i] - peak) * scale);
            sums[i] += group[i];
        }
    }
    let total = fold(sums, |a, b| a + b);
    let factor = if total == 0.0 { 0.0 } else { total.recip() };
    scores.iter_mut().for_each(|score| *score *= factor);
}

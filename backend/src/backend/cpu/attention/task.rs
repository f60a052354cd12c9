//! What both passes do with a head: they go through spans of keys, and within each through strips of queries.

#![allow(unsafe_op_in_unsafe_fn, reason = "each method passes on the requirement that `Head` states")]

use std::ops::Range;

use super::head::Head;
use super::products::Products;
use super::softmax::{Softmaxes, Strip};
use crate::backend::cpu::Isa;
use crate::backend::cpu::operands::{Ahead, Matrix, Product, Sliced};

/// The most keys that are packed at once. It is a multiple of every panel.
pub(super) const KEY_SPAN: usize = 512;
/// The queries that are packed at once. It is a multiple of every strip.
pub(super) const QUERY_BLOCK: usize = 96;
/// The widest panel, and the tallest strip.
pub(super) const PANEL: usize = 64;
pub(super) const STRIP: usize = 32;

/// The sizes of a task's own matrices, in words.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    /// The keys of a span, and the features of a query or a value, both padded.
    pub keys: usize,
    pub features: usize,
}

impl Sizes {
    pub fn new(keys: usize, features: usize) -> Self {
        Self { keys: keys.min(KEY_SPAN).next_multiple_of(PANEL), features: features.next_multiple_of(STRIP) }
    }

    /// Of a row with an element for each key. The extra vector keeps rows of a power-of-two length from sharing cache sets.
    pub fn pitch(self) -> usize {
        self.keys + 32
    }

    /// Of the keys or the values of a span, packed either way.
    pub fn packed(self) -> usize {
        self.keys * self.features.next_multiple_of(PANEL)
    }
}

pub(super) struct Task<'a, P: Products> {
    pub head: &'a Head,
    pub q: Matrix<P::Element>,
    pub k: Matrix<P::Element>,
    pub v: Matrix<P::Element>,
    pub products: P,
    pub softmaxes: Softmaxes,
    pub sizes: Sizes,
    pub isa: Isa,
}

impl<P: Products> Task<'_, P> {
    /// `None` if its queries see no key of the span.
    pub unsafe fn strip(&self, queries: Range<usize>, span: &Range<usize>) -> Option<Strip<'_>> {
        let seen = Some(self.head.seen_by(&queries, span)).filter(|seen| !seen.is_empty())?;
        let seen = seen.start - seen.start % self.products.panel()..seen.end;
        let unit = if P::NARROWS { self.products.panel() } else { self.softmaxes.lanes };
        let cover = seen.start..seen.end.next_multiple_of(unit);
        Some(Strip { head: self.head, queries, span: span.clone(), seen, cover })
    }

    /// `c = a b`, or with `accumulate`, `c += a b`. The depth is in elements.
    pub unsafe fn multiply(
        &self,
        (a, b): (Matrix<f32>, Sliced<f32>),
        c: Matrix<f32>,
        [rows, depth, cols]: [usize; 3],
        accumulate: bool,
    ) {
        let a = Sliced::strips_of(a);
        // Panels are padded to whole vectors, and so are the sums.
        let cols = cols.next_multiple_of(self.softmaxes.lanes);
        self.products.multiply(&Product {
            a,
            b,
            c,
            rows,
            depth: P::words(depth),
            cols,
            accumulate,
            ahead: Ahead::NOTHING,
        });
    }

    /// The products of the strip's rows of `left` with the columns that it sees of `by_key`.
    pub unsafe fn score(
        &self,
        strip: &Strip,
        (left, by_key): (Matrix<f32>, Sliced<f32>),
        depth: usize,
        scores: Matrix<f32>,
    ) {
        let Strip { queries, seen, .. } = strip;
        let by_key = by_key.from(seen.start / self.products.panel(), 0, 0);
        self.multiply((left, by_key), scores.from(0, seen.start), [queries.len(), depth, seen.len()], false);
    }

    /// The strip's `weights` as an operand, for which `room` is like them.
    pub unsafe fn operand(
        &self,
        strip: &Strip,
        weights: Matrix<f32>,
        room: Matrix<P::Element>,
    ) -> Matrix<P::Element> {
        if !P::NARROWS {
            return weights.cast();
        }
        let cover = &strip.cover;
        for row in 0..strip.queries.len() {
            self.products.store(weights.at(row, cover.start), room.at(row, cover.start), cover.len());
        }
        (strip.queries.len()..P::STRIP).for_each(|row| room.at(row, cover.start).write_bytes(0, cover.len()));
        room
    }

    /// `sums += weights by_key`, where `by_key` has a row for each key.
    pub unsafe fn mix(
        &self,
        strip: &Strip,
        (weights, by_key): (Matrix<P::Element>, Sliced<f32>),
        sums: Matrix<f32>,
        cols: usize,
    ) {
        let Strip { queries, seen, .. } = strip;
        let per_word = size_of::<f32>() / size_of::<P::Element>();
        let words =
            Matrix::row_major(weights.at(0, seen.start).cast(), weights.row_stride as usize / per_word);
        self.multiply(
            (words, by_key.from(0, seen.start / per_word, 0)),
            sums,
            [queries.len(), seen.len(), cols],
            true,
        );
    }
}

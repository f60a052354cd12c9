//! The checks that compare one operand's axes with another's.
//!
//! The type checker lets a formula pass for any constant if it works out to a number beyond its table. So every op that
//! compares axes makes one of these checks too.

use super::{Size, Verdict, divides, equal, first, unless};
use crate::shape::describe::Axes;
use crate::shape::describe::Part::Shape;
use crate::shape::equivalence::are_one_axis;

pub const fn same(a: Size, b: Size) -> Verdict {
    equal(a, b, "expected an axis of #, found an axis of #")
}

pub const fn features(width: Size, input: &Axes) -> Verdict {
    equal(width, input.before(0).size, "this layer takes # features, but its input has #")
}

pub const fn channels(channels: Size, found: Size) -> Verdict {
    equal(channels, found, "this layer takes # channels, but its input has #")
}

pub const fn same_shape(a: &Axes, b: &Axes) -> Verdict {
    aligned(a, b, [false, false])
}

pub const fn expands(from: &Axes, to: &Axes) -> Verdict {
    aligned(from, to, [true, false])
}

pub const fn broadcast(a: &Axes, b: &Axes) -> Verdict {
    aligned(a, b, [true, true])
}

/// Lined up from the right, constant axes must be equal, apart from a `1` on a side that may stretch.
const fn aligned(a: &Axes, b: &Axes, may_stretch: [bool; 2]) -> Verdict {
    let (Axes::More(before, axis), Axes::More(others, other)) = (a, b) else { return None };
    let stretches = (may_stretch[0] && axis.stretches()) || (may_stretch[1] && other.stretches());
    match equal(axis.size, other.size, "the shapes do not fit: an axis of # meets one of #") {
        Some(objection) if !stretches => Some(objection),
        _ => aligned(before, others, may_stretch),
    }
}

pub const fn matmul(a: &Axes, b: &Axes) -> Verdict {
    let rows = b.before(if matches!(b.rank(), Some(1)) { 0 } else { 1 });
    first([
        equal(
            a.before(0).size,
            rows.size,
            "cannot multiply matrices: the left has # columns, the right has # rows",
        ),
        broadcast(a.without_last(2), b.without_last(2)),
    ])
}

pub const fn kv_heads(heads: Size, kv_heads: Size) -> Verdict {
    divides(heads, kv_heads, "# query heads do not split among # key heads")
}

/// Of queries `[.., heads, T, D]`, keys `[.., key heads, U, D]` and values `[.., key heads, U, E]`.
pub const fn attention(queries: &Axes, keys: &Axes, values: &Axes) -> Verdict {
    let was_split = queries.was_split() || keys.was_split() || values.was_split();
    first([
        equal(queries.before(0).size, keys.before(0).size, "the queries are # wide, but the keys are # wide"),
        equal(keys.before(1).size, values.before(1).size, "there are # keys, but # values"),
        broadcast(keys.without_last(2), values.without_last(2)),
        leading_axes(queries, keys, was_split),
        leading_axes(queries, values, was_split),
    ])
}

/// The type checker takes any two dims before the length for heads. Here they must look like heads too, or a batch
/// that does not fit would have its examples share their keys.
const fn leading_axes(queries: &Axes, keys: &Axes, was_split: bool) -> Verdict {
    let (heads, shared) = (queries.before(2), keys.before(2));
    let others = broadcast(queries.without_last(3), keys.without_last(3));
    if heads.stretches() || shared.stretches() || are_one_axis(heads, shared) {
        return others;
    }
    let are_constant = heads.size.is_some() && shared.size.is_some();
    let rank = queries.listed().0;
    let shapes = &[Shape(queries), Shape(keys)];
    first([
        others,
        unless(
            rank == keys.listed().0 && !keys.has_name(heads) && !queries.has_name(shared),
            "the leading axes of the queries # and of the keys # do not line up",
            shapes,
        ),
        unless(
            rank > 3 || was_split || are_constant,
            "the queries # and the keys # have different batches; if those are heads, `unsqueeze::<0>()` all three",
            shapes,
        ),
        kv_heads(heads.size, shared.size),
    ])
}

/// Of attention's scores, and its mask, bias and lengths.
pub const fn options(scores: &Axes, [mask, bias, lengths]: [&Axes; 3]) -> Verdict {
    first([expands(mask, scores), expands(bias, scores), expands(lengths, scores.without_last(2))])
}

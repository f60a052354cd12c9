//! The comparisons that ops make, each with a message in that op's terms.
//!
//! Errors name these traits. A bound needs only those that [`shape`](super) has too.

// A generic dim equals itself by a supertrait of `Dim`, or else by `or [(A, A)]`, which lets no constant be inferred.

use std::marker::PhantomData;

use super::align::{Resembles, StretchesTo};
use super::compare::{Boxed, NamesAgree, comparison, shape_comparison, step};
use super::formulas::{self, with_spellings};
use super::{Const, Dim, Dyn, One, SameShape, Shape, Simplify, Undecided};

comparison! {
    /// Equality of dims, by their values. `Const<1>` and [`One`] are equal, though only `One` stretches.
    Same, "expected an axis of {A}, found an axis of {B}"
}
// No formula passes here for a bare generic dim: the result's dim would depend on whether that is `One`.
comparison! {
    @pairs Broadcast [] []
    [
        message = "cannot broadcast an axis of {A} with an axis of {B}",
        label = "axes line up from the right, and only a literal `1` stretches",
        note = "`.unsqueeze()` adds such a `1`; a layer's one output is a `Const<1>`, which `.respell::<shape![..]>()` makes one"
    ]
    (formulas::Formula<A>, A) (One, B) (A, One)
    (formulas::Quotient<A>, formulas::OverNumber<A>) (formulas::OverNumber<B>, formulas::Quotient<B>)
}
comparison! {
    /// An axis that broadcasts to another without changing it.
    Expands, or [(A, A), (One, B)], "cannot expand an axis of {A} to one of {B}"
}
shape_comparison! {
    /// A shape that broadcasts to another without changing it.
    ExpandsTo: expands, "cannot expand the shape `{A}` to `{B}`", label = "only a literal `1` stretches"
}

comparison! {
    /// The axes that a matrix product sums over.
    InnerAxes, "cannot multiply matrices: the left has {A} columns, the right has {B} rows"
}
comparison! {
    /// An axis that is to go, and 1.
    Squeezed, or [(A, A), (Dyn, B)], "cannot squeeze an axis of {A}: its size must be 1"
}
shape_comparison! {
    /// The axes along which two tensors are not being joined.
    Joins: equal, "cannot concatenate: the other axes are `{A}` on the left, but `{B}` on the right"
}
comparison! {
    /// The first axes of two tensors that are mapped together.
    MappedAxis, or [(A, A)], "`vmap` and `scan` go along the first axis of all their tensors, but one has {A} and another {B}"
}

// Indices

comparison! {
    /// The axis that indices are positions of, and the one that they are used on.
    Indexed, or [(A, A), (Dyn, B), (A, Dyn)], "these are indices into an axis of {A}, and cannot pick from an axis of {B}"
}
shape_comparison! {
    /// The axes along which an index tensor does not pick.
    IndexAxes: equal, "cannot gather or scatter: the tensor's other axes are `{A}`, but the index has `{B}`"
}
shape_comparison! {
    /// The axes of a list of indices after its first, and none.
    FurtherAxes: equal, "the index must have one axis, but has the further axes `{A}`"
}

// Layers

comparison! {
    /// The width that a layer takes, and the width that it is given.
    Features,
    // A layer's weights give its features their meaning, so their factors may come in either order.
    or [(formulas::Product<A>, formulas::Commuted<A>), (formulas::Product<A>, formulas::CommutedGroups<A, B>)],
    "this layer takes {A} features, but its input has {B}"
}
comparison! {
    /// The channels that a layer takes, and those of its input.
    Channels, "this layer takes {A} channels, but its input has {B}"
}
comparison! {
    /// The channels that a convolution's weight takes, and those of its input.
    ConvChannels, "the convolution takes {A} channels, but its input has {B}"
}
shape_comparison! {
    /// What a selective scan needs beside its input, and what it is given.
    ScanInput: equal, "the scan needs the shape `{A}`, found `{B}`"
}

// Attention

comparison! {
    /// The widths of attention's queries and keys.
    KeyWidth, or [(A, A)], "attention: the queries are {A} wide, but the keys are {B} wide"
}
comparison! {
    /// The lengths of attention's keys and values.
    KeyCount, or [(A, A)], "attention: there are {A} keys, but {B} values"
}
shape_comparison! {
    /// The shape of attention's mask, and that of its scores.
    MaskOf: expands, "attention: the mask's shape `{A}` does not broadcast to the scores' `{B}`",
    label = "the scores are `[.., heads, queries, keys]`, and only a literal `1` stretches"
}
shape_comparison! {
    /// The shape of attention's bias, and that of its scores.
    BiasOf: expands, "attention: the bias's shape `{A}` does not broadcast to the scores' `{B}`",
    label = "the scores are `[.., heads, queries, keys]`, and only a literal `1` stretches"
}
shape_comparison! {
    /// The shape of attention's lengths, and the axes before the length.
    LengthsOf: expands, "attention: the lengths' shape `{A}` does not broadcast to the leading axes `{B}`",
    label = "for `[batch, heads, length, width]`, the lengths are `[batch, 1]`"
}
shape_comparison! {
    /// The shape of the mask that the ids of packed documents stand for, and that of attention's scores.
    DocumentsOf: expands, "attention: the documents' ids stand for a mask `{A}`, which does not broadcast to the scores' `{B}`",
    label = "for `[batch, heads, length, width]`, the ids are `[batch, length]`"
}
shape_comparison! {
    /// The axes before the length in the two sequences of cross-attention.
    SameBatch: equal, "cross-attention: the input's leading axes are `{A}`, but the memory's are `{B}`"
}
shape_comparison! {
    /// The positions of a sequence, and the shape of its padding mask.
    PaddingMask: equal, "the padding mask must have the shape `{A}`, found `{B}`"
}

// Losses

shape_comparison! {
    /// The shape of a prediction, and that of its target.
    Targets: equal, "a loss never broadcasts: the prediction has the shape `{A}`, the target `{B}`"
}
shape_comparison! {
    /// The shape of a prediction's rows, and that of their labels.
    Labels: equal, "the loss needs labels of shape `{A}`, found `{B}`"
}
shape_comparison! {
    /// The classes of a loss, and the shape of their weights.
    ClassWeights: equal, "the loss needs class weights of shape `{A}`, found `{B}`"
}
shape_comparison! {
    /// The axes that number the sequences of a CTC loss, and those of its targets or its lengths.
    CtcSequences: equal, "ctc_loss: the sequences have the leading axes `{A}`, but their targets or lengths have `{B}`",
    label = "the log-probabilities are `[.., frames, classes]`, the targets `[.., labels]`, and both lengths `[..]`"
}

// Linear algebra

comparison! {
    /// The rows and the columns of a matrix that must be square.
    SquareSides, or [(A, A)], "the matrix must be square, but has {A} rows and {B} columns"
}
comparison! {
    /// The side of a matrix, and the rows of the right-hand side that it is solved for.
    Equations, or [(A, A)], "cannot solve: the matrix has {A} rows, the right-hand side has {B}"
}

// Patterns

comparison! {
    /// Two axes with one letter in an `einsum!`.
    EinsumAxis[LETTER: char, FIRST: usize, SECOND: usize], or [(A, A)],
    "einsum: {LETTER} is {A} in operand {FIRST}, but {B} in operand {SECOND}"
}
shape_comparison! {
    /// What `...` stands for in two operands of an `einsum!`.
    EinsumRest: equal, "einsum: `...` is `{A}` in one operand, but `{B}` in another"
}
comparison! {
    /// What the pattern of a `rearrange!` says of an axis, and that axis.
    RearrangedAxis[AXIS: usize], or [(A, A), (A, Dyn)], "rearrange: axis {AXIS} must be {A}, but is {B}"
}

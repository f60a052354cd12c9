//! One trait for each way in which an op combines shapes, with impls for tuples and for [`Any`].
//!
//! Each op compares axes through a trait of its own, so that a mistake is explained in that op's terms.

use super::{Any, At, Const, Dim, DimAt, Dyn, One, Quot, Same, Shape, Stretch};
use crate::shape;

/// A comparison under another name, with another message.
macro_rules! comparison {
    ($(#[$doc:meta])* $name:ident: $base:ident, $($message:tt)*) => {
        $(#[$doc])*
        #[diagnostic::on_unimplemented(
            message = $($message)*,
            note = "if a dim is a formula, such as `Sum<..>` or `Windows<..>`, work it out first with `.simplify()`"
        )]
        pub trait $name<Found> {}
        #[diagnostic::do_not_recommend]
        impl<A: $base<B>, B> $name<B> for A {}
    };
}
pub(super) use comparison;

/// No shape and no dim. An impl for it never applies, but while an argument's shape is still unknown it keeps the
/// compiler from settling on another impl, and then reporting a bare "mismatched types" in place of our message.
#[doc(hidden)]
#[derive(Debug)]
pub enum Undecided {}

/// Equality of shapes, axis by axis as [`Same`]. [`Any`] may equal any.
#[diagnostic::on_unimplemented(
    message = "expected the shape `{Self}`, found `{Found}`",
    note = "if a dim is a formula, such as `Sum<..>` or `Windows<..>`, work it out first with `.simplify()`"
)]
pub trait SameShape<Found> {}
#[diagnostic::do_not_recommend]
impl SameShape<()> for () {}
#[diagnostic::do_not_recommend]
impl SameShape<Any> for () {}
#[diagnostic::do_not_recommend]
impl<P: SameShape<Q>, Q, A: Same<B>, B> SameShape<(Q, B)> for (P, A) {}
#[diagnostic::do_not_recommend]
impl<P, A> SameShape<Any> for (P, A) {}
#[diagnostic::do_not_recommend]
impl<S> SameShape<S> for Any {}

/// NumPy's broadcasting, except that only [`One`] stretches.
#[diagnostic::on_unimplemented(message = "cannot broadcast the shape `{Self}` with `{Rhs}`")]
pub trait Broadcast<Rhs> {
    /// The shape of the result.
    type Out: Shape;
}
#[diagnostic::do_not_recommend]
impl<S: Shape> Broadcast<S> for () {
    type Out = S;
}
#[diagnostic::do_not_recommend]
impl<P: Shape, A: Dim> Broadcast<()> for (P, A) {
    type Out = Self;
}
impl<P: Broadcast<Q>, Q, A: Stretch<B>, B> Broadcast<(Q, B)> for (P, A) {
    type Out = (P::Out, A::Out);
}
#[diagnostic::do_not_recommend]
impl<S: Shape> Broadcast<S> for Any {
    type Out = Self;
}
#[diagnostic::do_not_recommend]
impl<P: Shape, A: Dim> Broadcast<Any> for (P, A) {
    type Out = Any;
}

/// The shape that `A` and `B` broadcast to.
pub type Both<A, B> = <A as Broadcast<B>>::Out;

/// A shape that broadcasts to `To` without changing it.
#[diagnostic::on_unimplemented(
    message = "cannot expand the shape `{Self}` to `{To}`",
    label = "only a literal `1` stretches",
    note = "if a dim is a formula, such as `Sum<..>` or `Windows<..>`, work it out first with `.simplify()`"
)]
pub trait ExpandsTo<To> {}
#[diagnostic::do_not_recommend]
impl<S, To: Broadcast<S, Out: SameShape<To>>> ExpandsTo<To> for S {}

comparison! {
    /// The axes that a matrix product sums over.
    InnerAxes: Same, "cannot multiply matrices: the left has `{Self}` columns, the right has `{Found}` rows"
}

/// A matrix product. Leading axes broadcast, and a vector is a row on the left or a column on the right.
#[diagnostic::on_unimplemented(
    message = "cannot multiply tensors of shapes `{Self}` and `{Rhs}`: both need an axis"
)]
pub trait Matmul<Rhs> {
    /// The shape of the product.
    type Out: Shape;
}
impl<P: Broadcast<Q>, Q, M: Dim, K: InnerAxes<L>, L, N: Dim> Matmul<shape![..Q, L, N]> for shape![..P, M, K] {
    type Out = shape![..P::Out, M, N];
}
impl<P: Shape, M: Dim, K: InnerAxes<L>, L> Matmul<shape![L]> for shape![..P, M, K] {
    type Out = (P, M);
}
impl<Q: Shape, K: InnerAxes<L>, L, N: Dim> Matmul<shape![..Q, L, N]> for shape![K] {
    type Out = (Q, N);
}
impl<K: InnerAxes<L>, L> Matmul<shape![L]> for shape![K] {
    type Out = ();
}
impl<S> Matmul<S> for Any {
    type Out = Self;
}
impl<P, K> Matmul<Any> for (P, K) {
    type Out = Any;
}

comparison! {
    /// The width that a layer takes, and the width that it is given.
    Features: Same, "this layer takes `{Self}` features, but its input has `{Found}`"
}

/// A shape whose last axis is `I`, as a layer needs it.
#[diagnostic::on_unimplemented(
    message = "this layer takes a last axis of `{I}`, but its input has the shape `{Self}`"
)]
pub trait Project<I>: Shape {
    /// The shape with `O` as its last axis.
    type Projected<O: Dim>: Shape;
}
// `I` comes first in the comparison so that `flatten` can infer `D` from it.
impl<P: Shape, D: Dim, I: Features<D>> Project<I> for (P, D) {
    type Projected<O: Dim> = (P, O);
}
#[diagnostic::do_not_recommend]
impl<I> Project<I> for Any {
    type Projected<O: Dim> = Self;
}

/// A shape `[.., length, width]`.
#[diagnostic::on_unimplemented(message = "expected a shape `[.., length, width]`, found `{Self}`")]
pub trait Sequence: Shape {}
#[diagnostic::do_not_recommend]
impl<P: Shape, T: Dim, D: Dim> Sequence for shape![..P, T, D] {}
#[diagnostic::do_not_recommend]
impl Sequence for Any {}

/// A shape `[.., length, width]` whose width is to be split into `H` heads.
#[diagnostic::on_unimplemented(message = "`split_heads` needs a shape `[.., length, width]`, found `{Self}`")]
pub trait SplitHeads<H> {
    /// `[.., H, length, width / H]`
    type Out: Shape;
}
#[diagnostic::do_not_recommend]
impl<P: Shape, T: Dim, D: Dim, H: Dim> SplitHeads<H> for shape![..P, T, D] {
    type Out = shape![..P, H, T, Quot<D, H>];
}
#[diagnostic::do_not_recommend]
impl<H: Dim> SplitHeads<H> for Any {
    type Out = Self;
}
#[diagnostic::do_not_recommend]
impl<S> SplitHeads<Undecided> for S {
    type Out = ();
}

/// A shape that splitting heads gives.
#[diagnostic::on_unimplemented(
    message = "`merge_heads` needs a shape `[.., H, length, Quot<width, H>]`, found `{Self}`",
    note = "`rearrange!(\"b h t d -> b t (h d)\", ..)` merges any axes"
)]
pub trait MergeHeads: Shape {
    /// `[.., length, width]`
    type Out: Shape;
}
#[diagnostic::do_not_recommend]
impl<P: Shape, H: Dim, T: Dim, D: Dim> MergeHeads for shape![..P, H, T, Quot<D, H>] {
    type Out = shape![..P, T, D];
}
#[diagnostic::do_not_recommend]
impl MergeHeads for Any {
    type Out = Self;
}

comparison! {
    /// The widths of attention's queries and keys.
    KeyWidth: Same, "attention: the queries are `{Self}` wide, but the keys are `{Found}` wide"
}
comparison! {
    /// The lengths of attention's keys and values.
    KeyCount: Same, "attention: there are `{Self}` keys, but `{Found}` values"
}

/// Queries `[.., T, D]` that can attend to keys `[.., U, D]` with values `[.., U, E]`. Leading axes broadcast.
#[diagnostic::on_unimplemented(
    message = "attention needs three shapes `[.., length, width]`, found `{Self}`, `{K}` and `{V}`"
)]
pub trait Attend<K, V> {
    /// `[.., T, U]`
    type Scores: Shape;
    /// `[.., T, E]`
    type Out: Shape;
}
impl<P, T, D, Q, U, C, R, W, E> Attend<shape![..Q, U, C], shape![..R, W, E]> for shape![..P, T, D]
where
    P: Broadcast<Q, Out: Broadcast<R>>,
    D: KeyWidth<C>,
    U: Dim + KeyCount<W>,
    T: Dim,
    E: Dim,
{
    type Scores = shape![..Both<P::Out, R>, T, U];
    type Out = shape![..Both<P::Out, R>, T, E];
}
#[diagnostic::do_not_recommend]
impl<K, V> Attend<K, V> for Any {
    type Scores = Self;
    type Out = Self;
}
#[diagnostic::do_not_recommend]
impl<P, D, V> Attend<Any, V> for (P, D) {
    type Scores = Any;
    type Out = Any;
}
#[diagnostic::do_not_recommend]
impl<P, D, Q, C> Attend<(Q, C), Any> for (P, D) {
    type Scores = Any;
    type Out = Any;
}
#[diagnostic::do_not_recommend]
impl<P, D, Q, C> Attend<(Q, C), Undecided> for (P, D) {
    type Scores = ();
    type Out = ();
}

comparison! {
    /// The axes along which two tensors are not being joined.
    Joins: SameShape, "cannot concatenate: the other axes are `{Self}` on the left, but `{Found}` on the right"
}
comparison! {
    /// The axes along which an index tensor does not pick.
    IndexAxes: SameShape, "cannot gather or scatter: the tensor's other axes are `{Self}`, but the index has `{Found}`"
}
comparison! {
    /// The shape of a prediction's rows, and that of their labels.
    Labels: SameShape, "the loss needs labels of shape `{Self}`, found `{Found}`"
}

comparison! {
    /// The classes of a loss, and the shape of their weights.
    ClassWeights: SameShape, "the loss needs class weights of shape `{Self}`, found `{Found}`"
}
comparison! {
    /// The shape of a prediction, and that of its target.
    Targets: SameShape, "a loss never broadcasts: the prediction has the shape `{Self}`, the target `{Found}`"
}
comparison! {
    /// The axes before the length in the two sequences of cross-attention.
    SameBatch: SameShape, "cross-attention: the input's leading axes are `{Self}`, but the memory's are `{Found}`"
}
comparison! {
    /// The positions of a sequence, and the shape of its padding mask.
    PaddingMask: SameShape, "the padding mask must have the shape `{Self}`, found `{Found}`"
}
comparison! {
    /// The channels that a layer takes, and those of its input.
    Channels: Same, "this layer takes `{Self}` channels, but its input has `{Found}`"
}

comparison! {
    /// The first axes of two tensors that are mapped together.
    MappedAxis: Same, "`vmap` maps the first axis of all its tensors, but one has `{Self}` and another `{Found}`"
}

/// A shape `[N, C, ..]`.
#[diagnostic::on_unimplemented(message = "this layer takes a shape `[N, {C}, ..]`, found `{Self}`")]
pub trait HasChannels<C>: Shape {}
impl<P: Shape, D: Dim, C: Channels<DimAt<Self, 1>>> HasChannels<C> for (P, D) where Self: At<1> {}
#[diagnostic::do_not_recommend]
impl<C> HasChannels<C> for Any {}

/// An axis of size 1.
#[diagnostic::on_unimplemented(
    message = "cannot squeeze an axis of `{Self}`: its size must be 1",
    note = "if a dim is a formula, such as `Sum<..>` or `Windows<..>`, work it out first with `.simplify()`"
)]
pub trait Squeezable {}
#[diagnostic::do_not_recommend]
impl<D> Squeezable for D where One: Same<D> {}

/// A shape with one element.
#[diagnostic::on_unimplemented(
    message = "`item` needs a tensor of one element, found the shape `{Self}`",
    note = "reduce it first, or use `to_vec`"
)]
pub trait Single {}
#[diagnostic::do_not_recommend]
impl Single for () {}
#[diagnostic::do_not_recommend]
impl Single for Any {}
#[diagnostic::do_not_recommend]
impl<P: Single, D: Squeezable> Single for (P, D) {}

/// A shape whose first axis indices of shape `I` can pick from.
#[diagnostic::on_unimplemented(message = "`gather_rows` needs a first axis, found the shape `{Self}`")]
pub trait Rows<I> {
    /// The axes of `I`, then the others.
    type Out: Shape;
}
#[diagnostic::do_not_recommend]
impl<I: Shape, D> Rows<I> for shape![D] {
    type Out = I;
}
#[diagnostic::do_not_recommend]
impl<I, P, C, D: Dim> Rows<I> for shape![..P, C, D]
where
    (P, C): Rows<I>,
{
    type Out = Then<<(P, C) as Rows<I>>::Out, D>;
}
#[diagnostic::do_not_recommend]
impl<I> Rows<I> for Any {
    type Out = Self;
}

/// The first axis of `S`.
pub type First<S> = <S as Shape>::FirstOr<Dyn>;

/// The axes of `A`, then those of `B`.
pub type Concat<A, B> = <B as Shape>::Following<A>;

/// `S` with `D` as a new last axis.
pub type Then<S, D> = <S as Shape>::Like<(S, D)>;

/// The length of an array literal, up to 64, as the dim that [`shape!`](crate::shape!) makes of that number.
#[diagnostic::on_unimplemented(
    message = "`Tensor::new` takes arrays of up to 64, not `{Self}`",
    note = "use `Tensor::from_slice`"
)]
pub trait Literal {
    /// [`One`] for 1, and otherwise itself.
    type Dim: Dim;
}

macro_rules! literals {
    ($($size:literal)*) => {$(
        #[diagnostic::do_not_recommend]
        impl Literal for Const<$size> {
            type Dim = Self;
        }
    )*};
}
literals!(0 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32);
literals!(33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63 64);
#[diagnostic::do_not_recommend]
impl Literal for Const<1> {
    type Dim = One;
}

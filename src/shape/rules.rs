//! One trait for each way in which an op combines shapes, with impls for tuples and for [`Any`].

use std::marker::PhantomData;

use super::compare::{Boxed, after};
use super::messages::Squeezed;
use super::{
    Any, At, Broadcast, Channels, Const, Dim, DimAt, Dyn, Features, InnerAxes, One, Prod, Quot, Shape,
};
use crate::shape;

/// No shape and no dim. An impl for it never applies, but while an argument's shape is still unknown it keeps the
/// compiler from settling on another impl, and then reporting a bare "mismatched types" in place of our message.
#[doc(hidden)]
#[derive(Debug)]
pub enum Undecided {}

/// A matrix product. Leading axes broadcast, and a vector is a row on the left or a column on the right.
#[diagnostic::on_unimplemented(
    message = "cannot multiply tensors of shapes `{Self}` and `{Rhs}`: both need an axis"
)]
pub trait Matmul<Rhs> {
    /// The shape of the product.
    type Out: Shape;
}
impl<P: Broadcast<Q>, Q, M: Dim, K: InnerAxes<L>, L, N: Dim> Matmul<shape![..Q, L, N]> for shape![..P, M, K] {
    type Out = after!(K: InnerAxes<L> => shape![..P::Out, M, N]);
}
impl<P: Shape, M: Dim, K: InnerAxes<L>, L> Matmul<shape![L]> for shape![..P, M, K] {
    type Out = after!(K: InnerAxes<L> => (P, M));
}
impl<Q: Shape, K: InnerAxes<L>, L, N: Dim> Matmul<shape![..Q, L, N]> for shape![K] {
    type Out = after!(K: InnerAxes<L> => (Q, N));
}
impl<K: InnerAxes<L>, L> Matmul<shape![L]> for shape![K] {
    type Out = after!(K: InnerAxes<L> => ());
}
impl<S> Matmul<S> for Any {
    type Out = Self;
}
impl<P, K> Matmul<Any> for (P, K) {
    type Out = Any;
}

/// A shape whose last axis is `I`, as a layer needs it.
#[diagnostic::on_unimplemented(
    message = "this layer takes a last axis of `{I}`, but its input has the shape `{Self}`"
)]
pub trait Project<I>: Shape {
    /// The shape with `O` as its last axis.
    type Projected<O: Dim>: Shape;
    #[doc(hidden)]
    type Then<X>: Boxed<Type = X>;
}
impl<P: Shape, D: Dim, I: Features<D>> Project<I> for (P, D) {
    type Projected<O: Dim> = after!(I: Features<D> => (P, O));
    type Then<X> = <I as Features<D>>::Then<X>;
}
#[diagnostic::do_not_recommend]
impl<I> Project<I> for Any {
    type Projected<O: Dim> = Self;
    type Then<X> = PhantomData<X>;
}

/// A shape `[.., length, width]`.
#[diagnostic::on_unimplemented(message = "expected a shape `[.., length, width]`, found `{Self}`")]
pub trait Sequence: Shape {
    /// `[.., H]`: the leading axes once it is split into heads.
    type Heads<H: Dim>: Shape;
    /// `[.., H, length, Keys]`: the scores of attention from it.
    type Scores<H: Dim, Keys: Dim>: Shape;
    /// Its length.
    type Length: Dim;
}
#[diagnostic::do_not_recommend]
impl<P: Shape, T: Dim, D: Dim> Sequence for shape![..P, T, D] {
    type Heads<H: Dim> = (P, H);
    type Scores<H: Dim, Keys: Dim> = shape![..P, H, T, Keys];
    type Length = T;
}
#[diagnostic::do_not_recommend]
impl Sequence for Any {
    type Heads<H: Dim> = Self;
    type Scores<H: Dim, Keys: Dim> = Self;
    type Length = Dyn;
}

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

/// A shape `[.., heads, length, width]`.
#[diagnostic::on_unimplemented(
    message = "`merge_heads` needs a shape `[.., heads, length, width]`, found `{Self}`"
)]
pub trait MergeHeads: Shape {
    /// `[.., length, heads * width]`
    type Out: Shape;
}
#[diagnostic::do_not_recommend]
impl<P: Shape, H: Dim, T: Dim, E: Dim> MergeHeads for shape![..P, H, T, E] {
    type Out = shape![..P, T, Prod<H, E>];
}
#[diagnostic::do_not_recommend]
impl MergeHeads for Any {
    type Out = Self;
}

/// A shape of two axes or more.
#[diagnostic::on_unimplemented(
    message = "`flatten` needs a first axis and others after it, found the shape `{Self}`",
    note = "behind a generic prefix, `flatten_from` counts from the end"
)]
pub trait Flattens: Shape {
    /// The product of the axes after the first.
    type Product: Dim;
    /// The first axis, then `D`.
    type With<D: Dim>: Shape;
}
#[diagnostic::do_not_recommend]
impl<N: Dim, A: Dim> Flattens for shape![N, A] {
    type Product = A;
    type With<D: Dim> = shape![N, D];
}
#[diagnostic::do_not_recommend]
impl<P: Shape, A: Dim, B: Dim, C: Dim> Flattens for shape![..P, A, B, C]
where
    shape![..P, A, B]: Flattens,
{
    type Product = Prod<<shape![..P, A, B] as Flattens>::Product, C>;
    type With<D: Dim> = <shape![..P, A, B] as Flattens>::With<D>;
}
#[diagnostic::do_not_recommend]
impl Flattens for Any {
    type Product = Dyn;
    type With<D: Dim> = Self;
}

/// A shape `[N, C, ..]`.
#[diagnostic::on_unimplemented(message = "this layer takes a shape `[N, {C}, ..]`, found `{Self}`")]
pub trait HasChannels<C>: Shape {
    #[doc(hidden)]
    type Then<X>: Boxed<Type = X>;
}
impl<P: Shape, D: Dim, C: Channels<DimAt<Self, 1>>> HasChannels<C> for (P, D)
where
    Self: At<1>,
{
    type Then<X> = <C as Channels<DimAt<Self, 1>>>::Then<X>;
}
#[diagnostic::do_not_recommend]
impl<C> HasChannels<C> for Any {
    type Then<X> = PhantomData<X>;
}

/// An axis of size 1.
pub trait Squeezable {}
impl<D: Squeezed<One>> Squeezable for D {}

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

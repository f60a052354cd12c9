//! The shapes of attention.

use super::compare::after;
use super::{Any, Broadcast, Dim, KeyCount, KeyWidth, One, Shape, Undecided};
use crate::shape;

/// A number of query heads that can share fewer key heads: any dim but [`One`], which broadcasts.
///
/// Generic code needs this bound on its query heads if its key heads are another dim.
#[diagnostic::on_unimplemented(
    message = "attention: the queries have the generic axis `{Self}` before their length, and the keys have another",
    note = "if these are heads that share fewer key heads, add the bound `{Self}: shapewise::shape::HeadCount`"
)]
pub trait HeadCount {}

/// Query heads beside `Keys` heads. That the keys' divide them is left to the build, or to run time.
pub trait ShareKeys<Keys> {
    /// The heads of the result.
    type Out: Dim;
}
impl<H: HeadCount + Dim, K> ShareKeys<K> for H {
    type Out = H;
}
#[diagnostic::do_not_recommend]
impl<K: Dim> ShareKeys<K> for One {
    type Out = K;
}

/// The axes of queries before their length, beside those of keys. The last are heads, and the others broadcast.
#[diagnostic::on_unimplemented(
    message = "attention: the queries' leading axes are `{Self}`, but the keys' are `{Keys}`"
)]
pub trait LeadingAxes<Keys> {
    /// Those of the result.
    type Out: Shape;
}
#[diagnostic::do_not_recommend]
impl<S: Shape> LeadingAxes<S> for () {
    type Out = S;
}
#[diagnostic::do_not_recommend]
impl<P: Shape, H: Dim> LeadingAxes<()> for (P, H) {
    type Out = Self;
}
impl<P: Broadcast<Q>, Q, H: ShareKeys<K>, K> LeadingAxes<(Q, K)> for (P, H) {
    type Out = (P::Out, H::Out);
}
#[diagnostic::do_not_recommend]
impl<S> LeadingAxes<S> for Any {
    type Out = Self;
}

/// Queries `[.., T, D]` that can attend to keys `[.., U, D]` with values `[.., U, E]`.
#[diagnostic::on_unimplemented(
    message = "attention needs three shapes `[.., length, width]`, found `{Self}`, `{K}` and `{V}`"
)]
pub trait Attend<K, V> {
    /// `[..]`
    type Leading: Shape;
    /// `[.., T, U]`
    type Scores: Shape;
    /// `[.., T, Keys]`
    type ScoresFor<Keys: Dim>: Shape;
    /// `[.., T, E]`
    type Out: Shape;
}
impl<P, T: Dim, D, Q, U, C, R, W, E: Dim> Attend<shape![..Q, U, C], shape![..R, W, E]> for shape![..P, T, D]
where
    Q: Broadcast<R>,
    P: LeadingAxes<Q::Out>,
    D: KeyWidth<C>,
    U: Dim + KeyCount<W>,
{
    type Leading = P::Out;
    type Scores = shape![..P::Out, T, U];
    type ScoresFor<Keys: Dim> = shape![..P::Out, T, Keys];
    type Out = shape![..P::Out, after!(D: KeyWidth<C> => T), after!(U: KeyCount<W> => E)];
}

/// The shape of the ids of packed documents: `[batch, length]`, with any number of axes for the batch.
#[diagnostic::on_unimplemented(
    message = "the ids of documents need a shape `[batch, length]`, found `{Self}`"
)]
pub trait DocumentIds: Shape {
    /// `[batch, 1, length, length]`: the shape of the mask that they stand for.
    type Mask: Shape;
}
impl<L: Dim> DocumentIds for shape![L] {
    type Mask = shape![L, L];
}
impl<P: Shape, B: Dim, L: Dim> DocumentIds for shape![..P, B, L] {
    type Mask = shape![..P, B, 1, L, L];
}
impl DocumentIds for Any {
    type Mask = Self;
}

macro_rules! untyped {
    ($([$($generic:ident),*] $queries:ty, $keys:ty, $values:ty;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generic),*> Attend<$keys, $values> for $queries {
            type Leading = Any;
            type Scores = Any;
            type ScoresFor<Keys: Dim> = Any;
            type Out = Any;
        }
    )*};
}
untyped! {
    [K, V] Any, K, V;
    [P, D, V] (P, D), Any, V;
    [P, D, Q, C] (P, D), (Q, C), Any;
    [P, D, Q, C] (P, D), (Q, C), Undecided;
}

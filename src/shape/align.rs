//! Comparing two shapes, whose axes line up from the right.

use super::class::{Formula, Plain, Unit};
use super::compare::NamesAgree;
use super::formulas::{self, spellings, with_spellings};
use super::messages::Expands;
use super::{Any, Const, Dim, One, Same, Shape, Simplify, Stretch};

/// A shape that expands to `To` if its formulas work out as they must.
pub trait Resembles<To> {}
impl<S> Resembles<S> for () {}
impl<S> Resembles<S> for Any {}
impl<P, A> Resembles<Any> for (P, A) {}
impl<P: Resembles<Q>, Q, A: Dim, B: Dim> Resembles<(Q, B)> for (P, A)
where
    dyn SpeltOrFormula<A, B>: Classes<(A, A::Class), (B, B::Class)>,
    dyn SpeltOrKnown<A, B>: Comparable<A, B>,
{
}

/// Two dims with their classes, if the first stretches, they are the same, or one is a formula.
pub trait Classes<A, B> {}
pub trait SpeltOrFormula<A: Dim, B: Dim>:
    Classes<(A, A::Class), (A, A::Class)>
    + Classes<(One, Unit), (B, B::Class)>
    + Classes<(Const<1>, Plain), (One, Unit)>
    + Classes<(A, Formula), (B, B::Class)>
    + Classes<(A, A::Class), (B, Formula)>
{
}

/// Two dims that can differ only as numbers, or of which the first stretches.
pub trait Comparable<A, B> {}
impl<T: ?Sized, A: Simplify<Out: NamesAgree<B::Out>>, B: Simplify> Comparable<A, B> for T {}
with_spellings!(spellings, SpeltOrKnown: Comparable(A, A)(One, B));

/// Equality of shapes, axis by axis as [`Same`]. [`Any`] may equal any.
#[diagnostic::on_unimplemented(message = "expected the shape `{Self}`, found `{Found}`")]
pub trait SameShape<Found> {}
#[diagnostic::do_not_recommend]
impl SameShape<()> for () {}
#[diagnostic::do_not_recommend]
impl SameShape<Any> for () {}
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

/// A shape that expands to `To`, by the values of its formulas.
pub trait StretchesTo<To> {}
impl<S> StretchesTo<S> for () {}
impl<S> StretchesTo<S> for Any {}
impl<P, A> StretchesTo<Any> for (P, A) {}
impl<P: StretchesTo<Q>, Q, A: Expands<B>, B> StretchesTo<(Q, B)> for (P, A) {}

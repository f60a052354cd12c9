//! Comparing formulas in named dims, which unlike generic ones can be taken apart to any depth.
//!
//! A formula is a core with constant arithmetic around it: `(Seq + 3 - 4) / 1 + 1` has the core `Seq`. Two are equal if
//! their cores are, and their arithmetic makes the same of one number. That has all the usual divisors, so divisions
//! are taken to leave no remainder. Where one does, the sizes differ, and an op that meets both panics.

use typenum::{B0, B1};

use super::class::{IfDyn, NoFormula};
use super::evaluate::{Evaluate, NumberOf};
use super::formulas::{self, spellings, with_spellings};
use super::simplify::Kind;
use super::{Const, Dim, Half, Prod, Quot, Same, Sum, Transposed, Windows};

/// What stands for a core: `64 * 9 * 5 * 7`.
pub enum Probe {}

impl Evaluate for Probe {
    type Number = NumberOf<Const<20160>>;
}

/// Two dims that have been worked out and are equal, though they have names in them.
pub trait Equivalent<Other> {}
impl<A: Dim, B: Dim> Equivalent<B> for A where dyn EquivalentSpelt<A, B>: EquivalentAre<A, B> {}

with_spellings!(spellings, EquivalentSpelt: EquivalentAre(A, A));
pub trait EquivalentAre<A, B> {}
impl<T: ?Sized, A: Around<Core: Cores<B::Core, A, B>>, B: Around> EquivalentAre<A, B> for T {}

/// A dim with a name in it.
pub trait Around {
    /// A name, or a formula that divides by one, or has one in both operands.
    type Core;
    /// The same arithmetic around another core.
    type With<Core>;
}

impl<D: NoFormula + Kind<IsConstant = B0>> Around for D {
    type Core = D;
    type With<Core> = Core;
}

/// The same, given which of its two operands are constant.
pub trait AroundIf<First, Second> {
    type Core;
    type With<Core>;
}

macro_rules! formulas {
    ($($formula:ident<A, $second:ty $(, $other:ident)*> [$($generics:tt)*];)*) => {$(
        impl<A: Kind, B: Dim, $($generics)*> Around for $formula<A, B $(, $other)*>
        where
            $second: Kind,
            $formula<A, $second $(, $other)*>: AroundIf<A::IsConstant, <$second as Kind>::IsConstant>,
        {
            type Core = <$formula<A, $second $(, $other)*> as AroundIf<A::IsConstant, <$second as Kind>::IsConstant>>::Core;
            type With<Core> =
                <$formula<A, $second $(, $other)*> as AroundIf<A::IsConstant, <$second as Kind>::IsConstant>>::With<Core>;
        }
        impl<A: Around, B, $($generics)*> AroundIf<B0, B1> for $formula<A, B $(, $other)*> {
            type Core = A::Core;
            type With<Core> = $formula<A::With<Core>, B $(, $other)*>;
        }
        impl<A, B, $($generics)*> AroundIf<B0, B0> for $formula<A, B $(, $other)*> {
            type Core = Self;
            type With<Core> = Core;
        }
    )*};
}
formulas! {
    Sum<A, B> [];
    Prod<A, B> [];
    // The number in `size / 2` is in no type. Inside a larger formula it is taken for the usual one, and checked at run time.
    Quot<A, IfDyn<B, Const<2>, B>> [];
    Windows<A, B, W> [W];
    Transposed<A, B, W, EXTRA> [W, const EXTRA: usize];
}

impl<A, B: Around> AroundIf<B1, B0> for Sum<A, B> {
    type Core = B::Core;
    type With<Core> = Sum<A, B::With<Core>>;
}

impl<A, B: Around> AroundIf<B1, B0> for Prod<A, B> {
    type Core = B::Core;
    type With<Core> = Prod<A, B::With<Core>>;
}

impl<A, B> AroundIf<B1, B0> for Quot<A, B> {
    type Core = Self;
    type With<Core> = Core;
}

impl<A: Around> Around for Half<A> {
    type Core = A::Core;
    type With<Core> = Half<A::With<Core>>;
}

/// Two formulas whose arithmetic agrees.
pub trait SameArithmetic<Other> {}
impl<A: Around, B: Around> SameArithmetic<B> for A
where
    B::With<Probe>: Evaluate,
    A::With<Probe>: Evaluate<Number = NumberOf<B::With<Probe>>>,
{
}

/// The core of `A`, if it and the `Other` core of `B` make the two equal.
pub trait Cores<Other, A, B> {}

impl<X: NoFormula, A: SameArithmetic<B>, B> Cores<X, A, B> for X {}

with_spellings!(spellings, OperandsSpelt: OperandsAre(A, A));
/// Two formulas with equal operands. Names keep their order, which is that of the elements.
pub trait OperandsAre<A, B> {}
impl<T: ?Sized, A: Dim<Left: Same<B::Left>, Right: Same<B::Right>>, B: Dim> OperandsAre<A, B> for T {}

macro_rules! alike {
    ($($formula:ident)*) => {$(
        impl<P: Dim, Q: Dim, R: Dim, S: Dim, A: SameArithmetic<B>, B> Cores<$formula<R, S>, A, B> for $formula<P, Q> where
            dyn OperandsSpelt<$formula<P, Q>, $formula<R, S>>: OperandsAre<$formula<P, Q>, $formula<R, S>>
        {
        }
    )*};
}
alike!(Sum Prod Quot);

/// Cores of two kinds, on either side. The first is the core of `A`, and can be equal only as these bounds say.
macro_rules! unlike {
    ($([$($generics:tt)*] $first:ty, $second:ty where [$($bounds:tt)*];)*) => {$(
        impl<$($generics)*, A: Around, B: Around> Cores<$second, A, B> for $first where $($bounds)* {}
        impl<$($generics)*, A: Around, B: Around> Cores<$first, B, A> for $second where $($bounds)* {}
    )*};
}
unlike! {
    // `P + P` is `P * 2`.
    [P: Same<Q>, Q, X: NoFormula] Sum<P, Q>, X where [A::With<Prod<P, Const<2>>>: Same<B>];
    [P: Same<Q>, Q, R, S] Sum<P, Q>, Prod<R, S> where [A::With<Prod<P, Const<2>>>: Same<B>];
    [P: Same<Q>, Q, R, S] Sum<P, Q>, Quot<R, S> where [A::With<Prod<P, Const<2>>>: Same<B>];
    // `H * E / H` is `E`.
    [H: Same<K>, E, K, X: NoFormula] Quot<Prod<H, E>, K>, X where [A::With<E>: Same<B>];
    [H: Same<K>, E, K, R, S] Quot<Prod<H, E>, K>, Prod<R, S> where [A::With<E>: Same<B>];
    // `H * E` is `X` if `E` is `X / H`.
    [H, E: Same<Quot<X, H>>, X: NoFormula] Prod<H, E>, X where [A: SameArithmetic<B>];
}

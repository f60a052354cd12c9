//! The formulas in named or generic dims that the type checker knows to be equal.
//!
//! Divisions are taken to leave no remainder. Where one does, the op's check of its run-time sizes says so.

use typenum::{B0, B1};

use super::class::{IfDyn, IfFormula, NoFormula};
use super::simplify::Kind;
use super::{Const, Dim, Dyn, Half, One, Prod, Quot, Same, Slide, Sum, Transposed, Windows, formulas};

pub type Left<D> = <D as Dim>::Left;
pub type Right<D> = <D as Dim>::Right;

/// `X` if it is a formula. Two constants are left to be compared as numbers, so that one can be inferred from the other.
pub type Formula<X> = IfFormula<X, X, Dyn>;

// Ways to spell `X`, each with whatever other dims it needs taken from the formula `F` that it is compared with.

/// `(H * X) / H`: a head that was split from a product.
pub type Head<X, F> = Quot<Prod<Right<F>, X>, Right<F>>;
/// `(X * N) / N`: a chunk of a multiple.
pub type Chunk<X, F> = Quot<Prod<X, Right<F>>, Right<F>>;
/// `(X + X) / 2`
pub type HalfOfTwo<X> = Quot<Sum<X, X>, Const<2>>;
/// `X / 2 + X / 2`
pub type TwoHalves<X> = Sum<Quot<X, Const<2>>, Quot<X, Const<2>>>;
/// `H * (X / H)`: heads that were merged again.
pub type Merged<X, F> = Prod<Left<F>, Quot<X, Left<F>>>;
/// `X * 1 * 1`: channels that were pooled and flattened.
pub type Pooled<X> = Prod<Prod<X, One>, One>;
/// `H * E`, which is `X` if that is a product.
pub type Product<X> = Prod<Left<X>, Right<X>>;
/// `H * ((K * E) / K)` for that product: query heads that were merged, with the width of the key heads.
pub type MergedGroups<X, F> = Prod<Left<X>, Head<Right<X>, Right<F>>>;
/// The `X` of a [`Head`].
pub type Width<F> = Right<Left<F>>;

/// Calls a macro with its `arguments`, and the pairs that `A` and `B` can be if they are two spellings of one dim.
///
/// A generic dim cannot be taken apart, so these reach only as deep as they are written.
macro_rules! with_spellings {
    ($callback:ident, $($arguments:tt)*) => {
        $callback! {
            $($arguments)*
            (formulas::Formula<A>, A)
            (A, formulas::Head<A, B>) (formulas::Head<B, A>, B)
            (A, formulas::Chunk<A, B>) (formulas::Chunk<B, A>, B)
            (A, formulas::HalfOfTwo<A>) (formulas::HalfOfTwo<B>, B)
            (A, formulas::TwoHalves<A>) (formulas::TwoHalves<B>, B)
            (A, formulas::Merged<A, B>) (formulas::Merged<B, A>, B)
            (A, formulas::Pooled<A>) (formulas::Pooled<B>, B)
            (formulas::Product<A>, formulas::MergedGroups<A, B>) (formulas::MergedGroups<B, A>, formulas::Product<B>)
            (formulas::Head<formulas::Width<A>, A>, formulas::Head<formulas::Width<A>, B>)
        }
    };
}

/// A trait whose `dyn` type has the trait `$holds` for each of these pairs.
macro_rules! spellings {
    ($name:ident: $holds:ident $(($a:ty, $b:ty))*) => {
        pub trait $name<A: Dim, B: Dim>: $($holds<$a, $b> +)* {}
    };
}
pub(super) use {spellings, with_spellings};

/// Two dims that have been worked out and are equal, though one has a name in it.
pub trait Equivalent<Other> {}
impl<A: Dim, B: Dim> Equivalent<B> for A where dyn EquivalentSpelt<A, B>: EquivalentAre<A, B> {}

with_spellings!(spellings, EquivalentSpelt: EquivalentAre(A, A));
pub trait EquivalentAre<A, B> {}
impl<T: ?Sized, A: Congruent<B>, B> EquivalentAre<A, B> for T {}

/// Formulas that are equal part by part. Names can be taken apart, so these reach to any depth.
pub trait Congruent<Other> {}

macro_rules! congruent {
    ($([$($generics:tt)*] $a:ty, $b:ty;)*) => {$(
        impl<$($generics)*> Congruent<$b> for $a {}
    )*};
}
congruent! {
    [A: Same<C>, C] Half<A>, Half<C>;
    [A: Same<C>, K: Same<L>, C, L, W: Slide] Windows<A, K, W>, Windows<C, L, W>;
    [A: Same<C>, K: Same<L>, C, L, W: Slide, const EXTRA: usize] Transposed<A, K, W, EXTRA>, Transposed<C, L, W, EXTRA>;
    // What takes a formula back to a name.
    [H: Same<K>, E: Same<X>, K, X: NoFormula] Quot<Prod<H, E>, K>, X;
    [H: Same<K>, E: Same<X>, K, X: NoFormula] X, Quot<Prod<H, E>, K>;
    [H: Same<K>, D: Same<X>, K, X: NoFormula] Prod<H, Quot<D, K>>, X;
    [H: Same<K>, D: Same<X>, K, X: NoFormula] X, Prod<H, Quot<D, K>>;
    [A: Same<X>, B: Same<X>, X: NoFormula] Sum<Quot<A, Const<2>>, Quot<B, Const<2>>>, X;
    [A: Same<X>, B: Same<X>, X: NoFormula] X, Sum<Quot<A, Const<2>>, Quot<B, Const<2>>>;
}

/// A divisor of `Dyn`, as in `size / 2`, passes for any other.
impl<A: Same<C>, B: Dim, C, D: Dim> Congruent<Quot<C, D>> for Quot<A, B> where
    IfDyn<B, D, B>: Same<IfDyn<D, B, D>>
{
}

/// A constant may stand on either side. Names keep their order, which is that of the elements.
impl<A, B, C, D> Congruent<Sum<C, D>> for Sum<A, B> where (A, B): SameOperands<(C, D)> {}
impl<A, B, C, D> Congruent<Prod<C, D>> for Prod<A, B> where (A, B): SameOperands<(C, D)> {}
impl<A: Same<B>, B, C, D> Congruent<Prod<C, D>> for Sum<A, B> where (A, Const<2>): SameOperands<(C, D)> {}
impl<A: Same<B>, B, C, D> Congruent<Sum<A, B>> for Prod<C, D> where (A, Const<2>): SameOperands<(C, D)> {}

pub trait SameOperands<Other> {}
impl<X: ConstantLast, Y: ConstantLast> SameOperands<Y> for X
where
    X::First: Same<Y::First>,
    X::Last: Same<Y::Last>,
{
}

/// Two operands, with a constant after the other.
pub trait ConstantLast {
    type First;
    type Last;
}

impl<A: Kind<IsConstant: Swap>, B> ConstantLast for (A, B) {
    type First = <A::IsConstant as Swap>::First<A, B>;
    type Last = <A::IsConstant as Swap>::First<B, A>;
}

/// Whether two types change places.
pub trait Swap {
    type First<A, B>;
}

impl Swap for B0 {
    type First<A, B> = A;
}

impl Swap for B1 {
    type First<A, B> = B;
}

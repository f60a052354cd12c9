//! The spellings of one dim that the type checker knows as they stand, and so in generic code too.
//!
//! Divisions are taken to leave no remainder. Where one does, the sizes differ, and an op that meets both panics.

use super::class::IfFormula;
use super::{Const, Dim, Dyn, Prod, Quot, Sum};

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
/// `(X / N) * N`: windows that were merged again.
pub type Tiled<X, F> = Prod<Quot<X, Right<F>>, Right<F>>;
/// `X / N`, which is `X` if that is a quotient.
pub type Quotient<X> = Quot<Left<X>, Right<X>>;
/// The same with a number that is in no type, as from `size / 2`.
pub type OverNumber<X> = Quot<Left<X>, Dyn>;
/// Any product that the type checker could not work out. The build compares it.
pub type Flat<F> = super::Flat<Left<F>>;
/// `H * E`, which is `X` if that is a product.
pub type Product<X> = Prod<Left<X>, Right<X>>;
/// `H * ((K * E) / K)` for that product: query heads that were merged, with the width of the key heads.
pub type MergedGroups<X, F> = Prod<Left<X>, Head<Right<X>, Right<F>>>;
/// `E * H` for that product.
pub type Commuted<X> = Prod<Right<X>, Left<X>>;
/// `H * ((E * K) / K)` for a product `E * H`.
pub type CommutedGroups<X, F> = Prod<Right<X>, Chunk<Left<X>, Right<F>>>;
/// The `X` of a [`Head`].
pub type Width<F> = Right<Left<F>>;
/// The `X` of a [`Chunk`].
pub type Multiple<F> = Left<Left<F>>;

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
            (A, formulas::Tiled<A, B>) (formulas::Tiled<B, A>, B)
            (A, formulas::Flat<B>) (formulas::Flat<A>, B)
            (formulas::Quotient<A>, formulas::OverNumber<A>) (formulas::OverNumber<B>, formulas::Quotient<B>)
            (formulas::Product<A>, formulas::MergedGroups<A, B>) (formulas::MergedGroups<B, A>, formulas::Product<B>)
            (formulas::Head<formulas::Width<A>, A>, formulas::Head<formulas::Width<A>, B>)
            (formulas::Chunk<formulas::Multiple<A>, A>, formulas::Chunk<formulas::Multiple<A>, B>)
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

//! Working out arithmetic dims.

use typenum::{B0, B1, Bit, UInt, UTerm};

use super::evaluate::{Evaluate, NumberOf, Spell};
use super::{
    Any, AxisWindow, Const, Dim, Dyn, Flat, Half, One, Prod, Quot, Shape, Span, Sum, Transposed, Windows,
};

/// A dim whose arithmetic the type checker can work out.
#[diagnostic::on_unimplemented(
    message = "cannot work out the size `{Self}`: a part of it is generic, or is outside the table of sizes",
    note = "ops and layers take a formula as it is; to return one as its constant, write `.into()`"
)]
pub trait Simplify {
    /// A number if it is constant and the table has it. Otherwise the same formula, or the size that a window keeps or halves.
    type Out: Dim;
}

/// A shape all of whose dims the type checker can work out.
#[diagnostic::on_unimplemented(
    message = "cannot work out the generic axes `{Self}`",
    note = "ops and layers take a formula as it is; to return one as its constant, write `.into()`"
)]
pub trait SimplifyShape {
    /// The shape afterwards.
    type Out: Shape;
}

#[diagnostic::do_not_recommend]
impl SimplifyShape for () {
    type Out = Self;
}

#[diagnostic::do_not_recommend]
impl SimplifyShape for Any {
    type Out = Self;
}

impl<P: SimplifyShape, D: Simplify> SimplifyShape for (P, D) {
    type Out = (P::Out, D::Out);
}

/// What tells constant dims from those with a name in them.
pub trait Kind {
    /// typenum's `B1` or `B0`.
    type IsConstant: Logic;
}

/// typenum's own operators would need a where-clause at every use.
pub trait Logic: Bit {
    type And<Other: Logic>: Logic;
}

impl Logic for B0 {
    type And<Other: Logic> = Self;
}

impl Logic for B1 {
    type And<Other: Logic> = Other;
}

pub type BothConstant<A, B> = <<A as Kind>::IsConstant as Logic>::And<<B as Kind>::IsConstant>;

macro_rules! plain_dims {
    ($([$($generics:tt)*] $dim:ty: $is_constant:ty;)*) => {$(
        impl<$($generics)*> Kind for $dim {
            type IsConstant = $is_constant;
        }
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Simplify for $dim {
            type Out = Self;
        }
    )*};
}
plain_dims! {
    [const N: usize] Const<N>: B1;
    [] One: B1;
    [] Dyn: B0;
    // As a constant beyond the table is.
    [D: Dim] Flat<D>: B1;
}

/// How an arithmetic dim is simplified, given whether it is constant.
pub trait Reduce<IsConstant> {
    type Out: Dim;
}

impl<D: Dim + Evaluate<Number: Spell>> Reduce<B1> for D {
    type Out = <D::Number as Spell>::Dim<D>;
}

macro_rules! arithmetic_dims {
    ($([$($generics:tt)*] $dim:ty: $is_constant:ty;)*) => {$(
        impl<$($generics)*> Kind for $dim {
            type IsConstant = $is_constant;
        }
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Simplify for $dim
        where
            Self: Reduce<$is_constant>,
        {
            type Out = <Self as Reduce<$is_constant>>::Out;
        }
    )*};
}
arithmetic_dims! {
    [A: Kind, B: Kind] Sum<A, B>: BothConstant<A, B>;
    [A: Kind, B: Kind] Prod<A, B>: BothConstant<A, B>;
    [A: Kind, B: Kind] Quot<A, B>: BothConstant<A, B>;
    [D: Kind] Half<D>: D::IsConstant;
    [const START: usize, const END: usize, const STEP: usize] Span<START, END, STEP>: B1;
    [D: Kind, K: Kind, W] Windows<D, K, W>: BothConstant<D, K>;
    [D: Kind, K: Kind, W, const EXTRA: usize] Transposed<D, K, W, EXTRA>: BothConstant<D, K>;
}

macro_rules! formulas_in_names {
    ($([$($generics:tt)*] $dim:ty = $out:ty;)*) => {$(
        impl<$($generics)*> Reduce<B0> for $dim {
            type Out = $out;
        }
    )*};
}
formulas_in_names! {
    [A: Simplify, B: Simplify] Sum<A, B> = Sum<A::Out, B::Out>;
    [A: Simplify, B: Simplify] Prod<A, B> = Prod<A::Out, B::Out>;
    [A: Simplify, B: Simplify] Quot<A, B> = Quot<A::Out, B::Out>;
    [D: Simplify] Half<D> = Half<D::Out>;
    [D: Simplify, K: Simplify, W: AxisWindow, const EXTRA: usize] Transposed<D, K, W, EXTRA> =
        Transposed<D::Out, K::Out, W, EXTRA>;
    [D: Simplify, K: Simplify + Kind, W: AxisWindow + Centered<K, K::IsConstant>] Windows<D, K, W> =
        <<W as Centered<K, K::IsConstant>>::Stride as Shrinks>::Out<D::Out, Windows<D::Out, K::Out, W>>;
}

/// A window whose padding makes up for its kernel `K` divides a size by its stride, rounding up.
pub trait Centered<K, IsConstant> {
    /// That stride. For any other window, 0.
    type Stride: Shrinks;
}

impl<W, K> Centered<K, B0> for W {
    type Stride = UTerm;
}

impl<W: AxisWindow<CenteredStride<K>: Evaluate<Number: Shrinks>>, K> Centered<K, B1> for W {
    type Stride = NumberOf<W::CenteredStride<K>>;
}

/// What a centered window of this stride makes of `D`, if that has a simpler name than `Otherwise`.
pub trait Shrinks {
    type Out<D: Dim, Otherwise: Dim>: Dim;
}

macro_rules! strides {
    ($([$($generics:tt)*] $stride:ty = $out:ty;)*) => {$(
        impl<$($generics)*> Shrinks for $stride {
            type Out<D: Dim, Otherwise: Dim> = $out;
        }
    )*};
}
strides! {
    [] typenum::U0 = Otherwise;
    [] typenum::U1 = D;
    [] typenum::U2 = Half<D>;
    [] typenum::U3 = Otherwise;
    [High, A, B, C] UInt<UInt<UInt<High, A>, B>, C> = Otherwise;
}

//! Arithmetic on constant dims, done by the type checker in typenum's numbers.

use std::marker::PhantomData;
use std::ops::{Add, Div, Mul, Sub};

use shapewise_sizes::{Beyond, Literal, ToNumber, ToSize, Unit};
use typenum::{Max, Maximum, Min, U1};

use super::{AxisWindow, Const, Dim, Half, One, Prod, Quot, Span, Sum, Transposed, Windows};

/// A constant dim, or a formula in such.
pub trait Evaluate {
    type Number;
}

impl<const N: usize> Evaluate for Const<N>
where
    Literal<N>: ToNumber,
{
    type Number = <Literal<N> as ToNumber>::Number;
}

/// Any number.
pub trait Spell {
    /// Its dim, or `Otherwise` if the table has none.
    type Dim<Otherwise: Dim>: Dim;
}

impl<Number: ToSize<Size: ToDim>> Spell for Number {
    type Dim<Otherwise: Dim> = <Number::Size as ToDim>::Dim<Otherwise>;
}

pub trait ToDim {
    type Dim<Otherwise: Dim>: Dim;
}

impl<const N: usize> ToDim for Literal<N> {
    type Dim<Otherwise: Dim> = Const<N>;
}

impl ToDim for Unit {
    type Dim<Otherwise: Dim> = One;
}

impl ToDim for Beyond {
    type Dim<Otherwise: Dim> = Otherwise;
}

pub type NumberOf<A> = <A as Evaluate>::Number;

/// A part of a formula that has been worked out, so that the compiler's recursion stays shallow in a chain of layers.
pub struct Known<Number>(PhantomData<Number>);
/// `A - B`, or 0 if that is negative.
pub struct Minus<A, B>(PhantomData<(A, B)>);
pub struct Least<A, B>(PhantomData<(A, B)>);

/// `A / B`, rounded up.
pub type QuotUp<A, B> = Quot<Sum<A, Minus<B, One>>, B>;
/// 1 if the two are equal, and otherwise 0.
pub type Equal<A, B> = Minus<One, Sum<Minus<A, B>, Minus<B, A>>>;

impl<Number> Evaluate for Known<Number> {
    type Number = Number;
}

impl Evaluate for One {
    type Number = U1;
}

macro_rules! operators {
    ($($formula:ident $operator:ident),*) => {$(
        impl<A: Evaluate<Number: $operator<B::Number>>, B: Evaluate> Evaluate for $formula<A, B> {
            type Number = <A::Number as $operator<B::Number>>::Output;
        }
    )*};
}
operators!(Sum Add, Prod Mul, Quot Div, Least Min);

impl<A: Evaluate<Number: Max<B::Number, Output: Sub<B::Number>>>, B: Evaluate> Evaluate for Minus<A, B> {
    type Number = typenum::Diff<Maximum<A::Number, B::Number>, B::Number>;
}

macro_rules! formulas {
    ($([$($generics:tt)*] $dim:ty = $formula:ty;)*) => {$(
        impl<$($generics)*> Evaluate for $dim
        where
            $formula: Evaluate,
        {
            type Number = NumberOf<$formula>;
        }
    )*};
}
formulas! {
    [D: Evaluate] Half<D> = QuotUp<Known<D::Number>, Const<2>>;
    [const START: usize, const END: usize, const STEP: usize] Span<START, END, STEP> =
        QuotUp<Minus<Const<END>, Const<START>>, Const<STEP>>;
    [D: Evaluate, K, W: AxisWindow] Windows<D, K, W> = W::Count<Known<D::Number>, K>;
    [D: Evaluate, K, W: AxisWindow, const EXTRA: usize] Transposed<D, K, W, EXTRA> =
        Sum<W::Spread<Known<D::Number>, K>, Const<EXTRA>>;
}

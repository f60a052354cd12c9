//! The size of one axis, as a type.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Add, Div, Mul, Sub};

use super::check;
use super::describe::{Axis, Form, Operator, Part};

/// One axis: a [`Const`], [`One`], a name made by [`dim!`](crate::dim!), or arithmetic on those.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a dim",
    note = "use `Const<N>`, or declare a run-time dim with `dim!`"
)]
pub trait Dim: Copy + fmt::Debug + 'static + Stretch<Self, Out = Self> + Stretch<One, Out = Self> {
    #[doc(hidden)]
    const AXIS: &'static Axis;
    /// `None` where the size is known only at run time.
    const SIZE: Option<usize> = Self::AXIS.size;
    #[doc(hidden)]
    type Doubled: Dim;
    /// `D` over this dim: for `One`, `D` itself.
    #[doc(hidden)]
    type Dividing<D: Dim>: Dim;
    /// This dim, unless it is `Dyn`.
    #[doc(hidden)]
    type Or<D: Dim>: Dim;

    /// This dim with a size, for an op or a layer that introduces it.
    ///
    /// # Panics
    /// If the dim is a different constant.
    #[track_caller]
    fn size(size: usize) -> Size<Self> {
        assert!(
            Self::SIZE.is_none_or(|fixed| fixed == size),
            "size: an axis of {} cannot have size {size}",
            Self::AXIS
        );
        Size(size, PhantomData)
    }
}

/// Broadcasting of two axes: they are the same, they work out to the same, or one of them is [`One`].
#[diagnostic::on_unimplemented(
    message = "cannot broadcast an axis of `{Self}` with an axis of `{Rhs}`",
    label = "axes line up from the right, and only a literal `1` stretches",
    note = "`SameConv2d`, `DownConv2d` and `Upsample2d` keep, halve and double a generic size; `.respell()` handles the rest"
)]
pub trait Stretch<Rhs> {
    /// The axis of the result.
    type Out: Dim;
}

/// Equality of dims. `Const<1>` and [`One`] are equal, though only `One` stretches.
#[diagnostic::on_unimplemented(
    message = "expected an axis of `{Self}`, found an axis of `{Found}`",
    note = "if a dim is a formula, such as `Sum<..>` or `Windows<..>`, work it out first with `.simplify()`"
)]
pub trait Same<Found> {}
#[diagnostic::do_not_recommend]
impl<D: Dim> Same<D> for D {}
#[diagnostic::do_not_recommend]
impl Same<One> for Const<1> {}
#[diagnostic::do_not_recommend]
impl Same<Const<1>> for One {}
#[diagnostic::do_not_recommend]
impl Same<Dyn> for One {}

/// Declares dims whose sizes are known only at run time.
///
/// Two names never match, whatever their sizes. Tensors that meet in an op must agree on the size of a name.
///
/// ```
/// # use shapewise::prelude::*;
/// dim!(Batch, pub Seq);
/// let x = Tensor::<shape![Batch, Seq]>::zeros_sized(sizes![Batch::size(2), Seq::size(5)]);
/// assert_eq!(x.size::<1>().get(), 5);
/// ```
#[macro_export]
macro_rules! dim {
    // Where it and a `$kind` of dim work out to the same, broadcasting gives `$out`: the left one, unless that is a formula.
    (@impl [$($generics:tt)*] $dim:ty = $axis:expr, $rhs:ident: $kind:ident => $out:ty $(, doubled: $doubled:ty)? $(, or: $or:ident)?) => {
        impl<$($generics)*> $crate::shape::Dim for $dim {
            const AXIS: &'static $crate::shape::describe::Axis = &$axis;
            type Doubled = $crate::dim!(@first $($doubled,)? $crate::shape::Prod<Self, $crate::shape::Const<2>>,);
            type Dividing<__Whole: $crate::shape::Dim> = $crate::shape::Quot<__Whole, Self>;
            type Or<__Other: $crate::shape::Dim> = $crate::dim!(@first $($or,)? Self,);
        }
        #[diagnostic::do_not_recommend]
        impl<__Beside, $($generics)*> $crate::__private::Rigid<__Beside> for $dim {
            type Dim = Self;
        }
        impl<$rhs: $crate::__private::$kind<Self>, $($generics)*> $crate::shape::Stretch<$rhs> for $dim
        where
            dyn $crate::__private::Is<Self>: $crate::__private::Is<$rhs::Dim>,
        {
            type Out = $out;
        }
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> $crate::shape::Stretch<$crate::shape::One> for $dim {
            type Out = Self;
        }
    };
    (@first $first:ty, $($rest:ty,)*) => { $first };
    ($($(#[$attribute:meta])* $visibility:vis $name:ident),+ $(,)?) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug)]
        $visibility struct $name;
        $crate::dim!(@impl [] $name = $crate::shape::describe::Axis::named(stringify!($name), module_path!()), __Rhs: Rigid => Self);
        impl $crate::__private::Kind for $name {
            type IsConstant = $crate::__private::B0;
        }
        #[diagnostic::do_not_recommend]
        impl $crate::shape::Simplify for $name {
            type Out = Self;
        }
    )+};
}

/// The only axis that stretches: a literal `1`, a kept axis, an unsqueezed axis.
#[derive(Clone, Copy, Debug)]
pub struct One;

impl Dim for One {
    const AXIS: &'static Axis = &Axis { size: Some(1), form: Form::One };
    type Doubled = Const<2>;
    type Dividing<D: Dim> = D;
    type Or<D: Dim> = Self;
}

#[diagnostic::do_not_recommend]
impl<D: Dim> Stretch<D> for One {
    type Out = D;
}

/// An axis of constant size.
#[derive(Clone, Copy, Debug)]
pub struct Const<const N: usize>;
dim!(@impl [const N: usize] Const<N> = Axis::constant(N), Rhs: Formula => Self);

// Apart from the formulas, so that one constant can be inferred from the other.
#[diagnostic::do_not_recommend]
impl<const N: usize> Stretch<Self> for Const<N> {
    type Out = Self;
}

/// An axis of a [`DynTensor`](crate::DynTensor): any size, and no name.
#[derive(Clone, Copy, Debug)]
pub struct Dyn;
dim!(@impl [] Dyn = Axis::DYN, Rhs: Rigid => Self, or: __Other);

/// The length of the slice `START..END` with a step. [`simplify`](crate::Tensor::simplify) works it out.
#[derive(Clone, Copy, Debug)]
pub struct Span<const START: usize, const END: usize, const STEP: usize>;
dim!(@impl [const START: usize, const END: usize, const STEP: usize] Span<START, END, STEP> =
    Axis::constant(if STEP == 0 { 0 } else { END.saturating_sub(START).div_ceil(STEP) }), Rhs: Rigid => Rhs::Dim);

/// Half of `D`, rounded up: what a layer that downsamples gives. [`simplify`](crate::Tensor::simplify) works it out.
#[derive(Clone, Copy, Debug)]
pub struct Half<D>(PhantomData<D>);
dim!(@impl [D: Dim] Half<D> = Axis::arithmetic(Operator::QuotUp, D::AXIS, Const::<2>::AXIS), Rhs: Rigid => Rhs::Dim, doubled: D);

/// What a layer that upsamples gives: `D` for a [`Half<D>`], and for any other dim its [`Prod`] with 2.
pub type Twice<D> = <D as Dim>::Doubled;

macro_rules! arithmetic {
    ($($(#[$doc:meta])* $name:ident, $operator:ident, $method:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// [`simplify`](crate::Tensor::simplify) works it out.
        #[derive(Clone, Copy, Debug)]
        pub struct $name<A, B>(PhantomData<(A, B)>);
        dim!(@impl [A: Dim, B: Dim] $name<A, B> = Axis::arithmetic(Operator::$name, A::AXIS, B::AXIS), Rhs: Rigid => Rhs::Dim);

        impl<A: Dim, B: Dim> $operator<Size<B>> for Size<A> {
            type Output = Size<$name<A, B>>;

            fn $method(self, other: Size<B>) -> Self::Output {
                Size(Operator::$name.apply(self.0, other.0), PhantomData)
            }
        }

        /// No type can hold the number, so the result has no name. A `Size::<Const<N>>::fixed()` keeps one.
        impl<A: Dim> $operator<usize> for Size<A> {
            type Output = Size<Dyn>;

            fn $method(self, other: usize) -> Size<Dyn> {
                Size(Operator::$name.apply(self.0, other), PhantomData)
            }
        }

        impl<B: Dim> $operator<Size<B>> for usize {
            type Output = Size<Dyn>;

            fn $method(self, other: Size<B>) -> Size<Dyn> {
                Size(Operator::$name.apply(self, other.0), PhantomData)
            }
        }
    )*};
}
arithmetic! {
    /// The dim `A + B`.
    Sum, Add, add;
    /// The dim `A * B`.
    Prod, Mul, mul;
    /// The dim `A / B`.
    Quot, Div, div;
}

/// The size of the dim `D`, as a value: from `D::size(768)` or [`x.size::<-1>()`](crate::Tensor::size).
pub struct Size<D>(usize, PhantomData<fn() -> D>);

impl<D: Dim> Size<D> {
    /// The size of a constant dim. On any other, it fails to build.
    pub fn fixed() -> Self {
        const {
            check::require([check::unless(
                D::SIZE.is_some(),
                "# is known only at run time: give its size with `size(n)`",
                &[Part::Axis(D::AXIS)],
            )])
        };
        Self::constant()
    }

    /// For callers that have checked, in their own words, that the dim is constant.
    pub(crate) fn constant() -> Self {
        Self(D::SIZE.unwrap_or(0), PhantomData)
    }

    /// The number.
    pub fn get(self) -> usize {
        self.0
    }

    /// `N` times this size, as a formula in its dim: the hidden width `width.times::<4>()`, say.
    pub fn times<const N: usize>(self) -> Size<Prod<D, Const<N>>> {
        self * Size::<Const<N>>::constant()
    }

    /// `N` more than this size, as a formula in its dim.
    pub fn plus<const N: usize>(self) -> Size<Sum<D, Const<N>>> {
        self + Size::<Const<N>>::constant()
    }

    /// This size over `N`, rounded down, as a formula in its dim.
    pub fn over<const N: usize>(self) -> Size<Quot<D, Const<N>>> {
        self / Size::<Const<N>>::constant()
    }
}

impl<D: Dim> Sub<usize> for Size<D> {
    type Output = Size<Dyn>;

    /// # Panics
    /// If the result would be negative.
    #[track_caller]
    fn sub(self, other: usize) -> Size<Dyn> {
        assert!(other <= self.0, "sub: cannot take {other} from a size of {}", self.0);
        Size(self.0 - other, PhantomData)
    }
}

impl<D> Clone for Size<D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D> Copy for Size<D> {}

impl<D> PartialEq for Size<D> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<D> Eq for Size<D> {}

impl<D> fmt::Debug for Size<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

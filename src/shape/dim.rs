//! The size of one axis, as a type.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Add, Div, Mul, Sub};

use super::class::{self, Class};
use super::describe::{Axis, Form, Operator, Part};
use super::{Channels, ConvChannels, Features, InnerAxes, Same, ShareKeys, Stretch, check};

/// One axis: a [`Const`], [`One`], a name made by [`dim!`](crate::dim!), or arithmetic on those.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a dim",
    note = "use `Const<N>`, or declare a run-time dim with `dim!`"
)]
pub trait Dim:
    Copy
    + fmt::Debug
    + 'static
    + Stretch<Self, Out = Self>
    + Stretch<One, Out = Self>
    + Same<Self>
    + InnerAxes<Self>
    + Features<Self>
    + Channels<Self>
    + ConvChannels<Self>
    + ShareKeys<Self, Out = Self>
    + ShareKeys<One, Out = Self>
{
    #[doc(hidden)]
    const AXIS: &'static Axis;
    /// `None` where the size is known only at run time.
    const SIZE: Option<usize> = Self::AXIS.size;
    #[doc(hidden)]
    type Class: Class;
    /// The operands of a sum, a product or a quotient. Any other dim is its own.
    #[doc(hidden)]
    type Left: Dim;
    #[doc(hidden)]
    type Right: Dim;
    #[doc(hidden)]
    type Doubled: Dim;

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
    (@impl [$($generics:tt)*] $dim:ty: $class:ident = $axis:expr $(, operands: $left:ty, $right:ty)? $(, doubled: $doubled:ty)?) => {
        impl<$($generics)*> $crate::shape::Dim for $dim {
            const AXIS: &'static $crate::shape::describe::Axis = &$axis;
            type Class = $crate::__private::class::$class;
            type Left = $crate::dim!(@first $($left,)? Self,);
            type Right = $crate::dim!(@first $($right,)? Self,);
            type Doubled = $crate::dim!(@first $($doubled,)? $crate::shape::Prod<Self, $crate::shape::Const<2>>,);
        }
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> $crate::shape::HeadCount for $dim {}
    };
    (@first $first:ty, $($rest:ty,)*) => { $first };
    ($($(#[$attribute:meta])* $visibility:vis $name:ident),+ $(,)?) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug)]
        $visibility struct $name;
        $crate::dim!(@impl [] $name: Plain = $crate::shape::describe::Axis::named(stringify!($name), module_path!()));
        #[diagnostic::do_not_recommend]
        impl $crate::shape::NoFormula for $name {}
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
    type Class = class::Unit;
    type Left = Self;
    type Right = Self;
    type Doubled = Const<2>;
}

/// An axis of constant size.
#[derive(Clone, Copy, Debug)]
pub struct Const<const N: usize>;
dim!(@impl [const N: usize] Const<N>: Plain = Axis::constant(N));

/// An axis of a [`DynTensor`](crate::DynTensor): any size, and no name.
#[derive(Clone, Copy, Debug)]
pub struct Dyn;
dim!(@impl [] Dyn: Nameless = Axis::DYN);

/// The length of the slice `START..END` with a step.
#[derive(Clone, Copy, Debug)]
pub struct Span<const START: usize, const END: usize, const STEP: usize>;
dim!(@impl [const START: usize, const END: usize, const STEP: usize] Span<START, END, STEP>: Formula =
    Axis::constant(if STEP == 0 { 0 } else { END.saturating_sub(START).div_ceil(STEP) }));

/// Half of `D`, rounded up: what a layer that downsamples gives.
#[derive(Clone, Copy, Debug)]
pub struct Half<D>(PhantomData<D>);
dim!(@impl [D: Dim] Half<D>: Formula = Axis::arithmetic(Operator::QuotUp, D::AXIS, Const::<2>::AXIS), doubled: D);

/// The product `D` of flattened axes, where the type checker cannot work it out. It passes for any dim, and is compared
/// at build, or if it has names, when the op is built.
#[derive(Clone, Copy, Debug)]
pub struct Flat<D>(PhantomData<D>);
dim!(@impl [D: Dim] Flat<D>: Formula = *D::AXIS, operands: D, D);

/// What a layer that upsamples gives: `D` for a [`Half<D>`], and for any other dim its [`Prod`] with 2.
pub type Twice<D> = <D as Dim>::Doubled;

/// What `rfft` gives for `D` real values: `D / 2 + 1` frequencies.
pub type Bins<D> = Sum<Quot<D, Const<2>>, Const<1>>;

macro_rules! arithmetic {
    ($($(#[$doc:meta])* $name:ident, $operator:ident, $method:ident, $by_number:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name<A, B>(PhantomData<(A, B)>);
        dim!(@impl [A: Dim, B: Dim] $name<A, B>: Formula = Axis::arithmetic(Operator::$name, A::AXIS, B::AXIS), operands: A, B);

        impl<A: Dim, B: Dim> $operator<Size<B>> for Size<A> {
            type Output = Size<$name<A, B>>;

            fn $method(self, other: Size<B>) -> Self::Output {
                Size(Operator::$name.apply(self.0, other.0), PhantomData)
            }
        }

        /// No type can hold the number. `times`, `plus` and `over` take one that a type can.
        impl<A: Dim> $operator<usize> for Size<A> {
            type Output = Size<$by_number>;

            fn $method(self, other: usize) -> Self::Output {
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
    Sum, Add, add, Dyn;
    /// The dim `A * B`.
    Prod, Mul, mul, Dyn;
    /// The dim `A / B`.
    Quot, Div, div, Quot<A, Dyn>;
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

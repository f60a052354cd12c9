//! Shapes as types, and the rules by which ops combine them.
//!
//! Most code needs only [`shape!`](crate::shape!), [`dim!`](crate::dim!) and the bounds [`Dim`] and [`Shape`].
//! The other traits here are each the rule of some op, and appear in its signature and its errors. They may be
//! named in bounds. Only this library and its macros implement them, so they may gain items.

mod align;
mod attention;
mod axis;
#[doc(hidden)]
pub mod check;
#[allow(missing_debug_implementations, reason = "its types have no values")]
pub(crate) mod class;
pub(crate) mod compare;
#[doc(hidden)]
#[allow(missing_debug_implementations, reason = "it is no part of the API")]
pub mod describe;
mod dim;
pub(crate) mod equivalence;
#[allow(missing_debug_implementations, reason = "its types are formulas, and have no values")]
mod evaluate;
mod formulas;
mod indices;
mod kernel_window;
#[cfg(feature = "linalg")]
mod matrices;
pub mod messages;
#[allow(missing_debug_implementations, reason = "its type has no values")]
mod named;
mod rules;
pub(crate) mod simplify;
pub(crate) mod sizes;
mod window;

use generic_array::ArrayLength;

pub use align::{Both, Broadcast, SameShape};
use align::{Resembles, StretchesTo};
pub use attention::{Attend, DocumentIds, HeadCount, LeadingAxes, ShareKeys};
pub use axis::{At, Ax, AxisList, Before, DimAt, Insert, Over, Permutes, Pick, Swap, With, Without};
pub use class::NoFormula;
pub use compare::Stretch;
use describe::Axes;
pub use dim::{Bins, Const, Dim, Dyn, Flat, Half, One, Prod, Quot, Size, Span, Sum, Twice};
pub use indices::{Coordinates, Idx, IndexedAxis, Indexes};
pub(crate) use kernel_window::Rule;
pub use kernel_window::{ConvInput, Doubling, FitsKernel, Halving, KernelWindow, SamePadding, Transpose};
#[cfg(feature = "linalg")]
pub use matrices::{Matrices, Solves, Square};
pub use messages::CtcSequences;
pub use messages::{
    BiasOf, Channels, ClassWeights, ConvChannels, DocumentsOf, ExpandsTo, Features, FurtherAxes, IndexAxes,
    InnerAxes, Joins, KeyCount, KeyWidth, Labels, LengthsOf, MappedAxis, MaskOf, PaddingMask, Same,
    SameBatch, ScanInput, Targets,
};
pub use rules::*;
pub use simplify::{Simplify, SimplifyShape};
pub use sizes::{SizeList, Sizes};
pub use window::{
    AxisWindow, Ceil, Convolve1d, Convolve2d, Padded, Pool2d, Transposed, Ungrouped1d, Ungrouped2d, Window,
    Window2d, Windows,
};

/// The axes of a tensor: a left-nested tuple of [`Dim`]s, written with [`shape!`](crate::shape!), or [`Any`].
///
/// Its supertraits are what spares generic code its where-clauses.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a shape",
    note = "write one as `shape![Batch, 784]`"
)]
pub trait Shape:
    Sized
    + 'static
    + Broadcast<Self, Out = Self>
    + Broadcast<(), Out = Self>
    + LeadingAxes<Self, Out = Self>
    + LeadingAxes<(), Out = Self>
    + SameShape<Self>
    + SameShape<Any>
    + StretchesTo<Self>
    + StretchesTo<Any>
    + Resembles<Self>
    + Resembles<Any>
{
    #[doc(hidden)]
    const AXES: &'static Axes;
    /// `R`, unless this shape is [`Any`].
    type Like<R: Shape>: Shape;
    #[doc(hidden)]
    type Following<Earlier: Shape>: Shape;
    #[doc(hidden)]
    type FirstOr<Next: Dim>: Dim;
    /// Without axes, the `1` that broadcasting supplies.
    #[doc(hidden)]
    type Last: Dim;
}

impl Shape for () {
    const AXES: &'static Axes = &Axes::None;
    type Like<R: Shape> = R;
    type Following<Earlier: Shape> = Earlier;
    type FirstOr<Next: Dim> = Next;
    type Last = One;
}

impl<P: Shape, D: Dim> Shape for (P, D) {
    const AXES: &'static Axes = &Axes::More(P::AXES, D::AXIS);
    type Like<R: Shape> = R;
    type Following<Earlier: Shape> = Then<P::Following<Earlier>, D>;
    type FirstOr<Next: Dim> = P::FirstOr<D>;
    type Last = D;
}

/// The shape that is known only at run time, where NumPy's rules apply. See [`DynTensor`](crate::DynTensor).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Any;

impl Shape for Any {
    const AXES: &'static Axes = &Axes::Any;
    type Like<R: Shape> = Self;
    type Following<Earlier: Shape> = Self;
    type FirstOr<Next: Dim> = Dyn;
    type Last = Dyn;
}

/// A shape whose number of axes the compiler knows, up to 32.
#[diagnostic::on_unimplemented(message = "the number of axes of `{Self}` is not known at compile time")]
pub trait Ranked: Shape {
    /// The number of axes, as a `typenum` integer.
    type Rank: Rank;
}

impl Ranked for () {
    type Rank = typenum::U0;
}

impl<P: Ranked, D: Dim> Ranked for (P, D) {
    type Rank = <P::Rank as Rank>::Next;
}

/// A `typenum` integer with its successor. `Add1` would do, but at the price of a where-clause at every use.
pub trait Rank: ArrayLength {
    /// One more. The last of the table is its own successor, which [`Sizes::to_array`] refuses.
    type Next: Rank;
}

macro_rules! successors {
    ($last:ident) => {
        impl Rank for typenum::$last { type Next = Self; }
    };
    ($rank:ident $next:ident $($rest:ident)*) => {
        impl Rank for typenum::$rank { type Next = typenum::$next; }
        successors!($next $($rest)*);
    };
}
successors!(U0 U1 U2 U3 U4 U5 U6 U7 U8 U9 U10 U11 U12 U13 U14 U15 U16 U17 U18 U19 U20 U21 U22 U23 U24 U25 U26 U27 U28 U29 U30 U31 U32);

/// A shape, from its axes: numbers, `{ CONSTANTS }` in braces, and [`Dim`] types.
///
/// `..P` first stands for any leading axes. A literal `1` is [`One`], the only axis that stretches.
///
/// ```
/// # use shapewise::prelude::*;
/// dim!(Batch);
/// const SIDE: usize = 28;
/// type Images = shape![Batch, 1, { SIDE }, 28];
///
/// fn row_sums<P: Shape, D: Dim>(x: &Tensor<shape![..P, D]>) -> Tensor<P> {
///     x.sum::<-1>()
/// }
/// ```
#[macro_export]
macro_rules! shape {
    (@ $done:ty;) => { $done };
    (@ $done:ty; 1 $(, $($rest:tt)*)?) => { $crate::shape!(@ ($done, $crate::shape::One); $($($rest)*)?) };
    (@ $done:ty; $size:literal $(, $($rest:tt)*)?) => { $crate::shape!(@ ($done, $crate::shape::Const<$size>); $($($rest)*)?) };
    (@ $done:ty; { $size:expr } $(, $($rest:tt)*)?) => { $crate::shape!(@ ($done, $crate::shape::Const<{ $size }>); $($($rest)*)?) };
    (@ $done:ty; $dim:ident $(, $($rest:tt)*)?) => { $crate::shape!(@ ($done, $crate::put_a_constant_in_braces!($dim)); $($($rest)*)?) };
    (@ $done:ty; $dim:ty $(, $($rest:tt)*)?) => { $crate::shape!(@ ($done, $dim); $($($rest)*)?) };
    (.. $prefix:ty $(, $($rest:tt)*)?) => { $crate::shape!(@ $prefix; $($($rest)*)?) };
    ($($axes:tt)*) => { $crate::shape!(@ (); $($axes)*) };
}

/// A dim that is one word. If that is a constant, rustc would suggest some type of a similar name; as the argument of
/// an alias, it says that it is a constant, and names this macro.
#[cfg(not(doc))]
#[doc(hidden)]
#[macro_export]
macro_rules! put_a_constant_in_braces {
    ($dim:ident) => { $crate::__private::Itself<$dim> };
}

/// The reference shows no alias.
#[cfg(doc)]
#[doc(hidden)]
#[macro_export]
macro_rules! put_a_constant_in_braces {
    ($dim:ident) => {
        $dim
    };
}

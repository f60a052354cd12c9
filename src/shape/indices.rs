//! Indices that know their axis.

use std::cmp::Ordering;
use std::fmt;
use std::marker::PhantomData;

use super::evaluate::Spell;
use super::messages::Indexed;
use super::{Any, Const, Dim, Dyn, Ranked, Shape};
use crate::ir::{AnyAxis, DType, Element, Position, Scalar, Sealed};

/// An element that is a position along an axis `D`, and so can pick from no other.
///
/// [`argmax_idx`](crate::Tensor::argmax_idx), [`topk_idx`](crate::Tensor::topk_idx) and
/// [`to_idx`](crate::Tensor::to_idx) give tensors of them. For arithmetic, or to compare them with a number, `cast` them to
/// `u32`. A `cast` the other way checks nothing until they are used.
///
/// ```
/// # use shapewise::{prelude::*, shape::Idx};
/// let gate: Tensor<shape![2, 3]> = Tensor::new([[0.1, 0.7, 0.2], [0.5, 0.2, 0.3]]);
/// let chosen: Tensor<shape![2], Idx<Const<3>>> = gate.argmax_idx::<1>();
/// let experts = Tensor::new([10.0f32, 20.0, 30.0]); // with four, this would not compile
/// assert_eq!(experts.gather_rows(&chosen).to_vec()?, [20.0, 10.0]);
/// # Ok::<(), Error>(())
/// ```
// The backends read it as the `u32` that its `DTYPE` says.
#[repr(transparent)]
pub struct Idx<D>(u32, PhantomData<fn() -> D>);

impl<D> Idx<D> {
    /// The position.
    pub fn get(self) -> usize {
        self.0 as usize
    }
}

impl<D> Sealed for Idx<D> {}

#[diagnostic::do_not_recommend]
impl<D: Dim> Element for Idx<D> {
    const DTYPE: DType = DType::U32;

    fn to_scalar(self) -> Scalar {
        self.0.to_scalar()
    }

    fn from_scalar(value: Scalar) -> Self {
        Self(u32::from_scalar(value), PhantomData)
    }
}

impl<D> Clone for Idx<D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D> Copy for Idx<D> {}

impl<D> PartialEq for Idx<D> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<D> Eq for Idx<D> {}

impl<D> PartialOrd for Idx<D> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.0.partial_cmp(&other.0)
    }
}

impl<D> fmt::Debug for Idx<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl<D> fmt::Display for Idx<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

/// An element type that can pick from an axis `D`: any integer, or an [`Idx`] of that axis. [`Dyn`] goes with any.
#[diagnostic::on_unimplemented(
    message = "expected a tensor of integer indices, found a tensor of `{Self}`",
    note = "convert it with `.cast::<u32>()`"
)]
pub trait Indexes<D>: Element {}
impl<T: Position<Of: IndexedAxis<D>>, D> Indexes<D> for T {}

#[diagnostic::do_not_recommend]
impl<D: Dim> Position for Idx<D> {
    type Of = D;
}

/// The axis that indices are positions of, if they can be used on an axis `Found`.
pub trait IndexedAxis<Found> {}
#[diagnostic::do_not_recommend]
impl<D> IndexedAxis<D> for AnyAxis {}
impl<A: Dim + Indexed<D>, D> IndexedAxis<D> for A {}

/// A shape whose positions can be written as rows of numbers.
#[diagnostic::on_unimplemented(message = "the number of axes of `{Self}` is not known at compile time")]
pub trait Coordinates: Shape {
    /// The number of axes.
    type Count: Dim;
}

#[diagnostic::do_not_recommend]
impl Coordinates for () {
    type Count = Const<0>;
}

#[diagnostic::do_not_recommend]
impl<P: Shape, D: Dim> Coordinates for (P, D)
where
    Self: Ranked<Rank: Spell>,
{
    type Count = <<Self as Ranked>::Rank as Spell>::Dim<Dyn>;
}

#[diagnostic::do_not_recommend]
impl Coordinates for Any {
    type Count = Dyn;
}

//! Indices that know their axis.

use super::evaluate::Spell;
use super::messages::Indexed;
use super::{Any, Const, Dim, Dyn, Ranked, Shape};
pub use crate::ir::Idx;
use crate::ir::{AnyAxis, Element, Position};

/// An element type that can pick from an axis `D`: any integer, or an [`Idx`] of that axis. [`Dyn`] goes with any.
#[diagnostic::on_unimplemented(
    message = "expected a tensor of integer indices, found a tensor of `{Self}`",
    note = "convert it with `.cast::<u32>()`"
)]
pub trait Indexes<D>: Element {}
impl<T: Position<Of: IndexedAxis<D>>, D> Indexes<D> for T {}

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

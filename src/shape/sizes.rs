//! The sizes of all axes of a shape, as a value.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use generic_array::{GenericArray, IntoArrayLength};
use typenum::Unsigned;

use super::{Any, Dim, Ranked, Shape, Size, check};
use crate::error::{Error, Result};
use crate::ir::Dims;

/// Sizes that are known to fit the shape `S`: from [`sizes!`](crate::sizes!), [`Tensor::sizes`](crate::Tensor::sizes)
/// or [`Sizes::new`]. It dereferences to a slice.
pub struct Sizes<S>(Dims, PhantomData<fn() -> S>);

/// The [`Sizes`] of a shape, from one [`Size`] or one number for each axis. `..sizes` first continues others.
///
/// ```
/// # use shapewise::prelude::*;
/// dim!(Batch);
/// let sizes: Sizes<shape![Batch, 784]> = sizes![Batch::size(32), 784];
/// assert_eq!(*sizes, [32, 784]);
/// ```
#[macro_export]
macro_rules! sizes {
    (@ $done:expr;) => { $done };
    (@ $done:expr; 1 $(, $($rest:tt)*)?) => { $crate::sizes!(@ $done; $crate::shape::Size::<$crate::shape::One>::fixed() $(, $($rest)*)?) };
    (@ $done:expr; $size:literal $(, $($rest:tt)*)?) => {
        $crate::sizes!(@ $done; $crate::shape::Size::<$crate::shape::Const<$size>>::fixed() $(, $($rest)*)?)
    };
    (@ $done:expr; $size:expr $(, $($rest:tt)*)?) => { $crate::sizes!(@ $done.then($size); $($($rest)*)?) };
    (.. $prefix:expr $(, $($rest:tt)*)?) => { $crate::sizes!(@ $prefix; $($($rest)*)?) };
    ($($sizes:tt)*) => { $crate::sizes!(@ $crate::shape::Sizes::<()>::default(); $($sizes)*) };
}

impl<S: Shape> Sizes<S> {
    /// From plain numbers, one for every axis.
    ///
    /// # Errors
    /// If one differs from a constant axis, or from another axis of the same name.
    pub fn new(sizes: impl SizeList<S>) -> Result<Self> {
        S::AXES.admit(sizes.as_ref()).map_err(|problem| Error::shape("sizes", problem))?;
        Ok(Self::trusted(sizes.as_ref()))
    }

    /// With one more axis at the end.
    pub fn then<D: Dim>(mut self, size: Size<D>) -> Sizes<(S, D)> {
        self.0.push(size.get());
        Sizes(self.0, PhantomData)
    }

    pub(crate) fn trusted(sizes: &[usize]) -> Self {
        Self(Dims::from_slice(sizes), PhantomData)
    }

    /// For callers that have checked, in their own words, that the shape is constant.
    pub(crate) fn constant() -> Self {
        let sizes = (0..S::AXES.listed().0).rev().map(|later| S::AXES.before(later).size.unwrap_or(0));
        Self(sizes.collect(), PhantomData)
    }
}

impl<S: Ranked> Sizes<S> {
    /// As an array whose length is the rank: `let [rows, cols] = x.sizes().to_array().into();`.
    pub fn to_array(&self) -> GenericArray<usize, S::Rank> {
        const {
            check::require([check::at_most(
                S::AXES.rank(),
                Some(<S::Rank>::USIZE),
                "`to_array` cannot count # axes, only #: use the sizes as a slice",
            )])
        };
        GenericArray::from_slice(self).clone()
    }
}

impl Sizes<Any> {
    /// The sizes of a [`DynTensor`](crate::DynTensor).
    pub fn any(sizes: impl AsRef<[usize]>) -> Self {
        Self::trusted(sizes.as_ref())
    }
}

impl Default for Sizes<()> {
    fn default() -> Self {
        Self::trusted(&[])
    }
}

impl<S> Deref for Sizes<S> {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl<S> AsRef<[usize]> for Sizes<S> {
    fn as_ref(&self) -> &[usize] {
        self
    }
}

impl<S> Clone for Sizes<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<S> PartialEq for Sizes<S> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<S> Eq for Sizes<S> {}

impl<S> fmt::Debug for Sizes<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One number for every axis of `S`: an array of the right length, [`Sizes`], or for [`Any`] a slice too.
#[diagnostic::on_unimplemented(message = "`{Self}` does not give one size for every axis of the shape `{S}`")]
pub trait SizeList<S>: AsRef<[usize]> {}

#[diagnostic::do_not_recommend]
impl<S: Ranked, const N: usize> SizeList<S> for [usize; N] where typenum::Const<N>: HasLength<S::Rank> {}
#[diagnostic::do_not_recommend]
impl<S: Ranked> SizeList<S> for GenericArray<usize, S::Rank> {}
#[diagnostic::do_not_recommend]
impl<S> SizeList<S> for Sizes<S> {}
#[diagnostic::do_not_recommend]
impl<const N: usize> SizeList<Any> for [usize; N] {}
#[diagnostic::do_not_recommend]
impl SizeList<Any> for &[usize] {}
#[diagnostic::do_not_recommend]
impl SizeList<Any> for Vec<usize> {}

/// Equality as a trait of its own, so that a mismatch gets the message above and not one about `typenum`.
pub trait HasLength<Length> {}
impl<N: IntoArrayLength> HasLength<N::ArrayLength> for N {}

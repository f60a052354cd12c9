//! The sizes of all axes of a shape, as a value.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use generic_array::{GenericArray, IntoArrayLength};
use typenum::Unsigned;

use super::{Any, Dim, Ranked, Shape, Size, check};
use crate::error::{Error, Result};
use crate::ir::Dims;

/// As in NumPy. A limit is what lets [`Sizes`] be `Copy`.
pub(crate) const MAX_AXES: usize = 64;

/// Sizes that are known to fit the shape `S`: from [`sizes!`](crate::sizes!), [`Tensor::sizes`](crate::Tensor::sizes)
/// or [`Sizes::new`]. It dereferences to a slice, of up to 64 sizes.
pub struct Sizes<S> {
    sizes: [usize; MAX_AXES],
    rank: usize,
    shape: PhantomData<fn() -> S>,
}

/// The [`Sizes`] of a shape, from one [`Size`], number or `{ CONSTANT }` for each axis. `..sizes` first continues others.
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
    (@ $done:expr; { $size:expr } $(, $($rest:tt)*)?) => {
        $crate::sizes!(@ $done; $crate::shape::Size::<$crate::shape::Const<{ $size }>>::fixed() $(, $($rest)*)?)
    };
    (@ $done:expr; $size:expr $(, $($rest:tt)*)?) => { $crate::sizes!(@ $done.then($crate::__private::size($size)); $($($rest)*)?) };
    (.. $prefix:expr $(, $($rest:tt)*)?) => { $crate::sizes!(@ $prefix; $($($rest)*)?) };
    ($($sizes:tt)*) => { $crate::sizes!(@ $crate::shape::Sizes::<()>::default(); $($sizes)*) };
}

/// What a macro takes as the size of an axis `D`.
#[diagnostic::on_unimplemented(
    message = "expected a `Size`, found `{Self}`",
    note = "put a constant in braces, as in `{{ WIDTH }}`, and give any other number a dim, as in `Width::size(width)`"
)]
pub trait SizeOf<D> {
    fn size(self) -> Size<D>;
}

#[diagnostic::do_not_recommend]
impl<D> SizeOf<D> for Size<D> {
    fn size(self) -> Self {
        self
    }
}

#[doc(hidden)]
pub fn size<D>(size: impl SizeOf<D>) -> Size<D> {
    size.size()
}

impl<S: Shape> Sizes<S> {
    /// From plain numbers, one for every axis.
    ///
    /// # Errors
    /// If one differs from a constant axis, or from another axis of the same name, or there are more than 64.
    pub fn new(sizes: impl SizeList<S>) -> Result<Self> {
        check_rank(sizes.as_ref().len())?;
        S::AXES.admit(sizes.as_ref()).map_err(|problem| Error::shape("sizes", problem))?;
        Ok(Self::trusted(sizes.as_ref()))
    }

    /// With one more axis at the end.
    #[track_caller]
    pub fn then<D: Dim>(mut self, size: Size<D>) -> Sizes<(S, D)> {
        require_rank(self.rank + 1);
        self.sizes[self.rank] = size.get();
        Sizes { sizes: self.sizes, rank: self.rank + 1, shape: PhantomData }
    }

    #[track_caller]
    pub(crate) fn trusted(sizes: &[usize]) -> Self {
        require_rank(sizes.len());
        let mut all = Self { sizes: [0; MAX_AXES], rank: sizes.len(), shape: PhantomData };
        all.sizes[..sizes.len()].copy_from_slice(sizes);
        all
    }

    /// For callers that have checked, in their own words, that the shape is constant.
    pub(crate) fn constant() -> Self {
        let sizes = (0..S::AXES.listed().0).rev().map(|later| S::AXES.before(later).size.unwrap_or(0));
        Self::trusted(&sizes.collect::<Dims>())
    }
}

#[track_caller]
fn require_rank(rank: usize) {
    if let Err(error) = check_rank(rank) {
        panic!("{error}");
    }
}

fn check_rank(rank: usize) -> Result<()> {
    if rank > MAX_AXES {
        return Err(Error::shape("sizes", format!("a shape has {rank} axes, and the limit is {MAX_AXES}")));
    }
    Ok(())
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
    ///
    /// # Panics
    /// If there are more than 64.
    #[track_caller]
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
        &self.sizes[..self.rank]
    }
}

impl<S> AsRef<[usize]> for Sizes<S> {
    fn as_ref(&self) -> &[usize] {
        self
    }
}

impl<S> Clone for Sizes<S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for Sizes<S> {}

impl<S> PartialEq for Sizes<S> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<S> Eq for Sizes<S> {}

impl<S> fmt::Debug for Sizes<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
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

//! The element type of indices that know their axis.

use std::cmp::Ordering;
use std::fmt;
use std::marker::PhantomData;

use super::{DType, Element, Position, Scalar, Sealed};

/// An element that is a position along an axis `D`, and so can pick from no other.
///
/// `argmax_idx`, `topk_idx` and
/// `to_idx` give tensors of them. For arithmetic, or to compare them with a number, `cast` them to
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
impl<D: 'static> Element for Idx<D> {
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

#[diagnostic::do_not_recommend]
impl<D: 'static> Position for Idx<D> {
    type Of = D;
}

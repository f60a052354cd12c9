//! Ops that find positions. Those along one axis know it, as an [`Idx`].

use super::raw::{Over, Raw, Reducer};
use super::{Rng, Tensor};
use crate::error::Result;
use crate::ir::{Element, Float, Index, Number, Reduction};
use crate::shape;
use crate::shape::{At, Coordinates, Dim, DimAt, Idx, Shape, Size, With, Without, check};

/// One position for each line along an axis.
type Positions<S, const AXIS: isize> = Tensor<Without<S, AXIS>, Idx<DimAt<S, AXIS>>>;
/// `K` values of each line along an axis, and their positions.
type Top<S, const AXIS: isize, K, T> =
    (Tensor<With<S, AXIS, K>, T>, Tensor<With<S, AXIS, K>, Idx<DimAt<S, AXIS>>>);

impl<S: Shape, T: Element> Tensor<S, T> {
    /// [`argmax`](Self::argmax), as indices that can pick only from an axis like this one.
    #[track_caller]
    pub fn argmax_idx<const AXIS: isize>(&self) -> Positions<S, AXIS>
    where
        S: At<AXIS>,
        T: Number,
    {
        self.argmax::<AXIS>().cast()
    }

    /// [`argmin`](Self::argmin), as indices that can pick only from an axis like this one.
    #[track_caller]
    pub fn argmin_idx<const AXIS: isize>(&self) -> Positions<S, AXIS>
    where
        S: At<AXIS>,
        T: Number,
    {
        self.argmin::<AXIS>().cast()
    }

    /// [`topk`](Self::topk), with indices that can pick only from an axis like this one.
    #[track_caller]
    pub fn topk_idx<const AXIS: isize, K: Dim>(&self) -> Top<S, AXIS, K, T>
    where
        S: At<AXIS>,
    {
        const {
            check::require([
                check::constant("topk_idx", K::AXIS),
                check::topk(K::SIZE, DimAt::<S, AXIS>::SIZE),
            ])
        };
        self.topk_idx_sized::<AXIS, K>(Size::constant())
    }

    /// [`topk_idx`](Self::topk_idx) with a run-time size.
    #[track_caller]
    pub fn topk_idx_sized<const AXIS: isize, K: Dim>(&self, k: Size<K>) -> Top<S, AXIS, K, T>
    where
        S: At<AXIS>,
    {
        let (values, positions) = self.topk_sized::<AXIS, K>(k);
        (values, positions.cast())
    }

    /// These integers as positions along an axis `D`. One outside it is an error at evaluation.
    #[track_caller]
    pub fn to_idx<D: Dim>(&self) -> Tensor<S, Idx<D>>
    where
        T: Index,
    {
        const { check::require([check::constant("to_idx", D::AXIS)]) };
        self.to_idx_sized(Size::constant())
    }

    /// [`to_idx`](Self::to_idx) for an axis of a run-time size.
    #[track_caller]
    pub fn to_idx_sized<D: Dim>(&self, size: Size<D>) -> Tensor<S, Idx<D>>
    where
        T: Index,
    {
        Tensor::checked(self.raw.to_idx(size.get()))
    }

    /// One random position along an axis, with the probabilities `softmax(self)`. For probabilities, take their `log`.
    ///
    /// As in [`argmax`](Self::argmax), NaN wins.
    #[track_caller]
    pub fn categorical<const AXIS: isize>(&self, rng: &mut Rng) -> Positions<S, AXIS>
    where
        S: At<AXIS>,
        T: Float,
    {
        let scores = self.raw.with_node(rng.key().perturbed(self.node()));
        Tensor::checked(scores.reduce(
            "categorical",
            Reducer::Position(Reduction::Max),
            Over::Dropping(&[AXIS]),
        ))
    }

    /// The coordinates of the `N` elements that are not zero or false, a row for each, in row-major order.
    /// This evaluates the tensor.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// dim!(Found);
    /// let found: Tensor<shape![Found, 2], u32> = Tensor::new([[0, 7], [8, 0]]).nonzero()?;
    /// assert_eq!(found.to_vec()?, [0, 1, 1, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`eval`](Self::eval), or if `N` is a constant and there are not as many.
    pub fn nonzero<N: Dim>(&self) -> Result<Tensor<shape![N, S::Count], u32>>
    where
        S: Coordinates,
    {
        Raw::fitted("nonzero", self.raw.nonzero()?, <shape![N, S::Count]>::AXES).map(Tensor::wrap)
    }
}

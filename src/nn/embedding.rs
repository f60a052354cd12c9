//! Tables of vectors, for tokens and for positions.

use super::{Dense, Matrix, Positions};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::DType;
use crate::shape::compare::after;
use crate::shape::{At, Dim, DimAt, Indexes, Project, Shape, Size, Then, check};
use crate::tensor::raw::Raw;
use crate::tensor::shape_error;
use crate::{Forward, Module, Param, Rng, Tensor, shape, sizes};

/// A vector of `D` for each of `V` ids: `[..] -> [.., D]`. An id out of range is an error at evaluation.
#[derive(Module, Clone, Debug)]
#[non_exhaustive]
pub struct Embedding<V: Dim, D: Dim> {
    /// One row an id.
    pub weight: Param<Matrix<V, D>>,
}

impl<V: Dim, D: Dim> Embedding<V, D> {
    /// With standard normal weights, as in PyTorch.
    pub fn new(rng: &mut Rng) -> Self {
        const { check::require([check::constant("new", V::AXIS), check::constant("new", D::AXIS)]) };
        Self::new_sized(Size::constant(), Size::constant(), rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    pub fn new_sized(ids: Size<V>, width: Size<D>, rng: &mut Rng) -> Self {
        Self { weight: Param::new(Tensor::normal_sized(sizes![ids, width], rng)) }
    }

    /// A layer from vectors back to a score for each id, whose weights are tied to these.
    pub fn tied_head(&self) -> Dense<D, V> {
        Dense::from_params(self.weight.tie(), None)
    }
}

impl<S: Shape, T: Indexes<V>, V: Dim, D: Dim> Forward<Tensor<S, T>> for Embedding<V, D> {
    type Output = Tensor<Then<S, D>>;

    #[track_caller]
    fn forward(&self, ids: &Tensor<S, T>) -> Self::Output {
        Tensor::wrap(self.weight.rows(ids.node()))
    }
}

const LAYER: &str = "LearnedPositions";
const TOO_LONG: &str = "a sequence of # is longer than the context of #";

/// Adds a learned vector to each position of `[.., length, D]`, for lengths up to `Context`.
#[derive(Module, Clone, Debug)]
#[non_exhaustive]
pub struct LearnedPositions<Context: Dim, D: Dim> {
    /// One row a position.
    pub weight: Param<Matrix<Context, D>>,
}

impl<Context: Dim, D: Dim> LearnedPositions<Context, D> {
    /// With standard normal weights, like an [`Embedding`].
    pub fn new(rng: &mut Rng) -> Self {
        const { check::require([check::constant("new", Context::AXIS), check::constant("new", D::AXIS)]) };
        Self::new_sized(Size::constant(), Size::constant(), rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    pub fn new_sized(context: Size<Context>, width: Size<D>, rng: &mut Rng) -> Self {
        Self { weight: Embedding::new_sized(context, width, rng).weight }
    }

    /// Adds the positions from `start` on, for a sequence that continues an earlier one.
    ///
    /// # Panics
    /// If they reach past the context.
    #[track_caller]
    pub fn forward_from<S: Project<D> + At<-2>>(&self, x: &Tensor<S>, start: usize) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        Tensor::checked(self.add_to(&x.raw, start))
    }

    /// The same from a start that is a tensor, such as a cache's [`position`](super::KvCache::position). Positions past
    /// the context are an error at evaluation.
    #[track_caller]
    pub fn forward_at<S: Project<D> + At<-2>>(&self, x: &Tensor<S>, start: &Tensor<(), u32>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let length = x.raw.has_features(LAYER, self.weight.slot().shape()[1]).and(x.raw.size(LAYER, -2));
        let Some(length) = shape_error::report(length) else { return x.clone() };
        Tensor::wrap(x.node().add(self.weight.rows(&Node::iota(&[length], DType::U32).add(start.node()))))
    }

    /// The same with a position for each token of a batch.
    ///
    /// # Panics
    /// If the positions are for other sizes.
    #[track_caller]
    pub fn forward_each<B: Dim, L: Dim, W: Dim>(
        &self,
        x: &Tensor<shape![B, L, W]>,
        positions: &Positions,
    ) -> Tensor<shape![B, L, W]>
    where
        shape![W]: Project<D>,
    {
        const { check::require([check::features(D::SIZE, <shape![W]>::AXES)]) };
        let fits = x.raw.has_features(LAYER, self.weight.slot().shape()[1]);
        // In no closure, which would hide the caller's line.
        match fits.and(positions.require_for(LAYER, &x.raw, 1)) {
            Ok(()) => Tensor::wrap(x.node().add(self.weight.rows(&positions.indices))),
            Err(error) => Tensor::checked(Err(error)),
        }
    }

    #[track_caller]
    fn add_to(&self, x: &Raw, start: usize) -> Result<Node> {
        let table = self.weight.slot().shape();
        let length = x.size(LAYER, -2)?;
        x.has_features(LAYER, table[1])?;
        x.require(LAYER, check::at_most(Some(start.saturating_add(length)), Some(table[0]), TOO_LONG))?;
        Ok(x.node.add(self.weight.kept().row_range(start, length)))
    }
}

impl<S: Project<D> + At<-2>, Context: Dim, D: Dim> Forward<Tensor<S>> for LearnedPositions<Context, D> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::at_most(DimAt::<S, -2>::SIZE, Context::SIZE, TOO_LONG)]) };
        self.forward_from(x, 0)
    }
}

//! Turning queries and keys by the angles of their positions.

use std::marker::PhantomData;

use super::{Pairing, table};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::Dims;
use crate::shape::compare::after;
use crate::shape::describe::Axis;
use crate::shape::{At, Dim, Dyn, Project, Sequence, Sum, check};
use crate::tensor::raw::{self, Raw};
use crate::{Forward, Tensor};

const LAYER: &str = "Rotation";

/// [`Rotary`](super::Rotary) at some positions. As a layer it turns queries or keys `[.., length, D]`.
#[derive(Clone)]
pub struct Rotation<D = Dyn> {
    angles: Angles,
    marker: PhantomData<D>,
}

crate::opaque::debug_as_name!([D] Rotation<D>);

impl<D> Rotation<D> {
    /// From an angle for each position and each pair of features, for positions or frequencies of one's own.
    ///
    /// Other than `D / 2` pairs fail the build. If `L` is a name, turning a tensor along another name panics.
    #[track_caller]
    pub fn by_angles<L: Dim, Pairs: Dim>(angles: &Tensor<crate::shape![L, Pairs]>, pairing: Pairing) -> Self
    where
        D: Dim,
    {
        const {
            check::require([check::equal(
                D::SIZE,
                Sum::<Pairs, Pairs>::SIZE,
                "the rotation is for # features, but its angles turn #",
            )])
        };
        let head_dim = 2 * angles.size::<1>().get();
        Self::of(Angles { positions: L::AXIS, ..Angles::new(angles.node(), pairing, head_dim) })
    }

    /// One that also multiplies what it turns by `factor`, as YaRN's does.
    #[must_use]
    #[track_caller]
    pub fn scaled(self, factor: f64) -> Self {
        Self::of(self.angles.scaled(factor))
    }

    /// Turns `x`, whose positions are along `AXIS`, and whose features come last.
    #[track_caller]
    pub fn along<const AXIS: isize, S: Project<D> + At<AXIS>>(&self, x: &Tensor<S>) -> Tensor<S>
    where
        D: Dim,
    {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        Tensor::checked(self.angles.rotate(&x.raw, AXIS))
    }

    pub(super) fn of(angles: Angles) -> Self {
        Self { angles, marker: PhantomData }
    }

    pub(in crate::nn) fn angles(&self) -> &Angles {
        &self.angles
    }
}

impl<S: Project<D> + Sequence, D: Dim> Forward<Tensor<S>> for Rotation<D> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        Tensor::checked(self.angles.rotate(&x.raw, -2))
    }
}

/// A [`Rotation`] without its type.
#[derive(Clone)]
pub(in crate::nn) struct Angles {
    /// `[length, 2, pairs]` if the pairs are split, and `[length, pairs, 2]` if not. A batch axis may come first.
    cosines: Node,
    /// Negative for the first member of a pair.
    sines: Node,
    is_split: bool,
    /// The features after those of the pairs are left alone.
    head_dim: usize,
    /// The dim that the positions had, if they came from a tensor of angles.
    positions: &'static Axis,
}

impl Angles {
    /// From `[length, pairs]` or `[batch, length, pairs]`.
    #[track_caller]
    pub(super) fn new(angles: &Node, pairing: Pairing, head_dim: usize) -> Self {
        let is_split = pairing == Pairing::HalfSplit;
        let (members, by_member) =
            if is_split { (angles.rank() - 1, [2, 1]) } else { (angles.rank(), [1, 2]) };
        let angles = angles.unsqueeze(members);
        let sines = angles.sin().mul(table([-1.0, 1.0], &by_member));
        Self { cosines: angles.cos().expand(sines.shape()), sines, is_split, head_dim, positions: &Axis::DYN }
    }

    #[track_caller]
    pub(super) fn scaled(self, factor: f64) -> Self {
        Self { cosines: self.cosines.mul(factor), sines: self.sines.mul(factor), ..self }
    }

    /// Fails if `axis` has another name than the positions.
    pub fn check_names(&self, x: &Raw, axis: isize) -> Result<()> {
        let mut axes = vec![&Axis::DYN; x.node.rank().saturating_sub(1 + x.axis(LAYER, axis)?)];
        axes.push(self.positions);
        x.lines_up(LAYER, &axes)
    }

    /// `x` has its positions along `axis` and its features last.
    #[track_caller]
    pub fn rotate(&self, x: &Raw, axis: isize) -> Result<Node> {
        let (batch, &[len, a, b]) =
            self.cosines.shape().split_last_chunk().expect("tables have three axes or four");
        let (position, last) = (x.axis(LAYER, axis)?, x.axis(LAYER, -1)?);
        let given = x.size(LAYER, axis)?;
        x.require(LAYER, check::equal(Some(len), Some(given), "it is for # positions, but is given #"))?;
        x.has_features(LAYER, self.head_dim)?;
        self.check_names(x, axis)?;
        if position == last {
            return raw::fail(LAYER, "the positions cannot lie along the last axis, which has the features");
        }

        // The tables get a 1 for each other axis of `x`.
        let mut shape = Dims::new();
        if let &[batch] = batch {
            let given = if position == 0 { 1 } else { x.size(LAYER, 0)? };
            x.require(
                LAYER,
                check::equal(Some(batch), Some(given), "it is for # sequences, but is given #"),
            )?;
            shape.push(batch);
            shape.extend((1..position).map(|_| 1));
        }
        shape.push(len);
        shape.extend((position + 1..last).map(|_| 1));
        shape.extend([a, b]);
        let (cosines, sines) = (self.cosines.reshape(&shape), self.sines.reshape(&shape));

        let rotary_dim = a * b;
        let turning = x.node.narrow(last, 0, rotary_dim);
        let turned = turning.rotate_pairs(&cosines, &sines, self.is_split);
        if rotary_dim == self.head_dim {
            return Ok(turned);
        }
        Ok(Node::concat(&[&turned, &x.node.narrow(last, rotary_dim, self.head_dim - rotary_dim)], last))
    }
}

//! Normalization of each example over groups of its channels.

use super::Vector;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Dims, count};
use crate::shape::compare::after;
use crate::shape::{Dim, HasChannels, Shape, Size, check};
use crate::tensor::raw::{self, Raw};
use crate::tensor::shape_error;
use crate::{Forward, Module, Param, Tensor, shape, sizes};

/// Gives each of `G` groups of the channels of each example of `[N, C, ..]` a mean of 0 and a variance of 1, then scales
/// and shifts each channel.
#[derive(Module, Clone, Debug)]
pub struct GroupNorm<G: Dim, C: Dim> {
    /// The scale.
    pub weight: Param<Vector<C>>,
    /// The shift.
    pub bias: Param<Vector<C>>,
    groups: Size<G>,
    #[module(skip)]
    eps: f64,
}

impl<G: Dim, C: Dim> GroupNorm<G, C> {
    /// With a scale of 1, a shift of 0 and an epsilon of 1e-5. Channels that do not split into the groups fail the build.
    #[allow(clippy::new_without_default, reason = "layers are made in one way")]
    pub fn new() -> Self {
        const {
            check::require([
                check::all_constant("new", <shape![G, C]>::AXES),
                check::groups(C::SIZE, G::SIZE),
            ])
        };
        Self::new_sized(Size::constant(), Size::constant())
    }

    /// [`new`](Self::new) with run-time sizes.
    ///
    /// # Panics
    /// If the channels do not split into the groups.
    #[track_caller]
    pub fn new_sized(groups: Size<G>, channels: Size<C>) -> Self {
        shape_error::report(raw::require(
            "GroupNorm",
            check::groups(Some(channels.get()), Some(groups.get())),
        ));
        Self {
            weight: Param::new(Tensor::ones_sized(sizes![channels])),
            bias: Param::new(Tensor::zeros_sized(sizes![channels])),
            groups,
            eps: 1e-5,
        }
    }

    /// What is added to the variance before its square root is taken.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }
}

impl<S: HasChannels<C>, G: Dim, C: Dim> Forward<Tensor<S>> for GroupNorm<G, C> {
    type Output = Tensor<after!(S: HasChannels<C> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::channels(C::SIZE, S::AXES.second().size)]) };
        let affine = [&self.weight, &self.bias].map(|param| param.tensor().raw.node);
        Tensor::checked(in_groups(&x.raw, self.groups.get(), affine, self.eps))
    }
}

#[track_caller]
fn in_groups(input: &Raw, groups: usize, [weight, bias]: [Node; 2], eps: f64) -> Result<Node> {
    const LAYER: &str = "GroupNorm";
    input.has_channels(LAYER, weight.len())?;
    input.require(LAYER, check::groups(Some(weight.len()), Some(groups)))?;
    let x = &input.node;
    let grouped = x.reshape(&[x.shape()[0], groups, count(&x.shape()[1..]) / groups]);
    Ok(grouped
        .standardize(&[2], eps)
        .reshape(x.shape())
        .mul(x.per_channel(&weight))
        .add(x.per_channel(&bias)))
}

/// Gives each channel of each example of `[N, C, positions..]` a mean of 0 and a variance of 1.
///
/// It keeps no running statistics. PyTorch's `InstanceNorm1d`, `InstanceNorm2d` and `InstanceNorm3d`.
#[derive(Module, Clone, Debug)]
pub struct InstanceNorm<C: Dim> {
    /// The scale, if it is [`affine`](Self::affine).
    pub weight: Option<Param<Vector<C>>>,
    /// The shift, if it is.
    pub bias: Option<Param<Vector<C>>>,
    channels: Size<C>,
    #[module(skip)]
    eps: f64,
}

impl<C: Dim> InstanceNorm<C> {
    /// With no parameters, as in PyTorch, and an epsilon of 1e-5.
    #[allow(clippy::new_without_default, reason = "layers are made in one way")]
    pub fn new() -> Self {
        const { check::require([check::constant("new", C::AXIS)]) };
        Self::new_sized(Size::constant())
    }

    /// [`new`](Self::new) with a run-time size.
    pub fn new_sized(channels: Size<C>) -> Self {
        Self { weight: None, bias: None, channels, eps: 1e-5 }
    }

    /// With a scale and a shift for each channel, which start as 1 and 0.
    #[must_use]
    pub fn affine(self) -> Self {
        Self {
            weight: Some(Param::new(Tensor::ones_sized(sizes![self.channels]))),
            bias: Some(Param::new(Tensor::zeros_sized(sizes![self.channels]))),
            ..self
        }
    }

    /// What is added to the variance before its square root is taken.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }
}

const fn has_positions(rank: Option<usize>) -> check::Verdict {
    check::at_most(
        Some(3),
        rank,
        "an instance norm needs the # axes `[N, C, positions..]`, but its input has #",
    )
}

impl<S: HasChannels<C>, C: Dim> Forward<Tensor<S>> for InstanceNorm<C> {
    type Output = Tensor<after!(S: HasChannels<C> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([has_positions(S::AXES.rank()), check::channels(C::SIZE, S::AXES.second().size)]) };
        let affine =
            [&self.weight, &self.bias].map(|param| param.as_ref().map(|param| param.tensor().raw.node));
        Tensor::checked(by_channel(&x.raw, self.channels.get(), affine, self.eps))
    }
}

#[track_caller]
fn by_channel(input: &Raw, channels: usize, [weight, bias]: [Option<Node>; 2], eps: f64) -> Result<Node> {
    const LAYER: &str = "InstanceNorm";
    let x = &input.node;
    input.require(LAYER, has_positions(Some(x.rank())))?;
    input.has_channels(LAYER, channels)?;
    let standardized = x.standardize(&(2..x.rank()).collect::<Dims>(), eps);
    let scaled = weight.iter().fold(standardized, |y, weight| y.mul(x.per_channel(weight)));
    Ok(bias.iter().fold(scaled, |y, bias| y.add(x.per_channel(bias))))
}

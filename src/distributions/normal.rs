//! The normal distribution.

use std::f64::consts::TAU;

use super::{broadcast, repeated};
use crate::graph::Node;
use crate::shape::{Both, Broadcast, Concat, Dim, Shape, Size, check};
use crate::tensor::shape_error;
use crate::{Float, Operand, Rng, Tensor, shape};

/// A normal distribution for each element of the shape `S`.
#[derive(Clone)]
pub struct Normal<S, T = f32> {
    mean: Tensor<S, T>,
    std: Tensor<S, T>,
}

crate::opaque::debug_as_name!([S, T] Normal<S, T>);

impl<T: Float> Normal<(), T> {
    /// With a mean of 0 and a standard deviation of 1. It broadcasts to any shape.
    pub fn standard() -> Self {
        Self { mean: Tensor::zeros(), std: Tensor::ones() }
    }
}

impl<S: Shape, T: Float> Normal<S, T> {
    /// From the mean and the standard deviation, which are tensors or numbers, and broadcast. A negative deviation gives NaN.
    #[track_caller]
    pub fn new<M: Operand<T>, D: Operand<T>>(mean: M, std: D) -> Self
    where
        M::Shape: Broadcast<D::Shape, Out = S>,
    {
        const { check::require([check::broadcast(M::Shape::AXES, D::Shape::AXES)]) };
        let [mean, std] = shape_error::each(broadcast("Normal", &mean.raw(), &std.raw()));
        let std = std.map(|std| std.except_where(&std.lt(0.0), f64::NAN));
        Self { mean: Tensor::checked(mean), std: Tensor::checked(std) }
    }

    /// A sample, through which gradients reach the parameters: PyTorch's `rsample`. For a policy gradient, `detach` it.
    #[track_caller]
    #[doc(alias = "rsample")]
    pub fn sample(&self, rng: &mut Rng) -> Tensor<S, T> {
        Tensor::wrap(sample(self.mean.node(), self.std.node(), rng))
    }

    /// `count` such samples, along a new first axis.
    #[track_caller]
    pub fn sample_n<N: Dim>(&self, count: Size<N>, rng: &mut Rng) -> Tensor<Concat<shape![N], S>, T> {
        Tensor::wrap(sample(&repeated(self.mean.node(), count.get()), self.std.node(), rng))
    }

    /// The logarithm of the density at `value`, a tensor or a number that broadcasts.
    #[track_caller]
    pub fn log_prob<V: Operand<T>>(&self, value: V) -> Tensor<Both<S, V::Shape>, T>
    where
        S: Broadcast<V::Shape>,
    {
        const { check::require([check::broadcast(S::AXES, V::Shape::AXES)]) };
        let value = value.raw();
        let fits = self.mean.raw.broadcasts("log_prob", &value, 0);
        Tensor::checked(fits.map(|()| log_prob(self.widened(), &value.node.widened()).cast(T::DTYPE)))
    }

    /// In nats.
    #[track_caller]
    pub fn entropy(&self) -> Tensor<S, T> {
        Tensor::wrap(self.std.node().in_wide_type(|std| std.log().add(0.5 + 0.5 * TAU.ln())))
    }

    /// The mean.
    pub fn mean(&self) -> Tensor<S, T> {
        self.mean.clone()
    }

    /// The square of the standard deviation.
    #[track_caller]
    pub fn variance(&self) -> Tensor<S, T> {
        self.std.square()
    }

    /// `KL(self || other)`, for each element. The two broadcast.
    #[track_caller]
    pub fn kl_divergence<R: Shape>(&self, other: &Normal<R, T>) -> Tensor<Both<S, R>, T>
    where
        S: Broadcast<R>,
    {
        const { check::require([check::broadcast(S::AXES, R::AXES)]) };
        let fits = self.mean.raw.broadcasts("kl_divergence", &other.mean.raw, 0);
        Tensor::checked(fits.map(|()| kl_divergence(self.widened(), other.widened()).cast(T::DTYPE)))
    }

    fn widened(&self) -> [Node; 2] {
        [self.mean.node().widened(), self.std.node().widened()]
    }
}

fn sample(mean: &Node, std: &Node, rng: &mut Rng) -> Node {
    let noise = rng.key().normal(&rng.key(), mean.shape(), mean.dtype().wide());
    mean.in_wide_type(|mean| mean.add(noise.mul(std.widened())))
}

fn log_prob([mean, std]: [Node; 2], value: &Node) -> Node {
    value.sub(mean).div(&std).square().mul(-0.5).sub(std.log()).sub(0.5 * TAU.ln())
}

fn kl_divergence([mean, std]: [Node; 2], [other_mean, other_std]: [Node; 2]) -> Node {
    let ratio = std.div(&other_std);
    let distance = mean.sub(other_mean).div(other_std);
    ratio.square().sub(1.0).add(distance.square()).mul(0.5).sub(ratio.log())
}

//! The beta distribution. Its formulas are in f64, since at large concentrations their terms nearly cancel.

use super::{broadcast, repeated};
use crate::graph::{Node, sample_beta};
use crate::ir::DType;
use crate::nn::weighted;
use crate::shape::{Both, Broadcast, Concat, Dim, Shape, Size, check};
use crate::tensor::shape_error;
use crate::{Float, Operand, Rng, Tensor, shape};

/// A beta distribution for each element of the shape `S`. Its density is proportional to `x^(alpha - 1) (1 - x)^(beta - 1)`.
#[derive(Clone)]
pub struct Beta<S, T = f32> {
    alpha: Tensor<S, T>,
    beta: Tensor<S, T>,
}

crate::opaque::debug_as_name!([S, T] Beta<S, T>);

impl<S: Shape, T: Float> Beta<S, T> {
    /// From the two concentrations, which are tensors or numbers, and broadcast. One that is not above 0 gives NaN.
    #[track_caller]
    pub fn new<A: Operand<T>, B: Operand<T>>(alpha: A, beta: B) -> Self
    where
        A::Shape: Broadcast<B::Shape, Out = S>,
    {
        const { check::require([check::broadcast(A::Shape::AXES, B::Shape::AXES)]) };
        let both = broadcast("Beta", &alpha.raw(), &beta.raw());
        let [alpha, beta] =
            shape_error::each(both.map(|both| both.map(|x| x.only_where(&x.gt(0.0), f64::NAN))));
        Self { alpha: Tensor::checked(alpha), beta: Tensor::checked(beta) }
    }

    /// A sample, through which gradients reach the concentrations: PyTorch's `rsample`. For a policy gradient, `detach` it.
    ///
    /// It is never 0 or 1, so its `log_prob` is finite. Its gradient is the implicit one of two gamma samples. That has the
    /// same mean as PyTorch's, and is not what finite differences of one draw give.
    #[track_caller]
    #[doc(alias = "rsample")]
    pub fn sample(&self, rng: &mut Rng) -> Tensor<S, T> {
        Tensor::wrap(sample_beta(self.alpha.node(), self.beta.node(), &mut || rng.key()))
    }

    /// `count` such samples, along a new first axis.
    #[track_caller]
    pub fn sample_n<N: Dim>(&self, count: Size<N>, rng: &mut Rng) -> Tensor<Concat<shape![N], S>, T> {
        let [alpha, beta] = [&self.alpha, &self.beta].map(|x| repeated(x.node(), count.get()));
        Tensor::wrap(sample_beta(&alpha, &beta, &mut || rng.key()))
    }

    /// The logarithm of the density at `value`, a tensor or a number that broadcasts. Outside `[0, 1]` it is NaN.
    #[track_caller]
    pub fn log_prob<V: Operand<T>>(&self, value: V) -> Tensor<Both<S, V::Shape>, T>
    where
        S: Broadcast<V::Shape>,
    {
        const { check::require([check::broadcast(S::AXES, V::Shape::AXES)]) };
        let value = value.raw();
        let fits = self.alpha.raw.broadcasts("log_prob", &value, 0);
        Tensor::checked(fits.map(|()| log_prob(self.in_f64(), &value.node.cast(DType::F64)).cast(T::DTYPE)))
    }

    /// In nats.
    #[track_caller]
    pub fn entropy(&self) -> Tensor<S, T> {
        // The density of `Beta(1, 1)` is 1 everywhere.
        let flat = [1.0; 2].map(|one| Node::constant(one, &[], DType::F64));
        Tensor::wrap(kl_divergence(self.in_f64(), flat).neg().cast(T::DTYPE))
    }

    /// `alpha / (alpha + beta)`
    #[track_caller]
    pub fn mean(&self) -> Tensor<S, T> {
        let [a, b] = self.in_f64();
        Tensor::wrap(a.div(a.add(b)).cast(T::DTYPE))
    }

    /// `mean (1 - mean) / (alpha + beta + 1)`
    #[track_caller]
    pub fn variance(&self) -> Tensor<S, T> {
        let [a, b] = self.in_f64();
        let total = a.add(&b);
        Tensor::wrap(a.mul(b).div(total.square().mul(total.add(1.0))).cast(T::DTYPE))
    }

    /// `KL(self || other)`, for each element. The two broadcast.
    #[track_caller]
    pub fn kl_divergence<R: Shape>(&self, other: &Beta<R, T>) -> Tensor<Both<S, R>, T>
    where
        S: Broadcast<R>,
    {
        const { check::require([check::broadcast(S::AXES, R::AXES)]) };
        let fits = self.alpha.raw.broadcasts("kl_divergence", &other.alpha.raw, 0);
        Tensor::checked(fits.map(|()| kl_divergence(self.in_f64(), other.in_f64()).cast(T::DTYPE)))
    }

    fn in_f64(&self) -> [Node; 2] {
        [self.alpha.node().cast(DType::F64), self.beta.node().cast(DType::F64)]
    }
}

/// The logarithm of the beta function.
fn log_normalizer(a: &Node, b: &Node) -> Node {
    a.lgamma().add(b.lgamma()).sub(a.add(b).lgamma())
}

fn log_prob([a, b]: [Node; 2], x: &Node) -> Node {
    weighted(&a.sub(1.0), &x.log()).add(weighted(&b.sub(1.0), &x.neg().log1p())).sub(log_normalizer(&a, &b))
}

fn kl_divergence([a, b]: [Node; 2], [other_a, other_b]: [Node; 2]) -> Node {
    let total = a.add(&b).digamma();
    let [mean_log, mean_log_of_rest] = [&a, &b].map(|concentration| concentration.digamma().sub(&total));
    let normalizers = log_normalizer(&other_a, &other_b).sub(log_normalizer(&a, &b));
    normalizers.add(a.sub(other_a).mul(mean_log)).add(b.sub(other_b).mul(mean_log_of_rest))
}

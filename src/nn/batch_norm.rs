//! Batch normalization.

use super::Vector;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Composite, Dims, Op};
use crate::shape::compare::after;
use crate::shape::{Dim, HasChannels, Size, check};
use crate::tensor::raw::{self, Raw};
use crate::tensor::shape_error;
use crate::{Buffer, Forward, Mode, Module, Param, Tensor, sizes};

/// Gives each channel of `[N, C, ..]` a mean of 0 and a variance of 1, then scales and shifts it.
///
/// In training mode it uses the batch's statistics, and the step that follows moves the running ones towards
/// them. In evaluation mode it uses the running ones. PyTorch's `BatchNorm1d`, `BatchNorm2d` and `BatchNorm3d`.
#[derive(Module, Clone, Debug)]
pub struct BatchNorm<C: Dim> {
    /// The scale.
    pub weight: Param<Vector<C>>,
    /// The shift.
    pub bias: Param<Vector<C>>,
    /// The mean that evaluation uses.
    pub running_mean: Buffer<Vector<C>>,
    /// The unbiased variance that evaluation uses.
    pub running_var: Buffer<Vector<C>>,
    mode: Mode,
    #[module(skip)]
    momentum: f64,
    #[module(skip)]
    eps: f64,
}

impl<C: Dim> BatchNorm<C> {
    /// With a scale of 1, a shift of 0, a momentum of 0.1 and an epsilon of 1e-5.
    #[allow(clippy::new_without_default, reason = "layers are made in one way")]
    pub fn new() -> Self {
        const { check::require([check::constant("new", C::AXIS)]) };
        Self::new_sized(Size::constant())
    }

    /// [`new`](Self::new) with a run-time size.
    pub fn new_sized(channels: Size<C>) -> Self {
        let zeros = Tensor::zeros_sized(sizes![channels]);
        let ones = Tensor::ones_sized(sizes![channels]);
        Self {
            weight: Param::new(ones.clone()),
            bias: Param::new(zeros.clone()),
            running_mean: Buffer::new(zeros),
            running_var: Buffer::new(ones),
            mode: Mode::default(),
            momentum: 0.1,
            eps: 1e-5,
        }
    }

    /// The share of the way that each batch moves the running statistics.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn momentum(self, momentum: f64) -> Self {
        shape_error::report(raw::require_share("BatchNorm", "the momentum", momentum));
        Self { momentum, ..self }
    }

    /// What is added to the variance before its square root is taken.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    #[track_caller]
    fn normalize(&self, input: &Raw) -> Result<Node> {
        const LAYER: &str = "BatchNorm";
        let x = &input.node;
        let weight = self.weight.tensor();
        let channels = weight.len();
        input.has_channels(LAYER, channels)?;
        let [weight, bias] = [weight, self.bias.tensor()].map(|vector| vector.raw.node);
        if !self.mode.is_training() {
            let [mean, variance] =
                [&self.running_mean, &self.running_var].map(|buffer| buffer.tensor().raw.node);
            let op = Op::Composite(Composite::BatchNorm { eps: self.eps.to_bits() });
            return Ok(Node::new(op, &[x, &weight, &bias, &mean, &variance]));
        }
        let others: Dims = (0..x.rank()).filter(|&axis| axis != 1).collect();
        let n = x.count_over(&others);
        if n < 2 {
            let advice =
                "leave out a short last batch with `only_full`, or to predict use `set_training(false)`";
            return raw::fail(
                LAYER,
                format_args!("training needs 2 values a channel, but the shape is {input}; {advice}"),
            );
        }
        // A node that the result and the statistics share tells `blend` on a worker thread whose work they are.
        let x = x.then(Op::Alias);
        // The compiler finds that it needs these statistics for the result too, and computes them once.
        let mean = x.mean(&others);
        let variance = x.variance(&others, 0).mul(n as f64 / (n - 1) as f64);
        for (buffer, value) in [(&self.running_mean, mean), (&self.running_var, variance)] {
            buffer.blend(&Tensor::wrap(value.reshape(&[channels])), self.momentum);
        }
        Ok(x.standardize(&others, self.eps).mul(x.per_channel(&weight)).add(x.per_channel(&bias)))
    }
}

impl<S: HasChannels<C>, C: Dim> Forward<Tensor<S>> for BatchNorm<C> {
    type Output = Tensor<after!(S: HasChannels<C> => S)>;

    /// # Panics
    /// In training mode, if a channel has only one value, whose variance is unknown.
    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::channels(C::SIZE, S::AXES.second().size)]) };
        Tensor::checked(self.normalize(&x.raw))
    }
}

//! Ways to choose a parameter's first values.

use super::Vector;
use crate::ir::count;
use crate::shape::{Dim, Shape, Size, Sizes};
use crate::{Param, Rng, Tensor, sizes};

/// An initializer, for weights in PyTorch's layout `[out, in, kernel..]`.
///
/// The fan-in is `in` times the kernel's size, and the fan-out `out` times that. A vector's are both its length.
///
/// ```
/// # use shapewise::prelude::*;
/// let rng = &mut Rng::new(0);
/// let layer = Linear::<784, 128>::new(rng).init(Init::HeNormal, rng);
/// let own = Param::new(Init::XavierUniform.tensor(sizes![16, 64], rng));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Init {
    /// All 0.
    Zeros,
    /// All 1.
    Ones,
    /// Normal, with this standard deviation.
    Normal(f64),
    /// Uniform with a variance of `2 / (fan_in + fan_out)`, for tanh and sigmoid.
    XavierUniform,
    /// Normal with that variance.
    XavierNormal,
    /// Uniform with a variance of `2 / fan_in`, for ReLU. PyTorch's `kaiming_uniform_`.
    HeUniform,
    /// Normal with that variance.
    HeNormal,
}

fn fans(sizes: &[usize]) -> [f32; 2] {
    let fans = match *sizes {
        [outputs, inputs, ref kernel @ ..] => {
            [inputs, outputs].map(|size| size.saturating_mul(count(kernel)))
        }
        _ => [count(sizes); 2],
    };
    fans.map(|fan| fan.max(1) as f32)
}

pub(super) fn uniform_within<S: Shape>(bound: f32, sizes: Sizes<S>, rng: &mut Rng) -> Tensor<S> {
    Tensor::uniform_sized(sizes, rng) * (2.0 * bound) - bound
}

impl Init {
    /// Values for a parameter of these sizes.
    pub fn tensor<S: Shape>(self, sizes: Sizes<S>, rng: &mut Rng) -> Tensor<S> {
        let [fan_in, fan_out] = fans(&sizes);
        let xavier = 2.0 / (fan_in + fan_out);
        let he = 2.0 / fan_in;
        match self {
            Self::Zeros => Tensor::zeros_sized(sizes),
            Self::Ones => Tensor::ones_sized(sizes),
            Self::Normal(deviation) => Tensor::normal_sized(sizes, rng) * deviation as f32,
            Self::XavierNormal => Self::Normal(xavier.sqrt().into()).tensor(sizes, rng),
            Self::HeNormal => Self::Normal(he.sqrt().into()).tensor(sizes, rng),
            Self::XavierUniform => uniform_within((3.0 * xavier).sqrt(), sizes, rng),
            Self::HeUniform => uniform_within((3.0 * he).sqrt(), sizes, rng),
        }
    }

    /// New parameters like a layer's: weights from this initializer, and a bias of 0.
    pub(super) fn renew<S: Shape, B: Shape>(
        self,
        weight: &Param<S>,
        bias: Option<&Param<B>>,
        rng: &mut Rng,
    ) -> (Param<S>, Option<Param<B>>) {
        let zeros = bias.map(|bias| Param::new(Tensor::zeros_sized(bias.tensor().sizes())));
        (Param::new(self.tensor(weight.tensor().sizes(), rng)), zeros)
    }
}

/// Weights and a bias, uniform within `1 / sqrt(fan_in)` of 0.
pub(super) fn as_in_pytorch<S: Shape, O: Dim>(
    weight: Sizes<S>,
    outputs: Size<O>,
    rng: &mut Rng,
) -> (Param<S>, Param<Vector<O>>) {
    let bound = fans(&weight)[0].sqrt().recip();
    (Param::new(uniform_within(bound, weight, rng)), Param::new(uniform_within(bound, sizes![outputs], rng)))
}

//! Normalization along the last axis.

use super::Vector;
use crate::shape::compare::after;
use crate::shape::{Dim, Project, Size, check};
use crate::tensor::shape_error;
use crate::{Forward, Module, Param, Tensor, Visitor, sizes};

/// Gives the last axis a mean of 0 and a variance of 1, then scales and shifts it: `[.., D] -> [.., D]`.
#[derive(Module, Clone, Debug)]
pub struct LayerNorm<D: Dim> {
    /// The scale.
    pub weight: Param<Vector<D>>,
    /// The shift.
    pub bias: Param<Vector<D>>,
    #[module(skip)]
    eps: f64,
}

impl<D: Dim> LayerNorm<D> {
    /// With a scale of 1, a shift of 0 and an epsilon of 1e-5.
    #[allow(clippy::new_without_default, reason = "layers are made in one way")]
    pub fn new() -> Self {
        const { check::require([check::constant("new", D::AXIS)]) };
        Self::new_sized(Size::constant())
    }

    /// [`new`](Self::new) with a run-time size.
    pub fn new_sized(width: Size<D>) -> Self {
        Self {
            weight: Param::new(Tensor::ones_sized(sizes![width])),
            bias: Param::new(Tensor::zeros_sized(sizes![width])),
            eps: 1e-5,
        }
    }

    /// What is added to the variance before its square root is taken.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The same norm with its scale, but no shift. PyTorch's `bias=False`.
    #[must_use]
    pub fn without_bias(self) -> BiaslessNorm<D> {
        BiaslessNorm { weight: self.weight.clone(), standardize: self.without_weights() }
    }

    /// The same norm with neither a scale nor a shift. PyTorch's `elementwise_affine=False`.
    #[doc(alias = "elementwise_affine")]
    #[must_use]
    pub fn without_weights(self) -> WeightlessNorm<D> {
        WeightlessNorm { width: self.weight.tensor().size::<0>(), eps: self.eps, subtracts_mean: true }
    }
}

impl<S: Project<D>, D: Dim> Forward<Tensor<S>> for LayerNorm<D> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let weight = self.weight.tensor();
        let bias = self.bias.tensor();
        if shape_error::report(x.raw.has_features("LayerNorm", weight.len())).is_none() {
            return x.clone();
        }
        Tensor::wrap(
            x.node().standardize(&[x.node().rank() - 1], self.eps).mul(weight.node()).add(bias.node()),
        )
    }
}

/// A [`LayerNorm`] that only scales: `[.., D] -> [.., D]`. It comes from [`LayerNorm::without_bias`].
#[derive(Module, Clone, Debug)]
pub struct BiaslessNorm<D: Dim> {
    /// The scale.
    pub weight: Param<Vector<D>>,
    standardize: WeightlessNorm<D>,
}

impl<S: Project<D>, D: Dim> Forward<Tensor<S>> for BiaslessNorm<D> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let weight = self.weight.tensor();
        if shape_error::report(x.raw.has_features("LayerNorm", weight.len())).is_none() {
            return x.clone();
        }
        Tensor::wrap(self.standardize.forward(x).node().mul(weight.node()))
    }
}

/// Gives the last axis a root mean square of 1, then scales it: `[.., D] -> [.., D]`.
#[derive(Module, Clone, Debug)]
pub struct RmsNorm<D: Dim> {
    /// The scale.
    pub weight: Param<Vector<D>>,
    #[module(skip)]
    eps: f64,
    #[module(skip)]
    is_zero_centered: bool,
}

impl<D: Dim> RmsNorm<D> {
    /// With a scale of 1 and an epsilon of 1e-5.
    #[allow(clippy::new_without_default, reason = "layers are made in one way")]
    pub fn new() -> Self {
        const { check::require([check::constant("new", D::AXIS)]) };
        Self::new_sized(Size::constant())
    }

    /// [`new`](Self::new) with a run-time size.
    pub fn new_sized(width: Size<D>) -> Self {
        Self { weight: Param::new(Tensor::ones_sized(sizes![width])), eps: 1e-5, is_zero_centered: false }
    }

    /// One that scales by 1 plus its weights, which start at 0, as Gemma's does.
    #[must_use]
    pub fn zero_centered(self) -> Self {
        Self {
            weight: Param::new(Tensor::zeros_sized(self.weight.tensor().sizes())),
            is_zero_centered: true,
            ..self
        }
    }

    /// What is added to the mean square before its square root is taken.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The same norm with no scale. PyTorch's `elementwise_affine=False`.
    #[doc(alias = "elementwise_affine")]
    #[must_use]
    pub fn without_weights(self) -> WeightlessNorm<D> {
        WeightlessNorm { width: self.weight.tensor().size::<0>(), eps: self.eps, subtracts_mean: false }
    }
}

impl<S: Project<D>, D: Dim> Forward<Tensor<S>> for RmsNorm<D> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let weight = self.weight.tensor();
        if shape_error::report(x.raw.has_features("RmsNorm", weight.len())).is_none() {
            return x.clone();
        }
        let normalized = x.node().rms_normalize(x.node().rank() - 1, self.eps);
        let scale = if self.is_zero_centered { weight.node().add(1.0) } else { weight.node().clone() };
        Tensor::wrap(normalized.mul(scale))
    }
}

/// A norm that has no parameters: `[.., D] -> [.., D]`. It comes from [`LayerNorm::without_weights`] or
/// [`RmsNorm::without_weights`].
#[derive(Clone, Copy, Debug)]
pub struct WeightlessNorm<D: Dim> {
    width: Size<D>,
    eps: f64,
    subtracts_mean: bool,
}

#[diagnostic::do_not_recommend]
impl<D: Dim> Module for WeightlessNorm<D> {
    fn visit(&self, _: &mut Visitor<'_>) {}
}

impl<S: Project<D>, D: Dim> Forward<Tensor<S>> for WeightlessNorm<D> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let name = if self.subtracts_mean { "LayerNorm" } else { "RmsNorm" };
        if shape_error::report(x.raw.has_features(name, self.width.get())).is_none() {
            return x.clone();
        }
        let last = x.node().rank() - 1;
        if self.subtracts_mean {
            Tensor::wrap(x.node().standardize(&[last], self.eps))
        } else {
            Tensor::wrap(x.node().rms_normalize(last, self.eps))
        }
    }
}

/// Any of these norms, for a layer that takes them all. Each converts with `into`, and keeps its paths.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Norm<D: Dim> {
    /// As in BERT and GPT-2.
    Layer(LayerNorm<D>),
    /// As in T5 and Llama.
    Rms(RmsNorm<D>),
    /// Either of those without its parameters, as in OLMo and nanochat.
    Weightless(WeightlessNorm<D>),
    /// As in ModernBERT.
    Biasless(BiaslessNorm<D>),
    /// No norm at all, as before the first attention of ModernBERT.
    Identity,
}

impl<D: Dim> From<LayerNorm<D>> for Norm<D> {
    fn from(norm: LayerNorm<D>) -> Self {
        Self::Layer(norm)
    }
}

impl<D: Dim> From<BiaslessNorm<D>> for Norm<D> {
    fn from(norm: BiaslessNorm<D>) -> Self {
        Self::Biasless(norm)
    }
}

impl<D: Dim> From<RmsNorm<D>> for Norm<D> {
    fn from(norm: RmsNorm<D>) -> Self {
        Self::Rms(norm)
    }
}

impl<D: Dim> From<WeightlessNorm<D>> for Norm<D> {
    fn from(norm: WeightlessNorm<D>) -> Self {
        Self::Weightless(norm)
    }
}

#[diagnostic::do_not_recommend]
impl<D: Dim> Module for Norm<D> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match self {
            Self::Layer(norm) => norm.visit(visitor),
            Self::Rms(norm) => norm.visit(visitor),
            Self::Weightless(norm) => norm.visit(visitor),
            Self::Biasless(norm) => norm.visit(visitor),
            Self::Identity => {}
        }
    }
}

impl<S: Project<D>, D: Dim> Forward<Tensor<S>> for Norm<D> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        match self {
            Self::Layer(norm) => norm.forward(x),
            Self::Rms(norm) => norm.forward(x),
            Self::Weightless(norm) => norm.forward(x),
            Self::Biasless(norm) => norm.forward(x),
            Self::Identity => x.clone(),
        }
    }
}

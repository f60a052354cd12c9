//! Activations as layers, for use in sequences.

use super::Vector;
use crate::shape::compare::after;
use crate::shape::{At, Dim, HasChannels, Shape, Size, check};
use crate::{DynTensor, Float, Forward, Module, Param, Tensor, Visitor, sizes};

macro_rules! activations {
    ($($layer:ident: $bound:path = $method:ident $(($axis:literal))?;)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer", $(", along the axis ", stringify!($axis),)? ".")]
        #[derive(Module, Clone, Copy, Debug, Default)]
        pub struct $layer;

        impl<S: $bound, T: Float> Forward<Tensor<S, T>> for $layer {
            type Output = Tensor<S, T>;

            #[track_caller]
            fn forward(&self, x: &Tensor<S, T>) -> Tensor<S, T> {
                x.$method$(::<{ $axis }>)?()
            }
        }
    )*};
}

activations! {
    Relu: Shape = relu;
    Gelu: Shape = gelu;
    GeluTanh: Shape = gelu_tanh;
    Silu: Shape = silu;
    Sigmoid: Shape = sigmoid;
    Tanh: Shape = tanh;
    Softplus: Shape = softplus;
    Relu6: Shape = relu6;
    Selu: Shape = selu;
    Mish: Shape = mish;
    Hardsigmoid: Shape = hardsigmoid;
    Hardswish: Shape = hardswish;
    Softmax: At<-1> = softmax(-1);
    LogSoftmax: At<-1> = log_softmax(-1);
}

macro_rules! with_a_setting {
    ($($layer:ident = $method:ident, $setting:literal;)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer, with its ", $setting, ".")]
        #[derive(Module, Clone, Copy, Debug)]
        pub struct $layer(#[module(skip)] pub f64);

        impl<S: Shape, T: Float> Forward<Tensor<S, T>> for $layer {
            type Output = Tensor<S, T>;

            #[track_caller]
            fn forward(&self, x: &Tensor<S, T>) -> Tensor<S, T> {
                x.$method(self.0)
            }
        }
    )*};
}

with_a_setting! {
    LeakyRelu = leaky_relu, "slope";
    Elu = elu, "alpha";
}

/// An activation that is chosen at run time, as for an [`Mlp`](super::Mlp).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::gelu`].
    Gelu,
    /// [`Tensor::gelu_tanh`].
    GeluTanh,
    /// [`Tensor::relu`].
    Relu,
    /// The square of [`Tensor::relu`], as in Primer and nanochat.
    #[doc(alias = "relu2")]
    ReluSquared,
    /// [`Tensor::silu`].
    Silu,
    /// Any function that keeps the shape, such as `|x| x.mish()`.
    Custom(fn(&DynTensor) -> DynTensor),
}

impl Activation {
    /// The one that a config of transformers calls `name`, if it is among these.
    pub fn from_name(name: &str) -> Option<Self> {
        match name {
            "gelu" => Some(Self::Gelu),
            "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Some(Self::GeluTanh),
            "relu" => Some(Self::Relu),
            "relu2" => Some(Self::ReluSquared),
            "silu" | "swish" => Some(Self::Silu),
            _ => None,
        }
    }
}

#[diagnostic::do_not_recommend]
impl Module for Activation {
    fn visit(&self, _: &mut Visitor<'_>) {}
}

impl<S: Shape> Forward<Tensor<S>> for Activation {
    type Output = Tensor<S>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        match self {
            Self::Gelu => x.gelu(),
            Self::GeluTanh => x.gelu_tanh(),
            Self::Relu => x.relu(),
            Self::ReluSquared => x.relu().square(),
            Self::Silu => x.silu(),
            Self::Custom(function) => function(&x.clone().into_dyn()).fit(),
        }
    }
}

/// A [`LeakyRelu`] that learns a slope for each channel of `[N, C, ..]`.
#[derive(Module, Clone, Debug)]
#[non_exhaustive]
pub struct PRelu<C: Dim> {
    /// The slopes.
    pub weight: Param<Vector<C>>,
}

impl<C: Dim> PRelu<C> {
    /// With slopes of 0.25.
    #[allow(clippy::new_without_default, reason = "layers are made in one way")]
    pub fn new() -> Self {
        const { check::require([check::constant("new", C::AXIS)]) };
        Self::new_sized(Size::constant())
    }

    /// [`new`](Self::new) with a run-time size.
    pub fn new_sized(channels: Size<C>) -> Self {
        Self { weight: Param::new(Tensor::full_sized(sizes![channels], 0.25)) }
    }
}

impl<S: HasChannels<C>, C: Dim> Forward<Tensor<S>> for PRelu<C> {
    type Output = Tensor<after!(S: HasChannels<C> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::channels(C::SIZE, S::AXES.second().size)]) };
        let slopes = self.weight.tensor();
        let fits = x.raw.has_channels("PRelu", slopes.len());
        Tensor::checked(fits.map(|()| x.node().leaky_relu(&x.node().per_channel(slopes.node()))))
    }
}

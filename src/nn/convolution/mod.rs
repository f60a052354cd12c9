//! Convolution layers.

mod general;

pub use general::*;

use super::{Init, Vector, init};
use crate::error::Result;
use crate::graph::Node;
use crate::shape::describe::Settings;
use crate::shape::{Const, Dim, Shape, Size, Slide, Slide2d, Ungrouped1d, Ungrouped2d, Window, check};
use crate::tensor::DynWindow;
use crate::tensor::raw::Raw;
use crate::{DynTensor, Forward, Module, Param, Rng, Tensor, shape, sizes};

type Filters1d<O, I, K> = shape![O, I, K];
type Filters2d<O, I, Y, X> = shape![O, I, Y, X];

/// A [`Convolution1d`] of constant sizes.
pub type Conv1d<
    const I: usize,
    const O: usize,
    const KERNEL: usize,
    const STRIDE: usize = 1,
    const PADDING: usize = 0,
> = Convolution1d<Const<I>, Const<O>, Const<KERNEL>, Window<STRIDE, PADDING>>;

/// A [`Convolution2d`] of constant sizes, with a square kernel.
pub type Conv2d<
    const I: usize,
    const O: usize,
    const KERNEL: usize,
    const STRIDE: usize = 1,
    const PADDING: usize = 0,
> = Convolution2d<Const<I>, Const<O>, Const<KERNEL>, Const<KERNEL>, Window<STRIDE, PADDING>>;

macro_rules! convolutions {
    ($($(#[$doc:meta])* $layer:ident, $filters:ident, $rule:ident, $slide:ident, $op:ident: $($kernel:ident $size:ident $later:literal $along:ty),*;)*) => {$(
        $(#[$doc])*
        #[derive(Module, Clone, Debug)]
        pub struct $layer<I: Dim, O: Dim, $($kernel: Dim,)* W = Window> {
            /// In PyTorch's layout.
            pub weight: Param<$filters<O, I, $($kernel),*>>,
            /// `None` for a layer without one.
            pub bias: Option<Param<Vector<O>>>,
            #[module(skip)]
            window: W,
        }

        impl<I: Dim, O: Dim, $($kernel: Dim,)* W> $layer<I, O, $($kernel,)* W> {
            /// With weights and biases uniform within `1 / sqrt(fan_in)` of 0, as in PyTorch.
            pub fn new(rng: &mut Rng) -> Self
            where
                W: Default,
            {
                const { check::require([check::all_constant("new", <$filters<O, I, $($kernel),*>>::AXES)]) };
                Self::new_sized(Size::constant(), Size::constant(), $(Size::<$kernel>::constant(),)* W::default(), rng)
            }

            /// [`new`](Self::new) with run-time sizes.
            pub fn new_sized(inputs: Size<I>, outputs: Size<O>, $($size: Size<$kernel>,)* window: W, rng: &mut Rng) -> Self {
                let (weight, bias) = init::as_in_pytorch(sizes![outputs, inputs, $($size),*], outputs, rng);
                Self { weight, bias: Some(bias), window }
            }

            /// The same layer with new weights from `init`, and a bias of 0.
            #[must_use]
            pub fn init(self, init: Init, rng: &mut Rng) -> Self {
                let (weight, bias) = init.renew(&self.weight, self.bias.as_ref(), rng);
                Self { weight, bias, ..self }
            }

            /// The same layer with no bias, as before a [`BatchNorm`](super::BatchNorm).
            #[must_use]
            pub fn without_bias(self) -> Self {
                Self { bias: None, ..self }
            }

            #[track_caller]
            fn convolve(&self, x: &Raw, settings: &[Settings]) -> Result<Node> {
                let y = DynTensor::<f32>::wrap(x.convolve(stringify!($op), &self.weight.tensor().raw, settings, 1)?).raw;
                let Some(bias) = &self.bias else { return Ok(y.node) };
                let bias = bias.tensor().raw;
                let positions = [$(stringify!($size)),*].map(|_| 1);
                if y.size(stringify!($op), -1 - positions.len() as isize)? != bias.node.len() {
                    return y.misfit(stringify!($op), &bias, "the bias must have one element a channel");
                }
                Ok(y.node.add(bias.node.regroup(1..1, &positions)))
            }
        }

        impl<S, I: Dim, O: Dim, $($kernel: Dim,)* W: $slide + Copy> Forward<Tensor<S>> for $layer<I, O, $($kernel,)* W>
        where
            S: $rule<$filters<O, I, $($kernel),*>>,
        {
            type Output = Tensor<S::Convolved<W>>;

            #[track_caller]
            fn forward(&self, x: &Tensor<S>) -> Self::Output {
                const {
                    check::require([
                        check::channels(I::SIZE, S::AXES.before([$($later),*].len()).size),
                        $(check::window(S::AXES.before($later).size, $kernel::SIZE, <$along>::SETTINGS)),*
                    ])
                };
                Tensor::checked(self.convolve(&x.raw, &[$(<$along>::SETTINGS),*]))
            }
        }

        #[diagnostic::do_not_recommend]
        impl<I: Dim, O: Dim, $($kernel: Dim),*> Forward<DynTensor> for $layer<I, O, $($kernel,)* DynWindow> {
            type Output = DynTensor;

            #[track_caller]
            fn forward(&self, x: &DynTensor) -> DynTensor {
                Tensor::checked(self.convolve(&x.raw, &[$($later),*].map(|_| self.window.0)))
            }
        }
    )*};
}

convolutions! {
    /// [`Tensor::conv1d`] with a bias: `[.., I, length] -> [.., O, windows]`, for a kernel of `K` and a [`Window`].
    Convolution1d, Filters1d, Ungrouped1d, Slide, conv1d: K kernel 0 W;
    /// [`Tensor::conv2d`] with a bias: `[.., I, height, width] -> [.., O, windows, windows]`, for a kernel of `Y` by
    /// `X`, and a [`Window`] or a pair of them.
    Convolution2d, Filters2d, Ungrouped2d, Slide2d, conv2d: Y kernel_height 1 W::Down, X kernel_width 0 W::Across;
}

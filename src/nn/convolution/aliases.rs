//! The names by which programs use the convolution layer.

use super::{ConvLayer, Groups, NoGroups};
use crate::shape;
use crate::shape::{Const, Doubling, Halving, One, SamePadding, Transpose, Window};

/// A convolution with a bias from `I` to `O` channels in `G` groups: `[.., I, positions..] -> [.., O, positions..]`.
///
/// The kernel has the shape `K`, of 1 to 3 axes, and moves as the [`KernelWindow`](shape::KernelWindow) `W` says. The usual ones have aliases.
///
/// ```
/// # use shapewise::{nn::Convolution, prelude::*, shape::SamePadding};
/// let dilated = Convolution::<Const<4>, Const<8>, shape![3, 5], SamePadding<2>>::new(&mut Rng::new(0));
/// let _: Tensor<shape![8, 9, 9]> = dilated.forward(&Tensor::<shape![4, 9, 9]>::zeros());
/// ```
pub type Convolution<I, O, K, W = Window, G = One> = ConvLayer<I, O, K, W, Groups<G>>;

/// [`Tensor::conv1d`](crate::Tensor::conv1d) with a bias: `[.., I, length] -> [.., O, windows]`, for a kernel of `K` and a [`Window`].
pub type Convolution1d<I, O, K, W = Window> = ConvLayer<I, O, shape![K], W, NoGroups>;

/// [`Tensor::conv2d`](crate::Tensor::conv2d) with a bias: `[.., I, height, width] -> [.., O, windows, windows]`, for a kernel of `Y` by
/// `X`, and a [`Window`] or a pair of them.
pub type Convolution2d<I, O, Y, X, W = Window> = ConvLayer<I, O, shape![Y, X], W, NoGroups>;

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

/// A convolution that keeps any height and width, generic ones too.
pub type SameConv2d<I, O, const KERNEL: usize = 3> =
    Convolution<I, O, shape![{ KERNEL }, { KERNEL }], SamePadding>;
/// A convolution that keeps any length.
pub type SameConv1d<I, O, const KERNEL: usize = 3> = Convolution<I, O, shape![{ KERNEL }], SamePadding>;
/// A convolution of stride 2 that makes a [`Half`](crate::shape::Half) of any height and width.
pub type DownConv2d<I, O, const KERNEL: usize = 3> =
    Convolution<I, O, shape![{ KERNEL }, { KERNEL }], Halving>;
/// A transposed convolution that makes [`Twice`](crate::shape::Twice) any height and width.
pub type UpConv2d<I, O, const KERNEL: usize = 4> =
    Convolution<I, O, shape![{ KERNEL }, { KERNEL }], Doubling>;

/// A [`Convolution`] of volumes, with constant sizes.
pub type Conv3d<
    const I: usize,
    const O: usize,
    const KERNEL: usize,
    const STRIDE: usize = 1,
    const PADDING: usize = 0,
> = Convolution<Const<I>, Const<O>, shape![{ KERNEL }, { KERNEL }, { KERNEL }], Window<STRIDE, PADDING>>;

macro_rules! aliases {
    ($($grouped:ident, $transposed:ident, $of:literal: $kernel:ty;)*) => {$(
        #[doc = concat!("A [`Convolution`] of ", $of, " in groups. With as many groups as channels, it is depthwise.")]
        pub type $grouped<const I: usize, const O: usize, const GROUPS: usize, const KERNEL: usize, const STRIDE: usize = 1, const PADDING: usize = 0> =
            Convolution<Const<I>, Const<O>, $kernel, Window<STRIDE, PADDING>, Const<GROUPS>>;

        #[doc = concat!("A transposed [`Convolution`] of ", $of, ", with constant sizes.")]
        pub type $transposed<const I: usize, const O: usize, const KERNEL: usize, const STRIDE: usize = 1, const PADDING: usize = 0, const OUTPUT_PADDING: usize = 0> =
            Convolution<Const<I>, Const<O>, $kernel, Transpose<Window<STRIDE, PADDING>, OUTPUT_PADDING>>;
    )*};
}
aliases! {
    GroupedConv1d, ConvTranspose1d, "sequences": shape![{ KERNEL }];
    GroupedConv2d, ConvTranspose2d, "images": shape![{ KERNEL }, { KERNEL }];
    GroupedConv3d, ConvTranspose3d, "volumes": shape![{ KERNEL }, { KERNEL }, { KERNEL }];
}

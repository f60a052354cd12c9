//! Pooling, upsampling and flattening as layers, for use in sequences.

use std::marker::PhantomData;

use crate::error::Result;
use crate::graph::Node;
use crate::ir::Pool;
use crate::shape::describe::Settings;
use crate::shape::{
    At, Before, Const, Dim, DimAt, FitsKernel, KernelWindow, Pool2d, Shape, Sizes, Then, Window, Windows,
    With, check,
};
use crate::tensor::raw::{self, Raw};
use crate::tensor::resize::{Plane, Upsampled, upsample};
use crate::{Element, Float, Forward, Module, Resampling, Tensor, shape};

/// The pooling layer, for a kernel of the shape `K` and a window `W`. Write [`MaxPool`] or [`AvgPool`].
#[derive(Module, Clone, Copy, Debug)]
pub struct PoolLayer<K: Shape, W, const IS_MAX: bool> {
    #[module(skip)]
    kernel: Sizes<K>,
    #[module(skip)]
    window: W,
}

/// [`Tensor::max_pool`] as a layer, for a kernel of the shape `K` and a window `W`.
pub type MaxPool<K, W> = PoolLayer<K, W, true>;
/// [`Tensor::avg_pool`] as a layer, for a kernel of the shape `K` and a window `W`.
pub type AvgPool<K, W> = PoolLayer<K, W, false>;

impl<K: Shape, W: KernelWindow, const IS_MAX: bool> PoolLayer<K, W, IS_MAX> {
    /// For a constant kernel. It has no parameters.
    #[allow(clippy::new_without_default, reason = "layers are made in one way")]
    pub fn new() -> Self {
        const {
            let is_constant = K::AXES.count_from(0).is_some();
            check::require([check::unless(
                is_constant,
                "a pooling layer needs a constant kernel, or `new_sized`",
                &[],
            )])
        };
        Self::new_sized(Sizes::constant(), W::default())
    }

    /// [`new`](Self::new) with a kernel or a [window](super::DynWindow) that is known only at run time.
    pub fn new_sized(kernel: Sizes<K>, window: W) -> Self {
        Self { kernel, window }
    }

    fn pool(&self, op: &'static str, x: &Raw) -> Result<Node> {
        let pool = if IS_MAX { Pool::Max } else { Pool::Average };
        x.pool(op, pool, &self.kernel, &raw::settings(&self.window.rules(), &self.kernel))
    }
}

impl<S: FitsKernel<K>, T: Float, K: Shape, W: KernelWindow, const IS_MAX: bool> Forward<Tensor<S, T>>
    for PoolLayer<K, W, IS_MAX>
{
    type Output = Tensor<S::Swept<S::Leading, W>, T>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S, T>) -> Self::Output {
        const {
            check::require([
                check::sweep_rules(W::RULES, K::AXES, false),
                check::sweep(W::RULES, S::AXES, K::AXES, S::AXES),
            ])
        };
        Tensor::checked(self.pool(if IS_MAX { "max_pool" } else { "avg_pool" }, &x.raw))
    }
}

/// Unit structs, because `MaxPool2d::<2>` is written as a value, which an alias cannot be.
macro_rules! presets {
    ($($preset:ident = $layer:ident<$kernel:ty>, $method:ident, $axes:literal: $bound:path => $output:ty;)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer: a [`", stringify!($layer), "`] of constant sizes.")]
        #[derive(Module, Clone, Copy, Debug, Default)]
        pub struct $preset<const KERNEL: usize, const STRIDE: usize = KERNEL, const PADDING: usize = 0>;

        impl<S: $bound, T: Float, const KERNEL: usize, const STRIDE: usize, const PADDING: usize> Forward<Tensor<S, T>>
            for $preset<KERNEL, STRIDE, PADDING>
        {
            type Output = Tensor<$output, T>;

            #[track_caller]
            fn forward(&self, x: &Tensor<S, T>) -> Self::Output {
                const { check::require([check::pool(S::AXES, $axes, KERNEL, Settings::new(STRIDE, PADDING, 1))]) };
                Tensor::checked($layer::<$kernel, Window<STRIDE, PADDING>>::new().pool(stringify!($method), &x.raw))
            }
        }
    )*};
}

type Pooled1d<S, const KERNEL: usize, W> = With<S, -1, Windows<DimAt<S, -1>, Const<KERNEL>, W>>;

presets! {
    MaxPool1d = MaxPool<shape![{ KERNEL }]>, max_pool1d, 1: At<-1> => Pooled1d<S, KERNEL, Window<STRIDE, PADDING>>;
    AvgPool1d = AvgPool<shape![{ KERNEL }]>, avg_pool1d, 1: At<-1> => Pooled1d<S, KERNEL, Window<STRIDE, PADDING>>;
    MaxPool2d = MaxPool<shape![{ KERNEL }, { KERNEL }]>, max_pool2d, 2: Pool2d => S::Pooled<Const<KERNEL>, Window<STRIDE, PADDING>>;
    AvgPool2d = AvgPool<shape![{ KERNEL }, { KERNEL }]>, avg_pool2d, 2: Pool2d => S::Pooled<Const<KERNEL>, Window<STRIDE, PADDING>>;
}

/// [`Tensor::upsample2d`] as a layer.
#[derive(Module, Clone, Copy, Debug, Default)]
pub struct Upsample2d(#[module(skip)] pub Resampling);

impl<S: FitsKernel<Plane>, T: Float> Forward<Tensor<S, T>> for Upsample2d {
    type Output = Tensor<Upsampled<S>, T>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S, T>) -> Self::Output {
        const { check::require([check::upsample(S::AXES, <Upsampled<S>>::AXES)]) };
        Tensor::checked(upsample(&x.raw, self.0))
    }
}

/// The mean of each image: `[.., height, width] -> [..]`.
#[derive(Module, Clone, Copy, Debug, Default)]
pub struct GlobalAvgPool2d;

impl<S: At<-2>, T: Float> Forward<Tensor<S, T>> for GlobalAvgPool2d {
    type Output = Tensor<Before<S, -2>, T>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S, T>) -> Self::Output {
        let axes = x.raw.axis("GlobalAvgPool2d", -2).map(|height| [height, height + 1]);
        Tensor::checked(axes.map(|axes| x.node().mean(&axes).squeeze(&axes)))
    }
}

/// [`Tensor::flatten_from`] the second axis, as a layer: `[N, ..] -> [N, O]`.
#[derive(Module, Clone, Copy, Debug)]
pub struct Flatten<O: Dim>(PhantomData<O>);

impl<O: Dim> Flatten<O> {
    /// It has no parameters.
    #[allow(clippy::new_without_default, reason = "layers are made in one way")]
    pub fn new() -> Self {
        Self(PhantomData)
    }
}

impl<S: At<1>, T: Element, O: Dim> Forward<Tensor<S, T>> for Flatten<O> {
    type Output = Tensor<Then<Before<S, 1>, O>, T>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S, T>) -> Self::Output {
        const { check::require([check::flatten(S::AXES.count_from(1), O::SIZE)]) };
        Tensor::checked(x.raw.flatten(1, O::AXIS))
    }
}

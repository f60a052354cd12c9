//! Pooling, upsampling and flattening as layers, for use in sequences.

use std::marker::PhantomData;

use crate::ir::Pool;
use crate::shape::describe::Settings;
use crate::shape::{
    At, Before, Const, Dim, DimAt, Pool2d, Shape, Sizes, Sweep, Sweeps, Then, Window, Windows, With, check,
};
use crate::tensor::resize::{Plane, Upsampled, upsample};
use crate::{Element, Float, Forward, Module, Resampling, Tensor};

macro_rules! pools {
    ($($layer:ident: $bound:path = $method:ident($pool:ident, $axes:literal) -> $output:ty;)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        #[derive(Module, Clone, Copy, Debug, Default)]
        pub struct $layer<const KERNEL: usize, const STRIDE: usize = KERNEL, const PADDING: usize = 0>;

        impl<S: $bound, T: Float, const KERNEL: usize, const STRIDE: usize, const PADDING: usize> Forward<Tensor<S, T>>
            for $layer<KERNEL, STRIDE, PADDING>
        {
            type Output = Tensor<$output, T>;

            #[track_caller]
            fn forward(&self, x: &Tensor<S, T>) -> Self::Output {
                const { check::require([check::pool(S::AXES, $axes, KERNEL, Settings::new(STRIDE, PADDING, 1))]) };
                let settings = [Settings::new(STRIDE, PADDING, 1); $axes];
                Tensor::checked(x.raw.pool(stringify!($method), Pool::$pool, &[KERNEL; $axes], &settings))
            }
        }
    )*};
}

pools! {
    MaxPool1d: At<-1> = max_pool1d(Max, 1) -> With<S, -1, Windows<DimAt<S, -1>, Const<KERNEL>, Window<STRIDE, PADDING>>>;
    AvgPool1d: At<-1> = avg_pool1d(Average, 1) -> With<S, -1, Windows<DimAt<S, -1>, Const<KERNEL>, Window<STRIDE, PADDING>>>;
    MaxPool2d: Pool2d = max_pool2d(Max, 2) -> S::Pooled<Const<KERNEL>, Window<STRIDE, PADDING>>;
    AvgPool2d: Pool2d = avg_pool2d(Average, 2) -> S::Pooled<Const<KERNEL>, Window<STRIDE, PADDING>>;
}

macro_rules! general_pools {
    ($($layer:ident = $method:ident;)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer, for a kernel of the constant shape `K` and a window `W`.")]
        #[derive(Module, Clone, Copy, Debug)]
        pub struct $layer<K, W>(PhantomData<(K, W)>);

        impl<K: Shape, W: Sweep> $layer<K, W> {
            /// It has no parameters.
            #[allow(clippy::new_without_default, reason = "layers are made in one way")]
            pub fn new() -> Self {
                const { check::require([check::unless(K::AXES.count_from(0).is_some(), "a pooling layer needs a constant kernel", &[])]) };
                Self(PhantomData)
            }
        }

        impl<S: Sweeps<K>, T: Float, K: Shape, W: Sweep + Default> Forward<Tensor<S, T>> for $layer<K, W> {
            type Output = Tensor<S::Swept<S::Leading, W>, T>;

            #[track_caller]
            fn forward(&self, x: &Tensor<S, T>) -> Self::Output {
                x.$method(Sizes::<K>::constant(), W::default())
            }
        }
    )*};
}

general_pools! {
    MaxPool = max_pool;
    AvgPool = avg_pool;
}

/// [`Tensor::upsample2d`] as a layer.
#[derive(Module, Clone, Copy, Debug, Default)]
pub struct Upsample2d(#[module(skip)] pub Resampling);

impl<S: Sweeps<Plane>, T: Float> Forward<Tensor<S, T>> for Upsample2d {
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

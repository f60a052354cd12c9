//! Convolution and pooling. Output sizes are computed in the type, as [`Windows`].

use std::borrow::Cow;

use paste::paste;

use super::{Tensor, raw};
use crate::ir::{Element, Float, Pool};
use crate::shape::describe::Settings;
use crate::shape::{
    At, AxisWindow, Const, Convolve1d, Convolve2d, Dim, DimAt, Dyn, FitsKernel, KernelWindow, Pool2d, Rule,
    SamePadding, Shape, Size, Sizes, Ungrouped1d, Ungrouped2d, Window, Window2d, Windows, With, check,
};

/// A [`Window`] that is known only at run time. The axes that it moves along become [`Dyn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DynWindow(pub(crate) Settings);

impl DynWindow {
    /// A layer uses it along every axis. The `try_` methods of a `DynTensor` take one for each.
    pub fn new(stride: usize, padding: usize, dilation: usize) -> Self {
        Self(Settings::new(stride, padding, dilation))
    }

    /// With another padding at the end of the axis, as in a [`Padded`](crate::shape::Padded) window.
    #[must_use]
    pub fn padding_after(self, after: usize) -> Self {
        Self(Settings { after, ..self.0 })
    }

    /// Whose last place may reach past the padding, as in a [`Ceil`](crate::shape::Ceil) window.
    #[must_use]
    pub fn ceil(self) -> Self {
        Self(Settings { ceil: true, ..self.0 })
    }
}

/// A stride of 1, with no padding and no dilation.
impl Default for DynWindow {
    fn default() -> Self {
        Self::new(1, 0, 1)
    }
}

#[diagnostic::do_not_recommend]
impl KernelWindow for DynWindow {
    // The build cannot know the padding, so it checks a window that fits any size.
    const RULES: &'static [Rule] = <SamePadding>::RULES;
    type Out<D: Dim, K: Dim> = Dyn;
    type Earlier = Self;
    type Filters<I: Dim, O: Dim, G: Dim> = <Window as KernelWindow>::Filters<I, O, G>;

    fn rules(&self) -> Cow<'static, [Rule]> {
        vec![Rule::Window(self.0)].into()
    }
}

/// The size of the axis that has `later` axes after it, if it is constant.
const fn size<S: Shape>(later: usize) -> Option<usize> {
    S::AXES.before(later).size
}

macro_rules! convolutions {
    ($($(#[$doc:meta])* $name:ident, $whole:ident, $rule:ident, $slide:ident, $axes:literal: $($later:literal $along:ty),*;)*) => { paste! {$(
        $(#[$doc])*
        ///
        /// Unequal channels are a type error, and a kernel that does not fit fails the build.
        #[track_caller]
        pub fn $name<R: Shape, W: $slide>(&self, weight: &Tensor<R, T>, _window: W) -> Tensor<S::Convolved<W>, T>
        where
            S: $whole<R>,
            T: Float,
        {
            const { check::require([
                check::channels(size::<R>($axes), size::<S>($axes)),
                $(check::window(size::<S>($later), size::<R>($later), <$along>::SETTINGS)),*
            ]) };
            Tensor::checked(self.raw.convolve(stringify!($name), &weight.raw, &[$(<$along>::SETTINGS),*], 1))
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") in `G` groups of channels, with a weight `[out, in / G, ..]`.")]
        #[track_caller]
        pub fn [<grouped_ $name>]<G: Dim, R: Shape, W: $slide>(&self, weight: &Tensor<R, T>, _window: W) -> Tensor<<S as $rule<R>>::Out<W>, T>
        where
            S: $rule<R>,
            T: Float,
        {
            const { check::require([
                check::constant(concat!("grouped_", stringify!($name)), G::AXIS),
                check::conv_groups(size::<S>($axes), size::<R>($axes), size::<R>($axes + 1), G::SIZE),
                $(check::window(size::<S>($later), size::<R>($later), <$along>::SETTINGS)),*
            ]) };
            let groups = Size::<G>::constant().get();
            Tensor::checked(self.raw.convolve(stringify!($name), &weight.raw, &[$(<$along>::SETTINGS),*], groups))
        }

        #[doc = concat!("[`grouped_", stringify!($name), "`](Self::grouped_", stringify!($name), ") with a run-time number of groups.")]
        #[track_caller]
        pub fn [<grouped_ $name _sized>]<G: Dim, R: Shape, W: $slide>(&self, weight: &Tensor<R, T>, _window: W, groups: Size<G>) -> Tensor<<S as $rule<R>>::Out<W>, T>
        where
            S: $rule<R>,
            T: Float,
        {
            const { check::require([
                check::conv_groups(size::<S>($axes), size::<R>($axes), size::<R>($axes + 1), G::SIZE),
                $(check::window(size::<S>($later), size::<R>($later), <$along>::SETTINGS)),*
            ]) };
            Tensor::checked(self.raw.convolve(stringify!($name), &weight.raw, &[$(<$along>::SETTINGS),*], groups.get()))
        }
    )*}};
}

type Pooled1d<S, const KERNEL: usize, W> = With<S, -1, Windows<DimAt<S, -1>, Const<KERNEL>, W>>;

macro_rules! pools {
    ($($name:ident = $pool:ident, $what:literal, $padding:literal;)*) => { paste! {$(
        #[doc = concat!("The ", $what, " of each window along the last axis. ", $padding)]
        #[track_caller]
        pub fn [<$name _pool1d>]<const KERNEL: usize, const STRIDE: usize, const PADDING: usize>(&self) -> Tensor<Pooled1d<S, KERNEL, Window<STRIDE, PADDING>>, T>
        where
            S: At<-1>,
            T: Float,
        {
            const { check::require([check::pool(S::AXES, 1, KERNEL, Settings::new(STRIDE, PADDING, 1))]) };
            Tensor::checked(self.raw.pool(stringify!([<$name _pool1d>]), Pool::$pool, &[KERNEL], &[Settings::new(STRIDE, PADDING, 1)]))
        }

        #[doc = concat!("The ", $what, " of each square window of the last two axes. ", $padding)]
        #[track_caller]
        pub fn [<$name _pool2d>]<const KERNEL: usize, const STRIDE: usize, const PADDING: usize>(&self) -> Tensor<S::Pooled<Const<KERNEL>, Window<STRIDE, PADDING>>, T>
        where
            S: Pool2d,
            T: Float,
        {
            const { check::require([check::pool(S::AXES, 2, KERNEL, Settings::new(STRIDE, PADDING, 1))]) };
            Tensor::checked(self.raw.pool(stringify!([<$name _pool2d>]), Pool::$pool, &[KERNEL; 2], &[Settings::new(STRIDE, PADDING, 1); 2]))
        }

        #[doc = concat!("The ", $what, " of each window of the sizes `kernel`, along the last 1 to 3 axes. ", $padding)]
        ///
        /// ```
        /// # use shapewise::{prelude::*, shape::Ceil};
        /// let x = Tensor::<shape![16, 6, 8]>::zeros();
        #[doc = concat!("let _: Tensor<shape![16, 3, 4]> = x.", stringify!($name), "_pool(sizes![3, 3], Ceil(Window::<2>)).into();")]
        /// ```
        #[track_caller]
        pub fn [<$name _pool>]<K: Shape, W: KernelWindow>(&self, kernel: Sizes<K>, window: W) -> Tensor<S::Swept<S::Leading, W>, T>
        where
            S: FitsKernel<K>,
            T: Float,
        {
            const { check::require([check::sweep_rules(W::RULES, K::AXES, false), check::sweep(W::RULES, S::AXES, K::AXES, S::AXES)]) };
            Tensor::checked(self.raw.pool(stringify!([<$name _pool>]), Pool::$pool, &kernel, &raw::settings(&window.rules(), &kernel)))
        }

        #[doc = concat!("The ", $what, " of each of `L` windows that cover the last axis.")]
        #[track_caller]
        pub fn [<adaptive_ $name _pool1d>]<L: Dim>(&self) -> Tensor<With<S, -1, L>, T>
        where
            S: At<-1>,
            T: Float,
        {
            const { check::require([check::constant(stringify!([<adaptive_ $name _pool1d>]), L::AXIS)]) };
            self.[<adaptive_ $name _pool1d_sized>](Size::<L>::constant())
        }

        #[doc = concat!("The ", $what, " of each of a run-time number of windows that cover the last axis.")]
        #[track_caller]
        pub fn [<adaptive_ $name _pool1d_sized>]<L: Dim>(&self, len: Size<L>) -> Tensor<With<S, -1, L>, T>
        where
            S: At<-1>,
            T: Float,
        {
            Tensor::checked(self.raw.pool_to(stringify!([<adaptive_ $name _pool1d>]), Pool::$pool, &[len.get()]))
        }

        #[doc = concat!("The ", $what, " of each of `Y` by `X` windows that cover the last two axes.")]
        #[track_caller]
        pub fn [<adaptive_ $name _pool2d>]<Y: Dim, X: Dim>(&self) -> Tensor<S::Resized<Y, X>, T>
        where
            S: Pool2d,
            T: Float,
        {
            const { check::require([check::all_constant(stringify!([<adaptive_ $name _pool2d>]), <(((), Y), X)>::AXES)]) };
            self.[<adaptive_ $name _pool2d_sized>](Size::<Y>::constant(), Size::<X>::constant())
        }

        #[doc = concat!("The ", $what, " of each of a run-time number of windows that cover the last two axes.")]
        #[track_caller]
        pub fn [<adaptive_ $name _pool2d_sized>]<Y: Dim, X: Dim>(&self, height: Size<Y>, width: Size<X>) -> Tensor<S::Resized<Y, X>, T>
        where
            S: Pool2d,
            T: Float,
        {
            Tensor::checked(self.raw.pool_to(stringify!([<adaptive_ $name _pool2d>]), Pool::$pool, &[height.get(), width.get()]))
        }
    )*}};
}

impl<S: Shape, T: Element> Tensor<S, T> {
    convolutions! {
        /// Slides a weight `[out, in, kernel]` along `[.., in, length]`, padded with zeros.
        conv1d, Ungrouped1d, Convolve1d, AxisWindow, 1: 0 W;
        /// Slides a weight `[out, in, kernel height, kernel width]` over `[.., in, height, width]`, padded with zeros.
        ///
        /// ```
        /// # use shapewise::prelude::*;
        /// let images = Tensor::<shape![8, 3, 32, 32]>::zeros();
        /// let filters = Tensor::<shape![16, 3, 3, 3]>::zeros();
        /// let _: Tensor<shape![8, 16, 16, 16]> = images.conv2d(&filters, Window::<2, 1>).into();
        /// ```
        conv2d, Ungrouped2d, Convolve2d, Window2d, 2: 1 W::Down, 0 W::Across;
    }

    pools! {
        max = Max, "maximum", "Padding never wins.";
        avg = Average, "mean", "Padding counts, as zeros; what lies past it does not.";
    }
}

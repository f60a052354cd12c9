//! The shapes of convolution and pooling.

use std::marker::PhantomData;

use super::compare::after;
use super::describe::{Axis, Operator, Settings};
use super::evaluate::{Equal, Least, Minus, QuotUp};
use super::{Any, Const, ConvChannels, Dim, Dyn, KernelWindow, One, Prod, Quot, Shape, Sum, Undecided};
use crate::{dim, shape};

/// How a kernel moves along an axis: `Window::<2, 1>` has a stride of 2 and a padding of 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Window<const STRIDE: usize = 1, const PADDING: usize = 0, const DILATION: usize = 1>;

/// A [`Window`] with a padding of its own at each end of the axis.
#[derive(Clone, Copy, Debug, Default)]
pub struct Padded<const STRIDE: usize, const BEFORE: usize, const AFTER: usize, const DILATION: usize = 1>;

/// A window whose last place may reach past the padding: `Ceil(Window::<2>)`. PyTorch's `ceil_mode`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ceil<W>(pub W);

/// A [`Window`], a [`Padded`] one, or the [`Ceil`] of either.
pub trait AxisWindow: Copy + Default + std::fmt::Debug + 'static {
    #[doc(hidden)]
    const SETTINGS: Settings;
    /// `Settings::windows`, as a formula for the type checker.
    #[doc(hidden)]
    type Count<D, K>;
    /// The same in ceil mode.
    #[doc(hidden)]
    type CountUp<D, K>;
    /// `Settings::spread`.
    #[doc(hidden)]
    type Spread<D, K>;
    /// The stride if the padding makes up for the kernel, and otherwise 0.
    #[doc(hidden)]
    type CenteredStride<K>;
}

type Reach<K, const DILATION: usize> = Sum<Prod<Minus<K, One>, Const<DILATION>>, One>;
type Padding<const BEFORE: usize, const AFTER: usize> = Sum<Const<BEFORE>, Const<AFTER>>;

macro_rules! slides {
    ($([$($generic:ident),*] $window:ty: $before:ident, $after:ident;)*) => {$(
        impl<$(const $generic: usize),*> AxisWindow for $window {
            const SETTINGS: Settings =
                Settings { stride: STRIDE, before: $before, after: $after, dilation: DILATION, ceil: false };
            type Count<D, K> =
                Quot<Minus<Sum<Sum<D, Padding<$before, $after>>, Const<STRIDE>>, Reach<K, DILATION>>, Const<STRIDE>>;
            type CountUp<D, K> =
                Least<Self::Count<Sum<D, Minus<Const<STRIDE>, One>>, K>, QuotUp<Sum<D, Const<$before>>, Const<STRIDE>>>;
            type Spread<D, K> =
                Minus<Sum<Prod<Minus<D, One>, Const<STRIDE>>, Reach<K, DILATION>>, Padding<$before, $after>>;
            type CenteredStride<K> = Prod<Const<STRIDE>, Equal<Sum<Padding<$before, $after>, One>, Reach<K, DILATION>>>;
        }

        impl<$(const $generic: usize),*> Window2d for $window {
            type Down = Self;
            type Across = Self;
        }
    )*};
}
slides! {
    [STRIDE, PADDING, DILATION] Window<STRIDE, PADDING, DILATION>: PADDING, PADDING;
    [STRIDE, BEFORE, AFTER, DILATION] Padded<STRIDE, BEFORE, AFTER, DILATION>: BEFORE, AFTER;
}

impl<W: AxisWindow> AxisWindow for Ceil<W> {
    const SETTINGS: Settings = Settings { ceil: true, ..W::SETTINGS };
    type Count<D, K> = W::CountUp<D, K>;
    type CountUp<D, K> = W::CountUp<D, K>;
    type Spread<D, K> = W::Spread<D, K>;
    type CenteredStride<K> = Const<0>;
}

/// A [`Window`] for both axes of an image, or a pair with one for each.
pub trait Window2d: KernelWindow {
    /// Along the height.
    type Down: AxisWindow;
    /// Along the width.
    type Across: AxisWindow;
}

impl<W: AxisWindow> Window2d for Ceil<W> {
    type Down = Self;
    type Across = Self;
}

impl<A: AxisWindow, B: AxisWindow> Window2d for (A, B) {
    type Down = A;
    type Across = B;
}

/// The number of places that a kernel `K` takes along `D` with the [`Window`] `W`.
#[derive(Clone, Copy, Debug)]
pub struct Windows<D, K, W>(PhantomData<(D, K, W)>);
dim!(@impl [D: Dim, K: Dim, W: AxisWindow] Windows<D, K, W>: Formula =
    Axis::arithmetic(Operator::Windows(W::SETTINGS), D::AXIS, K::AXIS));

/// What a transposed convolution makes of `D`, with a kernel `K`, the [`Window`] `W` and an output padding of `EXTRA`.
#[derive(Clone, Copy, Debug)]
pub struct Transposed<D, K, W, const EXTRA: usize>(PhantomData<(D, K, W)>);
dim!(@impl [D: Dim, K: Dim, W: AxisWindow, const EXTRA: usize] Transposed<D, K, W, EXTRA>: Formula =
    Axis::arithmetic(Operator::Transposed(W::SETTINGS, EXTRA), D::AXIS, K::AXIS));

macro_rules! convolution {
    ($(#[$doc:meta])* $name:ident, $whole:ident, $slide:ident, $message:literal, $($size:ident $kernel:ident $along:ty),*) => {
        $(#[$doc])*
        #[diagnostic::on_unimplemented(message = $message)]
        pub trait $name<Weight> {
            /// The input's channels.
            type Given: Dim;
            /// The channels that each filter takes.
            type Taken: Dim;
            /// The shape of the result.
            type Out<W: $slide>: Shape;
        }
        #[diagnostic::do_not_recommend]
        impl<P: Shape, C: Dim, O: Dim, I: Dim, $($size: Dim, $kernel: Dim),*> $name<shape![O, I, $($kernel),*]> for shape![..P, C, $($size),*] {
            type Given = C;
            type Taken = I;
            type Out<W: $slide> = shape![..P, O, $(Windows<$size, $kernel, $along>),*];
        }

        #[doc = concat!("A [`", stringify!($name), "`] input that has the channels of the weight, as it must without groups.")]
        pub trait $whole<Weight>: Shape {
            /// The shape of the result.
            type Convolved<W: $slide>: Shape;
        }
        impl<S: Shape + $name<R, Taken: ConvChannels<S::Given>>, R> $whole<R> for S {
            type Convolved<W: $slide> = after!(S::Taken: ConvChannels<S::Given> => <S as $name<R>>::Out<W>);
        }

        convolution!(@any $name, $slide, [S] Any, S);
        convolution!(@any $name, $slide, [P, D] (P, D), Any);
        convolution!(@any $name, $slide, [P, D] (P, D), Undecided);
    };
    (@any $name:ident, $slide:ident, [$($generic:ident),*] $input:ty, $weight:ty) => {
        #[diagnostic::do_not_recommend]
        impl<$($generic),*> $name<$weight> for $input {
            type Given = Dyn;
            type Taken = Dyn;
            type Out<W: $slide> = Any;
        }
    };
}
convolution! {
    /// An input `[.., in, length]` for a weight `[out, in, kernel]`.
    Convolve1d, Ungrouped1d, AxisWindow, "conv1d takes `[.., in, length]` and a weight `[out, in, kernel]`, found `{Self}` and `{Weight}`", L K W
}
convolution! {
    /// An input `[.., in, height, width]` for a weight `[out, in, kernel height, kernel width]`.
    Convolve2d, Ungrouped2d, Window2d, "conv2d takes `[.., in, height, width]` and a weight `[out, in, kh, kw]`, found `{Self}` and `{Weight}`",
    Y KY W::Down, X KX W::Across
}

/// A shape `[.., height, width]`.
#[diagnostic::on_unimplemented(
    message = "pooling in 2 dimensions needs a shape `[.., height, width]`, found `{Self}`"
)]
pub trait Pool2d: Shape {
    /// After pooling with a kernel `K`.
    type Pooled<K: Dim, W: AxisWindow>: Shape;
    /// With another height and width.
    type Resized<Y: Dim, X: Dim>: Shape;
}
#[diagnostic::do_not_recommend]
impl<P: Shape, A: Dim, B: Dim> Pool2d for shape![..P, A, B] {
    type Pooled<K: Dim, W: AxisWindow> = shape![..P, Windows<A, K, W>, Windows<B, K, W>];
    type Resized<Y: Dim, X: Dim> = shape![..P, Y, X];
}
#[diagnostic::do_not_recommend]
impl Pool2d for Any {
    type Pooled<K: Dim, W: AxisWindow> = Self;
    type Resized<Y: Dim, X: Dim> = Self;
}

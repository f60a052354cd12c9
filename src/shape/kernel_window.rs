//! The shapes of convolution and pooling with a kernel of 1 to 3 axes, and the windows whose types say that they keep,
//! halve or double a size.

use std::borrow::Cow;
use std::fmt::Debug;

use super::class::IfOne;
use super::compare::after;
use super::describe::Settings;
use super::{Any, AxisWindow, ConvChannels, Dim, Half, Quot, Shape, Transposed, Twice, Windows};
use crate::shape;

/// Pads so that a size stays as it is, with any kernel. PyTorch's `padding="same"`.
#[derive(Clone, Copy, Debug, Default)]
pub struct SamePadding<const DILATION: usize = 1>;

/// A stride of 2, padded so that a size `D` becomes [`Half<D>`] with any kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Halving;

/// The transpose of [`Halving`]: a size `D` becomes [`Twice<D>`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Doubling;

/// Makes a convolution the transpose of the one with the window `W`, with `OUTPUT_PADDING` added to each size.
#[derive(Clone, Copy, Debug, Default)]
pub struct Transpose<W, const OUTPUT_PADDING: usize = 0>(pub W);

/// What a [`KernelWindow`] does along one axis.
#[derive(Clone, Copy, Debug)]
pub enum Rule {
    Window(Settings),
    Centered { stride: usize, dilation: usize },
    Transposed(Settings, usize),
    Doubling,
}

impl Rule {
    pub const fn settings(self, kernel: usize) -> Settings {
        match self {
            Self::Window(settings) | Self::Transposed(settings, _) => settings,
            Self::Centered { stride, dilation } => Settings::centered(stride, dilation, kernel),
            Self::Doubling => Settings::centered(2, 1, kernel),
        }
    }

    /// `None` unless it is transposed.
    pub const fn output_padding(self) -> Option<usize> {
        match self {
            Self::Window(_) | Self::Centered { .. } => None,
            Self::Transposed(_, extra) => Some(extra),
            Self::Doubling => Some(1),
        }
    }
}

/// How a kernel moves: a [`AxisWindow`], [`SamePadding`], [`Halving`], [`Doubling`], a [`Transpose`] or a
/// [`DynWindow`](crate::nn::DynWindow) for all of its axes, or a tuple with one for each.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a window",
    note = "use a `Window`, `Padded`, `Ceil`, `SamePadding`, `Halving`, `Doubling` or `Transpose`, or a tuple of them"
)]
pub trait KernelWindow: Copy + Default + Debug + 'static {
    /// What the build checks, from the last axis. One alone serves all.
    #[doc(hidden)]
    const RULES: &'static [Rule];
    /// What a kernel of `K` makes of a last axis of `D`.
    type Out<D: Dim, K: Dim>: Dim;
    /// For the axes before the last.
    type Earlier: KernelWindow;
    /// The first two axes of a convolution's weight, as in PyTorch, from `I` to `O` channels in `G` groups.
    type Filters<I: Dim, O: Dim, G: Dim>: Shape;

    /// What runs: `RULES`, with the values of any window that is chosen at run time.
    #[doc(hidden)]
    fn rules(&self) -> Cow<'static, [Rule]> {
        Cow::Borrowed(Self::RULES)
    }
}

macro_rules! sweeps {
    ($([$($generics:tt)*] $sweep:ty = $rule:expr, $out:ty, [$whole:ident, $grouped:ident];)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> KernelWindow for $sweep {
            const RULES: &'static [Rule] = &[$rule];
            type Out<D: Dim, K: Dim> = $out;
            type Earlier = Self;
            type Filters<I: Dim, O: Dim, G: Dim> = shape![$whole, IfOne<G, $grouped, Quot<$grouped, G>>];
        }
    )*};
}
sweeps! {
    [W: AxisWindow] W = Rule::Window(W::SETTINGS), Windows<D, K, W>, [O, I];
    [const DILATION: usize] SamePadding<DILATION> = Rule::Centered { stride: 1, dilation: DILATION }, D, [O, I];
    [] Halving = Rule::Centered { stride: 2, dilation: 1 }, Half<D>, [O, I];
    [] Doubling = Rule::Doubling, Twice<D>, [I, O];
    [W: AxisWindow, const EXTRA: usize] Transpose<W, EXTRA> =
        Rule::Transposed(W::SETTINGS, EXTRA), Transposed<D, K, W, EXTRA>, [I, O];
}

#[diagnostic::do_not_recommend]
impl<A: KernelWindow, B: KernelWindow> KernelWindow for (A, B) {
    const RULES: &'static [Rule] = &[B::RULES[0], A::RULES[0]];
    type Out<D: Dim, K: Dim> = B::Out<D, K>;
    type Earlier = A;
    type Filters<I: Dim, O: Dim, G: Dim> = B::Filters<I, O, G>;

    fn rules(&self) -> Cow<'static, [Rule]> {
        vec![self.1.rules()[0], self.0.rules()[0]].into()
    }
}

#[diagnostic::do_not_recommend]
impl<A: KernelWindow, B: KernelWindow, C: KernelWindow> KernelWindow for (A, B, C) {
    const RULES: &'static [Rule] = &[C::RULES[0], B::RULES[0], A::RULES[0]];
    type Out<D: Dim, K: Dim> = C::Out<D, K>;
    type Earlier = (A, B);
    type Filters<I: Dim, O: Dim, G: Dim> = C::Filters<I, O, G>;

    fn rules(&self) -> Cow<'static, [Rule]> {
        vec![self.2.rules()[0], self.1.rules()[0], self.0.rules()[0]].into()
    }
}

/// A shape with at least as many axes as the kernel `K`, which moves along its last ones.
#[diagnostic::on_unimplemented(message = "the shape `{Self}` has too few axes for a kernel of `{K}`")]
pub trait FitsKernel<K>: Shape {
    /// The axes before those.
    type Leading: Shape;
    /// `Leading`, and what the kernel makes of the others.
    type Swept<Leading: Shape, W: KernelWindow>: Shape;
}

#[diagnostic::do_not_recommend]
impl<P: Shape, D: Dim, K: Dim> FitsKernel<shape![K]> for (P, D) {
    type Leading = P;
    type Swept<Leading: Shape, W: KernelWindow> = (Leading, W::Out<D, K>);
}

#[diagnostic::do_not_recommend]
impl<P: FitsKernel<(Q, J)>, D: Dim, Q, J, K: Dim> FitsKernel<shape![..Q, J, K]> for (P, D) {
    type Leading = P::Leading;
    type Swept<Leading: Shape, W: KernelWindow> = (P::Swept<Leading, W::Earlier>, W::Out<D, K>);
}

#[diagnostic::do_not_recommend]
impl<K> FitsKernel<K> for Any {
    type Leading = Self;
    type Swept<Leading: Shape, W: KernelWindow> = Self;
}

/// The axes of a convolution's input before its positions, of which the last is `I` channels.
#[diagnostic::on_unimplemented(
    message = "the convolution's input needs an axis of `{I}` channels before its positions"
)]
pub trait ConvInput<I>: Shape {
    /// With `O` channels.
    type With<O: Dim>: Shape;
}

impl<P: Shape, C: Dim, I: ConvChannels<C>> ConvInput<I> for (P, C) {
    type With<O: Dim> = after!(I: ConvChannels<C> => (P, O));
}

#[diagnostic::do_not_recommend]
impl<I> ConvInput<I> for Any {
    type With<O: Dim> = Self;
}

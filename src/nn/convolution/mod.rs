//! The convolution layer: 1 to 3 axes, groups, transposition, and windows in the type or chosen at run time.

mod aliases;
mod groups;

pub use aliases::*;
pub use groups::{Grouping, Groups, NoGroups};

use super::{Init, Vector, init};
use crate::error::Result;
use crate::graph::Node;
use crate::shape::describe::Axes;
use crate::shape::{Concat, ConvInput, Dim, FitsKernel, KernelWindow, Rule, Shape, Size, Sizes, check};
use crate::tensor::raw::{self, Raw};
use crate::tensor::shape_error;
use crate::{Forward, Module, Param, Rng, Tensor, shape, sizes};

const LAYER: &str = "Convolution";

type Weight<I, O, K, W, G> = Concat<<G as Grouping<W>>::Filters<I, O>, K>;
type Convolved<S, I, O, K, W> =
    <S as FitsKernel<K>>::Swept<<<S as FitsKernel<K>>::Leading as ConvInput<I>>::With<O>, W>;

/// The layer that [`Convolution`], [`Conv2d`] and all other convolutions are aliases of. Write one of those.
///
/// It takes `I` channels to `O`, with a kernel of the shape `K`, the window `W` and the [`Grouping`] `G`.
// `Convolution` cannot be the struct: `Convolution::new_sized` would be ambiguous with that of `Convolution2d`.
#[derive(Module, Clone, Debug)]
pub struct ConvLayer<I: Dim, O: Dim, K: Shape, W, G: Grouping<W>> {
    /// In PyTorch's layout: `[O, I / G, kernel..]`, or if it is transposed `[I, O / G, kernel..]`.
    pub weight: Param<Weight<I, O, K, W, G>>,
    /// `None` for a layer without one.
    pub bias: Option<Param<Vector<O>>>,
    #[module(skip)]
    groups: usize,
    #[module(skip)]
    window: W,
}

impl<I: Dim, O: Dim, K: Shape, W: Default, G: Grouping<W>> ConvLayer<I, O, K, W, G> {
    /// With weights and biases uniform within `1 / sqrt(fan_in)` of 0, as in PyTorch. Channels that do not split into
    /// the groups fail the build.
    #[track_caller]
    pub fn new(rng: &mut Rng) -> Self {
        const {
            check::require([
                check::all_constant("new", <Concat<shape![I, O, G::Count], K>>::AXES),
                check::groups(I::SIZE, G::Count::SIZE),
                check::groups(O::SIZE, G::Count::SIZE),
            ])
        };
        Self::with_sizes(
            Sizes::constant(),
            Size::constant(),
            Size::<G::Count>::constant().get(),
            W::default(),
            rng,
        )
    }
}

impl<I: Dim, O: Dim, K: Shape, W, G: Grouping<W>> ConvLayer<I, O, K, W, G> {
    fn with_sizes(
        weight: Sizes<Weight<I, O, K, W, G>>,
        outputs: Size<O>,
        groups: usize,
        window: W,
        rng: &mut Rng,
    ) -> Self {
        let (weight, bias) = init::as_in_pytorch(weight, outputs, rng);
        Self { weight, bias: Some(bias), groups, window }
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

    /// The same layer with another stride, padding or dilation, if `W` is [`DynWindow`](super::DynWindow).
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let layer = Convolution::<Const<4>, Const<8>, shape![3, 3], DynWindow>::new(&mut Rng::new(0));
    /// let y = layer.window(DynWindow::new(2, 1, 1)).forward(&Tensor::<shape![4, 10, 10]>::zeros());
    /// assert_eq!(*y.sizes(), [8, 5, 5]);
    /// ```
    #[must_use]
    pub fn window(self, window: W) -> Self {
        Self { window, ..self }
    }
}

impl<I: Dim, O: Dim, K: Shape, W: KernelWindow, G: Dim> Convolution<I, O, K, W, G> {
    /// [`new`](Self::new) with run-time sizes. Without groups, `groups` is `Size::fixed()`.
    ///
    /// # Panics
    /// If the channels do not split into the groups.
    #[track_caller]
    pub fn new_sized(
        inputs: Size<I>,
        outputs: Size<O>,
        kernel: Sizes<K>,
        groups: Size<G>,
        rng: &mut Rng,
    ) -> Self {
        let sizes = weight_sizes(W::RULES, [inputs.get(), outputs.get()], &kernel, groups.get());
        Self::with_sizes(Sizes::trusted(&sizes), outputs, groups.get(), W::default(), rng)
    }
}

impl<I: Dim, O: Dim, K: Dim, W> Convolution1d<I, O, K, W> {
    /// [`new`](Self::new) with run-time sizes.
    pub fn new_sized(inputs: Size<I>, outputs: Size<O>, kernel: Size<K>, window: W, rng: &mut Rng) -> Self {
        Self::with_sizes(sizes![outputs, inputs, kernel], outputs, 1, window, rng)
    }
}

impl<I: Dim, O: Dim, Y: Dim, X: Dim, W> Convolution2d<I, O, Y, X, W> {
    /// [`new`](Self::new) with run-time sizes.
    pub fn new_sized(
        inputs: Size<I>,
        outputs: Size<O>,
        kernel_height: Size<Y>,
        kernel_width: Size<X>,
        window: W,
        rng: &mut Rng,
    ) -> Self {
        Self::with_sizes(sizes![outputs, inputs, kernel_height, kernel_width], outputs, 1, window, rng)
    }
}

#[track_caller]
fn weight_sizes(rules: &[Rule], channels: [usize; 2], kernel: &[usize], groups: usize) -> Vec<usize> {
    let splits = |&channels: &usize| raw::require(LAYER, check::groups(Some(channels), Some(groups)));
    shape_error::report(channels.iter().try_for_each(splits));
    let [inputs, outputs] = channels;
    let [whole, grouped] =
        if rules[0].output_padding().is_some() { [inputs, outputs] } else { [outputs, inputs] };
    [&[whole, grouped / groups.max(1)], kernel].concat()
}

/// The first objection to a layer's input.
const fn fits(
    rules: &[Rule],
    channels: Option<usize>,
    input: &Axes,
    kernel: &Axes,
    output: &Axes,
) -> check::Verdict {
    check::first([
        check::sweep_rules(rules, kernel, true),
        check::channels(channels, input.before(kernel.listed().0).size),
        check::sweep(rules, input, kernel, output),
    ])
}

impl<S, I: Dim, O: Dim, K: Shape, W: KernelWindow, G: Grouping<W>> Forward<Tensor<S>>
    for ConvLayer<I, O, K, W, G>
where
    S: FitsKernel<K, Leading: ConvInput<I>>,
{
    type Output = Tensor<Convolved<S, I, O, K, W>>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Self::Output {
        const { check::require([fits(W::RULES, I::SIZE, S::AXES, K::AXES, <Convolved<S, I, O, K, W>>::AXES)]) };
        let weight = self.weight.tensor().raw;
        let bias = self.bias.as_ref().map(|bias| bias.tensor().raw);
        Tensor::checked(convolve(&x.raw, &weight, bias, &self.window.rules(), self.groups))
    }
}

#[track_caller]
fn convolve(x: &Raw, weight: &Raw, bias: Option<Raw>, rules: &[Rule], groups: usize) -> Result<Node> {
    let kernel = &weight.node.shape()[2..];
    let settings = raw::settings(rules, kernel);
    let extra: Vec<usize> =
        (0..kernel.len()).rev().filter_map(|later| rules[later % rules.len()].output_padding()).collect();
    let y = if extra.is_empty() {
        x.convolve(LAYER, weight, &settings, groups)?
    } else {
        x.convolve_transposed(LAYER, weight, &settings, &extra, groups)?
    };
    let Some(bias) = bias else { return Ok(y) };
    let channels = y.shape()[y.rank() - kernel.len() - 1];
    bias.require(
        LAYER,
        check::equal(Some(channels), Some(bias.node.len()), "there are # channels, but # biases"),
    )?;
    Ok(y.add(bias.node.regroup(1..1, &vec![1; kernel.len()])))
}

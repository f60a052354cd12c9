//! The convolution layer with every option: 1 to 3 axes, groups, transposition, and windows for generic sizes.

use std::marker::PhantomData;

use crate::error::Result;
use crate::graph::Node;
use crate::nn::{Init, Vector, init};
use crate::shape::describe::Axes;
use crate::shape::{
    Concat, Const, ConvInput, Dim, Doubling, Halving, One, Rule, SamePadding, Shape, Size, Sizes,
};
use crate::shape::{Sweep, Sweeps, Transpose, Window, check};
use crate::tensor::misfit;
use crate::tensor::raw::{self, Raw};
use crate::{Forward, Module, Param, Rng, Tensor, shape};

const LAYER: &str = "Convolution";

type Weight<I, O, K, W, G> = Concat<<W as Sweep>::Filters<I, O, G>, K>;
type Convolved<S, I, O, K, W> =
    <S as Sweeps<K>>::Swept<<<S as Sweeps<K>>::Leading as ConvInput<I>>::With<O>, W>;

/// A convolution with a bias from `I` to `O` channels in `G` groups: `[.., I, positions..] -> [.., O, positions..]`.
///
/// The kernel has the shape `K`, of 1 to 3 axes, and moves as the [`Sweep`] `W` says. The usual ones have aliases.
///
/// ```
/// # use shapewise::{nn::Convolution, prelude::*, shape::SamePadding};
/// let dilated = Convolution::<Const<4>, Const<8>, shape![3, 5], SamePadding<2>>::new(&mut Rng::new(0));
/// let _: Tensor<shape![8, 9, 9]> = dilated.forward(&Tensor::<shape![4, 9, 9]>::zeros());
/// ```
#[derive(Module, Clone, Debug)]
pub struct Convolution<I: Dim, O: Dim, K: Shape, W: Sweep = Window, G: Dim = One> {
    /// In PyTorch's layout: `[O, I / G, kernel..]`, or if it is transposed `[I, O / G, kernel..]`.
    pub weight: Param<Weight<I, O, K, W, G>>,
    /// `None` for a layer without one.
    pub bias: Option<Param<Vector<O>>>,
    groups: Size<G>,
    window: PhantomData<W>,
}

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

impl<I: Dim, O: Dim, K: Shape, W: Sweep, G: Dim> Convolution<I, O, K, W, G> {
    /// With weights and biases uniform within `1 / sqrt(fan_in)` of 0, as in PyTorch. Channels that do not split into
    /// the groups fail the build.
    #[track_caller]
    pub fn new(rng: &mut Rng) -> Self {
        const {
            check::require([
                check::all_constant("new", <Concat<shape![I, O, G], K>>::AXES),
                check::groups(I::SIZE, G::SIZE),
                check::groups(O::SIZE, G::SIZE),
            ])
        };
        Self::new_sized(Size::constant(), Size::constant(), Sizes::constant(), Size::constant(), rng)
    }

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
        let (weight, bias) = init::as_in_pytorch(Sizes::trusted(&sizes), outputs, rng);
        Self { weight, bias: Some(bias), groups, window: PhantomData }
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
}

#[track_caller]
fn weight_sizes(rules: &[Rule], channels: [usize; 2], kernel: &[usize], groups: usize) -> Vec<usize> {
    let splits = |&channels: &usize| raw::require(LAYER, check::groups(Some(channels), Some(groups)));
    misfit::report(channels.iter().try_for_each(splits));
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

impl<S, I: Dim, O: Dim, K: Shape, W: Sweep, G: Dim> Forward<Tensor<S>> for Convolution<I, O, K, W, G>
where
    S: Sweeps<K, Leading: ConvInput<I>>,
{
    type Output = Tensor<Convolved<S, I, O, K, W>>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Self::Output {
        const { check::require([fits(W::RULES, I::SIZE, S::AXES, K::AXES, <Convolved<S, I, O, K, W>>::AXES)]) };
        let weight = self.weight.tensor().raw;
        let bias = self.bias.as_ref().map(|bias| bias.tensor().raw);
        Tensor::checked(convolve(&x.raw, &weight, bias, W::RULES, self.groups.get()))
    }
}

#[track_caller]
fn convolve(x: &Raw, weight: &Raw, bias: Option<Raw>, rules: &[Rule], groups: usize) -> Result<Node> {
    let kernel = &weight.node.shape()[2..];
    let settings = raw::settings(rules, kernel);
    let extra: Vec<usize> =
        (0..kernel.len()).rev().filter_map(|later| rules[later % rules.len()].output_padding()).collect();
    let y = match extra.is_empty() {
        true => x.convolve(LAYER, weight, &settings, groups)?,
        false => x.convolve_transposed(LAYER, weight, &settings, &extra, groups)?,
    };
    let Some(bias) = bias else { return Ok(y) };
    let channels = y.shape()[y.rank() - kernel.len() - 1];
    bias.require(
        LAYER,
        check::equal(Some(channels), Some(bias.node.len()), "there are # channels, but # biases"),
    )?;
    Ok(y.add(bias.node.regroup(1..1, &vec![1; kernel.len()])))
}

//! A U-Net for grey images whose sides divide by 4. It is generic over their size, and its parts over their channels.

use shapewise::Resampling;
use shapewise::nn::{DownConv2d, GroupNorm, SameConv2d};
use shapewise::prelude::*;
use shapewise::shape::Half;

dim!(pub Batch);

/// The width of a noise level's embedding.
pub const TIME: usize = 128;

pub type Maps<C, H, W> = Tensor<shape![Batch, C, H, W]>;
pub type Time = Tensor<shape![Batch, { TIME }]>;

/// A norm, an activation and a convolution.
#[derive(Module, Clone)]
struct Layer<I: Dim, O: Dim> {
    norm: GroupNorm<Const<8>, I>,
    conv: SameConv2d<I, O>,
}

impl<I: Dim, O: Dim> Layer<I, O> {
    fn new(rng: &mut Rng) -> Self {
        Self { norm: GroupNorm::new(), conv: SameConv2d::new(rng) }
    }

    fn forward<H: Dim, W: Dim>(&self, x: &Maps<I, H, W>) -> Maps<O, H, W> {
        self.conv.forward(&self.norm.forward(x).silu())
    }
}

/// What a residual connection goes around.
#[derive(Module, Clone)]
struct Branch<I: Dim, O: Dim> {
    first: Layer<I, O>,
    time: Dense<Const<TIME>, O>,
    second: Layer<O, O>,
}

impl<I: Dim, O: Dim> Branch<I, O> {
    fn new(rng: &mut Rng) -> Self {
        Self { first: Layer::new(rng), time: Dense::new(rng), second: Layer::new(rng) }
    }

    fn forward<H: Dim, W: Dim>(&self, x: &Maps<I, H, W>, time: &Time) -> Maps<O, H, W> {
        let time = self.time.forward(time).unsqueeze::<-1>().unsqueeze::<-1>();
        self.second.forward(&(self.first.forward(x) + time))
    }
}

/// One resolution with `C` channels: the way down from it to `Below` channels, and the way back up.
#[derive(Module, Clone)]
struct Level<C: Dim, Below: Dim> {
    before: Branch<C, C>,
    down: DownConv2d<C, Below>,
    up: SameConv2d<Below, C>,
    after: Branch<Sum<C, C>, C>,
    shortcut: SameConv2d<Sum<C, C>, C, 1>,
}

impl<C: Dim, Below: Dim> Level<C, Below> {
    fn new(rng: &mut Rng) -> Self {
        Self {
            before: Branch::new(rng),
            down: DownConv2d::new(rng),
            up: SameConv2d::new(rng),
            after: Branch::new(rng),
            shortcut: SameConv2d::new(rng),
        }
    }

    /// The skip connection, and what goes further down.
    fn descend<H: Dim, W: Dim>(
        &self,
        x: &Maps<C, H, W>,
        time: &Time,
    ) -> (Maps<C, H, W>, Maps<Below, Half<H>, Half<W>>) {
        let skip = self.before.forward(x, time) + x;
        let below = self.down.forward(&skip);
        (skip, below)
    }

    fn ascend<H: Dim, W: Dim>(
        &self,
        below: &Maps<Below, Half<H>, Half<W>>,
        skip: &Maps<C, H, W>,
        time: &Time,
    ) -> Maps<C, H, W> {
        let x = self.up.forward(&below.upsample2d(Resampling::Nearest)).cat::<1, _>(skip);
        self.after.forward(&x, time) + self.shortcut.forward(&x)
    }
}

#[derive(Module, Clone)]
pub struct Unet {
    time: (Linear<TIME, TIME>, Silu, Linear<TIME, TIME>, Silu),
    stem: SameConv2d<One, Const<32>>,
    outer: Level<Const<32>, Const<64>>,
    inner: Level<Const<64>, Const<128>>,
    middle: [Branch<Const<128>, Const<128>>; 2],
    head: Layer<Const<32>, One>,
}

impl Unet {
    pub fn new(rng: &mut Rng) -> Self {
        Self {
            time: (Linear::new(rng), Silu, Linear::new(rng), Silu),
            stem: SameConv2d::new(rng),
            outer: Level::new(rng),
            inner: Level::new(rng),
            middle: [Branch::new(rng), Branch::new(rng)],
            head: Layer::new(rng),
        }
    }

    /// `time` has an embedding of each image's noise level.
    pub fn forward<H: Dim, W: Dim>(&self, images: &Maps<One, H, W>, time: &Time) -> Maps<One, H, W> {
        let time = self.time.forward(time);
        let (outer_skip, x) = self.outer.descend(&self.stem.forward(images), &time);
        let (inner_skip, x) = self.inner.descend(&x, &time);
        let x = self.middle.iter().fold(x, |x, branch| branch.forward(&x, &time) + x);
        let x = self.inner.ascend(&x, &inner_skip, &time);
        self.head.forward(&self.outer.ascend(&x, &outer_skip, &time))
    }
}

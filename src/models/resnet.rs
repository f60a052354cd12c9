//! ResNet.

use super::fields::Fields;
use super::loading::load;
use super::settings::architectures::timm;
use super::{Batch, Classes, Height, ModelFiles, Width, limits};
use crate::TensorOf;
use crate::Visitor;
use crate::network::Config;
use crate::nn::{Convolution, DownConv2d, SameConv2d};
use crate::prelude::*;
use crate::shape::{Half, Sweep};

/// Images with `C` channels. A classifier takes red, green and blue, normalized as its config says.
pub type Images<const C: usize = 3> = Tensor<shape![Batch, { C }, Height, Width]>;

type Maps<C, H, W> = Tensor<shape![Batch, C, H, W]>;

/// As before a norm.
fn convolution<I: Dim, O: Dim, K: Shape, W: Sweep>(rng: &mut Rng) -> Convolution<I, O, K, W> {
    Convolution::new(rng).without_bias().init(Init::HeNormal, rng)
}

/// It keeps the channels and the size.
#[derive(Module, Clone, Debug)]
struct Block<C: Dim> {
    conv1: SameConv2d<C, C>,
    bn1: BatchNorm<C>,
    conv2: SameConv2d<C, C>,
    bn2: BatchNorm<C>,
}

impl<C: Dim> Block<C> {
    fn new(rng: &mut Rng) -> Self {
        Self {
            conv1: convolution(rng),
            bn1: BatchNorm::new(),
            conv2: convolution(rng),
            bn2: BatchNorm::new(),
        }
    }

    fn forward<H: Dim, W: Dim>(&self, x: &Maps<C, H, W>) -> Maps<C, H, W> {
        let y = self.bn1.forward(&self.conv1.forward(x)).relu();
        (self.bn2.forward(&self.conv2.forward(&y)) + x).relu()
    }
}

/// It changes the channels, and halves the size.
#[derive(Module, Clone, Debug)]
struct DownBlock<I: Dim, O: Dim> {
    conv1: DownConv2d<I, O>,
    bn1: BatchNorm<O>,
    conv2: SameConv2d<O, O>,
    bn2: BatchNorm<O>,
    downsample: (DownConv2d<I, O, 1>, BatchNorm<O>),
}

impl<I: Dim, O: Dim> DownBlock<I, O> {
    fn new(rng: &mut Rng) -> Self {
        Self {
            conv1: convolution(rng),
            bn1: BatchNorm::new(),
            conv2: convolution(rng),
            bn2: BatchNorm::new(),
            downsample: (convolution(rng), BatchNorm::new()),
        }
    }

    fn forward<H: Dim, W: Dim>(&self, x: &Maps<I, H, W>) -> Maps<O, Half<H>, Half<W>> {
        let shortcut = self.downsample.forward(x);
        let y = self.bn1.forward(&self.conv1.forward(x)).relu();
        (self.bn2.forward(&self.conv2.forward(&y)) + shortcut).relu()
    }
}

#[derive(Clone, Debug)]
struct Stage<const I: usize, const O: usize>(DownBlock<Const<I>, Const<O>>, Vec<Block<Const<O>>>);

impl<const I: usize, const O: usize> Stage<I, O> {
    fn new(blocks: usize, rng: &mut Rng) -> Self {
        Self(DownBlock::new(rng), (1..blocks).map(|_| Block::new(rng)).collect())
    }

    fn forward<H: Dim, W: Dim>(&self, x: &Maps<Const<I>, H, W>) -> Maps<Const<O>, Half<H>, Half<W>> {
        self.1.iter().fold(self.0.forward(x), |x, block| block.forward(&x))
    }
}

#[diagnostic::do_not_recommend]
impl<const I: usize, const O: usize> Module for Stage<I, O> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child(0, &self.0);
        (1..).zip(&self.1).for_each(|(position, block)| visitor.child(position, block));
    }
}

/// ResNet-18 and ResNet-34, with the names that timm and torchvision give their parameters.
#[derive(Module, Clone, Debug)]
pub struct ResNet {
    conv1: DownConv2d<Const<3>, Const<64>, 7>,
    bn1: BatchNorm<Const<64>>,
    layer1: Vec<Block<Const<64>>>,
    layer2: Stage<64, 128>,
    layer3: Stage<128, 256>,
    layer4: Stage<256, 512>,
    /// The classifier. To fine-tune for other classes, put a new one here.
    pub fc: Dense<Const<512>, Classes>,
}

impl ResNet {
    /// The model of a timm `config.json`, with random weights.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        // A config of transformers has no `architecture`, and is refused by its own word for that.
        config.only("model_type", &["timm_wrapper".into()])?;
        let blocks = if config.kind("architecture", &["resnet18", "resnet34"])? == "resnet18" {
            [2; 4]
        } else {
            [3, 4, 6, 3]
        };
        let config = &timm(config)?;
        Ok(Self {
            conv1: convolution(rng),
            bn1: BatchNorm::new(),
            layer1: (0..blocks[0]).map(|_| Block::new(rng)).collect(),
            layer2: Stage::new(blocks[1], rng),
            layer3: Stage::new(blocks[2], rng),
            layer4: Stage::new(blocks[3], rng),
            fc: Dense::new_sized(Size::fixed(), config.size("num_classes", limits::OUTPUTS)?, rng),
        })
    }

    /// The model in `files`, in evaluation mode.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if the weights cannot be read or do not fit.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        load(files, Precision::F32, Self::new, Ok)
    }

    /// What the classifier is given.
    pub fn features(
        &self,
        images: &impl TensorOf<shape![Batch, 3, Height, Width]>,
    ) -> Tensor<shape![Batch, 512]> {
        let x = self.bn1.forward(&self.conv1.forward(images.tensor())).relu().max_pool2d::<3, 2, 1>();
        let x = self.layer2.forward(&self.layer1.iter().fold(x, |x, block| block.forward(&x)));
        GlobalAvgPool2d.forward(&self.layer4.forward(&self.layer3.forward(&x)))
    }
}

impl<X: TensorOf<shape![Batch, 3, Height, Width]>> Forward<X> for ResNet {
    type Output = Tensor<shape![Batch, Classes]>;

    fn forward(&self, images: &X) -> Self::Output {
        self.fc.forward(&self.features(images))
    }
}

//! ResNet.

use super::fields::Fields;
use super::language::load;
use super::{Batch, Classes, Height, ModelFiles, Width, limits};
use crate::Visitor;
use crate::network::Config;
use crate::prelude::*;

/// Images with `C` channels. A classifier takes red, green and blue, normalized as its config says.
pub type Images<const C: usize = 3> = Tensor<shape![Batch, { C }, Height, Width]>;

#[derive(Module, Clone, Debug)]
struct Block<const I: usize, const O: usize, const STRIDE: usize> {
    conv1: Conv2d<I, O, 3, STRIDE, 1>,
    bn1: BatchNorm<Const<O>>,
    conv2: Conv2d<O, O, 3, 1, 1>,
    bn2: BatchNorm<Const<O>>,
    downsample: Option<(Conv2d<I, O, 1, STRIDE>, BatchNorm<Const<O>>)>,
}

impl<const I: usize, const O: usize, const STRIDE: usize> Block<I, O, STRIDE> {
    fn new(rng: &mut Rng) -> Self {
        Self {
            conv1: Conv2d::new(rng).without_bias().init(Init::HeNormal, rng),
            bn1: BatchNorm::new(),
            conv2: Conv2d::new(rng).without_bias().init(Init::HeNormal, rng),
            bn2: BatchNorm::new(),
            downsample: (I != O)
                .then(|| (Conv2d::new(rng).without_bias().init(Init::HeNormal, rng), BatchNorm::new())),
        }
    }

    fn forward(&self, x: &Images<I>) -> Images<O> {
        // Only a block that keeps its channels has no `downsample`, which the types cannot tell.
        let shortcut: Images<O> = self
            .downsample
            .as_ref()
            .map_or_else(|| x.clone().into_dyn().fit(), |layers| layers.forward(x).fit());
        let y: Images<O> = self.bn1.forward(&self.conv1.forward(x)).relu().fit();
        (self.bn2.forward(&self.conv2.forward(&y)).fit::<shape![Batch, { O }, Height, Width]>() + shortcut)
            .relu()
    }
}

/// A block that changes the channels, and those that follow it.
#[derive(Clone, Debug)]
struct Stage<const I: usize, const O: usize, const STRIDE: usize>(Block<I, O, STRIDE>, Vec<Block<O, O, 1>>);

impl<const I: usize, const O: usize, const STRIDE: usize> Stage<I, O, STRIDE> {
    fn new(blocks: usize, rng: &mut Rng) -> Self {
        Self(Block::new(rng), (1..blocks).map(|_| Block::new(rng)).collect())
    }

    fn forward(&self, x: &Images<I>) -> Images<O> {
        self.1.iter().fold(self.0.forward(x), |x, block| block.forward(&x))
    }
}

#[diagnostic::do_not_recommend]
impl<const I: usize, const O: usize, const STRIDE: usize> Module for Stage<I, O, STRIDE> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child(0, &self.0);
        (1..).zip(&self.1).for_each(|(position, block)| visitor.child(position, block));
    }
}

/// ResNet-18 and ResNet-34, with the names that timm and torchvision give their parameters.
#[derive(Module, Clone, Debug)]
pub struct ResNet {
    conv1: Conv2d<3, 64, 7, 2, 3>,
    bn1: BatchNorm<Const<64>>,
    layer1: Stage<64, 64, 1>,
    layer2: Stage<64, 128, 2>,
    layer3: Stage<128, 256, 2>,
    layer4: Stage<256, 512, 2>,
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
        config.only("global_pool", &["avg".into()])?;
        config.only("model_args", &[serde_json::json!({})])?;
        Ok(Self {
            conv1: Conv2d::new(rng).without_bias().init(Init::HeNormal, rng),
            bn1: BatchNorm::new(),
            layer1: Stage::new(blocks[0], rng),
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
        load(files, Self::new, |_| Ok(()), Ok)
    }

    /// What the classifier is given.
    pub fn features(&self, images: &Images) -> Tensor<shape![Batch, 512]> {
        let x = self.bn1.forward(&self.conv1.forward(images)).relu().max_pool2d::<3, 2, 1>().fit();
        let x = self.layer2.forward(&self.layer1.forward(&x));
        GlobalAvgPool2d.forward(&self.layer4.forward(&self.layer3.forward(&x)))
    }
}

impl Forward<Images> for ResNet {
    type Output = Tensor<shape![Batch, Classes]>;

    fn forward(&self, images: &Images) -> Self::Output {
        self.fc.forward(&self.features(images))
    }
}

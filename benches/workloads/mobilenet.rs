//! MobileNetV2, as in timm's `mobilenetv2_100`.

use shapewise::prelude::*;
use shapewise::shape::Dyn;

/// For each stage: the factor by which its blocks widen, its channels, its blocks, and the first one's stride.
const STAGES: [[usize; 4]; 7] = [
    [1, 16, 1, 1],
    [6, 24, 2, 2],
    [6, 32, 3, 2],
    [6, 64, 4, 2],
    [6, 96, 3, 1],
    [6, 160, 3, 2],
    [6, 320, 1, 1],
];

/// A convolution and its norm.
#[derive(Module)]
struct Layer {
    weight: Param<Any>,
    norm: BatchNorm<Dyn>,
    #[module(skip)]
    window: DynWindow,
    #[module(skip)]
    groups: usize,
}

impl Layer {
    fn new([inputs, outputs]: [usize; 2], [kernel, stride, groups]: [usize; 3], rng: &mut Rng) -> Self {
        Self {
            weight: Param::new(
                Init::HeNormal.tensor(Sizes::any([outputs, inputs / groups, kernel, kernel]), rng),
            ),
            norm: BatchNorm::new_sized(Dyn::size(outputs)),
            window: DynWindow::new(stride, kernel / 2, 1),
            groups,
        }
    }

    fn linear(&self, x: &DynTensor) -> DynTensor {
        let y = x.try_conv(&self.weight.tensor(), &[self.window; 2], self.groups).expect("the channels fit");
        self.norm.forward(&y)
    }

    fn relu6(&self, x: &DynTensor) -> DynTensor {
        self.linear(x).clamp(0.0, 6.0)
    }
}

#[derive(Module)]
struct Block {
    widen: Option<Layer>,
    depthwise: Layer,
    narrow: Layer,
}

impl Block {
    fn new([inputs, outputs]: [usize; 2], factor: usize, stride: usize, rng: &mut Rng) -> Self {
        let hidden = inputs * factor;
        Self {
            widen: (factor > 1).then(|| Layer::new([inputs, hidden], [1, 1, 1], rng)),
            depthwise: Layer::new([hidden; 2], [3, stride, hidden], rng),
            narrow: Layer::new([hidden, outputs], [1, 1, 1], rng),
        }
    }

    fn forward(&self, x: &DynTensor) -> DynTensor {
        let wide = self.widen.as_ref().map_or_else(|| x.clone(), |layer| layer.relu6(x));
        let y = self.narrow.linear(&self.depthwise.relu6(&wide));
        if y.sizes() == x.sizes() { y + x } else { y }
    }
}

#[derive(Module)]
pub struct MobileNet {
    stem: Layer,
    blocks: Vec<Block>,
    head: Layer,
    classifier: Linear<1280, 1000>,
}

impl MobileNet {
    pub fn new(rng: &mut Rng) -> Self {
        let mut blocks = Vec::new();
        let mut inputs = 32;
        for [factor, outputs, count, stride] in STAGES {
            for at in 0..count {
                blocks.push(Block::new([inputs, outputs], factor, if at == 0 { stride } else { 1 }, rng));
                inputs = outputs;
            }
        }
        Self {
            stem: Layer::new([3, 32], [3, 2, 1], rng),
            blocks,
            head: Layer::new([inputs, 1280], [1, 1, 1], rng),
            classifier: Linear::new(rng),
        }
    }

    pub fn forward(&self, images: &DynTensor) -> DynTensor {
        let x = self.blocks.iter().fold(self.stem.relu6(images), |x, block| block.forward(&x));
        self.classifier.forward(&GlobalAvgPool2d.forward(&self.head.relu6(&x)))
    }
}

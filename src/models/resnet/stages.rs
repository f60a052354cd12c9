//! The body of every ResNet, whose depths and channels come from a config.

use super::Images;
use super::outline::Outline;
use crate::Visitor;
use crate::io::Config;
use crate::models::dims::{Batch, Height, HiddenSize, Width};
use crate::prelude::*;

// A unit's inputs and outputs differ in number, so they need a dim each.
dim!(Inputs, Kernel);

type Maps<C = HiddenSize> = Tensor<shape![Batch, C, Height, Width]>;

/// Under the usual names for its height and width, whatever has become of them.
fn maps<H: Dim, W: Dim>(x: &Tensor<shape![Batch, HiddenSize, H, W]>) -> Maps {
    x.rename::<2, Height>().rename::<3, Width>()
}

/// The sizes of a [`Unit`].
struct UnitSizes {
    inputs: usize,
    outputs: usize,
    kernel: usize,
    stride: usize,
}

/// A convolution and its norm.
#[derive(Clone, Debug)]
struct Unit {
    conv_path: String,
    norm_path: String,
    conv: Convolution2d<Inputs, HiddenSize, Kernel, Kernel, DynWindow>,
    norm: BatchNorm<HiddenSize>,
}

impl Unit {
    fn new([conv_path, norm_path]: [String; 2], sizes: UnitSizes, rng: &mut Rng) -> Self {
        let (inputs, outputs) = (Inputs::size(sizes.inputs), HiddenSize::size(sizes.outputs));
        let kernel = Kernel::size(sizes.kernel);
        let window = DynWindow::new(sizes.stride, sizes.kernel / 2, 1);
        let conv = Convolution2d::new_sized(inputs, outputs, kernel, kernel, window, rng);
        let conv = conv.without_bias().init(Init::HeNormal, rng);
        Self { conv_path, norm_path, conv, norm: BatchNorm::new_sized(outputs) }
    }

    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child(&self.conv_path, &self.conv);
        visitor.child(&self.norm_path, &self.norm);
    }

    fn forward<C: Dim>(&self, x: &Maps<C>) -> Maps {
        self.norm.forward(&maps(&self.conv.forward(&x.rename::<1, Inputs>())))
    }
}

#[derive(Clone, Debug)]
struct Block {
    units: Vec<Unit>,
    shortcut: Option<Unit>,
}

impl Block {
    /// The block at `index` within `stage`, for `inputs` channels.
    fn new(outline: &Outline, stage: usize, index: usize, inputs: usize, rng: &mut Rng) -> Self {
        let outputs = outline.widths[stage];
        let stride = if stage > 0 && index == 0 { 2 } else { 1 };
        let narrow = outputs / 4;
        let all_sizes = if outline.has_bottlenecks {
            vec![
                UnitSizes { inputs, outputs: narrow, kernel: 1, stride: 1 },
                UnitSizes { inputs: narrow, outputs: narrow, kernel: 3, stride },
                UnitSizes { inputs: narrow, outputs, kernel: 1, stride: 1 },
            ]
        } else {
            vec![
                UnitSizes { inputs, outputs, kernel: 3, stride },
                UnitSizes { inputs: outputs, outputs, kernel: 3, stride: 1 },
            ]
        };
        let mut units = Vec::new();
        for (unit, sizes) in all_sizes.into_iter().enumerate() {
            units.push(Unit::new(outline.unit_paths(stage, index, unit), sizes, rng));
        }
        let mut shortcut = None;
        if stride > 1 || inputs != outputs {
            let sizes = UnitSizes { inputs, outputs, kernel: 1, stride };
            shortcut = Some(Unit::new(outline.shortcut_paths(stage, index), sizes, rng));
        }
        Self { units, shortcut }
    }

    fn forward(&self, x: &Maps) -> Maps {
        let shortcut = match &self.shortcut {
            Some(unit) => unit.forward(x),
            None => x.clone(),
        };
        let mut y = self.units[0].forward(x);
        for unit in &self.units[1..] {
            y = unit.forward(&y.relu());
        }
        (y + shortcut).relu()
    }
}

#[derive(Clone, Debug)]
pub(in crate::models) struct Stages {
    stem: Unit,
    blocks: Vec<Block>,
}

#[diagnostic::do_not_recommend]
impl Module for Stages {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.stem.visit(visitor);
        for block in &self.blocks {
            for unit in block.units.iter().chain(&block.shortcut) {
                unit.visit(visitor);
            }
        }
    }
}

impl Stages {
    /// With the channels of the last stage.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<(Self, Size<HiddenSize>)> {
        let outline = Outline::of(config)?;
        let sizes = UnitSizes { inputs: 3, outputs: outline.stem, kernel: 7, stride: 2 };
        let stem = Unit::new(outline.stem_paths(), sizes, rng);
        let mut channels = outline.stem;
        let mut blocks = Vec::new();
        for (stage, &depth) in outline.depths.iter().enumerate() {
            for index in 0..depth {
                blocks.push(Block::new(&outline, stage, index, channels, rng));
                channels = outline.widths[stage];
            }
        }
        Ok((Self { stem, blocks }, HiddenSize::size(channels)))
    }

    pub fn forward(&self, images: &Images) -> Tensor<shape![Batch, HiddenSize]> {
        let mut x = maps(&self.stem.forward(images).relu().max_pool2d::<3, 2, 1>());
        for block in &self.blocks {
            x = block.forward(&x);
        }
        GlobalAvgPool2d.forward(&x)
    }
}

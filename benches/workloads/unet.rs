//! The U-Net of a small diffusion model, for grey images whose sides divide by 4.

use shapewise::prelude::*;
use shapewise::shape::Dyn;

/// The channels at each resolution.
const WIDTHS: [usize; 3] = [32, 64, 128];
const GROUPS: usize = 8;
/// The width of a time step's embedding.
pub const TIME: usize = 128;

type Conv = Convolution2d<Dyn, Dyn, Dyn, Dyn, DynWindow>;

fn conv(inputs: usize, outputs: usize, kernel: usize, stride: usize, rng: &mut Rng) -> Conv {
    let window = DynWindow::new(stride, kernel / 2, 1);
    Conv::new_sized(Dyn::size(inputs), Dyn::size(outputs), Dyn::size(kernel), Dyn::size(kernel), window, rng)
}

/// Written as a user would, so that it shows what the compiler makes of any norm.
#[derive(Module)]
struct GroupNorm {
    weight: Param<Any>,
    bias: Param<Any>,
}

impl GroupNorm {
    fn new(channels: usize) -> Self {
        let sizes = || Sizes::any([channels, 1, 1]);
        Self {
            weight: Param::new(Tensor::ones_sized(sizes())),
            bias: Param::new(Tensor::zeros_sized(sizes())),
        }
    }

    fn forward(&self, x: &DynTensor) -> DynTensor {
        let batch = x.sizes()[0];
        let groups = x.reshape_sized(Sizes::any([batch, GROUPS, x.len() / batch / GROUPS]));
        let standardized = (&groups - groups.mean_keep::<-1>()) * (groups.var_keep::<-1>(0) + 1e-5).rsqrt();
        standardized.reshape_sized(x.sizes()) * self.weight.tensor() + self.bias.tensor()
    }
}

#[derive(Module)]
struct Block {
    norms: [GroupNorm; 2],
    convs: [Conv; 2],
    time: Dense<Const<TIME>, Dyn>,
    shortcut: Option<Conv>,
}

impl Block {
    fn new(inputs: usize, outputs: usize, rng: &mut Rng) -> Self {
        Self {
            norms: [inputs, outputs].map(GroupNorm::new),
            convs: [inputs, outputs].map(|channels| conv(channels, outputs, 3, 1, rng)),
            time: Dense::new_sized(Size::fixed(), Dyn::size(outputs), rng),
            shortcut: (inputs != outputs).then(|| conv(inputs, outputs, 1, 1, rng)),
        }
    }

    fn forward(&self, x: &DynTensor, time: &DynTensor) -> DynTensor {
        let shortcut = self.shortcut.as_ref().map_or_else(|| x.clone(), |layer| layer.forward(x));
        let time = self.time.forward(time).unsqueeze::<-1>().unsqueeze::<-1>();
        let y = self.convs[0].forward(&self.norms[0].forward(x).silu()) + time;
        self.convs[1].forward(&self.norms[1].forward(&y).silu()) + shortcut
    }
}

/// Repeats each pixel twice in each direction.
fn upsampled(x: &DynTensor) -> DynTensor {
    let [batch, channels, height, width] = x.sizes()[..] else { unreachable!("images have four axes") };
    let repeated =
        x.unsqueeze::<3>().unsqueeze::<5>().expand_sized(Sizes::any([batch, channels, height, 2, width, 2]));
    repeated.reshape_sized(Sizes::any([batch, channels, 2 * height, 2 * width]))
}

#[derive(Module)]
pub struct Unet {
    time: (Linear<TIME, TIME>, Silu, Linear<TIME, TIME>, Silu),
    stem: Conv,
    down: [(Block, Conv); 2],
    middle: [Block; 2],
    up: [(Conv, Block); 2],
    norm: GroupNorm,
    head: Conv,
}

impl Unet {
    pub fn new(rng: &mut Rng) -> Self {
        let [top, _, bottom] = WIDTHS;
        let levels = [0, 1].map(|level| (WIDTHS[level], WIDTHS[level + 1]));
        Self {
            time: (Linear::new(rng), Silu, Linear::new(rng), Silu),
            stem: conv(1, top, 3, 1, rng),
            down: levels.map(|(own, below)| (Block::new(own, own, rng), conv(own, below, 3, 2, rng))),
            middle: [(); 2].map(|()| Block::new(bottom, bottom, rng)),
            up: levels.map(|(own, below)| (conv(below, own, 3, 1, rng), Block::new(2 * own, own, rng))),
            norm: GroupNorm::new(top),
            head: conv(top, 1, 3, 1, rng),
        }
    }

    /// The noise in `images`, given an embedding of each one's time step.
    pub fn forward(&self, images: &DynTensor, time: &DynTensor) -> DynTensor {
        let time = self.time.forward(time);
        let mut x = self.stem.forward(images);
        let mut skips = Vec::new();
        for (block, downsample) in &self.down {
            let skip = block.forward(&x, &time);
            x = downsample.forward(&skip);
            skips.push(skip);
        }
        x = self.middle.iter().fold(x, |x, block| block.forward(&x, &time));
        for ((upsample, block), skip) in self.up.iter().zip(skips).rev() {
            x = block.forward(&upsample.forward(&upsampled(&x)).cat::<1, _>(&skip), &time);
        }
        self.head.forward(&self.norm.forward(&x).silu())
    }
}

//! ResNets whose depths and channels come from a config.

use crate::Visitor;
use crate::models::dims::{Batch, Height, HiddenSize, Width};
use crate::models::fields::Fields;
use crate::models::{Images, limits};
use crate::network::Config;
use crate::nn::{Convolution, DownConv2d, SameConv2d};
use crate::prelude::*;
use crate::shape::Sweep;

// A unit's inputs and outputs differ in number, so they need a dim each.
dim!(Inputs);

type Maps<C = HiddenSize> = Tensor<shape![Batch, C, Height, Width]>;

/// Under the usual names for its height and width, whatever has become of them.
fn maps<H: Dim, W: Dim>(x: &Tensor<shape![Batch, HiddenSize, H, W]>) -> Maps {
    x.rename::<2, Height>().rename::<3, Width>()
}

fn convolution<const K: usize, W: Sweep>(
    channels: [usize; 2],
    rng: &mut Rng,
) -> Convolution<Inputs, HiddenSize, shape![{ K }, { K }], W> {
    let (inputs, outputs) = (Inputs::size(channels[0]), HiddenSize::size(channels[1]));
    Convolution::new_sized(inputs, outputs, sizes![Size::fixed(), Size::fixed()], Size::fixed(), rng)
        .without_bias()
        .init(Init::HeNormal, rng)
}

#[derive(Clone, Debug)]
enum Filters {
    Point(SameConv2d<Inputs, HiddenSize, 1>),
    Square(SameConv2d<Inputs, HiddenSize>),
    DownPoint(DownConv2d<Inputs, HiddenSize, 1>),
    DownSquare(DownConv2d<Inputs, HiddenSize>),
    Stem(DownConv2d<Inputs, HiddenSize, 7>),
}

/// A convolution and its norm.
#[derive(Clone, Debug)]
struct Unit {
    paths: [String; 2],
    filters: Filters,
    norm: BatchNorm<HiddenSize>,
}

impl Unit {
    fn new(paths: [String; 2], channels: [usize; 2], kernel: usize, halves: bool, rng: &mut Rng) -> Self {
        let filters = match (kernel, halves) {
            (1, false) => Filters::Point(convolution(channels, rng)),
            (1, true) => Filters::DownPoint(convolution(channels, rng)),
            (3, false) => Filters::Square(convolution(channels, rng)),
            (3, true) => Filters::DownSquare(convolution(channels, rng)),
            _ => Filters::Stem(convolution(channels, rng)),
        };
        Self { paths, filters, norm: BatchNorm::new_sized(HiddenSize::size(channels[1])) }
    }

    fn visit(&self, visitor: &mut Visitor<'_>) {
        let filters: &dyn Module = match &self.filters {
            Filters::Point(layer) => layer,
            Filters::Square(layer) => layer,
            Filters::DownPoint(layer) => layer,
            Filters::DownSquare(layer) => layer,
            Filters::Stem(layer) => layer,
        };
        visitor.child(&self.paths[0], filters);
        visitor.child(&self.paths[1], &self.norm);
    }

    fn forward<C: Dim>(&self, x: &Maps<C>) -> Maps {
        let x = x.rename::<1, Inputs>();
        self.norm.forward(&match &self.filters {
            Filters::Point(layer) => layer.forward(&x),
            Filters::Square(layer) => layer.forward(&x),
            Filters::DownPoint(layer) => maps(&layer.forward(&x)),
            Filters::DownSquare(layer) => maps(&layer.forward(&x)),
            Filters::Stem(layer) => maps(&layer.forward(&x)),
        })
    }
}

#[derive(Clone, Debug)]
struct Block {
    units: Vec<Unit>,
    shortcut: Option<Unit>,
}

impl Block {
    fn forward(&self, x: Maps) -> Maps {
        let shortcut = self.shortcut.as_ref().map_or_else(|| x.clone(), |unit| unit.forward(&x));
        let y = self.units[1..].iter().fold(self.units[0].forward(&x), |y, unit| unit.forward(&y.relu()));
        (y + shortcut).relu()
    }
}

/// What a config of transformers or of timm says.
struct Outline {
    is_timm: bool,
    has_bottlenecks: bool,
    stem: usize,
    depths: Vec<usize>,
    widths: Vec<usize>,
}

impl Outline {
    fn of(config: &Config) -> Result<Self> {
        const OF_TIMM: [(&str, (bool, [usize; 4])); 5] = [
            ("resnet18", (false, [2, 2, 2, 2])),
            ("resnet34", (false, [3, 4, 6, 3])),
            ("resnet50", (true, [3, 4, 6, 3])),
            ("resnet101", (true, [3, 4, 23, 3])),
            ("resnet152", (true, [3, 8, 36, 3])),
        ];
        if config.get("architecture").is_ok() {
            let (has_bottlenecks, depths) = config.row("architecture", &OF_TIMM)?;
            let widths = (0..4).map(|stage| if has_bottlenecks { 256 } else { 64 } << stage).collect();
            return Ok(Self { is_timm: true, has_bottlenecks, stem: 64, depths: depths.into(), widths });
        }
        let are_depths = |depths: &Vec<usize>| {
            !depths.contains(&0)
                && (1..=limits::LAYERS).contains(&depths.iter().copied().fold(0, usize::saturating_add))
        };
        let depths =
            config.checked("depths", None, &format!("1 to {} layers in all", limits::LAYERS), are_depths)?;
        let are_widths = |widths: &Vec<usize>| {
            widths.len() == depths.len() && widths.iter().all(|width| (4..=limits::WIDTH).contains(width))
        };
        Ok(Self {
            is_timm: false,
            has_bottlenecks: config.row("layer_type", &[("basic", false), ("bottleneck", true)])?,
            stem: config.number("embedding_size", Some(64), 1..=limits::WIDTH)?,
            widths: config.checked(
                "hidden_sizes",
                None,
                &format!("4 to {} for each stage", limits::WIDTH),
                are_widths,
            )?,
            depths,
        })
    }

    /// Those of a unit's convolution and norm.
    fn paths(&self, in_timm: [String; 2], in_transformers: &str) -> [String; 2] {
        if self.is_timm {
            in_timm
        } else {
            ["convolution", "normalization"].map(|part| format!("{in_transformers}.{part}"))
        }
    }

    fn block(&self, [stage, at]: [usize; 2], inputs: usize, rng: &mut Rng) -> Block {
        let outputs = self.widths[stage];
        let halves = stage > 0 && at == 0;
        let narrow = outputs / 4;
        let units = match self.has_bottlenecks {
            true => vec![
                ([inputs, narrow], 1, false),
                ([narrow, narrow], 3, halves),
                ([narrow, outputs], 1, false),
            ],
            false => vec![([inputs, outputs], 3, halves), ([outputs, outputs], 3, false)],
        };
        let timm = format!("layer{}.{at}", stage + 1);
        let transformers = format!("encoder.stages.{stage}.layers.{at}");
        let unit = |(number, (channels, kernel, halves))| {
            let in_timm = ["conv", "bn"].map(|part| format!("{timm}.{part}{}", number + 1));
            Unit::new(
                self.paths(in_timm, &format!("{transformers}.layer.{number}")),
                channels,
                kernel,
                halves,
                rng,
            )
        };
        let units = units.into_iter().enumerate().map(unit).collect();
        let shortcut = (halves || inputs != outputs).then(|| {
            let in_timm = [0, 1].map(|part| format!("{timm}.downsample.{part}"));
            Unit::new(
                self.paths(in_timm, &format!("{transformers}.shortcut")),
                [inputs, outputs],
                1,
                halves,
                rng,
            )
        });
        Block { units, shortcut }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Stages {
    stem: Unit,
    blocks: Vec<Block>,
}

#[diagnostic::do_not_recommend]
impl Module for Stages {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.stem.visit(visitor);
        self.blocks
            .iter()
            .flat_map(|block| block.units.iter().chain(&block.shortcut))
            .for_each(|unit| unit.visit(visitor));
    }
}

impl Stages {
    /// With the channels of the last one.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<(Self, Size<HiddenSize>)> {
        let outline = Outline::of(config)?;
        let paths = outline.paths(["conv1", "bn1"].map(String::from), "embedder.embedder");
        let stem = Unit::new(paths, [3, outline.stem], 7, true, rng);
        let mut channels = outline.stem;
        let mut blocks = Vec::new();
        for (stage, &depth) in outline.depths.iter().enumerate() {
            for at in 0..depth {
                blocks.push(outline.block([stage, at], channels, rng));
                channels = outline.widths[stage];
            }
        }
        Ok((Self { stem, blocks }, HiddenSize::size(channels)))
    }

    pub fn forward(&self, images: &Images) -> Tensor<shape![Batch, HiddenSize]> {
        let x = maps(&self.stem.forward(images).relu().max_pool2d::<3, 2, 1>());
        GlobalAvgPool2d.forward(&self.blocks.iter().fold(x, |x, block| block.forward(x)))
    }
}

//! A ResNet's sizes, and the paths that timm or transformers give its parameters.

use crate::error::Result;
use crate::io::Config;
use crate::models::fields::Fields;
use crate::models::limits;

/// What a config of transformers or of timm says.
pub(super) struct Outline {
    is_timm: bool,
    pub has_bottlenecks: bool,
    pub stem: usize,
    pub depths: Vec<usize>,
    pub widths: Vec<usize>,
}

impl Outline {
    pub fn of(config: &Config) -> Result<Self> {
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
            widths.len() == depths.len() && widths.iter().all(|width| (4..=limits::CHANNELS).contains(width))
        };
        Ok(Self {
            is_timm: false,
            has_bottlenecks: config.row("layer_type", &[("basic", false), ("bottleneck", true)])?,
            stem: config.number("embedding_size", Some(64), 1..=limits::CHANNELS)?,
            widths: config.checked(
                "hidden_sizes",
                None,
                &format!("4 to {} for each stage", limits::CHANNELS),
                are_widths,
            )?,
            depths,
        })
    }

    /// The paths of the first convolution and of its norm.
    pub fn stem_paths(&self) -> [String; 2] {
        if self.is_timm {
            ["conv1".to_owned(), "bn1".to_owned()]
        } else {
            in_transformers("embedder.embedder")
        }
    }

    /// The same for one of a block's convolutions.
    pub fn unit_paths(&self, stage: usize, block: usize, unit: usize) -> [String; 2] {
        let block = self.block_path(stage, block);
        if self.is_timm {
            [format!("{block}.conv{}", unit + 1), format!("{block}.bn{}", unit + 1)]
        } else {
            in_transformers(&format!("{block}.layer.{unit}"))
        }
    }

    /// The same for a block's shortcut.
    pub fn shortcut_paths(&self, stage: usize, block: usize) -> [String; 2] {
        let block = self.block_path(stage, block);
        if self.is_timm {
            [format!("{block}.downsample.0"), format!("{block}.downsample.1")]
        } else {
            in_transformers(&format!("{block}.shortcut"))
        }
    }

    fn block_path(&self, stage: usize, block: usize) -> String {
        if self.is_timm {
            format!("layer{}.{block}", stage + 1)
        } else {
            format!("encoder.stages.{stage}.layers.{block}")
        }
    }
}

fn in_transformers(unit: &str) -> [String; 2] {
    [format!("{unit}.convolution"), format!("{unit}.normalization")]
}

//! How a model wants its pictures prepared.

use serde_json::Value;

use super::processors;
use crate::error::Result;
use crate::io::Config;
use crate::io::image::{Axis, Filter, covering};
use crate::models::fields::Fields;
use crate::models::settings::{self, Keys};
use crate::models::{ModelFiles, limits};

const TIMM: Keys = Keys {
    defaults: r#"{"input_size": [3, 224, 224], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}"#,
    only: r#"{"crop_mode": ["center"], "interpolation": ["bicubic", "bilinear"]}"#,
    ..Keys::NONE
};

/// What a picture is resized to before it is cropped.
#[derive(Clone, Copy)]
enum Resize {
    /// This height and width, whatever its proportions.
    Squashed([usize; 2]),
    /// The least size in its own proportions that covers this height and width.
    Covering([f64; 2]),
}

pub(super) struct Recipe {
    /// The height and the width.
    pub size: [usize; 2],
    resize: Resize,
    /// Whether a crop between two pixels takes the first, as in transformers, and not the even one.
    rounds_down: bool,
    filter: Filter,
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

/// The mean and the deviation in these fields. One number stands for all channels.
fn statistics(
    config: &Config,
    [mean, deviation]: [&str; 2],
    default: Option<[f32; 3]>,
) -> Result<[[f32; 3]; 2]> {
    let mut config = config.clone();
    for field in [mean, deviation] {
        if let Some(number @ Value::Number(_)) = config.optional(field)? {
            config = config.set(field, [&number; 3]);
        }
    }
    let are_finite = |mean: &[f32; 3]| mean.iter().all(|x| x.is_finite());
    let are_normal = |deviation: &[f32; 3]| deviation.iter().all(|x| x.is_normal());
    Ok([
        config.checked(mean, default, "finite", are_finite)?,
        config.checked(deviation, default, "finite and not 0", are_normal)?,
    ])
}

/// The height and the width in `field`, and whether they are only the least that a picture must cover.
fn sides(config: &Config, field: &str, default_to_square: bool) -> Result<([usize; 2], bool)> {
    let side = |table: &Config, field| table.number(field, None, 1..=limits::IMAGE_SIDE);
    let table = config.get(field)?;
    match table.parse::<Value>()? {
        Value::Object(_) => {
            for other in ["longest_edge", "max_height", "max_width"] {
                table.only(other, &[])?;
            }
            match table.optional::<Value>("shortest_edge")? {
                Some(_) => Ok(([side(&table, "shortest_edge")?; 2], true)),
                None => Ok(([side(&table, "height")?, side(&table, "width")?], false)),
            }
        }
        Value::Array(_) => {
            let are_valid =
                |sides: &[usize; 2]| sides.iter().all(|side| (1..=limits::IMAGE_SIDE).contains(side));
            let expected = format!("2 sizes from 1 to {}", limits::IMAGE_SIDE);
            Ok((config.checked(field, None, &expected, are_valid)?, false))
        }
        _ => Ok(([side(config, field)?; 2], !default_to_square)),
    }
}

/// Of which a crop to `size` keeps the share `crop_pct`.
fn around(size: [usize; 2], crop_pct: f64) -> Resize {
    Resize::Covering(size.map(|side| (side as f64 / crop_pct).floor().max(1.0)))
}

impl Recipe {
    pub fn of(model: &ModelFiles) -> Result<Self> {
        let config = model.config();
        match config.get("pretrained_cfg") {
            Ok(inner) => Self::of_timm(&inner),
            // timm's first configs have these keys at the top.
            Err(_) if config.get("architecture").is_ok() && config.get("input_size").is_ok() => {
                Self::of_timm(config)
            }
            Err(missing) => Self::of_transformers(
                &settings::preprocessor(model, "image_processor")?.ok_or(missing)?,
                model,
            ),
        }
    }

    fn of_transformers(config: &Config, model: &ModelFiles) -> Result<Self> {
        let (config, is_convnext) = &processors::settings(config, model)?;
        let (resized, is_least) = sides(config, "size", config.or("default_to_square", true)?)?;
        let (size, resize) = match (is_convnext, is_least, config.or("do_center_crop", false)?) {
            (true, true, _) if resized[0] < 384 => {
                (resized, around(resized, config.number("crop_pct", Some(0.875), 0.01..=1.0)?))
            }
            // ConvNeXt's squashes large inputs.
            (true, true, _) | (false, false, false) => (resized, Resize::Squashed(resized)),
            (false, false, true) => (sides(config, "crop_size", true)?.0, Resize::Squashed(resized)),
            (false, true, true) => (sides(config, "crop_size", true)?.0, around(resized, 1.0)),
            (true, false, _) | (false, true, false) => return Err(config.not_implemented("size")),
        };
        let [mean, deviation] = if config.or("do_normalize", true)? {
            statistics(config, ["image_mean", "image_std"], Some([0.5; 3]))?
        } else {
            [[0.0; 3], [1.0; 3]]
        };
        let rescale_factor = if config.or("do_rescale", true)? {
            config.number("rescale_factor", Some(1.0 / 255.0), 1e-9..=1e9)?
        } else {
            1.0
        };
        // Pixels are always divided by 255, so another factor goes into the statistics.
        let [mean, deviation] = [mean, deviation].map(|all| all.map(|x| x / (255.0 * rescale_factor) as f32));
        let filter = if config.or("resample", 3)? == 3 { Filter::Bicubic } else { Filter::Bilinear };
        Ok(Self { size, resize, rounds_down: true, filter, mean, deviation })
    }

    fn of_timm(config: &Config) -> Result<Self> {
        let config = &TIMM.apply(config)?;
        let is_bilinear = config.or("interpolation", String::new())? == "bilinear";
        let sides = format!("3 sizes, of which the last two are from 1 to {}", limits::IMAGE_SIDE);
        let [_, height, width] = config.checked("input_size", None, &sides, |sizes: &[usize; 3]| {
            sizes[1..].iter().all(|side| (1..=limits::IMAGE_SIDE).contains(side))
        })?;
        let [mean, deviation] = statistics(config, ["mean", "std"], None)?;
        Ok(Self {
            size: [height, width],
            resize: around([height, width], config.number("crop_pct", Some(0.875), 0.01..=100.0)?),
            rounds_down: false,
            filter: if is_bilinear { Filter::Bilinear } else { Filter::Bicubic },
            mean,
            deviation,
        })
    }

    /// How a picture of this height and width is resized and cropped.
    pub fn axes(&self, source: [usize; 2]) -> [Axis; 2] {
        let resized = match self.resize {
            Resize::Squashed(size) => size.map(|side| side as f64),
            Resize::Covering(least) => covering(source, least),
        };
        [0, 1].map(|axis| {
            Axis::new(source[axis], resized[axis], self.size[axis], self.rounds_down, self.filter)
        })
    }
}

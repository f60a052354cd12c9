//! How a model wants its pictures prepared.

use serde_json::Value;

use super::resample::{Axis, Filter};
use crate::error::Result;
use crate::models::fields::Fields;
use crate::models::limits;
use crate::network::Config;

pub(super) struct Recipe {
    /// The height and the width.
    pub size: [usize; 2],
    /// The share of the resized picture that the crop keeps. Without one, the picture is squashed to the size.
    crop: Option<f64>,
    /// Whether a crop between two pixels takes the first, as in transformers, and not the even one.
    rounds_down: bool,
    filter: Filter,
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

/// The mean and the deviation in these fields.
fn statistics(
    config: &Config,
    [mean, deviation]: [&str; 2],
    default: Option<[f32; 3]>,
) -> Result<[[f32; 3]; 2]> {
    let are_finite = |mean: &[f32; 3]| mean.iter().all(|x| x.is_finite());
    let are_normal = |deviation: &[f32; 3]| deviation.iter().all(|x| x.is_normal());
    Ok([
        config.checked(mean, default, "finite", are_finite)?,
        config.checked(deviation, default, "finite and not 0", are_normal)?,
    ])
}

impl Recipe {
    /// That of ViT's processor, or with `keeps_proportions` of the one that ResNet shares with ConvNeXt.
    pub fn of_transformers(config: &Config, keeps_proportions: bool) -> Result<Self> {
        config.only("do_resize", &[true.into()])?;
        config.only("do_rescale", &[true.into()])?;
        config.only("rescale_factor", &[(1.0 / 255.0).into()])?;
        config.only("do_center_crop", &[false.into()])?;
        // Pillow's numbers for bilinear and bicubic.
        config.only("resample", &[2.into(), 3.into()])?;
        let side = |table: &Config, field| table.number(field, None, 1..=limits::IMAGE_SIDE);
        let size = config.get("size")?;
        let size = match size.parse::<Value>()? {
            Value::Object(sides) if sides.contains_key("shortest_edge") => [side(&size, "shortest_edge")?; 2],
            Value::Object(_) => [side(&size, "height")?, side(&size, "width")?],
            _ => [side(config, "size")?; 2],
        };
        let [mean, deviation] = match config.or("do_normalize", true)? {
            true => statistics(config, ["image_mean", "image_std"], Some([0.5; 3]))?,
            false => [[0.0; 3], [1.0; 3]],
        };
        let crop = config.number("crop_pct", Some(0.875), 0.01..=1.0)?;
        let is_bicubic = config.or("resample", if keeps_proportions { 3 } else { 2 })? == 3;
        Ok(Self {
            size,
            // It squashes large inputs too.
            crop: Some(crop).filter(|_| keeps_proportions && size[0] < 384),
            rounds_down: true,
            filter: if is_bicubic { Filter::Bicubic } else { Filter::Bilinear },
            mean,
            deviation,
        })
    }

    pub fn of_timm(config: &Config) -> Result<Self> {
        config.only("crop_mode", &["center".into()])?;
        config.only("interpolation", &["bicubic".into(), "bilinear".into()])?;
        let is_bilinear = config.or("interpolation", String::new())? == "bilinear";
        let sides = format!("3 sizes, of which the last two are from 1 to {}", limits::IMAGE_SIDE);
        let [_, height, width] = config.checked("input_size", None, &sides, |sizes: &[usize; 3]| {
            sizes[1..].iter().all(|side| (1..=limits::IMAGE_SIDE).contains(side))
        })?;
        let [mean, deviation] = statistics(config, ["mean", "std"], None)?;
        Ok(Self {
            size: [height, width],
            crop: Some(config.number("crop_pct", Some(0.875), 0.01..=100.0)?),
            rounds_down: false,
            filter: if is_bilinear { Filter::Bilinear } else { Filter::Bicubic },
            mean,
            deviation,
        })
    }

    /// How a picture of this height and width is resized and cropped.
    pub fn axes(&self, source: [usize; 2]) -> [Axis; 2] {
        let resized = self.crop.map_or(self.size.map(|side| side as f64), |crop| self.covering(source, crop));
        [0, 1].map(|axis| {
            Axis::new(source[axis], resized[axis], self.size[axis], self.rounds_down, self.filter)
        })
    }

    /// The size, in the picture's own proportions, that covers the crop.
    fn covering(&self, source: [usize; 2], crop: f64) -> [f64; 2] {
        let least = self.size.map(|side| (side as f64 / crop).floor().max(1.0));
        let sides = source.map(|side| side as f64);
        // timm rounds down for a square input, and to the nearest for any other.
        if least[0] == least[1] {
            sides.map(|side| (least[0] * side / sides[0].min(sides[1])).floor())
        } else {
            sides.map(|side| (side / (sides[0] / least[0]).min(sides[1] / least[1])).round_ties_even())
        }
    }
}

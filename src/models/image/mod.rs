//! An image file as a classifier's input.

mod resample;

use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageError, ImageReader};
use resample::{Axis, Filter, resample};

use super::fields::Fields;
use super::{Batch, Height, Images, ModelFiles, Width, limits};
use crate::backend::check_room;
use crate::error::{Error, Result};
use crate::network::Config;
use crate::{Tensor, axes, shape};

/// A batch of one, prepared as the model's timm config says: turned upright, resized, cropped around its centre and
/// normalized. It reads JPEG, PNG, WebP, GIF and BMP, whatever the file is called.
///
/// # Errors
/// If the file is no such image, or the config does not say how to prepare one.
pub fn read_image(path: impl AsRef<Path>, model: &ModelFiles) -> Result<Images> {
    let recipe = Recipe::of(&model.config().get("pretrained_cfg")?)?;
    let image = upright(path.as_ref())?;
    let [rows, columns] = recipe.axes([image.height() as usize, image.width() as usize]);
    let [top, left] = [&rows, &columns].map(|axis| axis.needed.start as u32);
    let [down, across] = [&rows, &columns].map(|axis| axis.needed.len() as u32);
    check_room(down as usize * across as usize * (usize::from(image.color().bytes_per_pixel()) + 3))?;
    let pixels = resample(&image.crop_imm(left, top, across, down).into_rgb8(), &rows, &columns)?;

    let [height, width] = recipe.size;
    let pixels = Tensor::<shape![Batch, Height, Width, 3], u8>::from_vec(pixels, [1, height, width, 3])?;
    let normalized =
        (pixels.cast::<f32>() / 255.0 - Tensor::new(recipe.mean)) / Tensor::new(recipe.deviation);
    Ok(normalized.permute::<axes![0, 3, 1, 2]>())
}

/// What timm's config says of the input.
struct Recipe {
    /// The height and the width.
    size: [usize; 2],
    /// The share of the resized picture that the crop keeps.
    crop: f64,
    filter: Filter,
    mean: [f32; 3],
    deviation: [f32; 3],
}

impl Recipe {
    fn of(config: &Config) -> Result<Self> {
        config.only("crop_mode", &["center".into()])?;
        config.only("interpolation", &["bicubic".into(), "bilinear".into()])?;
        let is_bilinear = config.or("interpolation", String::new())? == "bilinear";
        let sides = format!("3 sizes, of which the last two are from 1 to {}", limits::IMAGE_SIDE);
        let [_, height, width] = config.checked("input_size", None, &sides, |sizes: &[usize; 3]| {
            sizes[1..].iter().all(|side| (1..=limits::IMAGE_SIDE).contains(side))
        })?;
        Ok(Self {
            size: [height, width],
            crop: config.number("crop_pct", Some(0.875), 0.01..=100.0)?,
            filter: if is_bilinear { Filter::Bilinear } else { Filter::Bicubic },
            mean: config
                .checked("mean", None, "finite", |mean: &[f32; 3]| mean.iter().all(|x| x.is_finite()))?,
            deviation: config.checked("std", None, "finite and not 0", |std: &[f32; 3]| {
                std.iter().all(|x| x.is_normal())
            })?,
        })
    }

    /// How a picture of this height and width is resized, in its own proportions, to cover the crop.
    fn axes(&self, source: [usize; 2]) -> [Axis; 2] {
        let least = self.size.map(|side| (side as f64 / self.crop).floor().max(1.0));
        let sides = source.map(|side| side as f64);
        // timm rounds down for a square input, and to the nearest for any other.
        let resized = if least[0] == least[1] {
            sides.map(|side| (least[0] * side / sides[0].min(sides[1])).floor())
        } else {
            sides.map(|side| (side / (sides[0] / least[0]).min(sides[1] / least[1])).round_ties_even())
        };
        [0, 1].map(|axis| Axis::new(source[axis], resized[axis], self.size[axis], self.filter))
    }
}

fn upright(path: &Path) -> Result<DynamicImage> {
    let unreadable = |error: ImageError| Error::file(path, format!("it cannot be read as an image: {error}"));
    let reader = ImageReader::open(path)
        .and_then(ImageReader::with_guessed_format)
        .map_err(Error::io("read", path))?;
    let mut decoder = reader.into_decoder().map_err(unreadable)?;
    image::Limits::default().reserve(decoder.total_bytes()).map_err(unreadable)?;
    if decoder.total_bytes() == 0 {
        return Err(Error::file(path, "it is an image without pixels"));
    }
    // Decoding it and turning it can each take a second copy.
    check_room(2 * decoder.total_bytes() as usize)?;
    let orientation = decoder.orientation().map_err(unreadable)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
    image.apply_orientation(orientation);
    Ok(image)
}

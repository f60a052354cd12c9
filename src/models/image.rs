//! An image file as a classifier's input.

use std::path::Path;

use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult};

use super::folder::Fields;
use super::{Images, ModelFiles};
use crate::error::{Error, Result};
use crate::{Tensor, shape};

/// A batch of one, prepared as the model's timm config says: turned upright, cropped around its centre, resized
/// and normalized. It reads JPEG, PNG, WebP, GIF and BMP, whatever the file is called.
///
/// # Errors
/// If the file is no such image, or the config does not say how to prepare one.
pub fn read_image(path: impl AsRef<Path>, model: &ModelFiles) -> Result<Images> {
    let (path, config) = (path.as_ref(), model.config().get("pretrained_cfg")?);
    let [_, height, width] = config.get("input_size")?.parse::<[u16; 3]>()?.map(u32::from);
    let [mean, deviation] =
        [config.get("mean")?.parse::<[f32; 3]>()?, config.get("std")?.parse()?].map(Tensor::new);
    config.only("crop_mode", &["center".into()])?;
    config.only("interpolation", &["bicubic".into(), "bilinear".into()])?;
    let filter = if config.or("interpolation", String::new())? == "bilinear" {
        FilterType::Triangle
    } else {
        FilterType::CatmullRom
    };

    let reader = ImageReader::open(path)
        .and_then(ImageReader::with_guessed_format)
        .map_err(Error::io("read", path))?;
    let image = upright(reader)
        .map_err(|error| Error::file(path, format!("it cannot be read as an image: {error}")))?;
    // Cropping first keeps the work small for an image of any proportions.
    let fitting =
        (f64::from(image.width()) / f64::from(width)).min(f64::from(image.height()) / f64::from(height));
    let scale = fitting * config.or("crop_pct", 0.875f64)?.min(1.0);
    let side = |size: u32, whole: u32| ((f64::from(size) * scale).round() as u32).max(1).min(whole);
    let (across, down) = (side(width, image.width()), side(height, image.height()));
    let cropped =
        image.crop_imm((image.width() - across) / 2, (image.height() - down) / 2, across, down).into_rgb8();
    let pixels = image::imageops::resize(&cropped, width, height, filter).into_raw();
    let pixels = Tensor::<shape![super::Batch, super::Height, super::Width, 3], u8>::from_vec(
        pixels,
        [1, height as usize, width as usize, 3],
    )?;
    Ok(((pixels.cast::<f32>() / 255.0 - mean) / deviation).permute::<crate::axes![0, 3, 1, 2]>())
}

fn upright(reader: ImageReader<std::io::BufReader<std::fs::File>>) -> ImageResult<DynamicImage> {
    let mut decoder = reader.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

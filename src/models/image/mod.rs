//! An image file as a classifier's input.

mod processors;
mod recipe;
mod resample;
mod truncation;

use std::io::Cursor;
use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageError, ImageReader};
use recipe::Recipe;
use resample::resample;
use truncation::is_truncated;

use super::{Batch, Height, Images, ModelFiles, Width};
use crate::error::{Error, Result};
use crate::io::Bytes;
use crate::memory::check_room;
use crate::{Tensor, axes, shape};

/// A batch of one, prepared as the model's timm config or its `preprocessor_config.json` says: turned upright, resized,
/// cropped around its centre and normalized. It reads JPEG, PNG, WebP, GIF and BMP, whatever the file is called.
///
/// # Errors
/// If the file is no such image or is truncated, or the config does not say how to prepare one.
pub fn read_image(path: impl AsRef<Path>, model: &ModelFiles) -> Result<Images> {
    let recipe = Recipe::of(model)?;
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

fn upright(path: &Path) -> Result<DynamicImage> {
    let unreadable = |error: ImageError| Error::file(path, format!("it cannot be read as an image: {error}"));
    let file = Bytes::of_file(path).map_err(Error::io("read", path))?;
    let format = image::guess_format(&file).map_err(unreadable)?;
    if is_truncated(format, &file) {
        return Err(Error::file(path, "it is truncated: the file ends before the image does"));
    }
    let reader = ImageReader::with_format(Cursor::new(&file[..]), format);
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

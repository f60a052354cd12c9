//! An image file as a classifier's input.

mod processors;
mod recipe;

use std::path::Path;

use image::DynamicImage;
use recipe::Recipe;

use super::{Batch, Height, Images, ModelFiles, Width};
use crate::error::Result;
use crate::io::image::{resample, upright, upright_from_bytes};
use crate::{Tensor, axes, shape};

/// A batch of one, prepared as the model's timm config or its `preprocessor_config.json` says: turned upright, resized,
/// cropped around its centre and normalized. It reads JPEG, PNG, WebP, GIF and BMP, whatever the file is called.
///
/// # Errors
/// If the file is no such image or is truncated, or the config does not say how to prepare one.
pub fn read_image(path: impl AsRef<Path>, model: &ModelFiles) -> Result<Images> {
    prepare(&Recipe::of(model)?, upright(path.as_ref())?)
}

/// As [`read_image`], for the contents of a file, such as an upload. Errors call it `name`.
///
/// # Errors
/// As for [`read_image`].
pub fn image_from_bytes(name: &str, bytes: &[u8], model: &ModelFiles) -> Result<Images> {
    prepare(&Recipe::of(model)?, upright_from_bytes(Path::new(name), bytes)?)
}

fn prepare(recipe: &Recipe, image: DynamicImage) -> Result<Images> {
    let [rows, columns] = recipe.axes([image.height() as usize, image.width() as usize]);
    let pixels = resample(image, &rows, &columns)?;

    let [height, width] = recipe.size;
    let pixels = Tensor::<shape![Batch, Height, Width, 3], u8>::from_vec(pixels, [1, height, width, 3])?;
    let normalized =
        (pixels.cast::<f32>() / 255.0 - Tensor::new(recipe.mean)) / Tensor::new(recipe.deviation);
    Ok(normalized.permute::<axes![0, 3, 1, 2]>())
}

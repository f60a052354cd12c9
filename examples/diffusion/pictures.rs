//! The images to learn from, and the picture of the samples.

use std::path::Path;

use shapewise::io::{TensorFile, find_idx};
use shapewise::prelude::*;

use crate::common::Failure;
use crate::process::{Images, SIDE};
use crate::unet::Batch;

dim!(Rows);

/// The training images of MNIST or Fashion-MNIST.
pub fn read(dir: &Path) -> Result<Images, Failure> {
    let file = TensorFile::open(find_idx(dir, "train-images-idx3-ubyte")?)?;
    let bytes = file.only::<shape![Batch, { SIDE }, { SIDE }], u8>()?;
    if bytes.is_empty() {
        return Err(format!("{} has no images", file.path().display()).into());
    }
    Ok(bytes.unsqueeze::<1>().cast::<f32>() / 127.5 - 1.0)
}

/// Diamonds, discs and squares of random sizes in random places, of which half are hollow.
pub fn draw(count: usize, rng: &mut Rng) -> Images {
    let each = sizes![Batch::size(count), 1, 1, 1];
    let mut between = |low: f32, high: f32| Tensor::<_>::uniform_sized(each, rng) * (high - low) + low;
    let pixels = Tensor::<shape![{ SIDE }]>::arange();
    let down = (pixels.unsqueeze::<1>() - between(11.0, 16.0)).abs();
    let across = (pixels - between(11.0, 16.0)).abs();
    // In the norms of order 1, 2 and 8, the points at one distance make those three shapes.
    let kind = between(0.0, 3.0).floor();
    let order = kind.lt(2.0).select(&kind + 1.0, 8.0);
    let distance = (down.pow(&order) + across.pow(&order)).pow(1.0 / order);
    let inside = between(6.0, 10.0) - distance;
    let thickness = between(0.0, 1.0).lt(0.5).select(2.5, SIDE as f32);
    (inside.minimum(thickness - &inside) * 2.0).clamp(-1.0, 1.0)
}

/// Fails before any work is done, if [`write`] could not succeed.
pub fn check_path(path: &Path) -> Result<(), Failure> {
    let problem = match path.parent() {
        _ if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("png")) => {
            "its name must end in .png"
        }
        _ if path.is_dir() => "it is a folder",
        Some(folder) if !Path::new(".").join(folder).is_dir() => "there is no such folder",
        _ => return Ok(()),
    };
    Err(format!("cannot write {}: {problem}", path.display()).into())
}

/// `rows` by `rows` samples with a line between them.
pub fn write(samples: &Images, rows: usize, path: &Path) -> Result<(), Failure> {
    let framed = samples.squeeze::<1>().pad::<1, 1, 1>(0.0).pad::<2, 1, 1>(0.0);
    let grid = rearrange!("(row col) y x -> (row y) (col x)", &framed, row = Rows::size(rows));
    let bytes = ((grid + 1.0) * 127.5).round().cast::<u8>().to_vec()?;
    let side = (rows * (SIDE + 2)) as u32;
    image::save_buffer(path, &bytes, side, side, image::ColorType::L8)
        .map_err(|error| format!("cannot write {}: {error}", path.display()).into())
}

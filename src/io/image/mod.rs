//! Pictures: finding them in folders, decoding them, and resizing them.

mod classes;
mod resample;
mod truncation;

use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;

pub(crate) use classes::list_classes;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader};
pub(crate) use resample::{Axis, Filter, covering, resample};
use truncation::is_truncated;

use crate::error::{Error, Result};
use crate::memory::check_room;

/// The bytes that tell a picture's format.
const SIGNATURE: u64 = 32;

fn unreadable(name: &Path, error: ImageError) -> Error {
    Error::file(name, format!("it cannot be read as an image: {error}"))
}

/// The picture in a file, turned as its EXIF data says.
pub(crate) fn upright(path: &Path) -> Result<DynamicImage> {
    // It is read and not mapped, which for a small picture would cost more, and would interrupt all other threads.
    let mut source = File::open(path).map_err(Error::io("read", path))?;
    let mut file = Vec::new();
    (&mut source).take(SIGNATURE).read_to_end(&mut file).map_err(Error::io("read", path))?;
    // What is no picture may be large, or endless.
    image::guess_format(&file).map_err(|error| unreadable(path, error))?;
    source.read_to_end(&mut file).map_err(Error::io("read", path))?;
    upright_from_bytes(path, &file)
}

/// The same for the contents of a file, which errors call `name`.
pub(crate) fn upright_from_bytes(name: &Path, file: &[u8]) -> Result<DynamicImage> {
    let unreadable = |error| unreadable(name, error);
    let format = image::guess_format(file).map_err(unreadable)?;
    if is_truncated(format, file) {
        return Err(Error::file(name, "it is truncated: the file ends before the image does"));
    }
    let reader = ImageReader::with_format(Cursor::new(file), format);
    let mut decoder = reader.into_decoder().map_err(unreadable)?;
    image::Limits::default().reserve(decoder.total_bytes()).map_err(unreadable)?;
    if decoder.total_bytes() == 0 {
        return Err(Error::file(name, "it is an image without pixels"));
    }
    // Decoding it and turning it can each take a second copy.
    check_room(2 * decoder.total_bytes() as usize)?;
    let orientation = decoder.orientation().map_err(unreadable)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
    image.apply_orientation(orientation);
    Ok(image)
}

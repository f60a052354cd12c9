//! Whether an image file was cut short. The decoders of the other formats notice that themselves.

use image::ImageFormat;

pub(super) fn is_truncated(format: ImageFormat, file: &[u8]) -> bool {
    match format {
        ImageFormat::Jpeg => !reaches_end_of_jpeg(file),
        // The length that it states leaves out the first 8 bytes.
        ImageFormat::WebP => match file.get(4..).and_then(<[u8]>::first_chunk) {
            Some(&stated) => file.len() - 8 < u32::from_le_bytes(stated) as usize,
            None => true,
        },
        _ => false,
    }
}

/// Follows the markers to the one that ends the image. A thumbnail has such a marker too, but lies within a segment.
fn reaches_end_of_jpeg(mut rest: &[u8]) -> bool {
    const END_OF_IMAGE: u8 = 0xd9;
    while let Some(at) = rest.iter().position(|&byte| byte == 0xff) {
        rest = &rest[at + 1..];
        match *rest {
            [END_OF_IMAGE, ..] => return true,
            // An escaped byte of the pixels, a marker without a segment, or filling.
            [0x00 | 0x01 | 0xd0..=0xd8 | 0xff, ..] => {}
            [_, high, low, ..] => {
                let segment = usize::from(u16::from_be_bytes([high, low]));
                rest = rest.get(1 + segment..).unwrap_or_default();
            }
            _ => break,
        }
    }
    false
}

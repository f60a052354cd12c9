//! Weights in 8 bits: a matrix `[rows, cols]` as u8 `[rows, cols / 32, 34]`.
//!
//! A block is 32 bytes that each stand for `(byte - 128) * scale`, and then the scale as a little-endian bf16.

use half::bf16;

pub(crate) const VALUES: usize = 32;
pub(crate) const BYTES: usize = VALUES + size_of::<bf16>();
pub(crate) const ZERO: u8 = 128;

#[inline(always)]
pub(crate) fn scale(block: &[u8; BYTES]) -> f32 {
    f32::from_bits(u32::from_le_bytes([0, 0, block[VALUES], block[VALUES + 1]]))
}

/// A value that is not finite makes its whole block so.
pub(crate) fn encode(values: &[f32; VALUES]) -> [u8; BYTES] {
    // As bits, which order NaN above infinity.
    let largest = values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits()));
    // Rounded to the nearest, the largest value still becomes 127, so decoded values encode as they were.
    let exact = (f32::from_bits(largest) / 127.0)
        .to_bits()
        .clamp(f32::MIN_POSITIVE.to_bits(), f32::INFINITY.to_bits());
    let scale = bf16::from_bits(((exact + (1 << 15)) >> 16) as u16);
    let mut block = [0; BYTES];
    let factor = scale.to_f32().recip();
    for (byte, value) in block.iter_mut().zip(values) {
        *byte = (value * factor + (f32::from(ZERO) + 0.5)) as u8;
    }
    block[VALUES..].copy_from_slice(&scale.to_le_bytes());
    block
}

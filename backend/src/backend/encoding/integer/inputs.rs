//! The left operand of an integer product, rounded to 8 bits with a scale for each 32 values.

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Dots` states")]

use super::RUN;
use crate::backend::cpu::Isa;
use crate::backend::cpu::operands::Matrix;

/// One run of a row.
#[repr(C)]
pub(super) struct Inputs {
    /// Four signed bytes each.
    pub words: [i32; RUN / 4],
    /// What takes the weights' zero out of the sum over each group.
    pub offsets: [i32; 2],
    pub scale: f32,
    /// Minus the sum of each group's values, which its minimum is multiplied by.
    pub negated_sums: [f32; 2],
}

/// A run in whole multiples of `scale`, with the sum of each half of those.
struct Rounded {
    bytes: [i8; RUN],
    sums: [i32; 2],
    scale: f32,
}

/// `zero` is the quant that stands for 0 in the weights, whose groups are whole runs or else halves.
pub(super) unsafe fn quantize(
    a: Matrix<f32>,
    [rows, depth]: [usize; 2],
    to: *mut Inputs,
    (zero, by_halves): (i32, bool),
    isa: Isa,
) {
    isa.vectorize(
        #[inline(always)]
        |_| {
            let mut to = to;
            for row in 0..rows {
                for values in std::slice::from_raw_parts(a.at(row, 0), depth).as_chunks().0 {
                    let Rounded { bytes, sums: [low, high], scale } = match isa.set() {
                        #[cfg(target_arch = "x86_64")]
                        crate::backend::InstructionSet::Avx2 | crate::backend::InstructionSet::Avx512 => {
                            round_with_avx2(values)
                        }
                        _ => round(values),
                    };
                    let word =
                        |at: usize| i32::from_le_bytes(std::array::from_fn(|i| bytes[4 * at + i] as u8));
                    let first = if by_halves { low } else { low + high };
                    to.write(Inputs {
                        words: std::array::from_fn(word),
                        offsets: [-zero * first, -zero * high],
                        scale,
                        negated_sums: [-scale * first as f32, -scale * high as f32],
                    });
                    to = to.add(1);
                }
            }
        },
    );
}

/// From the bits of the largest magnitude among the values and the sums of their pairs. Those must fit a byte too, or
/// x86's products of pairs would saturate. Bits order NaN above infinity, and either reaches the result.
#[inline(always)]
fn scale_for(largest: u32) -> f32 {
    let scale = f32::from_bits(largest) / 127.0;
    if scale.is_finite() { scale.max(f32::MIN_POSITIVE) } else { f32::NAN }
}

#[inline(always)]
fn round(values: &[f32; RUN]) -> Rounded {
    let largest = |&[a, b]: &[f32; 2]| a.abs().to_bits().max(b.abs().to_bits()).max((a + b).abs().to_bits());
    let scale = scale_for(values.as_chunks().0.iter().map(largest).fold(0, u32::max));
    let bytes = values.map(|value| (value * scale.recip()).round_ties_even() as i8);
    let sum = |half: usize| bytes[half * RUN / 2..][..RUN / 2].iter().map(|&byte| i32::from(byte)).sum();
    Rounded { bytes, sums: [sum(0), sum(1)], scale }
}

/// The compiler's own vectors take ten times as long.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn round_with_avx2(values: &[f32; RUN]) -> Rounded {
    use std::arch::x86_64::*;

    let mut largest = _mm256_setzero_si256();
    for eight in values.as_chunks::<8>().0 {
        let eight = _mm256_loadu_ps(eight.as_ptr());
        for term in [eight, _mm256_add_ps(eight, _mm256_permute_ps::<0b10_11_00_01>(eight))] {
            largest =
                _mm256_max_epi32(largest, _mm256_castps_si256(_mm256_andnot_ps(_mm256_set1_ps(-0.0), term)));
        }
    }
    let largest = _mm_max_epi32(_mm256_castsi256_si128(largest), _mm256_extracti128_si256::<1>(largest));
    let largest = _mm_max_epi32(largest, _mm_shuffle_epi32::<0b01_00_11_10>(largest));
    let largest = _mm_max_epi32(largest, _mm_shuffle_epi32::<0b10_11_00_01>(largest));
    let scale = scale_for(_mm_cvtsi128_si32(largest) as u32);

    let mut whole = [_mm256_setzero_si256(); 4];
    for (whole, eight) in whole.iter_mut().zip(values.as_chunks::<8>().0) {
        *whole =
            _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(eight.as_ptr()), _mm256_set1_ps(scale.recip())));
    }
    let [a, b, c, d] = whole;
    let packed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
    let bytes = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    // Each eight are added as bytes without a sign, each of which is 128 too high.
    let eights = _mm256_sad_epu8(_mm256_xor_si256(bytes, _mm256_set1_epi8(i8::MIN)), _mm256_setzero_si256());
    let halves = _mm256_add_epi32(eights, _mm256_shuffle_epi32::<0b01_00_11_10>(eights));
    let sums = [_mm256_extract_epi32::<0>(halves) - 16 * 128, _mm256_extract_epi32::<4>(halves) - 16 * 128];
    Rounded { bytes: std::mem::transmute::<__m256i, [i8; RUN]>(bytes), sums, scale }
}

//! Weights in 8 bits. A block is 32 bytes that each stand for `(byte - 128) * scale`, then the scale as a little-endian bf16.
//!
//! Q8_0's blocks cannot stand in for these. Their scale is an f16, which lacks the range of the values that saved models
//! may hold, and which would round the base model of saved adapters to other weights.
//!
//! Dot products are taken in integers. The other operand is rounded to 23 bits, with a scale a block, and multiplied in
//! two parts. GPT-2 magnifies the rounding of even 16 bits until decoding no longer agrees with a whole sequence, whose
//! products are in f32.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function has the requirement that `Codec` or `Dots` states")]

use half::bf16;

use super::{Codec, Dots};
use crate::backend::cpu::Isa;
use crate::backend::cpu::operands::{Matrix, TOGETHER, groups};
use crate::ir::Encoding;

pub(super) const CODEC: Codec = Codec {
    encoding: Encoding { name: "q8", values: VALUES, bytes: BYTES },
    encode,
    value: |block, at| decode_byte(block[at], block_scale(block)),
    gpu_source: r"
struct q8 {
    static const int VALUES = 32, BYTES = 34, ZERO = 128, BITS = 8;
    template <class B> static DEVICE Quants quants(B block, u32 at) {
        return {block.word(at), __uint_as_float(block.pair(32) << 16), 0.0f};
    }
};
",
    decode,
    dots: Dots {
        takes_many_rows: false,
        prepared_bytes: size_of::<Block>(),
        prepare: quantize,
        multiply: dots,
    },
};

const VALUES: usize = 32;
const BYTES: usize = VALUES + size_of::<bf16>();
const ZERO: u8 = 128;

#[inline(always)]
fn block_scale(block: &[u8]) -> f32 {
    f32::from_bits(u32::from_le_bytes([0, 0, block[VALUES], block[VALUES + 1]]))
}

#[inline(always)]
fn decode_byte(byte: u8, scale: f32) -> f32 {
    (i32::from(byte) - i32::from(ZERO)) as f32 * scale
}

/// A value that is not finite makes its whole block so.
fn encode(values: &[f32], block: &mut [u8]) {
    let values = &values[..VALUES];
    // As bits, which order NaN above infinity.
    let largest = values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits()));
    // Rounded to the nearest, the largest value still becomes 127, so decoded values encode as they were.
    let exact = (f32::from_bits(largest) / 127.0)
        .to_bits()
        .clamp(f32::MIN_POSITIVE.to_bits(), f32::INFINITY.to_bits());
    let scale = bf16::from_bits(((exact + (1 << 15)) >> 16) as u16);
    let factor = scale.to_f32().recip();
    for (byte, value) in block[..VALUES].iter_mut().zip(values) {
        *byte = (value * factor + (f32::from(ZERO) + 0.5)) as u8;
    }
    block[VALUES..].copy_from_slice(&scale.to_le_bytes());
}

/// A lane sums four neighbours.
const LANES: usize = VALUES / 4;
/// As many as leave two products of a byte and the fine part within an i16, and a lane's sum within an i32.
const FINE_BITS: i32 = 7;

/// A block of the left operand.
#[repr(C, align(32))]
struct Block {
    /// The values' coarse parts at even positions and at odd ones, which meet the low and the high bytes of
    /// 16-bit lanes.
    coarse: [[i16; VALUES / 2]; 2],
    fine: [i8; VALUES],
    /// What takes the weights' zero out of each lane's sum.
    offsets: [i32; LANES],
    scale: [f32; LANES],
}

unsafe fn quantize(a: Matrix<f32>, [rows, depth]: [usize; 2], to: *mut u8, isa: Isa) {
    /// Adding it leaves a whole number, rounded to the nearest, in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let mut to = to.cast::<Block>();
    isa.vectorize(
        #[inline(always)]
        |_| {
            for row in 0..rows {
                for values in std::slice::from_raw_parts(a.at(row, 0), depth).as_chunks::<VALUES>().0 {
                    // As bits, which order NaN above infinity, so that either reaches the result.
                    let largest = f32::from_bits(
                        values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())),
                    );
                    let scale = largest / (i32::from(i16::MAX) << FINE_BITS) as f32;
                    let factor = scale.max(f32::MIN_POSITIVE).recip();
                    let whole: [i32; VALUES] = std::array::from_fn(|i| {
                        (values[i] * factor + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
                    });
                    let high =
                        whole.map(|value| (value.wrapping_add(1 << (FINE_BITS - 1)) >> FINE_BITS) as i16);
                    let coarse = [0, 1].map(|odd| std::array::from_fn(|i| high[2 * i + odd]));
                    let fine =
                        std::array::from_fn(|i| whole[i].wrapping_sub(i32::from(high[i]) << FINE_BITS) as i8);
                    let sum = |lane: usize| {
                        whole[4 * lane..][..4].iter().fold(0i32, |sum, &value| sum.wrapping_add(value))
                    };
                    let offsets = std::array::from_fn(|lane| sum(lane).wrapping_mul(-i32::from(ZERO)));
                    let scale = if scale.is_finite() { factor.recip() } else { f32::NAN };
                    to.write(Block { coarse, fine, offsets, scale: [scale; LANES] });
                    to = to.add(1);
                }
            }
        },
    );
}

unsafe fn dots(left: *const u8, right: *const u8, c: Matrix<f32>, [rows, depth, cols]: [usize; 3], isa: Isa) {
    let count = depth / VALUES;
    let left = Matrix::row_major(left.cast_mut().cast::<Block>(), count);
    let right = Matrix::row_major(right.cast_mut().cast::<[u8; BYTES]>(), count);
    macro_rules! with_kernel {
        ($kernel:ident) => {
            for group in groups(cols) {
                let rights = group.map(|col| right.at(col, 0).cast_const());
                for row in 0..rows {
                    let sums = $kernel(left.at(row, 0), rights, count);
                    group.into_iter().zip(sums).for_each(|(col, sum)| c.at(row, col).write(sum));
                }
            }
        };
    }
    match isa.set() {
        #[cfg(target_arch = "x86_64")]
        crate::backend::InstructionSet::Avx2 | crate::backend::InstructionSet::Avx512 => {
            crate::backend::cpu::isa::with_avx2(
                #[inline(always)]
                || with_kernel!(avx2),
            );
        }
        _ => with_kernel!(portable),
    }
}

unsafe fn portable(
    left: *const Block,
    rights: [*const [u8; BYTES]; TOGETHER],
    count: usize,
) -> [f32; TOGETHER] {
    rights.map(|right| {
        let product = |at: usize| {
            let Block { coarse, fine, offsets, scale } = &*left.add(at);
            let weights = &*right.add(at);
            let value = |i: usize| (i32::from(coarse[i % 2][i / 2]) << FINE_BITS) + i32::from(fine[i]);
            let add = |sum: i32, i: usize| sum.wrapping_add(i32::from(weights[i]) * value(i));
            let lane = |lane: usize| (4 * lane..4 * lane + 4).fold(offsets[lane], add) as f32;
            (0..LANES).map(lane).sum::<f32>() * scale[0] * block_scale(weights)
        };
        (0..count).map(product).sum()
    })
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
#[allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]
unsafe fn avx2(left: *const Block, rights: [*const [u8; BYTES]; TOGETHER], count: usize) -> [f32; TOGETHER] {
    use std::arch::x86_64::*;

    use crate::backend::cpu::simd::{Simd, prefetch, x86::Avx2};

    let mut sums = [_mm256_setzero_ps(); TOGETHER];
    // Seeing the constant, the compiler would mask before it broadcasts, which takes three instructions for one.
    let high_halves = std::hint::black_box(_mm256_castsi256_ps(_mm256_set1_epi32(!0xffff)));
    for at in 0..count {
        let Block { coarse, fine, offsets, scale } = &*left.add(at);
        let fine = _mm256_load_si256(fine.as_ptr().cast());
        let even = _mm256_load_si256(coarse[0].as_ptr().cast());
        let odd = _mm256_load_si256(coarse[1].as_ptr().cast());
        let offsets = _mm256_load_si256(offsets.as_ptr().cast());
        let scale = _mm256_load_ps(scale.as_ptr());
        // Stage by stage, so that a CPU with a small window sees four independent chains.
        let mut exact = [offsets; TOGETHER];
        let mut scales = [scale; TOGETHER];
        for i in 0..TOGETHER {
            prefetch(rights[i].add(at).wrapping_byte_add(crate::backend::cpu::operands::AHEAD_BYTES));
            let bytes = _mm256_loadu_si256(rights[i].add(at).cast());
            let low = _mm256_madd_epi16(_mm256_and_si256(bytes, _mm256_set1_epi16(0xff)), even);
            let high = _mm256_madd_epi16(_mm256_srli_epi16::<8>(bytes), odd);
            let rest = _mm256_madd_epi16(_mm256_maddubs_epi16(bytes, fine), _mm256_set1_epi16(1));
            let shifted = _mm256_slli_epi32::<FINE_BITS>(_mm256_add_epi32(low, high));
            exact[i] = _mm256_add_epi32(shifted, _mm256_add_epi32(rest, offsets));
        }
        for i in 0..TOGETHER {
            // The block's last four bytes, of which the scale is the high half.
            let last =
                _mm256_set1_ps(rights[i].add(at).cast::<u8>().add(BYTES - 4).cast::<f32>().read_unaligned());
            scales[i] = _mm256_mul_ps(_mm256_and_ps(last, high_halves), scale);
        }
        for i in 0..TOGETHER {
            sums[i] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(exact[i]), scales[i], sums[i]);
        }
    }
    Avx2::horizontal_sums(sums)
}

unsafe fn decode(from: *const u8, first: usize, len: usize, to: *mut f32, isa: Isa) {
    let from = from.cast::<[u8; BYTES]>();
    isa.vectorize(
        #[inline(always)]
        |_| {
            let mut done = 0;
            while done < len {
                let block = &*from.add((first + done) / VALUES);
                let start = (first + done) % VALUES;
                let some = (VALUES - start).min(len - done);
                let scale = block_scale(block);
                // In eights, which become one vector each.
                let (eights, rest) = block[start..start + some].as_chunks::<8>();
                for (at, eight) in eights.iter().enumerate() {
                    to.add(done + 8 * at)
                        .cast::<[f32; 8]>()
                        .write(std::array::from_fn(|i| decode_byte(eight[i], scale)));
                }
                rest.iter().enumerate().for_each(|(at, &byte)| {
                    to.add(done + 8 * eights.len() + at).write(decode_byte(byte, scale))
                });
                done += some;
            }
        },
    );
}

//! GGUF's Q4_K and Q5_K. A block is eight runs, in which a quant stands for `quant * scale - minimum`.
//!
//! | Bytes | |
//! |---|---|
//! | 4 | an f16 unit for the scales, and one for the minima |
//! | 12 | each run's scale and minimum in those units, in 6 bits |
//! | 32 | in Q5_K alone: a byte for each position in a run, with each run's fifth bit |
//! | 128 | 32 for each two runs, of which the first has the low halves |

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Lanes` states")]

use super::integer::{Blocks, Format, Group, Lanes, RUN, extreme, f16_at, nearest, put_f16};
use crate::backend::cpu::simd::Simd;
use crate::ir::Encoding;

pub(super) type Q4K = WithMinimum<4>;
pub(super) type Q5K = WithMinimum<5>;

pub(super) struct WithMinimum<const BITS: u8>;

const SCALES: usize = 4;
const FIFTH_BITS: usize = 16;

impl<const BITS: u8> WithMinimum<BITS> {
    const QUANTS: usize = if BITS == 4 { FIFTH_BITS } else { FIFTH_BITS + RUN };
}

/// A run's scale and minimum. The first four runs have the low 6 bits of a byte for each, and the others their high
/// 2 bits, above half of one of the last four bytes.
#[inline(always)]
fn steps(block: &[u8], run: usize) -> [u8; 2] {
    let [scale, minimum, halves] = [0, 4, 8].map(|offset| block[SCALES + offset + run % 4]);
    if run < 4 {
        [scale & 63, minimum & 63]
    } else {
        [scale >> 6 << 4 | halves & 15, minimum >> 6 << 4 | halves >> 4]
    }
}

impl<const BITS: u8> Format for WithMinimum<BITS> {
    const ENCODING: Encoding =
        Encoding { name: if BITS == 4 { "q4_k" } else { "q5_k" }, values: 256, bytes: Self::QUANTS + 128 };
    const ZERO: i32 = 0;
    const HAS_MINIMUM: bool = true;
    const GPU_SOURCE: &str = r"
template <int WIDTH> struct WithMinimum {
    static const int VALUES = 256, BYTES = WIDTH == 4 ? 144 : 176, ZERO = 0, BITS = WIDTH;
    template <class B> static DEVICE Quants quants(B block, u32 at) {
        const u32 run = at / 32, six = 4 + run % 4;
        const u32 scale = run < 4 ? block.byte(six) & 63 : block.byte(six) >> 6 << 4 | (block.byte(six + 8) & 15);
        const u32 minimum = run < 4 ? block.byte(six + 4) & 63 : block.byte(six + 4) >> 6 << 4 | block.byte(six + 8) >> 4;
        u32 bytes = block.word(BYTES - 128 + run / 2 * 32 + at % 32) >> run % 2 * 4 & 0x0f0f0f0fu;
        if (WIDTH == 5) bytes |= (block.word(16 + at % 32) >> run & 0x01010101u) << 4;
        return {bytes, block.half(0) * scale, block.half(2) * minimum};
    }
};
typedef WithMinimum<4> q4_k;
typedef WithMinimum<5> q5_k;
";

    fn encode(values: &[f32], block: &mut [u8]) {
        let max_quant = (1 << BITS) - 1;
        let runs = values.as_chunks::<RUN>().0;
        let minima: [f32; 8] = std::array::from_fn(|run| -runs[run].iter().copied().fold(0.0, f32::min));
        let scales: [f32; 8] = std::array::from_fn(|run| {
            extreme(&runs[run].map(|value| value + minima[run])) / f32::from(max_quant)
        });
        block.fill(0);
        let scale_unit = put_f16(block, 0, extreme(&scales) / 63.0);
        let minimum_unit = put_f16(block, 2, extreme(&minima) / 63.0);
        for (run, values) in runs.iter().enumerate() {
            let scale = nearest(scales[run], scale_unit, 0, 63);
            let minimum = nearest(minima[run], minimum_unit, 0, 63);
            let parts = match run {
                0..4 => [scale, minimum, 0],
                _ => [scale >> 4 << 6, minimum >> 4 << 6, scale & 15 | minimum << 4],
            };
            (0..3).for_each(|part| block[SCALES + 4 * part + run % 4] |= parts[part]);
            for (at, value) in values.iter().enumerate() {
                let quant = nearest(
                    value + minimum_unit * f32::from(minimum),
                    scale_unit * f32::from(scale),
                    0,
                    max_quant,
                );
                block[Self::QUANTS + run / 2 * RUN + at] |= (quant & 15) << (run % 2 * 4);
                block[FIFTH_BITS + at] |= quant >> 4 << run;
            }
        }
    }

    #[inline(always)]
    fn decode(block: &[u8], run: usize) -> [f32; RUN] {
        let [scale, minimum] = steps(block, run).map(f32::from);
        let scale = f16_at(block, 0) * scale;
        let minimum = f16_at(block, 2) * minimum;
        let low = &block[Self::QUANTS + run / 2 * RUN..][..RUN];
        let high = &block[FIFTH_BITS..][..RUN];
        std::array::from_fn(|at| {
            let fifth = if BITS == 5 { (high[at] >> run & 1) << 4 } else { 0 };
            scale * f32::from(low[at] >> (run % 2 * 4) & 15 | fifth) - minimum
        })
    }

    #[inline(always)]
    unsafe fn unpack<L: Lanes>(blocks: Blocks, mut visit: impl FnMut(Group<L>)) {
        let [units, scales, minima, halves] = blocks.words::<L>(0);
        let scale_unit = L::widen_f16(units);
        let minimum_unit = L::widen_f16(L::shift_right(units, 16));
        // A byte for each run, as `steps` gives them.
        let later_scales = L::xor(L::field(scales, -2, 0x3030_3030), L::field(halves, 0, 0x0f0f_0f0f));
        let later_minima = L::xor(L::field(minima, -2, 0x3030_3030), L::field(halves, -4, 0x0f0f_0f0f));
        let fifth_bits = blocks.run::<L>(FIFTH_BITS);
        for pair in 0..4 {
            let packed = blocks.run::<L>(Self::QUANTS + pair * RUN);
            let (scales, minima) = if pair < 2 { (scales, minima) } else { (later_scales, later_minima) };
            for half in 0..2 {
                let run = 2 * pair as u32 + half;
                let mut words = packed;
                for (word, &fifth_bits) in words.iter_mut().zip(&fifth_bits) {
                    *word = L::field(*word, -4 * half as i32, 0x0f0f_0f0f);
                    if BITS == 5 {
                        let fifth = L::field(L::shift_right(fifth_bits, run), 4, 0x1010_1010);
                        *word = L::xor(*word, fifth);
                    }
                }
                let scale = L::to_floats(L::field(L::shift_right(scales, run % 4 * 8), 0, 63));
                let minimum = L::to_floats(L::field(L::shift_right(minima, run % 4 * 8), 0, 63));
                visit(Group {
                    scale: L::Simd::mul(scale_unit, scale),
                    minimum: L::Simd::mul(minimum_unit, minimum),
                    words,
                });
            }
        }
    }
}

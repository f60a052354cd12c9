//! GGUF's Q3_K. A block is sixteen groups of 16 values, in which a quant stands for `(quant - 4) * (scale - 32) * unit`.
//!
//! | Bytes | |
//! |---|---|
//! | 32 | a byte for each position in a run, with each run's third bit |
//! | 64 | the low 2 bits: 32 for each four runs, of which the first has the lowest |
//! | 8 | the low 4 bits of the scales; the low halves come first |
//! | 4 | their high 2 bits; the lowest come first |
//! | 2 | the unit, an f16 |

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Lanes` states")]

use super::integer::{Blocks, Format, Group, Lanes, RUN, extreme, f16_at, nearest, put_f16};
use crate::backend::cpu::simd::Simd;
use crate::ir::Encoding;

pub(super) struct Q3K;

const LOW: usize = 32;
const SCALES: usize = 96;
const HIGH_SCALES: usize = 104;
const UNIT: usize = 108;

impl Format for Q3K {
    const ENCODING: Encoding = Encoding { name: "q3_k", values: 256, bytes: 110 };
    const GROUP: usize = RUN / 2;
    const ZERO: i32 = 4;
    const GPU_SOURCE: &str = r"
struct q3_k {
    static const int VALUES = 256, BYTES = 110, ZERO = 4, BITS = 3;
    template <class B> static DEVICE Quants quants(B block, u32 at) {
        const u32 run = at / 32, group = at / 16;
        const u32 low = block.word(32 + run / 4 * 32 + at % 32) >> run % 4 * 2 & 0x03030303u;
        const u32 third = block.word(at % 32) >> run & 0x01010101u;
        const u32 scale = (block.byte(96 + group % 8) >> group / 8 * 4 & 15) | (block.byte(104 + group % 4) >> group / 4 * 2 & 3) << 4;
        return {low | third << 2, block.half(108) * ((int)scale - 32), 0.0f};
    }
};
";

    fn encode(values: &[f32], block: &mut [u8]) {
        let groups = values.as_chunks::<{ Self::GROUP }>().0;
        let scales: [f32; 16] = std::array::from_fn(|group| extreme(&groups[group]) / -4.0);
        block.fill(0);
        let unit = put_f16(block, UNIT, extreme(&scales) / -32.0);
        for (at, &value) in values.iter().enumerate() {
            let (group, run) = (at / Self::GROUP, at / RUN);
            let scale = nearest(scales[group], unit, 32, 63);
            block[SCALES + group % 8] |= (scale & 15) << (group / 8 * 4);
            block[HIGH_SCALES + group % 4] |= scale >> 4 << (group / 4 * 2);
            let quant = nearest(value, unit * (f32::from(scale) - 32.0), 4, 7);
            block[LOW + run / 4 * RUN + at % RUN] |= (quant & 3) << (run % 4 * 2);
            block[at % RUN] |= quant >> 2 << run;
        }
    }

    #[inline(always)]
    fn decode(block: &[u8], run: usize) -> [f32; RUN] {
        let scales = [2 * run, 2 * run + 1].map(|group| {
            let low = block[SCALES + group % 8] >> (group / 8 * 4) & 15;
            let high = block[HIGH_SCALES + group % 4] >> (group / 4 * 2) & 3;
            f16_at(block, UNIT) * (f32::from(low | high << 4) - 32.0)
        });
        let (low, third) = (&block[LOW + run / 4 * RUN..][..RUN], &block[..RUN]);
        std::array::from_fn(|at| {
            let quant = low[at] >> (run % 4 * 2) & 3 | (third[at] >> run & 1) << 2;
            scales[at / Self::GROUP] * (f32::from(quant) - 4.0)
        })
    }

    #[inline(always)]
    unsafe fn unpack<L: Lanes>(blocks: Blocks, mut visit: impl FnMut(Group<L>)) {
        let unit = L::widen_f16(L::shift_right(blocks.words::<L>(UNIT + 2 - 16)[3], 16));
        let [_, first, second, high] = blocks.words::<L>(SCALES - 4);
        let mut third_bits = blocks.run::<L>(0);
        for side in 0..2 {
            let mut packed = blocks.run::<L>(LOW + side as usize * RUN);
            for (pair, low) in [(0, first), (1, second)] {
                // Four scales, each in the top of its byte and with its sign.
                let low = L::field(L::shift_right(low, 4 * side), 2, 0x3c3c_3c3c);
                let high = L::field(L::shift_right(high, 4 * side + 2 * pair), 6, 0xc0c0_c0c0_u32 as i32);
                let mut scales = L::xor(L::xor(low, high), L::splat(0x8080_8080_u32 as i32));
                for _ in 0..2 {
                    for half in 0..2 {
                        let mut words = [L::splat(0); 8];
                        for (at, word) in (4 * half..).zip(&mut words[..4]) {
                            *word = L::xor(
                                L::field(packed[at], 0, 0x0303_0303),
                                L::field(third_bits[at], 2, 0x0404_0404),
                            );
                            packed[at] = L::shift_right(packed[at], 2);
                            third_bits[at] = L::shift_right(third_bits[at], 1);
                        }
                        let scale = L::to_floats(L::shift_right(L::shift_left(scales, 24), 26));
                        scales = L::shift_right(scales, 8);
                        let scale = L::Simd::mul(unit, scale);
                        visit(Group { scale, minimum: scale, words });
                    }
                }
            }
        }
    }
}

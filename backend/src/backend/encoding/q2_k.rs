//! GGUF's Q2_K. A block is sixteen groups of 16 values, in which a quant stands for `quant * scale - minimum`.
//!
//! | Bytes | |
//! |---|---|
//! | 16 | each group's scale in the low half of a byte, and its minimum in the high one |
//! | 64 | 32 for each four runs, of which the first has the lowest 2 bits |
//! | 4 | an f16 unit for the scales, and one for the minima |

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Lanes` states")]

use super::integer::{Blocks, Format, Group, Lanes, RUN, extreme, f16_at, nearest, put_f16};
use crate::backend::cpu::simd::Simd;
use crate::ir::Encoding;

pub(super) struct Q2K;

const QUANTS: usize = 16;
const UNITS: usize = 80;

impl Format for Q2K {
    const ENCODING: Encoding = Encoding { name: "q2_k", values: 256, bytes: 84 };
    const GROUP: usize = RUN / 2;
    const ZERO: i32 = 0;
    const HAS_MINIMUM: bool = true;
    const GPU_SOURCE: &str = r"
struct q2_k {
    static const int VALUES = 256, BYTES = 84, ZERO = 0, BITS = 2;
    template <class B> static DEVICE Quants quants(B block, u32 at) {
        const u32 steps = block.byte(at / 16);
        const u32 bytes = block.word(16 + at / 128 * 32 + at % 32) >> at / 32 % 4 * 2 & 0x03030303u;
        return {bytes, block.half(80) * (steps & 15), block.half(82) * (steps >> 4)};
    }
};
";

    fn encode(values: &[f32], block: &mut [u8]) {
        let groups = values.as_chunks::<{ Self::GROUP }>().0;
        let minima: [f32; 16] =
            std::array::from_fn(|group| -groups[group].iter().copied().fold(0.0, f32::min));
        let scales: [f32; 16] =
            std::array::from_fn(|group| extreme(&groups[group].map(|value| value + minima[group])) / 3.0);
        block.fill(0);
        let scale_unit = put_f16(block, UNITS, extreme(&scales) / 15.0);
        let minimum_unit = put_f16(block, UNITS + 2, extreme(&minima) / 15.0);
        for (at, value) in values.iter().enumerate() {
            let group = at / Self::GROUP;
            let scale = nearest(scales[group], scale_unit, 0, 15);
            let minimum = nearest(minima[group], minimum_unit, 0, 15);
            block[group] = scale | minimum << 4;
            let quant =
                nearest(value + minimum_unit * f32::from(minimum), scale_unit * f32::from(scale), 0, 3);
            block[QUANTS + at / 128 * RUN + at % RUN] |= quant << (at / RUN % 4 * 2);
        }
    }

    #[inline(always)]
    fn decode(block: &[u8], run: usize) -> [f32; RUN] {
        let steps = [block[2 * run], block[2 * run + 1]];
        let scales = steps.map(|steps| f16_at(block, UNITS) * f32::from(steps & 15));
        let minima = steps.map(|steps| f16_at(block, UNITS + 2) * f32::from(steps >> 4));
        let quants = &block[QUANTS + run / 4 * RUN..][..RUN];
        std::array::from_fn(|at| {
            scales[at / Self::GROUP] * f32::from(quants[at] >> (run % 4 * 2) & 3) - minima[at / Self::GROUP]
        })
    }

    #[inline(always)]
    unsafe fn unpack<L: Lanes>(blocks: Blocks, mut visit: impl FnMut(Group<L>)) {
        let units = blocks.words::<L>(UNITS + 4 - 16)[3];
        let scale_unit = L::widen_f16(units);
        let minimum_unit = L::widen_f16(L::shift_right(units, 16));
        let steps = blocks.words::<L>(0);
        for side in 0..2 {
            let mut packed = blocks.run::<L>(QUANTS + side * RUN);
            for pair in 0..2 {
                let mut steps = steps[2 * side + pair];
                for _ in 0..2 {
                    for half in 0..2 {
                        let mut words = [L::splat(0); 8];
                        for (word, packed) in words.iter_mut().zip(&mut packed[4 * half..][..4]) {
                            *word = L::and(*packed, L::splat(0x0303_0303));
                            *packed = L::shift_right(*packed, 2);
                        }
                        let scale = L::Simd::mul(scale_unit, L::to_floats(L::field(steps, 0, 15)));
                        let minimum = L::Simd::mul(minimum_unit, L::to_floats(L::field(steps, -4, 15)));
                        steps = L::shift_right(steps, 8);
                        visit(Group { scale, minimum, words });
                    }
                }
            }
        }
    }
}

//! GGUF's Q6_K. A block is sixteen groups of 16 values, in which a quant stands for `(quant - 32) * scale`.
//!
//! | Bytes | |
//! |---|---|
//! | 128 | the low 4 bits: 64 for each four runs, of which the first two have the low halves |
//! | 64 | the high 2 bits: 32 for each four runs |
//! | 16 | each group's scale, signed |
//! | 2 | the scales' unit, an f16 |

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Lanes` states")]

use super::integer::{Blocks, Format, Group, Lanes, RUN, extreme, f16_at, nearest, put_f16};
use crate::backend::cpu::simd::Simd;
use crate::ir::Encoding;

pub(super) struct Q6K;

const HIGH: usize = 128;
const SCALES: usize = 192;
const UNIT: usize = 208;

/// Where the low bits of a run begin and how far they are shifted, and the same for its high bits.
#[inline(always)]
fn places(run: usize) -> [(usize, usize); 2] {
    [(run / 4 * 2 * RUN + run % 2 * RUN, run % 4 / 2 * 4), (HIGH + run / 4 * RUN, run % 4 * 2)]
}

impl Format for Q6K {
    const ENCODING: Encoding = Encoding { name: "q6_k", values: 256, bytes: 210 };
    const GROUP: usize = RUN / 2;
    const ZERO: i32 = 32;
    const GPU_SOURCE: &str = r"
struct q6_k {
    static const int VALUES = 256, BYTES = 210, ZERO = 32, BITS = 6;
    template <class B> static DEVICE Quants quants(B block, u32 at) {
        const u32 run = at / 32;
        const u32 low = block.word(run / 4 * 64 + at % 64) >> run % 4 / 2 * 4 & 0x0f0f0f0fu;
        const u32 high = block.word(128 + run / 4 * 32 + at % 32) >> run % 4 * 2 & 0x03030303u;
        return {low | high << 4, block.half(208) * (signed char)block.byte(192 + at / 16), 0.0f};
    }
};
";

    fn encode(values: &[f32], block: &mut [u8]) {
        let groups = values.as_chunks::<{ Self::GROUP }>().0;
        let scales: [f32; 16] = std::array::from_fn(|group| extreme(&groups[group]) / -32.0);
        block.fill(0);
        let unit = put_f16(block, UNIT, extreme(&scales) / -128.0);
        (0..16).for_each(|group| block[SCALES + group] = nearest(scales[group], unit, 128, 255) ^ 0x80);
        for (at, &value) in values.iter().enumerate() {
            let quant = nearest(value, unit * f32::from(block[SCALES + at / Self::GROUP] as i8), 32, 63);
            let [(low, low_shift), (high, high_shift)] = places(at / RUN);
            block[low + at % RUN] |= (quant & 15) << low_shift;
            block[high + at % RUN] |= quant >> 4 << high_shift;
        }
    }

    #[inline(always)]
    fn decode(block: &[u8], run: usize) -> [f32; RUN] {
        let [(low, low_shift), (high, high_shift)] = places(run);
        let [low, high] = [low, high].map(|start| &block[start..][..RUN]);
        let scales = [0, 1].map(|half| f16_at(block, UNIT) * f32::from(block[SCALES + 2 * run + half] as i8));
        std::array::from_fn(|at| {
            let quant = low[at] >> low_shift & 15 | (high[at] >> high_shift & 3) << 4;
            scales[at / Self::GROUP] * (f32::from(quant) - 32.0)
        })
    }

    #[inline(always)]
    unsafe fn unpack<L: Lanes>(blocks: Blocks, mut visit: impl FnMut(Group<L>)) {
        let unit = L::widen_f16(L::shift_right(blocks.words::<L>(UNIT + 2 - 16)[3], 16));
        let scales = blocks.words::<L>(SCALES);
        for side in 0..2 {
            let lows = [blocks.run::<L>(2 * side * RUN), blocks.run::<L>((2 * side + 1) * RUN)];
            let highs = blocks.run::<L>(HIGH + side * RUN);
            for group in 0..8 {
                let run = group / 2;
                let mut words = [L::splat(0); 8];
                for (at, word) in (group % 2 * 4..).zip(&mut words[..4]) {
                    let low = L::field(L::shift_right(lows[run % 2][at], run as u32 / 2 * 4), 0, 0x0f0f_0f0f);
                    let high = L::field(L::shift_right(highs[at], run as u32 * 2), 4, 0x3030_3030);
                    *word = L::xor(low, high);
                }
                let on_top = L::shift_left(scales[2 * side + group / 4], 24 - group as u32 % 4 * 8);
                let scale = L::Simd::mul(unit, L::to_floats(L::shift_right(on_top, 24)));
                visit(Group { scale, minimum: scale, words });
            }
        }
    }
}

//! GGUF's IQ4_NL and IQ4_XS. A quant of 4 bits chooses one of `LEVELS`, which lie closer together around 0, and stands
//! for `level * scale`. A run is 16 bytes, whose low halves come first.
//!
//! A block of IQ4_NL is an f16 scale and one run. One of IQ4_XS has eight runs, each with the scale `(steps - 32) * unit`:
//!
//! | Bytes | |
//! |---|---|
//! | 2 | the unit, an f16 |
//! | 2 | the high 2 bits of each run's steps |
//! | 4 | their low 4 bits |
//! | 128 | the runs |

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Lanes` states")]

use super::integer::{Blocks, Format, Group, Lanes, Levels, RUN, extreme, f16_at, nearest, put_f16};
use crate::backend::cpu::simd::Simd;
use crate::ir::Encoding;

pub(super) struct IQ4NL;
pub(super) struct IQ4XS;

const LEVELS: Levels = Levels([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
const RUNS: usize = 8;

const GPU_SOURCE: &str = r"
template <int RUNS> struct NonLinear {
    static const int VALUES = RUNS * 32, START = RUNS == 1 ? 2 : 8, BYTES = START + RUNS * 16, ZERO = 128, BITS = 8;
    template <class B> static DEVICE Quants quants(B block, u32 at) {
        const u32 run = at / 32, choices = block.word(START + run * 16 + at % 16) >> at / 16 % 2 * 4 & 0x0f0f0f0fu;
        const int steps = RUNS == 1 ? 33 : (block.byte(4 + run / 2) >> run % 2 * 4 & 15) | (block.pair(2) >> 2 * run & 3) << 4;
        return {looked_up(choices, 0x3f2d1801u, 0x766a5d4fu, 0xa6998d81u, 0xf1d9c5b5u), block.half(0) * (steps - 32), 0.0f};
    }
};
typedef NonLinear<1> iq4_nl;
typedef NonLinear<8> iq4_xs;
";

/// Signed lanes take the levels as they are.
#[inline(always)]
unsafe fn levels<L: Lanes>(blocks: Blocks, offset: usize) -> [L::Words; 8] {
    LEVELS.unpack::<L>(blocks, offset, if L::SIGNED { 0 } else { 128 })
}

impl Format for IQ4NL {
    const ENCODING: Encoding = Encoding { name: "iq4_nl", values: RUN, bytes: 18 };
    const ZERO: i32 = 128;
    const IS_SMALL: bool = false;
    const GPU_SOURCE: &str = GPU_SOURCE;

    fn encode(values: &[f32], block: &mut [u8]) {
        let scale = put_f16(block, 0, extreme(values) / -127.0);
        LEVELS.encode(values, scale, &mut block[2..]);
    }

    #[inline(always)]
    fn decode(block: &[u8], _run: usize) -> [f32; RUN] {
        LEVELS.decode(&block[2..], f16_at(block, 0))
    }

    #[inline(always)]
    unsafe fn unpack<L: Lanes>(blocks: Blocks, mut visit: impl FnMut(Group<L>)) {
        let scale = L::widen_f16(blocks.words::<L>(0)[0]);
        visit(Group { scale, minimum: scale, words: levels::<L>(blocks, 2) });
    }
}

impl Format for IQ4XS {
    const ENCODING: Encoding = Encoding { name: "iq4_xs", values: 256, bytes: 136 };
    const ZERO: i32 = 128;
    const IS_SMALL: bool = false;
    const GPU_SOURCE: &str = GPU_SOURCE;

    fn encode(values: &[f32], block: &mut [u8]) {
        let runs = values.as_chunks::<RUN>().0;
        let scales: [f32; 8] = std::array::from_fn(|run| extreme(&runs[run]) / -127.0);
        block.fill(0);
        let unit = put_f16(block, 0, extreme(&scales) / -32.0);
        for (run, values) in runs.iter().enumerate() {
            let steps = nearest(scales[run], unit, 32, 63);
            block[2 + run / 4] |= steps >> 4 << (run % 4 * 2);
            block[4 + run / 2] |= (steps & 15) << (run % 2 * 4);
            LEVELS.encode(values, unit * (f32::from(steps) - 32.0), &mut block[RUNS + run * RUN / 2..]);
        }
    }

    #[inline(always)]
    fn decode(block: &[u8], run: usize) -> [f32; RUN] {
        let steps = block[4 + run / 2] >> (run % 2 * 4) & 15 | (block[2 + run / 4] >> (run % 4 * 2) & 3) << 4;
        LEVELS.decode(&block[RUNS + run * RUN / 2..], f16_at(block, 0) * (f32::from(steps) - 32.0))
    }

    #[inline(always)]
    unsafe fn unpack<L: Lanes>(blocks: Blocks, mut visit: impl FnMut(Group<L>)) {
        let [head, mut low, ..] = blocks.words::<L>(0);
        let unit = L::widen_f16(head);
        // With its top bit flipped, 6 bits are `steps - 32` with a sign.
        let mut high = L::xor(L::shift_right(head, 16), L::splat(0xaaaa));
        for run in 0..8 {
            let on_top = L::xor(L::shift_left(high, 30), L::field(low, 26, 15 << 26));
            (low, high) = (L::shift_right(low, 4), L::shift_right(high, 2));
            let scale = L::Simd::mul(unit, L::to_floats(L::shift_right(on_top, 26)));
            visit(Group { scale, minimum: scale, words: levels::<L>(blocks, RUNS + run * RUN / 2) });
        }
    }
}

//! GGUF's Q4_0, Q4_1, Q5_0 and Q5_1. A block is one run. In the formats that end in 0, a quant stands for
//! `(quant - zero) * scale`, and in the others for `quant * scale + least`.
//!
//! | Bytes | |
//! |---|---|
//! | 2 | the scale, an f16 |
//! | 2 | in Q4_1 and Q5_1: the least value, an f16 |
//! | 4 | in Q5_0 and Q5_1: each quant's fifth bit |
//! | 16 | the low 4 bits; the low halves come first |

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Lanes` states")]

use super::integer::{Blocks, Format, Group, Lanes, RUN, extreme, f16_at, nearest, nibbles, put_f16};
use crate::ir::Encoding;

pub(super) type Q4_0 = OneRun<4, false>;
pub(super) type Q4_1 = OneRun<4, true>;
pub(super) type Q5_0 = OneRun<5, false>;
pub(super) type Q5_1 = OneRun<5, true>;

pub(super) struct OneRun<const BITS: u8, const HAS_LEAST: bool>;

impl<const BITS: u8, const HAS_LEAST: bool> OneRun<BITS, HAS_LEAST> {
    const FIFTH_BITS: usize = if HAS_LEAST { 4 } else { 2 };
    const QUANTS: usize = Self::FIFTH_BITS + if BITS == 5 { 4 } else { 0 };
}

impl<const BITS: u8, const HAS_LEAST: bool> Format for OneRun<BITS, HAS_LEAST> {
    const ENCODING: Encoding = Encoding {
        name: [["q4_0", "q4_1"], ["q5_0", "q5_1"]][BITS as usize - 4][HAS_LEAST as usize],
        values: RUN,
        bytes: Self::QUANTS + RUN / 2,
    };
    const ZERO: i32 = if HAS_LEAST { 0 } else { 1 << (BITS - 1) };
    const HAS_MINIMUM: bool = HAS_LEAST;
    const GPU_SOURCE: &str = r"
template <int WIDTH, bool HAS_LEAST> struct OneRun {
    static const int FIFTH_BITS = HAS_LEAST ? 4 : 2, QUANTS = FIFTH_BITS + (WIDTH == 5 ? 4 : 0);
    static const int VALUES = 32, BYTES = QUANTS + 16, ZERO = HAS_LEAST ? 0 : 1 << (WIDTH - 1), BITS = WIDTH;
    template <class B> static DEVICE Quants quants(B block, u32 at) {
        u32 bytes = block.word(QUANTS + at % 16) >> at / 16 * 4 & 0x0f0f0f0fu;
        if (WIDTH == 5) bytes |= (block.byte(FIFTH_BITS + at / 8) >> at % 8 & 15) * 0x02040810u & 0x10101010u;
        return {bytes, block.half(0), HAS_LEAST ? -block.half(2) : 0.0f};
    }
};
typedef OneRun<4, false> q4_0;
typedef OneRun<4, true> q4_1;
typedef OneRun<5, false> q5_0;
typedef OneRun<5, true> q5_1;
";

    fn encode(values: &[f32], block: &mut [u8]) {
        let max_quant = (1 << BITS) - 1;
        block.fill(0);
        let (scale, least) = if HAS_LEAST {
            let least = put_f16(block, 2, values.iter().copied().fold(f32::INFINITY, f32::min));
            let above: [f32; RUN] = std::array::from_fn(|at| values[at] - least);
            (extreme(&above).abs() / f32::from(max_quant), least)
        } else {
            // The extreme gets the one quant that has no opposite.
            (extreme(values) / -Self::ZERO as f32, 0.0)
        };
        let scale = put_f16(block, 0, scale);
        for (at, value) in values.iter().enumerate() {
            let quant = nearest(value - least, scale, Self::ZERO as u8, max_quant);
            block[Self::QUANTS + at % 16] |= (quant & 15) << (at / 16 * 4);
            block[Self::FIFTH_BITS + at / 8] |= quant >> 4 << (at % 8);
        }
    }

    #[inline(always)]
    fn decode(block: &[u8], _run: usize) -> [f32; RUN] {
        let scale = f16_at(block, 0);
        let least = f16_at(block, 2);
        let fifth_bits = u32::from_le_bytes(std::array::from_fn(|at| block[Self::FIFTH_BITS + at]));
        let low = nibbles(&block[Self::QUANTS..]);
        std::array::from_fn(|at| {
            let fifth = if BITS == 5 { (fifth_bits >> at & 1) << 4 } else { 0 };
            let value = ((u32::from(low[at]) | fifth) as i32 - Self::ZERO) as f32 * scale;
            if HAS_LEAST { value + least } else { value }
        })
    }

    #[inline(always)]
    unsafe fn unpack<L: Lanes>(blocks: Blocks, mut visit: impl FnMut(Group<L>)) {
        let head = blocks.words::<L>(0);
        let scale = L::widen_f16(head[0]);
        let minimum = if HAS_LEAST {
            L::widen_f16(L::xor(L::shift_right(head[0], 16), L::splat(0x8000)))
        } else {
            scale
        };
        let mut words = blocks.nibbles::<L>(Self::QUANTS);
        if BITS == 5 {
            for (at, word) in words.iter_mut().enumerate() {
                let first = Self::FIFTH_BITS * 8 + at * 4;
                let four = L::field(head[first / 32], -(first as i32 % 32), 15);
                // The product has a copy of the four bits for each byte, each moved on by 7.
                let spread = L::and(L::multiply(four, L::splat(0x0204_0810)), L::splat(0x1010_1010));
                *word = L::xor(*word, spread);
            }
        }
        visit(Group { scale, minimum, words });
    }
}

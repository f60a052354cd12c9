//! MXFP4, as GGUF lays it out. A block is an exponent and 16 bytes, whose low halves come first. Each half is a float
//! of 4 bits, and stands for that times `2^(exponent - 127)`.

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Lanes` states")]

use super::integer::{Blocks, Format, Group, Lanes, Levels, RUN, extreme};
use crate::backend::cpu::simd::Simd;
use crate::ir::Encoding;

pub(super) struct MXFP4;

/// The floats of 4 bits, doubled so that they are whole.
const LEVELS: Levels = Levels([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

/// `2^(exponent - 128)`, which takes the doubling out again.
#[inline(always)]
fn scale(exponent: u8) -> f32 {
    let exponent = u32::from(exponent);
    f32::from_bits(if exponent < 2 { 0x0020_0000 << exponent } else { (exponent - 1) << 23 })
}

impl Format for MXFP4 {
    const ENCODING: Encoding = Encoding { name: "mxfp4", values: RUN, bytes: 17 };
    const ZERO: i32 = 12;
    const GPU_SOURCE: &str = r"
struct mxfp4 {
    static const int VALUES = 32, BYTES = 17, ZERO = 12, BITS = 5;
    template <class B> static DEVICE Quants quants(B block, u32 at) {
        const u32 exponent = block.byte(0), choices = block.odd_word(1 + at % 16) >> at / 16 * 4 & 0x0f0f0f0fu;
        const f32 scale = __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
        return {looked_up(choices, 0x0f0e0d0cu, 0x18141210u, 0x090a0b0cu, 0x00040608u), scale, 0.0f};
    }
};
";

    fn encode(values: &[f32], block: &mut [u8]) {
        // The largest value gets the largest exponent that 4 bits have, which is 2.
        let largest = extreme(values);
        block[0] =
            if largest.is_finite() { ((largest.to_bits() >> 23) as u8).saturating_sub(2) } else { u8::MAX };
        LEVELS.encode(values, scale(block[0]), &mut block[1..]);
    }

    #[inline(always)]
    fn decode(block: &[u8], _run: usize) -> [f32; RUN] {
        LEVELS.decode(&block[1..], scale(block[0]))
    }

    #[inline(always)]
    unsafe fn unpack<L: Lanes>(blocks: Blocks, mut visit: impl FnMut(Group<L>)) {
        // An exponent of 0 gives 0 in place of 2^-128, and one of 255, which marks a NaN, infinity.
        let doubled = L::as_floats(L::field(blocks.words::<L>(0)[0], 23, 255 << 23));
        let scale = L::Simd::mul(doubled, L::Simd::splat(0.5));
        visit(Group { scale, minimum: scale, words: LEVELS.unpack::<L>(blocks, 1, Self::ZERO) });
    }
}

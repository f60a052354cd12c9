//! GGUF's Q4_0. A block is an f16 scale and 16 bytes. Their low halves come first, and each stands for `(half - 8) * scale`.

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Lanes` states")]

use super::integer::{Blocks, Format, Group, Lanes, RUN, extreme, f16_at, nearest, put_f16};
use crate::ir::Encoding;

pub(super) struct Q4_0;

impl Format for Q4_0 {
    const ENCODING: Encoding = Encoding { name: "q4_0", values: 32, bytes: 18 };
    const ZERO: i32 = 8;
    const GPU_SOURCE: &str = r"
struct q4_0 {
    static const int VALUES = 32, BYTES = 18, ZERO = 8, BITS = 4;
    template <class B> static DEVICE Quants quants(B block, u32 at) {
        return {block.word(2 + at % 16) >> at / 16 * 4 & 0x0f0f0f0fu, block.half(0), 0.0f};
    }
};
";

    fn encode(values: &[f32], block: &mut [u8]) {
        // The extreme gets the one quant that has no opposite.
        let scale = put_f16(block, 0, extreme(values) / -8.0);
        let (low, high) = values.split_at(RUN / 2);
        for (byte, (&low, &high)) in block[2..].iter_mut().zip(low.iter().zip(high)) {
            *byte = nearest(low, scale, 8, 15) | nearest(high, scale, 8, 15) << 4;
        }
    }

    #[inline(always)]
    fn decode(block: &[u8], _run: usize) -> [f32; RUN] {
        let scale = f16_at(block, 0);
        let mut values = [0.0; RUN];
        for (at, &byte) in block[2..][..RUN / 2].iter().enumerate() {
            values[at] = (f32::from(byte & 15) - 8.0) * scale;
            values[at + RUN / 2] = (f32::from(byte >> 4) - 8.0) * scale;
        }
        values
    }

    #[inline(always)]
    unsafe fn unpack<L: Lanes>(blocks: Blocks, mut visit: impl FnMut(Group<L>)) {
        let scale = L::widen_f16(blocks.words::<L>(0)[0]);
        let packed = blocks.words::<L>(2);
        let mut words = [packed[0]; 8];
        for at in 0..4 {
            words[at] = L::field(packed[at], 0, 0x0f0f_0f0f);
            words[at + 4] = L::field(packed[at], -4, 0x0f0f_0f0f);
        }
        visit(Group { scale, minimum: scale, words });
    }
}

//! GGUF's Q8_0. A block is an f16 scale, and 32 signed bytes that each stand for `byte * scale`.

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Lanes` states")]

use super::integer::{Blocks, Format, Group, Lanes, RUN, extreme, f16_at, nearest, put_f16};
use crate::ir::Encoding;

pub(super) struct Q8_0;

impl Format for Q8_0 {
    const ENCODING: Encoding = Encoding { name: "q8_0", values: 32, bytes: 34 };
    const ZERO: i32 = 128;
    const IS_SMALL: bool = false;
    const GPU_SOURCE: &str = r"
struct q8_0 {
    static const int VALUES = 32, BYTES = 34, ZERO = 128, BITS = 8;
    template <class B> static DEVICE Quants quants(B block, u32 at) {
        return {block.word(2 + at) ^ 0x80808080u, block.half(0), 0.0f};
    }
};
";

    fn encode(values: &[f32], block: &mut [u8]) {
        let scale = put_f16(block, 0, extreme(values).abs() / 127.0);
        for (byte, &value) in block[2..].iter_mut().zip(values) {
            *byte = nearest(value, scale, 128, 255) ^ 0x80;
        }
    }

    #[inline(always)]
    fn decode(block: &[u8], _run: usize) -> [f32; RUN] {
        let scale = f16_at(block, 0);
        let bytes = &block[2..][..RUN];
        std::array::from_fn(|at| f32::from(bytes[at] as i8) * scale)
    }

    #[inline(always)]
    unsafe fn unpack<L: Lanes>(blocks: Blocks, mut visit: impl FnMut(Group<L>)) {
        let scale = L::widen_f16(blocks.words::<L>(0)[0]);
        let mut words = blocks.run::<L>(2);
        if !L::SIGNED {
            for word in &mut words {
                *word = L::xor(*word, L::splat(i32::from_le_bytes([0x80; 4])));
            }
        }
        visit(Group { scale, minimum: scale, words });
    }
}

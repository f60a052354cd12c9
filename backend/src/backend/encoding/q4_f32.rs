//! 4 bits with scales of f32, for ONNX Runtime's `MatMulNBits`. A block is a scale, a minimum and 16 bytes, whose low
//! halves come first. Each stands for `half * scale - minimum`.
//!
//! Two encodings have these blocks. The products of `q4_f32` are in integers, and those of `q4_f32_exact` in f32.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function has the requirement that `Lanes` or `Dots` states")]

use super::integer::unscaled::{self, Scheme};
use super::integer::{
    self, Blocks, Floats, Format, Group, Lanes, RUN, extreme, nearest, nibbles, with_lanes,
};
use super::{Codec, Dots};
use crate::backend::cpu::Isa;
use crate::backend::cpu::operands::Matrix;
use crate::backend::cpu::simd::Simd;
use crate::ir::Encoding;

pub(super) struct Q4F32;

pub(super) const EXACT: Codec = Codec {
    encoding: Encoding { name: "q4_f32_exact", ..Q4F32::ENCODING },
    dots: Dots { takes_many_rows: true, prepared_bytes: RUN * size_of::<f32>(), prepare, multiply },
    ..integer::codec::<Q4F32>()
};

const QUANTS: usize = 8;

impl Format for Q4F32 {
    const ENCODING: Encoding = Encoding { name: "q4_f32", values: RUN, bytes: QUANTS + RUN / 2 };
    const ZERO: i32 = 0;
    const HAS_MINIMUM: bool = true;
    const GPU_SOURCE: &str = r"
struct q4_f32 {
    static const int VALUES = 32, BYTES = 24, ZERO = 0, BITS = 4;
    template <class B> static DEVICE Quants quants(B block, u32 at) {
        return {block.word(8 + at % 16) >> at / 16 * 4 & 0x0f0f0f0fu, __uint_as_float(block.word(0)), __uint_as_float(block.word(4))};
    }
};
typedef q4_f32 q4_f32_exact;
";

    fn encode(values: &[f32], block: &mut [u8]) {
        let minimum = -values.iter().copied().fold(f32::INFINITY, f32::min);
        let above: [f32; RUN] = std::array::from_fn(|at| values[at] + minimum);
        let scale = extreme(&above) / 15.0;
        block[..4].copy_from_slice(&scale.to_le_bytes());
        block[4..QUANTS].copy_from_slice(&minimum.to_le_bytes());
        for (at, byte) in block[QUANTS..].iter_mut().enumerate() {
            *byte = nearest(above[at], scale, 0, 15) | nearest(above[at + RUN / 2], scale, 0, 15) << 4;
        }
    }

    #[inline(always)]
    fn decode(block: &[u8], _run: usize) -> [f32; RUN] {
        let [scale, minimum] =
            [0, 4].map(|start| f32::from_le_bytes(std::array::from_fn(|at| block[start + at])));
        nibbles(&block[QUANTS..]).map(|quant| f32::from(quant) * scale - minimum)
    }

    #[inline(always)]
    unsafe fn unpack<L: Lanes>(blocks: Blocks, mut visit: impl FnMut(Group<L>)) {
        let [scale, minimum, ..] = blocks.words::<L>(0);
        let words = blocks.nibbles::<L>(QUANTS);
        visit(Group { scale: L::as_floats(scale), minimum: L::as_floats(minimum), words });
    }
}

unsafe fn prepare(a: Matrix<f32>, [rows, depth]: [usize; 2], to: *mut u8, _: Isa) {
    (0..rows).for_each(|row| to.cast::<f32>().add(row * depth).copy_from_nonoverlapping(a.at(row, 0), depth));
}

unsafe fn multiply(left: *const u8, right: *const u8, c: Matrix<f32>, sizes: [usize; 3], isa: Isa) {
    with_lanes!(isa, L => unscaled::multiply::<Q4F32, L>(left, right, c, sizes));
}

/// Each word is an f32.
impl<L: Lanes> Scheme<L> for Q4F32 {
    const BYTES: usize = Self::ENCODING.bytes;
    const WORDS: usize = RUN;
    const ROOM: usize = RUN;

    #[inline(always)]
    unsafe fn unpack(blocks: Blocks, mut visit: impl FnMut(L::Words)) {
        let [scale, minimum, ..] = blocks.words::<L>(0);
        let (scale, least) = (L::as_floats(scale), L::as_floats(L::xor(minimum, L::splat(i32::MIN))));
        let packed = blocks.words::<L>(QUANTS);
        for half in 0..2 {
            for &word in &packed {
                for byte in 0..4 {
                    let quant = L::to_floats(L::field(word, -(8 * byte + 4 * half), 15));
                    visit(L::as_words(L::Simd::mul_add(quant, scale, least)));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn start(_: *const i32, _: usize) -> i32 {
        0
    }

    #[inline(always)]
    unsafe fn add_product(sums: L::Words, weights: L::Words, input: L::Words) -> L::Words {
        L::as_words(L::Simd::mul_add(L::as_floats(weights), L::as_floats(input), L::as_floats(sums)))
    }

    #[inline(always)]
    unsafe fn add(a: L::Words, b: L::Words) -> L::Words {
        L::as_words(L::Simd::add(L::as_floats(a), L::as_floats(b)))
    }

    #[inline(always)]
    unsafe fn finish(sums: L::Words) -> Floats<L> {
        L::as_floats(sums)
    }
}

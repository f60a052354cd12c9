//! Whole numbers from -128 to 127, as ONNX's integer products have them. A byte stands for `byte - 128`.
//!
//! The other operand must hold such numbers too. Each sum is exact, and is rounded once, to f32.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function has the requirement that `Lanes` or `Dots` states")]

use super::integer::unscaled::{self, Scheme};
use super::integer::{Blocks, Floats, Lanes, RUN, with_lanes};
use super::{Codec, Dots};
use crate::backend::cpu::Isa;
use crate::backend::cpu::operands::Matrix;
use crate::ir::Encoding;

pub(super) const CODEC: Codec = Codec {
    encoding: Encoding { name: "whole_bytes", values: RUN, bytes: RUN },
    encode: |values, block| {
        block.iter_mut().zip(values).for_each(|(byte, value)| *byte = (value + 128.5) as u8)
    },
    value: |block, at| decode_byte(block[at]),
    gpu_source: r"
struct whole_bytes {
    static const int VALUES = 32, BYTES = 32, ZERO = 128, BITS = 8;
    template <class B> static DEVICE Quants quants(B block, u32 at) { return {block.word(at), 1.0f, 0.0f}; }
};
",
    decode,
    dots: Dots { takes_many_rows: true, prepared_bytes: ROOM * size_of::<i32>(), prepare, multiply },
};

/// In words: a run in 16 bits, and room for the start of the row's sums.
const ROOM: usize = RUN / 2 + 1;

fn decode_byte(byte: u8) -> f32 {
    f32::from(byte) - 128.0
}

unsafe fn decode(from: *const u8, first: usize, len: usize, to: *mut f32, _: Isa) {
    (0..len).for_each(|at| to.add(at).write(decode_byte(*from.add(first + at))));
}

/// A row becomes its bytes, or 16 bits for each where products of bytes would saturate. What takes the weights' 128 out
/// of its sums follows.
unsafe fn prepare(a: Matrix<f32>, [rows, depth]: [usize; 2], to: *mut u8, isa: Isa) {
    /// Adding it leaves a whole number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let (saturates, is_signed) = with_lanes!(isa, L => (L::SATURATES, L::SIGNED));
    let prepared = Matrix::row_major(to.cast::<i32>(), depth / RUN * ROOM);
    isa.vectorize(
        #[inline(always)]
        |_| {
            for row in 0..rows {
                let values = std::slice::from_raw_parts(a.at(row, 0), depth);
                let whole = |value: f32| (value + ROUNDER).to_bits() as i8;
                let words = prepared.at(row, 0);
                let mut sum = 0;
                if saturates {
                    for (at, four) in values.as_chunks::<4>().0.iter().enumerate() {
                        let [a, b, c, d] = [whole(four[0]), whole(four[1]), whole(four[2]), whole(four[3])];
                        words.cast::<[i16; 4]>().add(at).write([a.into(), c.into(), b.into(), d.into()]);
                        sum += i32::from(a) + i32::from(b) + i32::from(c) + i32::from(d);
                    }
                } else {
                    for (byte, &value) in
                        std::slice::from_raw_parts_mut(words.cast(), depth).iter_mut().zip(values)
                    {
                        *byte = whole(value);
                        sum += i32::from(whole(value));
                    }
                }
                words.add(depth / if saturates { 2 } else { 4 }).write(if is_signed {
                    0
                } else {
                    sum.wrapping_mul(-128)
                });
            }
        },
    );
}

unsafe fn multiply(left: *const u8, right: *const u8, c: Matrix<f32>, sizes: [usize; 3], isa: Isa) {
    with_lanes!(isa, L => unscaled::multiply::<WholeBytes, L>(left, right, c, sizes));
}

struct WholeBytes;

impl<L: Lanes> Scheme<L> for WholeBytes {
    const BYTES: usize = RUN;
    const WORDS: usize = if L::SATURATES { RUN / 2 } else { RUN / 4 };
    const ROOM: usize = ROOM;

    #[inline(always)]
    unsafe fn unpack(blocks: Blocks, mut visit: impl FnMut(L::Words)) {
        let words = blocks.run::<L>(0);
        for &word in &words {
            if L::SATURATES {
                visit(L::field(word, 0, 0x00ff_00ff));
                visit(L::field(word, -8, 0x00ff_00ff));
            } else {
                visit(if L::SIGNED { L::xor(word, L::splat(i32::from_le_bytes([0x80; 4]))) } else { word });
            }
        }
    }

    #[inline(always)]
    unsafe fn start(row: *const i32, runs: usize) -> i32 {
        *row.add(runs * <Self as Scheme<L>>::WORDS)
    }

    #[inline(always)]
    unsafe fn add_product(sums: L::Words, weights: L::Words, input: L::Words) -> L::Words {
        if L::SATURATES {
            L::add_pairs(sums, weights, input)
        } else {
            L::add_products::<false>(sums, weights, input)
        }
    }

    #[inline(always)]
    unsafe fn add(a: L::Words, b: L::Words) -> L::Words {
        L::add(a, b)
    }

    #[inline(always)]
    unsafe fn finish(sums: L::Words) -> Floats<L> {
        L::to_floats(sums)
    }
}

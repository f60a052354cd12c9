//! GGUF's formats, in which a weight is `scale * (quant - zero) - minimum` for a small whole `quant`. Products with them
//! are taken in integers, for any number of rows.
//!
//! The weights stay as a file has them. A format only says how to unpack a block of each of some columns into the lanes
//! of vectors, and one set of kernels does the rest.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function has the requirement that `Codec` or `Dots` states")]

mod inputs;
pub(super) mod lanes;
mod levels;
mod product;
pub(super) mod unscaled;

use half::f16;
use inputs::Inputs;
pub(super) use lanes::{Floats, Lanes};
pub(super) use levels::Levels;

use super::{Codec, Dots};
use crate::backend::cpu::Isa;
use crate::backend::cpu::operands::Matrix;
use crate::ir::Encoding;

/// The values that share a scale in the left operand. Every block is whole runs.
pub(super) const RUN: usize = 32;

pub(super) trait Format {
    const ENCODING: Encoding;
    /// The values that share a scale: a run, or half of one.
    const GROUP: usize = RUN;
    /// The quant that stands for 0, as `unpack` gives it to lanes that are not `SIGNED`.
    const ZERO: i32;
    const HAS_MINIMUM: bool = false;
    /// Whether a group's products fit an i16. Otherwise the quants take whole bytes.
    const IS_SMALL: bool = true;
    /// See `Codec`.
    const GPU_SOURCE: &str;

    fn encode(values: &[f32], block: &mut [u8]);

    /// The definition: the values of one run of a block.
    fn decode(block: &[u8], run: usize) -> [f32; RUN];

    /// Visits the groups of one block of each column, in order. Mark it `#[inline(always)]`.
    unsafe fn unpack<L: Lanes>(blocks: Blocks, visit: impl FnMut(Group<L>));
}

/// One block for each lane.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    first: *const u8,
    stride: usize,
}

impl Blocks {
    /// The 16 bytes from `offset` on.
    #[inline(always)]
    pub unsafe fn words<L: Lanes>(self, offset: usize) -> [L::Words; 4] {
        L::transposed(self.first, self.stride, offset)
    }

    /// The 32 bytes from `offset` on.
    #[inline(always)]
    pub unsafe fn run<L: Lanes>(self, offset: usize) -> [L::Words; 8] {
        let [a, b, c, d] = self.words::<L>(offset);
        let [e, f, g, h] = self.words::<L>(offset + 16);
        [a, b, c, d, e, f, g, h]
    }

    /// The run that the halves of the 16 bytes from `offset` on make, as `nibbles` gives it.
    #[inline(always)]
    pub unsafe fn nibbles<L: Lanes>(self, offset: usize) -> [L::Words; 8] {
        let packed = self.words::<L>(offset);
        let mut words = [packed[0]; 8];
        for at in 0..4 {
            words[at] = L::field(packed[at], 0, 0x0f0f_0f0f);
            words[at + 4] = L::field(packed[at], -4, 0x0f0f_0f0f);
        }
        words
    }
}

/// The weights of each column that share a scale.
#[repr(C)]
pub(super) struct Group<L: Lanes> {
    pub scale: Floats<L>,
    pub minimum: Floats<L>,
    /// Four quants each. Half a run takes the first half.
    pub words: [L::Words; RUN / 4],
}

/// The low halves of the first 16 bytes, and then their high ones.
#[inline(always)]
pub(super) fn nibbles(bytes: &[u8]) -> [u8; RUN] {
    let mut halves = [0; RUN];
    for (at, &byte) in bytes[..RUN / 2].iter().enumerate() {
        halves[at] = byte & 15;
        halves[at + RUN / 2] = byte >> 4;
    }
    halves
}

#[inline(always)]
pub(super) fn f16_at(block: &[u8], offset: usize) -> f32 {
    f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32()
}

/// Stores a scale, and gives it as it is stored.
pub(super) fn put_f16(block: &mut [u8], offset: usize, value: f32) -> f32 {
    block[offset..offset + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    f16_at(block, offset)
}

/// The first value of the greatest magnitude. NaN is greater than any, so that it makes its block's scale NaN.
pub(super) fn extreme(values: &[f32]) -> f32 {
    let greater =
        |best: f32, &next: &f32| if next.abs().to_bits() > best.abs().to_bits() { next } else { best };
    values.iter().fold(0.0, greater)
}

/// The nearest quant up to `max_quant`.
#[inline(always)]
pub(super) fn nearest(value: f32, scale: f32, zero: u8, max_quant: u8) -> u8 {
    if scale == 0.0 { zero } else { ((value * scale.recip() + (f32::from(zero) + 0.5)) as u8).min(max_quant) }
}

pub(super) const fn codec<F: Format>() -> Codec {
    Codec {
        encoding: F::ENCODING,
        encode: F::encode,
        value: |block, at| F::decode(block, at / RUN)[at % RUN],
        gpu_source: F::GPU_SOURCE,
        decode: decode::<F>,
        dots: Dots {
            takes_many_rows: true,
            prepared_bytes: F::ENCODING.values / RUN * size_of::<Inputs>(),
            prepare: prepare::<F>,
            multiply: multiply::<F>,
        },
    }
}

unsafe fn decode<F: Format>(from: *const u8, first: usize, len: usize, to: *mut f32, isa: Isa) {
    let Encoding { values, bytes, .. } = F::ENCODING;
    isa.vectorize(
        #[inline(always)]
        |_| {
            let mut at = first;
            while at < first + len {
                let block = std::slice::from_raw_parts(from.add(at / values * bytes), bytes);
                let run = F::decode(block, at % values / RUN);
                let some = (RUN - at % RUN).min(first + len - at);
                match some {
                    RUN => to.add(at - first).cast::<[f32; RUN]>().write(run),
                    _ => to.add(at - first).copy_from_nonoverlapping(run[at % RUN..].as_ptr(), some),
                }
                at += some;
            }
        },
    );
}

/// Evaluates `$body` with `$L` standing for the best lanes that go with `$isa` on this CPU.
macro_rules! with_lanes {
    ($isa:expr, $L:ident => $body:expr) => {{
        use $crate::backend::encoding::integer::lanes;
        with_lanes!($isa, $L => $body;
            "x86_64" Avx512 if is_x86_feature_detected!("avx512vnni") => lanes::x86::Avx512<true>,
            "x86_64" Avx512 if true => lanes::x86::Avx512<false>,
            "x86_64" Avx2 if is_x86_feature_detected!("avxvnni") => lanes::x86::Avx2<true>,
            "x86_64" Avx2 if true => lanes::x86::Avx2<false>,
            "aarch64" Neon if std::arch::is_aarch64_feature_detected!("dotprod") => lanes::arm::Dot,
        )
    }};
    ($isa:expr, $L:ident => $body:expr; $($arch:literal $set:ident if $has:expr => $lanes:ty,)*) => {
        match $isa.set() {
            $(#[cfg(target_arch = $arch)]
            crate::backend::InstructionSet::$set if $has => {
                type $L = $lanes;
                $body
            })*
            _ => {
                type $L = lanes::Portable;
                $body
            }
        }
    };
}
pub(super) use with_lanes;

unsafe fn prepare<F: Format>(a: Matrix<f32>, sizes: [usize; 2], to: *mut u8, isa: Isa) {
    // Whole bytes are signed in a file, and some lanes take them so.
    let zero = if with_lanes!(isa, L => L::SIGNED) && !F::IS_SMALL { 0 } else { F::ZERO };
    inputs::quantize(a, sizes, to.cast(), (zero, F::GROUP < RUN), isa);
}

unsafe fn multiply<F: Format>(
    left: *const u8,
    right: *const u8,
    c: Matrix<f32>,
    sizes: [usize; 3],
    isa: Isa,
) {
    with_lanes!(isa, L => product::multiply::<F, L>(left.cast(), right, c, sizes));
}

//! The formats of quantized weights. A new one is a file here, and a row of `CODECS`.

#![allow(clippy::upper_case_acronyms, reason = "the formats have GGUF's names")]

mod integer;
mod iq4;
mod mxfp4;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_f32;
mod q4_k;
mod q6_k;
mod q8;
mod q8_0;
mod whole_bytes;

use rayon::prelude::*;

use super::cpu::Isa;
use super::cpu::operands::Matrix;
use crate::error::Result;
use crate::ir::Encoding;
use crate::memory::try_zeros;

const CODECS: &[&Codec] = &[
    &q8::CODEC,
    &integer::codec::<q8_0::Q8_0>(),
    &integer::codec::<q4_0::Q4_0>(),
    &integer::codec::<q4_0::Q4_1>(),
    &integer::codec::<q4_0::Q5_0>(),
    &integer::codec::<q4_0::Q5_1>(),
    &integer::codec::<q2_k::Q2K>(),
    &integer::codec::<q3_k::Q3K>(),
    &integer::codec::<q4_k::Q4K>(),
    &integer::codec::<q4_k::Q5K>(),
    &integer::codec::<q6_k::Q6K>(),
    &integer::codec::<iq4::IQ4NL>(),
    &integer::codec::<iq4::IQ4XS>(),
    &integer::codec::<mxfp4::MXFP4>(),
    &integer::codec::<q4_f32::Q4F32>(),
    &q4_f32::EXACT,
    &whole_bytes::CODEC,
];

/// All that any device knows of an encoding.
pub struct Codec {
    pub encoding: Encoding,
    /// From the values of one block to its bytes.
    encode: fn(&[f32], &mut [u8]),
    /// The definition: one value of a block, by its position.
    pub(super) value: fn(&[u8], usize) -> f32,
    /// The same for a GPU: a struct with the encoding's name, as `quantized.cuh` describes it.
    pub(super) gpu_source: &'static str,
    /// `(blocks, first, len, to, isa)` decodes `len` values from the `first` on. They must be there, and have room.
    pub(super) decode: unsafe fn(*const u8, usize, usize, *mut f32, Isa),
    pub(super) dots: Dots,
}

/// The CPU's dot products of rows of f32 with rows of blocks. Each requires matrices of the sizes that it is given.
pub(super) struct Dots {
    /// Otherwise it serves only a few rows, and for more the weights are decoded as they are packed.
    pub takes_many_rows: bool,
    /// What `prepare` makes of the values of the left operand that meet one block.
    pub prepared_bytes: usize,
    /// `(left, [rows, depth], prepared, isa)`, once for all tasks. `prepared` is aligned to a cache line.
    pub prepare: unsafe fn(Matrix<f32>, [usize; 2], *mut u8, Isa),
    /// `(prepared rows, rows of blocks, c, [rows, depth, cols], isa)`, where neither operand has gaps.
    pub multiply: unsafe fn(*const u8, *const u8, Matrix<f32>, [usize; 3], Isa),
}

impl Codec {
    pub fn named(name: &str) -> Option<&'static Self> {
        CODECS.iter().copied().find(|codec| codec.encoding.name == name)
    }

    pub fn of(encoding: Encoding) -> &'static Self {
        Self::named(encoding.name).expect("every encoding comes from the table")
    }

    /// `values` are whole blocks.
    pub fn encode_all(&self, values: &[f32]) -> Result<Vec<u8>> {
        /// The blocks that are worth a task of their own.
        const TASK: usize = 1024;
        let Encoding { values: len, bytes, .. } = self.encoding;
        let mut encoded = try_zeros(values.len() / len * bytes)?;
        let blocks = values.par_chunks_exact(len).zip(encoded.par_chunks_exact_mut(bytes));
        blocks.with_min_len(TASK).for_each(|(values, block)| (self.encode)(values, block));
        Ok(encoded)
    }
}

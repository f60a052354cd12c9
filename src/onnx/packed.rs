//! Quantized matrices, which are laid out for our kernels once, when a file is opened.

use std::sync::Arc;

use super::element::ElementType;
use super::origin::Origin;
use super::value::Edge;
use crate::backend::{Array, Codec};
use crate::error::Result;
use crate::graph::{Node, Weights};
use crate::ir::DType;
use crate::memory::try_zeros;

/// The values of a block, in both encodings here.
const RUN: usize = 32;

/// The attribute that has the packed weights of a `MatMulNBits`. A file that has it itself is refused.
pub(super) const PACKED: &str = "packed";

#[derive(Clone)]
pub(super) enum Packed {
    Bytes(Arc<ByteMatrix>),
    /// Of a `MatMulNBits`.
    Nibbles(Weights),
}

impl Packed {
    pub fn origin(&self) -> Origin {
        match self {
            Self::Bytes(matrix) => Origin::Bytes(matrix.clone()),
            Self::Nibbles(weights) => Origin::Weights(weights.clone()),
        }
    }
}

fn weights(blocks: Vec<u8>, rows: usize, encoding: &str) -> Weights {
    let encoding = Codec::named(encoding).expect("the backend has it").encoding;
    let shape = [rows, blocks.len() / rows / encoding.bytes, encoding.bytes];
    Weights { node: Node::from_array(Array::from_vec(blocks, &shape), None), encoding: Some(encoding) }
}

/// `x` times the transpose of `weights`, whose rows may be padded to whole blocks.
pub(super) fn padded_product(x: &Node, weights: &Weights) -> Node {
    let last = x.rank() - 1;
    match weights.shape()[1] - x.shape()[last] {
        0 => weights.product(x, true),
        missing => weights.product(&x.pad(last, 0, missing, &Node::constant(0.0, &[], x.dtype())), true),
    }
}

/// A matrix `[depth, cols]` of INT8 or UINT8. It is held with a sign, so UINT8 less 128.
pub(super) struct ByteMatrix {
    pub depth: usize,
    /// The transpose, cut along the depth so that f32 holds every sum over a part.
    parts: Vec<Weights>,
    /// Of each column, as i32 and as f32.
    sums: [Node; 2],
    offset: f64,
}

/// What is taken off a value of this type to give it a sign.
fn offset_of(element_type: ElementType) -> f64 {
    if element_type == ElementType::U8 { 128.0 } else { 0.0 }
}

impl ByteMatrix {
    pub fn new(bytes: &[u8], [depth, cols]: [usize; 2], element_type: ElementType) -> Result<Self> {
        const MAX_MAGNITUDES: u64 = (1 << f32::MANTISSA_DIGITS) / 128;
        let flip = if element_type == ElementType::U8 { 0x80 } else { 0 };
        let (mut sums, mut magnitudes) = (vec![0i32; cols], vec![0u64; cols]);
        let mut starts = vec![0];
        for (run, rows) in bytes.chunks(RUN * cols).enumerate() {
            if magnitudes.iter().any(|&so_far| so_far + 128 * RUN as u64 > MAX_MAGNITUDES) {
                starts.push(run * RUN);
                magnitudes.fill(0);
            }
            for row in rows.chunks(cols) {
                for ((sum, magnitude), byte) in sums.iter_mut().zip(&mut magnitudes).zip(row) {
                    let value = (byte ^ flip).cast_signed();
                    *sum = sum.wrapping_add(value.into());
                    *magnitude += u64::from(value.unsigned_abs());
                }
            }
        }
        starts.push(depth);
        let mut parts = Vec::new();
        for bounds in starts.windows(2) {
            let width = (bounds[1] - bounds[0]).next_multiple_of(RUN);
            let mut blocks = try_zeros(cols * width)?;
            for (run, rows) in bytes[bounds[0] * cols..bounds[1] * cols].chunks(RUN * cols).enumerate() {
                for (col, column) in blocks.chunks_mut(width).enumerate() {
                    for (to, row) in column[run * RUN..].iter_mut().zip(rows.chunks(cols)) {
                        *to = row[col] ^ flip ^ 0x80;
                    }
                }
            }
            parts.push(weights(blocks, cols, "whole_bytes"));
        }
        let floats: Vec<f32> = sums.iter().map(|&sum| sum as f32).collect();
        let sums = [Array::from_vec(sums, &[cols]), Array::from_vec(floats, &[cols])]
            .map(|it| Node::from_array(it, None));
        Ok(Self { depth, parts, sums, offset: offset_of(element_type) })
    }

    /// The matrix as the file has it, in f32.
    pub fn values(&self) -> Node {
        let parts: Vec<Node> = self.parts.iter().map(Weights::decoded).collect();
        Node::concat(&parts.iter().collect::<Vec<_>>(), 1).narrow(1, 0, self.depth).t().add(self.offset)
    }

    /// `(x - x_zero) * (self - zero)` in `dtype`, which is i32 or f32, for bytes `x` whose last axis is the depth.
    /// The zero points are of that type too: one for `x`, and one for all columns or for each.
    pub fn product(&self, x: &Edge, x_zero: Option<Node>, zero: Option<Node>, dtype: DType) -> Node {
        let (last, x_offset) = (x.shape().len() - 1, offset_of(x.element_type()));
        let signed = x.as_floats().sub(x_offset);
        let less = |offset: f64, zero: Option<Node>| match zero {
            Some(zero) => Some(zero.neg().add(offset)),
            None => (offset != 0.0).then(|| Node::constant(offset, &[], dtype)),
        };
        let mut start = 0;
        let mut products = Vec::new();
        for part in &self.parts {
            let len = part.shape()[1].min(self.depth - start);
            let own = if len == self.depth { signed.clone() } else { signed.fixed_narrow(last, start, len) };
            products.push(padded_product(&own, part).cast(dtype));
            start += len;
        }
        let mut y = products.into_iter().reduce(|sum, part| sum.add(part)).expect("there is a part");
        // The operands are `signed + x_shift` and `self + shift`.
        let x_shift = less(x_offset, x_zero);
        if let Some(x_shift) = &x_shift {
            y = y.add(x_shift.mul(&self.sums[usize::from(dtype.is_float())]));
        }
        if let Some(shift) = less(self.offset, zero) {
            let mut row_sums = signed.cast(dtype).sum(&[last]).cast(dtype);
            if let Some(x_shift) = &x_shift {
                row_sums = row_sums.add(x_shift.mul(self.depth as f64));
            }
            y = y.add(row_sums.mul(shift));
        }
        y
    }
}

/// The weights of a `MatMulNBits` with 4 bits, from its `quants`, in which a byte holds two neighbours. Each `block` of
/// them, a multiple of 32, has a scale and a zero point. The product's input is rounded to 8 bits unless it `is_exact`.
pub(super) fn nibbles(
    quants: &[u8],
    [scales, zeros]: [&[f32]; 2],
    [rows, depth, block]: [usize; 3],
    is_exact: bool,
) -> Result<Weights> {
    const BYTES: usize = 8 + RUN / 2;
    let (runs, blocks_in_row) = (depth.div_ceil(RUN), depth.div_ceil(block));
    let mut packed = try_zeros(rows * runs * BYTES)?;
    for (at, to) in packed.chunks_mut(BYTES).enumerate() {
        let (row, first) = (at / runs, at % runs * RUN);
        let own = row * blocks_in_row + first / block;
        to[..4].copy_from_slice(&scales[own].to_le_bytes());
        to[4..8].copy_from_slice(&(zeros[own] * scales[own]).to_le_bytes());
        let from = &quants[(own * block + first % block) / 2..][..RUN / 2];
        let quant = |at: usize| from[at / 2] >> (at % 2 * 4) & 15;
        for (at, byte) in to[8..].iter_mut().enumerate() {
            *byte = quant(at) | quant(at + RUN / 2) << 4;
        }
    }
    Ok(weights(packed, rows, if is_exact { "q4_f32_exact" } else { "q4_f32" }))
}

//! Weights of a few bits, with a scale and a zero point for each block along a row.

use super::{refuse, with_bias};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::DType;
use crate::onnx::call::Call;
use crate::onnx::element::ElementType;
use crate::onnx::ops::Outputs;
use crate::onnx::ops::checked::{self, indices, one, raw, require, reshape};
use crate::onnx::origin::Origin;
use crate::onnx::packed::{PACKED, padded_product};

fn bits(call: &Call) -> Result<usize> {
    let bits = call.count("bits", Some(4))?;
    require(matches!(bits, 2 | 4 | 8), format_args!("{bits} bits are not implemented")).map(|()| bits)
}

/// The first `len` numbers of each row of bytes, as f32. A byte's lowest bits come first.
fn unpacked(bytes: &Node, bits: usize, len: usize) -> Result<Node> {
    require(bytes.dtype() == DType::U8 && bytes.rank() > 0, "its packed values are no bytes")?;
    let last = bytes.rank() - 1;
    let held = bytes.shape()[last] * 8 / bits;
    require(held >= len, format_args!("a row has {held} packed values, and needs {len}"))?;
    let wide = bytes.cast(DType::U32).unsqueeze(last + 1);
    let fields: Vec<Node> =
        (0..8).step_by(bits).map(|shift| wide.div(f64::from(1 << shift)).rem(f64::from(1 << bits))).collect();
    let all = Node::concat(&fields.iter().collect::<Vec<_>>(), last + 1).reshape(&bytes.resized(last, held));
    Ok(all.narrow(last, 0, len).cast(DType::F32))
}

/// `(quants - zeros) * scales`, where the last two have a value for each `block` along the last axis.
fn dequantized(quants: &Node, [scales, zeros]: [&Node; 2], block: usize) -> Result<Node> {
    let last = quants.rank() - 1;
    let len = quants.shape()[last];
    let spread = |x: &Node| -> Result<Node> {
        let x = reshape(&x.cast(DType::F32), &quants.resized(last, len.div_ceil(block)))?;
        Ok(x.repeat(last, block.min(len), true).narrow(last, 0, len))
    };
    Ok(quants.sub(spread(zeros)?).mul(spread(scales)?))
}

/// The transposed right operand of a `MatMulNBits`, whose sizes have been checked.
pub(in crate::onnx) struct BlockedMatrix {
    pub rows: usize,
    pub depth: usize,
    pub bits: usize,
    pub block: usize,
    /// Bytes, with whole blocks for each row.
    pub quants: Node,
    /// Both are f32, for each row and block.
    pub scales: Node,
    pub zeros: Node,
}

impl BlockedMatrix {
    pub fn of(call: &Call) -> Result<Self> {
        require(call.optional(4).is_none(), "`g_idx` is not implemented")?;
        let (rows, depth, bits) = (call.count("N", None)?, call.count("K", None)?, bits(call)?);
        let block = call.count("block_size", None)?;
        require(block >= 16 && block.is_power_of_two(), "`block_size` must be a power of two, from 16 on")?;
        let blocks = depth.div_ceil(block);
        let quants = reshape(call.node(1)?, &[rows, blocks * block * bits / 8])?;
        require(quants.dtype() == DType::U8, "its weights are no bytes")?;
        let zeros = match call.optional(3) {
            None => Node::constant(f64::from(1 << (bits - 1)), &[rows, blocks], DType::F32),
            Some(zeros) if zeros.dtype().is_float() => reshape(zeros, &[rows, blocks])?.cast(DType::F32),
            Some(zeros) => unpacked(&reshape(zeros, &[rows, (blocks * bits).div_ceil(8)])?, bits, blocks)?,
        };
        let scales = reshape(call.real(2)?, &[rows, blocks])?.cast(DType::F32);
        Ok(Self { rows, depth, bits, block, quants, scales, zeros })
    }
}

pub(super) fn matmul(call: &Call) -> Result<Outputs> {
    refuse(call, &[], 6)?;
    let (x, depth) = (call.real(0)?, call.count("K", None)?);
    require(
        x.shape().last() == Some(&depth),
        format_args!("its input is {:?}, and `K` is {depth}", x.shape()),
    )?;
    let y = match call.tensor(PACKED)?.map(|edge| edge.origin) {
        Some(Origin::Weights(packed)) => padded_product(&x.cast(DType::F32), &packed),
        _ => {
            let BlockedMatrix { bits, block, quants, scales, zeros, .. } = BlockedMatrix::of(call)?;
            let matrix = dequantized(&unpacked(&quants, bits, depth)?, [&scales, &zeros], block)?;
            checked::matmul(&x.cast(DType::F32), &matrix.t())?
        }
    };
    one(with_bias(call, &y, 5)?.cast(x.dtype()))
}

/// Rows of a table. Only those are decoded.
pub(super) fn gather(call: &Call) -> Result<Outputs> {
    let (table, [rows, _]) = call.ranked(0)?;
    let is_usual = call.axis("gather_axis", 0, 2)? == 0 && call.axis("quantize_axis", 1, 2)? == 1;
    require(is_usual, "other axes than rows that are quantized along their length are not implemented")?;
    let (index, block, bits) =
        (indices(call.node(1)?, rows)?, call.count("block_size", Some(128))?, bits(call)?);
    // The rows are taken from the bytes, so that nothing widens the whole table.
    let chosen = |at: usize| -> Result<Node> {
        let edge = call.edge(at)?;
        require(
            edge.shape().len() == 2 && edge.shape()[0] == rows,
            format_args!("its input {at} has other rows"),
        )?;
        match edge.stored_bytes().filter(|_| edge.narrow_type().is_some()) {
            Some(bytes) => Ok(edge.element_type().values_of(&raw(bytes).gather_rows(&raw(&index))?)),
            None => raw(edge.node()).gather_rows(&raw(&index)),
        }
    };
    // UINT8 holds several values, where UINT4 and INT4 are one each.
    let is_packed = call.edge(0)?.element_type() == ElementType::U8;
    let width = if is_packed { table.shape()[1] * 8 / bits } else { table.shape()[1] };
    let values = |at, len| {
        if is_packed { unpacked(&chosen(at)?, bits, len) } else { Ok(chosen(at)?.cast(DType::F32)) }
    };
    let scales = chosen(2)?;
    let zeros = match call.optional(3) {
        Some(_) => values(3, width.div_ceil(block))?,
        None => Node::constant(
            if is_packed { f64::from(1 << (bits - 1)) } else { 0.0 },
            scales.shape(),
            DType::F32,
        ),
    };
    one(dequantized(&values(0, width)?, [&scales, &zeros], block)?.cast(call.real(2)?.dtype()))
}

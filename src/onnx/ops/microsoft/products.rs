//! Products with what stood around them.

use super::with_bias;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Dims};
use crate::onnx::call::Call;
use crate::onnx::ops::Outputs;
use crate::onnx::ops::checked::{self, one};
use crate::onnx::ops::quantize::{Quantized, quantized_dynamically};

pub(super) fn fused(call: &Call) -> Result<Outputs> {
    let operand = |at: usize, side: &str| -> Result<Node> {
        let mut x = call.real(at)?.clone();
        let rank = x.rank();
        // The first axis is then that of the rows.
        if call.flag(&format!("transBatch{side}"), false)? && rank > 2 {
            x = x.permute(&(1..rank - 1).chain([0, rank - 1]).collect::<Dims>());
        }
        Ok(if call.flag(&format!("trans{side}"), false)? && rank > 1 { x.t() } else { x })
    };
    one(checked::matmul(&operand(0, "A")?, &operand(1, "B")?)?.mul(call.number("alpha", 1.0)?))
}

pub(super) fn dynamic(call: &Call) -> Result<Outputs> {
    let x = call.real(0)?;
    let [bytes, scale, zero] = quantized_dynamically(&x.cast(DType::F32));
    let left = Quantized { bytes: &bytes, zero: Some(&zero) };
    let y = left.scaled_matmul(Quantized::of(call, 1, 3)?, [scale.node(), call.real(2)?])?;
    one(with_bias(call, &y, 4)?.cast(x.dtype()))
}

pub(super) fn to_float(call: &Call) -> Result<Outputs> {
    let y = Quantized::of(call, 0, 4)?
        .scaled_matmul(Quantized::of(call, 1, 5)?, [call.real(2)?, call.real(3)?])?;
    one(with_bias(call, &y, 6)?.cast(call.node(2)?.dtype()))
}

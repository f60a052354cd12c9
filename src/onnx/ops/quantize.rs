//! Linear quantization, and the products of what has been quantized.

use smallvec::smallvec;

use super::Outputs;
use super::checked::{self, beside, binary, by_channel, one, require, reshape};
use super::reduce::extreme;
use super::window::convolved;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Binary, DType, Dims, Reduction, Unary};
use crate::onnx::call::Call;
use crate::onnx::element::ElementType;
use crate::onnx::origin::Origin;
use crate::onnx::value::Edge;

/// The input at `at`, which has one value for all of `x`, for each place along an axis, or for each block of those.
fn spread(call: &Call, at: usize, x: &Node) -> Result<Node> {
    let Some(given) = call.optional(at) else { return Ok(Node::constant(0.0, &[], x.dtype())) };
    if given.len() == 1 {
        return Ok(given.reshape(&[]).cast(x.dtype()));
    }
    let axis = call.axis("axis", 1, x.rank())?;
    let len = x.shape()[axis];
    if call.int("block_size")?.unwrap_or(0) == 0 {
        let shape: Dims = (axis..x.rank()).map(|other| if other == axis { len } else { 1 }).collect();
        return reshape(&given.cast(x.dtype()), &shape);
    }
    let block = call.count("block_size", None)?.min(len.max(1));
    let given = reshape(given, &x.resized(axis, len.div_ceil(block)))?;
    beside(&given.repeat(axis, block, true).narrow(axis, 0, len), x)
}

/// The nearest integers of `element_type` to `steps + zero`.
pub(super) fn rounded(steps: &Node, zero: &Node, element_type: ElementType) -> Edge {
    let (low, high) = element_type.range();
    let floats = steps.cast(DType::F32).unary(Unary::Round).add(zero.cast(DType::F32)).max(low).min(high);
    let mut edge = Edge::typed(&floats, element_type);
    edge.origin = Origin::Whole(floats);
    edge
}

fn output_type(call: &Call, default: ElementType) -> Result<ElementType> {
    call.int("output_dtype")?.filter(|&number| number != 0).map_or(Ok(default), ElementType::of)
}

pub(super) fn quantize(call: &Call) -> Result<Outputs> {
    let to = output_type(call, call.edge(2).map_or(ElementType::U8, Edge::element_type))?;
    let is_known = !to.is_native() && to != ElementType::F8E8M0 || to == ElementType::U8;
    require(is_known, format_args!("quantizing to {to} is not implemented"))?;
    let precision = call.int("precision")?.filter(|&number| number != 0);
    let x = call.node(0)?.cast(precision.map_or(Ok(call.real(1)?.dtype()), ElementType::native)?);
    require(x.dtype().is_float(), "it divides only floats")?;
    let steps = x.div(spread(call, 1, &x)?).cast(DType::F32);
    let zero = spread(call, 2, &steps)?;
    Ok(smallvec![match to.dtype().is_float() {
        true => Edge::typed(&to.convert(&steps.add(zero), call.flag("saturate", true)?), to),
        false => rounded(&steps, &zero, to),
    }])
}

pub(super) fn dequantize(call: &Call) -> Result<Outputs> {
    let dtype = output_type(call, call.real(1)?.dtype().into())?.dtype();
    let x = call.edge(0)?.as_floats();
    one(x.sub(spread(call, 2, &x)?).mul(spread(call, 1, &x)?).cast(dtype))
}

/// `x` as UINT8, with the scale and the zero point that its range asks for.
pub(super) fn quantized_dynamically(x: &Node) -> [Edge; 3] {
    // Row by row first, so that this joins the kernel that computes the rows, such as a norm.
    let axes = x.all_axes();
    let of_all = |op| extreme(&extreme(x, &axes[axes.len().saturating_sub(1)..], op), &axes, op).reshape(&[]);
    let [low, high] = [Reduction::Min, Reduction::Max].map(of_all);
    let (low, high) = (low.min(0.0), high.max(0.0));
    let span = high.sub(&low);
    let scale = span.div(255.0).except_where(&span.eq(0.0), 1.0);
    let zero = rounded(&low.neg().div(&scale), &scale.zeros_like(), ElementType::U8);
    [rounded(&x.div(&scale), &zero.as_floats(), ElementType::U8), scale.into(), zero]
}

pub(super) fn quantize_dynamically(call: &Call) -> Result<Outputs> {
    Ok(quantized_dynamically(call.real(0)?).into_iter().collect())
}

/// A tensor of bytes, with its zero point.
#[derive(Clone, Copy)]
pub(super) struct Quantized<'a> {
    pub bytes: &'a Edge,
    pub zero: Option<&'a Edge>,
}

impl<'a> Quantized<'a> {
    pub fn of(call: &Call<'a>, at: usize, zero: usize) -> Result<Self> {
        let bytes = call.edge(at)?;
        let element_type = bytes.element_type();
        let is_byte = matches!(element_type, ElementType::U8 | ElementType::I8);
        require(is_byte, format_args!("it is not implemented for {element_type}"))?;
        Ok(Self { bytes, zero: call.edge(zero).ok() })
    }

    /// In `dtype`, and with `shape` if it is a list.
    fn zero(self, dtype: DType, shape: &[usize]) -> Result<Option<Node>> {
        self.zero.map(|zero| laid_out(&zero.as_floats().cast(dtype), shape)).transpose()
    }

    /// Less the zero point.
    pub fn centred(self, dtype: DType, zero_shape: &[usize]) -> Result<Node> {
        let x = self.bytes.as_floats().cast(dtype);
        self.zero(dtype, zero_shape)?.map_or_else(|| Ok(x.clone()), |zero| binary(Binary::Sub, &x, &zero))
    }

    /// The shape of a list with a value for each row of a matrix, and that of one for each column.
    fn rows(self) -> [usize; 2] {
        [self.bytes.shape().iter().rev().nth(1).copied().unwrap_or(1), 1]
    }

    fn cols(self) -> [usize; 1] {
        [self.bytes.shape().last().copied().unwrap_or(1)]
    }

    /// The product without the zero points, in f32, or exactly in i32. It is fast if `right` is a constant.
    fn matmul(self, right: Self, dtype: DType) -> Result<Node> {
        let (left_zero, right_zero) = (self.zero(dtype, &self.rows())?, right.zero(dtype, &right.cols())?);
        if let Origin::Bytes(matrix) = &right.bytes.origin
            && self.bytes.shape().last() == Some(&matrix.depth)
            && left_zero.as_ref().is_none_or(|zero| zero.rank() == 0)
            && right_zero.as_ref().is_none_or(|zero| zero.rank() == 0 || zero.shape() == right.cols())
        {
            return Ok(matrix.product(self.bytes, left_zero, right_zero, dtype));
        }
        let real = if dtype.is_float() { dtype } else { DType::F64 };
        Ok(checked::matmul(&self.centred(real, &self.rows())?, &right.centred(real, &right.cols())?)?
            .cast(dtype))
    }

    /// The same in f32, with the scales of both. Their product would be a kernel of its own, so each is applied in turn.
    pub fn scaled_matmul(self, right: Self, [left_scale, right_scale]: [&Node; 2]) -> Result<Node> {
        let y = self.matmul(right, DType::F32)?;
        let y = binary(Binary::Mul, &y, &laid_out(&right_scale.cast(DType::F32), &right.cols())?)?;
        binary(Binary::Mul, &y, &laid_out(&left_scale.cast(DType::F32), &self.rows())?)
    }
}

/// A scale or a zero point: one number, a list that takes `shape`, or a tensor that has its shape already.
fn laid_out(x: &Node, shape: &[usize]) -> Result<Node> {
    match x.rank() {
        _ if x.len() == 1 => Ok(x.reshape(&[])),
        1 => reshape(x, shape),
        _ => Ok(x.clone()),
    }
}

pub(super) fn matmul_integer(call: &Call) -> Result<Outputs> {
    one(Quantized::of(call, 0, 2)?.matmul(Quantized::of(call, 1, 3)?, DType::I32)?)
}

/// The result of a `QLinear` operator, whose scale and zero point are its inputs 6 and 7.
fn requantized(call: &Call, y: &Node) -> Result<Outputs> {
    let [scale, zero] = [call.real(6)?, call.node(7)?].map(|x| beside(x, y));
    Ok(smallvec![rounded(&y.div(scale?), &zero?, Quantized::of(call, 7, 7)?.bytes.element_type())])
}

pub(super) fn matmul(call: &Call) -> Result<Outputs> {
    let (left, right) = (Quantized::of(call, 0, 2)?, Quantized::of(call, 3, 5)?);
    requantized(call, &left.scaled_matmul(right, [call.real(1)?, call.real(4)?])?)
}

/// The sums of a convolution of bytes, in floats of `dtype`.
fn convolution(call: &Call, x: Quantized, filters: Quantized, dtype: DType) -> Result<Node> {
    let sizes = filters.bytes.shape().iter().enumerate();
    let by_filter: Dims = sizes.map(|(axis, &size)| if axis == 0 { size } else { 1 }).collect();
    convolved(call, &x.centred(dtype, &[])?, &filters.centred(dtype, &by_filter)?)
}

/// The exact sums take f64. A cast to f32, which is what follows in a model, gets those of the fast kernels.
pub(super) fn conv_integer(call: &Call) -> Result<Outputs> {
    let (x, filters) = (Quantized::of(call, 0, 2)?, Quantized::of(call, 1, 3)?);
    let mut sums = Edge::from(convolution(call, x, filters, DType::F64)?.cast(DType::I32));
    sums.origin = Origin::Whole(convolution(call, x, filters, DType::F32)?.unary(Unary::Round));
    Ok(smallvec![sums])
}

pub(super) fn conv(call: &Call) -> Result<Outputs> {
    let (x, filters) = (Quantized::of(call, 0, 2)?, Quantized::of(call, 3, 5)?);
    let mut y = convolution(call, x, filters, DType::F32)?.unary(Unary::Round);
    if let Some(bias) = call.optional(8) {
        y = y.add(by_channel(bias, &y)?);
    }
    let scales = call.real(4)?;
    let scales = if scales.len() == 1 { beside(scales, &y)? } else { by_channel(scales, &y)? };
    requantized(call, &y.mul(beside(call.real(1)?, &y)?.mul(scales)))
}

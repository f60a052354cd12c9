//! Operators that put the contents of windows back into images.

use super::Outputs;
use super::checked::{indices, one, raw, require, reshape};
use super::window::{kernel, settings};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Dims, count};
use crate::onnx::call::Call;
use crate::onnx::tensors::checked_shape;

pub(super) fn max_unpool(call: &Call) -> Result<Outputs> {
    let (x, kernel) = (call.node(0)?, kernel(call)?);
    let settings = settings(call, x, &kernel)?;
    let size = |axis: usize| settings[axis].spread(x.shape()[2 + axis], kernel[axis], 0);
    let shape = match call.int_input(2)? {
        Some(shape) => checked_shape(&shape)?,
        None => checked_shape(
            &x.shape()[..2].iter().copied().chain((0..kernel.len()).map(size)).collect::<Dims>(),
        )?,
    };
    let targets = indices(&reshape(call.node(1)?, &[x.len()])?, 0)?;
    let zeros = raw(&Node::constant(0.0, &[count(&shape)], x.dtype()));
    one(zeros.scatter(0, &raw(&targets), &raw(&x.reshape(&[x.len()])), None)?.reshape(&shape))
}

/// Where windows overlap, their values are added.
pub(super) fn columns_to_image(call: &Call) -> Result<Outputs> {
    let (columns, [batch, rows, blocks]) = call.ranked(0)?;
    require(columns.dtype() != DType::Bool, "it is not implemented for bool")?;
    let (sizes, kernel) = (checked_shape(&call.list(1)?)?, checked_shape(&call.list(2)?)?);
    let (axes, taps) = (kernel.len(), count(&kernel));
    let channels = rows / taps.max(1);
    let shape = checked_shape(&[&[batch, channels], &sizes[..]].concat())?;
    let settings = settings(call, &Node::constant(0.0, &shape, columns.dtype()), &kernel)?;
    let windows: Dims = (0..axes).map(|axis| settings[axis].windows(sizes[axis], kernel[axis])).collect();
    let padded = checked_shape(&(0..axes).map(|axis| settings[axis].padded(sizes[axis])).collect::<Dims>())?;
    checked_shape(&[batch, channels, count(&padded)])?;
    require(
        channels * taps == rows && count(&windows) == blocks && blocks > 0,
        format_args!("the shape {:?} does not hold {windows:?} windows of {kernel:?}", columns.shape()),
    )?;
    // The pixel of the padded image that each tap of each window lies on.
    let mut pixels = Node::iota(&padded, DType::I64);
    for (axis, along) in settings.iter().enumerate() {
        pixels = pixels.unfold(axis, windows[axis], kernel[axis], along.stride, along.dilation);
    }
    let pixels = pixels.reshape(&[blocks, taps]).t().reshape(&[taps * blocks]);
    let zeros = raw(&Node::constant(0.0, &[batch * channels, count(&padded)], columns.dtype()));
    let values = columns.reshape(&[batch * channels, taps * blocks]);
    let mut y = zeros
        .index_add(1, &raw(&pixels), &raw(&values))?
        .reshape(&[&[batch, channels], &padded[..]].concat());
    for (axis, along) in settings.iter().enumerate() {
        y = y.narrow(2 + axis, along.before, sizes[axis]);
    }
    one(y)
}

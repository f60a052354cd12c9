//! Convolution and pooling.

use super::Outputs;
use super::checked::{all, by_channel, concat, one, places, raw, require, same_type};
use super::movement::{padded, zero};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Dims, Pool, Reduction, count};
use crate::onnx::call::Call;
use crate::onnx::tensors::checked_shape;
use crate::shape::describe::Settings;

/// A list of `len` numbers, none of which is below their `default`.
fn numbers(call: &Call, attribute: &str, len: usize, default: usize) -> Result<Dims> {
    let Some(given) = call.ints(attribute)? else { return Ok(std::iter::repeat_n(default, len).collect()) };
    let is_valid =
        given.len() == len && given.iter().all(|number| (default as i64..1 << 31).contains(number));
    require(
        is_valid,
        format_args!("`{attribute}` must be {len} numbers from {default} on, but is {given:?}"),
    )?;
    Ok(given.iter().map(|&number| number as usize).collect())
}

/// Padding of `total`, whose odd element goes where `auto_pad` says.
fn shared_out(total: i64, auto_pad: &str) -> [i64; 2] {
    let less = total.div_euclid(2);
    if auto_pad == "SAME_UPPER" { [less, total - less] } else { [total - less, less] }
}

fn auto_pad(call: &Call) -> Result<&'static str> {
    call.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
}

fn reach(kernel: usize, dilation: usize) -> usize {
    kernel.saturating_sub(1).saturating_mul(dilation).saturating_add(1)
}

/// For each axis of `x` after its channels.
pub(super) fn settings(call: &Call, x: &Node, kernel: &[usize]) -> Result<Vec<Settings>> {
    let axes = kernel.len();
    let fits = x.rank() == axes + 2
        && (1..=3).contains(&axes)
        && kernel.iter().all(|size| (1..1 << 31).contains(size));
    require(fits, format_args!("a kernel of {kernel:?} is not implemented for the shape {:?}", x.shape()))?;
    let [strides, dilations] = [numbers(call, "strides", axes, 1)?, numbers(call, "dilations", axes, 1)?];
    let (margins, auto_pad) = (numbers(call, "pads", 2 * axes, 0)?, auto_pad(call)?);
    let ceil = call.flag("ceil_mode", false)? && auto_pad == "NOTSET";
    let along = |axis: usize| {
        let (size, stride, dilation) = (x.shape()[2 + axis], strides[axis], dilations[axis]);
        let [before, after] = match auto_pad {
            "NOTSET" => [margins[axis], margins[axes + axis]],
            "VALID" => [0, 0],
            same => {
                let needed = size.div_ceil(stride).saturating_sub(1) * stride + reach(kernel[axis], dilation);
                shared_out(needed.saturating_sub(size) as i64, same).map(|margin| margin as usize)
            }
        };
        Settings { stride, before, after, dilation, ceil }
    };
    Ok((0..axes).map(along).collect())
}

pub(super) fn convolved(call: &Call, x: &Node, weight: &Node) -> Result<Node> {
    same_type(x, weight)?;
    let settings = settings(call, x, weight.shape().get(2..).unwrap_or_default())?;
    raw(x).convolve("Conv", &raw(weight), &settings, call.count("group", Some(1))?)
}

fn with_bias(y: Node, bias: Option<&Node>) -> Result<Node> {
    bias.map_or_else(|| Ok(y.clone()), |bias| Ok(y.add(by_channel(bias, &y)?)))
}

pub(super) fn conv(call: &Call) -> Result<Outputs> {
    one(with_bias(convolved(call, call.real(0)?, call.node(1)?)?, call.optional(2))?)
}

pub(super) fn conv_transpose(call: &Call) -> Result<Outputs> {
    let (x, weight) = (call.real(0)?, call.node(1)?);
    same_type(x, weight)?;
    let given = settings(call, x, weight.shape().get(2..).unwrap_or_default())?;
    let axes = given.len();
    let whole: Vec<Settings> =
        given.iter().map(|along| Settings::new(along.stride, 0, along.dilation)).collect();
    let groups = call.count("group", Some(1))?;
    let mut y = raw(x).convolve_transposed("ConvTranspose", &raw(weight), &whole, &vec![0; axes], groups)?;
    let extra = numbers(call, "output_padding", axes, 0)?;
    let wanted = call
        .ints("output_shape")?
        .map(|shape| checked_shape(&shape[shape.len().saturating_sub(axes)..]))
        .transpose()?;
    let auto_pad = auto_pad(call)?;
    for (axis, along) in given.iter().enumerate() {
        let same = auto_pad.starts_with("SAME").then(|| x.shape()[2 + axis] * along.stride);
        let [before, after] = match wanted.as_ref().and_then(|wanted| wanted.get(axis).copied()).or(same) {
            // What is missing is added at the end.
            Some(size) => match (y.shape()[2 + axis] + extra[axis]) as i64 - size as i64 {
                excess @ 0.. => shared_out(excess, auto_pad),
                lack => [0, lack],
            },
            None => [along.before as i64, along.after as i64],
        };
        y = padded(&y, 2 + axis, [-before, extra[axis] as i64 - after], "constant", &zero(&y))?;
    }
    one(with_bias(y, call.optional(2))?)
}

pub(super) fn causal_conv(call: &Call) -> Result<Outputs> {
    let (x, [batch, channels, len]) = call.ranked(0)?;
    let (weight, [_, _, kernel]) = call.ranked(1)?;
    same_type(call.real(0)?, weight)?;
    let dilation = call.count("dilation", Some(1))?;
    let history = checked_shape(&[batch, channels, reach(kernel, dilation) - 1])?;
    let past = call.optional(3).cloned().unwrap_or_else(|| Node::constant(0.0, &history, x.dtype()));
    require(past.shape() == &history[..], format_args!("its state must have the shape {history:?}"))?;
    let all_samples = concat(&[&past, x], 2)?;
    let state = all_samples.narrow(2, len, history[2]);
    if x.len() == 0 {
        return all([x.clone(), state]);
    }
    let y = raw(&all_samples.widened()).convolve(
        "Conv",
        &raw(&weight.widened()),
        &[Settings::new(1, 0, dilation)],
        channels,
    )?;
    let y = with_bias(y, call.optional(2))?;
    let y = if call.choice("activation", &["none", "silu", "swish"])? == "none" { y } else { y.silu() };
    all([y.cast(x.dtype()), state])
}

pub(super) fn kernel(call: &Call) -> Result<Dims> {
    checked_shape(call.ints("kernel_shape")?.unwrap_or_default())
}

/// Our pools take padding of up to half a window, so any more is written out, as `filler`.
fn pooled(call: &Call, x: &Node, pool: Pool, filler: f64) -> Result<Node> {
    let kernel = kernel(call)?;
    let mut settings = settings(call, x, &kernel)?;
    let mut x = x.clone();
    for (axis, along) in settings.iter_mut().enumerate() {
        if along.before.max(along.after) > kernel[axis] / 2 {
            let size = x.shape()[2 + axis];
            let windows = along.windows(size, kernel[axis]);
            // Without the window that would start in the padding after the axis.
            along.ceil &= windows > Settings { ceil: false, ..*along }.windows(size, kernel[axis]);
            let margins = [along.before, along.after].map(|margin| margin as i64);
            x = padded(&x, 2 + axis, margins, "constant", &Node::constant(filler, &[], x.dtype()))?;
            (along.before, along.after) = (0, 0);
        }
    }
    raw(&x).pool("pool", pool, &kernel, &settings)
}

/// The sum of each window, in which padding counts as 0.
fn window_sums(call: &Call, x: &Node) -> Result<Node> {
    let windows = unfolded(call, x, 0.0)?;
    Ok(windows.sum(&windows.all_axes()[x.rank()..]).reshape(&windows.shape()[..x.rank()]))
}

/// `[batch, channels, windows.., taps..]`
fn unfolded(call: &Call, x: &Node, filler: f64) -> Result<Node> {
    let kernel = kernel(call)?;
    let counts = pooled(call, &Node::constant(0.0, x.shape(), DType::F32), Pool::Max, 0.0)?;
    checked_shape(&[counts.shape(), &kernel].concat())?;
    settings(call, x, &kernel)?.iter().enumerate().try_fold(x.clone(), |x, (axis, along)| {
        let windows = counts.shape()[2 + axis];
        let needed = (windows - 1) * along.stride + reach(kernel[axis], along.dilation);
        let after = needed.saturating_sub(along.before + x.shape()[2 + axis]);
        let x = padded(
            &x,
            2 + axis,
            [along.before as i64, after as i64],
            "constant",
            &Node::constant(filler, &[], x.dtype()),
        )?;
        Ok(x.unfold(2 + axis, windows, kernel[axis], along.stride, along.dilation))
    })
}

pub(super) fn average_pool(call: &Call) -> Result<Outputs> {
    let x = call.real(0)?;
    let means = pooled(call, &x.widened(), Pool::Average, 0.0)?;
    let kernel = kernel(call)?;
    let settings = settings(call, x, &kernel)?;
    let counts_padding = call.flag("count_include_pad", false)?;
    for (axis, along) in settings.iter().enumerate() {
        // ONNX's own tests count the taps beyond the padding, and ONNX Runtime and PyTorch do not. Either answer would be
        // wrong for some files.
        let last_start = means.shape()[2 + axis].saturating_sub(1) * along.stride;
        let overhangs = last_start + along.reach(kernel[axis]) > along.padded(x.shape()[2 + axis]);
        require(
            !(counts_padding && along.ceil && overhangs),
            "`ceil_mode` with `count_include_pad` is not implemented for a window that reaches beyond the padding, \
             since runtimes divide it differently; export the model without one of the two",
        )?;
    }
    let is_padded = settings.iter().any(|along| along.before + along.after > 0);
    if counts_padding || !is_padded {
        return one(means.cast(x.dtype()));
    }
    let ones = Node::constant(1.0, &[&[1, 1], &x.shape()[2..]].concat(), means.dtype());
    one(means.div(pooled(call, &ones, Pool::Average, 0.0)?).cast(x.dtype()))
}

pub(super) fn lp_pool(call: &Call) -> Result<Outputs> {
    let (x, order) = (call.real(0)?, call.count("p", Some(2))? as f64);
    one(window_sums(call, &x.widened().abs().pow(order))?.pow(order.recip()).cast(x.dtype()))
}

pub(super) fn max_pool(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let real = if x.dtype().is_float() { x.clone() } else { x.cast(DType::F32) };
    let maxima = pooled(call, &real, Pool::Max, f64::NEG_INFINITY)?.cast(x.dtype());
    if !call.wants(1) {
        return one(maxima);
    }
    // Each element's number: through the planes in order, and within one along the rows or the columns.
    let mut axes: Dims = (2..x.rank()).collect();
    if call.flag("storage_order", false)? {
        axes.reverse();
    }
    let number = |number: Node, axis: usize| number.mul(x.shape()[axis] as f64).add(places(x, axis));
    let numbers = [0, 1].into_iter().chain(axes).fold(Node::constant(0.0, &[], DType::I64), number);
    let taps =
        |windows: Node| windows.regroup(x.rank()..windows.rank(), &[count(&windows.shape()[x.rank()..])]);
    let winners = taps(unfolded(call, &real, f64::NEG_INFINITY)?).position_of(Reduction::Max, &[x.rank()]);
    let numbers = raw(&taps(unfolded(call, &numbers, 0.0)?)).gather(-1, &raw(&winners))?;
    all([maxima.clone(), numbers.reshape(maxima.shape())])
}

/// `formula` is given the axes of positions.
pub(super) fn global_pool(call: &Call, formula: impl FnOnce(&Node, &[usize]) -> Node) -> Result<Outputs> {
    let x = call.real(0)?;
    raw(x).axis("pool", 1)?;
    one(x.in_wide_type(|x| formula(x, &x.all_axes()[2..])))
}

//! Fourier transforms and mel filters. A signal's last axis has its real part, and perhaps its imaginary one.

use super::Outputs;
use super::checked::{one, raw, require, reshape, same_type};
use super::movement::{padded, zero};
use crate::backend::Array;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::DType;
use crate::memory::try_collect;
use crate::onnx::call::{Call, fail, position};
use crate::onnx::element::ElementType;
use crate::onnx::tensors::checked_shape;

/// The real part, and the imaginary part if there is one.
fn parts(x: &Node) -> Result<(Node, Option<Node>)> {
    let part = |at| x.narrow(x.rank() - 1, at, 1).squeeze(&[x.rank() - 1]);
    match x.shape() {
        [_, .., 1] => Ok((part(0), None)),
        [_, .., 2] => Ok((part(0), Some(part(1)))),
        other => fail(format_args!("a signal must end in an axis of 1 or 2, but has the shape {other:?}")),
    }
}

fn from_parts(parts: &[Node]) -> Node {
    let last = parts[0].rank();
    let parts: Vec<Node> = parts.iter().map(|part| part.unsqueeze(last)).collect();
    Node::concat(&parts.iter().collect::<Vec<_>>(), last)
}

/// `x` with zeros after it, or cut short, so that `axis` has the size `len`.
fn with_length(x: &Node, axis: usize, len: usize) -> Result<Node> {
    padded(x, axis, [0, len as i64 - x.shape()[axis] as i64], "constant", &zero(x))
}

/// A length or a step, which is the input at `at`.
fn length(call: &Call, at: usize, default: Option<usize>) -> Result<usize> {
    let len = call.one_int(at, default.map(|len| len as i64))?;
    require(len > 0, format_args!("its input {at} must be at least 1, but is {len}"))?;
    Ok(checked_shape(&[len])?[0])
}

fn transformed(x: &Node, axis: usize, is_inverse: bool, is_one_sided: bool) -> Result<[Node; 2]> {
    match parts(x)? {
        (re, None) if is_one_sided => raw(&re).rfft(axis as isize),
        _ if is_one_sided => fail("a one-sided transform needs a real signal"),
        (re, im) => raw(&re).fft(&raw(&im.unwrap_or_else(|| re.zeros_like())), axis as isize, is_inverse),
    }
}

pub(super) fn dft(call: &Call) -> Result<Outputs> {
    let (x, dtype) = (call.real(0)?, call.node(0)?.dtype());
    let axis = if call.opset < 20 { call.int("axis")?.unwrap_or(1) } else { call.one_int(2, Some(-2))? };
    let axis = position(axis, x.rank())?;
    require(axis + 1 < x.rank(), "its last axis cannot be transformed")?;
    let (is_inverse, is_one_sided) = (call.flag("inverse", false)?, call.flag("onesided", false)?);
    let size = x.shape()[axis];
    if !(is_inverse && is_one_sided) {
        let signal = with_length(x, axis, length(call, 1, Some(size))?)?;
        // ONNX's tests want the bins that are 0 within 1e-7, however large the others are.
        let signal = if is_inverse { signal } else { signal.cast(DType::F64) };
        return one(from_parts(&transformed(&signal, axis, is_inverse, is_one_sided)?).cast(dtype));
    }
    let len = length(call, 1, Some(2 * size.saturating_sub(1)))?;
    let (re, Some(im)) = parts(&with_length(x, axis, len / 2 + 1)?)? else {
        return fail("a one-sided inverse needs a complex spectrum");
    };
    one(from_parts(&[raw(&re).irfft(&raw(&im), axis as isize, len)?]))
}

pub(super) fn stft(call: &Call) -> Result<Outputs> {
    let x = call.real(0)?;
    // PyTorch exports a real signal without its last axis.
    let x = if x.rank() == 2 { x.unsqueeze(2) } else { x.clone() };
    let &[batch, samples, parts] = x.shape() else { return fail("its signal must have 2 or 3 axes") };
    let window = call.optional(2);
    let (step, len) = (length(call, 1, None)?, length(call, 3, Some(window.map_or(samples, Node::len)))?);
    require(len <= samples, format_args!("a frame of {len} is longer than its signal of {samples}"))?;
    let count = (samples - len) / step + 1;
    checked_shape(&[batch, count, len, parts, 2])?;
    let mut frames = x.widened().unfold(1, count, len, step.min(samples), 1).t();
    if let Some(window) = window {
        same_type(&x, window)?;
        frames = frames.mul(reshape(window, &[len, 1])?.widened());
    }
    let [re, im] = transformed(&frames, 2, false, call.flag("onesided", true)?)?;
    // PyTorch exports a phase as a formula that gives -pi for its pi, or NaN, where the imaginary part is exactly 0, as the
    // first bin's is. Vocoders such as Kokoro's rely on ONNX Runtime's rounding errors, which keep it from being that.
    let nudge = Node::constant(f32::MIN_POSITIVE.into(), &[], im.dtype()).only_where(&im.eq(0.0), 0.0);
    one(from_parts(&[re, im.add(nudge)]).cast(x.dtype()))
}

pub(super) fn mel_weights(call: &Call) -> Result<Outputs> {
    let (bands, len, rate) = (length(call, 0, None)?, length(call, 1, None)?, length(call, 2, None)?);
    let shape = checked_shape(&[len / 2 + 1, bands])?;
    let bin_of = |hertz: f64| ((len + 1) as f64 * hertz / rate as f64).floor();
    // Mels up to a factor, which cancels.
    let mels = |at: usize| match call.float_input(at)?.as_deref() {
        Some(&[hertz]) if (0.0..shape[0] as f64).contains(&bin_of(hertz)) => Ok((hertz / 700.0).ln_1p()),
        _ => fail(format_args!("its input {at} must be one frequency, from 0 to half of the sample rate")),
    };
    let (low, high) = (mels(3)?, mels(4)?);
    require(low <= high, "its lower edge is above its upper one")?;
    // ONNX divides by the number of corners, so the last one falls a step short of the upper edge.
    let corner = |at: usize| bin_of(700.0 * (low + (high - low) * at as f64 / (bands + 2) as f64).exp_m1());
    let corners =
        Node::from_array(Array::from_vec(try_collect((0..bands + 2).map(corner))?, &[bands + 2]), None);
    let [left, peak, right] = [0, 1, 2].map(|first| corners.narrow(0, first, bands));
    let bins = Node::iota(&[shape[0], 1], DType::I64).cast(DType::F64);
    let rising = bins.sub(&left).div(peak.sub(&left).max(1.0));
    let falling = right.sub(&bins).div(right.sub(&peak).max(1.0));
    let weights = bins.lt(&peak).select(&rising, &falling).max(0.0).except_where(&bins.eq(&peak), 1.0);
    one(weights.cast(ElementType::native(call.int("output_datatype")?.unwrap_or(1))?))
}

//! Resize's ways to lay the new axes over the old ones. The graph interpolates.

use std::panic::Location;

use smallvec::smallvec;

use super::Outputs;
use super::checked::require;
use crate::backend::Array;
use crate::error::Result;
use crate::graph::{Filter, Kernel, Node};
use crate::ir::{DType, Unary};
use crate::memory::try_collect;
use crate::onnx::call::{Call, fail, positions};
use crate::onnx::tensors::checked_shape;
use crate::onnx::value::Edge;

#[derive(Clone, Copy)]
struct Axis {
    old: usize,
    new: usize,
    scale: f64,
    /// The shares of the old axis at which a crop begins and ends.
    crop: [f64; 2],
}

impl Axis {
    /// Where on the old axis an element of the new one lies.
    fn source(self, at: usize, mapping: &str) -> f64 {
        let (at, old, new) = (at as f64, self.old as f64, self.new as f64);
        let [first, last] = self.crop.map(|share| share * (old - 1.0));
        let by_centers = (at + 0.5) / self.scale - 0.5;
        match mapping {
            "align_corners" | "pytorch_half_pixel" if self.new == 1 => 0.0,
            "align_corners" => at * (old - 1.0) / (new - 1.0),
            "asymmetric" => at / self.scale,
            "tf_half_pixel_for_nn" => by_centers + 0.5,
            "tf_crop_and_resize" if self.new == 1 => (first + last) / 2.0,
            "tf_crop_and_resize" => first + at * (last - first) / (new - 1.0),
            "half_pixel_symmetric" => by_centers + old / 2.0 * (1.0 - new / (self.scale * old)),
            _ => by_centers,
        }
    }
}

/// Whether it is an Upsample, or the Resize of opset 10. Those have only scales, and start both axes at their first element.
fn is_upsample(call: &Call) -> bool {
    call.opset < 11 || call.step.operator == "Upsample"
}

fn scales(call: &Call) -> Result<Option<Vec<f64>>> {
    match call.floats("scales")? {
        Some(scales) => Ok(Some(scales.iter().copied().map(f64::from).collect())),
        None => call.float_input(if is_upsample(call) { 1 } else { 2 }),
    }
}

/// Those that change, with their numbers.
fn axes(call: &Call, x: &Node) -> Result<Vec<(usize, Axis)>> {
    let chosen = call.ints("axes")?.map_or_else(|| Ok(x.all_axes()), |axes| positions(axes, x.rank()))?;
    let old: Vec<f64> = chosen.iter().map(|&axis| x.shape()[axis] as f64).collect();
    let (scales, new): (Vec<f64>, Vec<f64>) = match (scales(call)?, call.float_input(3)?) {
        (Some(scales), None) if scales.len() == old.len() => scales
            .iter()
            .zip(&old)
            .map(|(&scale, &old)| (scale, f64::from((scale as f32 * old as f32).floor())))
            .unzip(),
        (None, Some(sizes)) if sizes.len() == old.len() => {
            let ratios = sizes.iter().zip(&old).map(|(new, old)| new / old);
            let common =
                match call.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])? {
                    "not_larger" => ratios.clone().reduce(f64::min),
                    "not_smaller" => ratios.clone().reduce(f64::max),
                    _ => None,
                };
            ratios
                .map(|own| common.unwrap_or(own))
                .zip(&old)
                .map(|(scale, old)| (scale, (scale * old).round()))
                .unzip()
        }
        _ => return fail("it needs either a scale or a size for each axis"),
    };
    let crops = call.float_input(1)?.filter(|crops| crops.len() == 2 * old.len());
    let mut shape: Vec<i64> = x.shape().iter().map(|&size| size as i64).collect();
    let mut axes = Vec::new();
    for (at, &axis) in chosen.iter().enumerate() {
        let crop = crops.as_ref().map_or([0.0, 1.0], |crops| [crops[at], crops[old.len() + at]]);
        let is_kept = new[at] == old[at] && (scales[at] == 1.0 && crop == [0.0, 1.0] || old[at] == 0.0);
        let is_valid =
            scales[at] > 0.0 && scales[at].is_finite() && (1.0..=u32::MAX.into()).contains(&old[at]);
        require(
            is_kept || is_valid,
            format_args!("an axis of {} cannot be scaled by {}", old[at], scales[at]),
        )?;
        shape[axis] = new[at] as i64;
        checked_shape(&shape)?;
        axes.extend((!is_kept).then_some((
            axis,
            Axis { old: old[at] as usize, new: new[at] as usize, scale: scales[at], crop },
        )));
    }
    Ok(axes)
}

fn vector(values: Vec<f64>) -> Node {
    let len = values.len();
    Node::from_array(Array::from_vec(values, &[len]), None)
}

fn nearest(call: &Call, x: &Node, axis: usize, scale: f64, sources: &[f64]) -> Result<Node> {
    let round: fn(f64) -> f64 =
        match call.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])? {
            _ if is_upsample(call) && scale < 1.0 => f64::ceil,
            _ if is_upsample(call) => f64::floor,
            "round_prefer_floor" => |place| (place - 0.5).ceil(),
            "round_prefer_ceil" => |place| (place + 0.5).floor(),
            "floor" => f64::floor,
            _ => f64::ceil,
        };
    // In f32, which takes away the error of a scale such as a third.
    let places = try_collect(sources.iter().map(|&place| round(f64::from(place as f32)) as u32))?;
    let places = Node::from_array(Array::from_vec(places, &[sources.len()]), None);
    Ok(x.sample_nearest(axis, &places, Location::caller()))
}

fn interpolated(
    call: &Call,
    x: &Node,
    axis: usize,
    sizes: Axis,
    sources: &Node,
    kernel: Kernel,
) -> Result<Node> {
    let stretch =
        if call.flag("antialias", false)? { sizes.scale.recip().clamp(1.0, sizes.old as f64) } else { 1.0 };
    let filter = Filter { kernel, stretch, excludes_outside: call.flag("exclude_outside", false)? };
    checked_shape(&x.resized(axis, sizes.new.saturating_mul(filter.taps())))?;
    let real = if x.dtype().is_float() { x.widened() } else { x.cast(DType::F64) };
    Ok(real.interpolate(axis, &sources.cast(real.dtype()), filter, Location::caller()))
}

pub(super) fn resize(call: &Call) -> Result<Outputs> {
    const MAPPINGS: [&str; 7] = [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ];
    let x = call.node(0)?;
    let mapping = if is_upsample(call) {
        "asymmetric"
    } else {
        call.choice("coordinate_transformation_mode", &MAPPINGS)?
    };
    let kernel = match call.choice("mode", &["nearest", "linear", "cubic"])? {
        "linear" => Some(Kernel::Linear),
        "cubic" => Some(Kernel::Cubic(call.number("cubic_coeff_a", -0.75)?)),
        _ => None,
    };
    let mut y = x.clone();
    let mut outside = Vec::new();
    for (axis, sizes) in axes(call, x)? {
        let places = try_collect((0..sizes.new).map(|at| sizes.source(at, mapping)))?;
        let sources = vector(try_collect(places.iter().copied())?);
        y = match kernel {
            Some(kernel) => interpolated(call, &y, axis, sizes, &sources, kernel)?,
            None => nearest(call, &y, axis, sizes.scale, &places)?,
        };
        if mapping == "tf_crop_and_resize" {
            let is_outside = sources.lt(0.0).max(sources.gt(sizes.old as f64 - 1.0));
            outside.push(is_outside.regroup(1..1, &vec![1; x.rank() - 1 - axis]));
        }
    }
    let filler = call.number("extrapolation_value", 0.0)?;
    for is_outside in outside {
        y = y.except_where(&is_outside, filler);
    }
    let element_type = call.edge(0)?.element_type();
    if y.dtype().is_float() && !x.dtype().is_float() {
        // A cubic overshoots.
        let (low, high) = element_type.range();
        y = y.unary(Unary::Round).max(low).min(high);
    }
    Ok(smallvec![Edge::typed(&y, element_type)])
}

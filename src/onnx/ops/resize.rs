//! Resizing, one axis at a time: each element is a weighted sum of a few, whose places and weights are found here.

use super::Outputs;
use super::checked::{one, pick, require};
use crate::backend::{Array, try_collect};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Dims};
use crate::onnx::call::{Call, fail, positions};
use crate::onnx::tensors::checked_shape;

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

    fn clamped(self, place: f64) -> u32 {
        place.clamp(0.0, self.old as f64 - 1.0) as u32
    }
}

/// Those that change, with their numbers.
fn axes(call: &Call, x: &Node) -> Result<Vec<(usize, Axis)>> {
    let chosen = call.ints("axes")?.map_or_else(|| Ok(x.all_axes()), |axes| positions(axes, x.rank()))?;
    let old: Vec<f64> = chosen.iter().map(|&axis| x.shape()[axis] as f64).collect();
    let (scales, new): (Vec<f64>, Vec<f64>) = match (call.float_input(2)?, call.float_input(3)?) {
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

/// Values for the places along `axis`, in a shape that broadcasts to that of `x`.
fn along(values: Vec<f64>, sizes: &[usize], x: &Node, axis: usize) -> Node {
    let shape: Dims = sizes.iter().copied().chain((axis + sizes.len()..x.rank()).map(|_| 1)).collect();
    Node::from_array(Array::from_vec(values, &shape), None)
}

fn nearest(call: &Call, x: &Node, axis: usize, along: Axis, sources: &[f64]) -> Result<Node> {
    let round: fn(f64) -> f64 =
        match call.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])? {
            "round_prefer_floor" => |place| (place - 0.5).ceil(),
            "round_prefer_ceil" => |place| (place + 0.5).floor(),
            "floor" => f64::floor,
            _ => f64::ceil,
        };
    // In f32, which takes away the error of a scale such as a third.
    Ok(pick(
        x,
        axis,
        try_collect(sources.iter().map(|&place| along.clamped(round(f64::from(place as f32)))))?,
    ))
}

fn interpolated(
    call: &Call,
    x: &Node,
    axis: usize,
    sizes: Axis,
    sources: &[f64],
    is_cubic: bool,
) -> Result<Node> {
    let sharpness = call.number("cubic_coeff_a", -0.75)?;
    let filter = |distance: f64| match distance.abs() {
        far if !is_cubic => (1.0 - far).max(0.0),
        far @ ..=1.0 => ((sharpness + 2.0) * far - sharpness - 3.0) * far * far + 1.0,
        far @ ..2.0 => (((far - 5.0) * far + 8.0) * far - 4.0) * sharpness,
        _ => 0.0,
    };
    // Against aliasing, the filter widens as the axis shrinks.
    let squeeze =
        if call.flag("antialias", false)? { sizes.scale.clamp(1.0 / sizes.old as f64, 1.0) } else { 1.0 };
    let radius = (if is_cubic { 2.0 } else { 1.0 } / squeeze).ceil();
    let taps = 2 * radius as usize;
    let excludes = call.flag("exclude_outside", false)?;
    let place = |at: usize| sources[at / taps].floor() - radius + 1.0 + (at % taps) as f64;
    let weight = |at: usize| match excludes && !(0.0..sizes.old as f64).contains(&place(at)) {
        true => 0.0,
        false => filter((place(at) - sources[at / taps]) * squeeze),
    };
    let len = checked_shape(&x.resized(axis, sizes.new.saturating_mul(taps)))?[axis];
    let mut weights = try_collect((0..len).map(weight))?;
    for row in weights.chunks_mut(taps) {
        let total: f64 = row.iter().sum();
        row.iter_mut().for_each(|weight| *weight /= total);
    }
    let real = if x.dtype().is_float() { x.widened() } else { x.cast(DType::F64) };
    let points = pick(&real, axis, try_collect((0..len).map(|at| sizes.clamped(place(at))))?)
        .regroup(axis..axis + 1, &[sizes.new, taps]);
    let terms = points.mul(along(weights, &[sizes.new, taps], &points, axis).cast(real.dtype()));
    Ok(terms.sum(&[axis + 1]).squeeze(&[axis + 1]))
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
    let mapping = call.choice("coordinate_transformation_mode", &MAPPINGS)?;
    let mode = call.choice("mode", &["nearest", "linear", "cubic"])?;
    let mut y = x.clone();
    let mut outside = Vec::new();
    for (axis, sizes) in axes(call, x)? {
        let sources = try_collect((0..sizes.new).map(|at| sizes.source(at, mapping)))?;
        y = match mode {
            "nearest" => nearest(call, &y, axis, sizes, &sources)?,
            _ => interpolated(call, &y, axis, sizes, &sources, mode == "cubic")?,
        };
        if mapping == "tf_crop_and_resize" {
            let sources = along(sources, &[sizes.new], x, axis);
            outside.push(sources.lt(0.0).max(sources.gt(sizes.old as f64 - 1.0)));
        }
    }
    let filler = call.number("extrapolation_value", 0.0)?;
    let y = outside.iter().fold(y, |y, is_outside| y.except_where(is_outside, filler));
    let is_rounded = y.dtype().is_float() && !x.dtype().is_float();
    one(if is_rounded { y.unary(crate::ir::Unary::Round) } else { y }.cast(x.dtype()))
}

//! Operators that read images at places which the model computes.

use std::collections::BTreeMap;

use super::Outputs;
use super::checked::{self, by_channel, concat, one, pick, raw, require, reshape, same_type};
use super::taps::{Images, Interpolation, Padding};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Dims, Reduction, count};
use crate::onnx::call::{Call, fail};
use crate::onnx::tensors::checked_shape;

/// The numbers below `len`, along the axis `at` of `rank` axes.
fn counting(len: usize, at: usize, rank: usize, dtype: DType) -> Node {
    let shape: Dims = (0..rank).map(|axis| if axis == at { len } else { 1 }).collect();
    Node::iota(&shape, DType::I64).cast(dtype)
}

fn channels_second(y: &Node) -> Node {
    let last = y.rank() - 1;
    y.permute(&[0, last].into_iter().chain(1..last).collect::<Dims>())
}

pub(super) fn grid_sample(call: &Call) -> Result<Outputs> {
    let (x, grid) = (call.node(0)?, call.real(1)?);
    let dtype = if x.dtype().is_float() { x.dtype().wide() } else { DType::F64 };
    let images = Images::new(&x.cast(dtype))?;
    let (axes, last) = (x.rank() - 2, x.rank() - 1);
    let fits = grid.rank() == x.rank() && grid.shape()[0] == x.shape()[0] && grid.shape()[last] == axes;
    require(fits, format_args!("a grid of the shape {:?} does not fit {:?}", grid.shape(), x.shape()))?;
    checked_shape(&grid.resized(last, x.shape()[1]))?;
    let is_aligned = call.flag("align_corners", false)?;
    let interpolation = match call.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])? {
        "nearest" => Interpolation::Nearest,
        "cubic" | "bicubic" => Interpolation::Cubic,
        _ => Interpolation::Linear,
    };
    let padding = match call.choice("padding_mode", &["zeros", "border", "reflection"])? {
        "border" => Padding::Border,
        "reflection" => Padding::Reflection { at_centers: is_aligned },
        _ => Padding::Zeros,
    };
    // The grid lists the axes from the last, and runs from -1 to 1.
    let places = |axis: usize| {
        let size = x.shape()[2 + axis] as f64;
        let from_edge = grid.narrow(last, axes - 1 - axis, 1).squeeze(&[last]).cast(dtype).add(1.0);
        if is_aligned { from_edge.div(2.0).mul(size - 1.0) } else { from_edge.mul(size).sub(1.0).div(2.0) }
    };
    let places: Vec<Node> = (0..axes).map(places).collect();
    let y = images.sample(&counting(x.shape()[0], 0, last, DType::U32), &places, interpolation, padding);
    one(channels_second(&y).cast(x.dtype()))
}

pub(super) fn affine_grid(call: &Call) -> Result<Outputs> {
    let (_, [batch, axes, columns]) = call.ranked(0)?;
    let (theta, shape) = (call.real(0)?.widened(), checked_shape(&call.list(1)?)?);
    let fits = matches!(axes, 2 | 3) && columns == axes + 1 && shape.len() == axes + 2 && shape[0] == batch;
    require(fits, format_args!("matrices of the shape {:?} do not fit {shape:?}", theta.shape()))?;
    let is_aligned = call.flag("align_corners", false)?;
    let column = |at: usize| theta.narrow(2, at, 1).regroup(1..3, &[vec![1; axes], vec![axes]].concat());
    let mut grid = column(axes);
    for (axis, &size) in shape[2..].iter().enumerate() {
        let doubled = counting(size, 1 + axis, axes + 2, theta.dtype()).mul(2.0);
        let from_edge = if is_aligned {
            doubled.div(size.max(2) as f64 - 1.0)
        } else {
            doubled.add(1.0).div(size as f64)
        };
        grid = grid.add(from_edge.sub(1.0).mul(column(axes - 1 - axis)));
    }
    one(grid.cast(call.node(0)?.dtype()))
}

/// Regions of interest along one axis of the images.
struct Spans {
    starts: Node,
    bin_sizes: Node,
    bins: usize,
    size: usize,
}

impl Spans {
    /// How many samples each region takes in a bin, by default.
    fn adaptive_samples(&self) -> Result<Vec<u32>> {
        self.bin_sizes.ceil().max(0.0).cast(DType::U32).array()?.to_vec()
    }

    /// The places `[regions, bins, samples]` for the `chosen` regions, and whether each is near enough to count.
    fn places(&self, chosen: &[u32], samples: usize) -> (Node, Node) {
        let [starts, bin_sizes] = [&self.starts, &self.bin_sizes]
            .map(|all| pick(all, 0, chosen.to_vec()).reshape(&[chosen.len(), 1, 1]));
        let (bin, sample) =
            (counting(self.bins, 1, 3, starts.dtype()), counting(samples, 2, 3, starts.dtype()));
        let places = starts.add(bin.mul(&bin_sizes)).add(sample.add(0.5).mul(&bin_sizes).div(samples as f64));
        let counts = places.neg().le(1.0).min(places.le(self.size as f64));
        (places, counts)
    }
}

/// The rows and the columns.
fn spans(call: &Call, x: &Node) -> Result<[Spans; 2]> {
    let modes = if call.opset < 16 {
        ["output_half_pixel", "half_pixel"]
    } else {
        ["half_pixel", "output_half_pixel"]
    };
    let is_shifted = call.choice("coordinate_transformation_mode", &modes)? == "half_pixel";
    let corners = call.real(1)?.cast(x.dtype()).mul(call.number("spatial_scale", 1.0)?);
    let corners = if is_shifted { corners.sub(0.5) } else { corners };
    let along = |first: usize, attribute, size| {
        let [starts, ends] = [first, first + 2].map(|at| corners.narrow(1, at, 1).squeeze(&[1]));
        let lengths = if is_shifted { ends.sub(&starts) } else { ends.sub(&starts).max(1.0) };
        let bins = call.count(attribute, Some(1))?;
        Ok::<_, crate::Error>(Spans { starts, bin_sizes: lengths.div(bins as f64), bins, size })
    };
    Ok([along(1, "output_height", x.shape()[2])?, along(0, "output_width", x.shape()[3])?])
}

pub(super) fn roi_align(call: &Call) -> Result<Outputs> {
    let ((_, [batch, channels, _, _]), (_, [regions, corners])) = (call.ranked(0)?, call.ranked(1)?);
    require(corners == 4 && regions <= u32::MAX as usize, "its regions must be rows of four numbers")?;
    let x = call.real(0)?.widened();
    let (images, [rows, cols]) = (Images::new(&x)?, spans(call, &x)?);
    let image = raw(&checked::indices(&reshape(call.node(2)?, &[regions])?, 0)?).to_idx(batch)?;
    let takes_maximum = call.choice("mode", &["avg", "max"])? == "max";
    let shape = checked_shape(&[regions, channels, rows.bins, cols.bins])?;
    if count(&shape) == 0 {
        return one(Node::constant(0.0, &shape, call.node(0)?.dtype()));
    }
    // Regions that take as many samples are read together.
    let mut groups = BTreeMap::<[usize; 2], Vec<u32>>::new();
    if call.int("sampling_ratio")?.unwrap_or(0) > 0 {
        groups
            .insert([call.count("sampling_ratio", None)?; 2], crate::memory::try_collect(0..regions as u32)?);
    } else {
        for (region, (down, across)) in
            (0..).zip(rows.adaptive_samples()?.into_iter().zip(cols.adaptive_samples()?))
        {
            groups.entry([down as usize, across as usize]).or_default().push(region);
        }
    }
    let mut pooled = Vec::new();
    for (&[down, across], chosen) in &groups {
        checked_shape(&[chosen.len(), rows.bins, down, cols.bins, across, channels])?;
        if down == 0 || across == 0 {
            pooled.push(Node::constant(0.0, &[chosen.len(), rows.bins, cols.bins, channels], x.dtype()));
            continue;
        }
        let ((y_places, y_counts), (x_places, x_counts)) =
            (rows.places(chosen, down), cols.places(chosen, across));
        let (by_row, by_col) = (|y: Node| y.regroup(3..3, &[1, 1]), |x: Node| x.regroup(1..1, &[1, 1]));
        let image = pick(&image, 0, chosen.clone()).regroup(1..1, &[1; 4]);
        // Held at the border here, so that the pixel there has all the weight.
        let within = |places: Node, size: usize| places.max(0.0).min((size - 1) as f64);
        let places = [by_row(within(y_places, rows.size)), by_col(within(x_places, cols.size))];
        let counts = by_row(y_counts).min(by_col(x_counts)).unsqueeze(5);
        let terms = images.terms(&image, &places, Interpolation::Linear, Padding::Border).into_iter();
        // ONNX takes the maximum of the weighted pixels, and not of their sums.
        let samples = terms.reduce(|all, term| if takes_maximum { all.max(term) } else { all.add(term) });
        let samples = samples.expect("there are four taps").only_where(&counts, 0.0);
        let bins =
            if takes_maximum { samples.reduce(Reduction::Max, &[2, 4]) } else { samples.mean(&[2, 4]) };
        pooled.push(bins.squeeze(&[2, 4]));
    }
    let mut order = vec![0; regions];
    for (at, &region) in (0..).zip(groups.values().flatten()) {
        order[region as usize] = at;
    }
    let y = pick(&concat(&pooled.iter().collect::<Vec<_>>(), 0)?, 0, order);
    one(channels_second(&y).cast(call.node(0)?.dtype()))
}

pub(super) fn deform_conv(call: &Call) -> Result<Outputs> {
    let (x, weight) = (call.real(0)?, call.node(1)?);
    same_type(x, weight)?;
    let kernel = weight.shape().get(2..).unwrap_or_default();
    let settings = super::window::settings(call, x, kernel)?;
    let (&[batch, channels, ref sizes @ ..], filters) = (x.shape(), weight.shape()[0]) else {
        return fail("its input has no channels");
    };
    let (groups, offset_groups) = (call.count("group", Some(1))?, call.count("offset_group", Some(1))?);
    let divides = weight.shape()[1] * groups == channels && filters.is_multiple_of(groups);
    require(divides && channels.is_multiple_of(offset_groups), "its channels do not divide into its groups")?;
    let (axes, taps) = (kernel.len(), count(kernel));
    let windows: Dims = (0..axes).map(|axis| settings[axis].windows(sizes[axis], kernel[axis])).collect();
    checked_shape(&[&[batch, channels.max(offset_groups), taps, axes][..], &windows].concat())?;
    // An image for each group of offsets, and the places `[images, taps.., windows..]`.
    let (count_of_images, dtype) = (batch * offset_groups, x.dtype().wide());
    let shape = [&[count_of_images], kernel, &windows].concat();
    let input = |at: usize, per_tap: usize| {
        let needed = [&[batch, offset_groups * taps * per_tap], &windows[..]].concat();
        require(
            call.node(at)?.shape() == needed,
            format_args!("its input {at} must have the shape {needed:?}"),
        )?;
        Ok::<_, crate::Error>(call.node(at)?.cast(dtype).reshape(&[
            count_of_images * taps,
            per_tap,
            count(&windows),
        ]))
    };
    let offsets = input(2, axes)?;
    let places = |axis: usize| {
        let along = settings[axis];
        let tap = counting(kernel[axis], 1 + axis, shape.len(), dtype).mul(along.dilation as f64);
        let start = counting(windows[axis], 1 + axes + axis, shape.len(), dtype).mul(along.stride as f64);
        start.sub(along.before as f64).add(tap).add(offsets.narrow(1, axis, 1).reshape(&shape))
    };
    let images = Images::new(&x.widened().regroup(0..2, &[count_of_images, channels / offset_groups]))?;
    let image = counting(count_of_images, 0, shape.len(), DType::U32);
    let places: Vec<Node> = (0..axes).map(places).collect();
    let mut columns = channels_second(&images.sample(&image, &places, Interpolation::Linear, Padding::Zeros));
    if call.optional(4).is_some() {
        columns = columns.mul(input(4, 1)?.reshape(&shape).unsqueeze(1));
    }
    let depth = channels / groups * taps;
    let columns = columns.reshape(&[batch, groups, depth, count(&windows)]);
    let y = checked::matmul(&weight.widened().reshape(&[groups, filters / groups, depth]), &columns)?;
    let mut y = y.reshape(&[&[batch, filters], &windows[..]].concat());
    if let Some(bias) = call.optional(3) {
        y = y.add(by_channel(bias, &y)?);
    }
    one(y.cast(x.dtype()))
}

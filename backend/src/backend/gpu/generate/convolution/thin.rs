//! Convolutions of bf16 with so few channels that they are bound by memory even on tensor cores: a first layer, and 1 x 1 kernels.
//!
//! Each is a product of the windows, as rows, and the filters. Warps work by themselves and load their fragments straight from
//! the images, so the filters must be few enough to stay in the L1 cache.

use std::fmt::Write;

use super::epilogue::Pixels;
use super::{CONVOLUTION, Problem, channels, pitch, rows};
use crate::backend::gpu::cost::Unit;
use crate::backend::gpu::generate::source::{Header, TENSOR_CORES};
use crate::backend::gpu::generate::{BUSY_BLOCKS, Generator, THREADS};
use crate::ir::plan::Access;
use crate::ir::{ConvPass, DType, Layout, Sliding, count};

const THIN: Header =
    Header { text: include_str!("../headers/thin_convolution.cuh"), uses: &[&TENSOR_CORES, &CONVOLUTION] };

/// The elements of bf16 that a lane moves at once.
const VECTOR: usize = 8;
/// The channels of a warp's results, and the depth of one of its steps.
const SIDE: usize = 32;
const WARPS: usize = THREADS / 32;
/// Images with fewer channels than a vector are copied with a multiple of this many.
const PADDED_CHANNELS: usize = 4;
/// The longest window.
const DEEPEST: usize = 1024;
/// The most multiplications for each element that a 1 x 1 convolution moves. Beyond that, a library is faster.
const MOST_INTENSITY: usize = 96;
/// Up to this many steps, a warp keeps its filters in registers.
const KEPT_STEPS: usize = 1;
/// The steps whose loads are under way together.
const STEPS_AT_ONCE: usize = 2;

/// The windows as the rows of a matrix. A window is a few runs of neighbouring elements, each padded to whole vectors.
struct Windows {
    images: Access,
    /// The distance from the start of the images to each window, and from there to each run.
    starts: Layout,
    runs: Layout,
    /// The elements of a run, and of one of its pixels.
    run: usize,
    pixel: usize,
    /// The elements that one instruction can load.
    piece: usize,
}

impl Windows {
    fn padded_run(&self) -> usize {
        self.run.next_multiple_of(VECTOR)
    }

    fn depth(&self) -> usize {
        self.runs.len() * self.padded_run()
    }
}

impl Generator<'_> {
    /// False if it is of another kind, or the GPU has no tensor cores for it.
    pub(super) fn thin(&mut self, problem: &Problem) -> bool {
        let [source, result] = problem.source_and_result();
        let [inputs, outputs] = [source, result].map(channels);
        let is_possible = self.options.abilities.has_tensor_cores()
            && self.dtype(source) == DType::BF16
            && problem.geometry.groups == 1
            && outputs.is_multiple_of(VECTOR)
            && self.piece(result, VECTOR) == VECTOR;
        if !is_possible {
            return false;
        }
        let last = problem.axes().last().expect("an axis");
        let is_first_layer = inputs < VECTOR
            && problem.pass != ConvPass::InputGrad
            && (last.dilation == 1 || last.kernel == 1)
            && problem.geometry.slidings.taps() * inputs.next_multiple_of(PADDED_CHANNELS) <= DEEPEST;
        let reads_one_pixel =
            |along: &Sliding| along.kernel == 1 && along.padding + along.padding_after() == 0;
        let is_thin_pointwise = match problem.pass {
            ConvPass::Forward => problem.axes().iter().all(reads_one_pixel),
            ConvPass::InputGrad => problem.is_pointwise(),
            ConvPass::WeightGrad => false,
        } && inputs * outputs <= MOST_INTENSITY * (inputs + outputs)
            && inputs <= DEEPEST
            && self.piece(source, inputs) == VECTOR;
        let windows = if is_first_layer {
            self.padded_windows(problem)
        } else if is_thin_pointwise {
            let sizes = Vec::from_iter(problem.axes().iter().map(|along| along.size));
            windows_of(source.clone(), &sizes, problem.axes())
        } else {
            return false;
        };
        if problem.pass == ConvPass::WeightGrad {
            self.thin_weight_gradient(problem, &windows);
        } else {
            self.thin_images(problem, &windows);
        }
        true
    }

    /// Copies the images with their padding, and with zeros for more channels. Loads then are whole words and need no checks.
    fn padded_windows(&mut self, problem: &Problem) -> Windows {
        let (x, axes) = (&problem.x, problem.axes());
        let (inputs, padded) = (channels(x), channels(x).next_multiple_of(PADDED_CHANNELS));
        let mut sizes =
            Vec::from_iter(axes.iter().map(|along| along.padding + along.size + along.padding_after()));
        // A run's last vector may reach one pixel further. Each row starts at a whole vector.
        let width = sizes.last_mut().expect("an axis");
        *width = (*width + 1).next_multiple_of(VECTOR / PADDED_CHANNELS);
        let pixels = rows(x) / axes.iter().map(|along| along.size).product::<usize>() * count(&sizes);
        let copy = self.temporary(&[pixels, padded], DType::BF16);
        let mut later = count(&sizes);
        let mut body = format!("I pixel = (U)item / {later}u;\nbool is_inside = true;\n");
        for (at, (along, size)) in axes.iter().zip(&sizes).enumerate() {
            later /= size;
            let _ = writeln!(
                body,
                "const I own{at} = (I)((U)item / {later}u % {size}u) - {};\n\
                 is_inside &= (U)own{at} < {1}u;\npixel = is_inside ? pixel * {1} + own{at} : 0;",
                along.padding, along.size
            );
        }
        let _ = write!(
            body,
            "Pack<bf16, {padded}> values = {{}};\nif (is_inside) EACH(e, {inputs}) values.at[e] = {}[pixel * {} + e];\n\
             store({} + item * {padded}, values);",
            self.pointer(x),
            pitch(x),
            self.pointer(&copy),
        );
        self.launch_each(pixels, &body);
        windows_of(copy, &sizes, axes)
    }

    fn begin_thin_job(&mut self, problem: &Problem, windows: &Windows) {
        self.include(&THIN);
        self.reach(windows.images.layout.len());
        self.function.operations = 2.0 * problem.w.layout.len() as f64 * rows(&problem.y) as f64;
        self.function.unit = Unit::Half;
        self.function.alone_with = Some(THREADS);
        self.function.resident = Some(2);
    }

    /// The filters in the order in which the lanes load them, with zeros for all padding.
    fn filter_fragments(&mut self, problem: &Problem, windows: &Windows) -> Access {
        let [source, result] = problem.source_and_result();
        let [inputs, outputs] = [source, result].map(channels);
        let &Windows { run, pixel, .. } = windows;
        let (steps, padded_run, runs) =
            (windows.depth().div_ceil(SIDE), windows.padded_run(), windows.runs.len());
        let len = outputs.div_ceil(SIDE) * steps * SIDE * SIDE;
        let fragments = self.temporary(&[len], DType::BF16);
        let position = match problem.pass {
            ConvPass::Forward => {
                format!("((output * {runs} + run) * {} + within / {pixel}) * {inputs} + input", run / pixel)
            }
            _ => format!("input * {outputs} + output"),
        };
        // From the innermost on, `item` counts 8 elements, 32 lanes, 4 fragments, the steps and the slices of channels.
        let body = format!(
            "const I g = item / 32 % 8, k = item / 1024 % {steps} * 32 + item % 32;\n\
             const I output = item / 1024 / {steps} * 32 + g / 2 * 8 + item / 256 % 4 * 2 + g % 2;\n\
             const I run = k / {padded_run}, within = k % {padded_run}, input = within % {pixel};\n\
             const bool exists = output < {outputs} && run < {runs} && within < {run} && input < {inputs};\n\
             {} = exists ? {} : bf16();",
            self.element(&fragments, "item"),
            self.element(&problem.w, &position),
        );
        self.launch_each(len, &body);
        fragments
    }

    /// The forward pass, or the input's gradient. A warp keeps one slice of the channels, and takes its part of the pixels.
    fn thin_images(&mut self, problem: &Problem, windows: &Windows) {
        let fragments = self.filter_fragments(problem, windows);
        self.begin_thin_job(problem, windows);
        let [_, result] = problem.source_and_result();
        let (pixels, cols) = (rows(result), channels(result));
        let (steps, slices) = (windows.depth().div_ceil(SIDE), cols.div_ceil(SIDE));
        let [of_pixel, once] = self.epilogue_registers(problem, VECTOR);
        let of_channels = problem
            .epilogue
            .map_or(0, |pass| pass.loads.iter().filter(|load| load.layout.is_broadcast()).count());
        // The pixels of a lane.
        let count = if 4 * of_pixel + once + of_channels * VECTOR <= 56 { 4 } else { 2 };
        let height = 8 * count;
        let parts = (BUSY_BLOCKS / 2 * WARPS / slices).clamp(1, pixels.div_ceil(height));
        let place = format!(
            "const bool is_due = top + i * 8 < {pixels} && channel < {cols};\nconst I first = (top + i * 8) * {cols} + channel;\n"
        );
        let shares = pixels.div_ceil(height) * slices;
        let sum = "sums[i / 2][e / 2][i % 2 * 2 + e % 2]";
        let epilogue =
            self.fused_epilogue(problem, &Pixels { lanes: VECTOR, count, parts, shares, place: &place, sum });

        let &Windows { run, piece, .. } = windows;
        let (padded_run, depth) = (windows.padded_run(), windows.depth());
        let load_filters = "Words<4> b[4];\nEACH(n, 4) b[n] = filters[(step * 4 + n) * 32];\n";
        let (kept, loaded) =
            if steps <= KEPT_STEPS && count == 4 { (load_filters, "") } else { ("", load_filters) };
        let at_once = STEPS_AT_ONCE.min(steps);
        // What a run's last vector holds of the next pixel must not reach the sums, in case it is not finite.
        let multiply = format!(
            "_Pragma(\"unroll 1\") for (int first_step = 0; first_step < {steps}; first_step += {at_once}) {{\n\
             Channels<bf16, 8> a[{at_once}][{count}];\n\
             EACH(ahead, {at_once}) EACH(i, {count}) {{\nconst U k = (first_step + ahead) * 32 + threadIdx.x % 4 * 8, within = k % {padded_run}u;\n\
             a[ahead][i] = load_channels<8, {piece}>(starts[i] + ({} + (I)within), k < {depth}u);\n\
             if ({run} % 8 != 0 && within + 4 >= {run}u) a[ahead][i].words[2] = a[ahead][i].words[3] = 0;\n}}\n\
             EACH(ahead, {at_once}) {{\nconst int step = first_step + ahead;\n\
             if ({steps} % {at_once} != 0 && step >= {steps}) break;\n{loaded}add_thin_step(sums, a[ahead], b);\n}}\n}}\n",
            self.distance(&windows.runs, &format!("k / {padded_run}u")),
        );
        let mut body = format!(
            "const I warp = block * {WARPS} + threadIdx.x / 32, part = warp / {slices}, channel = warp % {slices} * 32 + LANE % 4 * 8;\n\
             if (part >= {parts}) continue;\n\
             const Words<4>* filters = (const Words<4>*){} + warp % {slices} * {steps} * 128 + LANE;\nconst int step = 0;\n{kept}{}\
             _Pragma(\"unroll 1\") for (I round = part; round < {}; round += {parts}) {{\n\
             const I top = round * {height} + LANE / 4;\nconst u32 next_share = (round + {parts}) * {slices} + warp % {slices};\n{}const bf16* starts[{count}];\n\
             EACH(i, {count}) {{\nconst I window = top + i * 8 < {pixels} ? top + i * 8 : 0;\nstarts[i] = {} + ({});\n}}\n\
             {}f32 sums[{count} / 2][4][4] = {{}};\n{multiply}{}}}\n",
            self.pointer(&fragments),
            epilogue.start,
            pixels.div_ceil(height),
            self.prefetch(&windows.images, shares),
            self.pointer(&windows.images),
            self.distance(&windows.starts, "window"),
            epilogue.loads,
            epilogue.finish,
        );
        for total in &epilogue.totals {
            let _ = writeln!(
                body,
                "EACH(e, 8) {{\nauto own = {}.at[e];\nEACH(bit, 3) own = ({})(own, EXCHANGE(own, 4 << bit));\n\
                 if (LANE < 4 && channel < {cols}) {}[part * {cols} + channel + e] = own;\n}}",
                total.name, total.combiner, total.partials,
            );
        }
        // Each block has one turn. Saying so frees a few registers.
        body += "break;";
        self.launch((parts * slices).div_ceil(WARPS), &body);
        for pass in epilogue.later {
            self.loops(1, vec![pass]);
        }
    }

    /// A warp sums one tile of the gradient over its part of the windows. The parts are then added in a fixed order.
    fn thin_weight_gradient(&mut self, problem: &Problem, windows: &Windows) {
        self.begin_thin_job(problem, windows);
        let Problem { x, w, y, .. } = problem;
        let (pixels, outputs, depth, padded_run) =
            (rows(y), channels(y), windows.depth(), windows.padded_run());
        // The outputs and the elements of a window that a lane loads. A tile has 8 times as many.
        let tiles = |[m, n]: [usize; 2]| [outputs.div_ceil(8 * m), depth.div_ceil(8 * n)];
        let cost = |&[m, n]: &[usize; 2]| count(&tiles([m, n])) * (m + n + 4);
        let [m, n] =
            [[4, 2], [8, 2], [2, 8], [4, 4], [8, 4], [4, 8]].into_iter().min_by_key(cost).expect("some");
        let [down, across] = tiles([m, n]);
        let at_once = if m * n > 16 { 1 } else { 2 };
        let rounds = pixels.div_ceil(16 * at_once);
        let parts = (BUSY_BLOCKS / 2 * WARPS / (down * across)).clamp(1, rounds.div_ceil(8));
        let len = outputs * across * 8 * n;
        let tiles = down * across;
        let prefetch = [y, &windows.images].map(|images| self.prefetch(images, rounds * tiles)).concat();
        let partials = self.temporary(&[parts, len], DType::F32);
        let body = format!(
            "const I warp = block * {WARPS} + threadIdx.x / 32, part = warp / {across} / {down};\nif (part >= {parts}) continue;\n\
             const I output = (warp / {across} % {down} * 8 + LANE / 4) * {m}, left = warp % {across} * 8 * {n}, k = left + LANE / 4 * {n};\n\
             const bf16 *gradients = {} + output, *images = {} + ({} + k % {padded_run});\n\
             f32 sums[{m} / 2][{n}][4] = {{}};\n\
             _Pragma(\"unroll 1\") for (I round = part; round < {rounds}; round += {parts}) {{\n\
             const u32 next_share = (round + {parts}) * {tiles} + warp % {tiles};\n{prefetch}\
             Channels<bf16, {m}> a[{at_once}][4];\nChannels<bf16, {n}> b[{at_once}][4];\n\
             EACH(ahead, {at_once}) EACH(i, 4) {{\nconst I window = (round * {at_once} + ahead) * 16 + i * 4 + LANE % 4;\n\
             const bool exists = {pixels} % (16 * {at_once}) == 0 || window < {pixels};\n\
             a[ahead][i] = load_channels<{m}, {m}>(gradients + window * {}, exists && output < {outputs});\n\
             b[ahead][i] = load_channels<{n}, {}>(images + ({}), exists && k < {depth});\n}}\n\
             EACH(ahead, {at_once}) add_outer_products(sums, a[ahead], b[ahead]);\n}}\n\
             if (output < {outputs}) EACH(row, {m}) {{\nPack<f32, 2 * {n}> own;\n\
             EACH(e, 2 * {n}) own.at[e] = sums[row / 2][e % {n}][row % 2 * 2 + e / {n}];\n\
             store({} + part * {len} + (output + row) * {} + left + LANE % 4 * 2 * {n}, own);\n}}",
            self.pointer(y),
            self.pointer(&windows.images),
            self.distance(&windows.runs, &format!("k / {padded_run}")),
            pitch(y),
            windows.piece.min(n),
            self.distance(&windows.starts, "window"),
            self.pointer(&partials),
            len / outputs,
        );
        self.launch((parts * down * across).div_ceil(WARPS), &body);
        let wanted = [
            (outputs, len / outputs),
            (windows.runs.len(), padded_run),
            (windows.run / windows.pixel, windows.pixel),
            (channels(x), 1),
        ];
        self.add_parts(
            partials,
            Layout::from_axes(wanted.map(|(size, stride)| (size, stride as isize)), 0),
            w,
        );
    }
}

/// The windows of `images` that have `sizes`, and need no padding. They are aligned to a vector.
fn windows_of(images: Access, sizes: &[usize], axes: &[Sliding]) -> Windows {
    let last = axes.last().expect("an axis");
    let mut stride = count(sizes) * pitch(&images);
    let mut starts = vec![(rows(&images) / count(sizes), stride as isize)];
    let mut runs = Vec::new();
    for (along, size) in axes.iter().zip(sizes) {
        stride /= size;
        starts.push((along.windows, (along.stride * stride) as isize));
        runs.push((along.kernel, (along.dilation * stride) as isize));
    }
    runs.pop();
    let pixel = channels(&images);
    let piece = if (last.stride * pixel).is_multiple_of(VECTOR) { VECTOR } else { PADDED_CHANNELS };
    let [starts, runs] = [starts, runs].map(|axes| Layout::from_axes(axes, 0));
    Windows { images, starts, runs, run: last.kernel * pixel, pixel, piece }
}

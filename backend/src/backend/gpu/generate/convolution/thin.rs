//! Convolutions of bf16 with so few channels that they are bound by memory even on tensor cores: a first layer, and 1 x 1 kernels.
//!
//! Each is a product of the windows, as rows, and the filters. Warps work by themselves and load their fragments straight from
//! the images, so the filters must be few enough to stay in the L1 cache.

use std::fmt::Write;

use super::epilogue::Pixels;
use super::{CONVOLUTION, Problem, channels, pitch, rows};
use crate::backend::gpu::cost::Unit;
use crate::backend::gpu::generate::loops::WAVE;
use crate::backend::gpu::generate::source::{Header, TENSOR_CORES};
use crate::backend::gpu::generate::{Generator, THREADS};
use crate::ir::plan::Access;
use crate::ir::{ConvPass, DType, Layout, Sliding, count};

const THIN: Header =
    Header { text: include_str!("../headers/thin_convolution.cuh"), uses: &[&TENSOR_CORES, &CONVOLUTION] };

/// The elements of bf16 that a lane moves at once.
const VECTOR: usize = 8;
/// The channels of a warp's results, and the depth of one of its steps.
const SIDE: usize = 32;
const WARPS: usize = THREADS / 32;
/// The longest window.
const DEEPEST: usize = 1024;
/// The most multiplications for each element that a 1 x 1 convolution moves. Beyond that, a library is faster.
const MOST_INTENSITY: usize = 96;
/// The registers that an epilogue may need for four pixels, if a lane is to take four, and if it is to load two steps at once.
/// With more, the kernel would spill.
const LIGHT_EPILOGUE: usize = 24;
const MODERATE_EPILOGUE: usize = 40;
/// Beyond this, a block needs all registers of a multiprocessor.
const HEAVY_EPILOGUE: usize = 72;

/// The windows as the rows of a matrix. A window is a few runs of neighbouring elements, each padded to whole vectors.
struct Windows {
    /// The distance from the start of the source to each window, and from there to each run.
    starts: Layout,
    runs: Layout,
    /// The elements of a run.
    run: usize,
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
        let is_first_layer = inputs <= VECTOR && problem.pass != ConvPass::InputGrad;
        let is_thin = problem.geometry.slidings.taps() == 1
            && inputs * outputs <= MOST_INTENSITY * (inputs + outputs)
            && (problem.pass != ConvPass::WeightGrad || !problem.is_pointwise());
        let is_possible = (is_first_layer || is_thin)
            && self.options.abilities.has_tensor_cores()
            && self.dtype(source) == DType::BF16
            && problem.geometry.groups == 1
            && self.piece(result, outputs) == VECTOR;
        if !is_possible {
            return false;
        }
        let Some(windows) = self.windows_as_rows(problem) else { return false };
        if problem.pass == ConvPass::WeightGrad {
            self.thin_weight_gradient(problem, &windows);
        } else {
            self.thin_images(problem, &windows);
        }
        true
    }

    /// `None` if they reach into padding, are too long, or do not start at half a vector.
    fn windows_as_rows(&mut self, problem: &Problem) -> Option<Windows> {
        let ([source, _], axes) = (problem.source_and_result(), problem.axes());
        let last = axes.last()?;
        let is_run = last.kernel == 1 || (last.dilation == 1 && pitch(source) == channels(source));
        if !is_run || axes.iter().any(|along| along.padding + along.padding_after() > 0) {
            return None;
        }
        let mut starts = Vec::new();
        let mut runs = Vec::new();
        if problem.pass == ConvPass::InputGrad {
            starts.push((rows(source), pitch(source) as isize));
        } else {
            let pixels: usize = axes.iter().map(|along| along.size).product();
            let mut step = pixels * pitch(source);
            starts.push((rows(source) / pixels, step as isize));
            for &Sliding { size, kernel, stride, dilation, windows, .. } in axes {
                step /= size;
                starts.push((windows, (stride.min(size) * step) as isize));
                runs.push((kernel, (dilation.min(size) * step) as isize));
            }
            runs.pop();
        }
        let run = last.kernel * channels(source);
        let steps = starts.iter().chain(&runs).filter(|&&(size, _)| size > 1).map(|&(_, step)| step);
        // A run's last vector may be half empty, but must not leave the images.
        let stays_inside = run.is_multiple_of(VECTOR)
            || (source.layout.is_contiguous() && source.layout.len().is_multiple_of(VECTOR));
        let piece =
            if stays_inside && self.is_aligned(source, steps.clone(), 16) { VECTOR } else { VECTOR / 2 };
        let is_possible = run.is_multiple_of(VECTOR / 2) && self.is_aligned(source, steps, 2 * piece);
        let [starts, runs] = [starts, runs].map(|axes| Layout::from_axes(axes, 0));
        Some(Windows { starts, runs, run, piece }).filter(|windows| is_possible && windows.depth() <= DEEPEST)
    }

    fn begin_thin_job(&mut self, problem: &Problem) {
        self.include(&THIN);
        self.function.operations = problem.operations();
        self.function.unit = Unit::Half;
        self.function.alone_with = Some(THREADS);
        self.function.resident = Some(2);
    }

    /// The filters in the order in which the lanes load them, with zeros for all padding.
    fn filter_fragments(&mut self, problem: &Problem, windows: &Windows) -> Access {
        let [_, result] = problem.source_and_result();
        let (outputs, steps) = (channels(result), windows.depth().div_ceil(SIDE));
        let (run, padded_run, runs) = (windows.run, windows.padded_run(), windows.runs.len());
        let len = outputs.div_ceil(SIDE) * steps * SIDE * SIDE;
        let fragments = self.temporary(&[len], DType::BF16);
        let position = match problem.pass {
            ConvPass::Forward => format!("(output * {runs} + run) * {run} + within"),
            _ => format!("within * {outputs} + output"),
        };
        // From the innermost on, `item` counts 8 elements, 32 lanes, 4 fragments, the steps and the slices of channels.
        let body = format!(
            "const I g = item / 32 % 8, k = item / 1024 % {steps} * 32 + item % 32;\n\
             const I output = item / 1024 / {steps} * 32 + g / 2 * 8 + item / 256 % 4 * 2 + g % 2;\n\
             const I run = k / {padded_run}, within = k % {padded_run};\n\
             {} = output < {outputs} && run < {runs} && within < {run} ? {} : bf16();",
            self.element(&fragments, "item"),
            self.element(&problem.w, &position),
        );
        self.launch_each(len, &body);
        fragments
    }

    /// The forward pass, or the input's gradient. A warp keeps one slice of the channels, and takes its part of the pixels.
    fn thin_images(&mut self, problem: &Problem, windows: &Windows) {
        let fragments = self.filter_fragments(problem, windows);
        self.begin_thin_job(problem);
        let [source, result] = problem.source_and_result();
        let (pixels, cols) = (rows(result), channels(result));
        let (steps, slices) = (windows.depth().div_ceil(SIDE), cols.div_ceil(SIDE));
        let needs = self.epilogue_registers(problem, VECTOR);
        let registers = 4 * needs.of_pixel + needs.of_totals + needs.of_channels;
        // The pixels of a lane, and the steps whose loads are under way together.
        let count = if registers <= LIGHT_EPILOGUE { 4 } else { 2 };
        let at_once = if count == 2 && registers <= MODERATE_EPILOGUE && steps > 3 { 2 } else { 1 };
        if registers > HEAVY_EPILOGUE {
            self.function.resident = Some(1);
        }
        let height = 8 * count;
        let rounds = pixels.div_ceil(height);
        let parts = (WAVE * WARPS / slices).clamp(1, rounds);
        let shares = rounds * slices;
        let place = format!(
            "const bool is_due = top + i * 8 < {pixels} && channel < {cols};\nconst I first = (top + i * 8) * {cols} + channel;\n"
        );
        let sum = "sums[i / 2][e / 2][i % 2 * 2 + e % 2]";
        let epilogue =
            self.fused_epilogue(problem, &Pixels { lanes: VECTOR, count, parts, shares, place: &place, sum });

        // With strides, only some pixels of the input have a window.
        let find_window = if problem.pass == ConvPass::InputGrad && !problem.is_pointwise() {
            self.window_over(&problem.geometry.slidings, "pixel", "0")
        } else {
            "const I at = pixel;\nconst bool is_inside = true;\n".to_owned()
        };
        let multiply = format!(
            "const bf16* starts[{count}];\nbool exists[{count}];\n\
             EACH(i, {count}) {{\nconst I pixel = top + i * 8 < {pixels} ? top + i * 8 : 0;\n{find_window}\
             starts[i] = {} + ({});\nexists[i] = is_inside;\n}}\n\
             f32 sums[{count} / 2][4][4] = {{}};\n\
             multiply_windows<{}, {}, {}, {}>(sums, starts, exists, filters, [](U run) {{ return {}; }});\n",
            self.pointer(source),
            self.distance(&windows.starts, "at"),
            windows.runs.len(),
            windows.run,
            windows.piece,
            at_once,
            self.distance(&windows.runs, "run"),
        );
        let mut body = format!(
            "const I warp = block * {WARPS} + threadIdx.x / 32, part = warp / {slices}, slice = warp % {slices};\n\
             if (part >= {parts}) continue;\nconst I channel = slice * 32 + LANE % 4 * 8;\n\
             const Words<4>* filters = (const Words<4>*){} + slice * {steps} * 128 + LANE;\n{}\
             _Pragma(\"unroll 1\") for (I round = part; round < {rounds}; round += {parts}) {{\n\
             const I top = round * {height} + LANE / 4;\nconst u32 next_share = (round + {parts}) * {slices} + slice;\n\
             {}{}{multiply}{}}}\n",
            self.pointer(&fragments),
            epilogue.start,
            self.prefetch_source(problem, shares),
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
        self.launch((parts * slices).div_ceil(WARPS), &body);
        for pass in epilogue.later {
            self.loops(1, vec![pass]);
        }
    }

    /// A warp sums one tile of the gradient over its part of the windows. The parts are then added in a fixed order.
    fn thin_weight_gradient(&mut self, problem: &Problem, windows: &Windows) {
        self.begin_thin_job(problem);
        let Problem { x, w, y, .. } = problem;
        let (pixels, outputs) = (rows(y), channels(y));
        let (run, padded_run, depth) = (windows.run, windows.padded_run(), windows.depth());
        // The outputs and the elements of a window that a lane loads. A tile has 8 times as many.
        let tiles_of = |[m, n]: [usize; 2]| [outputs.div_ceil(8 * m), depth.div_ceil(8 * n)];
        let cost = |&[m, n]: &[usize; 2]| count(&tiles_of([m, n])) * (m + n + 4);
        let [m, n] =
            [[4, 2], [8, 2], [2, 8], [4, 4], [8, 4], [4, 8]].into_iter().min_by_key(cost).expect("some");
        let [down, across] = tiles_of([m, n]);
        let (tiles, width) = (down * across, across * 8 * n);
        let at_once = if m * n > 16 { 1 } else { 2 };
        let rounds = pixels.div_ceil(16 * at_once);
        // With fewer than 8 rounds, a warp would write more than it reads.
        let parts = (WAVE * WARPS / tiles).clamp(1, rounds.div_ceil(8));
        let prefetch = self.prefetch(y, rounds * tiles) + &self.prefetch_source(problem, rounds * tiles);
        let round = format!(
            "const u32 next_share = (round + {parts}) * {tiles} + warp % {tiles};\n{prefetch}\
             Channels<bf16, {m}> a[{at_once}][4];\nChannels<bf16, {n}> b[{at_once}][4];\n\
             EACH(ahead, {at_once}) EACH(i, 4) {{\nconst I window = (round * {at_once} + ahead) * 16 + i * 4 + LANE % 4;\n\
             const bool exists = {pixels} % (16 * {at_once}) == 0 || window < {pixels};\n\
             a[ahead][i] = load_channels<{m}, {m}>(gradients + window * {}, exists && output < {outputs});\n\
             b[ahead][i] = load_run<{n}, {}, {run}>(images + ({}), k % {padded_run}, exists && k < {depth});\n}}\n\
             EACH(ahead, {at_once}) add_outer_products(sums, a[ahead], b[ahead]);\n",
            pitch(y),
            windows.piece.min(n),
            self.distance(&windows.starts, "window"),
        );
        let partials = self.temporary(&[parts, outputs * width], DType::F32);
        let body = format!(
            "const I warp = block * {WARPS} + threadIdx.x / 32, part = warp / {tiles};\nif (part >= {parts}) continue;\n\
             const I output = (warp / {across} % {down} * 8 + LANE / 4) * {m}, left = warp % {across} * 8 * {n}, k = left + LANE / 4 * {n};\n\
             const bf16 *gradients = {} + output, *images = {} + ({});\nf32 sums[{m} / 2][{n}][4] = {{}};\n\
             _Pragma(\"unroll 1\") for (I round = part; round < {rounds}; round += {parts}) {{\n{round}}}\n\
             if (output < {outputs}) store_outer_products({} + (part * {outputs} + output) * {width} + left, {width}, sums);",
            self.pointer(y),
            self.pointer(x),
            self.distance(&windows.runs, &format!("k / {padded_run}")),
            self.pointer(&partials),
        );
        self.launch((parts * tiles).div_ceil(WARPS), &body);
        let wanted = [(outputs, width as isize), (windows.runs.len(), padded_run as isize), (run, 1)];
        self.add_parts(partials, Layout::from_axes(wanted, 0), w);
    }
}

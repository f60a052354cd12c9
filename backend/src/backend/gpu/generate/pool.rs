//! Pooling and its gradient. A thread takes a few neighbouring channels.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::elements::constant;
use super::loops::Preload;
use super::windows::pixels;
use super::{Generator, VECTOR_BYTES};
use crate::ir::plan::{Access, Call};
use crate::ir::{DType, Pool, Scalar, Sliding, Slidings, winners};

/// The taps that a thread has the registers to load at once.
const MOST_HELD_TAPS: usize = 12;
/// Likewise the windows that it loads at once for a gradient, and the pixels whose gradients it totals.
const MOST_HELD_WINDOWS: usize = 4;
const LARGEST_CELL: usize = 8;

/// The inputs of a call, as each thread loads them.
struct Operands {
    channels: usize,
    lanes: usize,
    inputs: Vec<Preload>,
}

impl Generator<'_> {
    pub(super) fn pool(&mut self, call: &Call, pool: Pool, slidings: &Slidings) {
        let operands @ Operands { channels, lanes, .. } = &self.pool_operands(call);
        let (x, taps) = (&operands.inputs[0], slidings.taps());
        let find = self.pixel_under(slidings, "position", "tap");
        let load = self.load_at(x, &format!("at * {channels} + channel"));
        let mut body = String::new();
        let each_tap = if taps <= MOST_HELD_TAPS {
            let _ = writeln!(body, "{} held[{taps}];", x.holder());
            let _ = writeln!(body, "EACH(tap, {taps}) {{\n{find}if (is_inside) held[tap] = {load};\n}}");
            format!("EACH(tap, {taps}) {{\n{find}const auto& loaded = held[tap];\n")
        } else {
            format!("for (I tap = 0; tap < {taps}; tap++) {{\n{find}const auto loaded = {load};\n")
        };
        let each_value = |work: &str| {
            let value = x.lane("loaded");
            format!(
                "{each_tap}if (is_inside) EACH(e, {lanes}) {{\nconst f32 x = (f32){value};\n{work}\n}}\n}}\n"
            )
        };
        let _ = writeln!(body, "f32 result[{lanes}] = {{}};");
        body += &match pool {
            Pool::Average => {
                each_value("result[e] += x;") + &format!("EACH(e, {lanes}) result[e] /= {taps};\n")
            }
            Pool::Max => {
                let least = constant(Scalar::Float(f64::NEG_INFINITY), DType::F32);
                let larger = if self.options.approximates { "quick_max" } else { "larger" };
                format!("EACH(e, {lanes}) result[e] = {least};\n")
                    + &each_value(&format!("result[e] = {larger}(result[e], x);"))
            }
        };
        if let Some(to) = call.outputs.get(1) {
            // Where the result is NaN, only a NaN attains it.
            let _ = writeln!(body, "u32 won[{lanes}] = {{}};");
            body += &each_value(&format!(
                "if (x == result[e] || x != x) won[e] += {}u | 1u << tap;",
                winners::ONE
            ));
            body += &self.store_channels(to, operands, "position", "won[e]");
        }
        body += &self.store_channels(&call.outputs[0], operands, "position", "result[e]");
        self.launch_positions(call.outputs[0].layout.len() / channels, operands, &body);
    }

    pub(super) fn pool_gradient(&mut self, call: &Call, pool: Pool, slidings: &Slidings) {
        let operands = self.pool_operands(call);
        if slidings.0.iter().fold(1, |cell: usize, along| cell.saturating_mul(along.stride)) <= LARGEST_CELL {
            self.gradient_by_cells(call, pool, slidings, &operands);
        } else {
            self.gradient_by_pixels(call, pool, slidings, &operands);
        }
    }

    /// A thread tries every tap for its pixel.
    fn gradient_by_pixels(&mut self, call: &Call, pool: Pool, slidings: &Slidings, operands: &Operands) {
        let Operands { channels, lanes, .. } = operands;
        let taps = slidings.taps();
        let find = self.window_over(slidings, "position", "tap");
        let [declarations, loads, work] = self.gradient_of_window(
            pool,
            taps,
            operands,
            "loaded",
            &[("tap".to_owned(), "result".to_owned())],
        );
        let store = self.store_channels(&call.outputs[0], operands, "position", "result[e]");
        let body = format!(
            "f32 result[{lanes}] = {{}};\nfor (I tap = 0; tap < {taps}; tap++) {{\n{find}{declarations}\
             if (is_inside) {{\n{loads}{work}}}\n}}\n{store}"
        );
        self.launch_positions(call.outputs[0].layout.len() / channels, operands, &body);
    }

    /// A cell has the pixels from the start of one window to that of the next. Each tap leads into it from exactly one
    /// window, which is known here, so a thread that takes a cell loads each of its windows once.
    fn gradient_by_cells(&mut self, call: &Call, pool: Pool, slidings: &Slidings, operands: &Operands) {
        let (axes, lanes) = (&slidings.0[..], operands.lanes);
        let (kernel, cell): (Vec<usize>, Vec<usize>) =
            axes.iter().map(|along| (along.kernel, along.stride)).unzip();
        let mut body = "I image = position;\n".to_owned();
        let mut positions = call.outputs[0].layout.shape[0];
        for (axis, along @ &Sliding { size, stride, padding, .. }) in axes.iter().enumerate().rev() {
            self.reach(padding + size + along.padding_after() + stride);
            let cells = (padding + size).div_ceil(stride) - padding / stride;
            let _ = writeln!(body, "const I cell{axis} = (U)image % {cells}u + {};", padding / stride);
            let _ = writeln!(body, "image = (U)image / {cells}u;");
            positions *= cells;
        }
        let _ = writeln!(body, "f32 result[{}][{lanes}] = {{}};", cell.iter().product::<usize>());

        // By how many cells earlier a window starts: its taps, each with the total of the pixel that it reads.
        let mut windows = BTreeMap::<Vec<usize>, Vec<(String, String)>>::new();
        for tap in 0..slidings.taps() {
            let offsets = coordinates(tap, &kernel)
                .into_iter()
                .zip(axes)
                .map(|(at, along)| (at * along.dilation, along.stride));
            let pixel = offsets.clone().fold(0, |pixel, (offset, stride)| pixel * stride + offset % stride);
            let earlier = offsets.map(|(offset, stride)| offset / stride).collect();
            windows.entry(earlier).or_default().push((tap.to_string(), format!("result[{pixel}]")));
        }
        for batch in Vec::from_iter(windows).chunks(MOST_HELD_WINDOWS) {
            let [mut before, mut after] = <[String; 2]>::default();
            for (number, (earlier, taps)) in batch.iter().enumerate() {
                let find =
                    locate(axes, |axis, along| (format!("cell{axis} - {}", earlier[axis]), along.windows));
                let [declarations, loads, work] = self.gradient_of_window(
                    pool,
                    slidings.taps(),
                    operands,
                    &format!("window{number}_"),
                    taps,
                );
                let _ = writeln!(before, "{declarations}{{\n{find}if (is_inside) {{\n{loads}}}\n}}");
                let _ = writeln!(after, "{{\n{find}if (is_inside) {{\n{work}}}\n}}");
            }
            let _ = writeln!(body, "{{\n{before}{after}}}");
        }

        for pixel in 0..cell.iter().product() {
            let within = coordinates(pixel, &cell);
            let find = locate(axes, |axis, &Sliding { size, stride, padding, .. }| {
                (format!("cell{axis} * {stride} + {} - {padding}", within[axis]), size)
            });
            let store = self.store_channels(&call.outputs[0], operands, "at", &format!("result[{pixel}][e]"));
            let _ = writeln!(body, "{{\n{find}if (is_inside) {store}}}");
        }
        self.launch_positions(positions, operands, &body);
    }

    /// For the window `at`: declarations of variables that begin with `name`, statements that load them, and statements that
    /// add the window's gradient to the totals of `receivers`, each of which comes after its tap.
    fn gradient_of_window(
        &mut self,
        pool: Pool,
        taps: usize,
        &Operands { channels, lanes, ref inputs }: &Operands,
        name: &str,
        receivers: &[(String, String)],
    ) -> [String; 3] {
        let [mut declarations, mut loads] = <[String; 2]>::default();
        for (at, input) in inputs.iter().enumerate() {
            let _ = writeln!(declarations, "{} {name}{at};", input.holder());
            let _ = writeln!(
                loads,
                "{name}{at} = {};",
                self.load_at(input, &format!("at * {channels} + channel"))
            );
        }
        let lane = |at: usize| inputs[at].lane(&format!("{name}{at}"));
        let sharers =
            if pool == Pool::Max { format!("{} / {}u", lane(1), winners::ONE) } else { taps.to_string() };
        let mut work =
            format!("EACH(e, {lanes}) {{\nconst f32 dy = (f32){}, sharers = (f32)({sharers});\n", lane(0));
        let is_quick = self.options.approximates && self.dtype(&inputs[0].from) == DType::BF16;
        work += if is_quick {
            "const f32 share = __fdividef(dy, sharers);\n"
        } else {
            "const f32 share = dy / sharers;\n"
        };
        for (tap, total) in receivers {
            let _ = match pool {
                Pool::Max => writeln!(work, "if ({} >> {tap} & 1) {total}[e] += share;", lane(1)),
                Pool::Average => writeln!(work, "{total}[e] += share;"),
            };
        }
        [declarations, loads, work + "}\n"]
    }

    fn pool_operands(&mut self, call: &Call) -> Operands {
        let channels = call.outputs[0].layout.shape[1];
        let widest = VECTOR_BYTES / self.dtype(&call.inputs[0]).size();
        let suits = |&lanes: &usize| {
            let mut all = call.inputs.iter().chain(&call.outputs);
            channels.is_multiple_of(lanes) && all.all(|images| self.comes_in_packs(&pixels(images), lanes))
        };
        let lanes = [widest, 4].into_iter().find(suits).unwrap_or(1);
        let preload =
            |images| self.preload(&pixels(images), lanes).expect("images are in memory, and come in packs");
        Operands { channels, lanes, inputs: call.inputs.iter().map(preload).collect() }
    }

    /// A block that stores the `value` of each lane `e` in the thread's channels of a `pixel`.
    fn store_channels(&mut self, to: &Access, operands: &Operands, pixel: &str, value: &str) -> String {
        let (Operands { channels, lanes, .. }, dtype) = (operands, self.dtype(to));
        let first = self.element(&pixels(to), &format!("{pixel} * {channels} + channel"));
        format!(
            "{{\nPack<{dtype}, {lanes}> pack;\nEACH(e, {lanes}) pack.at[e] = {value};\nstore(&{first}, pack);\n}}\n"
        )
    }

    /// A thread runs `body` for the lanes from `channel` on of one `position`.
    fn launch_positions(
        &mut self,
        positions: usize,
        &Operands { channels, lanes, .. }: &Operands,
        body: &str,
    ) {
        let packs = channels / lanes;
        let start =
            format!("const I position = (U)item / {packs}u, channel = (U)item % {packs}u * {lanes};\n");
        self.launch_each(positions * packs, &(start + body));
    }
}

/// Those of a row-major position.
fn coordinates(mut position: usize, sizes: &[usize]) -> Vec<usize> {
    let mut coordinates = vec![0; sizes.len()];
    for (own, size) in coordinates.iter_mut().zip(sizes).rev() {
        *own = position % size;
        position /= size;
    }
    coordinates
}

/// Statements that find the position `at` within `image`, if that `is_inside`. `place` gives a coordinate and its axis's size.
fn locate(axes: &[Sliding], place: impl Fn(usize, &Sliding) -> (String, usize)) -> String {
    let mut text = "I at = image;\nbool is_inside = true;\n".to_owned();
    for (axis, along) in axes.iter().enumerate() {
        let (x, size) = place(axis, along);
        let _ = writeln!(text, "is_inside &= (U)({x}) < {size}u;\nat = is_inside ? at * {size} + ({x}) : 0;");
    }
    text
}

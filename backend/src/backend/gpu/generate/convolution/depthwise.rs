//! Depthwise and narrow grouped convolutions, in all three passes.
//!
//! They have too few multiplications for tensor cores to help. A thread keeps a few neighbouring channels, and takes tile after
//! tile of pixels. The threads of a block stand in rows across the channels, so that their loads are neighbours.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::epilogue::Pixels;
use super::tiling::{Term, Tiling};
use super::{CONVOLUTION, Problem, channels, pitch, rows};
use crate::backend::gpu::generate::loops::WAVE;
use crate::backend::gpu::generate::{Generator, THREADS};
use crate::ir::plan::{Access, Loop};
use crate::ir::{ConvPass, DType, Layout};

/// The most inputs times outputs of a group.
const WIDEST_GROUP: usize = 64;
/// The channels of a thread. With more, a tile that fits the registers would be too small to share many loads.
const LANES: usize = 4;
/// Of the 128 that a thread has, those that may hold pixels and sums.
const REGISTERS: usize = 88;
/// The most multiplications that are written out for a tile.
const MOST_UNROLLED: usize = 2048;
/// The most weights that a block keeps in shared memory.
const MOST_WEIGHTS: usize = 8192;
/// The most sums of each thread that a block totals at a time.
const MOST_TOTALED: usize = 40;
/// The unit in which memory is read, and the size of a cache line.
const SECTOR_BYTES: usize = 32;
const LINE_BYTES: usize = 128;
/// With fewer blocks, saving a launch counts for more than the registers that this job would cost the others.
const FEWEST_ALONE: usize = 64;

/// How the work is shared out.
struct Work {
    /// The channels of a group in the source, and in the result.
    from: usize,
    to: usize,
    /// The channels of a thread in the result, and those that it reads of the source.
    lanes: usize,
    width: usize,
    tiling: Tiling,
    /// In all images.
    tiles: usize,
    /// The threads of a row of a block, and the blocks that it takes to cover all channels.
    across: usize,
    chunks: usize,
    /// The blocks among which the taps are divided, and those among which the tiles are.
    slices: usize,
    parts: usize,
}

impl Generator<'_> {
    /// False if the groups are too wide, or the kernel is too large.
    pub(super) fn depthwise(&mut self, problem: &Problem) -> bool {
        let groups = problem.geometry.groups;
        let [inputs, outputs] = [&problem.x, &problem.y].map(|images| channels(images) / groups);
        if inputs >= groups || inputs * outputs > WIDEST_GROUP {
            return false;
        }
        let Some(work) = [LANES, 2, 1].into_iter().find_map(|lanes| self.share_out(problem, lanes)) else {
            return false;
        };
        self.include(&CONVOLUTION);
        self.function.operations = problem.operations();
        self.function.alone_with = (work.blocks() >= FEWEST_ALONE).then_some(THREADS);
        self.function.resident = Some(2);
        if problem.pass == ConvPass::WeightGrad {
            self.depthwise_weight_gradient(problem, &work);
        } else {
            self.depthwise_images(problem, &work);
        }
        true
    }

    /// `None` if a thread cannot take `lanes` channels.
    fn share_out(&self, problem: &Problem, lanes: usize) -> Option<Work> {
        let [source, result] = problem.source_and_result();
        let [from, to] = [source, result].map(|images| channels(images) / problem.geometry.groups);
        let taps = problem.geometry.slidings.taps();
        let fits_groups = lanes.is_multiple_of(to) || to.is_multiple_of(lanes);
        if !fits_groups || !channels(result).is_multiple_of(lanes) || taps * from * lanes > MOST_UNROLLED {
            return None;
        }
        // A pack is whole words.
        let mut arrays = problem.epilogue.into_iter().flat_map(Loop::accesses);
        if lanes == 2 && arrays.any(|array| self.dtype(array).size() == 1) {
            return None;
        }
        let width = lanes.div_ceil(to) * from;
        let size = self.dtype(source).size();
        let is_of_weights = problem.pass == ConvPass::WeightGrad;
        let needs = self.epilogue_registers(problem, lanes);
        // About the time that an image takes apart from its multiplications, if the tile fits.
        let cost = |tiling: &Tiling| {
            let (loads, pixels) = (tiling.loads(), tiling.pixels());
            let (kept, others) = if is_of_weights {
                let gradients = pixels * (lanes * size).div_ceil(4);
                ((tiling.taps_at_once * from + 2) * lanes + gradients, loads.len() * (pixels + 4))
            } else {
                (pixels * (lanes + needs.of_pixel) + needs.of_totals, 2 * pixels + taps * from / 2 + 4)
            };
            let registers = kept + loads.iter().max()? * (width * size).div_ceil(4);
            let fits = registers <= REGISTERS && pixels * taps * from * lanes <= MOST_UNROLLED;
            fits.then(|| tiling.tiles() * (loads.iter().sum::<usize>() + tiling.cache_misses() + others))
        };
        let candidates = Tiling::candidates(problem.axes(), problem.pass).into_iter();
        let (_, tiling) =
            candidates.filter_map(|tiling| Some((cost(&tiling)?, tiling))).min_by_key(|&(cost, _)| cost)?;

        let pixels: usize = tiling.axes.iter().map(|axis| axis.result_size()).product();
        let tiles = rows(result) / pixels * tiling.tiles();
        let lines = channels(result) / lanes;
        let across = threads_across(lines, lanes * size, MOST_WEIGHTS / (taps * from * lanes), tiles);
        let chunks = lines.div_ceil(across);
        let slices = if is_of_weights { tiling.batches().len() } else { 1 };
        let parts = (WAVE / (chunks * slices)).clamp(1, tiles.div_ceil(THREADS / across));
        Some(Work { from, to, lanes, width, tiling, tiles, across, chunks, slices, parts })
    }

    /// The forward pass, or the input's gradient.
    fn depthwise_images(&mut self, problem: &Problem, work: &Work) {
        let &Work { from, to, lanes, across, parts, .. } = work;
        let [source, result] = problem.source_and_result();
        let (cols, taps, row) = (channels(result), problem.geometry.slidings.taps(), across * lanes);
        let position = match problem.pass {
            ConvPass::Forward => format!("(own * {taps} + tap) * {from} + other"),
            _ => format!("((own / {to} * {from} + other) * {taps} + tap) * {to} + own % {to}"),
        };
        let stage_weights = format!(
            "f32* const weights = SHARED(f32, {});\n\
             for (int at = threadIdx.x; at < {}; at += THREADS) {{\n\
             const I own = first_channel + at % {row}, tap = at / {row} / {from}, other = at / {row} % {from};\n\
             if (own < {cols}) weights[at] = (f32){};\n}}\n__syncthreads();\n",
            self.share(taps * from * row * size_of::<f32>()),
            taps * from * row,
            self.element(&problem.w, &position),
        );
        let place = work.place(cols);
        let count = work.tiling.pixels();
        let epilogue = self.fused_epilogue(
            problem,
            &Pixels { lanes, count, parts, shares: work.shares(), place: &place, sum: "sums[i][e]" },
        );
        let mut tile =
            format!("{}{}f32 sums[{count}][{lanes}] = {{}};\n", self.corner(problem, work), epilogue.loads);
        for taps in work.tiling.batches() {
            let terms = work.tiling.terms(taps);
            let (loads, names) = self.load_sources(source, work, &terms);
            let _ = write!(tile, "{{\n{loads}");
            for (Term { tap, pixel, .. }, name) in terms.iter().zip(names) {
                let weights = format!("weights + {} + threadIdx.x % {across} * {lanes}", tap * from * row);
                let _ = writeln!(tile, "add_tap<{from}, {to}>(sums[{pixel}], {name}, {weights}, {row});");
            }
            tile += "}\n";
        }
        tile += &epilogue.finish;
        let mut body =
            format!("{}{stage_weights}{}{}", work.position(), epilogue.start, work.each_tile(cols, &tile));
        let widest = epilogue.totals.iter().map(|total| total.dtype.size()).max().unwrap_or(0);
        let room = self.share(THREADS * lanes * widest);
        for total in &epilogue.totals {
            let _ = writeln!(
                body,
                "total_rows<{across}, {lanes}>({}.at, SHARED({dtype}, {room}), {}, [&](int column, int e, {dtype} total) {{\n\
                 const I own = first_channel + column * {lanes} + e;\nif (own < {cols}) {}[part * {cols} + own] = total;\n}});",
                total.name,
                total.combiner,
                total.partials,
                dtype = total.dtype,
            );
        }
        self.launch(work.blocks(), &(body + "__syncthreads();"));
        for pass in epilogue.later {
            self.loops(1, vec![pass]);
        }
    }

    /// Each part of the tiles gets sums of its own, which are then added in a fixed order.
    fn depthwise_weight_gradient(&mut self, problem: &Problem, work: &Work) {
        let &Work { from, to, lanes, across, parts, .. } = work;
        let Problem { x, w, y, .. } = problem;
        let (cols, count, at_once) = (channels(y), work.tiling.pixels(), work.tiling.taps_at_once);
        let mut tile = format!(
            "{}Channels<{}, {lanes}> gradients[{count}];\nbool exists[{count}];\nEACH(i, {count}) {{\n{}\
             exists[i] = is_due;\ngradients[i] = load_channels<{lanes}, {}>({} + first, is_due);\n}}\n",
            self.corner(problem, work),
            self.dtype(y),
            work.place(pitch(y)),
            self.piece(y, lanes),
            self.pointer(y),
        );
        tile += &self.prefetch(y, work.shares());
        for (slice, taps) in work.tiling.batches().enumerate() {
            let mut terms = work.tiling.terms(taps);
            terms.sort_by_key(|term| term.pixel);
            let (loads, names) = self.load_sources(x, work, &terms);
            let _ = write!(tile, "if (slice == {slice}) {{\n{loads}");
            for (pixel, names) in names.chunks(at_once).enumerate() {
                // A window past the end must add nothing, even if it covers an infinity.
                let _ = writeln!(tile, "if (exists[{pixel}]) {{");
                for (tap, name) in names.iter().enumerate() {
                    let _ =
                        writeln!(tile, "add_tap_gradient<{to}>(sums[{tap}], {name}, gradients[{pixel}]);");
                }
                tile += "}\n";
            }
            tile += "}\n";
        }
        let mut body = format!(
            "{}f32 sums[{at_once}][{from}][{lanes}] = {{}};\n{}",
            work.position(),
            work.each_tile(cols, &tile)
        );
        let (len, sums) = (w.layout.len(), at_once * from * lanes);
        let partials = self.temporary(&[parts, len], DType::F32);
        let room = self.share(THREADS * sums.min(MOST_TOTALED) * size_of::<f32>());
        let _ = writeln!(
            body,
            "f32 flat[{sums}];\nEACH(i, {sums}) flat[i] = sums[i / {lanes} / {from}][i / {lanes} % {from}][i % {lanes}];"
        );
        let to_partials = self.pointer(&partials);
        for first in (0..sums).step_by(MOST_TOTALED) {
            let _ = writeln!(
                body,
                "total_rows<{across}, {}>(flat + {first}, SHARED(f32, {room}), [](f32 a, f32 b) {{ return a + b; }}, \
                 [&](int column, int i, f32 total) {{\n\
                 const I own = first_channel + column * {lanes} + ({first} + i) % {lanes}, at = slice * {} + ({first} + i) / {lanes};\n\
                 if (own < {cols}) {to_partials}[part * {len} + at * {cols} + own] = total;\n}});",
                MOST_TOTALED.min(sums - first),
                at_once * from,
            );
        }
        self.launch(work.blocks(), &body);
        self.add_parts(partials, Layout::dense(&[len / cols, cols]).permuted(&[1, 0]), w);
    }

    /// Statements that find the `tile` along each axis, and its `corner` in the source, which may lie outside.
    fn corner(&mut self, problem: &Problem, work: &Work) -> String {
        let [source, _] = problem.source_and_result();
        let mut text = self.prefetch_source(problem, work.shares());
        let mut later = work.tiling.tiles();
        let _ = writeln!(text, "const I image = (U)tile / {later}u;");
        let mut pixel = "image".to_owned();
        for (at, axis) in work.tiling.axes.iter().enumerate() {
            later /= axis.tiles();
            let _ = writeln!(text, "const I tile{at} = (U)tile / {later}u % {}u;", axis.tiles());
            pixel = format!("({pixel} * {} + tile{at} * {})", axis.source_size(), axis.step());
        }
        let spanned = work.tiling.axes.iter().map(|axis| axis.tiles().saturating_mul(axis.step()));
        self.reach(spanned.fold(pitch(source), usize::saturating_mul));
        let Work { from, to, .. } = work;
        let start = self.pointer(source);
        let _ = writeln!(
            text,
            "const auto* corner = {start} + ({pixel} * {} + channel / {to} * {from});",
            pitch(source)
        );
        text
    }

    /// Statements that load each source pixel of `terms` once, and the variable of each term.
    fn load_sources(&mut self, source: &Access, work: &Work, terms: &[Term]) -> (String, Vec<String>) {
        let distinct = Vec::from_iter(BTreeSet::from_iter(terms.iter().map(|term| &term.source)));
        let piece = self.piece(source, work.width);
        let mut text = String::new();
        for (number, offsets) in distinct.iter().enumerate() {
            let mut exists = "true".to_owned();
            let mut pixels: isize = 0;
            for (at, (axis, &offset)) in work.tiling.axes.iter().zip(*offsets).enumerate() {
                let (size, step) = (axis.source_size() as isize, axis.step());
                self.reach(offset.unsigned_abs());
                if offset < 0 || ((axis.tiles() - 1) * step) as isize + offset >= size {
                    let _ = write!(exists, " && (U)(tile{at} * {step} + {offset}) < {size}u");
                }
                pixels = pixels.wrapping_mul(size).wrapping_add(offset);
            }
            let distance = pixels.wrapping_mul(pitch(source) as isize);
            let _ = writeln!(
                text,
                "const auto source{number} = load_channels<{}, {piece}>(corner + {distance}, {exists});",
                work.width
            );
        }
        let name = |term: &Term| format!("source{}", distinct.partition_point(|&known| *known < term.source));
        (text, terms.iter().map(name).collect())
    }
}

impl Work {
    fn blocks(&self) -> usize {
        self.chunks * self.slices * self.parts
    }

    /// One for each warp in each of its rounds.
    fn shares(&self) -> usize {
        self.tiles.div_ceil(THREADS / self.across) * self.chunks * self.slices * THREADS / 32
    }

    /// Statements that find what a block and a thread take. Neighbouring blocks read the same pixels.
    fn position(&self) -> String {
        let &Self { lanes, across, chunks, slices, .. } = self;
        format!(
            "const I first_channel = block % {chunks} * {across} * {lanes}, channel = first_channel + threadIdx.x % {across} * {lanes};\n\
             const I slice = block / {chunks} % {slices}, part = block / {chunks} / {slices};\n"
        )
    }

    fn each_tile(&self, channels: usize, body: &str) -> String {
        let &Self { across, tiles, parts, .. } = self;
        let (down, warps) = (THREADS / across, THREADS / 32);
        format!(
            "if (channel < {channels} && threadIdx.x < {across} * {down}) {{\nu32 next_share = block * {warps} + threadIdx.x / 32;\n_Pragma(\"unroll 1\") \
             for (I tile = part * {down} + threadIdx.x / {across}; tile < {tiles}; tile += {parts} * {down}) {{\n\
             next_share += {} * {warps};\n{body}}}\n}}\n",
            self.blocks(),
        )
    }

    /// Statements that find whether the tile's pixel `i` `is_due`, and the thread's `first` element of it.
    fn place(&self, pitch: usize) -> String {
        let mut is_due = "true".to_owned();
        let mut pixel = "image".to_owned();
        let mut later = self.tiling.pixels();
        for (at, axis) in self.tiling.axes.iter().enumerate() {
            let (side, size) = (axis.side, axis.result_size());
            later /= side;
            let own = format!("tile{at} * {side} + i / {later} % {side}");
            if !size.is_multiple_of(side) {
                let _ = write!(is_due, " && (i / {later} % {side} < {} || {own} < {size})", size % side);
            }
            pixel = format!("({pixel} * {size} + {own})");
        }
        format!("const bool is_due = {is_due};\nconst I first = {pixel} * {pitch} + channel;\n")
    }
}

/// How many of `lines` of channels, each of `bytes`, a block stands across: up to `most`, and leaving few threads idle.
fn threads_across(lines: usize, bytes: usize, most: usize, tiles: usize) -> usize {
    let score = |&across: &usize| {
        let is_efficient = across == lines
            || (across * bytes >= LINE_BYTES && (across * bytes).is_multiple_of(SECTOR_BYTES));
        let blocks = lines.div_ceil(across) * tiles.div_ceil(THREADS / across);
        (!is_efficient, blocks, across)
    };
    (1..=lines.min(most).min(THREADS)).min_by_key(score).unwrap_or(1)
}

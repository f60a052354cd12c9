//! What a convolution's kernel does with its sums: it rounds them, stores them if they are read later, and runs the epilogue.
//!
//! A thread keeps the same `lanes` channels, from `channel` on, and takes a few pixels at a time. For its pixel number `i`, the
//! kernel says whether that `is_due`, and which is its `first` element.

use std::fmt::Write;

use super::{Problem, channels, rows};
use crate::backend::gpu::generate::Generator;
use crate::backend::gpu::generate::elements::combiner;
use crate::backend::gpu::generate::loops::Registers;
use crate::ir::plan::{Access, Along, Loop};
use crate::ir::{DType, Layout};

/// The pieces of source, in the order in which a kernel runs them.
#[derive(Default)]
pub(super) struct Epilogue {
    /// Before the first pixel.
    pub start: String,
    /// Before the sums, so that all loads of the pixels are under way together. None could pass an earlier pixel's store.
    pub loads: String,
    /// After the sums.
    pub finish: String,
    pub totals: Vec<Total>,
    /// The loops that reduce the partial totals, to be run after the job.
    pub later: Vec<Loop>,
}

/// A reduction over all pixels, such as a batch norm's.
pub(super) struct Total {
    /// The pack in which a thread keeps its share.
    pub name: String,
    pub dtype: DType,
    pub combiner: String,
    /// A pointer to a row of channels for each part of the pixels.
    pub partials: String,
}

/// How a kernel's threads meet its result.
pub(super) struct Pixels<'a> {
    pub lanes: usize,
    /// How many a thread takes at a time.
    pub count: usize,
    /// The parts that have totals of their own.
    pub parts: usize,
    /// As for `Generator::prefetch`.
    pub shares: usize,
    /// Statements that define `is_due` and `first`.
    pub place: &'a str,
    /// An expression for the sum of the lane `e`.
    pub sum: &'a str,
}

/// The registers that an epilogue takes of a thread.
#[derive(Default)]
pub(super) struct Needs {
    /// For each of its pixels.
    pub of_pixel: usize,
    pub of_totals: usize,
    /// Only after the sums.
    pub of_channels: usize,
}

impl Generator<'_> {
    pub(super) fn epilogue_registers(&self, problem: &Problem, lanes: usize) -> Needs {
        let Some(pass) = problem.epilogue else { return Needs::default() };
        let [_, result] = problem.source_and_result();
        let mut needs = Needs { of_totals: pass.accumulators.len() * lanes, ..Needs::default() };
        for load in pass.loads.iter().filter(|load| load.buffer != result.buffer) {
            let kind = if load.layout.is_broadcast() { &mut needs.of_channels } else { &mut needs.of_pixel };
            *kind += (lanes * self.dtype(load).size()).div_ceil(4);
        }
        needs
    }

    pub(super) fn fused_epilogue(&mut self, problem: &Problem, pixels: &Pixels) -> Epilogue {
        let &Pixels { lanes, count, parts, shares, place, sum } = pixels;
        let [_, result] = problem.source_and_result();
        let cols = channels(result);
        let mut pass = problem.epilogue.cloned().unwrap_or_default();
        let mut epilogue = Epilogue::default();
        let mut registers = Registers::default();
        let each_row = Layout::dense(&[cols]).expand(&[rows(result), cols]).coalesced();
        let mut loads = String::new();
        for (at, load) in pass.loads.iter().enumerate() {
            if load.buffer == result.buffer {
                registers.provide(load, "result".to_owned());
                continue;
            }
            let Some(preload) = self.preload(load, lanes) else { continue };
            if load.layout.coalesced().axes().eq(each_row.axes()) {
                let loaded = self.load_at(&preload, &format!("channel < {cols} ? channel : 0"));
                let _ = writeln!(epilogue.finish, "const auto of_channel{at} = {loaded};");
                registers.add(&preload, &format!("of_channel{at}"));
            } else if !load.layout.is_broadcast() {
                epilogue.loads += &self.prefetch(load, shares);
                let _ = writeln!(epilogue.loads, "{} of_pixel{at}[{count}];", preload.holder());
                let _ =
                    writeln!(loads, "of_pixel{at}[i] = {};", self.load_at(&preload, "is_due ? first : 0"));
                registers.add(&preload, &format!("of_pixel{at}[i]"));
            }
        }
        let _ = writeln!(epilogue.loads, "EACH(i, {count}) {{\n{place}{loads}}}");

        for (at, total) in pass.accumulators.iter_mut().enumerate() {
            let (dtype, identity) = self.identity(total);
            let name = format!("total{at}");
            let _ = writeln!(
                epilogue.start,
                "Pack<{dtype}, {lanes}> {name};\nEACH(e, {lanes}) {name}.at[e] = {identity};"
            );
            if parts > 1 {
                epilogue.later.push(self.in_two_stages(
                    total,
                    parts * cols,
                    Along::Column { segment: parts },
                    cols,
                ));
            }
            let partials = self.pointer(&Access::dense(total.buffer, &[parts * cols]));
            epilogue.totals.push(Total {
                name,
                dtype,
                combiner: combiner(total.op.combiner(), dtype),
                partials,
            });
        }

        let mut each = format!(
            "f32 own[{lanes}];\nEACH(e, {lanes}) own[e] = {sum};\nconst auto result = rounded_sums<{}>(own);\n",
            self.dtype(result)
        );
        let reads_here = pass.loads.iter().filter(|load| load.buffer == result.buffer).count();
        if problem.epilogue.is_none() || self.reads[result.buffer] > reads_here {
            let _ = writeln!(each, "store({} + first, result);", self.pointer(result));
        }
        let totals: Vec<String> =
            epilogue.totals.iter().map(|total| format!("{}.at[e]", total.name)).collect();
        each += &self.statements(&pass, lanes, &mut registers, &totals);
        let _ = writeln!(epilogue.finish, "EACH(i, {count}) {{\n{place}if (is_due) {{\n{each}}}\n}}");
        epilogue
    }
}

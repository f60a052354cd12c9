//! A loop with no totals of rows. A thread takes a few neighbours, and goes down their columns if those have totals, or values
//! that it would otherwise load again for every row.

use std::fmt::Write;

use super::preload::{BATCH_REGISTERS, Preload, batches};
use super::{MOST_ROWS, Registers, WAVE};
use crate::backend::gpu::generate::elements::combiner;
use crate::backend::gpu::generate::{Generator, THREADS};
use crate::ir::plan::{Access, Accumulator, Along, Loop};

/// Up to this many rows, one block totals a column.
const SHORT_COLUMN: usize = 1024;
/// The fewest rows that are worth a thread, and that are worth going down without totals.
const FEWEST_ROWS: usize = 4;
const FEWEST_SHARING_ROWS: usize = 128;
/// The most threads that stand side by side over a long column. With more, the blocks would leave more partial totals.
const MOST_ACROSS: usize = 64;
/// The registers of a thread that may go to totals and to loaded values.
const MOST_KEPT: usize = 84;

/// How the elements are shared out. A line is the neighbouring columns of one thread, through a `segment` of rows.
#[derive(Clone, Copy)]
struct Lines {
    count: usize,
    lanes: usize,
    cols: usize,
    segment: usize,
    /// The lines that the threads of a block stand across, and the blocks that share the rows of each.
    across: usize,
    parts: usize,
}

impl Lines {
    fn new(pass: &Loop, lanes: usize, [segment, cols]: [usize; 2]) -> Self {
        let count = pass.len / segment / lanes;
        if segment <= SHORT_COLUMN && !pass.accumulators.is_empty() {
            let mut across =
                count.next_power_of_two().min(32).max(THREADS / segment.next_power_of_two().min(THREADS));
            while across > 2 && segment > FEWEST_ROWS * THREADS / across && count.div_ceil(across) < WAVE {
                across /= 2;
            }
            return Self { count, lanes, cols, segment, across, parts: 1 };
        }
        let chunks = count.div_ceil(MOST_ACROSS);
        let across = count.div_ceil(chunks);
        let steps = segment.div_ceil(THREADS / across);
        let in_a_wave = (WAVE / chunks).min(steps / FEWEST_ROWS).max(1);
        let parts = steps.div_ceil(MOST_ROWS).next_multiple_of(in_a_wave);
        Self { count, lanes, cols, segment, across, parts }
    }

    fn down(self) -> usize {
        THREADS / self.across
    }

    /// Whether all rows of a segment have the same elements of `access`.
    fn repeats(self, access: &Access) -> bool {
        access.layout.split_rows(self.cols).is_some_and(|(rows, _)| {
            let (run, stride) = rows.innermost();
            stride == 0 && run.is_multiple_of(self.segment)
        })
    }
}

/// `[segment, cols]`, if several loads repeat one row through many, as the statistics of a batch norm do.
fn shared_rows(pass: &Loop) -> Option<[usize; 2]> {
    let repeated = |from: &Access| {
        let layout = from.layout.coalesced();
        let (&[segment, cols], &strides) = layout.shape.last_chunk().zip(layout.strides.last_chunk())?;
        // Rows that are no whole packs would leave a thread one element at a time.
        (strides == [0, 1] && segment >= FEWEST_SHARING_ROWS && cols.is_multiple_of(4))
            .then_some([segment, cols])
    };
    let all: Vec<[usize; 2]> = pass.loads.iter().filter_map(repeated).collect();
    let shortest = all.iter().copied().min()?;
    (all.len() > 1 && all.iter().all(|&[_, cols]| cols == shortest[1])).then_some(shortest)
}

impl Generator<'_> {
    pub(super) fn by_columns(&mut self, mut pass: Loop) {
        let totalled = pass.segment().zip(pass.cols).map(|(segment, cols)| [segment, cols]);
        let Some([segment, cols]) = totalled.or_else(|| shared_rows(&pass)) else {
            let lanes = self.lanes([(&pass, pass.cols.unwrap_or(pass.len))].into_iter());
            let body = self.statements(&pass, lanes, &mut Registers::default(), &[]);
            return self.launch_each(pass.len / lanes, &format!("const I first = item * {lanes};\n{body}"));
        };
        let lanes = self.lanes([(&pass, cols)].into_iter());
        let lines @ Lines { count, across, parts, .. } = Lines::new(&pass, lanes, [segment, cols]);
        let partials = count * lanes * parts;
        let totals = pass.accumulators.iter_mut().filter(|_| parts > 1);
        let later: Vec<Loop> = totals
            .map(|total| self.in_two_stages(total, partials, Along::Column { segment: parts }, cols))
            .collect();
        let chunks = count.div_ceil(across);
        let mut body = format!(
            "const I line = block % {chunks} * {across} + (I)threadIdx.x % {across}, part = block / {chunks};\n\
             const I group = line * {lanes} / {cols}, col = line * {lanes} % {cols}, level = threadIdx.x / {across};\n"
        );
        for (at, total) in pass.accumulators.iter().enumerate() {
            let (dtype, identity) = self.identity(total);
            let _ = writeln!(
                body,
                "Pack<{dtype}, {lanes}> total{at};\nEACH(e, {lanes}) total{at}.at[e] = {identity};"
            );
        }
        let rows = self.down_a_line(&pass, lines);
        let _ = writeln!(body, "if (line < {count} && level < {}) {{\n{rows}}}", lines.down());
        let room = self.room_for_columns(&pass.accumulators, lanes, across);
        let place = [&format!("line < {count}"), &format!("(group * {parts} + part) * {cols} + col")];
        for (at, total) in pass.accumulators.iter().enumerate() {
            body += &self.store_columns(
                total,
                &format!("total{at}"),
                [lanes, across, room],
                place.map(String::as_str),
            );
        }
        self.launch(chunks * parts, &body);
        later.into_iter().for_each(|pass| self.by_columns(pass));
    }

    /// All that a thread does with its rows. Those of the blocks are interleaved, so the grid sweeps through memory once.
    fn down_a_line(&mut self, pass: &Loop, lines: Lines) -> String {
        let Lines { lanes, cols, segment, parts, .. } = lines;
        let (fixed, moving): (Vec<Preload>, Vec<Preload>) = self
            .preloads(pass, std::slice::from_ref(pass), lanes)
            .into_iter()
            .partition(|preload| lines.repeats(&preload.from));
        let mut registers = Registers::default();
        let mut text = format!("const I top = group * {segment} * {cols} + col;\n");
        for (at, preload) in fixed.iter().enumerate() {
            let _ = writeln!(text, "const auto fixed{at} = {};", self.load_at(preload, "top"));
            registers.add(preload, &format!("fixed{at}"));
        }

        let for_totals =
            pass.accumulators.iter().map(|total| self.buffers[total.buffer].dtype.size().div_ceil(4));
        let taken = lanes * for_totals.sum::<usize>() + fixed.iter().map(Preload::registers).sum::<usize>();
        let step = parts * lines.down();
        let room = MOST_KEPT.saturating_sub(taken).min(BATCH_REGISTERS);
        let [batches, turns] = batches(segment.div_ceil(step), &moving, room);
        let [mut declarations, mut loads] = <[String; 2]>::default();
        for (at, preload) in moving.iter().enumerate() {
            let _ = writeln!(declarations, "{} ahead{at}[{turns}];", preload.holder());
            let _ = writeln!(loads, "ahead{at}[turn] = {};", self.load_at(preload, "first"));
            registers.add(preload, &format!("ahead{at}[turn]"));
        }

        // Totals start from the last row, which the kernel ahead has left in the cache. They leave the first for the next one.
        let row =
            if pass.accumulators.is_empty() { "row".to_owned() } else { format!("({} - row)", segment - 1) };
        let each_turn = |work: &str| {
            format!(
                "EACH(turn, {turns}) {{\nconst I row = (batch * {turns} + turn) * {step} + part * {} + level;\n\
                 if (row < {segment}) {{\nconst I first = top + {row} * {cols};\n{work}}}\n}}\n",
                lines.down()
            )
        };
        let totals: Vec<String> = (0..pass.accumulators.len()).map(|at| format!("total{at}.at[e]")).collect();
        format!(
            "{text}_Pragma(\"unroll 1\") for (I batch = 0; batch < {batches}; batch++) {{\n{declarations}{}{}}}\n",
            each_turn(&loads),
            each_turn(&self.statements(pass, lanes, &mut registers, &totals)),
        )
    }

    /// The offset of the shared memory that `store_columns` needs for any of `totals`.
    pub(super) fn room_for_columns<'a>(
        &mut self,
        totals: impl IntoIterator<Item = &'a Accumulator>,
        lanes: usize,
        across: usize,
    ) -> usize {
        let size = totals.into_iter().map(|total| self.buffers[total.buffer].dtype.size()).max().unwrap_or(0);
        self.share(if across < THREADS { THREADS * lanes * size } else { 0 })
    }

    /// Totals the `pack` of all threads that stand below each other. If a column `is_due`, that is stored from `first` on.
    pub(super) fn store_columns(
        &mut self,
        total: &Accumulator,
        pack: &str,
        [lanes, across, room]: [usize; 3],
        [is_due, first]: [&str; 2],
    ) -> String {
        let buffer = &self.buffers[total.buffer];
        let (dtype, to) = (buffer.dtype, Access::dense(total.buffer, &[buffer.len]));
        format!(
            "down<{across}>({pack}, SHARED({dtype}, {room}), {});\n\
             if (threadIdx.x < {across} && {is_due}) EACH(e, {lanes}) {}[{first} + e] = {pack}.at[e];\n",
            combiner(total.op.combiner(), dtype),
            self.pointer(&to),
        )
    }
}

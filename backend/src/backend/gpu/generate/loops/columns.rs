//! A loop with no totals of rows: a thread for a few neighbours, or with totals of columns, for some rows of those.

use std::fmt::Write;

use super::Registers;
use crate::backend::gpu::generate::elements::combiner;
use crate::backend::gpu::generate::{BUSY_BLOCKS, Generator, THREADS};
use crate::ir::plan::{Access, Accumulator, Along, Loop};

/// Up to this many rows, one block totals a column.
const SHORT_COLUMN: usize = 1024;
/// The fewest rows that are worth a thread, and the most that one should total.
const FEWEST_ROWS: usize = 4;
const MOST_ROWS: usize = 256;

/// How many of `lines` the threads of a block stand across, and the parts that each line's `segment` is cut into.
fn cut(lines: usize, segment: usize) -> [usize; 2] {
    let mut across =
        lines.next_power_of_two().min(32).max(THREADS / segment.next_power_of_two().min(THREADS));
    if segment <= SHORT_COLUMN {
        while across > 2
            && segment > FEWEST_ROWS * THREADS / across
            && lines.div_ceil(across) < BUSY_BLOCKS / 2
        {
            across /= 2;
        }
        return [across, 1];
    }
    let down = THREADS / across;
    let parts = (BUSY_BLOCKS / lines.div_ceil(across)).min(segment / (down * FEWEST_ROWS));
    [across, parts.max(segment.div_ceil(down * MOST_ROWS))]
}

impl Generator<'_> {
    pub(super) fn by_columns(&mut self, mut pass: Loop) {
        let lanes = self.lanes([(&pass, pass.cols.unwrap_or(pass.len))].into_iter());
        let Some((segment, cols)) = pass.segment().zip(pass.cols) else {
            let body = self.statements(&pass, lanes, &mut Registers::default(), &[]);
            return self.launch_each(pass.len / lanes, &format!("const I first = item * {lanes};\n{body}"));
        };
        let lines = pass.len / segment / lanes;
        let [across, parts] = cut(lines, segment);
        let span = segment.div_ceil(parts);
        let parts = segment.div_ceil(span);
        let partials = lines * lanes * parts;
        let totals = pass.accumulators.iter_mut().filter(|_| parts > 1);
        let later: Vec<Loop> = totals
            .map(|total| self.in_two_stages(total, partials, Along::Column { segment: parts }, cols))
            .collect();
        let chunks = lines.div_ceil(across);
        let mut body = format!(
            "const I line = block % {chunks} * {across} + (I)threadIdx.x % {across}, part = block / {chunks};\n\
             const I group = line * {lanes} / {cols}, col = line * {lanes} % {cols};\n"
        );
        let mut totals = Vec::new();
        for (at, total) in pass.accumulators.iter().enumerate() {
            let (dtype, identity) = self.identity(total);
            let _ = writeln!(
                body,
                "Pack<{dtype}, {lanes}> total{at};\nEACH(e, {lanes}) total{at}.at[e] = {identity};"
            );
            totals.push(format!("total{at}.at[e]"));
        }
        let _ = write!(
            body,
            "for (I row = part * {span} + (I)threadIdx.x / {across}; line < {lines} && row < (part + 1) * {span} && row < {segment}; row += {}) {{\n\
             const I first = (group * {segment} + row) * {cols} + col;\n{}}}\n",
            THREADS / across,
            self.statements(&pass, lanes, &mut Registers::default(), &totals),
        );
        let room = self.room_for_columns(&pass.accumulators, lanes, across);
        let place = [&format!("line < {lines}"), &format!("(group * {parts} + part) * {cols} + col")];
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

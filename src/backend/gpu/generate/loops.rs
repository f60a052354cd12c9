//! Fused loops and their reductions. No sum uses atomics, so a run always gives the same bits.

use std::fmt::Write;

use super::elements::{apply, combine, constant, from_bits};
use super::{Generator, Parameter, THREADS};
use crate::ir::Scalar;
use crate::ir::plan::{Access, Accumulator, Action, Along, Home, Loop, Step};

/// The threads that keep a large GPU busy.
pub(super) const BUSY: usize = 1 << 16;
/// Up to here a row is shared by 32 threads, and beyond by a block.
const SHORT_ROW: usize = 1024;
/// The part of a long row that a block takes.
const PART: usize = 8 * THREADS;
const SHARED_BYTES: usize = 32 << 10;

fn team_for(cols: usize) -> usize {
    if cols > SHORT_ROW { THREADS } else { cols.next_power_of_two().min(32) }
}

/// Whether a team for each row would leave most of the GPU idle, or total too much in one thread.
fn needs_parts(rows: usize, cols: usize) -> bool {
    cols > 2 * PART && (rows * THREADS < BUSY / 4 || cols > THREADS * PART)
}

impl Generator<'_> {
    pub(super) fn loops(&mut self, rows: usize, mut loops: Vec<Loop>) {
        if loops.len() == 1 && !loops[0].reduces_rows() {
            return self.by_columns(loops.remove(0));
        }
        let rows = if loops.len() == 1 { loops[0].len / loops[0].cols.unwrap_or(1) } else { rows };
        let widest = loops.iter().map(|pass| pass.len / rows).max().unwrap_or(1);
        let is_long = needs_parts(rows, widest);
        self.place_tiles(&loops, rows, (!is_long).then(|| THREADS / team_for(widest)));
        if is_long && loops.len() > 1 {
            return loops.into_iter().for_each(|pass| self.loops(1, vec![pass]));
        }
        let mut later: Vec<Loop> = loops.iter_mut().flat_map(|pass| self.put_off_columns(pass)).collect();
        let parts = if is_long { widest.div_ceil(PART) } else { 1 };
        if is_long {
            later.extend(self.total_in_two_stages(&mut loops[0], rows * parts, Along::Row, parts));
        }
        self.by_rows(rows, parts, team_for(widest), &loops);
        later.into_iter().for_each(|pass| self.loops(1, vec![pass]));
    }

    /// What one loop hands to the next lies in shared memory, if the rows of a block's `teams` fit there.
    fn place_tiles(&mut self, loops: &[Loop], rows: usize, teams: Option<usize>) {
        let mut left = SHARED_BYTES;
        for at in loops.iter().flat_map(Loop::written) {
            let buffer = self.done.buffers[at].clone();
            match teams.map(|teams| teams * (buffer.len / rows)) {
                _ if buffer.home != Home::Tile => {}
                Some(len) if len * buffer.dtype.size() <= left => {
                    left -= len * buffer.dtype.size();
                    self.declare(format_args!(
                        "__shared__ {} tile{}[{len}];",
                        buffer.dtype,
                        tile_number(loops, at)
                    ));
                }
                _ => self.done.buffers[at].home = self.reserve(buffer.bytes()),
            }
        }
    }

    /// Makes a loop that works by rows store what it would total by columns. Returns the loops that do that.
    fn put_off_columns(&mut self, pass: &mut Loop) -> Vec<Loop> {
        let by_columns: Vec<Accumulator> =
            pass.accumulators.extract_if(.., |total| total.along != Along::Row).collect();
        let put_off = |total: Accumulator| {
            let terms = self.temporary(&[pass.len], pass.steps[total.register].dtype);
            pass.stores.push((total.register, terms.clone()));
            self.reduction(terms, pass.cols, total)
        };
        by_columns.into_iter().map(put_off).collect()
    }

    /// Makes each total of a loop write `len` partial results. Returns the loops that reduce those.
    fn total_in_two_stages(&mut self, pass: &mut Loop, len: usize, along: Along, cols: usize) -> Vec<Loop> {
        let redirect = |total: &mut Accumulator| {
            let partial = self.temporary(&[len], self.done.buffers[total.buffer].dtype);
            let buffer = std::mem::replace(&mut total.buffer, partial.buffer);
            self.reduction(partial, Some(cols), Accumulator { along, buffer, ..*total })
        };
        pass.accumulators.iter_mut().map(redirect).collect()
    }

    fn reduction(&self, terms: Access, cols: Option<usize>, total: Accumulator) -> Loop {
        Loop {
            len: terms.layout.len(),
            cols,
            steps: vec![Step { action: Action::Load(0), dtype: self.dtype(&terms) }],
            loads: vec![terms],
            accumulators: vec![Accumulator { register: 0, ..total }],
            ..Loop::default()
        }
    }

    /// A thread for each element, or with totals, for a stretch of a column.
    fn by_columns(&mut self, mut pass: Loop) {
        let Some((segment, cols)) = pass.segment().zip(pass.cols) else {
            let body = self.statements(&pass, &[], 1);
            return self.launch_each(pass.len, &format!("const I i = item;\n{body}"));
        };
        let span = if segment <= 64 { segment } else { (pass.len / BUSY).clamp(32, 256) };
        let parts = segment.div_ceil(span);
        let items = pass.len / segment * parts;
        let later = match parts {
            1 => Vec::new(),
            _ => self.total_in_two_stages(&mut pass, items, Along::Column { segment: parts }, cols),
        };
        let mut body = format!(
            "{}const I first = item / {cols} % {parts} * {span}, above = item / {cols} / {parts} * {segment};\n\
             for (I row = first; row < first + {span} && row < {segment}; row++) {{\n\
             const I i = (above + row) * {cols} + item % {cols};\n{}}}\n",
            self.accumulators(&pass),
            self.statements(&pass, &[], 1),
        );
        for (at, total) in pass.accumulators.iter().enumerate() {
            let _ = writeln!(
                body,
                "{} = total{at};",
                self.element(&Access::dense(total.buffer, &[items]), "item")
            );
        }
        self.launch_each(items, &body);
        later.into_iter().for_each(|pass| self.by_columns(pass));
    }

    /// A team for each of the `parts` of each row, which takes the loops in turn.
    fn by_rows(&mut self, rows: usize, parts: usize, team: usize, loops: &[Loop]) {
        let mut body = format!("const I row = item / {parts};\n");
        for pass in loops {
            let cols = pass.len / rows;
            let span = if parts > 1 { PART } else { cols };
            let _ = write!(
                body,
                "{{\n{}const I first = item % {parts} * {span};\n\
                 for (I col = first + lane; is_due && col < first + {span} && col < {cols}; col += {team}) {{\n\
                 const I i = row * {cols} + col;\n{}}}\n",
                self.accumulators(pass),
                self.statements(pass, loops, rows),
            );
            for (at, total) in pass.accumulators.iter().enumerate() {
                let dtype = self.done.buffers[total.buffer].dtype;
                let _ = write!(
                    body,
                    "total{at} = across<{team}>(total{at}, []({dtype} a, {dtype} b) {{ return {}; }});\n\
                     if (is_due && lane == 0) {} = total{at};\n",
                    combine(total.op.combiner(), "a", "b", dtype),
                    self.element(&Access::dense(total.buffer, &[rows * parts]), "item"),
                );
            }
            body += if loops.len() > 1 { "}\n__syncthreads();\n" } else { "}\n" };
        }
        self.launch_teams(rows * parts, team, &body);
    }

    fn accumulators(&self, pass: &Loop) -> String {
        let declare = |(at, total): (usize, &Accumulator)| {
            let dtype = self.done.buffers[total.buffer].dtype;
            format!("{dtype} total{at} = {};\n", constant(total.op.identity(dtype), dtype))
        };
        pass.accumulators.iter().enumerate().map(declare).collect()
    }

    /// The register program for the element `i`, in a kernel that runs `loops` over `rows`.
    fn statements(&mut self, pass: &Loop, loops: &[Loop], rows: usize) -> String {
        self.reach(pass.len);
        let mut text = String::new();
        for (at, &Step { ref action, dtype }) in pass.steps.iter().enumerate() {
            let value = match *action {
                Action::Load(load) => self.place(&pass.loads[load], loops, rows),
                Action::Const(bits) => constant(Scalar::decode(bits, dtype), dtype),
                Action::Scalar(scalar) => {
                    from_bits(&self.parameter(Parameter::Scalar(pass.scalars[scalar], dtype)), dtype)
                }
                Action::Apply(op, ref inputs) => {
                    let names: Vec<String> = inputs.iter().map(|input| format!("r{input}")).collect();
                    let names: Vec<&str> = names.iter().map(String::as_str).collect();
                    apply(op, &names, pass.steps[inputs[0]].dtype, dtype)
                }
            };
            let _ = writeln!(text, "const {dtype} r{at} = {value};");
        }
        for (register, to) in &pass.stores {
            let _ = writeln!(text, "{} = r{register};", self.place(to, loops, rows));
        }
        for (at, total) in pass.accumulators.iter().enumerate() {
            let sum = format!("total{at}");
            let term = format!("r{}", total.register);
            let _ = writeln!(
                text,
                "{sum} = {};",
                combine(total.op.combiner(), &sum, &term, pass.steps[total.register].dtype)
            );
        }
        text
    }

    fn place(&mut self, access: &Access, loops: &[Loop], rows: usize) -> String {
        let buffer = self.done.buffers[access.buffer].clone();
        let offset = access.layout.offset;
        match buffer.home {
            Home::Iota => {
                let shift = self.parameter(Parameter::Shift(access.clone()));
                let distance = self.distance(&access.layout, "i");
                format!("({})((i64){shift} + {offset} + {distance})", buffer.dtype)
            }
            Home::Tile => {
                let number = tile_number(loops, access.buffer);
                let distance = self.distance(&access.layout, "i");
                format!("tile{number}[{offset} + {distance} + (seat - row) * {}]", buffer.len / rows)
            }
            _ => self.element(access, "i"),
        }
    }
}

/// Counted within the kernel, so that the same kernel of another layer has the same source.
fn tile_number(loops: &[Loop], buffer: usize) -> usize {
    loops
        .iter()
        .flat_map(Loop::written)
        .position(|written| written == buffer)
        .expect("a loop writes each tile")
}

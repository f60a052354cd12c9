//! Loops that take turns on each row, for which there is a team of threads.
//!
//! A thread meets the same columns in every loop, so it keeps a short row in registers from one to the next, and likewise
//! the totals of its columns from row to row. All threads of a team hold the values of which the row has only one.

use std::fmt::Write;

use super::long_rows::Cached;
use super::statements::is_same;
use super::{BUSY, MOST_ROWS, PART, Registers, WAVE};
use crate::backend::gpu::generate::elements::combiner;
use crate::backend::gpu::generate::{Generator, THREADS};
use crate::ir::DType;
use crate::ir::plan::{Access, Accumulator, Along, Home, Loop};

/// A row is short if a thread takes no more packs of it than this.
const MOST_TURNS: usize = 4;
/// The registers of a thread that may go to keeping things.
const MOST_KEPT: usize = 96;
/// With that of the totals of columns, it is within the 48 kB that every GPU has.
pub(super) const SHARED_BYTES: usize = 24 << 10;
/// The elements of a row that a thread of a small team may take, without and with totals of columns.
const MOST_ELEMENTS: [usize; 2] = [16, 12];

/// How the rows are shared out.
#[derive(Clone, Copy)]
pub(super) struct Teams {
    pub rows: usize,
    /// Of each row.
    parts: usize,
    /// The threads of a team, and the neighbours that each takes in a turn.
    size: usize,
    pub lanes: usize,
    /// In the grid. Each takes as many rows as it must.
    blocks: usize,
    /// Whether a loop may be one of single values.
    has_several_loops: bool,
}

impl Teams {
    pub fn is_single(self, pass: &Loop) -> bool {
        self.has_several_loops && pass.len == self.rows && pass.accumulators.is_empty()
    }

    pub fn turns(self, len: usize) -> usize {
        if self.parts > 1 { PART } else { len / self.rows }.div_ceil(self.size * self.lanes)
    }

    pub fn is_long(self, pass: &Loop) -> bool {
        self.parts > 1 || self.turns(pass.len) > MOST_TURNS
    }

    /// Statements that do `work` on the elements from `first` on, if the thread has any of `pass` in this `turn`.
    pub fn in_turn(self, pass: &Loop, work: &str) -> String {
        let Self { rows, parts, size, lanes, .. } = self;
        let cols = pass.len / rows;
        format!(
            "const I col = item % {parts} * {PART} + (turn * {size} + lane) * {lanes}, first = row * {cols} + col;\n\
             if (is_due && turn < {} && col < {cols}) {{\n{work}}}\n",
            self.turns(pass.len),
        )
    }

    fn in_a_block(self) -> usize {
        THREADS / self.size
    }

    /// Takes the registers for an array of `len` from those that are `left`, if it can be kept.
    fn can_keep(self, len: usize, dtype: DType, left: &mut usize) -> bool {
        let registers = self.turns(len) * self.lanes * dtype.size().div_ceil(4);
        let fits = self.parts == 1 && self.turns(len) <= MOST_TURNS && registers <= *left;
        *left -= if fits { registers } else { 0 };
        fits
    }
}

/// `[size, lanes]` for rows of `cols`. Many rows get the smallest team that leaves the fewest threads idle, since a
/// smaller one exchanges less and has more loads in flight.
fn team_for(rows: usize, cols: usize, lanes: usize, has_columns: bool) -> [usize; 2] {
    let largest = (cols / lanes).max(1).next_power_of_two().min(THREADS);
    if rows * largest < BUSY {
        return [largest, lanes];
    }
    let elements = |[size, lanes]: [usize; 2]| cols.div_ceil(size * lanes) * lanes;
    let fits = |team: &[usize; 2]| {
        team[0] < largest
            && elements(*team) <= MOST_ELEMENTS[usize::from(has_columns)].min(MOST_TURNS * team[1])
    };
    let smaller =
        [32, 64, 128].into_iter().flat_map(|size| [[size, lanes], [size, lanes.min(4)]]).filter(fits);
    smaller.chain([[largest, lanes]]).min_by_key(|&team| team[0] * elements(team)).unwrap_or([largest, lanes])
}

fn is_of_rows(total: &Accumulator) -> bool {
    total.along == Along::Row
}

impl Generator<'_> {
    /// With more than one of `parts` to a row, there is one loop.
    pub(super) fn by_rows(&mut self, rows: usize, parts: usize, mut loops: Vec<Loop>) {
        let teams = Teams { rows, parts, size: 1, lanes: 1, blocks: 1, has_several_loops: loops.len() > 1 };
        let wide = loops.iter().filter(|pass| !teams.is_single(pass)).map(|pass| (pass, pass.len / rows));
        let lanes = self.lanes(wide.clone());
        let widest = wide.map(|(_, cols)| cols).fold(1, usize::max);
        let [size, lanes] = team_for(rows, widest, lanes, loops.iter().any(|pass| pass.segment().is_some()));
        let teams = Teams { size, lanes, ..teams };

        // Each loop beyond a norm's few has addresses and totals that take registers too.
        let more_loops = loops.iter().filter(|pass| !teams.is_single(pass)).count().saturating_sub(4);
        let mut left = MOST_KEPT.saturating_sub(8 * more_loops);
        if more_loops > 4 {
            self.function.resident = Some(1);
        }
        let mut later: Vec<Loop> =
            loops.iter_mut().flat_map(|pass| self.put_off_columns(pass, teams, &mut left)).collect();
        let needed = (rows * parts).div_ceil(teams.in_a_block());
        let has_columns = loops.iter().any(|pass| pass.segment().is_some());
        let blocks =
            if has_columns { needed.div_ceil(MOST_ROWS).next_multiple_of(WAVE).min(needed) } else { needed };
        let teams = Teams { blocks, ..teams };
        for pass in &mut loops {
            let cols = pass.len / rows;
            for total in &mut pass.accumulators {
                if is_of_rows(total) && parts > 1 {
                    later.push(self.in_two_stages(total, rows * parts, Along::Row, parts));
                } else if !is_of_rows(total) && blocks > 1 {
                    later.push(self.in_two_stages(
                        total,
                        blocks * cols,
                        Along::Column { segment: blocks },
                        cols,
                    ));
                }
            }
        }

        let [start, end] = self.column_totals(&loops, teams);
        let row = self.row(&loops, teams, left);
        let body = format!(
            "const I team_index = threadIdx.x / {size}, lane = threadIdx.x % {size};\n{start}\
             _Pragma(\"unroll 1\") for (I round = block; round < {needed}; round += {blocks}) {{\n\
             const I item = round * {} + team_index, row = item / {parts};\nconst bool is_due = item < {};\n{row}}}\n{end}",
            teams.in_a_block(),
            rows * parts,
        );
        self.launch(blocks, &body);
        later.into_iter().for_each(|pass| self.loops(1, vec![pass]));
    }

    /// Makes a loop store the terms of those totals of columns that it has no registers for. Returns the loops that add them.
    fn put_off_columns(&mut self, pass: &mut Loop, teams: Teams, left: &mut usize) -> Vec<Loop> {
        let stays = |total: &Accumulator, left: &mut usize| match total.along {
            Along::Row => true,
            Along::Column { segment } => {
                segment == teams.rows && teams.can_keep(pass.len, pass.steps[total.register].dtype, left)
            }
        };
        let (kept, others) =
            pass.accumulators.iter().cloned().partition::<Vec<_>, _>(|total| stays(total, left));
        pass.accumulators = kept;
        let put_off = |total: Accumulator| {
            let terms = self.temporary(&[pass.len], pass.steps[total.register].dtype);
            pass.stores.push((total.register, terms.clone()));
            self.reduction(terms, pass.cols, total)
        };
        others.into_iter().map(put_off).collect()
    }

    /// What a block does with the totals of columns before its first row, and after its last.
    fn column_totals(&mut self, loops: &[Loop], teams: Teams) -> [String; 2] {
        let Teams { size, lanes, .. } = teams;
        let all = loops.iter().flat_map(|pass| &pass.accumulators);
        let room = self.room_for_columns(all.filter(|total| !is_of_rows(total)), lanes, size);
        let [mut start, mut end] = <[String; 2]>::default();
        for (number, pass) in loops.iter().enumerate() {
            let (cols, turns) = (pass.len / teams.rows, teams.turns(pass.len));
            for (at, total) in pass.accumulators.iter().enumerate().filter(|(_, total)| !is_of_rows(total)) {
                let (dtype, identity) = self.identity(total);
                let name = format!("columns{number}_{at}");
                let _ = writeln!(
                    start,
                    "Pack<{dtype}, {lanes}> {name}[{turns}];\nEACH(turn, {turns}) EACH(e, {lanes}) {name}[turn].at[e] = {identity};"
                );
                let place = [format!("col < {cols}"), format!("block * {cols} + col")];
                let _ = writeln!(
                    end,
                    "EACH(turn, {turns}) {{\nconst I col = (turn * {size} + lane) * {lanes};\n{}}}",
                    self.store_columns(
                        total,
                        &format!("{name}[turn]"),
                        [lanes, size, room],
                        place.each_ref().map(String::as_str)
                    ),
                );
            }
        }
        [start, end]
    }

    /// All that a team does with one row, or one part of it.
    fn row(&mut self, loops: &[Loop], teams: Teams, mut registers_left: usize) -> String {
        let Teams { size, lanes, .. } = teams;
        let mut text = String::new();
        let mut registers = Registers::default();
        let singles = self.keep_singles(loops, teams, &mut registers, &mut text);
        text += &self.load_row(loops, teams, &mut registers_left, &mut registers);
        self.keep_packs(loops, teams, registers_left, &mut registers, &mut text);
        let passes_through_memory = self.place_others(loops, teams, &mut registers);
        let mut cached: Vec<Cached> = self.cache_rows(loops, teams);
        for (number, pass) in loops.iter().enumerate() {
            if teams.is_single(pass) {
                let _ = writeln!(
                    text,
                    "if (is_due) {{\nconst I first = row;\n{}}}",
                    self.statements(pass, 1, &mut registers, &[])
                );
                continue;
            }
            let name = |(at, total): (usize, &Accumulator)| match is_of_rows(total) {
                true => format!("total{number}_{at}"),
                false => format!("columns{number}_{at}[turn].at[e]"),
            };
            let totals: Vec<String> = pass.accumulators.iter().enumerate().map(name).collect();
            if teams.is_long(pass) {
                text += &self.along_long_row(loops, pass, teams, &mut cached, &mut registers, &totals);
            } else {
                let work = teams.in_turn(pass, &self.statements(pass, lanes, &mut registers, &totals));
                let _ = writeln!(text, "EACH(turn, {}) {{\n{work}}}", teams.turns(pass.len));
            }
            for (total, name) in pass.accumulators.iter().zip(&totals).filter(|(total, _)| is_of_rows(total))
            {
                let combiner = combiner(total.op.combiner(), self.buffers[total.buffer].dtype);
                let _ = writeln!(text, "{name} = across<{size}>({name}, {combiner});");
            }
            text += if passes_through_memory { "__syncthreads();\n" } else { "" };
        }
        // One may be stored over another, which all threads must have loaded by then.
        let is_own = |from: &Access| singles.iter().any(|(to, _)| to.buffer == from.buffer);
        let mut single_loads = loops.iter().filter(|pass| teams.is_single(pass)).flat_map(|pass| &pass.loads);
        text += if single_loads.any(|from| !is_own(from)) { "__syncthreads();\n" } else { "" };
        for (to, name) in singles {
            if self.buffers[to.buffer].home != Home::Tile {
                let _ = writeln!(text, "if (is_due && lane == 0) {} = {name};", self.element(&to, "item"));
            }
        }
        if cached.is_empty() && loops.iter().any(|pass| teams.turns(pass.len) > MOST_TURNS) {
            self.function.bytes = Some(loops.iter().map(|pass| self.bytes(pass.accesses())).sum());
        }
        text
    }

    /// Declares a variable for each value of which a row has only one. Returns them, and where they belong.
    fn keep_singles(
        &self,
        loops: &[Loop],
        teams: Teams,
        registers: &mut Registers,
        text: &mut String,
    ) -> Vec<(Access, String)> {
        let mut singles = Vec::new();
        for (number, pass) in loops.iter().enumerate() {
            for (at, total) in pass.accumulators.iter().enumerate().filter(|(_, total)| is_of_rows(total)) {
                let (dtype, identity) = self.identity(total);
                let _ = writeln!(text, "{dtype} total{number}_{at} = {identity};");
                singles.push((
                    Access::dense(total.buffer, &[teams.rows * teams.parts]),
                    format!("total{number}_{at}"),
                ));
            }
            for (at, (_, to)) in pass.stores.iter().enumerate().filter(|_| teams.is_single(pass)) {
                let _ = writeln!(text, "{} single{number}_{at} = {{}};", self.dtype(to));
                singles.push((to.clone(), format!("single{number}_{at}")));
            }
        }
        registers.single = singles.iter().map(|(to, name)| (to.buffer, name.clone())).collect();
        singles
    }

    /// Loads what all loops need of a short row before the first one starts, as far as the registers go, and likewise any value
    /// that is the same all along a row. A block that takes several rows also has the cache fetch its next.
    fn load_row(
        &mut self,
        loops: &[Loop],
        teams: Teams,
        left: &mut usize,
        registers: &mut Registers,
    ) -> String {
        let step = teams.blocks * teams.in_a_block();
        let mut text = String::new();
        for pass in loops.iter().filter(|pass| !teams.is_single(pass)) {
            let (cols, turns) = (pass.len / teams.rows, teams.turns(pass.len));
            for preload in self.preloads(pass, loops, teams.lanes) {
                let (from, name) = (&preload.from, format!("kept{}", registers.packs.len()));
                if registers.holds(from) {
                    continue;
                }
                let mut load = |to: &str, first: &str| {
                    let pointer = self.pointer(from);
                    let own = format!("&{pointer}[{}]", self.distance(&from.layout, first));
                    let mut text = format!("{to} = {};\n", preload.load(&own));
                    if step < teams.rows {
                        let next = self.distance(&from.layout, &format!("{first} + {}", step * cols));
                        let _ = writeln!(
                            text,
                            "if (row + {step} < {}) prefetch(&{pointer}[{next}]);",
                            teams.rows
                        );
                    }
                    text
                };
                if from.layout.split_rows(cols).is_some_and(|(_, row)| row.extent() == (0, 0)) {
                    let load = load(&name, &format!("row * {cols}"));
                    let _ = writeln!(text, "{} {name};\nif (is_due) {{\n{load}}}", preload.holder());
                    registers.add(&preload, &name);
                } else if !teams.is_long(pass)
                    && !from.layout.is_broadcast()
                    && turns * preload.registers() <= *left
                {
                    *left -= turns * preload.registers();
                    let own = format!("{name}[turn]");
                    let load = teams.in_turn(pass, &load(&own, "first"));
                    let _ = writeln!(
                        text,
                        "{} {name}[{turns}];\nEACH(turn, {turns}) {{\n{load}}}",
                        preload.holder()
                    );
                    registers.add(&preload, &own);
                }
            }
        }
        text
    }

    /// Declares an array for what a later loop would load again, as far as the registers go.
    fn keep_packs(
        &self,
        loops: &[Loop],
        teams: Teams,
        mut left: usize,
        registers: &mut Registers,
        text: &mut String,
    ) {
        for (number, pass) in loops.iter().enumerate().filter(|(_, pass)| !teams.is_single(pass)) {
            let later = || loops[number + 1..].iter().flat_map(|pass| &pass.loads);
            // What is loaded of an earlier loop's results, and not kept since then, must pass through memory.
            let from_outside = pass
                .loads
                .iter()
                .filter(|load| loops.iter().flat_map(Loop::written).all(|buffer| buffer != load.buffer));
            let own = from_outside.chain(pass.stores.iter().map(|(_, to)| to));
            for access in own.filter(|access| later().any(|load| is_same(load, access))) {
                let (dtype, kept) = (self.dtype(access), registers.packs.len());
                let is_worth_it =
                    !access.layout.is_broadcast() && self.buffers[access.buffer].home != Home::Iota;
                if is_worth_it
                    && pass.len > teams.rows
                    && !registers.holds(access)
                    && teams.can_keep(pass.len, dtype, &mut left)
                {
                    let _ = writeln!(
                        text,
                        "Pack<{dtype}, {}> kept{kept}[{}];",
                        teams.lanes,
                        teams.turns(pass.len)
                    );
                    registers.packs.push((access.clone(), format!("kept{kept}[turn].at[e]"), false));
                }
            }
        }
    }

    /// What else one loop hands to another lies in shared memory, if a block's rows fit there. False if there is nothing.
    fn place_others(&mut self, loops: &[Loop], teams: Teams, registers: &mut Registers) -> bool {
        let is_loaded = |buffer: usize| {
            loops
                .iter()
                .flat_map(|pass| &pass.loads)
                .any(|load| load.buffer == buffer && !registers.holds(load))
        };
        let others: Vec<usize> =
            loops.iter().flat_map(Loop::written).filter(|&buffer| is_loaded(buffer)).collect();
        let mut left = SHARED_BYTES;
        for &at in &others {
            let buffer = self.buffers[at].clone();
            let bytes = teams.in_a_block() * buffer.bytes() / teams.rows;
            if buffer.home == Home::Tile && bytes <= left {
                left -= bytes;
                let start = format!("SHARED({}, {})", buffer.dtype, self.share(bytes));
                registers
                    .shared
                    .push((at, [start, format!("(team_index - row) * {}", buffer.len / teams.rows)]));
            } else {
                self.spill(at);
            }
        }
        !others.is_empty()
    }
}

//! Rows that are too long for registers, such as logits. Their loads go in batches, and a row that several loops read stays
//! in shared memory if two blocks have room for theirs.

use std::fmt::Write;

use super::Registers;
use super::preload::batches;
use super::rows::{SHARED_BYTES, Teams};
use super::statements::is_same;
use crate::backend::gpu::generate::{Generator, THREADS};
use crate::ir::plan::{Access, Loop};

/// Of a block's shared memory, what the driver and the exchanges within a team take.
const RESERVED_BYTES: usize = 2 << 10;
/// For a batch of loads. It is less than in a loop on its own, since the other loops' totals stay in registers.
const BATCH_REGISTERS: usize = 28;

/// A row in shared memory. Each thread reads only what it has put there, so no barrier is needed.
pub(super) struct Cached {
    from: Access,
    offset: usize,
    is_filled: bool,
}

impl Generator<'_> {
    pub(super) fn cache_rows(&mut self, loops: &[Loop], teams: Teams) -> Vec<Cached> {
        let most = self.options.abilities.max_shared_bytes() / 2 - RESERVED_BYTES;
        let mut cached = Vec::<Cached>::new();
        for (number, pass) in loops.iter().enumerate().filter(|(_, pass)| teams.is_long(pass)) {
            for preload in self.preloads(pass, loops, teams.lanes) {
                let from = &preload.from;
                let is_read_again =
                    loops[number + 1..].iter().flat_map(|pass| &pass.loads).any(|load| is_same(load, from));
                let is_new = cached.iter().all(|row| !is_same(&row.from, from));
                let bytes = teams.turns(pass.len) * THREADS * preload.bytes();
                if is_read_again && is_new && !from.layout.is_broadcast() && self.share(0) + bytes <= most {
                    cached.push(Cached { from: preload.from, offset: self.share(bytes), is_filled: false });
                }
            }
        }
        // Any job in the same launch would be given as much, and so fewer of its blocks would fit.
        if !cached.is_empty() && self.share(0) > SHARED_BYTES {
            self.function.alone_with = Some(THREADS);
            self.function.resident = Some(2);
        }
        cached
    }

    /// All turns of `pass`, which is one of `loops`.
    pub(super) fn along_long_row(
        &mut self,
        loops: &[Loop],
        pass: &Loop,
        teams: Teams,
        cached: &mut [Cached],
        registers: &mut Registers,
        totals: &[String],
    ) -> String {
        let mut preloads = self.preloads(pass, loops, teams.lanes);
        preloads.retain(|preload| !registers.holds(&preload.from));
        let [batches, turns] = batches(teams.turns(pass.len), &preloads, BATCH_REGISTERS);
        let held = registers.packs.len();
        let [mut declarations, mut loads, mut work] = <[String; 3]>::default();
        for (at, preload) in preloads.iter().enumerate() {
            let (own, (dtype, len)) = (format!("ahead{at}[step]"), preload.moved());
            let slot =
                |row: &Cached| format!("SHARED({dtype}, {}) + (turn * THREADS + lane) * {len}", row.offset);
            let value = match cached.iter_mut().find(|row| is_same(&row.from, &preload.from)) {
                Some(row) if row.is_filled => preload.load(&slot(row)),
                Some(row) => {
                    row.is_filled = true;
                    let _ = writeln!(work, "store({}, {own});", slot(row));
                    self.load_at(preload, "first")
                }
                None => self.load_at(preload, "first"),
            };
            let _ = writeln!(declarations, "{} ahead{at}[{turns}];", preload.holder());
            let _ = writeln!(loads, "{own} = {value};");
            registers.add(preload, &own);
        }
        work += &self.statements(pass, teams.lanes, registers, totals);
        registers.packs.truncate(held);
        let [loads, work] = [loads, work].map(|text| {
            format!(
                "EACH(step, {turns}) {{\nconst I turn = batch * {turns} + step;\n{}}}\n",
                teams.in_turn(pass, &text)
            )
        });
        format!(
            "_Pragma(\"unroll 1\") for (I batch = 0; batch < {batches}; batch++) {{\n{declarations}{loads}{work}}}\n"
        )
    }
}

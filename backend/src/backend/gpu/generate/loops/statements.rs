//! A loop's register program, for a few neighbouring elements that are loaded and stored together.

use std::fmt::Write;

use super::preload::Preload;
use crate::backend::gpu::generate::elements::{apply, approximation, combine, constant, from_bits};
use crate::backend::gpu::generate::{Generator, Parameter, VECTOR_BYTES};
use crate::ir::plan::{Access, Accumulator, Action, Home, Loop, Step};
use crate::ir::{DType, Elementwise, Scalar, Unary};

/// With more arrays and totals than this, eight lanes would take so many registers that few threads could run.
const MOST_WIDE_ARRAYS: usize = 10;

/// What a job keeps out of the GPU's memory from one loop to the next.
#[derive(Default)]
pub(in crate::backend::gpu::generate) struct Registers {
    /// `(buffer, variable)` for those of which a thread meets one element.
    pub single: Vec<(usize, String)>,
    /// For accesses whose elements a thread keeps: an expression for the lane `e`, and whether that is filled yet.
    pub(super) packs: Vec<(Access, String, bool)>,
    /// `(buffer, start)` for those in shared memory: a pointer, and what to add to it for where the first row would lie.
    pub(super) shared: Vec<(usize, [String; 2])>,
}

fn find(names: &[(usize, String)], buffer: usize) -> Option<String> {
    names.iter().find(|(known, _)| *known == buffer).map(|(_, name)| name.clone())
}

impl Registers {
    /// Notes that `pack` already holds the thread's elements of `access`.
    pub fn provide(&mut self, access: &Access, pack: String) {
        self.packs.push((access.clone(), format!("{pack}.at[e]"), true));
    }

    pub(super) fn position_of(&self, access: &Access) -> Option<usize> {
        self.packs.iter().position(|(kept, ..)| is_same(kept, access))
    }

    pub fn add(&mut self, preload: &Preload, variable: &str) {
        self.packs.push((preload.from.clone(), preload.lane(variable), true));
    }

    pub(super) fn holds(&self, access: &Access) -> bool {
        find(&self.single, access.buffer).is_some() || self.position_of(access).is_some()
    }
}

pub(super) fn is_same(a: &Access, b: &Access) -> bool {
    a.buffer == b.buffer && a.shifts == b.shifts && a.layout.coalesced() == b.layout.coalesced()
}

/// There the last bit counts: an approximate 41 / 41 would become 0.
fn makes_whole_numbers(pass: &Loop) -> bool {
    pass.steps.iter().any(|step| match &step.action {
        Action::Apply(Elementwise::Cast, inputs) => {
            pass.steps[inputs[0]].dtype.is_float() && !step.dtype.is_float()
        }
        Action::Apply(Elementwise::Unary(op), _) => matches!(op, Unary::Floor | Unary::Round),
        _ => false,
    })
}

impl Generator<'_> {
    /// How many neighbours a thread takes of loops that each come with the length of their rows.
    pub(super) fn lanes<'a>(&self, loops: impl Iterator<Item = (&'a Loop, usize)> + Clone) -> usize {
        let in_memory =
            |pass| Loop::accesses(pass).filter(|access| self.buffers[access.buffer].home != Home::Iota);
        let is_run = |access: &Access, lanes: usize| {
            let (len, stride) = access.layout.coalesced().innermost();
            stride == 1 && len.is_multiple_of(lanes)
        };
        let suits = |&lanes: &usize| {
            let fills_a_vector =
                |access: &Access| is_run(access, lanes) && (lanes == 4 || self.dtype(access).size() <= 2);
            let has_room =
                |pass| lanes == 4 || in_memory(pass).count() + pass.accumulators.len() <= MOST_WIDE_ARRAYS;
            loops.clone().any(|(pass, _)| in_memory(pass).any(fills_a_vector))
                && loops.clone().all(|(pass, cols)| cols.is_multiple_of(lanes) && has_room(pass))
        };
        [8, 4].into_iter().find(suits).unwrap_or(1)
    }

    /// Whether each `lanes` elements of `access`, from a multiple of that on, can be moved as a pack.
    pub(in crate::backend::gpu::generate) fn comes_in_packs(
        &mut self,
        access: &Access,
        lanes: usize,
    ) -> bool {
        let layout = access.layout.coalesced();
        let (len, stride) = layout.innermost();
        let bytes = VECTOR_BYTES.min(lanes * self.dtype(access).size());
        lanes > 1
            && (stride == 1 && len.is_multiple_of(lanes))
            && self.buffers[access.buffer].home != Home::Iota
            && self.is_aligned(access, layout.strides[..layout.rank() - 1].iter().copied(), bytes)
    }

    pub(in crate::backend::gpu::generate) fn identity(&self, total: &Accumulator) -> (DType, String) {
        let dtype = self.buffers[total.buffer].dtype;
        (dtype, constant(total.op.identity(dtype), dtype))
    }

    /// For the `lanes` elements from `first` on. `totals` has an expression for each accumulator, which may use the lane `e`.
    pub(in crate::backend::gpu::generate) fn statements(
        &mut self,
        pass: &Loop,
        lanes: usize,
        registers: &mut Registers,
        totals: &[String],
    ) -> String {
        self.reach(pass.len);
        self.function.operations += (pass.len
            * pass.steps.iter().filter(|step| matches!(step.action, Action::Apply(..))).count())
            as f64;
        let approximates = self.options.approximates && !makes_whole_numbers(pass);
        let [mut before, mut each, mut after] = <[String; 3]>::default();
        for (at, &Step { ref action, dtype }) in pass.steps.iter().enumerate() {
            let value = match *action {
                Action::Load(load) => {
                    self.load(&pass.loads[load], at, lanes, registers, [&mut before, &mut each])
                }
                Action::Const(bits) => constant(Scalar::decode(bits, dtype), dtype),
                Action::Scalar(scalar) => {
                    from_bits(&self.parameter(Parameter::Scalar(pass.scalars[scalar], dtype)), dtype)
                }
                Action::Apply(op, ref inputs) => {
                    let names: Vec<String> = inputs.iter().map(|input| format!("r{input}")).collect();
                    let names: Vec<&str> = names.iter().map(String::as_str).collect();
                    let quick = approximation(op, &names, dtype).filter(|_| approximates);
                    quick.unwrap_or_else(|| apply(op, &names, pass.steps[inputs[0]].dtype, dtype))
                }
            };
            let _ = writeln!(each, "const {dtype} r{at} = {value};");
        }
        for (at, (register, to)) in pass.stores.iter().enumerate() {
            if let Some(variable) = find(&registers.single, to.buffer) {
                let _ = writeln!(each, "{variable} = r{register};");
                continue;
            }
            if let Some(kept) = registers.position_of(to) {
                registers.packs[kept].2 = true;
                let _ = writeln!(each, "{} = r{register};", registers.packs[kept].1);
            }
            if self.buffers[to.buffer].home == Home::Tile
                && registers.shared.iter().all(|(buffer, _)| *buffer != to.buffer)
            {
                continue;
            }
            if self.comes_in_packs(to, lanes) {
                let _ = writeln!(before, "Pack<{}, {lanes}> stored{at};", self.dtype(to));
                let _ = writeln!(each, "stored{at}.at[e] = r{register};");
                let _ = writeln!(after, "store(&{}, stored{at});", self.place(to, "first", registers));
            } else {
                let _ = writeln!(each, "{} = r{register};", self.place(to, "first + e", registers));
            }
        }
        for (total, sum) in pass.accumulators.iter().zip(totals) {
            let term = format!("r{}", total.register);
            let (op, dtype) = (total.op.combiner(), pass.steps[total.register].dtype);
            let quick = approximation(Elementwise::Binary(op), &[sum, &term], dtype).filter(|_| approximates);
            let _ = writeln!(each, "{sum} = {};", quick.unwrap_or_else(|| combine(op, sum, &term, dtype)));
        }
        format!("{before}EACH(e, {lanes}) {{\n{each}}}\n{after}")
    }

    /// An expression for the lane `e`, for the step `at`. What it needs goes `before` all lanes, or into `each`.
    fn load(
        &mut self,
        from: &Access,
        at: usize,
        lanes: usize,
        registers: &mut Registers,
        [before, each]: [&mut String; 2],
    ) -> String {
        if let Some(variable) = find(&registers.single, from.buffer) {
            return variable;
        }
        let kept = registers.position_of(from).map(|at| &mut registers.packs[at]);
        let kept = kept.map(|(_, lane, is_filled)| (lane.clone(), std::mem::replace(is_filled, true)));
        if let Some((lane, true)) = kept {
            return lane;
        }
        let (run, stride) = from.layout.coalesced().innermost();
        let value = if self.comes_in_packs(from, lanes) {
            let _ = writeln!(
                before,
                "const auto loaded{at} = load<{lanes}>(&{});",
                self.place(from, "first", registers)
            );
            format!("loaded{at}.at[e]")
        } else if stride == 0 && run.is_multiple_of(lanes) {
            let _ = writeln!(before, "const auto loaded{at} = {};", self.place(from, "first", registers));
            format!("loaded{at}")
        } else if self.buffers[from.buffer].home == Home::Iota
            && !self.dtype(from).is_float()
            && (stride == 1 && run.is_multiple_of(lanes))
        {
            let _ = writeln!(before, "const auto loaded{at} = {};", self.place(from, "first", registers));
            format!("({})((u64)loaded{at} + e)", self.dtype(from))
        } else {
            self.place(from, "first + e", registers)
        };
        let Some((lane, _)) = kept else { return value };
        let _ = writeln!(each, "{lane} = {value};");
        lane
    }

    fn place(&mut self, access: &Access, index: &str, registers: &Registers) -> String {
        let offset = access.layout.offset;
        if let Some((_, [pointer, start])) =
            registers.shared.iter().find(|(buffer, _)| *buffer == access.buffer)
        {
            return format!("{pointer}[{start} + {offset} + {}]", self.distance(&access.layout, index));
        }
        if self.buffers[access.buffer].home == Home::Iota {
            let shift = self.parameter(Parameter::Shift(access.clone()));
            return format!(
                "({})((i64){shift} + {offset} + {})",
                self.dtype(access),
                self.distance(&access.layout, index)
            );
        }
        self.element(access, index)
    }
}

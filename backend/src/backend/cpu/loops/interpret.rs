//! Runs a register program one op at a time over blocks that stay in the first-level cache.
//!
//! It serves every CPU and every element type, and is what the JIT is tested against.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::{bf16, f16};
use smallvec::SmallVec;

use crate::backend::cpu::Isa;
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::lane::{AnyLane, Lane, Stored, identity, with_combiner, with_lane};
use crate::backend::cpu::math::{self, Scalars};
use crate::backend::cpu::signature::{Cursor, Signature};
use crate::ir::plan::Action;
use crate::ir::{Binary, DType, Elementwise, Reduction, Unary};

const BLOCK: usize = 256;
const SLOT_BYTES: usize = BLOCK * size_of::<AnyLane>();

pub(super) struct Interpreter {
    signature: Signature,
    /// The part of the scratch memory that holds each register.
    slots: Vec<usize>,
    slot_count: usize,
    isa: Isa,
}

impl Interpreter {
    pub fn new(signature: Signature, isa: Isa) -> Self {
        let steps = &signature.steps;
        let mut last_use = vec![0; steps.len()];
        for (at, step) in steps.iter().enumerate() {
            match &step.action {
                Action::Apply(_, inputs) => {
                    inputs.iter().for_each(|&input| last_use[input] = last_use[input].max(at))
                }
                _ => last_use[at] = usize::MAX,
            }
        }
        let results =
            signature.stores.iter().chain(signature.accumulators.iter().map(|(_, _, register)| register));
        results.for_each(|&register| last_use[register] = usize::MAX);
        // The step after which each slot is free again.
        let mut busy_until: Vec<usize> = Vec::new();
        let mut slots = Vec::new();
        for (at, step) in steps.iter().enumerate() {
            let reusable =
                busy_until.iter().position(|&until| until < at && matches!(step.action, Action::Apply(..)));
            slots.push(reusable.unwrap_or(busy_until.len()));
            busy_until.resize(busy_until.len().max(slots[at] + 1), 0);
            busy_until[slots[at]] = last_use[at];
        }
        Self { slot_count: busy_until.len(), signature, slots, isa }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.slot_count * SLOT_BYTES
    }

    /// # Safety
    /// As for `Body::run`.
    pub unsafe fn run(&self, cursors: &mut [Cursor], rows: usize, cols: usize, scratch: *mut u8) {
        let signature = &self.signature;
        let slot = |register: usize| scratch.wrapping_add(self.slots[register] * SLOT_BYTES);
        let size = |register: usize| signature.steps[register].dtype.wide().size();
        let mut registers: SmallVec<[*const u8; 256]> =
            (0..self.slots.len()).map(|at| slot(at).cast_const()).collect();
        // SAFETY: a slot holds `BLOCK` lanes of any type, and is never an op's input and its result at once.
        // Cursors have the lanes that the caller promises.
        unsafe {
            for row in 0..rows {
                for (at, step) in signature.steps.iter().enumerate() {
                    let repeat = |lane: *const u8| fill(step.dtype, slot(at), lane, cols.min(BLOCK));
                    match step.action {
                        Action::Load(load) if !signature.varying[load] => repeat(cursors[load].at),
                        Action::Const(bits) if row == 0 => repeat(AnyLane::new(bits, step.dtype).0.as_ptr()),
                        Action::Scalar(scalar) if row == 0 => {
                            repeat(cursors[signature.scalar_cursor(scalar)].at)
                        }
                        _ => {}
                    }
                }
                for block in chunks(0..cols, BLOCK) {
                    let len = block.len();
                    let lanes = |cursor: usize, at: usize| cursors[cursor].at.add(block.start * size(at));
                    for (at, step) in signature.steps.iter().enumerate() {
                        match step.action {
                            // Another store might overwrite its source first.
                            Action::Load(load)
                                if signature.varying[load]
                                    && signature.stores.iter().skip(1).any(|&r| r == at) =>
                            {
                                slot(at).copy_from_nonoverlapping(lanes(load, at), len * size(at));
                            }
                            Action::Load(load) if signature.varying[load] => registers[at] = lanes(load, at),
                            Action::Apply(op, ref inputs) => {
                                let input =
                                    |position: usize| registers[inputs[position.min(inputs.len() - 1)]];
                                let operands = Operands {
                                    inputs: [input(0), input(1), input(2)],
                                    result: slot(at),
                                    len,
                                };
                                operands.apply(op, signature.steps[inputs[0]].dtype, step.dtype, self.isa);
                            }
                            _ => {}
                        }
                    }
                    for (total, &(op, of_row, at)) in signature.accumulators.iter().enumerate() {
                        let cursor = signature.accumulator_cursor(total);
                        let into = if of_row { cursors[cursor].at } else { lanes(cursor, at) };
                        let fold =
                            Fold { op, of_row, first: block.start == 0, from: registers[at], into, len };
                        match signature.steps[at].dtype {
                            DType::F32 => self.isa.vectorize(
                                #[inline(always)]
                                |_| fold.run::<f32>(),
                            ),
                            other => with_lane!(other, T => fold.run::<T>()),
                        }
                    }
                    for (store, &at) in signature.stores.iter().enumerate() {
                        lanes(signature.store_cursor(store), at).copy_from(registers[at], len * size(at));
                    }
                }
                cursors.iter_mut().for_each(|cursor| cursor.at = cursor.at.wrapping_offset(cursor.row_step));
            }
        }
    }
}

/// # Safety
/// `lane` is one lane of `dtype`, and `to` has room for `len`.
unsafe fn fill(dtype: DType, to: *mut u8, lane: *const u8, len: usize) {
    // SAFETY: the caller's.
    with_lane!(dtype, T => unsafe {
        let value = lane.cast::<T>().read();
        (0..len).for_each(|i| to.cast::<T>().add(i).write(value));
    });
}

/// Folds `len` lanes into one total, or into one each.
struct Fold {
    op: Reduction,
    of_row: bool,
    first: bool,
    from: *const u8,
    into: *mut u8,
    len: usize,
}

impl Fold {
    /// # Safety
    /// The pointers have their lanes of `T`, and do not overlap.
    #[inline(always)]
    unsafe fn run<T: Lane>(&self) {
        // SAFETY: the caller's.
        let (values, into) =
            (unsafe { from_raw_parts(self.from.cast::<T>(), self.len) }, self.into.cast::<T>());
        with_combiner!(self.op, combine => if self.of_row {
            let mut totals = [identity::<T>(self.op); 16];
            let (chunks, rest) = values.as_chunks::<16>();
            for chunk in chunks {
                for i in 0..16 {
                    totals[i] = combine(totals[i], chunk[i]);
                }
            }
            let total = rest.iter().chain(&totals[1..]).fold(totals[0], |total, &x| combine(total, x));
            // SAFETY: the caller's, and the row's first block wrote it.
            unsafe { into.write(if self.first { total } else { combine(*into, total) }) }
        } else {
            // SAFETY: the caller's.
            for (total, &x) in unsafe { from_raw_parts_mut(into, self.len) }.iter_mut().zip(values) {
                *total = combine(*total, x);
            }
        });
    }
}

/// One op's blocks. Each of its methods requires that the inputs hold `len` lanes of the types that it names,
/// and that `result` has room for as many and overlaps no input.
struct Operands {
    inputs: [*const u8; 3],
    result: *mut u8,
    len: usize,
}

#[inline(always)]
fn mask(condition: bool) -> u32 {
    u32::from(condition).wrapping_neg()
}

#[allow(unsafe_op_in_unsafe_fn, reason = "every method has the one requirement that the type states")]
#[allow(clippy::unnecessary_cast, reason = "the macros try every pair of types")]
impl Operands {
    #[inline(always)]
    unsafe fn map3<A: Copy, B: Copy, R>(&self, mut f: impl FnMut(A, B, B) -> R) {
        let [a, b, c] = self.inputs;
        for i in 0..self.len {
            self.result.cast::<R>().add(i).write(f(
                *a.cast::<A>().add(i),
                *b.cast::<B>().add(i),
                *c.cast::<B>().add(i),
            ));
        }
    }

    #[inline(always)]
    unsafe fn map2<A: Copy, R>(&self, mut f: impl FnMut(A, A) -> R) {
        self.map3(
            #[inline(always)]
            |a, b, _| f(a, b),
        );
    }

    #[inline(always)]
    unsafe fn map<A: Copy, R>(&self, mut f: impl FnMut(A) -> R) {
        self.map2(
            #[inline(always)]
            |a, _| f(a),
        );
    }

    /// `from` is the type of the first input, and `to` that of the result.
    unsafe fn apply(&self, op: Elementwise, from: DType, to: DType, isa: Isa) {
        match (op, from.wide()) {
            (Elementwise::Cast, _) => self.cast(from, to),
            (Elementwise::Select, _) if to.wide().size() == 8 => self.select::<u64>(),
            (Elementwise::Select, _) => isa.vectorize(
                #[inline(always)]
                |_| self.select::<u32>(),
            ),
            (Elementwise::Unary(op), DType::F32) => isa.vectorize(
                #[inline(always)]
                |machine| self.unary_f32(op, machine),
            ),
            (Elementwise::Unary(op), DType::F64) => self.map(|x| op.on_float(x)),
            (Elementwise::Unary(op), _) => with_lane!(from, T => self.unary_int::<T>(op)),
            (Elementwise::Binary(Binary::Pow), DType::F32) => self.map2(f32::powf),
            (Elementwise::Binary(Binary::Pow), _) => self.map2(f64::powf),
            (Elementwise::Binary(Binary::Atan2), DType::F32) => self.map2(f32::atan2),
            (Elementwise::Binary(Binary::Atan2), _) => self.map2(f64::atan2),
            (Elementwise::Binary(Binary::Hash), _) => isa.vectorize(
                #[inline(always)]
                |_| self.map2(Binary::hash),
            ),
            (Elementwise::Binary(op), DType::F32) => isa.vectorize(
                #[inline(always)]
                |_| self.binary::<f32>(op),
            ),
            (Elementwise::Binary(op), _) => with_lane!(from, T => self.binary::<T>(op)),
        }
        // Rounding after each op keeps a result the same whether or not its ops are fused.
        match to {
            DType::F16 => self.round_to::<f16>(),
            DType::BF16 => self.round_to::<bf16>(),
            DType::U8 => self.round_to::<u8>(),
            _ => {}
        }
    }

    unsafe fn round_to<T: Stored>(&self) {
        from_raw_parts_mut(self.result.cast(), self.len)
            .iter_mut()
            .for_each(|lane| *lane = T::narrow(*lane).to_lane());
    }

    unsafe fn cast(&self, from: DType, to: DType) {
        match (from, to) {
            (_, DType::Bool) => with_lane!(from, A => self.map(|x: A| mask(x != A::default()))),
            (DType::Bool, _) => with_lane!(to, B => self.map(|x: u32| (x & 1) as B)),
            (_, DType::U8) => with_lane!(from, A => self.map(|x: A| u32::from(x as u8))),
            _ => with_lane!(from, A => with_lane!(to, B => self.map(|x: A| x as B))),
        }
    }

    #[inline(always)]
    unsafe fn select<T: Copy>(&self) {
        self.map3(|condition: u32, yes: T, no| if condition != 0 { yes } else { no });
    }

    #[inline(always)]
    unsafe fn unary_f32(&self, op: Unary, mut m: Scalars) {
        let is_huge = |x: &f32| x.abs() > math::SINE_LIMIT;
        match op {
            Unary::Neg => self.map(|x: f32| -x),
            Unary::Abs => self.map(f32::abs),
            Unary::Sqrt => self.map(f32::sqrt),
            Unary::Floor => self.map(f32::floor),
            Unary::Round => self.map(f32::round_ties_even),
            Unary::Exp => self.map(
                #[inline(always)]
                |x| math::exp(&mut m, x),
            ),
            Unary::Log => self.map(
                #[inline(always)]
                |x| math::log(&mut m, x),
            ),
            Unary::Log1p => self.map(
                #[inline(always)]
                |x| math::log1p(&mut m, x),
            ),
            Unary::Tanh => self.map(
                #[inline(always)]
                |x| math::tanh(&mut m, x),
            ),
            Unary::Erf => self.map(
                #[inline(always)]
                |x| math::erf(&mut m, x),
            ),
            Unary::Sin | Unary::Cos => {
                self.map(
                    #[inline(always)]
                    |x| math::sine(x, op == Unary::Cos),
                );
                let inputs = from_raw_parts(self.inputs[0].cast::<f32>(), self.len);
                let results = self.result.cast::<f32>();
                for (i, &x) in inputs.iter().enumerate().filter(|(_, x)| is_huge(x)) {
                    results.add(i).write(op.on_float(x.into()) as f32);
                }
            }
        }
    }

    unsafe fn unary_int<T: Lane>(&self, op: Unary) {
        let zero = T::default();
        match op {
            Unary::Neg => self.map(|x| zero.sub(x)),
            Unary::Abs => self.map(|x| if x < zero { zero.sub(x) } else { x }),
            _ => unreachable!("{op:?} of integers"),
        }
    }

    #[inline(always)]
    unsafe fn binary<T: Lane>(&self, op: Binary) {
        match op {
            Binary::Add => self.map2(T::add),
            Binary::Sub => self.map2(T::sub),
            Binary::Mul => self.map2(T::mul),
            Binary::Div => self.map2(T::div),
            Binary::Rem => self.map2(T::rem),
            Binary::Max => self.map2(T::maximum),
            Binary::Min => self.map2(T::minimum),
            Binary::Eq => self.map2(|a: T, b| mask(a == b)),
            Binary::Ne => self.map2(|a: T, b| mask(a != b)),
            Binary::Lt => self.map2(|a: T, b| mask(a < b)),
            Binary::Le => self.map2(|a: T, b| mask(a <= b)),
            Binary::Pow | Binary::Atan2 | Binary::Hash => unreachable!("{op:?} depends on the type"),
        }
    }
}

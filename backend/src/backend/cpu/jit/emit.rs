//! Chooses registers and instructions for one block. When registers run out, the value needed last is spilled.

use iced_x86::{Code, Instruction, MemoryOperand, Register};
use paste::paste;

use super::assemble::{Assembler, TAIL_LANES};
use super::block::{Block, Compute, InMemory, Kind, Line};
use crate::backend::cpu::math::Micro;

/// With AVX-512, comparisons and selections pass through this.
const CONDITION: Register = Register::K2;

/// One instruction as AVX2 and as AVX-512.
type Codes = (Code, Code);

const LOAD: Codes = (Code::VEX_Vmovups_ymm_ymmm256, Code::EVEX_Vmovups_zmm_k1z_zmmm512);
const STORE: Codes = (Code::VEX_Vmovups_ymmm256_ymm, Code::EVEX_Vmovups_zmmm512_k1z_zmm);

/// The codes of an instruction with two sources.
macro_rules! two_sources {
    ($avx2:ident, $avx512:ident $($suffix:ident)?) => {
        paste!((Code::[<VEX_ $avx2 _ymm_ymm_ymmm256>], Code::[<EVEX_ $avx512 _zmm_k1z_zmm_zmmm512b32 $($suffix)?>]))
    };
}

macro_rules! shift {
    ($name:ident) => {
        paste!((Code::[<VEX_ $name _ymm_ymm_imm8>], Code::[<EVEX_ $name _zmm_k1z_zmmm512b32_imm8>]))
    };
}

/// How an op is spelt.
enum Form {
    /// With an immediate, if any.
    OneSource(Codes, Option<u8>),
    TwoSources {
        codes: Codes,
        commutes: bool,
    },
    /// With its predicate, if any.
    Comparison(Codes, Option<u8>),
    /// Of 128-bit lanes.
    Shuffle(u8),
    MulAdd,
    Select,
}

fn form(op: Compute, avx512: bool) -> Form {
    let either_way = |codes| Form::TwoSources { codes, commutes: true };
    let in_order = |codes| Form::TwoSources { codes, commutes: false };
    let compare = |predicate| {
        Form::Comparison(
            (Code::VEX_Vcmpps_ymm_ymm_ymmm256_imm8, Code::EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae),
            Some(predicate),
        )
    };
    let round = |mode| {
        Form::OneSource(
            (Code::VEX_Vroundps_ymm_ymmm256_imm8, Code::EVEX_Vrndscaleps_zmm_k1z_zmmm512b32_imm8_sae),
            Some(mode),
        )
    };
    let permute = |pattern| {
        Form::OneSource(
            (Code::VEX_Vpermilps_ymm_ymmm256_imm8, Code::EVEX_Vpermilps_zmm_k1z_zmmm512b32_imm8),
            Some(pattern),
        )
    };
    const SWAP_NEIGHBOURS: u8 = 0b10_11_00_01;
    const SWAP_PAIRS: u8 = 0b01_00_11_10;
    match op {
        Compute::Shared(op) => match op {
            Micro::Add => either_way(two_sources!(Vaddps, Vaddps _er)),
            Micro::Mul => either_way(two_sources!(Vmulps, Vmulps _er)),
            Micro::Sub => in_order(two_sources!(Vsubps, Vsubps _er)),
            Micro::Div => in_order(two_sources!(Vdivps, Vdivps _er)),
            Micro::Min => in_order(two_sources!(Vminps, Vminps _sae)),
            Micro::Max => in_order(two_sources!(Vmaxps, Vmaxps _sae)),
            Micro::And => either_way(two_sources!(Vandps, Vandps)),
            Micro::Or => either_way(two_sources!(Vorps, Vorps)),
            Micro::Xor => either_way(two_sources!(Vpxor, Vpxord)),
            Micro::IntAdd => either_way(two_sources!(Vpaddd, Vpaddd)),
            Micro::IntSub => in_order(two_sources!(Vpsubd, Vpsubd)),
            Micro::ShiftLeft(by) => Form::OneSource(shift!(Vpslld), Some(by)),
            Micro::SignedShiftRight(by) => Form::OneSource(shift!(Vpsrad), Some(by)),
            Micro::SignedToFloat => Form::OneSource(
                (Code::VEX_Vcvtdq2ps_ymm_ymmm256, Code::EVEX_Vcvtdq2ps_zmm_k1z_zmmm512b32_er),
                None,
            ),
            Micro::Equal => compare(0),
            Micro::Less => compare(1),
            Micro::MulAdd => Form::MulAdd,
            Micro::Select => Form::Select,
        },
        Compute::LessOrEqual => compare(2),
        Compute::NotEqual => compare(4),
        Compute::Sqrt => {
            Form::OneSource((Code::VEX_Vsqrtps_ymm_ymmm256, Code::EVEX_Vsqrtps_zmm_k1z_zmmm512b32_er), None)
        }
        Compute::Round => round(8),
        Compute::Floor => round(9),
        Compute::IntMul => either_way(two_sources!(Vpmulld, Vpmulld)),
        Compute::IntEqual => Form::Comparison(
            (Code::VEX_Vpcmpeqd_ymm_ymm_ymmm256, Code::EVEX_Vpcmpeqd_kr_k1_zmm_zmmm512b32),
            None,
        ),
        Compute::SignedGreater => Form::Comparison(
            (Code::VEX_Vpcmpgtd_ymm_ymm_ymmm256, Code::EVEX_Vpcmpgtd_kr_k1_zmm_zmmm512b32),
            None,
        ),
        Compute::ShiftRight(by) => Form::OneSource(shift!(Vpsrld), Some(by)),
        Compute::Swap(1) => permute(SWAP_NEIGHBOURS),
        Compute::Swap(2) => permute(SWAP_PAIRS),
        Compute::Swap(4) => Form::Shuffle(if avx512 { SWAP_NEIGHBOURS } else { 1 }),
        Compute::Swap(_) => Form::Shuffle(SWAP_PAIRS),
    }
}

#[derive(Clone, Copy)]
enum Operand {
    Register(Register),
    Memory(MemoryOperand),
}

/// Builds an instruction, one of whose operands is a register or in memory.
macro_rules! with_operand {
    ($operand:expr, $name:ident => $instruction:expr) => {
        match $operand {
            Operand::Register($name) => $instruction,
            Operand::Memory($name) => $instruction,
        }
    };
}

pub(super) fn block(asm: &mut Assembler, block: &Block) {
    let mut uses = vec![Vec::new(); block.lines.len()];
    let mut is_dead = vec![false; block.lines.len()];
    for (at, line) in block.lines.iter().enumerate().rev() {
        is_dead[at] = matches!(line.kind, Kind::Compute(_)) && uses[at].is_empty();
        if !is_dead[at] {
            line.inputs.iter().for_each(|&input| uses[input].push(at));
        }
    }
    let place = |line: &Line| if let Kind::Memory(place) = line.kind { Some(place) } else { None };
    let mut emitter = Emitter {
        // AVX2 has no mask registers, so the tail gives up a vector register.
        holds: vec![None; asm.registers() - usize::from(block.is_tail && !asm.is_avx512())],
        next_slot: asm.first_spill_slot,
        asm,
        uses,
        places: block.lines.iter().map(place).collect(),
        pinned: Vec::new(),
        is_tail: block.is_tail,
    };
    if block.is_tail && !emitter.asm.is_avx512() {
        let mask = emitter.asm.place(InMemory::TailMask);
        emitter.asm.emit(Instruction::with2(LOAD.0, AVX2_TAIL_MASK, mask));
    }
    block
        .lines
        .iter()
        .enumerate()
        .filter(|&(at, _)| !is_dead[at])
        .for_each(|(at, line)| emitter.line(at, line));
}

const AVX2_TAIL_MASK: Register = Register::YMM15;

struct Emitter<'a> {
    asm: &'a mut Assembler,
    /// The value in each register.
    holds: Vec<Option<usize>>,
    /// The lines that have yet to use each value, the next one last.
    uses: Vec<Vec<usize>>,
    /// Where each value can be loaded from.
    places: Vec<Option<InMemory>>,
    /// The values that the current line has put in registers.
    pinned: Vec<usize>,
    next_slot: usize,
    is_tail: bool,
}

impl Emitter<'_> {
    fn code(&self, codes: Codes) -> Code {
        if self.asm.is_avx512() { codes.1 } else { codes.0 }
    }

    fn name(&self, register: usize) -> Register {
        (if self.asm.is_avx512() { Register::ZMM0 } else { Register::YMM0 }) + register as u32
    }

    fn holder(&self, value: usize) -> Option<usize> {
        self.holds.iter().position(|&held| held == Some(value))
    }

    /// Gives `value` a register, whose contents are the caller's to set.
    fn assign(&mut self, value: usize) -> Register {
        let urgency = |&register: &usize| match self.holds[register] {
            None => (0, 0),
            Some(held) if self.pinned.contains(&held) => (3, 0),
            Some(held) => match self.uses[held].last() {
                None => (0, 0),
                Some(&next) => (1 + usize::from(self.places[held].is_none()), usize::MAX - next),
            },
        };
        let register = (0..self.holds.len()).min_by_key(urgency).expect("there are registers");
        let evicted = self.holds[register].replace(value);
        if let Some(held) = evicted
            && self.places[held].is_none()
            && !self.uses[held].is_empty()
        {
            self.places[held] = Some(InMemory::Slot(self.next_slot));
            let slot = self.asm.place(InMemory::Slot(self.next_slot));
            self.asm.emit(Instruction::with2(self.code(STORE), slot, self.name(register)));
            self.next_slot += 1;
        }
        self.name(register)
    }

    fn operand(&mut self, value: usize) -> Operand {
        self.pinned.push(value);
        match self.holder(value) {
            Some(register) => Operand::Register(self.name(register)),
            None => Operand::Memory(
                self.asm.place(self.places[value].expect("a value in no register is in memory")),
            ),
        }
    }

    fn register(&mut self, value: usize) -> Register {
        match self.operand(value) {
            Operand::Register(register) => register,
            Operand::Memory(place) => {
                let register = self.assign(value);
                self.asm.emit(Instruction::with2(self.code(LOAD), register, place));
                register
            }
        }
    }

    /// A register for a result, which may be that of an input that is not needed again.
    fn result(&mut self, value: usize) -> Register {
        let uses = &self.uses;
        self.pinned.retain(|&input| !uses[input].is_empty());
        self.assign(value)
    }

    fn line(&mut self, at: usize, line: &Line) {
        self.pinned.clear();
        self.pinned.extend(&line.inputs);
        line.inputs.iter().for_each(|&input| _ = self.uses[input].pop());
        let masked = |instruction: Result<Instruction, _>, zeroing| {
            instruction.map(|mut instruction| {
                instruction.set_op_mask(TAIL_LANES);
                instruction.set_zeroing_masking(zeroing);
                instruction
            })
        };
        let instruction = match line.kind {
            Kind::Memory(_) => return,
            Kind::Compute(op) => return self.compute(at, op, &line.inputs),
            Kind::Load { cursor, vector } => match (self.result(at), self.asm.column(cursor, vector)) {
                (to, from) if !self.is_tail => Instruction::with2(self.code(LOAD), to, from),
                (to, from) if self.asm.is_avx512() => masked(Instruction::with2(LOAD.1, to, from), true),
                (to, from) => Instruction::with3(Code::VEX_Vmaskmovps_ymm_ymm_m256, to, AVX2_TAIL_MASK, from),
            },
            Kind::Store { cursor, vector } => {
                match (self.register(line.inputs[0]), self.asm.column(cursor, vector)) {
                    (from, to) if !self.is_tail => Instruction::with2(self.code(STORE), to, from),
                    (from, to) if self.asm.is_avx512() => {
                        masked(Instruction::with2(STORE.1, to, from), false)
                    }
                    (from, to) => {
                        Instruction::with3(Code::VEX_Vmaskmovps_m256_ymm_ymm, to, AVX2_TAIL_MASK, from)
                    }
                }
            }
            Kind::LoadHalves { cursor, vector } => {
                let (to, from) = (self.result(at), self.asm.narrow_column(cursor, vector));
                let load = Instruction::with2(Code::EVEX_Vpmovzxwd_zmm_k1z_ymmm256, to, from);
                if self.is_tail { masked(load, true) } else { load }
            }
            Kind::StoreHalves { cursor, vector } => {
                let (from, to) = (self.register(line.inputs[0]), self.asm.narrow_column(cursor, vector));
                let store = Instruction::with2(Code::EVEX_Vpmovdw_ymmm256_k1z_zmm, to, from);
                if self.is_tail { masked(store, false) } else { store }
            }
            Kind::Broadcast { cursor } => {
                let code =
                    self.code((Code::VEX_Vbroadcastss_ymm_m32, Code::EVEX_Vbroadcastss_zmm_k1z_xmmm32));
                Instruction::with2(code, self.result(at), self.asm.row_start(cursor))
            }
            Kind::StoreFirstLane { cursor } => {
                let code = self.code((Code::VEX_Vmovss_m32_xmm, Code::EVEX_Vmovss_m32_k1_xmm));
                let from = Register::XMM0 + (self.register(line.inputs[0]) as u32 - self.name(0) as u32);
                Instruction::with2(code, self.asm.row_start(cursor), from)
            }
            Kind::Save { slot } => {
                let from = self.register(line.inputs[0]);
                Instruction::with2(self.code(STORE), self.asm.place(InMemory::Slot(slot)), from)
            }
        };
        self.asm.emit(instruction);
    }

    fn compute(&mut self, at: usize, op: Compute, inputs: &[usize]) {
        let avx512 = self.asm.is_avx512();
        let instruction = match (form(op, avx512), inputs) {
            (Form::OneSource(codes, immediate), &[x]) => {
                match (self.code(codes), self.register(x), self.result(at), immediate) {
                    (code, x, to, Some(immediate)) => Instruction::with3(code, to, x, u32::from(immediate)),
                    (code, x, to, None) => Instruction::with2(code, to, x),
                }
            }
            (Form::Shuffle(pattern), &[x]) => {
                let codes = (
                    Code::VEX_Vperm2f128_ymm_ymm_ymmm256_imm8,
                    Code::EVEX_Vshuff32x4_zmm_k1z_zmm_zmmm512b32_imm8,
                );
                let x = self.register(x);
                Instruction::with4(self.code(codes), self.result(at), x, x, u32::from(pattern))
            }
            (Form::TwoSources { codes, commutes }, &[a, b]) => {
                let (a, b) = if commutes && self.holder(a).is_none() { (b, a) } else { (a, b) };
                let a = self.register(a);
                let b = self.operand(b);
                let to = self.result(at);
                with_operand!(b, b => Instruction::with3(self.code(codes), to, a, b))
            }
            (Form::Comparison(codes, predicate), &[a, b]) => {
                let code = self.code(codes);
                let a = self.register(a);
                let b = self.operand(b);
                let to = self.result(at);
                let flags = if avx512 { CONDITION } else { to };
                let comparison = with_operand!(b, b => match predicate {
                    Some(predicate) => Instruction::with4(code, flags, a, b, u32::from(predicate)),
                    None => Instruction::with3(code, flags, a, b),
                });
                if avx512 {
                    self.asm.emit(comparison);
                    Instruction::with2(Code::EVEX_Vpmovm2d_zmm_kr, to, CONDITION)
                } else {
                    comparison
                }
            }
            (Form::Select, &[mask, yes, no]) => {
                let mask = self.register(mask);
                let no = self.register(no);
                let yes = self.operand(yes);
                let to = self.result(at);
                if avx512 {
                    self.asm.emit(Instruction::with2(Code::EVEX_Vpmovd2m_kr_zmm, CONDITION, mask));
                    let blend = with_operand!(yes, yes => Instruction::with3(Code::EVEX_Vblendmps_zmm_k1z_zmm_zmmm512b32, to, no, yes));
                    blend.map(|mut blend| {
                        blend.set_op_mask(CONDITION);
                        blend
                    })
                } else {
                    with_operand!(yes, yes => Instruction::with4(Code::VEX_Vblendvps_ymm_ymm_ymmm256_ymm, to, no, yes, mask))
                }
            }
            (Form::MulAdd, &[a, b, c]) => return self.mul_add(at, a, b, c),
            _ => unreachable!("an op has the inputs of its form"),
        };
        self.asm.emit(instruction);
    }

    /// The instruction overwrites one of its inputs: if possible, one that is not needed again.
    fn mul_add(&mut self, at: usize, a: usize, b: usize, c: usize) {
        let is_spent = |value: usize| self.uses[value].is_empty() && self.holder(value).is_some();
        let (codes, overwritten, second, third) = if is_spent(a) {
            (two_sources!(Vfmadd213ps, Vfmadd213ps _er), a, b, c)
        } else {
            (two_sources!(Vfmadd231ps, Vfmadd231ps _er), c, a, b)
        };
        let spent = self.holder(overwritten).filter(|_| is_spent(overwritten));
        let second = self.register(second);
        let third = self.operand(third);
        let to = if let Some(register) = spent {
            self.holds[register] = Some(at);
            self.name(register)
        } else {
            let from = self.operand(overwritten);
            let to = self.assign(at);
            self.asm.emit(with_operand!(from, from => Instruction::with2(self.code(LOAD), to, from)));
            to
        };
        self.asm.emit(with_operand!(third, third => Instruction::with3(self.code(codes), to, second, third)));
    }
}

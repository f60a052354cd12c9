//! The frame of a compiled body: its loops over rows and columns, and the encoding of instructions.

use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, Register};

use super::block::{InMemory, MAX_COPIES};
use super::{emit, translate};
use crate::backend::cpu::signature::{Cursor, Signature};
use crate::backend::storage::CacheLine;

// The arguments of `Entry`, where the System V convention puts them, and three more that need not be saved.
const CURSORS: Register = Register::RDI;
const TAIL_MASK: Register = Register::RSI;
const ROWS: Register = Register::RDX;
const ROW_BYTES: Register = Register::RCX;
const SCRATCH: Register = Register::R8;
const CONSTANTS: Register = Register::R9;
/// In bytes of f32, and of bf16.
const COLUMN: Register = Register::R10;
const NARROW_COLUMN: Register = Register::R11;
const TEMPORARY: Register = Register::RAX;
/// With AVX-512, this holds the tail mask throughout.
pub(super) const TAIL_LANES: Register = Register::K1;

pub(super) struct Assembled {
    pub code: Vec<u8>,
    pub constants: Vec<u32>,
    pub slots: usize,
}

pub(super) struct Assembler {
    encoder: Encoder,
    assembled: Assembled,
    pub lanes: usize,
    /// The slots before this one belong to cursors.
    pub first_spill_slot: usize,
    /// The cursor whose address is in the temporary register.
    loaded_cursor: Option<usize>,
}

pub(super) fn function(signature: &Signature, lanes: usize) -> Option<Assembled> {
    let cursors = signature.scalar_cursor(translate::scalars(signature));
    let assembled = Assembled { code: Vec::new(), constants: Vec::new(), slots: cursors };
    let mut asm = Assembler {
        encoder: Encoder::new(64),
        assembled,
        lanes,
        first_spill_slot: cursors,
        loaded_cursor: None,
    };
    let single = translate::along_row(signature, 1, false)?;
    // A few spills cost less than a chain of dependent instructions does. The copies also decide the order of a row's
    // sum, which must not depend on what else is in the loop.
    let sums_rows = signature.accumulators.iter().any(|&(_, of_row, _)| of_row);
    let copies = if sums_rows || single.pressure() <= asm.registers() / 2 { MAX_COPIES } else { 2 };

    if asm.is_avx512() {
        let mask = asm.place(InMemory::TailMask);
        asm.emit(Instruction::with2(Code::EVEX_Vmovups_zmm_k1z_zmmm512, Register::ZMM0, mask));
        asm.emit(Instruction::with2(Code::EVEX_Vpmovd2m_kr_zmm, TAIL_LANES, Register::ZMM0));
    }
    emit::block(&mut asm, &translate::before_all(signature));
    let row = asm.label();
    emit::block(&mut asm, &translate::before_row(signature));
    asm.emit(Instruction::with2(Code::Xor_r64_rm64, COLUMN, COLUMN));
    asm.emit(Instruction::with2(Code::Xor_r64_rm64, NARROW_COLUMN, NARROW_COLUMN));
    for block in [translate::along_row(signature, copies, false)?, single] {
        let bytes = block.copies * lanes * size_of::<f32>();
        let skip = asm.jump_if_left(bytes, Code::Ja_rel32_64, 0);
        let trip = asm.label();
        emit::block(&mut asm, &block);
        asm.emit(Instruction::with2(Code::Add_rm64_imm32, COLUMN, bytes as i32));
        asm.emit(Instruction::with2(Code::Add_rm64_imm32, NARROW_COLUMN, bytes as i32 / 2));
        asm.jump_if_left(bytes, Code::Jbe_rel32_64, trip);
        asm.land(skip);
    }
    let skip = asm.jump_if_left(1, Code::Ja_rel32_64, 0);
    emit::block(&mut asm, &translate::along_row(signature, 1, true)?);
    asm.land(skip);
    emit::block(&mut asm, &translate::after_row(signature, lanes)?);
    for cursor in 0..signature.scalar_cursor(0) {
        let step = field(cursor, std::mem::offset_of!(Cursor, row_step));
        asm.emit(Instruction::with2(Code::Mov_r64_rm64, TEMPORARY, step));
        asm.emit(Instruction::with2(
            Code::Add_rm64_r64,
            field(cursor, std::mem::offset_of!(Cursor, at)),
            TEMPORARY,
        ));
    }
    asm.emit(Instruction::with1(Code::Dec_rm64, ROWS));
    asm.emit(Instruction::with_branch(Code::Jne_rel32_64, row as u64));
    asm.emit(Ok(Instruction::with(Code::VEX_Vzeroupper)));
    asm.emit(Ok(Instruction::with(Code::Retnq)));
    Some(asm.assembled)
}

fn at(base: Register, bytes: usize) -> MemoryOperand {
    MemoryOperand::with_base_displ(base, bytes as i64)
}

fn field(cursor: usize, offset: usize) -> MemoryOperand {
    at(CURSORS, cursor * size_of::<Cursor>() + offset)
}

impl Assembler {
    pub fn is_avx512(&self) -> bool {
        self.lanes == 16
    }

    pub fn registers(&self) -> usize {
        if self.is_avx512() { 32 } else { 16 }
    }

    pub fn emit(&mut self, instruction: Result<Instruction, IcedError>) {
        let position = self.assembled.code.len() as u64;
        let encoded = instruction.and_then(|instruction| self.encoder.encode(&instruction, position));
        encoded.expect("the JIT builds only valid instructions");
        self.assembled.code.append(&mut self.encoder.take_buffer());
    }

    /// A place that jumps may lead to.
    fn label(&mut self) -> usize {
        self.loaded_cursor = None;
        self.assembled.code.len()
    }

    /// Compares the column `bytes` further on with the row's end, and jumps. Returns where the jump ends.
    fn jump_if_left(&mut self, bytes: usize, jump: Code, target: usize) -> usize {
        self.emit(Instruction::with2(Code::Lea_r64_m, TEMPORARY, at(COLUMN, bytes)));
        self.emit(Instruction::with2(Code::Cmp_r64_rm64, TEMPORARY, ROW_BYTES));
        self.emit(Instruction::with_branch(jump, target as u64));
        self.label()
    }

    /// Points the jump that ends at `jump` here.
    fn land(&mut self, jump: usize) {
        let distance = (self.label() - jump) as u32;
        self.assembled.code[jump - size_of::<u32>()..jump].copy_from_slice(&distance.to_le_bytes());
    }

    pub fn place(&mut self, place: InMemory) -> MemoryOperand {
        let Assembled { constants, slots, .. } = &mut self.assembled;
        match place {
            InMemory::TailMask => MemoryOperand::with_base(TAIL_MASK),
            InMemory::Slot(slot) => {
                *slots = (*slots).max(slot + 1);
                at(SCRATCH, slot * size_of::<CacheLine>())
            }
            InMemory::Constant(bits) => {
                let position = constants.iter().position(|&known| known == bits).unwrap_or_else(|| {
                    constants.push(bits);
                    constants.len() - 1
                });
                at(CONSTANTS, position * size_of::<CacheLine>())
            }
        }
    }

    /// The first lane of a cursor's row. It stays valid until the next call.
    pub fn row_start(&mut self, cursor: usize) -> MemoryOperand {
        if self.loaded_cursor != Some(cursor) {
            self.loaded_cursor = Some(cursor);
            self.emit(Instruction::with2(
                Code::Mov_r64_rm64,
                TEMPORARY,
                field(cursor, std::mem::offset_of!(Cursor, at)),
            ));
        }
        MemoryOperand::with_base(TEMPORARY)
    }

    /// The `vector`-th vector from the current column of a cursor. It stays valid until the next call.
    pub fn column(&mut self, cursor: usize, vector: usize) -> MemoryOperand {
        let base = self.row_start(cursor).base;
        let bytes = vector * self.lanes * size_of::<f32>();
        MemoryOperand::with_base_index_scale_displ_size(base, COLUMN, 1, bytes as i64, 1)
    }

    /// The same for a cursor over bf16.
    pub fn narrow_column(&mut self, cursor: usize, vector: usize) -> MemoryOperand {
        let wide = self.column(cursor, vector);
        MemoryOperand { index: NARROW_COLUMN, displacement: wide.displacement / 2, ..wide }
    }
}

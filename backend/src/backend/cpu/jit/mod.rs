//! Compiles a loop's register program to AVX2 or AVX-512 machine code.
//!
//! It takes programs whose lanes are all 32 bits wide; the rest stay with the interpreter. It is built for
//! x86-64 Linux only, where its calling convention is tested. Code is written to memory that is not
//! executable, which is then made executable and read-only.

mod assemble;
mod block;
mod emit;
mod translate;

use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use memmap2::{Mmap, MmapMut};
use rustc_hash::FxHashMap;

use super::signature::{Cursor, Signature};
use super::{InstructionSet, Isa};
use crate::backend::storage::CacheLine;

/// A window onto this, `n` lanes before its middle, is the mask of a vector's first `n` lanes.
static TAIL_MASKS: [CacheLine; 2] = [CacheLine([u32::MAX; 16]), CacheLine([0; 16])];

/// `(cursors, tail mask, rows, bytes of a row, scratch, constants)`
type Entry = unsafe extern "sysv64" fn(*mut Cursor, *const u32, usize, usize, *mut u8, *const CacheLine);

pub(super) struct Function {
    code: Mmap,
    /// Each constant in all its lanes.
    constants: Vec<CacheLine>,
    slots: usize,
    lanes: usize,
}

/// `None` if the program, the CPU or the system's policy on executable memory does not allow it.
pub(super) fn compile(signature: Signature, isa: Isa) -> Option<Arc<Function>> {
    type Shared = FxHashMap<(Signature, Isa), Weak<Function>>;
    /// The layers of a model share their code, which lives as long as some plan uses it.
    static SHARED: LazyLock<Mutex<Shared>> = LazyLock::new(Mutex::default);

    let lanes = match isa.set() {
        InstructionSet::Avx2 => 8,
        InstructionSet::Avx512 => 16,
        _ => return None,
    };
    let key = (signature, isa);
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(function) = shared.get(&key).and_then(Weak::upgrade) {
        return Some(function);
    }
    let assembled = assemble::function(&key.0, lanes)?;
    let mut pages = MmapMut::map_anon(assembled.code.len()).ok()?;
    pages.copy_from_slice(&assembled.code);
    let constants = assembled.constants.into_iter().map(|bits| CacheLine([bits; 16])).collect();
    let function =
        Arc::new(Function { code: pages.make_exec().ok()?, constants, slots: assembled.slots, lanes });
    if shared.len() == shared.capacity() {
        shared.retain(|_, function| function.strong_count() > 0);
    }
    shared.insert(key, Arc::downgrade(&function));
    Some(function)
}

impl Function {
    pub fn scratch_bytes(&self) -> usize {
        self.slots * size_of::<CacheLine>()
    }

    /// # Safety
    /// As for `Body::run`.
    pub unsafe fn run(&self, cursors: &mut [Cursor], rows: usize, cols: usize, scratch: *mut u8) {
        let tail_mask =
            TAIL_MASKS.as_ptr().cast::<u32>().wrapping_add(TAIL_MASKS[0].0.len() - cols % self.lanes);
        // SAFETY: `code` is a function of this type, for an instruction set that an `Isa` proved, and it touches
        // only what the caller promises, the mask and the constants.
        unsafe {
            let entry = std::mem::transmute::<*const u8, Entry>(self.code.as_ptr());
            entry(
                cursors.as_mut_ptr(),
                tail_mask,
                rows,
                cols * size_of::<f32>(),
                scratch,
                self.constants.as_ptr(),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::plan::{Action, Step};
    use crate::ir::{DType, Elementwise, Unary};

    fn negation(dtype: DType) -> Signature {
        let actions =
            [Action::Load(0), Action::Apply(Elementwise::Unary(Unary::Neg), smallvec::smallvec![0])];
        let steps = actions.map(|action| Step { action, dtype }).to_vec();
        Signature {
            steps,
            varying: vec![true],
            narrow: vec![false; 2],
            stores: vec![1],
            accumulators: vec![],
        }
    }

    #[test]
    fn code_runs_from_pages_that_cannot_be_written() {
        let Ok(isa) = Isa::new(Some(InstructionSet::Avx2)) else {
            return println!("skipped: this CPU lacks AVX2");
        };
        assert!(compile(negation(DType::F64), isa).is_none());
        let function = compile(negation(DType::F32), isa).unwrap();

        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let permissions = maps.lines().find_map(|line| {
            let (start, rest) = line.split_once('-')?;
            let (end, rest) = rest.split_once(' ')?;
            let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
            range.contains(&function.code.as_ptr().addr()).then(|| &rest[..3])
        });
        assert_eq!(permissions, Some("r-x"));

        let mut from = [2.0f32; 11];
        let mut to = [7.0f32; 12];
        let mut cursors =
            [from.as_mut_ptr(), to.as_mut_ptr()].map(|at| Cursor { at: at.cast(), row_step: 0 });
        let mut scratch = vec![CacheLine([0; 16]); function.slots];
        // SAFETY: one row of 11 lanes, which both arrays have.
        unsafe { function.run(&mut cursors, 1, 11, scratch.as_mut_ptr().cast()) };
        assert_eq!((&to[..11], to[11]), (&[-2.0; 11][..], 7.0));
    }
}

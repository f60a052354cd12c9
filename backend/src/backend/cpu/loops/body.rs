//! The inner loops of a pass: machine code where the JIT can make it, else the interpreter.

use super::interpret::Interpreter;
use crate::backend::cpu::Options;
use crate::backend::cpu::signature::{Cursor, Signature};

pub(super) enum Body {
    Interpreted(Interpreter),
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    Compiled(std::sync::Arc<crate::backend::cpu::jit::Function>),
}

impl Body {
    /// `len` is the number of elements in the whole loop.
    #[cfg_attr(not(all(target_arch = "x86_64", target_os = "linux")), allow(unused_variables))]
    pub fn compiled(signature: Signature, len: usize, options: Options) -> Option<Self> {
        /// Fewer elements than this never repay a compilation.
        const SHORTEST_COMPILED: usize = 16;
        if options.jit && len >= SHORTEST_COMPILED {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            return crate::backend::cpu::jit::compile(signature, options.isa).map(Self::Compiled);
        }
        None
    }

    /// No operand is narrow.
    pub fn interpreted(signature: Signature, options: Options) -> Self {
        Self::Interpreted(Interpreter::new(signature, options.isa))
    }

    pub fn scratch_bytes(&self) -> usize {
        match self {
            Self::Interpreted(interpreter) => interpreter.scratch_bytes(),
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Compiled(function) => function.scratch_bytes(),
        }
    }

    /// Leaves the cursors anywhere.
    ///
    /// # Safety
    /// 1. `rows` and `cols` are at least 1, and the cursors are those that the signature lists.
    /// 2. For each row, each cursor has `cols` lanes of its type, or one if it has a value a row.
    /// 3. A store overlaps a load either exactly or not at all, and no other thread touches what is written.
    /// 4. `scratch` has `scratch_bytes`, aligned to a cache line.
    pub unsafe fn run(&self, cursors: &mut [Cursor], rows: usize, cols: usize, scratch: *mut u8) {
        // SAFETY: both require just what this function does.
        unsafe {
            match self {
                Self::Interpreted(interpreter) => interpreter.run(cursors, rows, cols, scratch),
                #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
                Self::Compiled(function) => function.run(cursors, rows, cols, scratch),
            }
        }
    }
}

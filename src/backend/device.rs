//! Where a tensor is computed.

use std::fmt;

use super::{Executable, InstructionSet, cpu, profile, storage};
use crate::compile::compile;
use crate::error::Result;
use crate::ir::{Program, Target};

/// Where tensors live and are computed. The default is [`Device::cpu`].
///
/// An op runs on the device of its inputs, and panics if they are on two. A tensor made from nothing
/// (zeros, a range, random numbers) belongs to none, and goes with whatever it meets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device {
    reference: bool,
    instruction_set: Option<InstructionSet>,
    jit: bool,
    fusion: bool,
}

impl Device {
    /// The CPU, with the best instruction set that it has, or the one that the environment variable
    /// `SHAPEWISE_ISA` names: `avx512`, `avx2`, `neon` or `portable`.
    pub const fn cpu() -> Self {
        Self { reference: false, instruction_set: None, jit: true, fusion: true }
    }

    /// A slow, plain evaluator to test against. It computes one element at a time in f64, and rounds to the
    /// tensor's own type only at a cast and at the end.
    pub const fn reference() -> Self {
        Self { reference: true, ..Self::cpu() }
    }

    /// The CPU, held to one instruction set.
    ///
    /// # Errors
    /// If this CPU lacks it.
    pub fn cpu_with(instruction_set: InstructionSet) -> Result<Self> {
        cpu::Isa::new(Some(instruction_set))?;
        Ok(Self { instruction_set: Some(instruction_set), ..Self::cpu() })
    }

    /// The same device, interpreting fused kernels where it would compile them to machine code.
    #[must_use]
    pub const fn without_jit(self) -> Self {
        Self { jit: false, ..self }
    }

    /// The same device, running each primitive as a kernel of its own.
    #[must_use]
    pub const fn without_fusion(self) -> Self {
        Self { fusion: false, ..self }
    }

    /// Returns to the system the memory that is being kept for the next evaluation.
    pub fn release_memory(self) {
        storage::release_spare();
    }

    pub(crate) fn target(self) -> Target {
        Target { optimize: self.fusion, kernels: self.fusion && !self.reference }
    }

    /// `program` holds no composite that this device's target lacks.
    pub(crate) fn prepare(self, program: Program) -> Result<Executable> {
        profile::note(|profile| profile.plans_compiled += 1);
        if self.reference {
            return Ok(Executable::Reference(program));
        }
        let isa = cpu::Isa::new(self.instruction_set)?;
        let options = cpu::Options { isa, jit: self.jit, blas: self.instruction_set.is_none() };
        Ok(Executable::Cpu(cpu::Executable::new(compile(program, self.target())?, options)?))
    }
}

impl Default for Device {
    fn default() -> Self {
        Self::cpu()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.reference { "reference" } else { "cpu" })?;
        if let Some(instruction_set) = self.instruction_set {
            write!(f, " ({instruction_set})")?;
        }
        f.write_str(if self.jit { "" } else { " without JIT" })?;
        f.write_str(if self.fusion { "" } else { " without fusion" })
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

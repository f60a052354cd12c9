//! Drives the compiler for a device: from a program to an executable.

use super::{Device, MatmulPrecision, Processor};
use crate::backend::{Executable, Runner, cpu, gpu, profile};
use crate::compile::{Hardware, autocast, compile, share_statistics, split_off_weight_casts};
use crate::error::Result;
use crate::ir::{Program, Target};

impl Device {
    #[doc(hidden)]
    pub fn target(self) -> Target {
        let target = match self.processor {
            Processor::Cpu(_) => cpu::TARGET,
            Processor::Gpu(_) => gpu::TARGET,
            Processor::Reference => cpu::TARGET.unfused(),
        };
        if self.optimizations.fusion { target } else { target.unfused() }
    }

    /// The program in this device's precision. It comes before composites are written out, so that the products in a
    /// definition are rounded no more than those of the kernel that it stands for.
    #[doc(hidden)]
    pub fn rounded(self, program: Program) -> Result<Program> {
        Ok(match (self.precision, self.processor) {
            (MatmulPrecision::Mixed, Processor::Cpu(_)) if self.bf16_unit()?.is_none() => program,
            (MatmulPrecision::Mixed, _) => {
                let has_gelu_epilogues = self.gpu().map_or(Ok(false), gpu::Gpu::has_gelu_epilogues)?;
                autocast(program, Hardware { has_tensor_cores: self.is_gpu(), has_gelu_epilogues })
            }
            (MatmulPrecision::F32 | MatmulPrecision::TF32, _) => program,
        })
    }

    /// What a CPU in mixed precision multiplies on.
    fn bf16_unit(self) -> Result<Option<cpu::Bf16Unit>> {
        match (self.precision, self.processor) {
            (MatmulPrecision::Mixed, Processor::Cpu(set)) => cpu::Bf16Unit::best(cpu::Isa::new(set)?),
            _ => Ok(None),
        }
    }

    /// `program` holds no composite that this device's target lacks.
    #[doc(hidden)]
    pub fn prepare(self, program: Program) -> Result<Executable> {
        profile::note(|profile| profile.plans_compiled += 1);
        let runner = match self.processor {
            Processor::Reference => Runner::Reference(program),
            Processor::Cpu(set) => {
                let options = cpu::Options {
                    isa: cpu::Isa::new(set)?,
                    jit: self.optimizations.jit,
                    bf16: self.bf16_unit()?,
                    winograd: self.optimizations.winograd,
                    blas: set.is_none(),
                };
                let target = Target { bf16_kernels: options.bf16.is_some(), ..self.target() };
                Runner::Cpu(cpu::Executable::new(compile(program, target)?, options)?)
            }
            Processor::Gpu(gpu) => {
                let executable =
                    |program| gpu::Executable::new(gpu, compile(program, self.target())?, self.precision);
                let (program, casts) = if self.precision == MatmulPrecision::Mixed && self.target().optimize {
                    split_off_weight_casts(share_statistics(program))
                } else {
                    (program, None)
                };
                let casts = casts.map(|casts| gpu::KeptCasts::new(casts, executable)).transpose()?;
                Runner::Gpu(Box::new(executable(program)?), casts.map(Box::new))
            }
        };
        Ok(Executable::new(runner))
    }
}

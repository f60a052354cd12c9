//! How a device is written and parsed.

use std::fmt;
use std::str::FromStr;

use super::best::{best, own_gpu};
use super::{Device, MatmulPrecision, Optimizations, Processor};
use crate::backend::gpu::{Gpu, Vendor};
use crate::error::{Error, Result};

impl FromStr for Device {
    type Err = Error;

    /// Opens the GPU that it names. Without a number, that is the first, or under `mpirun` or `srun`, the next for each
    /// rank of a machine.
    fn from_str(text: &str) -> Result<Self> {
        let expected = || {
            Error::device(
                "expected cpu, cuda:N, hip:N, best or reference, with +mixed or +tf32 after it if wanted; for a dry run, dry:h200",
            )
        };
        let text = text.trim().to_ascii_lowercase();
        let (name, precision) = match text.split_once('+') {
            None => (&text[..], MatmulPrecision::F32),
            Some((name, "tf32")) => (name, MatmulPrecision::TF32),
            Some((name, "mixed" | "bf16")) => (name, MatmulPrecision::Mixed),
            Some(_) => return Err(expected()),
        };
        let (kind, number) = name.split_once(':').map_or((name, None), |(kind, number)| (kind, Some(number)));
        let gpu = |vendor: Vendor| {
            let Some(number) = number else { return own_gpu(vendor, &mut 0) };
            let number = number.parse().map_err(|_| expected())?;
            Gpu::open(vendor, number).map(|gpu| Self::of(Processor::Gpu(gpu)))
        };
        let device = match (kind, number) {
            ("cpu", None | Some("0")) => Self::cpu(),
            ("best", None) => best()?,
            ("reference", None) => Self::reference(),
            ("cuda", _) => gpu(Vendor::Cuda)?,
            ("hip", _) => gpu(Vendor::Hip)?,
            ("dry", Some(card)) => Self::dry(card)?,
            _ => return Err(expected()),
        };
        Ok(Self { precision, ..device })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.processor {
            Processor::Cpu(None) => f.write_str("cpu"),
            Processor::Cpu(Some(instruction_set)) => write!(f, "cpu ({instruction_set})"),
            Processor::Reference => f.write_str("reference"),
            Processor::Gpu(gpu) => gpu.fmt(f),
        }?;
        f.write_str(match self.precision {
            MatmulPrecision::F32 => "",
            MatmulPrecision::TF32 => "+tf32",
            MatmulPrecision::Mixed => "+mixed",
        })?;
        let Optimizations { jit, winograd, fusion } = self.optimizations;
        for (is_on, name) in [(jit, "JIT"), (winograd, "Winograd"), (fusion, "fusion")] {
            if !is_on {
                write!(f, " without {name}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

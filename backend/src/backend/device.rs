//! Where a tensor is computed.

use std::fmt;
use std::str::FromStr;

use super::gpu::{self, Gpu, Vendor};
use super::{Array, Executable, InstructionSet, Runner, cpu, profile, storage};
use crate::compile::{autocast, compile, round_products};
use crate::error::{Error, Result};
use crate::ir::{Program, Target};

/// Where tensors live and are computed. The default is [`Device::cpu`].
///
/// An op runs on the device of its inputs, and panics if they are on two. A tensor made from nothing
/// (zeros, a range, random numbers) belongs to none, and goes with whatever it meets.
///
/// It parses from `cpu`, `cuda:N`, `hip:N`, `dry:CARD`, `best` or `reference`, with `+mixed`, `+tf32` or `+bf16` after it if wanted.
///
/// ```
/// # use shapewise::prelude::*;
/// let device: Device = "cpu+bf16".parse()?;
/// let mut model = Linear::<2, 3>::new(&mut Rng::new(0));
/// model.to_device(device)?;
/// let y = model.forward(&Tensor::new([[1.0, 2.0]]).to_device(device)?);
/// assert_eq!(y.device(), Device::cpu().with_bf16());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device {
    processor: Processor,
    products: Products,
    jit: bool,
    fusion: bool,
    winograd: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Processor {
    Cpu(Option<InstructionSet>),
    Reference,
    Gpu(Gpu),
}

/// What the f32 operands of a matrix product are rounded to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Products {
    F32,
    TF32,
    BF16,
    /// To bf16, in which activations then stay.
    Mixed,
}

impl Device {
    const fn of(processor: Processor) -> Self {
        Self { processor, products: Products::F32, jit: true, fusion: true, winograd: true }
    }

    /// The CPU, with the best instruction set that it has, or the one that the environment variable
    /// `SHAPEWISE_ISA` names: `avx512`, `avx2`, `neon` or `portable`.
    pub const fn cpu() -> Self {
        Self::of(Processor::Cpu(None))
    }

    /// The NVIDIA GPU of this number, counted from 0.
    ///
    /// # Errors
    /// If the feature `cuda` is off, the driver or a library is missing, or there is no such GPU.
    pub fn cuda(number: usize) -> Result<Self> {
        Gpu::open(Vendor::Cuda, number).map(|gpu| Self::of(Processor::Gpu(gpu)))
    }

    /// The AMD GPU of this number, counted from 0.
    ///
    /// # Errors
    /// If the feature `hip` is off, the driver or a library is missing, or there is no such GPU.
    pub fn hip(number: usize) -> Result<Self> {
        Gpu::open(Vendor::Hip, number).map(|gpu| Self::of(Processor::Gpu(gpu)))
    }

    /// A GPU that is only planned for, `h200` or `t4`. It needs no GPU and no feature, and computes nothing. Its tensors
    /// **read as zeros**, and cannot be saved.
    ///
    /// A [`Profile`](crate::backend::profile::Profile) of work on it has each launch with an estimated time, and the peak memory.
    ///
    /// ```
    /// # use shapewise::{Profile, prelude::*};
    /// let x = Tensor::<shape![64, 64]>::normal(&mut Rng::new(0)).to_device(Device::dry("h200")?)?;
    /// let (result, profile) = Profile::record(|| x.matmul(&x).eval());
    /// assert_eq!(profile.estimated_launches()[1].library, Some("cuBLASLt"));
    /// # result?;
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// If the card is not known.
    pub fn dry(card: &str) -> Result<Self> {
        Gpu::dry(card).map(|gpu| Self::of(Processor::Gpu(gpu)))
    }

    /// The first of `cuda`, `hip` and the CPU that can be used. Ask for a GPU by name to learn why it cannot.
    ///
    /// # Panics
    /// If this is one of several ranks, and it sees several GPUs but cannot use its own. Parsing `best` gives that as an error.
    pub fn best() -> Self {
        Self::try_best().unwrap_or_else(|error| panic!("{error}"))
    }

    fn try_best() -> Result<Self> {
        for vendor in [Vendor::Cuda, Vendor::Hip] {
            let mut visible = 0;
            let opened = Self::own(vendor, &mut visible);
            // A rank on the CPU would hold all the others up.
            if opened.is_ok() || visible > 1 && Self::local_rank() > Some(0) {
                return opened;
            }
        }
        Ok(Self::cpu())
    }

    /// The GPU of this process's number among the ranks on its machine, or the only one that it can see.
    fn own(vendor: Vendor, visible: &mut i32) -> Result<Self> {
        Gpu::of_rank(vendor, Self::local_rank().unwrap_or(0), visible)
            .map(|gpu| Self::of(Processor::Gpu(gpu)))
    }

    fn local_rank() -> Option<usize> {
        // Slurm's comes last, since the ranks that another launcher starts within a job inherit it.
        let names = [
            "OMPI_COMM_WORLD_LOCAL_RANK",
            "MPI_LOCALRANKID",
            "MV2_COMM_WORLD_LOCAL_RANK",
            "PMI_LOCAL_RANK",
            "SLURM_LOCALID",
        ];
        names.into_iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
    }

    /// A slow, plain evaluator to test against. It computes one element at a time in f64, and rounds to the
    /// tensor's own type only at a cast and at the end.
    pub const fn reference() -> Self {
        Self::of(Processor::Reference)
    }

    /// The CPU, held to one instruction set.
    ///
    /// # Errors
    /// If this CPU lacks it.
    pub fn cpu_with(instruction_set: InstructionSet) -> Result<Self> {
        cpu::Isa::new(Some(instruction_set))?;
        Ok(Self::of(Processor::Cpu(Some(instruction_set))))
    }

    /// The same device, which may keep activations in bf16 from one product to the next. PyTorch's `autocast`.
    ///
    /// Matrix products and attention get operands of bf16, in the backward pass too, unless a side has fewer than 16 elements.
    /// Sums, the statistics of norms, the loss, weights and their gradients stay in f32, and so do the types of all tensors.
    /// A CPU does so if it multiplies bf16 faster than f32, and never in convolutions. Any other computes in f32.
    /// On a GPU, linear layers and all passes of convolutions also give bf16, and `exp` and division are approximate.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let device = Device::cpu().with_mixed_precision();
    /// assert_eq!(device, "cpu+mixed".parse()?);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub const fn with_mixed_precision(self) -> Self {
        Self { products: Products::Mixed, ..self }
    }

    /// The same device with rounded products: the f32 operands of matrix products and convolutions are rounded to bf16,
    /// in the backward pass too. Sums, weights, gradients and all other ops stay in f32.
    ///
    /// A GPU then uses its tensor cores for what its libraries take. A CPU gives the same results, and is no faster for it:
    /// see [`with_mixed_precision`](Self::with_mixed_precision).
    #[must_use]
    pub const fn with_bf16(self) -> Self {
        Self { products: Products::BF16, ..self }
    }

    /// The same device, which may instead round those operands to TF32, with 10 bits of mantissa. Only CUDA does.
    #[must_use]
    pub const fn with_tf32(self) -> Self {
        Self { products: Products::TF32, ..self }
    }

    /// The same device, interpreting fused kernels where a CPU would compile them to machine code.
    #[must_use]
    pub const fn without_jit(self) -> Self {
        Self { jit: false, ..self }
    }

    /// The same device, running each primitive as a kernel of its own.
    #[must_use]
    pub const fn without_fusion(self) -> Self {
        Self { fusion: false, ..self }
    }

    /// The same device, computing every convolution as plain sums of products.
    ///
    /// Otherwise a CPU uses Winograd's transform for 3 x 3 kernels where that is faster. It rounds a few times
    /// more: see `docs/performance.md`.
    #[must_use]
    pub const fn without_winograd(self) -> Self {
        Self { winograd: false, ..self }
    }

    /// Waits until all that has been evaluated on it is done. A GPU only queues its work, until a value is read.
    ///
    /// # Errors
    /// If the GPU has failed.
    pub fn synchronize(self) -> Result<()> {
        self.gpu().map_or(Ok(()), Gpu::synchronize)
    }

    /// Returns to the system the memory that is being kept for the next evaluation, packed weights included.
    pub fn release_memory(self) {
        self.gpu().map_or_else(storage::release_spare, Gpu::release_spare);
    }

    #[doc(hidden)]
    pub fn is_dry(self) -> bool {
        self.gpu().is_some_and(Gpu::is_dry)
    }

    #[doc(hidden)]
    pub fn is_gpu(self) -> bool {
        self.gpu().is_some()
    }

    /// That of a CPU, and for any other device the host's.
    pub(super) fn isa(self) -> Result<cpu::Isa> {
        cpu::Isa::new(if let Processor::Cpu(set) = self.processor { set } else { None })
    }

    pub(super) fn gpu(self) -> Option<Gpu> {
        if let Processor::Gpu(gpu) = self.processor { Some(gpu) } else { None }
    }

    /// The same elements in this device's memory.
    #[doc(hidden)]
    pub fn hold(self, array: Array) -> Result<Array> {
        array.at(self.gpu())
    }

    #[doc(hidden)]
    pub fn target(self) -> Target {
        let target = match self.processor {
            Processor::Cpu(_) => cpu::TARGET,
            Processor::Gpu(_) => gpu::TARGET,
            Processor::Reference => cpu::TARGET.unfused(),
        };
        if self.fusion { target } else { target.unfused() }
    }

    /// The program in this device's precision. It comes before composites are written out, so that the products in a
    /// definition are rounded no more than those of the kernel that it stands for.
    #[doc(hidden)]
    pub fn rounded(self, program: Program) -> Result<Program> {
        Ok(match (self.products, self.processor) {
            (Products::BF16, _) => round_products(program),
            (Products::Mixed, Processor::Cpu(_)) if self.bf16_unit()?.is_none() => program,
            (Products::Mixed, _) => autocast(program, self.is_gpu()),
            (Products::F32 | Products::TF32, _) => program,
        })
    }

    /// What a CPU in mixed precision multiplies on.
    fn bf16_unit(self) -> Result<Option<cpu::Bf16Unit>> {
        match (self.products, self.processor) {
            (Products::Mixed, Processor::Cpu(set)) => cpu::Bf16Unit::best(cpu::Isa::new(set)?),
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
                    jit: self.jit,
                    bf16: self.bf16_unit()?,
                    winograd: self.winograd,
                    blas: set.is_none(),
                };
                let target = Target { bf16_kernels: options.bf16.is_some(), ..self.target() };
                Runner::Cpu(cpu::Executable::new(compile(program, target)?, options)?)
            }
            Processor::Gpu(gpu) => {
                let plan = compile(program, self.target())?;
                Runner::Gpu(Box::new(gpu::Executable::new(gpu, plan, self.products)?))
            }
        };
        Ok(Executable::new(runner))
    }
}

impl FromStr for Device {
    type Err = Error;

    /// Opens the GPU that it names. Without a number, that is the first, or under `mpirun` or `srun`, the next for each
    /// rank of a machine.
    fn from_str(text: &str) -> Result<Self> {
        let expected = || {
            Error::device(
                "expected cpu, cuda:N, hip:N, best or reference, with +tf32 or +bf16 after it if wanted, or +mixed; for a dry run, dry:h200",
            )
        };
        let text = text.trim().to_ascii_lowercase();
        let (name, products) = match text.split_once('+') {
            None => (&text[..], Products::F32),
            Some((name, "tf32")) => (name, Products::TF32),
            Some((name, "bf16")) => (name, Products::BF16),
            Some((name, "mixed")) => (name, Products::Mixed),
            Some(_) => return Err(expected()),
        };
        let (kind, number) = name.split_once(':').map_or((name, None), |(kind, number)| (kind, Some(number)));
        let gpu = |vendor: Vendor| {
            let Some(number) = number else { return Self::own(vendor, &mut 0) };
            let number = number.parse().map_err(|_| expected())?;
            Gpu::open(vendor, number).map(|gpu| Self::of(Processor::Gpu(gpu)))
        };
        let device = match (kind, number) {
            ("cpu", None | Some("0")) => Self::cpu(),
            ("best", None) => Self::try_best()?,
            ("reference", None) => Self::reference(),
            ("cuda", _) => gpu(Vendor::Cuda)?,
            ("hip", _) => gpu(Vendor::Hip)?,
            ("dry", Some(card)) => Self::dry(card)?,
            _ => return Err(expected()),
        };
        Ok(Self { products, ..device })
    }
}

impl Default for Device {
    fn default() -> Self {
        Self::cpu()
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
        f.write_str(match self.products {
            Products::F32 => "",
            Products::TF32 => "+tf32",
            Products::BF16 => "+bf16",
            Products::Mixed => "+mixed",
        })?;
        f.write_str(if self.jit { "" } else { " without JIT" })?;
        f.write_str(if self.winograd { "" } else { " without Winograd" })?;
        f.write_str(if self.fusion { "" } else { " without fusion" })
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

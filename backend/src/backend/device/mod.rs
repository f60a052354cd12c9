//! Where a tensor is computed.

mod best;
mod compiler;
mod text;

use super::gpu::{Gpu, Vendor};
use super::{Array, InstructionSet, cpu, storage};
use crate::error::Result;

/// Where tensors live and are computed. The default is [`Device::cpu`].
///
/// An op runs on the device of its inputs, and panics if they are on two. A tensor made from nothing
/// (zeros, a range, random numbers) belongs to none, and goes with whatever it meets.
///
/// It parses from `cpu`, `cuda:N`, `hip:N`, `dry:CARD`, `best` or `reference`, with `+mixed` or `+tf32` after it if wanted.
/// `+bf16` is another spelling of `+mixed`.
///
/// ```
/// # use shapewise::prelude::*;
/// let device: Device = "cpu+mixed".parse()?;
/// let mut model = Linear::<2, 3>::new(&mut Rng::new(0));
/// model.to_device(device)?;
/// let y = model.forward(&Tensor::new([[1.0, 2.0]]).to_device(device)?);
/// assert_eq!(y.device(), Device::cpu().with_mixed_precision());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device {
    processor: Processor,
    precision: MatmulPrecision,
    optimizations: Optimizations,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Processor {
    Cpu(Option<InstructionSet>),
    Reference,
    Gpu(Gpu),
}

/// What the f32 operands of a matrix product are rounded to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum MatmulPrecision {
    F32,
    TF32,
    /// To bf16, in which activations then stay.
    Mixed,
}

/// Those that can be switched off, to test against or to find a fault.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Optimizations {
    jit: bool,
    fusion: bool,
    winograd: bool,
}

impl Device {
    const fn of(processor: Processor) -> Self {
        let optimizations = Optimizations { jit: true, fusion: true, winograd: true };
        Self { processor, precision: MatmulPrecision::F32, optimizations }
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

    /// A GPU that is only planned for, `h100`, `h200`, `a100` or `t4`. It needs no GPU and no feature, and computes nothing.
    /// Its tensors **read as zeros**, and cannot be saved.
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
        best::best().unwrap_or_else(|error| panic!("{error}"))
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
        Self { precision: MatmulPrecision::Mixed, ..self }
    }

    /// Another name for [`with_mixed_precision`](Self::with_mixed_precision).
    #[must_use]
    pub const fn with_bf16(self) -> Self {
        self.with_mixed_precision()
    }

    /// The same device, which may round the f32 operands of matrix products and convolutions to TF32, with 10 bits of mantissa. Only CUDA does.
    #[must_use]
    pub const fn with_tf32(self) -> Self {
        Self { precision: MatmulPrecision::TF32, ..self }
    }

    /// The same device, interpreting fused kernels where a CPU would compile them to machine code.
    #[must_use]
    pub const fn without_jit(self) -> Self {
        Self { optimizations: Optimizations { jit: false, ..self.optimizations }, ..self }
    }

    /// The same device, running each primitive as a kernel of its own.
    #[must_use]
    pub const fn without_fusion(self) -> Self {
        Self { optimizations: Optimizations { fusion: false, ..self.optimizations }, ..self }
    }

    /// The same device, computing every convolution as plain sums of products.
    ///
    /// Otherwise a CPU uses Winograd's transform for 3 x 3 kernels where that is faster. It rounds a few times
    /// more: see `docs/performance.md`.
    #[must_use]
    pub const fn without_winograd(self) -> Self {
        Self { optimizations: Optimizations { winograd: false, ..self.optimizations }, ..self }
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

    pub(super) fn gpu(self) -> Option<Gpu> {
        if let Processor::Gpu(gpu) = self.processor { Some(gpu) } else { None }
    }

    /// The same elements in this device's memory.
    #[doc(hidden)]
    pub fn hold(self, array: Array) -> Result<Array> {
        array.at(self.gpu())
    }
}

impl Default for Device {
    fn default() -> Self {
        Self::cpu()
    }
}

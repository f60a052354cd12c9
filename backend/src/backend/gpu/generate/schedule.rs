//! What a run of a plan has to do on a GPU.

use crate::backend::gpu::cost::Cost;
use crate::backend::gpu::driver::Grid;
use crate::backend::gpu::product::Gelu;
use crate::ir::plan::{Access, Buffer, Call};
use crate::ir::{ConvPass, Convolution, DType, Requirement};

/// The first parameters are no kernel's: they tell which check has failed, and on what value.
pub(in crate::backend::gpu) const STATUS_SLOTS: usize = 2;

/// Something that a kernel is told at run time.
pub(in crate::backend::gpu) enum Parameter {
    /// Where the first element lies.
    Address(Access),
    /// What the run-time starts of slices add to the positions of an iota.
    Shift(Access),
    Scalar(usize, DType),
    Number(u64),
    /// Where the status lies.
    Status,
    /// Where the counters lie.
    Counters,
}

impl Parameter {
    pub(super) fn access(&self) -> Option<&Access> {
        if let Self::Address(access) = self { Some(access) } else { None }
    }
}

/// What a kernel can find to be wrong.
pub(in crate::backend::gpu) enum Check {
    Index { size: usize, site: usize, dtype: DType },
    Finite,
    Requirement { requirement: Requirement, site: usize },
}

/// What a library computes from the operands that `Product` lists, should our own kernels have to.
pub(in crate::backend::gpu) enum Formula {
    Gemm { bias: bool, residual: bool },
    GeluGemm { bias: bool, gelu: Gelu },
    Contraction,
    Convolution(ConvPass, Convolution),
}

pub(in crate::backend::gpu) enum Work {
    /// That of one of the sources, whose parameters begin at `first_parameter`.
    Kernel {
        source: usize,
        grid: Grid,
        first_parameter: usize,
    },
    /// One of the products.
    Library {
        product: usize,
        operands: Vec<Access>,
        formula: Box<Formula>,
    },
    Host {
        call: Call,
    },
    /// The host queues the launches of its body for each step.
    ForLoop(Call),
}

pub(in crate::backend::gpu) struct Launch {
    pub work: Work,
    /// The kernels of the plan that it works for, each with the bytes of its job.
    pub shares: Vec<(usize, f64)>,
    /// That of all its blocks, and of what the last of them goes on to do.
    pub costs: [Cost; 2],
    pub has_checks: bool,
}

pub(in crate::backend::gpu) struct Schedule {
    /// `[input, result]`: before all else, the one buffer is copied to the other, unless it has been donated.
    pub copies: Vec<[usize; 2]>,
    pub launches: Vec<Launch>,
    pub parameters: Vec<Parameter>,
    /// So many of the last parameters are counters, which begin as 0.
    pub counters: usize,
    /// A kernel reports the position here, plus 1.
    pub checks: Vec<Check>,
    /// Those of the plan, and then what kernels need for themselves.
    pub buffers: Vec<Buffer>,
    /// The buffers that must start at a multiple of `VECTOR_BYTES`, as all but a slice do.
    pub aligned_inputs: Vec<usize>,
    pub arena_bytes: usize,
}

impl Schedule {
    /// All that reach memory, apart from the dense results of a host kernel or a `ForLoop`.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        let by_kernels = self.parameters.iter().filter_map(Parameter::access);
        by_kernels.chain(self.launches.iter().flat_map(|launch| match &launch.work {
            Work::Library { operands, .. } => &operands[..],
            Work::Host { call, .. } | Work::ForLoop(call) => &call.inputs,
            Work::Kernel { .. } => &[],
        }))
    }
}

//! Runs programs: on the CPU's kernels, on a GPU, or on the scalar reference evaluator.

mod blank;
mod bytes;
mod collective;
mod cpu;
mod derived;
mod describe;
mod device;
mod encoding;
mod footprint;
mod gpu;
mod plan_bytes;
pub mod profile;
mod reference;
mod run;
mod scaling;
mod storage;
mod transfer;

use std::sync::Arc;

pub use bytes::{ByteOrder, Bytes};
pub use collective::Collective;
pub use cpu::InstructionSet;
pub use device::Device;
pub use encoding::Codec;
pub use plan_bytes::PlanBytes;
pub use storage::{Array, Storage, Vacated};
pub use transfer::Download;

use crate::error::Result;
use crate::ir::{Arg, ForLoop, Origin, Program, Site};

/// From dense inputs to a dense output of the op's shape and type. It must not panic.
pub type HostKernel = Arc<dyn Fn(Vec<Array>) -> Result<Array> + Send + Sync>;

/// What one run of a program is given, by slot.
#[derive(Default)]
pub struct Bindings {
    pub args: Vec<Arg>,
    /// A run may overwrite a donated input only if this is the one handle on it.
    pub inputs: Vec<Option<Arc<Storage>>>,
    /// For a profile: the line of each `Origin`. It may be empty.
    pub sites: Vec<Option<Site>>,
    /// What the last run has given.
    pub outputs: Vec<Array>,
    /// Memory that a result may take, if this is the one handle on it.
    pub spares: Vec<Arc<Storage>>,
    kernels: Vec<HostKernel>,
    /// A run's results, and the address of each of its buffers. They are here so that a repeated run allocates nothing.
    results: Vec<Arc<Storage>>,
    starts: Vec<cpu::Address>,
    /// For a step of a `ForLoop` on a GPU, the byte of its storage at which each result starts. Otherwise it is empty.
    result_offsets: Vec<isize>,
}

impl Bindings {
    pub fn push(&mut self, arg: Arg, input: Option<Arc<Storage>>) -> u32 {
        self.args.push(arg);
        self.inputs.push(input);
        self.args.len() as u32 - 1
    }

    pub fn push_kernel(&mut self, kernel: HostKernel) -> u32 {
        self.kernels.push(kernel);
        self.push(Arg::Bits(self.kernels.len() as u64 - 1), None)
    }

    /// Those for the body of the `ForLoop` that has `slot` and `origin` in this run, with an empty slot for each of its `inputs`.
    fn of_body(&self, for_loop: &ForLoop, inputs: usize, slot: usize, origin: Origin) -> Self {
        let slots = for_loop.arguments + inputs;
        let mut args = self.args[slot - for_loop.arguments..slot].to_vec();
        args.resize(slots, Arg::Bits(0));
        Self {
            args,
            inputs: vec![None; slots],
            sites: Vec::from_iter(self.sites.get(origin.0 as usize).copied()),
            kernels: self.kernels.clone(),
            ..Self::default()
        }
    }

    /// The memory of the input in `slot`, and its offset there.
    fn input(&self, slot: usize) -> (&Arc<Storage>, isize) {
        (self.inputs[slot].as_ref().expect("an input's slot holds its data"), self.args[slot].bits() as isize)
    }
}

/// A program made ready for one device.
pub struct Executable {
    runner: Runner,
    bytes: PlanBytes,
}

enum Runner {
    Reference(Program),
    Cpu(cpu::Executable),
    Gpu(Box<gpu::Executable>, Option<Box<gpu::KeptCasts>>),
}

impl Executable {
    fn new(runner: Runner) -> Self {
        let held = match &runner {
            Runner::Reference(program) => program.heap_bytes(),
            Runner::Cpu(executable) => executable.heap_bytes(),
            Runner::Gpu(executable, casts) => {
                executable.heap_bytes() + casts.as_ref().map_or(0, |casts| casts.heap_bytes())
            }
        };
        Self { runner, bytes: PlanBytes::new(size_of::<Self>() + held) }
    }

    /// About how much of the host's memory it takes.
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    /// Leaves the program's outputs in the bindings. After an error, every input is as it was.
    pub fn run(&self, bindings: &mut Bindings) -> Result<()> {
        let outcome = match &self.runner {
            Runner::Reference(program) => bindings
                .at(None, |bindings| reference::run(program, bindings).map(|all| bindings.outputs = all)),
            Runner::Cpu(executable) => bindings.at(None, |bindings| executable.run(bindings)),
            Runner::Gpu(executable, casts) => bindings.at(Some(executable.gpu()), |bindings| match casts {
                Some(casts) => casts.supply(bindings, |bindings| executable.run(bindings)),
                None => executable.run(bindings),
            }),
        };
        bindings.results.clear();
        bindings.spares.clear();
        outcome
    }
}

//! The CPU backend: prepares each kernel of a plan once, and runs them in order on a team of threads.

mod attention;
mod caches;
mod chunk;
mod host;
mod indexing;
mod isa;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod jit;
mod lane;
mod loops;
mod math;
mod matmul;
mod scan;
mod scratch;
mod signature;
mod simd;
mod sort;
mod team;

use std::time::Instant;

use scratch::{Need, Scratch};
use smallvec::SmallVec;

pub use isa::InstructionSet;
pub(super) use isa::Isa;

use super::run::{self, Bounds};
use super::{Array, Bindings, HostKernel, Storage, describe, profile};
use crate::error::{Error, Result};
use crate::ir::plan::{Access, Buffer, Call, Home, Kernel, Plan, Routine};
use crate::ir::{Arg, DType, with_element};

#[derive(Clone, Copy)]
pub(super) struct Options {
    pub isa: Isa,
    pub jit: bool,
    /// Whether the `blas` feature, if it is on, may take over.
    #[cfg_attr(not(feature = "blas"), allow(dead_code))]
    pub blas: bool,
}

/// The memory of one run, as every kernel sees it.
///
/// Each `unsafe fn` that takes a frame requires the same of it: it was made by `Executable::run` for the
/// plan that the kernel is part of, and all earlier kernels have finished. Then every access of the kernel
/// lies inside its buffer (`Bounds`), whatever the kernel reads has been written, and the
/// memory planner has given it what it writes to itself.
struct Frame<'a> {
    /// Where each buffer starts.
    starts: SmallVec<[*mut u8; 8]>,
    buffers: &'a [Buffer],
    args: &'a [Arg],
    kernels: &'a [HostKernel],
    /// Shared by the threads of one kernel, and as large as any kernel asked for.
    workspace: *mut u8,
    /// For the tasks of one kernel to share out.
    scratch: Scratch,
}

// SAFETY: the threads of a kernel write to disjoint parts of the buffers, and read none that another writes.
unsafe impl Sync for Frame<'_> {}

impl Frame<'_> {
    /// Where address 0 of the access's layout lies.
    fn origin<T>(&self, access: &Access) -> *mut T {
        self.starts[access.buffer].cast::<T>().wrapping_offset(access.shift(self.args))
    }

    fn dtype(&self, access: &Access) -> DType {
        self.buffers[access.buffer].dtype
    }
}

/// A kernel with whatever could be worked out before it runs.
enum Prepared {
    Loops(loops::Tiled),
    MatmulF32(Box<matmul::Matmul<f32>>),
    MatmulF64(Box<matmul::Matmul<f64>>),
    Attention(Box<attention::Kernel>),
    Call(Call),
}

impl Prepared {
    fn new(kernel: &Kernel, buffers: &[Buffer], options: Options) -> Result<Self> {
        let (call, epilogue) = match kernel {
            Kernel::Loops { rows, loops } => {
                return Ok(Self::Loops(loops::Tiled::new(*rows, loops, buffers, options)));
            }
            Kernel::Call { call, epilogue } => (call, epilogue.as_ref()),
        };
        Ok(match call.routine {
            Routine::Matmul if buffers[call.outputs[0].buffer].dtype == DType::F32 => {
                Self::MatmulF32(Box::new(matmul::Matmul::new(call, epilogue, buffers, options)?))
            }
            Routine::Matmul => {
                Self::MatmulF64(Box::new(matmul::Matmul::new(call, epilogue, buffers, options)?))
            }
            Routine::Attention(kind) | Routine::AttentionGrad(kind) => {
                Self::Attention(Box::new(attention::Kernel::new(call, kind, options.isa)))
            }
            _ => Self::Call(call.clone()),
        })
    }

    fn workspace_bytes(&self) -> usize {
        match self {
            Self::Loops(loops) => loops.workspace_bytes(),
            Self::MatmulF32(matmul) => matmul.workspace_bytes(),
            Self::MatmulF64(matmul) => matmul.workspace_bytes(),
            Self::Attention(_) | Self::Call(_) => 0,
        }
    }

    fn scratch(&self, buffers: &[Buffer]) -> Need {
        match self {
            Self::Loops(loops) => loops.scratch(),
            Self::MatmulF32(matmul) => matmul.scratch(),
            Self::MatmulF64(matmul) => matmul.scratch(),
            Self::Attention(attention) => attention.scratch(),
            Self::Call(call) => match call.routine {
                Routine::ArgSort { axis, .. } => {
                    sort::scratch(call, axis, buffers[call.inputs[0].buffer].dtype)
                }
                _ => Need::default(),
            },
        }
    }
}

pub(crate) struct Executable {
    plan: Plan,
    kernels: Vec<Prepared>,
    isa: Isa,
    workspace_bytes: usize,
    /// That of each kernel that needs any.
    scratch: Vec<Need>,
    bounds: Bounds,
}

impl Executable {
    pub(super) fn new(plan: Plan, options: Options) -> Result<Self> {
        let prepare = |kernel: &Kernel| Prepared::new(kernel, &plan.buffers, options);
        let kernels = plan.kernels.iter().map(prepare).collect::<Result<Vec<_>>>()?;
        let workspace_bytes = kernels.iter().map(Prepared::workspace_bytes).max().unwrap_or(0);
        let needs = kernels.iter().map(|kernel| kernel.scratch(&plan.buffers));
        let scratch = needs.filter(|need| need.bytes_per_task > 0).collect();
        Ok(Self { bounds: Bounds::of(&plan), plan, kernels, isa: options.isa, workspace_bytes, scratch })
    }

    /// All inputs lie on the host.
    pub(super) fn run(&self, bindings: &mut Bindings) -> Result<Vec<Array>> {
        self.bounds.check(&self.plan.buffers, bindings);
        // All memory is found before the first write, so that running out of it changes nothing.
        let results = run::results(&self.plan, bindings, Storage::for_result)?;
        let threads = if self.scratch.iter().any(|need| need.tasks > 1) { team::threads() } else { 1 };
        let scratch_bytes = self.scratch.iter().map(|need| need.bytes(threads)).max().unwrap_or(0);
        let scratch_offset = self.plan.arena_bytes.saturating_add(self.workspace_bytes);
        let arena_bytes = scratch_offset.saturating_add(scratch_bytes);
        let arena = (arena_bytes > 0).then(|| Storage::for_arena(arena_bytes)).transpose()?;
        let arena_start = arena.as_ref().map_or(std::ptr::null_mut(), Storage::start);
        let start = |buffer: &Buffer| match buffer.home {
            Home::Input(slot) => {
                let (storage, offset) = bindings.input(slot);
                storage.start().wrapping_offset(offset * buffer.dtype.size() as isize)
            }
            Home::Result(result) => results[result].start(),
            Home::Arena(offset) => arena_start.wrapping_add(offset),
            Home::Nowhere | Home::Iota | Home::Tile => std::ptr::null_mut(),
        };
        let frame = Frame {
            starts: self.plan.buffers.iter().map(start).collect(),
            buffers: &self.plan.buffers,
            args: &bindings.args,
            kernels: &bindings.kernels,
            workspace: arena_start.wrapping_add(self.plan.arena_bytes),
            scratch: Scratch::new(arena_start.wrapping_add(scratch_offset), scratch_bytes),
        };
        let profiling = profile::is_recording();
        for (kernel, prepared) in self.plan.kernels.iter().zip(&self.kernels) {
            let started = profiling.then(Instant::now);
            // SAFETY: the frame was just made for this plan, and kernels run one after another.
            unsafe { self.launch(prepared, &frame) }?;
            if let Some(started) = started {
                profile::note_kernel(&describe::call_of(kernel, &self.plan.buffers, started.elapsed()));
            }
        }
        Ok(run::outputs(&self.plan, bindings, &results))
    }

    /// # Safety
    /// See `Frame`.
    unsafe fn launch(&self, kernel: &Prepared, frame: &Frame) -> Result<()> {
        // SAFETY: each kernel requires just what this function does.
        unsafe {
            match kernel {
                Prepared::Loops(loops) => loops.run(frame),
                Prepared::MatmulF32(matmul) => matmul.run(frame),
                Prepared::MatmulF64(matmul) => matmul.run(frame),
                Prepared::Attention(attention) => attention.run(frame),
                Prepared::Call(call) => match call.routine {
                    Routine::Gather { axis, site } => indexing::gather(call, axis, site, frame)?,
                    Routine::Scatter { axis, add, site } => indexing::scatter(call, axis, add, site, frame)?,
                    Routine::Overwrite { axis, start } => indexing::overwrite(call, axis, start, frame),
                    Routine::Recurrence => scan::recurrence(call, self.isa, frame),
                    Routine::CumSum { axis } => scan::cumsum(call, axis, frame),
                    Routine::ArgSort { axis, descending } => sort::argsort(call, axis, descending, frame),
                    Routine::Host { slot } => host::run(call, slot, frame)?,
                    Routine::RequireFinite => require_finite(call, frame)?,
                    Routine::Matmul | Routine::Attention(_) | Routine::AttentionGrad(_) => {
                        unreachable!("{:?} is prepared", call.routine)
                    }
                },
            }
        }
        Ok(())
    }
}

/// # Safety
/// See `Frame`.
unsafe fn require_finite(call: &Call, frame: &Frame) -> Result<()> {
    use crate::ir::Element;
    let from = &call.inputs[0];
    let to = &call.outputs[0];
    with_element!(frame.dtype(from), T => for index in 0..from.layout.len() {
        // SAFETY: both accesses have an element `index`.
        unsafe {
            let value = *frame.origin::<T>(from).offset(from.layout.address(index));
            if !value.to_scalar().to_f64().is_finite() {
                return Err(Error::NonFiniteGradients);
            }
            frame.origin::<T>(to).add(index).write(value);
        }
    });
    Ok(())
}

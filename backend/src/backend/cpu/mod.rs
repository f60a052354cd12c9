//! The CPU backend: prepares each kernel of a plan once, and runs them in order on a team of threads.

mod attention;
mod batched;
mod bfloat;
mod caches;
mod chunk;
mod conv;
mod floats;
mod for_loop;
mod host;
mod indexing;
pub(super) mod isa;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod jit;
mod lane;
mod loops;
mod math;
mod matmul;
pub(super) mod numerical;
pub(super) mod operands;
mod paged;
mod pool;
mod prepared;
mod recurrent;
mod rows;
mod scan;
mod scratch;
mod signature;
pub(super) mod simd;
mod sort;
mod team;
mod wave;
mod window_walk;

use std::time::{Duration, Instant};

pub(super) use bfloat::Unit as Bf16Unit;
pub use isa::InstructionSet;
pub(super) use isa::Isa;
use prepared::Prepared;
use scratch::{Need, Scratch};
use wave::Wave;

use super::run::{self, Bounds};
use super::{Bindings, Storage, describe, profile};
use crate::error::Result;
use crate::ir::plan::{Access, Buffer, Home, Kernel, Plan};
use crate::ir::{Arg, Composite, ConvPass, Convolution, Costs, DType, Steps, Target, vec_bytes};

pub(super) const TARGET: Target = Target {
    optimize: true,
    has_kernel,
    half_products: false,
    bf16_kernels: false,
    shares_launches: false,
    channels_last: true,
    filters_last: false,
    has_own_memory: false,
    steps: Steps {
        tokens: &[1, 2, 3, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256],
        max_padding: 8,
        max_shared_prompt: usize::MAX,
        max_logit_rows: 32,
        max_rows_with_head: 1,
    },
    costs: Costs {
        cache_trip: 2,
        memory_trip: 120,
        max_steps: 160,
        max_arrays: 20,
        max_accumulators: 4,
        // Longer rows would not stay in the second-level cache, and are better shared among threads.
        max_row: 1 << 17,
        is_memory_bound: false,
    },
};

fn has_kernel(op: &Composite, dtype: DType) -> bool {
    match op {
        Composite::Convolution(ConvPass::InputGrad, Convolution { slidings, .. }, _)
        | Composite::PoolGrad(_, slidings)
            if slidings.phases() > window_walk::MAX_PHASES =>
        {
            false
        }
        Composite::GatherRows | Composite::ScatterRows { .. } | Composite::Linear { .. } => true,
        Composite::RoutedWeightGrad { .. } => true,
        Composite::RoutedLinear { .. } | Composite::WritePages(_) | Composite::PagedAttention(_) => true,
        Composite::Attention(_) | Composite::AttentionGrad(_) | Composite::Convolution(..) => {
            dtype.wide() == DType::F32
        }
        Composite::Pool(..) | Composite::PoolGrad(..) => dtype == DType::F32,
        Composite::Recurrent(_) | Composite::RecurrentGrad(_) => dtype == DType::F32,
        _ => false,
    }
}

#[derive(Clone, Copy)]
pub(super) struct Options {
    pub isa: Isa,
    pub jit: bool,
    /// It is there if the plan is for a target with `bf16_kernels`.
    pub bf16: Option<Bf16Unit>,
    pub winograd: bool,
    /// Whether the `blas` feature, if it is on, may take over.
    #[cfg_attr(not(feature = "blas"), allow(dead_code))]
    pub blas: bool,
}

/// Where a buffer starts. It means something only during the run that sets it.
#[derive(Clone, Copy)]
pub(super) struct Address(*mut u8);

// SAFETY: it is followed only through a `Frame`.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

/// The memory of one run, as every kernel sees it.
///
/// Each `unsafe fn` that takes a frame requires the same of it: it was made by `Executable::run` or a `ForLoop` for the
/// plan that the kernel is part of, and all earlier kernels have finished. Then every access of the kernel
/// lies inside its buffer (`Bounds`), whatever the kernel reads has been written, and the
/// memory planner has given it what it writes to itself.
struct Frame<'a> {
    starts: &'a [Address],
    buffers: &'a [Buffer],
    args: &'a [Arg],
    bindings: &'a Bindings,
    /// Shared by the threads of one kernel, and as large as any kernel asked for.
    workspace: *mut u8,
    /// For the tasks of one kernel to share out.
    scratch: Scratch,
}

// SAFETY: the threads of a kernel write to disjoint parts of the buffers, and read none that another writes.
unsafe impl Sync for Frame<'_> {}

impl Frame<'_> {
    fn start(&self, buffer: usize) -> *mut u8 {
        self.starts[buffer].0
    }

    /// Where address 0 of the access's layout lies.
    fn origin<T>(&self, access: &Access) -> *mut T {
        self.start(access.buffer).cast::<T>().wrapping_offset(access.shift(self.args))
    }

    /// The access's first element.
    fn first<T>(&self, access: &Access) -> *mut T {
        self.origin::<T>(access).wrapping_offset(access.layout.offset)
    }

    fn dtype(&self, access: &Access) -> DType {
        self.buffers[access.buffer].dtype
    }
}

pub(crate) struct Executable {
    plan: Plan,
    kernels: Vec<Prepared>,
    waves: Vec<Wave>,
    workspace_bytes: usize,
    /// That of each wave that needs any.
    scratch: Vec<Need>,
    bounds: Bounds,
}

impl Executable {
    pub(super) fn new(plan: Plan, options: Options) -> Result<Self> {
        let prepare = |kernel: &Kernel| Prepared::new(kernel, &plan, options);
        let kernels = plan.kernels.iter().map(prepare).collect::<Result<Vec<_>>>()?;
        let waves = wave::waves(&plan, &kernels);
        let workspace_bytes = waves.iter().map(|wave| wave.workspace_bytes).max().unwrap_or(0);
        let needs = waves.iter().map(|wave| wave.scratch);
        let scratch = needs.filter(|need| need.bytes_per_task > 0).collect();
        Ok(Self { bounds: Bounds::of(&plan), plan, kernels, waves, workspace_bytes, scratch })
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let lists = vec_bytes(&self.kernels) + vec_bytes(&self.waves) + vec_bytes(&self.scratch);
        let kernels: usize = self.kernels.iter().map(Prepared::heap_bytes).sum();
        let loops: usize = self.plan.kernels.iter().flat_map(Kernel::loops).map(loops::prepared_bytes).sum();
        self.plan.heap_bytes() + self.bounds.heap_bytes() + lists + kernels + loops
    }

    /// All inputs lie on the host.
    pub(super) fn run(&self, bindings: &mut Bindings) -> Result<()> {
        self.bounds.check(&self.plan.buffers, bindings);
        // All memory is found before the first write, so that running out of it changes nothing.
        run::find_results(&self.plan, bindings, None, Storage::for_result)?;
        let threads = if self.scratch.iter().any(|need| need.tasks > 1) { team::threads() } else { 1 };
        let scratch_bytes = self.scratch.iter().map(|need| need.bytes(threads)).max().unwrap_or(0);
        let scratch_offset = self.plan.arena_bytes.saturating_add(self.workspace_bytes);
        let arena_bytes = scratch_offset.saturating_add(scratch_bytes);
        let arena = (arena_bytes > 0).then(|| Storage::for_arena(arena_bytes)).transpose()?;
        let arena_start = arena.as_ref().map_or(std::ptr::null_mut(), Storage::start);
        let mut starts = std::mem::take(&mut bindings.starts);
        let start = |buffer: &Buffer| match buffer.home {
            Home::Input(slot) => {
                let (storage, offset) = bindings.input(slot);
                storage.start().wrapping_offset(offset * buffer.dtype.size() as isize)
            }
            Home::Result(result) => bindings.results[result].start(),
            Home::Arena(offset) => arena_start.wrapping_add(offset),
            Home::Nowhere | Home::Iota | Home::Tile => std::ptr::null_mut(),
        };
        starts.clear();
        starts.extend(self.plan.buffers.iter().map(start).map(Address));
        bindings.starts = starts;
        let frame = Frame {
            starts: &bindings.starts,
            buffers: &self.plan.buffers,
            args: &bindings.args,
            bindings,
            workspace: arena_start.wrapping_add(self.plan.arena_bytes),
            scratch: Scratch::new(arena_start.wrapping_add(scratch_offset), scratch_bytes),
        };
        // SAFETY: the frame was just made for this plan.
        unsafe { self.run_waves(&frame) }?;
        run::set_outputs(&self.plan, bindings);
        Ok(())
    }

    /// # Safety
    /// See `Frame`.
    unsafe fn run_waves(&self, frame: &Frame) -> Result<()> {
        let profiling = profile::is_recording();
        for wave in &self.waves {
            // The body of a `ForLoop` notes its own kernels.
            let is_noted = profiling && !matches!(self.kernels[wave.kernels.start], Prepared::ForLoop(_));
            let started = is_noted.then(Instant::now);
            // SAFETY: the caller's, and waves run one after another.
            unsafe { wave.run(&self.kernels, frame) }?;
            if let Some(started) = started {
                profile::unclocked(|| self.note(wave, started.elapsed(), frame.bindings));
            }
        }
        Ok(())
    }

    /// The kernels of a wave share its time by the bytes that they move.
    fn note(&self, wave: &Wave, time: Duration, bindings: &Bindings) {
        let describe = |at: usize| {
            let mut call = describe::call_of(&self.plan.kernels[at], &self.plan.buffers, bindings, time);
            call.name.extend(self.kernels[at].route().map(|route| format!(" ({route})")));
            call
        };
        let calls: Vec<_> = wave.kernels.clone().map(describe).collect();
        let bytes: f64 = calls.iter().map(|call| call.bytes + 1.0).sum();
        for mut call in calls {
            call.time = time.mul_f64((call.bytes + 1.0) / bytes);
            profile::note_kernel(&call);
        }
    }
}

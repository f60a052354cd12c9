//! Turns a plan into C++ that both vendors compile, and into the launches that run it.
//!
//! A kernel of the plan becomes jobs and calls of libraries, and jobs then share launches. Sizes and strides are constants of
//! the source. Addresses and numbers are parameters in device memory, which each run fills in, so equal launches of different
//! layers are one function.

mod attention;
mod convolution;
mod elements;
mod fallback;
mod gelu;
mod grouped;
mod in_place;
mod indexing;
mod launches;
mod loops;
mod matmul;
mod matvec;
mod pool;
mod quantized;
mod ranges;
mod recurrent;
mod routed;
mod scan;
mod scatter;
mod schedule;
mod source;
mod streaming;
mod thin;
mod top_k;
mod windows;
mod writer;

use std::collections::BTreeSet;
use std::ops::Range;

pub(super) use elements::bits;
pub(super) use fallback::fallback;
use launches::Launches;
pub(super) use matmul::FEW_ROWS;
use rustc_hash::{FxHashMap, FxHashSet};
pub(super) use schedule::{Check, Formula, Launch, Parameter, STATUS_SLOTS, Schedule, Work};
#[cfg(all(test, any(feature = "cuda", feature = "hip")))]
pub(super) use source::OWN_PART;
pub(super) use source::{KERNEL_NAME, PARAMETERS_A_LAUNCH, parameter_setter};

use streaming::Item;

use super::cost::{Cost, Unit};
use super::driver::Abilities;
use super::product::{Prepared, Product};
use crate::backend::footprint::{Extent, Footprint};
use crate::ir::plan::{Access, Buffer, Call, Home, Kernel, Plan, ResultBuffer, Routine};
use crate::ir::{DType, count};

/// In every block but those of attention on tensor cores.
pub(super) const THREADS: usize = 256;
/// The most that a thread moves at once. Inputs are taken to start at a multiple of it.
pub(super) const VECTOR_BYTES: usize = 16;
/// The blocks that keep a large GPU busy.
const BUSY_BLOCKS: usize = 528;
/// The side of a tile of a product, and the most columns that one can have.
const TILE: usize = 64;
const WIDEST: usize = 128;
const ALIGNMENT: usize = 256;
/// Until kernels have taken this much for themselves, each gets new memory, so that none has to wait for another's.
const FRESH_WORKSPACE_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub(super) struct Options {
    pub abilities: Abilities,
    /// Whether f32 operands of products, and of convolutions, may be rounded to TF32.
    pub tf32_products: bool,
    pub tf32_convolutions: bool,
    /// Whether `exp` and division may be off by a few units in the last place.
    pub approximates: bool,
}

pub(super) struct Generated {
    /// Each is a module with one kernel.
    pub sources: Vec<String>,
    pub products: Vec<Box<dyn Prepared>>,
    pub schedule: Schedule,
}

/// Readies a product for one of the vendor's libraries, if any takes it. With `true`, it may round f32 to TF32.
pub(super) type Offer<'a> = &'a mut dyn FnMut(&Product, bool) -> Option<Box<dyn Prepared>>;

struct Generator<'a> {
    options: Options,
    offer: Offer<'a>,
    /// Those of the plan, and then what kernels need for themselves.
    buffers: Vec<Buffer>,
    results: &'a [ResultBuffer],
    /// How often each buffer of the plan is read. An output counts as once.
    reads: Vec<usize>,
    launches: Launches,
    products: Vec<Box<dyn Prepared>>,
    checks: Vec<Check>,
    counters: usize,
    /// For the buffers of u32 of which that is known, the largest value that they can hold.
    largest: FxHashMap<usize, u64>,
    aligned_inputs: BTreeSet<usize>,
    /// Where the next buffer of a kernel's own would lie, and the end of the furthest.
    workspace: usize,
    arena_bytes: usize,
    /// The current kernel of the plan, and the buffers that it writes.
    kernel: usize,
    written: FxHashSet<usize>,
    /// Those of which it touches only some bytes, as the parts of a concatenation do.
    written_parts: FxHashMap<usize, Range<usize>>,
    function: writer::Function,
}

pub(super) fn generate(plan: &Plan, options: Options, offer: Offer) -> Generated {
    let mut reads = vec![0; plan.buffers.len()];
    plan.kernels.iter().flat_map(Kernel::reads).chain(&plan.outputs).for_each(|read| reads[read.buffer] += 1);
    let (kernels, copies) = in_place::without_overwrites(plan, &reads);
    let first_free = plan.arena_bytes.next_multiple_of(ALIGNMENT);
    let mut generator =
        Generator::new(options, offer, plan.buffers.clone(), &plan.results, reads, first_free);
    let items = generator.chained(kernels);
    let first_free = generator.workspace;
    let mut rest = &items[..];
    while let [(number, item), later @ ..] = rest {
        if generator.workspace - first_free > FRESH_WORKSPACE_BYTES {
            generator.workspace = first_free;
        }
        generator.kernel = *number;
        generator.written_parts.clear();
        rest = later;
        let kernel = match item {
            Item::Kernel(kernel) => kernel,
            Item::Chain(chain) => {
                generator.chain(chain);
                continue;
            }
        };
        generator.written = kernel.written().collect();
        generator.note_ranges(kernel);
        generator.note_written_parts(kernel);
        match later {
            [(_, Item::Kernel(next)), after @ ..] if generator.twin_products(kernel, next) => rest = after,
            _ => generator.kernel(kernel),
        }
    }
    generator.finish(copies)
}

impl<'a> Generator<'a> {
    /// Kernels may take the arena for themselves from `first_free` on.
    fn new(
        options: Options,
        offer: Offer<'a>,
        buffers: Vec<Buffer>,
        results: &'a [ResultBuffer],
        reads: Vec<usize>,
        first_free: usize,
    ) -> Self {
        Self {
            options,
            offer,
            buffers,
            results,
            reads,
            launches: Launches::new(options.abilities.overlaps_launches),
            products: Vec::new(),
            checks: Vec::new(),
            counters: 0,
            largest: FxHashMap::default(),
            aligned_inputs: BTreeSet::new(),
            workspace: first_free,
            arena_bytes: first_free,
            kernel: 0,
            written: FxHashSet::default(),
            written_parts: FxHashMap::default(),
            function: writer::Function::default(),
        }
    }

    fn finish(self, copies: Vec<[usize; 2]>) -> Generated {
        let Self { buffers, launches, products, checks, counters, aligned_inputs, arena_bytes, .. } = self;
        let (sources, launches, mut parameters) = launches.finish();
        parameters.extend((0..counters).map(|_| Parameter::Number(0)));
        let aligned_inputs = aligned_inputs.into_iter().collect();
        let schedule =
            Schedule { copies, launches, parameters, counters, checks, buffers, aligned_inputs, arena_bytes };
        Generated { sources, products, schedule }
    }
}

impl Generator<'_> {
    fn kernel(&mut self, kernel: &Kernel) {
        let (call, epilogue) = match kernel {
            Kernel::Loops { rows, loops } => return self.loops(*rows, loops.clone()),
            Kernel::Call { call, epilogue } => (call, epilogue.as_ref()),
        };
        match call.routine {
            Routine::Matmul(encoding) => self.matmul(call, encoding, epilogue),
            Routine::GeluMatmul | Routine::GeluMatmulGrad => self.gelu_matmul(call),
            Routine::Decode(encoding) => self.decode(&call.inputs[0], encoding, &call.outputs[0]),
            Routine::RoutedLinear { transposed, encoding } => self.routed(call, transposed, encoding),
            Routine::RoutedWeightGrad => self.grouped_weight_gradient(call),
            Routine::Convolution(pass, ref geometry) => self.convolution(call, pass, geometry, epilogue),
            Routine::PadImages { ref before } => self.pad_images(call, before),
            Routine::Pool(pool, ref slidings) => self.pool(call, pool, slidings),
            Routine::PoolGrad(pool, ref slidings) => self.pool_gradient(call, pool, slidings),
            Routine::Gather { axis, site } => self.gather(call, axis, site),
            Routine::Scatter { axis, reduce, site } => self.scatter(call, axis, reduce, site),
            Routine::Overwrite { axis, start } => self.overwrite(call, axis, start),
            Routine::Recurrence => self.recurrence(call),
            Routine::CumSum { axis } => self.cumsum(call, axis),
            Routine::ArgSort { axis, descending } => self.argsort(call, axis, descending),
            Routine::Host { .. } | Routine::Numerical(_) => self.on_host(call),
            Routine::RequireFinite => self.require_finite(call),
            Routine::Check { requirement, site } => self.check(call, requirement, site),
            Routine::ForLoop { .. } => self.launches.add_host(Work::ForLoop(call.clone()), self.kernel),
            Routine::Attention(options) => self.attention(call, options),
            Routine::AttentionGrad(options) => self.attention_gradients(call, options),
            Routine::PagedAttention(options) => self.paged_attention(call, options),
            Routine::WritePages(half) => self.write_pages(call, half),
            Routine::Recurrent(cell) | Routine::RecurrentGrad(cell) => self.recurrent(call, cell),
            Routine::GatherRows { .. } | Routine::ScatterRows { .. } => {
                unreachable!("a GPU runs the definition of {:?}", call.routine)
            }
        }
    }

    fn on_host(&mut self, call: &Call) {
        self.launches.add_host(Work::Host { call: call.clone() }, self.kernel);
    }

    /// False if no library takes it. Otherwise that is also given the workspace that it asks for, as a last operand.
    fn by_library(&mut self, product: Option<Product>, formula: Formula, operands: &[&Access]) -> bool {
        let Some(product) = product else { return false };
        let is_convolution = matches!(product, Product::Convolution(_));
        let tf32 = if is_convolution { self.options.tf32_convolutions } else { self.options.tf32_products };
        let Some(prepared) = (self.offer)(&product, tf32) else { return false };
        let unit = match self.dtype(operands[0]) {
            DType::F16 | DType::BF16 => Unit::Half,
            DType::F32 if tf32 => Unit::TF32,
            _ => Unit::F32,
        };
        let bytes = self.bytes(operands.iter().copied());
        let cost = Cost { bytes, operations: product.operations(), unit, blocks: None };
        let mut operands: Vec<Access> = operands.iter().map(|&operand| operand.clone()).collect();
        operands.extend(prepared.workspace_bytes().map(|bytes| self.temporary(&[bytes], DType::U8)));
        let footprint = self.footprint(&operands);
        self.launches.add_call(
            Work::Library { product: self.products.len(), operands, formula: Box::new(formula) },
            &footprint,
            cost,
            self.kernel,
        );
        self.products.push(prepared);
        true
    }

    fn dtype(&self, access: &Access) -> DType {
        self.buffers[access.buffer].dtype
    }

    /// Whether it may be written over an input, which a run that fails must leave as it was.
    fn is_donated(&self, buffer: usize) -> bool {
        matches!(self.buffers[buffer].home, Home::Result(result) if self.results[result].donor.is_some())
    }

    /// Whether it is an input that the plan never writes, which a launch that begins early may read at once.
    fn is_constant(&self, buffer: usize) -> bool {
        let Home::Input(slot) = self.buffers[buffer].home else { return false };
        self.results.iter().all(|result| result.donor != Some(slot))
    }

    /// Whether every element that `steps` lead to from the first of `access` is aligned to `bytes`.
    fn is_aligned(&mut self, access: &Access, steps: impl IntoIterator<Item = isize>, bytes: usize) -> bool {
        let size = self.dtype(access).size() as isize;
        let shifts = access.shifts.iter().map(|&(_, stride)| stride);
        let mut all = steps.into_iter().chain(shifts).chain([access.layout.offset]);
        let is_aligned = all.all(|step| (step * size).unsigned_abs().is_multiple_of(bytes));
        if is_aligned && bytes > size as usize && matches!(self.buffers[access.buffer].home, Home::Input(_)) {
            self.aligned_inputs.insert(access.buffer);
        }
        is_aligned
    }

    /// Those of the elements that `accesses` reach, each counted once.
    fn bytes<'a>(&self, accesses: impl IntoIterator<Item = &'a Access>) -> f64 {
        let mut lens = FxHashMap::<usize, usize>::default();
        for Access { buffer, layout, .. } in accesses {
            let distinct: usize =
                layout.axes().filter(|&(_, stride)| stride != 0).map(|(size, _)| size).product();
            *lens.entry(*buffer).or_default() += distinct;
        }
        let bytes = |(at, len): (usize, usize)| match &self.buffers[at] {
            Buffer { home: Home::Iota | Home::Tile, .. } => 0.0,
            buffer => (len.min(buffer.len) * buffer.dtype.size()) as f64,
        };
        lens.into_iter().map(bytes).sum()
    }

    /// What the current kernel writes anywhere counts as written here.
    fn footprint<'a>(&self, accesses: impl IntoIterator<Item = &'a Access>) -> Footprint {
        let mut footprint = Footprint::default();
        for &Access { buffer, .. } in accesses {
            let extents =
                if self.written.contains(&buffer) { &mut footprint.written } else { &mut footprint.read };
            let whole = Extent::of(&self.buffers[buffer], self.results);
            match self.written_parts.get(&buffer) {
                Some(bytes) => extents.extend(whole.map(|whole| whole.part(bytes))),
                None => extents.extend(whole),
            }
        }
        footprint
    }

    /// Only a plain loop's accesses are known to reach no further than their layouts.
    fn note_written_parts(&mut self, kernel: &Kernel) {
        let Kernel::Loops { loops, .. } = kernel else { return };
        let [pass] = &loops[..] else { return };
        for (_, to) in &pass.stores {
            let others = pass.stores.iter().map(|(_, to)| to).chain(&pass.loads);
            let is_only_access = others.filter(|other| other.buffer == to.buffer).count() == 1;
            if is_only_access && to.shifts.is_empty() && to.layout.len() > 0 {
                let ((low, high), size) = (to.layout.extent(), self.dtype(to).size());
                self.written_parts.insert(to.buffer, low as usize * size..(high as usize + 1) * size);
            }
        }
    }

    /// Gives a buffer that lives in a tile, and so has none, memory that lasts until the next kernel of the plan.
    fn spill(&mut self, buffer: usize) {
        let buffer = &mut self.buffers[buffer];
        if buffer.home == Home::Tile {
            buffer.home = Home::Arena(self.workspace);
            self.workspace = self.workspace.saturating_add(buffer.bytes().next_multiple_of(ALIGNMENT));
            self.arena_bytes = self.arena_bytes.max(self.workspace);
        }
    }

    fn temporary(&mut self, shape: &[usize], dtype: DType) -> Access {
        let buffer = self.buffers.len();
        self.buffers.push(Buffer { dtype, len: count(shape), home: Home::Tile, is_weights: false });
        self.spill(buffer);
        self.written.insert(buffer);
        Access::dense(buffer, shape)
    }
}

//! Turns a plan into C++ that both vendors compile, and into the steps that run it.
//!
//! Sizes and strides are constants of the source. Addresses and numbers are parameters in device memory, which each run
//! fills in, so equal kernels of different layers are one function.

mod attention;
mod convolution;
mod elements;
mod indexing;
mod loops;
mod matmul;
mod scan;
mod writer;

pub(super) use elements::bits;
use rustc_hash::FxHashMap;

use super::cost::Cost;
use super::product::{Prepared, Product};
use crate::ir::plan::{Access, Buffer, Call, Home, Kernel, Plan, Routine};
use crate::ir::{DType, count};

/// In every block.
pub(super) const THREADS: usize = 256;
/// As many as fit the 4 kB that a kernel's arguments may take.
pub(super) const PARAMETERS_A_LAUNCH: usize = 496;
/// The first parameters are no kernel's: they tell which check has failed, and on what value.
pub(super) const STATUS_SLOTS: usize = 2;
/// The side of a tile of a product, and the most columns that one can have.
const TILE: usize = 64;
const WIDEST: usize = 128;
const ALIGNMENT: usize = 256;

/// Something that a kernel is told at run time.
pub(super) enum Parameter {
    /// Where the first element lies.
    Address(Access),
    /// What the run-time starts of slices add to the positions of an iota.
    Shift(Access),
    Scalar(usize, DType),
    Number(u64),
    /// Where the status lies.
    Status,
}

impl Parameter {
    fn access(&self) -> Option<&Access> {
        if let Self::Address(access) = self { Some(access) } else { None }
    }
}

/// What a kernel can find to be wrong.
pub(super) enum Check {
    Index { size: usize, site: usize, dtype: DType },
    Finite,
}

pub(super) enum Work {
    /// One of `bodies`, whose parameters begin at `first_parameter`.
    Launch {
        body: usize,
        blocks: usize,
        first_parameter: usize,
        cost: Cost,
    },
    /// One of `products`.
    Library {
        product: usize,
        operands: Vec<Access>,
        cost: Cost,
    },
    Host {
        call: Call,
        slot: usize,
    },
}

pub(super) struct Generated {
    pub bodies: Vec<String>,
    pub products: Vec<Box<dyn Prepared>>,
    pub schedule: Schedule,
}

#[derive(Default)]
pub(super) struct Schedule {
    /// For each kernel of the plan.
    pub work: Vec<Vec<Work>>,
    pub parameters: Vec<Parameter>,
    /// A kernel reports the position here, plus 1.
    pub checks: Vec<Check>,
    /// Those of the plan, and then what kernels need for themselves.
    pub buffers: Vec<Buffer>,
    /// With room for the latter.
    pub arena_bytes: usize,
}

impl Schedule {
    /// All that reach memory, apart from the dense result of a host kernel.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        let by_kernels = self.parameters.iter().filter_map(Parameter::access);
        by_kernels.chain(self.work.iter().flatten().flat_map(|work| match work {
            Work::Library { operands, .. } => &operands[..],
            Work::Host { call, .. } => &call.inputs,
            Work::Launch { .. } => &[],
        }))
    }
}

/// Readies a product for one of the vendor's libraries, if any takes it.
pub(super) type Offer<'a> = &'a mut dyn FnMut(&Product) -> Option<Box<dyn Prepared>>;

struct Generator<'a> {
    done: Schedule,
    bodies: Vec<String>,
    products: Vec<Box<dyn Prepared>>,
    offer: Offer<'a>,
    /// How many kernels read each buffer. An output counts as one.
    readers: Vec<usize>,
    known_bodies: FxHashMap<String, usize>,
    /// Where the next buffer of the current kernel's own would lie.
    workspace: usize,
    function: writer::Function,
}

pub(super) fn generate(plan: &Plan, offer: Offer) -> Generated {
    let mut generator = Generator {
        done: Schedule {
            parameters: (0..STATUS_SLOTS).map(|_| Parameter::Number(0)).collect(),
            buffers: plan.buffers.clone(),
            arena_bytes: plan.arena_bytes.next_multiple_of(ALIGNMENT),
            ..Schedule::default()
        },
        bodies: Vec::new(),
        products: Vec::new(),
        offer,
        readers: vec![0; plan.buffers.len()],
        known_bodies: FxHashMap::default(),
        workspace: 0,
        function: writer::Function::default(),
    };
    for read in plan.kernels.iter().flat_map(Kernel::reads).chain(&plan.outputs) {
        generator.readers[read.buffer] += 1;
    }
    for kernel in &plan.kernels {
        generator.workspace = plan.arena_bytes.next_multiple_of(ALIGNMENT);
        generator.done.work.push(Vec::new());
        generator.kernel(kernel);
    }
    Generated { bodies: generator.bodies, products: generator.products, schedule: generator.done }
}

pub(super) fn function_name(body: usize) -> String {
    format!("kernel_{body}")
}

/// A whole module.
pub(super) fn source(bodies: &[String]) -> String {
    let constants = [
        ("THREADS", THREADS),
        ("PARAMETERS_A_LAUNCH", PARAMETERS_A_LAUNCH),
        ("TILE", TILE),
        ("WIDEST", WIDEST),
    ];
    let mut source = constants.map(|(name, value)| format!("#define {name} {value}\n")).concat();
    source += concat!(include_str!("prelude.cuh"), include_str!("tiles.cuh"));
    source.extend(
        bodies.iter().enumerate().map(|(at, body)| format!("\nKERNEL({}) {body}", function_name(at))),
    );
    source
}

impl Generator<'_> {
    fn kernel(&mut self, kernel: &Kernel) {
        let (call, epilogue) = match kernel {
            Kernel::Loops { rows, loops } => return self.loops(*rows, loops.clone()),
            Kernel::Call { call, epilogue } => (call, epilogue.as_ref()),
        };
        match call.routine {
            Routine::Matmul(encoding) => self.matmul(call, encoding, epilogue),
            Routine::Decode(encoding) => self.decode(call, encoding),
            Routine::Convolution(_, ref geometry) => self.convolution(call, geometry, epilogue),
            Routine::Gather { axis, site } => self.gather(call, axis, site),
            Routine::Scatter { axis, reduce, site } => self.scatter(call, axis, reduce, site),
            Routine::Overwrite { axis, start } => self.overwrite(call, axis, start),
            Routine::Recurrence => self.recurrence(call),
            Routine::CumSum { axis } => self.cumsum(call, axis),
            Routine::ArgSort { axis, descending } => self.argsort(call, axis, descending),
            Routine::Host { slot } => self.push(Work::Host { call: call.clone(), slot }),
            Routine::RequireFinite => self.require_finite(call),
            Routine::Attention(kind) => self.attention(call, kind),
            Routine::AttentionGrad(kind) => self.attention_gradients(call, kind),
            Routine::Pool(..)
            | Routine::PoolGrad(..)
            | Routine::Recurrent(_)
            | Routine::RecurrentGrad(_)
            | Routine::GatherRows { .. }
            | Routine::ScatterRows { .. } => {
                unreachable!("a GPU runs the definition of {:?}", call.routine)
            }
        }
    }

    fn push(&mut self, work: Work) {
        self.done.work.last_mut().expect("a kernel has begun").push(work);
    }

    fn dtype(&self, access: &Access) -> DType {
        self.done.buffers[access.buffer].dtype
    }

    /// Those of the elements that `accesses` reach, each counted once.
    fn bytes<'a>(&self, accesses: impl IntoIterator<Item = &'a Access>) -> f64 {
        let mut lens = FxHashMap::<usize, usize>::default();
        for Access { buffer, layout, .. } in accesses {
            let distinct: usize =
                layout.axes().filter(|&(_, stride)| stride != 0).map(|(size, _)| size).product();
            *lens.entry(*buffer).or_default() += distinct;
        }
        let buffers = &self.done.buffers;
        lens.into_iter().map(|(at, len)| (len.min(buffers[at].len) * buffers[at].dtype.size()) as f64).sum()
    }

    /// Memory that lasts until the next kernel of the plan.
    fn reserve(&mut self, bytes: usize) -> Home {
        let home = Home::Arena(self.workspace);
        self.workspace = self.workspace.saturating_add(bytes.next_multiple_of(ALIGNMENT));
        self.done.arena_bytes = self.done.arena_bytes.max(self.workspace);
        home
    }

    fn temporary(&mut self, shape: &[usize], dtype: DType) -> Access {
        let home = self.reserve(count(shape) * dtype.size());
        self.done.buffers.push(Buffer { dtype, len: count(shape), home });
        Access::dense(self.done.buffers.len() - 1, shape)
    }
}

//! Runs a plan on a GPU. The host waits only where it must read a value: for the inputs of a host kernel, and at the end for
//! the outcome of the plan's checks. What lies between is recorded when it comes up again, and replayed as a graph.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::cost::Card;
use super::driver::{Driver, Function, Owned};
use super::fallback::Fallback;
use super::frame::{self, Frame, PARAMETER_BYTES};
use super::generate::{self, Generated, Launch, Options, Schedule, Work};
use super::product::{Prepared, Product};
use super::profiling::{self, Times};
use super::table::Table;
use super::warning::warn_once;
use super::{Address, Context, Gpu, cache, load_kernel, lock, memory};
use crate::backend::device::MatmulPrecision;
use crate::backend::run::{self, Bounds};
use crate::backend::{Array, Bindings, cpu, profile};
use crate::compile::compile_body;
use crate::error::Result;
use crate::ir::plan::{Call, Plan, Routine};
use crate::ir::{vec_bytes, with_element};

/// A loop's results take turns on a few addresses, and each combination needs its own recording.
const MAX_RECORDINGS: usize = 8;

pub(crate) struct Executable {
    pub(super) context: &'static Context,
    plan: Plan,
    options: Options,
    pub(super) schedule: Schedule,
    pub(super) table: Table,
    pub(super) bounds: Bounds,
    /// Those of its `ForLoop`s, by their kernels.
    bodies: FxHashMap<usize, Self>,
    /// Each is a host kernel, a `ForLoop`, or launches that run without the host.
    stages: Vec<Range<usize>>,
    /// Those of its kernels' binaries.
    code_bytes: usize,
    /// Locked only while the driver is entered.
    loaded: Mutex<Option<Loaded>>,
}

/// One pass through the launches: a whole run, or one step of a `ForLoop`.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub is_first: bool,
    /// Otherwise a check that fails leaves its status for a later step to find.
    pub waits_for_checks: bool,
}

struct Loaded {
    /// For each stage: the addresses of its latest runs, newest first, and a recording once they have come up twice.
    recordings: Vec<VecDeque<(Vec<Address>, Option<Owned>)>>,
    can_record: bool,
    products: Vec<Box<dyn Prepared>>,
    /// For each product whose library has failed.
    fallbacks: Vec<Option<Fallback>>,
    /// With their modules.
    functions: Vec<(Function, Owned)>,
}

impl Loaded {
    fn library(&self, launch: &Launch) -> Option<&'static str> {
        match launch.work {
            Work::Library { product, .. } if self.fallbacks[product].is_none() => {
                Some(self.products[product].library())
            }
            _ => None,
        }
    }
}

fn is_queued(launch: &Launch) -> bool {
    !matches!(launch.work, Work::Host { .. } | Work::ForLoop(_))
}

fn stages(launches: &[Launch]) -> Vec<Range<usize>> {
    let mut stages = Vec::new();
    let mut start = 0;
    for stage in launches.chunk_by(|a, b| is_queued(a) && is_queued(b)) {
        let end = start + stage.len();
        stages.push(start..end);
        start = end;
    }
    stages
}

impl Executable {
    pub(in crate::backend) fn new(gpu: Gpu, plan: Plan, precision: MatmulPrecision) -> Result<Self> {
        let mut bodies = FxHashMap::default();
        for (at, kernel) in plan.kernels.iter().enumerate() {
            if let Some(call @ Call { routine: Routine::ForLoop { for_loop, target, .. }, .. }) =
                kernel.call()
            {
                bodies.insert(at, Self::new(gpu, compile_body(for_loop, call, **target)?, precision)?);
            }
        }
        let context = gpu.context();
        let driver = context.enter()?;
        let options = Options {
            abilities: driver.abilities(),
            tf32_products: precision == MatmulPrecision::TF32,
            // In mixed precision the operands are bf16, which TF32 holds exactly.
            tf32_convolutions: precision != MatmulPrecision::F32,
            approximates: precision == MatmulPrecision::Mixed,
        };
        let mut offer = |product: &Product, tf32| {
            memory::with_room(&**driver, context, || driver.prepare(product, tf32)).unwrap_or_else(|error| {
                warn_once(&format!("some {} run more slowly, without their library", product.kind()), error);
                None
            })
        };
        let Generated { sources, products, schedule } = generate::generate(&plan, options, &mut offer);
        // Other threads may use the GPU while this one compiles.
        drop(driver);
        let binaries = cache::all_compiled(&*context.compiler, &sources)?;
        let driver = context.enter()?;
        // SAFETY: each binary is from this GPU's compiler, or from a file that has its identity and is intact.
        let load = |binary: &Vec<u8>| unsafe { load_kernel(&**driver, context, binary) };
        let stages = stages(&schedule.launches);
        let loaded = Loaded {
            recordings: stages.iter().map(|_| VecDeque::new()).collect(),
            can_record: true,
            fallbacks: products.iter().map(|_| None).collect(),
            products,
            functions: binaries.iter().map(load).collect::<Result<_>>()?,
        };
        let bounds = Bounds::new(schedule.accesses(), &schedule.buffers);
        Ok(Self {
            context,
            plan,
            options,
            table: Table::new(&schedule),
            schedule,
            bounds,
            bodies,
            stages,
            code_bytes: binaries.iter().map(Vec::len).sum(),
            loaded: Mutex::new(Some(loaded)),
        })
    }

    pub(in crate::backend) fn gpu(&self) -> Gpu {
        self.context.gpu
    }

    /// Without what the libraries hold for it.
    pub(in crate::backend) fn heap_bytes(&self) -> usize {
        let Schedule { launches, parameters, buffers, .. } = &self.schedule;
        let schedule = vec_bytes(launches) + vec_bytes(parameters) + vec_bytes(buffers);
        let table = vec_bytes(&self.table.places) + vec_bytes(&self.table.entries);
        let bodies: usize = self.bodies.values().map(Self::heap_bytes).sum();
        self.plan.heap_bytes() + self.bounds.heap_bytes() + schedule + table + self.code_bytes + bodies
    }

    /// All inputs lie on this GPU.
    pub(in crate::backend) fn run(&self, bindings: &mut Bindings) -> Result<()> {
        self.bounds.check(&self.schedule.buffers, bindings);
        // All memory is found before the first write, so that running out of it changes nothing.
        run::find_results(&self.plan, bindings, Some(self.gpu()), |bytes| {
            frame::allocate(self.context, bytes)
        })?;
        let arena = frame::arena(self.context, &self.schedule)?;
        let frame = Frame::new(self.context, &self.schedule, &self.table, bindings, arena)?;
        self.run_in(&frame, Part { is_first: true, waits_for_checks: true })?;
        drop(frame);
        run::set_outputs(&self.plan, bindings);
        Ok(())
    }

    pub(super) fn run_in(&self, frame: &Frame, part: Part) -> Result<()> {
        match self.gpu().dry_card().filter(|_| profile::is_recording()) {
            Some(card) => self.estimate(card, frame, part),
            None => self.run_stages(frame, part),
        }
    }

    /// Whether all its launches run without the host.
    pub(super) fn is_queued_whole(&self) -> bool {
        self.schedule.launches.iter().all(is_queued)
    }

    fn body_of(&self, launch: &Launch) -> &Self {
        &self.bodies[&launch.shares[0].0]
    }

    fn with_driver(&self, work: impl FnOnce(&dyn Driver, &mut Loaded) -> Result<()>) -> Result<()> {
        let driver = self.context.enter()?;
        work(&**driver, lock(&self.loaded).as_mut().expect("only `drop` unloads it"))
    }

    fn estimate(&self, card: &Card, frame: &Frame, part: Part) -> Result<()> {
        frame.copies.iter().for_each(|&(_, _, bytes)| profiling::estimate_copy(card, bytes));
        profiling::estimate_parameters(card, self.schedule.parameters.len() * PARAMETER_BYTES, part.is_first);
        self.schedule.launches.iter().try_for_each(|launch| match &launch.work {
            Work::ForLoop(call) => self.body_of(launch).run_as_body(call, frame),
            _ => self.with_driver(|_, loaded| {
                profiling::estimate(card, launch, loaded.library(launch), &self.plan, frame.bindings);
                Ok(())
            }),
        })
    }

    fn run_stages(&self, frame: &Frame, part: Part) -> Result<()> {
        let mut times = profile::is_recording().then(|| Times::new(&self.plan));
        frame.prepare(&**self.context.enter()?, part.is_first)?;
        for (at, stage) in self.stages.iter().enumerate() {
            let launches = &self.schedule.launches[stage.clone()];
            match (&launches[0].work, &mut times) {
                (Work::ForLoop(call), _) => self.body_of(&launches[0]).run_as_body(call, frame)?,
                (Work::Host { call }, times) => {
                    let started = Instant::now();
                    self.call_host(call, frame)?;
                    times.iter_mut().for_each(|times| times.add(&launches[0], None, started.elapsed()));
                }
                (_, Some(times)) => {
                    self.with_driver(|driver, loaded| self.time(launches, times, driver, loaded, frame))?
                }
                (_, None) => {
                    self.with_driver(|driver, loaded| self.queue_or_replay(at, driver, loaded, frame))?
                }
            }
            if part.waits_for_checks && launches.iter().any(|launch| launch.has_checks) {
                frame.read_status()?;
            }
        }
        if let Some(times) = times {
            times.note(&self.plan, frame.bindings);
        }
        Ok(())
    }

    fn time(
        &self,
        launches: &[Launch],
        times: &mut Times,
        driver: &dyn Driver,
        loaded: &mut Loaded,
        frame: &Frame,
    ) -> Result<()> {
        driver.synchronize()?;
        launches.chunks(1).try_for_each(|launch| {
            let started = Instant::now();
            self.queue(launch, driver, loaded, frame)?;
            driver
                .synchronize()
                .map(|()| times.add(&launch[0], loaded.library(&launch[0]), started.elapsed()))
        })
    }

    fn queue_or_replay(
        &self,
        stage: usize,
        driver: &dyn Driver,
        loaded: &mut Loaded,
        frame: &Frame,
    ) -> Result<()> {
        let launches = &self.schedule.launches[self.stages[stage].clone()];
        if !loaded.can_record || launches.len() == 1 {
            return self.queue(launches, driver, loaded, frame);
        }
        // Our kernels read their addresses from the parameters, but a library's are recorded with theirs.
        let operands = launches.iter().flat_map(|launch| {
            if let Work::Library { operands, .. } = &launch.work { &operands[..] } else { &[] }
        });
        let key: Vec<Address> =
            operands.map(|operand| frame.address(operand)).chain([frame.parameters]).collect();
        let latest = &mut loaded.recordings[stage];
        let earlier =
            latest.iter().position(|(known, _)| *known == key).and_then(|position| latest.remove(position));
        let recording = match earlier {
            Some((_, None)) => record(launches, driver, loaded, frame),
            Some((_, recording)) => recording,
            None => None,
        };
        match &recording {
            // SAFETY: it is of these launches, with these addresses.
            Some(recording) => unsafe { driver.replay(recording) }?,
            None => self.queue(launches, driver, loaded, frame)?,
        }
        let latest = &mut loaded.recordings[stage];
        latest.push_front((key, recording));
        if let Some((_, Some(_))) = latest.get(MAX_RECORDINGS) {
            driver.synchronize()?;
        }
        latest.truncate(MAX_RECORDINGS);
        Ok(())
    }

    fn queue(
        &self,
        launches: &[Launch],
        driver: &dyn Driver,
        loaded: &mut Loaded,
        frame: &Frame,
    ) -> Result<()> {
        for launch in launches {
            let queued = memory::with_room(driver, self.context, || queue_one(launch, driver, loaded, frame));
            let Err(error) = queued else { continue };
            let (Work::Library { product, operands, formula }, Some(library)) =
                (&launch.work, loaded.library(launch))
            else {
                return Err(error);
            };
            // A fault of the GPU itself, such as a wrong address, is not the library's.
            driver.synchronize()?;
            warn_once(&format!("some work runs more slowly, without {library}"), error);
            let Generated { sources, schedule, .. } =
                generate::fallback(formula, operands, &self.schedule.buffers, self.options);
            loaded.fallbacks[*product] = Some(Fallback::new(self.context, driver, &sources, schedule)?);
            queue_one(launch, driver, loaded, frame)?;
        }
        Ok(())
    }

    /// The driver is not entered meanwhile, since the kernel may use this GPU itself.
    fn call_host(&self, call: &Call, frame: &Frame) -> Result<()> {
        let dense = |array: Array| with_element!(array.dtype, T => Ok(Array::from_vec(array.clone().on_host()?.to_vec::<T>()?, &array.layout.shape)));
        let inputs = || call.inputs.iter().map(|input| dense(frame.array(input))).collect::<Result<Vec<_>>>();
        let to = &call.outputs[0];
        let result = match call.routine {
            // A dry run has no values, and a factorization would refuse its zeros.
            Routine::Numerical(_) if self.gpu().dry_card().is_some() => return Ok(()),
            Routine::Numerical(op) => cpu::numerical::on_arrays(op, &inputs()?, &to.layout.shape)?,
            Routine::Host { slot } => {
                frame.bindings.kernels[frame.bindings.args[slot].bits() as usize](inputs()?)?
            }
            _ => unreachable!("{:?} runs on the GPU", call.routine),
        };
        assert_eq!((result.layout(), result.dtype), (&to.layout, self.schedule.buffers[to.buffer].dtype));
        let bytes = &result.storage.as_slice()[..to.layout.len() * result.dtype.size()];
        // SAFETY: the output is dense, and has as many elements of the same type.
        unsafe { self.context.enter()?.upload(bytes, frame.address(to)) }
    }
}

/// If a library cannot be recorded, the plan goes without graphs.
fn record(launches: &[Launch], driver: &dyn Driver, loaded: &mut Loaded, frame: &Frame) -> Option<Owned> {
    let recording = driver.begin_recording().and_then(|()| {
        let queued = launches.iter().try_for_each(|launch| queue_one(launch, driver, loaded, frame));
        queued.and(driver.end_recording())
    });
    loaded.can_record = recording.is_ok();
    recording.inspect_err(|error| warn_once("a plan runs more slowly, without a graph", error)).ok()
}

fn queue_one(launch: &Launch, driver: &dyn Driver, loaded: &mut Loaded, frame: &Frame) -> Result<()> {
    // SAFETY: see `Frame::new`. The parameters are set, and a launch writes nothing before those ahead of it have ended.
    unsafe {
        match launch.work {
            Work::Kernel { source, grid, first_parameter } => {
                let mut parameters = frame.parameters + (first_parameter * PARAMETER_BYTES) as u64;
                driver.launch(loaded.functions[source].0, grid, (&raw mut parameters).cast())
            }
            Work::Library { product, ref operands, .. } => {
                let addresses = Vec::from_iter(operands.iter().map(|operand| frame.address(operand)));
                match &loaded.fallbacks[product] {
                    Some(fallback) => fallback.run(driver, &addresses),
                    None => loaded.products[product].run(&addresses),
                }
            }
            Work::Host { .. } | Work::ForLoop(_) => unreachable!("it is a stage of its own"),
        }
    }
}

impl Drop for Executable {
    /// Its kernels may still be queued.
    fn drop(&mut self) {
        let driver = self.context.enter();
        let _ = driver.as_ref().map(|driver| driver.synchronize());
        lock(&self.loaded).take();
    }
}

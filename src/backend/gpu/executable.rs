//! Runs a plan on a GPU. The host waits only where it must read a value: once for the outcome of the plan's checks,
//! and for the inputs of a host kernel. What lies between is recorded when it comes up again, and replayed as a graph.

use std::collections::VecDeque;
use std::ffi::CString;
use std::ops::Range;
use std::sync::{Arc, Mutex, Once};
use std::time::Instant;

use super::cost::LAUNCH;
use super::driver::{Driver, Function, Owned};
use super::generate::{self, Check, Generated, PARAMETERS_A_LAUNCH, Parameter, STATUS_SLOTS, Schedule, Work};
use super::product::Prepared;
use super::{Address, Context, Gpu, Memory, cache, lock, memory};
use crate::backend::profile::KernelProfile;
use crate::backend::run::{self, Bounds};
use crate::backend::{Array, Bindings, Storage, describe, profile};
use crate::error::{Error, Result};
use crate::ir::plan::{Access, Buffer, Call, Home, Kernel, Plan, Routine};
use crate::ir::{Scalar, with_element};

/// A loop's results take turns on a few addresses, and each combination needs its own recording.
const MAX_RECORDINGS: usize = 8;
const PARAMETER_BYTES: usize = size_of::<u64>();

pub(crate) struct Executable {
    context: &'static Context,
    plan: Plan,
    schedule: Schedule,
    bounds: Bounds,
    stages: Vec<Stage>,
    /// Locked only while the driver is entered.
    loaded: Mutex<Option<Loaded>>,
}

/// Kernels that run without the host.
struct Stage {
    kernels: Range<usize>,
    /// Whether the host must learn the outcome of the checks before it goes on.
    is_checked: bool,
}

struct Loaded {
    /// For each stage: the addresses of its latest runs, newest first, and a recording once they have come up twice.
    recordings: Vec<VecDeque<(Vec<Address>, Option<Owned>)>>,
    can_record: bool,
    products: Vec<Box<dyn Prepared>>,
    functions: Vec<Function>,
    set_parameters: Function,
    _module: Owned,
}

/// The argument of the kernel `set_parameters`.
#[repr(C)]
struct Parameters {
    to: Address,
    count: u64,
    values: [u64; PARAMETERS_A_LAUNCH],
}

/// The memory of one run. It was made by `Executable::run`, which has checked the bounds of every access.
struct Frame<'a> {
    starts: Vec<Address>,
    buffers: &'a [Buffer],
    bindings: &'a Bindings,
    parameters: Address,
}

impl Frame<'_> {
    fn address(&self, access: &Access) -> Address {
        let first = access.layout.offset + access.shift(&self.bindings.args);
        self.starts[access.buffer]
            .wrapping_add_signed(first as i64 * self.buffers[access.buffer].dtype.size() as i64)
    }

    fn parameter(&self, parameter: &Parameter) -> u64 {
        match *parameter {
            Parameter::Address(ref access) => self.address(access),
            Parameter::Shift(ref access) => access.shift(&self.bindings.args) as u64,
            Parameter::Scalar(slot, dtype) => {
                generate::bits(Scalar::decode(self.bindings.args[slot].bits(), dtype), dtype)
            }
            Parameter::Number(number) => number,
            Parameter::Status => self.parameters,
        }
    }
}

/// A failed check must stop the run before a donated input is overwritten or a user's kernel sees a wrong value.
fn stages(kernels: &[Kernel]) -> Vec<Stage> {
    let routine = |at: usize| kernels[at].call().map(|call| &call.routine);
    let is_host = |at: usize| matches!(routine(at), Some(Routine::Host { .. }));
    let is_check = |at: usize| routine(at).is_some_and(Routine::can_fail) && !is_host(at);
    let last_check = (0..kernels.len()).rfind(|&at| is_check(at));
    let mut stages = Vec::new();
    let mut start = 0;
    for end in 1..=kernels.len() {
        if end == kernels.len() || is_host(end) || is_host(end - 1) || last_check == Some(end - 1) {
            stages.push(Stage { kernels: start..end, is_checked: (start..end).any(is_check) });
            start = end;
        }
    }
    stages
}

impl Executable {
    pub(in crate::backend) fn new(gpu: Gpu, plan: Plan, tf32: bool) -> Result<Self> {
        let context = gpu.context();
        let Generated { bodies, products, schedule } = {
            let driver = context.enter()?;
            generate::generate(&plan, &mut |product| driver.prepare(product, tf32))
        };
        let binary = cache::compiled(&*context.compiler, &generate::source(&bodies))?;
        // SAFETY: the binary is from this GPU's compiler, or from a file that has its identity and is intact.
        let load = || unsafe { context.enter()?.load(&binary) };
        // Spare blocks may have taken the memory that a module needs.
        let module = load().or_else(|_| memory::release_spare(context).and_then(|()| load()))?;
        let driver = context.enter()?;
        let stages = stages(&plan.kernels);
        // SAFETY: the module has just been loaded.
        let loaded = unsafe {
            let function =
                |name: String| driver.function(&module, &CString::new(name).expect("a name is text"));
            Loaded {
                recordings: stages.iter().map(|_| VecDeque::new()).collect(),
                can_record: true,
                products,
                functions: (0..bodies.len())
                    .map(generate::function_name)
                    .map(function)
                    .collect::<Result<_>>()?,
                set_parameters: function("set_parameters".to_owned())?,
                _module: module,
            }
        };
        let bounds = Bounds::new(schedule.accesses(), &schedule.buffers);
        Ok(Self { context, plan, schedule, bounds, stages, loaded: Mutex::new(Some(loaded)) })
    }

    pub(in crate::backend) fn gpu(&self) -> Gpu {
        self.context.gpu
    }

    /// All inputs lie on this GPU.
    pub(in crate::backend) fn run(&self, bindings: &mut Bindings) -> Result<()> {
        let Schedule { parameters, buffers, arena_bytes, .. } = &self.schedule;
        self.bounds.check(buffers, bindings);
        // All memory is found before the first write, so that running out of it changes nothing.
        let allocate = |bytes| Memory::new(self.context, bytes).map(|memory| Storage::on_gpu(memory, bytes));
        run::find_results(&self.plan, bindings, Some(self.gpu()), allocate)?;
        let arena = Arc::new(allocate(arena_bytes.saturating_add(parameters.len() * PARAMETER_BYTES))?);
        let holder = |buffer: &Buffer| match buffer.home {
            Home::Input(slot) => {
                Some((bindings.input(slot).0, bindings.input(slot).1 * buffer.dtype.size() as isize))
            }
            Home::Result(result) => Some((&bindings.results[result], 0)),
            Home::Arena(offset) => Some((&arena, offset as isize)),
            Home::Nowhere | Home::Iota | Home::Tile => None,
        };
        let start = |storage: &Storage| {
            storage.memory().filter(|memory| memory.gpu() == self.gpu()).expect("it lies on this GPU").address
        };
        let address = |buffer| {
            holder(buffer).map_or(0, |(storage, offset)| start(storage).wrapping_add_signed(offset as i64))
        };
        let frame = Frame {
            starts: buffers.iter().map(address).collect(),
            buffers,
            bindings,
            parameters: start(&arena) + *arena_bytes as u64,
        };
        self.set_parameters(&frame)?;
        for (at, stage) in self.stages.iter().enumerate() {
            let started = Instant::now();
            if let [Work::Host { call, slot }] = &self.schedule.work[stage.kernels.start][..] {
                let array = |access: &Access| {
                    let buffer = &buffers[access.buffer];
                    let mut layout = access.layout.clone();
                    let (storage, offset) = holder(buffer).expect("a call's operands are in memory");
                    layout.offset += offset / buffer.dtype.size() as isize + access.shift(&bindings.args);
                    Array { storage: storage.clone(), layout, dtype: buffer.dtype }
                };
                self.call_host(call, *slot, call.inputs.iter().map(array), &frame)?;
                self.note(stage.kernels.start, None, started, bindings);
            } else {
                self.run_stage(at, &frame)?;
            }
            if stage.is_checked {
                self.read_status(&frame)?;
            }
        }
        run::set_outputs(&self.plan, bindings);
        Ok(())
    }

    fn with_driver(&self, work: impl FnOnce(&dyn Driver, &mut Loaded) -> Result<()>) -> Result<()> {
        let driver = self.context.enter()?;
        work(&**driver, lock(&self.loaded).as_mut().expect("only `drop` unloads it"))
    }

    fn set_parameters(&self, frame: &Frame) -> Result<()> {
        self.with_driver(|driver, loaded| {
            for (at, some) in self.schedule.parameters.chunks(PARAMETERS_A_LAUNCH).enumerate() {
                let to = frame.parameters + (at * PARAMETERS_A_LAUNCH * PARAMETER_BYTES) as u64;
                let mut parameters =
                    Parameters { to, count: some.len() as u64, values: [0; PARAMETERS_A_LAUNCH] };
                parameters
                    .values
                    .iter_mut()
                    .zip(some)
                    .for_each(|(value, parameter)| *value = frame.parameter(parameter));
                if self.gpu().dry_card().is_some() && profile::is_recording() {
                    let name = "parameters".to_owned();
                    profile::note_launch(&KernelProfile {
                        name,
                        calls: 1,
                        time: LAUNCH,
                        ..KernelProfile::default()
                    });
                }
                // SAFETY: the arena ends in room for all parameters.
                unsafe { driver.launch(loaded.set_parameters, 1, (&raw mut parameters).cast()) }?;
            }
            Ok(())
        })
    }

    fn run_stage(&self, at: usize, frame: &Frame) -> Result<()> {
        let kernels = self.stages[at].kernels.clone();
        self.with_driver(|driver, loaded| {
            if let Some(card) = self.gpu().dry_card().filter(|_| profile::is_recording()) {
                for kernel in kernels {
                    let all = describe::call_of(
                        &self.plan.kernels[kernel],
                        &self.plan.buffers,
                        frame.bindings,
                        LAUNCH,
                    );
                    for work in &self.schedule.work[kernel] {
                        let (cost, library) = match *work {
                            Work::Launch { cost, .. } => (cost, None),
                            Work::Library { cost, product, .. } => {
                                (cost, Some(loaded.products[product].library()))
                            }
                            Work::Host { .. } => continue,
                        };
                        let time = LAUNCH + card.time(cost);
                        profile::note_launch(&KernelProfile {
                            library,
                            time,
                            flops: cost.operations,
                            bytes: cost.bytes,
                            ..all.clone()
                        });
                    }
                }
                return Ok(());
            }
            if profile::is_recording() {
                return kernels.into_iter().try_for_each(|kernel| {
                    driver.synchronize()?;
                    let started = Instant::now();
                    self.queue(kernel..kernel + 1, driver, loaded, frame)?;
                    let library = self.schedule.work[kernel].iter().find_map(|work| match *work {
                        Work::Library { product, .. } => Some(loaded.products[product].library()),
                        _ => None,
                    });
                    driver.synchronize().map(|()| self.note(kernel, library, started, frame.bindings))
                });
            }
            let all = self.schedule.work[kernels.clone()].iter().flatten();
            if !loaded.can_record || all.clone().nth(1).is_none() {
                return self.queue(kernels, driver, loaded, frame);
            }
            // Our kernels read their addresses from the parameters, but a library's are recorded with theirs.
            let operands = all
                .flat_map(|work| if let Work::Library { operands, .. } = work { &operands[..] } else { &[] });
            let key: Vec<Address> =
                operands.map(|operand| frame.address(operand)).chain([frame.parameters]).collect();
            let latest = &mut loaded.recordings[at];
            let earlier = latest
                .iter()
                .position(|(known, _)| *known == key)
                .and_then(|position| latest.remove(position));
            let recording = match earlier {
                Some((_, None)) => self.record(kernels.clone(), driver, loaded, frame),
                Some((_, recording)) => recording,
                None => None,
            };
            match &recording {
                // SAFETY: it is of these kernels, with these addresses.
                Some(recording) => unsafe { driver.replay(recording) }?,
                None => self.queue(kernels, driver, loaded, frame)?,
            }
            let latest = &mut loaded.recordings[at];
            latest.push_front((key, recording));
            if let Some((_, Some(_))) = latest.get(MAX_RECORDINGS) {
                driver.synchronize()?;
            }
            latest.truncate(MAX_RECORDINGS);
            Ok(())
        })
    }

    /// If a library cannot be recorded, the plan goes without graphs.
    fn record(
        &self,
        kernels: Range<usize>,
        driver: &dyn Driver,
        loaded: &mut Loaded,
        frame: &Frame,
    ) -> Option<Owned> {
        let recording = driver.begin_recording().and_then(|()| {
            let queued = self.queue(kernels, driver, loaded, frame);
            queued.and(driver.end_recording())
        });
        loaded.can_record = recording.is_ok();
        static WARNING: Once = Once::new();
        let warn = |error: &Error| eprintln!("warning: a plan runs more slowly, without a graph: {error}");
        recording.inspect_err(|error| WARNING.call_once(|| warn(error))).ok()
    }

    fn queue(
        &self,
        kernels: Range<usize>,
        driver: &dyn Driver,
        loaded: &mut Loaded,
        frame: &Frame,
    ) -> Result<()> {
        // SAFETY: see `Frame`. The parameters are set, and the stream runs kernels one after another.
        self.schedule.work[kernels].iter().flatten().try_for_each(|work| unsafe {
            match *work {
                Work::Launch { body, blocks, first_parameter, .. } => {
                    let mut parameters = frame.parameters + (first_parameter * PARAMETER_BYTES) as u64;
                    driver.launch(loaded.functions[body], blocks as u32, (&raw mut parameters).cast())
                }
                Work::Library { product, ref operands, .. } => {
                    let operands: Vec<Address> =
                        operands.iter().map(|operand| frame.address(operand)).collect();
                    loaded.products[product].run(&operands)
                }
                Work::Host { .. } => unreachable!("a host kernel is a stage of its own"),
            }
        })
    }

    fn note(&self, kernel: usize, library: Option<&'static str>, started: Instant, bindings: &Bindings) {
        if profile::is_recording() {
            let call = describe::call_of(
                &self.plan.kernels[kernel],
                &self.plan.buffers,
                bindings,
                started.elapsed(),
            );
            profile::note_kernel(&KernelProfile { library, ..call });
        }
    }

    fn read_status(&self, frame: &Frame) -> Result<()> {
        let mut status = [0u64; STATUS_SLOTS];
        // SAFETY: the parameters begin with the status.
        unsafe {
            self.context.enter()?.download(frame.parameters, status.as_mut_ptr().cast(), size_of_val(&status))
        }?;
        let [check, value] = status;
        match check.checked_sub(1).map(|check| &self.schedule.checks[check as usize]) {
            None => Ok(()),
            Some(Check::Finite) => Err(Error::NonFiniteGradients),
            Some(&Check::Index { size, site, dtype }) => Err(Error::Index {
                index: Scalar::decode(value, dtype).to_int(),
                size,
                site: frame.bindings.args[site].site(),
            }),
        }
    }

    /// The driver is not entered meanwhile, since the kernel may use this GPU itself.
    fn call_host(
        &self,
        call: &Call,
        slot: usize,
        inputs: impl Iterator<Item = Array>,
        frame: &Frame,
    ) -> Result<()> {
        let dense = |array: Array| with_element!(array.dtype, T => Ok(Array::from_vec(array.clone().on_host()?.to_vec::<T>()?, &array.layout.shape)));
        let kernel = &frame.bindings.kernels[frame.bindings.args[slot].bits() as usize];
        let result = kernel(inputs.map(dense).collect::<Result<_>>()?)?;
        let to = &call.outputs[0];
        assert_eq!((result.layout(), result.dtype), (&to.layout, frame.buffers[to.buffer].dtype));
        // SAFETY: the output is dense, and has as many elements of the same type.
        unsafe {
            self.context.enter()?.upload(
                &result.storage.as_slice()[..to.layout.len() * result.dtype.size()],
                frame.address(to),
            )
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

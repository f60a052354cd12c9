//! The memory of one run of a plan, and the parameters that tell its kernels where that lies.

use std::sync::Arc;

use super::driver::{Driver, Grid};
use super::generate::{
    self, Check, PARAMETERS_A_LAUNCH, Parameter, STATUS_SLOTS, Schedule, THREADS, VECTOR_BYTES,
};
use super::table::{BufferAddress, Entry, Table};
use super::{Address, Context, Memory, lock};
use crate::backend::{Array, Bindings, Storage};
use crate::error::{Error, Result};
use crate::ir::Scalar;
use crate::ir::plan::{Access, Buffer, Home};

pub(super) const PARAMETER_BYTES: usize = size_of::<u64>();

/// The argument of the kernel `set_parameters`.
#[repr(C)]
struct Parameters {
    to: Address,
    count: u64,
    values: [u64; PARAMETERS_A_LAUNCH],
}

pub(super) fn allocate(context: &'static Context, bytes: usize) -> Result<Storage> {
    Memory::new(context, bytes).map(|memory| Storage::on_gpu(memory, bytes))
}

/// The memory of a schedule's buffers, which its parameters follow.
pub(super) fn arena(context: &'static Context, schedule: &Schedule) -> Result<Arc<Storage>> {
    let bytes = schedule.arena_bytes.saturating_add(schedule.parameters.len() * PARAMETER_BYTES);
    allocate(context, bytes).map(Arc::new)
}

/// Queues the writing of `values`.
///
/// # Safety
/// There is room for them at `to`.
pub(super) unsafe fn set_parameters(
    context: &Context,
    driver: &dyn Driver,
    values: impl ExactSizeIterator<Item = u64>,
    to: Address,
) -> Result<()> {
    if values.len() > PARAMETERS_A_LAUNCH {
        let bytes: Vec<[u8; PARAMETER_BYTES]> = values.map(u64::to_le_bytes).collect();
        // SAFETY: the caller's.
        return unsafe { driver.upload(bytes.as_flattened(), to) };
    }
    let mut parameters = Parameters { to, count: values.len() as u64, values: [0; PARAMETERS_A_LAUNCH] };
    parameters.values.iter_mut().zip(values).for_each(|(place, value)| *place = value);
    let grid = Grid { blocks: 1, threads: THREADS as u32, shared_bytes: 0, begins_early: false };
    // SAFETY: the caller's.
    unsafe { driver.launch(lock(&context.setter).0, grid, (&raw mut parameters).cast()) }
}

pub(super) struct Frame<'a> {
    context: &'static Context,
    schedule: &'a Schedule,
    table: &'a Table,
    pub bindings: &'a Bindings,
    /// The parameters follow its buffers.
    arena: Arc<Storage>,
    bases: Vec<Address>,
    pub parameters: Address,
    /// `(from, to, bytes)`: what must be copied before any kernel runs.
    pub copies: Vec<(Address, Address, usize)>,
    /// The copies of inputs that are not aligned.
    _aligned: Vec<Memory>,
}

impl<'a> Frame<'a> {
    /// The bindings have their results, and all lie on this GPU. The bounds of every access have been checked.
    pub fn new(
        context: &'static Context,
        schedule: &'a Schedule,
        table: &'a Table,
        bindings: &'a Bindings,
        arena: Arc<Storage>,
    ) -> Result<Self> {
        let Schedule { buffers, arena_bytes, .. } = schedule;
        let start = |storage: &Storage| {
            storage
                .memory()
                .filter(|memory| memory.gpu() == context.gpu)
                .expect("it lies on this GPU")
                .address
        };
        let address = |&buffer: &usize| {
            let (storage, offset) = holder(&buffers[buffer], bindings, &arena);
            start(storage).wrapping_add_signed(offset as i64)
        };
        let mut bases: Vec<Address> =
            [start(&arena)].into_iter().chain(table.outside.iter().map(address)).collect();
        let base = |buffer: usize| table.places[buffer].base as usize;
        let whole = |&[input, result]: &[usize; 2]| {
            (bases[base(input)], bases[base(result)], buffers[result].bytes())
        };
        let mut copies: Vec<_> =
            schedule.copies.iter().map(whole).filter(|(from, to, _)| from != to).collect();
        let mut aligned = Vec::new();
        for &input in &schedule.aligned_inputs {
            if !bases[base(input)].is_multiple_of(VECTOR_BYTES as u64) {
                let (low, bytes) = span(schedule, input, bindings);
                let gap = low.rem_euclid(VECTOR_BYTES as i64) as usize;
                let copy = Memory::new(context, gap + bytes)?;
                let to = copy.address + gap as u64;
                copies.push((bases[base(input)].wrapping_add_signed(low), to, bytes));
                bases[base(input)] = to.wrapping_add_signed(-low);
                aligned.push(copy);
            }
        }
        let parameters = start(&arena) + *arena_bytes as u64;
        Ok(Self { context, schedule, table, bindings, arena, bases, parameters, copies, _aligned: aligned })
    }

    fn at(&self, BufferAddress { base, offset }: BufferAddress) -> Address {
        self.bases[base as usize].wrapping_add_signed(offset)
    }

    pub fn address(&self, access: &Access) -> Address {
        let first = access.layout.offset + access.shift(&self.bindings.args);
        self.at(self.table.places[access.buffer])
            .wrapping_add_signed(first as i64 * self.schedule.buffers[access.buffer].dtype.size() as i64)
    }

    pub fn array(&self, access: &Access) -> Array {
        let buffer = &self.schedule.buffers[access.buffer];
        let (storage, offset) = holder(buffer, self.bindings, &self.arena);
        let mut layout = access.layout.clone();
        layout.offset += offset / buffer.dtype.size() as isize + access.shift(&self.bindings.args);
        Array { storage: storage.clone(), layout, dtype: buffer.dtype }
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
            Parameter::Counters => {
                self.parameters
                    + ((self.schedule.parameters.len() - self.schedule.counters) * PARAMETER_BYTES) as u64
            }
        }
    }

    /// Queues the copies, and the parameters. Without `clears_status`, that stays as an earlier frame has left it in this arena.
    pub fn prepare(&self, driver: &dyn Driver, clears_status: bool) -> Result<()> {
        // SAFETY: each is of what the plan reads of an input, to memory of this run that has room for it.
        self.copies.iter().try_for_each(|&(from, to, bytes)| unsafe { driver.copy(from, to, bytes) })?;
        let value = |(entry, parameter): (&Entry, &Parameter)| match *entry {
            Entry::Address(place) => self.at(place),
            Entry::Single(slot) => {
                (f64::from_bits(self.bindings.args[slot as usize].bits()) as f32).to_bits().into()
            }
            Entry::Other => self.parameter(parameter),
        };
        let first = if clears_status { 0 } else { STATUS_SLOTS };
        let all = self.table.entries.iter().zip(&self.schedule.parameters).skip(first).map(value);
        // SAFETY: the arena ends in room for all parameters.
        unsafe {
            set_parameters(self.context, driver, all, self.parameters + (first * PARAMETER_BYTES) as u64)
        }
    }

    /// Waits for all that is queued, and fails if a check has.
    pub fn read_status(&self) -> Result<()> {
        let mut status = [0u64; STATUS_SLOTS];
        // SAFETY: the parameters begin with the status.
        unsafe {
            self.context.enter()?.download(self.parameters, status.as_mut_ptr().cast(), size_of_val(&status))
        }?;
        let [check, value] = status;
        match check.checked_sub(1).map(|check| &self.schedule.checks[check as usize]) {
            None => Ok(()),
            Some(Check::Finite) => Err(Error::non_finite_gradients(None, None)),
            Some(&Check::Requirement { requirement, site }) => {
                Err(requirement.error(self.bindings.args[site].site()))
            }
            Some(&Check::Index { size, site, dtype }) => Err(Error::Index {
                index: Scalar::decode(value, dtype).to_int(),
                size,
                site: self.bindings.args[site].site(),
            }),
        }
    }
}

/// The memory that has `buffer`, and at which byte.
fn holder<'a>(buffer: &Buffer, bindings: &'a Bindings, arena: &'a Arc<Storage>) -> (&'a Arc<Storage>, isize) {
    match buffer.home {
        Home::Input(slot) => (bindings.input(slot).0, bindings.input(slot).1 * buffer.dtype.size() as isize),
        Home::Result(result) => {
            (&bindings.results[result], bindings.result_offsets.get(result).copied().unwrap_or(0))
        }
        Home::Arena(offset) => (arena, offset as isize),
        home => unreachable!("a buffer in {home:?} has no memory"),
    }
}

/// The first byte that this run reads of an input, counted from its start, and how many follow.
fn span(schedule: &Schedule, input: usize, bindings: &Bindings) -> (i64, usize) {
    let buffer = &schedule.buffers[input];
    let own = schedule.accesses().filter(|access| access.buffer == input && access.layout.len() > 0);
    let (low, high) = own.fold((0, buffer.len as isize - 1), |(low, high), access| {
        let (shift, extent) = (access.shift(&bindings.args), access.layout.extent());
        (low.min(extent.0 + shift), high.max(extent.1 + shift))
    });
    let size = buffer.dtype.size();
    (low as i64 * size as i64, (high.abs_diff(low) + 1) * size)
}

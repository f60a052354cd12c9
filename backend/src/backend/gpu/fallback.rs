//! Our own kernels for a product that a library accepted and then failed to run.
//!
//! Earlier kernels may have overwritten their inputs by then, so the plan cannot start again. Only the one call is replaced.

use super::driver::{Driver, Function, Owned};
use super::frame::{PARAMETER_BYTES, set_parameters};
use super::generate::{Parameter, Schedule, Work};
use super::{Address, Context, Memory, cache, load_kernel};
use crate::error::Result;
use crate::ir::plan::Home;

pub(super) struct Fallback {
    context: &'static Context,
    /// Its inputs are the operands of the library's call.
    schedule: Schedule,
    /// With their modules.
    functions: Vec<(Function, Owned)>,
    /// The parameters follow its buffers. It is kept, since recorded graphs hold its address.
    arena: Memory,
}

impl Fallback {
    /// Takes what `generate::fallback` gives.
    pub fn new(
        context: &'static Context,
        driver: &dyn Driver,
        sources: &[String],
        schedule: Schedule,
    ) -> Result<Self> {
        let binaries = cache::all_compiled(&*context.compiler, sources)?;
        // SAFETY: each binary is from this GPU's compiler, or from a file that has its identity and is intact.
        let functions = binaries.iter().map(|binary| unsafe { load_kernel(driver, context, binary) });
        let functions = functions.collect::<Result<_>>()?;
        let bytes = schedule.arena_bytes + schedule.parameters.len() * PARAMETER_BYTES;
        let arena = Memory::with_driver(driver, context, bytes)?;
        Ok(Self { context, schedule, functions, arena })
    }

    fn parameter(&self, parameter: &Parameter, operands: &[Address]) -> u64 {
        match parameter {
            Parameter::Address(access) => {
                let buffer = &self.schedule.buffers[access.buffer];
                let start = match buffer.home {
                    Home::Input(operand) => operands[operand],
                    Home::Arena(offset) => self.arena.address + offset as u64,
                    home => unreachable!("a fallback has no buffer in {home:?}"),
                };
                start.wrapping_add_signed(access.layout.offset as i64 * buffer.dtype.size() as i64)
            }
            &Parameter::Number(number) => number,
            Parameter::Shift(_) | Parameter::Scalar(..) | Parameter::Status | Parameter::Counters => {
                unreachable!("a product has no run-time arguments and no checks")
            }
        }
    }

    /// Queues it.
    ///
    /// # Safety
    /// As for `Prepared::run`.
    pub unsafe fn run(&self, driver: &dyn Driver, operands: &[Address]) -> Result<()> {
        let parameters = self.arena.address + self.schedule.arena_bytes as u64;
        let values = self.schedule.parameters.iter().map(|parameter| self.parameter(parameter, operands));
        // SAFETY: the arena ends in room for all parameters.
        unsafe { set_parameters(self.context, driver, values, parameters) }?;
        for launch in &self.schedule.launches {
            let Work::Kernel { source, grid, first_parameter } = launch.work else {
                unreachable!("a fallback has only kernels of our own")
            };
            let mut own = parameters + (first_parameter * PARAMETER_BYTES) as u64;
            // SAFETY: the caller's, and the parameters are set.
            unsafe { driver.launch(self.functions[source].0, grid, (&raw mut own).cast()) }?;
        }
        Ok(())
    }
}

//! Queues the plan of a `ForLoop`'s body once for each step, with parameters that point at that step's slices and results.
//!
//! All steps share one arena, and so one status, for which the host waits only after the last.

use std::sync::Arc;

use super::executable::{Executable, Part};
use super::frame::{self, Frame};
use crate::backend::Bindings;
use crate::error::Result;
use crate::ir::plan::{Call, Routine};
use crate::ir::{Arg, ForLoop};

impl Executable {
    /// This is the plan of the body of `call`, which is a kernel of the run that `outer` is for.
    pub(super) fn run_as_body(&self, call: &Call, outer: &Frame) -> Result<()> {
        let Routine::ForLoop { ref for_loop, slot, .. } = call.routine else {
            unreachable!("only a for loop has a body")
        };
        let mut bindings = outer.bindings.of_body(for_loop, call.inputs.len(), slot, call.origin);
        let arena = frame::arena(self.context, &self.schedule)?;
        // A host kernel in a later step must see no wrong value, so a body with several stages waits for each check.
        let is_queued_whole = self.is_queued_whole();
        for turn in 0..for_loop.steps {
            bind(for_loop, call, turn, outer, &mut bindings);
            self.bounds.check(&self.schedule.buffers, &bindings);
            let step = Frame::new(self.context, &self.schedule, &self.table, &bindings, Arc::clone(&arena))?;
            let waits = !is_queued_whole || turn + 1 == for_loop.steps;
            self.run_in(&step, Part { is_first: turn == 0, waits_for_checks: waits })?;
        }
        Ok(())
    }
}

fn bind(for_loop: &ForLoop, call: &Call, turn: usize, outer: &Frame, bindings: &mut Bindings) {
    for input in 0..call.inputs.len() {
        let (operand, offset) = for_loop.input_at(call, input, turn);
        let array = outer.array(operand);
        bindings.args[for_loop.arguments + input] = Arg::Bits((array.layout.offset + offset) as u64);
        bindings.inputs[for_loop.arguments + input] = Some(array.storage);
    }
    bindings.results.clear();
    bindings.result_offsets.clear();
    for output in 0..for_loop.body.outputs.len() {
        let (operand, offset) = for_loop.output_at(call, output, turn);
        let array = outer.array(operand);
        bindings.result_offsets.push((array.layout.offset + offset) * array.dtype.size() as isize);
        bindings.results.push(array.storage);
    }
}

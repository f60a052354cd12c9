//! Evaluation: runs the plan of a graph, and hands the values to the nodes.

use super::capture::Capture;
use super::donate::{Loan, wait_for_lenders};
use super::node::{Node, Ready, Value};
use super::{cache, for_loop, sites};
use crate::backend::{Array, Device, profile};
use crate::error::Result;

impl Node {
    /// Its value in the host's memory, evaluated if need be.
    pub fn array(&self) -> Result<Array> {
        self.resident()?.on_host()
    }

    /// Its value wherever that lies, evaluated if need be.
    pub fn resident(&self) -> Result<Array> {
        loop {
            if let Value::Ready(ready) = &self.state().value {
                return Ok(ready.array.clone());
            }
            evaluate(&[self])?;
        }
    }
}

/// Evaluates the nodes of each device in one plan.
pub(crate) fn evaluate(outputs: &[&Node]) -> Result<()> {
    evaluate_donating(outputs, &[])
}

/// Each `(output, donor)` lets that output overwrite the donor, if the caller's is the only handle that could
/// still reach it. The caller must drop the donors on success. On failure they are as they were.
pub(crate) fn evaluate_donating(outputs: &[&Node], donations: &[(usize, &Node)]) -> Result<()> {
    outputs.iter().for_each(|output| output.scopes().note_evaluation());
    let device = outputs.iter().find_map(|output| output.device()).unwrap_or_default();
    let is_here = |output: &&Node| output.device().is_none_or(|own| own == device);
    if !outputs.iter().all(is_here) {
        let (here, elsewhere): (Vec<&Node>, Vec<&Node>) = outputs.iter().partition(|output| is_here(output));
        return evaluate(&here).and_then(|()| evaluate(&elsewhere));
    }
    if outputs.iter().all(|output| output.is_evaluated()) {
        return Ok(());
    }
    for_loop::require_no_noise_of_a_step(outputs)?;
    let mut capture = Capture::new(outputs, |_| false);
    if capture.is_missing_a_value {
        drop(capture);
        wait_for_lenders();
        capture = Capture::new(outputs, |_| false);
    }
    capture.require_values()?;
    run(capture, device, donations)
}

fn run(mut capture: Capture, device: Device, donations: &[(usize, &Node)]) -> Result<()> {
    capture.keep_held_nodes();
    let donors = capture.donate(donations);
    let sources = capture.sources();
    let Capture { visits, program, mut bindings, .. } = capture;
    if profile::is_recording() {
        bindings.sites = sites(&visits);
    }
    let outputs = program.outputs.clone();
    let executable = cache::executable(device, program)?;

    let loan = Loan::new(&visits, &donors);
    if let Err(error) = executable.run(&mut bindings) {
        loan.give_back(&bindings);
        return Err(error);
    }
    for (output, array) in outputs.into_iter().zip(bindings.outputs.drain(..)) {
        let node = &visits[output].node;
        let mut state = node.state();
        if matches!(state.value, Value::Pending) {
            state.value = Value::Ready(Box::new(Ready { array, sources: sources[output] }));
            if !node.scopes().keep_history_of(node) {
                state.inputs.clear();
            }
        }
    }
    loan.settle();
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Arc;

    use super::*;
    use crate::ir::DType;

    #[test]
    fn weights_that_were_donated_to_a_run_that_panicked_say_so() {
        let weights = Node::from_array(Array::from_vec(vec![1f32, 2.], &[2]), None);
        let faulty = Node::host(Arc::new(|_| panic!("a fault in a kernel")), &[], &[2], DType::F32);
        let new = weights.sub(faulty);
        catch_unwind(AssertUnwindSafe(|| evaluate_donating(&[&new], &[(0, &weights)]))).unwrap_err();
        for node in [weights.clone(), weights.exp()] {
            let message = node.array().err().unwrap().to_string();
            assert!(message.contains("lost in a panic") && message.contains("checkpoint"), "{message}");
        }
    }
}

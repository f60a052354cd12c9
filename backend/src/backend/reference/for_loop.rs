//! A `ForLoop` by its definition: the body's program, evaluated once for each step.

use super::{Dense, all_values};
use crate::backend::Bindings;
use crate::error::Result;
use crate::ir::{ForLoop, Instr, Scalar};

/// The results of `instr`, which is this `ForLoop`.
pub(super) fn run(
    for_loop: &ForLoop,
    instr: &Instr,
    inputs: &[&Dense],
    bindings: &Bindings,
) -> Result<Vec<Dense>> {
    let bindings = bindings.of_body(for_loop, inputs.len(), instr.slot(), instr.origin);
    let mut results =
        inputs[..for_loop.carries].iter().map(|first| first.copied()).collect::<Result<Vec<_>>>()?;
    for stacked in (for_loop.carries..).map_while(|index| for_loop.result_type(index)) {
        results.push(Dense::new(&stacked.shape, |_| Scalar::Int(0))?);
    }
    for turn in 0..for_loop.steps {
        let step = for_loop.step(turn);
        let given = |instr: &Instr| {
            let input = for_loop.input_of(instr)?;
            Some(if input < for_loop.carries {
                results[input].copied()
            } else if for_loop.is_sliced(input) {
                Dense::new(&instr.shape, |at| inputs[input].at(&[&[step], &at[..]].concat()))
            } else {
                inputs[input].copied()
            })
        };
        let values = all_values(&for_loop.body, &bindings, &given)?;
        for (index, (result, &output)) in results.iter_mut().zip(&for_loop.body.outputs).enumerate() {
            let new = &values[output].values;
            let start = if index < for_loop.carries { 0 } else { step * new.len() };
            result.values[start..][..new.len()].copy_from_slice(new);
        }
    }
    Ok(results)
}

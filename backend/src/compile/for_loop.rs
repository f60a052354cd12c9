//! Compiles the body of a `ForLoop` into a plan whose inputs and results can be pointed at those of any step.

use rustc_hash::FxHashSet;
use smallvec::smallvec;

use super::value::{Kind, Lowered, Value};
use super::{lowered, planned};
use crate::error::Result;
use crate::ir::plan::{Access, Call, Plan};
use crate::ir::{ForLoop, Layout, Op, Target};

/// Result `i` of the plan is output `i` of the body, row-major and without gaps.
pub(crate) fn compile_body(for_loop: &ForLoop, call: &Call, target: Target) -> Result<Plan> {
    let mut body = for_loop.body.clone();
    for instr in &mut body.instrs {
        if let Some(input) = for_loop.input_of(instr) {
            instr.op = Op::Input(input_layout(for_loop, call, input).strides);
        }
    }
    let mut values = lowered(body, target);
    give_outputs_own_memory(&mut values);
    let varying = for_loop.arguments..for_loop.arguments + for_loop.carries + for_loop.slices;
    Ok(Plan { varying, ..planned(values, &[], target)? })
}

/// That of an input as the body sees it, from its first element.
pub(crate) fn input_layout(for_loop: &ForLoop, call: &Call, input: usize) -> Layout {
    let layout = Layout { offset: 0, ..call.inputs[input].layout.clone() };
    if input < for_loop.carries {
        Layout::dense(&layout.shape)
    } else if for_loop.is_sliced(input) {
        layout.without(0)
    } else {
        layout
    }
}

/// Copies each output that is an input, a view, or the same as an earlier one.
fn give_outputs_own_memory(lowered: &mut Lowered) {
    let mut taken = FxHashSet::default();
    for at in 0..lowered.outputs.len() {
        let output = lowered.outputs[at].clone();
        let Value { ref kind, dtype, origin, .. } = lowered.values[output.buffer];
        let is_computed = !matches!(kind, Kind::Input(_) | Kind::Fence(_));
        if is_computed && lowered.is_aligned(&output) && taken.insert(output.buffer) {
            continue;
        }
        lowered.outputs[at] = Access::dense(lowered.values.len(), &output.layout.shape);
        let len = output.layout.len();
        let kind = Kind::Map(None, smallvec![output]);
        lowered.values.push(Value { kind, len, dtype, origin, is_weights: false });
    }
}

//! The op behind the public `scan`: a program that runs once for each step.
//!
//! Here "scan" is the word for cumulative sums, and a "loop" is a fused pass over elements. So this is a `ForLoop`.

use super::plan::{Access, Call};
use super::{DType, Dims, Instr, Program, Type, TypeRef};

/// Its inputs are the first carries, then tensors `[steps, ..]` of which each step gets one slice, then the invariants,
/// which all steps share. Its results are the last carries, and then the body's further outputs, stacked.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ForLoop {
    /// Its outputs begin with the next carries. Its slots are its own run-time arguments, and then one for each input.
    pub body: Program,
    /// At least 1.
    pub steps: usize,
    /// Whether it begins at the last step. A step's slices and its stacked outputs have the same position either way.
    pub is_reversed: bool,
    pub carries: usize,
    pub slices: usize,
    /// The number of the body's run-time arguments. The run has them in the slots just before the op's own.
    pub arguments: usize,
}

impl ForLoop {
    /// Which of the op's inputs an instruction of the body stands for.
    pub fn input_of(&self, instr: &Instr) -> Option<usize> {
        matches!(instr.op, super::Op::Input(_)).then(|| instr.slot() - self.arguments)
    }

    pub fn is_sliced(&self, input: usize) -> bool {
        (self.carries..self.carries + self.slices).contains(&input)
    }

    /// The type of the op itself, which is no result's. It is a float, so that gradients pass through the op.
    pub(super) fn infer(&self, inputs: &[TypeRef]) -> Result<Type, &'static str> {
        let is_given = |instr: &Instr| match self.input_of(instr) {
            None => true,
            Some(at) => inputs.get(at).is_some_and(|input| {
                let shape = match input.shape.split_first() {
                    _ if !self.is_sliced(at) => Some(input.shape),
                    Some((&steps, slice)) if steps == self.steps => Some(slice),
                    _ => None,
                };
                shape == Some(&instr.shape[..]) && input.dtype == instr.dtype
            }),
        };
        let is_carried = |at: usize| self.body.instrs[self.body.outputs[at]].type_ref() == inputs[at];
        let fits = self.steps > 0
            && inputs.len() >= self.carries + self.slices
            && self.body.instrs.iter().all(is_given)
            && (0..self.carries).all(is_carried);
        if fits {
            Ok(Type { shape: Dims::new(), dtype: DType::F32 })
        } else {
            Err("the inputs do not fit the body")
        }
    }

    pub fn result_type(&self, index: usize) -> Option<Type> {
        let output = &self.body.instrs[*self.body.outputs.get(index)?];
        let steps = (index >= self.carries).then_some(self.steps);
        Some(Type {
            shape: steps.into_iter().chain(output.shape.iter().copied()).collect(),
            dtype: output.dtype,
        })
    }

    /// The step that is taken at this turn.
    pub(crate) fn step(&self, turn: usize) -> usize {
        if self.is_reversed { self.steps - 1 - turn } else { turn }
    }

    /// Where a turn finds an input of the body: in an operand of `call`, so many elements after its first.
    pub(crate) fn input_at<'a>(&self, call: &'a Call, input: usize, turn: usize) -> (&'a Access, isize) {
        let operand = &call.inputs[input];
        if input < self.carries && turn > 0 {
            self.output_at(call, input, turn - 1)
        } else if self.is_sliced(input) {
            (operand, self.step(turn) as isize * operand.layout.strides[0])
        } else {
            (operand, 0)
        }
    }

    /// The same for an output. A carry goes back and forth between its result and a spare buffer, and ends in the result.
    pub(crate) fn output_at<'a>(&self, call: &'a Call, output: usize, turn: usize) -> (&'a Access, isize) {
        let result = &call.outputs[output];
        if output >= self.carries {
            (result, self.step(turn) as isize * result.layout.strides[0])
        } else if (self.steps - 1 - turn).is_multiple_of(2) {
            (result, 0)
        } else {
            (&call.outputs[self.body.outputs.len() + output], 0)
        }
    }
}

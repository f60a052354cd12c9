//! Mixed precision that keeps activations in bf16 from one product to the next.
//!
//! Products and attention get operands of bf16. Attention gives bf16, and so does a linear layer, after its bias, if several
//! ops read the result, as the backward pass does. All other ops compute in f32, on values that are widened as they are loaded.

use smallvec::smallvec;

use super::mixed::{cast_under_views, push};
use crate::ir::{Attention, Binary, Composite, DType, Elementwise, Instr, Op, Program, View, count};

/// Below this many rows, columns or terms, rounding and packing an operand take longer than multiplying it in f32.
const SMALLEST: usize = 16;

pub(crate) fn autocast(program: Program, rounds_convolutions: bool) -> Program {
    let old = &program.instrs;
    let is_taken: Vec<bool> = old.iter().map(|instr| is_taken(instr, old, rounds_convolutions)).collect();
    let is_rounded = shared_activations(old, &is_taken);
    let mut pass = Pass::default();
    for (at, instr) in old.iter().enumerate() {
        let new = match instr.op {
            _ if is_taken[at] => pass.taken(instr),
            Op::Output(index) if is_taken[instr.inputs[0] as usize] => {
                let is_softmaxes = index == 1
                    && matches!(old[instr.inputs[0] as usize].op, Op::Composite(Composite::Attention(_)));
                let dtype = if is_softmaxes { instr.dtype } else { DType::BF16 };
                pass.push(Instr { dtype, ..pass.renumbered(instr) })
            }
            Op::View(View::Expand) => pass.push(pass.renumbered(instr)),
            Op::View(_) | Op::Concat { .. } | Op::Alias | Op::Detach | Op::Fence | Op::Recompute
                if instr.inputs().all(|input| pass.narrow[input].is_some()) =>
            {
                let inputs = instr.inputs().filter_map(|input| pass.narrow[input]).collect();
                pass.push(Instr { inputs, dtype: DType::BF16, ..instr.clone() })
            }
            _ => pass.push(pass.renumbered(instr)),
        };
        pass.note(instr, new, is_rounded[at]);
    }
    let outputs = program.outputs.iter().map(|&output| pass.wide[output] as usize).collect();
    Program { instrs: pass.instrs, outputs, donations: program.donations }
        .without_dead_code()
        .verified("autocast")
}

/// Whether it is an op of f32 that is to get operands of bf16.
fn is_taken(instr: &Instr, all: &[Instr], rounds_convolutions: bool) -> bool {
    let input = |at: usize| &all[instr.inputs[at] as usize];
    let is_large = |x: &Instr| x.shape.iter().rev().take(2).all(|&size| size >= SMALLEST);
    instr.dtype == DType::F32
        && match instr.op {
            Op::Matmul(_) => is_large(input(0)) && is_large(input(1)) && input(0).dtype == DType::F32,
            Op::Composite(Composite::Linear { encoding: None, .. }) => {
                let rows = count(&instr.shape[..instr.shape.len() - 1]);
                rows >= SMALLEST
                    && is_large(input(1))
                    && [0, 1].map(input).iter().all(|x| x.dtype != DType::F16)
            }
            Op::Composite(Composite::Attention(_)) => is_large(input(0)),
            Op::Composite(Composite::AttentionGrad(_)) => is_large(input(Attention::GRAD_INPUTS)),
            Op::Composite(Composite::Convolution(..)) => rounds_convolutions,
            _ => false,
        }
}

/// Marks the result of each linear layer that several ops read.
fn shared_activations(instrs: &[Instr], is_taken: &[bool]) -> Vec<bool> {
    let mut readers = vec![0; instrs.len()];
    instrs.iter().flat_map(Instr::inputs).for_each(|input| readers[input] += 1);
    let mut is_result = Vec::with_capacity(instrs.len());
    for (instr, &is_taken) in instrs.iter().zip(is_taken) {
        let follows = |input: usize| is_result[input] && readers[input] == 1;
        is_result.push(match (&instr.op, &instr.inputs().collect::<Vec<_>>()[..]) {
            (Op::Composite(Composite::Linear { .. }), _) => is_taken,
            (Op::Map(Elementwise::Binary(Binary::Add)), &[x, bias]) => {
                follows(x) && instrs[bias].len() < instrs[x].len()
            }
            _ => false,
        });
    }
    is_result.into_iter().zip(readers).map(|(is_result, readers)| is_result && readers > 1).collect()
}

#[derive(Default)]
struct Pass {
    instrs: Vec<Instr>,
    /// For each old instruction, the new one of its own type, and the one of bf16 if that is what it is widened from.
    wide: Vec<u32>,
    narrow: Vec<Option<u32>>,
}

impl Pass {
    fn push(&mut self, instr: Instr) -> u32 {
        push(&mut self.instrs, instr)
    }

    fn renumbered(&self, instr: &Instr) -> Instr {
        Instr { inputs: instr.inputs().map(|input| self.wide[input]).collect(), ..instr.clone() }
    }

    fn cast(&mut self, at: u32, dtype: DType) -> u32 {
        let op = Op::Map(Elementwise::Cast);
        self.push(Instr { op, inputs: smallvec![at], dtype, slot: None, ..self.instrs[at as usize].clone() })
    }

    /// Notes what `old` has become.
    fn note(&mut self, old: &Instr, mut new: u32, is_rounded: bool) {
        if is_rounded {
            new = self.cast(new, DType::BF16);
        }
        let is_narrow = self.instrs[new as usize].dtype != old.dtype && !old.op.is_tuple();
        let wide = if is_narrow { self.cast(new, old.dtype) } else { new };
        self.wide.push(wide);
        self.narrow.push(is_narrow.then_some(new));
    }

    fn taken(&mut self, old: &Instr) -> u32 {
        let mut instr = self.renumbered(old);
        let operands: &[usize] = match &mut instr.op {
            Op::Composite(Composite::Attention(options)) => {
                (options.types.result, instr.dtype) = (DType::BF16, DType::BF16);
                &[0, 1, 2]
            }
            // All but the softmaxes.
            Op::Composite(Composite::AttentionGrad(options)) => {
                (options.types.result, instr.dtype) = (DType::BF16, DType::BF16);
                &[0, 1, 3, 4, 5]
            }
            _ => &[0, 1],
        };
        for &operand in operands {
            let wide = instr.inputs[operand];
            instr.inputs[operand] = match self.narrow[old.inputs[operand] as usize] {
                Some(narrow) => narrow,
                None if self.instrs[wide as usize].dtype == DType::BF16 => wide,
                None => cast_under_views(&mut self.instrs, wide),
            };
        }
        self.push(instr)
    }
}

//! Rewrites the sums of a batch norm and of its gradient, for a GPU in mixed precision.
//!
//! These rewrites are not exact. What they change is less than the rounding of the images has.

use smallvec::smallvec;

use super::casts::push;
use super::simplify::simplify;
use crate::ir::{Binary, Composite, DType, Dims, Elementwise, Instr, Op, Program, Reduction, Scalar};

/// It leaves dead code and repeated sums, for `simplify`.
pub(crate) fn share_statistics(program: Program) -> Program {
    let gives_bf16 = |instr: &Instr| {
        matches!(instr.op, Op::Composite(Composite::Convolution(..))) && instr.dtype == DType::BF16
    };
    if !program.instrs.iter().any(gives_bf16) {
        return program;
    }
    let program = simplify(program);
    let mut instrs = Vec::with_capacity(program.instrs.len());
    let mut moved: Vec<u32> = Vec::with_capacity(program.instrs.len());
    for mut instr in program.instrs {
        instr.inputs.iter_mut().for_each(|input| *input = moved[*input as usize]);
        let rewritten = match &instr.op {
            Op::Reduce(Reduction::Sum, axes) if instr.dtype == DType::F32 && axes.contains(&0) => {
                let mut sum = Sum { instrs: &mut instrs, old: &instr, axes };
                sum.variance_in_one_pass().or_else(|| sum.with_factor_outside())
            }
            _ => None,
        };
        moved.push(rewritten.unwrap_or_else(|| push(&mut instrs, instr)));
    }
    let outputs = program.outputs.iter().map(|&output| moved[output] as usize).collect();
    Program { instrs, outputs, donations: program.donations }.verified("statistics")
}

/// A sum over the batch, and the instructions before it.
struct Sum<'a> {
    instrs: &'a mut Vec<Instr>,
    old: &'a Instr,
    axes: &'a Dims,
}

impl Sum<'_> {
    /// `sum((x - mean)^2) = sum(x^2) - sum(x) mean`, for an `x` of bf16. Both sums then take one pass over it.
    fn variance_in_one_pass(&mut self) -> Option<u32> {
        let [distance, _] = self.operands(Binary::Mul, self.old.inputs[0]).filter(|[a, b]| a == b)?;
        let [x, mean] = self.operands(Binary::Sub, distance)?;
        let [total, count] = self.operands(Binary::Div, mean)?;
        let terms = (self.at(x).len() / self.old.len().max(1)) as f64;
        let is_mean = self.at(total).op == self.old.op
            && self.at(total).inputs[0] == x
            && self.at(mean).shape == self.old.shape
            && self.at(count).op == Op::Const(Scalar::Float(terms).encode(DType::F32));
        let is_rounded =
            self.at(x).op == Op::Map(Elementwise::Cast) && self.at(self.at(x).inputs[0]).dtype == DType::BF16;
        if !is_mean || !is_rounded {
            return None;
        }
        let squares = self.apply(Binary::Mul, x, x);
        let squares = self.sum(squares);
        let offset = self.apply(Binary::Mul, total, mean);
        let difference = self.apply(Binary::Sub, squares, offset);
        let zero = push(self.instrs, Instr { op: Op::Const(0), inputs: smallvec![], ..self.old.clone() });
        Some(self.apply(Binary::Max, difference, zero))
    }

    /// `sum(dy w) = sum(dy) w` and `sum(dy w y) = sum(dy y) w`, for a weight `w` of each channel. The gradients of the bias and
    /// of the weight are those same sums.
    fn with_factor_outside(&mut self) -> Option<u32> {
        let (terms, weight) = match self.weighted(self.old.inputs[0]) {
            Some([dy, weight]) => (dy, weight),
            None => {
                let [weighted, y] = self.operands(Binary::Mul, self.old.inputs[0])?;
                let [dy, weight] = self.weighted(weighted)?;
                (self.apply(Binary::Mul, dy, y), weight)
            }
        };
        let sum = self.sum(terms);
        Some(self.apply(Binary::Mul, sum, weight))
    }

    /// The factors of a product: one with all the terms, and one that is the same throughout each sum.
    fn weighted(&self, product: u32) -> Option<[u32; 2]> {
        let [terms, weight] = self.operands(Binary::Mul, product)?;
        let sizes = self.at(weight).shape.iter().rev().zip((0..self.old.shape.len()).rev());
        let is_constant = sizes.into_iter().all(|(&size, axis)| size == 1 || !self.axes.contains(&axis));
        let is_whole = self.at(terms).shape == self.at(self.old.inputs[0]).shape;
        (is_constant && is_whole && self.at(weight).len() > 1).then_some([terms, weight])
    }

    fn at(&self, position: u32) -> &Instr {
        &self.instrs[position as usize]
    }

    fn operands(&self, op: Binary, position: u32) -> Option<[u32; 2]> {
        let instr = self.at(position);
        (instr.op == Op::Map(Elementwise::Binary(op))).then(|| [instr.inputs[0], instr.inputs[1]])
    }

    /// The result has the shape of `a`.
    fn apply(&mut self, op: Binary, a: u32, b: u32) -> u32 {
        let (op, shape) = (Op::Map(Elementwise::Binary(op)), self.at(a).shape.clone());
        push(self.instrs, Instr { op, inputs: smallvec![a, b], shape, ..self.old.clone() })
    }

    fn sum(&mut self, terms: u32) -> u32 {
        push(self.instrs, Instr { inputs: smallvec![terms], ..self.old.clone() })
    }
}

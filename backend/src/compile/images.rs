//! Which images mixed precision keeps in bf16 on tensor cores, besides the results of convolutions.
//!
//! A loop computes a norm and an activation again from the convolution's result, so those need no memory. A residual sum and
//! a pool do, and in f32 they would move twice the bytes.

use crate::ir::{Binary, Composite, ConvPass, DType, Elementwise, Instr, Op, View, winners};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    NoImage,
    /// It follows from the result of a convolution or a pool, or from a rounded sum.
    Image,
    /// It follows from a sum of such images.
    Sum,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rounding {
    None,
    /// A pool or its gradient, which takes and gives bf16.
    Pool,
    /// A residual sum that several ops read.
    Result,
}

pub(super) fn roundings(instrs: &[Instr]) -> Vec<Rounding> {
    let mut readers = vec![0; instrs.len()];
    instrs.iter().flat_map(Instr::inputs).for_each(|input| readers[input] += 1);
    let mut sources = Vec::with_capacity(instrs.len());
    let mut roundings = Vec::with_capacity(instrs.len());
    for (instr, readers) in instrs.iter().zip(readers) {
        let source = source_of(instr, instrs, &sources);
        let rounding = match instr.op {
            _ if instr.dtype != DType::F32 || source == Source::NoImage => Rounding::None,
            Op::Composite(Composite::Pool(..) | Composite::PoolGrad(..)) => Rounding::Pool,
            _ if source == Source::Sum && readers > 1 => Rounding::Result,
            _ => Rounding::None,
        };
        sources.push(if rounding == Rounding::None { source } else { Source::Image });
        roundings.push(rounding);
    }
    roundings
}

fn source_of(instr: &Instr, instrs: &[Instr], sources: &[Source]) -> Source {
    let whole = || instr.inputs().filter(|&at| instrs[at].len() == instr.len()).map(|at| sources[at]);
    match instr.op {
        Op::Composite(Composite::Convolution(ConvPass::WeightGrad, ..)) => Source::NoImage,
        Op::Composite(Composite::Convolution(..)) => Source::Image,
        Op::Composite(Composite::Pool(_, ref slidings) | Composite::PoolGrad(_, ref slidings))
            if slidings.taps() <= winners::MAX_TAPS =>
        {
            sources[instr.inputs[0] as usize]
        }
        Op::AddN | Op::Map(Elementwise::Binary(Binary::Add))
            if whole().filter(|&source| source != Source::NoImage).count() > 1 =>
        {
            Source::Sum
        }
        Op::Map(_)
        | Op::AddN
        | Op::Alias
        | Op::Output(0)
        | Op::View(View::Reshape)
        | Op::Composite(
            Composite::Relu
            | Composite::Sigmoid
            | Composite::GeluTanh
            | Composite::Standardize { .. }
            | Composite::BatchNorm { .. },
        ) => whole().max().unwrap_or(Source::NoImage),
        _ => Source::NoImage,
    }
}

//! Takes the casts of weights out of a program, so that a device can keep their results from run to run.
//!
//! Weights that the program itself updates are left alone, and so are an adapter's, which are cheap to cast and change often.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::layers::{MAX_RANK, original};
use super::simplify::simplify;
use crate::ir::{Composite, DType, Elementwise, Instr, Layout, Op, Program, View};

/// A matrix of bf16 that is made of inputs alone: cast, and perhaps stacked and padded.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct WeightCast {
    /// The slots of those inputs.
    pub sources: Vec<usize>,
    /// Equal, in any program, for matrices that are made in the same way.
    pub recipe: Arc<[usize]>,
}

pub(crate) struct WeightCasts {
    /// It has an output for each of the casts.
    pub program: Program,
    pub casts: Vec<WeightCast>,
    /// The rest of the program takes them as inputs, in the slots from this one on.
    pub first_slot: usize,
}

/// Gives the rest of the program too.
pub(crate) fn split_off_weight_casts(program: Program) -> (Program, Option<WeightCasts>) {
    let mut rest = simplify(program);
    let donated: FxHashSet<usize> = rest.donations.iter().map(|&(_, slot)| slot).collect();
    let slots = rest.instrs.iter().filter_map(|instr| instr.slot).map(|slot| slot as usize);
    let first_slot = slots.chain(donated.iter().copied()).max().map_or(0, |last| last + 1);

    let (mut casts, mut outputs) = (Vec::new(), Vec::new());
    let mut numbers = FxHashMap::<WeightCast, usize>::default();
    let mut replaced = Vec::new();
    for matrix in rest.instrs.iter().filter_map(|instr| rounded_weights(instr, &rest.instrs)) {
        let (mut sources, mut recipe) = (Vec::new(), Vec::new());
        if !describe(&rest.instrs, matrix, &mut sources, &mut recipe)
            || sources.is_empty()
            || sources.iter().any(|slot| donated.contains(slot))
        {
            continue;
        }
        let cast = WeightCast { sources, recipe: recipe.into() };
        let number = *numbers.entry(cast.clone()).or_insert(casts.len());
        if number == casts.len() {
            casts.push(cast);
            outputs.push(matrix);
        }
        replaced.push((matrix, first_slot + number));
    }
    if casts.is_empty() {
        return (rest, None);
    }
    let program = Program { instrs: rest.instrs.clone(), outputs, donations: Vec::new() }.without_dead_code();
    for (matrix, slot) in replaced {
        let instr = &mut rest.instrs[matrix];
        instr.op = Op::Input(Layout::dense(&instr.shape).strides);
        (instr.inputs, instr.slot) = (smallvec![], Some(slot as u32));
    }
    (rest.without_dead_code().verified("weight_casts"), Some(WeightCasts { program, casts, first_slot }))
}

/// The matrix of bf16 that a linear layer computes to multiply by it, or by some of its rows.
fn rounded_weights(product: &Instr, instrs: &[Instr]) -> Option<usize> {
    use Composite::{GeluLinear, GeluLinearGrad, Linear, RoutedLinear};
    let Op::Composite(Linear { .. } | GeluLinear { .. } | GeluLinearGrad { .. } | RoutedLinear { .. }) =
        product.op
    else {
        return None;
    };
    let mut at = product.inputs[1] as usize;
    if let Op::View(View::Narrow { .. }) = instrs[at].op {
        at = instrs[at].inputs[0] as usize;
    }
    // One part alone is not copied, and so may have any layout.
    let is_computed = match instrs[at].op {
        Op::Concat { .. } => instrs[at].inputs.len() > 1,
        ref op => *op == Op::Map(Elementwise::Cast),
    };
    (is_computed && instrs[at].dtype == DType::BF16).then_some(at)
}

/// Writes out how `at` is made, each op before its inputs. False if that takes more than casts and concatenations of weights.
fn describe(instrs: &[Instr], at: usize, sources: &mut Vec<usize>, recipe: &mut Vec<usize>) -> bool {
    let mut pending = vec![at];
    while let Some(at) = pending.pop() {
        let instr = &instrs[original(instrs, at)];
        let &[rows, cols] = &instr.shape[..] else { return false };
        let details = match instr.op {
            Op::Input(ref strides) if rows.min(cols) > MAX_RANK => {
                sources.push(instr.slot());
                [0, strides[0] as usize, strides[1] as usize]
            }
            Op::Const(0) => [1, 0, 0],
            Op::Map(Elementwise::Cast) => [2, 0, 0],
            Op::Concat { axis } => [3, axis, instr.inputs.len()],
            _ => return false,
        };
        recipe.extend([rows, cols, instr.dtype as usize].into_iter().chain(details));
        pending.extend(instr.inputs());
    }
    true
}

//! An RMS norm between two products needs no launch.
//!
//! Its factor is the same along a row, so it can be applied after the product that follows. The product before it writes the rows
//! without that factor, and each strip's sum of squares. The one after it adds those up, and scales its results.

use crate::ir::plan::{Access, Action, Along, Loop};
use crate::ir::{Binary, DType, Elementwise, Layout, Reduction, Scalar};

/// A norm as a plan has it: a total of each row, a factor from that total, and a result that is proportional to the factor.
pub(super) struct SplitNorm {
    /// It has the accumulator.
    pub totalling: Loop,
    /// For one row at a time. It loads only the total, and stores only the factor.
    pub factor: Loop,
    /// With 1 in place of the factor.
    pub unscaled: Loop,
}

impl SplitNorm {
    /// `reads` counts those of each buffer in the plan.
    pub fn of(loops: &[Loop], [rows, cols]: [usize; 2], reads: &[usize]) -> Option<Self> {
        let [totalling, factor, scaling] = loops else { return None };
        let ([total], [(_, stored_factor)], [(result, _)]) =
            (&totalling.accumulators[..], &factor.stores[..], &scaling.stores[..])
        else {
            return None;
        };
        let load = scaling.loads.iter().position(|load| load.buffer == stored_factor.buffer)?;
        let each_row = Layout::dense(&[rows, 1]).expand(&[rows, cols]).coalesced();
        let is_of_rows = |access: &Access| access.shifts.is_empty() && access.layout.coalesced() == each_row;
        let fits = (total.op, total.along, totalling.cols) == (Reduction::Sum, Along::Row, Some(cols))
            && totalling.steps[total.register].dtype == DType::F32
            && factor.len == rows
            && matches!(&factor.loads[..], [only] if only.buffer == total.buffer && only.is_whole(rows))
            && stored_factor.is_whole(rows)
            && is_of_rows(&scaling.loads[load])
            && [factor, scaling].iter().all(|pass| pass.accumulators.is_empty())
            && [total.buffer, stored_factor.buffer].iter().all(|&buffer| reads[buffer] == 1)
            && powers(scaling, load)[*result] == Some(1);
        if !fits {
            return None;
        }
        let mut unscaled = scaling.clone();
        unscaled.loads.remove(load);
        for step in &mut unscaled.steps {
            match &mut step.action {
                Action::Load(at) if *at == load => {
                    step.action = Action::Const(Scalar::Float(1.0).encode(step.dtype))
                }
                Action::Load(at) if *at > load => *at -= 1,
                _ => {}
            }
        }
        Some(Self { totalling: totalling.clone(), factor: factor.clone(), unscaled })
    }
}

/// For each register, the power of the `load` that it is proportional to. `None` if it depends on that in another way.
fn powers(pass: &Loop, load: usize) -> Vec<Option<u32>> {
    let mut powers: Vec<Option<u32>> = Vec::new();
    for step in &pass.steps {
        // A narrower type than bf16 might not hold the values without their factor.
        let has_range = matches!(step.dtype, DType::F32 | DType::BF16);
        let power = match &step.action {
            &Action::Load(at) => Some(u32::from(at == load)),
            Action::Const(_) | Action::Scalar(_) => Some(0),
            Action::Apply(Elementwise::Binary(Binary::Mul), inputs) => {
                powers[inputs[0]].zip(powers[inputs[1]]).map(|(a, b)| a.saturating_add(b))
            }
            Action::Apply(Elementwise::Cast, inputs) => powers[inputs[0]],
            Action::Apply(_, inputs) => inputs.iter().all(|&input| powers[input] == Some(0)).then_some(0),
        };
        powers.push(power.filter(|&power| power == 0 || has_range));
    }
    powers
}

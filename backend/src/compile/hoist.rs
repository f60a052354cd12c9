//! Moves the casts and copies of a plan's inputs to its start, where those of all weights can share one launch. So go the few
//! indices that a step works out, such as the slots of a KV cache, which then hold up no layer.

use crate::ir::plan::{Action, Buffer, Home, Kernel, Loop};
use crate::ir::{DType, Elementwise};

pub(super) fn hoist(kernels: Vec<Kernel>, buffers: &[Buffer]) -> Vec<Kernel> {
    let mut is_early: Vec<bool> =
        buffers.iter().map(|buffer| matches!(buffer.home, Home::Input(_) | Home::Iota)).collect();
    let mut has_late_writer = vec![false; buffers.len()];
    let mut readers = vec![0; buffers.len()];
    kernels.iter().flat_map(Kernel::reads).for_each(|read| readers[read.buffer] += 1);
    let (early, late): (Vec<Kernel>, Vec<Kernel>) = kernels.into_iter().partition(|kernel| {
        let moves = matches!(kernel, Kernel::Loops { loops, .. } if only_narrows(&loops[0], buffers) || makes_few_indices(&loops[0], buffers))
            && kernel.reads().all(|read| is_early[read.buffer])
            // A result that nothing here reads may be written over an input, after the checks.
            && kernel.written().all(|buffer| readers[buffer] > 0 && !has_late_writer[buffer]);
        for buffer in kernel.written() {
            is_early[buffer] = moves;
            has_late_writer[buffer] |= !moves;
        }
        moves
    });
    early.into_iter().chain(late).collect()
}

/// Whether it copies to bf16, and so takes less memory than its source does.
fn only_narrows(pass: &Loop, buffers: &[Buffer]) -> bool {
    pass.accumulators.is_empty()
        && matches!(&pass.loads[..], [from] if !from.layout.is_broadcast())
        && pass.written().all(|buffer| buffers[buffer].dtype == DType::BF16)
        && pass
            .steps
            .iter()
            .all(|step| matches!(step.action, Action::Load(_) | Action::Apply(Elementwise::Cast, _)))
}

fn makes_few_indices(pass: &Loop, buffers: &[Buffer]) -> bool {
    const FEW: usize = 64;
    pass.len <= FEW && pass.written().all(|buffer| buffers[buffer].dtype == DType::U32)
}

//! The operands and the results of a `ForLoop`. Its body is compiled apart, for the layouts that these have.

use std::sync::Arc;

use super::{Lowering, Results};
use crate::ir::plan::{Access, Routine};
use crate::ir::{ForLoop, Layout, Type};

/// A GPU's kernels take it that their results start at a multiple of this.
const ALIGNED_BYTES: usize = 16;

impl Lowering {
    pub(super) fn for_loop(&mut self, for_loop: &Arc<ForLoop>, inputs: &[Access], slot: usize) -> Results {
        let mut operands = Vec::with_capacity(inputs.len());
        for (at, input) in inputs.iter().enumerate() {
            // With the steps innermost, each step would read a cache line for each element.
            let is_transposed = for_loop.is_sliced(at)
                && input.layout.strides[0].abs() == 1
                && input.layout.len() > for_loop.steps
                && !input.layout.is_broadcast();
            operands.push(if at < for_loop.carries || is_transposed {
                self.contiguous(input)
            } else {
                input.clone()
            });
        }

        let types: Vec<Type> = (0..).map_while(|index| for_loop.result_type(index)).collect();
        let (carries, stacked) = types.split_at(for_loop.carries);
        let carries = carries.iter().map(|carry| (Layout::dense(&carry.shape), carry.dtype));
        let alignment = if self.target.has_own_memory { ALIGNED_BYTES } else { 1 };
        let rows = stacked.iter().map(|Type { shape, dtype }| {
            let pitch = Layout::dense(&shape[1..]).len().next_multiple_of(alignment.div_ceil(dtype.size()));
            (Layout::dense(&[for_loop.steps, pitch]), *dtype)
        });
        let routine = Routine::ForLoop { for_loop: for_loop.clone(), slot, target: Box::new(self.target) };
        let mut results = self.call_into(routine, &operands, carries.clone().chain(rows).chain(carries));
        results.truncate(types.len());
        for (result, Type { shape, .. }) in results[for_loop.carries..].iter_mut().zip(stacked) {
            let pitch = result.layout.strides[0];
            result.layout = Layout::dense(shape);
            result.layout.strides[0] = pitch;
        }
        results
    }
}

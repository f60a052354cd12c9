//! What every backend does around the kernels of a plan: it checks their bounds, and finds memory for the results.

use std::sync::Arc;

use super::gpu::Gpu;
use super::{Array, Bindings, Storage};
use crate::error::Result;
use crate::ir::plan::{Access, Buffer, Call, Home, Kernel, Loop, Plan};
use crate::ir::{Arg, vec_bytes};

/// The accesses whose bounds depend on the run, which are those of inputs and slices, with their extents.
pub(super) struct Bounds(Vec<(Access, (isize, isize))>);

impl Bounds {
    /// Checks now those of the plan's accesses that are the same in every run.
    pub fn of(plan: &Plan) -> Self {
        let calls = || plan.kernels.iter().filter_map(Kernel::call);
        let inputs: Vec<Access> = calls().flat_map(Call::stored_inputs).collect();
        let outputs = calls().flat_map(|call| &call.outputs);
        let of_loops = plan.kernels.iter().flat_map(Kernel::loops).flat_map(Loop::accesses);
        Self::new(inputs.iter().chain(outputs).chain(of_loops), &plan.buffers)
    }

    pub fn new<'a>(accesses: impl Iterator<Item = &'a Access>, buffers: &[Buffer]) -> Self {
        let mut unchecked = Vec::new();
        for access in accesses.filter(|access| access.layout.len() > 0) {
            let buffer = &buffers[access.buffer];
            let (low, high) = access.layout.extent();
            assert_ne!(buffer.home, Home::Nowhere, "a kernel uses a buffer that has no memory");
            if matches!(buffer.home, Home::Input(_)) || !access.shifts.is_empty() {
                unchecked.push((access.clone(), (low, high)));
            } else {
                assert!(low >= 0 && high < buffer.len as isize, "a kernel reaches outside a buffer");
            }
        }
        Self(unchecked)
    }

    pub fn heap_bytes(&self) -> usize {
        vec_bytes(&self.0)
    }

    pub fn check(&self, buffers: &[Buffer], bindings: &Bindings) {
        self.check_within(buffers, &bindings.args, |slot, buffer| {
            let (storage, offset) = bindings.input(slot);
            (-offset, (storage.bytes() / buffer.dtype.size()) as isize - offset - 1)
        });
    }

    /// `extent` gives the lowest and the highest address that may be read of the input in a slot.
    pub fn check_within(
        &self,
        buffers: &[Buffer],
        args: &[Arg],
        extent: impl Fn(usize, &Buffer) -> (isize, isize),
    ) {
        for (access, (low, high)) in &self.0 {
            let buffer = &buffers[access.buffer];
            let (lowest, highest) = match buffer.home {
                Home::Input(slot) => extent(slot, buffer),
                _ => (0, buffer.len as isize - 1),
            };
            let shift = access.shift(args);
            assert!(shift + low >= lowest && shift + high <= highest, "a kernel reaches outside a buffer");
        }
    }
}

/// Finds memory for each result: its donor's or a spare one if nothing else holds that, and otherwise from `allocate`.
pub(super) fn find_results(
    plan: &Plan,
    bindings: &mut Bindings,
    place: Option<Gpu>,
    allocate: impl Fn(usize) -> Result<Storage>,
) -> Result<()> {
    let Bindings { inputs, spares, results, .. } = bindings;
    results.clear();
    for result in &plan.results {
        let bytes = result.len * result.dtype.size();
        let take = |storage: &mut Arc<Storage>| {
            let fits = |storage: &&mut Storage| storage.can_hold(bytes) && storage.place() == place;
            Arc::get_mut(storage).filter(fits)?.derived.clear();
            Some(storage.clone())
        };
        let donated = result.donor.and_then(|slot| take(inputs[slot].as_mut()?));
        let reused = donated.or_else(|| spares.iter_mut().find_map(take));
        results.push(reused.map_or_else(|| allocate(bytes).map(Arc::new), Ok)?);
    }
    Ok(())
}

/// Sets the outputs of a run that has filled its results.
pub(super) fn set_outputs(plan: &Plan, bindings: &mut Bindings) {
    let mut outputs = std::mem::take(&mut bindings.outputs);
    let output = |access: &Access| {
        let buffer = &plan.buffers[access.buffer];
        let (storage, offset) = match buffer.home {
            Home::Input(slot) => bindings.input(slot),
            Home::Result(result) => (&bindings.results[result], 0),
            home => unreachable!("an output lives in {home:?}"),
        };
        let mut layout = access.layout.clone();
        layout.offset += offset + access.shift(&bindings.args);
        Array { storage: storage.clone(), layout, dtype: buffer.dtype }
    };
    outputs.clear();
    outputs.extend(plan.outputs.iter().map(output));
    bindings.outputs = outputs;
}

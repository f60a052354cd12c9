//! What every backend does around the kernels of a plan: it checks their bounds, and finds memory for the results.

use std::sync::Arc;

use smallvec::SmallVec;

use super::derived::Derived;
use super::{Array, Bindings, Storage};
use crate::error::Result;
use crate::ir::plan::{Access, Buffer, Home, Plan};

/// The accesses whose bounds depend on the run, which are those of inputs and slices, with their extents.
pub(super) struct Bounds(Vec<(Access, (isize, isize))>);

impl Bounds {
    /// Checks now those of the plan's accesses that are the same in every run.
    pub fn of(plan: &Plan) -> Self {
        let all = plan.kernels.iter().flat_map(|kernel| {
            let stores = kernel.loops().iter().flat_map(|pass| &pass.stores).map(|(_, to)| to);
            kernel.reads().chain(stores).chain(kernel.call().into_iter().flat_map(|call| &call.outputs))
        });
        Self::new(all, &plan.buffers)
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

    pub fn check(&self, buffers: &[Buffer], bindings: &Bindings) {
        for (access, (low, high)) in &self.0 {
            let buffer = &buffers[access.buffer];
            let (len, offset) = match buffer.home {
                Home::Input(slot) => {
                    (bindings.input(slot).0.bytes() / buffer.dtype.size(), bindings.input(slot).1)
                }
                _ => (buffer.len, 0),
            };
            let offset = offset + access.shift(&bindings.args);
            assert!(offset + low >= 0 && offset + high < len as isize, "a kernel reaches outside a buffer");
        }
    }
}

pub(super) type Results = SmallVec<[Arc<Storage>; 2]>;

/// Memory for each result: its donor's if nothing else holds that, and otherwise from `allocate`.
pub(super) fn results(
    plan: &Plan,
    bindings: &mut Bindings,
    allocate: impl Fn(usize) -> Result<Storage>,
) -> Result<Results> {
    let mut results = SmallVec::new();
    for result in &plan.results {
        let bytes = result.len * result.dtype.size();
        let donated = result.donor.and_then(|slot| {
            let storage = bindings.inputs[slot].as_mut()?;
            Arc::get_mut(storage).filter(|storage| storage.can_hold(bytes))?.derived = Derived::default();
            Some(storage.clone())
        });
        results.push(donated.map_or_else(|| allocate(bytes).map(Arc::new), Ok)?);
    }
    Ok(results)
}

/// The outputs of a run that has filled `results`.
pub(super) fn outputs(plan: &Plan, bindings: &Bindings, results: &Results) -> Vec<Array> {
    let output = |access: &Access| {
        let buffer = &plan.buffers[access.buffer];
        let (storage, offset) = match buffer.home {
            Home::Input(slot) => bindings.input(slot),
            Home::Result(result) => (&results[result], 0),
            home => unreachable!("an output lives in {home:?}"),
        };
        let mut layout = access.layout.clone();
        layout.offset += offset + access.shift(&bindings.args);
        Array { storage: storage.clone(), layout, dtype: buffer.dtype }
    };
    plan.outputs.iter().map(output).collect()
}

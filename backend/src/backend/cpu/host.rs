//! Calls a user's kernel on copies, so that nothing that it keeps points into the arena.

use super::Frame;
use crate::backend::Array;
use crate::error::Result;
use crate::ir::plan::{Access, Call};
use crate::ir::with_element;
use crate::memory::try_with_capacity;

/// # Safety
/// See `Frame`.
pub(super) unsafe fn run(call: &Call, slot: usize, frame: &Frame) -> Result<()> {
    let copy = |from: &Access| {
        with_element!(frame.dtype(from), T => {
            let len = from.layout.len();
            let mut values = try_with_capacity(len)?;
            from.layout.coalesced().for_each_run(0, len, |start, stride, length| {
                // SAFETY: these are the addresses of the access's own elements.
                unsafe {
                    let first = frame.origin::<T>(from).offset(start);
                    match stride {
                        1 => values.extend_from_slice(std::slice::from_raw_parts(first, length)),
                        _ => values.extend((0..length as isize).map(|i| *first.offset(i * stride))),
                    }
                }
            });
            Ok(Array::from_vec(values, &from.layout.shape))
        })
    };
    let kernel = &frame.bindings.kernels[frame.args[slot].bits() as usize];
    let result = kernel(call.inputs.iter().map(copy).collect::<Result<_>>()?)?;
    let to = &call.outputs[0];
    assert_eq!(*result.layout(), to.layout);
    with_element!(frame.dtype(to), T => {
        let values = &result.elements::<T>()[..to.layout.len()];
        // SAFETY: the output is dense, has that many elements, and is this kernel's alone.
        unsafe { frame.origin::<T>(to).copy_from_nonoverlapping(values.as_ptr(), values.len()) };
    });
    Ok(())
}

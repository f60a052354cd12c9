//! Allocations on the host that give an error, and do not abort, when memory runs out.

use crate::backend::Device;
use crate::error::{Error, Result};

/// An empty vector with room for `len` elements, or an error where `Vec::with_capacity` would abort.
pub fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    if values.try_reserve_exact(len).is_err() {
        Device::cpu().release_memory();
        values
            .try_reserve_exact(len)
            .map_err(|_| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) })?;
    }
    Ok(values)
}

/// The same for `collect`.
pub fn try_collect<T>(values: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut collected = try_with_capacity(values.len())?;
    collected.extend(values);
    Ok(collected)
}

/// The same for `vec![0; len]`.
pub fn try_zeros<T: Clone + Default>(len: usize) -> Result<Vec<T>> {
    try_collect(std::iter::repeat_n(T::default(), len))
}

/// Fails unless `bytes` could be had now. For another crate's work, which aborts where they cannot.
pub fn check_room(bytes: usize) -> Result<()> {
    // Unused, the allocation would be optimized away.
    try_with_capacity::<u8>(bytes).map(|room| drop(std::hint::black_box(room)))
}

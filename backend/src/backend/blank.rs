//! Arrays that no plan makes: the memory of a KV cache, and a view of some rows.

use std::sync::Arc;

use super::{Array, Device, Storage};
use crate::error::Result;
use crate::ir::{DType, Layout};

impl Array {
    /// For floats that are written before they count. On the host they are zeros, and large ones take no memory until
    /// they are touched. On a GPU they are whatever was there.
    pub fn blank(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        assert!(dtype.is_float(), "any bits are a float");
        let layout = Layout::dense(shape);
        let bytes = layout.len().saturating_mul(dtype.size());
        let storage = match device.gpu() {
            Some(gpu) => Storage::on_gpu(gpu.allocate(bytes)?, bytes),
            None => Storage::zeroed(bytes)?,
        };
        Ok(Self { storage: Arc::new(storage), layout, dtype })
    }

    /// `len` of its first axis from `start` on, in the same memory.
    pub fn rows(mut self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.layout.shape[0]);
        self.layout.shape[0] = len;
        self.layout.offset += start as isize * self.layout.strides[0];
        self
    }
}

//! An operand of a call, seen as a batch of matrices.

use super::Frame;
use super::operands::Matrix;
use crate::ir::Layout;
use crate::ir::plan::Access;

/// The matrices that the last two axes of an access hold.
pub(super) struct Batched {
    access: Access,
    starts: Layout,
    pub rows: usize,
    pub cols: usize,
    pub strides: (isize, isize),
}

impl Batched {
    pub fn new(access: &Access) -> Self {
        let layout = &access.layout;
        let at = access.layout.rank() - 2;
        let rows = layout.shape[at];
        let cols = layout.shape[at + 1];
        // The stride of an axis of one element is ours to choose, and 1 opens the most routes.
        let stride = |axis: usize| if layout.shape[axis] == 1 { 1 } else { layout.strides[axis] };
        Self {
            access: access.clone(),
            starts: layout.leading(at).coalesced(),
            rows,
            cols,
            strides: (stride(at), stride(at + 1)),
        }
    }

    pub fn count(&self) -> usize {
        self.starts.len()
    }

    pub fn has_dense_rows(&self) -> bool {
        self.strides.1 == 1
    }

    pub fn matrix<T>(&self, frame: &Frame, index: usize) -> Matrix<T> {
        let start = frame.origin::<T>(&self.access).wrapping_offset(self.starts.address(index));
        Matrix { start, row_stride: self.strides.0, col_stride: self.strides.1 }
    }
}

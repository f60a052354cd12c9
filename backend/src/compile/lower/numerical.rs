//! Lowers FFTs and factorizations, whose kernels take each row or matrix as one slice.

use super::{Lowering, without_broadcast};
use crate::ir::plan::{Access, Routine};
use crate::ir::{Instr, Layout, Numerical};

impl Lowering {
    pub(super) fn numerical(&mut self, op: Numerical, inputs: &[Access], instr: &Instr) -> Access {
        let read = &inputs[..op.inputs_read()];
        let read: Vec<Access> = read.iter().map(|input| self.with_contiguous_items(input, op)).collect();
        self.call(Routine::Numerical(op), &read, instr)
    }

    /// The leading axes may have any strides, and an item that they repeat is copied only once.
    fn with_contiguous_items(&mut self, access: &Access, op: Numerical) -> Access {
        let shape = &access.layout.shape;
        let leading = shape.len() - op.item_rank();
        let item = Layout::from_axes(access.layout.axes().skip(leading), 0);
        if item.len() == 0 || (item.is_contiguous() && !self.is_generated(access)) {
            return access.clone();
        }
        let mut distinct = without_broadcast(access);
        distinct.layout.shape[leading..].copy_from_slice(&shape[leading..]);
        let copy = self.copy(&distinct);
        copy.with_layout(copy.layout.expand(shape))
    }
}

//! What a graph that is built once requires of a tensor that it is bound to later.

use crate::backend::Device;
use crate::graph::{Node, Weights};
use crate::ir::{DType, Dims, Encoding};
use crate::module::Slot;

/// The shape, the type and for quantized weights the encoding that a graph is built for.
pub(crate) struct Form {
    shape: Dims,
    dtype: DType,
    encoding: Option<Encoding>,
}

impl Form {
    pub fn of(node: &Node) -> Self {
        Self { shape: Dims::from_slice(node.shape()), dtype: node.dtype(), encoding: None }
    }

    pub fn of_slot(slot: &Slot) -> Self {
        let Weights { node, encoding } = slot.weights();
        Self { encoding, ..Self::of(&node) }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether `node` can stand where one of this form stood, in a graph that runs on `device`.
    pub fn admits(&self, node: &Node, device: Device) -> bool {
        self.shape[..] == *node.shape()
            && self.dtype == node.dtype()
            && node.device().unwrap_or(device) == device
    }

    /// The same for the weights in `slot`.
    pub fn admits_slot(&self, slot: &Slot, device: Device) -> bool {
        let Weights { node, encoding } = slot.weights();
        encoding == self.encoding && self.admits(&node, device)
    }
}

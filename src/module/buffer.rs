//! Tensors that belong to a model but have no gradient, and the updates that a forward pass asks for.

use std::fmt;

use super::{Item, Module, Param, Visitor};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::Op;
use crate::shape::Shape;
use crate::tensor::{Tensor, TensorOf, raw, shape_error};

/// An f32 tensor that is saved, loaded and moved with its model, but has no gradient: running statistics, say.
pub struct Buffer<S>(Param<S>);

impl<S: Shape> Buffer<S> {
    /// A buffer that starts as `value`.
    pub fn new(value: Tensor<S>) -> Self {
        Self(Param::new(value))
    }

    /// The current value.
    pub fn tensor(&self) -> Tensor<S> {
        let tensor = self.0.tensor();
        self.0.slot().watchers.note_buffer_read(self.0.slot().id, tensor.node());
        tensor
    }

    /// Evaluates `value` and makes it the buffer's.
    ///
    /// # Errors
    /// As for [`Param::set`].
    pub fn set(&mut self, value: &impl TensorOf<S>) -> Result<()> {
        self.0.set(value)
    }

    /// Asks that the buffer move `share` of the way to `value`.
    ///
    /// Inside [`value_and_grad`](crate::value_and_grad) of its model, the request travels in the gradients and is
    /// carried out by the step that takes them, so a refused step applies none. Elsewhere it does nothing.
    ///
    /// On a thread other than the closure's, it counts if the loss comes from the same work: if it uses a tensor that
    /// went into `value` and was built since the closure began, or the buffer as this thread read it beside the request.
    ///
    /// # Panics
    /// If `value` has other run-time sizes.
    #[track_caller]
    pub fn blend(&self, value: &impl TensorOf<S>, share: f64) {
        let value = value.tensor();
        let slot = self.0.slot();
        let own = slot.node();
        if own.shape() != value.node().shape() {
            let problem = format_args!("the buffer has the shape {:?}, the value {}", own.shape(), value.raw);
            shape_error::report::<()>(raw::fail("blend", problem));
            return;
        }
        slot.watchers.request(&BufferUpdate { slot: slot.id, toward: value.node().then(Op::Detach), share });
    }
}

impl<S> Clone for Buffer<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[diagnostic::do_not_recommend]
impl<S: Shape> Module for Buffer<S> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.item(Item::Buffer(self.0.slot()));
    }
}

impl<S: Shape> fmt::Debug for Buffer<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer {:?}", self.0.slot().lock().shape())
    }
}

/// One request to a buffer.
#[derive(Clone)]
pub(crate) struct BufferUpdate {
    pub slot: u64,
    pub toward: Node,
    share: f64,
}

impl BufferUpdate {
    pub fn applied_to(&self, old: &Node) -> Node {
        old.mul(old.number(1.0 - self.share)).add(self.toward.mul(old.number(self.share)))
    }
}

//! Losses whose operands are checked at run time.

use super::OpPlugin;
use crate::error::Result;
use crate::ir::Element;
use crate::shape::Shape;
use crate::tensor::{DynTensor, Tensor};

/// A loss for a [`Registry`](super::Registry).
#[derive(Clone)]
pub struct LossPlugin(OpPlugin);

impl LossPlugin {
    /// From a function of a prediction and a target that gives a mean over the batch. Its shapes may be typed, and
    /// the target may be [of any element type](super::Operands).
    pub fn new<S: Shape, R: Shape, T: Element>(
        loss: impl Fn(&Tensor<S>, &Tensor<R, T>) -> Tensor<()> + Send + Sync + 'static,
    ) -> Self {
        Self(OpPlugin::new(move |(prediction, target): &(_, _)| loss(prediction, target)))
    }

    /// Builds the loss.
    ///
    /// # Errors
    /// If the shapes do not fit it.
    pub fn forward(&self, prediction: &DynTensor, target: &DynTensor) -> Result<Tensor<()>> {
        self.0.forward(&[prediction, target])?.typed()
    }
}

//! Losses whose operands are checked at run time.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::{Config, OpPlugin};
use crate::error::{Error, Result};
use crate::ir::Element;
use crate::shape::Shape;
use crate::tensor::{DynTensor, Tensor, shape_error};

/// A loss for a [`Registry`](super::Registry).
#[derive(Clone)]
pub struct LossPlugin {
    op: OpPlugin,
    /// `None` if it has no settings.
    build: Option<Arc<dyn Fn(&Config) -> Result<Self> + Send + Sync>>,
}

crate::opaque::debug_as_name!([] LossPlugin);

impl LossPlugin {
    /// From a function of a prediction and a target that gives a mean over the batch. Its shapes may be typed, and
    /// the target may be [of any element type](super::Operands).
    pub fn new<S: Shape, R: Shape, T: Element>(
        loss: impl Fn(&Tensor<S>, &Tensor<R, T>) -> Tensor<()> + Send + Sync + 'static,
    ) -> Self {
        Self { op: OpPlugin::new(move |(prediction, target): &(_, _)| loss(prediction, target)), build: None }
    }

    /// A loss with settings, which `build` makes into one without. By its name alone, it has the default ones.
    pub fn with_settings<C: DeserializeOwned + Default>(
        build: impl Fn(C) -> Self + Send + Sync + 'static,
    ) -> Self {
        Self {
            op: build(C::default()).op,
            build: Some(Arc::new(move |settings| settings.parse().map(&build))),
        }
    }

    pub(super) fn configured(&self, settings: &Config) -> Result<Self> {
        match &self.build {
            Some(build) => shape_error::attempt(|| build(settings)).map_err(Error::model_failed).flatten(),
            None => settings.parse().map(|()| self.clone()),
        }
    }

    /// Builds the loss.
    ///
    /// # Errors
    /// If the shapes do not fit it.
    pub fn forward(&self, prediction: &DynTensor, target: &DynTensor) -> Result<Tensor<()>> {
        self.op.forward(&[prediction, target])?.typed()
    }
}

//! Layers from configs.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::{Config, Operands, Registry};
use crate::error::{Error, Result};
use crate::ir::Element;
use crate::module::{Module, Visitor};
use crate::shape::Shape;
use crate::tensor::{DynTensor, Rng, Tensor};

/// What a layer's constructor is told.
#[non_exhaustive]
pub struct LayerContext<'a> {
    /// The sizes of one example as it reaches this layer, without the batch.
    pub input: &'a [usize],
    /// For its weights.
    pub rng: &'a mut Rng,
    /// For the ops that it uses by name.
    pub registry: &'a Registry,
}

crate::opaque::debug_as_name!([] LayerContext<'_>);

impl LayerContext<'_> {
    /// The size of the input's last axis.
    ///
    /// # Errors
    /// If an example is a single number.
    pub fn features(&self) -> Result<usize> {
        self.input
            .last()
            .copied()
            .ok_or_else(|| Error::invalid_input("it needs an axis of features, but the input is [batch]"))
    }
}

pub(super) trait Layer: Module + Send + Sync {
    fn run(&self, input: &DynTensor) -> Result<DynTensor>;
}

type Forward<M> = Arc<dyn Fn(&M, &DynTensor) -> Result<DynTensor> + Send + Sync>;

struct Adapted<M>(M, Forward<M>);

impl<M: Module> Module for Adapted<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.0.visit(visitor);
    }
}

impl<M: Module + Send + Sync> Layer for Adapted<M> {
    fn run(&self, input: &DynTensor) -> Result<DynTensor> {
        self.1(&self.0, input)
    }
}

type Build = dyn Fn(&Config, &mut LayerContext) -> Result<Box<dyn Layer>> + Send + Sync;

/// A kind of layer for a [`Registry`].
#[derive(Clone)]
pub struct LayerPlugin(pub(super) Arc<Build>);

crate::opaque::debug_as_name!([] LayerPlugin);

impl LayerPlugin {
    /// From a constructor of any module, and its forward pass.
    ///
    /// The constructor takes the config's fields as a type that serde can read, or as `()` if there are none. The
    /// forward pass may be typed, with a run-time dim for the batch; shapes are checked when a network is built.
    pub fn new<C, M, S, T, R>(
        build: impl Fn(C, &mut LayerContext) -> Result<M> + Send + Sync + 'static,
        forward: impl Fn(&M, &Tensor<S, T>) -> Tensor<R> + Send + Sync + 'static,
    ) -> Self
    where
        C: DeserializeOwned,
        M: Module + Send + Sync + 'static,
        S: Shape,
        T: Element,
        R: Shape,
    {
        let forward: Forward<M> =
            Arc::new(move |module, x| Ok(forward(module, &Tensor::from_dyn(&[x])?).into_dyn()));
        Self(Arc::new(move |settings, context| {
            Ok(Box::new(Adapted(build(settings.parse()?, context)?, forward.clone())))
        }))
    }
}

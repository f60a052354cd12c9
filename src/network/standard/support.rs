//! What the standard layers share. They are those of `nn` over run-time dims, and an input's size follows from the
//! layer before.

use std::num::NonZero;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::network::{LayerContext, LayerPlugin, Table};
use crate::shape::{Dim, Dyn, Size};
use crate::tensor::DynTensor;
use crate::{Forward, Module};

pub(super) type Positive = NonZero<usize>;

pub(super) fn size(size: Positive) -> Size<Dyn> {
    Dyn::size(size.get())
}

pub(super) fn width(context: &LayerContext) -> Result<Size<Dyn>> {
    context.features().map(Dyn::size)
}

/// The channels of examples with any number of further axes. Without an axis it is 0, which the layer's trial refuses.
pub(super) fn first_axis(context: &LayerContext) -> Size<Dyn> {
    Dyn::size(context.input.first().copied().unwrap_or(0))
}

/// The channels of examples that have `positions` more axes.
pub(super) fn channels(context: &LayerContext, positions: usize) -> Result<usize> {
    match context.input {
        [channels, others @ ..] if others.len() == positions => Ok(*channels),
        other => {
            let axes = [
                "[channels]",
                "[channels, length]",
                "[channels, height, width]",
                "[channels, depth, height, width]",
            ][positions];
            Err(Error::invalid_input(format!("it takes examples of {axes}, but is given {other:?}")))
        }
    }
}

pub(super) fn plugin<C: DeserializeOwned, M>(
    build: impl Fn(C, &mut LayerContext) -> Result<M> + Send + Sync + 'static,
) -> LayerPlugin
where
    M: Module + Forward<DynTensor, Output = DynTensor> + Send + Sync + 'static,
{
    LayerPlugin::new(build, M::forward)
}

pub(super) fn add_each(layers: &mut Table<LayerPlugin>, all: Vec<(&str, LayerPlugin)>) -> Result<()> {
    for (name, layer) in all {
        layers.add(name, layer)?;
    }
    Ok(())
}

/// A struct that refuses unknown fields, and so lists the known ones.
macro_rules! settings {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        struct $name { $($field: $type),* }
    )*};
}
pub(super) use settings;

/// Applies the settings `init` and `bias`.
macro_rules! finished {
    ($layer:expr, $settings:ident, $context:ident) => {{
        let mut layer = $layer;
        if let Some(init) = $settings.init {
            layer = layer.init(init, $context.rng);
        }
        Ok(if $settings.bias == Some(false) { layer.without_bias() } else { layer })
    }};
}
pub(super) use finished;

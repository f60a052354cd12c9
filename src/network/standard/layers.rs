//! The layers of `nn` over run-time dims, and their settings. An input's size follows from the layer before.

use std::num::NonZero;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::ir::Pool;
use crate::network::limits::{MAX_DECODER_LAYERS, check_example, check_layers};
use crate::network::{LayerContext, LayerPlugin, OpPlugin, Table};
use crate::nn::*;
use crate::shape::describe::Settings;
use crate::shape::{Dim, Dyn, Size, Sizes};
use crate::tensor::{DynTensor, raw};
use crate::{Forward, Module};

type Positive = NonZero<usize>;

fn size(size: Positive) -> Size<Dyn> {
    Dyn::size(size.get())
}

fn width(context: &LayerContext) -> Result<Size<Dyn>> {
    context.features().map(Dyn::size)
}

/// The channels of examples that have `positions` more axes.
fn channels(context: &LayerContext, positions: usize) -> Result<usize> {
    match context.input {
        [channels, others @ ..] if others.len() == positions => Ok(*channels),
        other => {
            let axes = ["[channels]", "[channels, length]", "[channels, height, width]"][positions];
            Err(Error::custom(format!("it takes examples of {axes}, but is given {other:?}")))
        }
    }
}

fn plugin<C: DeserializeOwned, M>(
    build: impl Fn(C, &mut LayerContext) -> Result<M> + Send + Sync + 'static,
) -> LayerPlugin
where
    M: Module + Forward<DynTensor, Output = DynTensor> + Send + Sync + 'static,
{
    LayerPlugin::new(build, M::forward)
}

/// A layer without parameters, whose settings are all there is to it.
#[derive(Module)]
struct Plain<C>(#[module(skip)] C);

/// A struct that refuses unknown fields, and so lists the known ones.
macro_rules! settings {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct $name { $($field: $type),* }
    )*};
}

settings! {
    LinearSettings { inputs: Option<usize>, outputs: Positive, bias: Option<bool>, init: Option<Init> }
    ConvSettings {
        inputs: Option<usize>, outputs: Positive, kernel: Positive, stride: Option<usize>, padding: Option<u16>,
        dilation: Option<usize>, bias: Option<bool>, init: Option<Init>
    }
    PoolSettings { kernel: usize, stride: Option<usize>, padding: Option<u8> }
    NormSettings { eps: Option<f64> }
    BatchNormSettings { eps: Option<f64>, momentum: Option<f64> }
    DropoutSettings { rate: f64 }
    EmbeddingSettings { ids: Positive, width: Positive }
    PositionSettings { context: Option<usize> }
    AttentionSettings { heads: Positive }
    FeedForwardSettings { hidden: Positive }
    BlockSettings { heads: Positive, hidden: Positive, dropout: Option<f64> }
    DecoderSettings { layers: usize, heads: Positive, hidden: Positive, dropout: Option<f64> }
    ReshapeSettings { sizes: Vec<usize> }
    OpSettings { name: String }
}

/// Applies the settings `init` and `bias`.
macro_rules! finished {
    ($layer:expr, $settings:ident, $context:ident) => {{
        let layer = $settings.init.into_iter().fold($layer, |layer, init| layer.init(init, $context.rng));
        Ok(if $settings.bias == Some(false) { layer.without_bias() } else { layer })
    }};
}

impl ConvSettings {
    fn inputs(&self, context: &LayerContext, positions: usize) -> Result<Size<Dyn>> {
        channels(context, positions).map(|found| Dyn::size(self.inputs.unwrap_or(found)))
    }

    fn window(&self) -> DynWindow {
        DynWindow::new(self.stride.unwrap_or(1), self.padding.unwrap_or(0).into(), self.dilation.unwrap_or(1))
    }
}

fn eps(eps: Option<f64>) -> Result<f64> {
    let eps = eps.unwrap_or(1e-5);
    Error::check_not_negative("eps", eps).map(|()| eps)
}

fn pool(name: &'static str, pool: Pool, positions: usize) -> LayerPlugin {
    let build = move |settings: PoolSettings, context: &mut LayerContext| {
        channels(context, positions).map(|_| Plain(settings))
    };
    LayerPlugin::new(build, move |Plain(PoolSettings { kernel, stride, padding }), x: &DynTensor| {
        let (stride, padding) = (stride.unwrap_or(*kernel), padding.unwrap_or(0).into());
        DynTensor::checked(x.raw.pool(
            name,
            pool,
            &vec![*kernel; positions],
            &vec![Settings::new(stride, padding, 1); positions],
        ))
    })
}

fn reshape(Plain(ReshapeSettings { sizes }): &Plain<ReshapeSettings>, x: &DynTensor) -> DynTensor {
    x.reshape_sized(Sizes::any([&[x.size::<0>().get()], &sizes[..]].concat()))
}

fn apply(Plain(op): &Plain<OpPlugin>, x: &DynTensor) -> DynTensor {
    op.forward(&[x]).unwrap_or_else(|error| DynTensor::checked(raw::fail("the op does not fit", error)))
}

pub(super) fn add_all(layers: &mut Table<LayerPlugin>) -> Result<()> {
    let all = [
        (
            "linear",
            plugin(|it: LinearSettings, at| {
                let inputs = Dyn::size(it.inputs.unwrap_or(at.features()?));
                finished!(Dense::new_sized(inputs, size(it.outputs), at.rng), it, at)
            }),
        ),
        (
            "conv1d",
            plugin(|it: ConvSettings, at| {
                let (inputs, kernel) = (it.inputs(at, 1)?, size(it.kernel));
                finished!(
                    Convolution1d::new_sized(inputs, size(it.outputs), kernel, it.window(), at.rng),
                    it,
                    at
                )
            }),
        ),
        (
            "conv2d",
            plugin(|it: ConvSettings, at| {
                let (inputs, kernel) = (it.inputs(at, 2)?, size(it.kernel));
                finished!(
                    Convolution2d::new_sized(inputs, size(it.outputs), kernel, kernel, it.window(), at.rng),
                    it,
                    at
                )
            }),
        ),
        ("max_pool1d", pool("max_pool1d", Pool::Max, 1)),
        ("max_pool2d", pool("max_pool2d", Pool::Max, 2)),
        ("avg_pool1d", pool("avg_pool1d", Pool::Average, 1)),
        ("avg_pool2d", pool("avg_pool2d", Pool::Average, 2)),
        ("global_avg_pool2d", plugin(|(), at| channels(at, 2).map(|_| GlobalAvgPool2d))),
        ("flatten", plugin(|(), _| Ok(Flatten::<Dyn>::new()))),
        (
            "reshape",
            LayerPlugin::new(|it: ReshapeSettings, _| check_example(&it.sizes).map(|()| Plain(it)), reshape),
        ),
        ("layer_norm", plugin(|it: NormSettings, at| Ok(LayerNorm::new_sized(width(at)?).eps(eps(it.eps)?)))),
        ("rms_norm", plugin(|it: NormSettings, at| Ok(RmsNorm::new_sized(width(at)?).eps(eps(it.eps)?)))),
        (
            "batch_norm",
            plugin(|it: BatchNormSettings, at| {
                let norm =
                    BatchNorm::new_sized(Dyn::size(at.input.first().copied().unwrap_or(0))).eps(eps(it.eps)?);
                Ok(it.momentum.into_iter().fold(norm, BatchNorm::momentum))
            }),
        ),
        ("dropout", plugin(|it: DropoutSettings, at| Ok(Dropout::new(it.rate, at.rng)))),
        (
            "embedding",
            LayerPlugin::new(
                |it: EmbeddingSettings, at| Ok(Embedding::new_sized(size(it.ids), size(it.width), at.rng)),
                |layer, ids: &DynTensor<i64>| layer.forward(ids),
            ),
        ),
        (
            "learned_positions",
            plugin(|it: PositionSettings, at| {
                let length = it.context.or(at.input.iter().nth_back(1).copied()).unwrap_or(0);
                Ok(LearnedPositions::new_sized(Dyn::size(length), sequence_width(at)?, at.rng))
            }),
        ),
        (
            "self_attention",
            LayerPlugin::new(
                |it: AttentionSettings, at| {
                    Ok(CrossAttention::new_sized(sequence_width(at)?, size(it.heads), width(at)?, at.rng))
                },
                |layer, x: &DynTensor| layer.forward(x, x),
            ),
        ),
        (
            "causal_self_attention",
            plugin(|it: AttentionSettings, at| {
                Ok(CausalSelfAttention::new_sized(sequence_width(at)?, size(it.heads), at.rng))
            }),
        ),
        (
            "feed_forward",
            plugin(|it: FeedForwardSettings, at| {
                Ok(FeedForward::new_sized(width(at)?, size(it.hidden), at.rng))
            }),
        ),
        (
            "decoder_block",
            plugin(|it: BlockSettings, at| {
                let dropout = it.dropout.unwrap_or(0.0);
                Ok(DecoderBlock::new_sized(
                    sequence_width(at)?,
                    size(it.heads),
                    size(it.hidden),
                    dropout,
                    at.rng,
                ))
            }),
        ),
        (
            "decoder",
            plugin(|it: DecoderSettings, at| {
                check_layers(it.layers, MAX_DECODER_LAYERS)?;
                Ok(Decoder::new_sized(
                    sequence_width(at)?,
                    size(it.heads),
                    size(it.hidden),
                    it.layers,
                    it.dropout.unwrap_or(0.0),
                    at.rng,
                ))
            }),
        ),
        ("relu", plugin(|(), _| Ok(Relu))),
        ("gelu", plugin(|(), _| Ok(Gelu))),
        ("gelu_tanh", plugin(|(), _| Ok(GeluTanh))),
        ("silu", plugin(|(), _| Ok(Silu))),
        ("sigmoid", plugin(|(), _| Ok(Sigmoid))),
        ("tanh", plugin(|(), _| Ok(Tanh))),
        ("softplus", plugin(|(), _| Ok(Softplus))),
        ("softmax", plugin(|(), at| at.features().map(|_| Softmax))),
        ("log_softmax", plugin(|(), at| at.features().map(|_| LogSoftmax))),
        (
            "op",
            LayerPlugin::new(
                |it: OpSettings, at| {
                    at.features().and_then(|_| at.registry.ops.get(&it.name)).cloned().map(Plain)
                },
                apply,
            ),
        ),
    ];
    all.into_iter().try_for_each(|(name, layer)| layers.add(name, layer))
}

/// Without a length, attention would take the batch for one, and mix the examples.
fn sequence_width(context: &LayerContext) -> Result<Size<Dyn>> {
    match context.input {
        [.., _, width] => Ok(Dyn::size(*width)),
        other => Err(Error::custom(format!("it takes examples of [length, width], but is given {other:?}"))),
    }
}

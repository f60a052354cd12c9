//! Layers for examples of `[length, width]`: the parts of transformers, and recurrent layers.

use super::support::{Positive, add_each, plugin, settings, size, width};
use crate::error::{Error, Result};
use crate::module::{Module, Visitor};
use crate::network::limits::{MAX_STACKED_LAYERS, check_layers};
use crate::network::{LayerContext, LayerPlugin, Table};
use crate::nn::*;
use crate::shape::{Dim, Dyn, Size};
use crate::tensor::DynTensor;

settings! {
    PositionSettings { context: Option<usize> }
    AttentionSettings { heads: Positive }
    FeedForwardSettings { hidden: Positive }
    BlockSettings { heads: Positive, hidden: Positive, dropout: Option<f64> }
    EncoderSettings { heads: Positive, hidden: Positive, dropout: Option<f64>, post_norm: Option<bool> }
    DecoderSettings { layers: usize, heads: Positive, hidden: Positive, dropout: Option<f64> }
    RecurrentSettings {
        hidden: Positive, layers: Option<Positive>, bidirectional: Option<bool>, dropout: Option<f64>, last: Option<bool>
    }
}

/// Without a length, attention would take the batch for one, and mix the examples.
fn sequence_width(context: &LayerContext) -> Result<Size<Dyn>> {
    match context.input {
        [.., _, width] => Ok(Dyn::size(*width)),
        other => {
            Err(Error::invalid_input(format!("it takes examples of [length, width], but is given {other:?}")))
        }
    }
}

fn encoder_block(
    settings: EncoderSettings,
    context: &mut LayerContext,
) -> Result<EncoderBlock<Dyn, Dyn, Dyn>> {
    let (heads, hidden) = (size(settings.heads), size(settings.hidden));
    let dropout = settings.dropout.unwrap_or(0.0);
    let block = EncoderBlock::new_sized(sequence_width(context)?, heads, hidden, dropout, context.rng);
    Ok(if settings.post_norm == Some(true) { block.post_norm() } else { block })
}

/// An LSTM or a GRU, whose directions a config chooses.
trait Recurrent: Module + Send + Sync {
    /// The outputs, and the last hidden state of each layer and direction.
    fn outputs_and_states(&self, x: &DynTensor) -> (DynTensor, Vec<DynTensor>);
}

struct RecurrentLayer {
    layer: Box<dyn Recurrent>,
    is_bidirectional: bool,
    gives_last_state: bool,
}

#[diagnostic::do_not_recommend]
impl Module for RecurrentLayer {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.layer.visit(visitor);
    }
}

impl RecurrentLayer {
    fn forward(&self, x: &DynTensor) -> DynTensor {
        let (outputs, states) = self.layer.outputs_and_states(x);
        match &states[..] {
            [.., forwards, backwards] if self.gives_last_state && self.is_bidirectional => {
                forwards.cat::<-1, _>(backwards)
            }
            [.., last] if self.gives_last_state => last.clone(),
            _ => outputs,
        }
    }
}

macro_rules! recurrent_layers {
    ($($build:ident = $layer:ident;)*) => {$(
        impl<D: Directions> Recurrent for $layer<Dyn, Dyn, D>
        where
            Self: Send + Sync,
        {
            fn outputs_and_states(&self, x: &DynTensor) -> (DynTensor, Vec<DynTensor>) {
                let (outputs, state) = self.run(x, None, None);
                (outputs, state.hidden)
            }
        }

        fn $build(settings: RecurrentSettings, context: &mut LayerContext) -> Result<RecurrentLayer> {
            fn with_directions<D: Directions>(settings: &RecurrentSettings, context: &mut LayerContext) -> Result<$layer<Dyn, Dyn, D>> {
                let layers = settings.layers.map_or(1, Positive::get);
                check_layers(layers, MAX_STACKED_LAYERS)?;
                let mut layer = $layer::new_sized(sequence_width(context)?, size(settings.hidden), layers, context.rng);
                if let Some(rate) = settings.dropout {
                    layer = layer.dropout(rate, context.rng);
                }
                Ok(layer)
            }
            let is_bidirectional = settings.bidirectional == Some(true);
            let layer: Box<dyn Recurrent> = if is_bidirectional {
                Box::new(with_directions::<Bidirectional>(&settings, context)?)
            } else {
                Box::new(with_directions::<Forwards>(&settings, context)?)
            };
            Ok(RecurrentLayer { layer, is_bidirectional, gives_last_state: settings.last == Some(true) })
        }
    )*};
}
recurrent_layers! {
    lstm = Lstm;
    gru = Gru;
}

pub(super) fn add_all(layers: &mut Table<LayerPlugin>) -> Result<()> {
    let all = vec![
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
            "swiglu",
            plugin(|it: FeedForwardSettings, at| Ok(SwiGlu::new_sized(width(at)?, size(it.hidden), at.rng))),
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
                check_layers(it.layers, MAX_STACKED_LAYERS)?;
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
        ("encoder_block", plugin(encoder_block)),
        ("lstm", LayerPlugin::new(lstm, RecurrentLayer::forward)),
        ("gru", LayerPlugin::new(gru, RecurrentLayer::forward)),
    ];
    add_each(layers, all)
}

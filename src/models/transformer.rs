//! What BERT, ViT, T5 and Whisper share: reading their blocks from a config, and running a stack of them.

use super::dims::{Batch, HiddenSize, Seq};
use super::fields::Fields;
use super::limits;
use crate::io::Config;
use crate::nn::{
    Activation, AttentionConfig, BlockNames, Cache, KeysAndValues, MlpConfig, Norm, TransformerBlock,
};
use crate::prelude::*;

pub(super) type States = Tensor<shape![Batch, Seq, HiddenSize]>;
pub(super) type Block = TransformerBlock<HiddenSize>;
/// Some models have a bias and some have lengths, and all share these functions.
pub(super) type Options = AttentionOptions<Any, Any, Any>;

/// GELU, unless `field` names another.
pub(super) fn activation(config: &Config, field: &str) -> Result<Activation> {
    let name = config.or(field, "gelu".to_owned())?;
    Activation::from_name(&name)
        .ok_or_else(|| config.error(format_args!("`{field}` is {name:?}, which is not implemented")))
}

pub(super) fn dropout_rate(config: &Config, field: &str, default: f64) -> Result<f64> {
    config.number(field, Some(default), 0.0..=1.0)
}

/// A generator for the seeds of dropout that takes nothing from `rng`, so that a seed's weights do not depend on them.
pub(super) fn dropout_seeds(rng: &Rng) -> Rng {
    Rng::new(!rng.clone().next_u64())
}

/// A model from `new` is in evaluation mode like a loaded one, so that it generates without dropout.
pub(super) fn evaluating<M: Module>(mut model: M) -> M {
    model.set_training(false);
    model
}

/// The rates of dropout within a block.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rates {
    /// On the softmax's weights.
    pub attention: f64,
    /// On the MLP's intermediate features.
    pub activation: f64,
    /// On what the layers add to the residual.
    pub residual: f64,
    /// Whether that is only what the MLP adds.
    pub is_residual_of_mlp_only: bool,
}

/// Describes the blocks of a stack.
#[derive(Clone, Debug)]
pub(super) struct BlockConfig {
    pub names: BlockNames,
    pub hidden_size: Size<HiddenSize>,
    /// Each norm is a copy of this one.
    pub norm: Norm<HiddenSize>,
    pub is_pre_norm: bool,
    pub attention: AttentionConfig,
    pub cross_attention: Option<AttentionConfig>,
    pub mlp: MlpConfig,
    pub dropout: Rates,
}

/// The fields of a config that describe a block.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockFields<'a> {
    pub hidden_size: &'a str,
    pub heads: &'a str,
    pub intermediate_size: &'a str,
    pub activation: &'a str,
}

impl BlockFields<'_> {
    pub const BERT: Self = Self {
        hidden_size: "hidden_size",
        heads: "num_attention_heads",
        intermediate_size: "intermediate_size",
        activation: "hidden_act",
    };
}

impl BlockConfig {
    /// As in BERT: with heads that split the hidden size, all biases, and layer norms last. It has no dropout.
    pub fn read(config: &Config, names: BlockNames, fields: BlockFields) -> Result<Self> {
        let hidden_size = config.size::<HiddenSize>(fields.hidden_size, limits::HIDDEN_SIZE)?;
        let splits = |&heads: &usize| heads <= limits::HEADS && hidden_size.get().is_multiple_of(heads);
        let heads =
            config.checked(fields.heads, None, &format!("a divisor of {}", hidden_size.get()), splits)?;
        let intermediate_size =
            config.number(fields.intermediate_size, None, 1..=limits::INTERMEDIATE_SIZE)?;
        Ok(Self {
            names,
            hidden_size,
            norm: LayerNorm::new_sized(hidden_size).eps(config.eps("layer_norm_eps", 1e-12)?).into(),
            is_pre_norm: false,
            attention: AttentionConfig::new(heads, Dyn::size(hidden_size.get() / heads)),
            cross_attention: None,
            mlp: MlpConfig::new(intermediate_size, activation(config, fields.activation)?),
            dropout: Rates::default(),
        })
    }

    pub fn build(&self, count: usize, rng: &mut Rng) -> Vec<Block> {
        (0..count).map(|_| self.block(rng)).collect()
    }

    fn block(&self, rng: &mut Rng) -> Block {
        let (rates, seeds) = (self.dropout, &mut dropout_seeds(rng));
        let mut attention =
            |config: AttentionConfig| config.build(self.hidden_size, rng).dropout(rates.attention, seeds);
        let self_attention = attention(self.attention);
        let cross_attention = self.cross_attention.map(attention);
        let mlp = self.mlp.build(self.hidden_size, rng).dropout(rates.activation, seeds);

        let mut block = TransformerBlock::new(self.norm.clone(), self_attention, mlp).named(self.names);
        if let Some(cross_attention) = cross_attention {
            block = block.cross_attention(cross_attention);
        }
        if !self.is_pre_norm {
            block = block.post_norm();
        }
        if rates.is_residual_of_mlp_only {
            block.mlp_dropout(rates.residual, seeds)
        } else {
            block.dropout(rates.residual, seeds)
        }
    }
}

/// What a block's cross-attention needs of the encoder's states. It is computed once for all that is decoded from them.
pub(super) struct Memory {
    source: KeysAndValues<shape![Batch]>,
    options: Options,
}

impl Memory {
    /// Sequences in a row may share a source, as beams do. Its keys are then read once, by all their tokens as one sequence.
    fn attend(&self, block: &Block, x: &States) -> States {
        let (sources, batch) = (self.source.keys().size::<0>().get(), x.size::<0>().get());
        if batch <= sources || !batch.is_multiple_of(sources) {
            return block.cross_attend(x, &self.source, &self.options);
        }
        let len = Seq::size(batch / sources * x.size::<1>().get());
        let by_source = x.clone().into_dyn().reshape_sized(sizes![Batch::size(sources), len, x.size::<2>()]);
        block.cross_attend(&by_source, &self.source, &self.options).into_dyn().reshape_sized(x.sizes())
    }

    /// Evaluates all in one plan.
    pub fn eval(memories: &[Self]) -> Result<()> {
        let tensors = |memory: &Self| [memory.source.keys().clone(), memory.source.values().clone()];
        eval(memories.iter().map(tensors).collect::<Vec<_>>())
    }
}

pub(super) fn encode(blocks: &[Block], mut x: States, options: &Options) -> States {
    for block in blocks {
        x = block.feed_forward(&block.attend(&x, None, options, None));
    }
    x
}

/// For each of a decoder's blocks. `options` are those of the attention to `encoded`.
pub(super) fn remember(blocks: &[Block], encoded: &States, options: &Options) -> Vec<Memory> {
    let memory = |block: &Block| Memory { source: block.keys_and_values(encoded), options: options.clone() };
    blocks.iter().map(memory).collect()
}

pub(super) fn decode(
    blocks: &[Block],
    mut x: States,
    options: &Options,
    memories: &[Memory],
    cache: &mut Cache,
) -> States {
    for (layer, (block, memory)) in blocks.iter().zip(memories).enumerate() {
        x = block.attend(&x, None, options, cache.layer(layer));
        x = memory.attend(block, &x);
        x = block.feed_forward(&x);
    }
    x
}

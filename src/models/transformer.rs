//! The block of BERT, ViT, T5 and Whisper. They differ in a few options, and in what their files call its parts.

use super::dims::{Batch, HiddenSize, Seq};
use super::fields::Fields;
use crate::network::Config;
use crate::prelude::*;
use crate::{AttentionOptions, Visitor};

dim!(pub Heads, pub HeadWidth);
dim!(Hidden, Source);

pub(super) type States = Tensor<shape![Batch, Seq, HiddenSize]>;
type Inner = Prod<Heads, HeadWidth>;
type ByHead<Length = Seq> = Tensor<shape![Batch, Heads, Length, HeadWidth]>;

#[derive(Clone, Copy, Debug)]
pub(super) enum Activation {
    Gelu,
    GeluTanh,
    Relu,
    Silu,
}

impl Activation {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "gelu" => Some(Self::Gelu),
            "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Some(Self::GeluTanh),
            "relu" => Some(Self::Relu),
            "silu" | "swish" => Some(Self::Silu),
            _ => None,
        }
    }

    /// GELU, unless `field` names another.
    pub fn of(config: &Config, field: &str) -> Result<Self> {
        let name = config.or(field, "gelu".to_owned())?;
        Self::named(&name)
            .ok_or_else(|| config.error(format_args!("`{field}` is {name:?}, which is not implemented")))
    }

    pub fn apply<S: Shape>(self, x: &Tensor<S>) -> Tensor<S> {
        match self {
            Self::Gelu => x.gelu(),
            Self::GeluTanh => x.gelu_tanh(),
            Self::Relu => x.relu(),
            Self::Silu => x.silu(),
        }
    }
}

/// The paths of an attention's parts within a block.
#[derive(Debug)]
pub(super) struct AttentionNames {
    pub query_key_value: [&'static str; 3],
    pub out: &'static str,
    pub norm: &'static str,
}

#[derive(Debug)]
pub(super) struct Names {
    pub attention: AttentionNames,
    /// `None` for a block that attends to nothing else.
    pub cross_attention: Option<AttentionNames>,
    /// `None` for an MLP without one.
    pub gate: Option<&'static str>,
    pub up: &'static str,
    pub down: &'static str,
    pub mlp_norm: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Style {
    pub names: &'static Names,
    pub width: Size<HiddenSize>,
    pub heads: Size<Heads>,
    pub head_width: Size<HeadWidth>,
    pub hidden: usize,
    pub activation: Activation,
    pub eps: f64,
    pub has_rms_norms: bool,
    /// Otherwise a norm follows each residual sum.
    pub is_norm_first: bool,
    pub query_key_value_biases: [bool; 3],
    pub has_other_biases: bool,
}

impl Style {
    /// As in BERT: with heads that split the width, all biases, and layer norms last. The fields are those of the width, the
    /// heads and the MLP's features.
    pub fn of(config: &Config, names: &'static Names, [width, heads, hidden]: [&str; 3]) -> Result<Self> {
        let width = config.size::<HiddenSize>(width, super::limits::WIDTH)?;
        let splits = |&heads: &usize| heads <= super::limits::HEADS && width.get().is_multiple_of(heads);
        let heads = config.checked(heads, None, &format!("a divisor of {}", width.get()), splits)?;
        Ok(Self {
            names,
            width,
            heads: Heads::size(heads),
            head_width: HeadWidth::size(width.get() / heads),
            hidden: config.number(hidden, None, 1..=super::limits::HIDDEN)?,
            activation: Activation::Gelu,
            eps: config.eps("layer_norm_eps", 1e-12)?,
            has_rms_norms: false,
            is_norm_first: false,
            query_key_value_biases: [true; 3],
            has_other_biases: true,
        })
    }

    pub fn norm(&self) -> Norm {
        match self.has_rms_norms {
            true => Norm::Rms { norm: RmsNorm::new_sized(self.width).eps(self.eps) },
            false => Norm::Layer { norm: LayerNorm::new_sized(self.width).eps(self.eps) },
        }
    }

    pub fn blocks(&self, count: usize, rng: &mut Rng) -> Vec<Block> {
        (0..count).map(|_| Block::new(self, rng)).collect()
    }
}

pub(super) fn dense<I: Dim, O: Dim>(
    inputs: Size<I>,
    outputs: Size<O>,
    has_bias: bool,
    rng: &mut Rng,
) -> Dense<I, O> {
    let layer = Dense::new_sized(inputs, outputs, rng);
    if has_bias { layer } else { layer.without_bias() }
}

#[derive(Clone, Debug)]
pub(super) enum Norm {
    Layer { norm: LayerNorm<HiddenSize> },
    Rms { norm: RmsNorm<HiddenSize> },
}

#[diagnostic::do_not_recommend]
impl Module for Norm {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match self {
            Self::Layer { norm } => norm.visit(visitor),
            Self::Rms { norm } => norm.visit(visitor),
        }
    }
}

impl Norm {
    pub fn forward(&self, x: &States) -> States {
        match self {
            Self::Layer { norm } => norm.forward(x),
            Self::Rms { norm } => norm.forward(x),
        }
    }
}

/// Some models have a bias and some have lengths, and all share these blocks.
pub(super) type Options = AttentionOptions<Any, Any, Any>;

/// What a block's cross-attention needs of the encoder's states. It is computed once for all that is decoded from them.
pub(super) struct Memory {
    keys_and_values: [ByHead<Source>; 2],
    options: Options,
}

impl Memory {
    /// Evaluates all in one plan.
    pub fn eval(memories: &[Self]) -> Result<()> {
        eval(memories.iter().map(|memory| memory.keys_and_values.clone()).collect::<Vec<_>>())
    }
}

#[derive(Clone, Debug)]
struct Attention {
    query_key_value: [Dense<HiddenSize, Inner>; 3],
    out: Dense<Inner, HiddenSize>,
    norm: Norm,
}

impl Attention {
    fn new(style: &Style, rng: &mut Rng) -> Self {
        let inner = style.heads * style.head_width;
        Self {
            query_key_value: style
                .query_key_value_biases
                .map(|has_bias| dense(style.width, inner, has_bias, rng)),
            out: dense(inner, style.width, style.has_other_biases, rng),
            norm: style.norm(),
        }
    }

    fn visit(&self, names: &AttentionNames, visitor: &mut Visitor<'_>) {
        names
            .query_key_value
            .iter()
            .zip(&self.query_key_value)
            .for_each(|(name, layer)| visitor.child(name, layer));
        visitor.child(names.out, &self.out);
        visitor.child(names.norm, &self.norm);
    }

    /// The queries, the keys or the values.
    fn project(&self, which: usize, x: &States, style: &Style) -> ByHead {
        self.query_key_value[which].forward(x).split_heads_sized(style.heads).into()
    }

    fn mix(&self, y: &ByHead) -> States {
        self.out.forward(&y.merge_heads())
    }
}

#[derive(Clone, Debug)]
pub(super) struct Block {
    style: Style,
    attention: Attention,
    cross_attention: Option<Attention>,
    gate: Option<Dense<HiddenSize, Hidden>>,
    up: Dense<HiddenSize, Hidden>,
    down: Dense<Hidden, HiddenSize>,
    mlp_norm: Norm,
}

#[diagnostic::do_not_recommend]
impl Module for Block {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let names = self.style.names;
        self.attention.visit(&names.attention, visitor);
        self.cross_attention
            .iter()
            .zip(&names.cross_attention)
            .for_each(|(cross, names)| cross.visit(names, visitor));
        names.gate.iter().for_each(|name| visitor.child(name, &self.gate));
        visitor.child(names.up, &self.up);
        visitor.child(names.down, &self.down);
        visitor.child(names.mlp_norm, &self.mlp_norm);
    }
}

impl Block {
    fn new(style: &Style, rng: &mut Rng) -> Self {
        let hidden = Hidden::size(style.hidden);
        Self {
            style: *style,
            attention: Attention::new(style, rng),
            cross_attention: style.names.cross_attention.as_ref().map(|_| Attention::new(style, rng)),
            gate: style.names.gate.map(|_| dense(style.width, hidden, style.has_other_biases, rng)),
            up: dense(style.width, hidden, style.has_other_biases, rng),
            down: dense(hidden, style.width, style.has_other_biases, rng),
            mlp_norm: style.norm(),
        }
    }

    fn residual(&self, x: &States, norm: &Norm, change: impl FnOnce(&States) -> States) -> States {
        if self.style.is_norm_first { x + change(&norm.forward(x)) } else { norm.forward(&(x + change(x))) }
    }

    fn attend(&self, x: &States, options: &Options, cache: Option<&mut KvCache>) -> States {
        self.residual(x, &self.attention.norm, |x| {
            let [q, k, v] = [0, 1, 2].map(|which| self.attention.project(which, x, &self.style));
            self.attention.mix(&match cache {
                Some(cache) => cache.attend_with(&q, &k, &v, options),
                None => q.attention_with(&k, &v, options),
            })
        })
    }

    fn feed(&self, x: &States) -> States {
        self.residual(x, &self.mlp_norm, |x| {
            let activation = self.style.activation;
            self.down.forward(&match &self.gate {
                Some(gate) => activation.apply(&gate.forward(x)) * self.up.forward(x),
                None => activation.apply(&self.up.forward(x)),
            })
        })
    }

    fn cross_attention(&self) -> &Attention {
        self.cross_attention.as_ref().expect("only a decoder's blocks are given a memory")
    }
}

pub(super) fn encode(blocks: &[Block], x: States, options: &Options) -> States {
    blocks.iter().fold(x, |x, block| block.feed(&block.attend(&x, options, None)))
}

/// For each of a decoder's blocks. `options` are those of the attention to `encoded`.
pub(super) fn remember(blocks: &[Block], encoded: &States, options: &Options) -> Vec<Memory> {
    let memory = |block: &Block| Memory {
        // The source has another length than what is decoded, so it needs another dim.
        keys_and_values: [1, 2]
            .map(|which| block.cross_attention().project(which, encoded, &block.style).rename::<2, Source>()),
        options: options.clone(),
    };
    blocks.iter().map(memory).collect()
}

/// `caches` has one for each block, or none.
pub(super) fn decode(
    blocks: &[Block],
    mut x: States,
    options: &Options,
    memories: &[Memory],
    caches: &mut [KvCache],
) -> States {
    for (at, (block, Memory { keys_and_values: [k, v], options: to_memory })) in
        blocks.iter().zip(memories).enumerate()
    {
        let cross = block.cross_attention();
        x = block.attend(&x, options, caches.get_mut(at));
        x = block.residual(&x, &cross.norm, |x| {
            cross.mix(&cross.project(0, x, &block.style).attention_with(k, v, to_memory))
        });
        x = block.feed(&x);
    }
    x
}

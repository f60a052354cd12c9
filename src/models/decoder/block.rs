//! One layer of a decoder. Its fields are named as in Hugging Face's files.

#![allow(clippy::large_enum_variant, reason = "a model has a few of each, which never move")]

use super::{Architecture, Layer};
use crate::models::transformer::dense;
use crate::models::{Batch, Seq};
use crate::nn::MixtureOfExperts;
use crate::prelude::*;
use crate::{AttentionOptions, Visitor};

dim!(pub Width, pub Turned);
dim!(Heads, KeyHeads, HeadWidth, Unturned, Hidden, Experts);

pub(super) type Features = Tensor<shape![Batch, Seq, Width]>;
type Queries = Prod<Heads, HeadWidth>;
type Keys = Prod<KeyHeads, HeadWidth>;
type ByHead<H> = Tensor<shape![Batch, Seq, H, HeadWidth]>;

pub(super) fn norm<D: Dim>(architecture: &Architecture, width: usize) -> RmsNorm<D> {
    let norm = RmsNorm::new_sized(D::size(width)).eps(architecture.norm_eps);
    if architecture.zero_centered_norms { norm.zero_centered() } else { norm }
}

#[derive(Module, Clone, Debug)]
enum Qkv {
    Apart { q_proj: Dense<Width, Queries>, k_proj: Dense<Width, Keys>, v_proj: Dense<Width, Keys> },
    Fused { qkv_proj: Dense<Width, Sum<Queries, Sum<Keys, Keys>>> },
}

#[derive(Clone, Debug)]
struct Attention {
    qkv: Qkv,
    out: Dense<Queries, Width>,
    /// Of the queries and of the keys.
    norms: [Option<RmsNorm<HeadWidth>>; 2],
    options: AttentionOptions,
    sizes: (Size<Heads>, Size<KeyHeads>, Size<HeadWidth>),
    turned: usize,
}

// Its options hold no tensor, which alone would be neither.
impl std::panic::UnwindSafe for Attention {}
impl std::panic::RefUnwindSafe for Attention {}

#[diagnostic::do_not_recommend]
impl Module for Attention {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.qkv.visit(visitor);
        visitor.child("o_proj", &self.out);
        visitor.child("q_norm", &self.norms[0]);
        visitor.child("k_norm", &self.norms[1]);
    }
}

impl Attention {
    fn new(architecture: &Architecture, layer: &Layer, rng: &mut Rng) -> Self {
        let (heads, key_heads) = (Heads::size(architecture.heads), KeyHeads::size(architecture.key_heads));
        let head_width = HeadWidth::size(architecture.head_width);
        let width = Width::size(architecture.width);
        let (queries, keys) = (heads * head_width, key_heads * head_width);
        let qkv = |has_bias, rng: &mut Rng| match architecture.fused_projections {
            true => Qkv::Fused { qkv_proj: dense(width, queries + (keys + keys), has_bias, rng) },
            false => Qkv::Apart {
                q_proj: dense(width, queries, has_bias, rng),
                k_proj: dense(width, keys, has_bias, rng),
                v_proj: dense(width, keys, has_bias, rng),
            },
        };
        // The order of these draws decides the weights that a seed gives.
        let unbiased = qkv(false, rng);
        let out = dense(queries, width, architecture.out_bias, rng);
        let qkv = if architecture.qkv_bias { qkv(true, rng) } else { unbiased };

        let mut options = AttentionOptions::new().causal();
        options = layer.window.into_iter().fold(options, AttentionOptions::window);
        options = architecture.attention_scale.into_iter().fold(options, AttentionOptions::scale);
        options = architecture.attention_cap.into_iter().fold(options, AttentionOptions::soft_cap);
        Self {
            qkv,
            out,
            norms: [(); 2].map(|()| architecture.head_norms.then(|| norm(architecture, head_width.get()))),
            options,
            sizes: (heads, key_heads, head_width),
            turned: layer.rope.as_ref().map_or(0, super::Rope::width),
        }
    }

    fn positioned<H: Dim>(
        &self,
        x: ByHead<H>,
        norm: &Option<RmsNorm<HeadWidth>>,
        rotation: Option<&Rotation<Turned>>,
    ) -> ByHead<H> {
        let x = norm.iter().fold(x, |x, norm| norm.forward(&x));
        let Some(rotation) = rotation else { return x };
        let rest = Unturned::size(self.sizes.2.get() - self.turned);
        let (turned, unturned) = x.split_sized::<-1, _, _>(Turned::size(self.turned), rest);
        let turned = rotation.along::<1, _>(&turned);
        if rest.get() == 0 {
            turned.rename::<-1, HeadWidth>()
        } else {
            turned.cat::<-1, _>(&unturned).rename::<-1, HeadWidth>()
        }
    }

    fn forward(
        &self,
        x: &Features,
        rotation: Option<&Rotation<Turned>>,
        cache: Option<&mut KvCache>,
    ) -> Features {
        let (heads, key_heads, head_width) = self.sizes;
        let (queries, keys) = (heads * head_width, key_heads * head_width);
        let (q, (k, v)) = match &self.qkv {
            Qkv::Apart { q_proj, k_proj, v_proj } => {
                (q_proj.forward(x), (k_proj.forward(x), v_proj.forward(x)))
            }
            Qkv::Fused { qkv_proj } => {
                let (q, others) = qkv_proj.forward(x).split_sized::<-1, _, _>(queries, keys + keys);
                (q, others.split_sized::<-1, _, _>(keys, keys))
            }
        };
        let q = rearrange!("b t (h e) -> b t h e", &q, h = heads, e = head_width);
        let [k, v] = [k, v].map(|x| rearrange!("b t (h e) -> b t h e", &x, h = key_heads, e = head_width));
        let q = self.positioned(q, &self.norms[0], rotation).transpose::<1, 2>();
        let [k, v] = [self.positioned(k, &self.norms[1], rotation), v].map(|x| x.transpose::<1, 2>());
        let by_head = match cache {
            Some(cache) => cache.attend_with(&q, &k, &v, &self.options),
            None => q.attention_with(&k, &v, &self.options),
        };
        self.out.forward(&by_head.merge_heads())
    }
}

#[derive(Module, Clone, Debug)]
enum Mlp {
    Apart {
        gate_proj: Dense<Width, Hidden>,
        up_proj: Dense<Width, Hidden>,
        down_proj: Dense<Hidden, Width>,
    },
    Fused {
        gate_up_proj: Dense<Width, Sum<Hidden, Hidden>>,
        down_proj: Dense<Hidden, Width>,
        hidden: Size<Hidden>,
    },
}

#[derive(Clone, Debug)]
enum FeedForward {
    Gated { mlp: Mlp, gelu_gate: bool },
    Mixture(MixtureOfExperts<Width, Hidden, Experts>),
}

#[diagnostic::do_not_recommend]
impl Module for FeedForward {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match self {
            Self::Gated { mlp, .. } => mlp.visit(visitor),
            Self::Mixture(experts) => experts.visit(visitor),
        }
    }
}

impl FeedForward {
    fn new(architecture: &Architecture, layer: &Layer, rng: &mut Rng) -> Self {
        let width = Width::size(architecture.width);
        if let Some(super::Experts { count, chosen, hidden, normalized }) = layer.experts {
            let experts =
                MixtureOfExperts::new_sized(width, Hidden::size(hidden), Experts::size(count), chosen, rng);
            return Self::Mixture(if normalized { experts.normalized() } else { experts });
        }
        let hidden = Hidden::size(architecture.hidden);
        let has_bias = architecture.mlp_bias;
        let mlp = match architecture.fused_projections {
            true => Mlp::Fused {
                gate_up_proj: dense(width, hidden + hidden, has_bias, rng),
                down_proj: dense(hidden, width, has_bias, rng),
                hidden,
            },
            false => Mlp::Apart {
                gate_proj: dense(width, hidden, has_bias, rng),
                up_proj: dense(width, hidden, has_bias, rng),
                down_proj: dense(hidden, width, has_bias, rng),
            },
        };
        Self::Gated { mlp, gelu_gate: architecture.gelu_gate }
    }

    fn forward(&self, x: &Features) -> Features {
        let (mlp, gelu_gate) = match self {
            Self::Gated { mlp, gelu_gate } => (mlp, *gelu_gate),
            Self::Mixture(experts) => return experts.forward(x),
        };
        let ((gate, up), down) = match mlp {
            Mlp::Apart { gate_proj, up_proj, down_proj } => {
                ((gate_proj.forward(x), up_proj.forward(x)), down_proj)
            }
            Mlp::Fused { gate_up_proj, down_proj, hidden } => {
                (gate_up_proj.forward(x).split_sized::<-1, _, _>(*hidden, *hidden), down_proj)
            }
        };
        down.forward(&(if gelu_gate { gate.gelu_tanh() } else { gate.silu() } * up))
    }
}

#[derive(Clone, Debug)]
pub(super) struct Block {
    before_attention: RmsNorm<Width>,
    attention: Attention,
    before_mlp: RmsNorm<Width>,
    mlp: FeedForward,
    /// After attention, and after the MLP.
    sandwich: Option<[RmsNorm<Width>; 2]>,
}

#[diagnostic::do_not_recommend]
impl Module for Block {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child("input_layernorm", &self.before_attention);
        visitor.child("self_attn", &self.attention);
        // One name in the files stands for either norm.
        if let Some([after_attention, after_mlp]) = &self.sandwich {
            visitor.child("post_attention_layernorm", after_attention);
            visitor.child("pre_feedforward_layernorm", &self.before_mlp);
            visitor.child("post_feedforward_layernorm", after_mlp);
        } else {
            visitor.child("post_attention_layernorm", &self.before_mlp);
        }
        visitor.child("mlp", &self.mlp);
    }
}

impl Block {
    pub fn new(architecture: &Architecture, layer: &Layer, rng: &mut Rng) -> Self {
        let norm = || norm(architecture, architecture.width);
        Self {
            before_attention: norm(),
            attention: Attention::new(architecture, layer, rng),
            before_mlp: norm(),
            mlp: FeedForward::new(architecture, layer, rng),
            sandwich: architecture.sandwich_norms.then(|| [norm(), norm()]),
        }
    }

    pub fn attend(
        &self,
        x: &Features,
        rotation: Option<&Rotation<Turned>>,
        cache: Option<&mut KvCache>,
    ) -> Features {
        let change = self.attention.forward(&self.before_attention.forward(x), rotation, cache);
        x + self.sandwich.iter().fold(change, |change, [norm, _]| norm.forward(&change))
    }

    pub fn feed(&self, x: &Features) -> Features {
        let change = self.mlp.forward(&self.before_mlp.forward(x));
        x + self.sandwich.iter().fold(change, |change, [_, norm]| norm.forward(&change))
    }
}

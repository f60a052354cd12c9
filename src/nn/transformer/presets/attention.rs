//! Multi-head attention of a sequence to itself.

use crate::error::Result;
use crate::graph::Node;
use crate::nn::transformer::attention_pass::{AttentionPass, Qkv};
use crate::nn::{Dense, Dropout, KvCache};
use crate::shape::compare::after;
use crate::shape::{
    At, BiasOf, Const, Dim, DocumentsOf, LengthsOf, MaskOf, PaddingMask, Prod, Project, Sequence, Shape,
    Size, check,
};
use crate::tensor::raw::{self, Raw};
use crate::tensor::shape_error;
use crate::{AttentionOptions, DynTensor, Forward, Module, Rng, Tensor, shape};

/// Self-attention with `H` heads, in which no position sees a later one: `[.., length, D] -> [.., length, D]`.
///
/// A preset of [`MultiHeadAttention`](crate::nn::MultiHeadAttention), with a fused projection.
#[derive(Module, Clone, Debug)]
pub struct CausalSelfAttention<D: Dim, H: Dim> {
    /// Queries, keys and values, in that order, from one matmul.
    pub qkv: Dense<D, Prod<Const<3>, D>>,
    /// Mixes the heads.
    pub out: Dense<D, D>,
    heads: Size<H>,
}

impl<D: Dim, H: Dim> CausalSelfAttention<D, H> {
    /// A width that does not split into the heads fails the build.
    pub fn new(rng: &mut Rng) -> Self {
        const {
            check::require([
                check::constant("new", D::AXIS),
                check::constant("new", H::AXIS),
                check::heads(D::SIZE, H::SIZE),
            ])
        };
        Self::new_sized(Size::constant(), Size::constant(), rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    ///
    /// # Panics
    /// If the width does not split into the heads.
    #[track_caller]
    pub fn new_sized(width: Size<D>, heads: Size<H>, rng: &mut Rng) -> Self {
        shape_error::report(raw::require(
            "CausalSelfAttention",
            check::heads(Some(width.get()), Some(heads.get())),
        ));
        Self {
            qkv: Dense::new_sized(width, Size::fixed() * width, rng),
            out: Dense::new_sized(width, width, rng),
            heads,
        }
    }

    /// With a cache, `x` continues the sequence that it holds, and is added to it.
    ///
    /// # Panics
    /// As [`KvCache::attend`].
    #[track_caller]
    pub fn forward_cached<S: Project<D> + Sequence>(
        &self,
        x: &Tensor<S>,
        cache: Option<&mut KvCache>,
    ) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let pass = AttentionPass::plain("CausalSelfAttention", Qkv::Fused(&self.qkv), &self.out, self.heads);
        DynTensor::checked(pass.attend(&x.raw, None, AttentionOptions::new().causal().raw, cache)).fit()
    }
}

impl<S: Project<D> + Sequence, D: Dim, H: Dim> Forward<Tensor<S>> for CausalSelfAttention<D, H> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        self.forward_cached(x, None)
    }
}

/// Self-attention with `H` heads, in which each position sees all: `[.., length, D] -> [.., length, D]`.
///
/// A preset of [`MultiHeadAttention`](crate::nn::MultiHeadAttention), with a fused projection.
#[derive(Module, Clone, Debug)]
pub struct SelfAttention<D: Dim, H: Dim> {
    /// Queries, keys and values, in that order, from one matmul.
    pub qkv: Dense<D, Prod<Const<3>, D>>,
    /// Mixes the heads.
    pub out: Dense<D, D>,
    heads: Size<H>,
    dropout: Option<Dropout>,
}

impl<D: Dim, H: Dim> SelfAttention<D, H> {
    /// A width that does not split into the heads fails the build.
    pub fn new(rng: &mut Rng) -> Self {
        const {
            check::require([check::all_constant("new", <shape![D, H]>::AXES), check::heads(D::SIZE, H::SIZE)])
        };
        Self::new_sized(Size::constant(), Size::constant(), rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    ///
    /// # Panics
    /// If the width does not split into the heads.
    #[track_caller]
    pub fn new_sized(width: Size<D>, heads: Size<H>, rng: &mut Rng) -> Self {
        shape_error::report(raw::require(
            "SelfAttention",
            check::heads(Some(width.get()), Some(heads.get())),
        ));
        Self {
            qkv: Dense::new_sized(width, Size::fixed() * width, rng),
            out: Dense::new_sized(width, width, rng),
            heads,
            dropout: None,
        }
    }

    /// In training mode, drops this share of the softmax's weights.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn dropout(self, rate: f64, rng: &mut Rng) -> Self {
        Self { dropout: Some(Dropout::new(rate, rng)), ..self }
    }

    /// Each position sees those at which `attention_mask`, of shape `[.., length]`, is true. What the padding holds has no
    /// effect on the others. PyTorch's `key_padding_mask` is the opposite of this mask.
    #[track_caller]
    pub fn forward_masked<S, K: Shape>(&self, x: &Tensor<S>, attention_mask: &Tensor<K, bool>) -> Tensor<S>
    where
        S: Project<D> + Sequence + At<-1, Without: PaddingMask<K>>,
    {
        const { check::require([check::same_shape(S::AXES.without_last(1), K::AXES)]) };
        let Some((cleared, mask)) =
            shape_error::report(without_padding("SelfAttention", &x.raw, &attention_mask.raw))
        else {
            return x.clone();
        };
        self.forward_with(&Tensor::wrap(cleared), &AttentionOptions::new().mask(&mask))
    }

    /// With a scale, a bias, a window or any other options. The scores have the shape `[.., H, length, length]`.
    #[track_caller]
    pub fn forward_with<S, M, B, L, I>(
        &self,
        x: &Tensor<S>,
        options: &AttentionOptions<M, B, L, I>,
    ) -> Tensor<S>
    where
        S: Project<D> + Sequence,
        M: Shape + MaskOf<S::Scores<H, S::Length>>,
        B: Shape + BiasOf<S::Scores<H, S::Length>>,
        L: Shape + LengthsOf<S::Heads<H>>,
        I: Shape + DocumentsOf<S::Scores<H, S::Length>>,
    {
        const {
            let options = [M::AXES, B::AXES, L::AXES];
            check::require([
                check::features(D::SIZE, S::AXES),
                check::options(S::Scores::<H, S::Length>::AXES, options),
                check::expands(I::AXES, S::Scores::<H, S::Length>::AXES),
            ])
        };
        let pass = AttentionPass {
            dropout: self.dropout.as_ref(),
            ..AttentionPass::plain("SelfAttention", Qkv::Fused(&self.qkv), &self.out, self.heads)
        };
        DynTensor::checked(pass.attend(&x.raw, None, options.raw.clone(), None)).fit()
    }
}

impl<S: Project<D> + Sequence, D: Dim, H: Dim> Forward<Tensor<S>> for SelfAttention<D, H> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        self.forward_with(x, &AttentionOptions::new())
    }
}

/// A sequence with zeros for its padding, since a weight of 0 would not hide a NaN, and the mask that hides it from
/// every head and query.
#[track_caller]
pub(super) fn without_padding(
    layer: &'static str,
    sequence: &Raw,
    attention_mask: &Raw,
) -> Result<(Node, DynTensor<bool>)> {
    let length = sequence.axis(layer, -2)?;
    if *attention_mask.node.shape() != sequence.node.shape()[..=length] {
        return sequence.mismatch(
            layer,
            attention_mask,
            "the mask must have one element for each position of the memory",
        );
    }
    let mask = DynTensor::wrap(attention_mask.node.regroup(length..length, &[1, 1]));
    Ok((sequence.node.only_where(&attention_mask.node.unsqueeze(length + 1), 0.0), mask))
}

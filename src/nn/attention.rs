//! Multi-head attention of a sequence to itself.

use super::{Dense, Dropout, KvCache};
use crate::error::Result;
use crate::graph::Node;
use crate::shape::compare::after;
use crate::shape::describe::Axis;
use crate::shape::{
    At, BiasOf, Const, Dim, LengthsOf, MaskOf, PaddingMask, Prod, Project, Sequence, Shape, Size, check,
};
use crate::tensor::misfit;
use crate::tensor::raw::{self, Raw};
use crate::{AttentionOptions, DynTensor, Forward, Module, Rng, Tensor, shape};

/// Self-attention with `H` heads, in which no position sees a later one: `[.., length, D] -> [.., length, D]`.
#[derive(Module, Clone, Debug)]
pub struct CausalSelfAttention<D: Dim, H: Dim> {
    /// Queries, keys and values, in that order, from one product.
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
        misfit::report(raw::require(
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
        misfit::report(x.raw.axis("CausalSelfAttention", -2));
        // The signature has checked the shape, so one untyped body serves all ranks, and `Any`.
        let parts = self.qkv.forward(&x.clone().into_dyn()).chunk::<-1, 3>();
        let [q, k, v] = parts.map(|part| part.split_heads_sized(self.heads));
        self.out.forward(&KvCache::attend_through(cache, &x.raw, [&q, &k, &v]).merge_heads()).fit()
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
#[derive(Module, Clone, Debug)]
pub struct SelfAttention<D: Dim, H: Dim> {
    /// Queries, keys and values, in that order, from one product.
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
        misfit::report(raw::require("SelfAttention", check::heads(Some(width.get()), Some(heads.get()))));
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

    /// Each position sees those at which `is_real`, of shape `[.., length]`, is true. What the padding holds has no
    /// effect on the others. PyTorch's `key_padding_mask` is the opposite of this mask.
    #[track_caller]
    pub fn forward_masked<S, K: Shape>(&self, x: &Tensor<S>, is_real: &Tensor<K, bool>) -> Tensor<S>
    where
        S: Project<D> + Sequence + At<-1, Without: PaddingMask<K>>,
    {
        const { check::require([check::same_shape(S::AXES.without_last(1), K::AXES)]) };
        let Some((cleared, mask)) = misfit::report(without_padding("SelfAttention", &x.raw, &is_real.raw))
        else {
            return x.clone();
        };
        self.forward_with(&Tensor::wrap(cleared), &AttentionOptions::new().mask(&mask))
    }

    /// With a scale, a bias, a window or any other options. The scores have the shape `[.., H, length, length]`.
    #[track_caller]
    pub fn forward_with<S, M, B, L>(&self, x: &Tensor<S>, options: &AttentionOptions<M, B, L>) -> Tensor<S>
    where
        S: Project<D> + Sequence,
        M: Shape + MaskOf<S::Scores<H, S::Length>>,
        B: Shape + BiasOf<S::Scores<H, S::Length>>,
        L: Shape + LengthsOf<S::Heads<H>>,
    {
        const {
            let options = [M::AXES, B::AXES, L::AXES];
            check::require([
                check::features(D::SIZE, S::AXES),
                check::options(S::Scores::<H, S::Length>::AXES, options),
            ])
        };
        misfit::report(x.raw.axis("SelfAttention", -2));
        misfit::report(options.raw.line_up(&axes_of_scores(&x.raw, H::AXIS, &x.raw)));
        let mut options = options.clone().into_dyn();
        options.raw.dropout = options.raw.dropout.or_else(|| self.dropout.as_ref()?.draw());
        let parts = self.qkv.forward(&x.clone().into_dyn()).chunk::<-1, 3>();
        let [q, k, v] = parts.map(|part| part.split_heads_sized(self.heads));
        self.out.forward(&q.attention_with(&k, &v, &options).merge_heads()).fit()
    }
}

impl<S: Project<D> + Sequence, D: Dim, H: Dim> Forward<Tensor<S>> for SelfAttention<D, H> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        self.forward_with(x, &AttentionOptions::new())
    }
}

/// What the types of two sequences say of the scores' axes, from the last. The layers' untyped bodies no longer know.
pub(super) fn axes_of_scores(x: &Raw, heads: &'static Axis, memory: &Raw) -> Vec<&'static Axis> {
    let mut axes = x.axes_of_scores(memory);
    axes.insert(2, heads);
    axes
}

/// A sequence with zeros for its padding, since a weight of 0 would not hide a NaN, and the mask that hides it from
/// every head and query.
#[track_caller]
pub(super) fn without_padding(
    layer: &'static str,
    sequence: &Raw,
    is_real: &Raw,
) -> Result<(Node, DynTensor<bool>)> {
    let length = sequence.axis(layer, -2)?;
    if *is_real.node.shape() != sequence.node.shape()[..=length] {
        return sequence.misfit(
            layer,
            is_real,
            "the mask must have one element for each position of the memory",
        );
    }
    let mask = DynTensor::wrap(is_real.node.regroup(length..length, &[1, 1]));
    Ok((sequence.node.only_where(&is_real.node.unsqueeze(length + 1), 0.0), mask))
}

//! The attention layer, with all its options.

use std::marker::PhantomData;

use super::attention_pass::{AttentionPass, KeysAndValues, Qkv};
use super::{AttentionNames, Part, Projection, projection};
use crate::nn::{Dropout, KvCache, Norm, Optional, Rotation};
use crate::shape::compare::after;
use crate::shape::describe::Axis;
use crate::shape::{At, Before, Dim, Dyn, Project, SameBatch, Sequence, Shape, Size, check};
use crate::tensor::raw::{self, Options};
use crate::tensor::shape_error;
use crate::{AttentionOptions, DynTensor, Forward, Module, Rng, Tensor, Visitor};

const LAYER: &str = "MultiHeadAttention";

/// Describes a [`MultiHeadAttention`] whose heads have `E` features.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AttentionConfig<E: Dim = Dyn> {
    heads: usize,
    kv_heads: usize,
    head_dim: Size<E>,
    source_size: Option<usize>,
    is_fused: bool,
    qkv_biases: [bool; 3],
    out_bias: bool,
    is_causal: bool,
    window: Option<usize>,
    scale: Option<f64>,
    soft_cap: Option<f64>,
}

impl<E: Dim> AttentionConfig<E> {
    /// Each position sees all, each query head has its own keys, and the four projections are separate and have biases.
    pub fn new(heads: usize, head_dim: Size<E>) -> Self {
        Self {
            heads,
            kv_heads: heads,
            head_dim,
            source_size: None,
            is_fused: false,
            qkv_biases: [true; 3],
            out_bias: true,
            is_causal: false,
            window: None,
            scale: None,
            soft_cap: None,
        }
    }

    /// Grouped-query attention: the query heads share this many heads of keys and values.
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        Self { kv_heads, ..self }
    }

    /// The features of the sequence that cross-attention reads, if they are not the layer's own.
    pub fn source_size(self, features: usize) -> Self {
        Self { source_size: Some(features), ..self }
    }

    /// Queries, keys and values come from one matrix, in that order. Such a layer does no cross-attention.
    pub fn fused(self) -> Self {
        Self { is_fused: true, ..self }
    }

    /// Which projections have a bias: those of the queries, the keys and the values, and that of the output.
    pub fn biases(self, qkv: [bool; 3], out: bool) -> Self {
        Self { qkv_biases: qkv, out_bias: out, ..self }
    }

    /// No projection has a bias.
    pub fn without_bias(self) -> Self {
        self.biases([false; 3], false)
    }

    /// No position sees a later one.
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }

    /// A sliding window, as in [`AttentionOptions::window`], or `None`.
    pub fn window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), ..self }
    }

    /// A factor for the scores, or `None` for `1 / sqrt(head_dim)`.
    pub fn scale(self, scale: impl Into<Option<f64>>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// A cap on the scores, as in [`AttentionOptions::soft_cap`], or `None`.
    pub fn soft_cap(self, cap: impl Into<Option<f64>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// A layer for `hidden_size` features, with the weights of [`Dense::new`](crate::nn::Dense::new).
    ///
    /// # Panics
    /// If the heads do not split among the key heads, or a fused projection is to have only some biases or another source.
    #[track_caller]
    pub fn build<D: Dim>(&self, hidden_size: Size<D>, rng: &mut Rng) -> MultiHeadAttention<D, E> {
        shape_error::report(self.check());
        let hidden_size = hidden_size.get();
        let queries = self.heads.saturating_mul(self.head_dim.get());
        let keys = self.kv_heads.saturating_mul(self.head_dim.get());
        let [query_bias, key_bias, value_bias] = self.qkv_biases;
        let qkv = if self.is_fused {
            let outputs = queries.saturating_add(keys.saturating_mul(2));
            Qkv::Fused(projection(hidden_size, outputs, query_bias, rng))
        } else {
            let source_size = self.source_size.unwrap_or(hidden_size);
            Qkv::Separate {
                query: projection(hidden_size, queries, query_bias, rng),
                key: projection(source_size, keys, key_bias, rng),
                value: projection(source_size, keys, value_bias, rng),
            }
        };
        MultiHeadAttention {
            qkv,
            out: projection(queries, hidden_size, self.out_bias, rng),
            query_norm: None,
            key_norm: None,
            dropout: None,
            config: *self,
            names: AttentionNames::DEFAULT,
            marker: PhantomData,
        }
    }

    fn check(&self) -> crate::Result<()> {
        if self.heads == 0 || self.kv_heads == 0 {
            return raw::fail(LAYER, "it needs at least one head, and one key head");
        }
        raw::require(LAYER, check::kv_heads(Some(self.heads), Some(self.kv_heads)))?;
        if self.is_fused && self.qkv_biases != [self.qkv_biases[0]; 3] {
            return raw::fail(
                LAYER,
                "a fused projection has a bias for queries, keys and values, or for none",
            );
        }
        if self.is_fused && self.source_size.is_some() {
            return raw::fail(LAYER, "a fused projection cannot attend to another sequence");
        }
        Ok(())
    }

    /// The options of a call, with the layer's own wherever the call has none.
    fn joined_with(&self, call: &Options) -> Options {
        Options {
            causal: call.causal || self.is_causal,
            window: call.window.or(self.window),
            scale: call.scale.or(self.scale),
            soft_cap: call.soft_cap.or(self.soft_cap),
            ..call.clone()
        }
    }
}

/// Attention with heads of `E` features: `[.., length, D] -> [.., length, D]`. An [`AttentionConfig`] builds it.
///
/// ```
/// # use shapewise::{nn::{AttentionConfig, Positions}, prelude::*};
/// let (hidden_size, head_dim) = (Size::<Const<32>>::fixed(), Size::<Const<8>>::fixed());
/// let config = AttentionConfig::new(4, head_dim).kv_heads(2).causal().window(16).without_bias();
/// let attention = config.build(hidden_size, &mut Rng::new(0));
///
/// let rotation = Rotary::new(10_000.0, Pairing::HalfSplit).at_positions(&Positions::new(5));
/// let mut cache = KvCache::new(64);
/// let y = attention.forward_cached(&Tensor::<shape![1, 5, 32]>::ones(), Some(&rotation), Some(&mut cache));
/// assert_eq!((y.sizes().to_vec(), cache.len()), (vec![1, 5, 32], 5));
/// ```
#[derive(Clone, Debug)]
pub struct MultiHeadAttention<D: Dim, E: Dim = Dyn> {
    qkv: Qkv<Projection>,
    out: Projection,
    query_norm: Option<Norm<E>>,
    key_norm: Option<Norm<E>>,
    dropout: Option<Dropout>,
    config: AttentionConfig<E>,
    pub(super) names: AttentionNames,
    marker: PhantomData<fn() -> D>,
}

#[diagnostic::do_not_recommend]
impl<D: Dim, E: Dim> Module for MultiHeadAttention<D, E> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let names = &self.names;
        match &self.qkv {
            Qkv::Separate { query, key, value } => {
                visitor.child(names.query, query);
                visitor.child(names.key, key);
                visitor.child(names.value, value);
            }
            Qkv::Fused(qkv) => visitor.child(names.qkv, qkv),
        }
        visitor.child(names.out, &self.out);
        visitor.child(names.query_norm, &self.query_norm);
        visitor.child(names.key_norm, &self.key_norm);
        visitor.child("attention_dropout", &self.dropout);
    }
}

impl<D: Dim, E: Dim> MultiHeadAttention<D, E> {
    /// With a copy of `norm` for each head's queries and another for its keys, before the rotation, as in Qwen3.
    ///
    /// A rotation keeps lengths, so an RMS norm without weights gives the same before it as after it.
    #[doc(alias = "qk_norm")]
    #[must_use]
    pub fn head_norms(self, norm: impl Into<Norm<E>>) -> Self {
        let norm = norm.into();
        Self { query_norm: Some(norm.clone()), key_norm: Some(norm), ..self }
    }

    /// In training mode, drops this share of the softmax's weights. Through a cache it drops none.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn dropout(self, rate: f64, rng: &mut Rng) -> Self {
        Self { dropout: Some(Dropout::new(rate, rng)), ..self }
    }

    /// With these paths for its parameters.
    #[must_use]
    pub fn named(self, names: AttentionNames) -> Self {
        Self { names, ..self }
    }

    /// Self-attention. `rotation` is for the positions of `x`. With a cache, `x` continues the sequence that the cache
    /// holds, and attention is causal.
    ///
    /// # Panics
    /// As [`KvCache::attend`], or if the rotation is for other sizes.
    #[track_caller]
    pub fn forward_cached<S: Project<D> + Sequence>(
        &self,
        x: &Tensor<S>,
        rotation: impl Optional<Rotation<E>>,
        cache: Option<&mut KvCache>,
    ) -> Tensor<S> {
        self.forward_with(x, rotation, &AttentionOptions::new(), cache)
    }

    /// The same with a mask, a bias, lengths or documents, which are checked against the scores `[.., heads, length, keys]` when
    /// the op is built. A scale, a window or a soft cap in `options` replaces the layer's own.
    #[track_caller]
    pub fn forward_with<S: Project<D> + Sequence, M, B, L, I>(
        &self,
        x: &Tensor<S>,
        rotation: impl Optional<Rotation<E>>,
        options: &AttentionOptions<M, B, L, I>,
        cache: Option<&mut KvCache>,
    ) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let (rotation, options) =
            (rotation.get().map(Rotation::angles), self.config.joined_with(&options.raw));
        if cache.is_some() && !options.causal {
            return Tensor::checked(raw::fail(LAYER, "only a `causal` layer can attend through a cache"));
        }
        DynTensor::checked(self.pass().attend(&x.raw, rotation, options, cache)).fit()
    }

    /// The keys and values of another sequence, for [`forward_cross`](Self::forward_cross).
    ///
    /// # Panics
    /// If the projections are fused, or are for other features.
    #[track_caller]
    pub fn keys_and_values<R: Sequence + At<-2>>(&self, source: &Tensor<R>) -> KeysAndValues<Before<R, -2>> {
        KeysAndValues::of(self.pass().source(&source.raw, None))
    }

    /// Cross-attention from `x` to `source`. To hide its padding, give `options` a mask or lengths.
    #[track_caller]
    pub fn forward_cross<S, P: Shape, M, B, L>(
        &self,
        x: &Tensor<S>,
        source: &KeysAndValues<P>,
        options: &AttentionOptions<M, B, L>,
    ) -> Tensor<S>
    where
        S: Project<D> + At<-2, Before: SameBatch<P>>,
    {
        const {
            check::require([
                check::features(D::SIZE, S::AXES),
                check::same_shape(S::AXES.without_last(2), P::AXES),
            ])
        };
        let options = self.config.joined_with(&options.raw);
        DynTensor::checked(self.pass().attend_to(&x.raw, &source.source, options)).fit()
    }

    fn pass(&self) -> AttentionPass<'_> {
        AttentionPass {
            name: LAYER,
            qkv: match &self.qkv {
                Qkv::Separate { query, key, value } => Qkv::Separate { query, key, value },
                Qkv::Fused(qkv) => Qkv::Fused(qkv),
            },
            out: &self.out,
            heads: self.config.heads,
            heads_axis: &Axis::DYN,
            kv_heads: self.config.kv_heads,
            query_norm: self.query_norm.as_ref().map(|norm| norm as &dyn Part),
            key_norm: self.key_norm.as_ref().map(|norm| norm as &dyn Part),
            dropout: self.dropout.as_ref(),
        }
    }
}

impl<S: Project<D> + Sequence, D: Dim, E: Dim> Forward<Tensor<S>> for MultiHeadAttention<D, E> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        self.forward_cached(x, None, None)
    }
}

//! The attention layer, with all its options.

use std::marker::PhantomData;

use super::attention_pass::{AttentionPass, KeysAndValues, Qkv, Source};
use super::{AttentionConfig, AttentionNames, Part, Projection};
use crate::nn::{Dropout, KvCache, Norm, Optional, Rotation, Vector};
use crate::shape::compare::after;
use crate::shape::describe::Axis;
use crate::shape::{At, Before, Dim, Dyn, Project, SameBatch, Sequence, Shape, check};
use crate::tensor::raw::{self, Options, Raw};
use crate::{AttentionOptions, DynTensor, Forward, Module, Param, Rng, Tensor, Visitor};

pub(super) const LAYER: &str = "MultiHeadAttention";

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
    pub(super) qkv: Qkv<Projection>,
    pub(super) out: Projection,
    pub(super) query_norm: Option<Norm<E>>,
    pub(super) key_norm: Option<Norm<E>>,
    pub(super) value_norm: Option<Norm<E>>,
    pub(super) sinks: Option<Param<Vector<Dyn>>>,
    pub(super) dropout: Option<Dropout>,
    pub(super) config: AttentionConfig<E>,
    pub(super) names: AttentionNames,
    pub(super) marker: PhantomData<fn() -> D>,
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
            Qkv::WithoutValues { query, key } => {
                visitor.child(names.query, query);
                visitor.child(names.key, key);
            }
            Qkv::OnlyQueries(query) => visitor.child(names.query, query),
            Qkv::Fused(qkv) => visitor.child(names.qkv, qkv),
        }
        visitor.child(names.out, &self.out);
        visitor.child(names.query_norm, &self.query_norm);
        visitor.child(names.key_norm, &self.key_norm);
        visitor.child("v_norm", &self.value_norm);
        visitor.child("sinks", &self.sinks);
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
        let has_keys = !matches!(self.qkv, Qkv::OnlyQueries(_));
        Self { query_norm: Some(norm.clone()), key_norm: has_keys.then_some(norm), ..self }
    }

    /// With `norm` for each head's values, as in Gemma 4. Any weights that it has lie under `v_norm`.
    #[must_use]
    pub fn value_norm(self, norm: impl Into<Norm<E>>) -> Self {
        let has_values = !matches!(self.qkv, Qkv::OnlyQueries(_));
        Self { value_norm: has_values.then(|| norm.into()), ..self }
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
        self.attend(&x.raw, rotation.get(), &options.raw, cache, &mut None).fit()
    }

    /// The same for layers that share keys and values. A layer that has its own puts them into `shared`. One
    /// [`without_keys`](AttentionConfig::without_keys) reads them there, and takes that earlier layer's `cache`, to which it adds
    /// nothing. Its `x` may then be only the last positions.
    ///
    /// # Panics
    /// As [`forward_cached`](Self::forward_cached), or if the layer has no keys and `shared` has none that fit.
    #[track_caller]
    pub fn forward_sharing<S: Project<D> + Sequence + At<-2>, M, B, L, I>(
        &self,
        x: &Tensor<S>,
        rotation: impl Optional<Rotation<E>>,
        options: &AttentionOptions<M, B, L, I>,
        cache: Option<&mut KvCache>,
        shared: &mut Option<KeysAndValues<Before<S, -2>>>,
    ) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let mut source = shared.take().map(|shared| shared.source);
        let y = self.attend(&x.raw, rotation.get(), &options.raw, cache, &mut source);
        *shared = source.map(KeysAndValues::of);
        y.fit()
    }

    #[track_caller]
    fn attend(
        &self,
        x: &Raw,
        rotation: Option<&Rotation<E>>,
        options: &Options,
        cache: Option<&mut KvCache>,
        shared: &mut Option<Source>,
    ) -> DynTensor {
        let options = self.joined_with(options);
        if cache.is_some() && !options.causal {
            return Tensor::checked(raw::fail(LAYER, "only a `causal` layer can attend through a cache"));
        }
        Tensor::checked(self.pass().attend_sharing(x, rotation.map(Rotation::angles), options, cache, shared))
    }

    /// The options of a call, with the layer's own wherever the call has none.
    fn joined_with(&self, call: &Options) -> Options {
        let mut options = self.config.joined_with(call);
        if options.sinks.is_none() {
            options.sinks = self.sinks.as_ref().map(|sinks| sinks.tensor().raw);
        }
        options
    }

    /// The keys and values of another sequence, for [`forward_cross`](Self::forward_cross).
    ///
    /// # Panics
    /// If the layer lacks a projection for each of the three, or those are for other features.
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
        let options = self.joined_with(&options.raw);
        DynTensor::checked(self.pass().attend_to(&x.raw, &source.source, options)).fit()
    }

    fn pass(&self) -> AttentionPass<'_> {
        AttentionPass {
            name: LAYER,
            qkv: match &self.qkv {
                Qkv::Separate { query, key, value } => Qkv::Separate { query, key, value },
                Qkv::WithoutValues { query, key } => Qkv::WithoutValues { query, key },
                Qkv::OnlyQueries(query) => Qkv::OnlyQueries(query),
                Qkv::Fused(qkv) => Qkv::Fused(qkv),
            },
            out: &self.out,
            heads: self.config.heads,
            heads_axis: &Axis::DYN,
            kv_heads: self.config.kv_heads,
            query_norm: self.query_norm.as_ref().map(|norm| norm as &dyn Part),
            key_norm: self.key_norm.as_ref().map(|norm| norm as &dyn Part),
            value_norm: self.value_norm.as_ref().map(|norm| norm as &dyn Part),
            is_gated: self.config.is_gated,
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

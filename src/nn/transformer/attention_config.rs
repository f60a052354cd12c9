//! The options of an attention layer, and how they become its parameters.

use std::marker::PhantomData;

use super::attention::LAYER;
use super::attention_pass::Qkv;
use super::{AttentionNames, MultiHeadAttention, projection};
use crate::shape::{Dim, Dyn, Size, check};
use crate::tensor::raw::{self, Options};
use crate::tensor::shape_error;
use crate::{Param, Rng, Tensor, sizes};

/// What a layer projects beside its queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Projected {
    KeysAndValues,
    Keys,
    Nothing,
}

/// Describes a [`MultiHeadAttention`] whose heads have `E` features.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AttentionConfig<E: Dim = Dyn> {
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    head_dim: Size<E>,
    source_size: Option<usize>,
    projected: Projected,
    is_fused: bool,
    pub(super) is_gated: bool,
    has_sinks: bool,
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
            projected: Projected::KeysAndValues,
            is_fused: false,
            is_gated: false,
            has_sinks: false,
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

    /// The values have no projection of their own: they are the keys before their norm and rotation, as in Gemma 4.
    #[doc(alias = "attention_k_eq_v")]
    pub fn values_from_keys(self) -> Self {
        Self { projected: Projected::Keys, ..self }
    }

    /// The layer has only queries, and attends to the keys and values of an earlier layer, by
    /// [`forward_sharing`](MultiHeadAttention::forward_sharing).
    pub fn without_keys(self) -> Self {
        Self { projected: Projected::Nothing, ..self }
    }

    /// The queries' projection gives each head as many features again, whose sigmoid multiplies that head's result, as in Qwen3.5.
    pub fn gated(self) -> Self {
        Self { is_gated: true, ..self }
    }

    /// Each head learns a sink, as in [`AttentionOptions::sinks`](crate::AttentionOptions::sinks). They start at 0, under the path `sinks`.
    pub fn sinks(self) -> Self {
        Self { has_sinks: true, ..self }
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

    /// A sliding window, as in [`AttentionOptions::window`](crate::AttentionOptions::window), or `None`.
    pub fn window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), ..self }
    }

    /// A factor for the scores, or `None` for `1 / sqrt(head_dim)`.
    pub fn scale(self, scale: impl Into<Option<f64>>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// A cap on the scores, as in [`AttentionOptions::soft_cap`](crate::AttentionOptions::soft_cap), or `None`.
    pub fn soft_cap(self, cap: impl Into<Option<f64>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// A layer for `hidden_size` features, with the weights of [`Dense::new`](crate::nn::Dense::new).
    ///
    /// # Panics
    /// If the heads do not split among the key heads, or a fused projection is to have only some biases or parts, a gate or another source.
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
            let outputs = queries.saturating_mul(if self.is_gated { 2 } else { 1 });
            let query = projection(hidden_size, outputs, query_bias, rng);
            let mut of_source = |has_bias| projection(source_size, keys, has_bias, rng);
            match self.projected {
                Projected::KeysAndValues => {
                    Qkv::Separate { query, key: of_source(key_bias), value: of_source(value_bias) }
                }
                Projected::Keys => Qkv::WithoutValues { query, key: of_source(key_bias) },
                Projected::Nothing => Qkv::OnlyQueries(query),
            }
        };
        MultiHeadAttention {
            qkv,
            out: projection(queries, hidden_size, self.out_bias, rng),
            query_norm: None,
            key_norm: None,
            value_norm: None,
            sinks: self.has_sinks.then(|| Param::new(Tensor::zeros_sized(sizes![Dyn::size(self.heads)]))),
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
        if self.is_fused && (self.is_gated || self.projected != Projected::KeysAndValues) {
            return raw::fail(LAYER, "a fused projection has queries, keys and values, and no gate");
        }
        Ok(())
    }

    /// The options of a call, with these wherever the call has none.
    pub(super) fn joined_with(&self, call: &Options) -> Options {
        Options {
            causal: call.causal || self.is_causal,
            window: call.window.or(self.window),
            scale: call.scale.or(self.scale),
            soft_cap: call.soft_cap.or(self.soft_cap),
            ..call.clone()
        }
    }
}

//! Grouped-query attention.

use crate::nn::transformer::Part;
use crate::nn::transformer::attention_pass::{AttentionPass, Qkv};
use crate::nn::{Dense, KvCache, Optional, Rotation};
use crate::shape::{Dim, Prod, Project, Sequence, Size, check};
use crate::tensor::raw;
use crate::tensor::shape_error;
use crate::{AttentionOptions, DynTensor, Module, Rng, Tensor};

/// Causal self-attention in which `H` query heads share `K` key heads, each `E` wide: `[.., length, D]` in and out.
///
/// A preset of [`MultiHeadAttention`](crate::nn::MultiHeadAttention). Its layers have the paths of Hugging Face's files:
/// `q_proj`, `k_proj`, `v_proj` and `o_proj`.
#[derive(Module, Clone, Debug)]
pub struct GroupedQueryAttention<D: Dim, H: Dim, K: Dim, E: Dim> {
    /// The queries.
    #[module(rename = "q_proj")]
    pub query: Dense<D, Prod<H, E>>,
    /// The keys.
    #[module(rename = "k_proj")]
    pub key: Dense<D, Prod<K, E>>,
    /// The values.
    #[module(rename = "v_proj")]
    pub value: Dense<D, Prod<K, E>>,
    /// Mixes the heads.
    #[module(rename = "o_proj")]
    pub out: Dense<Prod<H, E>, D>,
    heads: Size<H>,
    kv_heads: Size<K>,
}

impl<D: Dim, H: Dim, K: Dim, E: Dim> GroupedQueryAttention<D, H, K, E> {
    /// With no biases. Heads that do not split among the key heads fail the build.
    pub fn new(rng: &mut Rng) -> Self {
        const {
            check::require([
                check::all_constant("new", <crate::shape![D, H, K, E] as crate::shape::Shape>::AXES),
                check::kv_heads(H::SIZE, K::SIZE),
            ])
        };
        Self::new_sized(Size::constant(), Size::constant(), Size::constant(), Size::constant(), rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    ///
    /// # Panics
    /// If the heads do not split among the key heads.
    #[track_caller]
    pub fn new_sized(
        width: Size<D>,
        heads: Size<H>,
        kv_heads: Size<K>,
        head_dim: Size<E>,
        rng: &mut Rng,
    ) -> Self {
        shape_error::report(raw::require(
            "GroupedQueryAttention",
            check::kv_heads(Some(heads.get()), Some(kv_heads.get())),
        ));
        let query = Dense::new_sized(width, heads * head_dim, rng).without_bias();
        let key = Dense::new_sized(width, kv_heads * head_dim, rng).without_bias();
        let value = Dense::new_sized(width, kv_heads * head_dim, rng).without_bias();
        let out = Dense::new_sized(heads * head_dim, width, rng).without_bias();
        Self { query, key, value, out, heads, kv_heads }
    }

    /// `rotation` is for the positions of `x`. With a cache, `x` continues the sequence that it holds.
    ///
    /// # Panics
    /// As [`KvCache::attend`], or if the rotation is for another number of positions.
    #[track_caller]
    pub fn forward_cached<S>(
        &self,
        x: &Tensor<S>,
        rotation: impl Optional<Rotation<E>>,
        cache: Option<&mut KvCache>,
    ) -> Tensor<S>
    where
        S: Project<D> + Sequence,
    {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let qkv: Qkv<&dyn Part> = Qkv::Separate { query: &self.query, key: &self.key, value: &self.value };
        let pass = AttentionPass {
            kv_heads: self.kv_heads.get(),
            ..AttentionPass::plain("GroupedQueryAttention", qkv, &self.out, self.heads)
        };
        let rotation = rotation.get().map(Rotation::angles);
        DynTensor::checked(pass.attend(&x.raw, rotation, AttentionOptions::new().causal().raw, cache)).fit()
    }
}

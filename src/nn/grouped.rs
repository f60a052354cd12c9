//! Grouped-query attention.

use super::{Dense, KvCache, Optional, Rotation};
use crate::shape::{Dim, Prod, Project, Sequence, Size, check};
use crate::tensor::misfit;
use crate::tensor::raw;
use crate::{Forward, Module, Rng, Tensor};

/// Causal self-attention in which `H` query heads share `K` key heads, each `E` wide: `[.., length, D]` in and out.
///
/// Its layers have the paths of Hugging Face's files: `q_proj`, `k_proj`, `v_proj` and `o_proj`.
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
    key_heads: Size<K>,
}

impl<D: Dim, H: Dim, K: Dim, E: Dim> GroupedQueryAttention<D, H, K, E> {
    /// With no biases. Heads that do not split among the key heads fail the build.
    pub fn new(rng: &mut Rng) -> Self {
        const {
            check::require([
                check::all_constant("new", <crate::shape![D, H, K, E] as crate::shape::Shape>::AXES),
                check::key_heads(H::SIZE, K::SIZE),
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
        key_heads: Size<K>,
        head_width: Size<E>,
        rng: &mut Rng,
    ) -> Self {
        misfit::report(raw::require(
            "GroupedQueryAttention",
            check::key_heads(Some(heads.get()), Some(key_heads.get())),
        ));
        let query = Dense::new_sized(width, heads * head_width, rng).without_bias();
        let [key, value] =
            [(); 2].map(|()| Dense::new_sized(width, key_heads * head_width, rng).without_bias());
        let out = Dense::new_sized(heads * head_width, width, rng).without_bias();
        Self { query, key, value, out, heads, key_heads }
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
        misfit::report(x.raw.axis("GroupedQueryAttention", -2));
        // The signature has checked the shape, so one untyped body serves all ranks, and `Any`.
        let (input, x) = (&x.raw, x.clone().into_dyn());
        let mut q = self.query.forward(&x).split_heads_sized(self.heads);
        let mut k = self.key.forward(&x).split_heads_sized(self.key_heads);
        let v = self.value.forward(&x).split_heads_sized(self.key_heads);
        if let Some(rotation) = rotation.get() {
            misfit::report(rotation.check_names(input, -2));
            (q, k) = (rotation.forward(&q), rotation.forward(&k));
        }
        self.out.forward(&KvCache::attend_through(cache, input, [&q, &k, &v]).merge_heads()).fit()
    }
}

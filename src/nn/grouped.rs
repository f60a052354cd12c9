//! Grouped-query attention.

use super::{Dense, KvCache, Rotation};
use crate::error::Result;
use crate::graph::Node;
use crate::shape::{Dim, Prod, Project, Sequence, Size, check};
use crate::tensor::misfit;
use crate::tensor::raw::{self, Raw};
use crate::{DynTensor, Forward, Module, Rng, Tensor};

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
    sizes: (Size<H>, Size<K>, Size<E>),
}

const fn groups(heads: Option<usize>, key_heads: Option<usize>) -> check::Verdict {
    check::divides(heads, key_heads, "# query heads do not split among # key heads")
}

impl<D: Dim, H: Dim, K: Dim, E: Dim> GroupedQueryAttention<D, H, K, E> {
    /// With no biases. Heads that do not split among the key heads fail the build.
    pub fn new(rng: &mut Rng) -> Self {
        const {
            check::require([
                check::all_constant("new", <crate::shape![D, H, K, E] as crate::shape::Shape>::AXES),
                groups(H::SIZE, K::SIZE),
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
            groups(Some(heads.get()), Some(key_heads.get())),
        ));
        let query = Dense::new_sized(width, heads * head_width, rng).without_bias();
        let [key, value] =
            [(); 2].map(|()| Dense::new_sized(width, key_heads * head_width, rng).without_bias());
        let out = Dense::new_sized(heads * head_width, width, rng).without_bias();
        Self { query, key, value, out, sizes: (heads, key_heads, head_width) }
    }

    /// `rotation` is for the positions of `x`. With a cache, `x` continues the sequence that it holds.
    ///
    /// # Panics
    /// As [`KvCache::attend`], or if the rotation is for another number of positions.
    #[track_caller]
    pub fn forward_cached<S>(
        &self,
        x: &Tensor<S>,
        rotation: Option<&Rotation<E>>,
        cache: Option<&mut KvCache>,
    ) -> Tensor<S>
    where
        S: Project<D> + Sequence,
    {
        DynTensor::checked(self.attend(&x.raw, rotation, cache)).fit()
    }

    #[track_caller]
    fn attend(&self, x: &Raw, rotation: Option<&Rotation<E>>, cache: Option<&mut KvCache>) -> Result<Node> {
        const LAYER: &str = "GroupedQueryAttention";
        let length = x.axis(LAYER, -2)?;
        let x = DynTensor::wrap(x.node.clone());
        let heads = self.sizes.0.get();
        let key_heads = self.sizes.1.get();
        let width = self.sizes.2.get();
        // To `[.., key heads, group, length, width]`, so that a key head broadcasts over its group.
        let order: Vec<usize> = (0..length).chain([length + 1, length + 2, length, length + 3]).collect();
        let split = |x: DynTensor, group: usize, rotation: Option<&Rotation<E>>| -> Result<DynTensor> {
            x.raw.has_features(LAYER, key_heads * group * width)?;
            let x =
                DynTensor::<f32>::wrap(x.node().regroup(length + 1..length + 2, &[key_heads, group, width]));
            let turned =
                rotation.map_or_else(|| Ok(x.node().clone()), |rotation| rotation.turn(&x.raw, -4))?;
            Ok(DynTensor::wrap(turned.permute(&order)))
        };
        let q = self.query.forward(&x);
        let k = self.key.forward(&x);
        let v = self.value.forward(&x);
        let [q, k, v] = [split(q, heads / key_heads, rotation)?, split(k, 1, rotation)?, split(v, 1, None)?];
        let by_head = KvCache::attend_through(cache, &q, &k, &v).raw;
        let order: Vec<isize> = (0..length as isize).chain([-2, -4, -3, -1]).collect();
        let merged = by_head.permute(&order)?.regroup(length + 1..length + 4, &[heads * width]);
        Ok(self.out.forward(&DynTensor::wrap(merged)).raw.node)
    }
}

//! Multi-head attention.

use super::{Dense, KvCache};
use crate::error::Result;
use crate::graph::Node;
use crate::shape::{
    At, Before, Const, Dim, PaddingMask, Prod, Project, SameBatch, Sequence, Shape, Size, check,
};
use crate::tensor::misfit;
use crate::tensor::raw::{self, Raw};
use crate::{DynTensor, Forward, Module, Rng, Tensor};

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
        misfit::report(x.raw.axis("CausalSelfAttention", -2));
        // The signature has checked the shape, so one untyped body serves all ranks, and `Any`.
        let parts = self.qkv.forward(&x.clone().into_dyn()).chunk::<-1, 3>();
        let [q, k, v] = parts.map(|part| part.split_heads_sized(self.heads));
        self.out.forward(&KvCache::attend_through(cache, &q, &k, &v).merge_heads()).fit()
    }
}

impl<S: Project<D> + Sequence, D: Dim, H: Dim> Forward<Tensor<S>> for CausalSelfAttention<D, H> {
    type Output = Tensor<S>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        self.forward_cached(x, None)
    }
}

/// Attention with `H` heads from a sequence `[.., T, D]` to a memory `[.., U, M]`, which gives `[.., T, D]`.
///
/// With the sequence as its own memory, this is the self-attention of an encoder.
#[derive(Module, Clone, Debug)]
pub struct CrossAttention<D: Dim, H: Dim, M: Dim = D> {
    /// From the sequence.
    pub query: Dense<D, D>,
    /// From the memory.
    pub key: Dense<M, D>,
    /// From the memory.
    pub value: Dense<M, D>,
    /// Mixes the heads.
    pub out: Dense<D, D>,
    heads: Size<H>,
}

impl<D: Dim, H: Dim, M: Dim> CrossAttention<D, H, M> {
    /// A width that does not split into the heads fails the build.
    pub fn new(rng: &mut Rng) -> Self {
        const {
            check::require([
                check::all_constant("new", <crate::shape![D, H, M]>::AXES),
                check::heads(D::SIZE, H::SIZE),
            ])
        };
        Self::new_sized(Size::constant(), Size::constant(), Size::constant(), rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    ///
    /// # Panics
    /// If the width does not split into the heads.
    #[track_caller]
    pub fn new_sized(width: Size<D>, heads: Size<H>, memory_width: Size<M>, rng: &mut Rng) -> Self {
        misfit::report(raw::require("CrossAttention", check::heads(Some(width.get()), Some(heads.get()))));
        Self {
            query: Dense::new_sized(width, width, rng),
            key: Dense::new_sized(memory_width, width, rng),
            value: Dense::new_sized(memory_width, width, rng),
            out: Dense::new_sized(width, width, rng),
            heads,
        }
    }

    /// Each position of `x` attends to all of `memory`.
    #[track_caller]
    pub fn forward<S, R>(&self, x: &Tensor<S>, memory: &Tensor<R>) -> Tensor<S>
    where
        S: Project<D> + At<-2, Before: SameBatch<Before<R, -2>>>,
        R: Project<M> + At<-2>,
    {
        DynTensor::checked(self.attend(&x.raw, &memory.raw, None)).fit()
    }

    /// Each position of `x` attends to those of `memory` at which `is_real`, of shape `[.., U]`, is true. What the
    /// padding holds has no effect. PyTorch's `key_padding_mask` is the opposite of this mask.
    #[track_caller]
    pub fn forward_masked<S, R, K>(
        &self,
        x: &Tensor<S>,
        memory: &Tensor<R>,
        is_real: &Tensor<K, bool>,
    ) -> Tensor<S>
    where
        S: Project<D> + At<-2, Before: SameBatch<Before<R, -2>>>,
        R: Project<M> + At<-2> + At<-1, Without: PaddingMask<K>>,
    {
        DynTensor::checked(self.attend(&x.raw, &memory.raw, Some(&is_real.raw))).fit()
    }

    #[track_caller]
    fn attend(&self, x: &Raw, memory: &Raw, is_real: Option<&Raw>) -> Result<Node> {
        const LAYER: &str = "CrossAttention";
        let length = memory.axis(LAYER, -2)?;
        if x.node.shape()[..x.axis(LAYER, -2)?] != memory.node.shape()[..length] {
            return x.misfit(LAYER, memory, "the axes before the length must be equal");
        }
        if let Some(mask) = is_real.filter(|mask| *mask.node.shape() != memory.node.shape()[..=length]) {
            return memory.misfit(
                LAYER,
                mask,
                "the mask must have one element for each position of the memory",
            );
        }
        // A weight of 0 would not hide padding that is NaN.
        let cleared = is_real.map(|mask| memory.node.only_where(&mask.node.unsqueeze(length + 1), 0.0));
        let memory = DynTensor::wrap(cleared.unwrap_or_else(|| memory.node.clone()));
        let q = self.query.forward(&DynTensor::wrap(x.node.clone()));
        let [q, k, v] = [q, self.key.forward(&memory), self.value.forward(&memory)]
            .map(|x| x.split_heads_sized(self.heads));
        let attended = match is_real {
            Some(mask) => {
                q.masked_attention(&k, &v, &DynTensor::wrap(mask.node.regroup(length..length, &[1, 1])))
            }
            None => q.attention(&k, &v),
        };
        Ok(self.out.forward(&attended.merge_heads()).raw.node)
    }
}

//! Multi-head self-attention.

use super::Dense;
use crate::shape::{Const, Dim, Prod, Project, Sequence, Size, check};
use crate::tensor::raw;
use crate::{__require, Forward, Module, Rng, Tensor};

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
        __require!(
            check::constant("new", D::AXIS),
            check::constant("new", H::AXIS),
            check::heads(D::SIZE, H::SIZE)
        );
        Self::new_sized(Size::constant(), Size::constant(), rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    ///
    /// # Panics
    /// If the width does not split into the heads.
    #[track_caller]
    pub fn new_sized(width: Size<D>, heads: Size<H>, rng: &mut Rng) -> Self {
        raw::require("CausalSelfAttention", check::heads(Some(width.get()), Some(heads.get())));
        Self {
            qkv: Dense::new_sized(width, Size::fixed() * width, rng),
            out: Dense::new_sized(width, width, rng),
            heads,
        }
    }
}

impl<S: Project<D> + Sequence, D: Dim, H: Dim> Forward<Tensor<S>> for CausalSelfAttention<D, H> {
    type Output = Tensor<S>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        x.raw.axis("CausalSelfAttention", -2);
        // The signature has checked the shape, so one untyped body serves all ranks, and `Any`.
        let [q, k, v] = self
            .qkv
            .forward(&x.clone().into_dyn())
            .chunk::<-1, 3>()
            .map(|part| part.split_heads_sized(self.heads));
        self.out.forward(&q.causal_attention(&k, &v).merge_heads()).fit()
    }
}

//! Multi-head attention from one sequence to another.

use super::attention::without_padding;
use crate::error::Result;
use crate::graph::Node;
use crate::nn::transformer::Part;
use crate::nn::transformer::attention_pass::{AttentionPass, KeysAndValues, Qkv, Source};
use crate::nn::{Dense, Dropout};
use crate::shape::{
    At, Before, BiasOf, Dim, Dyn, LengthsOf, MaskOf, PaddingMask, Project, SameBatch, Sequence, Shape, Size,
    check,
};
use crate::tensor::raw::{self, Options, Raw};
use crate::tensor::shape_error;
use crate::{AttentionOptions, DynTensor, Module, Rng, Tensor};

const LAYER: &str = "CrossAttention";

/// Attention with `H` heads from a sequence `[.., T, D]` to a memory `[.., U, M]`, which gives `[.., T, D]`.
///
/// A preset of [`MultiHeadAttention`](crate::nn::MultiHeadAttention).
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
    dropout: Option<Dropout>,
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
        shape_error::report(raw::require(
            "CrossAttention",
            check::heads(Some(width.get()), Some(heads.get())),
        ));
        Self {
            query: Dense::new_sized(width, width, rng),
            key: Dense::new_sized(memory_width, width, rng),
            value: Dense::new_sized(memory_width, width, rng),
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

    /// Each position of `x` attends to all of `memory`.
    #[track_caller]
    pub fn forward<S, R>(&self, x: &Tensor<S>, memory: &Tensor<R>) -> Tensor<S>
    where
        S: Project<D> + At<-2, Before: SameBatch<Before<R, -2>>>,
        R: Project<M> + At<-2>,
    {
        self.forward_cached(x, &self.keys_and_values(memory))
    }

    /// Each position of `x` attends to those of `memory` at which `attention_mask`, of shape `[.., U]`, is true. What the
    /// padding holds has no effect. PyTorch's `key_padding_mask` is the opposite of this mask.
    #[track_caller]
    pub fn forward_masked<S, R, K: Shape>(
        &self,
        x: &Tensor<S>,
        memory: &Tensor<R>,
        attention_mask: &Tensor<K, bool>,
    ) -> Tensor<S>
    where
        S: Project<D> + At<-2, Before: SameBatch<Before<R, -2>>>,
        R: Project<M> + At<-2> + At<-1, Without: PaddingMask<K>>,
    {
        self.forward_cached(x, &self.keys_and_values_masked(memory, attention_mask))
    }

    /// The part of [`forward`](Self::forward) that depends on the memory alone, for a decoder that attends to it at
    /// every step.
    #[track_caller]
    pub fn keys_and_values<R: Project<M> + At<-2>>(
        &self,
        memory: &Tensor<R>,
    ) -> KeysAndValues<Before<R, -2>> {
        const { check::require([check::features(M::SIZE, R::AXES)]) };
        KeysAndValues::of(self.pass().source(&memory.raw, None))
    }

    /// The same for [`forward_masked`](Self::forward_masked).
    #[track_caller]
    pub fn keys_and_values_masked<R, K: Shape>(
        &self,
        memory: &Tensor<R>,
        attention_mask: &Tensor<K, bool>,
    ) -> KeysAndValues<Before<R, -2>>
    where
        R: Project<M> + At<-2> + At<-1, Without: PaddingMask<K>>,
    {
        const { check::require([check::same_shape(R::AXES.without_last(1), K::AXES)]) };
        match shape_error::report(without_padding(LAYER, &memory.raw, &attention_mask.raw)) {
            Some((cleared, mask)) => {
                KeysAndValues::of(self.pass().source(&memory.raw.with_node(cleared), Some(mask)))
            }
            None => self.keys_and_values(memory),
        }
    }

    /// Each position of `x` attends to the memory that `cached` was made of.
    #[track_caller]
    pub fn forward_cached<S, P: Shape>(&self, x: &Tensor<S>, cached: &KeysAndValues<P>) -> Tensor<S>
    where
        S: Project<D> + At<-2, Before: SameBatch<P>>,
    {
        const {
            check::require([
                check::features(D::SIZE, S::AXES),
                check::same_shape(S::AXES.without_last(2), P::AXES),
            ])
        };
        DynTensor::checked(self.attend(&x.raw, &cached.source, Options::default())).fit()
    }

    /// The same with a scale, a bias or any other options. The scores have the shape `[.., H, T, U]`, and the memory's
    /// padding stays hidden. `cached` has no `U` in its type, so that axis is checked when the op is built.
    #[track_caller]
    pub fn forward_with<S, P: Shape, Mask, B, L>(
        &self,
        x: &Tensor<S>,
        cached: &KeysAndValues<P>,
        options: &AttentionOptions<Mask, B, L>,
    ) -> Tensor<S>
    where
        S: Project<D> + Sequence + At<-2, Before: SameBatch<P>>,
        Mask: Shape + MaskOf<S::Scores<H, Mask::Last>>,
        B: Shape + BiasOf<S::Scores<H, B::Last>>,
        L: Shape + LengthsOf<S::Heads<H>>,
    {
        const {
            check::require([
                check::features(D::SIZE, S::AXES),
                check::same_shape(S::AXES.without_last(2), P::AXES),
                check::options(S::Scores::<H, Dyn>::AXES, [Mask::AXES, B::AXES, L::AXES]),
            ])
        };
        DynTensor::checked(self.attend(&x.raw, &cached.source, options.raw.clone())).fit()
    }

    #[track_caller]
    fn attend(&self, x: &Raw, source: &Source, options: Options) -> Result<Node> {
        let memory = &source.shape;
        if x.node.shape()[..x.axis(LAYER, -2)?] != memory.node.shape()[..memory.axis(LAYER, -2)?] {
            return x.mismatch(LAYER, memory, "the axes before the length must be equal");
        }
        self.pass().attend_to(x, source, options)
    }

    fn pass(&self) -> AttentionPass<'_> {
        let qkv: Qkv<&dyn Part> = Qkv::Separate { query: &self.query, key: &self.key, value: &self.value };
        AttentionPass {
            dropout: self.dropout.as_ref(),
            ..AttentionPass::plain(LAYER, qkv, &self.out, self.heads)
        }
    }
}

//! Multi-head attention from one sequence to another.

use std::marker::PhantomData;

use super::attention::{axes_of_scores, without_padding};
use super::{Dense, Dropout};
use crate::error::Result;
use crate::graph::Node;
use crate::shape::{
    At, Before, BiasOf, Dim, Dyn, LengthsOf, MaskOf, PaddingMask, Project, SameBatch, Sequence, Shape, Size,
    check,
};
use crate::tensor::misfit;
use crate::tensor::raw::{self, Options, Raw};
use crate::{AttentionOptions, DynTensor, Forward, Module, Rng, Tensor};

const LAYER: &str = "CrossAttention";

/// What a [`CrossAttention`] has made of a memory with the leading axes `P`. They are computed once, however often they
/// are attended to, and so belong to the weights that the layer had then.
pub struct KeysAndValues<P> {
    /// Its shape alone.
    memory: Raw,
    keys: DynTensor,
    values: DynTensor,
    mask: Option<DynTensor<bool>>,
    leading: PhantomData<fn() -> P>,
}

crate::opaque::debug_as_name!([P] KeysAndValues<P>);

/// Attention with `H` heads from a sequence `[.., T, D]` to a memory `[.., U, M]`, which gives `[.., T, D]`.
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
        misfit::report(raw::require("CrossAttention", check::heads(Some(width.get()), Some(heads.get()))));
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

    /// Each position of `x` attends to those of `memory` at which `is_real`, of shape `[.., U]`, is true. What the
    /// padding holds has no effect. PyTorch's `key_padding_mask` is the opposite of this mask.
    #[track_caller]
    pub fn forward_masked<S, R, K: Shape>(
        &self,
        x: &Tensor<S>,
        memory: &Tensor<R>,
        is_real: &Tensor<K, bool>,
    ) -> Tensor<S>
    where
        S: Project<D> + At<-2, Before: SameBatch<Before<R, -2>>>,
        R: Project<M> + At<-2> + At<-1, Without: PaddingMask<K>>,
    {
        self.forward_cached(x, &self.keys_and_values_masked(memory, is_real))
    }

    /// The part of [`forward`](Self::forward) that depends on the memory alone, for a decoder that attends to it at
    /// every step.
    #[track_caller]
    pub fn keys_and_values<R: Project<M> + At<-2>>(
        &self,
        memory: &Tensor<R>,
    ) -> KeysAndValues<Before<R, -2>> {
        const { check::require([check::features(M::SIZE, R::AXES)]) };
        misfit::report(memory.raw.axis(LAYER, -2));
        self.project(memory.raw.clone(), None)
    }

    /// The same for [`forward_masked`](Self::forward_masked).
    #[track_caller]
    pub fn keys_and_values_masked<R, K: Shape>(
        &self,
        memory: &Tensor<R>,
        is_real: &Tensor<K, bool>,
    ) -> KeysAndValues<Before<R, -2>>
    where
        R: Project<M> + At<-2> + At<-1, Without: PaddingMask<K>>,
    {
        const { check::require([check::same_shape(R::AXES.without_last(1), K::AXES)]) };
        match misfit::report(without_padding(LAYER, &memory.raw, &is_real.raw)) {
            Some((cleared, mask)) => self.project(memory.raw.with_node(cleared), Some(mask)),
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
        DynTensor::checked(self.attend(&x.raw, cached, Options::default())).fit()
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
        DynTensor::checked(self.attend(&x.raw, cached, options.raw.clone())).fit()
    }

    #[track_caller]
    fn project<P>(&self, memory: Raw, mask: Option<DynTensor<bool>>) -> KeysAndValues<P> {
        let untyped = DynTensor::wrap(memory.node.clone());
        KeysAndValues {
            keys: self.key.forward(&untyped).split_heads_sized(self.heads),
            values: self.value.forward(&untyped).split_heads_sized(self.heads),
            memory: memory.with_node(memory.node.placeholder()),
            mask,
            leading: PhantomData,
        }
    }

    #[track_caller]
    fn attend<P>(&self, x: &Raw, cached: &KeysAndValues<P>, mut options: Options) -> Result<Node> {
        let KeysAndValues { memory, keys, values, mask, .. } = cached;
        if x.node.shape()[..x.axis(LAYER, -2)?] != memory.node.shape()[..memory.axis(LAYER, -2)?] {
            return x.misfit(LAYER, memory, "the axes before the length must be equal");
        }
        options.line_up(&axes_of_scores(x, H::AXIS, memory))?;
        if let Some(padding) = mask {
            let own = options.mask.map(|own| DynTensor::<bool>::wrap(own.node));
            options.mask = Some(own.map_or_else(|| padding.clone(), |own| padding & own).raw);
        }
        options.dropout = options.dropout.or_else(|| self.dropout.as_ref()?.draw());
        let options: AttentionOptions = AttentionOptions::wrap(options);
        let queries = self.query.forward(&DynTensor::wrap(x.node.clone())).split_heads_sized(self.heads);
        Ok(self.out.forward(&queries.attention_with(keys, values, &options).merge_heads()).raw.node)
    }
}

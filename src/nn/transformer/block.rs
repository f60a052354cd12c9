//! The block of a transformer.

use super::residual::Residual;
use super::{BlockMlp, BlockNames, KeysAndValues, MultiHeadAttention};
use crate::nn::{Dropout, KvCache, Norm, Optional, Rotation, Vector};
use crate::shape::compare::after;
use crate::shape::{At, Before, Dim, Dyn, Project, SameBatch, Sequence, Shape};
use crate::{AttentionOptions, Forward, Module, Param, Rng, Tensor, Visitor};

/// Self-attention with heads of `E` features, and then an MLP, each with a norm and a residual connection:
/// `[.., length, D] -> [.., length, D]`. Every transformer in [`models`](crate::models) is a stack of these.
///
/// This is a block of Mistral, with the paths of Hugging Face's files:
///
/// ```
/// # use shapewise::{nn::*, prelude::*};
/// dim!(Hidden, HeadDim);
/// let (hidden, head_dim, rng) = (Hidden::size(32), HeadDim::size(8), &mut Rng::new(0));
/// let attention = AttentionConfig::new(4, head_dim).kv_heads(2).causal().window(16).without_bias();
/// let mlp = MlpConfig::new(64, Activation::Silu).gated().without_bias();
/// let block = TransformerBlock::new(RmsNorm::new_sized(hidden), attention.build(hidden, rng), mlp.build(hidden, rng))
///     .named(BlockNames::LLAMA);
/// assert_eq!(block.parameters()[1].0, "self_attn.q_proj.weight");
/// ```
#[derive(Clone, Debug)]
pub struct TransformerBlock<D: Dim, E: Dim = Dyn, A = MultiHeadAttention<D, E>> {
    /// The norm of the self-attention.
    pub attn_norm: Norm<D>,
    /// The self-attention, or the layer that [takes its place](Self::with_mixer).
    pub attn: A,
    /// The norm of the MLP.
    pub mlp_norm: Norm<D>,
    /// The MLP.
    pub mlp: BlockMlp<D>,
    cross: Option<Cross<D, E>>,
    attn_out_norm: Option<Norm<D>>,
    mlp_out_norm: Option<Norm<D>>,
    attn_scale: Option<Param<Vector<D>>>,
    mlp_scale: Option<Param<Vector<D>>>,
    dropout: Option<Dropout>,
    drops_attention: bool,
    drops_mlp: bool,
    drop_path: Option<Dropout>,
    is_pre_norm: bool,
    names: BlockNames,
}

#[derive(Clone, Debug)]
struct Cross<D: Dim, E: Dim> {
    norm: Norm<D>,
    attn: MultiHeadAttention<D, E>,
}

#[diagnostic::do_not_recommend]
impl<D: Dim, E: Dim, A: Module> Module for TransformerBlock<D, E, A> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let names = &self.names;
        let mut visit = |norm: (&str, &dyn Module), layer: (&str, &dyn Module)| {
            for (path, part) in if names.lists_norms_first { [norm, layer] } else { [layer, norm] } {
                if path.is_empty() { part.visit(visitor) } else { visitor.child(path, part) }
            }
        };
        visit((names.attn_norm, &self.attn_norm), (names.attn, &self.attn));
        if let Some(cross) = &self.cross {
            visit((names.cross_attn_norm, &cross.norm), (names.cross_attn, &cross.attn));
        }
        visit(("", &NormsAroundMlp(self)), (names.mlp, &self.mlp));
        visitor.child(names.attn_scale, &self.attn_scale);
        visitor.child(names.mlp_scale, &self.mlp_scale);
        visitor.child("dropout", &self.dropout);
        visitor.child("drop_path", &self.drop_path);
    }
}

/// The MLP's norm between the two sandwich norms, which is the order of Gemma's parameters.
struct NormsAroundMlp<'a, D: Dim, E: Dim, A>(&'a TransformerBlock<D, E, A>);

#[diagnostic::do_not_recommend]
impl<D: Dim, E: Dim, A: Module> Module for NormsAroundMlp<'_, D, E, A> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let Self(block) = self;
        visitor.child(block.names.attn_out_norm, &block.attn_out_norm);
        visitor.child(block.names.mlp_norm, &block.mlp_norm);
        visitor.child(block.names.mlp_out_norm, &block.mlp_out_norm);
    }
}

impl<D: Dim, E: Dim> TransformerBlock<D, E> {
    /// With a copy of `norm`, a `LayerNorm` or an `RmsNorm` with or without weights, before each of the two layers. `mlp`
    /// is an [`Mlp`](super::Mlp) or a [`MixtureOfExperts`](crate::nn::MixtureOfExperts).
    pub fn new(
        norm: impl Into<Norm<D>>,
        attn: MultiHeadAttention<D, E>,
        mlp: impl Into<BlockMlp<D>>,
    ) -> Self {
        Self::of(norm.into(), attn, mlp.into())
    }

    /// With a layer and a copy of the norm for [`cross_attend`](Self::cross_attend), as in T5's decoder.
    #[must_use]
    pub fn cross_attention(self, attn: MultiHeadAttention<D, E>) -> Self {
        let attn = attn.named(self.attn.names);
        Self { cross: Some(Cross { norm: self.attn_norm.clone(), attn }), ..self }
    }

    /// With these paths for its parameters.
    #[must_use]
    pub fn named(mut self, names: BlockNames) -> Self {
        self.attn.names = names.attn_parts;
        if let Some(cross) = &mut self.cross {
            cross.attn.names = names.attn_parts;
        }
        if let BlockMlp::Dense(mlp) = &mut self.mlp {
            mlp.names = names.mlp_parts;
        }
        Self { names, ..self }
    }

    /// [`attend`](Self::attend) and then [`feed_forward`](Self::feed_forward), as in a decoder.
    ///
    /// # Panics
    /// As [`MultiHeadAttention::forward_cached`].
    #[track_caller]
    pub fn forward_cached<S: Project<D> + Sequence>(
        &self,
        x: &Tensor<S>,
        rotation: impl Optional<Rotation<E>>,
        cache: Option<&mut KvCache>,
    ) -> Tensor<S> {
        self.forward_with(x, rotation, &AttentionOptions::new(), cache)
    }

    /// The same with a mask, a bias, lengths or documents, as in [`MultiHeadAttention::forward_with`].
    #[track_caller]
    pub fn forward_with<S: Project<D> + Sequence, M, B, L, I>(
        &self,
        x: &Tensor<S>,
        rotation: impl Optional<Rotation<E>>,
        options: &AttentionOptions<M, B, L, I>,
        cache: Option<&mut KvCache>,
    ) -> Tensor<S> {
        self.feed_forward(&self.attend(x, rotation, options, cache))
    }

    /// The first half of the block: [`MultiHeadAttention::forward_with`], with its norm and its residual connection.
    #[track_caller]
    pub fn attend<S: Project<D> + Sequence, M, B, L, I>(
        &self,
        x: &Tensor<S>,
        rotation: impl Optional<Rotation<E>>,
        options: &AttentionOptions<M, B, L, I>,
        cache: Option<&mut KvCache>,
    ) -> Tensor<S> {
        let residual = self.around_attention();
        residual.add(x, self.attn.forward_with(&residual.input(x), rotation, options, cache))
    }

    /// The keys and values of another sequence, for [`cross_attend`](Self::cross_attend).
    ///
    /// # Panics
    /// If the block has no [`cross_attention`](Self::cross_attention).
    #[track_caller]
    pub fn keys_and_values<R: Sequence + At<-2>>(&self, source: &Tensor<R>) -> KeysAndValues<Before<R, -2>> {
        self.cross().attn.keys_and_values(source)
    }

    /// What a decoder calls between the two halves: [`MultiHeadAttention::forward_cross`], with its norm and its residual
    /// connection. No other method attends to a source.
    ///
    /// # Panics
    /// If the block has no [`cross_attention`](Self::cross_attention).
    #[track_caller]
    pub fn cross_attend<S, P: Shape, M, B, L>(
        &self,
        x: &Tensor<S>,
        source: &KeysAndValues<P>,
        options: &AttentionOptions<M, B, L>,
    ) -> Tensor<S>
    where
        S: Project<D> + At<-2, Before: SameBatch<P>>,
    {
        let cross = self.cross();
        let residual = self.residual(&cross.norm, self.drops_attention);
        residual.add(x, cross.attn.forward_cross(&residual.input(x), source, options))
    }

    #[track_caller]
    fn cross(&self) -> &Cross<D, E> {
        self.cross.as_ref().expect("TransformerBlock: it was built without `cross_attention`")
    }
}

impl<D: Dim, E: Dim, A> TransformerBlock<D, E, A> {
    /// A block with any layer in the place of attention, such as a [`GatedDeltaNet`](crate::nn::GatedDeltaNet), which
    /// [`attend_by`](Self::attend_by) runs. `mixer` and `mlp` keep the paths within them.
    pub fn with_mixer(
        norm: impl Into<Norm<D>>,
        mixer: A,
        mlp: impl Into<BlockMlp<D>>,
        names: BlockNames,
    ) -> Self {
        Self { names, ..Self::of(norm.into(), mixer, mlp.into()) }
    }

    fn of(norm: Norm<D>, attn: A, mlp: BlockMlp<D>) -> Self {
        Self {
            attn_norm: norm.clone(),
            attn,
            mlp_norm: norm,
            mlp,
            cross: None,
            attn_out_norm: None,
            mlp_out_norm: None,
            attn_scale: None,
            mlp_scale: None,
            dropout: None,
            drops_attention: true,
            drops_mlp: true,
            drop_path: None,
            is_pre_norm: true,
            names: BlockNames::DEFAULT,
        }
    }

    /// With each norm after its residual connection, as in BERT.
    #[must_use]
    pub fn post_norm(self) -> Self {
        Self { is_pre_norm: false, ..self }
    }

    /// With further copies of the norm on the outputs of the self-attention and the MLP, as in Gemma 2.
    #[must_use]
    pub fn sandwich_norms(self) -> Self {
        Self {
            attn_out_norm: Some(self.attn_norm.clone()),
            mlp_out_norm: Some(self.mlp_norm.clone()),
            ..self
        }
    }

    /// With a learned factor for each feature of what the self-attention adds, and another for the MLP, as in DINOv2. Both
    /// start as `initial`.
    #[doc(alias = "LayerScale")]
    #[must_use]
    pub fn layer_scales(self, initial: &Tensor<Vector<D>>) -> Self {
        let scale = || Some(Param::new(initial.clone()));
        Self { attn_scale: scale(), mlp_scale: scale(), ..self }
    }

    /// In training mode, drops this share of what each layer adds to the residual.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn dropout(self, rate: f64, rng: &mut Rng) -> Self {
        Self { dropout: Some(Dropout::new(rate, rng)), drops_attention: true, drops_mlp: true, ..self }
    }

    /// In place of [`dropout`](Self::dropout): drops only from what the MLP adds, as DistilBERT does.
    #[must_use]
    #[track_caller]
    pub fn mlp_dropout(self, rate: f64, rng: &mut Rng) -> Self {
        Self { drops_attention: false, ..self.dropout(rate, rng) }
    }

    /// In place of [`dropout`](Self::dropout): drops only from what attention adds, as ModernBERT does.
    #[must_use]
    #[track_caller]
    pub fn attn_dropout(self, rate: f64, rng: &mut Rng) -> Self {
        Self { drops_mlp: false, ..self.dropout(rate, rng) }
    }

    /// Stochastic depth: in training mode, each layer adds nothing to this share of the sequences, and more to the others.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn drop_path(self, rate: f64, rng: &mut Rng) -> Self {
        Self { drop_path: Some(Dropout::new(rate, rng)), ..self }
    }

    /// The second half: the MLP, with its norm and its residual connection. It works on each token alone, so the last
    /// block may be given only those that are [wanted](crate::nn::Positions::wanted).
    #[track_caller]
    pub fn feed_forward<S: Project<D>>(&self, x: &Tensor<S>) -> Tensor<S> {
        let residual = self.around_mlp();
        residual.add(x, self.mlp.forward(&residual.input(x)))
    }

    /// The first half, where `run` is given the block's attention or mixer and its input, and gives that layer's output.
    #[track_caller]
    pub fn attend_by<S: Project<D>>(
        &self,
        x: &Tensor<S>,
        run: impl FnOnce(&A, &Tensor<S>) -> Tensor<S>,
    ) -> Tensor<S> {
        let residual = self.around_attention();
        residual.add(x, run(&self.attn, &residual.input(x)))
    }

    /// Likewise the second half, as for something that runs beside the MLP within its residual connection.
    #[track_caller]
    pub fn feed_forward_by<S: Project<D>>(
        &self,
        x: &Tensor<S>,
        run: impl FnOnce(&BlockMlp<D>, &Tensor<S>) -> Tensor<S>,
    ) -> Tensor<S> {
        let residual = self.around_mlp();
        residual.add(x, run(&self.mlp, &residual.input(x)))
    }

    fn around_attention(&self) -> Residual<'_, Norm<D>> {
        Residual {
            out_norm: self.attn_out_norm.as_ref(),
            scale: self.attn_scale.as_ref().map(|scale| scale.tensor().into_dyn()),
            ..self.residual(&self.attn_norm, self.drops_attention)
        }
    }

    fn around_mlp(&self) -> Residual<'_, Norm<D>> {
        Residual {
            out_norm: self.mlp_out_norm.as_ref(),
            scale: self.mlp_scale.as_ref().map(|scale| scale.tensor().into_dyn()),
            ..self.residual(&self.mlp_norm, self.drops_mlp)
        }
    }

    /// What the residual connections of all its layers share.
    fn residual<'a>(&'a self, norm: &'a Norm<D>, has_dropout: bool) -> Residual<'a, Norm<D>> {
        Residual {
            norm,
            is_pre_norm: self.is_pre_norm,
            out_norm: None,
            scale: None,
            dropout: if has_dropout { self.dropout.as_ref() } else { None },
            drop_path: self.drop_path.as_ref(),
        }
    }
}

impl<S: Project<D> + Sequence, D: Dim, E: Dim> Forward<Tensor<S>> for TransformerBlock<D, E> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        self.forward_cached(x, None, None)
    }
}

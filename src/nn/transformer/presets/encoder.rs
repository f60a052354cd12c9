//! The block of a transformer encoder.

use super::attention::without_padding;
use super::decoder::constant_sizes;
use super::{FeedForward, SelfAttention};
use crate::nn::transformer::residual::Residual;
use crate::nn::{Dropout, LayerNorm};
use crate::shape::compare::after;
use crate::shape::{
    At, BiasOf, Dim, DocumentsOf, LengthsOf, MaskOf, PaddingMask, Project, Sequence, Shape, Size, check,
};
use crate::tensor::shape_error;
use crate::{AttentionOptions, Forward, Module, Rng, Tensor};

/// A [`DecoderBlock`](super::DecoderBlock) in which each position sees all: `[.., length, D] -> [.., length, D]`.
///
/// PyTorch's `TransformerEncoderLayer` with `norm_first` and the tanh GELU. Dropout acts on the attention's weights, and on
/// what each half adds. A preset of [`TransformerBlock`](crate::nn::TransformerBlock).
#[derive(Module, Clone, Debug)]
pub struct EncoderBlock<D: Dim, H: Dim, F: Dim> {
    /// That of the attention.
    pub attn_norm: LayerNorm<D>,
    /// The attention.
    pub attn: SelfAttention<D, H>,
    /// That of the MLP.
    pub mlp_norm: LayerNorm<D>,
    /// The MLP.
    pub mlp: FeedForward<D, F>,
    dropout: Dropout,
    #[module(skip)]
    is_pre_norm: bool,
}

impl<D: Dim, H: Dim, F: Dim> EncoderBlock<D, H, F> {
    /// A width that does not split into the heads fails the build.
    ///
    /// # Panics
    /// If `dropout` is not between 0 and 1.
    #[track_caller]
    pub fn new(dropout: f64, rng: &mut Rng) -> Self {
        const { check::require([constant_sizes::<D, H, F>()]) };
        Self::new_sized(Size::constant(), Size::constant(), Size::constant(), dropout, rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    #[track_caller]
    pub fn new_sized(
        width: Size<D>,
        heads: Size<H>,
        intermediate_size: Size<F>,
        dropout: f64,
        rng: &mut Rng,
    ) -> Self {
        Self {
            attn_norm: LayerNorm::new_sized(width),
            attn: SelfAttention::new_sized(width, heads, rng).dropout(dropout, rng),
            mlp_norm: LayerNorm::new_sized(width),
            mlp: FeedForward::new_sized(width, intermediate_size, rng),
            dropout: Dropout::new(dropout, rng),
            is_pre_norm: true,
        }
    }

    /// With each norm after its residual connection, as in BERT and by PyTorch's default.
    #[must_use]
    pub fn post_norm(self) -> Self {
        Self { is_pre_norm: false, ..self }
    }

    /// As [`SelfAttention::forward_masked`].
    #[track_caller]
    pub fn forward_masked<S, K: Shape>(&self, x: &Tensor<S>, attention_mask: &Tensor<K, bool>) -> Tensor<S>
    where
        S: Project<D> + Sequence + At<-1, Without: PaddingMask<K>>,
    {
        const { check::require([check::same_shape(S::AXES.without_last(1), K::AXES)]) };
        let Some((cleared, mask)) =
            shape_error::report(without_padding("EncoderBlock", &x.raw, &attention_mask.raw))
        else {
            return x.clone();
        };
        self.forward_with(&Tensor::wrap(cleared), &AttentionOptions::new().mask(&mask))
    }

    /// As [`SelfAttention::forward_with`].
    #[track_caller]
    pub fn forward_with<S, M, B, L, I>(
        &self,
        x: &Tensor<S>,
        options: &AttentionOptions<M, B, L, I>,
    ) -> Tensor<S>
    where
        S: Project<D> + Sequence,
        M: Shape + MaskOf<S::Scores<H, S::Length>>,
        B: Shape + BiasOf<S::Scores<H, S::Length>>,
        L: Shape + LengthsOf<S::Heads<H>>,
        I: Shape + DocumentsOf<S::Scores<H, S::Length>>,
    {
        let attn = Residual::new(&self.attn_norm, self.is_pre_norm, &self.dropout);
        let x = attn.add(x, self.attn.forward_with(&attn.input(x), options));
        let mlp = Residual::new(&self.mlp_norm, self.is_pre_norm, &self.dropout);
        mlp.add(&x, self.mlp.forward(&mlp.input(&x)))
    }
}

impl<S: Project<D> + Sequence, D: Dim, H: Dim, F: Dim> Forward<Tensor<S>> for EncoderBlock<D, H, F> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        self.forward_with(x, &AttentionOptions::new())
    }
}

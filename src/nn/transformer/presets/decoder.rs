//! The transformer decoder, as in GPT-2.

use super::CausalSelfAttention;
use crate::nn::transformer::mlp::{MlpPass, Up};
use crate::nn::transformer::residual::Residual;
use crate::nn::{Activation, Dense, Dropout, KvCache, LayerNorm};
use crate::shape::compare::after;
use crate::shape::{Dim, Project, Sequence, Shape, Size, check};
use crate::tensor::raw;
use crate::tensor::shape_error;
use crate::{Forward, Module, Rng, Tensor, shape};

/// The transformer's MLP: out to `F` features, through the tanh GELU, and back. `[.., D] -> [.., D]`.
///
/// A preset of [`Mlp`](crate::nn::Mlp).
#[derive(Module, Clone, Debug)]
#[non_exhaustive]
pub struct FeedForward<D: Dim, F: Dim> {
    /// Before the GELU.
    pub up: Dense<D, F>,
    /// After it.
    pub down: Dense<F, D>,
}

impl<D: Dim, F: Dim> FeedForward<D, F> {
    /// With the weights of [`Dense::new`].
    pub fn new(rng: &mut Rng) -> Self {
        const { check::require([check::constant("new", D::AXIS), check::constant("new", F::AXIS)]) };
        Self::new_sized(Size::constant(), Size::constant(), rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    pub fn new_sized(width: Size<D>, intermediate_size: Size<F>, rng: &mut Rng) -> Self {
        Self {
            up: Dense::new_sized(width, intermediate_size, rng),
            down: Dense::new_sized(intermediate_size, width, rng),
        }
    }
}

impl<S: Project<D>, D: Dim, F: Dim> Forward<Tensor<S>> for FeedForward<D, F> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        let pass = MlpPass {
            up: Up::Plain(&self.up),
            activation: Activation::GeluTanh,
            dropout: None,
            down: &self.down,
        };
        pass.forward(&x.clone().into_dyn()).fit()
    }
}

/// Attention with `H` heads and an MLP of width `F`, each with a norm before it, and dropout and a residual
/// connection after it. `[.., length, D] -> [.., length, D]`.
///
/// A preset of [`TransformerBlock`](crate::nn::TransformerBlock).
#[derive(Module, Clone, Debug)]
pub struct DecoderBlock<D: Dim, H: Dim, F: Dim> {
    /// Before the attention.
    pub attn_norm: LayerNorm<D>,
    /// The attention.
    pub attn: CausalSelfAttention<D, H>,
    /// Before the MLP.
    pub mlp_norm: LayerNorm<D>,
    /// The MLP.
    pub mlp: FeedForward<D, F>,
    dropout: Dropout,
}

impl<D: Dim, H: Dim, F: Dim> DecoderBlock<D, H, F> {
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
            attn: CausalSelfAttention::new_sized(width, heads, rng),
            mlp_norm: LayerNorm::new_sized(width),
            mlp: FeedForward::new_sized(width, intermediate_size, rng),
            dropout: Dropout::new(dropout, rng),
        }
    }

    /// As [`CausalSelfAttention::forward_cached`].
    #[track_caller]
    pub fn forward_cached<S: Project<D> + Sequence>(
        &self,
        x: &Tensor<S>,
        cache: Option<&mut KvCache>,
    ) -> Tensor<S> {
        let attn = Residual::new(&self.attn_norm, true, &self.dropout);
        let x = attn.add(x, self.attn.forward_cached(&attn.input(x), cache));
        let mlp = Residual::new(&self.mlp_norm, true, &self.dropout);
        mlp.add(&x, self.mlp.forward(&mlp.input(&x)))
    }
}

pub(super) const fn constant_sizes<D: Dim, H: Dim, F: Dim>() -> check::Verdict {
    check::first([check::all_constant("new", <shape![D, H, F]>::AXES), check::heads(D::SIZE, H::SIZE)])
}

impl<S: Project<D> + Sequence, D: Dim, H: Dim, F: Dim> Forward<Tensor<S>> for DecoderBlock<D, H, F> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        self.forward_cached(x, None)
    }
}

/// [`DecoderBlock`]s and a final norm: `[.., length, D] -> [.., length, D]`.
#[derive(Module, Clone, Debug)]
#[non_exhaustive]
pub struct Decoder<D: Dim, H: Dim, F: Dim> {
    /// In the order in which they run.
    pub blocks: Vec<DecoderBlock<D, H, F>>,
    /// After the last block.
    pub norm: LayerNorm<D>,
}

impl<D: Dim, H: Dim, F: Dim> Decoder<D, H, F> {
    /// With `layers` blocks, as [`DecoderBlock::new`] makes them.
    ///
    /// # Panics
    /// If they are more than 65,535.
    #[track_caller]
    pub fn new(layers: usize, dropout: f64, rng: &mut Rng) -> Self {
        const { check::require([constant_sizes::<D, H, F>()]) };
        Self::new_sized(Size::constant(), Size::constant(), Size::constant(), layers, dropout, rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    #[track_caller]
    pub fn new_sized(
        width: Size<D>,
        heads: Size<H>,
        intermediate_size: Size<F>,
        layers: usize,
        dropout: f64,
        rng: &mut Rng,
    ) -> Self {
        const MAX_LAYERS: usize = 65_535;
        if layers > MAX_LAYERS {
            shape_error::report::<()>(raw::fail(
                "Decoder",
                format_args!("there are {layers} layers, and the limit is {MAX_LAYERS}"),
            ));
            return Self { blocks: Vec::new(), norm: LayerNorm::new_sized(width) };
        }
        let mut blocks = Vec::with_capacity(layers);
        for _ in 0..layers {
            blocks.push(DecoderBlock::new_sized(width, heads, intermediate_size, dropout, rng));
        }
        Self { blocks, norm: LayerNorm::new_sized(width) }
    }
}

impl<S: Project<D> + Sequence, D: Dim, H: Dim, F: Dim> Forward<Tensor<S>> for Decoder<D, H, F> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        let mut x = x.clone();
        for block in &self.blocks {
            x = block.forward(&x);
        }
        self.norm.forward(&x)
    }
}

//! The options of attention.

use super::raw::{self, Raw};
use super::{DynTensor, Rng, Tensor};
use crate::error::Result;
use crate::graph::Key;
use crate::ir::{Attention, Float};

/// Options for [`Tensor::attention_with`], which gives `softmax(cap(scale q k^T) + bias) v` over the keys that each of
/// `T` queries sees of `U`. The last query goes with the last key.
///
/// ```
/// # use shapewise::{AttentionOptions, prelude::*};
/// let q = Tensor::<shape![3, 4]>::zeros();
/// let v = Tensor::new([[1.0f32], [3.0], [7.0]]);
/// let options = AttentionOptions::new().causal().window(2);
/// assert_eq!(q.attention_with(&q, &v, &options).to_vec()?, [1.0, 2.0, 5.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// Setting an option again replaces it, so add two biases, or join two masks, beforehand.
///
/// No `T x U` scores are held under any of them, except for the gradient of a bias. Each new value of a number here compiles a plan.
#[derive(Clone, Default)]
pub struct AttentionOptions {
    causal: bool,
    scale: Option<f64>,
    window: Option<usize>,
    soft_cap: Option<f64>,
    pub(super) mask: Option<Raw>,
    pub(super) lengths: Option<Raw>,
    is_padded: bool,
    pub(super) bias: Option<Raw>,
    pub(super) dropout: Option<(f64, Key)>,
}

crate::opaque::debug_as_name!([] AttentionOptions);

impl AttentionOptions {
    /// Those of plain [`attention`](Tensor::attention).
    pub fn new() -> Self {
        Self::default()
    }

    /// No query sees a key after its own.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// A finite factor for the scores, in place of `1 / sqrt(width)`.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// A query sees only the keys that are less than `window` from its own. That must be at least 1.
    #[must_use]
    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    /// Turns each scaled score into `cap * tanh(score / cap)`, for a finite `cap` above 0.
    #[must_use]
    pub fn soft_cap(self, cap: f64) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// A query sees only the keys where `mask`, which broadcasts to `[.., T, U]`, is true.
    #[must_use]
    pub fn mask<S>(self, mask: &Tensor<S, bool>) -> Self {
        Self { mask: Some(mask.raw.clone()), ..self }
    }

    /// Only the first so many keys count, and the last query goes with the last of those. `lengths` broadcasts to the
    /// leading axes, so for `[batch, heads, T, D]` it is `[batch, 1]`.
    #[must_use]
    pub fn lengths<S>(self, lengths: &Tensor<S, u32>) -> Self {
        Self { lengths: Some(lengths.raw.clone()), ..self }
    }

    /// For sequences that attend to themselves both ways. The padding after their `lengths` gives zeros, and costs no work.
    pub(crate) fn padded<S>(lengths: &Tensor<S, u32>) -> Self {
        Self { is_padded: true, ..Self::new().lengths(lengths) }
    }

    /// Adds `bias`, which broadcasts to `[.., T, U]`, to the scores. It gets a gradient.
    #[must_use]
    pub fn bias<S, T: Float>(self, bias: &Tensor<S, T>) -> Self {
        Self { bias: Some(bias.raw.clone()), ..self }
    }

    /// Zeros this share of the softmax's weights, and scales up the rest. Which ones is drawn from `rng` now.
    /// It knows no training mode: leave it out in evaluation.
    #[must_use]
    pub fn dropout(self, rate: f64, rng: &mut Rng) -> Self {
        Self { dropout: Some((rate, rng.key())), ..self }
    }

    /// With `mask` as well as their own.
    #[track_caller]
    pub(crate) fn and_mask(self, mask: &DynTensor<bool>) -> Self {
        let both = self.mask.iter().fold(mask.clone(), |mask, own| mask & DynTensor::wrap(own.node.clone()));
        self.mask(&both)
    }

    /// With a layer's dropout, unless these have their own.
    pub(crate) fn or_dropout(self, draw: impl FnOnce() -> Option<(f64, Key)>) -> Self {
        Self { dropout: self.dropout.or_else(draw), ..self }
    }

    /// The bias, for an `op` that takes no other tensors.
    pub(crate) fn only_bias(&self, op: &'static str) -> Result<Option<&Raw>> {
        if self.mask.is_some() || self.lengths.is_some() || self.dropout.is_some() {
            return raw::fail(op, "it takes no mask, lengths or dropout");
        }
        Ok(self.bias.as_ref())
    }

    pub(crate) fn applied_to(&self, plain: Attention) -> Result<Attention> {
        const OP: &str = "attention";
        if let Some(scale) = self.scale.filter(|scale| !scale.is_finite()) {
            return raw::fail(OP, format_args!("the scale must be finite, but is {scale}"));
        }
        if let Some(cap) = self.soft_cap.filter(|cap| !(cap.is_finite() && *cap > 0.0)) {
            return raw::fail(OP, format_args!("the soft cap must be finite and above 0, but is {cap}"));
        }
        if self.window == Some(0) {
            return raw::fail(OP, "the window must be at least 1");
        }
        let rate = self.dropout.as_ref().map(|&(rate, _)| rate);
        rate.into_iter().try_for_each(|rate| raw::require_share(OP, "the rate of dropout", rate))?;
        Ok(Attention {
            scale: self.scale.map_or(plain.scale, f64::to_bits),
            causal: self.causal,
            is_padded: self.is_padded,
            window: self.window,
            soft_cap: self.soft_cap.map(f64::to_bits),
            dropout: rate.map(f64::to_bits),
            ..plain
        })
    }
}

//! Norms that have no weights.

use super::Tensor;
use crate::ir::Float;
use crate::shape::{At, Shape};

impl<S: Shape, T: Float> Tensor<S, T> {
    /// `x / sqrt(mean(x^2) + eps)` along an axis: an [`RmsNorm`](crate::nn::RmsNorm) without its weights.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// assert_eq!(Tensor::new([2.0f32, -2.0]).rms_norm::<-1>(0.0).to_vec()?, [1.0, -1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn rms_norm<const AXIS: isize>(&self, eps: f64) -> Self
    where
        S: At<AXIS>,
    {
        Self::checked(self.raw.axis("rms_norm", AXIS).map(|axis| self.node().rms_normalize(axis, eps)))
    }

    /// `(x - mean(x)) / sqrt(var(x) + eps)` along an axis: a [`LayerNorm`](crate::nn::LayerNorm) without its weights.
    #[track_caller]
    pub fn layer_norm<const AXIS: isize>(&self, eps: f64) -> Self
    where
        S: At<AXIS>,
    {
        let axis = self.raw.axis("layer_norm", AXIS);
        Self::checked(axis.map(|axis| self.node().in_wide_type(|x| x.standardize(&[axis], eps))))
    }
}

//! Matrix products.

use super::Tensor;
use crate::ir::{Element, Float};
use crate::shape::{Matmul, Shape, check};

impl<S: Shape, T: Element> Tensor<S, T> {
    /// The matrix product: `[.., M, K] x [.., K, N] -> [.., M, N]`.
    ///
    /// Leading axes broadcast. A vector counts as a row on the left and as a column on the right.
    /// Unequal `K`s are a type error.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let x = Tensor::<shape![2, 3]>::ones();
    /// let w = Tensor::<shape![3, 4]>::ones();
    /// assert_eq!(x.matmul(&w).to_vec()?, [3.0; 8]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Panics
    /// If `K` is a run-time dim and its two sizes differ.
    #[track_caller]
    pub fn matmul<R: Shape>(&self, other: &Tensor<R, T>) -> Tensor<<S as Matmul<R>>::Out, T>
    where
        S: Matmul<R>,
        T: Float,
    {
        const { check::require([check::matmul(S::AXES, R::AXES)]) };
        Tensor::checked(self.raw.matmul(&other.raw))
    }
}

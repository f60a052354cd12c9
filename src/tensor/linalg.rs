//! Factorizations, solves and determinants.

use super::raw::System;
use super::{Tensor, shape_error};
use crate::ir::Float;
use crate::shape::{Dim, Matrices, Shape, Solves, Square, check};

type Rows<S> = <S as Matrices>::Rows;
type Cols<S> = <S as Matrices>::Cols;
type Vectors<S, D, T> = Tensor<<S as Matrices>::Vectors<D>, T>;
type Squares<S, D, T> = Tensor<<S as Matrices>::Resized<D, D>, T>;

macro_rules! solves {
    ($($(#[$doc:meta])* $name:ident = $system:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name<R: Shape>(&self, b: &Tensor<R, T>) -> Tensor<<S as Solves<R>>::Out, T>
        where
            S: Square + Solves<R>,
        {
            const { check::require([check::solve(S::AXES, R::AXES)]) };
            Tensor::checked(self.raw.solve(stringify!($name), $system, &b.raw))
        }
    )*};
}

/// Linear algebra on the last two axes, with the feature `linalg`. The axes before them are a batch.
///
/// A matrix that has no such result is an [`Error::Matrix`](crate::Error::Matrix) when the result is evaluated.
/// A GPU sends these ops through the host.
impl<S: Shape, T: Float> Tensor<S, T> {
    /// The lower triangular `L` with `L Lᵀ = self`, which must be positive definite: `[.., N, N] -> [.., N, N]`.
    ///
    /// Only the lower triangle is read. The gradient is symmetric, as in PyTorch.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let a = Tensor::new([[4.0f32, 2.0], [2.0, 2.0]]);
    /// assert_eq!(a.cholesky().to_vec()?, [2.0, 0.0, 1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn cholesky(&self) -> Self
    where
        S: Square,
    {
        const { check::require([check::square(Rows::<S>::SIZE, Cols::<S>::SIZE)]) };
        Self::checked(self.raw.cholesky())
    }

    solves! {
        /// The `x` with `self x = b`, by an LU factorization with row pivoting: `[.., N, N], [.., N, K] -> [.., N, K]`.
        ///
        /// As in [`matmul`](Self::matmul), leading axes broadcast, and `b` may be one vector `[N]`. The matrix must not be singular.
        solve = System::General;
        /// [`solve`](Self::solve) for a lower triangular matrix. The rest of it is not read.
        #[doc(alias = "solve_triangular")]
        solve_lower = System::Triangular { upper: false };
        /// [`solve`](Self::solve) for an upper triangular matrix. The rest of it is not read.
        #[doc(alias = "solve_triangular")]
        solve_upper = System::Triangular { upper: true };
        /// [`solve`](Self::solve) for the matrix that this is the [`cholesky`](Self::cholesky) factor of.
        cholesky_solve = System::Factored;
    }

    /// The inverse, if the matrix is not singular. [`solve`](Self::solve) is faster and more accurate than a product with it.
    #[doc(alias = "inv")]
    #[track_caller]
    pub fn inverse(&self) -> Self
    where
        S: Square,
    {
        const { check::require([check::square(Rows::<S>::SIZE, Cols::<S>::SIZE)]) };
        Self::checked(self.raw.inverse())
    }

    /// The determinant. It overflows easily, and that of a singular matrix has no gradient here.
    #[track_caller]
    pub fn det(&self) -> Tensor<S::Leading, T>
    where
        S: Square,
    {
        const { check::require([check::square(Rows::<S>::SIZE, Cols::<S>::SIZE)]) };
        Tensor::checked(self.raw.det())
    }

    /// The logarithm of the determinant, which must be positive.
    #[track_caller]
    pub fn logdet(&self) -> Tensor<S::Leading, T>
    where
        S: Square,
    {
        const { check::require([check::square(Rows::<S>::SIZE, Cols::<S>::SIZE)]) };
        Tensor::checked(self.raw.slogdet("logdet", true).map(|[_, log]| log))
    }

    /// The determinant's sign, and the logarithm of its magnitude. For a singular matrix they are 0 and -∞.
    #[track_caller]
    pub fn slogdet(&self) -> (Tensor<S::Leading, T>, Tensor<S::Leading, T>)
    where
        S: Square,
    {
        const { check::require([check::square(Rows::<S>::SIZE, Cols::<S>::SIZE)]) };
        let [sign, log] = shape_error::each(self.raw.slogdet("slogdet", false));
        (Tensor::checked(sign), Tensor::checked(log))
    }

    /// The eigenvalues `[.., N]` of a symmetric matrix, ascending, and its eigenvectors as the columns of `[.., N, N]`.
    ///
    /// Only the lower triangle is read, and the gradient is symmetric. The largest element of each vector is positive.
    /// Where eigenvalues repeat, the vectors have no finite gradient.
    #[doc(alias = "eigvalsh")]
    #[track_caller]
    pub fn eigh(&self) -> (Vectors<S, Rows<S>, T>, Self)
    where
        S: Square,
    {
        const { check::require([check::square(Rows::<S>::SIZE, Cols::<S>::SIZE)]) };
        let [values, vectors] = shape_error::each(self.raw.eigh());
        (Tensor::checked(values), Tensor::checked(vectors))
    }

    /// `(Q, R)` with `Q R = self`, for a tall or square matrix: `[.., M, N] -> [.., M, N], [.., N, N]`.
    ///
    /// `Q` has orthonormal columns. `R` is upper triangular, and its diagonal is not negative. The gradient needs a full rank.
    ///
    /// # Panics
    /// If run-time sizes have `M < N`. A [`DynTensor`](crate::DynTensor) may be wide too.
    #[track_caller]
    pub fn qr(&self) -> (Self, Squares<S, Cols<S>, T>)
    where
        S: Matrices,
    {
        const { check::require([check::tall(Rows::<S>::SIZE, Cols::<S>::SIZE)]) };
        let [q, r] = shape_error::each(self.raw.qr("qr", check::tall));
        (Tensor::checked(q), Tensor::checked(r))
    }

    /// [`qr`](Self::qr) for `M <= N`: `[.., M, N] -> [.., M, M], [.., M, N]`.
    #[track_caller]
    pub fn qr_wide(&self) -> (Squares<S, Rows<S>, T>, Self)
    where
        S: Matrices,
    {
        const { check::require([check::wide(Rows::<S>::SIZE, Cols::<S>::SIZE)]) };
        let [q, r] = shape_error::each(self.raw.qr("qr_wide", check::wide));
        (Tensor::checked(q), Tensor::checked(r))
    }

    /// `(U, S, Vᵀ)` with `U diag(S) Vᵀ = self`, for a tall or square matrix: `[.., M, N] -> [.., M, N], [.., N], [.., N, N]`.
    ///
    /// The singular values descend, and the largest element of each column of `U` is positive. Where they repeat or are 0, the
    /// vectors have no finite gradient.
    ///
    /// # Panics
    /// If run-time sizes have `M < N`. A [`DynTensor`](crate::DynTensor) may be wide too.
    #[doc(alias = "svdvals")]
    #[track_caller]
    pub fn svd(&self) -> (Self, Vectors<S, Cols<S>, T>, Squares<S, Cols<S>, T>)
    where
        S: Matrices,
    {
        const { check::require([check::tall(Rows::<S>::SIZE, Cols::<S>::SIZE)]) };
        let [u, s, vt] = shape_error::each(self.raw.svd("svd", check::tall));
        (Tensor::checked(u), Tensor::checked(s), Tensor::checked(vt))
    }

    /// [`svd`](Self::svd) for `M <= N`: `[.., M, N] -> [.., M, M], [.., M], [.., M, N]`.
    #[track_caller]
    pub fn svd_wide(&self) -> (Squares<S, Rows<S>, T>, Vectors<S, Rows<S>, T>, Self)
    where
        S: Matrices,
    {
        const { check::require([check::wide(Rows::<S>::SIZE, Cols::<S>::SIZE)]) };
        let [u, s, vt] = shape_error::each(self.raw.svd("svd_wide", check::wide));
        (Tensor::checked(u), Tensor::checked(s), Tensor::checked(vt))
    }
}

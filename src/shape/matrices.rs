//! The shapes that factorizations and solves take.

use super::compare::after;
use super::messages::{Equations, SquareSides};
use super::{Any, Broadcast, Dim, Dyn, Shape};
use crate::shape;

/// A shape `[.., rows, columns]`.
#[diagnostic::on_unimplemented(
    message = "expected matrices, `[.., rows, columns]`, found the shape `{Self}`"
)]
pub trait Matrices: Shape {
    /// The axes before the matrices.
    type Leading: Shape;
    /// The rows of each.
    type Rows: Dim;
    /// The columns of each.
    type Cols: Dim;
    /// `[.., D]`
    type Vectors<D: Dim>: Shape;
    /// `[.., M, N]`
    type Resized<M: Dim, N: Dim>: Shape;
}
#[diagnostic::do_not_recommend]
impl<P: Shape, A: Dim, B: Dim> Matrices for shape![..P, A, B] {
    type Leading = P;
    type Rows = A;
    type Cols = B;
    type Vectors<D: Dim> = (P, D);
    type Resized<M: Dim, N: Dim> = shape![..P, M, N];
}
#[diagnostic::do_not_recommend]
impl Matrices for Any {
    type Leading = Self;
    type Rows = Dyn;
    type Cols = Dyn;
    type Vectors<D: Dim> = Self;
    type Resized<M: Dim, N: Dim> = Self;
}

/// A shape `[.., N, N]`.
#[diagnostic::on_unimplemented(message = "expected square matrices, `[.., N, N]`, found the shape `{Self}`")]
pub trait Square: Matrices {}
impl<P: Shape, M: Dim + SquareSides<N>, N: Dim> Square for shape![..P, M, N] {}
#[diagnostic::do_not_recommend]
impl Square for Any {}

/// Matrices, and right-hand sides `Rhs` for them: one vector, or matrices whose leading axes broadcast.
#[diagnostic::on_unimplemented(
    message = "cannot solve matrices of shape `{Self}` for right-hand sides of shape `{Rhs}`"
)]
pub trait Solves<Rhs> {
    /// The shape of the solutions.
    type Out: Shape;
}
impl<P: Broadcast<Q>, Q, M: Equations<L>, N: Dim, L, K: Dim> Solves<shape![..Q, L, K]> for shape![..P, M, N] {
    type Out = after!(M: Equations<L> => shape![..P::Out, N, K]);
}
impl<P: Shape, M: Equations<L>, N: Dim, L> Solves<shape![L]> for shape![..P, M, N] {
    type Out = after!(M: Equations<L> => (P, N));
}
impl<S> Solves<S> for Any {
    type Out = Self;
}
impl<P, N> Solves<Any> for (P, N) {
    type Out = Any;
}

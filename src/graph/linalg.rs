//! Solves, and the parts of a factorization's result. A right-hand side is a row here.

use super::Node;
use crate::ir::{Numerical, broadcast_shapes, count};

impl Node {
    /// The axes before the last two.
    fn batch(&self) -> &[usize] {
        &self.shape()[..self.rank() - 2]
    }

    /// This node with `batch` in front of its matrices, by `reshape` or `expand`.
    fn with_batch(&self, batch: &[usize], change: fn(&Self, &[usize]) -> Self) -> Self {
        change(self, &[batch, &self.shape()[self.rank() - 2..]].concat())
    }

    /// A solve, whose second input holds the right-hand sides. The others' leading axes broadcast with its own.
    #[track_caller]
    pub fn solve(op: Numerical, inputs: &[&Self]) -> Self {
        let (matrix, rows) = (inputs[0], inputs[1]);
        let batch = broadcast_shapes(matrix.batch(), rows.batch()).expect("the leading axes broadcast");
        let is_shared = count(matrix.batch()) == 1;
        let operand = |(at, input): (usize, &&Self)| match at {
            // One matrix takes all the rows together, and its gradient needs no sum over the batch.
            1 if is_shared => input.as_rows(),
            _ if is_shared => input.with_batch(&[], Self::reshape),
            _ => input.with_batch(&batch, Self::expand),
        };
        let operands: Vec<Self> = inputs.iter().enumerate().map(operand).collect();
        let solutions = Self::numerical(op, &operands.iter().collect::<Vec<_>>());
        solutions.reshape(&[&batch[..], &rows.shape()[rows.rank() - 2..]].concat())
    }

    /// `self T⁻¹`, or `self T⁻ᵀ` if `transposed`, where `T` is one triangle of `matrix`.
    #[track_caller]
    pub fn over_triangle(&self, matrix: &Self, upper: bool, transposed: bool) -> Self {
        // The rows of `B T⁻¹` solve `Tᵀ x = b`.
        Self::solve(Numerical::SolveTriangular { upper, transposed: !transposed }, &[matrix, self])
    }

    /// Whether each element of its last two axes lies on the diagonal, in a shape that broadcasts.
    pub fn is_diagonal(&self) -> Self {
        self.positions(self.rank() - 2).eq(self.positions(self.rank() - 1))
    }

    /// An identity matrix in the place of each of these.
    pub fn identity_like(&self) -> Self {
        self.is_diagonal().cast(self.dtype()).expand(self.shape())
    }

    /// The arrays of `shapes` that lie one after the other along its last axis.
    fn unpacked<const N: usize>(&self, shapes: [&[usize]; N]) -> [Self; N] {
        let last = self.rank() - 1;
        let mut start = 0;
        shapes.map(|shape| {
            let part = self.fixed_narrow(last, start, count(shape));
            start += count(shape);
            part.regroup(last..last + 1, shape)
        })
    }

    fn matrix_sizes(&self) -> [usize; 3] {
        let [m, n] = [2, 1].map(|back| self.shape()[self.rank() - back]);
        [m, n, m.min(n)]
    }

    /// `Q` and `R`, from the result of `Numerical::Qr` for `a`, or from its gradient.
    pub fn qr_parts(&self, a: &Self) -> [Self; 2] {
        let [m, n, k] = a.matrix_sizes();
        self.unpacked([&[m, k], &[k, n]])
    }

    /// Likewise the eigenvalues and the eigenvectors.
    pub fn eigh_parts(&self, a: &Self) -> [Self; 2] {
        let [_, n, _] = a.matrix_sizes();
        self.unpacked([&[n], &[n, n]])
    }

    /// Likewise `U`, the singular values and `Vᵀ`.
    pub fn svd_parts(&self, a: &Self) -> [Self; 3] {
        let [m, n, k] = a.matrix_sizes();
        self.unpacked([&[m, k], &[k], &[k, n]])
    }

    /// Likewise the determinant's sign and logarithm.
    pub fn slogdet_parts(&self) -> [Self; 2] {
        self.unpacked([&[], &[]])
    }
}

//! Ops that combine the elements along axes. Reduced axes stay, with size 1.

use std::panic::Location;

use super::Node;
use crate::ir::{DType, Dims, Op, ProductTypes, Reduction, broadcast_shapes, count};

impl Node {
    /// `axes` are in increasing order.
    pub fn reduce(&self, op: Reduction, axes: &[usize]) -> Self {
        self.in_wide_type(|x| {
            if axes.is_empty() { x.clone() } else { x.then(Op::Reduce(op, Dims::from_slice(axes))) }
        })
    }

    pub fn sum(&self, axes: &[usize]) -> Self {
        self.reduce(Reduction::Sum, axes)
    }

    pub fn all_axes(&self) -> Dims {
        (0..self.rank()).collect()
    }

    /// The sum of all elements, with no axes.
    pub fn total(&self) -> Self {
        self.sum(&self.all_axes()).reshape(&[])
    }

    /// Undoes a broadcast from `shape`.
    pub fn sum_to(&self, shape: &[usize]) -> Self {
        if self.shape() == shape {
            return self.clone();
        }
        let added = self.rank() - shape.len();
        let broadcast: Dims =
            (0..self.rank()).filter(|&axis| axis < added || shape[axis - added] == 1).collect();
        self.sum(&broadcast).reshape(shape)
    }

    pub fn count_over(&self, axes: &[usize]) -> usize {
        count(&axes.iter().map(|&axis| self.shape()[axis]).collect::<Dims>())
    }

    pub fn mean(&self, axes: &[usize]) -> Self {
        self.in_wide_type(|x| x.sum(axes).div(x.count_over(axes) as f64))
    }

    /// From the distances to the mean, which keeps it accurate far from zero.
    pub fn variance(&self, axes: &[usize], correction: usize) -> Self {
        self.in_wide_type(|x| {
            x.sub(x.mean(axes)).square().sum(axes).div(x.count_over(axes).saturating_sub(correction) as f64)
        })
    }

    /// Where all elements are equal, the gradient is 0 and not the root's infinite slope times 0.
    pub fn deviation(&self, axes: &[usize], correction: usize) -> Self {
        self.in_wide_type(|x| {
            let variance = x.variance(axes, correction);
            let is_flat = variance.eq(0.0);
            variance.except_where(&is_flat, 1.0).sqrt().except_where(&is_flat, 0.0)
        })
    }

    /// `sum(|x|^p)^(1 / p)` and its limits. At a zero the gradient is 0, and not an infinite slope times 0.
    pub fn norm(&self, axes: &[usize], p: f64) -> Self {
        let apart_from_zero = |x: &Self, at_zero: f64, function: &dyn Fn(&Self) -> Self| {
            let is_zero = x.eq(0.0);
            function(&x.except_where(&is_zero, 1.0)).except_where(&is_zero, at_zero)
        };
        let power = |x: &Self, p: f64| apart_from_zero(x, 0f64.powf(p), &|x| x.pow(x.number(p)));
        self.in_wide_type(|x| match p {
            0.0 => x.ne(0.0).cast(x.dtype()).sum(axes),
            1.0 => x.abs().sum(axes),
            2.0 => apart_from_zero(&x.square().sum(axes), 0.0, &Self::sqrt),
            f64::INFINITY => x.abs().reduce(Reduction::Max, axes),
            f64::NEG_INFINITY => x.abs().reduce(Reduction::Min, axes),
            _ => power(&power(&x.abs(), p).sum(axes), p.recip()),
        })
    }

    pub fn logsumexp(&self, axes: &[usize]) -> Self {
        self.in_wide_type(|x| {
            // Any shift gives the same value, so it needs no gradient. An infinite one would give NaN.
            let peak = x.then(Op::Detach).reduce(Reduction::Max, axes);
            let shift = peak.only_where(&peak.is_finite(), 0.0);
            x.sub(&shift).exp().sum(axes).log().add(&shift)
        })
    }

    /// Whether each element is `extreme`, the maximum or minimum that it is part of.
    pub fn attains(&self, extreme: &Self) -> Self {
        self.eq(extreme).max(self.is_nan())
    }

    /// The first position of the maximum or minimum, counted in row-major order over `axes`.
    pub fn position_of(&self, op: Reduction, axes: &[usize]) -> Self {
        let shape: Dims =
            (0..self.rank()).map(|axis| if axes.contains(&axis) { self.shape()[axis] } else { 1 }).collect();
        let positions = Self::iota(&shape, DType::U32)
            .only_where(&self.attains(&self.reduce(op, axes)), f64::from(u32::MAX));
        positions.reduce(Reduction::Min, axes)
    }

    pub fn cumsum(&self, axis: usize) -> Self {
        self.in_wide_type(|x| x.then(Op::CumSum { axis }))
    }

    /// The first `len` values in order, and where they were.
    #[track_caller]
    pub fn sorted(&self, axis: usize, descending: bool, len: usize) -> [Self; 2] {
        let order = Self::stated(
            Op::ArgSort { axis, descending },
            &[self],
            &self.resized(axis, len),
            DType::U32,
            None,
        );
        [self.gather(axis, &order, Location::caller()), order]
    }

    /// Both have at least two axes. Those before the last two broadcast.
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Self {
        self.matmul_as(other, ProductTypes::of(self.dtype()))
    }

    #[track_caller]
    pub fn matmul_as(&self, other: &Self, types: ProductTypes) -> Self {
        let (batch, &[rows, depth]) = self.shape().split_last_chunk().expect("a matrix");
        let (other_batch, &[other_depth, cols]) = other.shape().split_last_chunk().expect("a matrix");
        let batch = broadcast_shapes(batch, other_batch).expect("the leading axes broadcast");
        let with = |matrix: [usize; 2]| batch.iter().copied().chain(matrix).collect::<Dims>();
        if !batch.is_empty() && count(other_batch) == 1 {
            // One tall product, whose gradient needs no sum over the batch.
            let tall = self.reshape(&[count(&batch).saturating_mul(rows), depth]);
            return tall.matmul_as(&other.reshape(&[other_depth, cols]), types).reshape(&with([rows, cols]));
        }
        Self::new(
            Op::Matmul(types),
            &[&self.expand(&with([rows, depth])), &other.expand(&with([other_depth, cols]))],
        )
    }
}

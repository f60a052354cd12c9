//! The logarithm of the gamma function, and its derivative.
//!
//! Both move their argument up to where Stirling's series converges, and then take the steps off again. That cancels a few
//! digits, so they compute in f64.

use std::f64::consts::{PI, TAU};
use std::sync::Arc;

use super::Node;
use crate::ir::{DType, Op, Unary};

/// From here on, the terms below reach the precision of f64.
const SHIFT: u32 = 8;
/// The Bernoulli numbers `B(2)`, `B(4)` and so on.
const BERNOULLI: [f64; 7] =
    [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0];

/// The sum of `B(n) / divisor(n) * x^(2 - n)` over even `n`, by Horner's rule.
fn series(x: &Node, divisor: fn(f64) -> f64) -> Node {
    let inverse_square = x.square().recip();
    let mut sum = Node::constant(0.0, &[], x.dtype());
    for (at, bernoulli) in BERNOULLI.iter().enumerate().rev() {
        sum = inverse_square.mul(sum).add(bernoulli / divisor(2.0 * (at + 1) as f64));
    }
    sum
}

/// For `x` from 0 on.
fn lgamma_of_positive(x: &Node) -> Node {
    // The product would overflow for a large one, which needs no shift.
    let is_small = x.lt(f64::from(SHIFT));
    let mut product = x.clone();
    for step in 1..SHIFT {
        product = product.mul(x.add(f64::from(step)));
    }
    let y = x.add(f64::from(SHIFT)).only_where(&is_small, x);
    let stirling = y.sub(0.5).mul(y.log().sub(1.0)).add(0.5 * (TAU.ln() - 1.0));
    stirling.add(series(&y, |n| n * (n - 1.0)).div(&y)).sub(product.only_where(&is_small, 1.0).log())
}

/// For `x` from 0 on.
fn digamma_of_positive(x: &Node) -> Node {
    let y = x.add(f64::from(SHIFT));
    let mut sum = y.log().sub(y.recip().mul(0.5)).sub(series(&y, |n| n).div(y.square()));
    for step in (1..SHIFT).rev() {
        sum = sum.sub(x.add(f64::from(step)).recip());
    }
    sum.sub(x.recip())
}

/// What the reflection formulas need: `1 - x` where `x` is negative, and an angle with the sine and cosine of `π x`, but for
/// their common sign. Elsewhere they are `x`, and an angle that keeps the gradient finite.
fn reflected(x: &Node, is_negative: &Node) -> [Node; 2] {
    let fraction = x.sub(x.unary(Unary::Round)).only_where(is_negative, 0.5);
    [x.except_where(is_negative, x.rsub(1.0)), fraction.mul(PI)]
}

impl Node {
    /// `log |Γ(x)|`
    pub fn lgamma(&self) -> Self {
        let x = self.then(Op::Detach).cast(DType::F64);
        let is_negative = x.lt(0.0);
        let [positive, angle] = reflected(&x, &is_negative);
        let value = lgamma_of_positive(&positive);
        let value = value.except_where(&is_negative, angle.sin().abs().log().rsub(PI.ln()).sub(&value));
        // The two zeros are exact, so that 0! and 1! are.
        let value = value.except_where(&x.eq(1.0).max(x.eq(2.0)), 0.0);
        value.except_where(&x.eq(f64::NEG_INFINITY), f64::INFINITY).cast(self.dtype()).with_gradient(
            std::slice::from_ref(self),
            Arc::new(|inputs, _, dy| vec![dy.mul(inputs[0].digamma())]),
        )
    }

    /// The derivative of `lgamma`.
    pub fn digamma(&self) -> Self {
        let x = self.cast(DType::F64);
        let is_negative = x.lt(0.0);
        let [positive, angle] = reflected(&x, &is_negative);
        let reflection = angle.cos().div(angle.sin()).mul(PI).only_where(&is_negative, 0.0);
        digamma_of_positive(&positive)
            .sub(reflection)
            .except_where(&angle.eq(0.0), f64::NAN)
            .cast(self.dtype())
    }
}

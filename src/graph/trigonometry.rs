//! The trigonometric and hyperbolic functions that are no primitives, and their inverses, for f32 and f64.
//!
//! Where a formula has two branches, each gets a harmless input in the other's range: an infinite slope in the branch
//! that is not taken would make the gradient NaN.

use std::f64::consts::LN_2;

use super::Node;
use crate::ir::{Binary, Composite};

/// Past this, a square plus or minus 1 is that square in f64, and further on it would overflow f32.
const LARGE: f64 = 1e9;

/// `sqrt(1 - x^2)`. Two roots keep the digits near 1, and make the slope there infinite and not NaN.
fn other_leg(x: &Node) -> Node {
    x.rsub(1.0).sqrt().mul(x.add(1.0).sqrt())
}

/// `e^x / 2`, which is finite for a little longer than `e^x` is.
fn half_exp(x: &Node) -> Node {
    let root = x.mul(0.5).exp();
    root.mul(0.5).mul(&root)
}

/// `near(x)`, or `log(2 x)` for an `x` so large that the two are equal.
fn or_log_of_twice(x: &Node, near: impl FnOnce(&Node) -> Node) -> Node {
    let is_large = x.gt(LARGE);
    let far = x.only_where(&is_large, 1.0).log().add(LN_2);
    is_large.select(&far, &near(&x.except_where(&is_large, 2.0)))
}

impl Node {
    pub fn tan(&self) -> Self {
        self.sin().div(self.cos())
    }

    pub fn asin(&self) -> Self {
        self.binary(Binary::Atan2, &other_leg(self))
    }

    pub fn acos(&self) -> Self {
        other_leg(self).binary(Binary::Atan2, self)
    }

    pub fn atan(&self) -> Self {
        self.binary(Binary::Atan2, &Self::constant(1.0, &[], self.dtype()))
    }

    pub fn sinh(&self) -> Self {
        // Near 0 the two powers would cancel.
        let is_small = self.abs().lt(1.0);
        let small = self.only_where(&is_small, 0.0);
        let near = small.composite(Composite::Expm1).sub(small.neg().composite(Composite::Expm1)).mul(0.5);
        is_small.select(&near, &half_exp(self).sub(half_exp(&self.neg())))
    }

    pub fn cosh(&self) -> Self {
        half_exp(self).add(half_exp(&self.neg()))
    }

    pub fn asinh(&self) -> Self {
        // Not by `abs`, whose slope at 0 is 0.
        let is_negative = self.lt(0.0);
        let mirrored = |x: &Self| x.except_where(&is_negative, x.neg());
        let near = |x: &Self| x.mul(x.div(x.square().add(1.0).sqrt().add(1.0)).add(1.0)).log1p();
        mirrored(&or_log_of_twice(&mirrored(self), near))
    }

    pub fn acosh(&self) -> Self {
        or_log_of_twice(self, |x| {
            let excess = x.sub(1.0);
            excess.add(excess.sqrt().mul(x.add(1.0).sqrt())).log1p()
        })
    }

    pub fn atanh(&self) -> Self {
        self.log1p().sub(self.neg().log1p()).mul(0.5)
    }
}

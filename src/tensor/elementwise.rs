//! Ops on one tensor that keep its shape.

use super::Tensor;
use crate::ir::{Composite, Element, Float, Number, Unary};
use crate::shape::{At, Shape};

macro_rules! functions {
    ($bound:ident, $x:ident: $($(#[$doc:meta])* $name:ident = $formula:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Self
        where
            T: $bound,
        {
            let $x = self.node();
            Self::wrap($formula)
        }
    )*};
}

impl<S: Shape, T: Element> Tensor<S, T> {
    functions! { Number, x:
        /// The absolute value. Its slope at 0 is 0.
        abs = x.abs();
        /// -1, 0 or 1. NaN stays NaN.
        sign = x.sign();
        /// `x * x`
        square = x.square();
    }

    functions! { Float, x:
        /// `e^x`
        exp = x.exp();
        /// The natural logarithm.
        log = x.log();
        /// `log(1 + x)`, accurate near 0.
        log1p = x.log1p();
        /// The square root.
        sqrt = x.sqrt();
        /// `1 / sqrt(x)`
        rsqrt = x.in_wide_type(|x| x.sqrt().recip());
        /// The sine.
        sin = x.sin();
        /// The cosine.
        cos = x.cos();
        /// The hyperbolic tangent.
        tanh = x.unary(Unary::Tanh);
        /// The error function.
        erf = x.erf();
        /// Rounds down.
        floor = x.unary(Unary::Floor);
        /// Rounds to the nearest whole number, and a half to the even one.
        round = x.unary(Unary::Round);
        /// `1 / (1 + e^-x)`
        sigmoid = x.composite(Composite::Sigmoid);
        /// `max(x, 0)`. Its slope at 0 is 0, and NaN stays NaN.
        relu = x.composite(Composite::Relu);
        /// The exact GELU, `x (1 + erf(x / sqrt(2))) / 2`.
        gelu = x.gelu();
        /// GPT-2's approximation of the GELU. PyTorch's `gelu(approximate="tanh")`.
        gelu_tanh = x.composite(Composite::GeluTanh);
        /// `x * sigmoid(x)`
        silu = x.silu();
        /// `log(1 + e^x)`, without overflow.
        softplus = x.composite(Composite::Softplus);
    }

    /// Whether each element is NaN.
    #[track_caller]
    pub fn is_nan(&self) -> Tensor<S, bool>
    where
        T: Float,
    {
        Tensor::wrap(self.node().is_nan())
    }

    /// Whether each element is neither NaN nor infinite.
    #[track_caller]
    pub fn is_finite(&self) -> Tensor<S, bool>
    where
        T: Float,
    {
        Tensor::wrap(self.node().is_finite())
    }

    /// Converts each element as Rust's `as` does. To `bool`, anything but 0 is true.
    #[track_caller]
    pub fn cast<U: Element>(&self) -> Tensor<S, U> {
        Tensor::wrap(self.node().cast(U::DTYPE))
    }

    /// Zeros what lies above a diagonal of the last two axes: 0 is the main one, 1 the one above it.
    #[track_caller]
    pub fn tril(&self, diagonal: isize) -> Self
    where
        S: At<-2>,
    {
        Self::checked(self.raw.axis("tril", -2).map(|_| self.node().triangle(true, diagonal)))
    }

    /// Zeros what lies below a diagonal of the last two axes: 0 is the main one, 1 the one above it.
    #[track_caller]
    pub fn triu(&self, diagonal: isize) -> Self
    where
        S: At<-2>,
    {
        Self::checked(self.raw.axis("triu", -2).map(|_| self.node().triangle(false, diagonal)))
    }
}

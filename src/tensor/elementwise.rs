//! Functions and activations of one tensor.

use super::Tensor;
use crate::graph::{Node, SELU_ALPHA, SELU_SCALE};
use crate::ir::{Composite, Element, Float, Number, Unary};
use crate::shape::{At, Const, Dim, DimAt, Quot, Shape, With, check};

macro_rules! functions {
    ($bound:ident, $x:ident: $($(#[$doc:meta])* $name:ident $(($setting:ident))? = $formula:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self $(, $setting: f64)?) -> Self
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
        /// `e^x - 1`, accurate near 0.
        expm1 = x.composite(Composite::Expm1);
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
        /// The tangent.
        tan = x.in_wide_type(Node::tan);
        /// The inverse sine, from -π/2 to π/2. Beyond -1 and 1 it is NaN.
        asin = x.in_wide_type(Node::asin);
        /// The inverse cosine, from 0 to π. Beyond -1 and 1 it is NaN.
        acos = x.in_wide_type(Node::acos);
        /// The inverse tangent, from -π/2 to π/2.
        atan = x.in_wide_type(Node::atan);
        /// The hyperbolic sine.
        sinh = x.in_wide_type(Node::sinh);
        /// The hyperbolic cosine.
        cosh = x.in_wide_type(Node::cosh);
        /// The hyperbolic tangent.
        tanh = x.unary(Unary::Tanh);
        /// The inverse hyperbolic sine.
        asinh = x.in_wide_type(Node::asinh);
        /// The inverse hyperbolic cosine. Below 1 it is NaN.
        acosh = x.in_wide_type(Node::acosh);
        /// The inverse hyperbolic tangent. Beyond -1 and 1 it is NaN.
        atanh = x.in_wide_type(Node::atanh);
        /// The error function.
        erf = x.erf();
        /// `log |Γ(x)|`, which is infinite at 0 and at the negative integers. It is computed in f64.
        lgamma = x.lgamma();
        /// The derivative of [`lgamma`](Self::lgamma), which is NaN at the negative integers. It is computed in f64.
        digamma = x.digamma();
        /// Rounds down.
        floor = x.unary(Unary::Floor);
        /// Rounds up.
        ceil = x.ceil();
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
        /// `x` above 0, and `slope * x` elsewhere. PyTorch's default slope is 0.01.
        leaky_relu(slope) = x.in_wide_type(|x| x.leaky_relu(&x.number(slope)));
        /// `min(max(x, 0), 6)`. Its slope at both bounds is 0.
        relu6 = x.relu6();
        /// `x` above 0, and `alpha (e^x - 1)` elsewhere. PyTorch's default `alpha` is 1.
        elu(alpha) = x.in_wide_type(|x| x.elu(alpha, 1.0));
        /// `x` above 0, and `alpha (e^(x / alpha) - 1)` elsewhere.
        celu(alpha) = x.in_wide_type(|x| x.celu(alpha));
        /// The scaled [`elu`](Self::elu) that keeps a mean of 0 and a variance of 1.
        selu = x.in_wide_type(|x| x.selu(SELU_ALPHA, SELU_SCALE));
        /// `x tanh(softplus(x))`
        mish = x.in_wide_type(Node::mish);
        /// `relu6(x + 3) / 6`
        hardsigmoid = x.in_wide_type(Node::hardsigmoid);
        /// `x * hardsigmoid(x)`
        hardswish = x.in_wide_type(Node::hardswish);
        /// `log(sigmoid(x))`, accurate where the sigmoid would round to 0.
        log_sigmoid = x.neg().composite(Composite::Softplus).neg();
        /// `x / (1 + |x|)`
        softsign = x.in_wide_type(Node::softsign);
    }

    /// The first half of an axis times the sigmoid of the second. An odd size fails the build.
    #[track_caller]
    pub fn glu<const AXIS: isize>(&self) -> Tensor<With<S, AXIS, Quot<DimAt<S, AXIS>, Const<2>>>, T>
    where
        S: At<AXIS>,
        T: Float,
    {
        const { check::require([check::chunk(DimAt::<S, AXIS>::SIZE, 2)]) };
        let gated = |x: &Node, axis, half| {
            x.narrow(axis, 0, half).mul(x.narrow(axis, half, half).composite(Composite::Sigmoid))
        };
        let halves = self.raw.chunks(AXIS, 2);
        Tensor::checked(halves.map(|(axis, half)| self.node().in_wide_type(|x| gated(x, axis, half))))
    }

    /// `log(cumsum(exp(x)))` along an axis, without overflow.
    #[track_caller]
    pub fn logcumsumexp<const AXIS: isize>(&self) -> Self
    where
        S: At<AXIS>,
        T: Float,
    {
        Self::checked(self.raw.axis("logcumsumexp", AXIS).map(|axis| self.node().logcumsumexp(axis)))
    }

    /// Whether each element is NaN.
    #[track_caller]
    pub fn is_nan(&self) -> Tensor<S, bool>
    where
        T: Float,
    {
        Tensor::wrap(self.node().is_nan())
    }

    /// Whether each element is infinity or minus infinity.
    #[track_caller]
    #[doc(alias = "isinf")]
    pub fn is_infinite(&self) -> Tensor<S, bool>
    where
        T: Float,
    {
        Tensor::wrap(self.node().abs().eq(f64::INFINITY))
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

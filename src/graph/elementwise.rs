//! Constants, and ops that work element by element.

use std::borrow::Cow;
use std::f64::consts::FRAC_1_SQRT_2;

use super::Node;
use crate::ir::{Arg, Binary, Composite, DType, Dims, Elementwise, Op, Scalar, Unary};

/// The defaults of [`Node::selu`].
pub(crate) const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;
pub(crate) const SELU_SCALE: f64 = 1.050_700_987_355_480_5;

/// A node, or a number that becomes a constant of the other operand's type.
pub(crate) trait Operand {
    fn beside(&self, other: &Node) -> Cow<'_, Node>;
}

impl Operand for Node {
    fn beside(&self, _: &Node) -> Cow<'_, Node> {
        Cow::Borrowed(self)
    }
}

impl Operand for &Node {
    fn beside(&self, _: &Node) -> Cow<'_, Node> {
        Cow::Borrowed(self)
    }
}

impl Operand for f64 {
    fn beside(&self, other: &Node) -> Cow<'_, Node> {
        Cow::Owned(Node::constant(*self, &[], other.dtype()))
    }
}

macro_rules! shorthands {
    (unary: $($unary:ident)*; binary: $($binary:ident)*) => { paste::paste! {
        $(pub fn [<$unary:lower>](&self) -> Self {
            self.unary(Unary::$unary)
        })*
        $(#[track_caller] pub fn [<$binary:lower>](&self, other: impl Operand) -> Self {
            self.binary(Binary::$binary, &other.beside(self))
        })*
    }};
}

impl Node {
    /// A value that is part of the plan's key.
    pub fn constant(value: f64, shape: &[usize], dtype: DType) -> Self {
        Self::stated(Op::Const(Scalar::Float(value).encode(dtype)), &[], shape, dtype, None)
    }

    /// A value that can change from run to run.
    pub fn scalar(value: Scalar, shape: &[usize], dtype: DType) -> Self {
        Self::stated(Op::Scalar, &[], shape, dtype, Some(Arg::Bits(value.encode(dtype))))
    }

    /// A run-time number of this node's type.
    pub fn number(&self, value: f64) -> Self {
        Self::scalar(Scalar::Float(value), &[], self.dtype())
    }

    /// Each element's position in row-major order, as an integer type.
    pub fn iota(shape: &[usize], dtype: DType) -> Self {
        Self::stated(Op::Iota, &[], shape, dtype, None)
    }

    /// The positions along `axis` as u32, in a shape that broadcasts to this node's.
    pub fn positions(&self, axis: usize) -> Self {
        let size = |at| if at == axis { self.shape()[axis] } else { 1 };
        Self::iota(&(axis..self.rank()).map(size).collect::<Dims>(), DType::U32)
    }

    pub fn zeros_like(&self) -> Self {
        Self::constant(0.0, self.shape(), self.dtype())
    }

    pub fn unary(&self, op: Unary) -> Self {
        self.then(Op::Map(Elementwise::Unary(op)))
    }

    #[track_caller]
    pub fn binary(&self, op: Binary, other: &Self) -> Self {
        Self::new(Op::Map(Elementwise::Binary(op)), &[self, other])
    }

    shorthands!(unary: Neg Abs Exp Log Log1p Sqrt Sin Cos Erf; binary: Add Sub Mul Div Rem Pow Max Min Eq Ne Lt Le);

    #[track_caller]
    pub fn gt(&self, other: impl Operand) -> Self {
        other.beside(self).lt(self)
    }

    pub fn not(&self) -> Self {
        self.eq(0.0)
    }

    pub fn is_nan(&self) -> Self {
        self.ne(self)
    }

    pub fn is_finite(&self) -> Self {
        self.abs().lt(f64::INFINITY)
    }

    pub fn ceil(&self) -> Self {
        self.neg().unary(Unary::Floor).neg()
    }

    /// `log(e^self + e^other)`, without overflow.
    #[track_caller]
    pub fn logaddexp(&self, other: &Self) -> Self {
        // Selections, since a maximum and a minimum would lose the second derivative at a tie.
        let is_lower = self.lt(other);
        let (high, low) = (is_lower.select(other, self), is_lower.select(self, other));
        // The difference of two equal infinities would be NaN.
        let gap = low.sub(&high).except_where(&low.eq(&high).min(high.is_finite().not()), 0.0);
        high.add(gap.exp().log1p())
    }

    /// This node where `condition` holds, and `otherwise` elsewhere.
    #[track_caller]
    pub fn only_where(&self, condition: &Self, otherwise: impl Operand) -> Self {
        condition.select(self, &otherwise.beside(self))
    }

    /// `value` where `condition` holds, and this node elsewhere.
    #[track_caller]
    pub fn except_where(&self, condition: &Self, value: impl Operand) -> Self {
        condition.select(&value.beside(self), self)
    }

    #[track_caller]
    pub fn select(&self, yes: &Self, no: &Self) -> Self {
        Self::new(Op::Map(Elementwise::Select), &[self, yes, no])
    }

    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            self.clone()
        } else {
            Self::stated(Op::Map(Elementwise::Cast), &[self], self.shape(), dtype, None)
        }
    }

    pub fn widened(&self) -> Self {
        self.cast(self.dtype().wide())
    }

    /// `formula` computed in the wide type, and rounded once.
    pub fn in_wide_type(&self, formula: impl FnOnce(&Self) -> Self) -> Self {
        formula(&self.widened()).cast(self.dtype())
    }

    /// `value - self`
    pub fn rsub(&self, value: f64) -> Self {
        value.beside(self).sub(self)
    }

    pub fn recip(&self) -> Self {
        1.0.beside(self).div(self)
    }

    pub fn square(&self) -> Self {
        self.mul(self)
    }

    /// With no gradient. Zeros and NaN pass through.
    pub fn sign(&self) -> Self {
        let x = self.then(Op::Detach);
        x.except_where(&x.gt(0.0), 1.0).except_where(&x.lt(0.0), -1.0)
    }

    /// A composite of this node alone.
    pub fn composite(&self, op: Composite) -> Self {
        self.in_wide_type(|x| x.then(Op::Composite(op)))
    }

    pub fn silu(&self) -> Self {
        self.in_wide_type(|x| x.mul(x.composite(Composite::Sigmoid)))
    }

    pub fn gelu(&self) -> Self {
        self.in_wide_type(|x| x.mul(0.5).mul(x.mul(FRAC_1_SQRT_2).erf().add(1.0)))
    }

    #[track_caller]
    pub fn leaky_relu(&self, slope: &Self) -> Self {
        self.only_where(&self.gt(0.0), self.mul(slope))
    }

    pub fn relu6(&self) -> Self {
        let six = 6.0.beside(self);
        self.except_where(&self.le(0.0), 0.0).except_where(&six.le(self), 6.0)
    }

    pub fn hardsigmoid(&self) -> Self {
        self.add(3.0).relu6().div(6.0)
    }

    pub fn hardswish(&self) -> Self {
        self.mul(self.hardsigmoid())
    }

    pub fn softsign(&self) -> Self {
        self.div(self.abs().add(1.0))
    }

    pub fn mish(&self) -> Self {
        self.mul(self.composite(Composite::Softplus).unary(Unary::Tanh))
    }

    pub fn celu(&self, alpha: f64) -> Self {
        self.elu(alpha, alpha.recip())
    }

    pub fn selu(&self, alpha: f64, scale: f64) -> Self {
        self.elu(alpha, 1.0).mul(scale)
    }

    /// Up to 0 it is `alpha (e^(rate x) - 1)`.
    pub fn elu(&self, alpha: f64, rate: f64) -> Self {
        let is_positive = self.gt(0.0);
        // An overflow in the branch that is not taken would make the gradient NaN.
        let exponent = self.except_where(&is_positive, 0.0).mul(self.number(rate));
        self.only_where(&is_positive, exponent.composite(Composite::Expm1).mul(self.number(alpha)))
    }

    /// With the sign of the divisor.
    #[track_caller]
    pub fn floored_rem(&self, divisor: &Self) -> Self {
        let rest = self.rem(divisor);
        let has_other_sign = rest.ne(0.0).min(rest.lt(0.0).ne(divisor.lt(0.0)));
        rest.except_where(&has_other_sign, rest.add(divisor))
    }

    /// Selections, so that the gradient at a bound is 1 and not the half that a maximum gives.
    pub fn clamp(&self, low: &Self, high: &Self) -> Self {
        let raised = self.except_where(&self.lt(low), low);
        raised.except_where(&raised.gt(high), high)
    }

    /// Zeros all but the lower or the upper triangle of the last two axes, which reaches to `diagonal`.
    pub fn triangle(&self, lower: bool, diagonal: isize) -> Self {
        let [rows, cols] = [2, 1].map(|back| self.positions(self.rank() - back).cast(DType::I64));
        let offset = cols.sub(rows);
        let diagonal = Self::scalar(Scalar::Int(diagonal as i128), &[], DType::I64);
        self.only_where(&if lower { offset.le(diagonal) } else { diagonal.le(offset) }, 0.0)
    }
}

//! Ops on the bits of integers, in two's complement. No primitive works on bits, so they are arithmetic.

use super::Node;
use crate::ir::{Binary, DType};

#[derive(Clone, Copy)]
pub(crate) enum BitOp {
    And,
    Or,
    Xor,
    ShiftLeft,
    /// A negative number is filled up with ones.
    ShiftRight,
}

/// The number of its bits, and the type without a sign that has as many.
fn bits_of(dtype: DType) -> (usize, DType) {
    match dtype.size() {
        1 => (8, DType::U8),
        4 => (32, DType::U32),
        _ => (64, DType::U64),
    }
}

/// Whether `x` has the bit of the value `power`. Neither has a sign.
fn has_bit(x: &Node, power: &Node) -> Node {
    x.div(power).rem(2.0).ne(0.0)
}

/// `2^exponent` for one below the number of bits: a factor for each of the exponent's own bits.
fn power_of_two(exponent: &Node) -> Node {
    let number = |value: u64| Node::constant(value as f64, &[], exponent.dtype());
    let mut power = number(1);
    for bit in 0..bits_of(exponent.dtype()).0.ilog2() {
        let factor = has_bit(exponent, &number(1 << bit)).select(&number(1 << (1 << bit)), &number(1));
        power = power.mul(factor);
    }
    power
}

impl Node {
    /// For booleans too.
    pub fn bitwise_not(&self) -> Self {
        if self.dtype() == DType::Bool { self.not() } else { self.zeros_like().sub(self).sub(1.0) }
    }

    /// The two broadcast. All but the shifts take booleans too.
    #[track_caller]
    pub fn bitwise(&self, op: BitOp, other: &Self) -> Self {
        match op {
            BitOp::And => self.bit_by_bit(Binary::Min, other),
            BitOp::Or => self.bit_by_bit(Binary::Max, other),
            BitOp::Xor => self.bit_by_bit(Binary::Ne, other),
            BitOp::ShiftLeft => self.shifted(Binary::Mul, other),
            BitOp::ShiftRight => {
                // A negative number is filled up with ones, as its inverse is with zeros.
                let is_negative = self.lt(0.0);
                let flipped = |x: &Self| x.except_where(&is_negative, x.bitwise_not());
                flipped(&flipped(self).shifted(Binary::Div, other))
            }
        }
    }

    /// `op` combines two booleans.
    #[track_caller]
    fn bit_by_bit(&self, op: Binary, other: &Self) -> Self {
        if self.dtype() == DType::Bool {
            return self.binary(op, other);
        }
        let (bits, unsigned) = bits_of(self.dtype());
        let powers = power_of_two(&Self::iota(&[bits], DType::U32).cast(unsigned));
        let split = |x: &Self| has_bit(&x.cast(unsigned).unsqueeze(x.rank()), &powers);
        let terms = powers.only_where(&split(self).binary(op, &split(other)), 0.0);
        let last = [terms.rank() - 1];
        terms.sum(&last).squeeze(&last).cast(self.dtype())
    }

    /// Multiplied or divided by `2^count`. A count that is negative, or no less than the number of bits, gives 0.
    #[track_caller]
    fn shifted(&self, op: Binary, count: &Self) -> Self {
        let (bits, unsigned) = bits_of(self.dtype());
        let count = count.cast(unsigned);
        let shifted = self.cast(unsigned).binary(op, &power_of_two(&count));
        shifted.only_where(&count.lt(bits as f64), 0.0).cast(self.dtype())
    }
}

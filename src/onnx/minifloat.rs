//! Floats of 8 bits and fewer: what their bits mean, and rounding to them.

use crate::graph::Node;
use crate::ir::{DType, Unary};

/// What a format has besides finite numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Specials {
    /// Infinities and NaNs, as in IEEE 754.
    Ieee,
    /// A NaN of each sign.
    Nan,
    /// One NaN, in the place of -0.
    NanForNegativeZero,
    None,
}

/// A sign, an exponent and a mantissa.
#[derive(Clone, Copy)]
pub(super) struct Minifloat {
    exponent_bits: u32,
    mantissa_bits: u32,
    bias: i32,
    pub highest: f64,
    specials: Specials,
}

impl Minifloat {
    pub const E4M3FN: Self = Self::new([4, 3], 7, 448.0, Specials::Nan);
    pub const E4M3FNUZ: Self = Self::new([4, 3], 8, 240.0, Specials::NanForNegativeZero);
    pub const E5M2: Self = Self::new([5, 2], 15, 57344.0, Specials::Ieee);
    pub const E5M2FNUZ: Self = Self::new([5, 2], 16, 57344.0, Specials::NanForNegativeZero);
    pub const E2M1: Self = Self::new([2, 1], 1, 6.0, Specials::None);

    const fn new(
        [exponent_bits, mantissa_bits]: [u32; 2],
        bias: i32,
        highest: f64,
        specials: Specials,
    ) -> Self {
        Self { exponent_bits, mantissa_bits, bias, highest, specials }
    }

    pub fn value_of(self, code: u8) -> f64 {
        let (sign_bit, steps) = (1u8 << (self.exponent_bits + self.mantissa_bits), 1u8 << self.mantissa_bits);
        let (exponent, mantissa) = (code % sign_bit / steps, code % steps);
        // Numbers below the normal ones have the lowest exponent, and no leading 1.
        let significand = f64::from(mantissa) / f64::from(steps) + f64::from(exponent.min(1));
        let size = significand * 2f64.powi(i32::from(exponent.max(1)) - self.bias);
        let size = match self.specials {
            Specials::Ieee if size > self.highest && mantissa == 0 => f64::INFINITY,
            Specials::NanForNegativeZero if code == sign_bit => f64::NAN,
            _ if size > self.highest => f64::NAN,
            _ => size,
        };
        if code & sign_bit == 0 { size } else { -size }
    }

    /// The nearest of its values, and at a tie the even one, as f32.
    pub fn round(self, x: &Node, saturates: bool) -> Node {
        let x = x.cast(if x.dtype().is_float() { x.dtype().wide() } else { DType::F64 });
        let power = power_below(&x.abs(), 1 - self.bias, self.exponent_bits);
        let spacing = power.div(f64::from(1 << self.mantissa_bits));
        let rounded = x.div(&spacing).unary(Unary::Round).mul(&spacing);
        let beyond = match self.specials {
            _ if saturates => self.highest,
            Specials::None => self.highest,
            Specials::Ieee => f64::INFINITY,
            Specials::Nan | Specials::NanForNegativeZero => f64::NAN,
        };
        let y = rounded.except_where(&rounded.abs().gt(self.highest), rounded.sign().mul(beyond));
        let y = match self.specials {
            Specials::NanForNegativeZero => y.except_where(&y.eq(0.0), 0.0),
            Specials::None => y.except_where(&y.is_nan(), self.highest),
            Specials::Ieee | Specials::Nan => y,
        };
        y.cast(DType::F32)
    }
}

/// The highest power of two that is at most `size`, among the `2^bits` from `2^lowest` on. A binary search, since a
/// logarithm would not be exact.
fn power_below(size: &Node, lowest: i32, bits: u32) -> Node {
    let mut power = Node::constant(2f64.powi(lowest), &[], size.dtype());
    for bit in (0..bits).rev() {
        let higher = power.mul(2f64.powi(1 << bit));
        power = higher.le(size).select(&higher, &power);
    }
    power
}

/// The lowest and the highest value of FLOAT8E8M0, which is only an exponent.
pub(super) const POWERS: (f64, f64) = (1.0 / (1u128 << 127) as f64, (1u128 << 127) as f64);

/// The value of a FLOAT8E8M0.
pub(super) fn power_of(code: u8) -> f64 {
    if code == u8::MAX { f64::NAN } else { POWERS.0 * 2f64.powi(code.into()) }
}

#[derive(Clone, Copy)]
pub(super) enum Rounding {
    Up,
    Down,
    /// And up at a tie.
    Nearest,
}

/// The size of `x` as a FLOAT8E8M0, in f32.
pub(super) fn power_of_two(x: &Node, rounding: Rounding, saturates: bool) -> Node {
    let size = x.cast(DType::F64).abs();
    let below = power_below(&size, -127, 8);
    let power = match rounding {
        Rounding::Up => below.except_where(&size.gt(&below), below.mul(2.0)),
        Rounding::Down => below,
        Rounding::Nearest => below.only_where(&size.lt(below.mul(1.5)), below.mul(2.0)),
    };
    let (lowest, highest) = POWERS;
    let power = match saturates {
        true => power.min(highest),
        false => power.except_where(&size.lt(lowest).max(power.gt(highest)), f64::NAN),
    };
    power.except_where(&size.is_nan(), f64::NAN).cast(DType::F32)
}

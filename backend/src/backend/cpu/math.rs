//! Branch-free f32 functions, written once over a `Machine`.
//!
//! Run on `Scalars` inside a loop, they vectorize; run on the JIT's builder, they become its code. The
//! polynomials are minimax fits. `docs/performance.md` lists the errors, which `tests/suite/math.rs` holds.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

/// An instruction on 32-bit lanes. Comparisons give all ones or all zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(all(target_arch = "x86_64", target_os = "linux")), allow(dead_code))]
pub(super) enum Micro {
    Add,
    Sub,
    Mul,
    Div,
    /// Like `Max`, gives its second operand if either is NaN.
    Min,
    Max,
    /// `a * b + c`
    MulAdd,
    And,
    Or,
    Xor,
    IntAdd,
    IntSub,
    ShiftLeft(u8),
    SignedShiftRight(u8),
    SignedToFloat,
    Less,
    Equal,
    /// `(mask, yes, no)`
    Select,
}

pub(super) trait Machine {
    type Value: Copy;

    fn bits(&mut self, bits: u32) -> Self::Value;
    /// Operands that `op` does not take are ignored.
    fn apply(&mut self, op: Micro, operands: [Self::Value; 3]) -> Self::Value;

    #[inline(always)]
    fn number(&mut self, value: f32) -> Self::Value {
        self.bits(value.to_bits())
    }

    #[inline(always)]
    fn unary(&mut self, op: Micro, a: Self::Value) -> Self::Value {
        self.apply(op, [a; 3])
    }

    #[inline(always)]
    fn binary(&mut self, op: Micro, a: Self::Value, b: Self::Value) -> Self::Value {
        self.apply(op, [a, b, b])
    }

    #[inline(always)]
    fn with(&mut self, op: Micro, a: Self::Value, b: f32) -> Self::Value {
        let b = self.number(b);
        self.binary(op, a, b)
    }

    /// The constant comes first, which for `Min` and `Max` lets a NaN through.
    #[inline(always)]
    fn from(&mut self, op: Micro, a: f32, b: Self::Value) -> Self::Value {
        let a = self.number(a);
        self.binary(op, a, b)
    }

    #[inline(always)]
    fn scale_add(&mut self, a: Self::Value, factor: f32, c: Self::Value) -> Self::Value {
        let factor = self.number(factor);
        self.apply(Micro::MulAdd, [a, factor, c])
    }

    /// Coefficients from the highest power down.
    #[inline(always)]
    fn polynomial<const N: usize>(&mut self, x: Self::Value, coefficients: [f32; N]) -> Self::Value {
        let mut total = self.number(coefficients[0]);
        let mut i = 1;
        while i < N {
            let coefficient = self.number(coefficients[i]);
            total = self.apply(Micro::MulAdd, [total, x, coefficient]);
            i += 1;
        }
        total
    }

    #[inline(always)]
    fn abs(&mut self, x: Self::Value) -> Self::Value {
        self.with(Micro::And, x, f32::from_bits(0x7fff_ffff))
    }

    /// `magnitude`, which is not negative, with the sign of `x`.
    #[inline(always)]
    fn signed_like(&mut self, magnitude: Self::Value, x: Self::Value) -> Self::Value {
        let sign = self.with(Micro::And, x, -0.0);
        self.binary(Micro::Or, magnitude, sign)
    }
}

/// The machine that computes at once, on one f32.
#[derive(Clone, Copy)]
pub(in crate::backend) struct Scalars {
    /// Whether the code is being compiled with a fused multiply-add instruction.
    pub fma: bool,
}

impl Machine for Scalars {
    type Value = f32;

    #[inline(always)]
    fn bits(&mut self, bits: u32) -> f32 {
        f32::from_bits(bits)
    }

    #[inline(always)]
    fn apply(&mut self, op: Micro, [a, b, c]: [f32; 3]) -> f32 {
        let x = a.to_bits();
        let y = b.to_bits();
        match op {
            Micro::Add => a + b,
            Micro::Sub => a - b,
            Micro::Mul => a * b,
            Micro::Div => a / b,
            Micro::Min if a < b => a,
            Micro::Max if a > b => a,
            Micro::Min | Micro::Max => b,
            Micro::MulAdd if self.fma => a.mul_add(b, c),
            Micro::MulAdd => a * b + c,
            Micro::And => self.bits(x & y),
            Micro::Or => self.bits(x | y),
            Micro::Xor => self.bits(x ^ y),
            Micro::IntAdd => self.bits(x.wrapping_add(y)),
            Micro::IntSub => self.bits(x.wrapping_sub(y)),
            Micro::ShiftLeft(by) => self.bits(x << by),
            Micro::SignedShiftRight(by) => self.bits((x as i32 >> by) as u32),
            Micro::SignedToFloat => x as i32 as f32,
            Micro::Less => self.bits(u32::from(a < b).wrapping_neg()),
            Micro::Equal => self.bits(u32::from(a == b).wrapping_neg()),
            Micro::Select if x != 0 => b,
            Micro::Select => c,
        }
    }
}

use Micro::{Add, Div, Equal, Less, Max, Min, Mul, MulAdd, Select, Sub};

/// Adding this rounds to a whole number, which is left in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// `ln 2` in two parts. The first has so few bits that its multiples are exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// Writes `x` as `n ln 2 + r`, and returns `r` and `2^(n + bias - 127)`.
#[inline(always)]
fn reduce_by_ln_2<M: Machine>(m: &mut M, x: M::Value, bias: f32) -> (M::Value, M::Value) {
    let rounder = m.number(ROUNDER + bias);
    let shifted = m.scale_add(x, LOG2_E, rounder);
    let n = m.binary(Sub, shifted, rounder);
    let r = m.scale_add(n, -LN_2_HIGH, x);
    (m.scale_add(n, -LN_2_LOW, r), m.unary(Micro::ShiftLeft(23), shifted))
}

/// Gives 0 below -87, where the result is all but subnormal: producing subnormals is slow on many CPUs.
#[inline(always)]
pub(super) fn exp<M: Machine>(m: &mut M, x: M::Value) -> M::Value {
    const SERIES: [f32; 7] =
        [0.001_381_446_7, 0.008_368_781, 0.041_668_393, 0.166_665_2, 0.499_999_94, 1.0, 1.0];
    let x = m.from(Max, -87.3, x);
    let x = m.from(Min, 89.5, x);
    // Half the power of two and twice the series, so that the ends of the range give exactly 0 and infinity.
    let (r, half_power) = reduce_by_ln_2(m, x, 126.0);
    let [a, b, c, d, e, f, g] = SERIES;
    let series = m.polynomial(r, [2.0 * a, 2.0 * b, 2.0 * c, 2.0 * d, 2.0 * e, 2.0 * f, 2.0 * g]);
    m.binary(Mul, series, half_power)
}

/// `e / (e + 2)` with `e = exp(2|x|) - 1`, which is computed without cancellation.
#[inline(always)]
pub(super) fn tanh<M: Machine>(m: &mut M, x: M::Value) -> M::Value {
    let size = m.abs(x);
    let size = m.from(Min, 10.0, size);
    let twice = m.binary(Add, size, size);
    let (r, power) = reduce_by_ln_2(m, twice, 127.0);
    let series = m.polynomial(r, [0.001_388_251, 0.008_366_58, 0.041_667_2, 0.166_665_43, 0.499_999_97]);
    let square = m.binary(Mul, r, r);
    let small = m.apply(MulAdd, [series, square, r]);
    let whole = m.with(Sub, power, 1.0);
    let e = m.apply(MulAdd, [small, power, whole]);
    let divisor = m.with(Add, e, 2.0);
    let quotient = m.binary(Div, e, divisor);
    m.signed_like(quotient, x)
}

#[inline(always)]
pub(super) fn log<M: Machine>(m: &mut M, x: M::Value) -> M::Value {
    const SERIES: [f32; 9] = [
        -0.076_221_086,
        0.129_046_9,
        -0.132_429_76,
        0.141_817_8,
        -0.166_090_77,
        0.200_019_76,
        -0.250_015_83,
        0.333_333_25,
        -0.499_999_88,
    ];
    let subnormal = m.with(Less, x, f32::MIN_POSITIVE);
    let scaled = m.with(Mul, x, 8_388_608.0);
    let normal = m.apply(Select, [subnormal, scaled, x]);
    // normal = 2^n (1 + f), with 1 + f between the square roots of a half and of two.
    let distance = m.with(Micro::IntSub, normal, FRAC_1_SQRT_2);
    let n = m.unary(Micro::SignedShiftRight(23), distance);
    let n = m.unary(Micro::SignedToFloat, n);
    let scaling = m.with(Micro::And, subnormal, 23.0);
    let n = m.binary(Sub, n, scaling);
    let fraction = m.with(Micro::And, distance, f32::from_bits(0x007f_ffff));
    let mantissa = m.with(Micro::IntAdd, fraction, FRAC_1_SQRT_2);
    let f = m.with(Sub, mantissa, 1.0);
    let series = m.polynomial(f, SERIES);
    let square = m.binary(Mul, f, f);
    let small = m.apply(MulAdd, [series, square, f]);
    let finite = m.scale_add(n, LN_2, small);

    let is_finite = m.with(Less, x, f32::INFINITY);
    let result = m.apply(Select, [is_finite, finite, x]);
    let is_zero = m.with(Equal, x, 0.0);
    let minus_infinity = m.number(f32::NEG_INFINITY);
    let result = m.apply(Select, [is_zero, minus_infinity, result]);
    // All ones is a NaN.
    let is_negative = m.with(Less, x, 0.0);
    m.binary(Micro::Or, result, is_negative)
}

/// `log(1 + x)`, corrected by what rounding the sum lost.
#[inline(always)]
pub(super) fn log1p<M: Machine>(m: &mut M, x: M::Value) -> M::Value {
    let sum = m.with(Add, x, 1.0);
    let kept = m.with(Sub, sum, 1.0);
    let lost = m.binary(Sub, x, kept);
    let correction = m.binary(Div, lost, sum);
    // It is NaN at -1 and at infinity, which need none.
    let usable = m.binary(Equal, correction, correction);
    let correction = m.binary(Micro::And, correction, usable);
    let logarithm = log(m, sum);
    m.binary(Add, logarithm, correction)
}

#[inline(always)]
pub(super) fn erf<M: Machine>(m: &mut M, x: M::Value) -> M::Value {
    /// `erf(x) / x - 1` in `x^2`, up to 1.
    const NEAR: [f32; 7] = [
        7.853_861e-5,
        -0.000_801_019_4,
        0.005_188_327_7,
        -0.026_853_813,
        0.112_835_854,
        -0.376_126_26,
        0.128_379_17,
    ];
    /// `log(1 - erf(x))`, from 1 to 4.
    const FAR: [f32; 8] = [
        -1.944_541_3e-5,
        0.000_413_811_42,
        -0.004_063_637,
        0.024_817_714,
        -0.107_784_99,
        -0.633_822_44,
        -1.129_267,
        0.000_120_450_175,
    ];
    let size = m.abs(x);
    let size = m.from(Min, 4.0, size);
    let exponent = m.polynomial(size, FAR);
    let tail = exp(m, exponent);
    let far = m.from(Sub, 1.0, tail);
    let square = m.binary(Mul, size, size);
    let series = m.polynomial(square, NEAR);
    let near = m.apply(MulAdd, [series, size, size]);
    let is_near = m.with(Less, size, 1.0);
    let magnitude = m.apply(Select, [is_near, near, far]);
    m.signed_like(magnitude, x)
}

/// Beyond this, `sine` loses accuracy.
pub(super) const SINE_LIMIT: f32 = 1.0e6;

/// The sine of `x` plus a quarter turn if `cosine`. It works in f64, so the JIT leaves it to the interpreter.
#[inline(always)]
pub(super) fn sine(x: f32, cosine: bool) -> f32 {
    use std::f64::consts::{FRAC_1_PI, PI};
    const ROUNDER: f64 = 6_755_399_441_055_744.0;
    const PI_HIGH: f64 = PI as f32 as f64;
    const PI_LOW: f64 = (PI - PI_HIGH) + 1.224_646_799_147_353_2e-16;
    let x = f64::from(x);
    let phase = if cosine { 0.5 } else { 0.0 };
    let shifted = x * FRAC_1_PI + phase + ROUNDER;
    let half_turns = shifted - ROUNDER - phase;
    let r = x - half_turns * PI_HIGH - half_turns * PI_LOW;
    let s = r * r;
    let series = (((-2.390_736_1e-8 * s + 2.752_651_9e-6) * s - 0.000_198_408_92) * s + 0.008_333_331) * s
        - 0.166_666_666;
    f64::from_bits((r * (1.0 + s * series)).to_bits() ^ (shifted.to_bits() << 63)) as f32
}

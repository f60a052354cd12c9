//! The meaning of each elementwise primitive, on one exact number at a time.

use std::cmp::Ordering;

use super::{Binary, DType, Element, Elementwise, Reduction, Unary, with_element};

/// One element of any type. Booleans are the integers 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Scalar {
    Float(f64),
    Int(i128),
}

impl Scalar {
    /// The value in 64 bits, for keys and run-time arguments. Floats keep their f64 precision.
    pub fn encode(self, dtype: DType) -> u64 {
        if dtype.is_float() { self.to_f64().to_bits() } else { self.cast(dtype).to_int() as u64 }
    }

    pub fn decode(bits: u64, dtype: DType) -> Self {
        match dtype {
            _ if dtype.is_float() => Self::Float(f64::from_bits(bits)),
            DType::U64 => Self::Int(bits.into()),
            _ => Self::Int((bits as i64).into()),
        }
    }

    pub fn to_f64(self) -> f64 {
        f64::from_scalar(self)
    }

    pub fn to_int(self) -> i128 {
        match self {
            Self::Float(x) => x as i128,
            Self::Int(n) => n,
        }
    }

    /// The value that `dtype` would store.
    pub fn cast(self, dtype: DType) -> Self {
        with_element!(dtype, T => T::from_scalar(self).to_scalar())
    }

    /// The order of sorting, in which NaN is the greatest.
    #[inline]
    pub(crate) fn sort_order(self, other: Self) -> Ordering {
        self.partial_cmp(&other).unwrap_or_else(|| self.to_f64().is_nan().cmp(&other.to_f64().is_nan()))
    }
}

impl Elementwise {
    /// The result as a `dtype`. Integers wrap; floats are rounded only by a cast.
    pub fn apply(self, args: &[Scalar], dtype: DType) -> Scalar {
        let result = match (self, args) {
            (Self::Cast, [x]) => return x.cast(dtype),
            (Self::Select, [condition, yes, no]) => *if *condition != Scalar::Int(0) { yes } else { no },
            (Self::Unary(op), [Scalar::Float(x)]) => Scalar::Float(op.on_float(*x)),
            (Self::Unary(Unary::Neg), [Scalar::Int(n)]) => Scalar::Int(-n),
            (Self::Unary(Unary::Abs), [Scalar::Int(n)]) => Scalar::Int(n.abs()),
            (Self::Binary(Binary::Eq), [a, b]) => (a == b).to_scalar(),
            (Self::Binary(Binary::Ne), [a, b]) => (a != b).to_scalar(),
            (Self::Binary(Binary::Lt), [a, b]) => (a < b).to_scalar(),
            (Self::Binary(Binary::Le), [a, b]) => (a <= b).to_scalar(),
            (Self::Binary(op), [Scalar::Float(a), Scalar::Float(b)]) => Scalar::Float(op.on_floats(*a, *b)),
            (Self::Binary(op), [Scalar::Int(a), Scalar::Int(b)]) => Scalar::Int(op.on_ints(*a, *b)),
            _ => unreachable!("{self:?} of {args:?}"),
        };
        if dtype.is_float() { result } else { result.cast(dtype) }
    }
}

impl Unary {
    #[inline(always)]
    pub(crate) fn on_float(self, x: f64) -> f64 {
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Log1p => x.ln_1p(),
            Self::Sqrt => x.sqrt(),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Tanh => x.tanh(),
            Self::Erf => libm::erf(x),
            Self::Floor => x.floor(),
            Self::Round => x.round_ties_even(),
        }
    }
}

impl Binary {
    fn on_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Rem => a % b,
            Self::Pow => a.powf(b),
            Self::Atan2 => a.atan2(b),
            Self::Max | Self::Min if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::Eq | Self::Ne | Self::Lt | Self::Le | Self::Hash => unreachable!("{self:?} of floats"),
        }
    }

    fn on_ints(self, a: i128, b: i128) -> i128 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a.wrapping_mul(b),
            Self::Div => a.checked_div(b).unwrap_or(0),
            Self::Rem => a.checked_rem(b).unwrap_or(0),
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::Hash => Self::hash(a as u32, b as u32).into(),
            Self::Eq | Self::Ne | Self::Lt | Self::Le | Self::Pow | Self::Atan2 => {
                unreachable!("{self:?} of integers")
            }
        }
    }

    /// The shifts and multipliers of `Hash`: those of the `lowbias32` integer hash.
    pub(crate) const SCRAMBLE_ROUNDS: [(u8, u32); 2] = [(16, 0x7feb_352d), (15, 0x846c_a68b)];

    #[inline(always)]
    pub(crate) fn hash(value: u32, key: u32) -> u32 {
        let mut x = value ^ key;
        for (shift, factor) in Self::SCRAMBLE_ROUNDS {
            x = (x ^ (x >> shift)).wrapping_mul(factor);
        }
        x ^ (x >> 16)
    }
}

impl Reduction {
    /// The result over no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        let value = match self {
            Self::Sum => 0.0,
            Self::Prod => 1.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        };
        Scalar::Float(value).cast(dtype)
    }
}

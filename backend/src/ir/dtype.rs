//! Element types, as run-time tags and as Rust types.

use std::fmt;

use half::{bf16, f16};

use super::Scalar;

/// An element type, as a run-time value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after its Rust type")]
pub enum DType {
    F32,
    F64,
    F16,
    BF16,
    I64,
    I32,
    U64,
    U32,
    U8,
    Bool,
}

/// Evaluates `$body` with `$T` standing for the Rust type of `$dtype`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::ir::with_element!(@ $dtype, $T, $body, F32 f32, F64 f64, F16 half::f16, BF16 half::bf16,
            I64 i64, I32 i32, U64 u64, U32 u32, U8 u8, Bool bool)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $($tag:ident $type:ty),*) => {
        match $dtype {
            $($crate::ir::DType::$tag => {
                type $T = $type;
                $body
            })*
            #[allow(unreachable_patterns, reason = "outside this crate, `DType` may have other variants")]
            other => unreachable!("{other} has no Rust type"),
        }
    };
}

impl DType {
    /// Bytes per element.
    pub fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Whether a whole number keeps its value in this type, or in floats is at most rounded.
    #[doc(hidden)]
    pub fn holds(self, number: usize) -> bool {
        self.is_float() || Scalar::Int(number as i128).cast(self).to_int() == number as i128
    }

    /// The lowest and the highest value of this type.
    #[doc(hidden)]
    pub fn range(self) -> (f64, f64) {
        let around_zero = |most: f64| (-most, most);
        match self {
            Self::F64 => around_zero(f64::MAX),
            Self::F32 => around_zero(f32::MAX.into()),
            Self::BF16 => around_zero(bf16::MAX.into()),
            Self::F16 => around_zero(f16::MAX.into()),
            Self::I64 => (i64::MIN as f64, i64::MAX as f64),
            Self::I32 => (i32::MIN.into(), i32::MAX.into()),
            Self::U64 => (0.0, u64::MAX as f64),
            Self::U32 => (0.0, u32::MAX.into()),
            Self::U8 => (0.0, u8::MAX.into()),
            Self::Bool => (0.0, 1.0),
        }
    }

    /// The type in which this one is computed and totalled.
    #[doc(hidden)]
    pub fn wide(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            Self::U8 | Self::Bool => Self::U32,
            other => other,
        }
    }
}

/// What a sum of products is accumulated in, and what it is then rounded to. Its operands keep their own type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProductTypes {
    pub accumulator: DType,
    pub result: DType,
}

impl ProductTypes {
    /// For a result of the operands' type.
    pub fn of(operands: DType) -> Self {
        Self { accumulator: operands.wide(), result: operands }
    }

    /// The same sum before it is rounded.
    pub fn unrounded(self) -> Self {
        Self { result: self.accumulator, ..self }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub trait Sealed {}

/// What a tensor can hold: `f32`, `f64`, `f16`, `bf16`, `i64`, `i32`, `u64`, `u32`, `u8` or `bool`.
#[diagnostic::on_unimplemented(
    message = "a tensor cannot hold `{Self}`",
    note = "the element types are f32, f64, f16, bf16, i64, i32, u64, u32, u8 and bool"
)]
pub trait Element: Sealed + Copy + PartialOrd + fmt::Debug + fmt::Display + Send + Sync + 'static {
    /// This type as a run-time value.
    const DTYPE: DType;
    #[doc(hidden)]
    fn to_scalar(self) -> Scalar;
    /// Converts as Rust's `as` does.
    #[doc(hidden)]
    fn from_scalar(value: Scalar) -> Self;
}

/// An element type with arithmetic: any but `bool`.
///
/// Integers wrap on overflow element by element. A total that does not fit one of under 64 bits is an error.
#[diagnostic::on_unimplemented(
    message = "arithmetic needs a tensor of numbers, found a tensor of `{Self}`",
    note = "convert it with `.cast::<f32>()`"
)]
pub trait Number: Element {}

/// A floating-point element type. Only these have gradients.
#[diagnostic::on_unimplemented(
    message = "expected a tensor of floats, found a tensor of `{Self}`",
    note = "convert it with `.cast::<f32>()`"
)]
pub trait Float: Number {}

/// An integer element type, whose tensors can index others.
#[diagnostic::on_unimplemented(
    message = "expected a tensor of integer indices, found a tensor of `{Self}`",
    note = "convert it with `.cast::<u32>()`"
)]
pub trait Index: Number + Position<Of = AnyAxis> {}

/// An element type that holds positions.
pub trait Position: Element {
    /// What they are positions in.
    type Of;
}

/// A plain integer does not say.
#[derive(Debug)]
pub struct AnyAxis;

macro_rules! element {
    ($type:ty, $tag:ident, [$($kind:ident),*], $to:expr, $from_float:expr, $from_int:expr) => {
        impl Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$tag;
            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                $to(self)
            }
            #[inline(always)]
            fn from_scalar(value: Scalar) -> Self {
                match value {
                    Scalar::Float(x) => $from_float(x),
                    Scalar::Int(n) => $from_int(n),
                }
            }
        }
        $(#[diagnostic::do_not_recommend] impl $kind for $type {})*
    };
    (integers $($type:ty, $tag:ident);*) => {$(
        element!($type, $tag, [Number, Index], |n| Scalar::Int(i128::from(n)), |x| x as $type, |n| n as $type);
        #[diagnostic::do_not_recommend]
        impl Position for $type {
            type Of = AnyAxis;
        }
    )*};
}

element!(f32, F32, [Number, Float], |x| Scalar::Float(f64::from(x)), |x| x as f32, |n| n as f32);
element!(f64, F64, [Number, Float], Scalar::Float, |x| x, |n| n as f64);
element!(f16, F16, [Number, Float], |x| Scalar::Float(f64::from(x)), |x| f16::from_f32(x as f32), |n| {
    f16::from_f32(n as f32)
});
element!(bf16, BF16, [Number, Float], |x| Scalar::Float(f64::from(x)), |x| bf16::from_f32(x as f32), |n| {
    bf16::from_f32(n as f32)
});
element!(bool, Bool, [], |b| Scalar::Int(i128::from(b)), |x| x != 0.0, |n| n != 0);
element!(integers i64, I64; i32, I32; u64, U64; u32, U32; u8, U8);

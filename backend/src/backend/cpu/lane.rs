//! The six types that kernels compute in, and how the stored types map to them.
//!
//! Half-precision floats are computed as f32, `u8` as u32, and `bool` as a u32 of all ones or all zeros.

use half::{bf16, f16};

use crate::ir::{DType, Element, Reduction, Scalar, with_element};

/// Evaluates `$body` with `$T` standing for the lane type of `$dtype`.
macro_rules! with_lane {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_lane!(@ $dtype, $T, $body, F32 f32, F64 f64, I64 i64, I32 i32, U64 u64, U32 u32)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $($tag:ident $type:ty),*) => {
        match $dtype.wide() {
            $($crate::ir::DType::$tag => {
                type $T = $type;
                $body
            })*
            narrow => unreachable!("{narrow} is not a lane type"),
        }
    };
}
pub(super) use with_lane;

/// Arithmetic that never panics: integers wrap, and give 0 when divided by 0.
pub(super) trait Lane: Element + Default {
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    fn rem(self, other: Self) -> Self;

    #[inline(always)]
    #[allow(clippy::eq_op, reason = "the test for NaN that every lane type has")]
    fn maximum(self, other: Self) -> Self {
        if self > other || self != self { self } else { other }
    }

    #[inline(always)]
    #[allow(clippy::eq_op, reason = "as above")]
    fn minimum(self, other: Self) -> Self {
        if self < other || self != self { self } else { other }
    }
}

macro_rules! lanes {
    ($($type:ty),*: |$a:ident, $b:ident| $add:expr, $sub:expr, $mul:expr, $div:expr, $rem:expr) => {$(
        impl Lane for $type {
            lanes!(@ $a, $b, add $add, sub $sub, mul $mul, div $div, rem $rem);
        }
    )*};
    (@ $a:ident, $b:ident, $($name:ident $body:expr),*) => {$(
        #[inline(always)]
        fn $name(self, $b: Self) -> Self {
            let $a = self;
            $body
        }
    )*};
}
lanes!(f32, f64: |a, b| a + b, a - b, a * b, a / b, a % b);
lanes!(i32, i64, u32, u64: |a, b|
    a.wrapping_add(b), a.wrapping_sub(b), a.wrapping_mul(b),
    if b == 0 { 0 } else { a.wrapping_div(b) }, a.checked_rem(b).unwrap_or(0));

/// Evaluates `$body` with `$combine` as the function that `$op` folds with, so that the choice is outside its loops.
macro_rules! with_combiner {
    ($op:expr, $combine:ident => $body:expr) => {
        with_combiner!(@ $op, $combine, $body, Sum add, Prod mul, Max maximum, Min minimum)
    };
    (@ $op:expr, $combine:ident, $body:expr, $($tag:ident $method:ident),*) => {
        match $op {
            $($crate::ir::Reduction::$tag => {
                let $combine = $crate::backend::cpu::lane::Lane::$method;
                $body
            })*
        }
    };
}
pub(super) use with_combiner;

pub(super) fn identity<T: Lane>(op: Reduction) -> T {
    T::from_scalar(op.identity(T::DTYPE))
}

/// An element as it lies in memory.
pub(super) trait Stored: Element {
    type Lane: Lane;
    fn to_lane(self) -> Self::Lane;
    fn narrow(lane: Self::Lane) -> Self;
}

macro_rules! stored {
    ($($type:ty),* => $lane:ty, $widen:expr, $narrow:expr) => {$(
        impl Stored for $type {
            type Lane = $lane;
            #[inline(always)]
            fn to_lane(self) -> $lane {
                $widen(self)
            }
            #[inline(always)]
            fn narrow(lane: $lane) -> Self {
                $narrow(lane)
            }
        }
    )*};
}
stored!(f32, f64, i32, i64, u32, u64 => Self, |x| x, |x| x);
stored!(f16 => f32, f16::to_f32, f16::from_f32);
stored!(bf16 => f32, bf16::to_f32, bf16::from_f32);
stored!(u8 => u32, u32::from, |x| x as u8);
stored!(bool => u32, |x| u32::from(x).wrapping_neg(), |x| x != 0);

/// Room for one lane of any type, which starts at its first byte.
#[derive(Clone, Copy)]
#[repr(align(8))]
pub(super) struct AnyLane(pub [u8; 8]);

impl AnyLane {
    /// From the bits of a constant or of a run-time scalar.
    pub fn new(bits: u64, dtype: DType) -> Self {
        let mut bytes = [0; 8];
        with_element!(dtype, T => {
            let lane = T::from_scalar(Scalar::decode(bits, dtype)).to_lane().to_ne_bytes();
            bytes[..lane.len()].copy_from_slice(&lane);
        });
        Self(bytes)
    }
}
